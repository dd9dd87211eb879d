"""Tile a matmul: GM to L1 in long stretches of K, L1 to L0A and L0B in short ones, summed in L0C."""

from __future__ import annotations

from dataclasses import replace

from tilefwk.dtypes import TileOpFormat, accumulator_of
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims
from tilefwk.ir.instructions.rules import square_fractal
from tilefwk.ir.tile import Layout, Tile, Window
from tilefwk.passes.pipeline import DEFAULT_COPIES
from tilefwk.passes.stages import Access, CubeStage, Matrix
from tilefwk.passes.tile.builder import Builder, Span, Workers, tile_count
from tilefwk.symbolic import (
    Expr,
    Facts,
    align_up,
    all_of,
    bounds,
    ceil_div,
    equal,
    less,
    less_equal,
    maximum,
    minimum,
    not_equal,
    product,
    static_upper,
)
from tilefwk.target import L2_LINE_BYTES, MAX_MATRIX_STRIDE, Space, Target, block_elements

_TILE_M = 128  # The fewest rows that keep the cube busy while L0B's path, the narrower one, brings the next operand.
NARROW_TILE = 128
_LEAST_SIDE = 32
_SHALLOW = 512
_MAX_DEPTH = 512
_BIAS_ROOM = 4096
_ROWS_PER_BAND = 16  # Tiles go down a band of this many rows before moving across, so that its part of A stays in L2.


@frozen
class CubePlan:
    stage: CubeStage
    m_step: Expr  # An output tile's size, which may be settled only at run time.
    n_step: Expr
    m: int  # The most that it can be.
    n: int
    a_depth: int  # How much of K each operand's tile in L1 holds.
    b_depth: int
    k_l0: int
    facts: Facts

    @property
    def shortest(self) -> int:
        return min(self.a_depth, self.b_depth)

    @property
    def counts(self) -> Dims:
        return (*self.stage.batch, tile_count(self.stage.m, self.m_step), tile_count(self.stage.n, self.n_step))


