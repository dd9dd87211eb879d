"""Give the graph's values places in GM, and turn its ops into stages that read and write them.

Index maps become strides, elementwise ops are inlined into the stage that needs them, and an update writes in place
where the old value has no later reader.

    y = exp(x)                          stage [n]: out[i + :] = exp(x[:])
    out1 = update(out, y, at i)    =>

This file goes through the nodes. `buffers` keeps track of where their values are, and makes the copies.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilefwk.dtypes import CachePolicy, TileOpFormat, uint8
from tilefwk.ir import graph as g
from tilefwk.ir import schedule as s
from tilefwk.ir.common import Require
from tilefwk.ir.graph import Tiling, Value, ops
from tilefwk.ir.remarks import Reason
from tilefwk.ir.schedule import rename_buffers
from tilefwk.ir.tile import Assign, Print
from tilefwk.ir.traversal import renamed
from tilefwk.passes.schedule.bufferize.buffers import Buffers, sliced_extents
from tilefwk.passes.schedule.bufferize.indexing import inputs_of, places_to_add_to
from tilefwk.passes.schedule.bufferize.inlining import is_read_in_place, shared_values
from tilefwk.passes.schedule.bufferize.matmuls import lower_block_scaled_matmul, lower_matmul
from tilefwk.passes.schedule.bufferize.regions import RegionState
from tilefwk.passes.schedule.halos import has_taps
from tilefwk.passes.schedule.sources import NeedsCopy, Packed, Recipe, Source, View, inline
from tilefwk.symbolic import (
    Symbol,
    less,
    less_equal,
    negate,
    product,
    symbols_in,
)
from tilefwk.target import Target

_MAX_RECIPE = 128  # Longer chains are cut, to be joined again stage by stage, which keeps the work linear.
_CHEAP_GENERATOR = 24  # A recipe of this many ops that reads no memory is computed again wherever it is needed.


def bufferize(graph: g.Graph, target: Target) -> s.Schedule:
    bufferizer = _Bufferizer(graph, target)
    prefetches = tuple(
        s.Prefetch(s.Access(buffer.name, uint8, 0, (1,)), buffer.type.nbytes)
        for buffer in graph.signature.arguments
        if buffer.policy is CachePolicy.PREFETCH
    )
    steps = prefetches + bufferizer.run()
    temporaries, remarks = bufferizer.buffers.temporaries, tuple(bufferizer.buffers.remarks)
    return s.Schedule(target, graph.signature, temporaries, steps, choices=graph.choices, remarks=remarks)


class _Bufferizer:
    def __init__(self, graph: g.Graph, target: Target) -> None:
        self.graph, self.target = graph, target
        self.buffers = Buffers(graph)
        self.regions, self.uses = self.buffers.regions, self.buffers.uses
        self.products: set[Value] = set()  # What the cube has written, and so already rounded.
        self.layouts: dict[Value, Callable[[], View]] = {}  # For what keeps a convolution's order of axes,
        self.pooled: set[Value] = set()  # as far as these, which are stored and then transposed.

    @property
    def frame(self) -> RegionState:
        return self.regions.innermost

    def run(self) -> s.Steps:
        buffers = self.buffers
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
            source = buffers.source(value)
            is_result = name not in signature.written
            if (
                is_result
                and isinstance(source, View)
                and source.is_whole
                and source.access.buffer in buffers.temporaries
            ):
                promoted[source.access.buffer] = name
                del buffers.temporaries[source.access.buffer]
            else:
                copies.append((homes[name], value))
        buffers.settle(copies)
        buffers.remarks = [replace(each, buffer=promoted.get(each.buffer, each.buffer)) for each in buffers.remarks]
        return rename_buffers(tuple(self.frame.steps), promoted)

    def _convert(self, region: g.Region) -> None:
        shared = shared_values(region, self.uses)
        self.frame.slices = sliced_extents(region, self.buffers.known_at_entry)
        for self.frame.position, node in enumerate(region.nodes):
            self.buffers.location = node.location
            self.buffers.tiling = node.tiling if isinstance(node, g.Apply) else Tiling()
            if isinstance(node, g.Apply):
                self.regions.bind(node.output, self._apply(node, node.output in shared))
            elif isinstance(node, g.Loop):
                self._loop(node)
            elif isinstance(node, g.Branch):
                self._branch(node)
            elif isinstance(node, g.Invoke):
                from tilefwk.passes.schedule.bufferize.invokes import lower_invoke

                lower_invoke(self.buffers, node)
            elif isinstance(node, g.ReadScalar):
                element = self.buffers.view(node.source).element(node.index)
                self.frame.steps.append(s.Fetch(node.symbol, element, node.location, node.if_finite))
            elif isinstance(node, g.Let):
                self.frame.steps.append(Assign(node.symbol, node.value, node.location))
                self.buffers.definitions[node.symbol] = node.value
            elif isinstance(node, Require):
                self.frame.steps.append(node)
                self.frame.facts = self.frame.facts.assume(node.condition)
            else:
                assert isinstance(node, g.Show)  # Calls have been inlined.
                view = self.buffers.view(node.source)
                view = view if view.is_whole else self.buffers.copy(node.source)
                self.frame.steps.append(Print(node.label, view.access.buffer, node.source.type, node.location))
        self.frame.position = len(region.nodes)

    # Ops

    def _apply(self, node: g.Apply, is_shared: bool) -> Source | Packed:
        buffers = self.buffers
        op = node.op
        if isinstance(op, ops.Empty):
            buffers.unwritten.add(node.output)
            return buffers.allocate(node.output.type)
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
            self.products.add(node.output)
            return lower_matmul(buffers, op, node)
        if isinstance(op, ops.BlockScaledMatmul):
            self.products.add(node.output)
            return lower_block_scaled_matmul(buffers, node)
        is_for_the_cube = isinstance(op, ops.Bitcast) and op.dtype.is_storage and is_shared
        if is_for_the_cube and isinstance(held := buffers.source(node.inputs[0]), View):  # Its bytes need no copy.
            return replace(held, access=replace(held.access, dtype=node.output.dtype), is_whole=False)
        if isinstance(op, ops.Convolve):
            from tilefwk.passes.schedule.convolution import lower_convolution

            nodes, sources = self.frame.region.nodes[self.frame.position :], [*map(buffers.source, node.inputs)]
            add = self.frame.steps.append
            view, layouts, pooled = lower_convolution(nodes, sources, buffers.allocate, buffers.write, add)
            self.layouts |= layouts
            self.pooled.update(pooled)
            return view
        if isinstance(op, ops.Scan | ops.Sort | ops.Argsort):
            return self.frame.sources.get(node.output) or self._in_order(node)
        if isinstance(op, ops.Pad):
            return self._pad(op, node)
        recipe = Recipe(node, inputs_of(node, buffers.source, buffers.copy))
        if isinstance(op, ops.Cast) and node.inputs[0] in self.products and node.inputs[0].dtype is op.dtype:
            return recipe.inputs[0]
        is_cheap = recipe.is_widened_view if recipe.buffers else len(recipe.parts) <= _CHEAP_GENERATOR
        if len(recipe.parts) <= _MAX_RECIPE and (is_cheap or not is_shared) and node.output not in self.pooled:
            return recipe
        buffers.write(view := self._allocate(node.output), recipe)
        return self._for_its_users(node.output, view)

    def _allocate(self, value: Value) -> View:
        return self.layouts[value]() if value in self.layouts else self.buffers.allocate(value.type)

    def _for_its_users(self, value: Value, view: View) -> View:
        if value not in self.pooled:
            return view
        self.buffers.write(dense := self.buffers.allocate(value.type), view)
        return dense

    def _index_map(self, op: ops.IndexMap, node: g.Apply) -> Source | Packed:
        source, shape = self.regions.lookup(node.inputs[0]), node.output.shape
        if node.inputs[0] in self.products:
            self.products.add(node.output)
        if isinstance(source, Packed):
            return source.through(op, shape, self.buffers.location)
        moved: Source | None = source.through(op, shape) if isinstance(source, View) else Recipe(node, (source,))
        if isinstance(moved, Recipe) and (len(moved.parts) > _MAX_RECIPE or not _can_inline(moved)):
            moved = None
        if moved is None:
            why = Reason.NO_STRIDES if isinstance(op, ops.Reshape) else None
            moved = self.buffers.copy(node.inputs[0], why).through(op, shape)
        assert moved is not None
        return moved

    def _pad(self, op: ops.Pad, node: g.Apply) -> Source:
        """Work that takes its taps reads it in place. What needs it in memory anyway gets it written over a fill."""
        frame, (value,) = self.frame, node.inputs
        if op.value is None or is_read_in_place(node.output, frame.region.nodes[frame.position + 1 :]):
            view = self.buffers.view(value)
            return Recipe(node, (self.buffers.copy(value) if view.repeats else view,))
        view = self.buffers.allocate(node.output.type)
        self.buffers.write(view, Recipe(replace(node, op=ops.Full(value.dtype, view.shape, op.value)), ()))
        self.buffers.write(view.part(op.before, value.shape), self.buffers.source(value))
        return view

    def _repack(self, value: Value, result: Value) -> View:
        dtype, shape = result.dtype, result.shape
        view = self.buffers.view(value).repacked(dtype, shape) or self.buffers.copy(value).repacked(dtype, shape)
        assert view is not None
        return view

    def _unpack(self, op: ops.Unpack, node: g.Apply) -> Recipe:
        """A recipe, so that only vector stages read the widened copy. They can often do without it."""
        (value,), out = node.inputs, self.buffers.allocate(node.output.type)
        flat = ops.Reshape((product(value.shape),))
        source = self.buffers.view(value).through(flat, flat.shape)
        if source is None or source.access.strides != (1,):
            source = self.buffers.copy(value).through(flat, flat.shape)
        assert source is not None
        whole = replace(out.access, strides=(1,))
        self.frame.steps.append(
            s.UnpackStage(op.dtype, product(out.shape), source.access, whole, location=self.buffers.location)
        )
        return Recipe(replace(node, op=ops.Cast(node.output.dtype)), (out,))

    def _update(self, op: ops.Update, base: Value, piece: Value) -> View:
        source = self.buffers.source(piece)
        view = self.buffers.claim(base) or self.buffers.copy(base, self.buffers.why_not_in_place(base))
        window = view.through(op.window(piece.shape), piece.shape)
        assert window is not None
        self.buffers.write(window, source)
        return view

    def _add_atomically(self, base: Value, addends: Value, *indices: Value) -> View:
        buffers = self.buffers
        claimed = buffers.claim(base)
        view = claimed if claimed and 0 not in claimed.access.strides else buffers.copy(base)
        places = places_to_add_to(view, indices, buffers.source, buffers.copy, buffers.location)
        buffers.write(places, buffers.source(addends))
        return view

    def _reduce(self, op: ops.Reduce, node: g.Apply) -> View:
        buffers = self.buffers
        (value,), view, terms = node.inputs, self._allocate(node.output), s.Terms()
        source = buffers.source(value)
        term = inline(buffers.copy(value) if _is_stencil(source) else source, terms)
        term = terms.add(s.ReduceTerm(op.kind, (term,), value.dtype, buffers.location))
        strides = tuple(0 if axis in op.axes else stride for axis, stride in enumerate(view.access.strides))
        store = s.Store(replace(view.access, strides=strides), term, buffers.location)
        stage = s.VectorStage(value.shape, frozenset(op.axes), tuple(terms.items), (store,), buffers.tiling)
        buffers.emit(stage.squeezed())
        return self._for_its_users(node.output, view)

    def _in_order(self, node: g.Apply) -> View:
        """A sort may give the values of later nodes too."""
        from tilefwk.passes.schedule import ordering

        buffers = self.buffers
        frame, sources = self.frame, [*map(buffers.source, node.inputs)]
        in_loop = any(each.repeats for each in self.regions.open)
        out = ordering.StepWriter(
            self.target, buffers.names, frame.facts, buffers.allocate, buffers.largest, node, frame.steps, in_loop
        )
        views = ordering.lower(out, frame.region.nodes[frame.position :], sources, buffers.copy)
        for value, view in views.items():
            self.regions.bind(value, view)
        return views[node.output]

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
                pairs[k] = pairs[k][0], (staging := renamed(pairs[k][0], self.buffers.names.fresh("next")))
                self.frame.steps.append(Assign(staging, value, self.buffers.location))
        self.frame.steps.extend(Assign(variable, value, self.buffers.location) for variable, value in pairs)

    def _loop(self, loop: g.Loop) -> None:
        homes: dict[int, View] = {}
        read_inside = set(self.uses.inside(loop))
        for k, value in enumerate(loop.initial):
            if isinstance(value, Value):
                source = self.buffers.source(value)
                taken = {home.access.buffer for home in homes.values()}
                may_stay = isinstance(source, View) and source.access.buffer not in taken
                may_stay = may_stay and self.buffers.in_place.is_worth_staying(source)
                claimed = self.buffers.claim(value, read_inside) if may_stay else None
                homes[k] = claimed or self.buffers.copy(value)
        self._assign(loop.carries, loop.initial)

        facts = self.frame.facts.assume(less_equal(loop.start, loop.index), less(loop.index, loop.stop))
        body = RegionState(loop.body, self.uses.last(loop.body), facts, repeats=True)
        older = len(self.buffers.temporaries)
        with self.regions.inside(body):
            for k, home in homes.items():
                self.regions.bind(g.as_value(loop.carries[k]), home)
            self._convert(loop.body)
            self.buffers.settle([(home, g.as_value(loop.body.results[k])) for k, home in homes.items()])
            self._assign(loop.carries, loop.body.results)
        self.frame.steps.append(
            s.LoopStep(
                loop.index,
                loop.start,
                loop.stop,
                loop.step,
                tuple(body.steps),
                carried=tuple(carry for carry in loop.carries if isinstance(carry, Symbol)),
                private=tuple(self.buffers.temporaries)[older:],
                parallel=loop.parallel,
                unroll=loop.unroll,
                location=loop.location,
                condition=loop.condition,
                remarks=loop.remarks,
                proved=loop.proved,
            )
        )
        self._assign(loop.outputs, loop.carries)
        for k, home in homes.items():
            self.regions.bind(g.as_value(loop.outputs[k]), home)

    def _branch(self, branch: g.Branch) -> None:
        buffers = self.buffers
        arms = list(zip(g.regions_of(branch), (branch.condition, negate(branch.condition)), strict=True))
        frames = [
            RegionState(region, self.uses.last(region), self.frame.facts.assume(condition))
            for region, condition in arms
        ]
        older = buffers.writable()
        results: list[dict[int, Source]] = []
        for (region, _), frame in zip(arms, frames, strict=True):
            with self.regions.inside(frame):
                self._convert(region)
                results.append({k: buffers.source(v) for k, v in enumerate(region.results) if isinstance(v, Value)})

        buffers.location = branch.location
        homes: dict[int, View] = {}
        for k in results[0]:
            output = g.as_value(branch.outputs[k])
            taken = {home.access.buffer for home in homes.values()}
            kept = (arm[k] for arm in results if buffers.in_place.can_stay(arm[k], output, older - taken))
            home = next(kept, None)
            homes[k] = home if isinstance(home, View) else buffers.allocate(output.type)
        for (region, _), frame in zip(arms, frames, strict=True):
            with self.regions.inside(frame):
                buffers.settle([(home, g.as_value(region.results[k])) for k, home in homes.items()])
                self._assign(branch.outputs, region.results)
        then, otherwise = (tuple(frame.steps) for frame in frames)
        self.frame.steps.append(s.BranchStep(branch.condition, then, otherwise, branch.location))
        for k, home in homes.items():
            self.regions.bind(g.as_value(branch.outputs[k]), home)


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
