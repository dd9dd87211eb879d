"""Instructions of a cube core that stay on chip."""

from __future__ import annotations

from dataclasses import replace

from tilefwk.dtypes import accumulator_of, bfloat16, float16, float32, int32
from tilefwk.target.a2.limits import MAX_DRAINED_COLUMNS
from tilefwk.target.a2.transfer import CUBE_INPUTS
from tilefwk.target.hardware import Layout, Pipe, Space
from tilefwk.target.isa import meanings, views
from tilefwk.target.isa.record import Grain, Parameter, Reach, Record, Role, Rule
from tilefwk.target.isa.rules import (
    COLS,
    ROWS,
    Operands,
    capacity_at_most,
    inside_source,
    same_capacity,
    same_extent,
    same_extents,
    single,
)

_FRACTAL = (Layout.NZ, Layout.ZN)
_SCALAR = Parameter(Role.SCALAR)
_BIAS_BYTES = 64


def _is_zero(operands: Operands) -> str | None:
    return None if operands[1] == 0 else f"L1 can only be filled with 0, not {operands[1]}"


def _whole_bias_blocks(operands: Operands) -> str | None:
    dst, src = operands
    if dst.capacity == src.capacity and dst.capacity[0] == 1 and src.nbytes % _BIAS_BYTES == 0:
        return None
    return f"a bias is one row of a multiple of {_BIAS_BYTES} bytes, with the same capacity in L1 and the bias table"


def _has_room(operands: Operands) -> str | None:
    dst, src = operands
    if all(size <= room for size, room in zip(src.capacity, dst.capacity, strict=True)):
        return None
    return f"the source's capacity {src.capacity} is more than the destination's, {dst.capacity}"


def _extract(space: Space, layout: Layout) -> Record:
    return Record(
        "extract",
        Pipe.MTE1,
        (
            Parameter(Role.WRITE, (space,), Reach.FRACTALS, (layout,), Grain.SQUARE),
            Parameter(Role.READ, (Space.L1,), Reach.CAPACITY, _FRACTAL),
            _SCALAR,
            _SCALAR,
        ),
        tuple((dtype, dtype) for dtype in CUBE_INPUTS),
        meanings.extract,
        "TEXTRACT({0}, {1}, {2}, {3})",
        moves_only=True,
        indices=True,
        limits=(inside_source,),
    )


def _matmul(name: str, role: Role, meaning: meanings.Meaning, cpp: str, *, bias: bool = False) -> Record:
    parameters = (
        Parameter(role, (Space.L0C,), layouts=(Layout.NZ,), grain=Grain.SQUARE),
        Parameter(Role.READ, (Space.L0A,), Reach.DEPTH, (Layout.ZZ,), Grain.SQUARE),
        Parameter(Role.READ, (Space.L0B,), Reach.DEPTH, (Layout.ZN,), Grain.SQUARE),
        Parameter(Role.READ, (Space.BIAS,), grain=Grain.TILE),
    )
    limits: tuple[Rule, ...] = (
        same_extent(0, ROWS, 1, ROWS),
        same_extent(1, COLS, 2, ROWS),
        same_extent(0, COLS, 2, COLS),
        *((single(3, ROWS), same_extent(0, COLS, 3, COLS)) if bias else ()),
    )
    count = 4 if bias else 3
    dtypes = tuple((accumulator_of(dtype), dtype, dtype, accumulator_of(dtype))[:count] for dtype in CUBE_INPUTS)
    rules = (same_capacity(0, ROWS, 1, ROWS), same_capacity(1, COLS, 2, ROWS), same_capacity(0, COLS, 2, COLS))
    return Record(name, Pipe.M, parameters[:count], dtypes, meaning, cpp, rules=rules, limits=limits)


# It only narrows, and it moves whole fractals, so the last ones end in junk.
_DRAIN = Record(
    "drain",
    Pipe.FIX,
    (
        Parameter(Role.WRITE, (Space.L1,), layouts=(Layout.NZ,), grain=Grain.SQUARE),
        Parameter(Role.READ, (Space.L0C,), layouts=(Layout.NZ,), grain=Grain.SQUARE),
    ),
    ((float16, float32), (bfloat16, float32)),
    meanings.copy,
    "tw::drain({0}, {1})",
    rules=(_has_room, capacity_at_most(1, COLS, MAX_DRAINED_COLUMNS)),
    limits=(same_extents(0, 1),),
)

RECORDS = (
    _extract(Space.L0A, Layout.ZZ),
    _extract(Space.L0B, Layout.ZN),
    Record(
        "move",
        Pipe.MTE1,
        (Parameter(Role.WRITE, (Space.BIAS,), grain=Grain.TILE), Parameter(Role.READ, (Space.L1,), grain=Grain.TILE)),
        ((float32, float32), (int32, int32), (float32, float16)),
        meanings.copy,
        "TMOV({0}, {1})",
        rules=(_whole_bias_blocks,),
        limits=(same_extents(0, 1),),
    ),
    # A device zeroes the rows below the valid ones and the blocks to their right. The rest of each row's last block
    # is zero already, from the load that wrote these valid extents.
    Record(
        "zero_pad",
        Pipe.MTE2,
        (Parameter(Role.UPDATE, (Space.L1,), Reach.CAPACITY, _FRACTAL),),
        tuple((dtype,) for dtype in CUBE_INPUTS),
        meanings.zero_pad,
        "TFILLPAD({0}, {0})",
        views=views.as_nz,
        moves_only=True,
        takes_valid=True,
    ),
    Record(
        "fill",
        Pipe.MTE2,
        (Parameter(Role.WRITE, (Space.L1,), Reach.CAPACITY, _FRACTAL), _SCALAR),
        tuple((dtype,) for dtype in CUBE_INPUTS),
        meanings.fill,
        "TEXPANDS({0}, {1})",
        views=views.whole_tile,
        rules=(_is_zero,),
    ),
    _matmul("matmul", Role.WRITE, meanings.matmul, "TMATMUL({0}, {1}, {2})"),
    _matmul("matmul_acc", Role.UPDATE, meanings.matmul_acc, "TMATMUL_ACC({0}, {0}, {1}, {2})"),
    _matmul("matmul_bias", Role.WRITE, meanings.matmul_bias, "TMATMUL_BIAS({0}, {1}, {2}, {3})", bias=True),
    _DRAIN,
    replace(_DRAIN, name="drain_relu", meaning=meanings.rectify, cpp="tw::drain<ReluPreMode::NormalRelu>({0}, {1})"),
)
