"""What one core spends on a stage, in closed form from the target's rates.

Every size is read through `let`. Given one that evaluates, the result is numbers. Given one that names expressions, it
is a formula that the host works out for each call. Nothing here is shared with the timing model, which judges it.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from tilefwk.dtypes import DataType, TileOpFormat, bool_, float32
from tilefwk.frozen import frozen
from tilefwk.ir import schedule as s
from tilefwk.ir.schedule.plans import CubePlan, Orientation
from tilefwk.ir.schedule.runs import PATTERN_STEPS, DenseRun
from tilefwk.ir.traversal import scalars_of
from tilefwk.passes.plan.amounts import Amount, Reader, ceil_div, less, maximum, minimum, not_equal, select, times
from tilefwk.passes.plan.cores import LINE_CYCLES
from tilefwk.passes.plan.cube import SUM_BYTES, block_tiles, hides_drains, plan_alone, room_to_keep
from tilefwk.passes.plan.vector import (
    MAX_ROWS,
    STREAMING_ROWS,
    STRIP_WIDTH,
    bytes_per_element,
    narrowest_strip,
    orient,
    streamed_rows,
    strip_width,
)
from tilefwk.passes.sync.pipeline import DEFAULT_COPIES
from tilefwk.symbolic import Expr, bounds, product
from tilefwk.target import BLOCK_BYTES, FRACTAL_ROWS, L2_LINE_BYTES, REPEAT_BYTES, Space, Target, block_elements
from tilefwk.target.isa.record import Cost, Traversal

# The terms that stand for other instructions than their names say.
_INSTRUCTIONS = {"half_plane": (), "bitcast": ()}
_MOST_WAITS = 16
_TURNING = Cost(startup=600, per_row=16)  # The last folds of integer rows, their transpose, and the folds of that.
_BANK_CONFLICTS = 1.2  # On average, since addresses are not known yet.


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
    least: Amount = 0  # Cycles, even with no miss.


@frozen
class StageCosts:
    target: Target
    let: Reader
    cold: Mapping[str, Amount]  # The bytes of each buffer that the stage is the first to bring into L2.
    in_l1: frozenset[str] = frozenset()  # The operands that are there already.
    in_block: bool = False  # Then the stage has one plan for all sizes, so rows that may be long are streamed.

    def of(self, stage: s.Stage, cores: Amount) -> Demand:
        if isinstance(stage, s.ConvolutionStage):
            return self._windows(stage, cores)
        if isinstance(stage, s.CubeStage):
            return self.matmul(self._planned(stage), cores)
        assert isinstance(stage, s.VectorStage)
        if stage.is_stencil and not scalars_of(stage):
            return self._windows(stage, cores)
        return self._vector(_oriented(stage, self.target, self.in_block), cores)

    def _windows(self, stage: s.ConvolutionStage | s.VectorStage, cores: Amount) -> Demand:
        """A piece is all that one core does. Its own planner knows what that takes, once its operands are in L2."""
        rates, count, copies = self.target.rates, int(np.max(cores)), self._size(1)
        if isinstance(stage, s.ConvolutionStage):
            from tilefwk.passes.plan.windows.convolution import effort_per_image

            effort, copies = effort_per_image(stage, self.target, self.in_block), self._size(stage.batch * stage.groups)
            latency = 2 * rates.extract_cycles + 4 * rates.l0c_drain_cycles
        else:
            from tilefwk.passes.plan.windows.stencil import stencil_effort

            effort, latency = stencil_effort(stage, self.target, count), 0
        fetched = sum(self.cold.get(name, 0) for name in {access.buffer for access in stage.reads}) // count
        cycles = maximum(times(copies, effort.cycles), times(fetched, 1 / rates.miss_rate))
        return Demand(count, cycles, int(latency), fetched, times(copies, effort.moved))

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

    def matmul(self, plan: CubePlan, cores: Amount) -> Demand:
        """A piece is an output tile."""
        let, stage = self.let, plan.stage
        m, n, k = map(self._size, (stage.m, stage.n, product(stage.extents[axis] for axis in stage.inner)))
        k += sum(self._size(other.stage.k) for other in plan.others)
        rows = let("side", minimum(self._size(plan.tiles.m_step), m))
        cols = let("side", minimum(self._size(plan.tiles.n_step), n))
        row_tiles, col_tiles = let("tiles", ceil_div(m, rows)), let("tiles", ceil_div(n, cols))
        items = let("items", self._size(product(stage.result_extents[:-2])) * row_tiles * col_tiles)
        busy, chunks = let("busy", minimum(items, cores)), let("chunks", ceil_div(k, plan.shortest))

        # How many cores want the same part of each operand at once, and how many tiles use it in all.
        abreast = minimum(row_tiles, cores if plan.tiles.kept else plan.band)
        sharers = {"a": minimum(col_tiles, cores if plan.tiles.kept else ceil_div(cores, abreast)), "b": abreast}
        operands = {
            "a": (self._operand(stage.a, not stage.a.transposed, rows, k, plan.a_depth, items), col_tiles),
            "b": (self._operand(stage.b, stage.b.transposed, cols, k, plan.b_depth, items), row_tiles),
        }
        loading = first = fetched = waiting = latency = moved = 0
        for name, (transfer, users) in operands.items():
            # An operand that does not stay in L2 comes from HBM again for each band, or for each line of tiles.
            is_evicted = less(self.target.l2_bytes // 2, transfer.moved * items // users)
            again = (
                (0 if name == plan.tiles.kept else users - 1)
                if plan.tiles.kept
                else (name == "b") * ((users - 1) // plan.band)
            )
            fetched += (each := let("fetched", transfer.fetched * (1 + is_evicted * again)))
            # At the start no core finds anything in L2. Later, sharers can only divide a miss chunk by chunk.
            starting = self._missing(transfer, transfer.fetched * items // busy)
            if name == plan.tiles.kept:  # It has one copy, so the cube waits while it loads.
                waiting, latency = self._missing(transfer, transfer.fetched * users) // users, starting
                each = let("tiles", ceil_div(items, busy))
                latency += less(each, users) * not_equal(users % each, 0) * transfer.cycles // 2  # A second line.
                moved += transfer.moved // minimum(users, each)
            elif plan.tiles.prefetched:
                loading += self._missing(transfer, 0)
                first, moved = first + self._missing(transfer, 0), moved + transfer.moved + each
            else:
                loading += self._missing(transfer, each * maximum(1, sharers[name] // chunks))
                first, moved = first + starting, moved + transfer.moved

        for name, scales, side, order in zip("ab", stage.scales or (), (rows, cols), (1, -1), strict=False):
            if name == plan.tiles.kept:
                continue
            pitch, cold = scales.strides[::order][0], self.cold.get(scales.buffer, 0) // items
            runs, length = side * ceil_div(k, plan.scale_depth), ceil_div(minimum(k, plan.scale_depth), stage.block)
            transfer = self._transfer(scales, runs, length, pitch, self.target.rates.l1_fill_rate, cold)
            loading, fetched, moved = loading + transfer.cycles, fetched + transfer.fetched, moved + transfer.moved

        computing, draining = self._multiplying(plan, rows, cols, k), self._draining(rows, cols)
        overlaps = hides_drains(plan, self.target)
        cycles = let("cycles", maximum(loading, maximum(computing, draining) if overlaps else computing + draining))
        if not plan.tiles.kept:  # Finding a tile's place in a band takes two divisions.
            waiting = less(plan.band, row_tiles) * int(2 * self.target.rates.divide_cycles)
        if plan.tiles.prefetched:  # The vector cores read all of A before they get ahead in B.
            latency += times(
                self.cold.get(stage.a.access.buffer, 0), self.target.clock_mhz / 1000 / self.target.rates.hbm_read_gbps
            )
        latency += maximum(0, first - cycles) + minimum(first, computing) // chunks + draining
        return Demand(items, cycles + waiting, latency, fetched, moved + rows * cols * stage.out.dtype.itemsize)

    def _missing(self, transfer: _Transfer, fetched: Amount) -> Amount:
        """The cycles of a transfer into L1, if it fetches that many bytes instead."""
        rates, more = self.target.rates, minimum(transfer.moved, fetched) - transfer.fetched
        cycles = transfer.cycles + times(more, 1 / rates.miss_rate - 1 / rates.l1_fill_rate)
        return self.let("cycles", maximum(cycles, transfer.least) if np.any(transfer.least != 0) else cycles)

    def _multiplying(self, plan: CubePlan, rows: Amount, cols: Amount, k: Amount) -> Amount:
        """What the cube takes over a tile, or what it takes to bring it the operands from L1."""
        let, rates, dtype = self.let, self.target.rates, plan.stage.a.access.dtype
        strips = ceil_div(cols, plan.strip) if plan.strip else 1
        steps, depth = let("steps", strips * ceil_div(k, plan.k_l0)), ceil_div(k * dtype.itemsize, BLOCK_BYTES)
        down, across = (let("fractals", ceil_div(side, FRACTAL_ROWS)) for side in (rows, cols))
        each_fractal = rates.float32_cube_cycles if dtype is float32 else 1
        multiplying = down * across * depth * each_fractal + times(steps, rates.matmul_cycles)
        extracting = times(steps, 2 * rates.extract_cycles) + sum(
            times(side * depth, FRACTAL_ROWS * BLOCK_BYTES / rate)
            for side, rate in ((strips * down, rates.l0a_rate), (across, rates.l0b_rate))
        )
        if plan.stage.scales:
            scales = (rows + cols) * ceil_div(k, plan.stage.block)
            extracting += times(steps, 2 * rates.extract_cycles) + times(scales, 1 / rates.bias_rate)
        return let("computing", maximum(multiplying, extracting))

    def _draining(self, rows: Amount, cols: Amount) -> Amount:
        rates = self.target.rates
        by_bytes, by_rows = times(rows * cols, SUM_BYTES / rates.l0c_drain_rate), times(rows, rates.l0c_row_cycles)
        return self.let("draining", int(rates.l0c_drain_cycles) + maximum(by_bytes, by_rows))

    def _planned(self, stage: s.CubeStage) -> CubePlan:
        area = self.target.memory(Space.L0C).size // SUM_BYTES
        tiles = stage.tiles or block_tiles(stage, self.target, area, room_to_keep(self.target))
        return plan_alone(stage, tiles, self.target)

    def _operand(
        self, matrix: s.Matrix, runs_along_k: bool, side: Amount, k: Amount, depth: int, items: Amount
    ) -> _Transfer:
        """One tile's rows of A or columns of B, at their whole depth."""
        access, rate = matrix.access, self.target.rates.l1_fill_rate
        cold = self.cold.get(access.buffer, 0) // items
        if access.buffer in self.in_l1:
            return _Transfer(0, 0, 0)
        if matrix.format is TileOpFormat.NZ:
            return self._transfer(access, k, side, side, rate, cold)
        chunk = self.let("chunk", minimum(depth, k)) if runs_along_k else 1
        runs, length = (side * k // chunk, chunk) if runs_along_k else (k, side)
        is_far = less(self.target.arch.max_matrix_stride, self.let("pitch", matrix.pitch))
        least = is_far * times(runs, self.target.rates.transfer_cycles)  # Each run is then a transfer.
        return self._transfer(access, runs, length, matrix.pitch, rate, cold)._replace(least=least)

    # The vector unit

    def _tile(self, axes: Orientation) -> tuple[Amount, Amount, Amount]:
        """Its rows and columns, and the most elements that are reduced in one pass."""
        inner, (width, height) = axes.stage.inner, (self._size(axes.extent(axis)) for axis in (axes.col, axes.row))
        room = self.target.memory(Space.UB).size // bytes_per_element(axes, DEFAULT_COPIES)
        if axes.reduces_columns:
            widest = select(less(room, height * narrowest_strip(axes)), room // STREAMING_ROWS, room // height)
            widest = minimum(widest, self._size(strip_width(axes)))
        elif axes.transposes:
            widest = maximum(math.isqrt(room), room // height)
        else:
            widest = room if axes.rereads and not self.in_block else room // streamed_rows(axes, room)
        fitting = DEFAULT_COPIES * room
        if axes.col not in inner:
            cols = pitch = self.let("cols", minimum(width, widest))
        elif self.in_block and bounds(axes.extent(axes.col))[1] > fitting:
            cols, pitch, fitting = self.let("cols", minimum(width, widest)), widest, 0
        else:
            cols = pitch = self.let("cols", select(less(fitting, width), widest, width))
        has_variants = inner == {axes.col} and axes.rereads
        if inner and not has_variants and not isinstance(extent := axes.extent(axes.col), int):  # One tile serves all.
            pitch = maximum(pitch, int(min(bounds(extent)[1], room // STREAMING_ROWS)))
        rows = self.let("rows", maximum(1, minimum(height, MAX_ROWS, room // pitch)))
        return rows, cols, fitting if axes.col in inner else rows * cols

    def _vector(self, axes: Orientation, cores: Amount) -> Demand:
        """A piece is all that one core does."""
        let, stage, rates = self.let, axes.stage, self.target.rates
        total = self._size(product(stage.extents))
        reduced = self._size(product(stage.extents[axis] for axis in stage.inner))
        rows, cols, fitting = self._tile(axes)
        strip = ceil_div(cols, cores) if self.in_block else cols  # The cores of a block halve the columns.
        whole = reduced * (1 if axes.col in stage.inner else strip) if stage.inner else minimum(cols, STRIP_WIDTH)
        units = let("units", maximum(1, total // whole))  # That cores can share.
        items = let("items", minimum(cores, units))
        lines = let("lines", maximum(1, total // units * ceil_div(units, cores) // cols))
        tiles = let("tiles", ceil_div(lines, rows))
        if axes.row not in stage.inner and stage.inner - {axes.col}:  # A core may have too few rows to fill a tile.
            others = self._size(product(stage.extents[axis] for axis in stage.inner - {axes.col}))
            tiles = let("tiles", others * ceil_div(lines, others * rows))

        rounds = max(stage.rounds) + any(not store.access.constant_axes for store in stage.stores)
        passes = let("passes", select(less(fitting, whole), rounds, 1)) if axes.rereads else 1

        def transfer(run: DenseRun, rate: float, cold: Amount) -> _Transfer:
            access, (down, across), length = run.first, axes.steps(run.strides), cols * run.width
            if axes.goes_by_lines(run):
                count, length = (lines, length if across == 1 else 1) if across in (0, 1) else (tiles * cols, rows)
                found = self._transfer(access, count, length, 0, rate, cold)
                return found._replace(cycles=maximum(found.cycles, count * LINE_CYCLES))
            if across == 0:
                return self._transfer(access, tiles, rows if down != 0 else 1, 0, rate, cold)
            is_one_strip = down == 1 and across == axes.extent(axes.row) == block_elements(access.dtype)
            if is_one_strip or (axes.packs(access) and access in stage.writes):
                return self._transfer(access, tiles, rows * cols, rows * cols, rate, cold)
            if across != 1:
                return self._transfer(access, tiles * cols, rows if down != 0 else 1, across, rate, cold)
            count, pitch = (tiles, length) if down == 0 else (lines, down)
            return self._transfer(access, count, length, pitch, rate, cold)

        loaded, stored = axes.loads_and_stores
        cold = {run: self.cold.get(run.first.buffer, 0) // items for run in loaded}
        if axes.transposes or stage.down is not None:
            cold = {run: self._unshared(axes, run, rows, cols, size) for run, size in cold.items()}
        loads = [transfer(run, rates.ub_fill_rate, cold[run]) for run in loaded]
        stores = [transfer(run, rates.ub_drain_rate, 0) for run in stored]
        merging = sum(self._merging(axes, run, rows, cols, lines) for run in stored if not axes.packs(run.first))
        fetched, moved = sum(each.fetched for each in loads), sum(each.moved for each in loads)
        loading = sum(each.cycles for each in loads) + times((passes - 1) * moved, 1 / rates.ub_fill_rate)
        repeats = let("repeats", lines * ceil_div(cols * float32.itemsize, REPEAT_BYTES))
        kinds = _issued(axes, self.target)
        reducing, first, again, queueing, requeueing = (self._computing(kind, repeats, lines, tiles) for kind in kinds)
        streams = less(1, passes)
        # The scalar unit runs ahead of the vector unit.
        elementwise = maximum(first + streams * again, queueing + streams * requeueing)
        if axes.col in stage.inner:  # Rows go a strip at a time, with a barrier after each, unless they are folded.
            reductions = sum(isinstance(term, s.ReduceTerm) for term in stage.terms)
            reducing += times(minimum(repeats // rows, tiles * _MOST_WAITS), reductions * rates.barrier_cycles)
        if axes.row in stage.inner:  # Each fold halves the rows.
            folds = sum(less(1 << power, rows) for power in range(MAX_ROWS.bit_length()))
            reducing += times(tiles * folds, sum(each.startup + rates.mask_cycles for each in kinds[0]))
        # Streaming reduces only the totals.
        at_once = (cols if axes.col in stage.inner else 1) * (rows if axes.row in stage.inner else 1)
        computing = elementwise + reducing // ceil_div(reduced, at_once)
        pipes = [let("cycles", each) for each in (loading, computing, merging + sum(each.cycles for each in stores))]
        # A copy of a tile is taken from its load until its last use, and there are only so many.
        waiting = (pipes[0] + pipes[1] + times(tiles, rates.l2_latency)) // DEFAULT_COPIES
        cycles = let("cycles", maximum(*pipes, waiting))
        # The cores keep roughly in step, so HBM idles in the passes that take rows again from L2.
        later = 0 if self.in_block else let("cycles", pipes[1] * (passes - 1) // passes)
        return Demand(
            items,
            cycles - later,
            later + maximum(0, sum(pipes) - cycles) // tiles,
            fetched,
            passes * moved + sum(each.moved for each in stores),
        )

    def _unshared(self, axes: Orientation, run: DenseRun, rows: Amount, cols: Amount, cold: Amount) -> Amount:
        """Short runs with gaps end inside sectors of L2. If other tiles use the rest, HBM sends those only once."""
        (down, across), sector = axes.steps(run.strides), L2_LINE_BYTES // 4
        if 1 not in (down, across) or 0 in (down, across) or not run.first.is_plain:
            return cold
        (length, pitch), itemsize = (cols, down) if across == 1 else (rows, across), run.first.dtype.itemsize
        length, pitch = length * itemsize, self.let("pitch", pitch) * itemsize
        touched = select(not_equal(pitch % sector, 0), length + sector, ceil_div(length, sector) * sector)
        moving = run.first.moving_axes(axes.stage.extents)
        span = self._size(1 + sum((n - 1) * step for n, step in moving))
        count = self._size(product(n for n, _ in moving))
        shared = cold * length // touched * (8 * span // count) // 8
        return self.let("bytes", select(not_equal(pitch, length), minimum(cold, shared), cold))

    def _merging(self, axes: Orientation, run: DenseRun, rows: Amount, cols: Amount, lines: Amount) -> Amount:
        """What a store pays on top, if its runs end inside a block."""
        (_, across), rates = axes.steps(run.strides), self.target.rates
        lines //= self._size(product(axes.stage.extents[axis] for axis in run.first.constant_axes - {axes.col}))
        runs, length = (lines, cols) if across == 1 else (lines * cols // rows, rows) if across != 0 else (0, 0)
        is_ragged = not_equal(length * run.width * run.first.dtype.itemsize % BLOCK_BYTES, 0)
        return is_ragged * times(runs, rates.ragged_store_cycles - rates.row_cycles)

    def _computing(self, costs: list[Cost], repeats: Amount, lines: Amount, tiles: Amount) -> Amount:
        """`repeats` are those of an instruction on all of the core's elements, as float32."""
        repeating = times(repeats, _BANK_CONFLICTS * sum(cost.per_repeat for cost in costs))
        return repeating + times(tiles, sum(c.startup for c in costs)) + times(lines, sum(c.per_row for c in costs))


def _issued(axes: Orientation, target: Target) -> tuple[list[Cost], ...]:
    """The costs of the instructions that reduce a tile, and of the others, with what streaming repeats of those.

    The last two follow again, as the costs of queueing them by rows.
    """
    stage, table, rates, varying = axes.stage, target.arch.instructions, target.rates, axes.stage.varying
    spanned = {axis for axis in (axes.row, axes.col) if axis is not None}

    def cost(name: str, dtype: DataType = float32, is_full: bool = True) -> Cost:
        records = table.named(name)
        found = next((each for each in records if any(dtype is row[0] for row in each.dtypes)), records[0]).cost
        width = 1 if name == "convert" else dtype.itemsize / float32.itemsize
        return Cost(is_full * width * found.per_repeat, found.startup, is_full * found.per_row, found.traversal)

    gapped = sum(axes.steps(run.strides)[1] not in (0, 1) for run in axes.runs)
    elementwise = [cost("transpose")] * gapped + [cost("gather")] * sum(map(axes.packs, stage.writes))
    for runs, is_loaded in zip(axes.loads_and_stores, (True, False), strict=True):
        for run in (run for run in runs if run.step != 1):
            is_pattern = is_loaded and run.step in PATTERN_STEPS
            each = replace(cost(f"pick_of_{run.step}" if is_pattern else "gather", run.first.dtype), per_row=0)
            elementwise += [each] * (len(run.accesses) if is_loaded else run.width)
    again, reducing, queueing, requeueing, passes = [], [], [], [], _passes_needing(stage)
    by_rows = Cost(per_row=rates.issue_cycles + rates.add_cycles + rates.branch_cycles)
    for position, (term, varies) in enumerate(zip(stage.terms, varying, strict=True)):
        before = len(elementwise)
        if isinstance(term, s.ReduceTerm):
            is_across = axes.col in stage.inner
            reduction = cost(f"row_{term.kind.name.lower()}" if is_across else "add", term.dtype)
            reducing += [cost("add"), _TURNING] if reduction.traversal is Traversal.SCALAR else [reduction]
            elementwise += [] if is_across and bounds(axes.extent(axes.col))[1] <= STRIP_WIDTH else [cost("add")]
        elif isinstance(term, s.Primitive) and term.dtype is bool_ and term.name != "half_plane":
            source = stage.terms[term.args[0]].dtype  # Logic on bits takes next to no repeats.
            elementwise.append(cost(term.name, source, spanned <= varies and source is not bool_))
        elif isinstance(term, s.Primitive):
            takes_scalar = isinstance(stage.terms[term.args[-1]], s.Literal) and f"{term.name}s" in table
            names = _INSTRUCTIONS.get(term.name, [term.name + "s" * takes_scalar])
            elementwise += (cost(name, term.dtype, spanned <= varies) for name in names)
        if isinstance(term, s.Primitive) and term.name != "half_plane" and axes.row in varies and spanned <= varies:
            sides = {varying[arg] & spanned for arg in term.args}
            # A header issues an instruction for each row to combine a tile with a row, or to cast a strip of columns.
            if {axes.col} in sides or (term.name == "convert" and axes.row in stage.inner and not axes.transposes):
                queueing.append(by_rows)
                requeueing += [by_rows] * (passes[position] - 1)
            if {axes.row} in sides and f"row_expand_{term.name}" not in table:
                elementwise.append(cost("row_expand"))
        again += elementwise[before:] * (passes[position] - 1)
    return reducing, elementwise, again, queueing, requeueing


def _passes_needing(stage: s.VectorStage) -> Counter[int]:
    """For each term along the inner axes, how many of the passes over streamed rows compute it."""
    roots, varying = defaultdict(list, {0: [store.term for store in stage.stores]}), stage.varying
    for term, number in zip(stage.terms, stage.rounds, strict=True):
        roots[number] += term.args if isinstance(term, s.ReduceTerm) else ()
    needed = (stage.needed_by(each, lambda term: varying[term].isdisjoint(stage.inner)) for each in roots.values())
    return Counter(chain.from_iterable(needed))


@lru_cache(256)
def _oriented(stage: s.VectorStage, target: Target, in_block: bool) -> Orientation:
    from tilefwk.passes.select.stages import select_stage

    return orient(select_stage(stage, target.arch), in_block)
