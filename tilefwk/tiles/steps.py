"""From the graph of an explicit kernel to steps of the schedule, in which each instruction is a stage by itself.

Both kinds of core still share one sequence here, which is what the kernel means.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import field, replace

from tilefwk.dtypes import TileOpFormat
from tilefwk.errors import Location, UnsupportedError
from tilefwk.frozen import frozen
from tilefwk.ir import graph as g
from tilefwk.ir import schedule as s
from tilefwk.ir.common import Require, TensorType
from tilefwk.ir.graph import Tiling, Value, ops
from tilefwk.ir.tile import Assign, Body, If, Instruction, Layout, Operand, Tile, Window, walk
from tilefwk.ir.tile.instructions import effects_of, record_for
from tilefwk.ir.traversal import renamed
from tilefwk.passes.schedule.sources import Packed, View
from tilefwk.passes.sync.handoff import Agent
from tilefwk.symbolic import Expr, Symbol, any_of, less_equal, not_equal
from tilefwk.target import Core, Space, block_elements, square_fractal
from tilefwk.target.isa.record import Role
from tilefwk.tiles.recording import Delay, Issue, Recording, chip

_NOT_HERE = (
    "an explicit kernel has only instructions, views and integers; do other work on tensors, and on floats that are "
    "read from them, in a jit kernel, and call this one from there"
)


@frozen
class Issued(s.Stage):
    """One of the author's instructions, with what the compiler adds for its tails."""

    statements: Body = ()
    core: Core = Core.VECTOR
    loaded: tuple[s.Access, ...] = ()
    stored: tuple[s.Access, ...] = ()
    tiling: Tiling = Tiling()
    location: Location | None = field(default=None, compare=False)

    kind = "instruction"

    @property
    def reads(self) -> list[s.Access]:
        return list(self.loaded)

    @property
    def writes(self) -> list[s.Access]:
        return list(self.stored)

    @property
    def touched(self) -> dict[str, bool]:
        """Its slots and buffers, and whether it writes each."""
        instructions = (each for each in walk(self.statements) if isinstance(each, Instruction))
        effects = [effect for each in instructions for effect in effects_of(each, chip().arch)]
        written = [*(each.slot for each in effects if each.writes), *(each.buffer for each in self.stored)]
        read = [*(each.slot for each in effects), *(each.buffer for each in self.loaded)]
        return dict.fromkeys(read, False) | dict.fromkeys(written, True)

    def listing(self) -> Iterator[str]:
        return (each.name for each in walk(self.statements) if isinstance(each, Instruction))

    def problems(self) -> Iterator[str]:
        return iter(())


@frozen
class LagPoint(Issued):
    """Where `tiles.lag` was called."""

    trips: int = 0


def touched_in(steps: s.Steps) -> dict[str, bool]:
    """The slots and buffers that some steps touch, and whether they write each."""
    found: dict[str, bool] = {}
    for step in s.walk(steps):
        if isinstance(step, s.Fetch):
            found.setdefault(step.access.buffer, False)
        elif isinstance(step, Issued):
            found |= {name: writes or found.get(name, False) for name, writes in step.touched.items()}
    return found


def agents_using(slot: str, step: s.Step) -> Iterator[Agent]:
    for issued in (each for each in s.walk((step,)) if isinstance(each, Issued)):
        instructions = (each for each in walk(issued.statements) if isinstance(each, Instruction))
        effects = (effect for each in instructions for effect in effects_of(each, chip().arch))
        yield from (Agent(issued.core, effect.pipe) for effect in effects if effect.slot == slot)


