"""Forward data flow over structured code, the schedule's and the tile IR's alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tilefwk.ir.tile import For, If
from tilefwk.passes.stages import Branch, Loop

Fact = TypeVar("Fact")


def flow(
    body: Sequence[Any],
    transfer: Callable[[Any, frozenset[Fact]], frozenset[Fact]],
    again: Callable[[frozenset[Fact]], frozenset[Fact]] | None = None,
) -> None:
    """Call `transfer(statement, facts)` with what may hold before each statement, on any path.

    A loop may run no times and a branch may go either way. `transfer` may see a statement several times; the last call
    is the one that counts. If the body as a whole repeats, `again` says what survives from one run to the next.
    """
    carried: dict[int, frozenset[Fact]] = {}
    is_stable = False

    def repeat(block: Sequence[Any], facts: frozenset[Fact], keep: Callable[[frozenset[Fact]], frozenset[Fact]]) -> Any:
        nonlocal is_stable
        head = facts | carried.get(id(block), frozenset())
        tail = keep(run(block, head))
        if not tail <= head:
            carried[id(block)], is_stable = carried.get(id(block), frozenset()) | tail, False
        return facts | tail

    def run(block: Sequence[Any], facts: frozenset[Fact]) -> frozenset[Fact]:
        for statement in block:
            if isinstance(statement, For | Loop):
                facts = repeat(statement.body, facts, lambda kept: kept)
            elif isinstance(statement, If | Branch):
                facts = run(statement.then, facts) | run(statement.otherwise, facts)
            else:
                facts = transfer(statement, facts)
        return facts

    while not is_stable:
        is_stable = True
        repeat(body, frozenset(), again or (lambda _: frozenset()))
