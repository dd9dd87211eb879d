"""Norms, linear layers and embeddings."""

from __future__ import annotations

from collections.abc import Sequence

import tilefwk as tw
from tilefwk.nn.common import TensorLike, floats, shaped, to, wide

_FLOAT32_EPSILON = 2.0**-23
_SMALLEST_NORMAL = 2.0**-126
_INT8_MAX = 127


def _normalized_axes(weight: TensorLike) -> range:
    return range(-1 if weight is None else -tw.asarray(weight).ndim, 0)


def _affine(x: tw.Tensor, weight: TensorLike, bias: TensorLike) -> tw.Tensor:
    scaled = x if weight is None else x * tw.broadcast_to(wide(weight), x.shape)
    return scaled if bias is None else scaled + tw.broadcast_to(wide(bias), x.shape)


def moments(x: tw.Tensor, axes: Sequence[int]) -> tuple[tw.Tensor, tw.Tensor, tw.Tensor]:
    """`x` less its mean, that mean, and its variance, in float32."""
    values = wide(x)
    centred = values - (mean := tw.mean(values, axes, keepdims=True))
    return centred, mean, tw.mean(centred * centred, axes, keepdims=True)


def layer_norm(x: TensorLike, weight: TensorLike = None, bias: TensorLike = None, eps: float = 1e-5) -> tw.Tensor:
    """Give mean 0 and variance 1 to the last axis, or to as many as `weight` has; then scale and shift."""
    source, axes = floats(x), _normalized_axes(bias if weight is None else weight)
    centred, _, variance = moments(source, axes)
    return to(_affine(centred * tw.rsqrt(variance + eps), weight, bias), source.dtype)


def rms_norm(x: TensorLike, weight: TensorLike = None, eps: float = _FLOAT32_EPSILON) -> tw.Tensor:
    """Give a mean square of 1 to the last axis, or to as many as `weight` has; then scale."""
    source = floats(x)
    values = wide(source)
    power = tw.mean(values * values, _normalized_axes(weight), keepdims=True)
    return to(_affine(values * tw.rsqrt(power + eps), weight, None), source.dtype)


def linear(x: TensorLike, weight: TensorLike, bias: TensorLike = None) -> tw.Tensor:
    """x @ weight.T + bias, for a weight of shape [outputs, inputs]. The result is rounded once."""
    source, matrix = floats(x), shaped("weight", weight, outputs=None, inputs=None)
    if bias is None:
        return tw.matmul(source, matrix.mT, out_dtype=source.dtype)
    batch, outputs = source.shape[:-1], matrix.shape[0]
    rows = source.reshape(batch.numel(), *source.shape[-1:])  # The cube adds a bias only to its own result, a matrix.
    total = tw.matmul(rows, matrix.mT, out_dtype=tw.float32) + wide(shaped("bias", bias, outputs=outputs))
    return to(total, source.dtype).reshape((*batch, outputs))


def embedding(ids: TensorLike, weight: TensorLike) -> tw.Tensor:
    """The row of `weight` for each id."""
    return tw.take(shaped("weight", weight, vocabulary=None, width=None), ids, axis=0)


def quantize(x: TensorLike) -> tuple[tw.Tensor, tw.Tensor]:
    """int8 values, and a float32 scale for each row that brings them back to about `x`."""
    values = wide(floats(x))
    scale = tw.max(tw.abs(values), axis=-1, keepdims=True, initial=_SMALLEST_NORMAL * _INT8_MAX) / _INT8_MAX
    return tw.astype(values / scale, tw.int8, rounding="rint"), scale[..., 0]


def add_rms_norm_quantize(
    x: TensorLike, residual: TensorLike, weight: TensorLike = None, eps: float = _FLOAT32_EPSILON
) -> tuple[tw.Tensor, tw.Tensor, tw.Tensor]:
    """The int8 values and scales of `rms_norm(x + residual)`, and that sum, which is the next residual."""
    source = floats(x)
    total = to(source + tw.broadcast_to(floats(residual), source.shape), source.dtype)
    return *quantize(rms_norm(wide(total), weight, eps)), total


def scaled_matmul(
    a: TensorLike,
    b: TensorLike,
    a_scale: TensorLike,
    b_scale: TensorLike,
    bias: TensorLike = None,
    out_dtype: object = tw.float16,
) -> tw.Tensor:
    """The product of int8 matrices, with a scale for each token (row of `a`) and each channel (column of `b`)."""
    product = tw.matmul(a, shaped("b", b, inputs=None, outputs=None), out_dtype=tw.float32)
    by_token = product * tw.broadcast_to(wide(a_scale)[..., None], product.shape)
    return to(_affine(by_token, b_scale, bias), out_dtype)
