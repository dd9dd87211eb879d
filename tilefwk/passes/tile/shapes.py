"""Choose which two axes of a vector stage a tile spans, and how large it is."""

from __future__ import annotations

import math
from itertools import permutations

from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims
from tilefwk.passes.stages import Fold, Load, VectorStage, args_of
from tilefwk.symbolic import Expr, Facts, align_up, bounds, less, static_upper
from tilefwk.target import BLOCK_BYTES, MAX_DMA_ROWS, VECTORS_PER_CUBE

MAX_ROWS = 240  # One vector instruction takes at most 255 repeats, and a narrow tile spends one on each row.
_WIDEST_LANES = BLOCK_BYTES  # Columns that make a whole block of any dtype.
_LINE_ELEMENTS = 128  # Tiles that split a row do so at whole L2 lines, for float32.
_UNKNOWN_WIDTH = 1024  # Wide enough for efficient DMA, should the rows turn out long.
_STREAMING_ROWS = 8
_COLUMN_SUM_WIDTH = 256


@frozen
class Orientation:
    """A stage with the axes of its tiles chosen. The others are plain loops."""

    stage: VectorStage
    row: int | None
    col: int | None

    def extent(self, axis: int | None) -> Expr:
        return 1 if axis is None else self.stage.extents[axis]

    def steps(self, strides: Dims) -> tuple[Expr, Expr]:
        """The strides down and across a tile."""
        return 0 if self.row is None else strides[self.row], 0 if self.col is None else strides[self.col]

    @property
    def lanes(self) -> int:
        """What a tile's width must be a multiple of."""
        return BLOCK_BYTES // min(4, *(term.dtype.itemsize for term in self.stage.terms))

    @property
    def transposes(self) -> bool:
        """Whether some access is not contiguous across a tile."""
        return any(self.steps(access.strides)[1] not in (0, 1) for access in (*self.stage.reads, *self.stage.writes))

    @property
    def rereads(self) -> bool:
        """Whether a fold's result goes back into work along the inner axes, so that streaming reads them again."""
        stage = self.stage
        after_fold: list[bool] = []
        for term in stage.terms:
            after_fold.append(isinstance(term, Fold) or any(after_fold[arg] for arg in args_of(term)))
        along_inner = [
            store.term for store in stage.stores if any(store.access.strides[axis] != 0 for axis in stage.inner)
        ]
        return bool(stage.inner) and (
            bool(along_inner) or any(after_fold[term.args[0]] for term in stage.terms if isinstance(term, Fold))
        )


@frozen
class VectorPlan:
    axes: Orientation
    rows: int  # A tile's capacity.
    cols: int
    streams: bool  # Whether the inner axes take a loop for each round of folds, rather than fitting in one tile.
    facts: Facts
    halved: int | None = None  # The axis whose halves go to the two vector cores of a mixed block.

    @property
    def stage(self) -> VectorStage:
        return self.axes.stage


