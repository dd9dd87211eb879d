"""Move a vector stage's tiles between GM and UB."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tilefwk.dtypes import float16, uint8
from tilefwk.ir.schedule import Access, Store
from tilefwk.ir.schedule.runs import DenseRun
from tilefwk.ir.tile import Tile
from tilefwk.numerics import Rounding
from tilefwk.passes.emit.frame import Held, TileFrame, Varies
from tilefwk.passes.emit.transfers.lines import each_transfer
from tilefwk.passes.emit.transfers.orders import Orders
from tilefwk.symbolic import Expr, align_up, bounds, ceil_div
from tilefwk.target import BLOCK_BYTES, Layout, Space, block_elements, square_fractal


class Transfers:
    """The loads and stores of one block of statements."""

    def __init__(self, frame: TileFrame, orders: Orders) -> None:
        self.frame, self.orders = frame, orders
        self.builder, self.axes, self.on_chip = frame.builder, frame.axes, frame.on_chip
        self.loaded: set[str] = set()  # The slots that loads fill.

    def load(self, loads: Mapping[int, Access]) -> dict[int, Held]:
        """Every load comes before any arithmetic, so that one flag hands them all over."""
        runs = {access: run for run in self.axes.loads_and_stores[0] for access in run.accesses}
        fetched = {run: self._fetch(run) for run in dict.fromkeys(map(runs.__getitem__, loads.values()))}
        return {
            position: self._upright(fetched[runs[access]], runs[access], access.shift_from(runs[access].first) or 0)
            for position, access in loads.items()
        }

    def _is_gapped(self, run: DenseRun) -> bool:
        """Whether neighbours in the tile that holds `run` are not neighbours in GM."""
        down, across = self.axes.steps(run.strides)
        return (across if across != 0 else down) not in (0, 1)

    def _transposed(self, stem: str, like: Tile) -> Tile:
        """A tile for the transpose of `like`, padded as the transposing instruction needs."""
        (rows, cols), side = like.capacity, square_fractal(like.dtype)
        capacity = align_up(cols, side), align_up(rows, side if rows > 1 else block_elements(like.dtype))
        return self.frame.new(stem, like.dtype, capacity, like.valid[::-1])

    def _fetch(self, run: DenseRun) -> Held:
        access, frame = run.first, self.frame
        if access.buffer in self.on_chip:
            return frame.resident(access)
        varies = frame.varies_with(run.strides)
        capacity, valid = frame.geometry(varies)
        if access.dtype.per_byte > 1:
            return Held(self._fetch_packed(access, capacity, valid), varies)
        stem = f"{access.buffer if access.buffer.isidentifier() else 'in'}_in"
        if access.span != 0:
            longest = align_up(int(bounds(access.span)[1]), block_elements(access.dtype))
            slot = self.builder.slot(stem, Space.UB, longest * access.dtype.itemsize, copies=1)
            tile = Tile(slot, Space.UB, access.dtype, (1, longest), (1, access.span))
        elif self._is_gapped(run):
            tile = self._transposed(stem, Tile("", Space.UB, access.dtype, capacity, valid))
        else:
            tile = frame.new(
                stem, access.dtype, (capacity[0], capacity[1] * run.width), (valid[0], run.length(valid[1]))
            )
        self.loaded.add(tile.slot)
        with each_transfer(frame, run, tile) as (part, window):
            self.builder.emit("load" if part is tile else "load_row", part, window)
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

    def _upright(self, held: Held, run: DenseRun, phase: int) -> Held:
        """DMA has no inner stride, so an access with gaps was loaded with them, or else transposed."""
        if run.step != 1:
            return Held(self._picked(held.tile, run.step, phase), held.varies)
        if not self._is_gapped(run):
            return held
        capacity, valid = self.frame.geometry(held.varies)
        padded = self.frame.new("transposed", held.tile.dtype, (held.tile.capacity[1], capacity[1]), valid)
        self.builder.emit("transpose", padded, held.tile)
        return Held(replace(padded, capacity=capacity), held.varies)

    def _picked(self, dense: Tile, step: int, phase: int) -> Tile:
        frame, mode = self.frame, Rounding.RINT.value
        if dense.dtype.itemsize > 1:
            return self.orders.picked(frame, dense, step, phase, frame.geometry(Varies.ACROSS)[1][1])
        # No instruction gathers bytes, and float16 holds them all.
        self.builder.emit("convert", wide := frame.new("cast", float16, dense.capacity, dense.valid), dense, mode=mode)
        wide = self._picked(wide, step, phase)
        self.builder.emit("convert", tile := frame.new("cast", dense.dtype, wide.capacity, wide.valid), wide, mode=mode)
        return tile

    def store(self, stores: Sequence[Store], value_of: Callable[[Store], Held]) -> None:
        """Everything is made ready first: one store may overwrite what another is a copy of."""
        given = {store.access: store for store in stores}
        runs = (run for run in self.axes.loads_and_stores[1] if run.first in given)
        ready = [(run, self._outgoing(run, [value_of(given[access]) for access in run.accesses])) for run in runs]
        for run, tile in sorted(ready, key=lambda pair: pair[0].first.buffer not in self.on_chip):
            access = run.first
            self.builder.location = given[access].location or self.frame.stage.location
            if home := self.builder.placed(access, tile.valid):
                self.builder.emit("insert", self._part_of(home, tile), tile)
            elif access.buffer not in self.on_chip:
                with each_transfer(self.frame, run, tile) as (part, window):
                    self.builder.emit("store_add" if access.adds else "store", window, part)
            elif tile != (home := self.frame.resident(access).tile):
                self.builder.emit("move", home, tile)

    def _part_of(self, matrix: Tile, tile: Tile) -> Tile:
        """Where this tile lies in a matrix of fractals."""
        (height, width), lanes = matrix.capacity, block_elements(tile.dtype)
        corner = self.frame.position.offset((lanes, height)) * tile.dtype.itemsize
        return replace(matrix, capacity=(height, min(width, tile.capacity[1])), offset=matrix.offset + corner)

    def _outgoing(self, run: DenseRun, values: Sequence[Held]) -> Tile:
        access, tiles = run.first, [replace(held.tile, dtype=run.first.dtype) for held in values]
        if run.step != 1:
            return self._interleaved(run, tiles)
        (tile,) = tiles
        if access.buffer in self.builder.places:
            # The blocks of a row go to a strip each. An odd number of rows apart, those are in different banks.
            capacity = tile.capacity[0] | 1, tile.capacity[1]
            fractals = self.builder.tile("fractals", Space.UB, tile.dtype, capacity, tile.valid, Layout.NZ)
            self.builder.emit("to_fractals", fractals, tile)
            return fractals
        if access.buffer in self.on_chip:
            if all(tile.slot != slot for name, (slot, _) in self.on_chip.items() if name != access.buffer):
                return tile
        elif (order := self.orders.packing) and self.axes.packs(access):
            packed = self.frame.new("packed", tile.dtype, order.capacity, (1, tile.valid[0] * tile.valid[1]))
            self.builder.emit("gather", packed, tile, replace(order, valid=packed.valid))
            return packed
        elif self._is_gapped(run):
            self.builder.emit("transpose", transposed := self._transposed("transposed", tile), tile)
            return transposed
        elif tile.slot in self.frame.own and (tile.slot not in self.loaded or self._is_plain_copy):
            return tile
        copy = self.frame.fresh("out", access.dtype, values[0].varies).tile
        self.builder.emit("move", copy, tile)
        return copy

    def _interleaved(self, run: DenseRun, tiles: Sequence[Tile]) -> Tile:
        """The phases that it does not write are loaded, and put back as they were."""
        phases = dict(zip(run.phases, tiles, strict=True))
        if run.has_gaps:
            old = self._fetch(run).tile
            phases |= {phase: self._picked(old, run.step, phase) for phase in range(run.step) if phase not in phases}
        return self.orders.interleaved(self.frame, [phases[at] for at in sorted(phases)], run.length(tiles[0].valid[1]))

    @property
    def _is_plain_copy(self) -> bool:
        """Whether the stage's tiles go from load to store without the vector pipe."""
        return len(self.frame.stage.terms) == len(self.frame.stage.loads) and not any(
            self._is_gapped(run)
            or run.step != 1
            or run.first.buffer in self.on_chip
            or run.first.buffer in self.builder.places
            or self.frame.varies_with(run.strides) != self.frame.full
            for run in self.axes.runs
        )
