"""Instructions of the vector pipe. Costs are the vendor's fits, with sources in different bank groups."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilefwk.dtypes import DataType, bfloat16, float16, float32, int8, int16, int32, int64, uint8, uint32
from tilefwk.ir.instructions import meanings
from tilefwk.ir.instructions.record import Cost, Parameter, Reach, Record, Role
from tilefwk.ir.instructions.rules import COLS, ROWS, Operands, same_extent, same_extents, single, square_fractal
from tilefwk.ir.numerics import Rounding
from tilefwk.ir.tile import Layout
from tilefwk.symbolic import Expr, align_up, ceil_div
from tilefwk.target import BLOCK_BYTES, Pipe, Space, block_elements

Scratch = tuple[DataType, tuple[int, int]]

_FLOATS = (float16, float32)
_INTEGERS = (int16, int32)
_ARITHMETIC = (*_FLOATS, *_INTEGERS)
_WIDE = (*_ARITHMETIC, bfloat16, uint32)
_ANY = (*_WIDE, int8, uint8)

_OUT = Parameter(Role.WRITE, (Space.UB,))
_IN = Parameter(Role.READ, (Space.UB,))
_COLUMN_OUT = Parameter(Role.WRITE, (Space.UB,), layouts=(Layout.DN,))
_COLUMN_IN = Parameter(Role.READ, (Space.UB,), layouts=(Layout.DN,))
_SCRATCH = Parameter(Role.SCRATCH, (Space.UB,), Reach.CAPACITY)
_SCALAR = Parameter(Role.SCALAR)

_EXACT = (Rounding.RINT,)
_ROUNDED = (Rounding.RINT, Rounding.ROUND, Rounding.FLOOR, Rounding.CEIL, Rounding.TRUNC)

# The legal (source, destination) pairs. Any other pair compiles, and emits no instruction.
CONVERSIONS: dict[tuple[DataType, DataType], tuple[Rounding, ...]] = {
    (float32, float16): (*_ROUNDED, Rounding.ODD),
    **{(float32, dtype): _ROUNDED for dtype in (bfloat16, float32, int16, int32, int64)},
    **{(float16, dtype): _ROUNDED for dtype in (int32, int16, int8, uint8)},
    **dict.fromkeys([(bfloat16, int32), (int32, float32), (int16, float16), (int64, float32)], _ROUNDED),
    **dict.fromkeys([(float16, float32), (bfloat16, float32), (int16, float32)], _EXACT),
    **dict.fromkeys([(int32, int16), (int32, int64), (int64, int32), (int8, float16), (uint8, float16)], _EXACT),
}


def mask_capacity(rows: int, cols: int) -> tuple[int, int]:
    """The capacity of the uint8 mask for comparing tiles of capacity [rows, cols]."""
    return rows, align_up(-(-cols // 8), BLOCK_BYTES)


def mask_valid(rows: Expr, cols: Expr) -> tuple[Expr, Expr]:
    return rows, ceil_div(cols, 8)


def _uniform(dtypes: tuple[DataType, ...], count: int) -> tuple[tuple[DataType, ...], ...]:
    return tuple((dtype,) * count for dtype in dtypes)


def _unary(name: str, function: np.ufunc, dtypes: tuple[DataType, ...], cost: Cost) -> Record:
    return Record(
        name,
        Pipe.V,
        (_OUT, _IN),
        _uniform(dtypes, 2),
        meanings.elementwise(function),
        f"T{name.upper()}({{0}}, {{1}})",
        in_place=(1,),
        limits=(same_extents(0, 1),),
        cost=cost,
    )


def _binary(name: str, function: np.ufunc, dtypes: tuple[DataType, ...], cost: Cost) -> Record:
    return Record(
        name,
        Pipe.V,
        (_OUT, _IN, _IN),
        _uniform(dtypes, 3),
        meanings.elementwise(function),
        f"T{name.upper()}({{0}}, {{1}}, {{2}})",
        in_place=(1, 2),
        limits=(same_extents(0, 1, 2),),
        cost=cost,
    )


def _with_scalar(name: str, function: np.ufunc, dtypes: tuple[DataType, ...], cost: Cost) -> Record:
    return Record(
        name,
        Pipe.V,
        (_OUT, _IN, _SCALAR),
        _uniform(dtypes, 2),
        meanings.with_scalar(function),
        f"T{name.upper()}({{0}}, {{1}}, {{2}})",
        in_place=(1,),
        limits=(same_extents(0, 1),),
        cost=cost,
    )


def _like(position: int) -> Callable[[Operands], Scratch]:
    return lambda operands: (operands[position].dtype, operands[position].capacity)


def _row_reduction(name: str, function: np.ufunc, cost: Cost) -> Record:
    return Record(
        f"row_{name}",
        Pipe.V,
        (_COLUMN_OUT, _IN, _SCRATCH),
        _uniform(_ARITHMETIC, 2),
        meanings.reduction(function, COLS),
        f"TROW{name.upper()}({{0}}, {{1}}, {{2}})",
        scratch=_like(1),
        limits=(single(0, COLS), same_extent(0, ROWS, 1, ROWS)),
        cost=cost,
    )


def _column_reduction(name: str, function: np.ufunc) -> Record:
    return Record(
        f"col_{name}",
        Pipe.V,
        (_OUT, _IN),
        _uniform(_ARITHMETIC, 2),
        meanings.reduction(function, ROWS),
        f"TCOL{name.upper()}({{0}}, {{1}})",
        limits=(single(0, ROWS), same_extent(0, COLS, 1, COLS)),
        cost=Cost(2.5, 15, 17),
    )


def _block_per_row(operands: Operands) -> Scratch:
    dst = operands[0]
    return dst.dtype, (align_up(dst.capacity[0], 8), block_elements(dst.dtype))


def _with_column(name: str, function: np.ufunc, dtypes: tuple[DataType, ...], cost: Cost) -> Record:
    return Record(
        f"row_expand_{name}",
        Pipe.V,
        (_OUT, _IN, _COLUMN_IN, _SCRATCH),
        _uniform(dtypes, 3),
        meanings.elementwise(function),
        f"TROWEXPAND{name.upper()}({{0}}, {{1}}, {{2}}, {{3}})",
        in_place=(1,),
        scratch=_block_per_row,
        limits=(same_extents(0, 1), single(2, COLS), same_extent(0, ROWS, 2, ROWS)),
        cost=Cost(cost.per_repeat, cost.startup + 24, 1 / 8),
    )


def _with_row(name: str, function: np.ufunc, dtypes: tuple[DataType, ...], cost: Cost) -> Record:
    return Record(
        f"col_expand_{name}",
        Pipe.V,
        (_OUT, _IN, _IN),
        _uniform(dtypes, 3),
        meanings.elementwise(function),
        f"TCOLEXPAND{name.upper()}({{0}}, {{1}}, {{2}})",
        in_place=(1,),
        limits=(same_extents(0, 1), single(2, ROWS), same_extent(0, COLS, 2, COLS)),
        cost=cost,
    )


def _covers(mask: int, data: int) -> Callable[[Operands], str | None]:
    def rule(operands: Operands) -> str | None:
        needed, found = mask_valid(*operands[data].valid), operands[mask].valid
        return None if needed == found else f"the mask has valid extents {found}, but its data needs {needed}"

    return rule


def _transposed(operands: Operands) -> Scratch:
    rows, cols = operands[1].capacity
    return operands[1].dtype, (cols, align_up(rows, square_fractal(operands[1].dtype)))


_BROADCASTING = (
    ("add", np.add, _ARITHMETIC, Cost(1, 24)),
    ("sub", np.subtract, _ARITHMETIC, Cost(1, 24)),
    ("mul", np.multiply, _ARITHMETIC, Cost(1, 25)),
    ("div", np.divide, _FLOATS, Cost(2, 30)),
    ("max", np.maximum, _ARITHMETIC, Cost(1, 24)),
    ("min", np.minimum, _ARITHMETIC, Cost(1, 24)),
)
_REDUCING = (("sum", np.add), ("max", np.maximum), ("min", np.minimum), ("prod", np.multiply))
_SCALAR_LOOP = Cost(per_repeat=34 * 64)
_COMPARISONS = {name: f"CmpMode::{name.upper()}" for name in meanings.COMPARISONS}

RECORDS = (
    *(form(*entry) for form in (_binary, _with_column, _with_row) for entry in _BROADCASTING),
    _binary("and", np.bitwise_and, _INTEGERS, Cost(1, 20)),
    _binary("or", np.bitwise_or, _INTEGERS, Cost(1, 20)),
    _binary("shl", np.left_shift, _INTEGERS, _SCALAR_LOOP),
    _binary("shr", np.right_shift, _INTEGERS, _SCALAR_LOOP),
    _with_scalar("adds", np.add, _ARITHMETIC, Cost(1, 31)),
    _with_scalar("muls", np.multiply, _ARITHMETIC, Cost(1, 26)),
    _with_scalar("maxs", np.maximum, _ARITHMETIC, Cost(1, 23)),
    _with_scalar("mins", np.minimum, _ARITHMETIC, Cost(1, 30)),
    _with_scalar("shls", np.left_shift, _INTEGERS, Cost(1, 24)),
    _with_scalar("shrs", np.right_shift, _INTEGERS, Cost(1, 24)),
    _unary("not", np.invert, _INTEGERS, Cost(1, 20)),
    _unary("abs", np.absolute, _FLOATS, Cost(1, 29)),
    _unary("exp", np.exp, _FLOATS, Cost(2, 31)),
    _unary("log", np.log, _FLOATS, Cost(2, 33)),
    _unary("sqrt", np.sqrt, _FLOATS, Cost(2, 39)),
    *(_row_reduction(name, function, Cost(1, 44, 6)) for name, function in _REDUCING),
    *(_column_reduction(name, function) for name, function in _REDUCING),
    Record(
        "move",
        Pipe.V,
        (_OUT, _IN),
        _uniform(_ANY, 2),
        meanings.copy,
        "TMOV({0}, {1})",
        in_place=(1,),
        moves_only=True,
        limits=(same_extents(0, 1),),
        cost=Cost(1, 24),
    ),
    Record("fill", Pipe.V, (_OUT, _SCALAR), _uniform(_WIDE, 1), meanings.fill, "TEXPANDS({0}, {1})", cost=Cost(1, 24)),
    Record(
        "convert",
        Pipe.V,
        (_OUT, _IN),
        tuple((dst, src) for src, dst in CONVERSIONS),
        meanings.convert,
        "TCVT({0}, {1}, {mode})",
        modes={rounding.value: f"RoundMode::CAST_{rounding.name}" for rounding in Rounding},
        in_place=(1,),
        limits=(same_extents(0, 1),),
        cost=Cost(1, 32),
    ),
    Record(
        "compare",
        Pipe.V,
        (_OUT, _IN, _IN),
        tuple((uint8, dtype, dtype) for dtype in (*_FLOATS, int32)),
        meanings.compare,
        "TCMP({0}, {1}, {2}, {mode})",
        modes=_COMPARISONS,
        limits=(same_extents(1, 2), _covers(0, 1)),
        cost=Cost(1, 24, 1),
    ),
    Record(
        "compares",
        Pipe.V,
        (_OUT, _IN, _SCALAR),
        tuple((uint8, dtype) for dtype in (*_FLOATS, int32)),
        meanings.compare_scalar,
        "TCMPS({0}, {1}, {2}, {mode})",
        modes=_COMPARISONS,
        limits=(_covers(0, 1),),
        cost=Cost(1, 24, 1),
    ),
    Record(
        "select",
        Pipe.V,
        (_OUT, _IN, _IN, _IN, _SCRATCH),
        tuple((dtype, uint8, dtype, dtype) for dtype in _WIDE),
        meanings.select,
        "TSEL({0}, {1}, {2}, {3}, {4})",
        in_place=(2, 3),
        scratch=lambda operands: (uint32, (1, 16)),
        limits=(same_extents(0, 2, 3), _covers(1, 0)),
        cost=Cost(1, 0, 51),
    ),
    Record(
        "row_expand",
        Pipe.V,
        (_OUT, _COLUMN_IN),
        _uniform(_WIDE, 2),
        meanings.copy,
        "TROWEXPAND({0}, {1})",
        moves_only=True,
        limits=(single(1, COLS), same_extent(0, ROWS, 1, ROWS)),
        cost=Cost(1, 37, 13),
    ),
    Record(
        "col_expand",
        Pipe.V,
        (_OUT, _IN),
        _uniform(_ANY, 2),
        meanings.copy,
        "TCOLEXPAND({0}, {1})",
        moves_only=True,
        limits=(single(1, ROWS), same_extent(0, COLS, 1, COLS)),
        cost=Cost(1, 24, 1),
    ),
    Record(
        "transpose",
        Pipe.V,
        (_OUT, _IN, _SCRATCH),
        _uniform(_ANY, 2),
        meanings.transpose,
        "TTRANS({0}, {1}, {2})",
        moves_only=True,
        scratch=_transposed,
        limits=(same_extent(0, ROWS, 1, COLS), same_extent(0, COLS, 1, ROWS)),
        cost=Cost(3, 48),
    ),
    Record(
        "iota",
        Pipe.V,
        (_OUT, _SCALAR, _SCRATCH),
        ((int32,),),
        meanings.iota,
        "tw::iota({0}, {1}, {2})",
        scratch=lambda operands: (float32, (1, 192)),
        limits=(single(0, ROWS),),
        cost=Cost(1, 200),
    ),
    Record(
        "gather",
        Pipe.V,
        (_OUT, Parameter(Role.READ, (Space.UB,), Reach.CAPACITY), _IN, _SCRATCH),
        tuple((dtype, dtype, int32) for dtype in _WIDE),
        meanings.gather,
        "TGATHER({0}, {1}, {2}, {3})",
        moves_only=True,
        scratch=_like(2),
        limits=(same_extents(0, 2),),
        cost=Cost(14, 20, 47),
    ),
)
