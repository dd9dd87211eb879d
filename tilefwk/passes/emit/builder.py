"""Builds one kernel's statements and slots."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tilefwk.dtypes import DataType
from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir.schedule import Access, Place, Private
from tilefwk.ir.schedule.plans import half_of
from tilefwk.ir.tile import BLOCK, Assign, Body, For, If, Instruction, Layout, Operand, Slot, Statement, Tile, Window
from tilefwk.ir.tile.instructions import scratch_for
from tilefwk.names import Names
from tilefwk.passes.emit.dense import as_one_row
from tilefwk.symbolic import Expr, Facts, Symbol, bounds, ceil_div, maximum, minimum
from tilefwk.target import Architecture, Space


@frozen
class Workers:
    """The cores that share a stage's tiles, and which of them this is."""

    index: Expr = 0
    count: Expr = 1
    blocks: int = 1  # The most that they can belong to.


@frozen
class Span:
    """One tile's part of an axis."""

    start: Expr
    length: Expr


class Builder:
    def __init__(
        self, arch: Architecture, names: Names, private: Sequence[Private], places: Sequence[Place] = ()
    ) -> None:
        self.arch, self.names = arch, names
        self.private = {entry.name: entry for entry in private}
        self.slots: list[Slot] = []
        self.buffers: set[str] = set()
        self.written: set[str] = set()  # By the kernel, so that the scalar unit's cache of them may be stale.
        self.location: Location | None = None
        self.scalars: Collection[Symbol] = ()  # The kernel's own, which keep their values throughout.
        self.facts = Facts()  # What holds where statements are being added.
        self._statements: list[Statement] = []
        self._preamble: list[Statement] = []
        self._prepared: dict[object, Tile] = {}
        self.on_chip: dict[str, tuple[str, int]] = {}  # The slot of each temporary in UB, and the bytes of a copy.
        for entry in sorted(private, key=lambda entry: entry.ub_bytes * entry.copies):
            if entry.ub_bytes:
                slot = self.slot(f"{entry.name}_kept", Space.UB, entry.ub_bytes * entry.copies, pinned=True)
                self.on_chip[entry.name] = slot, entry.ub_bytes
        self.places = {place.name: place for place in places}
        self._phases = {
            each.name: Symbol(names.fresh(f"{each.name}_turn"), 0, each.copies - 1)
            for each in places
            if each.copies > 1 and not each.is_inserted
        }
        self.slots += map(self._slot_of, places)

    def _slot_of(self, place: Place) -> Slot:
        if (phase := self._phases.get(place.name)) is None:
            return Slot(
                place.name, place.space, place.nbytes, pinned=place.is_inserted, depth=0 if place.lasts else None
            )
        return Slot(
            place.name, place.space, place.nbytes // place.copies, phase=phase, pinned=True, copies=place.copies
        )

    def take_next_copy(self, place: str) -> None:
        """Of a place that the cube is about to fill, if it has several."""
        if (phase := self._phases.get(place)) is not None:
            self._preamble.append(Assign(phase, 0))
            self.add(Assign(phase, (phase + 1) % self.places[place].copies, self.location))

    def placed(self, access: Access, valid: tuple[Expr, Expr]) -> Tile | None:
        """The matrix that `access` names, if it has a place in one of the cube's memories."""
        if (place := self.places.get(access.buffer)) is None:
            return None
        offset = access.copy * (place.nbytes // place.copies) if place.is_inserted and place.copies > 1 else 0
        return Tile(place.name, place.space, place.dtype, place.capacity, valid, place.layout, offset)

    def add(self, *statements: Statement) -> None:
        self._statements += statements

    def slot(
        self, stem: str, space: Space, size: int, pinned: bool = False, copies: int | None = None, lasts: bool = False
    ) -> str:
        """If it `lasts`, one trip of a loop may fill it for later ones."""
        self.slots.append(
            Slot(self.names.fresh(stem), space, size, pinned=pinned, depth=0 if lasts else None, copies=copies)
        )
        return self.slots[-1].name

    def turn(self, stem: str, count: int) -> Symbol:
        """A variable that starts at 0, for the caller to step through `count` values."""
        variable = Symbol(self.names.fresh(stem), 0, count - 1)
        self._preamble.append(Assign(variable, 0))
        return variable

    def lengthen(self, slot: str, size: int) -> None:
        self.slots = [replace(each, size=max(size, each.size)) if each.name == slot else each for each in self.slots]

    def let_overhang(self, slot: str, end: int) -> None:
        """Let a tile's capacity end so far into the slot, though its elements are within the slot's size."""
        self.slots = [
            replace(each, overhang=max(end - each.size, each.overhang)) if each.name == slot else each
            for each in self.slots
        ]

    def tile(
        self,
        stem: str,
        space: Space,
        dtype: DataType,
        capacity: tuple[int, int],
        valid: tuple[Expr, Expr],
        layout: Layout = Layout.ND,
        copies: int | None = None,
    ) -> Tile:
        """A tile in a new slot. With a number of `copies`, it stays out of the ring that the others share."""
        slot = self.slot(stem, space, math.prod(capacity) * dtype.itemsize, copies=copies)
        return Tile(slot, space, dtype, capacity, valid, layout)

    def offset(self, access: Access, offset: Expr) -> Expr:
        """Where `offset` elements past `access` lies, in this block's part of the buffer."""
        self.buffers.add(access.buffer)
        if private := self.private.get(access.buffer):
            offset = offset + (BLOCK * private.copies + access.copy) * (private.pitch // access.dtype.itemsize)
        return access.offset + offset

    def window(
        self, access: Access, offset: Expr, extents: tuple[Expr, Expr], stride: Expr, layout: Layout = Layout.ND
    ) -> Window:
        return Window(access.buffer, access.dtype, self.offset(access, offset), extents, stride, layout)

    def emit(self, name: str, *operands: Operand, mode: str = "") -> None:
        if scratch := scratch_for(name, operands, self.arch):
            dtype, capacity = scratch
            operands = (*operands, self.tile("scratch", Space.UB, dtype, capacity, capacity))
        stays = name == "convert" and self.arch.has_registers  # It has one loop already, and may join its neighbours'.
        self.add(Instruction(name, operands if stays else as_one_row(name, operands), mode, self.location))

    def let(self, stem: str, value: Expr, low: float = 0, high: float = math.inf, multiple_of: int = 1) -> Expr:
        """A variable holding `value`, which the caller knows to be in [low, high]."""
        least, most = bounds(value)
        if isinstance(value, int) or (isinstance(value, Symbol) and low <= least and most <= high):
            return value
        variable = Symbol(self.names.fresh(stem), max(low, least), min(high, most), multiple_of)
        self.add(Assign(variable, value, self.location))
        return variable

    @contextmanager
    def block(self) -> Iterator[list[Statement]]:
        """Collects the statements added inside, instead of adding them."""
        outer, self._statements = self._statements, []
        yield self._statements
        self._statements = outer

    @contextmanager
    def loop(
        self, stem: str, start: Expr, stop: Expr, step: Expr = 1, multiple_of: int = 1, keep: bool = False
    ) -> Iterator[Expr]:
        """A loop over values that are not negative. One that surely runs once is no loop, unless it is to be kept."""
        if not keep and start == 0 and bounds(stop)[0] > 0 and bounds(stop)[1] <= bounds(step)[0]:
            yield 0
            return
        location = self.location
        index = Symbol(self.names.fresh(stem), 0, max(0, bounds(stop)[1] - 1), multiple_of)
        with self.block() as body:
            yield index
        if bounds(stop)[1] > 0:
            self.add(For(index, start, stop, step, tuple(body), location=location))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self.block() as body:
            yield
        self.choose(condition, tuple(body), ())

    def choose(self, condition: Expr, then: Sequence[Statement], otherwise: Sequence[Statement]) -> None:
        if isinstance(condition, int):
            self.add(*(then if condition else otherwise))
        elif then or otherwise:
            self.add(If(condition, tuple(then), tuple(otherwise), self.location))

    def once(self, key: object, fill: Callable[[], Tile]) -> Tile:
        """A tile that is filled before all the other statements of this kind of core, and keeps its contents."""
        if key not in self._prepared:
            with self.block() as statements:
                self._prepared[key] = fill()
            self._preamble += statements
        return self._prepared[key]

    def take(self) -> Body:
        body, self._preamble, self._statements = (*self._preamble, *self._statements), [], []
        return body

    def half(self, extent: Expr) -> Expr:
        """Where the second vector core's part of an axis starts.

        It follows the longest that the axis gets in this launch, and not its present length: a row that is kept in UB
        has to stay with one core.
        """
        longest, most = Facts().upper_bound(extent, self.scalars), half_of(extent)
        assert longest is not None
        return most if isinstance(longest, int) else minimum(most, maximum(1, ceil_div(longest, 2 * 8)) * 8)

    def span(self, stem: str, start: Expr, extent: Expr, step: Expr) -> Span:
        """The span of at most `step` from `start`, a multiple of `step` that is below `extent`."""
        start = self.let(stem, start, multiple_of=step if isinstance(step, int) else 1)
        is_even = isinstance(step, int) and extent % step == 0
        return Span(start, self.let(f"{stem}s", step if is_even else minimum(step, extent - start), 1, bounds(step)[1]))
