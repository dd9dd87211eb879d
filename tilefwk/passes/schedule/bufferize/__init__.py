"""Give the graph's values places in GM, and turn its ops into stages that read and write them.

Index maps become strides, elementwise ops are inlined into the stage that needs them, and an update writes in place
where the old value has no later reader.

    y = exp(x)                          stage [n]: out[i + :] = exp(x[:])
    out1 = update(out, y, at i)    =>
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from tilefwk.dtypes import CachePolicy, TileOpFormat, float16, int8, uint8
from tilefwk.errors import CapacityError, Location, UnsupportedError
from tilefwk.ir import graph as g
from tilefwk.ir import schedule as s
from tilefwk.ir.common import Require, TensorType
from tilefwk.ir.graph import Tiling, Value, ops
from tilefwk.ir.graph.uses import Uses, scalar_names
from tilefwk.ir.remarks import Reason, Remark
from tilefwk.ir.schedule import rename_buffers
from tilefwk.ir.schedule.access import disjoint
from tilefwk.ir.tile import Assign, Print, TileProgram
from tilefwk.ir.tile.linking import takes_offset
from tilefwk.ir.traversal import renamed
from tilefwk.names import Names
from tilefwk.passes.schedule.bufferize.in_place import InPlace
from tilefwk.passes.schedule.bufferize.indexing import inputs_of, places_to_add_to
from tilefwk.passes.schedule.bufferize.inlining import is_read_in_place, shared_values
from tilefwk.passes.schedule.bufferize.regions import OpenRegions, RegionState
from tilefwk.passes.schedule.halos import has_taps
from tilefwk.passes.schedule.sources import NeedsCopy, Packed, Recipe, Source, View, inline, lies_in_columns
from tilefwk.symbolic import (
    Expr,
    Facts,
    Formula,
    Symbol,
    bounds,
    divides,
    less,
    less_equal,
    maximum,
    minimum,
    negate,
    product,
    split_linear,
    substitute,
    symbols_in,
)
from tilefwk.target import MIB, SCALES_PER_FRACTAL, Target

_MAX_RECIPE = 128  # Longer chains are cut, to be joined again stage by stage, which keeps the work linear.
_SMALL_TEMPORARY = 4 * MIB  # In a loop, one that is never larger than this gets a fixed size.
_CHEAP_GENERATOR = 24  # A recipe of this many ops that reads no memory is computed again wherever it is needed.


def bufferize(graph: g.Graph, target: Target) -> s.Schedule:
    bufferizer = _Bufferizer(graph, target)
    prefetches = tuple(
        s.Prefetch(s.Access(buffer.name, uint8, 0, (1,)), buffer.type.nbytes)
        for buffer in graph.signature.arguments
        if buffer.policy is CachePolicy.PREFETCH
    )
    steps = prefetches + bufferizer.run()
    remarks = tuple(bufferizer.remarks)
    return s.Schedule(target, graph.signature, bufferizer.temporaries, steps, choices=graph.choices, remarks=remarks)


class _Bufferizer:
    def __init__(self, graph: g.Graph, target: Target) -> None:
        self.graph, self.target = graph, target
        signature = graph.signature
        self.uses = Uses()
        self.names = Names([*(buffer.name for buffer in signature.buffers), *scalar_names(graph)])
        self.known_at_entry = [scalar for scalar in signature.scalars if isinstance(scalar, Symbol)]
        self.temporaries: dict[str, Expr] = {}
        self.definitions: dict[Symbol, Expr] = {}
        self.unwritten: set[Value] = set()
        self.products: set[Value] = set()  # What the cube has written, and so already rounded.
        self.pools: dict[Value, Callable[[Source], View]] = {}  # Of convolutions, which say how to store them.
        self.regions = OpenRegions(RegionState(graph.body, self.uses.last(graph.body), Facts()))
        self.in_place = InPlace(self.regions, self.uses, signature.written)
        self.location: Location | None = None
        self.tiling = Tiling()
        self.remarks: list[Remark] = []

    @property
    def frame(self) -> RegionState:
        return self.regions.innermost

    def run(self) -> s.Steps:
        signature = self.graph.signature
        homes = {
            buffer.name: View.whole(buffer.name, buffer.type.dtype, buffer.type.shape) for buffer in signature.buffers
        }
        for buffer in (*signature.arguments, *(constant.buffer for constant in signature.constants)):
            is_packed = buffer.type.format is TileOpFormat.NZ
            place = Packed.whole(buffer.name, buffer.type) if is_packed else homes[buffer.name]
            self.regions.bind(Value(buffer.name, buffer.type), place)
        self._convert(self.graph.body)

        promoted: dict[str, str] = {}  # A temporary that ends up holding a result is that result from the start.
        copies = []
        names = [*(result.name for result in signature.results), *signature.written]
        for name, value in zip(names, self.graph.body.results, strict=True):
            assert isinstance(value, Value)
            source = self._source(value)
            is_result = name not in signature.written
            if is_result and isinstance(source, View) and source.is_whole and source.access.buffer in self.temporaries:
                promoted[source.access.buffer] = name
                del self.temporaries[source.access.buffer]
            else:
                copies.append((homes[name], value))
        self._settle(copies)
        self.remarks = [replace(each, buffer=promoted.get(each.buffer, each.buffer)) for each in self.remarks]
        return rename_buffers(tuple(self.frame.steps), promoted)

    def _convert(self, region: g.Region) -> None:
        shared = shared_values(region, self.uses)
        self.frame.slices = _sliced_extents(region, self.known_at_entry)
        for self.frame.position, node in enumerate(region.nodes):
            self.location = node.location
            self.tiling = node.tiling if isinstance(node, g.Apply) else Tiling()
            if isinstance(node, g.Apply):
                self.regions.bind(node.output, self._apply(node, node.output in shared))
            elif isinstance(node, g.Loop):
                self._loop(node)
            elif isinstance(node, g.Branch):
                self._branch(node)
            elif isinstance(node, g.Invoke):
                self._invoke(node)
            elif isinstance(node, g.ReadScalar):
                rank = len(node.index)
                element = self._view(node.source).through(ops.Slice(node.index, (1,) * rank, (1,) * rank), (1,) * rank)
                assert element is not None
                self.frame.steps.append(s.Fetch(node.symbol, replace(element.access, strides=()), node.location))
            elif isinstance(node, g.Let):
                self.frame.steps.append(Assign(node.symbol, node.value, node.location))
                self.definitions[node.symbol] = node.value
            elif isinstance(node, Require):
                self.frame.steps.append(node)
                self.frame.facts = self.frame.facts.assume(node.condition)
            else:
                assert isinstance(node, g.Show)  # Calls have been inlined.
                view = self._view(node.source)
                view = view if view.is_whole else self._copy(node.source)
                self.frame.steps.append(Print(node.label, view.access.buffer, node.source.type, node.location))
        self.frame.position = len(region.nodes)

    # Values and their places

    def _source(self, value: Value) -> Source:
        source = self.regions.lookup(value)
        if isinstance(source, Packed):
            raise source.refusal(self.location)
        return source

    def _view(self, value: Value) -> View:
        source = self._source(value)
        return source if isinstance(source, View) else self._copy(value)

    def _largest(self, extent: Expr) -> Expr | None:
        """A bound known at the call. However its ends are computed, a slice is no longer than its axis."""
        if symbols_in(extent) <= set(self.known_at_entry):
            return extent
        found = [self.frame.facts.upper_bound(extent, self.known_at_entry)]
        if found == [None] and not self.definitions.keys().isdisjoint(symbols_in(extent)):
            found.append(self._largest(substitute(extent, self.definitions)))
        for part, whole in (pair for frame in self.regions.open for pair in frame.slices.items()):
            scale, rest = (1, 0) if part == extent else split_linear(extent, part)
            if scale != 0 and self.frame.facts.at_most(0, scale):
                found.append(self._largest(scale * whole + rest))
                break
        return minimum(*known) if (known := [bound for bound in found if bound is not None]) else None

    def _allocate(self, tensor: TensorType) -> View:
        extents = [self._largest(extent) for extent in tensor.shape]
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

    def _copy(self, value: Value, why: Reason | None = None) -> View:
        view = self._allocate(value.type)
        if why:
            self.remarks.append(Remark(why, self.location, (), view.access.buffer))
        if value not in self.unwritten:
            self._write(view, self._source(value))
        return view

    def _write(self, destination: View, source: Source) -> None:
        """Emit the stage `destination[...] = source`, through a temporary if it would overwrite what it reads."""
        terms = s.Terms()
        store = s.Store(destination.access, inline(source, terms), self.location)
        stage = s.VectorStage(destination.shape, frozenset(), tuple(terms.items), (store,), self.tiling).squeezed()
        written = stage.stores[0].access
        if stage.terms == (s.Load(written),):
            return
        if all(read == written or disjoint(read, written, self.frame.facts) for read in stage.reads):
            self._emit(stage)
            return
        staging = self._allocate(TensorType(written.dtype, destination.shape))
        self._write(staging, source)
        self._write(destination, staging)

    def _emit(self, stage: s.VectorStage) -> None:
        if all(extent != 0 or axis in stage.inner for axis, extent in enumerate(stage.extents)):
            self.frame.steps.append(replace(stage, location=self.location))

    # Writing in place

    def _claim(self, value: Value, also_live: Collection[Value] = ()) -> View | None:
        """The place of `value`, made safe to overwrite by copying out what else needs it; None if it cannot be."""
        view = self._source(value)
        if not isinstance(view, View) or view.access.buffer not in self._writable():
            return None
        readers = self.in_place.readers_to_rescue(value, view, also_live)
        if readers is None:
            return None
        for reader in readers:
            self.regions.bind(reader, self._copy(reader))
        self.in_place.hand_over(view.access.buffer, value, readers)
        return view

    def _writable(self) -> set[str]:
        return {*self.temporaries, *self.graph.signature.written}

    def _why_not_in_place(self, value: Value) -> Reason | None:
        """A value that is not in memory yet has to be written out anyway."""
        return Reason.STILL_NEEDED if isinstance(self._source(value), View) else None

    def _settle(self, copies: Sequence[tuple[View, Value]]) -> None:
        """Write each value to its home, all as if at once."""
        pending = [(home, self._source(value), value.type) for home, value in copies if value not in self.unwritten]
        pending = [copy for copy in pending if copy[0] != copy[1]]
        while pending:
            needed = [(k, buffer) for k, (_, source, _) in enumerate(pending) for buffer in source.buffers]
            for k, (home, source, _) in enumerate(pending):
                if not any(other != k and buffer == home.access.buffer for other, buffer in needed):
                    self._write(home, source)
                    del pending[k]
                    break
            else:  # A cycle, as in a swap.
                k = next(k for k, buffer in needed if any(buffer == home.access.buffer for home, _, _ in pending))
                home, source, tensor = pending[k]
                pending[k] = home, (staging := self._allocate(tensor)), tensor
                self._write(staging, source)

    # Ops

    def _apply(self, node: g.Apply, is_shared: bool) -> Source | Packed:
        op = node.op
        if isinstance(op, ops.Empty):
            self.unwritten.add(node.output)
            return self._allocate(node.output.type)
        if isinstance(op, ops.IndexMap) and not isinstance(op, ops.Flip):  # Only a vector stage can read backwards.
            return self._index_map(op, node)
        if isinstance(op, ops.Repack):
            return self._repack(node.inputs[0], node.output)
        if isinstance(op, ops.Unpack):
            return self._unpack(op, node)
        if isinstance(op, ops.Update):
            return self._update(op, *node.inputs)
        if isinstance(op, ops.AtomicAdd):
            return self._add_atomically(*node.inputs)
        if isinstance(op, ops.Reduce):
            return self._reduce(op, node)
        if isinstance(op, ops.Matmul):
            return self._matmul(op, node)
        if isinstance(op, ops.BlockScaledMatmul):
            return self._block_scaled_matmul(node)
        is_for_the_cube = isinstance(op, ops.Bitcast) and op.dtype.is_storage and is_shared
        if is_for_the_cube and isinstance(held := self._source(node.inputs[0]), View):  # Its bytes need no copy.
            return replace(held, access=replace(held.access, dtype=node.output.dtype), is_whole=False)
        if isinstance(op, ops.Convolve):
            from tilefwk.passes.schedule.convolution import lower_convolution

            nodes, sources = self.frame.region.nodes[self.frame.position :], [*map(self._source, node.inputs)]
            view, pools = lower_convolution(nodes, sources, self._allocate, self._write, self.frame.steps.append)
            self.pools |= pools
            return view
        if isinstance(op, ops.Scan | ops.Sort | ops.Argsort):
            return self.frame.sources.get(node.output) or self._in_order(node)
        if isinstance(op, ops.Pad):
            return self._pad(op, node)
        recipe = Recipe(node, inputs_of(node, self._source, self._copy))
        if isinstance(op, ops.Cast) and node.inputs[0] in self.products and node.inputs[0].dtype is op.dtype:
            return recipe.inputs[0]
        if store := self.pools.get(node.output):
            return store(recipe)
        is_cheap = _is_widened_view(recipe) if recipe.buffers else len(recipe.parts) <= _CHEAP_GENERATOR
        if len(recipe.parts) <= _MAX_RECIPE and (is_cheap or not is_shared):
            return recipe
        view = self._allocate(node.output.type)
        self._write(view, recipe)
        return view

    def _index_map(self, op: ops.IndexMap, node: g.Apply) -> Source | Packed:
        source, shape = self.regions.lookup(node.inputs[0]), node.output.shape
        if node.inputs[0] in self.products:
            self.products.add(node.output)
        if isinstance(source, Packed):
            return source.through(op, shape, self.location)
        moved: Source | None = source.through(op, shape) if isinstance(source, View) else Recipe(node, (source,))
        if isinstance(moved, Recipe) and (len(moved.parts) > _MAX_RECIPE or not _can_inline(moved)):
            moved = None
        moved = moved or self._copy(node.inputs[0], Reason.NO_STRIDES if isinstance(op, ops.Reshape) else None).through(
            op, shape
        )
        assert moved is not None
        return moved

    def _pad(self, op: ops.Pad, node: g.Apply) -> Source:
        """Work that takes its taps reads it in place. What needs it in memory anyway gets it written over a fill."""
        frame, (value,) = self.frame, node.inputs
        if op.value is None or is_read_in_place(node.output, frame.region.nodes[frame.position + 1 :]):
            view = self._view(value)
            return Recipe(node, (self._copy(value) if view.repeats else view,))
        view = self._allocate(node.output.type)
        self._write(view, Recipe(replace(node, op=ops.Full(value.dtype, view.shape, op.value)), ()))
        inside = view.through(ops.Slice(op.before, value.shape, (1,) * len(value.shape)), value.shape)
        assert inside is not None
        self._write(inside, self._source(value))
        return view

    def _repack(self, value: Value, result: Value) -> View:
        dtype, shape = result.dtype, result.shape
        view = self._view(value).repacked(dtype, shape) or self._copy(value).repacked(dtype, shape)
        assert view is not None
        return view

    def _unpack(self, op: ops.Unpack, node: g.Apply) -> Recipe:
        """A recipe, so that only vector stages read the widened copy. They can often do without it."""
        (value,), out = node.inputs, self._allocate(node.output.type)
        flat = ops.Reshape((product(value.shape),))
        source = self._view(value).through(flat, flat.shape)
        if source is None or source.access.strides != (1,):
            source = self._copy(value).through(flat, flat.shape)
        assert source is not None
        whole = replace(out.access, strides=(1,))
        self.frame.steps.append(
            s.UnpackStage(op.dtype, product(out.shape), source.access, whole, location=self.location)
        )
        return Recipe(replace(node, op=ops.Cast(node.output.dtype)), (out,))

    def _update(self, op: ops.Update, base: Value, piece: Value) -> View:
        source = self._source(piece)
        view = self._claim(base) or self._copy(base, self._why_not_in_place(base))
        window = view.through(op.window(piece.shape), piece.shape)
        assert window is not None
        self._write(window, source)
        return view

    def _add_atomically(self, base: Value, addends: Value, *indices: Value) -> View:
        claimed = self._claim(base)
        view = claimed if claimed and 0 not in claimed.access.strides else self._copy(base)
        self._write(places_to_add_to(view, indices, self._source, self._copy, self.location), self._source(addends))
        return view

    def _reduce(self, op: ops.Reduce, node: g.Apply) -> View:
        (value,), view, terms = node.inputs, self._allocate(node.output.type), s.Terms()
        source = self._source(value)
        term = inline(self._copy(value) if _is_stencil(source) else source, terms)
        term = terms.add(s.ReduceTerm(op.kind, (term,), value.dtype, self.location))
        strides = tuple(0 if axis in op.axes else stride for axis, stride in enumerate(view.access.strides))
        store = s.Store(replace(view.access, strides=strides), term, self.location)
        self._emit(s.VectorStage(value.shape, frozenset(op.axes), tuple(terms.items), (store,), self.tiling).squeezed())
        return view

    def _in_order(self, node: g.Apply) -> View:
        """A sort may give the values of later nodes too."""
        from tilefwk.passes.schedule import ordering

        frame, sources = self.frame, [*map(self._source, node.inputs)]
        out = ordering.StepWriter(
            self.target, self.names, frame.facts, self._allocate, self._largest, node, frame.steps
        )
        views = ordering.lower(out, frame.region.nodes[frame.position :], sources, self._copy)
        for value, view in views.items():
            self.regions.bind(value, view)
        return views[node.output]

    def _matmul(self, op: ops.Matmul, node: g.Apply) -> View:
        a, b, *bias = node.inputs
        *batch, m, n = node.output.shape
        left, right, row = self._matrix(a), self._matrix(b), self._bias(*bias) if bias else None
        out = self._allocate(node.output.type)
        self.products.add(node.output)
        if 0 not in node.output.shape:
            stage = s.CubeStage(
                tuple(batch), m, n, a.shape[-1], left, right, row, out.access, self.tiling, self.location
            )
            self.frame.steps.append(replace(stage, relu=op.relu, scale=op.scale))
        return out

    def _block_scaled_matmul(self, node: g.Apply) -> View:
        (a, b, a_scales, b_scales), (m, n) = node.inputs, node.output.shape
        left, right = (self._matrix(each).seen_as(each.dtype if each.dtype.is_float else int8) for each in (a, b))
        out = self._allocate(node.output.type)
        self.products.add(node.output)
        if 0 not in node.output.shape:
            stage = s.CubeStage((), m, n, a.shape[-1], left, right, None, out.access, self.tiling, self.location)
            self.frame.steps.append(replace(stage, scales=(self._scales(a_scales, 1), self._scales(b_scales, -1))))
        return out

    def _scales(self, value: Value, order: int) -> s.Access:
        """In lines along K, which the cube loads as aligned pairs. `order` is -1 if those are the columns."""
        source = self._source(value)
        if isinstance(source, View):
            pitch, step = source.access.strides[::order]
            is_aligned = all(divides(SCALES_PER_FRACTAL, each) for each in (source.access.offset, pitch))
            if step == 1 and pitch != 0 and is_aligned:
                return source.access
        lines = self._allocate(TensorType(value.dtype, value.shape[::order]))
        view = lines.through(ops.Permute((0, 1)[::order]), value.shape)
        assert view is not None
        self._write(view, source)
        return view.access

    def _matrix(self, value: Value) -> s.Matrix:
        source = self.regions.lookup(value)
        if isinstance(source, Packed):
            return source.matrix
        if isinstance(source, View):
            view = source
        elif lies_in_columns(source):  # The cube takes either way, so the vector unit need not transpose it.
            *outer, last = range(len(value.shape))
            swap, shape = ops.Permute((*outer[:-1], last, outer[-1])), (*value.shape[:-2], *value.shape[:-3:-1])
            turned = self._allocate(TensorType(value.dtype, shape)).through(swap, value.shape)
            assert turned is not None
            self._write(view := turned, source)
        else:
            view = self._copy(value)
        *batch, down, across = view.access.strides
        rows, cols = value.shape[-2:]
        if (across == 1 or cols == 1) and (down != 0 or rows == 1):
            return s.Matrix(replace(view.access, strides=(*batch, cols if rows == 1 else down, 1)))
        if (down == 1 or rows == 1) and (across != 0 or cols == 1):
            return s.Matrix(replace(view.access, strides=(*batch, 1, rows if cols == 1 else across)), transposed=True)
        return s.Matrix(self._copy(value).access)

    def _bias(self, value: Value) -> s.Access:
        source = self._source(value)
        if isinstance(source, Recipe) and _is_widened_view(source) and source.node.inputs[0].dtype is float16:
            source = source.inputs[0]  # The cube widens a float16 bias as it loads it.
        is_row = isinstance(source, View) and source.access.strides == (1,)
        return (source if isinstance(source, View) and is_row else self._copy(value)).access

    # Other programs

    def _invoke(self, node: g.Invoke) -> None:
        """The callee takes dense buffers, and one that it writes shares no memory with another."""
        program, signature = node.callee.program, node.callee.signature
        assert isinstance(program, TileProgram)
        waiting = {param.name: value for param, value in zip(signature.arguments, node.inputs, strict=True)}
        packed = {param.name for param in signature.arguments if param.type.format is TileOpFormat.NZ}
        places: dict[str, View] = {}
        for name in (*signature.written, *(name for name in waiting if name not in signature.written)):
            value = waiting.pop(name)
            if name in packed:
                places[name] = self._whole_packed(value)
                continue
            source = self._source(value)
            view = source if isinstance(source, View) and source.is_dense else None
            if view and view.access.offset != 0 and not takes_offset(program, name, value.dtype):
                view = None
            if view and name in signature.written:
                view = self._claim(value, waiting.values())
            places[name] = view or self._copy(value)
        for result, output in zip(signature.results, node.outputs, strict=False):
            places[result.name] = self._allocate(output.type)
        passed = (view.access.buffer for view in places.values() if view.access.buffer in self.temporaries)
        self.remarks += (Remark(Reason.CROSSES_CALL, node.location, (), buffer) for buffer in passed)
        given = zip(signature.scalars, node.scalars, strict=True)
        sizes = {name: value for name, value in given if isinstance(name, Symbol) and isinstance(value, Expr)}
        scratch = [self._allocate(TensorType(uint8, (substitute(each.size, sizes),))) for each in program.temporaries]
        views = *(places[buffer.name] for buffer in signature.buffers), *scratch
        self.frame.steps.append(
            s.Linked(node.callee, tuple(view.access for view in views), node.scalars, node.location)
        )
        finals = *(result.name for result in signature.results), *signature.written
        for name, output in zip(finals, node.outputs, strict=True):
            self.regions.bind(output, places[name])

    def _whole_packed(self, value: Value) -> View:
        """A part would have its neighbours where the callee counts on padding."""
        for buffer in self.graph.signature.buffers:
            if buffer.type == value.type and self.regions.lookup(value) == Packed.whole(buffer.name, buffer.type):
                return View.whole(buffer.name, value.dtype, value.type.stored_shape)
        raise UnsupportedError("a program takes an NZ argument or constant whole, and not a view of one", self.location)

    # Control flow

    def _assign(self, variables: Sequence[g.Variable], values: Sequence[g.Operand]) -> None:
        """Set the scalars among `variables`, all as if at once."""
        pairs = [
            (variable, value)
            for variable, value in zip(variables, values, strict=True)
            if isinstance(variable, Symbol) and not isinstance(value, Value) and variable != value
        ]
        for k, (_, value) in enumerate(pairs):
            if symbols_in(value) & {variable for variable, _ in pairs[:k]}:
                pairs[k] = pairs[k][0], (staging := renamed(pairs[k][0], self.names.fresh("next")))
                self.frame.steps.append(Assign(staging, value, self.location))
        self.frame.steps.extend(Assign(variable, value, self.location) for variable, value in pairs)

    def _loop(self, loop: g.Loop) -> None:
        homes: dict[int, View] = {}
        read_inside = set(self.uses.inside(loop))
        for k, value in enumerate(loop.initial):
            if isinstance(value, Value):
                source = self._source(value)
                taken = {home.access.buffer for home in homes.values()}
                may_stay = isinstance(source, View) and source.access.buffer not in taken
                homes[k] = (
                    self._claim(value, read_inside) if may_stay and self.in_place.is_worth_staying(source) else None
                ) or self._copy(value)
        self._assign(loop.carries, loop.initial)

        facts = self.frame.facts.assume(less_equal(loop.start, loop.index), less(loop.index, loop.stop))
        body, older = RegionState(loop.body, self.uses.last(loop.body), facts, repeats=True), len(self.temporaries)
        with self.regions.inside(body):
            for k, home in homes.items():
                self.regions.bind(g.as_value(loop.carries[k]), home)
            self._convert(loop.body)
            self._settle([(home, g.as_value(loop.body.results[k])) for k, home in homes.items()])
            self._assign(loop.carries, loop.body.results)
        self.frame.steps.append(
            s.LoopStep(
                loop.index,
                loop.start,
                loop.stop,
                loop.step,
                tuple(body.steps),
                carried=tuple(carry for carry in loop.carries if isinstance(carry, Symbol)),
                private=tuple(self.temporaries)[older:],
                parallel=loop.parallel,
                unroll=loop.unroll,
                location=loop.location,
                condition=loop.condition,
                remarks=loop.remarks,
            )
        )
        self._assign(loop.outputs, loop.carries)
        for k, home in homes.items():
            self.regions.bind(g.as_value(loop.outputs[k]), home)

    def _branch(self, branch: g.Branch) -> None:
        arms = list(zip(g.regions_of(branch), (branch.condition, negate(branch.condition)), strict=True))
        frames = [
            RegionState(region, self.uses.last(region), self.frame.facts.assume(condition))
            for region, condition in arms
        ]
        older = self._writable()
        results: list[dict[int, Source]] = []
        for (region, _), frame in zip(arms, frames, strict=True):
            with self.regions.inside(frame):
                self._convert(region)
                results.append({k: self._source(v) for k, v in enumerate(region.results) if isinstance(v, Value)})

        self.location = branch.location
        homes: dict[int, View] = {}
        for k in results[0]:
            output = g.as_value(branch.outputs[k])
            taken = {home.access.buffer for home in homes.values()}
            kept = (arm[k] for arm in results if self.in_place.can_stay(arm[k], output, older - taken))
            home = next(kept, None)
            homes[k] = home if isinstance(home, View) else self._allocate(output.type)
        for (region, _), frame in zip(arms, frames, strict=True):
            with self.regions.inside(frame):
                self._settle([(home, g.as_value(region.results[k])) for k, home in homes.items()])
                self._assign(branch.outputs, region.results)
        then, otherwise = (tuple(frame.steps) for frame in frames)
        self.frame.steps.append(s.BranchStep(branch.condition, then, otherwise, branch.location))
        for k, home in homes.items():
            self.regions.bind(g.as_value(branch.outputs[k]), home)


def _sliced_extents(region: g.Region, known: Collection[Symbol]) -> dict[Formula, Expr]:
    """The extents that depend on more than `known`, and on more than their axes do, so that bounding them ends."""
    return {
        part: whole
        for node in region.nodes
        if isinstance(node, g.Apply) and isinstance(node.op, ops.Slice)
        for part, whole in zip(node.op.extents, node.inputs[0].shape, strict=True)
        if isinstance(part, Formula) and symbols_in(whole).difference(known) < symbols_in(part).difference(known)
    }


def _is_widened_view(recipe: Recipe) -> bool:
    """Such a cast is better repeated than stored: its input is the smaller read."""
    node = recipe.node
    is_wider = isinstance(node.op, ops.Cast) and node.output.dtype.itemsize > node.inputs[0].dtype.itemsize
    return is_wider and isinstance(recipe.inputs[0], View)


def _is_stencil(source: Source) -> bool:
    inline(source, terms := s.Terms())
    return has_taps(s.VectorStage(source.shape, frozenset(), tuple(terms.items), ()).squeezed())


def _can_inline(recipe: Recipe) -> bool:
    if isinstance(recipe.node.op, ops.Reshape) or recipe.is_padded or recipe.is_gathered:
        try:
            inline(recipe, s.Terms())
        except NeedsCopy:
            return False
    return True
