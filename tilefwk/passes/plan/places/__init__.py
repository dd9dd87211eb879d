"""Give places on chip to the matrices that a loop would move again and again.

    for j in range(n):                          cube: q_l1 = q                       in L1
        cube:   t = q @ k[j]                    for j in range(n):
        vector: total = total + t       =>          cube: sum_l0c += q_l1 @ k[j]     in L0C
                                                cube:   t = sum_l0c
                                                vector: total = total + t

`forwarding` has done the same for products that the next matmul reads. Last, every matmul of a block gets its
tiles, in what is left of those memories.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import cycle, pairwise

from tilefwk.ir import schedule as s
from tilefwk.ir.common import Dims, Require
from tilefwk.ir.graph import Tiling
from tilefwk.ir.remarks import Reason, Remark
from tilefwk.ir.traversal import scalars_of
from tilefwk.names import Names
from tilefwk.passes.plan.cube import SUM_BYTES, block_tiles, room_to_keep, step_depth, with_batch_as_rows
from tilefwk.passes.plan.places.forwarding import with_products_in_l1
from tilefwk.passes.plan.places.pitches import with_rows_on_lines
from tilefwk.passes.plan.places.sums import SumTiles
from tilefwk.passes.schedule.absorb import clears, is_summed_into
from tilefwk.passes.schedule.grid import with_own_loop
from tilefwk.symbolic import Facts, align_up, bounds, less, not_equal, static_upper
from tilefwk.target import Layout, Space, Target, square_fractal

MOST_OF_L1 = 0.7  # The rest holds two steps of any tiles that pass through.
_MOST_PLACES = 3  # Each may need a flag of its own.
_LONGEST_SIDE = 512  # Of a result in L0C, if L0A and L0B are to hold two steps of its operands.


def place(task: s.Task, target: Target) -> s.Task:
    task = _on_chip(task, target)
    # A chip with direct paths takes only dense matrices along them.
    return with_rows_on_lines(task) if task.is_mixed and not target.room_for_products else task


def _on_chip(task: s.Task, target: Target) -> s.Task:
    products = [stage for stage in s.stages_in(task.body) if isinstance(stage, s.CubeStage | s.ConvolutionStage)]
    if not products:
        return task
    task = replace(task, body=s.map_steps(task.body, with_batch_as_rows))
    if isinstance(only := products[0], s.ConvolutionStage) and len(products) == 1 and _has_fixed_filters(only, task):
        fixed = replace(only, has_fixed_filters=True)
        task = replace(task, body=s.map_steps(task.body, lambda step: fixed if step == only else step))
    if all(stage.tiling == Tiling() for stage in s.stages_in(task.body)):  # The author's tiles may need all the room.
        size = target.memory(Space.L1).size
        for room in (size // 2, size // 4, 0):  # For products. How much they are padded is known only afterwards.
            placed = _with_places(with_products_in_l1(task, target, room), target, len(products))
            if s.bytes_placed(placed.places, Space.L1) <= size * MOST_OF_L1:
                return placed
    return _with_tiles(task, target)


def _has_fixed_filters(stage: s.ConvolutionStage, task: s.Task) -> bool:
    sizes = stage.inputs, stage.outputs, stage.filter_strip, 1 if stage.shares_filters else stage.groups
    return not scalars_of((stage.filters, sizes)) and stage.filters.buffer not in s.buffers_written_in(task.body)


def _with_places(task: s.Task, target: Target, matmuls: int) -> s.Task:
    placed = _Placer(with_own_loop(task, target), target, matmuls).placed()
    if placed.grid != task.grid and isinstance(placed.body[0], s.LoopStep):  # Nothing is kept across the grid.
        placed = _Placer(task, target, matmuls).placed()
    tiled = _with_tiles(placed, target)
    return replace(tiled, places=tuple(in_whole_steps(each, tiled.body, target) for each in tiled.places))


def _with_tiles(task: s.Task, target: Target) -> s.Task:
    area = (target.memory(Space.L0C).size - s.bytes_placed(task.places, Space.L0C)) // SUM_BYTES
    is_free = all(stage.tiling == Tiling() for stage in s.stages_in(task.body))
    room = room_to_keep(target) - s.bytes_placed(task.places, Space.L1) if is_free else 0
    placed = {each.name for each in task.places}

    def tiled(step: s.Step) -> s.Step:
        if isinstance(step, s.CubeStage) and step.tiles is None and not step.tiling.cube:
            return replace(step, tiles=block_tiles(step, target, area, room, placed))
        return step

    return replace(task, body=s.map_steps(task.body, tiled))


def in_whole_steps(place: s.Place, body: s.Steps, target: Target) -> s.Place:
    """The place, padded for the matmuls that read it, since a ragged step still takes a whole tile's worth to L0."""
    for stage in s.stages_in(body):
        if isinstance(stage, s.CubeStage) and (tiles := stage.tiles):
            depth = step_depth(stage, tiles, target)
            for (matrix, extents), steps in zip(stage.operands, cycle(((tiles.m, depth), (depth, tiles.n)))):
                if matrix.access.buffer == place.name:
                    needed = (align_up(max(1, int(bounds(n)[1])), step) for n, step in zip(extents, steps, strict=True))
                    order = 1 if place.layout is matrix.staged_layout else -1
                    rows, cols = map(max, place.capacity, [*needed][::order])
                    place = replace(place, capacity=(rows, cols))
    return place


