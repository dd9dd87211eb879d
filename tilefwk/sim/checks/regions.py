"""The distinct on-chip matrices that a block touches, each knowing which others it shares bytes with."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Generic, Self, TypeVar, cast

from tilefwk.sim.geometry import Placement
from tilefwk.sim.steps import OperandUse
from tilefwk.target import Space

_PAGE_BYTES = 4096


class ByteRegion:
    __slots__ = ("access", "overlaps")

    def __init__(self, access: OperandUse) -> None:
        self.access = access
        self.overlaps: list[Self] = [cast(Self, self)]


R = TypeVar("R", bound=ByteRegion)


class Regions(Generic[R]):
    def __init__(self, make: Callable[[OperandUse], R]) -> None:
        self._make = make
        self._known: dict[tuple[int, Space | None, Placement], R] = {}
        self._pages: dict[tuple[int, Space | None, int], list[R]] = defaultdict(list)

    def of(self, access: OperandUse) -> R:
        key = access.owner, access.space, access.placement
        if key not in self._known:
            region = self._known[key] = self._make(access)
            footprint = access.footprint
            numbers = range(footprint.start // _PAGE_BYTES, (footprint.end - 1) // _PAGE_BYTES + 1)
            pages = [self._pages[access.owner, access.space, number] for number in numbers]
            for other in dict.fromkeys(other for page in pages for other in page):
                if footprint.first_shared(other.access.footprint) is not None:
                    region.overlaps.append(other)
                    other.overlaps.append(region)
            for page in pages:
                page.append(region)
        return self._known[key]
