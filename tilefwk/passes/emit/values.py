"""Compute a vector stage's terms on one tile, each at the least size it varies over."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilefwk.dtypes import DataType, bool_, float16
from tilefwk.ir.common import Scalar
from tilefwk.ir.schedule import Access, Literal, Load, Primitive, Ramp, ReduceTerm, Store, args_of
from tilefwk.ir.schedule.plans import VectorPlan
from tilefwk.ir.tile import Instruction, Tile
from tilefwk.numerics import Rounding
from tilefwk.passes.emit.builder import Builder
from tilefwk.passes.emit.dense import as_one_row, at_once_if_dense
from tilefwk.passes.emit.folding import COMBINING, reduce_tile
from tilefwk.passes.emit.frame import Held, Position, TileFrame, Varies, as_column
from tilefwk.passes.emit.half_planes import HalfPlane
from tilefwk.passes.emit.masks import Mask, Masks
from tilefwk.passes.emit.transfers import Transfers
from tilefwk.passes.emit.transfers.orders import Orders
from tilefwk.symbolic import maximum, minimum
from tilefwk.target import Space

_COMMUTATIVE = frozenset(["add", "mul", "max", "min", "and", "or"])


TermValue = Held | Literal
Computed = TermValue | Mask | Ramp  # A ramp that only half-planes use takes no tile.
_Sources = Mapping[int, Tile | Scalar]  # By their places among an instruction's operands.


class TileValues(TileFrame):
    """The values of one block of statements. Those of the blocks around it are `given`, and are never overwritten."""

    def __init__(
        self,
        builder: Builder,
        plan: VectorPlan,
        position: Position,
        given: Mapping[int, Computed],
        orders: Orders,
    ) -> None:
        super().__init__(builder, plan, position)
        self.transfers = Transfers(self, orders)
        self.masks = Masks(self)
        self.values = dict(given)
        self.readers: defaultdict[str, float] = defaultdict(int)  # The reads still to come of each slot.
        self.reduced = self.varies_with(
            tuple(int(axis not in self.stage.inner) for axis in range(len(self.stage.extents)))
        )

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
        for position in reversed(needed):  # What is changed in place had better start where it is to end up.
            if (source := self._changed_in_place(position)) is not None and uses[source] == 1:
                stored |= {source} if position in stored else set()
                homes |= {source: homes[position]} if position in homes else {}
            elif position in homes:
                homes |= {arg: homes[position] for arg in self._updating(position, homes[position]) if uses[arg] == 1}

        def define(position: int, value: Computed) -> None:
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
                define(position, self._ramp(term) if self._is_read_as_data(position) else term)
            elif isinstance(term, ReduceTerm):
                self.builder.location = term.location or self.stage.location
                home = self.resident(homes[position]) if position in homes else None
                define(position, self.reduce(term, self.spread(self._take(term.args[0]), self.full), home))
            elif isinstance(term, Primitive):
                self.builder.location = term.location or self.stage.location
                home = self.resident(homes[position]) if position in homes else None
                value = self._mask(term) if term.dtype is bool_ else self._primitive(term, home, position in stored)
                define(position, value)
        self.transfers.store(stores, self._stored)

    def _changed_in_place(self, position: int) -> int | None:
        match self.stage.terms[position]:
            case Primitive("axpy", (total, _, _)):
                return total
            case Primitive("select", (_, then, otherwise)):
                return otherwise if isinstance(self.stage.terms[then], Literal) else then
        return None

    def _updating(self, position: int, home: Access) -> list[int]:
        """The operand that is made from what `home` held, as `total * decay` is in `total = total * decay + x`."""
        terms, old = self.stage.terms, Load(home)
        alike = (arg for arg in args_of(terms[position]) if terms[arg].dtype is home.dtype)
        return [arg for arg in alike if any(terms[each] == old for each in args_of(terms[arg]))][:1]

    def _stored(self, store: Store) -> Held:
        self.builder.location = store.location or self.stage.location
        value = self._value_at(store.term)
        is_unread = all(access.buffer != store.access.buffer for access in self.stage.reads)
        if (
            isinstance(value, Literal)
            and value.dtype.itemsize > 1
            and store.access.buffer in self.on_chip
            and is_unread
        ):
            self.builder.emit("fill", (home := self.resident(store.access)).tile, value.value)
            return home
        return self.spread(value, self.varies_with(store.access.strides))

    def keep(self, position: int, held: Held) -> None:
        """Take `held` as a term's value, for good."""
        self.values[position] = held
        self.own.discard(held.tile.slot)

    def _value_at(self, position: int) -> TermValue:
        value = self.values[position]
        assert isinstance(value, Held | Literal)
        return value

    def _mask_at(self, position: int) -> Mask:
        mask = self.values[position]
        assert isinstance(mask, Mask)
        return mask

    def _is_read_as_data(self, position: int) -> bool:
        readers = (term for term in self.stage.terms if position in args_of(term))
        return any(store.term == position for store in self.stage.stores) or not all(
            isinstance(term, Primitive) and term.name == "half_plane" for term in readers
        )

    def _take(self, position: int) -> TermValue:
        value = self._value_at(position)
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

    def reduce(self, reduction: ReduceTerm, source: Held, home: Held | None = None) -> Held:
        self.builder.location = reduction.location or self.stage.location
        if self.full == self.reduced:
            return source
        is_free = home and home.varies == self.reduced and self.readers[home.tile.slot] == 0
        result = home if home and is_free else self.fresh(reduction.kind.name.lower(), reduction.dtype, self.reduced)
        is_spent = self._is_spare(source.tile.slot, True) and self.readers[source.tile.slot] == 0
        across, tile = self.axes.col in self.stage.inner, source.tile
        if across and self.axes.row in self.stage.inner:
            tile = self.new("columns", tile.dtype, (1, tile.capacity[1]), (1, tile.valid[1]))
            reduce_tile(self.builder, reduction.kind, source.tile, tile, across=False)
        reduce_tile(self.builder, reduction.kind, tile, result.tile, across=across, is_spent=is_spent)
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
        self.builder.emit(COMBINING[reduction.kind], reached, reached, addend)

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
            self.builder.emit("row_expand", result.tile, as_column(value.tile))
        return result

    def _convert(self, held: Held, dtype: DataType) -> Held:
        result = self.fresh("cast", dtype, held.varies)
        self.builder.emit("convert", result.tile, held.tile, mode=Rounding.RINT.value)
        return result

    def _primitive(self, term: Primitive, home: Held | None, is_stored: bool) -> TermValue:
        if term.name == "select":
            return self._select(term, home, is_stored)
        args = [self._take(arg) for arg in term.args]
        varies = _union(args)
        if term.name == "bitcast":
            held = self.spread(args[0], varies)
            return replace(held, tile=replace(held.tile, dtype=term.dtype))
        if term.name == "gather":
            table, offsets = self.spread(args[0], Varies.NOT), self.spread(args[1], varies)
            return self._apply("gather", term.dtype, varies, [table.tile, offsets.tile], None, is_stored)
        if term.name == "axpy":
            return self._axpy(args, term.dtype, home, is_stored)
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

    def _mask(self, term: Primitive) -> Mask:
        if term.name == "half_plane":
            left, right = (ramp for arg in term.args if isinstance(ramp := self.stage.terms[arg], Ramp))
            return Mask(HalfPlane.of(self, left, right))
        if term.name == "compare":
            a, b = map(self._take, term.args)
            varies = _union([a, b])
            return self.masks.compare(term.mode, self.spread(a, varies).tile, self._side(b, varies), varies)
        first, *second = map(self._mask_at, term.args)
        return self.masks.conjoin(first, *second) if second else ~first

    def _side(self, value: TermValue, varies: Varies) -> Tile | Scalar:
        return value.value if isinstance(value, Literal) else self.spread(value, varies).tile

    def _select(self, term: Primitive, home: Held | None, is_stored: bool) -> Held:
        mask, (then, otherwise) = self._mask_at(term.args[0]), map(self._take, term.args[1:])
        varies = mask.varies | _union([then, otherwise])
        if isinstance(then, Literal) and (isinstance(otherwise, Held) or mask.negated):
            mask, then, otherwise = ~mask, otherwise, then
        kept, rest = self.spread(then, varies).tile, self._side(otherwise, varies)
        result = self._destination("select", term.dtype, varies, {2: kept, 3: rest}, (2, 3), home, is_stored)
        self.masks.select(result.tile, mask, kept, rest, varies)
        return result

    def _axpy(self, args: list[TermValue], dtype: DataType, home: Held | None, is_stored: bool) -> Held:
        """The instruction adds in place. Where the total must be kept, two others do as well as a copy and it."""
        varies, factor = _union(args), args[2]
        total, source = (self.spread(arg, varies) for arg in args[:2])
        assert isinstance(factor, Literal)
        is_home = bool(home and home.tile == total.tile)
        is_free = self._may_overwrite(total.tile.slot, dtype, varies, {1: total.tile, 2: source.tile}, (1,))
        if is_free and (is_home or (not home and self._is_spare(total.tile.slot, is_stored))):
            self.builder.emit("axpy", total.tile, source.tile, factor.value)
            return total
        self.readers[total.tile.slot] += 1
        if source.tile.dtype is not dtype:
            source = self._convert(source, dtype)
        if factor.value not in (1, -1):
            source = self._binary("mul", source, replace(factor, dtype=dtype), None, is_stored)
        self.readers[total.tile.slot] -= 1
        return self._binary("sub" if factor.value == -1 else "add", total, source, home, is_stored)

    def _binary(self, name: str, a: TermValue, b: TermValue, home: Held | None, is_stored: bool) -> Held:
        varies = _union([a, b])
        if name in _COMMUTATIVE and isinstance(b, Held) and (isinstance(a, Literal) or b.varies == varies != a.varies):
            a, b = b, a
        elif name in _COMMUTATIVE and (_union([a]), _union([b])) == (Varies.DOWN, Varies.ACROSS):
            a, b = b, a  # A row is spread by a copy, but a column by way of the scalar unit.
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
            name, right = f"row_expand_{name}", as_column(column.tile)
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
        shape = Tile("", Space.UB, dtype, *self.geometry(varies))
        in_place = self.builder.arch.instructions.find(name, (shape, *sources)).in_place
        stem = name.rpartition("_")[2]
        result = self._destination(stem, dtype, varies, dict(enumerate(sources, 1)), in_place, home, is_stored)
        if name == "convert" and self.axes.transposes and not self.builder.arch.has_registers:  # Many short rows.
            convert = Instruction(name, as_one_row(name, (result.tile, *sources)), mode, self.builder.location)
            self.builder.add(at_once_if_dense(convert))
        else:
            self.builder.emit(name, result.tile, *sources, mode=mode)
        return result

    def _destination(
        self,
        stem: str,
        dtype: DataType,
        varies: Varies,
        sources: _Sources,
        in_place: tuple[int, ...],
        home: Held | None,
        is_stored: bool,
    ) -> Held:
        """An instruction writes to the value's home on chip, or over a source that it is last to read."""
        if home and home.varies == varies and self._may_overwrite(home.tile.slot, dtype, varies, sources, in_place):
            return home
        for slot in (source.slot for source in sources.values() if isinstance(source, Tile)):
            if self._is_spare(slot, is_stored) and self._may_overwrite(slot, dtype, varies, sources, in_place):
                return Held(Tile(slot, Space.UB, dtype, *self.geometry(varies)), varies)
        return self.fresh(stem, dtype, varies)

    def _is_spare(self, slot: str, is_stored: bool) -> bool:
        """A slot that was loaded belongs to the incoming ring, so it cannot also be the one that is stored."""
        return slot in self.own and not (is_stored and slot in self.transfers.loaded)

    def _may_overwrite(
        self, slot: str, dtype: DataType, varies: Varies, sources: _Sources, in_place: tuple[int, ...]
    ) -> bool:
        layout = dtype.itemsize, self.geometry(varies)[0]
        return self.readers[slot] == 0 and all(
            position in in_place and (tile.dtype.itemsize, tile.capacity) == layout
            for position, tile in sources.items()
            if isinstance(tile, Tile) and tile.slot == slot
        )


def _union(values: Sequence[TermValue]) -> Varies:
    varies = Varies.NOT
    for value in values:
        varies |= value.varies if isinstance(value, Held) else Varies.NOT
    return varies
