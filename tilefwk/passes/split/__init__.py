"""The compiler's own loops: run each stage, or each chain of them, in the way that costs least.

`candidates` says what a way is, and `matmuls`, `vectors` and `chains` list them. `estimate` says what one costs, and
`decisions` chooses. Where the best depends on the sizes of a call, a few stay, in a branch that the host takes by the
same costs.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from operator import itemgetter

from tilefwk.ir import schedule as s
from tilefwk.ir.common import Require
from tilefwk.ir.remarks import Reason, Remark
from tilefwk.ir.tile import Assign
from tilefwk.ir.traversal import scalars_of
from tilefwk.passes.plan.cube import with_batch_as_rows
from tilefwk.passes.schedule.absorb import absorbed, is_safe_without_trips, with_residuals_in_place
from tilefwk.passes.schedule.fuse import without_unused_temporaries
from tilefwk.passes.schedule.independence import grid_of, needs_host, with_dependence, with_trips_remarked
from tilefwk.passes.split.candidates import Candidate, built
from tilefwk.passes.split.decisions import APART, Planner, Work
from tilefwk.passes.split.rewrite import Additions, squeezed
from tilefwk.symbolic import Facts, Symbol, all_of, less, select


def split_stages(schedule: s.Schedule) -> s.Schedule:
    splitter = _Splitter(schedule := with_residuals_in_place(schedule))
    steps = splitter.host(schedule.steps, Facts(), schedule.temporaries)
    if splitter.additions.definitions:
        steps = tuple(splitter.with_assignments(steps, set()))
    temporaries, remarks = splitter.additions.temporaries, (*schedule.remarks, *splitter.planner.remarks)
    return without_unused_temporaries(replace(schedule, steps=steps, temporaries=temporaries, remarks=remarks))


def candidates_of(schedule: s.Schedule) -> dict[str, list[str]]:
    splitter, found = _Splitter(schedule := with_residuals_in_place(schedule)), dict[str, dict[str, None]]()
    splitter.host(schedule.steps, Facts(), schedule.temporaries)
    for decision in splitter.planner.decisions.values():
        found.setdefault(decision.work.subject, {}).update(dict.fromkeys(decision.names))
    return {subject: list(names) for subject, names in found.items() if len(names) > 1}


class _Splitter:
    def __init__(self, schedule: s.Schedule) -> None:
        self.schedule, self.planner, self.additions = schedule, Planner(schedule), Additions(schedule)

    def host(self, steps: s.Steps, facts: Facts, scope: Collection[str]) -> s.Steps:
        """Steps that each span the chip."""
        done: list[s.Step] = []
        for is_work, group in groupby((self._step(step, facts, scope) for step in steps), key=itemgetter(1)):
            run = tuple(step for step, _ in group)
            if is_work:
                pieces = self.planner.pieces(Work(_with_images_last(run), scope))
                run = tuple(step for piece in pieces for step in self._chosen(piece, facts))
            done += run
        return tuple(done)

    def _step(self, step: s.Step, facts: Facts, scope: Collection[str]) -> tuple[s.Step, bool]:
        """Also whether it is work that has yet to be planned."""
        if isinstance(step, s.BranchStep):
            return s.map_bodies_with_facts(step, facts, partial(self.host, scope=scope)), False
        if isinstance(step, s.LoopStep):
            grid, body = grid_of(step, facts)
            if not grid:
                loop = replace(with_dependence(step, facts), body=tuple(map(with_batch_as_rows, step.body)))
                if loop.parallel:  # The promise has no use without a grid.
                    loop = replace(loop, parallel=None)
                return (loop, True) if _is_work(loop) else (self._on_the_host(loop, facts), False)
            from tilefwk.passes.split.loops import spread

            grid = with_trips_remarked(grid)
            step = _as_one_stage(grid, body, facts) or spread(grid, body, facts, self.additions)
        step = with_batch_as_rows(step)
        return step, _is_work(step)

    def _on_the_host(self, loop: s.LoopStep, facts: Facts) -> s.LoopStep:
        return replace(loop, body=self.host(loop.body, loop.facts_inside(facts), loop.private), parallel=False)

    def _chosen(self, work: Work, facts: Facts) -> s.Steps:
        decision, additions = self.planner.decide(work), self.additions
        candidates = {} if decision.variants == [APART] else self.planner.candidates(work, additions)
        general, *others = (
            Candidate(self._apart(work, facts)) if name == APART else built(candidates[name], additions)
            for name in decision.variants
        )
        self.planner.remarks += decision.remarks_on(work, (general, *others))
        if not others:
            return general.steps
        where = work.steps[0].location
        last, *picks = (Remark(Reason.PICKED, where, (name, len(decision.names))) for name in decision.variants)
        if decision.forced:
            return (s.BranchStep(others[0].applies, others[0].steps, general.steps, where, remarks=(*picks, last)),)
        from tilefwk.passes.split.estimate import launches_of

        estimate = self.planner.estimate(work, additions.let)
        steps, least = general.steps, estimate.cycles(launches_of(general.costed, additions.target))
        for plan, pick in zip(others, picks, strict=True):
            cycles = estimate.cycles(launches_of(plan.costed, additions.target))
            is_better = additions.let("is_better", all_of(plan.applies, less(cycles, least)))
            remarks = (pick, last) if steps is general.steps else (pick,)
            steps = (s.BranchStep(is_better, plan.steps, steps, where, remarks=remarks),)
            least = select(is_better, cycles, least)
        return steps

    def _apart(self, work: Work, facts: Facts) -> s.Steps:
        match work.steps:
            case (s.LoopStep() as loop,):
                return (self._on_the_host(loop, facts),)
        return tuple(each for step in work.steps for each in self._chosen(Work((step,), work.scope), facts))

    def with_assignments(self, steps: s.Steps, done: set[Symbol]) -> Iterator[s.Step]:
        """With each of the host's variables set just before the first step that needs it."""
        for step in steps:
            if isinstance(step, s.BranchStep) or (isinstance(step, s.LoopStep) and step.parallel is False):
                yield from self.additions.assignments(step.condition, done, step.location)
                yield s.map_bodies(step, lambda body: tuple(self.with_assignments(body, set(done))))
            else:
                yield from self.additions.assignments(step, done, step.location)
                yield step


