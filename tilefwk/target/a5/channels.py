"""The direct paths between the cube and the vector cores of a block. Each writes another core's memory."""

from __future__ import annotations

from dataclasses import replace

from tilefwk.dtypes import Array, bfloat16, float16, float32, int32
from tilefwk.target.a2.limits import MAX_DRAINED_COLUMNS
from tilefwk.target.a2.transfer import CUBE_INPUTS
from tilefwk.target.a5.costs import cost_of
from tilefwk.target.hardware import Layout, Pipe, Space
from tilefwk.target.isa import meanings
from tilefwk.target.isa.record import Grain, Parameter, Reach, Record, Role
from tilefwk.target.isa.rules import COLS, Operands, capacity_at_most, same_extent, same_extents

_NZ = (Layout.NZ,)
_AS_THEY_ARE = tuple((dtype, dtype) for dtype in CUBE_INPUTS)
# Rows are filled up to whole blocks with zeros, so that a matmul may end its K anywhere along them.
FRACTALS = Parameter(Role.WRITE, (Space.UB,), Reach.DEPTH, _NZ)


def copy_with_zeros(dst: Array, src: Array) -> None:
    dst[:, : src.shape[1]], dst[:, src.shape[1] :] = src, 0


def _drain_out(dst: Array, sums: Array, row: int, mode: str) -> None:
    dst[...] = sums[row : row + len(dst)]


def _rows_within(operands: Operands) -> str | None:
    dst, sums, row = operands
    if 0 <= row <= sums.valid[0] - dst.valid[0]:
        return None
    return f"{dst.valid[0]} rows from row {row} leave the accumulator, which has {sums.valid[0]}"


def _drain_halves(first: Array, second: Array, sums: Array) -> None:
    first[...], second[...] = sums[: len(first)], sums[len(first) :]


def _at_one_address(operands: Operands) -> str | None:
    return None if operands[0] == operands[1] else "both vector cores take their rows in the same tile"


def _half_the_rows(operands: Operands) -> str | None:
    rows, whole = operands[0].valid[0], operands[2].valid[0]
    return None if 2 * rows == whole else f"{rows} rows are not half of the accumulator's {whole}"


_OF_A_VECTOR_CORE = Parameter(Role.WRITE, (Space.UB,), grain=Grain.BLOCK, in_parts=True, is_remote=True)
_SUMS = Parameter(Role.READ, (Space.L0C,), layouts=_NZ, grain=Grain.SQUARE)

RECORDS = (
    # Some rows of an accumulator, to the vector core that the mode names.
    Record(
        "drain_out",
        Pipe.FIX,
        (_OF_A_VECTOR_CORE, _SUMS, Parameter(Role.SCALAR)),
        ((float32, float32), (float16, float32), (bfloat16, float32), (int32, int32)),
        _drain_out,
        "tw::drain_out<{mode}>({0}, {1}, {2})",
        modes={"to_first": "AccToVecMode::SingleModeVec0", "to_second": "AccToVecMode::SingleModeVec1"},
        indices=True,
        rules=(capacity_at_most(1, COLS, MAX_DRAINED_COLUMNS),),
        limits=(_rows_within, same_extent(0, COLS, 1, COLS)),
    ),
    # Half of its rows to each vector core, side by side, so in the time that one half takes.
    Record(
        "drain_halves",
        Pipe.FIX,
        (_OF_A_VECTOR_CORE, _OF_A_VECTOR_CORE, _SUMS),
        ((float32,) * 3, (int32,) * 3),
        _drain_halves,
        "tw::drain_halves({0}, {2})",
        rules=(_at_one_address, capacity_at_most(2, COLS, MAX_DRAINED_COLUMNS)),
        limits=(_half_the_rows, same_extent(0, COLS, 2, COLS)),
    ),
    # The way to L1 changes no layout, so the vector pipe makes the fractals first.
    Record(
        "to_fractals",
        Pipe.V,
        (FRACTALS, Parameter(Role.READ, (Space.UB,))),
        _AS_THEY_ARE,
        copy_with_zeros,
        "tw::to_fractals({0}, {1})",
        moves_only=True,
        limits=(same_extents(0, 1),),
        cost=cost_of("to_fractals", (float16,)),
    ),
    Record(
        "insert",
        Pipe.MTE3,
        (
            Parameter(Role.WRITE, (Space.L1,), Reach.DEPTH, _NZ, grain=Grain.BLOCK, in_parts=True, is_remote=True),
            replace(FRACTALS, role=Role.READ),
        ),
        _AS_THEY_ARE,
        meanings.copy,
        "TINSERT({0}, {1}, uint16_t(0), uint16_t(0))",
        moves_only=True,
        limits=(same_extents(0, 1),),
    ),
)
