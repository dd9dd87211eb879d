"""The NZ layout: [..., R, C] is stored as [..., C/C0, R/16, 16, C0], padded with zeros."""

from __future__ import annotations

import numpy as np

from tilefwk.dtypes import Array, DataType
from tilefwk.symbolic import align_up
from tilefwk.target import FRACTAL_ROWS, block_elements


def pack(array: Array, dtype: DataType) -> Array:
    *batch, rows, cols = array.shape
    width = block_elements(dtype)
    height, breadth = align_up(rows, FRACTAL_ROWS), align_up(cols, width)
    padded = np.zeros((*batch, height, breadth), array.dtype)
    padded[..., :rows, :cols] = array
    fractals = padded.reshape(*batch, height // FRACTAL_ROWS, FRACTAL_ROWS, breadth // width, width)
    return np.ascontiguousarray(np.moveaxis(fractals, -2, -4))


def unpack(packed: Array, shape: tuple[int, ...]) -> Array:
    *batch, strips, fractals, height, width = packed.shape
    padded = np.moveaxis(packed, -4, -2).reshape(*batch, fractals * height, strips * width)
    return padded[..., : shape[-2], : shape[-1]].copy()
