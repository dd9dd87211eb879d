"""Reorder the elements of a tile. A gather pays for each row, so these see a tile as one row, padding and all.

GM holds                a0 b0 a1 b1 a2 b2 ...
picking gives           a0 a1 a2 ...   and   b0 b1 b2 ...,     and interleaving undoes that

Short rows that a tile holds as columns are *packed* into one run. A store that ends inside a block is slow.

a tile holds     a0 b0 c0 ...          GM wants     a0 a1 a2 b0 b1 b2 c0 c1 c2 ...
                 a1 b1 c1 ...
                 a2 b2 c2 ...
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilefwk.dtypes import DataType, float32, int32
from tilefwk.ir.schedule.plans import VectorPlan
from tilefwk.ir.schedule.runs import PATTERN_STEPS, DenseRun
from tilefwk.ir.tile import Tile
from tilefwk.numerics import Rounding
from tilefwk.passes.emit.builder import Builder
from tilefwk.passes.emit.frame import TileFrame
from tilefwk.symbolic import Expr
from tilefwk.target import Space
from tilefwk.target.isa.meanings import PLACES


class Orders:
    """The offsets for the gathers of one stage, which all its tiles share. Each says where an element comes from."""

    def __init__(self, builder: Builder, plan: VectorPlan, has_whole_columns: bool) -> None:
        self._builder, self._plan = builder, plan
        loads, stores = plan.axes.loads_and_stores
        picked = [run for run in (*loads, *(run for run in stores if run.has_gaps)) if run.step not in PATTERN_STEPS]
        self._picking = {key: self._to_pick(*key) for key in self._kinds(picked)}
        self._interleaving = {key: self._to_interleave(*key) for key in self._kinds(stores)}
        packs = has_whole_columns and not plan.streams and any(map(plan.axes.packs, plan.stage.writes))
        self.packing = self._to_pack() if packs else None

    def _kinds(self, runs: Sequence[DenseRun]) -> dict[tuple[int, int], None]:
        """Each step, with the rows of a tile that takes it."""
        plan, stepped = self._plan, (run for run in runs if run.step != 1)
        return dict.fromkeys((run.step, 1 if plan.axes.steps(run.strides)[0] == 0 else plan.rows) for run in stepped)

    def _to_pick(self, step: int, rows: int) -> Tile:
        """Of the first phase. Backwards, it is for rows that are full."""
        cols = self._plan.cols
        if step > 0:
            return self._order(rows * cols, step)
        return self._order(rows * cols, step, cols, -2 * step * cols, start=-step * (cols - 1))

    def _to_interleave(self, step: int, rows: int) -> Tile:
        size = rows * self._plan.cols
        return self._order(step * size, size, step, 1 - step * size)

    def _to_pack(self) -> Tile:
        length, cols = self._plan.axes.extent(self._plan.row), self._plan.cols
        assert isinstance(length, int)
        return self._order(length * cols, cols, length, 1 - length * cols)

    def _order(self, count: int, step: int, period: int = 0, jump: int = 0, start: int = 0) -> Tile:
        """`start + q * step + q // period * jump`, for each q below `count`."""
        emit = self._builder.emit

        def row(stem: str, dtype: DataType) -> Tile:
            return self._builder.tile(stem, Space.UB, dtype, (1, count), (1, count))

        emit("iota", order := row("order", int32), 0)
        if jumps := 0 < period < count:  # Nothing divides integers, but floats are exact enough.
            quotient, whole = row("quotient", float32), row("periods", int32)
            emit("convert", quotient, order, mode=Rounding.RINT.value)
            emit("adds", quotient, quotient, 0.5)
            emit("muls", quotient, quotient, 1 / period)
            emit("convert", whole, quotient, mode=Rounding.FLOOR.value)
            emit("muls", whole, whole, jump)
        emit("muls", order, order, step)
        if jumps:
            emit("add", order, order, whole)
        if start:
            emit("adds", order, order, start)
        return order

    def picked(self, frame: TileFrame, dense: Tile, step: int, phase: int, count: Expr) -> Tile:
        """`count` elements of each row of `dense`."""
        emit, (rows, pitch) = self._builder.emit, dense.capacity
        result = frame.new("picked", dense.dtype, (rows, pitch // abs(step)), (dense.valid[0], count))
        flat = _as_row(result)
        if step in PATTERN_STEPS:
            source = replace(_as_row(dense), valid=(1, step * flat.valid[1]))
            emit(f"pick_of_{step}", flat, source, mode=PLACES[phase])
            return result
        order = replace(self._picking[step, rows], valid=flat.valid)
        if (shift := phase + min(0, step) * (result.capacity[1] - count)) != 0:
            emit("adds", shifted := frame.new("order", int32, order.capacity, order.valid), order, shift)
            if step < 0 and rows > 1:  # The padding of the first row would come from before the tile.
                emit("maxs", shifted, shifted, 0)
            order = shifted
        emit("gather", flat, dense, order)
        return result

    def interleaved(self, frame: TileFrame, phases: Sequence[Tile], length: Expr) -> Tile:
        """Rows of `length` elements, which are taken from the phases in turn."""
        first, step = phases[0], len(phases)
        (rows, cols), height = first.capacity, first.valid[0]
        stacked = frame.new("phases", first.dtype, (step * rows, cols), (step * rows, cols))
        for number, phase in enumerate(phases):
            self._builder.emit("move", replace(phase, slot=stacked.slot, offset=number * first.nbytes), phase)
        result = frame.new("interleaved", first.dtype, (rows, step * cols), (height, length))
        flat = _as_row(result)
        self._builder.emit("gather", flat, stacked, replace(self._interleaving[step, rows], valid=flat.valid))
        return result


def _as_row(tile: Tile) -> Tile:
    (rows, pitch), (height, width) = tile.capacity, tile.valid
    return replace(tile, capacity=(1, rows * pitch), valid=(1, (height - 1) * pitch + width))
