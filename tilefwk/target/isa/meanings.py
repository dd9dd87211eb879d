"""What the instructions compute, in NumPy. The simulator runs these, so they write in place and allocate little."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tilefwk.dtypes import Array, as_dtype
from tilefwk.numerics import TO_WHOLE, Rounding, block_scaled_product, cast, float4_pairs, widen

Meaning: TypeAlias = Callable[..., object]

_SMALL_HALVES = np.array([*range(8), *range(-8, 0)], np.float16)  # NumPy converts to float16 slowly.

COMPARISONS: dict[str, np.ufunc] = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
PLACES = ("first", "second", "third", "fourth")  # In a group of neighbours.


def _element(value: float, like: Array) -> Any:
    """A scalar operand in the dtype of `like`. Floats pass through float32 and integers wrap around."""
    if like.dtype.kind in "iu":
        return np.int64(value).astype(like.dtype)
    return np.float32(value) if like.itemsize == 4 else np.float32(value).astype(like.dtype)


def copy(dst: Array, src: Array) -> None:
    """Also spreads a row or a column, and rounds a float32 accumulator to nearest even."""
    dst[...] = src


def add_to(dst: Array, src: Array) -> None:
    dst += src.astype(dst.dtype, copy=False)


def copy_to_corner(dst: Array, src: Array) -> None:
    dst[: src.shape[0], : src.shape[1]] = src


def extract(dst: Array, src: Array, row: int, col: int) -> None:
    dst[...] = src[row : row + dst.shape[0], col : col + dst.shape[1]]


def fill(dst: Array, value: float) -> None:
    dst[...] = _element(value, dst)


def zero_pad(tile: Array, valid: tuple[int, int]) -> None:
    tile[valid[0] :] = 0
    tile[:, valid[1] :] = 0


def _product(a: Array, b: Array) -> Array:
    if a.dtype.kind == "i":  # NumPy has no fast integer matmul. float64 holds any int8 dot product exactly.
        return np.asarray(np.matmul(a.astype(np.float64), b.astype(np.float64)), np.int32)
    return np.asarray(np.matmul(widen(a), widen(b)))


def matmul(acc: Array, a: Array, b: Array) -> None:
    acc[...] = _product(a, b)


def matmul_acc(acc: Array, a: Array, b: Array) -> None:
    acc += _product(a, b)


def matmul_bias(acc: Array, a: Array, b: Array, bias: Array) -> None:
    np.add(_product(a, b), bias, out=acc)


def matmul_mx(acc: Array, *operands: Array) -> None:
    acc[...] = block_scaled_product(*operands)


def matmul_mx_acc(acc: Array, *operands: Array) -> None:
    acc += block_scaled_product(*operands)


def elementwise(function: np.ufunc) -> Meaning:
    """A row or a column among the sources is spread over the destination."""

    def meaning(dst: Array, *sources: Array) -> None:
        if dst.itemsize == 2:
            dst[...] = function(*map(widen, sources))
        else:
            function(*sources, out=dst)

    return meaning


def with_scalar(function: np.ufunc) -> Meaning:
    apply = elementwise(function)
    return lambda dst, src, value: apply(dst, src, _element(value, src))


def axpy(dst: Array, src: Array, value: float) -> None:
    """The product is rounded to the dtype of `dst` before it is added."""
    product = widen(src) * np.float32(_element(value, src))
    elementwise(np.add)(dst, dst, product.astype(dst.dtype, copy=False))


def convert(dst: Array, src: Array, mode: str) -> None:
    if dst.dtype == src.dtype:
        dst[...] = TO_WHOLE[Rounding(mode)](src) + np.float32(0)  # A device never gives -0.0 here.
    elif mode == "rint" and dst.dtype.kind not in "iu":
        dst[...] = src
    else:
        dst[...] = cast(src, as_dtype(dst.dtype), Rounding(mode))


def unpack_int4(dst: Array, src: Array) -> None:
    signed = src.view(np.int8)
    dst[:, ::2] = _SMALL_HALVES.take(signed << 4 >> 4)
    dst[:, 1::2] = _SMALL_HALVES.take(signed[:, : dst.shape[1] // 2] >> 4)


def unpack_float4(dst: Array, src: Array) -> None:
    dst[...] = float4_pairs(src)[:, : dst.shape[1]]


def rectify(dst: Array, sums: Array) -> None:
    """Nothing says what a device makes of NaN. It is 0 here, so that whatever counts on keeping it shows."""
    dst[...] = np.fmax(sums, 0)


def scale_sums(dst: Array, sums: Array, bits: int, mode: str) -> None:
    """`bits` are those of a float32, of which the hardware keeps 10 of the fraction. Every result saturates."""
    scaled = sums.astype(np.float32) * np.uint32(bits & 0xFFFFE000).view(np.float32)
    scaled = np.where(sums > 0, scaled, np.float32(0)) if mode == "relu" else scaled
    dst[...] = cast(np.clip(scaled, -65504, 65504), as_dtype(dst.dtype), Rounding.RINT)


def compare(mask: Array, a: Array, b: Array, mode: str) -> None:
    mask[...] = np.packbits(COMPARISONS[mode](widen(a), widen(b)), axis=1, bitorder="little")


def compare_scalar(mask: Array, a: Array, value: float, mode: str) -> None:
    compare(mask, a, _element(value, a), mode)


def select(dst: Array, mask: Array, a: Array, b: Array) -> None:
    dst[...] = np.where(np.unpackbits(mask, axis=1, count=dst.shape[1], bitorder="little").view(np.bool_), a, b)


def select_scalar(dst: Array, mask: Array, a: Array, value: float) -> None:
    select(dst, mask, a, _element(value, a))


def reduction(function: np.ufunc, axis: int) -> Meaning:
    def meaning(dst: Array, src: Array) -> None:
        wide = widen(src)
        dst[...] = function.reduce(wide, axis=axis, dtype=wide.dtype, keepdims=True)

    return meaning


def transpose(dst: Array, src: Array) -> None:
    dst[...] = src.T


def iota(dst: Array, start: int) -> None:
    dst[...] = np.arange(start, start + dst.shape[1]).astype(dst.dtype)


def pick(step: int) -> Meaning:
    return lambda dst, src, mode: copy(dst, src[:, PLACES.index(mode) :: step])


def gather(dst: Array, src: Array, offsets: Array) -> None:
    """Raises IndexError for an offset outside `src`, which a device would follow."""
    if offsets.min() < 0:
        raise IndexError(f"offset {offsets.min()} is negative")
    dst[...] = np.take(src, offsets)
