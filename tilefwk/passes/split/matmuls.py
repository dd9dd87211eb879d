"""The ways to run a matmul: in tiles of some shape, with an operand kept or repacked, or split along K.

cube [M, N, K]: y = a @ b     =>     for (p, i, j): cube: partial[p, i, j] = a[i, p] @ b[p, j]
                                     vector [P, M, N] inner [0]: y = sum(partial)
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tilefwk.dtypes import TileOpFormat, float32
from tilefwk.ir import schedule as s
from tilefwk.ir.graph import Tiling, ops
from tilefwk.ir.schedule.plans import tile_count
from tilefwk.ir.schedule.tiling import place_in_band, unflatten
from tilefwk.numerics import Rounding
from tilefwk.passes.plan.cost import StageCosts
from tilefwk.passes.plan.cube import (
    ROWS_PER_BAND,
    SUM_BYTES,
    even_step,
    even_tiles,
    kept_bytes,
    plan_alone,
    room_to_keep,
    step_units,
    tile_shapes,
    wide_tiles,
)
from tilefwk.passes.split.candidates import Candidate, Candidates, Probes, at_every_probe, average
from tilefwk.passes.split.rewrite import Additions, Cut, StepBuilder
from tilefwk.symbolic import (
    Expr,
    Symbol,
    all_of,
    any_of,
    bounds,
    ceil_div,
    less,
    less_equal,
    maximum,
    not_equal,
    product,
    symbols_in,
)
from tilefwk.target import FRACTAL_ROWS, L2_LINE_BYTES, MIB, Space, Target, square_fractal

Shape = tuple[int, int]
_SHARES = 2, 4, 8  # A small product is also tried on these fractions of the cores.
# With fewer rows, HBM bounds a product in any case. With more, so many tiles share each miss that it costs them little.
_PREFETCHED_ROWS = 64, 1024
_LEAST_PREFETCHED = 8 * MIB
_LONGEST_PROBED = 1024  # Of a side that is read from data. Past a few tiles, how it divides into them matters little.


def matmul_candidates(stage: s.CubeStage, additions: Additions) -> Candidates:
    target = additions.target
    if stage.tiling.cube:
        return {"the author's tiles": lambda _: Candidate((stage,))}
    shapes = tile_shapes(stage, target)
    found: Candidates = {_named(shape): partial(_tiled, stage, shape, "") for shape in shapes}
    if stage.tiling != Tiling():
        return found
    for cores in (target.cube_cores // share for share in _SHARES):  # Each takes time to start.
        if bounds(product(tile_counts(stage, *shapes[-1])))[0] <= cores:
            found[f"{_named(shapes[-1])}, on {cores} cores"] = partial(_tiled, stage, shapes[-1], "", cores=cores)
    for shape in shapes:
        for operand in worth_keeping(stage, shape, target):
            found[f"{_named(shape)}, {operand.upper()} kept in L1"] = partial(_tiled, stage, shape, operand)
    if _may_prefetch(stage, target) != 0:
        found |= {f"{_named(shape)}, prefetched": partial(_prefetched, stage, shape) for shape in shapes[:3]}
    # The matrices of a sum may be windows that overlap, which a vector stage cannot copy.
    if not stage.summed and any(_misaligned(stage, matrix, additions) != 0 for matrix in "ab"):
        filling = [shape for shape in shapes[2:] if math.prod(shape) * SUM_BYTES == target.memory(Space.L0C).size]
        found |= {f"{_named(shape)}, repacked": partial(_repacked, stage, shape) for shape in shapes[:2] + filling}
    return found if stage.out.adds else found | k_splits(stage, target)


def _named(shape: Shape) -> str:
    return f"tiles of {shape[0]} x {shape[1]}"


def _tiled(stage: s.CubeStage, shape: Shape, kept: str, additions: Additions, cores: int = 0) -> Candidate:
    tiles = even_tiles(stage, shape, cores or additions.target.cube_cores, additions.let)
    return Candidate((replace(stage, tiles=replace(tiles, kept=kept)),))


def worth_keeping(stage: s.CubeStage, shape: Shape, target: Target) -> list[str]:
    """The operands that fit in L1, if a core has several tiles that could share one."""
    *_, rows, cols = counts = tile_counts(stage, *shape)
    if bounds(product(counts))[1] <= target.cube_cores:
        return []
    room = room_to_keep(target)
    lines = {"a": cols, "b": rows}
    return [
        name
        for name, line in lines.items()
        if line != 1 and kept_bytes(stage, s.CubeTiles(*shape, *shape, name), target) <= room
    ]


def tile_counts(stage: s.CubeStage, m: Expr, n: Expr) -> list[Expr]:
    return [*stage.result_extents[:-2], tile_count(stage.m, m), tile_count(stage.n, n)]


# Sizes that are read from data


def ragged_tiles(stage: s.CubeStage, trips: Expr, varying: Collection[Symbol], additions: Additions) -> s.LoopStep:
    """A loop over the tiles of a matmul in each of `trips`, whose size a core learns only from the `varying` scalars.

    They are cut evenly, since a tile of a few rows loads as much of B as a full one.
    """
    shape, body = _ragged_shape(stage, trips, varying, additions), StepBuilder(additions, stage.location)
    counts, part = tile_counts(stage, *shape), replace(stage, tiles=s.CubeTiles(*shape, *shape))
    sizes = *[1] * len(stage.batch), *(body.let("step", step) for step in _even_steps(stage, shape))
    index = body.index("item", product(counts))
    for axis, number in enumerate(unflatten(index, counts)):
        if counts[axis] != 1:
            part = part.part(axis, *body.part(stage.extents[axis], sizes[axis], number))
    return body.loop(index, product(counts), [part])


def _even_steps(stage: s.CubeStage, shape: Shape) -> tuple[Expr, Expr]:
    rows, cols = map(even_step, (stage.m, stage.n), tile_counts(stage, *shape)[-2:], step_units(stage), shape)
    return rows, cols


def _ragged_shape(stage: s.CubeStage, trips: Expr, varying: Collection[Symbol], additions: Additions) -> Shape:
    """The one that costs least on average, at lengths from a fractal to several tiles."""
    target, probes = additions.target, Probes(additions.definitions)

    def swept(name: str, extent: Expr) -> Expr:
        if symbols_in(extent).isdisjoint(varying):
            return extent
        most = int(min(_LONGEST_PROBED, max(1, bounds(extent)[1])))
        return probes.sweep(Symbol(additions.names.fresh(name), min(FRACTAL_ROWS, most), most))

    stage = replace(stage, m=swept("probed_rows", stage.m), n=swept("probed_cols", stage.n))
    cold = {
        matrix.access.buffer: probes.read("bytes", product((*stage.batch, *sides)) * matrix.access.dtype.itemsize)
        for matrix, sides in stage.operands
    }
    costs, repeats = StageCosts(target, probes.read, cold), probes.read("trips", maximum(1, trips))

    def score(shape: Shape) -> float:
        demand = costs.matmul(plan_alone(stage, s.CubeTiles(*shape, *_even_steps(stage, shape)), target), 1)
        waves = np.maximum(1, repeats * demand.items / target.cube_cores + 0.5)  # The last is half full on average.
        in_hbm = repeats * demand.items * demand.fetched * target.clock_mhz / 1000 / target.rates.hbm_read_gbps
        return average(np.log(at_every_probe(np.maximum(waves * demand.cycles, in_hbm))))

    return min(dict.fromkeys((*tile_shapes(stage, target), *wide_tiles(stage, target))), key=score)


# Prefetching


def _may_prefetch(stage: s.CubeStage, target: Target) -> Expr:
    """When the tiles are one band, and the operands stay in L2 but are large enough to repay starting more cores."""
    is_one_product = len(stage.products) == 1 and not (stage.batch or stage.scales)
    if not is_one_product or any(matrix.format is not TileOpFormat.ND for matrix in (stage.a, stage.b)):
        return 0
    size = (stage.m + stage.n) * stage.k * stage.a.access.dtype.itemsize
    fewest, most = _PREFETCHED_ROWS
    return all_of(
        less(fewest, stage.m), less(stage.m, most), less(_LEAST_PREFETCHED, size), less(size, target.l2_bytes * 3 // 4)
    )


def _prefetched(stage: s.CubeStage, shape: Shape, additions: Additions) -> Candidate:
    tiles = even_tiles(stage, shape, additions.target.cube_cores, additions.let)
    return Candidate((replace(stage, tiles=replace(tiles, prefetched=True)),), _may_prefetch(stage, additions.target))


# Repacking


def _lines(stage: s.CubeStage, name: str) -> tuple[list[Expr], list[Expr]]:
    """The extents and the strides of an operand, with the contiguous axis last."""
    matrix: s.Matrix = getattr(stage, name)
    *batch, down, across = matrix.access.strides
    extents = [size if stride != 0 else 1 for size, stride in zip(stage.batch, batch, strict=True)]
    sides, order = [stage.m, stage.k] if name == "a" else [stage.k, stage.n], -1 if matrix.transposed else 1
    return [*extents, *sides[::order]], [*batch, *[down, across][::order]]


def _misaligned(stage: s.CubeStage, name: str, additions: Additions) -> Expr:
    """When an operand's rows straddle L2 lines, if they are long enough for padding them to cost little."""
    matrix, (extents, strides) = getattr(stage, name), _lines(stage, name)
    line = L2_LINE_BYTES // matrix.access.dtype.itemsize
    if matrix.format is not TileOpFormat.ND or any(additions.bound(each) != each for each in (*extents, strides[-2])):
        return 0
    return all_of(not_equal(strides[-2] % (line // 2), 0), less(2 * line, extents[-1]), less(line, extents[-2]))


def _repacked(stage: s.CubeStage, shape: Shape, additions: Additions) -> Candidate:
    """Copy operands to where their rows start on L2 lines. Each is read once for that, and many times by the cube."""
    copies, conditions = [], []
    for name in "ab":
        if (is_misaligned := _misaligned(stage, name, additions)) == 0:
            continue
        matrix, (extents, strides) = getattr(stage, name), _lines(stage, name)
        line = L2_LINE_BYTES // matrix.access.dtype.itemsize
        padded = (*extents[:-1], ceil_div(extents[-1], line) * line)
        conditions.append(is_misaligned)
        copy = additions.temporary("aligned", matrix.access.dtype, padded, product(padded))
        load = s.Load(replace(matrix.access, strides=tuple(strides)))
        copies.append(s.VectorStage(tuple(extents), frozenset(), (load,), (s.Store(copy, 0),), location=stage.location))
        *batch, down, across = (new if old != 0 else 0 for old, new in zip(strides, copy.strides, strict=True))
        access = replace(copy, strides=(*batch, *[down, across][:: -1 if matrix.transposed else 1]))
        stage = replace(stage, **{name: replace(matrix, access=access)})
    applies = any_of(*conditions)
    for each in copies:  # No workspace is set aside at sizes where this cannot be chosen.
        additions.temporaries[each.writes[0].buffer] *= applies
    return Candidate((*(each.squeezed() for each in copies), *_tiled(stage, shape, "", additions).steps), applies)


# Splitting K


def k_splits(stage: s.CubeStage, target: Target) -> Candidates:
    if isinstance(stage, s.SumOfProducts):
        return {}
    unit, shapes = L2_LINE_BYTES // stage.a.access.dtype.itemsize, tile_shapes(stage, target)
    whole = [shape for shape in shapes if tile_counts(stage, *shape)[-2:] == [1, 1]]
    return {
        f"{_named(shape)}, K split over {cores} cores": partial(_k_split, stage, shape, cores)
        for shape in dict.fromkeys((*shapes[:2], *whole, shapes[-1]))
        for cores in (target.cube_cores, *[target.cube_cores // 2] * (shape == shapes[-1]))
        if 2 * bounds(product(tile_counts(stage, *shape)))[0] <= cores and bounds(stage.k)[1] > 2 * unit
    }


def _k_split(stage: s.CubeStage, shape: Shape, cores: int, additions: Additions) -> Candidate:
    """As many parts as there are cores for. They are always added in one order, so the result is deterministic."""
    let, extents = additions.let, stage.result_extents
    dtype, unit = stage.sum_dtype, L2_LINE_BYTES // stage.a.access.dtype.itemsize
    *_, row_tiles, col_tiles = counts = [let("tiles", count) for count in tile_counts(stage, *shape)]
    m = let("tile_rows", even_step(stage.m, row_tiles, square_fractal(stage.a.access.dtype), shape[0]))
    n = let("tile_cols", even_step(stage.n, col_tiles, step_units(stage)[1], shape[1]))
    tiles = let("tiles", product(counts))
    size = let("share", maximum(1, ceil_div(stage.k, maximum(1, cores // maximum(1, tiles)) * unit)) * unit)
    parts = let("parts", maximum(1, ceil_div(stage.k, size)), 1, cores)

    most = additions.at_most(product(extents) * cores, cores * shape[0] * shape[1])
    partials = additions.temporary("partial", dtype, (parts, *extents), most)
    strides = tuple(0 if axis in stage.summed else stride for axis, stride in enumerate(partials.strides[1:]))
    body = StepBuilder(additions, stage.location)
    index = body.index("item", parts * tiles)
    number, tile = unflatten(index, [parts, tiles])
    summand = summing_to(stage, replace(partials, offset=number * partials.strides[0], strides=strides))
    part = body.split([summand], (len(extents),), size, number)
    part = one_tile(part, body, tile, {axis: (axis,) for axis in range(len(extents))}, counts, (m, n))
    applies = all_of(less_equal(2, parts), less(0, tiles))
    return Candidate((body.loop(index, parts * tiles, part), added_up(stage, partials, parts)), applies)


def one_tile(
    stages: list[s.NestStage],
    body: StepBuilder,
    index: Expr,
    cuts: dict[int, Cut],
    counts: list[Expr],
    steps: Sequence[Expr],
) -> list[s.NestStage]:
    """Part `index` of the stages, given their `cuts` along some axes of a matmul's result, and its tiles on each."""
    *batch_counts, row_tiles, col_tiles = counts
    *batch, within = unflatten(index, [*batch_counts, row_tiles * col_tiles])
    row, col = (
        body.let("tile", each, 0) for each in place_in_band(body.let, within, row_tiles, col_tiles, ROWS_PER_BAND)
    )
    for axis, (size, number) in enumerate([*((1, each) for each in batch), (steps[0], row), (steps[1], col)]):
        if counts[axis] != 1:
            stages = body.split(stages, cuts[axis], size, number)
    sharers = (row, maximum(1, row_tiles)), (col, maximum(1, col_tiles))
    return [replace(each, sharers=sharers) if isinstance(each, s.CubeStage) else each for each in stages]


def summing_to(stage: s.CubeStage, out: s.Access) -> s.CubeStage:
    """The bare product, for a part of K. The rest of the stage's work is left to `added_up`."""
    return replace(stage, bias=None, relu=False, scale=None, out=out)


def added_up(stage: s.CubeStage, partials: s.Access, parts: Expr) -> s.VectorStage:
    terms, extents = s.Terms(), (parts, *stage.result_extents)
    total = terms.add(s.ReduceTerm(ops.Reduction.SUM, (terms.add(s.Load(partials)),), partials.dtype, stage.location))
    if stage.bias:
        bias = terms.add(s.Load(replace(stage.bias, strides=(0,) * (len(extents) - 1) + (1,))))
        total = terms.add(s.Compute(ops.Map("add"), (total, terms.cast(bias, partials.dtype)), partials.dtype))
    if stage.relu:
        zero = terms.add(s.Literal(0, partials.dtype))
        total = terms.add(s.Compute(ops.Map("maximum"), (total, zero), partials.dtype))
    if stage.scale is not None:
        factors = terms.cast(total, float32), terms.add(s.Literal(stage.scale, float32))
        total = terms.add(s.Compute(ops.Map("multiply"), factors, float32))
        total = terms.add(s.Compute(ops.Cast(stage.out.dtype, Rounding.RINT), (total,), stage.out.dtype))
    out = replace(stage.out, strides=(0, *stage.out.strides))
    store = s.Store(out, terms.cast(total, stage.out.dtype), stage.location)
    return s.VectorStage(extents, frozenset([0]), tuple(terms.items), (store,), location=stage.location).squeezed()
