"""A plan is a stage with its tiles chosen. It is plain data: the planner decides, and the emitters only follow."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Generic, TypeVar

from tilefwk.dtypes import bool_
from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims
from tilefwk.ir.graph import Tiling
from tilefwk.ir.remarks import Reason, Remark
from tilefwk.ir.schedule.access import Access, listed
from tilefwk.ir.schedule.runs import DenseRun, runs_along
from tilefwk.ir.schedule.stages import CubeMove, CubeStage, CubeTiles, Prefetch, Stage, VectorStage
from tilefwk.ir.schedule.terms import ReduceTerm, args_of
from tilefwk.symbolic import Expr, align_up, bounds, ceil_div, minimum, product
from tilefwk.target import BLOCK_BYTES, VECTORS_PER_CUBE, Core

Planned = TypeVar("Planned", bound=Stage, covariant=True)


def tile_count(extent: Expr, step: Expr) -> Expr:
    low, high = bounds(extent)
    return 1 if low > 0 and high <= bounds(step)[0] else ceil_div(extent, step)


def half_of(extent: Expr) -> int:
    """The most that each vector core of a block takes, in whole blocks of float32."""
    return align_up(-(-int(bounds(extent)[1]) // VECTORS_PER_CUBE), 8)


@frozen
class Plan(Stage, Generic[Planned]):
    stage: Planned  # With its axes joined where that makes longer tiles.

    @property
    @abstractmethod
    def tile_total(self) -> Expr:
        """How many tiles there are for cores to share."""

    @property
    def blocks(self) -> Expr:
        return self.tile_total

    @abstractmethod
    def summary(self) -> str: ...

    def remarks(self) -> Iterator[Remark]:
        yield Remark(Reason.STAGE, self.location, (self.kind, self.summary()))

    @property
    def kind(self) -> str:
        return self.stage.kind

    @property
    def core(self) -> Core:
        return self.stage.core

    @property
    def cores_used(self) -> tuple[Core, ...]:
        return self.stage.cores_used

    @property
    def reads(self) -> list[Access]:
        return self.stage.reads

    @property
    def writes(self) -> list[Access]:
        return self.stage.writes

    @property
    def tiling(self) -> Tiling:
        return self.stage.tiling

    @property
    def location(self) -> Location | None:
        return self.stage.location

    def listing(self) -> Iterator[str]:
        yield from self.stage.listing()
        yield f"  plan: {self.summary()}"

    def problems(self) -> Iterator[str]:
        return self.stage.problems()


@frozen
class Orientation:
    """A stage with the axes of its tiles chosen. The others are plain loops."""

    stage: VectorStage
    row: int | None
    col: int | None
    picks: bool = True  # Whether elements a few apart are moved as dense runs.

    def extent(self, axis: int | None) -> Expr:
        return 1 if axis is None else self.stage.extents[axis]

    def steps(self, strides: Dims) -> tuple[Expr, Expr]:
        """The strides down and across a tile."""
        return 0 if self.row is None else strides[self.row], 0 if self.col is None else strides[self.col]

    @property
    def reduces_columns(self) -> bool:
        """Whether a tile is reduced to a row."""
        return self.row in self.stage.inner and self.col not in self.stage.inner

    @property
    def lanes(self) -> int:
        """What a tile's width must be a multiple of."""
        return BLOCK_BYTES // min(4, *(term.dtype.itemsize for term in self.stage.terms if term.dtype is not bool_))

    @property
    def transposes(self) -> bool:
        """Whether some access is not contiguous across a tile."""
        return any(self.steps(run.strides)[1] not in (0, 1) for run in self.runs)

    @cached_property
    def loads_and_stores(self) -> tuple[list[DenseRun], list[DenseRun]]:
        return runs_along(self.stage, self.col if self.picks else None)

    @property
    def runs(self) -> list[DenseRun]:
        loads, stores = self.loads_and_stores
        return loads + stores

    def line_of(self, run: DenseRun) -> int | None:
        """The axis from one burst of a transfer to the next. What has gaps across a tile is moved transposed."""
        down, across = self.steps(run.strides)
        if across == 0:
            return None if down in (0, 1) else self.row
        return self.col if across != 1 else None if down == 0 else self.row

    def goes_by_lines(self, run: DenseRun) -> bool:
        """Whether each line takes a transfer of its own."""
        return self.line_of(run) in run.first.uneven_axes

    def packs(self, access: Access) -> bool:
        """Whether a store turns short, ragged rows back from columns, and they have no gaps, so can go as one run."""
        length, itemsize = self.extent(self.row), access.dtype.itemsize
        is_dense = self.stage.transposed and isinstance(length, int) and self.steps(access.strides) == (1, length)
        return is_dense and itemsize in (2, 4) and length * itemsize % BLOCK_BYTES != 0

    @property
    def rereads(self) -> bool:
        """Whether a reduction's result goes back into work along the inner axes, so that streaming reads them again."""
        stage = self.stage
        is_reduced: list[bool] = []
        for term in stage.terms:
            is_reduced.append(isinstance(term, ReduceTerm) or any(is_reduced[arg] for arg in args_of(term)))
        along_inner = [
            store.term for store in stage.stores if any(store.access.strides[axis] != 0 for axis in stage.inner)
        ]
        return bool(stage.inner) and (
            bool(along_inner) or any(is_reduced[term.args[0]] for term in stage.terms if isinstance(term, ReduceTerm))
        )


