"""From a traced explicit kernel to a tile program as the `tile` pass would give it: with no rings or addresses yet."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import combinations

from tilefwk.errors import CapacityError, Location, ShapeError, UnsupportedError
from tilefwk.ir import schedule as s
from tilefwk.ir.common import Require
from tilefwk.ir.graph import Graph, as_value
from tilefwk.ir.remarks import Reason, Remark
from tilefwk.ir.tile import (
    Assign,
    Body,
    For,
    If,
    Iteration,
    Kernel,
    Launch,
    Read,
    Slot,
    Statement,
    Temporary,
    TileProgram,
)
from tilefwk.ir.tile.verifier import verify_tiles
from tilefwk.ir.traversal import rewrite
from tilefwk.passes.memory.slots import Overflow, allocate_slots
from tilefwk.passes.schedule.independence import host_parts_in
from tilefwk.passes.sync.pipeline import DEFAULT_COPIES, pipeline
from tilefwk.symbolic import Expr, Formula, Symbol, bounds, minimum, product, replace_parts
from tilefwk.target import Core, Space
from tilefwk.tiles.blocks import divergent_variables, diverges, is_grid, with_one_grid
from tilefwk.tiles.memory import arranged
from tilefwk.tiles.recording import Declaration, Recording, chip
from tilefwk.tiles.steps import Issued, LagPoint, StepMaker, touched_in


def lower_explicit(graph: Graph, recording: Recording, location: Location | None) -> TileProgram:
    """`graph` has the kernel's own signature, but that it does not know yet what is written."""
    signature, trace, maker = graph.signature, recording.trace, StepMaker(graph, recording)
    host, steps = _host_part(maker.steps(graph.body), recording)
    remarks = tuple(_remarks(steps, recording, location))
    steps, trips = with_one_grid(steps, recording.tiles, trace.names)
    written, cores = s.buffers_written_in(steps), _cores(steps, recording)
    steps, tiles = arranged(steps, recording.tiles, cores, trace.names)

    results = {
        as_value(value).name: each.name for value, each in zip(graph.body.results, signature.results, strict=True)
    }
    if len(results) < len(signature.results) or not results.keys() <= maker.temporaries.keys():
        raise UnsupportedError(
            "an explicit kernel returns whole tensors that it has made with tw.empty, each once", location
        )
    most = chip().cube_cores if Core.CUBE in cores else chip().vector_cores
    blocks = minimum(most, trips) if trace.is_known_at_call(trips) else most
    buffers = tuple(name for name in touched_in(steps) if name not in tiles or not tiles[name].space)
    sizes: dict[str, Expr] = {name: tile.size * most for name, tile in tiles.items() if not tile.space}
    for name in (name for name in buffers if name in maker.temporaries and name not in results):
        if not trace.is_known_at_call(size := maker.temporaries[name].nbytes):
            raise ShapeError("the size of a temporary depends on data; bound it, as in min(n, 1024)", location)
        sizes[name] = trace.spelled_out(size)

    shared = tuple(name for name in buffers if name in written and name not in tiles)
    parts = {core: _Emitter(core, steps, written, shared).body(steps) for core in cores}
    slots = tuple(_slot(name, tile, tile.space) for name, tile in tiles.items() if tile.space)
    scalars = (*signature.scalars, *(each.variable for each in host if isinstance(each, Assign)))
    kernel = Kernel(
        signature.name, buffers, scalars, slots, parts.get(Core.CUBE), parts.get(Core.VECTOR), location, DEFAULT_COPIES
    )
    passed = tuple(results.get(name, name) for name in buffers)
    launch = Launch(kernel.name, trace.spelled_out(blocks), passed, scalars, location, remarks)
    signature = replace(signature, written=tuple(each.name for each in signature.arguments if each.name in written))
    temporaries = tuple(Temporary(name, 0, size) for name, size in sizes.items())
    unplaced = replace(kernel, slots=tuple(replace(slot, addresses=()) for slot in slots))
    verify_tiles(program := TileProgram(chip(), signature, 0, temporaries, (unplaced,), (*host, launch)))
    _check_addresses(tiles.values())
    return replace(program, kernels=(_fitted(kernel, tiles),))


def _remarks(steps: s.Steps, recording: Recording, location: Location | None) -> Iterator[Remark]:
    """Here it is the author who has decided."""
    yield Remark(Reason.EXPLICIT, location)
    if grids := [step for step in s.walk(steps) if isinstance(step, s.LoopStep) and is_grid(step)]:
        trips = product(loop.trips for loop in grids)
        yield from (Remark(reason, grids[0].location, (trips,)) for reason in (Reason.GRID, Reason.FEW_TRIPS))
    else:
        yield Remark(Reason.NO_GRID, next((step.location for step in steps if isinstance(step, s.LoopStep)), location))
    for tile in recording.tiles.values():
        if 1 in (tile.copies, len(tile.addresses)):
            yield Remark(Reason.ONE_COPY, tile.location)


