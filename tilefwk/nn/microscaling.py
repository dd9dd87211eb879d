"""The MX formats: floats of 8 or 4 bits, with one power of two for each block of 32."""

from __future__ import annotations

import math
from functools import partial

import tilefwk as tw
from tilefwk.dtypes import SCALED_BLOCK
from tilefwk.frontend.ops.core import call
from tilefwk.ir.graph.ops import BlockScaledMatmul
from tilefwk.nn.common import TensorLike, floats, shaped, to, wide

_ELEMENTS = (tw.float8_e4m3fn, tw.float8_e5m2, tw.float4_e2m1fn)
_FRACTION_BITS, _NAN_EXPONENT = 23, 255  # Of float32, whose exponent is an e8m0.


def _check_elements(name: str, dtype: tw.DataType) -> None:
    if dtype not in _ELEMENTS:
        raise tw.DTypeError(f"{name} must be one of {', '.join(map(str, _ELEMENTS))}, not {dtype}")


def _blocks_in(length: tw.SymbolicScalar | int) -> tw.SymbolicScalar | int:
    if length % SCALED_BLOCK != 0:
        raise tw.ShapeError(f"an axis of {length} is not whole blocks of {SCALED_BLOCK}; tw.pad it with zeros first")
    return length // SCALED_BLOCK


def quantize_mx(x: TensorLike, dtype: object = tw.float8_e4m3fn) -> tuple[tw.Tensor, tw.Tensor]:
    """Elements of `dtype`, and a float8_e8m0fnu scale for each 32 along the last axis, by the OCP's rule.

    A block's largest element lands in the dtype's top binade, and saturates if it must. A block that has an infinity
    or a NaN gets the scale NaN.
    """
    source, dtype = wide(floats(x)), tw.result_type(dtype)
    _check_elements("dtype", dtype)
    if not source.ndim:
        raise tw.ShapeError(f"x needs an axis of whole blocks of {SCALED_BLOCK}, but has none")
    blocks, most = source.reshape(*source.shape[:-1], _blocks_in(source.shape[-1]), SCALED_BLOCK), tw.finfo(dtype).max
    peaks = tw.max(tw.abs(blocks), axis=-1, keepdims=True)
    largest = (tw.bitcast(peaks, tw.int32) >> _FRACTION_BITS) & _NAN_EXPONENT
    exponent = tw.maximum(largest - math.floor(math.log2(most)), 0)
    inverse = tw.bitcast((_NAN_EXPONENT - 1 - exponent) << _FRACTION_BITS, tw.float32)
    elements = to(tw.clip(blocks * inverse, -most, most), dtype).reshape(source.shape)
    codes = to(tw.where(largest == _NAN_EXPONENT, largest, exponent), tw.uint8)
    return elements, tw.bitcast(codes[..., 0], tw.float8_e8m0fnu)


def block_scaled_matmul(
    a: TensorLike, b: TensorLike, a_scale: TensorLike, b_scale: TensorLike, out_dtype: object = tw.bfloat16
) -> tw.Tensor:
    """[M, K] by [K, N] in MXFP8 or MXFP4, with float8_e8m0fnu scales of [M, K / 32] and [K / 32, N].

    For weights that `quantize_mx` has made of an [N, K] matrix, pass the `.mT` of both.
    """
    a = shaped("a", a, rows=None, inputs=None)
    (rows, inputs), blocks = a.shape, _blocks_in(a.shape[1])
    b = shaped("b", b, inputs=inputs, outputs=None)
    a_scale = shaped("a_scale", a_scale, rows=rows, blocks=blocks)
    b_scale = shaped("b_scale", b_scale, blocks=blocks, outputs=b.shape[1])
    _check_elements("a", a.dtype)
    _check_elements("b", b.dtype)
    if a_scale.dtype is not tw.float8_e8m0fnu or b_scale.dtype is not tw.float8_e8m0fnu:
        raise tw.DTypeError(f"the scales must be float8_e8m0fnu, not {a_scale.dtype} and {b_scale.dtype}")
    return call(BlockScaledMatmul.CALL, partial(_product, out_dtype), a, b, a_scale, b_scale)


def _product(dtype: object, a: tw.Tensor, b: tw.Tensor, a_scale: tw.Tensor, b_scale: tw.Tensor) -> tw.Tensor:
    return tw.matmul(_scaled(a, a_scale), _scaled(b.mT, b_scale.mT).mT, out_dtype=dtype)


def _scaled(elements: tw.Tensor, scales: tw.Tensor) -> tw.Tensor:
    """bfloat16 has float32's range and more bits than any element, so it holds the product exactly."""
    blocks = wide(elements).reshape(*scales.shape, SCALED_BLOCK) * wide(scales)[..., None]
    return to(blocks, tw.bfloat16).reshape(elements.shape)
