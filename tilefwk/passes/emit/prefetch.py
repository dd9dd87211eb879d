"""The loop of a prefetch, which loads into a tile that nothing reads."""

from __future__ import annotations

from tilefwk.ir.schedule.plans import PrefetchPlan
from tilefwk.passes.emit.builder import Builder, Workers
from tilefwk.target import Space


def emit_prefetch(builder: Builder, plan: PrefetchPlan, workers: Workers) -> None:
    stage, chunk = plan.stage, plan.chunk
    with builder.loop("byte", workers.index * chunk, stage.size, workers.count * chunk, chunk) as start:
        valid = 1, builder.span("byte", start, stage.size, chunk).length
        sink = builder.tile("discarded", Space.UB, stage.access.dtype, (1, chunk), valid)
        builder.emit("prefetch", sink, builder.window(stage.access, start, valid, valid[1]))
