"""The loop nest of a matmul: GM to L1 in long chunks of K, L1 to L0A and L0B in short ones, summed in L0C."""

from __future__ import annotations

from dataclasses import replace

from tilefwk.dtypes import TileOpFormat, accumulator_of
from tilefwk.frozen import frozen
from tilefwk.ir.schedule import Access, Matrix
from tilefwk.ir.schedule.plans import CubePlan, tile_count
from tilefwk.ir.tile import Layout, Tile, Window
from tilefwk.passes.emit.builder import Builder, Span, Workers
from tilefwk.symbolic import (
    Expr,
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
)
from tilefwk.target import Space, block_elements, square_fractal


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
        row, col = _place_in_band(builder, within, row_tiles, col_tiles, plan.band)
        rows = builder.span("row", row * plan.m_step, stage.m, plan.m_step)
        cols = builder.span("col", col * plan.n_step, stage.n, plan.n_step)
        places = [(row, maximum(1, row_tiles)), (col, maximum(1, col_tiles))] if workers.count != 1 else []
        _OutputTile(builder, plan, batch, rows, cols, places).emit()


def _place_in_band(builder: Builder, flat: Expr, row_tiles: Expr, col_tiles: Expr, band: int) -> list[Expr]:
    if bounds(row_tiles)[1] <= band or col_tiles == 1:
        return builder.unflatten(flat, [col_tiles, row_tiles])[::-1]
    top = builder.let("band", flat // (band * col_tiles) * band)
    height = builder.let("band_rows", minimum(band, row_tiles - top), 1)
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
        chunks = builder.let("chunks", tile_count(depth, longest), 1)
        with builder.loop("chunk", 0, chunks) as chunk:
            long = builder.span("k", (chunk + self._head_start(chunks)) % chunks * longest, depth, longest)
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
                    arch, k = builder.arch, step.length
                    left = builder.tile("left", Space.L0A, dtype, (plan.m, plan.k_l0), (m, k), arch.left_layout)
                    right = builder.tile("right", Space.L0B, dtype, (plan.k_l0, plan.n), (k, n), arch.right_layout)
                    builder.emit("extract", left, staged["a"], 0, a_start)
                    builder.emit("extract", right, staged["b"], b_start, 0)
                    with builder.block() as first:
                        builder.emit("matmul_bias" if bias else "matmul", total, left, right, *([bias] if bias else []))
                    with builder.block() as later:
                        builder.emit("matmul_acc", total, left, right)
                    builder.choose(equal(chunk + part.start + step.start, 0), first, later)

        row_stride = stage.out.strides[-2]
        corner = self._batch_offset(stage.out) + self.rows.start * row_stride + self.cols.start
        builder.emit("store", builder.window(stage.out, corner, (m, n), n if m == 1 else row_stride), total)

    @property
    def _has_depth(self) -> Expr:
        return self.builder.facts.simplify(less(0, self.plan.stage.k))

    def _head_start(self, chunks: Expr) -> Expr:
        """Cores that share an operand start at different places along K, so that each fetches a part of it from HBM."""
        return sum(index * ceil_div(chunks, minimum(count, self.plan.band)) for index, count in self.neighbours)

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
        builder.choose(less_equal(stride, builder.arch.max_matrix_stride), at_once, by_rows)
