"""The loop nest of a matmul: GM to L1 in long chunks of K, L1 to L0A and L0B in short ones, summed in L0C."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilefwk.dtypes import TileOpFormat, accumulator_of
from tilefwk.frozen import frozen
from tilefwk.ir.schedule import Access, Matrix
from tilefwk.ir.schedule.plans import CubePlan, MovePlan, half_of, tile_count
from tilefwk.ir.schedule.tiling import place_in_band, unflatten
from tilefwk.ir.tile import Assign, Layout, Tile, Window
from tilefwk.passes.emit.builder import Builder, Span, Workers
from tilefwk.symbolic import (
    Expr,
    align_up,
    all_of,
    any_of,
    bounds,
    ceil_div,
    equal,
    less,
    less_equal,
    maximum,
    minimum,
    not_equal,
    product,
    select,
)
from tilefwk.target import Space, block_elements, square_fractal
from tilefwk.target.isa.rules import COLS, ROWS


def emit_cube(builder: Builder, plan: CubePlan, workers: Workers) -> None:
    stage, tiles = plan.stage, plan.tiles
    builder.location = stage.location
    steps = zip(("tile_rows", "tile_cols"), (tiles.m_step, tiles.n_step), stage.tile_units, strict=True)
    m_step, n_step = (builder.let(stem, step, multiple_of=unit) for stem, step, unit in steps)
    plan = replace(plan, tiles=replace(tiles, m_step=m_step, n_step=n_step))
    counts = [builder.let("tiles", count) for count in plan.counts]
    (_by_lines if tiles.kept else _by_bands)(builder, plan, counts, workers)


def _by_bands(builder: Builder, plan: CubePlan, counts: list[Expr], workers: Workers) -> None:
    """The cores take tiles in turn, so those that run together are neighbours, and share their operands in L2."""
    stage, (*batch_counts, row_tiles, col_tiles) = plan.stage, counts
    with builder.loop("tile", workers.index, product(counts), workers.count) as flat:
        *batch, within = unflatten(flat, [*batch_counts, row_tiles * col_tiles])
        batch = [builder.let("batch", index) for index in batch]
        row, col = place_in_band(builder.let, within, row_tiles, col_tiles, plan.band)
        takes_turns = workers.count != 1 and not plan.tiles.prefetched
        places = [(row, maximum(1, row_tiles)), (col, maximum(1, col_tiles))] if takes_turns else []
        rows, cols = _rows(builder, plan, row), _cols(builder, plan, col)
        _OutputTile(builder, plan, batch, rows, cols, [*places, *stage.sharers], {}).emit()


def _by_lines(builder: Builder, plan: CubePlan, counts: list[Expr], workers: Workers) -> None:
    """Each core takes a run of tiles, along rows if A is kept or else down columns, and loads that once for a line."""
    stage, keeps_a, (*batch_counts, row_tiles, col_tiles) = plan.stage, plan.tiles.kept == "a", counts
    lines, along = (row_tiles, col_tiles) if keeps_a else (col_tiles, row_tiles)
    first, last = (builder.let("tile", product(counts) * (workers.index + end) // workers.count) for end in (0, 1))
    every = product([*batch_counts, lines, minimum(1, along)])  # A lone core takes them all, and need not divide.
    stop = every if workers.count == 1 else ceil_div(last, maximum(1, along))
    with builder.loop("line", first // maximum(1, along), stop) as line:
        *batch, own = (builder.let("index", index) for index in unflatten(line, [*batch_counts, lines]))
        span = (_rows if keeps_a else _cols)(builder, plan, own)
        kept = _whole_depth(builder, plan, batch, span)
        with builder.loop("tile", maximum(0, first - line * along), minimum(along, last - line * along)) as tile:
            rows, cols = (span, _cols(builder, plan, tile)) if keeps_a else (_rows(builder, plan, tile), span)
            places = [(own, maximum(1, lines))] if workers.count != 1 else []
            _OutputTile(builder, plan, batch, rows, cols, [*places, *stage.sharers], kept).emit()


def _rows(builder: Builder, plan: CubePlan, tile: Expr) -> Span:
    return builder.span("row", tile * plan.tiles.m_step, plan.stage.m, plan.tiles.m_step)


def _cols(builder: Builder, plan: CubePlan, tile: Expr) -> Span:
    return builder.span("col", tile * plan.tiles.n_step, plan.stage.n, plan.tiles.n_step)


def _whole_depth(builder: Builder, plan: CubePlan, batch: list[Expr], span: Span) -> dict[str, _InL1]:
    """The kept operand's part for one line of tiles, and its block scales."""
    stage, name = plan.stage, plan.tiles.kept
    matrix = getattr(stage, name)
    depth, along = align_up(max(1, int(bounds(stage.k)[1])), plan.k_l0), Span(0, maximum(1, stage.k))
    capacity, rows, cols = ((plan.tiles.m, depth), span, along) if name == "a" else ((depth, plan.tiles.n), along, span)
    valid = rows.length, cols.length
    tile = builder.tile(f"{name}_kept", Space.L1, matrix.access.dtype, capacity, valid, matrix.staged_layout)
    _stage(builder, [(tile, matrix, rows, cols)], batch, less(0, stage.k), _is_ragged(stage.k, stage.k_unit))
    scales = _scales_in_one_slot(builder, plan, {name: span}, along, depth) if stage.scales else {}
    return {name: _InL1(tile, rows.start, cols.start), **scales}


