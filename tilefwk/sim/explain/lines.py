"""Time by source line, as a tree of calls: a helper's lines come under the line that called it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tilefwk.errors import Location
from tilefwk.sim.explain.budget import TimeBudget
from tilefwk.sim.explain.words import authors_path


class LineTime(NamedTuple):
    line: Location
    depth: int  # How many callers it has.
    time_us: float  # With the lines that it calls.
    pipe: str  # The busiest.


class CallTree:
    def __init__(self) -> None:
        self._times: dict[tuple[Location, ...], dict[str, float]] = defaultdict(lambda: defaultdict(float))

    def add(self, budget: TimeBudget, launches: int) -> None:
        """A launch's time is shared among its lines by how long they keep their pipes busy."""
        weights = [
            (each.location, each.pipe.name, each.busy_us / budget.cores(each.core)) for each in budget.activities
        ]
        total = sum(weight for _, _, weight in weights)
        for location, pipe, weight in weights if total else ():
            self.charge(location or budget.launch.location, pipe, launches * budget.launch.time_us * weight / total)

    def charge(self, location: Location | None, pipe: str, time_us: float) -> None:
        path = authors_path(location)
        for depth in range(len(path)):
            self._times[path[: depth + 1]][pipe] += time_us

    def costliest(self, count: int) -> list[LineTime]:
        """That many lines, each after its caller. A caller takes no less than its callee, so it is among them."""
        totals = {path: sum(pipes.values()) for path, pipes in self._times.items()}
        kept = sorted(totals, key=lambda path: (-totals[path], len(path)))[:count]

        def under(caller: tuple[Location, ...]) -> Iterator[LineTime]:
            for path in (path for path in kept if path[:-1] == caller):
                pipes = self._times[path]
                yield LineTime(path[-1], len(caller), totals[path], max(pipes, key=pipes.__getitem__))
                yield from under(path)

        return list(under(()))
