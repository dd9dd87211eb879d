"""Flags and barriers: between stages, between pipes, and within a pipe."""

from __future__ import annotations

from tilefwk.ir.schedule import Task
from tilefwk.target import Target


def with_handoffs(task: Task, target: Target) -> Task:
    """Only in a block do stages wait for each other."""
    if not task.grid:
        return task
    from tilefwk.passes.sync.handoff import insert_handoffs

    return insert_handoffs(task, target)
