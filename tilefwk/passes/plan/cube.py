"""A matmul's tiles: what L0C holds of the result, and how much of K is in L1 and in L0 at a time."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

from tilefwk.dtypes import TileOpFormat, float32
from tilefwk.ir.graph import Tiling
from tilefwk.ir.schedule import Access, CubeStage, CubeTiles, Matrix, Step, SumOfProducts
from tilefwk.ir.schedule.plans import CubePlan, tile_count
from tilefwk.ir.schedule.tiling import Namer
from tilefwk.passes.plan.budget import Budget
from tilefwk.passes.sync.pipeline import DEFAULT_COPIES
from tilefwk.symbolic import Expr, Facts, align_up, bounds, ceil_div, maximum, minimum, product, static_upper
from tilefwk.target import BLOCK_BYTES, FRACTAL_ROWS, L2_LINE_BYTES, Space, Target, square_fractal

SUM_BYTES = 4  # The cube sums in float32 or int32.
ROWS_PER_BAND = 16
_SIDE = 128  # The fewest rows that keep the cube busy while L0B's path, the narrower one, brings the next operand.
_LEAST_SIDE = 32
_SHALLOW = 512  # Up to this K, a tile's drain is long enough beside its products to be worth hiding.
_MAX_DEPTH = 512  # Of a chunk of K.
# Of L1. A transfer pays for each row, and moves no less than this, so block scales come for several chunks at once.
_SCALES_IN_A_ROW = L2_LINE_BYTES // 4
_LONG_BURST = 2 * L2_LINE_BYTES  # Chunks of bytes go deeper, until their rows are as long as those of 16 bits.
_FEWEST_CHUNKS = 4  # Nothing overlaps with the load of the first.
_BIAS_ROOM = 4096  # Bytes of L1.


def _at_most(limit: int, extent: Expr, side: int) -> int:
    return min(limit // side * side, align_up(max(1, static_upper(extent) or limit), side))


def _fitted(stage: CubeStage, m: int, n: int) -> tuple[int, int]:
    side = square_fractal(stage.a.access.dtype)
    return _at_most(m, stage.m, side), _at_most(n, stage.n, side)


def tile_shapes(stage: CubeStage, target: Target) -> list[tuple[int, int]]:
    """Wide, tall and square tiles that fill L0C, and one that takes half."""
    area = target.memory(Space.L0C).size // SUM_BYTES
    shapes = (_SIDE, area // _SIDE), (area // _SIDE, _SIDE), _squarest(stage, area)
    return list(dict.fromkeys([*(_fitted(stage, m, n) for m, n in shapes), half_tile(stage, target)]))


def _squarest(stage: CubeStage, area: int) -> tuple[int, int]:
    """If the rows do not fill its height, the rest of the area goes to its width, which can save a wave."""
    unit = square_fractal(stage.a.access.dtype)
    side = math.isqrt(area) // unit * unit
    if not isinstance(stage.m, int) or stage.m <= side:
        return side, side
    rows = max(_SIDE, align_up(math.ceil(stage.m / math.ceil(stage.m / side)), unit))
    return rows, area // rows


def wide_tiles(stage: CubeStage, target: Target) -> list[tuple[int, int]]:
    """Those that fill L0C, and slightly narrower ones, which leave L1 room for a bias beside its longest rows."""
    area, unit = target.memory(Space.L0C).size // SUM_BYTES, square_fractal(stage.a.access.dtype)
    shapes = ((m, (area // m // unit - less) * unit) for m in range(_SIDE, math.isqrt(area), unit) for less in range(3))
    return [_fitted(stage, m, n) for m, n in shapes if m < n]


def half_tile(stage: CubeStage, target: Target) -> tuple[int, int]:
    """One that drains from L0C while the next fills."""
    return _fitted(stage, _SIDE, target.memory(Space.L0C).size // SUM_BYTES // 2 // _SIDE)


def even_tiles(stage: CubeStage, shape: tuple[int, int], cores: int, let: Namer) -> CubeTiles:
    """Tiles of `shape` take some number of waves. Make them as small as still takes no more, so that no core idles."""
    (m, n), (m_unit, n_unit) = shape, step_units(stage)
    batch = maximum(1, product(stage.result_extents[:-2]))
    row_tiles, col_tiles = maximum(1, tile_count(stage.m, m)), maximum(1, tile_count(stage.n, n))
    places = let("places", ceil_div(batch * row_tiles * col_tiles, cores) * cores // batch)
    n_step = let("tile_cols", even_step(stage.n, places // row_tiles, n_unit, n))
    rows = places // maximum(1, tile_count(stage.n, n_step))
    m_step = let("tile_rows", even_step(stage.m, rows, m_unit, m))
    m, n = (align_up(int(bounds(step)[1]), square_fractal(stage.a.access.dtype)) for step in (m_step, n_step))
    return CubeTiles(m, n, m_step, n_step)


def step_units(stage: CubeStage) -> tuple[int, int]:
    """A transfer moves aligned pieces of half an L2 line or a whole one, so rows that straddle them cost double."""
    (m_unit, n_unit), line = stage.tile_units, L2_LINE_BYTES // 2 // stage.a.access.dtype.itemsize
    is_n_contiguous = stage.b.format is TileOpFormat.ND and not stage.b.transposed
    return line if stage.a.transposed else m_unit, line if is_n_contiguous else n_unit


def even_step(extent: Expr, pieces: Expr, unit: int, most: int) -> Expr:
    return minimum(most, maximum(_LEAST_SIDE, ceil_div(extent, maximum(1, pieces) * unit) * unit))


def block_tiles(stage: CubeStage, target: Target, area: int, room: int, placed: Collection[str] = ()) -> CubeTiles:
    """For a matmul that one core does alone, with `area` elements of L0C and `room` bytes of L1 to keep operands in.

    `placed` are the matrices that its block has on chip already.
    """
    on_chip = {name: 0 for name in "ab" if getattr(stage, name).access.buffer in placed}
    if on_chip:  # The other operand then takes the turn of a chunk, and needs as many copies.
        room = min(room, (target.memory(Space.L1).size - room_to_keep(target)) // DEFAULT_COPIES)

    def filling(area: int) -> CubeTiles:
        _, n = _fitted(stage, 0, area // _SIDE)
        m, _ = _fitted(stage, min(area // n, 2 * _SIDE), 0)
        return CubeTiles(m, n, m, n)

    def keeping(tiles: CubeTiles, least_uses: int) -> CubeTiles | None:
        uses = {"a": bounds(tile_count(stage.n, tiles.n))[1], "b": bounds(tile_count(stage.m, tiles.m))[1]}
        uses |= on_chip
        kept = replace(tiles, kept=max(uses, key=uses.__getitem__))
        return kept if uses[kept.kept] >= least_uses and kept_bytes(stage, kept, target) <= room else None

    # With half of L0C, a tile drains while the next fills. That pays if K is shallow, or if half the loads are saved.
    half, whole = filling(min(area, _SIDE * _SIDE)), filling(area)
    if bounds(product(stage.extents[axis] for axis in stage.inner))[1] <= _SHALLOW:
        return keeping(half, 2) or half
    # Beside other matmuls it always does, since a whole tile would leave theirs a single copy too.
    return keeping(half, 2 if placed else 4) or keeping(whole, 2) or whole


def room_to_keep(target: Target) -> int:
    """The bytes of L1 that a kept operand may take. The rest holds a few chunks of the other."""
    return target.memory(Space.L1).size * 5 // 8


def step_depth(stage: CubeStage, tiles: CubeTiles, target: Target) -> int:
    """How much of K is in L0A and L0B at a time, with room for two copies."""
    dtype = stage.a.access.dtype
    fitting = target.memory(Space.L0A).size // 2 // (max(tiles.m, tiles.n) * dtype.itemsize)
    depth = _at_most(min(fitting, _MAX_DEPTH), stage.k, stage.k_unit)
    return depth if depth >= bounds(stage.k)[1] else 1 << depth.bit_length() - 1  # Loads then start on L2 lines.


def kept_bytes(stage: CubeStage, tiles: CubeTiles, target: Target) -> float:
    """What the kept operand takes of L1, in whole steps. It is infinite if there is no telling."""
    if not tiles.kept:
        return 0
    if stage.summed or (depth := static_upper(stage.k)) is None:
        return math.inf
    side = tiles.m if tiles.kept == "a" else tiles.n
    return side * align_up(max(1, depth), step_depth(stage, tiles, target)) * stage.a.access.dtype.itemsize


def plan_cube(stage: CubeStage, facts: Facts, budget: Budget) -> CubePlan:
    plan = _with_chunks(stage, budget)
    if isinstance(stage, SumOfProducts):
        return plan
    fastest = min([plan, *_in_strips(plan, budget)], key=partial(_cycles_for_a_step, target=budget.target))
    return _with_scales(fastest, budget) if stage.scales else fastest


def _with_scales(plan: CubePlan, budget: Budget) -> CubePlan:
    stage, longest = plan.stage, max(plan.a_depth, plan.b_depth)
    depth = _at_most(max(longest, _SCALES_IN_A_ROW * stage.block), stage.k, longest)
    # With one copy, their load waits for the cube to finish with the last, and holds up the loads behind it.
    # Late ones keep their place in L1 for the whole of a kernel's loop, which a block's other stages cannot afford.
    return replace(plan, scale_depth=depth, late_scales=not (budget.in_block or plan.tiles.kept or plan.strip))


def plan_alone(stage: CubeStage, tiles: CubeTiles, target: Target) -> CubePlan:
    """As it would be with a launch to itself."""
    room = target.memory(Space.L1).size - int(kept_bytes(stage, tiles, target))
    return plan_cube(replace(stage, tiles=tiles), Facts(), Budget(target, False, False, 1, DEFAULT_COPIES, 0, room))


def _in_strips(plan: CubePlan, budget: Budget) -> Iterator[CubePlan]:
    """If B runs along K, half its columns at a time leave room for longer rows. A then goes to L0A twice."""
    stage, tiles, side = plan.stage, plan.tiles, square_fractal(plan.stage.a.access.dtype)
    is_plain = stage.tiling == Tiling() and not (tiles.kept or stage.summed)
    is_alone = not budget.in_block or (budget.matmuls == 1 and not (budget.is_mixed or budget.placed))
    strip = align_up(tiles.n // 2, side)
    fits = side < strip and 2 * strip * tiles.m * SUM_BYTES <= budget.target.memory(Space.L0C).size
    if is_plain and is_alone and fits and stage.b.transposed and stage.b.format is TileOpFormat.ND:
        narrow, (least, most) = _with_chunks(stage, budget, strip), bounds(stage.k)
        depth = narrow.shortest
        staggered = budget.matmuls == 1 and least > depth  # Their two rings leave no room in L0C for another matmul's.
        is_bare = not (stage.scales or stage.bias)
        if staggered or (is_bare and depth > plan.shortest and most >= _FEWEST_CHUNKS * depth):
            yield replace(narrow, a_depth=depth, b_depth=depth, strip=strip, staggered=staggered)


def _cycles_for_a_step(plan: CubePlan, target: Target) -> float:
    """Of a tile's busiest pipe, for one element of K, with the operands in L2."""
    rates, (m, n), dtype = target.rates, (plan.tiles.m, plan.tiles.n), plan.stage.a.access.dtype
    strips, size = 2 if plan.strip else 1, dtype.itemsize

    def loading(matrix: Matrix, side: int, bursts: float) -> float:
        is_far = bounds(matrix.pitch)[0] > target.arch.max_matrix_stride and matrix.format is TileOpFormat.ND
        return max(
            side * size / rates.l1_fill_rate + bursts * rates.row_cycles, is_far * bursts * rates.transfer_cycles
        )

    extracting = strips * (m * size / rates.l0a_rate + 2 * rates.extract_cycles / plan.k_l0) + n * size / rates.l0b_rate
    fractals = m * n * size / (FRACTAL_ROWS**2 * BLOCK_BYTES) * (rates.float32_cube_cycles if dtype is float32 else 1)
    a, b = plan.stage.a, plan.stage.b
    loads = loading(a, m, 1 if a.transposed else m / plan.a_depth) + loading(b, n, n / plan.b_depth)
    draining = m * n * SUM_BYTES / rates.l0c_drain_rate / max(1, bounds(plan.stage.k)[1])
    waiting = 0 if hides_drains(plan, target) else draining
    return max(loads, max(extracting, fractals + strips * rates.matmul_cycles / plan.k_l0) + waiting)


