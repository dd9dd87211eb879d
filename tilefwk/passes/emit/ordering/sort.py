"""The loop nest of a sort.

    for each tile:
        load the columns;  order = 0, 1, 2, ...
        for each digit of the keys, from the least:
            pairs = (digit[order], order);  sort runs of 32;  merge fours of runs until one is left
            order = the pairs' second words
        store each column[order]

Values are picked from the loaded tile, so they keep their bits, NaNs and zeros too.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilefwk.dtypes import float32, int32
from tilefwk.ir.schedule import Access, SortColumn
from tilefwk.ir.schedule.ordering_plans import SORTED_RUN, SortPlan
from tilefwk.ir.schedule.tiling import unflatten
from tilefwk.ir.tile import Tile, Window
from tilefwk.passes.emit.builder import Builder, Span, Workers
from tilefwk.passes.emit.dense import in_one_row
from tilefwk.passes.emit.ordering import keys
from tilefwk.passes.emit.ordering.keys import FloatKey
from tilefwk.passes.emit.ordering.words import Words, tile_like
from tilefwk.symbolic import Expr, align_up, bounds, ceil_div, less, minimum, product
from tilefwk.target import BLOCK_BYTES, Space
from tilefwk.target.isa.rules import MAX_REPEATS

_LISTS = 4  # That one instruction merges.
_PAIR_BYTES = 8
_BLOCK_PAIRS = BLOCK_BYTES // _PAIR_BYTES


def emit_sort(builder: Builder, plan: SortPlan, workers: Workers) -> None:
    stage = plan.stage
    builder.location = stage.location
    step = builder.let("stride", plan.step, 1)
    counts = [builder.let("tiles", count) for count in plan.counts]
    with builder.loop("tile", workers.index, product(counts), workers.count) as flat:
        number, band = unflatten(flat, counts[::-1])  # Short last segments come last, and so fill the last wave.
        if stage.count == stage.kept:
            number = 0
        rows = builder.span("row", band * step, stage.rows, step)
        items = _part(builder, "item", number, stage.segment, stage.length, plan.stage.longest)
        if (stage.count, stage.kept) == (stage.segment, stage.length):
            results = items
        else:
            results = _part(builder, "result", number, stage.count, stage.kept, plan.stage.longest)
        _TileSorter(builder, plan, rows, items, results).emit()


def _part(builder: Builder, stem: str, number: Expr, size: Expr, total: Expr, longest: int) -> Span:
    if size == total:
        return Span(0, builder.let(f"{stem}s", total, 1, longest))
    span = builder.span(stem, number * size, total, size)
    return Span(span.start, builder.let(f"{stem}s", span.length, 1, longest))


def _is_dense(*tiles: Tile) -> bool:
    """Whether they can be taken as one row, which saves an instruction for each of the others."""
    return all(tile.valid[1] == tile.capacity[1] for tile in tiles)


def _cut(tile: Tile, cols: Expr) -> Tile:
    return replace(tile, valid=(tile.valid[0], cols))


def _columns(row: Tile, start: Expr, count: Expr, most: int) -> Tile:
    return replace(row, capacity=(1, most), valid=(1, count), offset=start * row.dtype.itemsize)


class _TileSorter:
    """An *order* is a tile of places in the loaded tiles. Its rows are whole runs, of which the last may be padded."""

    def __init__(self, builder: Builder, plan: SortPlan, rows: Span, items: Span, results: Span) -> None:
        self.builder, self.plan, self.stage = builder, plan, plan.stage
        self.rows, self.items, self.results = rows, items, results
        self.loaded: dict[SortColumn, Tile] = {}

    def emit(self) -> None:
        builder, plan, length, count = self.builder, self.plan, self.items.length, self.results.length
        for column in self.stage.columns:
            if source := column.source:
                shape = (plan.rows, plan.cols), (self.rows.length, length)
                self.loaded[column] = builder.tile("items", Space.UB, source.dtype, *shape)
                builder.emit("load", self.loaded[column], self._window(source, self.items))

        *minor, major = keys.digits_of(self.stage.columns)
        order = None
        if len({part.column for digit in (*minor, major) for part in digit}) == 1 and minor and count != length:
            column = major[0].column
            clamping = keys.clamping_for(ranks := self._ranks(column, None, length), count)
            order = self._sorted(keys.clamped_key(ranks, clamping), None, count)
            key = keys.clamped_key(self._ranks(column, order, count), keys.other_end(clamping))
            order = self._sorted(key, order, count)
        else:
            for digit in (*minor, major):
                key = keys.digit_key((part, self._ranks(part.column, order, length)) for part in digit)
                order = self._sorted(key, order, count if digit is major else length)
        assert order
        self._store(order)

    def _window(self, access: Access, cols: Span) -> Window:
        offset, extents = self.rows.start * access.strides[0] + cols.start, (self.rows.length, cols.length)
        return self.builder.window(access, offset, extents, access.strides[0])

    def _whole_runs(self, length: Expr) -> Expr:
        padded = ceil_div(length, SORTED_RUN) * SORTED_RUN
        return self.builder.let("padded", padded, SORTED_RUN, multiple_of=SORTED_RUN)

    def _ranks(self, column: SortColumn, order: Tile | None, length: Expr) -> Words:
        tile = self.loaded[column] if order is None else self._picked(column, order, length)
        return keys.ranks_of(self.builder, column, tile)

    def _picked(self, column: SortColumn, order: Tile, count: Expr) -> Tile:
        """The first `count` of a column in that order."""
        builder, order_used = self.builder, _cut(order, count)
        if column.source is None:
            places, shift = Words(builder, order_used), self.plan.cols.bit_length() - 1
            within = places if self.plan.rows == 1 else places - ((places >> shift) << shift)
            return within.apply("add", self.items.start).tile
        picked = tile_like(builder, "picked", order_used, column.source.dtype)
        into, indices = map(in_one_row, (picked, order)) if _is_dense(order) else (picked, order_used)
        builder.emit("gather", into, self.loaded[column], indices)
        return picked

    def _sorted(self, key: FloatKey, order: Tile | None, count: Expr) -> Tile:
        """The first `count` of `order`, or of the loaded items, by falling key."""
        builder, (rows, length), (height, pitch) = self.builder, key.words.tile.valid, key.words.tile.capacity
        most = int(min(pitch, bounds(count)[1]))
        wanted = 1 << (most - 1).bit_length()
        # Sorting the heads of runs again beats merging them if they are short, and it takes all rows at once.
        resorts = wanted < SORTED_RUN and height > 1 and order is None and 2 * bounds(length)[0] > pitch
        padded = pitch if resorts else self._whole_runs(length)
        floats = builder.tile("keys", Space.UB, float32, (height, pitch), (rows, padded))
        if padded != length:
            builder.emit("fill", floats, -math.inf)
        key.words.apply("add", key.bias, into=_cut(floats, length))
        if order is None:
            order = tile_like(builder, "places", floats, int32)
            builder.emit("iota", order if height == 1 else in_one_row(order), 0)
        pairs = self._in_runs(floats, _cut(order, padded))
        while resorts and (runs := pairs.capacity[1] // (2 * SORTED_RUN)) > 1:
            heads = self._heads(pairs, SORTED_RUN, max(wanted, _BLOCK_PAIRS, SORTED_RUN // runs))
            width = heads.capacity[1] // 2
            floats, order = (self._words(heads, mode, width, width) for mode in ("first", "second"))
            pairs = self._in_runs(replace(floats, dtype=float32), order)
        pairs = self._merged(pairs, most)
        width = pitch if count == length else align_up(most, SORTED_RUN)
        return self._words(pairs, "second", width, self._whole_runs(count))

    def _in_runs(self, floats: Tile, order: Tile) -> Tile:
        (height, pitch), (rows, length) = floats.capacity, floats.valid
        pairs = self.builder.tile("pairs", Space.UB, float32, (height, 2 * pitch), (rows, 2 * length))
        operands = pairs, floats, order
        if pitch <= SORTED_RUN * MAX_REPEATS:
            self.builder.emit("sort_runs", *(map(in_one_row, operands) if _is_dense(*operands) else operands))
            return pairs
        half = pitch // 2  # Of the one row.
        with self.builder.loop("half", 0, length, half, half) as start:
            count = self.builder.let("sorted", minimum(half, length - start), SORTED_RUN, half, multiple_of=SORTED_RUN)
            self.builder.emit(
                "sort_runs",
                _columns(pairs, 2 * start, 2 * count, 2 * half),
                *(_columns(tile, start, count, half) for tile in (floats, order)),
            )
        return pairs

    def _words(self, pairs: Tile, which: str, width: int, count: Expr) -> Tile:
        """One word of each of the first `count` pairs, in a tile of that width."""
        height, rows = pairs.capacity[0], pairs.valid[0]
        words = self.builder.tile(which, Space.UB, int32, (height, width), (rows, count))
        taken = count if height == 1 else width  # Several rows come out packed.
        self.builder.emit("pick_of_2", _cut(words, taken), replace(_cut(pairs, 2 * taken), dtype=int32), mode=which)
        return words

    def _merged(self, pairs: Tile, count: int) -> Tile:
        """Each row as one run, from sorted ones. Only its first `count` pairs have to be there."""
        builder, run = self.builder, SORTED_RUN
        modes = builder.arch.instructions.find("merge_runs", (pairs, pairs)).modes or {}
        wanted = min((length for length in map(int, modes.values()) if length >= count), default=count)
        while 2 * run < min(pairs.capacity[1], bounds(pairs.valid[1])[1]):
            if wanted < run:
                pairs, run = self._heads(pairs, run, wanted), wanted
            merged = tile_like(builder, "pairs", pairs)
            is_regular = _is_dense(pairs) and pairs.capacity[1] % (2 * _LISTS * run) == 0
            operands = [in_one_row(tile) if is_regular else tile for tile in (merged, pairs)]
            with builder.block() as merging:
                builder.emit("merge_runs", *operands, mode=f"of_{run}")
            with builder.block() as moving:
                builder.emit("move", merged, pairs)
            builder.choose(less(2 * run, pairs.valid[1]), merging, moving)
            pairs, run = merged, _LISTS * run
        return pairs

    def _heads(self, pairs: Tile, run: int, wanted: int) -> Tile:
        """The first `wanted` of each run, end to end. What a short last run lacks is junk, beyond the valid columns."""
        builder, (height, pitch), (rows, words) = self.builder, pairs.capacity, pairs.valid
        runs = -(-pitch // (2 * run))
        length = builder.let("heads", words // (2 * run) * wanted + minimum(words // 2 % run, wanted), SORTED_RUN)
        heads = builder.tile("heads", Space.UB, float32, (height, 2 * wanted * runs), (rows, 2 * length))
        valid = rows * runs, 2 * wanted
        builder.lengthen(pairs.slot, height * runs * run * _PAIR_BYTES)
        by_run = (
            replace(tile, capacity=(height * runs, 2 * n), valid=valid) for tile, n in ((heads, wanted), (pairs, run))
        )
        builder.emit("move", *by_run)
        return heads

    def _store(self, order: Tile) -> None:
        builder, piece, results = self.builder, self.plan.piece, self.results
        if order.capacity[1] <= piece:
            self._store_part(order, results)
            return
        with builder.loop("piece", 0, results.length, piece, piece) as start:
            count = builder.span("piece", start, results.length, piece).length
            builder.lengthen(order.slot, align_up(order.capacity[1], piece) * int32.itemsize)
            self._store_part(_columns(order, start, count, piece), Span(results.start + start, count))

    def _store_part(self, order: Tile, cols: Span) -> None:
        ready = [(each.result, self._picked(each, order, cols.length)) for each in self.stage.columns if each.result]
        for result, tile in ready:
            self.builder.emit("store", self._window(result, cols), tile)
