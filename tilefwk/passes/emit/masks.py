"""Bools as bits, and the selects that use them.

A comparison of data is made at once. One of indices waits for its select, where the scalar unit tests it first:

    if it hides all of the tile:        fill the tile
    elif it does not keep all of it:    make the bits, and select in place
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import TypeAlias

from tilefwk.dtypes import int32, uint8
from tilefwk.frozen import frozen
from tilefwk.ir.common import Scalar
from tilefwk.ir.tile import Tile
from tilefwk.passes.emit.dense import in_one_row
from tilefwk.passes.emit.frame import TileFrame, Varies, as_column
from tilefwk.passes.emit.half_planes import HalfPlane
from tilefwk.symbolic import Expr, all_of, any_of, ceil_div, negate
from tilefwk.target.isa.operands import mask_capacity, mask_valid


@frozen
class Bits:
    tile: Tile
    varies: Varies


@frozen
class Conjunction:
    """At most one of its parts is bits, since those are combined at once."""

    parts: tuple[Mask, ...]

    @property
    def varies(self) -> Varies:
        return reduce(or_, (part.varies for part in self.parts))


@frozen
class Mask:
    """Negation costs nothing until the bits are needed, and an `or` is the negation of an `and`."""

    source: Bits | HalfPlane | Conjunction
    negated: bool = False

    def __invert__(self) -> Mask:
        return Mask(self.source, not self.negated)

    @property
    def varies(self) -> Varies:
        return self.source.varies

    @property
    def conjuncts(self) -> tuple[Mask, ...]:
        return self.source.parts if isinstance(self.source, Conjunction) and not self.negated else (self,)

    @property
    def verdict(self) -> tuple[Expr, Expr]:
        """Whether the scalar unit can tell that it keeps all of the tile, and that it hides all of it."""
        keeps: Expr = 0
        hides: Expr = 0
        if isinstance(self.source, HalfPlane):
            keeps, hides = self.source.keeps_all, self.source.hides_all
        elif isinstance(self.source, Conjunction):
            verdicts = [part.verdict for part in self.source.parts]
            keeps, hides = all_of(*(each[0] for each in verdicts)), any_of(*(each[1] for each in verdicts))
        return (hides, keeps) if self.negated else (keeps, hides)


Side: TypeAlias = Tile | Scalar


class Masks:
    """The masks of one block of statements."""

    def __init__(self, frame: TileFrame) -> None:
        self.frame, self.builder = frame, frame.builder

    def _new(self, varies: Varies) -> Tile:
        capacity, valid = self.frame.geometry(varies)
        rows, pitch = mask_capacity(*capacity)
        if rows > 1:  # A half-plane finds the row of a halfword by a shift.
            pitch = 1 << (pitch - 1).bit_length()
        return self.frame.new("mask", uint8, (rows, pitch), mask_valid(*valid))

    def compare(self, mode: str, a: Tile, b: Side, varies: Varies) -> Mask:
        self.builder.emit("compare" if isinstance(b, Tile) else "compares", bits := self._new(varies), a, b, mode=mode)
        return Mask(Bits(bits, varies))

    def conjoin(self, a: Mask, b: Mask) -> Mask:
        parts = dict.fromkeys((*a.conjuncts, *b.conjuncts))
        known = [part for part in parts if isinstance(part.source, Bits)]
        waiting = [part for part in parts if part not in known]
        if len(known) > 1:
            known = [self._combined(known, Conjunction(tuple(known)).varies)]
        return Mask(Conjunction((*known, *waiting))) if len(known) + len(waiting) > 1 else (*known, *waiting)[0]

    def _combined(self, parts: Iterable[Mask], varies: Varies) -> Mask:
        """The `and` of several, as bits."""
        result, *others = (self._written(part, varies) for part in parts)
        for other in others:
            name, pair = ("or", (~result, ~other)) if result.negated and other.negated else ("and", (result, other))
            sources = [self._tile(each) for each in pair]
            self.builder.emit(name, bits := self._new(varies), *sources)
            result = Mask(Bits(bits, varies), name == "or")
        return result

    def _written(self, mask: Mask, varies: Varies) -> Mask:
        """The same mask, as bits for a tile that `varies`."""
        source = mask.source
        if isinstance(source, Conjunction):
            written = self._combined(source.parts, varies)
        elif isinstance(source, HalfPlane):
            bits, cols = self._new(varies), self.frame.geometry(varies)[1][1]
            written = Mask(Bits(bits, varies), source.write(self.builder, bits, cols, varies))
        else:
            written = Mask(self._spread(source, varies))
        return ~written if mask.negated else written

    def _tile(self, mask: Mask) -> Tile:
        assert isinstance(mask.source, Bits)
        if not mask.negated:
            return mask.source.tile
        self.builder.emit("not", bits := self._new(mask.varies), mask.source.tile)
        return bits

    def _spread(self, bits: Bits, varies: Varies) -> Bits:
        if bits.varies == varies:
            return bits
        if bits.varies is Varies.NOT and varies is Varies.BOTH:
            bits = self._spread(bits, Varies.ACROSS)
        result = self._new(varies)
        if Varies.ACROSS in bits.varies:
            self.builder.emit("col_expand", result, bits.tile)
            return Bits(result, varies)
        # A bit becomes a word of its own, and the word a row.
        words = self.frame.fresh("words", int32, bits.varies).tile
        self.builder.emit("fill", words, -1)
        self.builder.emit("selects", words, bits.tile, words, 0)
        column = as_column(words)
        (rows, pitch), size = result.capacity, int32.itemsize
        valid = result.valid[0], ceil_div(result.valid[1], size)
        self.builder.emit(
            "row_expand", replace(result, dtype=int32, capacity=(rows, pitch // size), valid=valid), column
        )
        return Bits(result, varies)

    def select(self, result: Tile, mask: Mask, then: Tile, otherwise: Side, varies: Varies) -> None:
        """The tiles all vary alike, and `result` may be either of the others."""
        if isinstance(mask.source, Bits):
            return self._select(result, mask, then, otherwise, varies)
        if isinstance(otherwise, Tile) and otherwise.slot == result.slot:
            mask, then, otherwise = ~mask, otherwise, then
        builder, hides = self.builder, _at_run_time(mask.verdict[1])
        with builder.block() as hidden:
            self._copy(result, otherwise)
        with builder.block() as shown:
            for part in mask.conjuncts:
                keeps = _at_run_time(part.verdict[0])
                with builder.block() as kept:
                    self._copy(result, then)
                with builder.block() as crossed:
                    if hides == 0 or keeps == 0 or not all(map(_is_level, _leaves(part))):
                        self._select(result, part, then, otherwise, varies)
                builder.choose(*((keeps, kept, crossed) if kept else (negate(keeps), crossed, ())))
                then = result
        return builder.choose(hides, hidden, shown)

    def _copy(self, result: Tile, side: Side) -> None:
        if not isinstance(side, Tile):
            self.builder.emit("fill", result, side)
        elif side != result:
            self.builder.emit("move", result, side)

    def _select(self, result: Tile, mask: Mask, then: Tile, otherwise: Side, varies: Varies) -> None:
        builder, plane, is_exact = self.builder, mask.source, None
        with builder.block() as in_registers:
            if isinstance(plane, HalfPlane) and varies is Varies.BOTH and not isinstance(otherwise, Tile):
                is_exact = plane.is_exact if plane.select(builder, result, then, otherwise, mask.negated) else None
        with builder.block() as by_bits:
            if is_exact != 1:
                self._select_by_bits(result, mask, then, otherwise, varies)
        builder.choose(0 if is_exact is None else is_exact, in_registers, by_bits)

    def _select_by_bits(self, result: Tile, mask: Mask, then: Tile, otherwise: Side, varies: Varies) -> None:
        mask = self._written(mask, varies)
        if not isinstance(otherwise, Tile):
            return self.builder.emit("selects", result, self._tile(mask), then, otherwise)
        sides = (otherwise, then) if mask.negated else (then, otherwise)
        operands = result, self._tile(Mask(mask.source)), *sides
        # Between two tiles, each row waits for two barriers. Rows with no gaps can go as one.
        if result.valid[1] == result.capacity[1] == 8 * operands[1].capacity[1]:
            return self.builder.emit("select", *map(in_one_row, operands))
        return self.builder.emit("select", *operands)


def _at_run_time(verdict: Expr) -> Expr:
    """One that is known now is not used: a tile that was loaded for the other branch must be read by something."""
    return 0 if isinstance(verdict, int) else verdict


def _leaves(mask: Mask) -> Iterator[Bits | HalfPlane]:
    if isinstance(mask.source, Conjunction):
        for part in mask.source.parts:
            yield from _leaves(part)
    else:
        yield mask.source


def _is_level(leaf: Bits | HalfPlane) -> bool:
    """Whether it keeps or hides every tile whole."""
    return isinstance(leaf, HalfPlane) and leaf.varies is Varies.NOT and leaf.is_exact == 1
