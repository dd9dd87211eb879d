"""The regions that bufferizing has entered and not yet left, and where each of their values is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tilefwk.ir import graph as g
from tilefwk.ir import schedule as s
from tilefwk.ir.graph import Value
from tilefwk.passes.schedule.sources import Packed, Source
from tilefwk.symbolic import Expr, Facts, Formula


@dataclass(repr=False, eq=False)
class RegionState:
    """A region being converted."""

    region: g.Region
    last_use: dict[Value, int]
    facts: Facts
    repeats: bool = False
    position: int = -1
    steps: list[s.Step] = field(default_factory=list)
    sources: dict[Value, Source | Packed] = field(default_factory=dict)
    slices: dict[Formula, Expr] = field(default_factory=dict)  # Each sliced extent, and the axis it is cut from.
    readers: defaultdict[str, list[Value]] = field(default_factory=lambda: defaultdict(list))


class OpenRegions:
    def __init__(self, outermost: RegionState) -> None:
        self.open = [outermost]

    @property
    def innermost(self) -> RegionState:
        return self.open[-1]

    @contextmanager
    def inside(self, frame: RegionState) -> Iterator[None]:
        self.open.append(frame)
        yield
        self.open.pop()

    def bind(self, value: Value, source: Source | Packed) -> None:
        self.innermost.sources[value] = source
        for buffer in source.buffers:
            self.innermost.readers[buffer].append(value)

    def owner(self, value: Value) -> RegionState:
        return next(frame for frame in reversed(self.open) if value in frame.sources)

    def lookup(self, value: Value) -> Source | Packed:
        return self.owner(value).sources[value]
