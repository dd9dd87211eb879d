"""Giving symbols their values, from the shapes that actual tensors have."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tilefwk.errors import ShapeError
from tilefwk.ir.common import Dims
from tilefwk.symbolic import Expr, Symbol, bounds, evaluate, split_linear, symbols_in


def check_range(size: Symbol, value: int, source: str = "") -> None:
    low, high = bounds(size)
    if value < low or value > high or value % size.multiple_of:
        limit = f"at least {low}" if value < low else f"at most {high}" if value > high else None
        rule = limit or f"a multiple of {size.multiple_of}"
        raise ShapeError(f"{size} is {value}{source}, but must be {rule}; change the value or the declaration")


def solvable_for(size: Expr, known: Iterable[str]) -> Symbol | None:
    """The one symbol of `size` that is not `known`, if `size` is linear in it."""
    names = set(known)
    unknown = [symbol for symbol in symbols_in(size) if symbol.name not in names]
    if len(unknown) != 1 or unknown[0] in symbols_in(*split_linear(size, unknown[0])):
        return None
    return unknown[0]


def check_solvable(tensors: Sequence[tuple[str, Dims]], given: Iterable[str]) -> None:
    """Raise unless shapes like these tell the value of every symbol in them that is not `given`."""
    known, pending = set(given), [(name, size) for name, shape in tensors for size in shape]
    while solved := {symbol.name for _, size in pending if (symbol := solvable_for(size, known)) is not None}:
        known |= solved
    for name, size in pending:
        if any(symbol.name not in known for symbol in symbols_in(size)):
            raise _unsolvable(name, size)


def _unsolvable(name: str, size: Expr) -> ShapeError:
    return ShapeError(
        f"the symbols in {size}, a size of {name}, cannot be told from the shapes; "
        "let each stand alone in some annotation, or pass it as an int argument"
    )


def match_shapes(tensors: Sequence[tuple[str, Dims, tuple[int, ...]]], values: dict[str, int]) -> None:
    """Check each (name, declared shape, actual shape), and add the values that they imply to `values`."""
    pending = []
    for name, declared, actual in tensors:
        if len(declared) != len(actual):
            raise ShapeError(f"{name} must have rank {len(declared)}, {list(declared)}, but has shape {list(actual)}")
        pending += [(name, declared, actual, axis) for axis in range(len(actual))]
    pending.sort(key=lambda entry: not isinstance(entry[1][entry[3]], Symbol))
    sources: dict[str, str] = {}
    while pending:
        waiting = []
        for name, declared, actual, axis in pending:
            size = declared[axis]
            if (unknown := solvable_for(size, values)) is not None:
                scale, rest = (_value(part, values) for part in split_linear(size, unknown))
                if scale:
                    values[unknown.name] = (actual[axis] - rest) // scale
                    sources[unknown.name] = f" (from axis {axis} of {name})"
            if any(symbol.name not in values for symbol in symbols_in(size)):
                waiting.append((name, declared, actual, axis))
            elif _value(size, values) != actual[axis]:
                given = sorted(f"{each} = {values[each.name]}{sources.get(each.name, '')}" for each in symbols_in(size))
                where = f", where {' and '.join(given)}" if given and unknown is None else ""
                raise ShapeError(f"{name} must have shape {list(declared)}{where}, but has {list(actual)}")
            elif unknown is not None:
                check_range(unknown, values[unknown.name], sources[unknown.name])
        if len(waiting) == len(pending):
            name, declared, _, axis = waiting[0]
            raise _unsolvable(name, declared[axis])
        pending = waiting


def _value(size: Expr, values: dict[str, int]) -> int:
    try:
        return evaluate(size, values)
    except ZeroDivisionError:
        raise ShapeError(f"the size {size} divides by zero at {values}; declare its divisor with min=1") from None
