"""On-chip buffers as bytes, and steps as NumPy calls on them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from tilefwk.dtypes import Array
from tilefwk.ir.tile import Layout
from tilefwk.sim.geometry import Placement
from tilefwk.sim.steps import Memo, OperandUse, Step
from tilefwk.target import Space, Target
from tilefwk.target.isa import meanings
from tilefwk.target.isa.record import Role

# Runs a step. One with a window takes the GM buffer's bytes and the window's offset in them; others take nothing.
Action: TypeAlias = Callable[..., object]


_CUBE_SPACES = Space.L0A, Space.L0B, Space.L0C


@dataclass(eq=False, slots=True)
class _Unpacked:
    """A tile of fractals, and a place for the same blocks in row-major order."""

    blocks: Array
    plain: Array
    start: int
    end: int
    held: bool = False  # Its bytes are in `plain`, and those in `blocks` are stale.


class _Mirror:
    """A write-back cache of one memory's tiles as plain matrices, each at its own address. Those held never overlap.

    Reordering fractals takes longer than multiplying them, and a tile in L0 is nearly always used as it was written.
    """

    def __init__(self, memory: Array) -> None:
        self.bytes = np.empty_like(memory)
        self._memory = memory
        self._tiles: dict[object, _Unpacked] = {}
        self._held: list[_Unpacked] = []

    def tile(self, placement: Placement) -> _Unpacked:
        start, (shape, block, strides) = placement.start, placement.blocks()
        if (key := (start, shape, block, strides)) not in self._tiles:
            size = block.itemsize + sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True))
            views = _blocks(placement)(self._memory, start), np.ndarray(shape, block, self.bytes, start)
            self._tiles[key] = _Unpacked(*views, start, start + size)
        return self._tiles[key]

    def hold(self, tile: _Unpacked, *, reads: bool) -> None:
        for other in self._held:
            if other.start < tile.end and tile.start < other.end:
                other.blocks[...], other.held = other.plain, False
        if reads:
            tile.plain[...] = tile.blocks
        tile.held = True
        self._held = [*(other for other in self._held if other.held), tile]


class Chip:
    """The buffers of one block. Blocks run in turn, so they all use the same."""

    def __init__(self, target: Target, fill: int, *, mirrors: bool = False) -> None:
        """With `mirrors`, only actions may look at the cube's own memories."""
        self.memories: Memo[tuple[int, Space | None], Array] = Memo(
            lambda key: np.full(target.memory(key[1] or Space.UB).size, fill, np.uint8)
        )
        self._mirrored = _CUBE_SPACES if mirrors else ()
        self._mirrors = Memo[tuple[int, Space | None], _Mirror](lambda key: _Mirror(self.memories[key]))
        # Other fractal operands pass through these, one for each position, to be seen as plain matrices.
        largest = max(memory.size for memory in target.memories)
        self._stages: Memo[int, Array] = Memo(lambda _: np.empty(largest, np.uint8))

    def memory(self, tile: OperandUse) -> Array:
        return self.memories[tile.owner, tile.space]

    def matrix(self, tile: OperandUse) -> Array:
        """A view of a tile that is not in fractals."""
        return _plain(tile.placement)(self.memory(tile), tile.placement.start)

    def action(self, step: Step) -> Action:
        """The step's meaning, bound to its operands."""
        uses = []
        for access in step.arguments:
            if isinstance(access, OperandUse) and (mirror := self._mirror(access)):
                uses.append((mirror, mirror.tile(access.placement), _keeps_bytes(access)))
        return partial(_mirrored, uses, self._bind(step)) if uses else self._bind(step)

    def _mirror(self, tile: OperandUse) -> _Mirror | None:
        return self._mirrors[tile.owner, tile.space] if tile.space in self._mirrored else None

    def _tile_blocks(self, tile: OperandUse) -> Array:
        if mirror := self._mirror(tile):
            return mirror.tile(tile.placement).plain
        return _blocks(tile.placement)(self.memory(tile), tile.placement.start)

    def _bind(self, step: Step) -> Action:
        assert step.meaning
        arguments = list(step.arguments)
        if step.meaning is meanings.copy and _same_blocks(arguments[0].placement, arguments[1].placement):
            return self._block_copy(*arguments)
        before: list[tuple[Array, Array]] = []
        after: list[tuple[Array, Array]] = []
        window = None
        for position, access in enumerate(arguments):
            if not isinstance(access, OperandUse):
                continue
            placement = access.placement
            if access.space is None:
                window = position, self._window_reader(placement, position)
            elif mirror := self._mirror(access):
                arguments[position] = _unpacked(placement, mirror.bytes, placement.start)
            elif placement.layout is Layout.ND:
                arguments[position] = self.matrix(access)
            else:
                arguments[position], staged = self._stage(placement, position)
                blocks = self._tile_blocks(access)
                if _keeps_bytes(access):
                    before.append((staged, blocks))
                if access.role is not Role.READ:
                    after.append((blocks, staged))
        call = step.meaning if window else partial(step.meaning, *arguments)
        if before or after:
            call = partial(_staged, before, call, after)
        if window is None:
            return call
        position, matrix = window
        left, right = arguments[:position], arguments[position + 1 :]
        return lambda memory, offset: call(*left, matrix(memory, offset), *right)

    def _stage(self, placement: Placement, position: int) -> tuple[Array, Array]:
        """A plain matrix, and the same bytes in the shape of the placement's blocks."""
        shape, block, _ = placement.blocks()
        stage = self._stages[position]
        return _unpacked(placement, stage, 0), np.ndarray(shape, block, stage)

    def _window_reader(self, placement: Placement, position: int) -> Callable[[Array, int], Array]:
        if placement.layout is Layout.ND:
            return _plain(placement)
        (matrix, staged), blocks = self._stage(placement, position), _blocks(placement)

        def unpack(memory: Array, offset: int) -> Array:  # No instruction writes fractals to GM.
            staged[...] = blocks(memory, offset)
            return matrix

        return unpack

    def _block_copy(self, destination: OperandUse, source: OperandUse) -> Action:
        """Changing layout only reorders whole blocks, which needs no plain matrix in between."""
        into = self._tile_blocks(destination)
        if source.space is None:
            blocks = _blocks(source.placement)
            return lambda memory, offset: into.__setitem__(..., blocks(memory, offset).reshape(into.shape))
        return partial(into.__setitem__, ..., self._tile_blocks(source).reshape(into.shape))


