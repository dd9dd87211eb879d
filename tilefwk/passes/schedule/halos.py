"""Find the loads of a stage that are small shifts of one another, so that a tile can load them once, with a halo.

    t0 = x[0; W, 1]                t0 = x[0; W, 1] at [0; 1, 0]
    t1 = x[W; W, 1]        =>      t1 = x[W; W, 1] at [1; 1, 0]
    t2 = x[2 * W; W, 1]            t2 = x[2 * W; W, 1] at [2; 1, 0]

An offset alone does not tell a step down from a long step across. Boxes do, but later passes drop them, so this one
writes what they say into coordinates. What is then loaded is all of the box around the taps, corners included.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilefwk.ir import schedule as s
from tilefwk.ir.common import dense_strides, with_axis
from tilefwk.ir.graph.ops import PADDED
from tilefwk.ir.schedule.patches import MAX_HALO, MAX_STEP, split_constant
from tilefwk.symbolic import Expr, bounds, maximum

_FEWEST_TAPS = 3  # Two loads cost less than rearranging one.


def share_halos(schedule: s.Schedule) -> s.Schedule:
    return replace(schedule, steps=_shared(schedule.steps, frozenset()))


def has_taps(stage: s.VectorStage) -> bool:
    """Whether it is a stencil, or will be one. A reduction must then be a stage of its own."""
    return not stage.inner and _with_taps(stage, frozenset(access.buffer for access in stage.writes)).is_stencil


def _shared(steps: s.Steps, contested: frozenset[str]) -> s.Steps:
    """The author's promise that trips are independent does not cover the corners, so `contested` buffers are left."""

    def change(step: s.Step) -> s.Step:
        if isinstance(step, s.VectorStage):
            return step if step.inner else _with_taps(step, contested | s.buffers_written_in((step,)))
        written: set[str] = set()
        if isinstance(step, s.LoopStep) and step.parallel:
            written = s.buffers_written_in(step.body) - set(step.private)
        return s.map_bodies(step, lambda body: _shared(body, contested.union(written)))

    return tuple(map(change, steps))


def _with_taps(stage: s.VectorStage, contested: frozenset[str]) -> s.VectorStage:
    groups: defaultdict[object, list[s.Access]] = defaultdict(list)
    for read in stage.reads:
        if read.box and read.is_plain and read.dtype in PADDED and read.buffer not in contested:
            corner = sum(
                start * pitch for start, pitch in zip(read.box.starts, dense_strides(read.box.shape), strict=True)
            )
            corner += sum(each.offset * each.pitch for each in read.coordinates)
            starts = tuple(split_constant(start)[0] for start in read.box.starts)
            groups[read.buffer, read.strides, read.offset - corner, read.box.shape, starts].append(read)
    taps = {old: new for group in groups.values() for old, new in zip(group, _as_taps(group), strict=False)}
    if not taps:
        return stage
    terms = (s.Load(taps.get(term.access, term.access)) if isinstance(term, s.Load) else term for term in stage.terms)
    return replace(stage, terms=tuple(terms))


def _as_taps(reads: Sequence[s.Access]) -> Iterator[s.Access]:
    """Nothing, if they are not a stencil."""
    first, boxes = reads[0], [read.box for read in reads if read.box]
    is_stencil = any(read.is_padded for read in reads)
    if len(reads) < _FEWEST_TAPS and not is_stencil:
        return
    around, shifted = boxes[0], dict[int, tuple[s.Coordinate, int]]()
    for axis, pitch in enumerate(dense_strides(around.shape)):
        shifts = [split_constant(box.starts[axis])[1] for box in boxes]
        halo, found = max(shifts) - min(shifts), _walked_by(first, pitch, around.shape[axis])
        if found is None or halo > MAX_HALO or any(each.strides[found[0]] != 0 for each in first.coordinates):
            continue
        along, step = found
        if halo and bounds(boxes[0].spans[axis])[1] <= halo:
            continue  # They lie side by side, as the halves of a row do.
        # Rows that a window takes once each are loaded apart, but elements within a row can only be parted on chip.
        if halo >= step or (pitch == 1 and step > 1):
            shifted[axis] = s.Coordinate(0, with_axis((0,) * len(first.strides), along, step), pitch), min(shifts)
            start = around.starts[axis] + min(shifts) - shifts[0]
            span = maximum(*(box.starts[axis] + box.spans[axis] for box in boxes)) - start
            around = s.Box(around.shape, with_axis(around.starts, axis, start), with_axis(around.spans, axis, span))
    for read, box in zip(reads, boxes, strict=True) if shifted else ():
        coordinates = list(read.coordinates)
        for axis, (coordinate, least) in shifted.items():
            coordinates.append(replace(coordinate, offset=split_constant(box.starts[axis])[1] - least))
            starts = with_axis(box.starts, axis, around.starts[axis])
            spans = with_axis(box.spans, axis, around.spans[axis])
            box = s.Box(box.shape, starts, spans)
        yield replace(read, coordinates=tuple(coordinates), box=box)


def _walked_by(access: s.Access, pitch: Expr, size: Expr) -> tuple[int, int] | None:
    """The axis of the stage that walks along an axis of the buffer, and its step."""
    steps = range(1, int(min(MAX_STEP + 1, bounds(size)[1])))
    strides = ((step, step * pitch) for step in steps)
    return next(((access.strides.index(stride), step) for step, stride in strides if stride in access.strides), None)
