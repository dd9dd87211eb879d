"""Choose every stage's tiles. A task whose best tiles depend on its sizes becomes several, and the host picks one.

softmax(x, y)     =>     if N <= 512: softmax_to_512(x, y, N)        whole rows, several to a tile
                         else: ...
                             else: softmax(x, y)                     streams its rows
"""

from __future__ import annotations

from dataclasses import replace

from tilefwk.ir import schedule as s
from tilefwk.passes.plan.variants import Variant, variants_of


def plan_tasks(schedule: s.Schedule) -> s.Schedule:
    tasks = {task.name: task for task in schedule.tasks}
    variants = {name: variants_of(task, schedule.target) for name, task in tasks.items()}

    def dispatch(step: s.Step) -> s.Step:
        return _dispatch(step, tasks[step.task], variants[step.task]) if isinstance(step, s.TaskCall) else step

    planned = tuple(variant.task for listed in variants.values() for variant in listed)
    return replace(schedule, steps=s.map_steps(schedule.steps, dispatch), tasks=planned)


def _dispatch(call: s.TaskCall, task: s.Task, variants: list[Variant]) -> s.Step:
    first, *others = variants
    arguments = (call.at_call(argument, task) for argument in first.arguments)
    chosen = replace(call, task=first.task.name, scalars=(*call.scalars, *arguments))
    if not others:
        return chosen
    return s.BranchStep(call.at_call(first.condition, task), (chosen,), (_dispatch(call, task, others),), call.location)
