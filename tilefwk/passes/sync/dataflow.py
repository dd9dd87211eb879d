"""Forward data flow over structured code, the schedule's and the tile IR's alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, TypeAlias, TypeVar

from tilefwk.ir.schedule import BranchStep, LoopStep
from tilefwk.ir.tile import For, If

Fact = TypeVar("Fact")
Site: TypeAlias = int  # A statement's place in program order. The same node may stand at several.


def rewrite_by_flow(
    body: Sequence[Any],
    transfer: Callable[[Site, Any, frozenset[Fact]], tuple[Sequence[Any], frozenset[Fact]]],
    across_iterations: Callable[[LoopStep | None, frozenset[Fact]], frozenset[Fact]] = lambda *_: frozenset(),
    ahead_of: Callable[[Site, Any, frozenset[Fact]], tuple[Sequence[Any], frozenset[Fact]]] | None = None,
) -> tuple[Any, ...]:
    """`transfer` is told what may hold before a statement, on any path, and gives its replacement and what holds after.

    A loop may run no times and a branch may go either way. `transfer` may see a statement several times; the last call
    is the one that counts. `across_iterations` says what survives from one trip of a schedule's loop to the next, or
    with None, from one run of the body to the next. `ahead_of` is like `transfer`, for what goes before a loop.
    """
    carried: dict[Site, frozenset[Fact]] = {}
    replacements: dict[Site, Sequence[Any]] = {}
    is_stable, sites = False, count()

    def repeat(
        site: Site, block: Sequence[Any], facts: frozenset[Fact], keep: Callable[[frozenset[Fact]], frozenset[Fact]]
    ) -> frozenset[Fact]:
        nonlocal is_stable
        head = facts | carried.get(site, frozenset())
        if not (kept := keep(tail := run(block, head))) <= head:
            carried[site], is_stable = carried.get(site, frozenset()) | kept, False
        return facts | tail

    def run(block: Sequence[Any], facts: frozenset[Fact]) -> frozenset[Fact]:
        for statement in block:
            site = next(sites)
            if isinstance(statement, For | LoopStep):
                if ahead_of:
                    replacements[site], facts = ahead_of(site, statement, facts)
                keep = partial(across_iterations, statement) if isinstance(statement, LoopStep) else frozenset
                facts = repeat(site, statement.body, facts, keep)
            elif isinstance(statement, If | BranchStep):
                taken, otherwise = run(statement.then, facts), run(statement.otherwise, facts)
                facts = taken if statement.condition == 1 else taken | otherwise
            else:
                replacements[site], facts = transfer(site, statement, facts)
        return facts

    while not is_stable:
        is_stable, sites = True, count()
        repeat(-1, body, frozenset(), partial(across_iterations, None))
    return _rebuilt(body, replacements, count())


def _rebuilt(block: Sequence[Any], replacements: dict[Site, Sequence[Any]], sites: Iterator[Site]) -> tuple[Any, ...]:
    statements: list[Any] = []
    for statement in block:
        site = next(sites)
        if isinstance(statement, For | LoopStep | If | BranchStep):
            bodies = ("body",) if isinstance(statement, For | LoopStep) else ("then", "otherwise")
            inner: dict[str, Any] = {name: _rebuilt(getattr(statement, name), replacements, sites) for name in bodies}
            statements += (*replacements.get(site, ()), replace(statement, **inner))
        else:
            statements += replacements[site]
    return tuple(statements)
