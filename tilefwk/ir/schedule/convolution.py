"""A convolution with its tiles chosen."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims
from tilefwk.ir.schedule.plans import Plan, tile_count
from tilefwk.ir.schedule.stages import ConvolutionStage, Slides
from tilefwk.symbolic import Expr, ceil_div, product
from tilefwk.target import FRACTAL_ROWS


def in_fractals(size: Expr) -> Expr:
    """`size`, rounded up to whole fractals."""
    return ceil_div(size, FRACTAL_ROWS) * FRACTAL_ROWS


@frozen
class PhaseTiles:
    """How one phase's result is cut up. The pixels of the image under a tile are its *slab*."""

    slid: tuple[bool, ...]  # The axes that img2col slides along. On the others, each tap has a slab of its own.
    pixels: int  # A tile's capacity,
    widest: int  # the most of one row that it takes,
    rows: Expr  # and how far it goes down the result
    cols: Expr  # and across it.
    bundle: int  # How many groups lie side by side in it,
    outputs: int  # with this many channels each.
    lanes: int  # How many of a group's input channels are in L1 at a time,
    slab: int  # for at most this many pixels.
    piece: int  # How much of K the filters in L1 hold, or 0 if they all stay there.
    depth: int  # And how much of it L0A and L0B hold,
    in_l0b: bool = False  # unless all the filters stay in L0B.

    def taps(self, phase: Slides) -> int:
        """Those that share a slab."""
        return math.prod(slide.size for slide, slid in zip(phase, self.slid, strict=True) if slid)

    def span(self, phase: Slides, axis: int, stops: Expr) -> Expr:
        """A slab's length for so many stops, with its padding."""
        return (stops - 1) * phase[axis].stride + phase[axis].reach if self.slid[axis] else stops

    def counts(self, stage: ConvolutionStage, phase: Slides) -> Dims:
        extents = (*(slide.count for slide in phase), stage.groups, stage.outputs)
        return stage.batch, *map(tile_count, extents, (1, self.rows, self.cols, self.bundle, self.outputs))

    def __str__(self) -> str:
        filters = f"{self.piece} deep" if self.piece else "kept in L0B" if self.in_l0b else "kept"
        return (
            f"tiles of [{self.rows}, {self.cols}] x {self.bundle} x {self.outputs}, slabs of {self.slab} x {self.lanes}"
            f", filters {filters}, steps of {self.depth}"
        )


@frozen
class ConvolutionPlan(Plan[ConvolutionStage]):
    tiles: tuple[PhaseTiles, ...]  # For each phase.
    filters_stay: bool = False  # Whether the kernel loads those of all the phases once, before anything else.

    @property
    def tile_total(self) -> Expr:
        pairs = zip(self.stage.phases, self.tiles, strict=True)
        return sum(product(tiles.counts(self.stage, phase)) for phase, tiles in pairs)

    def summary(self) -> str:
        return "; ".join(dict.fromkeys(map(str, self.tiles))) + ", loaded once" * self.filters_stay

    def problems(self) -> Iterator[str]:
        yield from self.stage.problems()
        if len(self.tiles) != len(self.stage.phases):
            yield f"the plan needs tiles for {len(self.stage.phases)} phases"
