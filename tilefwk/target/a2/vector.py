"""Instructions of the vector pipe. Costs are the vendor's fits, with sources in different bank groups."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from tilefwk.dtypes import DataType, bfloat16, float16, float32, int8, int16, int32, int64, uint8, uint32
from tilefwk.numerics import Rounding
from tilefwk.symbolic import align_up
from tilefwk.target.hardware import REPEAT_BYTES, Layout, Pipe, Space, block_elements, square_fractal
from tilefwk.target.isa import meanings, views
from tilefwk.target.isa.meanings import PLACES
from tilefwk.target.isa.operands import mask_valid
from tilefwk.target.isa.record import Cost, Grain, Parameter, Reach, Record, Role, Traversal
from tilefwk.target.isa.rules import (
    COLS,
    ROWS,
    Operands,
    capacity_at_most,
    comparable_capacities,
    same_capacity,
    same_extent,
    same_extents,
    single,
)

Scratch = tuple[DataType, tuple[int, int]]

_FLOATS = (float16, float32)
_INTEGERS = (int16, int32)
_ARITHMETIC = (*_FLOATS, *_INTEGERS)
_WIDE = (*_ARITHMETIC, bfloat16, uint32)
_ANY = (*_WIDE, int8, uint8)

_OUT = Parameter(Role.WRITE, (Space.UB,))
_BLOCKS_OUT = Parameter(Role.WRITE, (Space.UB,), grain=Grain.BLOCK)
_IN = Parameter(Role.READ, (Space.UB,))
_BLOCKS_IN = replace(_IN, grain=Grain.BLOCK)
_REPEATS_IN = replace(_IN, grain=Grain.REPEAT)
_COLUMN_OUT = Parameter(Role.WRITE, (Space.UB,), layouts=(Layout.DN,))
_COLUMN_IN = replace(_BLOCKS_IN, layouts=(Layout.DN,))
_SCRATCH = Parameter(Role.SCRATCH, (Space.UB,), Reach.CAPACITY)
_SCALAR = Parameter(Role.SCALAR)

_EXACT = (Rounding.RINT,)
_ROUNDED = (Rounding.RINT, Rounding.ROUND, Rounding.FLOOR, Rounding.CEIL, Rounding.TRUNC)

# The legal (source, destination) pairs. Any other pair compiles, and emits no instruction.
_CONVERSIONS: dict[tuple[DataType, DataType], tuple[Rounding, ...]] = {
    (float32, float16): (*_ROUNDED, Rounding.ODD),
    **{(float32, dtype): _ROUNDED for dtype in (bfloat16, float32, int16, int32, int64)},
    **{(float16, dtype): _ROUNDED for dtype in (int32, int16, int8, uint8)},
    **dict.fromkeys([(bfloat16, int32), (int32, float32), (int16, float16), (int64, float32)], _ROUNDED),
    **dict.fromkeys([(float16, float32), (bfloat16, float32), (int16, float32)], _EXACT),
    **dict.fromkeys([(int32, int16), (int32, int64), (int64, int32), (int8, float16), (uint8, float16)], _EXACT),
}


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
        rules=(comparable_capacities,),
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
        cost=cost if cost.traversal is Traversal.SCALAR else replace(cost, traversal=Traversal.PAIRED),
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
        rules=(comparable_capacities,),
        limits=(same_extents(0, 1),),
        cost=replace(cost, traversal=Traversal.STRIDED),
    )


def _on_masks(record: Record) -> Record:
    """A bitwise instruction on bytes. It works on halfwords, so it may take one byte more than a row has."""
    parameters = tuple(replace(parameter, grain=Grain.BLOCK) for parameter in record.parameters)
    return replace(record, parameters=parameters, dtypes=_uniform((uint8,), len(parameters)))


def _shift_count(operands: Operands) -> str | None:
    bits = 8 * operands[0].dtype.itemsize
    return None if 0 <= operands[2] < bits else f"a shift by {operands[2]} is outside 0 to {bits - 1}"


def _shift_by_scalar(name: str, function: np.ufunc) -> Record:
    record = _with_scalar(name, function, _INTEGERS, Cost(1, 24))
    return replace(record, limits=(*record.limits, _shift_count))


def _partial_results(halved: bool) -> Callable[[Operands], Scratch]:
    """A row is reduced to one repeat: by pairs for a sum, and into a running result otherwise."""

    def scratch(operands: Operands) -> Scratch:
        src = operands[1]
        (rows, cols), repeat = src.capacity, REPEAT_BYTES // src.dtype.itemsize
        if cols <= repeat:
            return _one_block(operands)
        return src.dtype, (rows, repeat * (max(1, cols // repeat // 2) if halved else 1))

    return scratch


def _one_block(operands: Operands) -> Scratch:
    return operands[0].dtype, (1, block_elements(operands[0].dtype))


def _row_reductions(name: str, function: np.ufunc) -> tuple[Record, ...]:
    call = f"TROW{name.upper()}({{0}}, {{1}}, {{2}})"
    reducing = Record(
        f"row_{name}",
        Pipe.V,
        (_COLUMN_OUT, _IN, _SCRATCH),
        _uniform(_FLOATS, 2),
        meanings.reduction(function, COLS),
        call,
        scratch=_partial_results(halved=name == "sum"),
        rules=(capacity_at_most(0, COLS, 1),),
        limits=(single(0, COLS), same_extent(0, ROWS, 1, ROWS)),
        cost=Cost(1, 44, 6, Traversal.REDUCING),
    )
    # Integers and products go a block at a time, with a barrier after each, and finish on the scalar unit.
    by_blocks = replace(reducing, scratch=_one_block, cost=Cost(8 * 25, 0, 150, Traversal.SCALAR))
    if name == "prod":
        return (replace(by_blocks, dtypes=_uniform(_ARITHMETIC, 2)),)
    return reducing, replace(by_blocks, dtypes=_uniform(_INTEGERS, 2), cpp=f"{call}; tw::finish_scalar_writes()")


def _column_reduction(name: str, function: np.ufunc) -> Record:
    return Record(
        f"col_{name}",
        Pipe.V,
        (_BLOCKS_OUT, _BLOCKS_IN),
        _uniform(_ARITHMETIC, 2),
        meanings.reduction(function, ROWS),
        f"TCOL{name.upper()}({{0}}, {{1}})",
        limits=(single(0, ROWS), same_extent(0, COLS, 1, COLS)),
        cost=Cost(2.5, 15, 17, Traversal.ROWS if name == "sum" else Traversal.ROWS_TWICE),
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
        cost=Cost(cost.per_repeat, cost.startup + 24, 1 / 8, Traversal.STRIDED),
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
        rules=(same_capacity(0, COLS, 1, COLS),),
        limits=(same_extents(0, 1), single(2, ROWS), same_extent(0, COLS, 2, COLS)),
        cost=replace(cost, traversal=Traversal.ROWS),
    )


def _covers(mask: int, data: int) -> Callable[[Operands], str | None]:
    def rule(operands: Operands) -> str | None:
        needed, found = mask_valid(*operands[data].valid), operands[mask].valid
        return None if needed == found else f"the mask has valid extents {found}, but its data needs {needed}"

    return rule


def _comparisons(dtypes: tuple[DataType, ...], names: Iterable[str]) -> tuple[Record, Record]:
    of_tiles = Record(
        "compare",
        Pipe.V,
        (_BLOCKS_OUT, _REPEATS_IN, _REPEATS_IN),
        tuple((uint8, dtype, dtype) for dtype in dtypes),
        meanings.compare,
        "tw::compare<{mode}>({0}, {1}, {2})",
        modes={name: f"CmpMode::{name.upper()}" for name in names},
        rules=(same_capacity(1, ROWS, 2, ROWS), same_capacity(1, COLS, 2, COLS)),
        limits=(same_extents(1, 2), _covers(0, 1)),
        cost=Cost(1, 24, 1, Traversal.ROWS),
    )
    return of_tiles, replace(
        of_tiles,
        name="compares",
        parameters=(_BLOCKS_OUT, _REPEATS_IN, _SCALAR),
        dtypes=tuple((uint8, dtype) for dtype in dtypes),
        meaning=meanings.compare_scalar,
        rules=(),
        limits=(_covers(0, 1),),
    )


def _conversion(src: DataType, dst: DataType) -> Record:
    # Saturation is the default only for wide results. Integers are left to wrap around.
    saturation = ", SaturationMode::ON" if src.is_float and dst.is_integer and dst.itemsize < 4 else ""
    return Record(
        "convert",
        Pipe.V,
        (_OUT, _IN),
        ((dst, src),),
        meanings.convert,
        f"TCVT({{0}}, {{1}}, {{mode}}{saturation})",
        modes={rounding.value: f"RoundMode::CAST_{rounding.name}" for rounding in _CONVERSIONS[src, dst]},
        in_place=(1,) if src.itemsize == dst.itemsize else (),
        limits=(same_extents(0, 1),),
        cost=Cost(1, 32, traversal=Traversal.ROWS_AND_TAIL),
    )


def _two_to_a_byte(operands: Operands) -> str | None:
    count, held = operands[0].valid[1], operands[1].valid[1]
    return None if held == (count + 1) // 2 else f"{count} elements of 4 bits do not take {held} bytes"


def _transposed(operands: Operands) -> Scratch:
    rows, cols = operands[1].capacity
    return operands[1].dtype, (cols, align_up(rows, square_fractal(operands[1].dtype)))


def _pick(step: int) -> Record:
    """Keeps one of each `step` neighbouring elements. The vendor's table gives GatherMask half a repeat a cycle."""

    def packs(operands: Operands) -> str | None:
        dst, src = operands
        if src.valid[1] != step * dst.valid[1]:
            return f"the source has {src.valid[1]} valid columns, but {dst.valid[1]} are picked from {step} each"
        if dst.valid[0] > 1 and dst.valid[1] != dst.capacity[1]:
            return f"rows are written with no gaps, but {dst.valid[1]} of {dst.capacity[1]} columns are valid"
        return None

    return Record(
        f"pick_of_{step}",
        Pipe.V,
        (_BLOCKS_OUT, _BLOCKS_IN),
        _uniform(_WIDE, 2),
        meanings.pick(step),
        "TGATHER<decltype({0}), decltype({1}), {mode}>({0}, {1})",
        modes={name: f"MaskPattern::P{f'{1 << at:0{step}b}' * (4 // step)}" for at, name in enumerate(PLACES[:step])},
        views=views.whole_tile,
        moves_only=True,
        limits=(same_extent(0, ROWS, 1, ROWS), packs),
        cost=Cost(2, 34),
    )


