"""Compute a vector stage's terms on one tile, each at the least size it varies over."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Flag, auto
from functools import partial

from tilefwk.dtypes import DataType, float16, uint8
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, Scalar
from tilefwk.ir.graph.ops import Reduction
from tilefwk.ir.schedule import Access, Literal, Load, Primitive, Ramp, ReduceTerm, Store, args_of
from tilefwk.ir.schedule.plans import VectorPlan
from tilefwk.ir.tile import Layout, Operand, Tile
from tilefwk.numerics import Rounding
from tilefwk.passes.emit.builder import Builder, Span
from tilefwk.passes.emit.folding import fold_columns, fold_rows
from tilefwk.symbolic import Expr, align_up, maximum, minimum
from tilefwk.target import Space, block_elements, square_fractal
from tilefwk.target.isa.operands import mask_capacity, mask_valid

_COMMUTATIVE = frozenset(["add", "mul", "max", "min", "and", "or"])
_COMBINE = {Reduction.SUM: "add", Reduction.PROD: "mul", Reduction.MAX: "max", Reduction.MIN: "min"}


class Varies(Flag):
    """The directions in which a value changes within a tile. One that varies only DOWN is still held as a row."""

    NOT = 0
    DOWN = auto()
    ACROSS = auto()
    BOTH = DOWN | ACROSS


@frozen
class Held:
    tile: Tile
    varies: Varies


TermValue = Held | Literal


@frozen
class Position:
    """Where a tile is. `origin` is the index at which this core's part of each axis begins; `spans` count from it."""

    origin: Mapping[int, Expr]
    spans: Mapping[int, Span]

    def offset(self, strides: Dims) -> Expr:
        return sum((self.origin.get(axis, 0) + span.start) * strides[axis] for axis, span in self.spans.items())

    def along(self, axis: int | None) -> Span:
        return Span(0, 1) if axis is None else self.spans[axis]