def emit_move(builder: Builder, plan: MovePlan, workers: Workers) -> None:
    move, (rows, cols) = plan.stage, (maximum(1, extent) for extent in (plan.stage.rows, plan.stage.cols))
    builder.location = move.location
    has_elements = all_of(less(0, move.rows), less(0, move.cols))
    if tile := builder.placed(move.out, (rows, cols)):
        builder.take_next_copy(tile.slot)
        is_ragged = any_of(*(_is_ragged(extent, square_fractal(tile.dtype)) for extent in (rows, cols)))
        _stage(builder, [(tile, move.source, Span(0, rows), Span(0, cols))], [], has_elements, is_ragged)
    elif tile := builder.placed(move.source.access, (rows, cols)):
        with builder.when(has_elements):
            builder.emit(
                "store", builder.window(move.out, 0, tile.valid, cols if rows == 1 else move.out.strides[0]), tile
            )


class _InL1(NamedTuple):
    """A part of an operand, and where in it that begins."""

    tile: Tile
    row: Expr
    col: Expr

    def padded(self, axis: int, unit: int) -> _InL1:
        rows, cols = (_padded(size, unit if at == axis else 1) for at, size in enumerate(self.tile.valid))
        return self._replace(tile=replace(self.tile, valid=(rows, cols)))


