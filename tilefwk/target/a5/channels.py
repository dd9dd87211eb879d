"""The direct paths between the cube and the vector cores of a block. Each writes another core's memory."""

from __future__ import annotations

from tilefwk.dtypes import Array, bfloat16, float16, float32, int32
from tilefwk.target.a2.limits import MAX_DRAINED_COLUMNS
from tilefwk.target.a2.transfer import CUBE_INPUTS
from tilefwk.target.a5.costs import cost_of
from tilefwk.target.hardware import Layout, Pipe, Space
from tilefwk.target.isa import meanings
from tilefwk.target.isa.record import Grain, Parameter, Record, Role
from tilefwk.target.isa.rules import COLS, Operands, capacity_at_most, same_extent, same_extents

_NZ = (Layout.NZ,)
_AS_THEY_ARE = tuple((dtype, dtype) for dtype in CUBE_INPUTS)


def _drain_out(dst: Array, sums: Array, row: int, mode: str) -> None:
    dst[...] = sums[row : row + len(dst)]


def _rows_within(operands: Operands) -> str | None:
    dst, sums, row = operands
    if 0 <= row <= sums.valid[0] - dst.valid[0]:
        return None
    return f"{dst.valid[0]} rows from row {row} leave the accumulator, which has {sums.valid[0]}"


RECORDS = (
    # Some rows of an accumulator, to the vector core that the mode names.
    Record(
        "drain_out",
        Pipe.FIX,
        (
            Parameter(Role.WRITE, (Space.UB,), grain=Grain.BLOCK, in_parts=True, is_remote=True),
            Parameter(Role.READ, (Space.L0C,), layouts=_NZ, grain=Grain.SQUARE),
            Parameter(Role.SCALAR),
        ),
        ((float32, float32), (float16, float32), (bfloat16, float32), (int32, int32)),
        _drain_out,
        "tw::drain_out<{mode}>({0}, {1}, {2})",
        modes={"to_first": "AccToVecMode::SingleModeVec0", "to_second": "AccToVecMode::SingleModeVec1"},
        indices=True,
        rules=(capacity_at_most(1, COLS, MAX_DRAINED_COLUMNS),),
        limits=(_rows_within, same_extent(0, COLS, 1, COLS)),
    ),
    # The way to L1 changes no layout, so the vector pipe makes the fractals first.
    Record(
        "to_fractals",
        Pipe.V,
        (Parameter(Role.WRITE, (Space.UB,), layouts=_NZ, grain=Grain.BLOCK), Parameter(Role.READ, (Space.UB,))),
        _AS_THEY_ARE,
        meanings.copy,
        "tw::to_fractals({0}, {1})",
        moves_only=True,
        limits=(same_extents(0, 1),),
        cost=cost_of("to_fractals", (float16,)),
    ),
    Record(
        "insert",
        Pipe.MTE3,
        (
            Parameter(Role.WRITE, (Space.L1,), layouts=_NZ, grain=Grain.BLOCK, in_parts=True, is_remote=True),
            Parameter(Role.READ, (Space.UB,), layouts=_NZ, grain=Grain.BLOCK),
        ),
        _AS_THEY_ARE,
        meanings.copy,
        "TINSERT({0}, {1}, uint16_t(0), uint16_t(0))",
        moves_only=True,
        limits=(same_extents(0, 1),),
    ),
)
