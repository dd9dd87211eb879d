"""Ops that torch traces differently from how it runs them, or cannot trace into, restated in other torch ops.

They are swapped as the model calls them, so autograd and the removal of writes in place see only the restated form.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

from tilefwk.errors import UnsupportedError
from tilefwk.importers.private import NN_FUNCTIONS, suggest_memory_format

# Below this height plus width of a result, eager resizes with the kernel that it has for channels-last images.
_SMALL_IMAGE = 128


def _dropout(input: torch.Tensor, p: float, train: bool) -> Any:
    """Idle, it is its input, so a write to one is a write to the other. torch traces a copy."""
    return NotImplemented if train and p else input


def _type_as(x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Its schema does not say that it may return its input, as that of `to` does."""
    return x.to(other.dtype)


def _unfold(x: torch.Tensor, dimension: int, size: Any, step: int) -> Any:
    """The slice changes nothing, but see `writes.keep_gaps_between_windows`."""
    return (torch.ops.aten.slice(x, dimension) if x.ndim else x).unfold(dimension, size, step)


def _fill_diagonal(x: torch.Tensor, fill_value: Any, wrap: bool = False) -> Any:
    if wrap or x.ndim != 2:
        return NotImplemented
    x.diagonal().fill_(fill_value)
    return x


def _resized_axes(x: torch.Tensor, sizes: Any, factors: Sequence[Any]) -> list[tuple[int, Any, float | None]]:
    """Each axis with its new size and its factor. An op takes sizes and a factor for each, or one of two lists."""
    if len(factors) == 1 and not isinstance(factors[0], float):
        factors = factors[0] or ()
    factors = [*factors, *[None] * (x.ndim - 2 - len(factors))]
    sizes = sizes or [
        n * int(factor) if factor == int(factor) else torch.sym_int(n * factor)
        for n, factor in zip(x.shape[2:], factors, strict=True)
    ]
    return list(zip(range(2, x.ndim), sizes, factors, strict=True))


def _where(condition: Any, then: torch.Tensor, otherwise: torch.Tensor) -> torch.Tensor:
    """A choice by sizes that leaves them dynamic."""
    if isinstance(condition, bool):
        return then if condition else otherwise
    return torch.where(torch.full((), torch.sym_ite(condition, 1, 0), dtype=torch.int32) != 0, then, otherwise)


def _ratio(old: Any, new: Any) -> torch.Tensor:
    return torch.full((), old, dtype=torch.float32) / torch.full((), new, dtype=torch.float32)


