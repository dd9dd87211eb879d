"""Run a chain of stages in one launch, a part at a time. What passes between them is then private to a block.

    vector [M, K]:  h = f(x)                for i in the tiles of M:
    cube [M, N, K]: t = h @ w       =>          vector: h = f(x[i])
    vector [M, N]:  y = gelu(t)                 cube:   t = h @ w
                                                vector: y[i] = gelu(t)

A chain may hold sequential loops. If it has no axis to be cut along, one block can still run it all.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from tilefwk.ir import schedule as s
from tilefwk.ir.common import Dims
from tilefwk.ir.graph import Tiling
from tilefwk.ir.schedule.plans import tile_count
from tilefwk.ir.tile import Assign
from tilefwk.ir.traversal import substitute_all
from tilefwk.passes.plan.cores import useful_cores
from tilefwk.passes.plan.cube import even_tiles, tile_shapes
from tilefwk.passes.plan.vector import collapse, needs_patches
from tilefwk.passes.schedule.absorb import adding_as_it_stores
from tilefwk.passes.split.candidates import Builder, Candidate, Candidates
from tilefwk.passes.split.homes import homes_for, moved_home
from tilefwk.passes.split.matmuls import Shape, k_splits, matmul_candidates, one_tile, worth_keeping
from tilefwk.passes.split.rewrite import Additions, Cut, StepBuilder, cuts_of
from tilefwk.passes.split.weights import piecewise_candidates
from tilefwk.symbolic import (
    Expr,
    Symbol,
    all_of,
    bounds,
    ceil_div,
    less,
    less_equal,
    maximum,
    minimum,
    product,
    static_upper,
    symbols_in,
)
from tilefwk.target import L2_LINE_BYTES

_ON_ONE_BLOCK = "one launch, on one block"
_ONE_BLOCK = 1 << 22  # Elements, or products. Past this, one block cannot beat a launch for each stage.
_MOST_ACCESSES = 24  # A stage with more fills UB by itself, and finding a cut compares every two.
_PART_ELEMENTS = 1 << 14  # About a tile, so that what passes between vector stages can stay in UB.
_TILES_IN_A_PART = 2  # One drains while the other fills, and the cores exchange flags half as often.
_SMALL_SHAPE = 64, 64  # More parts let more of the two kinds of work overlap.
_NARROW_SHAPE = 64, 32  # Where each part makes its own columns of B, which have all of K.


def chain_candidates(work: s.Steps, local: Container[str], additions: Additions) -> Candidates:
    """`local` are the temporaries that nothing else uses."""
    found = _in_one_launch(work, local, additions)
    match work if found else ():
        case (s.CubeStage() as matmul, s.VectorStage() as epilogue) if matmul.out.buffer in local:
            splits = k_splits(matmul, additions.target).items()
            found |= {name: partial(_finished_as_added_up, split, matmul, epilogue) for name, split in splits}
            found |= _added_as_stored(matmul, epilogue, additions)
        case (s.VectorStage() as producer, s.CubeStage() as matmul) if matmul.b.access.buffer in local:
            found |= piecewise_candidates(_aligned(producer, [matmul]), matmul)
        case (s.VectorStage() as producer, s.CubeStage() as matmul, s.VectorStage() as epilogue):
            operand = matmul.b.access.buffer
            if (
                operand in local
                and matmul.out.buffer in local
                and all(operand != a.buffer for a in epilogue.footprints)
            ):
                splits = piecewise_candidates(_aligned(producer, [matmul]), matmul).items()
                found |= {name: partial(_finished_as_added_up, split, matmul, epilogue) for name, split in splits}
    return found


def _added_as_stored(matmul: s.CubeStage, epilogue: s.VectorStage, additions: Additions) -> Candidates:
    """Only to what the program has made itself. An argument may have left L2, and no rate is known for that."""
    stage = adding_as_it_stores(matmul, epilogue)
    if stage is None or stage.out.buffer in additions.signature.written:
        return {}
    return {f"{name}, added as it is stored": build for name, build in matmul_candidates(stage, additions).items()}


def _finished_as_added_up(
    split: Builder, matmul: s.CubeStage, epilogue: s.VectorStage, additions: Additions
) -> Candidate:
    found = split(additions)
    return found._replace(steps=additions.fused((*found.steps, epilogue), [matmul.out.buffer]))


def _in_one_launch(work: s.Steps, local: Container[str], additions: Additions) -> Candidates:
    stages = _nests(work)
    if not all(map(_runs_well_in_a_block, stages)) or not _is_connected(stages):
        return {}
    has_known_rows = all(map(_has_known_rows, stages))
    if not (has_known_rows or _may_be_small(work)):
        return {}
    written = s.buffers_written_in(work)
    scalars = (each for step in s.walk(work) for each in s.reads_of(step) if each.is_index or isinstance(step, s.Fetch))
    if any(access.buffer in written for access in scalars):
        return {}
    products = [place for place, stage in enumerate(stages) if isinstance(stage, s.CubeStage)]
    lead = products[0] if products else max(range(len(stages)), key=lambda place: len(stages[place].extents))
    aligned = [_aligned(stage, stages) if isinstance(stage, s.VectorStage) else stage for stage in stages]
    chain = _Chain(_with_stages(work, aligned), lead, local)
    if not chain.cuts:
        if has_known_rows and bounds(_elements(stages))[1] <= _ONE_BLOCK:
            return {_ON_ONE_BLOCK: chain.on_one_block}
        # At other sizes it would take a launch for each stage, so no two of them may have a launch to share.
        if _may_be_small(work) and not any(map(_can_be_cut, pairwise(stages))):
            return {_ON_ONE_BLOCK: chain.on_one_block_if_small}
        return {}
    if not has_known_rows:
        return {}
    if not isinstance(matmul := stages[lead], s.CubeStage):
        return {"one launch": chain.by_rows}
    shapes = tile_shapes(matmul, additions.target)
    is_cut_both_ways = {len(matmul.batch), len(matmul.batch) + 1} <= chain.cuts.keys()
    shapes += [] if is_cut_both_ways else [_SMALL_SHAPE]
    if matmul.b.access.buffer in written and len(matmul.batch) + 1 in chain.cuts and not is_cut_both_ways:
        shapes.append(_NARROW_SHAPE)
    sides = {
        " x ".join(str(side) for axis, side in enumerate(shape, len(matmul.batch)) if axis in chain.cuts): shape
        for shape in reversed(shapes)
    }
    found: Candidates = {
        f"one launch, in parts of {name or 1}": partial(chain.by_tiles, sides[name]) for name in reversed(sides)
    }
    if (
        products == [0]
        and is_cut_both_ways
        and product(matmul.result_extents[:-2]) == 1
        and all(isinstance(step, s.Stage) for step in work)
    ):
        for kept in worth_keeping(matmul, shapes[-1], additions.target):
            found[f"one launch, {kept.upper()} kept in L1"] = partial(chain.by_lines, shapes[-1], kept)
    return found


def _nests(steps: s.Steps) -> list[s.NestStage]:
    return [stage for stage in s.stages_in(steps) if isinstance(stage, s.NestStage)]


def _with_stages(steps: s.Steps, stages: Sequence[s.NestStage]) -> s.Steps:
    remaining = iter(stages)
    return s.map_steps(steps, lambda step: next(remaining) if isinstance(step, s.NestStage) else step)


def _runs_well_in_a_block(stage: s.NestStage) -> bool:
    """A stencil or a transpose needs its tiles long both ways, and a part may leave one of them short."""
    if isinstance(stage, s.VectorStage) and (needs_patches(stage) or stage.is_large_transpose):
        return False
    return stage.tiling == Tiling() and len(stage.reads) + len(stage.writes) <= _MOST_ACCESSES


def _has_known_rows(stage: s.NestStage) -> bool:
    """Only a launch of its own has variants for rows of unknown length."""
    return isinstance(stage, s.CubeStage) or all(static_upper(stage.extents[axis]) is not None for axis in stage.inner)


def _may_be_small(work: s.Steps) -> bool:
    """Whether it is vector stages whose size is for the call to say."""
    if not all(isinstance(step, s.VectorStage) for step in work):
        return False
    least, most = bounds(_elements(_nests(work)))
    return least <= _ONE_BLOCK < most


def _elements(stages: Sequence[s.NestStage]) -> Expr:
    return sum(product(stage.extents) for stage in stages)


def _can_be_cut(stages: Sequence[s.NestStage]) -> bool:
    return all(map(_has_known_rows, stages)) and bool(cuts_of(tuple(stages)))


def _is_connected(stages: list[s.NestStage]) -> bool:
    """Whether each hands something to another. Vector stages may also share what they read, as parts of one tensor."""
    is_vector_work = all(isinstance(stage, s.VectorStage) for stage in stages)
    shared = {access.buffer for stage in stages for access in (stage.footprints if is_vector_work else stage.writes)}
    used = [shared.intersection(access.buffer for access in stage.footprints) for stage in stages]
    users = Counter(name for names in used for name in names)
    hands_over = any(users[access.buffer] > 1 for stage in stages for access in stage.writes)
    return len(stages) == 1 or (hands_over and all(any(users[name] > 1 for name in names) for names in used))


def _aligned(stage: s.VectorStage, chain: list[s.NestStage]) -> s.VectorStage:
    """A vector stage over the axes of the matmul's operand or result that it shares, as far as strides allow."""
    buffers = {access.buffer for access in stage.footprints}
    operands = [pair for each in chain if isinstance(each, s.CubeStage) for pair in _operands(each)]
    if not operands:
        return stage
    space = tuple(n for n in next((space for name, space in operands if name in buffers), operands[0][1]) if n != 1)
    if not stage.inner and product(space) == product(stage.extents) and (reshaped := stage.reshaped(space)):
        return reshaped
    for count in range(1, min(stage.inner, default=len(stage.extents)) + 1):
        extents = (*space[:-1], *stage.extents[count:])
        if product(stage.extents[:count]) == product(space[:-1]) and (reshaped := stage.reshaped(extents)):
            return replace(reshaped, inner=frozenset(axis + len(space) - 1 - count for axis in stage.inner))
    return stage