class StepMaker:
    def __init__(self, graph: g.Graph, recording: Recording) -> None:
        self.recording = recording
        self.temporaries: dict[str, TensorType] = {}  # What `tw.empty` has made.
        self.places: dict[Value, View | Packed] = {}
        self.read = {node.source for node in g.walk(graph.body) if isinstance(node, g.ReadScalar)}
        self.elements: dict[Value, Symbol] = {}  # Copies of one element, which are read where they are made.
        for buffer in (*graph.signature.arguments, *(each.buffer for each in graph.signature.constants)):
            self._allocate(Value(buffer.name, buffer.type))

    def _allocate(self, value: Value) -> None:
        name, is_packed = value.name, value.type.format is TileOpFormat.NZ
        self.places[value] = Packed.whole(name, value.type) if is_packed else View.whole(name, value.dtype, value.shape)

    def steps(self, region: g.Region, is_nested: bool = False) -> s.Steps:
        return tuple(step for node in region.nodes for step in self._node(node, is_nested))

    def _node(self, node: g.Node, is_nested: bool) -> s.Steps:
        where = node.location
        match node:
            case g.Apply(Issue() as issue):
                return (self._issued(issue, [self._place(each, where) for each in node.inputs[1:]]),)
            case g.Apply(Delay(trips)):
                return (LagPoint(location=where, trips=trips),)
            case g.Apply(ops.Empty()):
                if node.output.name not in self.recording.tiles:
                    if is_nested:
                        message = 'in a loop or a branch, make a tensor with tiles.empty(shape, dtype, "GM")'
                        raise UnsupportedError(message, where)
                    self.temporaries[node.output.name] = node.output.type
                self._allocate(node.output)
                return ()
            case g.Apply(ops.IndexMap() as op) if not isinstance(op, ops.Flip):
                return self._view(op, node)
            case g.ReadScalar(symbol, source, index):
                if source in self.elements:
                    return (Assign(symbol, self.elements[source], where),)
                return (self._fetch(symbol, source, index, where),)
            case g.Let(symbol, value):
                return (Assign(symbol, value, where),)
            case Require():
                return (node,)
            case g.Loop():
                return self._loop(node)
            case g.Branch():
                then, otherwise = (
                    (*self.steps(side, True), *self._assign(node.outputs, side.results, where))
                    for side in g.regions_of(node)
                )
                return (s.BranchStep(node.condition, then, otherwise, where),)
            case g.Invoke():
                raise UnsupportedError(
                    "an explicit kernel is one launch, so it calls no other program; call both from a jit kernel, "
                    "or share their instructions in a plain function",
                    where,
                )
        raise UnsupportedError(_NOT_HERE, where)

    def _place(self, value: Value, where: Location | None) -> View | Packed:
        if value not in self.places:
            raise UnsupportedError("which tensor this is depends on the run; branch around its uses instead", where)
        return self.places[value]

    def _view(self, op: ops.IndexMap, node: g.Apply) -> s.Steps:
        source, output = self._place(node.inputs[0], node.location), node.output
        moved = (
            source.through(op, output.shape, node.location)
            if isinstance(source, Packed)
            else source.through(op, output.shape)
        )
        if moved is None:
            raise UnsupportedError("this reshape needs a copy; reshape the tensor before slicing it", node.location)
        self.places[output] = moved
        if output not in self.read or any(size != 1 for size in output.shape):
            return ()
        element = self.elements[output] = Symbol(self.recording.trace.name("element"), -math.inf)
        return (self._fetch(element, output, (0,) * len(output.shape), node.location),)

    def _fetch(self, variable: Symbol, source: Value, index: tuple[Expr, ...], where: Location | None) -> s.Fetch:
        view = self._place(source, where)
        if isinstance(view, Packed):
            raise view.refusal(where)
        return s.Fetch(variable, view.element(index), where)

    def _assign(self, variables: Sequence[g.Variable], values: Sequence[g.Operand], where: Location | None) -> s.Steps:
        """Set the scalars among `variables`, all as if at once."""
        pairs = [
            (a, b) for a, b in zip(variables, values, strict=True) if isinstance(a, Symbol) and isinstance(b, Expr)
        ]
        staged = [(a, renamed(a, self.recording.trace.name("next")), b) for a, b in pairs]
        return (*(Assign(held, b, where) for _, held, b in staged), *(Assign(a, held, where) for a, held, _ in staged))

    def _loop(self, loop: g.Loop) -> s.Steps:
        where = loop.location
        step = s.LoopStep(
            loop.index,
            loop.start,
            loop.stop,
            loop.step,
            (*self.steps(loop.body, True), *self._assign(loop.carries, loop.body.results, where)),
            carried=tuple(carry for carry in loop.carries if isinstance(carry, Symbol)),
            parallel=loop.parallel,
            unroll=loop.unroll,
            location=where,
            condition=loop.condition,
            independent=loop.index in self.recording.grid,
        )
        return (
            *self._assign(loop.carries, loop.initial, where),
            step,
            *self._assign(loop.outputs, loop.carries, where),
        )

    # Instructions

    def _issued(self, issue: Issue, views: list[View | Packed]) -> Issued:
        instruction, rest = issue.instruction, iter(views)
        accesses: dict[bool, list[s.Access]] = {False: [], True: []}
        operands: list[Operand] = []
        record = record_for(instruction, chip().arch)
        for parameter, operand in zip(record.parameters, instruction.operands, strict=True):
            if isinstance(operand, Window):
                operand, access = _located(operand, next(rest))
                accesses[parameter.role is not Role.READ].append(access)
            operands.append(self._with_room(operand) if isinstance(operand, Tile) else operand)
        instruction = replace(instruction, operands=tuple(operands))
        statements = _when(issue.has_elements, self._with_tails(instruction), (), instruction.location)
        own = (each for each, parameter in zip(operands, record.parameters, strict=True) if not parameter.is_remote)
        core = next(each.space.core for each in own if isinstance(each, Tile))
        return Issued(statements, core, tuple(accesses[False]), tuple(accesses[True]), location=instruction.location)

    def _with_room(self, tile: Tile) -> Tile:
        """A tile in L1 grows to hold the whole capacity of whatever is extracted from its last part."""
        axes = (0, 1) if tile.layout is Layout.NZ else (1, 0)
        rows, cols = (
            max(size, self.recording.reach.get((tile.slot, k), 0)) for size, k in zip(tile.capacity, axes, strict=True)
        )
        tile, declared = replace(tile, capacity=(rows, cols)), self.recording.tiles[tile.slot]
        declared.size = max(declared.size, tile.nbytes)
        return tile

    def _with_tails(self, instruction: Instruction) -> Body:
        """A load of fractals goes row by row if its stride is long, and pads K: junk times zero can be NaN."""
        tile, source, where = instruction.operands[0], instruction.operands[-1], instruction.location
        if not (isinstance(tile, Tile) and isinstance(source, Window) and tile.space is Space.L1):
            return (instruction,)
        loading: Body = (instruction,)
        if instruction.name == "load" and source.layout is not tile.layout:
            is_near = less_equal(source.stride, chip().arch.max_matrix_stride)
            loading = _when(is_near, loading, (replace(instruction, name="load_rows"),), where)
        valid, side = tile.valid if tile.layout is Layout.NZ else tile.valid[::-1], square_fractal(tile.dtype)
        is_ragged = any_of(*(not_equal(valid[axis] % side, 0) for axis in sorted(self.recording.summed[tile.slot])))
        return (*loading, *_when(is_ragged, (Instruction("zero_pad", (tile,), "", where),), (), where))


def _when(condition: Expr, then: Body, otherwise: Body, where: Location | None) -> Body:
    if isinstance(condition, int):
        return then if condition else otherwise
    return (If(condition, then, otherwise, where),)


def _located(window: Window, view: View | Packed) -> tuple[Window, s.Access]:
    if isinstance(view, View):
        return replace(window, buffer=view.access.buffer, offset=view.access.offset), view.access
    matrix, width = view.matrix, block_elements(window.dtype)
    (line, along), access = matrix.origin[::-1] if matrix.transposed else matrix.origin, matrix.access
    stride = access.strides[-1 if matrix.transposed else -2]
    offset = access.offset + along // width * stride + line * width
    layout = Layout.ZN if matrix.transposed else Layout.NZ
    return replace(window, buffer=access.buffer, offset=offset, stride=stride, layout=layout), access
