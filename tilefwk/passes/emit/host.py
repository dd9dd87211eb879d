"""Each task becomes a kernel of loop nests over tiles, and the schedule becomes the host program that launches them.

stage [M, N]: y = exp(x)     =>     for tile in range(block, tiles, blocks):
                                        load a, x[...]; exp b, a; store y[...], b
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from tilefwk.ir import schedule as s
from tilefwk.ir.common import Require
from tilefwk.ir.remarks import Reason, Remark
from tilefwk.ir.schedule.plans import Plan
from tilefwk.ir.tile import (
    Assign,
    Body,
    For,
    If,
    Launch,
    Print,
    Read,
    Statement,
    Temporary,
    TileProgram,
    map_bodies,
    walk,
)
from tilefwk.ir.traversal import scalars_of, substitute_all
from tilefwk.names import Names
from tilefwk.passes.emit.kernel import emit_kernel
from tilefwk.symbolic import minimum, product, symbols_in

if TYPE_CHECKING:
    from tilefwk.ir.tile.linking import Linker


def tile(schedule: s.Schedule) -> TileProgram:
    """A program that has no rings, addresses or barriers yet."""
    host = _Host(schedule)
    body = host.convert(schedule.steps)
    used = {name for step in walk(body) if isinstance(step, Launch) for name in step.buffers}
    used |= {step.buffer for step in walk(body) if isinstance(step, Read | Print)}
    temporaries = tuple(Temporary(name, 0, size) for name, size in host.sizes.items() if name in used)
    has_callees = any(isinstance(step, s.Linked) for step in s.walk(schedule.steps))
    kernels = (*host.kernels.values(), *(host.linker.kernels.values() if has_callees else ()))
    return TileProgram(schedule.target, schedule.signature, 0, temporaries, kernels, body, schedule.bypasses)


class _Host:
    def __init__(self, schedule: s.Schedule) -> None:
        self.schedule = schedule
        self.tasks = {task.name: task for task in schedule.tasks}
        self.kernels = {task.name: emit_kernel(task, schedule.target) for task in schedule.tasks}
        self.sizes = dict(schedule.temporaries)
        self.remarks = {task.name: tuple(_remarks_of(task)) for task in schedule.tasks}

    @cached_property
    def linker(self) -> Linker:
        from tilefwk.ir.tile.linking import Linker

        signature = self.schedule.signature
        taken = (*signature.buffers, *signature.scalars, *scalars_of(self.schedule.steps))
        return Linker(Names(self.kernels), Names([*self.sizes, *(each.name for each in taken)]))

    def convert(self, steps: s.Steps) -> Body:
        parts = (self._linked(step) if isinstance(step, s.Linked) else (self._statement(step),) for step in steps)
        return tuple(statement for part in parts for statement in part)

    def _linked(self, step: s.Linked) -> Body:
        program = step.callee.program
        assert isinstance(program, TileProgram)
        names = [each.name for each in program.signature.buffers] + [each.name for each in program.temporaries]
        addresses = [(each.buffer, each.offset * each.dtype.itemsize) for each in step.buffers]
        body = self.linker.call(program, dict(zip(names, addresses, strict=True)), step.scalars)
        is_itself = any(kernel.location == step.location for kernel in program.kernels)  # An explicit kernel, alone.
        return body if is_itself else _with_remarks(body, (Remark(Reason.CALLED, step.location),))

    def _statement(self, step: s.Step) -> Statement:
        if isinstance(step, s.TaskCall):
            return self._launch(step)
        if isinstance(step, s.LoopStep):
            body = _with_remarks(self.convert(step.body), (Remark(Reason.ON_HOST, step.location), *step.remarks))
            return For(step.index, step.start, step.stop, step.step, body, 1, step.location, step.condition)
        if isinstance(step, s.BranchStep):
            then = _with_remarks(self.convert(step.then), step.remarks[:1])
            return If(
                step.condition, then, _with_remarks(self.convert(step.otherwise), step.remarks[1:]), step.location
            )
        if isinstance(step, s.Fetch):
            at = step.access
            return Read(step.variable, at.buffer, at.dtype, at.offset, False, step.location, step.if_finite)
        assert isinstance(step, Assign | Require | Print)
        return step

    def _launch(self, call: s.TaskCall) -> Launch:
        task, kernel = self.tasks[call.task], self.kernels[call.task]
        assert task.blocks is not None
        buffers = dict(zip(task.buffers, call.buffers, strict=True))
        trips = call.at_call(product(loop.trips for loop in task.grid), task)
        most = task.most_blocks(self.schedule.target)
        for entry in task.private:
            # A fixed size is kept for every block, so that the workspace does not depend on the problem's size.
            is_known = symbols_in(trips) <= set(() if isinstance(entry.size, int) else self.schedule.signature.scalars)
            blocks = minimum(most, trips) if is_known else most
            self.sizes[buffers[entry.name]] = call.at_call(entry.pitch, task) * entry.copies * blocks
        passed = tuple(buffers[name] for name in kernel.buffers)
        remarks = (*substitute_all(self.remarks[task.name], call.arguments(task)), *call.remarks)
        return Launch(kernel.name, call.at_call(task.blocks, task), passed, call.scalars, call.location, remarks)


def _remarks_of(task: s.Task) -> Iterator[Remark]:
    yield from task.remarks
    for entry in task.private:
        yield from entry.remarks
    for stage in s.stages_in(task.body):
        assert isinstance(stage, Plan)
        yield from stage.remarks()
        if stage.tiling.buffers == 1:
            yield Remark(Reason.ONE_BUFFER, stage.location)


def _with_remarks(body: Body, remarks: tuple[Remark, ...]) -> Body:
    """With those of a loop, a branch or a call on each launch within it."""
    if not remarks:
        return body
    return tuple(
        replace(step, remarks=(*step.remarks, *remarks))
        if isinstance(step, Launch)
        else map_bodies(step, lambda inner: _with_remarks(inner, remarks))
        for step in body
    )
