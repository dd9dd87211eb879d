"""The record of one op, and what rules share."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any

import tilefwk as tw
from tilefwk.frozen import frozen
from tilefwk.importers.aten.promotion import converted


class Operands(enum.Enum):
    """What a rule learns of the result that torch inferred. Whatever it returns is then converted to torch's dtype."""

    AS_GIVEN = enum.auto()
    CAST = enum.auto()  # The first operand, or each of a list, arrives in the result's dtype.
    PROMOTED = enum.auto()  # Every tensor and number does.
    SCALED = enum.auto()  # The same, but for a single factor or divisor: see `promotion.scaling`.
    COMPARED = enum.auto()  # They arrive in the dtype that the two operands meet in.
    IN_MEMORY = enum.auto()  # The first operand arrives as a `layout.StridedBase`.
    WITH_DTYPE = enum.auto()  # The result's dtype arrives as the keyword `dtype`.
    WITH_COUNT = enum.auto()  # The number of results arrives as the keyword `count`.
    WITH_DRAWS = enum.auto()  # The program's random numbers arrive as `draws`, and the first result's `dtype`.


@frozen
class Rule:
    """`function` takes the op's arguments in the order of its schema."""

    function: Callable[..., Any]
    operands: Operands = Operands.AS_GIVEN
    has_axis: bool = False  # torch lets rank 0 answer to axis 0, so such operands arrive with the shape [1].


def rules(
    operands: Operands, functions: dict[str, Callable[..., Any]], namespace: str = "aten.", has_axis: bool = False
) -> dict[str, Rule]:
    """Each key is one or more names, separated by spaces."""
    return {
        namespace + name: Rule(function, operands, has_axis)
        for names, function in functions.items()
        for name in names.split()
    }


def is_constant(value: Any, number: float) -> bool:
    return isinstance(value, int | float) and value == number


def first(x: Any, *_: Any, **__: Any) -> Any:
    return x


def along(x: tw.Tensor, dim: int, key: Any) -> tuple[Any, ...]:
    """The index that applies `key` to one axis."""
    return (*[slice(None)] * (dim % x.ndim), key, ...)


def pad_widths(x: tw.Tensor, pad: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Before and after each axis. torch lists them last axis first, and a negative one crops."""
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    return [*[(0, 0)] * (x.ndim - len(pairs)), *reversed(pairs)]


def replaced(x: tw.Tensor, key: Any, values: Any) -> tw.Tensor:
    out = x.copy()
    out[key] = converted(values, x.dtype)
    return out
