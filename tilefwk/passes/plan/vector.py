"""Choose which two axes of a vector stage a tile spans, and how large it is."""

from __future__ import annotations

import math
from itertools import permutations

from tilefwk.ir.common import Dims
from tilefwk.ir.schedule import Compute, Load, Primitive, Ramp, VectorStage
from tilefwk.ir.schedule.patches import has_weaves
from tilefwk.ir.schedule.plans import Orientation, VectorPlan, half_of, tile_count
from tilefwk.ir.schedule.runs import DenseRun, runs_along
from tilefwk.passes.memo import once_per_node
from tilefwk.passes.plan.budget import Budget
from tilefwk.symbolic import Expr, Facts, align_up, bounds, ceil_div, less, maximum, minimum, product, static_upper
from tilefwk.target import BLOCK_BYTES, L2_LINE_BYTES, SECTOR_BYTES

MAX_ROWS = 240  # One vector instruction takes at most 255 repeats, and a narrow tile spends one on each row.
_WIDEST_LANES = BLOCK_BYTES  # Columns that make a whole block of any dtype.
_LINE_ELEMENTS = 128  # Tiles that split a row do so at whole L2 lines, for float32.
_UNKNOWN_WIDTH = 1024  # Wide enough for efficient DMA, should the rows turn out long.
_SHORT_ROW = 64  # Less than a repeat of float32.
STREAMING_ROWS = 8
_BURSTS_IN_A_TRANSFER = 16  # As many take as long as one that the scalar unit has to work out.
STRIP_WIDTH = 256  # The least for a tile that holds whole columns. Longer ones are streamed, in wide tiles.
_LINES_OF_A_STRIP = 4
_COSTLY_OPS = 12  # On each element. They hide the loads of even the narrowest strips.
# Nothing overlaps with a core's first load or last store, so it takes a few tiles, as long as they are not small.
_OVERLAPPING_WAVES = 4
_OVERLAPPING_TILE = 8192
_FEWEST_LINES = 4
MODEST_TILE = 4096  # An elementwise instruction on this many elements still spends most of its time on them.


def needs_patches(stage: VectorStage) -> bool:
    """Whether it has taps, or stores that take turns along a run and are best woven.

    Weaving transposes, so it takes a matrix. Any other stage interleaves with a gather.
    """
    if stage.is_stencil or not has_weaves(stage):
        return stage.is_stencil
    stage = collapse(stage, False)
    loads = (run for axis in range(len(stage.extents)) for run in runs_along(stage, axis)[0])
    is_matrix = sum(bounds(extent)[1] >= _FEWEST_LINES for extent in stage.extents) > 1
    return is_matrix and all(run.step == 1 and run.first.is_plain for run in loads)


@once_per_node
def orient(stage: VectorStage, keeps_rows: bool) -> Orientation:
    """If `keeps_rows`, a matrix is not flattened, since its neighbours or the author count on its rows."""
    has_short_rows = len(stage.extents) > 2 and bounds(stage.extents[-1])[1] < _SHORT_ROW
    stage = collapse(stage, (keeps_rows and not has_short_rows) or stage.tiling.vec is not None)
    axes = range(len(stage.extents))
    if not axes:
        return Orientation(stage, None, None)
    runs = [[run for side in runs_along(stage, axis) for run in side] for axis in axes]

    def cost(axis: int) -> tuple[int, bool, int]:
        gaps = sum(_gap_cost(run, axis) for run in runs[axis])
        return (
            gaps + (gaps and _short_rows_repeated(stage, axis)),
            all(run.strides[axis] != 1 for run in runs[axis]),
            -axis,
        )

    col = min(axes, key=cost)
    gapped = [run.strides for run in runs[col] if run.strides[col] not in (0, 1)]
    candidates = [axis for axis in axes if axis != col and all(strides[axis] in (0, 1) for strides in gapped)]
    if stage.down in candidates:
        candidates = [stage.down]
    elif stage.inner:  # A tile is best reduced across or down, and not both ways or neither.
        candidates = [axis for axis in candidates if (axis in stage.inner) != (col in stage.inner)]
    row = max(candidates, key=lambda axis: (min(bounds(stage.extents[axis])[1], MAX_ROWS), axis), default=None)
    if stage.transposed and row is not None and can_turn(Orientation(stage, row, col)):
        row, col = col, row
    return Orientation(stage, row, col)