def half_of(extent: Expr) -> int:
    """What each vector core of a block takes, in whole blocks of float32."""
    return align_up(-(-int(bounds(extent)[1]) // VECTORS_PER_CUBE), 8)


def orient(stage: VectorStage, keeps_rows: bool) -> Orientation:
    """If `keeps_rows`, a matrix is not flattened, since its neighbours or the author count on its rows."""
    stage = _collapse(stage, keeps_rows or stage.tiling.vec is not None)
    axes = range(len(stage.extents))
    if not axes:
        return Orientation(stage, None, None)
    accesses = [access.strides for access in (*stage.reads, *stage.writes)]

    def cost(axis: int) -> tuple[int, bool, int]:
        gaps = sum(strides[axis] not in (0, 1) for strides in accesses)
        return gaps, all(strides[axis] != 1 for strides in accesses), -axis

    col = min(axes, key=cost)
    gapped = [strides for strides in accesses if strides[col] not in (0, 1)]
    candidates = [axis for axis in axes if axis != col and all(strides[axis] in (0, 1) for strides in gapped)]
    if stage.inner:  # A tile is folded across or down, not both.
        candidates = [axis for axis in candidates if (axis in stage.inner) != (col in stage.inner)]
    row = max(candidates, key=lambda axis: (min(bounds(stage.extents[axis])[1], MAX_ROWS), axis), default=None)
    return Orientation(stage, row, col)


def _collapse(stage: VectorStage, keeps_rows: bool) -> VectorStage:
    """Join the axes that every access runs through without a break."""
    rank, strides = len(stage.extents), set(stage.strides)
    for outer, inner in permutations(range(rank), 2):
        if (outer in stage.inner) != (inner in stage.inner) or (keeps_rows and inner == rank - 1):
            continue
        if all(steps[outer] == steps[inner] * stage.extents[inner] for steps in strides):
            extents = tuple(n * stage.extents[outer] if axis == inner else n for axis, n in enumerate(stage.extents))
            return _collapse(stage.keeping([axis for axis in range(rank) if axis != outer], extents), keeps_rows)
    return stage


def bytes_per_element(axes: Orientation, copies: int) -> int:
    """A low estimate of the UB that each element of a tile takes. Allocation has the last word."""
    stage = axes.stage
    moved = [
        access.dtype.itemsize
        for access in (*stage.reads, *stage.writes)
        if all(axis is None or access.strides[axis] != 0 for axis in (axes.row, axes.col))
    ]
    is_widened = any(term.dtype.itemsize > min(moved, default=0) for term in stage.terms if not isinstance(term, Load))
    return max(4, copies * sum(moved) + 4 * is_widened + 2 * bool(stage.inner))


def plan_vector(axes: Orientation, elements: int, facts: Facts, in_block: bool, is_mixed: bool) -> VectorPlan:
    """The plan for tiles of about `elements`."""
    stage = axes.stage
    halved = _halved_axis(axes) if is_mixed else None
    most_rows, most_cols = (
        half_of(axes.extent(axis)) if axis is not None and axis == halved else bounds(axes.extent(axis))[1]
        for axis in (axes.row, axes.col)
    )
    # In a block, every stage pads a width alike, so that a value can stay on chip from one to the next.
    lanes = _WIDEST_LANES if in_block else max(axes.lanes, 16) if axes.transposes else axes.lanes
    if stage.tiling.vec:
        rows, cols = stage.tiling.vec if axes.row is not None else (1, stage.tiling.vec[1])
    else:
        cols = _width(axes, elements, most_rows, most_cols, lanes)
        rows = int(max(1, min(elements // align_up(cols, lanes), most_rows, MAX_ROWS)))
        if in_block and 8 < rows < most_rows:
            rows = 8 * (rows // 8) if math.isinf(most_rows) else _even_share(int(most_rows), rows // 8 * 8, 8)
    cols = align_up(cols, lanes)

    fits = {axes.row: most_rows <= rows, axes.col: most_cols <= cols}
    is_one_tile = all(fits.get(axis, False) for axis in stage.inner)
    # With nothing to fold there is no tile, but the folds' identities must still be stored.
    stores_folds = any(store.access.strides[axis] == 0 for store in stage.stores for axis in stage.inner)
    may_be_empty = not all(facts.proves(less(0, stage.extents[axis])) for axis in stage.inner)
    return VectorPlan(axes, rows, cols, not is_one_tile or (stores_folds and may_be_empty), facts, halved)


def _halved_axis(axes: Orientation) -> int | None:
    spread = [axis for axis in range(len(axes.stage.extents)) if axis not in axes.stage.inner]
    if not spread or not set(spread) <= {axes.row, axes.col}:
        return None
    axis = axes.row if axes.row in spread else axes.col
    return axis if static_upper(axes.extent(axis)) is not None else None


def _width(axes: Orientation, elements: int, most_rows: float, most_cols: float, lanes: int) -> int:
    inner = axes.stage.inner
    if axes.transposes:
        widest = min(MAX_DMA_ROWS, elements if axes.row is None else max(math.isqrt(elements), elements / most_rows))
    elif axes.row in inner:
        widest = min(elements, max(_COLUMN_SUM_WIDTH, elements / max(1, most_rows)))
    elif most_cols <= elements // lanes * lanes or axes.row is None:
        widest = elements
    elif axes.col in inner:
        widest = elements / max(1, min(most_rows, _STREAMING_ROWS))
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
