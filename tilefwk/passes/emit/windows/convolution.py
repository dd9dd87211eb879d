"""The loop nest of a convolution. A tile is some rows of one image's result, for one group or a bundle of them.

    for each tile:
        for each tap of the axes that img2col does not slide along, and each chunk of channels:
            load the slab of the image that is under the tile
            for each group, and each step along K:
                img2col to L0A, extract the filters to L0B, matmul
        store

So K runs over those taps, then the strips of channels, then img2col's taps, and last the channels of a strip.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilefwk.dtypes import float32
from tilefwk.ir.schedule import Access, ConvolutionStage, Slides
from tilefwk.ir.schedule.convolution import ConvolutionPlan, PhaseTiles, in_fractals
from tilefwk.ir.schedule.tiling import unflatten
from tilefwk.ir.tile import Layout, Tile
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
from tilefwk.target import BLOCK_BYTES, FRACTAL_ROWS, Space, block_elements


def emit_convolution(builder: Builder, plan: ConvolutionPlan, workers: Workers) -> None:
    """Each phase's first tile goes to the core after the one that had the last tile of the phase before."""
    builder.location, dealt = plan.location, 0
    for phase, tiles in zip(plan.stage.phases, plan.tiles, strict=True):
        rows, cols = (builder.let("stride", step, 1, tiles.pixels) for step in (tiles.rows, tiles.cols))
        tiles = replace(tiles, rows=rows, cols=cols)
        counts = [builder.let("tiles", count) for count in tiles.counts(plan.stage, phase)]
        first = builder.let("place", (workers.index + dealt) % workers.count) if dealt != 0 else workers.index
        with builder.when(less(first, product(counts))):
            _PhaseNest(builder, plan.stage, phase, tiles).emit(counts, replace(workers, index=first), plan.filters_stay)
        dealt = builder.let("dealt", dealt + workers.count - product(counts) % workers.count)  # type: ignore[assignment]


class _SlabAxis(NamedTuple):
    """What a slab holds of one axis: `length` pixels from `start`, `step` apart. img2col adds the zeros around them."""

    start: Expr
    step: int
    length: Expr
    before: Expr = 0
    after: Expr = 0
    is_inside: Expr = 1  # If not, the slab is zeros too.


