"""A schedule as text, for people who want to see what fused."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tilefwk.ir import ops
from tilefwk.ir.common import FloatArg, Require
from tilefwk.ir.tile import Assign, Print
from tilefwk.passes import stages as s


def list_schedule(schedule: s.Schedule) -> str:
    lines = [f"temporary {name}: {size} bytes" for name, size in schedule.temporaries.items()]
    for task in schedule.tasks:
        lines.append(f"task {task.name}({_listed([*task.buffers, *task.scalars])}):")
        lines += _indented(f"grid {_range(loop)}" for loop in task.grid)
        lines += _indented(_steps(task.body))
    return "\n".join([*lines, "host:", *_indented(_steps(schedule.steps)), ""])


def _listed(items: Iterable[object]) -> str:
    return ", ".join(item.name if isinstance(item, FloatArg) else str(item) for item in items)


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _range(loop: s.Loop) -> str:
    return f"{loop.index} in range({loop.start}, {loop.stop}, {loop.step})"


def _access(access: s.Access) -> str:
    copy = "" if access.copy == 0 else f"#({access.copy})"
    return f"{access.buffer}{copy}[{access.offset}; {_listed(access.strides)}]"


def _term(term: s.Term) -> str:
    if isinstance(term, s.Load):
        return _access(term.access)
    if isinstance(term, s.Literal):
        return _listed([term.value])
    if isinstance(term, s.Ramp):
        return f"ramp[{term.offset}; {_listed(term.strides)}]"
    if isinstance(term, s.Compute):
        name = term.op.function if isinstance(term.op, ops.Map) else type(term.op).__name__.lower()
    else:
        name = f"fold {term.kind.name.lower()}" if isinstance(term, s.Fold) else f"{term.name} {term.mode}".strip()
    return f"{name}({_listed(f't{arg}' for arg in term.args)})"


def _steps(steps: s.Steps) -> Iterator[str]:
    for step in steps:
        match step:
            case s.VectorStage():
                yield f"vector [{_listed(step.extents)}]" + (f" inner {sorted(step.inner)}:" if step.inner else ":")
                yield from (f"  t{k}: {term.dtype} = {_term(term)}" for k, term in enumerate(step.terms))
                yield from (f"  {_access(store.access)} = t{store.term}" for store in step.stores)
            case s.CubeStage():
                bias = f" + {_access(step.bias)}" if step.bias else ""
                product = f"{_access(step.a.access)} @ {_access(step.b.access)}{bias}"
                yield f"cube [{_listed([*step.batch, step.m, step.n, step.k])}]: {_access(step.out)} = {product}"
            case s.Loop():
                yield f"for {_range(step)}:"
                yield from _indented(_steps(step.body))
            case s.Branch():
                yield f"if {step.condition}:"
                yield from _indented(_steps(step.then))
                yield from ["else:", *_indented(_steps(step.otherwise))] if step.otherwise else []
            case s.Call():
                yield f"{step.task}({_listed([*step.buffers, *step.scalars])})"
            case s.Fetch():
                yield f"{step.variable} = {_access(step.access)}"
            case s.Exchange():
                yield "exchange"
            case s.Prefetch():
                yield f"prefetch {step.access.buffer}"
            case Assign():
                yield f"{step.variable} = {step.value}"
            case Require():
                yield f"require {step.condition}"
            case Print():
                yield f"print {step.buffer}"