@frozen
class VectorPlan(Plan[VectorStage]):
    row: int | None  # The axes that a tile spans.
    col: int | None
    rows: int  # A tile's capacity.
    cols: int
    steps: Dims  # How far a tile goes along each axis, which may be less, and settled only at run time.
    streams: bool  # Whether the inner axes take a loop for each round of reductions, rather than fitting in one tile.
    halved: int | None = None  # The axis whose halves go to the two vector cores of a mixed block.
    picks: bool = True

    @cached_property
    def axes(self) -> Orientation:
        return Orientation(self.stage, self.row, self.col, self.picks)

    @property
    def column_capacity(self) -> int:
        """Of a tile with one element for each row."""
        return align_up(self.rows, max(self.axes.lanes, 16))

    @property
    def tile_total(self) -> Expr:
        axes = enumerate(zip(self.stage.extents, self.steps, strict=True))
        return product(tile_count(extent, step) for axis, (extent, step) in axes if axis not in self.stage.inner)

    @property
    def blocks(self) -> Expr:
        return minimum(self.stage.cores, self.tile_total)

    def summary(self) -> str:
        halved = "" if self.halved is None else f", axis {self.halved} halved"
        return f"tiles of {self.rows} x {self.cols}, steps [{listed(self.steps)}]{', streamed' * self.streams}{halved}"

    def remarks(self) -> Iterator[Remark]:
        stage, axes, where = self.stage, self.axes, self.location
        yield Remark(Reason.VECTOR_STAGE, where, (stage.kind, stage.extents, self.rows, self.cols))
        if stage.tiling.vec:
            yield Remark(Reason.AUTHORS_TILES, where, ("vec", stage.tiling.vec))
        longest = max((bounds(extent)[1] for extent in stage.extents), default=0)
        if bounds(width := axes.extent(self.col))[1] < BLOCK_BYTES < longest:
            yield Remark(Reason.SHORT_AXIS, where, (width,))
        if self.streams and axes.rereads:
            passes = max(stage.rounds) + any(access.constant_axes != stage.inner for access in stage.writes)
            values = product(stage.extents[axis] for axis in stage.inner), passes
            yield from (Remark(Reason.STREAMED, where, values, access.buffer) for access in stage.loads)
        for run in axes.runs:
            if axes.goes_by_lines(run):
                yield Remark(Reason.BY_LINES, where, (), run.first.buffer)
            elif (across := axes.steps(run.strides)[1]) not in (0, 1):
                yield Remark(Reason.GAPPED, where, (across,), run.first.buffer)

    def problems(self) -> Iterator[str]:
        yield from self.stage.problems()
        if len(self.steps) != len(self.stage.extents):
            yield f"the plan needs {len(self.stage.extents)} steps"
        capacities = {self.row: self.rows, self.col: self.cols}
        for axis, step in enumerate(self.steps):
            if bounds(step)[1] > capacities.get(axis, 1):
                yield f"a step of {step} along axis {axis} is more than a tile holds"


