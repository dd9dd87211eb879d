"""Deciding what may be written in place: a buffer whose old elements no later node reads.

A view or a recipe that is still to be read stands in the way. One smaller than the buffer is *rescued* by a copy.

    row = x[0]                          tmp[:] = x[0]
    x1 = update(x, y, at 0)     =>      x[0] = y
    z = exp(row)                        z[:] = exp(tmp)
"""

from __future__ import annotations

from collections.abc import Collection

from tilefwk.ir import graph as g
from tilefwk.ir.graph import Value, ops
from tilefwk.ir.graph.uses import Uses, operands_of
from tilefwk.passes.schedule.bufferize.regions import OpenRegions
from tilefwk.passes.schedule.sources import Source, View


class InPlace:
    """Its answers hold for the node being converted."""

    def __init__(self, regions: OpenRegions, uses: Uses, written: Collection[str]) -> None:
        self.regions, self.uses, self.written = regions, uses, written

    def readers_to_rescue(self, value: Value, view: View, also_live: Collection[Value]) -> list[Value] | None:
        """What has to be copied before `value` is overwritten at `view`; None if it is `value` that should be."""
        if view.repeats or value in also_live or self._is_live(value):
            return None
        buffer, lookup = view.access.buffer, self.regions.lookup

        def needs_buffer(reader: Value) -> bool:
            return buffer in lookup(reader).buffers if reader in also_live else self._needs(reader, view)

        *outer, innermost = self.regions.open
        if any(needs_buffer(reader) for frame in outer for reader in frame.readers.get(buffer, ())):
            return None
        readers = [reader for reader in innermost.readers[buffer] if needs_buffer(reader)]
        # Rescuing a value as large as the buffer costs as much as leaving the buffer alone.
        if any(isinstance(source := lookup(reader), View) and source.is_whole for reader in readers):
            return None
        return readers

    def hand_over(self, buffer: str, value: Value, rescued: Collection[Value]) -> None:
        """Forget the readers that are done with `buffer`, so that a run of updates takes linear time."""
        readers = self.regions.innermost.readers
        lenders = (reader for reader in readers[buffer] if reader not in rescued and self._is_live(reader))
        readers[buffer] = [*dict.fromkeys(lenders), value]

    def can_stay(self, source: Source, output: Value, writable: Collection[str]) -> bool:
        """Whether a branch's output can live where one arm leaves it, which the other arm must then write."""
        if not (isinstance(source, View) and self.is_worth_staying(source) and source.shape == output.shape):
            return False
        buffer = source.access.buffer
        readers = (reader for frame in self.regions.open for reader in frame.readers.get(buffer, ()))
        return buffer in writable and not any(self._needs(reader, source) for reader in readers)

    def is_worth_staying(self, source: Source) -> bool:
        """A part of a temporary is copied to be dense. A part of an argument would only have to be copied back."""
        if not isinstance(source, View) or source.repeats:
            return False
        return source.is_whole or source.access.buffer in self.written

    def _is_live(self, value: Value) -> bool:
        """Whether `value` may be read after the node being converted."""
        for frame in reversed(self.regions.open):
            if frame.last_use.get(value, -1) > frame.position:
                return True
            if value in frame.sources:
                break
            if frame.repeats and value in frame.last_use:
                return True
        return False

    def _needs(self, reader: Value, view: View) -> bool:
        """Whether a later read of `reader` could see a write to `view`."""
        if not self._is_live(reader) or view.access.buffer not in self.regions.lookup(reader).buffers:
            return False
        return view.is_whole or not self._is_replaced_at(reader, view)

    def _is_replaced_at(self, base: Value, view: View) -> bool:
        """Whether all that is still to be done with `base` is to update just `view`, as a write through a view ends."""
        frame = self.regions.owner(base)
        source, nodes, last = frame.sources[base], frame.region.nodes, frame.last_use[base]
        update = nodes[last] if last < len(nodes) else None
        if not (isinstance(update, g.Apply) and isinstance(update.op, ops.Update) and isinstance(source, View)):
            return False
        (_, piece), before = update.inputs, nodes[max(0, frame.position) : last]
        if piece == base or any(base in (*operands_of(node), *self.uses.inside(node)) for node in before):
            return False
        window = source.through(update.op.window(piece.shape), piece.shape)
        return window is not None and window.elements == view.elements
