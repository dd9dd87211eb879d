"""Where in GM the lines of a tile are. DMA only steps evenly and forwards, so other lines take a transfer each.

tile = table[ids[i : i + n]]     =>     for line in range(n):
                                            k = ids[i + line];  require -len(table) <= k < len(table)
                                            load_row tile[line], table[k]
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from tilefwk.ir.common import Failure, Require
from tilefwk.ir.graph.ops import INDEX_OUT_OF_RANGE
from tilefwk.ir.schedule import Access
from tilefwk.ir.schedule.runs import DenseRun
from tilefwk.ir.tile import Read, Tile, Window
from tilefwk.passes.emit.builder import Builder, Span
from tilefwk.passes.emit.frame import Position, TileFrame
from tilefwk.symbolic import Expr, Symbol, all_of, less, less_equal, select


@contextmanager
def each_transfer(frame: TileFrame, run: DenseRun, tile: Tile) -> Iterator[tuple[Tile, Window]]:
    """The statements added inside run for each part of `tile` that one transfer can move."""
    builder, axes, position, access = frame.builder, frame.axes, frame.position, run.first
    line = axes.line_of(run)
    stride = tile.valid[1] if line is None else access.strides[line]
    last = run.step * (position.along(axes.col).length - 1) if run.step < 0 else 0  # Where a falling run starts.
    with ExitStack() as inside:
        if line is not None and axes.goes_by_lines(run):
            number, pitch = inside.enter_context(builder.loop("line", 0, tile.valid[0])), tile.capacity[1]
            position = replace(position, spans={**position.spans, line: Span(position.spans[line].start + number, 1)})
            offset, stride = tile.offset + number * pitch * tile.dtype.itemsize, tile.valid[1]
            tile = replace(tile, capacity=(1, pitch), valid=(1, tile.valid[1]), offset=offset)
        start = inside.enter_context(_followed(builder, access, position))
        yield tile, builder.window(access, start + last, tile.valid, stride)


@contextmanager
def _followed(builder: Builder, access: Access, position: Position) -> Iterator[Expr]:
    """How far past its offset the access is at `position`. A kernel runs on after a failed guard, but skips this."""
    start, guards = position.offset(access.strides), []
    for index in access.indices:
        source, size = index.source, index.size
        limits, at = source.dtype.limits if source.dtype.itemsize < 8 else (), position.offset(source.strides)
        value, is_stale = Symbol(builder.names.fresh("index"), *limits), source.buffer in builder.written
        guards.append(all_of(less_equal(-size, value), less(value, size)))
        builder.add(
            Read(value, source.buffer, source.dtype, builder.offset(source, at), is_stale, index.location),
            Require(guards[-1], Failure.BOUNDS, INDEX_OUT_OF_RANGE, (value, size), index.location),
        )
        start += index.stride * (select(less(value, 0), value + size, value) - source.offset - at)
    with builder.when(all_of(*guards)):
        yield start