@frozen
class _OutputTile:
    builder: Builder
    plan: CubePlan
    batch: list[Expr]
    rows: Span
    cols: Span
    neighbours: list[tuple[Expr, Expr]]  # Its index among the tiles that share each operand, and their number.
    kept: Mapping[str, _InL1]  # Its rows of "a" or its columns of "b", if they are in L1 already.

    def emit(self) -> None:
        builder, plan, stage = self.builder, self.plan, self.plan.stage
        if plan.strip:
            _Strips(self).emit()
            return
        m, n = self.rows.length, self.cols.length
        dtype, capacity = stage.sum_dtype, (plan.tiles.m, plan.tiles.n)
        placed = builder.placed(stage.out, (m, n))
        is_in_l0c = placed and placed.space is Space.L0C
        total = placed if placed and is_in_l0c else builder.tile("acc", Space.L0C, dtype, capacity, (m, n), Layout.NZ)
        bias = self._bias(stage.bias) if stage.bias else None
        counts = [maximum(1, extent) if axis in stage.summed else 1 for axis, extent in enumerate(stage.batch)]
        with builder.loop("addend", 0, product(counts)) as addend:
            batch = [index + more for index, more in zip(self.batch, unflatten(addend, counts), strict=True)]
            replace(self, batch=batch)._accumulate(total, bias, addend)
        for other in plan.others:
            replace(self, plan=other, kept={})._accumulate(total, None, 1)
        if stage.out.buffer in builder.on_chip:
            self._drain_out(total)
        elif not placed:
            self._store(total)
        elif not is_in_l0c:
            height = placed.capacity[0]
            corner = self.cols.start * height + self.rows.start * block_elements(placed.dtype)
            part = replace(placed, capacity=(height, plan.tiles.n), offset=corner * placed.dtype.itemsize)
            builder.emit("drain_relu" if stage.relu else "drain", part, total)

    def _drain_out(self, total: Tile) -> None:
        """Each vector core gets those of the rows that are in its half."""
        builder, out = self.builder, self.plan.stage.out
        half, most = builder.half(self.plan.stage.m), half_of(self.plan.stage.m)
        (slot, size), pitch = builder.on_chip[out.buffer], builder.private[out.buffer].ub_pitch
        capacity, start = (min(most, total.capacity[0]), pitch), self.rows.start

        def part(row: Expr, rows: Expr) -> Tile:
            offset = out.copy * size + (row * pitch + self.cols.start) * out.dtype.itemsize
            return Tile(slot, Space.UB, out.dtype, capacity, (rows, self.cols.length), offset=offset)

        with builder.block() as in_turn:
            for top, mode in ((0, "to_first"), (half, "to_second")):
                first = builder.let("first_row", maximum(start, top))
                count = minimum(start + self.rows.length, top + half) - first
                with builder.when(less(0, count)):
                    rows = builder.let("rows", count, 1, capacity[0])
                    builder.emit("drain_out", part(first - top, rows), total, first - start, mode=mode)
        with builder.block() as at_once:
            builder.emit("drain_halves", part(0, half), part(0, half), total)
        can_halve = out.dtype is total.dtype and 2 * most <= total.capacity[0]
        builder.choose(equal(self.rows.length, 2 * half) if can_halve else 0, at_once, in_turn)

    def _store(self, total: Tile) -> None:
        stage, (m, n), row_stride = self.plan.stage, total.valid, self.plan.stage.out.strides[-2]
        corner = _batch_offset(self.batch, stage.out) + self.rows.start * row_stride + self.cols.start
        window = self.builder.window(stage.out, corner, (m, n), n if m == 1 else row_stride)
        if stage.scale is None:
            self.builder.emit("store_add" if stage.out.adds else "store_relu" if stage.relu else "store", window, total)
        else:
            bits = int(np.float32(stage.scale).view(np.int32))
            self.builder.emit("store_scaled", window, total, bits, mode="relu" if stage.relu else "plain")

    def _accumulate(self, total: Tile, bias: Tile | None, addend: Expr) -> None:
        """Add one product to `total`. The first sets it."""
        builder, plan, stage = self.builder, self.plan, self.plan.stage
        # With K = 0 the result is zeros, or the bias: one step on zero-filled operands gives that.
        depth = builder.let("depth", stage.k if self._has_depth == 1 else maximum(1, stage.k), 1)
        if not stage.scales:
            self._chunks(total, bias, Span(0, depth), addend, {})
            return
        with builder.loop("scales", 0, depth, plan.scale_depth, plan.scale_depth) as start:
            along = builder.span("k", start, depth, plan.scale_depth)
            self._chunks(total, bias, along, along.start, {} if plan.late_scales else self._stage_scales(along))

    def _chunks(self, total: Tile, bias: Tile | None, along: Span, done: Expr, scales: Mapping[str, _InL1]) -> None:
        """Add the products of a part of K. `done` is 0 if they are the first."""
        builder, plan = self.builder, self.plan
        resident, longest = self._resident, max(plan.a_depth, plan.b_depth)
        chunks = builder.let("chunks", tile_count(along.length, longest), 1)
        with builder.loop("chunk", 0, chunks) as chunk:
            long = builder.span("k", self._in_turn(chunk, chunks) * longest, along.length, longest)
            long = replace(long, start=along.start + long.start)
            staged = self._stage_operands(long, longest)
            with builder.loop("part", 0, long.length, plan.shortest, plan.shortest) as within:
                part = builder.span("part", within, long.length, plan.shortest)
                if plan.shortest < longest:
                    staged |= self._stage_operands(Span(long.start + part.start, part.length), plan.shortest)
                if plan.late_scales:
                    with builder.when(equal(chunk + part.start, 0)):
                        scales = self._stage_scales(along)
                k = Span(long.start + part.start, part.length)
                self._steps(total, bias, k, {**resident, **staged, **scales}, done + chunk + part.start)

    def _steps(self, total: Tile, bias: Tile | None, k: Span, staged: Mapping[str, _InL1], done: Expr) -> None:
        builder, plan = self.builder, self.plan
        with builder.loop("step", 0, k.length, plan.k_l0, plan.k_l0) as start:
            step = builder.span("step", start, k.length, plan.k_l0)
            is_first = equal(plan.stage.resumes + done + step.start, 0)
            self._step(total, bias, Span(k.start + step.start, step.length), staged, is_first)

    def _step(self, total: Tile, bias: Tile | None, k: Span, staged: Mapping[str, _InL1], is_first: Expr) -> None:
        """Take as much of K as L0 holds, and multiply."""
        builder, stage, a, b = self.builder, self.plan.stage, staged["a"], staged["b"]
        if stage.scales:  # The cube sums no part of a unit, so it is given the zeros that K is padded with.
            k = replace(k, length=_padded(k.length, stage.k_unit))
            a, b = a.padded(COLS, stage.k_unit), b.padded(ROWS, stage.k_unit)
        arch, name = builder.arch, "matmul_mx" if stage.scales else "matmul"
        operands = self._to_l0("", (a, b), k, 1, (Space.L0A, arch.left_layout), (Space.L0B, arch.right_layout))
        if stage.scales:
            sources = staged["a_scales"], staged["b_scales"]
            places = (Space.L0A_MX, Layout.ZZ), (Space.L0B_MX, Layout.NN)
            operands += self._to_l0("_scales", sources, k, stage.block, *places)
        with builder.block() as first:
            builder.emit(f"{name}_bias" if bias else name, total, *operands, *([bias] if bias else []))
        with builder.block() as later:
            builder.emit(f"{name}_acc", total, *operands)
        builder.choose(is_first, first, later)

    def _to_l0(
        self, suffix: str, sources: tuple[_InL1, _InL1], k: Span, block: int, *places: tuple[Space, Layout]
    ) -> list[Tile]:
        """A step of both sides, which have an element for each `block` of K."""
        builder, tiles, room = self.builder, self.plan.tiles, self.plan.k_l0 // block
        along = Span(k.start // block, k.length // block)
        sides = ("left", (tiles.m, room), self.rows, along), ("right", (room, tiles.n), along, self.cols)
        made = []
        for (stem, capacity, rows, cols), source, (space, layout) in zip(sides, sources, places, strict=True):
            tile = builder.tile(stem + suffix, space, source.tile.dtype, capacity, (rows.length, cols.length), layout)
            builder.emit("extract", tile, source.tile, rows.start - source.row, cols.start - source.col)
            made.append(tile)
        return made

    def _stage_scales(self, k: Span) -> dict[str, _InL1]:
        lines = {name: span for name, span in (("a", self.rows), ("b", self.cols)) if name not in self.kept}
        return _scales_in_one_slot(self.builder, self.plan, lines, k, self.plan.scale_depth)

    @property
    def _resident(self) -> dict[str, _InL1]:
        """The operands that are in L1 at their whole depth."""
        stage, depth = self.plan.stage, maximum(1, self.plan.stage.k)
        found = dict(self.kept)
        for name, matrix, valid in (("a", stage.a, (stage.m, depth)), ("b", stage.b, (depth, stage.n))):
            if tile := self.builder.placed(matrix.access, valid):
                if tile.layout is not matrix.staged_layout:  # A matrix in NZ is its transpose in ZN.
                    tile = replace(tile, capacity=tile.capacity[::-1], layout=matrix.staged_layout)
                found[name] = _InL1(tile, 0, 0)
        return found

    @property
    def _has_depth(self) -> Expr:
        stage = self.plan.stage
        return all_of(*(self.builder.facts.simplify(less(0, stage.extents[axis])) for axis in sorted(stage.inner)))

    def _in_turn(self, chunk: Expr, chunks: Expr) -> Expr:
        """Cores that share an operand take each group of chunks in different orders, so each fetches a part from HBM.

        A group has a chunk for each of them. With longer ones all would miss at once, and later leave HBM idle.
        """
        let, sharers = self.builder.let, [(index, minimum(count, self.plan.band)) for index, count in self.neighbours]
        most = maximum(1, *(count for _, count in sharers))
        if most == 1:
            return chunk
        first = 0 if bounds(chunks)[1] <= bounds(most)[0] else let("group", chunk // most * most)
        size = let("turns", minimum(most, chunks - first), 1)
        return first + (chunk + sum(index * ceil_div(most, count) for index, count in sharers)) % size

    def _stage_operands(self, along: Span, size: int, names: str = "ab") -> dict[str, _InL1]:
        """Bring into L1 the operands that are staged `size` deep."""
        builder, plan, stage = self.builder, self.plan, self.plan.stage
        operands = {
            "a": (stage.a, plan.a_depth, (plan.tiles.m, size), (self.rows, along)),
            "b": (stage.b, plan.b_depth, (size, plan.tiles.n), (along, self.cols)),
        }
        loads = {}
        for name, (matrix, depth, capacity, (rows, cols)) in operands.items():
            if name in names and depth == size and name not in self._resident:
                valid = rows.length, cols.length
                tile = builder.tile(f"{name}_l1", Space.L1, matrix.access.dtype, capacity, valid, matrix.staged_layout)
                loads[name] = tile, matrix, rows, cols
        is_ragged = all_of(*(_is_ragged(k, stage.k_unit) for k in (stage.k, along.length)))
        tails = [self._tail_of(name, tile, size) for name, (tile, *_) in loads.items()]
        _stage(builder, list(loads.values()), self.batch, self._has_depth, is_ragged, tails)
        return {name: _InL1(tile, rows.start, cols.start) for name, (tile, _, rows, cols) in loads.items()}

    def _tail_of(self, name: str, tile: Tile, size: int) -> Tile:
        """What of a ragged last chunk has to be padded. Where K is outermost in L1, that ends with K's last unit."""
        stage = self.plan.stage
        if not isinstance(stage.k, int) or tile.layout is not (Layout.NZ if name == "a" else Layout.ZN):
            return tile
        rest = stage.k % size
        room, (rows, cols), valid = align_up(rest, stage.k_unit), tile.capacity, tile.valid
        if name == "a":
            return replace(tile, capacity=(rows, room), valid=(valid[ROWS], rest))
        return replace(tile, capacity=(room, cols), valid=(rest, valid[COLS]))

    def _bias(self, access: Access) -> Tile:
        builder, valid = self.builder, (1, self.cols.length)
        capacity = (1, align_up(self.plan.tiles.n, 2 * block_elements(access.dtype)))
        # In the operands' ring it would take the turn of a whole chunk, which could then not load ahead.
        staged = builder.tile("bias_l1", Space.L1, access.dtype, capacity, valid, copies=1)
        bias = builder.tile("bias", Space.BIAS, accumulator_of(access.dtype), capacity, valid)
        builder.emit("load", staged, builder.window(access, self.cols.start, valid, self.cols.length))
        builder.emit("move", bias, staged)
        return bias


class _Strips:
    """A tile whose chunks of A meet those of B half the columns at a time. Each strip has its own part of L0C.

    If they are staggered, the first and last chunks stand outside the loop. Each strip's sums are then a transaction of
    their own, and drain while the cube works on the other's:

        cube    ... left   right | left   right ...
        drain              left    right
    """

    def __init__(self, tile: _OutputTile) -> None:
        self.tile, self.builder, self.plan = tile, tile.builder, tile.plan
        builder, plan = self.builder, self.plan
        self.depth = builder.let("depth", maximum(1, plan.stage.k), 1)
        self.chunks = builder.let("chunks", tile_count(self.depth, plan.a_depth), 1)
        self.wide = replace(plan, tiles=replace(plan.tiles, n=2 * plan.strip))  # For what both strips take parts of.
        cols, unit = tile.cols.length, plan.stage.tile_units[COLS]
        half = select(less(plan.strip, cols), ceil_div(cols, 2 * unit) * unit, cols)
        self.widths = (left := builder.let("lanes", half, 1, plan.strip)), cols - left
        size = plan.tiles.m * plan.strip * plan.stage.sum_dtype.itemsize
        if plan.staggered:
            self.sums = [(builder.slot("acc", Space.L0C, size), 0) for _ in range(2)]
        else:
            slot = builder.slot("acc", Space.L0C, 2 * size)
            self.sums = [(slot, 0), (slot, size)]
        if plan.stage.scales:
            self.turn, self.room = builder.turn("scales_turn", 2), plan.scale_depth // plan.stage.block
            self.sizes = {"a": plan.tiles.m * self.room, "b": 2 * plan.strip * self.room}
            slot_for = partial(builder.slot, "scales_l1", Space.L1, pinned=True, copies=0)
            self.scales = {name: slot_for(2 * size) for name, size in self.sizes.items()}

    def emit(self) -> None:
        outside = int(self.plan.staggered)
        if outside:
            bias = self.plan.stage.bias
            self._chunk(0, replace(self.tile, plan=self.wide)._bias(bias) if bias else None)
        with self.builder.loop("chunk", outside, self.chunks - outside) as chunk:
            self._chunk(chunk)
        if outside:
            self._chunk(self.chunks - 1, drains=True)
        else:
            for number in range(2):
                self._drain(number)

    def _chunk(self, chunk: Expr, bias: Tile | None = None, drains: bool = False) -> None:
        builder, plan = self.builder, self.plan
        first, count = self._group_of(chunk)
        start = (first + self.tile._in_turn(chunk - first, count)) * plan.a_depth
        long = builder.span("k", start, self.depth, plan.a_depth)
        staged = self.tile._stage_operands(long, plan.a_depth, "a")
        if plan.stage.scales:
            staged |= self._stage_scales(first, equal(chunk, first))
        for number in range(2):
            with self._strip(number) as (strip, total):
                start = number * self.widths[0] * plan.stage.sum_dtype.itemsize
                own = bias and replace(bias, capacity=(1, plan.strip), valid=(1, strip.cols.length), offset=start)
                strip._steps(total, own, long, staged | strip._stage_operands(long, plan.b_depth, "b"), chunk)
            if drains:
                self._drain(number)

    def _group_of(self, chunk: Expr) -> tuple[Expr, Expr]:
        """The first of the chunks whose block scales are loaded together, and their number."""
        size = self.plan.scale_depth // self.plan.a_depth
        if not size or bounds(self.chunks)[1] <= size:
            return 0, self.chunks
        group = self.builder.span("group", chunk // size * size, self.chunks, size)
        return group.start, group.length

    def _stage_scales(self, first: Expr, is_first: Expr) -> dict[str, _InL1]:
        """No flags are left for them, so they load within A's transaction, into each of two copies in turn.

        A's ring has at most two. So the cube has finished the chunk before last, and all that used the older scales.
        """
        builder, plan, lines = self.builder, self.plan, {"a": self.tile.rows, "b": self.tile.cols}
        k = builder.span("k", first * plan.a_depth, self.depth, plan.scale_depth)
        parts = {
            name: _scales_at(self.wide, name, line, k, self.room, self.scales[name], self.turn * self.sizes[name])
            for name, line in lines.items()
        }
        with builder.when(is_first):
            builder.add(Assign(self.turn, 1 - self.turn, builder.location))
            for name, part in parts.items():
                _load_scales(builder, plan, name, part)
        return {f"{name}_scales": part for name, part in parts.items()}

    def _drain(self, number: int) -> None:
        with self._strip(number) as (strip, total):
            strip._store(total)

    @contextmanager
    def _strip(self, number: int) -> Iterator[tuple[_OutputTile, Tile]]:
        """In a loop of one trip or none, which keeps its part of B out of A's transaction."""
        builder, plan, cols, (slot, offset) = self.builder, self.plan, self.tile.cols, self.sums[number]
        with builder.loop("strip", 0, less(0, self.widths[number]), keep=True):
            own = Span(number * self.widths[0], builder.let("lanes", self.widths[number], 1, plan.strip))
            capacity, valid = (plan.tiles.m, plan.strip), (self.tile.rows.length, own.length)
            total = Tile(slot, Space.L0C, plan.stage.sum_dtype, capacity, valid, Layout.NZ, offset)
            narrow = replace(plan, tiles=replace(plan.tiles, n=plan.strip))
            yield replace(self.tile, plan=narrow, cols=Span(cols.start + own.start, own.length)), total


def _stage(
    builder: Builder,
    loads: list[tuple[Tile, Matrix, Span, Span]],
    batch: list[Expr],
    has_elements: Expr,
    is_ragged: Expr,
    tails: Sequence[Tile] = (),
) -> None:
    """Load tiles of L1, or zero them. The cube takes K in whole fractals, and junk times zero can be NaN."""
    with builder.block() as loading:
        for load in loads:
            _load(builder, *load, batch)
        with builder.when(is_ragged):
            for tile in tails or (tile for tile, *_ in loads):
                builder.emit("zero_pad", tile)
    with builder.block() as zeros:
        for tile, *_ in loads:
            builder.emit("fill", tile, 0)
    builder.choose(builder.facts.simplify(has_elements), loading, zeros)


def _scales_in_one_slot(
    builder: Builder, plan: CubePlan, lines: Mapping[str, Span], k: Span, depth: int
) -> dict[str, _InL1]:
    """Those of both operands have one copy, since two operands that pass through leave only one flag."""
    room, sides = depth // plan.stage.block, {"a": plan.tiles.m, "b": plan.tiles.n}
    size, copies = sum(sides[name] for name in lines) * room, None if plan.tiles.kept else 1
    slot = builder.slot("scales_l1", Space.L1, size, copies=copies, lasts=plan.late_scales)
    staged: dict[str, _InL1] = {}
    for name, line in lines.items():
        part = _scales_at(plan, name, line, k, room, slot, len(staged) * plan.tiles.m * room)
        _load_scales(builder, plan, name, part)
        staged[f"{name}_scales"] = part
    return staged


def _scales_at(plan: CubePlan, name: str, line: Span, k: Span, room: int, slot: str, offset: Expr) -> _InL1:
    """The block scales for a part of K, and for some rows of "a" or columns of "b"."""
    stage = plan.stage
    assert stage.scales
    start, count = k.start // stage.block, _padded(k.length, stage.k_unit) // stage.block
    tile = partial(Tile, slot, Space.L1, stage.scales[0].dtype, offset=offset)
    if name == "a":
        return _InL1(tile((plan.tiles.m, room), (line.length, count), Layout.ZZ), line.start, start)
    return _InL1(tile((room, plan.tiles.n), (count, line.length), Layout.NN), start, line.start)


def _load_scales(builder: Builder, plan: CubePlan, name: str, part: _InL1) -> None:
    assert plan.stage.scales
    access = plan.stage.scales[name == "b"]
    down, across = access.strides
    pitch, layout = (down, Layout.ND) if name == "a" else (across, Layout.DN)
    builder.emit(
        "load", part.tile, builder.window(access, part.row * down + part.col * across, part.tile.valid, pitch, layout)
    )


def _padded(extent: Expr, unit: int) -> Expr:
    return ceil_div(extent, unit) * unit


def _is_ragged(extent: Expr, unit: int) -> Expr:
    return not_equal(extent % unit, 0)


def _batch_offset(batch: list[Expr], access: Access) -> Expr:
    return sum(index * stride for index, stride in zip(batch, access.strides, strict=False))


def _load(builder: Builder, tile: Tile, matrix: Matrix, rows: Span, cols: Span, batch: list[Expr]) -> None:
    access, stride = matrix.access, matrix.pitch
    line, along = matrix.origin[0] + rows.start, matrix.origin[1] + cols.start
    if matrix.transposed:
        line, along = along, line

    def window(offset: Expr, layout: Layout) -> Window:
        return builder.window(access, _batch_offset(batch, access) + offset, tile.valid, stride, layout)

    if matrix.format is TileOpFormat.NZ:
        width = block_elements(access.dtype)
        _load_fractals(builder, tile, window(along // width * stride + line * width, tile.layout))
        return
    source = window(line * stride + along, Layout.DN if matrix.transposed else Layout.ND)
    with builder.block() as at_once:
        builder.emit("load", tile, source)
    with builder.block() as by_rows:
        builder.emit("load_rows", tile, source)
    builder.choose(less_equal(stride, builder.arch.max_matrix_stride), at_once, by_rows)


def _load_fractals(builder: Builder, tile: Tile, source: Window) -> None:
    """The strips of a tall matrix, such as a vocabulary's, lie too far apart for one load, so each gets its own."""
    width, axis = block_elements(tile.dtype), int(tile.layout is Layout.NZ)
    if (is_near := builder.facts.simplify(less_equal(source.stride // width, builder.arch.max_strip_gap))) == 1:
        builder.emit("load", tile, source)
        return

    def narrowed(extents: tuple[Any, Any], size: Expr) -> tuple[Any, Any]:
        return (extents[0], size) if axis else (size, extents[1])

    with builder.block() as at_once:
        builder.emit("load", tile, source)
    with builder.block() as by_strips, builder.loop("strip", 0, ceil_div(tile.valid[axis], width)) as strip:
        valid = narrowed(tile.valid, builder.span("lane", strip * width, tile.valid[axis], width).length)
        offset = tile.offset + strip * (tile.nbytes * width // tile.capacity[axis])
        builder.emit(
            "load",
            replace(tile, capacity=narrowed(tile.capacity, width), valid=valid, offset=offset),
            replace(source, offset=source.offset + strip * source.stride, extents=valid),
        )
    builder.choose(is_near, at_once, by_strips)
