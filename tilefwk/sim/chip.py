"""On-chip buffers as bytes, and steps as NumPy calls on them."""

from __future__ import annotations

from collections.abc import Callable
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


class Chip:
    """The buffers of one block. Blocks run in turn, so they all use the same."""

    def __init__(self, target: Target, fill: int) -> None:
        self.memories: Memo[tuple[int, Space | None], Array] = Memo(
            lambda key: np.full(target.memory(key[1] or Space.UB).size, fill, np.uint8)
        )
        # Fractal operands pass through these, one for each position, to be seen as plain matrices.
        largest = max(memory.size for memory in target.memories)
        self._stages: Memo[int, Array] = Memo(lambda _: np.empty(largest, np.uint8))

    def memory(self, step: Step, tile: OperandUse) -> Array:
        return self.memories[step.processor.subblock, tile.space]

    def matrix(self, step: Step, tile: OperandUse) -> Array:
        """A view of a tile that is not in fractals."""
        return _plain(tile.placement)(self.memory(step, tile), tile.placement.start)

    def action(self, step: Step) -> Action:
        """The step's meaning, bound to its operands."""
        assert step.meaning
        arguments = list(step.arguments)
        if step.meaning is meanings.copy and _same_blocks(arguments[0].placement, arguments[1].placement):
            return self._block_copy(step, *arguments)
        before: list[tuple[Array, Array]] = []
        after: list[tuple[Array, Array]] = []
        window = None
        for position, access in enumerate(arguments):
            if not isinstance(access, OperandUse):
                continue
            placement = access.placement
            if access.space is None:
                window = position, self._window_reader(placement, position)
            elif placement.layout is Layout.ND:
                arguments[position] = self.matrix(step, access)
            else:
                arguments[position], staged = self._stage(placement, position)
                blocks = _blocks(placement)(self.memory(step, access), placement.start)
                if access.role is not Role.WRITE or placement.padded != (placement.rows, placement.cols):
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
        matrix: Array = np.ndarray(placement.padded, placement.dtype.numpy, stage)[: placement.rows, : placement.cols]
        return matrix.T if placement.transposed else matrix, np.ndarray(shape, block, stage)

    def _window_reader(self, placement: Placement, position: int) -> Callable[[Array, int], Array]:
        if placement.layout is Layout.ND:
            return _plain(placement)
        (matrix, staged), blocks = self._stage(placement, position), _blocks(placement)

        def unpack(memory: Array, offset: int) -> Array:  # No instruction writes fractals to GM.
            staged[...] = blocks(memory, offset)
            return matrix

        return unpack

    def _block_copy(self, step: Step, destination: OperandUse, source: OperandUse) -> Action:
        """Changing layout only reorders whole blocks, which needs no plain matrix in between."""
        into = _blocks(destination.placement)(self.memory(step, destination), destination.placement.start)
        blocks = _blocks(source.placement)
        if source.space is None:
            return lambda memory, offset: into.__setitem__(..., blocks(memory, offset))
        return partial(
            into.__setitem__, ..., blocks(self.memory(step, source), source.placement.start).reshape(into.shape)
        )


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


def _staged(
    before: list[tuple[Array, Array]], call: Action, after: list[tuple[Array, Array]], *arguments: object
) -> None:
    for destination, source in before:
        destination[...] = source
    call(*arguments)
    for destination, source in after:
        destination[...] = source
