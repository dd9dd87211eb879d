"""The ways to run a vector stage: as it is, with short rows as columns or in tall tiles, or with a reduction split."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from tilefwk.ir import schedule as s
from tilefwk.ir.common import with_axis
from tilefwk.ir.graph import Tiling
from tilefwk.ir.schedule.plans import Orientation
from tilefwk.passes.plan.vector import MAX_ROWS, STRIP_WIDTH, can_turn, needs_patches, orient
from tilefwk.passes.split.candidates import Candidate, Candidates
from tilefwk.passes.split.reductions import ReductionSplit, outer_extents, takes_one_round
from tilefwk.passes.split.rewrite import Additions
from tilefwk.symbolic import all_of, bounds, less, less_equal, maximum, minimum, product
from tilefwk.target import L2_LINE_BYTES, REPEAT_BYTES, Target

_SMALL_STAGE = 2048  # Elements. One core does these in the time that another launch would take.
_FEW_PICKS = 64  # The same, for elements that take a transfer each.
_REPEAT = REPEAT_BYTES // 4  # What the vector unit takes at once, in float32.
_SHORT_ROW = _REPEAT // 2
_ON_CHIP_PART = 4096  # A tile has room for a few rows of this many elements.
_FEW_ROWS = 2
_LONG_ROW = 4 * _ON_CHIP_PART
_MOST_PARTIALS = 1 << 19

_Way = Callable[[Orientation, Additions], Candidate]


def vector_candidates(stage: s.VectorStage, additions: Additions) -> Candidates:
    found: Candidates = {"whole": lambda _: Candidate((stage,))}
    if stage.tiling != Tiling() or needs_patches(stage) or _is_small(stage):
        return found
    axes, target = orient(stage, False), additions.target
    found |= {name: partial(way, axes) for name, way in _ways(axes, target)}
    if "reduction split" in found and _may_combine_in_each_part(axes, additions):
        for cores in (target.vector_cores * sixths // 6 for sixths in range(6, 1, -1)):
            found[f"reduction split in two launches, on {cores} cores"] = partial(_in_two_launches, cores, axes)
    for shape, narrow in _narrow_tiles(axes):
        found[shape] = partial(_if_narrow, _whole, narrow)
        found |= {f"{name}, {shape}": partial(_if_narrow, way, narrow) for name, way in _ways(narrow, target)}
    return found


def _ways(axes: Orientation, target: Target) -> Iterator[tuple[str, _Way]]:
    stage = axes.stage
    if axes.row is not None and can_turn(axes) and axes.row not in stage.inner:
        is_short = bounds(axes.extent(axes.col))[0] <= _SHORT_ROW
        is_tall = bounds(axes.extent(axes.row))[1] > 2 * _SHORT_ROW
        if is_short and is_tall and (axes.col in stage.inner or isinstance(axes.extent(axes.col), int)):
            yield "short rows as columns", _transposed
    if stage.down is not None and stage.down not in stage.inner:
        return
    if stage.inner and bounds(product(stage.extents[axis] for axis in stage.inner))[1] > _SHORT_ROW:
        most = target.vector_cores * (1 if _axis_to_split(stage) == axes.col else STRIP_WIDTH)
        if bounds(product(outer_extents(stage)))[0] <= 2 * most and not _leaves_one_row(axes, target):
            yield "reduction split", partial(_shared_out, None, 2 * most * target.vector_cores)
    if _is_read_twice(axes) and bounds(axes.extent(axes.col))[1] > _LONG_ROW:
        yield "reduction split to stay on chip", partial(_shared_out, _ON_CHIP_PART, _MOST_PARTIALS)


def _narrow_tiles(axes: Orientation) -> Iterator[tuple[str, Orientation]]:
    """Rows of a repeat or less fill a tile only if there are many, which takes a known width and a long axis."""
    stage, (narrowest, widest) = axes.stage, bounds(axes.extent(axes.col))
    if not stage.inner or narrowest > _REPEAT or axes.transposes or not can_turn(axes):
        return
    if axes.reduces_columns and widest > _REPEAT:
        yield "in narrow tiles", axes
    if (height := bounds(axes.extent(axes.row))[0]) < MAX_ROWS:
        for axis, extent in enumerate(stage.extents):
            if axis not in (axes.row, axes.col) and bounds(extent)[1] > height:
                yield f"in narrow tiles down axis {axis}", Orientation(replace(stage, down=axis), axis, axes.col)


def _picks_elements(stage: s.VectorStage) -> bool:
    """Whether it takes a transfer for each element of some tensor, as a small gather does."""
    long = {axis for axis, extent in enumerate(stage.extents) if extent != 1}
    return any(long <= access.indexed_axes for access in stage.loads)


def _is_small(stage: s.VectorStage) -> bool:
    return bounds(product(stage.extents))[1] <= (_FEW_PICKS if _picks_elements(stage) else _SMALL_STAGE)


def _whole(axes: Orientation, _: Additions) -> Candidate:
    return Candidate((axes.stage,))


def _if_narrow(way: _Way, axes: Orientation, additions: Additions, most: int = _REPEAT) -> Candidate:
    """For rows of up to `most` elements. The stage takes their width as a scalar whose range says so."""
    assert axes.col is not None
    width = axes.extent(axes.col)
    extents = with_axis(axes.stage.extents, axes.col, additions.let("width", maximum(1, minimum(most, width))))
    found = way(replace(axes, stage=replace(axes.stage, extents=extents)), additions)
    return found._replace(applies=all_of(found.applies, less(0, width), less_equal(width, most)))


def _transposed(axes: Orientation, additions: Additions) -> Candidate:
    return _if_narrow(_whole, replace(axes, stage=replace(axes.stage, transposed=True)), additions, _SHORT_ROW)


def _axis_to_split(stage: s.VectorStage) -> int:
    return max(stage.inner, key=lambda axis: (bounds(stage.extents[axis])[1], axis == stage.down, -axis))


def _split(axes: Orientation, longest: int | None, most_partials: int, additions: Additions) -> ReductionSplit:
    stage, axis = axes.stage, _axis_to_split(axes.stage)
    unit = 1 if axis != axes.col else _FEW_PICKS // 2 if _picks_elements(stage) else L2_LINE_BYTES // 2
    return ReductionSplit(stage, axis, unit, longest, most_partials, additions)


def _shared_out(longest: int | None, most_partials: int, axes: Orientation, additions: Additions) -> Candidate:
    split = _split(axes, longest, most_partials, additions)
    return Candidate(split.steps(), split.applies)


def _may_combine_in_each_part(axes: Orientation, additions: Additions) -> bool:
    """Every part repeats that for all the rows, so they must be known to be few, and too long for a tile."""
    stage, rows = axes.stage, bounds(product(outer_extents(axes.stage)))[1]
    if stage.inner != {axes.col} or any(access.constant_axes for access in stage.writes):
        return False
    is_long = bounds(axes.extent(axes.col))[0] > _LONG_ROW
    return is_long and rows <= additions.target.vector_cores and takes_one_round(stage, additions)


def _in_two_launches(cores: int, axes: Orientation, additions: Additions) -> Candidate:
    split = _split(axes, None, _MOST_PARTIALS, additions)
    return Candidate(split.in_two_launches(cores), split.applies)


def _leaves_one_row(axes: Orientation, target: Target) -> bool:
    """Whether a tile would hold only one row of a core's part, and one too short to repay each instruction's start."""
    (low, high), rows = bounds(axes.extent(axes.col)), bounds(product(outer_extents(axes.stage)))[0]
    on_chip = target.vector_cores * _ON_CHIP_PART
    return _is_read_twice(axes) and on_chip < low <= high <= 2 * on_chip and rows > _FEW_ROWS


def _is_read_twice(axes: Orientation) -> bool:
    return axes.stage.inner == {axes.col} and max(axes.stage.rounds) > 1
