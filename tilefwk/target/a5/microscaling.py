"""The block-scaled matmul, and the way of its scales from GM through L1 to the buffers beside L0A and L0B.

The elements take the way of any other operand. Those of 4 bits go as int8, two along K to a byte, since a fractal of
them has the same bytes. The left scales are [M, K / 32] in ZZ, and the right ones [K / 32, N] in NN.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from tilefwk.dtypes import FLOAT8, SCALED_BLOCK, float8_e8m0fnu, float32, int8
from tilefwk.target.a5 import cube
from tilefwk.target.hardware import SCALES_PER_FRACTAL, Layout, Pipe, Space, fractal_units
from tilefwk.target.isa import meanings
from tilefwk.target.isa.record import Grain, Parameter, Reach, Record, Role, Rule
from tilefwk.target.isa.rules import COLS, ROWS, Operands, capacity_at_most, inside_source, same_extent, same_extents

_SCALES = ((float8_e8m0fnu, float8_e8m0fnu),)
_SCALAR = Parameter(Role.SCALAR)
_MOST_FRACTALS = 255  # That one move to L0 takes, along either axis.


def _in_pairs(along_k: int) -> Rule:
    def rule(operands: Operands) -> str | None:
        count = operands[0].valid[along_k]
        return f"scales move in pairs, and there are {count} along K" if count % SCALES_PER_FRACTAL else None

    return rule


def _lines_of_pairs(along_k: int) -> Rule:
    def rule(operands: Operands) -> str | None:
        window = operands[1]
        length, stride = window.extents[along_k], window.stride
        if window.extents[1 - along_k] == 1 or (stride >= length and stride % SCALES_PER_FRACTAL == 0):
            return None
        return f"the GM stride {stride} must be even, and at least the {length} scales that it steps over"

    return rule


def _transfers(space: Space, layout: Layout, plain: Layout, along_k: int) -> Iterator[Record]:
    fractal = fractal_units(float8_e8m0fnu, layout)
    yield Record(
        "load",
        Pipe.MTE2,
        (
            Parameter(Role.WRITE, (Space.L1,), layouts=(layout,), grain=Grain.FRACTAL),
            Parameter(Role.READ, layouts=(plain,)),
        ),
        _SCALES,
        meanings.copy,
        "tw::load_scales({0}, {1})",
        moves_only=True,
        limits=(same_extents(0, 1), _in_pairs(along_k), _lines_of_pairs(along_k)),
    )
    yield Record(
        "extract",
        Pipe.MTE1,
        (
            Parameter(Role.WRITE, (space,), Reach.FRACTALS, (layout,)),
            Parameter(Role.READ, (Space.L1,), Reach.CAPACITY, (layout,)),
            _SCALAR,
            _SCALAR,
        ),
        _SCALES,
        meanings.extract,
        "TEXTRACT({0}, {1}, {2}, {3})",
        moves_only=True,
        indices=True,
        rules=tuple(capacity_at_most(0, axis, _MOST_FRACTALS * fractal[axis]) for axis in (ROWS, COLS)),
        limits=(inside_source, _in_pairs(along_k)),
    )


def _whole_steps(packing: int) -> Rule:
    step = SCALES_PER_FRACTAL * SCALED_BLOCK

    def rule(operands: Operands) -> str | None:
        room, k = (packing * extents[COLS] for extents in (operands[1].capacity, operands[1].valid))
        scales = operands[3].valid[COLS]
        if room % step or k % step:
            return f"K is {k} with room for {room}, and both must be multiples of {step}"
        return None if k == scales * SCALED_BLOCK else f"a K of {k} needs {k // SCALED_BLOCK} scales, not {scales}"

    return rule


def _matmuls(name: str, like: str, meaning: meanings.Meaning, accumulates: str) -> Iterator[Record]:
    """The operands of the plain matmul, and then the scales of each side."""
    plain = next(record for record in cube.RECORDS if record.name == like)
    scales = (
        Parameter(Role.READ, (Space.L0A_MX,), layouts=(Layout.ZZ,), grain=Grain.FRACTAL, scales=1),
        Parameter(Role.READ, (Space.L0B_MX,), layouts=(Layout.NN,), grain=Grain.FRACTAL, scales=2),
    )
    agreements = same_extent(1, ROWS, 3, ROWS), same_extent(2, COLS, 4, COLS), same_extent(3, COLS, 4, ROWS)
    for packing, pairs in ((1, product(FLOAT8, repeat=2)), (2, [(int8, int8)])):
        yield replace(
            plain,
            name=name,
            parameters=(*plain.parameters, *scales),
            dtypes=tuple((float32, a, b, float8_e8m0fnu, float8_e8m0fnu) for a, b in pairs),
            meaning=meaning,
            cpp=f"tw::matmul_mx<{accumulates}>({{0}}, {{1}}, {{2}}, {{3}}, {{4}})",
            limits=(*plain.limits, *agreements, _whole_steps(packing)),
            packing=packing,
        )


RECORDS = (
    *_transfers(Space.L0A_MX, Layout.ZZ, Layout.ND, COLS),
    *_transfers(Space.L0B_MX, Layout.NN, Layout.DN, ROWS),
    *_matmuls("matmul_mx", "matmul", meanings.matmul_mx, "false"),
    *_matmuls("matmul_mx_acc", "matmul_acc", meanings.matmul_mx_acc, "true"),
)
