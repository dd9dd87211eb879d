"""Choose a matmul's tiles: what L0C holds of the result, and how much of K is in L1 and in L0 at a time."""

from __future__ import annotations

from dataclasses import replace

from tilefwk.dtypes import TileOpFormat
from tilefwk.ir.schedule import Access, CubeStage
from tilefwk.ir.schedule.plans import CubePlan, tile_count
from tilefwk.passes.plan.budget import Budget
from tilefwk.passes.sync.pipeline import DEFAULT_COPIES
from tilefwk.symbolic import Expr, Facts, align_up, bounds, ceil_div, maximum, minimum, product, static_upper
from tilefwk.target import L2_LINE_BYTES, Space, Target, square_fractal

_TILE_M = 128  # The fewest rows that keep the cube busy while L0B's path, the narrower one, brings the next operand.
NARROW_TILE = 128
_LEAST_SIDE = 32
_SHALLOW = 512
_MAX_DEPTH = 512
_BIAS_ROOM = 4096
_ROWS_PER_BAND = 16


def most_area(target: Target) -> int:
    """The elements of the largest output tile. The cube sums in 4 bytes."""
    return target.memory(Space.L0C).size // 4


def most_depth(target: Target, m: int, n: int, itemsize: int) -> int:
    """How much of K a tile of m x n can take at a step, with two copies of each operand in L0."""
    return target.memory(Space.L0A).size // 2 // (max(m, n) * itemsize)


def plan_cube(stage: CubeStage, facts: Facts, budget: Budget) -> CubePlan:
    target, copies, cores = budget.target, budget.copies, budget.cores
    stage = _batch_as_rows(stage)
    itemsize, side = stage.a.access.dtype.itemsize, square_fractal(stage.a.access.dtype)

    def at_most(limit: int, extent: Expr) -> int:
        return min(limit // side * side, align_up(max(1, static_upper(extent) or limit), side))

    m_step: Expr
    n_step: Expr
    if stage.tiling.cube:
        m, n, k_l0 = (align_up(size, side) for size in stage.tiling.cube)
        m_step, n_step = m, n
    else:
        # A shallow product spends as long draining L0C as filling it, so it takes half, and overlaps the two.
        area = most_area(target) // (2 if bounds(stage.k)[1] <= _SHALLOW else 1)
        n = at_most(area // _TILE_M, stage.n)
        m = at_most(min(area // n, 2 * _TILE_M), stage.m)
        m_step, n_step = _fill_the_chip(stage, m, n, cores) if cores > 1 else (m, n)
        n_step = minimum(n_step, NARROW_TILE) if budget.narrow else n_step
        m, n = (int(bounds(step)[1]) for step in (m_step, n_step))
        k_l0 = at_most(min(most_depth(target, m, n, itemsize), _MAX_DEPTH), stage.k)
        k_l0 = k_l0 if k_l0 >= bounds(stage.k)[1] else 1 << k_l0.bit_length() - 1  # Loads then start on L2 lines.
    room = (target.memory(Space.L1).size - (_BIAS_ROOM if stage.bias else 0)) // copies // itemsize

    def can_double(depth: int, needed: int) -> bool:
        return needed <= room and depth < min(_MAX_DEPTH, bounds(stage.k)[1])

    depth = k_l0
    while can_double(depth, 2 * depth * (m + n)):
        depth *= 2
    # A transfer pays for each row, so what room is left goes to longer rows for an operand that runs along K.
    # In a block, other matmuls share L1.
    is_spare = cores > 1 and copies == DEFAULT_COPIES
    longer_a = is_spare and not stage.a.transposed and can_double(depth, depth * (2 * m + n))
    longer_b = is_spare and not longer_a and stage.b.transposed and can_double(depth, depth * (m + 2 * n))
    return CubePlan(stage, m_step, n_step, m, n, depth << longer_a, depth << longer_b, k_l0, _ROWS_PER_BAND)


def _fill_the_chip(stage: CubeStage, m: int, n: int, cores: int) -> tuple[Expr, Expr]:
    """Tiles of at most m x n take some number of waves. Make them as small as still takes no more, so none idles."""
    side = square_fractal(stage.a.access.dtype)
    batch = maximum(1, product(stage.batch))
    row_tiles, col_tiles = maximum(1, tile_count(stage.m, m)), maximum(1, tile_count(stage.n, n))
    places = ceil_div(batch * row_tiles * col_tiles, cores) * cores // batch

    def share(extent: Expr, pieces: Expr, unit: int, most: int) -> Expr:
        return minimum(most, maximum(_LEAST_SIDE, ceil_div(extent, maximum(1, pieces) * unit) * unit))

    # A transfer moves aligned pieces of half an L2 line or a whole one, so rows that straddle them cost double.
    line = L2_LINE_BYTES // 2 // stage.a.access.dtype.itemsize
    is_n_contiguous = stage.b.format is TileOpFormat.ND and not stage.b.transposed
    n_step = share(stage.n, places // row_tiles, line if is_n_contiguous else side, n)
    m_step = share(stage.m, places // maximum(1, tile_count(stage.n, n_step)), line if stage.a.transposed else side, m)
    return m_step, n_step


def _batch_as_rows(stage: CubeStage) -> CubeStage:
    """A batch of matrices that follow one another and meet the same B is one taller matrix."""
    while stage.batch and stage.a.format is TileOpFormat.ND and not stage.a.transposed:
        (*_, a_next, a_row, _), (*_, out_next, out_row, _) = stage.a.access.strides, stage.out.strides
        if stage.m == 1:
            a_row, out_row = a_next, out_next
        follows = (a_next, out_next) == (a_row * stage.m, out_row * stage.m) and a_row != 0
        if stage.batch[-1] == 1:
            a_row, out_row = stage.a.access.strides[-2], stage.out.strides[-2]
        elif not follows or stage.b.access.strides[-3] != 0:
            break

        def merged(access: Access, row: Expr) -> Access:
            return replace(access, strides=(*access.strides[:-3], row, access.strides[-1]))

        stage = replace(
            stage,
            batch=stage.batch[:-1],
            m=stage.batch[-1] * stage.m,
            a=replace(stage.a, access=merged(stage.a.access, a_row)),
            b=replace(stage.b, access=merged(stage.b.access, stage.b.access.strides[-2])),
            out=merged(stage.out, out_row),
        )
    return stage
