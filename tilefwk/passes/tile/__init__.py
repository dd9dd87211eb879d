"""Each task becomes a kernel of loop nests over tiles, and the schedule becomes the host program that launches them.

stage [M, N]: y = exp(x)     =>     for tile in range(block, tiles, blocks):
                                        load a, x[...]; exp b, a; store y[...], b
"""

from __future__ import annotations

from tilefwk.frozen import frozen
from tilefwk.ir.tile import Body, For, If, Launch, Print, Read, Statement, Temporary, TileProgram, walk
from tilefwk.passes import stages as s
from tilefwk.passes.tile.forms import Form, forms_of
from tilefwk.passes.tile.kernels import most_blocks
from tilefwk.symbolic import Expr, Symbol, minimum, product, substitute, symbols_in


@frozen
class Tiles:
    """A tile program without addresses or rings, and how many copies each kernel's tiles leave room for."""

    program: TileProgram
    copies: dict[str, int]

    def __str__(self) -> str:
        return str(self.program)


def tile(schedule: s.Schedule) -> Tiles:
    forms = {task.name: forms_of(task, schedule.target) for task in schedule.tasks}
    host = _Host(schedule, forms)
    body = host.convert(schedule.steps)
    used = {name for step in walk(body) if isinstance(step, Launch) for name in step.buffers}
    used |= {step.buffer for step in walk(body) if isinstance(step, Read | Print)}
    temporaries = tuple(Temporary(name, 0, size) for name, size in host.sizes.items() if name in used)
    every = [form.tiled for listed in forms.values() for form in listed]
    program = TileProgram(schedule.target, schedule.signature, 0, temporaries, tuple(t.kernel for t in every), body)
    return Tiles(program, {tiled.kernel.name: tiled.copies for tiled in every})


class _Host:
    def __init__(self, schedule: s.Schedule, forms: dict[str, list[Form]]) -> None:
        self.schedule, self.forms = schedule, forms
        self.tasks = {task.name: task for task in schedule.tasks}
        self.sizes = dict(schedule.temporaries)

    def convert(self, steps: s.Steps) -> Body:
        return tuple(map(self._statement, steps))

    def _statement(self, step: s.Step) -> Statement:
        if isinstance(step, s.Call):
            return self._launch(step)
        if isinstance(step, s.Loop):
            return For(step.index, step.start, step.stop, step.step, self.convert(step.body), 1, step.location)
        if isinstance(step, s.Branch):
            return If(step.condition, self.convert(step.then), self.convert(step.otherwise), step.location)
        if isinstance(step, s.Fetch):
            return Read(step.variable, step.access.buffer, step.access.dtype, step.access.offset, False, step.location)
        assert not isinstance(step, s.VectorStage | s.CubeStage | s.Prefetch | s.Exchange)
        return step

    def _launch(self, call: s.Call) -> Statement:
        task = self.tasks[call.task]
        buffers = dict(zip(task.buffers, call.buffers, strict=True))

        def actual(expr: Expr, form: Form | None = None) -> Expr:
            formals = form.tiled.kernel.scalars if form else task.scalars
            given = (*call.scalars, *map(actual, form.arguments if form else ()))
            pairs = zip(formals, given, strict=True)
            return substitute(
                expr, {a: b for a, b in pairs if isinstance(a, Symbol) and isinstance(b, Expr) and a != b}
            )

        trips, most = actual(product(loop.trips for loop in task.grid)), most_blocks(task, self.schedule.target)
        for entry in task.private:
            # A fixed size is kept for every block, so that the workspace does not depend on the problem's size.
            is_known = symbols_in(trips) <= set(() if isinstance(entry.size, int) else self.schedule.signature.scalars)
            blocks = minimum(most, trips) if is_known else most
            self.sizes[buffers[entry.name]] = actual(entry.pitch) * entry.copies * blocks

        chosen: Body = ()
        for form in reversed(self.forms[call.task]):
            kernel, scalars = form.tiled.kernel, (*call.scalars, *map(actual, form.arguments))
            launch = Launch(
                kernel.name,
                actual(form.tiled.blocks, form),
                tuple(map(buffers.__getitem__, kernel.buffers)),
                scalars,
                call.location,
            )
            chosen = (If(actual(form.condition), (launch,), chosen, call.location),) if chosen else (launch,)
        return chosen[0]