def _is_work(step: s.Step) -> bool:
    """A stage, or a sequential loop of stages that a block could run as well as the host."""
    if not isinstance(step, s.LoopStep):
        return isinstance(step, s.NestStage) or _may_go_in_bands(step)
    if step.independent or step.parallel or step.carried:
        return False
    body = [inner for each in step.body for inner in _unconditionally(each)]
    is_flat = all(isinstance(each, s.NestStage | s.Fetch | Assign | Require) for each in body)
    return is_flat and any(isinstance(each, s.NestStage) for each in body) and not needs_host(step)


def _unconditionally(step: s.Step) -> s.Steps:
    return step.then if isinstance(step, s.BranchStep) and not step.otherwise else (step,)


def _may_go_in_bands(step: s.Step) -> bool:
    """The stage that fills a result's gaps takes a launch of all the vector cores, which the image's copy joins."""
    if not isinstance(step, s.ConvolutionStage) or any(each != step.image_count for each in scalars_of(step)):
        return False
    if step.transposed and any(slide.leaves_gaps for slide in step.slides):
        return False
    return all(count != 0 for _, count in step.volumes)


def _with_images_last(run: s.Steps) -> s.Steps:
    """An image may be copied twice, with the filters' copies between. Both can join the bands only as neighbours."""
    steps = list(run)
    for at, (copy, step) in enumerate(pairwise(run)):
        if isinstance(step, s.ConvolutionStage) and s.buffers_written_in((copy,)) == {step.image.buffer}:
            source = next((each for each in reversed(range(at)) if s.conflict(steps[each], copy)), at)
            if (
                source < at
                and isinstance(steps[source], s.VectorStage)
                and not any(s.conflict(steps[source], other) for other in steps[source + 1 : at])
            ):
                steps.insert(at - 1, steps.pop(source))
    return tuple(steps)


def _as_one_stage(grid: tuple[s.LoopStep, ...], body: s.Steps, facts: Facts) -> s.Step | None:
    """A promise is the simulator's to check, so a loop that the author marked parallel stays a loop."""
    stage = body[0] if len(body) == 1 and isinstance(body[0], s.NestStage) else None
    for loop in reversed(grid):
        if stage is None or loop.parallel or not set(loop.private).isdisjoint(each.buffer for each in stage.writes):
            return None
        stage = absorbed(loop, stage, facts, reduces=False)
    return squeezed(stage) if stage and is_safe_without_trips(grid, body, facts) else None