def _by_width(record: Record) -> tuple[Record, ...]:
    """Division and the transcendentals take 32 elements a cycle at either width: half a float32 repeat."""
    if record.name.rpartition("_")[2] not in ("div", "exp", "log", "sqrt"):
        return (record,)
    half, single = record.dtypes
    slower = replace(record.cost, per_repeat=2 * record.cost.per_repeat)
    return replace(record, dtypes=(single,)), replace(record, dtypes=(half,), cost=slower)


_BROADCASTING = (
    ("add", np.add, _ARITHMETIC, Cost(1, 24)),
    ("sub", np.subtract, _ARITHMETIC, Cost(1, 24)),
    ("mul", np.multiply, _ARITHMETIC, Cost(1, 25)),
    ("div", np.divide, _FLOATS, Cost(2, 30)),
    ("max", np.maximum, _ARITHMETIC, Cost(1, 24)),
    ("min", np.minimum, _ARITHMETIC, Cost(1, 24)),
)
_REDUCING = (("sum", np.add), ("max", np.maximum), ("min", np.minimum), ("prod", np.multiply))
_BITWISE = (
    replace(_binary("and", np.bitwise_and, _INTEGERS, Cost(1, 20)), views=views.halfwords),
    replace(_binary("or", np.bitwise_or, _INTEGERS, Cost(1, 20)), views=views.halfwords),
    replace(_unary("not", np.invert, _INTEGERS, Cost(1, 20)), views=views.halfwords),
)
_SCALAR_LOOP = Cost(34 * 64, traversal=Traversal.SCALAR)

