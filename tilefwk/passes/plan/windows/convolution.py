"""A convolution's tiles: of all that fit, those with which the busiest pipe has least to do."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product

from tilefwk.ir.schedule import ConvolutionStage, Slide, Slides
from tilefwk.ir.schedule.convolution import ConvolutionPlan, PhaseTiles, in_fractals
from tilefwk.passes.plan.budget import Budget
from tilefwk.passes.plan.cube import SUM_BYTES
from tilefwk.passes.plan.windows import Effort
from tilefwk.passes.sync.pipeline import DEFAULT_COPIES
from tilefwk.symbolic import Expr, align_up, bounds, ceil_div, maximum, minimum
from tilefwk.target import BLOCK_BYTES, FRACTAL_ROWS, L2_LINE_BYTES, SECTOR_BYTES, Space, Target
from tilefwk.target.architecture import Img2colLimits

_SIDES = 256, 128, 64, 32, 16  # No more pixels than img2col can pad, and no more columns than the bias table holds.
_DEEPER = 192, 160, 144  # Pixels. Each leaves L0A room for a longer step than a tile of 256 does.
_PARTS_OF_ROWS = 128, 80, 64, 48, 32
_TYPICAL = 64  # What a size is taken to be, for comparing tiles, if it is not known.
_MOST_DEPTH = 256  # Of a step.
_MOST_SLAB = 4080  # Pixels. A strip of them is one transfer, of fewer than 65,536 elements.
_RUN_CYCLES = 40  # The least for a transfer, with the scalar work of its loop.
_FILTERS_SHARE = 3 / 4  # Of L1, the most that they may take to be kept there.
_OVERLAP = 0.1  # Pipes never overlap perfectly, so this much of the others' work counts too.


def plan_convolution(stage: ConvolutionStage, budget: Budget) -> ConvolutionPlan:
    counts = {name: _typical(getattr(stage, name)) for name in ("batch", "groups", "inputs", "outputs")}
    typical, chosen = replace(stage, **counts), {}  # type: ignore[arg-type]
    every_filter = sum(_filter_elements(stage, phase) for phase in stage.phases)
    stay = stage.has_fixed_filters and every_filter <= _room(stage, budget) * _FILTERS_SHARE

    # A ring of steps in L0B would leave no room for them, so it is all the phases or none, and no other cube stage.
    largest = max(_filter_rows(stage, phase) for phase in stage.phases) + _MOST_DEPTH
    width, is_alone = bounds(in_fractals(maximum(1, stage.outputs))), stage.has_fixed_filters or not budget.in_block
    fits = largest * width[1] * stage.image.dtype.itemsize <= budget.target.memory(Space.L0B).size
    in_l0b = is_alone and fits and width[0] == width[1]

    def tiles_for(phase: Slides) -> PhaseTiles:
        slides = tuple(replace(each, length=max(each.reach, _typical(each.length)), first_stop=0) for each in phase)
        if (sizes := tuple(slide.size for slide in phase)) not in chosen:
            filters = every_filter if stay else _filter_elements(stage, phase)
            fitting = (
                each for each in _fitting(stage, phase, filters, budget) if not in_l0b or each.outputs == width[1]
            )
            options = (_with_steps(replace(each, in_l0b=in_l0b), slides) for each in fitting)
            chosen[sizes] = min(options, key=lambda each: _effort(typical, slides, each, budget).cycles)
        tiles = _with_steps(chosen[sizes], phase)
        needed = bounds(tiles.span(phase, 1, tiles.rows) * tiles.span(phase, 2, tiles.cols))[1]
        return replace(tiles, slab=align_up(int(min(tiles.slab, needed)), FRACTAL_ROWS))

    return ConvolutionPlan(stage, tuple(map(tiles_for, stage.phases)), stay)


@lru_cache(256)
def effort_per_image(stage: ConvolutionStage, target: Target, in_block: bool) -> Effort:
    """A share for each group of each image. Only their count may be unknown."""
    budget = Budget(target, in_block, in_block, 0, DEFAULT_COPIES, 0, target.memory(Space.L1).size)
    plan = plan_convolution(replace(stage, has_fixed_filters=in_block), budget)
    batch, groups, efforts = _typical(stage.batch), _typical(stage.groups), []
    stage = replace(stage, batch=batch, groups=groups)
    for phase, tiles in zip(stage.phases, plan.tiles, strict=True):
        efforts.append(_effort(stage, phase, tiles, budget))
        if not tiles.piece and not plan.filters_stay:  # The cube waits for them.
            elements, width = _filter_elements(stage, phase), _typical(stage.outputs)
            efforts.append(
                Effort(_loading(stage, elements / width, width, target), elements * stage.image.dtype.itemsize)
            )
    return Effort(*(sum(each) / (batch * groups) for each in zip(*efforts, strict=True)))


def _room(stage: ConvolutionStage, budget: Budget) -> int:
    """Elements of L1."""
    return (budget.l1_bytes // 2 if budget.matmuls else budget.l1_bytes) // stage.image.dtype.itemsize


def _filter_rows(stage: ConvolutionStage, phase: Slides) -> float:
    sets = bounds(stage.groups)[1] if stage.filters.strides[0] != 0 else 1
    return sets * bounds(in_fractals(maximum(1, stage.inputs)))[1] * math.prod(slide.size for slide in phase)


def _filter_elements(stage: ConvolutionStage, phase: Slides) -> float:
    """What all of a phase's take in L1."""
    return (_filter_rows(stage, phase) + _MOST_DEPTH) * bounds(in_fractals(maximum(1, stage.outputs)))[1]