def _dot(indices: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
    return sum(index * stride for index, stride in zip(indices, strides, strict=True))


class _PhaseNest:
    def __init__(self, builder: Builder, stage: ConvolutionStage, phase: Slides, tiles: PhaseTiles) -> None:
        self.builder, self.stage, self.phase, self.tiles = builder, stage, phase, tiles
        self.dtype, self.taps = stage.image.dtype, tiles.taps(phase)
        self.channels = builder.let("channels", maximum(FRACTAL_ROWS, in_fractals(stage.inputs)), 1)
        self.is_ragged = not_equal(stage.inputs, self.channels)
        self.looped = [1 if slid else slide.size for slide, slid in zip(phase, tiles.slid, strict=True)]
        self.depth = math.prod(self.looped) * self.channels * self.taps  # All of K.
        self.shares_filters = stage.filters.strides[0] == 0

    def emit(self, counts: list[Expr], workers: Workers, filters_stay: bool) -> None:
        builder, stage, tiles = self.builder, self.stage, self.tiles
        kept: Tile | None
        if filters_stay:
            kept = builder.once(tuple(slide.first_tap for slide in self.phase), self._all_filters)
        else:
            kept = None if tiles.piece else self._all_filters()
        if kept and tiles.in_l0b:
            staged, layout = kept, builder.arch.right_layout
            kept = builder.tile("right", Space.L0B, self.dtype, staged.capacity, staged.valid, layout, copies=1)
            builder.emit("extract", kept, staged, 0, 0)
        is_one_bias = self.shares_filters and counts[-1] == 1
        bias = self._bias(Span(0, 1), Span(0, stage.outputs)) if is_one_bias else None
        with builder.loop("tile", workers.index, product(counts), workers.count) as flat:
            image, *numbers = (builder.let("index", index) for index in unflatten(flat, counts))
            extents = (*(slide.count for slide in self.phase), stage.groups, stage.outputs)
            steps = 1, tiles.rows, tiles.cols, tiles.bundle, tiles.outputs
            *places, groups, outputs = (
                builder.span(stem, number * step, extent, step)
                for stem, number, extent, step in zip(_STEMS, numbers, extents, steps, strict=True)
            )
            pixels = builder.let("pixels", places[1].length * places[2].length, 1, tiles.pixels)
            capacity, valid = (tiles.pixels, tiles.bundle * tiles.outputs), (pixels, groups.length * outputs.length)
            total = builder.tile("acc", Space.L0C, float32, capacity, valid, Layout.NZ)
            self._accumulate(total, image, places, groups, outputs, kept, bias or self._bias(groups, outputs))
            self._store(total, image, places, groups, outputs)

    def _accumulate(
        self,
        total: Tile,
        image: Expr,
        places: list[Span],
        groups: Span,
        outputs: Span,
        kept: Tile | None,
        bias: Tile | None,
    ) -> None:
        builder, tiles, pixels = self.builder, self.tiles, total.valid[0]
        with builder.loop("tap", 0, math.prod(self.looped)) as tap:
            slab_axes = [*map(self._slab_axis, range(3), places, unflatten(tap, self.looped))]
            sweeps = [each for axis in (1, 2) for each in self._sweep(axis, slab_axes[axis])]
            with builder.loop("chunk", 0, self.channels, tiles.lanes, tiles.lanes) as start:
                lanes = builder.span("lane", start, self.channels, tiles.lanes)
                slab = self._slab(image, slab_axes, groups, lanes)
                done, depth = (tap * self.channels + lanes.start) * self.taps, lanes.length * self.taps
                with builder.loop("member", 0, groups.length) as member:
                    group = 0 if self.shares_filters else groups.start + member
                    columns = member * tiles.outputs * float32.itemsize
                    own = _columns(total, tiles.outputs, outputs.length, columns * in_fractals(pixels))
                    row = bias and _columns(bias, tiles.outputs, outputs.length, columns * (not self.shares_filters))
                    size = tiles.piece or tiles.lanes * self.taps
                    with builder.loop("piece", 0, depth, size, size) as start:
                        piece = builder.span("k", start, depth, size)
                        filters = kept or self._filters_piece(group, Span(done + piece.start, piece.length), outputs)
                        top, left = (group * self.depth + done + piece.start, outputs.start) if kept else (0, 0)
                        with builder.loop("step", 0, piece.length, tiles.depth, tiles.depth) as start:
                            step = builder.span("step", start, piece.length, tiles.depth)
                            a = self._left(own, step.length)
                            builder.emit("img2col", a, slab, member * depth + piece.start + step.start, *sweeps)
                            b = self._right(own, filters, Span(top + step.start, step.length), left)
                            self._multiply(own, a, b, row, equal(done + piece.start + step.start, 0))

    def _left(self, total: Tile, depth: Expr) -> Tile:
        capacity, valid = (total.capacity[0], self.tiles.depth), (total.valid[0], depth)
        return self.builder.tile("left", Space.L0A, self.dtype, capacity, valid, self.builder.arch.left_layout)

    def _right(self, total: Tile, filters: Tile, along: Span, column: Expr) -> Tile:
        """Some rows of the filters. In L0B those follow each other, a fractal's worth at a time."""
        capacity, valid = (self.tiles.depth, total.capacity[1]), (along.length, total.valid[1])
        if filters.space is Space.L0B:
            return replace(
                filters, capacity=capacity, valid=valid, offset=along.start * capacity[1] * self.dtype.itemsize
            )
        right = self.builder.tile("right", Space.L0B, self.dtype, capacity, valid, self.builder.arch.right_layout)
        self.builder.emit("extract", right, filters, along.start, column)
        return right

    def _multiply(self, total: Tile, left: Tile, right: Tile, bias: Tile | None, is_first: Expr) -> None:
        builder = self.builder
        with builder.block() as first:
            builder.emit("matmul_bias" if bias else "matmul", total, left, right, *([bias] if bias else []))
        with builder.block() as later:
            builder.emit("matmul_acc", total, left, right)
        builder.choose(is_first, first, later)

    # The image

    def _slab_axis(self, axis: int, place: Span, tap: Expr) -> _SlabAxis:
        """Along an axis that img2col does not slide along, the load takes the stride."""
        let, slide = self.builder.let, self.phase[axis]
        step = 1 if self.tiles.slid[axis] else slide.stride
        stop = slide.first_stop + place.start
        start = let("first", stop * slide.stride + tap * slide.dilation - slide.before, -math.inf)
        wanted = let("span", self.tiles.span(self.phase, axis, place.length), 1)
        if slide.before <= 0 and slide.after <= 0:
            return _SlabAxis(start, step, wanted)
        skipped = let("skipped", ceil_div(maximum(0, -start), step))
        inside = let("inside", minimum(wanted, ceil_div(maximum(0, slide.length - start), step)) - skipped, -math.inf)
        before, length = let("before", minimum(skipped, wanted - 1)), let("length", maximum(1, inside), 1)
        after = let("after", wanted - before - length)
        return _SlabAxis(start + skipped * step, step, length, before, after, less(0, inside))

    def _sweep(self, axis: int, along: _SlabAxis) -> tuple[Expr, ...]:
        slide = self.phase[axis]
        window = (slide.size, slide.stride, slide.dilation) if self.tiles.slid[axis] else (1, 1, 1)
        return along.length, along.before, along.after, *window

    def _slab(self, image: Expr, slab_axes: list[_SlabAxis], groups: Span, lanes: Span) -> Tile:
        builder, tiles, access, (_, down, across) = self.builder, self.tiles, self.stage.image, slab_axes
        pixels = builder.let("slab_pixels", down.length * across.length, 1, tiles.slab)
        capacity, valid = (tiles.slab, tiles.bundle * tiles.lanes), (pixels, groups.length * lanes.length)
        slab = builder.tile("slab", Space.L1, self.dtype, capacity, valid, Layout.NZ)
        corner = _dot((image, groups.start, *(each.start for each in slab_axes), 0), access.strides)
        with builder.block() as loading:
            load = self._load_pixels if self.stage.strip == 0 else self._load_strips
            load(slab, corner, down, across, groups, lanes)
        with builder.block() as zeroing:
            builder.emit("fill", slab, 0)
        # As two arms of one branch, the loads need no barriers to wait for the fill.
        builder.choose(all_of(less(0, self.stage.inputs), *(each.is_inside for each in slab_axes)), loading, zeroing)
        return slab

    def _load_pixels(
        self, slab: Tile, corner: Expr, down: _SlabAxis, across: _SlabAxis, groups: Span, lanes: Span
    ) -> None:
        builder, tiles, access, (pixels, channels) = self.builder, self.tiles, self.stage.image, slab.valid
        by_row, by_pixel = down.step * access.strides[3], across.step * access.strides[4]
        corner, present = corner + lanes.start, minimum(lanes.length, self.stage.inputs - lanes.start)
        # A load pads the channels to a whole block with zeros, which in float32 may be half of what a step needs.
        with builder.when(less_equal(self.stage.inputs + block_elements(self.dtype), self.channels)):
            builder.emit("fill", slab, 0)

        are_adjacent = self.is_ragged == 0 and access.strides[1] == self.channels == tiles.lanes
        members, width = (1, channels) if are_adjacent else (groups.length, present)
        with builder.loop("member", 0, members) as member:
            offset = member * lanes.length * pixels * self.dtype.itemsize
            own = slab if are_adjacent else _columns(slab, tiles.lanes, lanes.length, offset)

            def load(row: Expr, count: Expr) -> None:
                start = corner + member * access.strides[1] + row * by_row
                self._load(own, row * across.length, access, start, (count, width), by_pixel)

            self._by_rows(load, down.length, across.length, equal(by_row, across.length * by_pixel))

    def _load_strips(
        self, slab: Tile, corner: Expr, down: _SlabAxis, across: _SlabAxis, groups: Span, lanes: Span
    ) -> None:
        """A strip is the same in GM as in L1, so neighbouring pixels are one run."""
        builder, access, width = self.builder, self.stage.image, block_elements(self.dtype)
        by_row, by_pixel, count = down.step * access.strides[3], across.step * width, lanes.length // width
        with builder.loop("member", 0, groups.length) as member, builder.loop("strip", 0, count) as strip:
            first = corner + member * access.strides[1] + (lanes.start // width + strip) * self.stage.strip
            offset = (member * count + strip) * slab.valid[0] * BLOCK_BYTES

            def load(row: Expr, pixels: Expr) -> None:
                start, place = first + row * by_row, row * across.length
                if across.step > 1:
                    own = _columns(slab, FRACTAL_ROWS, width, offset)
                    return self._load(own, place, access, start, (pixels, width), by_pixel)
                most, length = min(self.tiles.slab, int(bounds(pixels)[1])) * width, pixels * width
                run = Tile(slab.slot, Space.L1, self.dtype, (1, most), (1, length), offset=offset + place * BLOCK_BYTES)
                builder.emit("load_run", run, builder.window(access, start, run.valid, length))

            self._by_rows(load, down.length, across.length, equal(by_row, across.length * by_pixel))

    def _by_rows(self, move: Callable[[Expr, Expr], None], rows: Expr, length: Expr, are_adjacent: Expr) -> None:
        """`move` takes the first row of the image and a count of pixels."""
        builder = self.builder
        with builder.block() as at_once:
            move(0, rows * length)
        with builder.block() as apart, builder.loop("line", 0, rows) as row:
            move(row, length)
        builder.choose(1 if rows == 1 else are_adjacent, at_once, apart)

    def _load(
        self, tile: Tile, row: Expr, access: Access, offset: Expr, extents: tuple[Expr, Expr], stride: Expr
    ) -> None:
        builder, (rows, cols) = self.builder, extents
        with builder.block() as at_once:
            builder.emit("load_part", tile, builder.window(access, offset, extents, stride), row)
        with builder.block() as apart, builder.loop("line", 0, rows) as line:
            builder.emit("load_part", tile, builder.window(access, offset + line * stride, (1, cols), cols), row + line)
        builder.choose(less_equal(stride, builder.arch.max_matrix_stride), at_once, apart)

    # The filters

    def _all_filters(self) -> Tile:
        """Each group's, below those of the one before. A last step takes a whole step's worth to L0B."""
        sets = 1 if self.shares_filters else self.stage.groups
        width = align_up(int(bounds(self.stage.outputs)[1]), self.tiles.outputs)
        tile = self._filters_tile(int(bounds(sets * self.depth)[1]) + self.tiles.depth, width)
        with self.builder.loop("group", 0, sets) as group:
            self._load_filters(tile, group * self.depth, group, Span(0, self.depth), Span(0, self.stage.outputs))
        return tile

    def _filters_piece(self, group: Expr, along: Span, outputs: Span) -> Tile:
        tile = self._filters_tile(self.tiles.piece, self.tiles.outputs)
        self._load_filters(tile, 0, group, along, outputs)
        return tile

    def _filters_tile(self, *capacity: int) -> Tile:
        rows, cols = capacity
        return self.builder.tile("filters", Space.L1, self.dtype, (rows, cols), (rows, cols), Layout.NZ)

    def _load_filters(self, tile: Tile, row: Expr, group: Expr, along: Span, outputs: Span) -> None:
        """If they are not in the order of K, as those of a phase are not, they come a tap of a strip at a time."""
        builder, access, width = self.builder, self.stage.filters, block_elements(self.dtype)
        corner, pitch = group * access.strides[0] + outputs.start, access.strides[-2]
        if self.stage.is_in_order(self.tiles.slid):
            return self._load(tile, row, access, corner + along.start * pitch, (along.length, outputs.length), pitch)
        sliding = [slide.size // looped for slide, looped in zip(self.phase, self.looped, strict=True)]
        with builder.loop("block", 0, along.length // width) as block:
            counts = math.prod(self.looped), self.channels // width, self.taps
            outer, strip, inner = (builder.let("index", n) for n in unflatten(along.start // width + block, counts))
            numbers = zip(self.phase, unflatten(outer, self.looped), unflatten(inner, sliding), strict=True)
            taps = [slide.first_tap + (one + other) * slide.tap_step for slide, one, other in numbers]
            offset = corner + _dot(taps, access.strides[1:4]) + strip * self.stage.filter_strip
            self._load(tile, row + block * width, access, offset, (width, outputs.length), pitch)

    def _bias(self, groups: Span, outputs: Span) -> Tile | None:
        if (access := self.stage.bias) is None:
            return None
        builder, tiles = self.builder, self.tiles
        most, members = (1, 1) if self.shares_filters else (tiles.bundle, groups.length)
        capacity, valid = (1, most * tiles.outputs), (1, members * outputs.length)
        staged, bias = (builder.tile("bias", space, float32, capacity, valid) for space in (Space.L1, Space.BIAS))
        offset = _dot((groups.start, outputs.start), access.strides)
        builder.emit("load", staged, builder.window(access, offset, valid, valid[1]))
        builder.emit("move", bias, staged)
        return bias

    def _store(self, total: Tile, image: Expr, places: list[Span], groups: Span, outputs: Span) -> None:
        builder, access, (_, down, across) = self.builder, self.stage.out, places
        pairs = zip(self.phase, places, strict=True)
        starts = (each.first_out + (each.first_stop + at.start) * each.out_step for each, at in pairs)
        corner = _dot((image, groups.start, *starts, outputs.start), access.strides)
        by_row, by_pixel = (self.phase[axis].out_step * access.strides[2 + axis] for axis in (1, 2))

        def store(row: Expr, count: Expr) -> None:
            window = builder.window(access, corner + row * by_row, (count, total.valid[1]), by_pixel)
            builder.emit("store_part_relu" if self.stage.relu else "store_part", window, total, row * across.length)

        self._by_rows(store, down.length, across.length, equal(by_row, across.length * by_pixel))


_STEMS = "plane", "row", "col", "group", "output"


def _columns(tile: Tile, capacity: int, valid: Expr, offset: Expr) -> Tile:
    """Some of a tile's columns, which start `offset` bytes in."""
    return replace(tile, capacity=(tile.capacity[0], capacity), valid=(tile.valid[0], valid), offset=offset)
