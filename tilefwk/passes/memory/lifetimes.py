"""When slots and buffers are live, as positions in program order."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

from tilefwk.ir.tile import Body, For, If, Statement

Lifetime: TypeAlias = tuple[int, int]


def lifetimes_in(body: Body, touched: Callable[[Statement], Iterable[str]], lasting: bool) -> dict[str, Lifetime]:
    """First and last positions. What a loop finds already live stays so to the loop's end.

    If `lasting`, what is first touched in a loop may also carry over from one trip to the next.
    """
    lifetimes: dict[str, Lifetime] = {}
    clock = 0

    def visit(block: Body) -> set[str]:
        nonlocal clock
        seen = set()
        for statement in block:
            clock += 1
            start = clock
            if isinstance(statement, For):
                names = visit(statement.body)
                names_kept = [name for name in names if lasting or lifetimes[name][0] < start]
                lifetimes.update((name, (min(lifetimes[name][0], start), clock)) for name in names_kept)
            elif isinstance(statement, If):
                names = visit(statement.then) | visit(statement.otherwise)
            else:
                names = set(listed := list(touched(statement)))
                lifetimes.update((name, (lifetimes.get(name, (clock,))[0], clock)) for name in listed)
            seen |= names
        return seen

    visit(body)
    return lifetimes


def overlap(a: Lifetime, b: Lifetime) -> bool:
    return a[0] <= b[1] and b[0] <= a[1]
