"""A stepped access moves the elements between its own too, unless another core could be using those."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from tilefwk.ir import schedule as s
from tilefwk.ir.schedule.runs import MAX_STEP
from tilefwk.ir.traversal import rewrite


def with_gaps_claimed(body: s.Steps, has_grid: bool, private: Collection[str], given: Collection[str]) -> s.Steps:
    """The body of a task, in which `owns_gaps` is true only where it holds. `given` are the program's arguments."""

    def is_lost(access: s.Access, stage: s.VectorStage) -> bool:
        """Bytes are widened before they are picked, and a gap may be unwritten unless it is in an argument."""
        return (access.dtype.itemsize == 1 and access.buffer not in given) or is_contested(access.buffer, stage)

    def is_contested(buffer: str, stage: s.VectorStage) -> bool:
        """A block's stages are ordered by the buffers that they name, which leaves out the load for a merged store."""
        is_written = buffer in s.buffers_written_in((stage,))
        if buffer not in s.buffers_written_in(body) or (buffer in private and not is_written):
            return False
        users = sum(any(access.buffer == buffer for access in s.accesses_of(step)) for step in s.walk(body))
        return has_grid or users > 1 or not _are_phases([each for each in stage.footprints if each.buffer == buffer])

    def change(step: s.Step) -> s.Step:
        if not isinstance(step, s.VectorStage):
            return step
        lost = {access.buffer for access in step.footprints if _step(access) and is_lost(access, step)}
        return rewrite(step, s.Access, lambda each: replace(each, owns_gaps=each.buffer not in lost)) if lost else step

    return s.map_steps(body, change)


def _step(access: s.Access) -> int:
    """0 if no run would have gaps."""
    skipped = access.constant_axes | access.indexed_axes
    steps = (abs(each) for axis, each in enumerate(access.strides) if axis not in skipped and isinstance(each, int))
    return step if 1 < (step := min(steps, default=0)) <= MAX_STEP else 0


def _are_phases(accesses: Sequence[s.Access]) -> bool:
    """Whether they are of one run, so that a tile's gaps are no other tile's elements."""
    first = accesses[0]
    shifts = [shift for access in accesses if (shift := access.shift_from(first)) is not None]
    return first.is_plain and len(shifts) == len(accesses) and max(shifts) - min(shifts) < _step(first)
