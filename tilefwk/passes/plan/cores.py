"""How many vector cores some work is worth. Each takes time to start, so small work is faster on a few."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

from tilefwk.ir import schedule as s
from tilefwk.ir.schedule.tiling import Namer
from tilefwk.passes.plan.amounts import times
from tilefwk.passes.plan.vector import STRIP_WIDTH, orient
from tilefwk.symbolic import Expr, bounds, ceil_div, less, maximum, minimum, product
from tilefwk.target import Target

_STEP = 0.6  # From one count of cores to the next. The time is flat near its least, so a few counts are enough.

# Rough, since the best count goes only with the square root of the work.
_OP_CYCLES = 2.5 / 64  # For an element.
_REDUCING_CYCLES = 4 / 64
_STARTUP_CYCLES = 30  # For an op on a tile.
_LONGEST_TILE = 1 << 14
_RUN_CYCLES = 6  # For a transfer to start on a row.
LINE_CYCLES = 60  # For the scalar unit to read an index, check it, and start a transfer of one line.
_PICKING_CYCLES = 6 / 64  # For an element of a run: between a gather by pattern and one by offsets.


def useful_cores(stages: Iterable[s.VectorStage], target: Target, let: Namer, parts: int = 1) -> Expr:
    """What they reduce may be cut into that many `parts`."""
    work = let("work", sum(_cycles_on_one_core(stage, target, parts) for stage in stages))
    return let("cores", cores_worth(work, target))


def cores_worth(cycles: Expr, target: Target) -> Expr:
    """Going from `a` cores to `b` saves `cycles / a - cycles / b`, and costs `b - a` starts."""
    start, counts = target.rates.dispatch_us * target.clock_mhz, [target.vector_cores]
    while counts[0] > 1:
        counts.insert(0, int(counts[0] * _STEP))
    return 1 + sum((b - a) * less(int(a * b * start), cycles) for a, b in pairwise(counts))


def on_useful_cores(stage: s.VectorStage, target: Target, let: Namer) -> s.VectorStage:
    """The stage, for a launch of its own. Rows that are reduced cannot be shared, so each core gets as many."""
    if stage.tiling.vec:
        return replace(stage, cores=target.vector_cores)
    cores, axes = useful_cores([stage], target, let), orient(stage, False)
    if axes.col in axes.stage.inner:
        rows = product(n for axis, n in enumerate(stage.extents) if axis not in stage.inner)
        each = maximum(1, (rows + cores // 2) // cores)
        cores = let("cores", minimum(target.vector_cores, maximum(1, ceil_div(rows, each))))
    return replace(stage, cores=cores)


def _cycles_on_one_core(stage: s.VectorStage, target: Target, parts: int) -> Expr:
    axes, rates = orient(stage, False), target.rates
    stage, ops = axes.stage, sum(isinstance(term, s.Compute | s.ReduceTerm) for term in stage.terms)
    loaded, stored = (
        sum(run.first.dtype.itemsize * run.width for run in runs if axes.steps(run.strides)[1] != 0)
        for runs in axes.loads_and_stores
    )
    starts = [(run, LINE_CYCLES if axes.goes_by_lines(run) else _RUN_CYCLES) for run in axes.runs]
    gapped = sum(cycles for run, cycles in starts if axes.steps(run.strides)[1] not in (0, 1))
    picking = sum(_PICKING_CYCLES * len(run.accesses) for run in axes.runs if run.step != 1)
    height = max(1, min(bounds(axes.extent(axes.row))[1], 16))
    reductions = sum(isinstance(term, s.ReduceTerm) for term in stage.terms) * (axes.col in stage.inner)
    moving = max(loaded / rates.miss_rate, stored / rates.ub_drain_rate) + gapped / height
    reduced = bounds(product(stage.extents[axis] for axis in stage.inner))[0]
    if reduced * (STRIP_WIDTH if axes.row in stage.inner else 1) > _LONGEST_TILE:  # It streams, pipes overlapped.
        passes = max(stage.rounds) + 1 if axes.rereads and reduced > parts * _LONGEST_TILE else 1
        element = max(moving, (ops + 1) * _OP_CYCLES + picking) * passes
    else:
        element = moving + picking + ops * _OP_CYCLES + reductions * _REDUCING_CYCLES
    lines = product(n for axis, n in enumerate(stage.extents) if axis != axes.col)
    tiles = product(n for axis, n in enumerate(stage.extents) if axis not in (axes.row, axes.col))
    per_line = ops + sum(cycles for run, cycles in starts if 0 not in axes.steps(run.strides))
    per_tile = int(rates.l2_latency) + ops * _STARTUP_CYCLES
    cycles: Expr = times(product(stage.extents), element) + lines * per_line + tiles * per_tile
    return cycles
