"""Where each value is while a graph is bufferized: temporaries, copies into them, and writes in place."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from tilefwk.errors import CapacityError, Location
from tilefwk.ir import graph as g
from tilefwk.ir import schedule as s
from tilefwk.ir.common import TensorType
from tilefwk.ir.graph import Tiling, Value, ops
from tilefwk.ir.graph.uses import Uses, scalar_names
from tilefwk.ir.remarks import Reason, Remark
from tilefwk.ir.schedule.access import disjoint
from tilefwk.names import Names
from tilefwk.passes.schedule.bufferize.in_place import InPlace
from tilefwk.passes.schedule.bufferize.regions import OpenRegions, RegionState
from tilefwk.passes.schedule.sources import Packed, Source, View, inline
from tilefwk.symbolic import (
    Expr,
    Facts,
    Formula,
    Symbol,
    bounds,
    maximum,
    minimum,
    product,
    split_linear,
    substitute,
    symbols_in,
)
from tilefwk.target import MIB

_SMALL_TEMPORARY = 4 * MIB  # In a loop, one that is never larger than this gets a fixed size.


class Buffers:
    """The stages that it makes go to the end of the innermost open region."""

    def __init__(self, graph: g.Graph) -> None:
        self.signature = signature = graph.signature
        self.uses = Uses()
        self.names = Names([*(buffer.name for buffer in signature.buffers), *scalar_names(graph)])
        self.known_at_entry = [scalar for scalar in signature.scalars if isinstance(scalar, Symbol)]
        self.temporaries: dict[str, Expr] = {}
        self.definitions: dict[Symbol, Expr] = {}
        self.unwritten: set[Value] = set()
        self.regions = OpenRegions(RegionState(graph.body, self.uses.last(graph.body), Facts()))
        self.in_place = InPlace(self.regions, self.uses, signature.written)
        self.remarks: list[Remark] = []
        # Those of the node that is being converted.
        self.location: Location | None = None
        self.tiling = Tiling()

    @property
    def frame(self) -> RegionState:
        return self.regions.innermost

    def source(self, value: Value) -> Source:
        source = self.regions.lookup(value)
        if isinstance(source, Packed):
            raise source.refusal(self.location)
        return source

    def view(self, value: Value) -> View:
        source = self.source(value)
        return source if isinstance(source, View) else self.copy(value)

    def largest(self, extent: Expr) -> Expr | None:
        """A bound known at the call. However its ends are computed, a slice is no longer than its axis."""
        if symbols_in(extent) <= set(self.known_at_entry):
            return extent
        found = [self.frame.facts.upper_bound(extent, self.known_at_entry)]
        if found == [None] and not self.definitions.keys().isdisjoint(symbols_in(extent)):
            found.append(self.largest(substitute(extent, self.definitions)))
        for part, whole in (pair for frame in self.regions.open for pair in frame.slices.items()):
            scale, rest = (1, 0) if part == extent else split_linear(extent, part)
            if scale != 0 and self.frame.facts.at_most(0, scale):
                found.append(self.largest(scale * whole + rest))
                break
        return minimum(*known) if (known := [bound for bound in found if bound is not None]) else None

    def allocate(self, tensor: TensorType) -> View:
        extents = [self.largest(extent) for extent in tensor.shape]
        if None in extents:
            raise CapacityError(
                f"a temporary of shape {list(tensor.shape)} has no upper bound that is known at the call, "
                "so no workspace can be set aside for it; bound the size, as in min(n, 1024)",
                self.location,
            )
        name = self.names.fresh("tmp")
        size = product(maximum(0, n) for n in extents if n is not None) * tensor.dtype.itemsize
        is_a_tile = len(self.regions.open) > 1 and bounds(size)[1] <= _SMALL_TEMPORARY
        self.temporaries[name] = int(bounds(size)[1]) if is_a_tile else size
        return View.whole(name, tensor.dtype, tensor.shape)

    def copy(self, value: Value, why: Reason | None = None) -> View:
        view = self.allocate(value.type)
        if why:
            self.remarks.append(Remark(why, self.location, (), view.access.buffer))
        if value not in self.unwritten:
            self.write(view, self.source(value))
        return view

    def write(self, destination: View, source: Source) -> None:
        """Emit the stage `destination[...] = source`, through a temporary if it would overwrite what it reads."""
        terms = s.Terms()
        store = s.Store(destination.access, inline(source, terms), self.location)
        stage = s.VectorStage(destination.shape, frozenset(), tuple(terms.items), (store,), self.tiling).squeezed()
        written = stage.stores[0].access
        if stage.terms == (s.Load(written),):
            return
        if all(read == written or disjoint(read, written, self.frame.facts) for read in stage.reads):
            self.emit(stage)
            return
        staging = self.allocate(TensorType(written.dtype, destination.shape))
        self.write(staging, source)
        self.write(destination, staging)

    def emit(self, stage: s.VectorStage) -> None:
        if all(extent != 0 or axis in stage.inner for axis, extent in enumerate(stage.extents)):
            self.frame.steps.append(replace(stage, location=self.location))

    # Writing in place

    def claim(self, value: Value, also_live: Collection[Value] = ()) -> View | None:
        """The place of `value`, made safe to overwrite by copying out what else needs it; None if it cannot be."""
        view = self.source(value)
        if not isinstance(view, View) or view.access.buffer not in self.writable():
            return None
        readers = self.in_place.readers_to_rescue(value, view, also_live)
        if readers is None:
            return None
        for reader in readers:
            self.regions.bind(reader, self.copy(reader))
        self.in_place.hand_over(view.access.buffer, value, readers)
        return view

    def writable(self) -> set[str]:
        return {*self.temporaries, *self.signature.written}

    def why_not_in_place(self, value: Value) -> Reason | None:
        """A value that is not in memory yet has to be written out anyway."""
        return Reason.STILL_NEEDED if isinstance(self.source(value), View) else None

    def settle(self, copies: Sequence[tuple[View, Value]]) -> None:
        """Write each value to its home, all as if at once."""
        pending = [(home, self.source(value), value.type) for home, value in copies if value not in self.unwritten]
        pending = [copy for copy in pending if copy[0] != copy[1]]
        while pending:
            needed = [(k, buffer) for k, (_, source, _) in enumerate(pending) for buffer in source.buffers]
            for k, (home, source, _) in enumerate(pending):
                if not any(other != k and buffer == home.access.buffer for other, buffer in needed):
                    self.write(home, source)
                    del pending[k]
                    break
            else:  # A cycle, as in a swap.
                k = next(k for k, buffer in needed if any(buffer == home.access.buffer for home, _, _ in pending))
                home, source, tensor = pending[k]
                pending[k] = home, (staging := self.allocate(tensor)), tensor
                self.write(staging, source)


def sliced_extents(region: g.Region, known: Collection[Symbol]) -> dict[Formula, Expr]:
    """The extents that depend on more than `known`, and on more than their axes do, so that bounding them ends."""
    return {
        part: whole
        for node in region.nodes
        if isinstance(node, g.Apply) and isinstance(node.op, ops.Slice)
        for part, whole in zip(node.op.extents, node.inputs[0].shape, strict=True)
        if isinstance(part, Formula) and symbols_in(whole).difference(known) < symbols_in(part).difference(known)
    }
