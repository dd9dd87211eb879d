"""Finds results that depend on bytes that nothing has written.

Every byte has a shadow. A pure move runs on the shadows too, so junk may be carried around freely; it is a fault to
compute with it, or to leave it in a buffer that the caller gets.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tilefwk.dtypes import Array
from tilefwk.errors import HazardError, Location
from tilefwk.ir.common import Signature
from tilefwk.ir.tile import Read
from tilefwk.sim.checks.regions import ByteRegion, Regions
from tilefwk.sim.chip import Action, Chip
from tilefwk.sim.steps import Memo, OperandUse, Step
from tilefwk.sim.walk import Block, BufferRanges, Launched, Transfer
from tilefwk.target import Space
from tilefwk.target.isa.record import Role

UNWRITTEN = 1  # So that a shadow reads as booleans, and the zeros that a move pads with count as written.


class Shadows:
    """Which bytes of GM are unwritten. A buffer with no shadow is written throughout."""

    def __init__(self, signature: Signature, extents: BufferRanges) -> None:
        self._signature, self._extents = signature, extents
        self._fresh = {*extents.temporaries, *(result.name for result in signature.results)}  # Nothing is written.
        self._shadows: dict[str, Array] = {}
        self._stores: dict[str, Step] = {}  # For each buffer, the last store of junk or else the first store.
        self._evicted: dict[str, str] = {}

    def begin(self, launch: Launched) -> None:
        starts, sizes, used = self._extents.temporaries, self._extents.sizes, set(launch.buffers.values())
        for name in launch.written & starts.keys():
            for other in sorted({*used, *self._stores}):
                if other == name or other not in starts:
                    continue
                if max(starts[name], starts[other]) >= min(starts[name] + sizes[name], starts[other] + sizes[other]):
                    continue
                if other in used:
                    raise HazardError(
                        f"temporaries '{name}' and '{other}' share workspace bytes from "
                        f"{max(starts[name], starts[other])}, and kernel '{launch.statement.kernel}' uses both",
                        launch.statement.location,
                    )
                self._fresh.add(other)
                self._shadows.pop(other, None)
                self._evicted[other] = name
                del self._stores[other]

    def end(self, launch: Launched) -> None:
        for name in launch.written & self._shadows.keys():
            if not self._shadows[name].any():
                del self._shadows[name]

    def of(self, buffer: str) -> Array:
        if buffer not in self._shadows:
            self._shadows[buffer] = np.full(self._extents.sizes[buffer], buffer in self._fresh, np.bool_)
            self._fresh.discard(buffer)
        return self._shadows[buffer]

    def _views(self, window: OperandUse, buffer: str, offset: int) -> list[Array]:
        if buffer in self._shadows or buffer in self._fresh:
            return window.placement.bytes_in(self.of(buffer), offset)
        return []

    def is_written(self, window: OperandUse, buffer: str, offset: int) -> bool:
        return not any(view.any() for view in self._views(window, buffer, offset))

    def write(self, step: Step, window: OperandUse, buffer: str, offset: int) -> None:
        self._stores.setdefault(buffer, step)
        for view in self._views(window, buffer, offset):
            view.fill(False)

    def note_junk(self, step: Step, buffer: str) -> None:
        self._stores[buffer] = step

    def why(self, buffer: str) -> str:
        if buffer in self._stores:
            return f"; see {self._stores[buffer]}"
        return f", since '{self._evicted[buffer]}' took over its workspace" if buffer in self._evicted else ""

    def check_read(self, read: Read, window: OperandUse, buffer: str, offset: int) -> None:
        if not self.is_written(window, buffer, offset):
            message = f"scalar read of element {offset // read.dtype.itemsize} of '{buffer}', which is unwritten"
            raise HazardError(message + self.why(buffer), read.location)

    def check_outputs(self, last: Location | None) -> None:
        for buffer in (*self._signature.results, *self._signature.arguments):
            name, size = buffer.name, buffer.type.dtype.itemsize
            if (name in self._shadows or name in self._fresh) and (shadow := self.of(name)).any():
                count, first = int(shadow.reshape(-1, size).any(axis=1).sum()), int(shadow.argmax()) // size
                store = self._stores.get(name)
                raise HazardError(
                    f"{count} of the {shadow.size // size} elements of '{name}', from element {first}, are left "
                    "unwritten or are copied from unwritten memory; write all of a tensor before it is returned",
                    store.location if store else last,
                )


class _Patch(ByteRegion):
    __slots__ = ("origin", "views", "written")

    def __init__(self, access: OperandUse) -> None:
        super().__init__(access)
        self.views: list[Array] = []
        self.written = False  # True only if all of its shadow is known to say so.
        self.origin: tuple[Step, str | None] | None = None  # What last left junk here, and from which GM buffer.


class _Patches:
    """A step's patches, by what it does with them."""

    __slots__ = ("carried", "junk", "needed", "results", "steered")

    def __init__(self, step: Step, patches: list[_Patch]) -> None:
        moves, indices = bool(step.record and step.record.moves_only), step.indices
        sources = [(patch, tile) for patch, tile in zip(patches, step.tiles, strict=True) if tile.role in _SOURCES]
        self.needed = [(patch, tile) for patch, tile in sources if not moves or tile is indices]
        self.carried = [patch for patch, tile in sources if moves and tile is not indices]
        self.results = [patch for patch, tile in zip(patches, step.tiles, strict=True) if tile.role in _RESULTS]
        self.junk = [patch for patch, tile in zip(patches, step.tiles, strict=True) if tile.role is Role.SCRATCH]
        self.steered = indices is not None