def plan_cube(
    stage: CubeStage, facts: Facts, target: Target, copies: int, cores: int, narrow: bool = False
) -> CubePlan:
    """`cores` is how many the stage can spread over: 1 inside a block. `narrow` caps a tile's width."""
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
        area = target.memory(Space.L0C).size // 4 // (2 if bounds(stage.k)[1] <= _SHALLOW else 1)
        n = at_most(area // _TILE_M, stage.n)
        m = at_most(min(area // n, 2 * _TILE_M), stage.m)
        m_step, n_step = _fill_the_chip(stage, m, n, cores) if cores > 1 else (m, n)
        n_step = minimum(n_step, NARROW_TILE) if narrow else n_step
        m, n = (int(bounds(step)[1]) for step in (m_step, n_step))
        k_l0 = at_most(min(target.memory(Space.L0A).size // 2 // (max(m, n) * itemsize), _MAX_DEPTH), stage.k)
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
    return CubePlan(stage, m_step, n_step, m, n, depth << longer_a, depth << longer_b, k_l0, facts)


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


def emit_cube(builder: Builder, plan: CubePlan, workers: Workers) -> None:
    stage = plan.stage
    builder.location = stage.location
    side = square_fractal(stage.a.access.dtype)
    plan = replace(
        plan,
        m_step=builder.let("tile_rows", plan.m_step, multiple_of=side),
        n_step=builder.let("tile_cols", plan.n_step, multiple_of=side),
    )
    *batch_counts, row_tiles, col_tiles = (builder.let("tiles", count) for count in plan.counts)
    with builder.loop("tile", workers.index, product([*batch_counts, row_tiles, col_tiles]), workers.count) as flat:
        *batch, within = builder.unflatten(flat, [*batch_counts, row_tiles * col_tiles])
        batch = [builder.let("batch", index) for index in batch]
        row, col = _place_in_band(builder, within, row_tiles, col_tiles)
        rows = builder.span("row", row * plan.m_step, stage.m, plan.m_step)
        cols = builder.span("col", col * plan.n_step, stage.n, plan.n_step)
        places = [(row, maximum(1, row_tiles)), (col, maximum(1, col_tiles))] if workers.count != 1 else []
        _OutputTile(builder, plan, batch, rows, cols, places).emit()


def _place_in_band(builder: Builder, flat: Expr, row_tiles: Expr, col_tiles: Expr) -> list[Expr]:
    if bounds(row_tiles)[1] <= _ROWS_PER_BAND or col_tiles == 1:
        return builder.unflatten(flat, [col_tiles, row_tiles])[::-1]
    top = builder.let("band", flat // (_ROWS_PER_BAND * col_tiles) * _ROWS_PER_BAND)
    height = builder.let("band_rows", minimum(_ROWS_PER_BAND, row_tiles - top), 1)
    within = builder.let("in_band", flat - top * col_tiles)
    return [top + within % height, within // height]


@frozen
class _OutputTile:
    builder: Builder
    plan: CubePlan
    batch: list[Expr]
    rows: Span
    cols: Span
    neighbours: list[tuple[Expr, Expr]]  # Its index among the tiles that share each operand, and their number.

    def emit(self) -> None:
        builder, plan, stage = self.builder, self.plan, self.plan.stage
        dtype, m, n = stage.a.access.dtype, self.rows.length, self.cols.length
        total = builder.tile("acc", Space.L0C, accumulator_of(dtype), (plan.m, plan.n), (m, n), Layout.NZ)
        bias = self._bias(stage.bias) if stage.bias else None

        # With K = 0 the result is zeros, or the bias: one step on zero-filled operands gives that.
        depth = builder.let("depth", stage.k if self._has_depth == 1 else maximum(1, stage.k), 1)
        longest = max(plan.a_depth, plan.b_depth)
        stretches = builder.let("stretches", tile_count(depth, longest), 1)
        with builder.loop("stretch", 0, stretches) as turn:
            long = builder.span("k", (turn + self._head_start(stretches)) % stretches * longest, depth, longest)
            staged = self._stage_operands(long, longest)
            with builder.loop("part", 0, long.length, plan.shortest, plan.shortest) as within:
                part = builder.span("part", within, long.length, plan.shortest)
                if plan.shortest < longest:
                    staged |= self._stage_operands(Span(long.start + part.start, part.length), plan.shortest)
                with builder.loop("step", 0, part.length, plan.k_l0, plan.k_l0) as start:
                    step = builder.span("step", start, part.length, plan.k_l0)
                    a_start, b_start = (
                        step.start + (part.start if size > plan.shortest else 0)
                        for size in (plan.a_depth, plan.b_depth)
                    )
                    left = builder.tile("left", Space.L0A, dtype, (plan.m, plan.k_l0), (m, step.length), Layout.ZZ)
                    right = builder.tile("right", Space.L0B, dtype, (plan.k_l0, plan.n), (step.length, n), Layout.ZN)
                    builder.emit("extract", left, staged["a"], 0, a_start)
                    builder.emit("extract", right, staged["b"], b_start, 0)
                    with builder.block() as first:
                        builder.emit("matmul_bias" if bias else "matmul", total, left, right, *([bias] if bias else []))
                    with builder.block() as later:
                        builder.emit("matmul_acc", total, left, right)
                    builder.choose(equal(turn + part.start + step.start, 0), first, later)

        row_stride = stage.out.strides[-2]
        corner = self._batch_offset(stage.out) + self.rows.start * row_stride + self.cols.start
        builder.emit("store", builder.window(stage.out, corner, (m, n), n if m == 1 else row_stride), total)

    @property
    def _has_depth(self) -> Expr:
        return self.plan.facts.simplify(less(0, self.plan.stage.k))

    def _head_start(self, stretches: Expr) -> Expr:
        """Cores that share an operand start at different places along K, so that each fetches a part of it from HBM."""
        return sum(index * ceil_div(stretches, minimum(count, _ROWS_PER_BAND)) for index, count in self.neighbours)

    def _stage_operands(self, along: Span, size: int) -> dict[str, Tile]:
        """Bring into L1 the operands that are staged `size` deep."""
        builder, plan, stage = self.builder, self.plan, self.plan.stage
        operands = {
            "a": (stage.a, plan.a_depth, (plan.m, size), (self.rows, along)),
            "b": (stage.b, plan.b_depth, (size, plan.n), (along, self.cols)),
        }
        staged = {}
        with builder.block() as loads:
            for name, (matrix, depth, capacity, (rows, cols)) in operands.items():
                if depth == size:
                    layout, valid = Layout.ZN if matrix.transposed else Layout.NZ, (rows.length, cols.length)
                    staged[name] = builder.tile(f"{name}_l1", Space.L1, matrix.access.dtype, capacity, valid, layout)
                    self._load(staged[name], matrix, rows, cols)
            # The cube consumes K in whole fractals, and junk times zero can be NaN.
            side = square_fractal(stage.a.access.dtype)
            with builder.when(all_of(*(not_equal(k % side, 0) for k in (stage.k, along.length)))):
                for tile in staged.values():
                    builder.emit("zero_pad", tile)
        with builder.block() as zeros:
            for tile in staged.values():
                builder.emit("fill", tile, 0)
        builder.choose(self._has_depth, loads, zeros)
        return staged

    def _batch_offset(self, access: Access) -> Expr:
        return sum(index * stride for index, stride in zip(self.batch, access.strides, strict=False))

    def _bias(self, access: Access) -> Tile:
        builder, valid = self.builder, (1, self.cols.length)
        capacity = (1, align_up(self.plan.n, 2 * block_elements(access.dtype)))
        staged = builder.tile("bias_l1", Space.L1, access.dtype, capacity, valid)
        bias = builder.tile("bias", Space.BIAS, accumulator_of(access.dtype), capacity, valid)
        builder.emit("load", staged, builder.window(access, self.cols.start, valid, self.cols.length))
        builder.emit("move", bias, staged)
        return bias

    def _load(self, tile: Tile, matrix: Matrix, rows: Span, cols: Span) -> None:
        builder, access = self.builder, matrix.access
        line, along = matrix.origin[0] + rows.start, matrix.origin[1] + cols.start
        stride = access.strides[-1 if matrix.transposed else -2]
        if matrix.transposed:
            line, along = along, line

        def window(offset: Expr, layout: Layout) -> Window:
            return builder.window(access, self._batch_offset(access) + offset, tile.valid, stride, layout)

        if matrix.format is TileOpFormat.NZ:
            width = block_elements(access.dtype)
            builder.emit("load", tile, window(along // width * stride + line * width, tile.layout))
            return
        source = window(line * stride + along, Layout.DN if matrix.transposed else Layout.ND)
        with builder.block() as at_once:
            builder.emit("load", tile, source)
        with builder.block() as by_rows:
            builder.emit("load_rows", tile, source)
        builder.choose(less_equal(stride, MAX_MATRIX_STRIDE), at_once, by_rows)
