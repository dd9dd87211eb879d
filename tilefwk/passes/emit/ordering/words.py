"""Arithmetic on tiles of 32-bit words, written as expressions."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilefwk.dtypes import DataType, float32, int32
from tilefwk.ir.tile import Tile
from tilefwk.passes.emit.builder import Builder
from tilefwk.symbolic import Expr
from tilefwk.target import Space


def tile_like(builder: Builder, stem: str, like: Tile, dtype: DataType | None = None) -> Tile:
    return builder.tile(stem, Space.UB, dtype or like.dtype, like.capacity, like.valid)


def converted(builder: Builder, tile: Tile, *dtypes: DataType) -> Tile:
    """Through each of `dtypes` in turn."""
    for dtype in dtypes:
        if dtype is not tile.dtype:
            builder.emit("convert", result := tile_like(builder, "cast", tile, dtype), tile, mode="rint")
            tile = result
    return tile


@dataclass(frozen=True)
class Words:
    """Each operator emits one instruction, into a new tile. They work on the words as int32, and wrap around."""

    builder: Builder
    tile: Tile

    def seen_as(self, dtype: DataType) -> Tile:
        return replace(self.tile, dtype=dtype)

    def apply(self, name: str, *others: Words | Expr, dtype: DataType = int32, into: Tile | None = None) -> Words:
        result = Words(self.builder, into or tile_like(self.builder, name, self.tile, dtype))
        operands = [other.seen_as(dtype) if isinstance(other, Words) else other for other in others]
        suffix = "" if all(isinstance(other, Words) for other in others) else "s"
        self.builder.emit(name + suffix, result.seen_as(dtype), self.seen_as(dtype), *operands)
        return result

    def __add__(self, other: Words | Expr) -> Words:
        return self if other == 0 else self.apply("add", other)

    def __sub__(self, other: Words) -> Words:
        return self.apply("sub", other)

    def __mul__(self, other: Words | Expr) -> Words:
        return self.apply("mul", other)

    def __and__(self, other: Words) -> Words:
        return self.apply("and", other)

    def __or__(self, other: Words) -> Words:
        return self.apply("or", other)

    def __invert__(self) -> Words:
        return self.apply("not")

    def __lshift__(self, count: int) -> Words:
        return self.apply("shl", count) if count else self

    def __rshift__(self, count: int) -> Words:
        return self.apply("shr", count) if count else self

    def at_least(self, other: Words | Expr) -> Words:
        return self.apply("max", other)

    def at_most(self, other: Words | Expr) -> Words:
        return self.apply("min", other)

    def float_times(self, other: Words) -> Words:
        return self.apply("mul", other, dtype=float32)

    def copy_to(self, tile: Tile) -> Words:
        """Unlike a move, it writes nothing beyond the valid columns."""
        return self.apply("add", 0, into=tile)
