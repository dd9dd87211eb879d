"""Loads that only warm L2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import field

from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir.graph import Tiling
from tilefwk.ir.schedule.access import Access
from tilefwk.ir.schedule.stages.base import Stage
from tilefwk.symbolic import Expr
from tilefwk.target import Core


@frozen
class Prefetch(Stage):
    """Pull the first `size` elements of a buffer into L2."""

    access: Access
    size: Expr
    tiling: Tiling = Tiling()
    location: Location | None = field(default=None, compare=False)

    kind = "prefetch"
    core = Core.VECTOR

    @property
    def reads(self) -> list[Access]:
        return [self.access]

    @property
    def writes(self) -> list[Access]:
        return []

    def listing(self) -> Iterator[str]:
        yield f"prefetch {self.access.buffer}"

    def problems(self) -> Iterator[str]:
        if self.access.strides != (1,):
            yield f"{self.access} is not one contiguous run"
