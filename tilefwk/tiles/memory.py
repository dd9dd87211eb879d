"""Copies of tiles, and order in GM. Flags between the pipes of a core come later, from the `pipeline` pass.

A tile in GM that one kind of core fills and the other then reads is a queue, and so is a tile on chip that the other
kind writes. Any other use of GM is ordered as a compiled task's is, but by each access's own part of its buffer: parts
that are provably apart need no order.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

from tilefwk.errors import CapacityError, UnsupportedError
from tilefwk.ir import schedule as s
from tilefwk.ir.tile import BLOCK, SUBBLOCK, Assign, SetCrossFlag, Tile, WaitCrossFlag, Window
from tilefwk.ir.traversal import find, rewrite
from tilefwk.names import Names
from tilefwk.passes.schedule.independence import is_independent
from tilefwk.passes.sync.handoff import Divergent, order_accesses
from tilefwk.passes.sync.queues import CoreQueue
from tilefwk.symbolic import Expr, Facts, Symbol, align_up
from tilefwk.target import L2_LINE_BYTES, VECTORS_PER_CUBE, Core
from tilefwk.tiles.blocks import divergent_variables, diverges, is_grid
from tilefwk.tiles.lagging import lagged, lags_in
from tilefwk.tiles.recording import Declaration, chip
from tilefwk.tiles.steps import Issued, LagPoint, agents_using, touched_in


def arranged(
    steps: s.Steps, tiles: dict[str, Declaration], cores: Collection[Core], names: Names
) -> tuple[s.Steps, dict[str, Declaration]]:
    """The steps in their final order, with all that orders them in GM, and the tiles at the sizes of all their copies.

    Each queue takes two cross-core flags. Where those run out, the last queues do without.
    """
    most_queues = chip().arch.cross_flag_ids // 2
    while True:
        arranger = _Arranger(steps, tiles, cores, names, most_queues)
        done = arranger.run()
        ids = dict.fromkeys(sync.id for sync in find(done, SetCrossFlag))
        if len(ids) <= chip().arch.cross_flag_ids:
            numbers = {old: new for new, old in enumerate(ids)}
            renumbered = rewrite(done, (SetCrossFlag, WaitCrossFlag), lambda sync: replace(sync, id=numbers[sync.id]))  # noqa: B023
            return renumbered, arranger.tiles
        most_queues -= 1


class _Arranger:
    def __init__(
        self, steps: s.Steps, tiles: dict[str, Declaration], cores: Collection[Core], names: Names, most_queues: int
    ) -> None:
        self.steps, self.cores, self.names, self.most_queues = steps, cores, names, most_queues
        touched = touched_in(steps)
        self.tiles = {name: replace(tile) for name, tile in tiles.items() if name in touched}
        self.written = s.buffers_written_in(steps)
        self.divergent = divergent_variables(steps)
        self.queues: dict[str, CoreQueue] = {}
        self.lengths: dict[str, int] = {}  # The copies in each queue.
        self.phases: list[Symbol] = []
        self.starts: dict[str, Expr] = {}  # Bytes from the start of a slot or a buffer to the copy that is in use.
        self.rotated: list[str] = []  # The tiles on chip that pass a lag.
        self.split: set[str] = set()  # The buffers in which each vector core keeps to a part of its own.

    def run(self) -> s.Steps:
        steps = self.steps
        for name, tile in self.tiles.items():
            steps = _at_home(steps, name, tile.depth, partial(self._with_copies, name))
        self.split = {name for name in self.written if self._is_split(steps, name)}
        steps = self._with_lags(rewrite(steps, (Tile, Window, s.Fetch), self._moved), 0, Facts())
        for name in self.rotated:
            self.tiles[name].depth -= 1
        steps = self._ordered(rewrite(steps, Issued, self._as_ordered))
        queues = [(queue, self.lengths[name]) for name, queue in self.queues.items()]
        return (
            *(Assign(phase, 0) for phase in self.phases),
            *(step for queue, copies in queues for step in queue.opening(copies)),
            *steps,
            *(step for queue, copies in queues for step in queue.closing(copies)),
        )

    # Copies

    def _with_copies(self, name: str, block: s.Steps, users: list[int]) -> s.Steps:
        """`block` is the innermost to hold the tile's whole life."""
        tile, lags, arch = self.tiles[name], lags_in(block), chip().arch
        needed = lags[users[-1]] - lags[users[0]] + 1
        if tile.space and needed == 1 and not tile.is_remote:
            return block
        if tile.addresses and tile.is_remote:
            raise UnsupportedError(
                "the compiler places a tile that another core writes; drop addresses=", tile.location
            )
        if tile.addresses or (tile.copies or needed) < needed:
            message = (
                f"this tile passes a lag of {needed - 1}, so it needs {needed} copies, and the compiler places them"
            )
            raise UnsupportedError(message, tile.location)
        queue = self._queue(name, block)
        # One copy more lets the producer start while the consumer is still at work.
        copies = (tile.copies or needed + 1) if queue else needed
        if queue:
            if copies >= arch.max_pending_cross_flags:
                message = (
                    f"a queue of {copies} copies is past the {arch.max_pending_cross_flags - 1} that a flag counts"
                )
                raise CapacityError(f"{message}; use fewer copies, or a shorter lag", tile.location)
            self.queues[name], self.lengths[name], block = queue, copies, queue.with_flags(block)
        phase: Expr = 0
        if copies > 1:
            self.phases.append(phase := Symbol(self.names.fresh(f"{name}_phase"), 0, copies - 1))
            block = (Assign(phase, (phase + 1) % copies, tile.location), *block)
        if tile.space:
            pitch = align_up(tile.size, chip().memory(tile.space).alignment)
            self.starts[name], tile.copies = phase * pitch, None
            self.rotated += [name] * (needed > 1)
        else:
            pitch = align_up(tile.size, L2_LINE_BYTES)
            self.starts[name], tile.copies = (BLOCK * copies + phase) * pitch, copies
        tile.size = pitch * copies
        return block

    def _queue(self, name: str, block: s.Steps) -> CoreQueue | None:
        tile, first_id = self.tiles[name], chip().arch.cross_flag_ids + 2 * len(self.queues)
        has_flags = len(self.queues) < self.most_queues
        if not tile.is_remote:
            return CoreQueue.of(name, block, first_id) if has_flags and not tile.space else None
        if not has_flags:
            message = "a tile that another core writes takes two cross-core flags, and none are left; use fewer"
            raise CapacityError(message, tile.location)
        queue = CoreQueue.between((agents_using(name, step) for step in block), first_id, is_direct=True)
        if queue is None or not tile.space or queue.consumer.core is not tile.space.core:
            raise UnsupportedError(
                "a tile that another core writes is filled once, and then used by one pipe of its own core; "
                "make it inside the loop that fills it, and put any result in another tile",
                tile.location,
            )
        return queue

    def _moved(self, part: Tile | Window | s.Fetch) -> Tile | Window | s.Fetch:
        if isinstance(part, Tile):
            return replace(part, offset=part.offset + self.starts.get(part.slot, 0))
        place = part.access if isinstance(part, s.Fetch) else part
        offset = place.offset + self.starts.get(place.buffer, 0) // place.dtype.itemsize
        if isinstance(part, s.Fetch):
            return replace(part, access=replace(part.access, offset=offset))
        return replace(part, offset=offset)

    # What is provably apart

    def _is_split(self, steps: s.Steps, buffer: str) -> bool:
        """The trips of a grid do not meet in a tensor or a queue, so there one trip is all that matters."""
        if len(self.cores) == 1:
            return True
        grid = next(filter(is_grid, steps), None)
        if isinstance(grid, s.LoopStep) and (buffer in self.queues or buffer not in self.tiles):
            promise = next(at for at, step in enumerate(grid.body) if isinstance(step, s.Promise))
            steps = grid.body[promise:] if buffer in touched_in(grid.body) else steps
        on_vectors = rewrite(steps, Issued, lambda step: step if step.core is Core.VECTOR else Issued())
        return _keeps_apart(s.LoopStep(SUBBLOCK, 0, VECTORS_PER_CUBE, 1, on_vectors), buffer, Facts())

    def _is_apart(self, loop: s.LoopStep, buffer: str, depth: int, facts: Facts) -> bool:
        if buffer in self.queues and self.tiles[buffer].depth >= depth:
            return True
        if loop.parallel and buffer not in self.tiles:
            return True
        # What holds for any values of the divergent variables holds between the two vector cores too.
        anew = () if buffer in self.split else tuple(Assign(variable, 0) for variable in self.divergent)
        return _keeps_apart(replace(loop, body=(*anew, *loop.body)), buffer, facts)

    def _with_lags(self, steps: s.Steps, depth: int, facts: Facts, is_body: bool = False) -> s.Steps:
        """Each loop also comes out knowing the buffers that its trips partition."""
        done: list[s.Step] = []
        for step in steps:
            if isinstance(step, LagPoint) and not is_body:
                raise UnsupportedError("a lag stands in the body of a loop, and not under a branch", step.location)
            if isinstance(step, s.BranchStep):
                step = s.map_bodies_with_facts(step, facts, lambda body, known: self._with_lags(body, depth, known))
            elif isinstance(step, s.LoopStep):
                apart = tuple(name for name in sorted(self.written) if self._is_apart(step, name, depth + 1, facts))
                step = replace(
                    step, body=self._with_lags(step.body, depth + 1, step.facts_inside(facts), True), partitioned=apart
                )
                if any(lags_in(step.body)):
                    local = [name for name, tile in self.tiles.items() if tile.depth > depth]
                    done += lagged(step, local, self.written, self.phases, self.names)
                    continue
            done.append(step)
        return tuple(done)

    # Order

    def _as_ordered(self, step: Issued) -> Issued:
        """With the accesses that still need ordering: a queue has seen to its reads."""
        return replace(step, loaded=tuple(each for each in step.loaded if each.buffer not in self.queues))

    def _ordered(self, steps: s.Steps) -> s.Steps:
        self.divergent = divergent_variables(steps)  # With those that the lags have added.

        def widened(access: s.Access) -> s.Access:
            """Along an axis where the two vector cores differ, the other one may be anywhere."""
            if access.buffer in self.split or access.box is None:
                return access
            return replace(access, box=access.box.for_any(self.divergent))

        def wrapped(block: s.Steps) -> tuple[Any, ...]:
            return tuple(
                Divergent(order_accesses((step,), [Core.VECTOR], chip().arch, self.written, ()), step.location)
                if isinstance(step, s.LoopStep | s.BranchStep) and diverges(step, self.divergent)
                else s.map_bodies(step, wrapped)
                for step in block
            )

        def unwrapped(step: Any) -> Any:
            return s.BranchStep(1, step.steps, (), step.location) if isinstance(step, Divergent) else step

        ordered = order_accesses(
            wrapped(rewrite(steps, s.Access, widened)), self.cores, chip().arch, self.written, self.split
        )
        return s.map_steps(ordered, unwrapped)


def _keeps_apart(loop: s.LoopStep, buffer: str, facts: Facts) -> bool:
    others = tuple(name for name in s.buffers_written_in(loop.body) if name != buffer)
    return is_independent(replace(loop, carried=(), private=others, parallel=None, independent=False), facts)


def _at_home(block: s.Steps, name: str, depth: int, change: Callable[[s.Steps, list[int]], s.Steps]) -> s.Steps:
    """With `change` made to the innermost block that holds all a tile's uses, and is inside at most `depth` loops."""
    users = [at for at, step in enumerate(block) if name in touched_in((step,))]
    if not users:
        return block
    step, is_alone = block[users[0]], len(users) == 1
    if isinstance(step, s.BranchStep):
        is_inside = not all(name in touched_in(side) for side in (step.then, step.otherwise))
    else:
        is_inside, depth = isinstance(step, s.LoopStep) and depth > 0, depth - 1
    if not (is_alone and is_inside):
        return change(block, users)
    inner = s.map_bodies(step, lambda body: _at_home(body, name, depth, change))
    return (*block[: users[0]], inner, *block[users[0] + 1 :])
