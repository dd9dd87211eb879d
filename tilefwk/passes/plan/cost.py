"""What one core spends on a stage, in closed form from the target's rates.

Every size is read through `let`. Given one that evaluates, the result is numbers. Given one that names expressions, it
is a formula that the host works out for each call. Nothing here is shared with the timing model, which judges it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tilefwk.dtypes import TileOpFormat, float32
from tilefwk.frozen import frozen
from tilefwk.ir import schedule as s
from tilefwk.ir.schedule.plans import CubePlan, Orientation
from tilefwk.passes.plan.amounts import Amount, Reader, ceil_div, less, maximum, minimum, not_equal, select, times
from tilefwk.passes.plan.budget import Budget
from tilefwk.passes.plan.cube import SUM_BYTES, block_tiles, kept_bytes, plan_cube
from tilefwk.passes.plan.vector import MAX_ROWS, STRIP_WIDTH, bytes_per_element, orient, strip_width
from tilefwk.passes.select import select_stage
from tilefwk.passes.sync.pipeline import DEFAULT_COPIES
from tilefwk.symbolic import Expr, Facts, product
from tilefwk.target import BLOCK_BYTES, FRACTAL_ROWS, L2_LINE_BYTES, REPEAT_BYTES, Space, Target

# The terms that stand for other instructions than their names say.
_INSTRUCTIONS = {"choose": ("compare", "select"), "bitcast": ()}


class Demand(NamedTuple):
    """A stage as `items` equal pieces for cores to share, and what one piece takes."""

    items: Amount
    cycles: Amount  # Of the busiest pipe.
    latency: Amount  # What the other pipes add before the first piece and after the last.
    fetched: Amount  # Bytes from HBM,
    moved: Amount  # and through L2.


class _Transfer(NamedTuple):
    cycles: Amount
    fetched: Amount
    moved: Amount


@frozen
class StageCosts:
    target: Target
    let: Reader
    cold: Mapping[str, Amount]  # The bytes of each buffer that the stage is the first to bring into L2.

    def of(self, stage: s.NestStage, cores: Amount) -> Demand:
        if isinstance(stage, s.CubeStage):
            return self._matmul(stage, cores)
        assert isinstance(stage, s.VectorStage)
        return self._vector(_oriented(stage, self.target), cores)

    def _size(self, expr: Expr) -> Amount:
        return maximum(1, self.let("size", expr))

    def _transfer(
        self, access: s.Access, runs: Amount, length: Amount, pitch: Amount, rate: float, cold: Amount
    ) -> _Transfer:
        """Runs of `length` elements. Each moves in aligned pieces, of a quarter of an L2 line up to a whole one.

        `cold` of their bytes are not in L2.
        """
        let, rates, itemsize = self.let, self.target.rates, access.dtype.itemsize
        length, pitch = length * itemsize, let("pitch", pitch) * itemsize
        least = L2_LINE_BYTES // 4
        piece = let("piece", least + least * less(least, length) + 2 * least * less(2 * least, length))
        straddled = (not_equal(pitch % piece, 0) + not_equal(pitch % (piece // 2), 0)) * (piece // 2)
        has_gaps = not_equal(pitch, length)
        run = let("run", select(has_gaps, maximum(ceil_div(length, piece) * piece, length + straddled), length))
        fetched = let("fetched", cold * run // length)
        cycles = times(runs * run, 1 / rate) + times(fetched, 1 / rates.miss_rate - 1 / rate)
        return _Transfer(let("cycles", cycles + times(runs, rates.row_cycles)), fetched, runs * run)

    # The cube

    def _matmul(self, stage: s.CubeStage, cores: Amount) -> Demand:
        let, rates, plan = self.let, self.target.rates, self._planned(stage)
        tiles, dtype, surcharge = plan.tiles, stage.a.access.dtype, 1 / rates.miss_rate - 1 / rates.l1_fill_rate
        m, n, k = map(self._size, (stage.m, stage.n, product(stage.extents[axis] for axis in stage.inner)))
        rows, cols = (
            let("side", minimum(self._size(step), size)) for step, size in ((tiles.m_step, m), (tiles.n_step, n))
        )
        row_tiles, col_tiles = let("tiles", ceil_div(m, rows)), let("tiles", ceil_div(n, cols))
        items = let("items", self._size(product(stage.result_extents[:-2])) * row_tiles * col_tiles)

        steps, depth = let("steps", ceil_div(k, plan.k_l0)), ceil_div(k * dtype.itemsize, BLOCK_BYTES)
        down, across = (let("fractals", ceil_div(side, FRACTAL_ROWS)) for side in (rows, cols))
        multiplying = down * across * depth * (2 if dtype is float32 else 1) + times(steps, rates.matmul_cycles)
        extracting = times(steps, 2 * rates.extract_cycles) + sum(
            times(side * depth, FRACTAL_ROWS * BLOCK_BYTES / rate)
            for side, rate in ((down, rates.l0a_rate), (across, rates.l0b_rate))
        )
        row = maximum(times(cols, 16 * stage.out.dtype.itemsize / rates.l0c_drain_rate), int(16 * rates.l0c_row_cycles))
        draining = let("draining", int(rates.l0c_drain_cycles) + rows * row // 16)
        overlaps = DEFAULT_COPIES * tiles.m * tiles.n * SUM_BYTES <= self.target.memory(Space.L0C).size
        computing = let("computing", maximum(multiplying, extracting))

        a = self._operand(stage.a, not stage.a.transposed, rows, k, plan.a_depth, items)
        b = self._operand(stage.b, stage.b.transposed, cols, k, plan.b_depth, items)
        # Cores that want a cold operand at the same time can only share the wait for it chunk by chunk.
        chunks, abreast = let("chunks", ceil_div(k, plan.shortest)), minimum(row_tiles, plan.band, cores)
        a, b = (
            (
                each._replace(
                    cycles=each.cycles
                    + times(minimum(each.moved, each.fetched * maximum(1, sharers // chunks)) - each.fetched, surcharge)
                )
                for each, sharers in ((a, minimum(col_tiles, cores // abreast)), (b, abreast))
            )
            if not tiles.kept
            else (
                each._replace(
                    cycles=each.cycles
                    + times(
                        minimum(each.moved, each.fetched * maximum(1, minimum(sharers, cores) // chunks))
                        - each.fetched,
                        surcharge,
                    )
                )
                for each, sharers in ((a, col_tiles * (tiles.kept == "b")), (b, row_tiles * (tiles.kept == "a")))
            )
        )
        # Every core starts on operands that no other has brought into L2, so the first tiles wait longest for theirs.
        busy = let("busy", minimum(items, cores))
        first_a, first_b = (
            let(
                "first",
                each.cycles + times(minimum(each.moved, each.fetched * items // busy) - each.fetched, surcharge),
            )
            for each in (a, b)
        )
        waiting: Amount = 0
        if tiles.kept:  # It has one copy, so the cube waits while it loads.
            (kept, first_kept, b, first_b), line = (
                ((a, first_a, b, first_b), col_tiles) if tiles.kept == "a" else ((b, first_b, a, first_a), row_tiles)
            )
            waiting = let("waiting", times(kept.moved, 1 / rates.l1_fill_rate) // line + times(kept.fetched, surcharge))
            a, first_a = _Transfer(0, kept.fetched, kept.moved // minimum(line, ceil_div(items, busy))), 0
        loading = let("loading", a.cycles + b.cycles)
        cycles = let(
            "cycles", maximum(loading, computing, draining) if overlaps else maximum(loading, computing + draining)
        )
        filling = minimum(first_a + first_b, computing) // ceil_div(k, plan.shortest)
        latency = maximum(0, first_a + first_b - cycles) + filling + draining + (first_kept if tiles.kept else 0)
        moved = a.moved + b.moved + rows * cols * stage.out.dtype.itemsize
        return Demand(items, cycles + waiting, latency, a.fetched + b.fetched, moved)

    def _planned(self, stage: s.CubeStage) -> CubePlan:
        l1, l0c = (self.target.memory(space).size for space in (Space.L1, Space.L0C))
        tiles = stage.tiles or block_tiles(stage, self.target, l0c // SUM_BYTES, l1 // 2)
        budget = Budget(
            self.target, False, False, 1, DEFAULT_COPIES, 0, l1 - int(kept_bytes(stage, tiles, self.target))
        )
        return plan_cube(replace(stage, tiles=tiles), Facts(), budget)

    def _operand(
        self, matrix: s.Matrix, runs_along_k: bool, side: Amount, k: Amount, depth: int, items: Amount
    ) -> _Transfer:
        """One tile's rows of A or columns of B, at their whole depth."""
        access, rate = matrix.access, self.target.rates.l1_fill_rate
        cold = self.cold.get(access.buffer, 0) // items
        if matrix.format is TileOpFormat.NZ:
            return self._transfer(access, k, side, side, rate, cold)
        pitch = access.strides[-1 if matrix.transposed else -2]
        if not runs_along_k:
            return self._transfer(access, k, side, pitch, rate, cold)
        chunk = self.let("chunk", minimum(depth, k))
        return self._transfer(access, side * k // chunk, chunk, pitch, rate, cold)

    # The vector unit

    def _vector(self, axes: Orientation, cores: Amount) -> Demand:
        """A piece is all that one core does."""
        let, stage, rates = self.let, axes.stage, self.target.rates
        total, width, height = map(self._size, (product(stage.extents), axes.extent(axes.col), axes.extent(axes.row)))
        reduced = self._size(product(stage.extents[axis] for axis in stage.inner))
        room = self.target.memory(Space.UB).size // bytes_per_element(axes, DEFAULT_COPIES)
        if axes.row in stage.inner:
            widest = minimum(maximum(STRIP_WIDTH, room // height), self._size(strip_width(axes)))
        else:
            widest = maximum(math.isqrt(room), room // height) if axes.transposes else room
        cols = let("cols", minimum(width, widest))
        rows = let("rows", maximum(1, minimum(height, MAX_ROWS, room // cols)))
        whole = reduced * (1 if axes.col in stage.inner else cols) if stage.inner else minimum(cols, STRIP_WIDTH)
        units = let("units", maximum(1, total // whole))  # That cores can share.
        items = let("items", minimum(cores, units))
        lines = let("lines", maximum(1, total // units * ceil_div(units, cores) // cols))
        tiles = let("tiles", ceil_div(lines, rows))

        rounds = max(stage.rounds) + any(not store.access.constant_axes for store in stage.stores)
        passes = select(less(DEFAULT_COPIES * room if axes.col in stage.inner else rows * cols, whole), rounds, 1)
        passes = let("passes", passes) if axes.rereads else 1

        def transfer(access: s.Access, rate: float, cold: Amount) -> _Transfer:
            down, across = axes.steps(access.strides)
            if across == 0:
                return self._transfer(access, tiles, rows if down != 0 else 1, 0, rate, cold)
            if axes.packs(access) and access in stage.writes:
                return self._transfer(access, tiles, rows * cols, rows * cols, rate, cold)
            if across != 1:
                return self._transfer(access, tiles * cols, rows if down != 0 else 1, across, rate, cold)
            return self._transfer(access, lines if down != 0 else tiles, cols, cols if down == 0 else down, rate, cold)

        loads = [
            transfer(access, rates.ub_fill_rate, self.cold.get(access.buffer, 0) // items) for access in stage.reads
        ]
        stores = [transfer(access, rates.ub_drain_rate, 0) for access in stage.writes]
        merging = sum(
            self._merging(axes, access, rows, cols, lines) for access in stage.writes if not axes.packs(access)
        )
        fetched, moved = sum(each.fetched for each in loads), sum(each.moved for each in loads)
        loading = sum(each.cycles for each in loads) + times((passes - 1) * moved, 1 / rates.ub_fill_rate)
        repeats = let("repeats", lines * ceil_div(cols * float32.itemsize, REPEAT_BYTES))
        computing = self._computing(axes, repeats, lines, tiles) * (passes + 1) // 2
        if axes.col in stage.inner:  # The header reduces a strip at a time, with a barrier after each.
            reductions = sum(isinstance(term, s.ReduceTerm) for term in stage.terms)
            computing += times(repeats // rows // ceil_div(reduced, cols), reductions * rates.barrier_cycles)
        pipes = [let("cycles", each) for each in (loading, computing, merging + sum(each.cycles for each in stores))]
        # A copy of a tile is taken from its load until its last use, and there are only so many.
        waiting = (pipes[0] + pipes[1] + times(tiles, rates.l2_latency)) // DEFAULT_COPIES
        cycles = let("cycles", maximum(*pipes, waiting))
        return Demand(
            items,
            cycles,
            maximum(0, sum(pipes) - cycles) // tiles,
            fetched,
            passes * moved + sum(each.moved for each in stores),
        )

    def _merging(self, axes: Orientation, access: s.Access, rows: Amount, cols: Amount, lines: Amount) -> Amount:
        """What a store pays on top, if its runs end inside a block."""
        (_, across), rates = axes.steps(access.strides), self.target.rates
        runs, length = (lines, cols) if across == 1 else (lines * cols // rows, rows) if across != 0 else (0, 0)
        is_ragged = not_equal(length * access.dtype.itemsize % BLOCK_BYTES, 0)
        return is_ragged * times(runs, rates.ragged_store_cycles - rates.row_cycles)

    def _computing(self, axes: Orientation, repeats: Amount, lines: Amount, tiles: Amount) -> Amount:
        """By the instructions' own costs. `repeats` are those of an instruction on all of the core's float32."""
        stage, table = axes.stage, self.target.arch.instructions
        gapped = sum(axes.steps(access.strides)[1] not in (0, 1) for access in stage.footprints)
        issued = [("transpose", float32, True)] * gapped + [("gather", float32, True)] * sum(
            map(axes.packs, stage.writes)
        )
        for term, varies in zip(stage.terms, stage.varying, strict=True):
            if isinstance(term, s.ReduceTerm):
                issued.append((f"row_{term.kind.name.lower()}" if axes.col in stage.inner else "add", term.dtype, True))
            elif isinstance(term, s.Primitive):
                is_full = {axes.row, axes.col} - {None} <= varies
                takes_scalar = isinstance(stage.terms[term.args[-1]], s.Literal) and f"{term.name}s" in table
                names = _INSTRUCTIONS.get(term.name, [term.name + "s" * takes_scalar])
                issued += ((name, term.dtype, is_full) for name in names)
        per_repeat = per_tile = per_line = 0.0
        for name, dtype, is_full in issued:
            records = table.named(name)
            cost = next((each for each in records if any(dtype is row[0] for row in each.dtypes)), records[0]).cost
            per_tile += cost.startup
            per_repeat += is_full * cost.per_repeat * (1 if name == "convert" else dtype.itemsize / float32.itemsize)
            per_line += is_full * cost.per_row
        return times(repeats, per_repeat) + times(tiles, per_tile) + times(lines, per_line)


@lru_cache(256)
def _oriented(stage: s.VectorStage, target: Target) -> Orientation:
    return orient(select_stage(stage, target.arch), False)