def _loading(stage: ConvolutionStage, rows: float, elements: int, target: Target) -> float:
    size = max(SECTOR_BYTES, elements * stage.image.dtype.itemsize)
    return rows * (target.rates.row_cycles + size / target.rates.l1_fill_rate)


def _typical(size: Expr) -> int:
    low, high = bounds(size)
    return int(max(1, low, min(high, _TYPICAL)))


def _can_slide(slide: Slide, stage: ConvolutionStage, most: Img2colLimits) -> bool:
    """Whether img2col's fields hold its settings, in every phase."""
    padding = max(slide.before, slide.after) if not stage.transposed else _most_padding(stage)
    return slide.size > 1 and slide.stride <= most.stride and max(slide.size, slide.dilation, padding) <= most.field


def _most_padding(stage: ConvolutionStage) -> int:
    return max(max(phase.before, phase.after) for slide in stage.slides for phase in slide.phases())


def _fitting(stage: ConvolutionStage, phase: Slides, filters: float, budget: Budget) -> Iterator[PhaseTiles]:
    """The tiles for which there is room at any size. A single tap of a few pixels always fits."""
    target, itemsize = budget.target, stage.image.dtype.itemsize
    room = _room(stage, budget)
    area = target.memory(Space.L0C).size // SUM_BYTES // (2 if budget.matmuls else 1)
    channels, width = (bounds(in_fractals(maximum(1, each)))[1] for each in (stage.inputs, stage.outputs))
    is_kept = filters <= room * _FILTERS_SHARE
    slab_room = min(room // 4, (room - int(filters)) // 2) if is_kept else room * 3 // 16

    widths = [int(width)] if width <= _SIDES[0] else []
    even = [int(bounds(in_fractals(_evenly(_typical(stage.outputs), side)))[1]) for side in _SIDES[:2]]
    widths += [side for side in dict.fromkeys((*_SIDES[:3], *even)) if side < width]
    shapes = [(1, outputs) for outputs in widths]
    if stage.out.strides[1] == stage.outputs == width:
        shapes += [
            (side // widths[0], widths[0]) for side in _SIDES if 1 < side // widths[0] <= bounds(stage.groups)[1]
        ]
    sliding = [(True, False) if _can_slide(slide, stage, target.arch.img2col) else (False,) for slide in phase[1:]]
    stops = bounds(phase[2].most)[1] + 1  # Another phase with these tiles may have one more.
    for slid, side, (bundle, outputs) in product(product((False,), *sliding), (*_SIDES, *_DEEPER), shapes):
        pixels = min(side, area // (bundle * outputs) // FRACTAL_ROWS * FRACTAL_ROWS)
        if pixels <= side // 2 or (side in _DEEPER and pixels < side):  # Another side has that.
            continue
        fitting = target.memory(Space.L0A).size // 2 // (max(pixels, outputs) * itemsize)
        depth = min(_MOST_DEPTH, fitting // FRACTAL_ROWS * FRACTAL_ROWS)
        piece = 0 if is_kept else max(1, room // 8 // outputs // depth) * depth
        for lanes in sorted({min(channels, side) for side in _SIDES}, reverse=True):
            slab = min(_MOST_SLAB, slab_room // int(bundle * lanes) // FRACTAL_ROWS * FRACTAL_ROWS)
            tiles = PhaseTiles(slid, pixels, pixels, 1, 1, bundle, outputs, int(lanes), slab, piece, depth)
            least = tiles.span(phase, 1, 1) * tiles.span(phase, 2, int(max(1, min(pixels, stops))))
            is_addressed = bundle * lanes * tiles.taps(phase) <= target.arch.img2col.column
            if bounds(least)[1] <= slab and is_addressed:
                yield tiles
                if side in _SIDES and pixels >= _SIDES[1] and (budget.is_mixed or _is_wasteful(stops - 1, pixels)):
                    yield from (replace(tiles, widest=side) for side in _PARTS_OF_ROWS if side < min(stops, pixels))


def _is_wasteful(stops: float, pixels: int) -> bool:
    """Whether rows of that length, or even parts of them, leave much of a tile empty."""
    if not 0 < stops < math.inf:
        return False
    cols = stops / math.ceil(stops / pixels)
    return pixels // cols * cols < 0.8 * pixels


def _with_steps(tiles: PhaseTiles, phase: Slides) -> PhaseTiles:
    """As many rows of the result as fit, or parts of rows."""
    _, down, across = phase
    cols = minimum(tiles.widest, in_fractals(_evenly(across.most, tiles.widest)), maximum(1, across.most))
    lines = tiles.slab // tiles.span(phase, 2, cols)
    fitting = (lines - down.reach) // down.stride + 1 if tiles.slid[1] else lines
    most = maximum(1, minimum(tiles.pixels // cols, fitting))
    return replace(tiles, rows=minimum(most, _evenly(down.most, most)), cols=cols)


def _evenly(total: Expr, most: Expr) -> Expr:
    """The least step that takes no more steps than `most` does."""
    return ceil_div(maximum(1, total), ceil_div(maximum(1, total), most))


def _effort(stage: ConvolutionStage, phase: Slides, tiles: PhaseTiles, budget: Budget) -> Effort:
    """All sizes are numbers here."""
    rates, itemsize = budget.target.rates, stage.image.dtype.itemsize
    rows, cols, channels = (_typical(each) for each in (tiles.rows, tiles.cols, in_fractals(stage.inputs)))
    pixels, taps = align_up(rows * cols, FRACTAL_ROWS), math.prod(slide.size for slide in phase)
    slabs = taps // tiles.taps(phase) * math.ceil(channels / tiles.lanes)
    steps = tiles.bundle * slabs * math.ceil(tiles.lanes * tiles.taps(phase) / tiles.depth)
    depth = tiles.bundle * taps * channels

    loading = partial(_loading, stage, target=budget.target)
    slab = _typical(tiles.span(phase, 1, rows) * tiles.span(phase, 2, cols))
    if stage.strip != 0 and (tiles.slid[2] or phase[2].stride == 1):
        lines = 1 if cols >= _typical(phase[2].stops) else _typical(tiles.span(phase, 1, rows))
        runs = slabs * tiles.bundle * tiles.lanes * itemsize // BLOCK_BYTES * lines
        moved = runs * (slab * BLOCK_BYTES / lines + L2_LINE_BYTES)
        loads = max(runs * _RUN_CYCLES, moved / rates.l1_fill_rate)
    else:
        lanes = BLOCK_BYTES // itemsize if stage.strip != 0 else tiles.lanes
        runs = slabs * slab * tiles.bundle * tiles.lanes // lanes
        loads, moved = loading(runs, lanes), runs * max(SECTOR_BYTES, lanes * itemsize)
    moved += rows * cols * max(SECTOR_BYTES, tiles.bundle * tiles.outputs * stage.out.dtype.itemsize)
    if tiles.piece:
        moved += depth * max(SECTOR_BYTES, tiles.outputs * itemsize)
        is_aligned = tiles.outputs.bit_count() == 1 or tiles.outputs >= _typical(stage.outputs)
        loads += loading(depth, tiles.outputs + (not is_aligned) * L2_LINE_BYTES // itemsize)
        loads += (not stage.is_in_order(tiles.slid)) * depth * itemsize / BLOCK_BYTES * _RUN_CYCLES
    slowdown = (phase[2].stride if tiles.slid[2] else 1) + (cols % FRACTAL_ROWS != 0) * min(4, FRACTAL_ROWS / cols)
    extracts = depth * itemsize * pixels * min(8, slowdown) / rates.l0a_rate + steps * rates.extract_cycles
    if not tiles.in_l0b:
        extracts += depth * itemsize * tiles.outputs / rates.l0b_rate + steps * rates.extract_cycles
    fractals = pixels * tiles.outputs / FRACTAL_ROWS**2 * depth * itemsize / BLOCK_BYTES
    products = fractals * itemsize / 2 + steps * rates.matmul_cycles
    row = max(rates.l0c_row_cycles, tiles.bundle * tiles.outputs * SUM_BYTES / rates.l0c_drain_rate)
    drain = (
        rows if phase[1].out_step > 1 or cols < _typical(phase[2].stops) else 1
    ) * rates.l0c_drain_cycles + rows * cols * row
    if 2 * tiles.pixels * tiles.bundle * tiles.outputs * SUM_BYTES > budget.target.memory(Space.L0C).size:
        products, extracts, drain = products + drain, extracts + drain, 0  # The next tile has to wait for L0C.
    # The vector cores of a mixed block take about as much again of its way to L2.
    port = rates.l2_read_gbps * 1000 / budget.target.clock_mhz / budget.target.cube_cores / (1 + budget.is_mixed)
    busy = max(loads, moved / port), extracts, products, drain
    cores = 1 if budget.in_block else budget.target.cube_cores
    waves = math.ceil(_typical(math.prod(tiles.counts(stage, phase))) / cores)
    return Effort(waves * (max(busy) + _OVERLAP * sum(busy)), waves * moved)
