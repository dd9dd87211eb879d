"""Instructions that move data between GM and the on-chip buffers."""

from __future__ import annotations

from tilefwk.dtypes import DataType, bfloat16, bool_, float16, float32, int8, int32
from tilefwk.ir.instructions import meanings
from tilefwk.ir.instructions.record import Parameter, Reach, Record, Role, Rule
from tilefwk.ir.instructions.rules import COLS, ROWS, Operands, extent_at_most, same_extents, single
from tilefwk.ir.tile import Layout
from tilefwk.target import FRACTAL_ROWS, MAX_DMA_ROWS, MAX_MATRIX_STRIDE, Pipe, Space, block_elements

CUBE_INPUTS = (float16, bfloat16, float32, int8)

_MOVABLE = tuple(dtype for dtype in DataType if dtype is not bool_)
_MAX_GAP_BYTES = (1 << 32) - 1
_MAX_BLOCK_GAP = 65535


def _lines(window: int, most: int | None, unit_bytes: bool = False) -> Rule:
    """The rows of an ND window, or the columns of a DN one, do not overlap and are at most `most` apart."""

    def rule(operands: Operands) -> str | None:
        operand = operands[window]
        count, length = operand.extents if operand.layout is Layout.ND else operand.extents[::-1]
        if count == 1:
            return None
        if operand.stride < length:
            return f"the GM stride {operand.stride} is less than the {length} elements it steps over"
        limit = most // operand.dtype.itemsize if most and unit_bytes else most
        if limit and operand.stride > limit:
            return f"the GM stride is {operand.stride} elements; the limit is {limit}"
        return None

    return rule


def _strips(operands: Operands) -> str | None:
    window = operands[1]
    width = block_elements(window.dtype)
    length, count = window.extents if window.layout is Layout.NZ else window.extents[::-1]
    gap = window.stride // width - -(-length // FRACTAL_ROWS) * FRACTAL_ROWS
    if count > width and (window.stride % width or not 0 <= gap <= _MAX_BLOCK_GAP):
        return f"strips of fractals {window.stride} elements apart must leave a gap of 0 to {_MAX_BLOCK_GAP} blocks"
    return None


def _load(
    name: str,
    space: Space,
    layouts: tuple[Layout, Layout],
    dtypes: tuple[DataType, ...],
    cpp: str,
    *limits: Rule,
    reach: Reach = Reach.VALID,
) -> Record:
    return Record(
        name,
        Pipe.MTE2,
        (Parameter(Role.WRITE, (space,), reach, layouts[:1]), Parameter(Role.READ, (), reach, layouts[1:])),
        tuple((dtype, dtype) for dtype in dtypes),
        meanings.copy,
        cpp,
        moves_only=True,
        limits=(same_extents(0, 1), *limits),
    )


_PLAIN = (Layout.ND, Layout.ND)
_CONVERTING = ((Layout.NZ, Layout.ND), (Layout.ZN, Layout.DN))
_FROM_GM = (extent_at_most(0, ROWS, MAX_DMA_ROWS), _lines(1, _MAX_GAP_BYTES, unit_bytes=True))

RECORDS = (
    _load("load", Space.UB, _PLAIN, _MOVABLE, "TLOAD({0}, {1})", *_FROM_GM),
    _load("prefetch", Space.UB, _PLAIN, _MOVABLE, "TPREFETCH({0}, {1})", *_FROM_GM),
    *(
        _load("load", Space.L1, pair, CUBE_INPUTS, "TLOAD({0}, {1})", _lines(1, MAX_MATRIX_STRIDE))
        for pair in _CONVERTING
    ),
    *(
        _load("load_rows", Space.L1, pair, CUBE_INPUTS, "tw::load_rows({0}, {1})", _lines(1, None))
        for pair in _CONVERTING
    ),
    *(
        _load(
            "load", Space.L1, (layout, layout), CUBE_INPUTS, "tw::load_packed({0}, {1})", _strips, reach=Reach.FRACTALS
        )
        for layout in (Layout.NZ, Layout.ZN)
    ),
    _load("load", Space.L1, _PLAIN, (float32, int32, float16), "tw::load_bias({0}, {1})", single(0, ROWS)),
    Record(
        "store",
        Pipe.MTE3,
        (Parameter(Role.WRITE), Parameter(Role.READ, (Space.UB,))),
        tuple((dtype, dtype) for dtype in _MOVABLE),
        meanings.copy,
        "TSTORE({0}, {1})",
        moves_only=True,
        limits=(same_extents(0, 1), extent_at_most(1, ROWS, MAX_DMA_ROWS), _lines(0, _MAX_GAP_BYTES, unit_bytes=True)),
    ),
    Record(
        "store",
        Pipe.FIX,
        (Parameter(Role.WRITE), Parameter(Role.READ, (Space.L0C,), layouts=(Layout.NZ,))),
        ((float32, float32), (float16, float32), (bfloat16, float32), (int32, int32)),
        meanings.copy,
        "TSTORE({0}, {1})",
        limits=(same_extents(0, 1), extent_at_most(1, COLS, 4095), _lines(0, _MAX_GAP_BYTES)),
    ),
)
