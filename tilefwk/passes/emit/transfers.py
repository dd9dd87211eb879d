"""Move a vector stage's tiles between GM and UB."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tilefwk.dtypes import uint8
from tilefwk.ir.schedule import Access, Store
from tilefwk.ir.tile import Operand, Tile
from tilefwk.passes.emit.frame import Held, TileFrame
from tilefwk.symbolic import Expr, align_up, ceil_div
from tilefwk.target import BLOCK_BYTES, Space, block_elements, square_fractal


class Transfers:
    """The loads and stores of one block of statements."""

    def __init__(self, frame: TileFrame, packing_order: Tile | None) -> None:
        self.frame, self.packing_order = frame, packing_order
        self.builder, self.axes, self.on_chip = frame.builder, frame.axes, frame.on_chip
        self.loaded: set[str] = set()  # The slots that loads fill.

    def load(self, loads: Mapping[int, Access]) -> dict[int, Held]:
        """Every load comes before any arithmetic, so that one flag hands them all over."""
        fetched = {position: self._fetch(access) for position, access in loads.items()}
        return {
            position: held if loads[position].buffer in self.on_chip else self._upright(held, loads[position])
            for position, held in fetched.items()
        }

    def _is_gapped(self, access: Access) -> bool:
        """Whether neighbours in the tile that holds `access` are not neighbours in GM."""
        down, across = self.axes.steps(access.strides)
        return (across if across != 0 else down) not in (0, 1)

    def _transposed(self, stem: str, like: Tile) -> Tile:
        """A tile for the transpose of `like`, padded as the transposing instruction needs."""
        (rows, cols), side = like.capacity, square_fractal(like.dtype)
        capacity = align_up(cols, side), align_up(rows, side if rows > 1 else block_elements(like.dtype))
        return self.frame.new(stem, like.dtype, capacity, like.valid[::-1])

    def _transfer(self, access: Access, tile: Tile) -> Operand:
        down, across = self.axes.steps(access.strides)
        stride = (across if across != 0 else down) if self._is_gapped(access) else down if across != 0 else 0
        offset = self.frame.position.offset(access.strides)
        return self.builder.window(access, offset, tile.valid, tile.valid[1] if stride == 0 else stride)

    def _fetch(self, access: Access) -> Held:
        if access.buffer in self.on_chip:
            return self.frame.resident(access)
        varies = self.frame.varies_with(access.strides)
        if access.dtype.per_byte > 1:
            return Held(self._fetch_packed(access, *self.frame.geometry(varies)), varies)
        shape = Tile("", Space.UB, access.dtype, *self.frame.geometry(varies))
        stem = access.buffer if access.buffer.isidentifier() else "in"
        tile = (
            self._transposed(f"{stem}_in", shape)
            if self._is_gapped(access)
            else self.frame.fresh(f"{stem}_in", access.dtype, varies).tile
        )
        self.loaded.add(tile.slot)
        self.builder.emit("load", tile, self._transfer(access, tile))
        return Held(tile, varies)

    def _fetch_packed(self, access: Access, capacity: tuple[int, int], valid: tuple[Expr, Expr]) -> Tile:
        """The bytes of elements that share them. `unpack` has seen to it that each row of a tile starts on one."""
        count, (down, _) = access.dtype.per_byte, self.axes.steps(access.strides)
        width, length = align_up(capacity[1] // count, BLOCK_BYTES), ceil_div(valid[1], count)
        tile = self.frame.new("packed_in", uint8, (capacity[0], width), (valid[0], length))
        first = (access.offset + self.frame.position.offset(access.strides)) // count
        stride = length if down == 0 else down // count
        self.loaded.add(tile.slot)
        self.builder.emit(
            "load", tile, self.builder.window(replace(access, dtype=uint8, offset=0), first, tile.valid, stride)
        )
        return tile

    def _upright(self, held: Held, access: Access) -> Held:
        """DMA has no inner stride, so a gapped access was loaded transposed."""
        if not self._is_gapped(access):
            return held
        capacity, valid = self.frame.geometry(held.varies)
        padded = self.frame.new("transposed", access.dtype, (held.tile.capacity[1], capacity[1]), valid)
        self.builder.emit("transpose", padded, held.tile)
        return Held(replace(padded, capacity=capacity), held.varies)

    def store(self, stores: Sequence[Store], value_of: Callable[[Store], Held]) -> None:
        """Everything is made ready first: one store may overwrite what another is a copy of."""
        ready = [(store, self._outgoing(store.access, value_of(store))) for store in stores]
        for store, tile in sorted(ready, key=lambda pair: pair[0].access.buffer not in self.on_chip):
            self.builder.location = store.location or self.frame.stage.location
            if store.access.buffer not in self.on_chip:
                self.builder.emit("store", self._transfer(store.access, tile), tile)
            elif tile != (home := self.frame.resident(store.access).tile):
                self.builder.emit("move", home, tile)

    def _outgoing(self, access: Access, held: Held) -> Tile:
        tile = replace(held.tile, dtype=access.dtype)
        if access.buffer in self.on_chip:
            if all(tile.slot != slot for name, (slot, _) in self.on_chip.items() if name != access.buffer):
                return tile
        elif (order := self.packing_order) and self.axes.packs(access):
            packed = self.frame.new("packed", tile.dtype, order.capacity, (1, tile.valid[0] * tile.valid[1]))
            self.builder.emit("gather", packed, tile, replace(order, valid=packed.valid))
            return packed
        elif self._is_gapped(access):
            self.builder.emit("transpose", transposed := self._transposed("transposed", tile), tile)
            return transposed
        elif tile.slot in self.frame.own and (tile.slot not in self.loaded or self._is_plain_copy):
            return tile
        copy = self.frame.fresh("out", access.dtype, held.varies).tile
        self.builder.emit("move", copy, tile)
        return copy

    @property
    def _is_plain_copy(self) -> bool:
        """Whether the stage's tiles go from load to store without the vector pipe."""
        accesses = (*self.frame.stage.reads, *self.frame.stage.writes)
        return len(self.frame.stage.terms) == len(self.frame.stage.reads) and not any(
            self._is_gapped(access)
            or access.buffer in self.on_chip
            or self.frame.varies_with(access.strides) != self.frame.full
            for access in accesses
        )