def _nearest(offset: float, x: torch.Tensor, sizes: Any, *factors: Any) -> torch.Tensor:
    """Eager's channels-last kernel ignores the factor of an axis that stays as long as it was, or just doubles."""
    axes = _resized_axes(x, sizes, factors)
    is_channels_last = suggest_memory_format(x) != torch.contiguous_format
    ignores = (is_channels_last and x.shape[1] > 3) | (x.ndim == 4 and axes[0][1] + axes[1][1] <= _SMALL_IMAGE)
    for axis, size, factor in axes:
        old, places = x.shape[axis], torch.arange(size, dtype=torch.int32)
        sources = ((places + offset) * (1 / factor if factor else _ratio(old, size))).int().clamp(max=old - 1)
        if not offset and factor and factor != int(factor):
            sources = _where(ignores & (size == old), places, _where(ignores & (size == 2 * old), places // 2, sources))
        x = x.index_select(axis, sources)
    return x.contiguous(memory_format=_channels_last(x)) if is_channels_last else x


def _channels_last(x: torch.Tensor) -> Any:
    return torch.channels_last if x.ndim == 4 else torch.channels_last_3d


def _require_floats(image: torch.Tensor, *_: Any) -> Any:
    """Eager blends bytes in fixed point, and rounds by the processor that it runs on."""
    if not image.is_floating_point():
        raise UnsupportedError(
            f'interpolate blends floats, not {image.dtype}; convert with x.float(), or use "nearest"'
        )
    return NotImplemented


def _linear(image: torch.Tensor, sizes: Any, align_corners: bool, *factors: Any) -> torch.Tensor:
    """Eager ignores the factor of an axis that stays as long as it was."""
    _require_floats(image)
    x = image.float()
    for axis, size, factor in reversed(_resized_axes(x, sizes, factors)):
        old, places = x.shape[axis], torch.arange(size, dtype=torch.float32)
        if align_corners:
            sources = places * _ratio(old - 1, torch.sym_max(size - 1, 1))
        else:
            sources = ((places + 0.5) * (1 / factor if factor else _ratio(old, size)) - 0.5).clamp(min=0)
        sources = _where(size == old, places, sources)
        low = sources.int().clamp(max=old - 1)
        high = _where(size == old, low, (low + 1).clamp(max=old - 1))
        share = (sources - low).clamp(0, 1).reshape(size, *[1] * (x.ndim - axis - 1))
        x = x.index_select(axis, low) * (1 - share) + x.index_select(axis, high) * share
    return x.to(image.dtype).contiguous(memory_format=suggest_memory_format(image))


@torch.library.custom_op("tilefwk_import::resize", mutates_args=())  # type: ignore[untyped-decorator]
def _resize(x: torch.Tensor, sizes: list[int], factors: list[float], mode: str, align_corners: bool) -> torch.Tensor:
    """It carries a resizing to its rule, past torch's decompositions. A factor of 0 is none."""
    place = {"scale_factor": factors} if all(factors) else {"size": sizes}
    mode = ("linear", "bilinear", "trilinear")[x.ndim - 3] if mode == "linear" else mode
    return functional.interpolate(x, mode=mode, align_corners=align_corners or None, **place)


@_resize.register_fake  # type: ignore[untyped-decorator]
def _(x: torch.Tensor, sizes: list[int], *_: Any) -> torch.Tensor:
    layout = suggest_memory_format(x)
    return torch.empty((*x.shape[:2], *sizes), dtype=x.dtype, device=x.device, memory_format=layout)


def _resized_whole(mode: str, x: torch.Tensor, sizes: Any, *rest: Any) -> Any:
    """As one op. That has no gradient, and knows nothing of the factors that eager sometimes ignores."""
    align_corners, *factors = (False, *rest) if "nearest" in mode else rest
    _, sizes, factors = zip(*_resized_axes(x, sizes, factors), strict=True)
    if "nearest" not in mode:
        _require_floats(x)
    elif mode == "nearest" and any(factor and factor > 1 and factor != int(factor) for factor in factors):
        return NotImplemented
    return _resize(x, list(sizes), [float(factor or 0) for factor in factors], mode, align_corners)


def _multi_head_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    width: int,
    heads: int,
    weights: torch.Tensor,
    biases: torch.Tensor,
    out_weight: torch.Tensor,
    out_bias: torch.Tensor,
    mask: torch.Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The fast path of `nn.MultiheadAttention`. Any mask hides where it is not 0; type 1 is by batch and key."""
    q, k, v = (
        functional.linear(x, weight, bias).unflatten(-1, (heads, width // heads)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), weights.chunk(3), biases.chunk(3), strict=True)
    )
    scores = q @ k.transpose(2, 3) / math.sqrt(width // heads)
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask).bool(), -math.inf)
    shares = scores.softmax(-1)
    out = functional.linear((shares @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return out, None if not need_weights else shares.mean(1) if average_attn_weights else shares


def _encoder_layer(x: torch.Tensor, width: int, heads: int, *rest: Any) -> torch.Tensor:
    """The fast path of `nn.TransformerEncoderLayer`."""
    projections, (use_gelu, norm_first, eps), norms, dense = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]
    activation = functional.gelu if use_gelu else functional.relu

    def attend(x: torch.Tensor) -> torch.Tensor:
        weights, biases, out_weight, out_bias = projections
        return _multi_head_attention(
            x, x, x, width, heads, weights, biases, out_weight, out_bias, mask, False, False, mask_type
        )[0]

    def feed_forward(x: torch.Tensor) -> torch.Tensor:
        return functional.linear(activation(functional.linear(x, *dense[:2])), *dense[2:])

    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        norm = functools.partial(functional.layer_norm, normalized_shape=[width], weight=weight, bias=bias, eps=eps)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x


def _spellings(name: str) -> Iterator[Any]:
    packet = getattr(torch.ops.aten, name)
    yield from (packet, *(getattr(packet, overload) for overload in packet.overloads() if "out" not in overload))
    yield from (getattr(home, name) for home in (torch, torch.Tensor, NN_FUNCTIONS) if hasattr(home, name))


_MODES = {
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": "nearest",
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": "nearest-exact",
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": "linear",
    "upsample_bicubic2d": "bicubic",
}
_RESIZED_IN_STEPS: dict[str, Callable[..., Any]] = {
    "nearest": functools.partial(_nearest, 0.0),
    "nearest-exact": functools.partial(_nearest, 0.5),
    "linear": _linear,
    "bicubic": _require_floats,
}
# A correction that returns NotImplemented leaves that call to torch.
_BY_NAME: dict[str, Callable[..., Any]] = {
    "dropout feature_dropout": _dropout,
    "type_as": _type_as,
    "unfold": _unfold,
    **{names: _RESIZED_IN_STEPS[mode] for names, mode in _MODES.items()},
    "fill_diagonal_": _fill_diagonal,
    "_native_multi_head_attention": _multi_head_attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}
_CORRECTIONS = {op: how for names, how in _BY_NAME.items() for name in names.split() for op in _spellings(name)}
_RESIZINGS = {op: mode for names, mode in _MODES.items() for name in names.split() for op in _spellings(name)}
_WRAPPERS = (functional.dropout, functional.interpolate)  # Python functions that call such ops.


class AsInEager(TorchFunctionMode):  # type: ignore[misc]
    """While this is entered, torch traces the corrections. With `differentiates` it may trace a backward pass too."""

    def __init__(self, differentiates: bool = False) -> None:
        super().__init__()
        self.differentiates = differentiates

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _WRAPPERS:
            with self:
                return redispatch_function(function, types, args, kwargs)
        result = NotImplemented
        if function in _RESIZINGS and not (self.differentiates and args[0].requires_grad):
            result = _resized_whole(_RESIZINGS[function], *args, **kwargs)
        if result is NotImplemented and function in _CORRECTIONS:
            result = _CORRECTIONS[function](*args, **kwargs)
        return function(*args, **kwargs) if result is NotImplemented else result