class TileValues:
    """The values of one block of statements. Those of the blocks around it are `given`, and are never overwritten."""

    def __init__(
        self,
        builder: Builder,
        plan: VectorPlan,
        position: Position,
        given: Mapping[int, TermValue],
        packing_order: Tile | None = None,
    ) -> None:
        self.packing_order = packing_order
        self.builder, self.plan, self.position, self.on_chip = builder, plan, position, builder.on_chip
        self.stage, self.axes = plan.stage, plan.axes
        self.values = dict(given)
        self.readers: defaultdict[str, float] = defaultdict(int)  # The reads still to come of each slot.
        self.own: set[str] = set()  # The slots made here.
        self.loaded: set[str] = set()
        self.full = self._varies_with(tuple(1 for _ in self.stage.extents))
        self.reduced = self._varies_with(
            tuple(int(axis not in self.stage.inner) for axis in range(len(self.stage.extents)))
        )

    # Tiles

    def _varies_with(self, strides: Dims) -> Varies:
        down, across = self.axes.steps(strides)
        return (Varies.DOWN if down != 0 else Varies.NOT) | (Varies.ACROSS if across != 0 else Varies.NOT)

    def _geometry(self, varies: Varies) -> tuple[tuple[int, int], tuple[Expr, Expr]]:
        rows = self.position.along(self.axes.row).length if Varies.DOWN in varies else 1
        if Varies.ACROSS not in varies:
            return (1, align_up(self.plan.rows, max(self.axes.lanes, 16))), (1, rows)
        capacity = self.plan.rows if Varies.DOWN in varies else 1, self.plan.cols
        return capacity, (rows, self.position.along(self.axes.col).length)

    def _new(self, stem: str, dtype: DataType, capacity: tuple[int, int], valid: tuple[Expr, Expr]) -> Tile:
        tile = self.builder.tile(stem, Space.UB, dtype, capacity, valid)
        self.own.add(tile.slot)
        return tile

    def fresh(self, stem: str, dtype: DataType, varies: Varies) -> Held:
        return Held(self._new(stem, dtype, *self._geometry(varies)), varies)

    def _resident(self, access: Access) -> Held:
        varies = self._varies_with(access.strides)
        row, col = (self.position.along(axis).start if way in varies else 0 for axis, way in self._ways())
        start = row * self.plan.cols if varies is Varies.BOTH else row + col
        slot, pitch = self.on_chip[access.buffer]
        offset = access.copy * pitch + start * access.dtype.itemsize
        return Held(Tile(slot, Space.UB, access.dtype, *self._geometry(varies), offset=offset), varies)

    def _ways(self) -> tuple[tuple[int | None, Varies], ...]:
        return (self.axes.row, Varies.DOWN), (self.axes.col, Varies.ACROSS)

    def _as_column(self, held: Held) -> Tile:
        tile = held.tile
        return replace(tile, capacity=tile.capacity[::-1], valid=tile.valid[::-1], layout=Layout.DN)

    # Terms

    def compute(self, roots: Sequence[int], stores: Sequence[Store] = (), lasting: bool = False) -> None:
        """Load, then compute, what `roots` and `stores` need. If `lasting`, inner blocks will read the values too."""
        wanted = [*roots, *(store.term for store in stores)]
        needed = self.stage.needed_by(wanted, self.values.__contains__)
        uses = Counter([*wanted, *(arg for position in needed for arg in args_of(self.stage.terms[position]))])
        homes = {
            store.term: store.access
            for store in stores
            if store.access.buffer in self.on_chip and not self.plan.streams
        }
        stored = {store.term for store in stores}

        def define(position: int, value: TermValue) -> None:
            self.values[position] = value
            if isinstance(value, Held):
                self.readers[value.tile.slot] += math.inf if lasting else uses[position]

        # Every load comes before any arithmetic, so that one flag hands them all over.
        self.builder.location = self.stage.location
        loads = {position: term.access for position in needed if isinstance(term := self.stage.terms[position], Load)}
        fetched = {position: self._fetch(access) for position, access in loads.items()}
        for position, held in fetched.items():
            define(position, held if loads[position].buffer in self.on_chip else self._upright(held, loads[position]))
        for position in needed:
            term = self.stage.terms[position]
            if isinstance(term, Literal):
                define(position, term)
            elif isinstance(term, Ramp):
                define(position, self._ramp(term))
            elif isinstance(term, ReduceTerm):
                self.builder.location = term.location or self.stage.location
                define(position, self.reduce(term, self.spread(self._take(term.args[0]), self.full)))
            elif isinstance(term, Primitive):
                self.builder.location = term.location or self.stage.location
                home = self._resident(homes[position]) if position in homes else None
                define(position, self._primitive(term, home, position in stored))
        self._store(stores)

    def keep(self, position: int, held: Held) -> None:
        """Take `held` as a term's value, for good."""
        self.values[position] = held
        self.own.discard(held.tile.slot)

    def _take(self, position: int) -> TermValue:
        value = self.values[position]
        if isinstance(value, Held):
            self.readers[value.tile.slot] -= 1
        return value

    def _is_gapped(self, access: Access) -> bool:
        """Whether neighbours in the tile that holds `access` are not neighbours in GM."""
        down, across = self.axes.steps(access.strides)
        return (across if across != 0 else down) not in (0, 1)

    def _transposed(self, stem: str, like: Tile) -> Tile:
        """A tile for the transpose of `like`, padded as the transposing instruction needs."""
        (rows, cols), side = like.capacity, square_fractal(like.dtype)
        capacity = align_up(cols, side), align_up(rows, side if rows > 1 else block_elements(like.dtype))
        return self._new(stem, like.dtype, capacity, like.valid[::-1])

    def _transfer(self, access: Access, tile: Tile) -> Operand:
        down, across = self.axes.steps(access.strides)
        stride = (across if across != 0 else down) if self._is_gapped(access) else down if across != 0 else 0
        offset = self.position.offset(access.strides)
        return self.builder.window(access, offset, tile.valid, tile.valid[1] if stride == 0 else stride)

    def _fetch(self, access: Access) -> Held:
        if access.buffer in self.on_chip:
            return self._resident(access)
        varies = self._varies_with(access.strides)
        shape = Tile("", Space.UB, access.dtype, *self._geometry(varies))
        stem = access.buffer if access.buffer.isidentifier() else "in"
        tile = (
            self._transposed(f"{stem}_in", shape)
            if self._is_gapped(access)
            else self.fresh(f"{stem}_in", access.dtype, varies).tile
        )
        self.loaded.add(tile.slot)
        self.builder.emit("load", tile, self._transfer(access, tile))
        return Held(tile, varies)

    def _upright(self, held: Held, access: Access) -> Held:
        """DMA has no inner stride, so a gapped access was loaded transposed."""
        if not self._is_gapped(access):
            return held
        capacity, valid = self._geometry(held.varies)
        padded = self._new("transposed", access.dtype, (held.tile.capacity[1], capacity[1]), valid)
        self.builder.emit("transpose", padded, held.tile)
        return Held(replace(padded, capacity=capacity), held.varies)

    def _ramp(self, ramp: Ramp) -> TermValue:
        start = ramp.offset + self.position.offset(ramp.strides)
        parts = []
        for step, way in zip(self.axes.steps(ramp.strides), (Varies.DOWN, Varies.ACROSS), strict=True):
            if step != 0:
                part = self.fresh("iota", ramp.dtype, way)
                self.builder.emit("iota", part.tile, start if step == 1 else 0)
                if step != 1:
                    self.builder.emit("muls", part.tile, part.tile, step)
                    self.builder.emit("adds", part.tile, part.tile, start)
                parts.append(part)
                start = 0
        if len(parts) == 2:
            return self._binary("add", parts[1], parts[0], None, False)
        return parts[0] if parts else Literal(start, ramp.dtype)

    def reduce(self, reduction: ReduceTerm, source: Held) -> Held:
        self.builder.location = reduction.location or self.stage.location
        if self.full == self.reduced:
            return source
        name, combine, rows = reduction.kind.name.lower(), _COMBINE[reduction.kind], source.tile.valid[0]
        result = self.fresh(name, reduction.dtype, self.reduced)
        if self.axes.col in self.stage.inner:
            fold_columns(
                self.builder, combine, source.tile, partial(self.builder.emit, f"row_{name}", self._as_column(result))
            )
        elif isinstance(rows, int) and rows > 1:
            fold_rows(self.builder, combine, source.tile, result.tile)
        else:
            self.builder.emit(f"col_{name}", result.tile, source.tile)
        return result

    # A streamed reduction's total is a whole tile, since adding tiles is cheaper than reducing each.

    def empty_total(self, reduction: ReduceTerm) -> Held:
        """It has all its rows if they are reduced, so that they can be folded."""
        axes, plan = self.axes, self.plan
        capacity = (plan.rows if Varies.DOWN in self.full else 1, plan.cols)
        rows = plan.rows if axes.row in self.stage.inner else self.position.along(axes.row).length
        if axes.col in self.stage.inner:
            cols = self.builder.let("cols", maximum(1, minimum(plan.cols, axes.extent(axes.col))))
        else:
            cols = self.position.along(axes.col).length
        total = self._new("total", reduction.dtype, capacity, (rows, cols))
        self.builder.emit("fill", total, reduction.kind.identity(reduction.dtype))
        return Held(total, self.full)

    def accumulate(self, reduction: ReduceTerm, total: Held) -> None:
        addend = self.spread(self._take(reduction.args[0]), self.full).tile
        reached = replace(total.tile, valid=addend.valid)
        self.builder.emit(_COMBINE[reduction.kind], reached, reached, addend)

    def spread(self, value: TermValue, varies: Varies) -> Held:
        """`value` as a tile that varies in at least the directions `varies`."""
        if isinstance(value, Held) and value.varies == varies:
            return value
        dtype = value.dtype if isinstance(value, Literal) else value.tile.dtype
        if dtype.itemsize == 1:  # No instruction spreads bytes, and float16 holds them all.
            wide = replace(value, dtype=float16) if isinstance(value, Literal) else self._convert(value, float16)
            return self._convert(self.spread(wide, varies), dtype)
        if isinstance(value, Held) and value.varies is Varies.NOT and varies is Varies.BOTH:
            value = self.spread(value, Varies.ACROSS)
        result = self.fresh("spread", dtype, varies)
        if isinstance(value, Literal):
            self.builder.emit("fill", result.tile, value.value)
        elif Varies.ACROSS in value.varies:
            self.builder.emit("col_expand", result.tile, value.tile)
        else:
            self.builder.emit("row_expand", result.tile, self._as_column(value))
        return result

    def _convert(self, held: Held, dtype: DataType) -> Held:
        result = self.fresh("cast", dtype, held.varies)
        self.builder.emit("convert", result.tile, held.tile, mode=Rounding.RINT.value)
        return result

    def _primitive(self, term: Primitive, home: Held | None, is_stored: bool) -> TermValue:
        args = [self._take(arg) for arg in term.args]
        varies = _union(args)
        if term.name == "bitcast":
            held = self.spread(args[0], varies)
            return replace(held, tile=replace(held.tile, dtype=term.dtype))
        if term.name == "choose":
            mask = self._compare(args[0], args[1], varies, term.mode)
            sides = [self.spread(arg, varies).tile for arg in args[2:]]
            return self._apply("select", term.dtype, varies, [mask, *sides], home, is_stored)
        if len(args) == 2:
            return self._binary(term.name, args[0], args[1], home, is_stored)
        if term.dtype.itemsize in (1, 8) and is_stored:  # Spread it while its dtype is one that can be.
            varies = self._stored_varies(term)
        return self._apply(
            term.name, term.dtype, varies, [self.spread(args[0], varies).tile], home, is_stored, term.mode
        )

    def _stored_varies(self, term: Primitive) -> Varies:
        stores = (store for store in self.stage.stores if self.stage.terms[store.term] is term)
        return min((self._varies_with(store.access.strides) for store in stores), key=lambda varies: varies.value)

    def _compare(self, a: TermValue, b: TermValue, varies: Varies, mode: str) -> Tile:
        capacity, valid = self._geometry(varies)
        mask = self._new("mask", uint8, mask_capacity(*capacity), mask_valid(*valid))
        left = self.spread(a, varies).tile
        if isinstance(b, Literal):
            self.builder.emit("compares", mask, left, b.value, mode=mode)
        else:
            self.builder.emit("compare", mask, left, self.spread(b, varies).tile, mode=mode)
        return mask

    def _binary(self, name: str, a: TermValue, b: TermValue, home: Held | None, is_stored: bool) -> Held:
        varies = _union([a, b])
        if name in _COMMUTATIVE and isinstance(b, Held) and (isinstance(a, Literal) or b.varies == varies != a.varies):
            a, b = b, a
        left = self.spread(a, varies).tile
        right: Tile | Scalar
        if isinstance(b, Literal) and f"{name}s" in self.builder.arch.instructions:
            name, right = f"{name}s", b.value
        elif (
            (isinstance(b, Literal) and varies is not Varies.BOTH)
            or f"row_expand_{name}" not in self.builder.arch.instructions
            or (isinstance(b, Held) and b.varies == varies)
        ):
            right = self.spread(b, varies).tile
        elif isinstance(b, Held) and b.varies is Varies.ACROSS:
            name, right = f"col_expand_{name}", b.tile
        else:
            column = self.spread(b, Varies.DOWN if varies is Varies.BOTH else Varies.NOT)
            name, right = f"row_expand_{name}", self._as_column(column)
        return self._apply(name, left.dtype, varies, [left, right], home, is_stored)

    def _apply(
        self,
        name: str,
        dtype: DataType,
        varies: Varies,
        sources: list[Tile | Scalar],
        home: Held | None,
        is_stored: bool,
        mode: str = "",
    ) -> Held:
        """Emit an instruction. It writes to the value's home on chip, or over a source that it is last to read."""
        shape = Tile("", Space.UB, dtype, *self._geometry(varies))
        in_place = self.builder.arch.instructions.find(name, (shape, *sources)).in_place
        tiles = [(position, tile) for position, tile in enumerate(sources, 1) if isinstance(tile, Tile)]

        def may_overwrite(slot: str) -> bool:
            same_slot = [(position, tile) for position, tile in tiles if tile.slot == slot]
            return self.readers[slot] == 0 and all(
                position in in_place and (tile.dtype.itemsize, tile.capacity) == (dtype.itemsize, shape.capacity)
                for position, tile in same_slot
            )

        # A slot that was loaded belongs to the incoming ring, so it cannot also be the one that is stored.
        spent = (
            tile.slot for _, tile in tiles if tile.slot in self.own and not (is_stored and tile.slot in self.loaded)
        )
        if home and home.varies == varies and may_overwrite(home.tile.slot):
            result = home
        elif slot := next(filter(may_overwrite, spent), None):
            result = Held(replace(shape, slot=slot), varies)
        else:
            result = self.fresh(name.rpartition("_")[2], dtype, varies)
        self.builder.emit(name, result.tile, *sources, mode=mode)
        return result

    def _store(self, stores: Sequence[Store]) -> None:
        """Everything is made ready first: one store may overwrite what another is a copy of."""
        ready = [(store, self._outgoing(store)) for store in stores]
        for store, tile in sorted(ready, key=lambda pair: pair[0].access.buffer not in self.on_chip):
            self.builder.location = store.location or self.stage.location
            if store.access.buffer not in self.on_chip:
                self.builder.emit("store", self._transfer(store.access, tile), tile)
            elif tile != (home := self._resident(store.access).tile):
                self.builder.emit("move", home, tile)

    def _outgoing(self, store: Store) -> Tile:
        access, self.builder.location = store.access, store.location or self.stage.location
        held = self.spread(self.values[store.term], self._varies_with(access.strides))
        tile = replace(held.tile, dtype=access.dtype)
        if access.buffer in self.on_chip:
            if all(tile.slot != slot for name, (slot, _) in self.on_chip.items() if name != access.buffer):
                return tile
        elif (order := self.packing_order) and self.axes.packs(access):
            packed = self._new("packed", tile.dtype, order.capacity, (1, tile.valid[0] * tile.valid[1]))
            self.builder.emit("gather", packed, tile, replace(order, valid=packed.valid))
            return packed
        elif self._is_gapped(access):
            self.builder.emit("transpose", transposed := self._transposed("transposed", tile), tile)
            return transposed
        elif tile.slot in self.own and (tile.slot not in self.loaded or self._is_plain_copy):
            return tile
        copy = self.fresh("out", access.dtype, held.varies).tile
        self.builder.emit("move", copy, tile)
        return copy

    @property
    def _is_plain_copy(self) -> bool:
        """Whether the stage's tiles go from load to store without the vector pipe."""
        accesses = (*self.stage.reads, *self.stage.writes)
        return len(self.stage.terms) == len(self.stage.reads) and not any(
            self._is_gapped(access) or access.buffer in self.on_chip or self._varies_with(access.strides) != self.full
            for access in accesses
        )


def _union(values: Sequence[TermValue]) -> Varies:
    varies = Varies.NOT
    for value in values:
        varies |= value.varies if isinstance(value, Held) else Varies.NOT
    return varies
