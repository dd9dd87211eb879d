"""Take a loop into the stage that it repeats, so that the planner sees all the work and can cut it up afresh.

    for j in range(0, K, 128):
        t = a[:, j : j + 128] @ b[j : j + 128]     =>     t = a @ b            the sum stays in L0C
        acc = acc + t                                     acc = acc + t

This undoes a split: the loop goes back into an axis that it walks along in tiles, or else becomes a new axis.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from tilefwk.dtypes import TileOpFormat
from tilefwk.ir import schedule as s
from tilefwk.ir.common import Dims, Require
from tilefwk.ir.graph import Tiling, ops
from tilefwk.ir.traversal import rewrite, scalars_of, substitute_all
from tilefwk.symbolic import Expr, Facts, bounds, less, maximum, minimum, split_linear, symbols_in

Nest = TypeVar("Nest", bound=s.NestStage)


def absorbed(loop: s.LoopStep, stage: Nest, facts: Facts, reduces: bool) -> Nest | None:
    """One stage for all the trips, if there is one. With `reduces`, their results are added up."""
    if stage.tiling != Tiling() or isinstance(stage, s.SumOfProducts):
        return None  # The author's tiles are for the author's loop.
    first, inside = substitute_all(stage, {loop.index: loop.start}), loop.facts_inside(facts)
    tile = minimum(loop.step, loop.stop - loop.index)
    for axis, extent in enumerate(stage.extents):
        is_tile = extent == tile or inside.simplify(extent - tile) == 0
        is_tile = is_tile or (extent == loop.step and (loop.stop - loop.start) % loop.step == 0)
        if is_tile and (axis in stage.inner) == reduces:
            whole = first.part(axis, 0, maximum(0, loop.stop - loop.start))
            if whole.part(axis, loop.index - loop.start, extent) == stage and not _may_overlap(whole, inside):
                return _without_boxes(whole)
    wider = _with_axis(loop, stage, reduces)
    if wider is None or loop.index in scalars_of(wider) or _may_overlap(wider, inside):
        return None
    return _without_boxes(wider)


def _may_overlap(stage: s.NestStage, facts: Facts) -> bool:
    """Whether two indices may read one element, as sliding windows do. No transfer can have rows that overlap.

    The cube loads the matrices of a sum one at a time, so those may. Only a plain access shows what it reads.
    """
    summed, packed = frozenset[int](), set[str]()
    if isinstance(stage, s.CubeStage):
        summed = stage.summed
        packed = {matrix.access.buffer for matrix in (stage.a, stage.b) if matrix.format is TileOpFormat.NZ}
    extents = tuple(1 if axis in summed else extent for axis, extent in enumerate(stage.extents))
    reads = (access for access in stage.footprints[: len(stage.reads)] if access.buffer not in packed)
    return not all(access.is_plain and _is_one_to_one(access, extents, facts) for access in reads)


def _is_one_to_one(access: s.Access, extents: Dims, facts: Facts) -> bool:
    """Whether its axes nest, with each stride past all that the axes within it reach."""
    axes = access.moving_axes(extents)
    while len(axes) > 1:
        reach = sum((n - 1) * stride for n, stride in axes)
        outermost = next(((n, stride) for n, stride in axes if facts.at_most(reach + 1, n * stride)), None)
        if outermost is None:
            return False
        axes.remove(outermost)
    return True


def is_safe_without_trips(loops: Sequence[s.LoopStep], body: s.Steps, facts: Facts) -> bool:
    """Whether what the trips share is there even if there are none. In a loop over `len(w)`, `w[0]` has no guard."""
    may_be_empty = {loop.index for loop in loops if not facts.proves(less(loop.start, loop.stop))}
    private = {name for loop in loops for name in loop.private}
    for access in (access for step in body for access in s.accesses_of(step)):
        moving = set(scalars_of((access, access.box)))
        if access.buffer in private or may_be_empty <= moving:
            continue
        known = facts.assume(*(loop.in_range for loop in loops if loop.index in moving))
        if access.box is None or not access.box.is_in_bounds(known):
            return False
    return True


def _without_boxes(stage: Nest) -> Nest:
    """They spoke of one trip."""
    return rewrite(stage, s.Access, lambda access: replace(access, box=None))


def _with_axis(loop: s.LoopStep, stage: Nest, reduces: bool) -> Nest | None:
    """The stage with the loop as its first axis. Where an offset does not rise evenly, the index is left in it."""

    def widen(offset: Expr, strides: Dims) -> tuple[Expr, Dims]:
        rate, rest = split_linear(offset, loop.index)
        if bounds(rate)[0] < 0 or loop.index in symbols_in(rate):
            rate, rest = 0, offset
        return rest + rate * loop.start, (rate * loop.step, *strides)

    def widen_access(access: s.Access) -> s.Access:
        offset, strides = widen(access.offset, access.strides)
        return replace(access, offset=offset, strides=strides)

    if isinstance(stage, s.VectorStage) and not reduces and not stage.is_stencil:
        inner = frozenset(axis + 1 for axis in stage.inner)
        return replace(stage.map_indexing(widen), extents=(loop.trips, *stage.extents), inner=inner)
    if not isinstance(stage, s.CubeStage) or stage.scales:
        return None
    a, b = (replace(matrix, access=widen_access(matrix.access)) for matrix in (stage.a, stage.b))
    summed = frozenset([0] * reduces + [axis + 1 for axis in stage.summed])
    return replace(stage, batch=(loop.trips, *stage.batch), a=a, b=b, out=widen_access(stage.out), summed=summed)


def accumulate(schedule: s.Schedule) -> s.Schedule:
    """Absorb every loop that only adds up products."""
    return replace(schedule, steps=_accumulate(schedule.steps, Facts()))


def _accumulate(steps: s.Steps, facts: Facts) -> s.Steps:
    done: list[s.Step] = []
    for step in steps:
        if isinstance(step, s.BranchStep):
            then, otherwise = map(_accumulate, (step.then, step.otherwise), step.facts_inside(facts))
            step = replace(step, then=then, otherwise=otherwise)
        elif isinstance(step, Require):
            facts = facts.assume(step.condition)
        elif isinstance(step, s.LoopStep):
            step = replace(step, body=_accumulate(step.body, step.facts_inside(facts)))
        if isinstance(step, s.LoopStep) and (found := _sum_of_products(step, facts)):
            product, addition = found
            if done and clears(done[-1], addition) and (direct := _into(product, addition)):
                done[-1] = direct
            else:
                done += found
        else:
            done.append(step)
    return tuple(done)


def _sum_of_products(loop: s.LoopStep, facts: Facts) -> tuple[s.CubeStage, s.VectorStage] | None:
    match loop.body:
        case (s.CubeStage() as product, s.VectorStage() as addition) if is_summed_into(product, addition, loop):
            whole = None if loop.carried else absorbed(loop, product, facts, reduces=True)
            return (whole, addition) if whole and is_safe_without_trips([loop], loop.body, facts) else None
    return None


def is_summed_into(product: s.CubeStage, addition: s.Step, loop: s.LoopStep) -> bool:
    """Whether all that the loop does with the product is to add it to a total, which it does not use otherwise."""
    if not isinstance(addition, s.VectorStage) or not (other := _other_addend(product, addition)):
        return False
    (total,), addend = addition.writes, product.out
    uses = s.buffer_uses(loop.body)
    is_exact = product.bias is None and product.gives_sums
    is_apart = uses[total.buffer] == uses[addend.buffer] == 2 and addend.buffer in loop.private
    is_fixed = s.variables_set_in((loop,)).isdisjoint(scalars_of(addition))
    return other == total and is_exact and is_apart and is_fixed and not loop.parallel


def _other_addend(product: s.CubeStage, addition: s.VectorStage) -> s.Access | None:
    """What the product is added to, if that is all that the stage does and it is not another view of the product."""
    match addition:
        case s.VectorStage(terms=(s.Load(a), s.Load(b), s.Compute(ops.Map("add"), args)), stores=(store,)):
            if (store.term, set(args)) == (2, {0, 1}) and [a.buffer, b.buffer].count(product.out.buffer) == 1:
                return b if a.buffer == product.out.buffer else a
    return None


def with_residuals_in_place(schedule: s.Schedule) -> s.Schedule:
    """Make in the sum's own place a temporary that a product is added to, so that the cube can add to it there.

    h = f(x);  t = g(h) @ w;  y = h + t      =>      y = f(x);  t = g(y) @ w;  y = y + t
    """
    steps, sizes = schedule.steps, dict(schedule.temporaries)
    sizes |= {result.name: result.type.nbytes for result in schedule.signature.results if result.policy is None}
    for at in range(1, len(steps)):
        product, addition = steps[at - 1 : at + 1]
        if not (isinstance(product, s.CubeStage) and isinstance(addition, s.VectorStage)):
            continue
        residual, total = _other_addend(product, addition), addition.writes[0]
        if residual is None or residual.buffer not in schedule.temporaries or not total.is_plain:
            continue
        is_alike = replace(residual, buffer=total.buffer) == total and sizes[residual.buffer] == sizes.get(total.buffer)
        if not is_alike or total.buffer in s.buffer_uses(steps[:at]):
            continue
        if residual.buffer not in s.buffer_uses(steps[at + 1 :]):
            steps = s.rename_buffers(steps, {residual.buffer: total.buffer})
    return replace(schedule, steps=steps)


def adding_as_it_stores(product: s.CubeStage, addition: s.VectorStage) -> s.CubeStage | None:
    """One stage for both, if the addition is in place. Each element gets one atomic add, so no order can differ."""
    total = addition.writes[0]
    if _other_addend(product, addition) != total or product.relu or product.scale is not None:
        return None
    is_apart = all(access.buffer != total.buffer for access in (*product.reads, product.out))
    if not is_apart or total.dtype is not product.out.dtype or not all(each.is_plain for each in addition.footprints):
        return None
    matrix = tuple(extent for extent, _ in product.out.moving_axes(product.result_extents))
    if addition.is_stencil or math.prod(matrix) != math.prod(addition.extents):
        return None
    if (shaped := addition.reshaped(matrix)) is None or not (direct := _into(product, shaped)):
        return None
    return replace(direct, out=replace(direct.out, adds=True))


def clears(step: s.Step, addition: s.VectorStage) -> bool:
    """Whether the step sets to zero just what `addition` adds to."""
    if not isinstance(step, s.VectorStage) or (step.extents, step.writes) != (addition.extents, addition.writes):
        return False
    return all(isinstance(term, s.Literal) and term.value == 0 for term in step.terms)


def _into(product: s.CubeStage, addition: s.VectorStage) -> s.CubeStage | None:
    """The product, written straight to the total, if the two are laid out alike."""
    (total,), (addend,) = addition.writes, (read for read in addition.reads if read.buffer == product.out.buffer)
    written, read = product.out.moving_axes(product.result_extents), zip(addition.extents, addend.strides, strict=True)
    if written != list(read) or addend.offset != product.out.offset or total.strides != addend.strides:
        return None
    return replace(product, out=replace(total, strides=product.out.strides))