class _Placer:
    def __init__(self, task: s.Task, target: Target, matmuls: int) -> None:
        self.task, self.target, self.names, self.places = task, target, Names(task.names), list[s.Place]()
        # Half is left for what passes through. Of a lone matmul, that is one operand in L1, and nothing in L0C.
        self.room = {space: target.memory(space).size // 2 for space in (Space.L1, Space.L0C)}
        if matmuls == 1:
            self.room = {Space.L1: room_to_keep(target), Space.L0C: target.memory(Space.L0C).size}
        self.room[Space.L1] -= s.bytes_placed(task.places, Space.L1)
        self.remarks: dict[str, Remark] = {}  # On each matrix that was to have a place.

    def placed(self) -> s.Task:
        body = self._block(self.task.body, self.task.facts)
        remarks = (*self.task.remarks, *self.remarks.values())
        return replace(self.task, body=body, places=(*self.task.places, *self.places), remarks=remarks)

    def _block(self, steps: s.Steps, facts: Facts) -> s.Steps:
        done: list[s.Step] = []
        for step in steps:
            done += self._step(s.map_bodies_with_facts(step, facts, self._block), facts, done)
        return tuple(done)

    def _step(self, step: s.Step, facts: Facts, earlier: list[s.Step]) -> s.Steps:
        """It may take over some of the steps before it."""
        if not isinstance(step, s.LoopStep) or bounds(step.trips)[1] <= 1 or step.condition != 1:
            return (step,)
        loop, after, tiles = self._summing_in_l0c(step)
        before: list[s.CubeMove] = []
        loop = replace(loop, body=self._reading_from_l1(loop, loop.body, before))
        runs, otherwise = less(step.start, step.stop), list[s.Step]()
        match after:
            case (s.CubeMove() as drain, s.VectorStage() as addition) if zeroing := _zeroing(addition, drain, earlier):
                earlier.remove(zeroing)
                after, otherwise = (replace(drain, out=addition.writes[0]),), [zeroing]
        steps = tiles.around(before, loop, *after) if tiles else (*before, loop, *after)
        if steps == (loop,) or facts.proves(runs):
            return steps
        return (s.BranchStep(runs, steps, tuple(otherwise), step.location),)

    def _claim(
        self, stem: str, space: Space, stage: s.CubeStage, access: s.Access, extents: Dims, layout: Layout
    ) -> s.Place | None:
        """A place for the matrix that `stage` has at `access`."""
        (rows, cols), side, name = map(static_upper, extents), _side_of(stage), access.buffer
        if not rows or not cols or len(self.places) == _MOST_PLACES:
            return None
        wanted = s.Place("", space, access.dtype, (align_up(rows, side), align_up(cols, side)), layout)
        if wanted.nbytes > (free := self.room[space] - s.bytes_placed(self.places, space)):
            reason = Reason.NOT_KEPT if space is Space.L1 else Reason.NO_ROOM
            self.remarks[name] = Remark(reason, stage.location, (wanted.nbytes, space.name, max(0, free)), name)
            return None
        what = "an operand that trips share" if space is Space.L1 else "the sum of the products"
        self.remarks[name] = Remark(Reason.KEPT, stage.location, (what, space.name))
        self.places.append(replace(wanted, name=self.names.fresh(f"{stem}_{space.name.lower()}")))
        return self.places[-1]

    def _summing_in_l0c(self, loop: s.LoopStep) -> tuple[s.LoopStep, s.Steps, SumTiles | None]:
        """The loop without the additions that the cube can do as it multiplies, and what must follow it.

        If it is to run once for each tile of its sum, those too.
        """
        body, after, varying, tiles = list(loop.body), list[s.Step](), s.variables_set_in((loop,)), None
        for product, addition in pairwise(loop.body):
            if not isinstance(product, s.CubeStage) or not is_summed_into(product, addition, loop):
                continue
            (*batch, m, n), out, part = product.result_extents, product.out, product
            if any(size != 1 for size in batch) or not varying.isdisjoint(scalars_of((m, n, out))):
                continue
            home = self._claim_sum(product)
            if not home and len(list(s.stages_in(loop.body))) == 2 and not loop.carried:
                cut = SumTiles.of(product, self.target, self.names)
                if home := self._claim_sum(smaller := cut.part(product)):
                    part, tiles = smaller, cut
            if home:
                total, size = s.Access(home.name, home.dtype, 0, out.strides), home.capacity
                at = body.index(product)
                one_tile, resumes = s.CubeTiles(*size, *size), not_equal(loop.index, loop.start)
                body[at : at + 2] = [replace(part, out=total, tiles=one_tile, resumes=resumes)]
                after += [s.CubeMove(m, n, s.Matrix(_flat(total)), _flat(out), location=product.location), addition]
        drained = s.buffers_written_in(tuple(after))
        private = tuple(name for name in loop.private if name not in drained)
        return replace(loop, body=tuple(body), private=private), tuple(after), tiles

    def _claim_sum(self, product: s.CubeStage) -> s.Place | None:
        if max(bounds(product.m)[1], bounds(product.n)[1]) > _LONGEST_SIDE:
            return None
        return self._claim("sum", Space.L0C, product, product.out, (product.m, product.n), Layout.NZ)

    def _reading_from_l1(self, loop: s.LoopStep, steps: s.Steps, moves: list[s.CubeMove]) -> s.Steps:
        """Steps that every trip runs, with the operands that are the same in all trips left to `moves`."""
        varying, written = s.variables_set_in((loop,)), s.buffers_written_in(loop.body)
        if any(isinstance(step, Require) and varying.isdisjoint(scalars_of(step)) for step in steps):
            return steps  # The guard may be all that keeps an operand within its buffer.

        def is_invariant(matrix: s.Matrix, extents: Dims) -> bool:
            return matrix.access.buffer not in written and varying.isdisjoint(scalars_of((matrix, extents)))

        kept: list[s.Step] = []
        for step in steps:
            match step:
                case s.CubeMove(rows, cols, source) if is_invariant(source, (rows, cols)):
                    moves.append(step)
                    continue
                case s.BranchStep(condition=1):
                    step = replace(step, then=self._reading_from_l1(loop, step.then, moves))
                case s.CubeStage(scales=None):  # The later products of a sum are shallower, and stay in GM.
                    a, b = (
                        self._in_l1(step, matrix, extents, moves) if is_invariant(matrix, extents) else matrix
                        for matrix, extents in ((step.a, (step.m, step.k)), (step.b, (step.k, step.n)))
                    )
                    step = replace(step, a=a, b=b)
            kept.append(step)
        return tuple(kept)

    def _in_l1(self, stage: s.CubeStage, matrix: s.Matrix, extents: Dims, moves: list[s.CubeMove]) -> s.Matrix:
        """The operand at its place, if it is one matrix for the whole batch and there is room."""
        access, source = matrix.access, replace(matrix, access=_flat(matrix.access))
        is_batched = any(size != 1 and stride != 0 for size, stride in zip(stage.batch, access.strides, strict=False))
        if is_batched or access.buffer not in self.task.buffers:
            return matrix
        move = next((move for move in moves if (move.source, move.rows, move.cols) == (source, *extents)), None)
        if move is None:
            stem, layout = access.buffer if access.buffer.isidentifier() else "in", matrix.staged_layout
            if (home := self._claim(stem, Space.L1, stage, access, extents, layout)) is None:
                return matrix
            out = s.Access(home.name, home.dtype, 0, source.access.strides)
            moves.append(move := s.CubeMove(extents[0], extents[1], source, out, location=stage.location))
        return s.Matrix(replace(move.out, strides=access.strides), transposed=matrix.transposed)


def _zeroing(addition: s.VectorStage, drain: s.CubeMove, earlier: list[s.Step]) -> s.Step | None:
    """The step that has just set the total to zero, if the drained sum can go straight to the total instead."""
    is_alike = addition.extents == (drain.rows, drain.cols) and addition.writes[0].strides[-1] == 1
    if not is_alike or drain.out not in addition.reads:
        return None
    for step in reversed(earlier):
        if clears(step, addition):
            return step
        if s.conflict(step, addition) or not s.variables_set_in((step,)).isdisjoint(scalars_of(addition)):
            break
    return None


def _side_of(stage: s.CubeStage) -> int:
    return square_fractal(stage.a.access.dtype)


def _flat(access: s.Access) -> s.Access:
    """Without the axes of a batch of one."""
    return replace(access, strides=access.strides[-2:])