_SOURCES = (Role.READ, Role.UPDATE)
_RESULTS = (Role.WRITE, Role.UPDATE)


class ChipShadows:
    """Follows unwritten bytes through the blocks of one run."""

    def __init__(self, chip: Chip, shadows: Shadows) -> None:
        self.looked_at_data = False
        self._chip, self._gm = chip, shadows
        self._moves: Memo[Step, Action] = Memo(chip.action)
        self._regions, self._plans = Regions(_Patch), Memo(self._plan)
        self._patches: list[_Patch] = []

    def new_kernel(self) -> None:
        self._regions, self._patches = Regions(_Patch), []
        self._plans.clear()

    def _plan(self, step: Step) -> _Patches:
        patches = [self._regions.of(tile) for tile in step.tiles]
        for patch, tile in zip(patches, step.tiles, strict=True):
            if not patch.views:
                patch.views = tile.placement.bytes_in(self._chip.memory(tile).view(np.bool_))
                self._patches.append(patch)
        return _Patches(step, patches)

    def repeat(self, transfers: list[Transfer]) -> bool:
        """Do what a block does to GM, given that its steps are known to store no junk unless they load some."""
        for step, buffer, offset, _ in transfers:
            assert step.window
            if step.window.role is Role.WRITE:
                self._gm.write(step, step.window, buffer, offset)
            elif not self._gm.is_written(step.window, buffer, offset):
                return False
        return True

    def follow(self, block: Block, indices: Iterator[Array]) -> bool:
        """Check a block step by step. True if the same steps can be left to `repeat` from now on."""
        for memory in self._chip.memories.values():
            memory.fill(UNWRITTEN)
        for patch in self._patches:
            patch.written, patch.origin = False, None
        transfers, plans, repeatable = iter(block.transfers), self._plans, True
        for step in block.steps:
            if not step.tiles and not step.window:
                continue
            plan = plans[step]
            for patch, tile in plan.needed:
                if not (patch.written or _is_written(patch)):
                    raise self._unwritten(step, patch, tile)
            whole = True
            for patch in plan.carried:
                whole = whole and (patch.written or _is_written(patch))
            if step.window:
                whole = self._transfer(plan, whole, *next(transfers)[:3])
                repeatable = repeatable and whole
            elif plan.steered:
                if (steering := next(indices, None)) is None:
                    return False  # The block was cut short here.
                if not whole:
                    self.looked_at_data, repeatable = True, False
                    self._chip.action(replace(step, arguments=[*step.arguments[:2], steering]))()
                    _spoil(plan.results, _origin(plan.carried[0]))
            elif not whole:
                self._moves[step]()
                _spoil(plan.results, _origin(plan.carried[0]))
            if whole:
                for patch in plan.results:
                    if not patch.written:
                        patch.written = True
                        for view in patch.views:
                            view.fill(False)
            for patch in plan.junk:
                for view in patch.views:
                    view.fill(True)
                _spoil([patch], (step, None))
        return repeatable

    def _transfer(self, plan: _Patches, whole: bool, step: Step, buffer: str, offset: int) -> bool:
        assert step.window
        if isinstance(step.statement, Read):
            self._gm.check_read(step.statement, step.window, buffer, offset)
            return True
        if step.window.role is Role.UPDATE:  # A sum is as unwritten as what it is added to.
            return self._gm.is_written(step.window, buffer, offset)
        if step.window.role is Role.READ:
            if self._gm.is_written(step.window, buffer, offset):
                return True
            _spoil(plan.results, (step, buffer))
        elif whole:
            self._gm.write(step, step.window, buffer, offset)
            return True
        else:
            self._gm.note_junk(step, buffer)
        self._moves[step](self._gm.of(buffer), offset)
        return False

    def _unwritten(self, step: Step, patch: _Patch, tile: OperandUse) -> HazardError:
        count = sum(int(view.sum()) for view in patch.views)
        rows, cols = tile.placement.shape
        message = (
            f"{step.name} reads {rows} x {cols} elements of {tile.space} slot '{tile.name}', "
            f"and {count} of those {tile.placement.nbytes} bytes are unwritten"
        )
        match _origin(patch):
            case (source, str(buffer)):
                message += f": {source} took them from a part of '{buffer}' that is unwritten{self._gm.why(buffer)}"
            case (source, None):
                message += f": {source} left junk there"
        if tile.space in (Space.L0A, Space.L0B):
            message += "; the cube consumes K in whole fractals, so the padding of K must be zeroed"
        return HazardError(message, step.location)


def _is_written(patch: _Patch) -> bool:
    patch.written = not any(view.any() for view in patch.views)
    return patch.written


def _origin(patch: _Patch) -> tuple[Step, str | None] | None:
    return next((other.origin for other in patch.overlaps if other.origin and not other.written), None)


def _spoil(patches: list[_Patch], origin: tuple[Step, str | None] | None) -> None:
    for patch in patches:
        patch.origin = origin
        for other in patch.overlaps:
            other.written = False
