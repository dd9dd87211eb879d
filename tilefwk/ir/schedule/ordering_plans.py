"""The plans of sorts and scans."""

from __future__ import annotations

from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims
from tilefwk.ir.schedule.plans import Plan, tile_count
from tilefwk.ir.schedule.stages import Lanes, ScanStage, SortStage
from tilefwk.symbolic import Expr, maximum, minimum, product

SORTED_RUN = 32  # What the first instruction of a sort orders at a time.
LONGEST_RUN = 2048  # That a merge takes, four at a time.
SORT_CYCLES = 3  # For an item, roughly.


def pieces_of(extent: Expr, step: Expr) -> Expr:
    return minimum(1, extent) if step == extent else tile_count(extent, maximum(1, step))


@frozen
class SortPlan(Plan[SortStage]):
    """A tile is one segment of each of `step` rows."""

    rows: int  # A tile's capacity. With several rows, `cols` is a power of two.
    cols: int
    step: Expr
    piece: int  # How many results of a row are stored at a time.
    cores: Expr

    @property
    def counts(self) -> Dims:
        return tile_count(self.stage.rows, self.step), pieces_of(self.stage.kept, self.stage.count)

    @property
    def tile_total(self) -> Expr:
        return product(self.counts)

    @property
    def blocks(self) -> Expr:
        return minimum(self.cores, self.tile_total)

    def summary(self) -> str:
        return f"tiles of {self.rows} x {self.cols}, {self.step} rows at a time, stored in pieces of {self.piece}"


@frozen
class ScanPlan(Plan[ScanStage]):
    """A tile is scanned `depth` deep in `width` lanes. A core takes all the tiles of a segment, in order."""

    depth: int
    width: int
    cores: Expr

    @property
    def steps(self) -> tuple[int, int, int]:
        """How far a tile goes along each axis."""
        if self.stage.lanes is Lanes.COLUMNS:
            return 1, self.depth, self.width
        return (self.width, self.depth, 1) if self.stage.lanes is Lanes.ROWS else (1, self.depth * self.width, 1)

    @property
    def counts(self) -> Dims:
        (outer, length, inner), (down, _, across) = self.stage.extents, self.steps
        segments = pieces_of(length, self.stage.segment)
        segments = segments if self.stage.result else maximum(0, segments - 1)
        return tile_count(outer, down), segments, tile_count(inner, across)

    @property
    def tile_total(self) -> Expr:
        return product(self.counts)

    @property
    def blocks(self) -> Expr:
        return minimum(self.cores, self.tile_total)

    def summary(self) -> str:
        return f"tiles of {self.depth} in each of {self.width} lanes"
