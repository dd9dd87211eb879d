"""A *vector function*: several elementwise instructions in one hardware loop, with their values in registers.

It is the instruction `fused`, whose mode spells it out. `x0` and so on are its operands, and every value is float32:

    t0 = column(x3); t1 = sub(x2, t0); t2 = exp(t1); x0 = t2; x1 = row_sum(t2)

A narrower operand is widened as it is read, and rounded to nearest as it is written. All reads come before any write.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from tilefwk.errors import UnsupportedError

# The first four groups compute what the instructions of their names do.
UNARY = ("abs", "exp", "log", "sqrt")
BINARY = ("add", "sub", "mul", "div", "max", "min")
WITH_SCALAR = ("adds", "muls", "maxs", "mins", "fill")  # Their last argument is a scalar operand.
REDUCING = ("row_sum", "row_max", "row_min")  # Into an operand that is a column.
SPREADING = ("row", "column")  # An operand of that shape, over the whole tile.
ROUNDING = ("float16", "bfloat16")  # To that dtype and back.

_ARGUMENTS = dict.fromkeys((*BINARY, *WITH_SCALAR), 2)
_ARGUMENTS |= dict.fromkeys(("", "fill", *UNARY, *REDUCING, *SPREADING, *ROUNDING), 1)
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


def _is_well_formed(step: LaneStep, defined: set[str]) -> bool:
    writes, takes_operand = step.name in ("", *REDUCING), step.name in (*WITH_SCALAR, *SPREADING)
    return (
        _ARGUMENTS.get(step.name) == len(step.arguments)
        and defined.issuperset(step.arguments)
        and (step.result in defined) == writes == step.result.startswith("x")
        and (step.arguments[-1].startswith("x") or not takes_operand)
    )
