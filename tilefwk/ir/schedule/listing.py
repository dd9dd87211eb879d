"""A schedule as text, for people who want to see what fused and how it is tiled."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import fields
from enum import Enum

from tilefwk.ir import schedule as s
from tilefwk.ir.common import Require
from tilefwk.ir.schedule.access import listed
from tilefwk.ir.tile import Assign, Print, Sync


def list_schedule(schedule: s.Schedule) -> str:
    lines = [f"temporary {name}: {size} bytes" for name, size in schedule.temporaries.items()]
    lines += [f"bypass {each.buffer} if {each.condition}" for each in schedule.bypasses]
    for task in schedule.tasks:
        launch = "" if task.blocks is None else f" on {task.blocks} blocks, {task.ring_copies} copies of each tile"
        lines.append(f"task {task.name}({listed([*task.buffers, *task.scalars])}){launch}:")
        lines += _indented(f"grid {_range(loop)}" for loop in task.grid)
        lines += _indented(map(_private, task.private))
        lines += _indented(f"place {place.name} in {place.space}" for place in task.places)
        lines += _indented(_steps(task.body))
    return "\n".join([*lines, "host:", *_indented(_steps(schedule.steps)), ""])


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _range(loop: s.LoopStep) -> str:
    condition = "" if loop.condition == 1 else f" while {loop.condition}"
    return f"{loop.index} in range({loop.start}, {loop.stop}, {loop.step}){condition}"


def _private(entry: s.Private) -> str:
    return f"private {entry.name}" + f", {entry.copies} copies" * (entry.copies > 1) + ", in UB" * (entry.ub_bytes > 0)


def _sync(sync: Sync) -> str:
    values = (value for each in fields(sync) if each.compare and (value := getattr(sync, each.name)) != each.default)
    return f"{type(sync).__name__}({listed(value.name if isinstance(value, Enum) else value for value in values)})"


def _steps(steps: s.Steps) -> Iterator[str]:
    for step in steps:
        match step:
            case s.Stage():
                yield from step.listing()
            case s.LoopStep():
                yield f"for {_range(step)}:"
                yield from _indented(_steps(step.body))
            case s.BranchStep():
                yield f"if {step.condition}:"
                yield from _indented(_steps(step.then))
                yield from ["else:", *_indented(_steps(step.otherwise))] if step.otherwise else []
            case s.TaskCall():
                yield f"{step.task}({listed([*step.buffers, *step.scalars])})"
            case s.Linked():
                yield f"call {step.callee.signature.name}({listed([*step.buffers, *step.scalars])})"
            case s.Fetch():
                yield f"{step.variable} = {step.access}"
            case s.Promise():
                yield f"iteration {listed(step.indices)}"
            case s.Exchange() | s.Signal() | s.Await():
                yield type(step).__name__.lower()
            case s.PipelineEdge():
                yield f"pipeline edge of {listed(step.passed)}"
            case s.CoreSync():
                yield f"{step.core.value}: {_sync(step.sync)}"
            case Assign():
                yield f"{step.variable} = {step.value}"
            case Require():
                yield f"require {step.condition}"
            case Print():
                yield f"print {step.buffer}"
