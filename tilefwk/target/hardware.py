"""What every generation of the chip has: cores, pipes, on-chip buffers, and the units that they work in."""

from __future__ import annotations

import enum

from tilefwk.dtypes import DataType
from tilefwk.frozen import frozen

KIB = 1 << 10
MIB = 1 << 20

BLOCK_BYTES = 32  # The unit of every on-chip address and of a plain tile's pitch.
REPEAT_BYTES = 256  # What a vector instruction handles in one step.
L2_LINE_BYTES = 512  # DMA runs fastest from whole lines.
FRACTAL_ROWS = 16  # A fractal is 16 rows of one block.
VECTORS_PER_CUBE = 2


def block_elements(dtype: DataType) -> int:
    """Elements in one 32-byte block, which is also a fractal's width (the vendor's C0)."""
    return BLOCK_BYTES // dtype.itemsize


def square_fractal(dtype: DataType) -> int:
    """The side of the square that the cube's transposing load moves at once."""
    return max(FRACTAL_ROWS, block_elements(dtype))


class _Named(enum.Enum):
    __hash__ = object.__hash__  # Enum's own hash runs Python code, and these key many hot tables.

    def __str__(self) -> str:
        return str(self.name)


class Core(_Named):
    CUBE = "cube"
    VECTOR = "vector"


class Pipe(_Named):
    """An instruction queue of a core. Pipes run side by side, ordered only by flags."""

    S = "S"
    V = "V"
    M = "M"
    MTE1 = "MTE1"
    MTE2 = "MTE2"
    MTE3 = "MTE3"
    FIX = "FIX"


class Space(_Named):
    """An on-chip buffer."""

    UB = "UB"
    L1 = "L1"
    L0A = "L0A"
    L0B = "L0B"
    L0C = "L0C"
    BIAS = "BIAS"

    @property
    def core(self) -> Core:
        return Core.VECTOR if self is Space.UB else Core.CUBE


class Layout(enum.Enum):
    """Where element (r, c) of an R x C matrix lies. C0 is a block's worth of elements, or 16 in L0C."""

    ND = "ND"  # r*C + c
    DN = "DN"  # c*R + r
    NZ = "NZ"  # (c/C0)*R*C0 + r*C0 + c%C0
    ZN = "ZN"  # (r/C0)*C*C0 + c*C0 + r%C0: the NZ of the transpose
    ZZ = "ZZ"  # ((r/16)*(C/C0) + c/C0)*16*C0 + (r%16)*C0 + c%C0

    __hash__ = object.__hash__


@frozen
class Memory:
    space: Space
    size: int  # Bytes that a kernel may use.
    alignment: int