_RECORDS = (
    *(form(*entry) for form in (_binary, _with_column, _with_row) for entry in _BROADCASTING),
    *_BITWISE,
    *map(_on_masks, _BITWISE),
    _binary("shl", np.left_shift, _INTEGERS, _SCALAR_LOOP),
    _binary("shr", np.right_shift, _INTEGERS, _SCALAR_LOOP),
    _with_scalar("adds", np.add, _ARITHMETIC, Cost(1, 31)),
    _with_scalar("muls", np.multiply, _ARITHMETIC, Cost(1, 26)),
    _with_scalar("maxs", np.maximum, _ARITHMETIC, Cost(1, 23)),
    _with_scalar("mins", np.minimum, _ARITHMETIC, Cost(1, 30)),
    _shift_by_scalar("shls", np.left_shift),
    _shift_by_scalar("shrs", np.right_shift),
    Record(
        "axpy",
        Pipe.V,
        (Parameter(Role.UPDATE, (Space.UB,)), _IN, _SCALAR),
        (*_uniform(_FLOATS, 2), (float32, float16)),
        meanings.axpy,
        "TAXPY({0}, {1}, {2})",
        rules=(comparable_capacities,),
        limits=(same_extents(0, 1),),
        cost=Cost(1, 31, traversal=Traversal.STRIDED),
    ),
    _unary("abs", np.absolute, _FLOATS, Cost(1, 29)),
    _unary("exp", np.exp, _FLOATS, Cost(2, 31)),
    _unary("log", np.log, _FLOATS, Cost(2, 33)),
    _unary("sqrt", np.sqrt, _FLOATS, Cost(2, 39)),
    *(record for name, function in _REDUCING for record in _row_reductions(name, function)),
    _pick(2),
    _pick(4),
    *(_conversion(*pair) for pair in _CONVERSIONS),
    # A cast from bytes that hold two elements each. It converts both of the last one's, whatever the count.
    Record(
        "unpack_int4",
        Pipe.V,
        (_BLOCKS_OUT, _IN),
        ((float16, uint8),),
        meanings.unpack_int4,
        "tw::unpack_int4({0}, {1})",
        limits=(same_extent(0, ROWS, 1, ROWS), _two_to_a_byte),
        cost=Cost(1, 32, traversal=Traversal.ROWS_AND_TAIL),
    ),
    *_comparisons(_FLOATS, meanings.COMPARISONS),
    *_comparisons((int32,), ["eq"]),  # Any other mode compiles, and tests equality all the same.
    *(_column_reduction(name, function) for name, function in _REDUCING),
    Record(
        "move",
        Pipe.V,
        (_BLOCKS_OUT, _BLOCKS_IN),
        _uniform(_ANY, 2),
        meanings.copy,
        "tw::move({0}, {1})",
        views=views.halfwords_if_unlike,
        in_place=(1,),
        moves_only=True,
        limits=(same_extents(0, 1),),
        cost=Cost(1, 24),
    ),
    Record("fill", Pipe.V, (_OUT, _SCALAR), _uniform(_WIDE, 1), meanings.fill, "TEXPANDS({0}, {1})", cost=Cost(1, 24)),
    Record(
        "select",
        Pipe.V,
        (_OUT, _IN, _IN, _IN, _SCRATCH),
        tuple((dtype, uint8, dtype, dtype) for dtype in _WIDE),
        meanings.select,
        "TSEL({0}, {1}, {2}, {3}, {4})",
        in_place=(2, 3),
        scratch=lambda operands: (uint32, (1, 16)),
        rules=tuple(same_capacity(0, axis, source, axis) for source in (2, 3) for axis in (ROWS, COLS)),
        limits=(same_extents(0, 2, 3), _covers(1, 0)),
        cost=Cost(1, 0, 51, Traversal.ROWS),
    ),
    Record(
        "selects",
        Pipe.V,
        (_OUT, _IN, _IN, _SCALAR, _SCRATCH),
        tuple((dtype, uint8, dtype) for dtype in _WIDE),
        meanings.select_scalar,
        "tw::select_scalar({0}, {1}, {2}, {3}, {4})",
        in_place=(2,),
        scratch=_one_block,
        limits=(same_extents(0, 2), _covers(1, 0)),
        cost=Cost(1, 24 + 2 * 18 + 27, 1, Traversal.ROWS),  # A fill, two barriers and the select itself.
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
        cost=Cost(1, 37, 13, Traversal.SCALAR),
    ),
    Record(
        "col_expand",
        Pipe.V,
        (_BLOCKS_OUT, _BLOCKS_IN),
        _uniform(_ANY, 2),
        meanings.copy,
        "TCOLEXPAND({0}, {1})",
        moves_only=True,
        limits=(single(1, ROWS), same_extent(0, COLS, 1, COLS)),
        cost=Cost(1, 24, 1, Traversal.ROWS),
    ),
    Record(
        "transpose",
        Pipe.V,
        (_BLOCKS_OUT, _BLOCKS_IN, _SCRATCH),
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
        rules=(capacity_at_most(0, ROWS, 1),),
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
        views=views.scratch_like_destination,
        scratch=lambda operands: (int32, operands[0].capacity),
        limits=(same_extents(0, 2),),
        cost=Cost(14, 20, 47, Traversal.ROWS),
    ),
)
RECORDS = tuple(each for record in _RECORDS for each in _by_width(record))