def _gap_cost(run: DenseRun, axis: int) -> int:
    """A gap takes a burst for each element, and an uneven one a whole transfer."""
    return 0 if run.strides[axis] in (0, 1) else _BURSTS_IN_A_TRANSFER if axis in run.first.uneven_axes else 1


def _short_rows_repeated(stage: VectorStage, col: int) -> int:
    """Each takes an instruction for each row of a tile. If a tile is transposed anyway, it had better be a column."""
    pixels = [axis for axis, extent in enumerate(stage.extents) if axis != col and bounds(extent)[1] > _SHORT_ROW]
    if bounds(stage.extents[col])[1] > _SHORT_ROW or not any(
        each.strides[a] == 1 for each in stage.writes for a in pixels
    ):
        return 0
    return sum(each.strides[col] == 1 and not each.constant_axes.isdisjoint(pixels) for each in stage.loads)


def can_turn(axes: Orientation) -> bool:
    """Whether tiles could hold its rows as columns."""
    return all(access.is_plain and axes.steps(access.strides)[1] in (0, 1) for access in axes.stage.footprints)


def collapse(stage: VectorStage, keeps_rows: bool) -> VectorStage:
    """Join the axes that every access runs through without a break."""
    rank, strides = len(stage.extents), set(stage.strides)
    for outer, inner in permutations(range(rank), 2):
        if (outer in stage.inner) != (inner in stage.inner) or (keeps_rows and inner == rank - 1):
            continue
        if all(steps[outer] == steps[inner] * stage.extents[inner] for steps in strides):
            extents = tuple(n * stage.extents[outer] if axis == inner else n for axis, n in enumerate(stage.extents))
            return collapse(stage.keeping([axis for axis in range(rank) if axis != outer], extents), keeps_rows)
    return stage


def bytes_per_element(axes: Orientation, copies: int) -> int:
    """A low estimate of the UB that each element of a tile takes. Allocation has the last word."""
    stage = axes.stage
    runs = [run for run in axes.runs if all(axis is None or run.strides[axis] != 0 for axis in (axes.row, axes.col))]
    moved = [run.first.dtype.itemsize for run in runs for _ in range(run.width)]
    computed = (term for term in stage.terms if not isinstance(term, Load | Ramp))
    is_widened = any(term.dtype.itemsize > min(moved, default=0) for term in computed)
    return max(
        4,
        copies * sum(moved)
        + 4 * is_widened
        + (4 if axes.row in stage.inner else 2) * bool(stage.inner)
        + 8 * any(map(axes.packs, stage.writes))
        + sum(run.first.dtype.itemsize * len(run.accesses) for run in runs if run.step != 1),
    )


