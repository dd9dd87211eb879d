"""Widening the elements of a storage dtype."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import field

from tilefwk.dtypes import DataType
from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir.graph import Tiling
from tilefwk.ir.schedule.access import Access
from tilefwk.ir.schedule.stages.base import Stage, wrong_ranks
from tilefwk.symbolic import Expr
from tilefwk.target import Core


@frozen
class UnpackStage(Stage):
    """Widen the `count` elements of `dtype` in a run of bytes. It is never cut or fused, and `unpack` replaces it."""

    dtype: DataType
    count: Expr
    source: Access
    out: Access
    tiling: Tiling = Tiling()
    location: Location | None = field(default=None, compare=False)

    kind = "unpack"
    core = Core.VECTOR

    @property
    def reads(self) -> list[Access]:
        return [self.source]

    @property
    def writes(self) -> list[Access]:
        return [self.out]

    def listing(self) -> Iterator[str]:
        yield f"unpack {self.dtype} [{self.count}]: {self.out} = {self.source}"

    def problems(self) -> Iterator[str]:
        return wrong_ranks((self.source, self.out), 1)
