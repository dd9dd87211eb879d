"""Keep a block's temporaries in UB, where every stage that uses one cuts it up the same way.

On a chip that has the path, the one that writes it may be a matmul: each vector core then gets its rows from L0C.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from tilefwk.dtypes import DataType
from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir import schedule as s
from tilefwk.ir.common import Dims
from tilefwk.ir.remarks import Reason, Remark
from tilefwk.ir.schedule.plans import Plan, VectorPlan, half_of
from tilefwk.symbolic import align_up, static_upper
from tilefwk.target import Architecture, Core, block_elements


@frozen
class Resident:
    """How one core holds its part of a temporary: `rows` rows of `pitch` elements."""

    dtype: DataType
    extents: Dims
    is_halved: bool
    rows: int
    pitch: int


def with_residents(
    task: s.Task, plans: Iterable[Plan[s.Stage]], room: int, arch: Architecture
) -> tuple[s.Private, ...]:
    """The task's temporaries, given a plan for each stage in order. The smallest stay on chip, while `room` lasts."""
    uses: defaultdict[str, list[tuple[Resident, int] | None]] = defaultdict(list)
    drained: defaultdict[str, set[Dims]] = defaultdict(set)
    remaining, on_cube, users = iter(plans), set[str](), dict[str, Location | None]()
    for step in s.walk(task.body):
        plan = next(remaining) if isinstance(step, s.Stage) else None
        for access in s.accesses_of(step):
            users.setdefault(access.buffer, step.location)
            if plan and plan.core is Core.CUBE:
                on_cube.add(access.buffer)
            if isinstance(step, s.CubeStage) and access is step.out and _can_drain_out(step, arch):
                drained[access.buffer].add((step.m, step.n))
            else:
                holding = _holding(plan, access, task.is_mixed) if isinstance(plan, VectorPlan) else None
                uses[access.buffer].append(holding)
    vector_stages = tuple(stage for stage in s.stages_in(task.body) if stage.core is Core.VECTOR)
    pitches = {name: _drained_pitch(shapes, uses[name]) for name, shapes in drained.items()}
    pitches |= dict.fromkeys(s.buffers_written_in(vector_stages) & pitches.keys(), 0)

    def in_gm(entry: s.Private, reason: Reason, *values: object) -> s.Private:
        return replace(entry, ub_bytes=0, remarks=(Remark(reason, users.get(entry.name), values, entry.name),))

    sizes = {
        entry: size
        for entry in task.private
        if pitches.get(entry.name) != 0
        if (size := _agreed_size(uses[entry.name]))
    }
    placed = {entry: entry for entry in task.private if any(each.name == entry.name for each in task.places)}
    for entry in sorted(sizes, key=lambda entry: sizes[entry] * entry.copies):
        needed = sizes[entry] * entry.copies
        fits = needed <= room
        on_chip = replace(entry, ub_bytes=sizes[entry], ub_pitch=pitches.get(entry.name, 0))
        placed[entry] = on_chip if fits else in_gm(entry, Reason.NO_ROOM, needed, "UB", room)
        room -= needed * fits
    return tuple(
        placed.get(entry) or in_gm(entry, Reason.BETWEEN_CORES if entry.name in on_cube else Reason.CUT_DIFFERENTLY)
        for entry in task.private
    )


def _can_drain_out(matmul: s.CubeStage, arch: Architecture) -> bool:
    out, dtypes = matmul.out, (matmul.out.dtype, matmul.sum_dtype)
    is_dense = out.is_plain and (out.offset, out.strides[-2:]) == (0, (matmul.n, 1))
    is_one_matrix = all(size == 1 for size in matmul.result_extents[:-2])
    is_as_summed = not matmul.relu and matmul.scale is None
    return is_dense and is_one_matrix and is_as_summed and arch.instructions.takes("drain_out", dtypes, "to_first")


def _drained_pitch(shapes: set[Dims], reads: list[tuple[Resident, int] | None]) -> int:
    """That of a product which each vector core reads its half of the rows of, or else 0."""
    held = reads[0][0] if reads and reads[0] else None
    return held.pitch if held and held.is_halved and shapes == {held.extents} else 0


def _agreed_size(uses: Iterable[tuple[Resident, int] | None]) -> int | None:
    found = [use for use in uses if use is not None]
    if None in uses or len({resident for resident, _ in found}) != 1:
        return None
    return max(size for _, size in found)


def _holding(plan: VectorPlan, access: s.Access, is_mixed: bool) -> tuple[Resident, int] | None:
    """How the stage would hold the buffer, and the bytes that its tiles would reach."""
    axes, stage = plan.axes, plan.stage
    if not access.is_plain:
        return None
    if len(access.strides) != len(stage.extents) and any(stride != 0 for stride in access.strides):
        return None  # The plan has joined axes, so its tiles are not rows of the temporary.
    varying = [axis for axis in (axes.row, axes.col) if axis is not None and access.strides[axis] != 0]
    if access.offset != 0 or sum(stride != 0 for stride in access.strides) != len(varying):
        return None
    extents = tuple(stage.extents[axis] for axis in varying)
    if [access.strides[axis] for axis in varying] != [*extents[1:], 1][: len(varying)]:
        return None
    is_halved = is_mixed and bool(varying) and varying[0] == plan.halved
    if is_mixed and not is_halved and len(stage.inner) < len(stage.extents):
        return None  # Both cores would need all of it.
    limits = [static_upper(extent) for extent in extents]
    if None in limits:
        return None
    most = [half_of(extents[0]) if is_halved and k == 0 else limit or 1 for k, limit in enumerate(limits)]

    if len(varying) == 2:
        if most[1] > plan.cols:
            return None
        reach = align_up(most[0], plan.rows) * plan.cols
        return Resident(access.dtype, extents, is_halved, most[0], plan.cols), reach * access.dtype.itemsize
    length, step = most[0] if most else 1, plan.cols if varying == [axes.col] else plan.rows
    if step < length and step % block_elements(access.dtype):
        return None  # A tile would start inside a block.
    last_tile = plan.cols if varying == [axes.col] else plan.column_capacity
    reach = align_up(align_up(length, step) - step + last_tile, block_elements(access.dtype))
    return Resident(access.dtype, extents, is_halved, 1, length), reach * access.dtype.itemsize
