"""Let the vector cores put a matmul's operand straight into L1, on a chip that has that path.

    vector: p = exp(s)                 vector: p = exp(s)         in L1, each core its own rows
    cube:   o = p @ v        =>        cube:   o = p @ v          with no load of p

The cores take turns at it just as they would in GM, so it keeps its copies and its hand-offs.
"""

from __future__ import annotations

from dataclasses import replace

from tilefwk.ir import schedule as s
from tilefwk.passes.plan.cube import kept_bytes
from tilefwk.passes.plan.places import MOST_OF_L1, in_whole_steps
from tilefwk.passes.plan.places.forwarding import whole_operands
from tilefwk.passes.plan.vector import needs_patches, orient
from tilefwk.symbolic import Expr, Facts, align_up, less, static_upper
from tilefwk.target import BLOCK_BYTES, Layout, Space, Target, block_elements, square_fractal


def with_operands_inserted(task: s.Task, target: Target) -> s.Task:
    stages = list(s.stages_in(task.body))
    matmuls = [
        (step, facts) for step, facts in s.walk_with_facts(task.body, task.facts) if isinstance(step, s.CubeStage)
    ]
    if any(stage.tiling.cube for stage, _ in matmuls):  # The author's tiles may need all the room.
        return task
    uses = s.buffer_uses(task.body)
    kept = max((kept_bytes(each, each.tiles, target) for each, _ in matmuls if each.tiles), default=0)
    room = target.memory(Space.L1).size * MOST_OF_L1 - kept - s.bytes_placed(task.places, Space.L1)
    places = list(task.places)
    for entry in task.private:
        writers = [stage for stage in stages if any(access.buffer == entry.name for access in stage.writes)]
        place = _home(entry, writers, matmuls, uses[entry.name] - len(writers), target)
        if place and (place := in_whole_steps(place, task.body, target)).nbytes <= room:
            places.append(place)
            room -= place.nbytes
    return replace(task, places=tuple(places))


def _home(
    entry: s.Private, writers: list[s.Stage], matmuls: list[tuple[s.CubeStage, Facts]], reads: int, target: Target
) -> s.Place | None:
    """Its place, if vector stages write it as one matrix of bounded size, and only matmuls read it, all of it."""
    matrices = {_matrix_written(stage, entry.name) for stage in writers}
    if len(matrices) != 1 or (matrix := matrices.pop()) is None:
        return None
    out, extents = matrix
    rows, cols = map(static_upper, extents)
    if not rows or not cols or not target.arch.instructions.takes("insert", (out.dtype, out.dtype)):
        return None
    pads = block_elements(out.dtype) == square_fractal(out.dtype)  # `to_fractals` fills the last block of a row.
    streamed = (
        (each, facts)
        for stage, facts in matmuls
        if not (stage.tiles and _keeps(stage, entry.name))
        for each in stage.products
    )
    found = (whole_operands(each, out, extents, pads and facts.proves(less(0, each.k))) for each, facts in streamed)
    if sum(found) != reads:
        return None
    capacity = align_up(rows, BLOCK_BYTES), align_up(cols, BLOCK_BYTES)  # Whole squares of any dtype.
    return s.Place(entry.name, Space.L1, out.dtype, capacity, Layout.NZ, copies=entry.copies, is_inserted=True)


def _keeps(matmul: s.CubeStage, buffer: str) -> bool:
    assert matmul.tiles
    return bool(matmul.tiles.kept) and getattr(matmul, matmul.tiles.kept).access.buffer == buffer


def _matrix_written(stage: s.Stage, buffer: str) -> tuple[s.Access, tuple[Expr, Expr]] | None:
    if not isinstance(stage, s.VectorStage) or needs_patches(stage):
        return None
    axes = orient(stage, True)
    out, *others = (access for access in axes.stage.writes if access.buffer == buffer)
    if others or len(axes.stage.extents) != 2 or (axes.row, axes.col) != (0, 1):
        return None
    rows, cols = axes.stage.extents
    is_dense = out.is_plain and not out.adds and (out.offset, out.strides) == (0, (cols, 1))
    return (replace(out, copy=0, box=None), (rows, cols)) if is_dense else None
