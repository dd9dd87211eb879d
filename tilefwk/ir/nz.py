"""The NZ layout: [..., R, C] is stored as [..., C/C0, R/16, 16, C0], padded with zeros."""

from __future__ import annotations

import numpy as np

from tilefwk.dtypes import Array, DataType
from tilefwk.target import FRACTAL_ROWS, block_elements


def pack(array: Array, dtype: DataType) -> Array:
    packed = zeros(array.shape, dtype)
    put_rows(packed, 0, array)
    return packed


def zeros(shape: tuple[int, ...], dtype: DataType) -> Array:
    *batch, rows, cols = shape
    width = block_elements(dtype)
    return np.zeros((*batch, -(-cols // width), -(-rows // FRACTAL_ROWS), FRACTAL_ROWS, width), dtype.numpy)


def put_rows(packed: Array, top: int, rows: Array) -> None:
    """Write `rows` from the row `top` down, with no copy on the way."""
    *batch, strips, fractals, height, width = packed.shape
    count, (whole, rest) = rows.shape[-2], divmod(rows.shape[-1], width)
    by_row = packed.reshape(*batch, strips, fractals * height, width).swapaxes(-3, -2)[..., top : top + count, :, :]
    by_row[..., :whole, :] = rows[..., : whole * width].reshape(*batch, count, whole, width)
    if rest:
        by_row[..., whole, :rest] = rows[..., whole * width :]


def unpack(packed: Array, shape: tuple[int, ...]) -> Array:
    *batch, strips, fractals, height, width = packed.shape
    padded = np.moveaxis(packed, -4, -2).reshape(*batch, fractals * height, strips * width)
    return padded[..., : shape[-2], : shape[-1]].copy()
