"""Flags and barriers: between stages, between pipes, and within a pipe."""

from __future__ import annotations

from tilefwk.ir.schedule import Task
from tilefwk.passes.memo import once_per_node
from tilefwk.target import Target


@once_per_node
def with_handoffs(task: Task, target: Target) -> Task:
    """Only in a block do stages wait for each other."""
    if not task.grid:
        return task
    from tilefwk.passes.sync.handoff import insert_handoffs

    if not (task.is_mixed and target.arch.has_intra_flags):
        return insert_handoffs(task, target)
    from tilefwk.passes.sync.stage_queues import with_queues

    task, queued = with_queues(task, target)
    return insert_handoffs(task, target, queued)
