"""Matrix products, norms, activations and attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tilefwk as tw
from tilefwk import nn
from tilefwk.frontend.control.recompile import convert
from tilefwk.frontend.ops.core import broadcast_shapes, call, dims
from tilefwk.frontend.ops.elementwise import exponential
from tilefwk.frozen import frozen
from tilefwk.importers.aten.promotion import converted
from tilefwk.importers.aten.random import Draws, gain_of
from tilefwk.importers.aten.rule import Operands, rules
from tilefwk.nn.attending.backward import gradients_in_blocks
from tilefwk.nn.attending.blocks import KEY_BLOCK
from tilefwk.nn.attending.dense import attend_in_blocks, edits_of, reach_of
from tilefwk.nn.attending.keys import Dropout
from tilefwk.nn.attending.scoring import NO_WINDOW, Edit, masked, scoring_of
from tilefwk.nn.common import TensorLike, is_static, to, wide
from tilefwk.nn.layers import moments

_LARGE_GROUP = 1 << 15  # Elements. Up to here a core takes whole groups, which saves two launches.
_RMS_EPSILON = 2.0**-23  # That of float32, which torch computes the norm in.


def multiply(a: tw.Tensor, b: tw.Tensor, bias: TensorLike = None) -> tw.Tensor:
    """`a @ b + bias`, unrounded. `b` sets the precision, since it may be a weight that was cast."""
    product = tw.matmul(to(a, b.dtype), b, out_dtype=tw.float32 if b.dtype.is_float else None)
    return product if bias is None else product + wide(bias)


@frozen
class Joined:
    """The weight of a linear layer that is stacked with those of other layers on the same input."""

    weights: tw.Tensor
    biases: tw.Tensor | None
    outputs: slice


def _linear(x: tw.Tensor, weight: tw.Tensor | Joined, bias: TensorLike = None) -> tw.Tensor:
    if isinstance(weight, Joined):  # Each layer asks for the whole product, and the simplifier keeps one.
        return to(multiply(x, weight.weights.mT, weight.biases), x.dtype)[..., weight.outputs]
    return multiply(x, weight.mT if weight.ndim == 2 else weight, bias)


def _addmm(bias: tw.Tensor, a: tw.Tensor, b: tw.Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    if not b.dtype.is_float:
        return multiply(a, b) * converted(alpha, b.dtype) + bias * converted(beta, b.dtype)
    product = multiply(a, b) if alpha == 1 else multiply(a, b) * alpha
    return product if beta == 0 else product + (wide(bias) if beta == 1 else wide(bias) * beta)


def _moments(x: tw.Tensor, axes: Sequence[int], eps: float) -> tuple[tw.Tensor, tw.Tensor, tw.Tensor]:
    """`x` with mean 0 and variance 1, its mean, and the factor that scaled it."""
    centred, mean, variance = moments(x, axes)
    factor = tw.rsqrt(variance + eps)
    return centred * factor, mean, factor


def _affine(x: tw.Tensor, weight: TensorLike, bias: TensorLike) -> tw.Tensor:
    scaled = x if weight is None else x * wide(weight)
    return scaled if bias is None else scaled + wide(bias)


def _layer_norm(
    x: tw.Tensor, shape: Sequence[Any], weight: TensorLike = None, bias: TensorLike = None, eps: float = 1e-5, *_: bool
) -> tuple[tw.Tensor, ...]:
    normal, mean, factor = _moments(x, range(-len(shape), 0), eps)
    return _affine(normal, weight, bias), mean, factor


def _rms_norm(x: tw.Tensor, shape: Sequence[Any], weight: TensorLike = None, eps: float | None = None) -> tw.Tensor:
    return nn.rms_norm(x, tw.ones(shape) if weight is None else weight, _RMS_EPSILON if eps is None else eps)


def _by_channel(x: tw.Tensor, *vectors: TensorLike) -> list[Any]:
    return [None if v is None else wide(v).reshape((-1, *[1] * (x.ndim - 2))) for v in vectors]


def _group_norm(x: tw.Tensor, weight: Any, bias: Any, n: Any, c: int, area: Any, groups: int, eps: float) -> Any:
    """As in torch, the moments join each channel's weight and bias, which leaves two ops for an element."""
    shape = n, groups, (members := c // groups)
    weight, bias = (None if each is None else each.reshape(groups, members, 1) for each in (weight, bias))
    if not is_static(members * area) or members * area > _LARGE_GROUP:
        # Each channel's moments come first, so that `x` may have any layout, and any reader.
        means, variances = (each.reshape(*shape, 1) for each in moments(x.reshape(n, c, area), [-1])[1:])
        _, mean, between = moments(means, [-2])
        factor = tw.rsqrt(tw.mean(variances, -2, keepdims=True) + between + eps)
        source, by_channel = x, (n, c, *[1] * (x.ndim - 2))
    else:
        _, mean, factor = _moments(source := x.reshape(*shape, area), [-2, -1], eps)
        by_channel = *shape, 1
    gain = _affine(factor, weight, None)
    gain, shift = (
        tw.broadcast_to(each, (*shape, 1)).reshape(by_channel) for each in (gain, _affine(-mean, gain, bias))
    )
    return _affine(wide(source), gain, shift).reshape(x.shape), mean[..., 0, 0], factor[..., 0, 0]


def _batch_norm(x: tw.Tensor, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float) -> Any:
    weight, bias, mean, variance = _by_channel(x, weight, bias, mean, variance)
    factor = _affine(tw.rsqrt(variance + eps), weight, None)
    if x.dtype is tw.float32:
        return _affine(x - mean, factor, bias), tw.zeros(0), tw.zeros(0)
    # One step fewer for each element. What cancels is rounded in float32, far below the last place of `x`.
    return wide(x) * factor + _affine(mean, -factor, bias), tw.zeros(0), tw.zeros(0)


def _batch_norm_by_own_moments(
    x: tw.Tensor, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> Any:
    normal, mean, factor = _moments(x, [0, *range(2, x.ndim)], eps)
    return _affine(normal, *_by_channel(x, weight, bias)), mean.reshape(-1), factor.reshape(-1)


def _as_heads(x: tw.Tensor, batch: Sequence[Any], heads: Any) -> tw.Tensor:
    """`x` on the axes [batch, heads, rows, columns]."""
    return tw.broadcast_to(x, (*batch, heads, *x.shape[-2:])).reshape(tw.Shape(batch).numel(), heads, *x.shape[-2:])


@frozen
class OutlinedMask:
    """A bool mask that is False wherever `outline` is, which depends only on sizes and constants."""

    mask: tw.Tensor
    outline: tw.Tensor


def _reach(outline: tw.Tensor | None, queries: Any, keys: Any) -> tw.Tensor | None:
    if outline is None or any(isinstance(size, int) and size <= KEY_BLOCK for size in (queries, keys)):
        return None
    return reach_of(tw.broadcast_to(tw.any(outline, range(outline.ndim - 2)), (queries, keys)))


def attend(
    q: tw.Tensor,
    k: tw.Tensor,
    v: tw.Tensor,
    edits: Sequence[Edit],
    causal: bool,
    scale: Any,
    least_total: Any,
    outline: tw.Tensor | None = None,
    dropout: Callable[[Sequence[Any]], Dropout] | None = None,
) -> tuple[tw.Tensor, tw.Tensor]:
    """`attend_in_blocks` with any number of batch axes, over which the operands broadcast.

    `dropout` is given the shape of the scores, with one batch axis.
    """
    rank = max(q.ndim, k.ndim, v.ndim)
    q, k, v = (tw.expand_dims(x, range(max(rank, 3) - x.ndim)) for x in (q, k, v))
    *batch, heads = tw.Shape(broadcast_shapes(dims(q)[:-2], *((*dims(x)[:-3], 1) for x in (k, v))))
    shared = tw.maximum(k.shape[-3], v.shape[-3])
    heads = tw.maximum(heads, shared)
    scores = (*batch, heads, q.shape[-2], k.shape[-2])
    edits = [(edit, _as_heads(tw.broadcast_to(operand, scores), batch, heads)) for edit, operand in edits]
    kernel = convert(attend_in_blocks)  # As `jit` would, so that its loops stay loops.
    q, k, v = _as_heads(q, batch, heads), _as_heads(k, batch, shared), _as_heads(v, batch, shared)
    scoring = scoring_of(q.shape[-1], scale, causal, NO_WINDOW, None)
    reach, dropped = _reach(outline, *scores[-2:]), dropout and dropout((*q.shape[:-1], k.shape[-2]))
    out, lse = kernel(q, k, v, scoring, 0, edits, least_total, reach, dropped)
    shape = (*batch, *out.shape[1:])[-rank:]
    return out.reshape(shape), lse.reshape(shape[:-1])


def _sdpa(
    q: tw.Tensor,
    k: tw.Tensor,
    v: tw.Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    *,
    draws: Draws,
    **_: Any,
) -> tuple[tw.Tensor, tw.Tensor]:
    def dropout(shape: Sequence[Any]) -> Dropout:
        return Dropout(draws.kept(shape, dropout_p), gain_of(dropout_p))

    mask, outline = (attn_mask.mask, attn_mask.outline) if isinstance(attn_mask, OutlinedMask) else (attn_mask, None)
    edits = [] if mask is None else [(masked, mask)]
    return attend(q, k, v, edits, is_causal, scale, 1.0, outline, dropout if dropout_p else None)


def _flash_attention(q: Any, k: Any, v: Any, dropout_p: float = 0.0, is_causal: bool = False, **named: Any) -> Any:
    return _sdpa(q, k, v, dropout_p=dropout_p, is_causal=is_causal, **named)


def _attention(q: Any, k: Any, v: Any, mask: Any, kept: Any, p: float, causal: bool, scale: Any) -> Any:
    dropout = None if kept is None else lambda _: Dropout(kept, gain_of(p))
    return attend(q, k, v, edits_of(mask, q, k), causal, scale, 1.0, dropout=dropout)


def _attention_backward(
    grad: Any, out: Any, lse: Any, q: Any, k: Any, v: Any, mask: Any, kept: Any, p: float, causal: bool, scale: Any
) -> Any:
    scoring = scoring_of(q.shape[-1], scale, causal, NO_WINDOW, None)
    dropout = None if kept is None else Dropout(kept, gain_of(p))
    return convert(gradients_in_blocks)(grad, q, k, v, out, lse, scoring, 0, edits_of(mask, q, k), dropout)


def _flash_attention_backward(
    grad: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    p: float,
    causal: bool,
    attn_mask: Any = None,
    scale: Any = None,
) -> Any:
    """torch takes this path only without dropout."""
    return _attention_backward(grad, out, lse, q, k, v, attn_mask, None, p, causal, scale)


def _mish(x: tw.Tensor) -> tw.Tensor:
    """tanh(log(1 + e)) is a ratio of polynomials in e, and is 1 in float32 long before they overflow."""
    power = tw.exp(tw.minimum(wide(x), 20))
    top = power * (power + 2)
    return to(wide(x) * (top / (top + 2)), x.dtype)


def _leaky_relu(x: tw.Tensor, slope: float = 0.01) -> tw.Tensor:
    """With the usual slopes it is a maximum, which is cheaper than a select, and rises."""

    def rising(source: tw.Tensor) -> tw.Tensor:
        return to(tw.maximum(wide(source), wide(source) * slope), source.dtype)

    if isinstance(slope, float) and 2.0**-126 < slope <= 1:
        return call("leaky_relu", rising, x, rises=True)
    return to(tw.where(x > 0, wide(x), wide(x) * slope), x.dtype)


def _elu(x: tw.Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> tw.Tensor:
    expm1 = tw.expm1 if x.dtype is tw.float32 else exponential.short_expm1
    below = expm1(tw.minimum(wide(x), 0) * input_scale)
    return to(tw.maximum(wide(x), 0) * scale + below * (alpha * scale), x.dtype)


def _softplus(x: tw.Tensor, beta: float = 1, threshold: float = 20) -> tw.Tensor:
    log1p = tw.log1p if x.dtype is tw.float32 else exponential.short_log1p
    scaled = wide(x) * beta
    return to(tw.where(scaled > threshold, wide(x), log1p(tw.exp(scaled)) / beta), x.dtype)


def _safe_softmax(x: tw.Tensor, dim: int, *_: Any) -> Any:
    return tw.where(tw.all(x == -float("inf"), dim, keepdims=True), 0, nn.softmax(x, dim))


RULES = {
    **rules(
        Operands.AS_GIVEN,
        {
            "mm.default bmm.default matmul mv dot _int_mm": multiply,
            "linear": _linear,
            "addmm.default baddbmm.default": _addmm,
            "elu": _elu,
            "gelu": nn.gelu,
            "leaky_relu": _leaky_relu,
            "mish": _mish,
            "silu": nn.silu,
            "softplus": _softplus,
            "layer_norm": lambda *arguments: _layer_norm(*arguments)[0],
            "native_layer_norm": _layer_norm,
            "rms_norm": _rms_norm,
            "native_group_norm": _group_norm,
            "_native_batch_norm_legit_no_training": _batch_norm,
            "_native_batch_norm_legit.no_stats": _batch_norm_by_own_moments,
            "_scaled_dot_product_flash_attention_for_cpu_backward": _flash_attention_backward,
        },
    ),
    **rules(
        Operands.WITH_DRAWS,
        {
            "scaled_dot_product_attention": lambda *arguments, **named: _sdpa(*arguments, **named)[0],
            "_scaled_dot_product_flash_attention_for_cpu": _flash_attention,
        },
    ),
    **rules(
        Operands.AS_GIVEN,
        {"attention": _attention, "attention_backward": _attention_backward},
        "tilefwk_import.",
    ),
    **rules(
        Operands.CAST,
        {
            "softmax _softmax": lambda x, dim, *_: nn.softmax(x, dim),
            "log_softmax _log_softmax": lambda x, dim, *_: nn.log_softmax(x, dim),
            "_safe_softmax": _safe_softmax,
        },
        has_axis=True,
    ),
}
