"""The loop nest of a scan.

    for each segment:
        carry = the identity, or the totals of the segments before
        for each tile:
            load;  row 0 = carry + row 0
            for gap in 1, 2, 4, ...:  rows[gap:] = rows[:-gap] + rows[gap:]
            carry = the last row;  store

Operands start on blocks, so a tile can be shifted only by whole rows. One that is scanned along its rows is transposed
first. The sums form a tree, so rounding grows slowly.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilefwk.dtypes import bool_, int32, int64, uint8
from tilefwk.ir.schedule import Access, Lanes
from tilefwk.ir.schedule.ordering_plans import ScanPlan
from tilefwk.ir.schedule.tiling import unflatten
from tilefwk.ir.tile import Tile, Window
from tilefwk.passes.emit.builder import Builder, Span, Workers
from tilefwk.passes.emit.ordering.totals import SAFE_DOUBLINGS, Totals, arithmetic_for
from tilefwk.passes.emit.ordering.words import Words, tile_like
from tilefwk.symbolic import Expr, bounds, ceil_div, less, maximum, minimum, product
from tilefwk.target import REPEAT_BYTES, Space


def emit_scan(builder: Builder, plan: ScanPlan, workers: Workers) -> None:
    stage, (outer, length, inner), (down, _, across) = plan.stage, plan.stage.extents, plan.steps
    builder.location = stage.location
    counts = [builder.let("tiles", count) for count in plan.counts]
    with builder.loop("item", workers.index, product(counts), workers.count) as flat:
        band, number, strip = unflatten(flat, counts)
        rows, cols = builder.span("row", band * down, outer, down), builder.span("col", strip * across, inner, across)
        scanner = _Scanner(builder, plan, rows, cols)
        if stage.segment == length:
            segment = Span(0, length)
        else:
            number = builder.let("number", number)
            segment = builder.span("segment", number * stage.segment, length, stage.segment)
            if stage.result:
                scanner.sweep(stage.totals, Span(0, number), None)
        scanner.sweep([stage.source], segment, stage.result)
        if not stage.result:
            scanner.store_total(number)


def _each(totals: Totals, change: Callable[[Tile], Tile]) -> Totals:
    return tuple(replace(word, tile=change(word.tile)) for word in totals)


def _reshaped(totals: Totals, capacity: tuple[int, int], valid: tuple[Expr, Expr] | None = None) -> Totals:
    return _each(totals, lambda tile: replace(tile, capacity=capacity, valid=valid or capacity))


def _rows(totals: Totals, first: Expr, count: Expr, most: int) -> Totals:
    """Whole rows, as one."""
    width = totals[0].tile.capacity[1]
    moved = _each(totals, lambda tile: replace(tile, offset=tile.offset + first * width * int32.itemsize))
    return _reshaped(moved, (1, most * width), (1, count * width))


class _Scanner:
    """Scans along one band of the outer axis and one strip of the inner."""

    def __init__(self, builder: Builder, plan: ScanPlan, rows: Span, cols: Span) -> None:
        self.builder, self.plan, self.stage, self.rows, self.cols = builder, plan, plan.stage, rows, cols
        self.arithmetic = arithmetic_for(builder, plan.stage)
        self.carry = self._identities((1, plan.width), (1, plan.width))

    def sweep(self, sources: Sequence[Access], span: Span, result: Access | None) -> None:
        """Takes the carry on through `span` of the source, or of the words of the totals."""
        builder, step = self.builder, self.plan.steps[1]
        with builder.loop("start", 0, span.length, step, step) as start:
            along = Span(span.start + start, builder.span("start", start, span.length, step).length)
            loaded = [self._load(source, along) for source in sources]
            if sources[0] == self.stage.source:
                totals = self.arithmetic.from_stored(loaded[0], sources[0].dtype)
            else:
                totals = tuple(Words(builder, tile) for tile in loaded)
            totals = self._scanned(totals, is_wanted=result is not None)
            if result:
                builder.emit("store", self._window(result, along), self.arithmetic.to_stored(totals, result.dtype))

    def store_total(self, number: Expr) -> None:
        windows = [self._window(access, Span(number, 1)) for access in self.stage.totals]
        for window, total in zip(windows, self._applied("move", self.carry, *self._shape(self.carry)), strict=True):
            self.builder.emit("store", window, replace(total.tile, valid=window.extents))

    # Transfers. An int64 moves as two words.

    def _window(self, access: Access, along: Span) -> Window:
        spans, words = (self.rows, along, self.cols), 2 if access.dtype is int64 else 1
        offset = sum(span.start * stride for span, stride in zip(spans, access.strides, strict=True))
        down = int(self.stage.lanes is Lanes.COLUMNS)
        extents = spans[down].length, words * spans[down + 1].length
        dtype = {int64: int32, bool_: uint8}.get(access.dtype, access.dtype)
        moved = replace(access, dtype=dtype, offset=words * access.offset)
        return self.builder.window(moved, words * offset, extents, words * access.strides[down])

    def _load(self, access: Access, along: Span) -> Tile:
        window, down = self._window(access, along), int(self.stage.lanes is Lanes.COLUMNS)
        rows, cols = self.plan.steps[down : down + 2]
        capacity = rows, cols * access.dtype.itemsize // window.dtype.itemsize
        tile = self.builder.tile("in", Space.UB, window.dtype, capacity, window.extents)
        self.builder.emit("load", tile, window)
        return tile

    # Tiles

    @staticmethod
    def _shape(totals: Totals) -> tuple[tuple[int, int], tuple[Expr, Expr]]:
        return totals[0].tile.capacity, totals[0].tile.valid

    def _new(self, capacity: tuple[int, int], valid: tuple[Expr, Expr]) -> Totals:
        like = Tile("", Space.UB, int32, capacity, valid)
        return tuple(Words(self.builder, tile_like(self.builder, "totals", like)) for _ in range(self.stage.words))

    def _identities(self, capacity: tuple[int, int], valid: tuple[Expr, Expr]) -> Totals:
        totals = self._new(capacity, valid)
        for word, bits in zip(totals, self.arithmetic.identity(), strict=True):
            self.builder.emit("fill", word.tile, bits)
        return totals

    def _apply(self, name: str, into: Totals, totals: Totals) -> None:
        for result, word in zip(into, totals, strict=True):
            word.apply(name, into=result.tile)

    def _applied(self, name: str, totals: Totals, capacity: tuple[int, int], valid: tuple[Expr, Expr]) -> Totals:
        self._apply(name, result := self._new(capacity, valid), totals)
        return result

    def _transposed(self, totals: Totals) -> Totals:
        capacity, valid = self._shape(totals)
        return self._applied("transpose", totals, capacity[::-1], valid[::-1])

    def _padded(self, totals: Totals, valid: tuple[Expr, Expr]) -> Totals:
        capacity, own = self._shape(totals)
        if own == valid:
            return totals
        padded = self._identities(capacity, valid)
        for result, word in zip(padded, totals, strict=True):
            word.copy_to(replace(result.tile, valid=own))
        return padded

    # Scans

    def _scanned(self, totals: Totals, is_wanted: bool) -> Totals:
        """Every lane is given numbers, so that an instruction can run through all of a tile without a break."""
        (capacity, valid), depth, width = self._shape(totals), self.plan.depth, self.plan.width
        if self.stage.lanes is Lanes.COLUMNS:
            return _reshaped(self._carried(self._padded(totals, (valid[0], width))), capacity, valid)
        if self.stage.lanes is Lanes.ROWS:
            totals = self._carried(self._transposed(self._padded(totals, (width, valid[1]))))
        else:
            totals = self._down(self._transposed(_reshaped(self._padded(totals, capacity), (width, depth))))
            starts = self._starts_of_lanes(self._last_row(totals))
            if is_wanted:
                shape = depth // width, width * width
                spread = self._applied("col_expand", _rows(starts, 0, width, width), shape, shape)
                self.arithmetic.combine(spread, whole := _reshaped(totals, shape), whole)
        return _reshaped(self._transposed(totals), capacity, valid) if is_wanted else totals

    def _carried(self, totals: Totals) -> Totals:
        """Each lane goes on from its own carry."""
        self.arithmetic.combine(self.carry, first := _rows(totals, 0, 1, 1), first)
        totals = self._down(totals)
        self._apply("move", self.carry, self._last_row(totals))
        return totals

    def _starts_of_lanes(self, ends: Totals) -> Totals:
        """The total before each lane, if the lanes follow the carry one after another: a square of equal rows."""
        width = self.plan.width
        square = width, width
        chain = self._new((width + 1, width), (width + 1, width))
        self._apply("move", _rows(chain, 0, 1, 1), self.carry)
        below = _reshaped(_rows(chain, 1, width, width), square)
        self._apply("transpose", below, self._applied("col_expand", ends, square, square))
        chain = self._down(chain)
        self._apply("move", self.carry, self._last_row(chain))
        return self._transposed(_reshaped(chain, square))

    def _last_row(self, totals: Totals) -> Totals:
        return self.arithmetic.normalised(_rows(totals, totals[0].tile.valid[0] - 1, 1, 1))

    def _down(self, totals: Totals) -> Totals:
        (most, _), (depth, _) = capacity, valid = self._shape(totals)
        if self.stage.words == 1 and capacity[1] * int32.itemsize >= REPEAT_BYTES:
            return self._down_in_place(totals)
        for doublings in range((most - 1).bit_length()):
            gap = 1 << doublings
            if doublings and doublings % SAFE_DOUBLINGS == 0:
                totals = self.arithmetic.normalised(totals)
            sums, settled, rest = self._new(capacity, valid), minimum(gap, depth), maximum(1, depth - gap)
            self._apply("move", _rows(sums, 0, settled, gap), _rows(totals, 0, settled, gap))
            with self.builder.when(less(gap, depth)):
                earlier, later = (_rows(totals, first, rest, most - gap) for first in (0, gap))
                self.arithmetic.combine(earlier, later, _rows(sums, gap, rest, most - gap))
            totals = sums
        return totals

    def _down_in_place(self, totals: Totals) -> Totals:
        """Brent and Kung's tree adds each row twice in all. It takes rows apart, so each has to fill a repeat."""
        ((most, width), (depth, _)), builder = self._shape(totals), self.builder
        gaps = [1 << doublings for doublings in range((most - 1).bit_length())]

        def every(step: int, first: int, count: Expr, capacity: int) -> Totals:
            rows = _reshaped(_rows(totals, first, 1, 1), (capacity, step * width), (count, width))
            for word in rows:
                builder.lengthen(word.tile.slot, int(bounds(word.tile.offset)[1]) + word.tile.nbytes)
            return rows

        # On the way up, the last row of each run of 2 * gap gets the run's total. On the way down, the rows between.
        for gap, first in [*((gap, 2 * gap - 1) for gap in gaps), *((gap, 3 * gap - 1) for gap in reversed(gaps))]:
            if first < most:
                with builder.when(less(first, depth)):
                    count, capacity = (ceil_div(rows - first, 2 * gap) for rows in (maximum(first + 1, depth), most))
                    step, capacity = 2 * gap if capacity != 1 else 1, int(bounds(capacity)[1])
                    earlier, later = (every(step, row, count, capacity) for row in (first - gap, first))
                    self.arithmetic.combine(earlier, later, later)
        return totals
