"""A *vector function*: several elementwise instructions in one hardware loop, with their values in registers.

It is the instruction `fused`, whose mode spells it out. `x0` and so on are its operands, and every value is float32:

    t0 = column(x3); t1 = sub(x2, t0); t2 = exp(t1); x0 = t2; x1 = row_sum(t2)

A narrower operand is widened as it is read, and rounded to nearest as it is written. All reads come before any write.

A function of long rows is a loop over each row inside a loop over the rows. A *short* row is written out register by
register, so there is one loop, and a total of a row is a few instructions with nothing to set up.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from tilefwk.errors import UnsupportedError
from tilefwk.target.hardware import Layout
from tilefwk.target.isa.operands import Tile

LANES = 64
SHORT_ROW = 4 * LANES
EXACT_PLANE = 1 << 24  # The scalars of a half-plane are floats, so it must stay below this over the tile.

# The first four groups compute what the instructions of their names do.
UNARY = ("abs", "exp", "log", "sqrt")
BINARY = ("add", "sub", "mul", "div", "max", "min")
WITH_SCALAR = ("adds", "muls", "maxs", "mins", "fill")  # Their last argument is a scalar operand.
REDUCING = ("row_sum", "row_max", "row_min")  # Into an operand that is a column.
SPREADING = ("row", "column")  # An operand of that shape, over the whole tile.
ROUNDING = ("float16", "bfloat16")  # To that dtype and back.
EXP_OF_SUB = "exp_sub"  # The same bits as the two steps, in the time of the second.
# Of (value, other, start, down, across): the value where start + down * row + across * column > 0, or else the other.
HALF_PLANE = "half_plane"
FRACTALS = "fractals"  # Stores short rows into an operand of 16 bits that is NZ.

SCALARS = dict.fromkeys(WITH_SCALAR, 1) | {HALF_PLANE: 4}  # How many of a step's last arguments are scalars.
STORING = ("", FRACTALS, *REDUCING)

_ARGUMENTS = dict.fromkeys((*BINARY, *WITH_SCALAR, EXP_OF_SUB), 2) | {HALF_PLANE: 5}
_ARGUMENTS |= dict.fromkeys(("fill", *UNARY, *STORING, *SPREADING, *ROUNDING), 1)
_STATEMENT = re.compile(r"([tx]\d+) = (?:(\w+)\((.*)\)|([tx]\d+))")


class LaneStep(NamedTuple):
    """With no `name`, it stores its argument."""

    result: str
    name: str
    arguments: tuple[str, ...]

    def __str__(self) -> str:
        listed = ", ".join(self.arguments)
        return f"{self.result} = {self.name}({listed})" if self.name else f"{self.result} = {listed}"


def parse_function(text: str, operands: int) -> tuple[LaneStep, ...]:
    found, defined = list[LaneStep](), {f"x{position}" for position in range(operands)}
    for part in text.split("; "):
        match = _STATEMENT.fullmatch(part)
        each = match and LaneStep(match[1], match[2] or "", tuple((match[3] or match[4] or "").split(", ")))
        if not each or not _is_well_formed(each, defined):
            raise UnsupportedError(f"{part!r} is not a step of a vector function with {operands} operands")
        found.append(each)
        defined.add(each.result)
    return tuple(found)


def short_row_registers(operands: Sequence[object]) -> int:
    """The most in a row of these tiles, if they have several rows that are short. Otherwise 0."""
    shapes = [each.capacity for each in operands if isinstance(each, Tile) and each.layout is not Layout.DN]
    rows, cols = map(max, zip(*shapes, strict=True))
    return -(-cols // LANES) if rows > 1 and cols <= SHORT_ROW else 0


def has_short_rows(operands: Sequence[object]) -> bool:
    return short_row_registers(operands) > 0


def _is_well_formed(step: LaneStep, defined: set[str]) -> bool:
    writes, operands = step.name in STORING, SCALARS.get(step.name, step.name in SPREADING)
    return (
        _ARGUMENTS.get(step.name) == len(step.arguments)
        and defined.issuperset(step.arguments)
        and (step.result in defined) == writes == step.result.startswith("x")
        and all(name.startswith("x") for name in step.arguments[::-1][:operands])
    )