def _keeps_bytes(tile: OperandUse) -> bool:
    """Whether what the tile's blocks held before matters: it is read, or is left in their padding."""
    placement = tile.placement
    return tile.role is not Role.WRITE or placement.padded != (placement.rows, placement.cols)


def _unpacked(placement: Placement, memory: Array, offset: int) -> Array:
    matrix: Array = np.ndarray(placement.padded, placement.dtype.numpy, memory, offset)
    matrix = matrix[: placement.rows, : placement.cols]
    return matrix.T if placement.transposed else matrix


def _plain(placement: Placement) -> Callable[[Array, int], Array]:
    dtype, strides = placement.dtype.numpy, (placement.pitch, placement.dtype.itemsize)
    shape, strides = placement.shape, strides[::-1] if placement.transposed else strides
    return lambda memory, offset: np.ndarray(shape, dtype, memory, offset, strides)


def _blocks(placement: Placement) -> Callable[[Array, int], Array]:
    shape, block, strides = placement.blocks()
    return lambda memory, offset: np.ndarray(shape, block, memory, offset, strides)


def _same_blocks(destination: Placement, source: Placement) -> bool:
    return (
        destination.layout is not Layout.ND
        and destination.padded == (destination.rows, destination.cols) == (source.rows, source.cols)
        and (destination.dtype, destination.transposed) == (source.dtype, source.transposed)
    )


def _mirrored(uses: list[tuple[_Mirror, _Unpacked, bool]], call: Action, *arguments: object) -> None:
    for mirror, tile, reads in uses:
        if not tile.held:
            mirror.hold(tile, reads=reads)
    call(*arguments)


def _staged(
    before: list[tuple[Array, Array]], call: Action, after: list[tuple[Array, Array]], *arguments: object
) -> None:
    for destination, source in before:
        destination[...] = source
    call(*arguments)
    for destination, source in after:
        destination[...] = source