@frozen
class CubePlan(Plan[CubeStage]):
    tiles: CubeTiles
    a_depth: int  # How much of K each operand's tile in L1 holds.
    b_depth: int
    k_l0: int  # And how much of it L0A and L0B hold.
    band: int  # Tiles go down a band of this many rows before moving across, so that its part of A stays in L2.
    scale_depth: int = 0  # How much of K the block scales in L1 are for.
    strip: int = 0  # If not 0, L1 and L0B hold B for only this many columns at a time: half a tile.
    late_scales: bool = False  # Whether block scales load after the first chunk that needs them, and not before it.
    staggered: bool = False  # Whether each strip drains while the cube works on the other.

    @property
    def shortest(self) -> int:
        return min(self.a_depth, self.b_depth)

    @property
    def others(self) -> list[CubePlan]:
        """For the later products of a sum. They go through L1 a step at a time, which there is always room for."""
        return [replace(self, stage=each, a_depth=self.k_l0, b_depth=self.k_l0) for each in self.stage.products[1:]]

    @property
    def counts(self) -> Dims:
        *batch, m, n = self.stage.result_extents
        return (*batch, tile_count(m, self.tiles.m_step), tile_count(n, self.tiles.n_step))

    @property
    def tile_total(self) -> Expr:
        return product(self.counts)

    def summary(self) -> str:
        depths = f"K chunks of {self.a_depth} and {self.b_depth} in L1 and {self.k_l0} in L0"
        depths += f", B in {'staggered ' * self.staggered}strips of {self.strip}" if self.strip else ""
        depths += f", scales for {self.scale_depth}" if self.scale_depth else ""
        tiles, kept = self.tiles, f", {self.tiles.kept.upper()} kept" if self.tiles.kept else ""
        return f"tiles of {tiles.m} x {tiles.n}, steps [{tiles.m_step}, {tiles.n_step}], {depths}{kept}"

    def remarks(self) -> Iterator[Remark]:
        stage, tiles, where = self.stage, self.tiles, self.location
        yield Remark(Reason.CUBE_STAGE, where, (stage.extents, tiles.m, tiles.n, self.shortest, self.k_l0))
        if tiles.kept:
            yield Remark(Reason.KEPT, where, (tiles.kept.upper(), "L1"))
        if stage.tiling.cube:
            yield Remark(Reason.AUTHORS_TILES, where, ("cube", stage.tiling.cube))

    def problems(self) -> Iterator[str]:
        yield from self.stage.problems()
        tiles = self.tiles
        if bounds(tiles.m_step)[1] > tiles.m or bounds(tiles.n_step)[1] > tiles.n:
            yield f"steps of {tiles.m_step} and {tiles.n_step} are more than a tile of {tiles.m} x {tiles.n} holds"
        if self.shortest % self.k_l0 or max(self.a_depth, self.b_depth) % self.shortest:
            yield f"the K chunks {self.a_depth}, {self.b_depth} and {self.k_l0} do not nest"
        if self.staggered and bounds(self.stage.k)[0] <= self.a_depth:
            yield "staggered strips need a first chunk of K and a last"


@frozen
class MovePlan(Plan[CubeMove]):
    tile_total = 1

    def summary(self) -> str:
        return "one tile"

    def remarks(self) -> Iterator[Remark]:
        return iter(())  # `place` has said what it is for.


@frozen
class PrefetchPlan(Plan[Prefetch]):
    chunk: int

    @property
    def tile_total(self) -> Expr:
        return ceil_div(self.stage.size, self.chunk)

    def summary(self) -> str:
        return f"chunks of {self.chunk}"
