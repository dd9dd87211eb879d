"""The loop nest of a stencil. Its taps are cut from patches, and the rest is the work of any vector stage.

load patch                  the part that is inside the tensor
fill its outer lines
transpose                   now a shift, a step or a margin along a run is one of whole rows
fill its outer rows
for each shift:             just before its first use
    transpose back, and widen
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tilefwk.dtypes import DataType
from tilefwk.ir.schedule import Coordinate, Primitive, Store
from tilefwk.ir.schedule.patches import Course, HaloPatch, StencilPlan, Weave, widenings
from tilefwk.ir.schedule.plans import tile_count
from tilefwk.ir.schedule.tiling import unflatten
from tilefwk.ir.tile import Instruction, Layout, Statement, Tile, walk
from tilefwk.passes.emit.builder import Builder, Span, Workers
from tilefwk.passes.emit.dense import at_once_if_dense, is_dense, joined, whole_rows
from tilefwk.passes.emit.frame import Held, Position, TileFrame, Varies
from tilefwk.passes.emit.transfers import Transfers
from tilefwk.passes.emit.transfers.orders import Orders
from tilefwk.passes.emit.values import TileValues
from tilefwk.symbolic import (
    Expr,
    align_up,
    all_of,
    any_of,
    bounds,
    ceil_div,
    less,
    less_equal,
    maximum,
    minimum,
    product,
    select,
)
from tilefwk.target import FRACTAL_ROWS, Space

_ELEMENTWISE = frozenset(["add", "sub", "mul", "max", "min", "adds", "muls", "axpy"])


def emit_stencil(builder: Builder, plan: StencilPlan, workers: Workers) -> None:
    tiles, extents = plan.tiles, plan.stage.extents
    builder.location = plan.location
    order = sorted(range(len(extents)), key=lambda axis: (axis == tiles.col, axis == tiles.row))
    counts = [builder.let("tiles", tile_count(extents[axis], tiles.steps[axis])) for axis in order]
    with builder.loop("tile", workers.index, product(counts), workers.count) as flat:
        spans = {}
        for axis, count, index in zip(order, counts, unflatten(flat, counts), strict=True):
            stem, step = "row" if axis == tiles.row else "col" if axis == tiles.col else "index", tiles.steps[axis]
            is_whole = count == 1 and isinstance(extents[axis], int)
            spans[axis] = Span(0, extents[axis]) if is_whole else builder.span(stem, index * step, extents[axis], step)
        _StencilTile(builder, plan, Position({}, spans)).emit()


def _rows(tile: Tile, start: Expr, count: Expr, step: int = 1) -> Tile:
    """`count` of its rows."""
    height, pitch = tile.capacity
    first = int(max(0, bounds(start)[0]))
    capacity = int(max(1, min(bounds(count)[1], (height - first) // step))), step * pitch
    return replace(
        tile, capacity=capacity, valid=(count, tile.valid[1]), offset=tile.offset + start * pitch * tile.dtype.itemsize
    )


def _has_a_load(statement: Statement) -> bool:
    return any(isinstance(each, Instruction) and each.name == "load" for each in walk((statement,)))


class _Deferred:
    """Statements that wait until the slot that they fill is first used, so that few tiles are alive at once."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self.waiting = builder, dict[str, list[Statement]]()

    @contextmanager
    def until(self, tile: Tile) -> Iterator[None]:
        with self.builder.block() as statements:
            yield
        self.waiting.setdefault(tile.slot, []).extend(statements)

    def release(self, slot: str) -> None:
        self.add(self.waiting.pop(slot, ()))

    def add(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            for each in walk((statement,)):
                for operand in each.operands if isinstance(each, Instruction) else ():
                    if isinstance(operand, Tile):
                        self.release(operand.slot)
            if isinstance(statement, Instruction) and statement.name == "convert":
                self.builder.add(at_once_if_dense(statement))
            else:
                self.builder.add(statement)


class _StencilTile(TileValues):
    def __init__(self, builder: Builder, plan: StencilPlan, position: Position) -> None:
        tiles, orders = plan.tiles, Orders(builder, plan.tiles, False)
        self.inside = TileFrame(builder, tiles, position)  # What is stored, of what is computed.
        if tiles.col is not None and plan.traffic.fills_rows(tiles.axes):
            position = Position({}, {**position.spans, tiles.col: Span(position.spans[tiles.col].start, tiles.cols)})
        super().__init__(builder, tiles, position, {}, orders)
        self.inside.own, self.transfers = self.own, Transfers(self.inside, orders)
        self.traffic, self.widenings, self.deferred = plan.traffic, widenings(plan.stage), _Deferred(builder)
        self.numbers: list[str] = []

    def emit(self) -> None:
        for patch in self.traffic.patches:
            self._give(patch)
        woven = [store for weave in self.traffic.weaves for store in weave.stores]
        with self.builder.block() as statements:
            self.compute([store.term for store in woven], [each for each in self.stage.stores if each not in woven])
            for weave in self.traffic.weaves:
                self._weave(weave)
        if not self.builder.arch.has_registers:
            statements = [*map(self._in_one_row, statements)]
        # Spreading numbers stops the scalar unit until the vector pipe has caught up. If that comes straight after the
        # loads, it can queue the next tile's while this one is computed.
        after_loads = max((at + 1 for at, statement in enumerate(statements) if _has_a_load(statement)), default=0)
        self.deferred.add(statements[:after_loads])
        for slot in self.numbers:
            self.deferred.release(slot)
        self.deferred.add(statements[after_loads:])

    def _stored(self, store: Store) -> Held:
        held = super()._stored(store)
        return replace(held, tile=replace(held.tile, valid=self.inside.geometry(held.varies)[1]))

    def _in_one_row(self, statement: Statement) -> Statement:
        """The headers spend a whole repeat on each short row, and go down strips to multiply by a column."""
        if not isinstance(statement, Instruction):
            return statement
        is_by_column = statement.name.startswith("row_expand_")
        match statement.operands:
            case (result, source, Tile() as column, scratch) if is_by_column and column.slot in self.numbers:
                tiles, rest = [result, source], [replace(column, valid=(1, 1)), scratch]
            case operands if statement.name in _ELEMENTWISE:
                tiles = [each for each in operands if isinstance(each, Tile)]
                rest = [*operands[len(tiles) :]]
            case _:
                return statement
        if not all(isinstance(each, Tile) and is_dense(each) for each in tiles):
            return statement
        return replace(statement, operands=(*map(joined, tiles), *rest))

    def _matrix(self, stem: str, dtype: DataType, most: tuple[Expr, Expr], valid: tuple[Expr, Expr]) -> Tile:
        """The transposing instruction is a scalar loop unless rows are whole fractals long."""
        rows, cols = (int(bounds(extent)[1]) for extent in most)
        return self.builder.tile(stem, Space.UB, dtype, (rows, align_up(cols, FRACTAL_ROWS)), valid)

    def _sides(
        self, course: Course, varies: Varies, frame: TileFrame | None = None
    ) -> tuple[tuple[int, int], tuple[Expr, Expr]]:
        """The capacity and the valid extents of a tap, as lines by elements."""
        if varies is Varies.NOT:
            return (1, 1), (1, 1)
        capacity, valid = (frame or self).geometry(varies)
        return (capacity[::-1], valid[::-1]) if course.turned else (capacity, valid)

    def _transpose(self, result: Tile, source: Tile) -> None:
        """It moves whole fractals anyway, so the source's rows are taken to the end of the last."""
        lines = align_up(source.capacity[0], FRACTAL_ROWS)
        self.builder.lengthen(source.slot, int(bounds(source.offset)[1]) + lines * source.nbytes // source.capacity[0])
        rounded = replace(source, capacity=(lines, source.capacity[1]), valid=(lines, source.valid[1]))
        self.builder.emit("transpose", replace(result, valid=rounded.valid[::-1]), rounded)

    # Loads

    def _give(self, patch: HaloPatch) -> None:
        """Make the patch's taps the values of their terms."""
        course, varies = patch.course, self.varies_with(patch.access.strides)
        most, sides = self._sides(course, varies)
        loaded, inside = self._load(patch, patch.extents(*most), patch.extents(*sides))
        if varies is Varies.NOT:
            return self._give_numbers(patch, loaded)
        is_padded = patch.is_padded_along(course.run)
        transposed = self._transposed(patch, loaded, inside) if patch.is_transposed or is_padded else loaded
        capacity, (rows, cols) = self.geometry(varies)
        for start, taps in patch.sheets.items():
            height = rows + max(row for _, row in taps)
            if course.turned:
                sheet = replace(_rows(transposed, start, height, course.step), valid=(height, cols))
                if course.step > 1:
                    sheet = self._gathered(sheet, capacity[1])
            elif patch.is_transposed:
                sheet = self._matrix("shifted", loaded.dtype, (loaded.capacity[0], capacity[1]), (height, cols))
                with self.deferred.until(sheet):
                    columns = replace(_rows(transposed, start, capacity[1], course.step), valid=(cols, height))
                    self._transpose(sheet, columns)
            else:
                sheet = replace(loaded, valid=(height, cols))
                if is_padded:
                    is_cut = any_of(less(0, inside.start), less(inside.length, cols))
                    with self.deferred.until(loaded), self.builder.when(is_cut):
                        self.builder.add(*self.deferred.waiting.pop(transposed.slot))
                        self._transpose(sheet, replace(transposed, valid=(cols, height)))
            self._give_sheet(sheet, taps, varies)

    def _gathered(self, rows: Tile, pitch: int) -> Tile:
        dense = self._matrix("picked", rows.dtype, (rows.valid[0], pitch), rows.valid)
        with self.deferred.until(dense):
            self.builder.emit("move", dense, rows)
        return dense

    def _give_sheet(self, sheet: Tile, taps: list[tuple[int, int]], varies: Varies) -> None:
        capacity, valid = self.geometry(varies)

        def give(term: int, tile: Tile, row: int) -> None:
            self.values[term] = Held(replace(_rows(tile, row, 1), capacity=capacity, valid=valid), varies)
            self.builder.lengthen(
                tile.slot, int(bounds(tile.offset)[1]) + (row + capacity[0]) * capacity[1] * tile.dtype.itemsize
            )

        for term, row in taps:
            give(term, sheet, row)
        if widened := [(self.widenings[term], row) for term, row in taps if term in self.widenings]:
            first, last = min(row for _, row in widened), max(row for _, row in widened)
            wide = self._widened(_rows(sheet, first, valid[0] + last - first), widened[0][0])
            for term, row in widened:
                give(term, wide, row - first)

    def _widened(self, narrow: Tile, position: int) -> Tile:
        term = self.stage.terms[position]
        assert isinstance(term, Primitive)
        wide = self.builder.tile("wide", Space.UB, term.dtype, narrow.capacity, narrow.valid)
        with self.deferred.until(wide):
            self.builder.emit("convert", wide, narrow, mode=term.mode)
        return wide

    def _give_numbers(self, patch: HaloPatch, loaded: Tile) -> None:
        """Numbers that are the same all over a tile are spread together, each into a column for instructions."""
        varies = Varies.DOWN if self.full is Varies.BOTH else Varies.NOT
        (_, pitch), (_, length) = self.geometry(varies)
        terms = {tap.term: tap.along for tap in patch.taps}
        if self.widenings.keys() >= terms.keys() and self._are_only_widened(terms):
            terms = {self.widenings[term]: row for term, row in terms.items()}
            loaded = self._widened(loaded, min(terms))
        count = loaded.valid[1]
        spread = self._matrix("numbers", loaded.dtype, (count, pitch), (count, pitch))
        with self.deferred.until(spread):
            column = replace(loaded, capacity=loaded.capacity[::-1], valid=(count, 1), layout=Layout.DN)
            self.builder.emit("row_expand", spread, column)
        self.numbers.append(spread.slot)
        self.values |= {
            term: Held(replace(_rows(spread, row, 1), valid=(1, length)), varies) for term, row in terms.items()
        }

    def _are_only_widened(self, loads: dict[int, int]) -> bool:
        widened = {self.widenings[load] for load in loads}
        needed = self.stage.needed_by((store.term for store in self.stage.stores), widened.__contains__)
        return loads.keys().isdisjoint(needed)

    def _index(self, coordinate: Coordinate) -> Expr:
        return coordinate.offset + self.position.offset(coordinate.strides)

    def _load(self, patch: HaloPatch, most: tuple[Expr, Expr], extents: tuple[Expr, Expr]) -> tuple[Tile, Span]:
        """Every line of the patch, with only what is inside the tensor of each run; and where in a run that belongs."""
        access, course, let = patch.access, patch.course, self.builder.let
        (lines, length), offset = extents, self.position.offset(access.strides)
        top: Expr = 0
        bottom, inside, is_there = lines, Span(0, length), list[Expr]()
        edges: list[Expr] = []  # From the patch's first line to the tensor's first and last.
        for coordinate in access.coordinates:
            if (size := coordinate.size) is None:
                continue
            first = self._index(coordinate)
            if coordinate is patch.coordinate(course.line):
                assert course.line is not None
                step = coordinate.strides[course.line]
                top = let("top", minimum(lines, ceil_div(maximum(0, -first), step)))
                bottom = let("bottom", maximum(top, minimum(lines, ceil_div(maximum(0, size - first), step))))
                edges = [(index - first) * coordinate.pitch for index in (0, size - 1)]
                continue
            is_run = coordinate is patch.coordinate(course.run)
            nearest, reach = maximum(0, minimum(first, size - 1)), length if is_run else 1
            if is_run:
                start = let("left", minimum(length - 1, maximum(0, -first)))
                inside = Span(
                    start, let("inside", maximum(1, minimum(first + length, size) - nearest), 1, bounds(most[1])[1])
                )
            offset += (nearest - first) * coordinate.pitch
            is_there += [less(0, size), less(first, size), less(0, first + reach)] if access.fill else []
        if is_there:
            there = let("is_there", all_of(*is_there))
            top, bottom = (let(stem, select(there, end, 0)) for stem, end in (("top", top), ("bottom", bottom)))

        stem = access.buffer if access.buffer.isidentifier() else "in"
        tile = self._matrix(f"{stem}_patch", access.dtype, most, (lines, inside.length))
        stride = inside.length if course.line is None else access.strides[course.line]
        count = let("lines", bottom - top, 0, tile.capacity[0])
        with self.builder.when(less(0, count)):
            window = self.builder.window(access, offset + top * stride, (count, inside.length), stride)
            self.builder.emit("load", _rows(tile, top, count), window)
        for (start, stop), edge in zip(((0, top), (bottom, lines)), edges or (None, None), strict=True):
            source = None
            if edge is not None and not access.fill and less(start, stop) != 0:
                source = self._matrix("edge", access.dtype, (1, most[1]), (1, inside.length))
                with self.builder.when(less(start, stop)):
                    self.builder.emit(
                        "load", source, self.builder.window(access, offset + edge, source.valid, inside.length)
                    )
            with self.deferred.until(tile):
                self._margin(patch, tile, start, stop, source)
        return tile, inside

    def _margin(self, patch: HaloPatch, tile: Tile, start: Expr, stop: Expr, edge: Tile | None) -> None:
        if less_equal(stop, start) == 1:
            return
        with self.builder.when(less(start, stop)):
            rows = _rows(tile, start, self.builder.let("margin", stop - start, 1, tile.capacity[0]))
            if fill := patch.access.fill:
                self.builder.emit("fill", whole_rows(rows), fill.value)
            else:
                assert edge is not None
                self.builder.emit("col_expand", rows, edge)

    def _transposed(self, patch: HaloPatch, loaded: Tile, inside: Span) -> Tile:
        """With its runs as columns, each with its margins."""
        course, varies = patch.course, self.varies_with(patch.access.strides)
        most, sides = self._sides(course, varies)
        (lines, length), longest = patch.extents(*sides), patch.extents(*most)[1] + course.step - 1
        tile = self._matrix("transposed", loaded.dtype, (longest, loaded.capacity[0]), (length, lines))
        with self.deferred.until(tile):
            self._transpose(_rows(tile, inside.start, inside.length), loaded)
            if patch.is_padded_along(course.run):
                stop = inside.start + inside.length
                self._margin(patch, tile, 0, inside.start, _rows(tile, inside.start, 1))
                self._margin(patch, tile, stop, length, _rows(tile, stop - 1, 1))
        return tile

    # Stores

    def _weave(self, weave: Weave) -> None:
        """The phases become rows of one tile, and its transpose is stored."""
        course, access = weave.course, weave.stores[0].access
        (most_lines, longest), (lines, length) = self._sides(course, self.full, self.inside)
        runs = length * course.step
        woven = self._matrix("woven", access.dtype, ((longest + 1) * course.step, most_lines), (runs, lines))
        for phase, store in enumerate(weave.stores):
            value = replace(self._stored(store).tile, dtype=access.dtype)
            rows = _rows(woven, phase, length, course.step)
            if course.turned:
                self.builder.emit("move", rows, value)
            else:
                self._transpose(rows, value)
        out = self._matrix("out", access.dtype, (most_lines, longest * course.step), (lines, runs))
        self._transpose(out, _rows(woven, 0, runs))
        stride = runs if course.line is None else access.strides[course.line]
        window = self.builder.window(access, self.position.offset(access.strides), out.valid, stride)
        self.builder.emit("store", window, out)
