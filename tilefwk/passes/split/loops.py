"""Give every core a share of a parallel loop, however few or unequal its trips.

A body that is large is split into items, which join the grid. Where the number of items is read from data, there is no
grid to join, so the items are dealt: every block reads every count, and takes each item whose turn it is.

    for b in range(B):                      for block in range(48):
        n = lengths[b]                          dealt = 0
        y[b, :n] = f(x[b, :n])       =>         for b in range(B):
                                                    n = lengths[b];  items = ceil(n / size)
                                                    for i in range((block - dealt) % 48, items, 48): ...
                                                    dealt += items
"""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile

from tilefwk.ir import schedule as s
from tilefwk.ir.graph import Tiling
from tilefwk.ir.remarks import Reason, Remark
from tilefwk.ir.schedule.plans import tile_count
from tilefwk.ir.schedule.tiling import unflatten
from tilefwk.ir.tile import Assign
from tilefwk.passes.plan.cube import tile_shapes
from tilefwk.passes.schedule.independence import is_independent, promise_of
from tilefwk.passes.split.homes import homes_for, moved_home
from tilefwk.passes.split.rewrite import Additions, Cut, StepBuilder, cuts_of
from tilefwk.symbolic import Expr, Facts, Symbol, bounds, less_equal, maximum, product, symbols_in
from tilefwk.target import Core

_ITEM_ELEMENTS = 1 << 14  # About a tile. Less would waste a core's transfers, and more would share out worse.
_WAVES = 8  # With this many even trips for each core, the last wave costs too little to be worth a split.
_COUNTS_READ = 1024  # Every block reads every count. Past this many, unequal trips are left to average out.


def spread(grid: tuple[s.LoopStep, ...], body: s.Steps, facts: Facts, additions: Additions) -> s.Step:
    """The loops of `grid` around `body`, in a form that keeps the cores busy."""
    plain, trips = _nest(grid, body), product(loop.trips for loop in grid)
    prologue = tuple(takewhile(lambda step: isinstance(step, s.ScalarStep), body))
    work, written = body[len(prologue) :], s.buffers_written_in(body)
    if any(access.buffer in written for step in prologue for access in s.reads_of(step)):
        return plain
    for loop in grid:
        facts = loop.facts_inside(facts)
    if len(work) == 1 and isinstance(work[0], s.LoopStep):
        inner = work[0] if is_independent(work[0], facts) else None
    else:
        inner = _items(work, grid[-1], additions)
    if inner is None or bounds(inner.trips)[1] <= 1:
        return plain
    grid = tuple(replace(loop, private=tuple(dict.fromkeys((*loop.private, *inner.private)))) for loop in grid)
    has_cube = any(isinstance(step, s.Stage) and step.core is Core.CUBE for step in s.walk(work))
    blocks = additions.target.cube_cores if has_cube else additions.target.vector_cores
    if symbols_in(inner.trips).isdisjoint(s.variables_set_in((*grid, *prologue))):
        if bounds(trips)[0] >= _WAVES * blocks:
            return plain
        return _nest(tuple(replace(loop, parallel=None) for loop in grid), (*promise_of(grid), *prologue, inner))
    if (is_short := less_equal(trips, _COUNTS_READ)) == 0:
        return plain
    if len(work) == 1 and isinstance(work[0], s.CubeStage) and not inner.private:
        from tilefwk.passes.split.matmuls import ragged_tiles

        inner = ragged_tiles(work[0], trips, s.variables_set_in((*grid, *prologue)), additions)
    dealt = _dealt(grid, prologue, inner, blocks, additions)
    if is_short == 1:
        return dealt
    own = {name: additions.names.fresh(name) for name in dealt.private}  # Each launch sizes its blocks' temporaries.
    additions.temporaries |= {new: additions.temporaries[old] for old, new in own.items()}
    return s.BranchStep(is_short, (s.rename_buffers(dealt, own),), (plain,), plain.location)


def _nest(grid: tuple[s.LoopStep, ...], body: s.Steps) -> s.LoopStep:
    outer, *inner = grid
    return replace(outer, body=(_nest(tuple(inner), body),) if inner else body)


def _items(work: s.Steps, around: s.LoopStep, additions: Additions) -> s.LoopStep | None:
    """The stages as a loop over items."""
    stages = [step for step in work if isinstance(step, s.NestStage) and step.tiling == Tiling()]
    if not stages or len(stages) < len(work):
        return None
    sizes = _item_sizes(stages, additions)
    counts = [tile_count(stages[0].extents[cut[0]], size) for cut, size in sizes]
    body = StepBuilder(additions, around.location)
    index = body.index("item", product(counts))
    parts = stages
    for (cut, size), number in zip(sizes, unflatten(index, counts), strict=True):
        parts = body.split(parts, cut, size, number)
    cuts = [cut for (cut, _), count in zip(sizes, counts, strict=True) if count != 1]
    homes = homes_for(around.private, stages, parts, cuts, additions)
    private = [homes[name].name if name in homes else name for name in around.private]
    return body.loop(index, product(counts), moved_home(tuple(parts), homes), private)


def _item_sizes(stages: list[s.NestStage], additions: Additions) -> list[tuple[Cut, Expr]]:
    """A matmul's own tiles, as far as the others can follow them. Otherwise, whole rows if there are any."""
    cuts = cuts_of(tuple(stages))
    for place, stage in enumerate(stages):
        if isinstance(stage, s.CubeStage):
            tile = dict(enumerate([*[1] * len(stage.batch), *tile_shapes(stage, additions.target)[0]]))
            return [(cut, tile[cut[place]]) for cut in cuts]
    sizes: list[tuple[Cut, Expr]] = []
    for cut in cuts:
        done = {each[0] for each, _ in sizes} | {cut[0]}
        rest = product(n for axis, n in enumerate(stages[0].extents) if axis not in done)
        sizes.append((cut, maximum(1, _ITEM_ELEMENTS // maximum(1, rest))))
        if bounds(rest)[1] <= _ITEM_ELEMENTS:
            break
    return sizes


def _dealt(
    grid: tuple[s.LoopStep, ...], prologue: s.Steps, inner: s.LoopStep, blocks: int, additions: Additions
) -> s.LoopStep:
    where, names = inner.location, additions.names
    block = Symbol(names.fresh("place"), 0, blocks - 1)
    dealt = Symbol(names.fresh("dealt"), 0, blocks - 1)
    item = Symbol(names.fresh("own"), 0)
    start = Assign(inner.index, inner.start + item * inner.step, where)
    own = replace(inner, index=item, start=(block - dealt + blocks) % blocks, stop=inner.trips, step=blocks)
    own = replace(own, body=(start, *promise_of((*grid, inner)), *inner.body), parallel=None, independent=True)
    counted = (*prologue, own, Assign(dealt, (dealt + inner.trips) % blocks, where))
    remarks = (Remark(Reason.DEALT, grid[0].location, (product(loop.trips for loop in grid),)),)
    reading = _nest(tuple(replace(loop, parallel=None, carried=(dealt,), remarks=remarks) for loop in grid), counted)
    body = Assign(dealt, 0, where), reading
    return s.LoopStep(block, 0, blocks, 1, body, (), grid[0].private, location=grid[0].location, independent=True)