def hides_drains(plan: CubePlan, target: Target) -> bool:
    """Whether the cube goes on in one half of L0C while the other drains."""
    return plan.staggered or DEFAULT_COPIES * plan.tiles.m * plan.tiles.n * SUM_BYTES <= target.memory(Space.L0C).size


def _with_chunks(stage: CubeStage, budget: Budget, strip: int = 0) -> CubePlan:
    itemsize, side = stage.a.access.dtype.itemsize, square_fractal(stage.a.access.dtype)
    if stage.tiling.cube:
        m, n, k_l0 = map(align_up, stage.tiling.cube, (side, side, stage.k_unit))
        tiles = CubeTiles(m, n, m, n)
    else:
        assert stage.tiles is not None
        tiles, k_l0 = stage.tiles, step_depth(stage, replace(stage.tiles, n=strip or stage.tiles.n), budget.target)
    beside = _scale_bytes(stage, tiles, strip) + (_BIAS_ROOM if stage.bias else 0)
    room = (budget.l1_bytes - beside) // budget.copies // itemsize
    if isinstance(stage, SumOfProducts):  # A short product takes a whole turn, so loads need more turns to run ahead.
        room //= 2
    m = 0 if tiles.kept == "a" or stage.a.access.buffer in budget.placed else tiles.m
    n = 0 if tiles.kept == "b" or stage.b.access.buffer in budget.placed else strip or tiles.n
    is_long = bounds(stage.k)[1] * itemsize > 2 * _LONG_BURST
    deepest = max(_MAX_DEPTH, _LONG_BURST // itemsize if is_long else 0)

    def can_double(depth: int, needed: int) -> bool:
        """A load overlaps with the work on the chunk before, so a few chunks must not differ much in depth."""
        is_lopsided = (
            isinstance(stage.k, int) and 2 * depth < stage.k < 6 * depth and 0 < stage.k % (2 * depth) <= depth
        )
        return needed <= room and depth < min(deepest, bounds(stage.k)[1]) and not is_lopsided

    # Chunks of a row that straddles L2 lines would each fetch a line too many. In a block, other work hides the load.
    whole = align_up(static_upper(stage.k) or room + 1, k_l0)
    if (
        budget.in_block
        and not stage.scales
        and 0 < whole * (m + n) <= room
        and _straddles_lines(stage, bool(m), bool(n))
    ):
        return CubePlan(stage, tiles, whole, whole, k_l0, ROWS_PER_BAND)

    depth = k_l0
    while can_double(depth, 2 * depth * (m + n)):
        depth *= 2
    # A transfer pays for each row, so what room is left goes to longer rows for an operand that runs along K.
    is_spare = budget.copies == DEFAULT_COPIES and m * n > 0
    longer_a = is_spare and not stage.a.transposed and can_double(depth, depth * (2 * m + n))
    longer_b = is_spare and stage.b.transposed and can_double(depth, depth * (m + 2 * n))
    if longer_a and longer_b:
        longer_a, longer_b = m >= n, m < n
    return CubePlan(stage, tiles, depth << longer_a, depth << longer_b, k_l0, ROWS_PER_BAND)


def _scale_bytes(stage: CubeStage, tiles: CubeTiles, strip: int) -> int:
    """Of L1. A kept operand's block scales stay with it. The other's then have two copies, as all do in strips."""
    if not stage.scales:
        return 0
    if strip:
        return DEFAULT_COPIES * (tiles.m + 2 * strip) * _SCALES_IN_A_ROW
    if not tiles.kept:
        return (tiles.m + tiles.n) * _SCALES_IN_A_ROW
    kept, passing = (tiles.m, tiles.n) if tiles.kept == "a" else (tiles.n, tiles.m)
    count = align_up(int(bounds(stage.k)[1]), _LONG_BURST) // stage.block
    return kept * count + DEFAULT_COPIES * passing * min(count, _SCALES_IN_A_ROW)


def _straddles_lines(stage: CubeStage, loads_a: bool, loads_b: bool) -> bool:
    """Whether it loads an operand whose rows run along K, and start inside half-lines of L2."""
    a, b = stage.a, stage.b
    pitches = [a.pitch] * (loads_a and not a.transposed and a.format is TileOpFormat.ND)
    pitches += [b.pitch] * (loads_b and b.transposed and b.format is TileOpFormat.ND)
    return any(isinstance(pitch, int) and pitch * a.access.dtype.itemsize % (L2_LINE_BYTES // 2) for pitch in pitches)


def with_batch_as_rows(step: Step) -> Step:
    return _batch_as_rows(step) if type(step) is CubeStage else step


def _batch_as_rows(stage: CubeStage) -> CubeStage:
    """A batch of matrices that follow one another and meet the same B is one taller matrix."""
    while (
        stage.batch
        and len(stage.batch) - 1 not in stage.summed
        and stage.a.format is TileOpFormat.ND
        and not stage.a.transposed
    ):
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
