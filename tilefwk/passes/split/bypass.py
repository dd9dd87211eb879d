"""Read past L2 what a call reads only once, if the call would overflow L2.

Such data can never hit. Cached, it would push out results, and writing those back costs HBM twice what reading does.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from tilefwk.ir import schedule as s
from tilefwk.ir.common import Buffer
from tilefwk.ir.tile import Bypass
from tilefwk.passes.plan.vector import orient
from tilefwk.symbolic import Expr, all_of, any_of, bounds, divides, less, less_equal, product, symbols_in
from tilefwk.target import L2_LINE_BYTES

_PIECE_BYTES = L2_LINE_BYTES // 2  # The least that a read past L2 fetches.
_LONG_RUN_BYTES = 4 * L2_LINE_BYTES  # Without L2, two runs that share a piece of HBM each fetch it.
_ON_CHIP_ROW = 8192  # Elements. A longer row may be read again after it has been reduced.


def bypass_l2(schedule: s.Schedule) -> s.Schedule:
    if not schedule.target.arch.can_bypass_l2:
        return schedule
    signature = schedule.signature
    overflows = less(schedule.target.l2_bytes, sum(buffer.type.nbytes for buffer in signature.buffers))
    if overflows == 0:
        return schedule
    users: defaultdict[str, list[s.Step]] = defaultdict(list)
    for step in schedule.steps:
        for name in s.buffer_uses((step,)):
            users[name].append(step)
    bypasses = []
    for buffer in signature.arguments:
        match users[buffer.name]:
            case [s.VectorStage() as stage] if buffer.policy is None and buffer.name not in signature.written:
                condition = all_of(overflows, _streams(stage, buffer))
                if condition != 0 and symbols_in(condition) <= set(signature.scalars):
                    bypasses.append(Bypass(buffer.name, condition))
    return replace(schedule, bypasses=tuple(bypasses))


def _streams(stage: s.VectorStage, buffer: Buffer) -> Expr:
    """Whether the stage loads no element twice, and loads them in long runs or in whole pieces."""
    axes = orient(stage, False)
    stage, reads = axes.stage, [access for access in axes.stage.reads if access.buffer == buffer.name]
    if axes.col is None or stage.is_stencil or axes.transposes or stage.inner - {axes.col} or stage.tiling.vec:
        return 0
    if not all(access.is_plain and not access.constant_axes for access in reads):
        return 0
    row, itemsize = stage.extents[axes.col], buffer.type.dtype.itemsize
    is_once = less_equal(len(reads) * product(stage.extents) * itemsize, buffer.type.nbytes)
    stays_on_chip = not axes.rereads or bounds(row)[1] <= _ON_CHIP_ROW
    edges = {row, *(step for access in reads for at, step in enumerate(access.strides) if at != axes.col)}
    edges |= {access.offset for access in reads}
    is_aligned = all(divides(_PIECE_BYTES, each * itemsize) for each in edges)
    return all_of(is_once, int(stays_on_chip), any_of(int(is_aligned), less_equal(_LONG_RUN_BYTES, row * itemsize)))