def _host_part(steps: s.Steps, recording: Recording) -> tuple[Body, s.Steps]:
    """The host checks the guards that need only sizes, and works out what needs doubles, which the cores lack."""
    trace, host, rest = recording.trace, list[Statement](), list[s.Step]()
    for step in steps:
        if isinstance(step, Require) and trace.is_known_at_call(step.condition, *step.values):
            host.append(rewrite(step, Formula, trace.spelled_out))
        else:
            rest.append(step)
    passed: dict[Formula, Symbol] = {}
    for step in s.walk(tuple(rest)):
        for part in host_parts_in(s.map_bodies(step, lambda _: ())):
            if not trace.is_known_at_call(part):
                raise UnsupportedError("a core has no doubles to work this out with; keep to integers", step.location)
            if part not in passed:
                passed[part] = Symbol(trace.name("worked_out"), *bounds(part))
                trace.definitions[passed[part]] = part
                trace.at_call.add(passed[part])
                host.append(Assign(passed[part], trace.spelled_out(part), step.location))
    if not passed:
        return tuple(host), tuple(rest)
    return tuple(host), rewrite(tuple(rest), Formula, lambda expr: replace_parts(expr, passed))


def _cores(steps: s.Steps, recording: Recording) -> tuple[Core, ...]:
    issued = tuple(
        step for step in s.walk(steps) if isinstance(step, Issued | s.Fetch) and not isinstance(step, LagPoint)
    )
    cores = s.Task("", (), (), (), issued).cores
    if recording.core_asked_at and len(cores) < len(Core):
        raise UnsupportedError(
            "vector_core() is for a kernel that uses both the cube and the vector cores; in any other, a block is one "
            "core, and the grid shares out the work",
            recording.core_asked_at,
        )
    return cores


class _Emitter:
    """Each kind of core gets all the control flow, and its own instructions."""

    def __init__(self, core: Core, steps: s.Steps, written: Collection[str], shared: tuple[str, ...]) -> None:
        self.core, self.written, self.shared = core, written, shared
        self.foreign = divergent_variables(steps) if core is Core.CUBE else set()

    def body(self, steps: s.Steps) -> Body:
        return tuple(each for step in steps if not diverges(step, self.foreign) for each in self._statements(step))

    def _statements(self, step: s.Step) -> Body:
        where = step.location
        match step:
            case Issued():
                return step.statements if step.core is self.core else ()
            case s.CoreSync():
                return (replace(step.sync, location=where),) if step.core is self.core else ()
            case s.Fetch(variable, access):
                return (
                    Read(variable, access.buffer, access.dtype, access.offset, access.buffer in self.written, where),
                )
            case s.Promise(indices):
                return (Iteration(indices, self.shared, where),)
            case s.LoopStep():
                body = self.body(step.body)
                return (For(step.index, step.start, step.stop, step.step, body, step.unroll, where, step.condition),)
            case s.BranchStep(condition):
                then = self.body(step.then)
                return then if condition == 1 else (If(condition, then, self.body(step.otherwise), where),)
        assert isinstance(step, Assign | Require)
        return (step,)


def _slot(name: str, tile: Declaration, space: Space) -> Slot:
    return Slot(name, space, tile.size, tile.addresses, pinned=tile.is_remote, depth=tile.depth, copies=tile.copies)


def _check_addresses(tiles: Collection[Declaration]) -> None:
    places = [(tile, address) for tile in tiles for address in tile.addresses]
    for (first, a), (second, b) in combinations(places, 2):
        if first.space is second.space and a < b + second.size and b < a + first.size:
            message = f"{second.size} bytes at {b} overlap the {first.size} at {a}; use one tile for both, or move one"
            raise UnsupportedError(message, second.location)


def _fitted(kernel: Kernel, tiles: dict[str, Declaration]) -> Kernel:
    """In a space that has no room for two of each tile, the largest go down to one copy first."""
    while True:
        try:
            allocate_slots(pipeline(kernel, chip()), chip())
        except Overflow as overflow:
            ranked = sorted(
                (slot for slot in kernel.slots if slot.space is overflow.space), key=lambda slot: -slot.size
            )
            if all(slot.addresses for slot in ranked):  # Only the target that it is compiled for can tell.
                return kernel
            for slot in ranked:
                if slot.addresses and max(slot.addresses) + slot.size > (room := chip().memory(slot.space).size):
                    message = f"{slot.size} bytes at {max(slot.addresses)} end past the {room} of {slot.space}"
                    raise CapacityError(f"{message}; use a lower address", tiles[slot.name].location) from None
            if (largest := next((slot for slot in ranked if not slot.copies), None)) is None:
                lines = [
                    f"{slot.size} on line {getattr(tiles[slot.name].location, 'line', '?')}" for slot in ranked[:4]
                ]
                message = f"{overflow.message}; the largest take {', '.join(lines)}; use smaller tiles, or fewer copies"
                raise CapacityError(message, tiles[ranked[0].name].location) from None
            slots = (replace(slot, copies=1) if slot is largest else slot for slot in kernel.slots)
            remark = Remark(Reason.NO_ROOM_FOR_COPY, tiles[largest.name].location, (largest.size, largest.space.name))
            kernel = replace(kernel, slots=tuple(slots), remarks=(*kernel.remarks, remark))
        else:
            return kernel
