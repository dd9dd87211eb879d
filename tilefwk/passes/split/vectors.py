"""The ways to run a vector stage: as it is, with short rows as columns, or with a long reduction shared out."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tilefwk.ir import schedule as s
from tilefwk.ir.common import with_axis
from tilefwk.ir.graph import Tiling
from tilefwk.ir.schedule.plans import Orientation
from tilefwk.passes.plan.vector import STRIP_WIDTH, can_turn, needs_patches, orient
from tilefwk.passes.split.candidates import Candidate, Candidates
from tilefwk.passes.split.reductions import ReductionSplit, outer_extents
from tilefwk.passes.split.rewrite import Additions
from tilefwk.symbolic import all_of, bounds, less, less_equal, maximum, minimum, product
from tilefwk.target import L2_LINE_BYTES, Target

_SMALL_STAGE = 2048  # Elements. One core does these in the time that another launch would take.
_FEW_PICKS = 64  # The same, for elements that take a transfer each.
_SHORT_ROW = 32  # Half of what the vector unit takes at once, in float32.
_ON_CHIP_PART = 4096  # A tile has room for a few rows of this many elements.
_FEW_ROWS = 2
_LONG_ROW = 4 * _ON_CHIP_PART
_MOST_PARTIALS = 1 << 19


def vector_candidates(stage: s.VectorStage, target: Target) -> Candidates:
    found: Candidates = {"whole": lambda _: Candidate((stage,))}
    if stage.tiling != Tiling() or needs_patches(stage) or _is_small(stage):
        return found
    axes = orient(stage, False)
    if axes.row is not None and can_turn(axes) and axes.row not in axes.stage.inner:
        is_short = bounds(axes.extent(axes.col))[0] <= _SHORT_ROW
        is_tall = bounds(axes.extent(axes.row))[1] > 2 * _SHORT_ROW
        if is_short and is_tall and (axes.stage.inner or isinstance(axes.extent(axes.col), int)):
            found["short rows as columns"] = partial(_transposed, axes)
    if axes.stage.inner and bounds(product(axes.stage.extents[axis] for axis in axes.stage.inner))[1] > _SHORT_ROW:
        most = target.vector_cores * (1 if axes.col in axes.stage.inner else STRIP_WIDTH)
        if bounds(product(outer_extents(axes.stage)))[0] <= 2 * most and not _leaves_one_row(axes, target):
            found["reduction split"] = partial(_shared_out, axes, None, 2 * most * target.vector_cores)
    if _is_read_twice(axes) and bounds(axes.extent(axes.col))[1] > _LONG_ROW:
        found["reduction split to stay on chip"] = partial(_shared_out, axes, _ON_CHIP_PART, _MOST_PARTIALS)
    return found


def _picks_elements(stage: s.VectorStage) -> bool:
    """Whether it takes a transfer for each element of some tensor, as a small gather does."""
    long = {axis for axis, extent in enumerate(stage.extents) if extent != 1}
    return any(long <= access.indexed_axes for access in stage.loads)


def _is_small(stage: s.VectorStage) -> bool:
    return bounds(product(stage.extents))[1] <= (_FEW_PICKS if _picks_elements(stage) else _SMALL_STAGE)


def _transposed(axes: Orientation, additions: Additions) -> Candidate:
    assert axes.col is not None
    width = axes.extent(axes.col)
    extents = with_axis(axes.stage.extents, axes.col, additions.let("width", maximum(1, minimum(_SHORT_ROW, width))))
    return Candidate(
        (replace(axes.stage, extents=extents, transposed=True),), all_of(less(0, width), less_equal(width, _SHORT_ROW))
    )


def _shared_out(axes: Orientation, longest: int | None, most_partials: int, additions: Additions) -> Candidate:
    stage = axes.stage
    axis = max(stage.inner, key=lambda axis: (bounds(stage.extents[axis])[1], -axis))
    unit = 1 if axis != axes.col else _FEW_PICKS // 2 if _picks_elements(stage) else L2_LINE_BYTES // 2
    split = ReductionSplit(stage, axis, unit, longest, most_partials, additions)
    return Candidate(split.steps(), split.applies)


def _leaves_one_row(axes: Orientation, target: Target) -> bool:
    """Whether a tile would hold only one row of a core's part, and one too short to repay each instruction's start."""
    (low, high), rows = bounds(axes.extent(axes.col)), bounds(product(outer_extents(axes.stage)))[0]
    on_chip = target.vector_cores * _ON_CHIP_PART
    return _is_read_twice(axes) and on_chip < low <= high <= 2 * on_chip and rows > _FEW_ROWS


def _is_read_twice(axes: Orientation) -> bool:
    return axes.stage.inner == {axes.col} and max(axes.stage.rounds) > 1
