"""The loops of prefetches, which load into a tile that nothing reads."""

from __future__ import annotations

from tilefwk.ir.schedule import Matrix
from tilefwk.ir.schedule.plans import CubePlan, PrefetchPlan
from tilefwk.ir.tile import SUBBLOCK
from tilefwk.passes.emit.builder import Builder, Span, Workers
from tilefwk.symbolic import Expr, ceil_div, maximum, minimum
from tilefwk.target import L2_LINE_BYTES, VECTORS_PER_CUBE, Space

_PIECE_ROWS = 64  # Of one L2 line each. A core waits for each piece, and with smaller ones the cube would overtake it.


def emit_prefetch(builder: Builder, plan: PrefetchPlan, workers: Workers) -> None:
    stage, chunk = plan.stage, plan.chunk
    with builder.loop("byte", workers.index * chunk, stage.size, workers.count * chunk, chunk) as start:
        valid = 1, builder.span("byte", start, stage.size, chunk).length
        sink = builder.tile("discarded", Space.UB, stage.access.dtype, (1, chunk), valid)
        builder.emit("prefetch", sink, builder.window(stage.access, start, valid, valid[1]))


def emit_operand_prefetch(builder: Builder, plan: CubePlan, blocks: Workers) -> None:
    """A miss holds a cube's loading pipe almost three times as long as a hit, so the idle vector cores take the misses.

    They read the operands once, in the order in which the waves of tiles will. Nothing waits for them.
    """
    stage, tiles, (*_, row_tiles, _) = plan.stage, plan.tiles, plan.counts
    builder.location = stage.location
    workers = Workers(blocks.index * VECTORS_PER_CUBE + SUBBLOCK, blocks.count * VECTORS_PER_CUBE)
    wave = builder.let("wave", maximum(1, ceil_div(blocks.count, maximum(1, row_tiles)) * tiles.n_step), 1)
    _pull(builder, stage.a, not stage.a.transposed, Span(0, stage.m), stage.k, workers)
    with builder.loop("col", 0, stage.n, wave) as col:
        cols = Span(col, builder.let("cols", minimum(wave, stage.n - col), 1))
        _pull(builder, stage.b, stage.b.transposed, cols, stage.k, workers)


def _pull(builder: Builder, matrix: Matrix, runs_along_k: bool, side: Span, k: Expr, workers: Workers) -> None:
    """Some rows of A or columns of B, from the start of K to its end."""
    access, order = matrix.access, 1 if runs_along_k else -1
    capacity = (_PIECE_ROWS, L2_LINE_BYTES // access.dtype.itemsize)
    (width, depth), pitch = capacity[::order], matrix.pitch
    abreast = builder.let("pieces", maximum(1, ceil_div(side.length, width)), 1)
    with builder.loop(
        "piece", workers.index, ceil_div(side.length, width) * ceil_div(k, depth), workers.count
    ) as piece:
        across = builder.span("line", piece % abreast * width, side.length, width)
        along = builder.span("k", piece // abreast * depth, k, depth)
        rows, cols = (Span(side.start + across.start, across.length), along)[::order]
        sink = builder.tile("discarded", Space.UB, access.dtype, capacity, valid := (rows.length, cols.length))
        builder.emit("prefetch", sink, builder.window(access, rows.start * pitch + cols.start, valid, pitch))
