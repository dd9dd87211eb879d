"""When slots and buffers are live, as positions in program order."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

from tilefwk.ir.tile import Body, For, If, Statement

Lifetime: TypeAlias = tuple[int, int]


def lifetimes_in(
    body: Body, touched: Callable[[Statement], Iterable[str]], outlasts: Callable[[str, int], bool]
) -> dict[str, Lifetime]:
    """First and last positions. What a loop finds already live stays so to the loop's end.

    `outlasts` says whether what is first touched in a loop, at some depth, may carry over from one trip to the next.
    """
    lifetimes: dict[str, Lifetime] = {}
    clock = 0

    def visit(block: Body, depth: int) -> set[str]:
        nonlocal clock
        seen = set()
        for statement in block:
            clock += 1
            start = clock
            if isinstance(statement, For):
                names = visit(statement.body, depth + 1)
                names_kept = [name for name in names if lifetimes[name][0] < start or outlasts(name, depth + 1)]
                lifetimes.update((name, (min(lifetimes[name][0], start), clock)) for name in names_kept)
            elif isinstance(statement, If):
                names = visit(statement.then, depth) | visit(statement.otherwise, depth)
            else:
                names = set(listed := list(touched(statement)))
                lifetimes.update((name, (lifetimes.get(name, (clock,))[0], clock)) for name in listed)
            seen |= names
        return seen

    visit(body, 0)
    return lifetimes


def overlap(a: Lifetime, b: Lifetime) -> bool:
    return a[0] <= b[1] and b[0] <= a[1]
