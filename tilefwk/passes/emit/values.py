"""Compute a vector stage's terms on one tile, each at the least size it varies over."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from tilefwk.dtypes import DataType, float16, uint8
from tilefwk.ir.common import Scalar
from tilefwk.ir.graph.ops import Reduction
from tilefwk.ir.schedule import Literal, Load, Primitive, Ramp, ReduceTerm, Store, args_of
from tilefwk.ir.schedule.plans import VectorPlan
from tilefwk.ir.tile import Layout, Tile
from tilefwk.numerics import Rounding
from tilefwk.passes.emit.builder import Builder
from tilefwk.passes.emit.folding import fold_columns, fold_rows
from tilefwk.passes.emit.frame import Held, Position, TileFrame, Varies
from tilefwk.passes.emit.transfers import Transfers
from tilefwk.symbolic import maximum, minimum
from tilefwk.target import Space
from tilefwk.target.isa.operands import mask_capacity, mask_valid

_COMMUTATIVE = frozenset(["add", "mul", "max", "min", "and", "or"])
_COMBINE = {Reduction.SUM: "add", Reduction.PROD: "mul", Reduction.MAX: "max", Reduction.MIN: "min"}


TermValue = Held | Literal


class TileValues(TileFrame):
    """The values of one block of statements. Those of the blocks around it are `given`, and are never overwritten."""

    def __init__(
        self,
        builder: Builder,
        plan: VectorPlan,
        position: Position,
        given: Mapping[int, TermValue],
        packing_order: Tile | None = None,
    ) -> None:
        super().__init__(builder, plan, position)
        self.transfers = Transfers(self, packing_order)
        self.values = dict(given)
        self.readers: defaultdict[str, float] = defaultdict(int)  # The reads still to come of each slot.
        self.reduced = self.varies_with(
            tuple(int(axis not in self.stage.inner) for axis in range(len(self.stage.extents)))
        )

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

        self.builder.location = self.stage.location
        loads = {position: term.access for position in needed if isinstance(term := self.stage.terms[position], Load)}
        for position, held in self.transfers.load(loads).items():
            define(position, held)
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
                home = self.resident(homes[position]) if position in homes else None
                define(position, self._primitive(term, home, position in stored))
        self.transfers.store(stores, self._stored)

    def _stored(self, store: Store) -> Held:
        self.builder.location = store.location or self.stage.location
        return self.spread(self.values[store.term], self.varies_with(store.access.strides))

    def keep(self, position: int, held: Held) -> None:
        """Take `held` as a term's value, for good."""
        self.values[position] = held
        self.own.discard(held.tile.slot)

    def _take(self, position: int) -> TermValue:
        value = self.values[position]
        if isinstance(value, Held):
            self.readers[value.tile.slot] -= 1
        return value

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
        total = self.new("total", reduction.dtype, capacity, (rows, cols))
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
        return min((self.varies_with(store.access.strides) for store in stores), key=lambda varies: varies.value)

    def _compare(self, a: TermValue, b: TermValue, varies: Varies, mode: str) -> Tile:
        capacity, valid = self.geometry(varies)
        mask = self.new("mask", uint8, mask_capacity(*capacity), mask_valid(*valid))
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
        shape = Tile("", Space.UB, dtype, *self.geometry(varies))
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
            tile.slot
            for _, tile in tiles
            if tile.slot in self.own and not (is_stored and tile.slot in self.transfers.loaded)
        )
        if home and home.varies == varies and may_overwrite(home.tile.slot):
            result = home
        elif slot := next(filter(may_overwrite, spent), None):
            result = Held(replace(shape, slot=slot), varies)
        else:
            result = self.fresh(name.rpartition("_")[2], dtype, varies)
        self.builder.emit(name, result.tile, *sources, mode=mode)
        return result


def _union(values: Sequence[TermValue]) -> Varies:
    varies = Varies.NOT
    for value in values:
        varies |= value.varies if isinstance(value, Held) else Varies.NOT
    return varies