def plan_vector(stage: VectorStage, facts: Facts, budget: Budget) -> VectorPlan:
    in_block = budget.in_block
    axes = orient(stage, in_block)
    stage, elements = axes.stage, max(BLOCK_BYTES, budget.ub_bytes // bytes_per_element(axes, budget.copies))
    if budget.favours_reductions and not stage.inner and not axes.transposes:
        elements = min(elements, MODEST_TILE)
    halved = _halved_axis(axes) if budget.is_mixed else None
    most_rows, most_cols = (
        half_of(axes.extent(axis)) if axis is not None and axis == halved else bounds(axes.extent(axis))[1]
        for axis in (axes.row, axes.col)
    )
    # In a block, every stage pads a width alike, so that a value can stay on chip from one to the next.
    lanes = _WIDEST_LANES if in_block else max(axes.lanes, 16) if axes.transposes else axes.lanes
    if stage.tiling.vec:
        rows, cols = stage.tiling.vec if axes.row is not None else (1, stage.tiling.vec[1])
    else:
        cols = _width(axes, elements, most_rows, most_cols, lanes, budget)
        if axes.reduces_columns and not in_block:
            cols = int(min(cols, bounds(strip_width(axes))[1]))
        rows = int(max(1, min(elements // align_up(cols, lanes), most_rows, MAX_ROWS)))
        if _only_columns_align(axes) and not in_block and rows < most_rows:
            rows = rows // _sector(stage) * _sector(stage) or rows
        elif not budget.has_residents and most_rows < math.inf:
            rows = _even_share(max(1, int(most_rows)), rows, 1)
        elif in_block and 8 < rows < most_rows:
            rows = 8 * (rows // 8) if math.isinf(most_rows) else _even_share(int(most_rows), rows // 8 * 8, 8)
    cols = align_up(cols, lanes)

    fits = {axes.row: most_rows <= rows, axes.col: most_cols <= cols}
    is_one_tile = all(fits.get(axis, False) for axis in stage.inner)
    # With nothing to reduce there is no tile, but the reductions' identities must still be stored.
    stores_reduced = any(store.access.strides[axis] == 0 for store in stage.stores for axis in stage.inner)
    may_be_empty = not all(facts.proves(less(0, stage.extents[axis])) for axis in stage.inner)
    steps, streams = (
        _steps(axes, rows, cols, not in_block and stage.tiling.vec is None),
        not is_one_tile or (stores_reduced and may_be_empty),
    )
    return VectorPlan(stage, axes.row, axes.col, rows, cols, steps, streams, halved)


def _steps(axes: Orientation, rows: int, cols: int, may_shrink: bool) -> Dims:
    """How far a tile goes along each axis. Tiles shrink until the last wave has one for each core."""
    stage = axes.stage
    steps: dict[int, Expr] = dict.fromkeys(range(len(stage.extents)), 1)
    steps |= {axis: step for axis, step in ((axes.row, rows), (axes.col, cols)) if axis is not None}
    spread = [axis for axis in steps if axis not in stage.inner and tile_count(stage.extents[axis], steps[axis]) != 1]
    spread = spread or [axis for axis in (axes.row, axes.col) if axis is not None and axis not in stage.inner][:1]
    if may_shrink and axes.col is not None and axes.reduces_columns and spread != [axes.col]:
        steps[axes.col] = minimum(cols, strip_width(axes))
    elif may_shrink and len(spread) == 1 and (axis := spread[0]) in (axes.row, axes.col):
        extent, (other, unit) = stage.extents[axis], (cols, 1) if axis == axes.row else (rows, _sector(stage))
        waves = [ceil_div(extent, stage.cores * step) for step in (steps[axis], max(1, _OVERLAPPING_TILE // other))]
        pieces = stage.cores * maximum(
            1, waves[0], 1 if axes.row in stage.inner else minimum(_OVERLAPPING_WAVES, waves[1])
        )
        unit *= L2_LINE_BYTES // SECTOR_BYTES if axis == axes.col and not stage.inner else 1
        steps[axis] = minimum(steps[axis], maximum(1, ceil_div(extent, pieces * unit)) * unit)
    elif may_shrink and axes.row is not None and axes.row in spread and axes.col in stage.inner:
        others = product(stage.extents[axis] for axis in spread if axis != axes.row)
        pieces = maximum(1, stage.cores // maximum(1, others))
        steps[axes.row] = minimum(rows, maximum(1, ceil_div(stage.extents[axes.row], pieces)))
    return tuple(steps.values())


def streamed_rows(axes: Orientation, elements: int) -> int:
    """Rows of any length may turn out short, so they are reduced several at a time. Long ones fill a tile."""
    low, high = bounds(axes.extent(axes.col))
    may_be_short = axes.col in axes.stage.inner and low < elements and math.isinf(high)
    return int(max(1, min(bounds(axes.extent(axes.row))[1], STREAMING_ROWS))) if may_be_short else 1


def narrowest_strip(axes: Orientation) -> int:
    """For a tile to hold whole columns. A row that starts within a line of L2 moves one more, so it should be long.

    But the shortest that fills a repeat is better than streaming, if each pass would do costly work again.
    """
    if axes.rereads and _ops_before_reducing(axes.stage) >= _COSTLY_OPS:
        return _SHORT_ROW
    pitches = ((axes.steps(access.strides)[0], access.dtype.itemsize) for access in axes.stage.loads)
    odd = [size for pitch, size in pitches if isinstance(pitch, int) and pitch * size % L2_LINE_BYTES]
    is_wide = bounds(axes.extent(axes.col))[0] > STRIP_WIDTH
    return _LINES_OF_A_STRIP * L2_LINE_BYTES // min(odd) if odd and is_wide and not axes.rereads else STRIP_WIDTH


def _ops_before_reducing(stage: VectorStage) -> int:
    first = (term for term, number in zip(stage.terms, stage.rounds, strict=True) if number == 0)
    return sum(isinstance(term, Compute | Primitive) for term in first)


def _sector(stage: VectorStage) -> int:
    return SECTOR_BYTES // min(4, *(access.dtype.itemsize for access in (*stage.loads, *stage.writes)))


def _only_columns_align(axes: Orientation) -> bool:
    """Whether a tile that transposes has its columns start on sectors of GM, but not its rows.

    Columns of one sector then waste nothing, and leave room for rows so long that their ends matter little.
    """
    steps, unit = [axes.steps(run.strides) for run in axes.runs], _sector(axes.stage)
    columns, rows = [across for down, across in steps if down == 1], [down for down, across in steps if across == 1]
    is_known = all(isinstance(step, int) for step in (*rows, *columns)) and not axes.stage.inner
    pitches = [step for step in columns if step != 0]
    return is_known and bool(pitches) and all(n % unit == 0 for n in pitches) and any(n % unit != 0 for n in rows)


def strip_width(axes: Orientation) -> Expr:
    """Where tiles are reduced downwards, how many columns a core takes if all are to have some, in whole sectors."""
    stage, unit = axes.stage, _sector(axes.stage)
    others = product(n for axis, n in enumerate(stage.extents) if axis not in stage.inner and axis != axes.col)
    return maximum(1, ceil_div(axes.extent(axes.col), maximum(1, stage.cores // maximum(1, others)) * unit)) * unit


def _halved_axis(axes: Orientation) -> int | None:
    spread = [axis for axis in range(len(axes.stage.extents)) if axis not in axes.stage.inner]
    if not spread or not set(spread) <= {axes.row, axes.col}:
        return None
    axis = axes.row if axes.row in spread else axes.col
    if axes.transposes and len(spread) == 2 and _has_short_columns(axes):
        axis = axes.col
    return axis if static_upper(axes.extent(axis)) is not None else None


def _has_short_columns(axes: Orientation) -> bool:
    """Whether half a column would be a burst of less than a sector, while half a row would be long."""
    rows, cols = (bounds(axes.extent(axis))[1] for axis in (axes.row, axes.col))
    return rows / 2 < _sector(axes.stage) <= cols / 4


def _width(axes: Orientation, elements: int, most_rows: float, most_cols: float, lanes: int, budget: Budget) -> int:
    inner, dma_rows = axes.stage.inner, budget.target.arch.max_dma_rows
    if axes.transposes:
        tallest = max(1, min(most_rows, _sector(axes.stage)) if _only_columns_align(axes) else most_rows)
        side = math.isqrt(elements)
        side = side // _SHORT_ROW * _SHORT_ROW or side  # An op with a scalar takes whole repeats for each row.
        widest = min(dma_rows, elements if axes.row is None else max(side, elements / tallest))
    elif axes.reduces_columns:
        widest = elements / (STREAMING_ROWS if most_rows * narrowest_strip(axes) > elements else max(1, most_rows))
    elif most_cols <= elements // lanes * lanes or axes.row is None:
        widest = elements
    elif axes.col in inner:
        widest = elements if budget.long_rows else elements / streamed_rows(axes, elements)
    else:
        widest = elements if most_cols < math.inf else min(elements, max(_UNKNOWN_WIDTH, elements / max(1, most_rows)))
    widest = max(lanes, int(widest) // lanes * lanes)
    if most_cols <= widest:
        return max(1, int(most_cols))
    unit = _LINE_ELEMENTS * 2 if widest >= 4 * _LINE_ELEMENTS else lanes
    return widest // unit * unit if math.isinf(most_cols) else _even_share(int(most_cols), widest // unit * unit, unit)


def _even_share(total: int, most: int, unit: int) -> int:
    """The least multiple of `unit` that cuts `total` into no more pieces than `most` does."""
    pieces = -(-total // most)
    return align_up(-(-total // pieces), unit)