def _operands(stage: s.CubeStage) -> Iterator[tuple[str, Dims]]:
    yield stage.out.buffer, stage.result_extents
    for matrix, sides in stage.operands:
        batch = (n for n, stride in zip(stage.batch, matrix.access.strides, strict=False) if stride != 0)
        yield matrix.access.buffer, (*batch, *sides[:: -1 if matrix.transposed else 1])


class _Chain:
    def __init__(self, steps: s.Steps, lead: int, local: Container[str]) -> None:
        self.steps, self.stages, self.local = steps, _nests(steps), local
        self.lead, self.cuts = self.stages[lead], {cut[lead]: cut for cut in cuts_of(steps, lead)}

    def on_one_block(self, additions: Additions) -> Candidate:
        body = StepBuilder(additions, self.lead.location)
        return self._looped(body, body.index("part", 1), 1, self.stages, [])

    def on_one_block_if_small(self, additions: Additions) -> Candidate:
        """Its temporaries stay where they are. A home of unknown size would be set aside for every block."""
        body = StepBuilder(additions, self.lead.location)
        stages = [collapse(step, False) for step in self.steps if isinstance(step, s.VectorStage)]
        loop = body.loop(body.index("part", 1), 1, stages)
        return Candidate((loop,), less_equal(_elements(self.stages), _ONE_BLOCK))

    def by_rows(self, additions: Additions) -> Candidate:
        """Along the longest axis that can be cut, in a part for each core, but none of more than about a tile."""
        axis = max(self.cuts, key=lambda axis: (min(self._pieces_along(axis), additions.target.vector_cores), -axis))
        extent, cut = self.lead.extents[axis], self.cuts[axis]
        row = max(
            bounds(product(n for other, n in enumerate(stage.extents) if other != own))[1]
            for stage, own in zip(self.stages, cut, strict=True)
        )
        varying = s.variables_set_in(self.steps)
        vectors = (
            each
            for each in self.stages
            if isinstance(each, s.VectorStage) and varying.isdisjoint(symbols_in(*each.extents))
        )
        cores, most = useful_cores(vectors, additions.target, additions.let), max(1, int(_PART_ELEMENTS // max(1, row)))
        size = additions.let("share", minimum(most, maximum(1, ceil_div(extent, cores))))
        body, count = StepBuilder(additions, self.lead.location), additions.let("parts", tile_count(extent, size))
        index = body.index("part", count)
        return self._looped(body, index, count, body.split(self.stages, cut, size, index), [cut])

    def _pieces_along(self, axis: int) -> float:
        """A cut through rows that are contiguous must leave them long enough for a transfer."""
        rows = [access.dtype.itemsize for access in self.lead.footprints if access.strides[axis] == 1]
        return bounds(self.lead.extents[axis])[1] * min(rows, default=L2_LINE_BYTES) / L2_LINE_BYTES

    def by_tiles(self, shape: Shape, additions: Additions) -> Candidate:
        """In the tiles of its first matmul, which are as long as they have to be along an axis that cannot be cut."""
        lead, cores, let = self.lead, additions.target.cube_cores, additions.let
        assert isinstance(lead, s.CubeStage)
        *batch, m, n = (extent if axis in self.cuts else 1 for axis, extent in enumerate(lead.result_extents))
        tiles = even_tiles(replace(lead, batch=tuple(batch), m=m, n=n), shape, cores, let)
        steps = tiles.m_step, tiles.n_step
        counts = [let("tiles", count) for count in (*batch, *map(tile_count, (m, n), steps))]
        body = StepBuilder(additions, lead.location)
        index = body.index("tile", product(counts))
        parts = one_tile(self.stages, body, index, self.cuts, counts, steps)
        return self._looped(
            body, index, product(counts), parts, [self.cuts[axis] for axis, n in enumerate(counts) if n != 1]
        )

    def by_lines(self, tile: Shape, kept: str, additions: Additions) -> Candidate:
        """Each block takes a run of parts along a line, so that `place` can keep the operand that they share in L1."""
        lead, cores, let = self.lead, additions.target.cube_cores, additions.let
        assert isinstance(lead, s.CubeStage)
        rank = len(lead.batch)
        own, other = (rank, rank + 1) if kept == "a" else (rank + 1, rank)
        sizes = {own: tile[own - rank], other: _TILES_IN_A_PART * tile[other - rank]}
        lines, along = (let("parts", maximum(1, tile_count(lead.extents[axis], sizes[axis]))) for axis in (own, other))
        block, row, part = (StepBuilder(additions, lead.location) for _ in range(3))
        place, line, number = block.index("place", cores), row.index("line", lines), part.index("part", along)
        first, last = (block.let("part", lines * along * (place + end) // cores, 0) for end in (0, 1))
        matmul = replace(lead, tiles=s.CubeTiles(*tile, *tile), sharers=((line, lines),))
        stages = row.split([matmul, *self.stages[1:]], self.cuts[own], sizes[own], line)
        stages = part.split(stages, self.cuts[other], sizes[other], number)
        steps, private = self._with_homes(stages, [self.cuts[own], self.cuts[other]], additions)

        inner = part.loop(number, minimum(along, last - line * along), steps, private)
        outer = row.loop(line, ceil_div(last, along), [replace(inner, start=maximum(0, first - line * along))], private)
        loop = block.loop(place, cores, [replace(outer, start=first // along)], private)
        on_one_line: dict[Symbol, Expr] = {line: 0} | {
            each.variable: each.value for each in row.steps if isinstance(each, Assign)
        }
        flat = replace(inner, stop=lines * along + cores)  # The pipeline drains where a block changes lines.
        for variable in reversed(on_one_line):
            flat = substitute_all(flat, {variable: on_one_line[variable]})
        return Candidate((loop,), all_of(less(0, lead.m), less(0, lead.n)), costs_like=(flat,))

    def _looped(
        self, body: StepBuilder, index: Symbol, count: Expr, parts: list[s.NestStage], cuts: list[Cut]
    ) -> Candidate:
        return Candidate((body.loop(index, count, *self._with_homes(parts, cuts, body.additions)),))

    def _with_homes(self, parts: list[s.NestStage], cuts: list[Cut], additions: Additions) -> tuple[s.Steps, list[str]]:
        """The steps of one part, and the temporaries that it has to itself."""
        names = sorted(name for name in s.buffers_written_in(self.steps) if name in self.local)
        homes = homes_for(names, self.stages, parts, cuts, additions)
        return moved_home(_with_stages(self.steps, parts), homes), [home.name for home in homes.values()]
