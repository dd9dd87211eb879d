"""Choose among the candidates for a piece of work by what they cost, and divide a run of stages into such pieces."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilefwk.ir import schedule as s
from tilefwk.ir.graph import Tiling
from tilefwk.ir.remarks import Reason, Remark
from tilefwk.ir.schedule.access import listed
from tilefwk.ir.tile import Assign
from tilefwk.passes.split.candidates import (
    TIE,
    USUAL_VARIANTS,
    Candidate,
    Candidates,
    Costs,
    Probes,
    at_every_probe,
    average,
    built,
    cheapest,
    variants_to_keep,
)
from tilefwk.passes.split.rewrite import Additions

if TYPE_CHECKING:
    from tilefwk.passes.plan.amounts import Reader
    from tilefwk.passes.split.estimate import Estimate

APART = "a launch for each stage"
_SHORT_CHAIN = 4  # Every chain up to this long is tried. Longer ones are made of those.
_LONGEST_CHAIN = 32
_CHAIN_MARGIN = 0.03  # The cost of stages that wait for each other in a block is less certain.
_HOST_LAUNCH_US = 6  # As published. Launches are queued, so this is not the device's time,
_HOST_SHARE = 0.02  # and no more of that than this is given up to save it.


class Work(NamedTuple):
    """Stages, or sequential loops of stages, that run one after another."""

    steps: s.Steps
    scope: Collection[str]  # The temporaries that do not outlive one run of the block that they stand in.

    @property
    def is_one_stage(self) -> bool:
        return len(self.steps) == 1 and isinstance(self.steps[0], s.Stage)

    @property
    def subject(self) -> str:
        return ", ".join(map(_described, self.steps))


def _described(step: s.Step) -> str:
    if isinstance(step, s.LoopStep):
        return f"loop of ({', '.join(map(_described, s.stages_in(step.body)))})"
    if isinstance(step, s.ConvolutionStage):
        return (
            f"{step.kind} {step.out.dtype} [{listed((step.batch * step.groups, step.outputs, *step.result_lengths))}]"
        )
    assert isinstance(step, s.NestStage)
    return f"{step.kind} {step.writes[0].dtype} [{listed(step.extents)}]"


class Planner:
    def __init__(self, schedule: s.Schedule) -> None:
        self.schedule, self.choices = schedule, {choice.work: choice.plan for choice in schedule.choices}
        self.trial = Additions(schedule)  # For the candidates that are built only to be costed.
        self.probes = Probes(self.trial.definitions)
        self.decisions: dict[object, Decision] = {}
        self.remarks: list[Remark] = []
        self._uses = s.buffer_uses(schedule.steps)
        unpackings = (step for step in s.walk(schedule.steps) if isinstance(step, s.UnpackStage))
        self._per_byte = {step.out.buffer: step.dtype.per_byte for step in unpackings}
        self._made = schedule.temporaries.keys() - self._per_byte.keys()

    def estimate(self, work: Work, let: Reader) -> Estimate:
        """An unpacked copy is seldom made: its readers will load the packed bytes, which are fewer and not in L2."""
        from tilefwk.passes.split.estimate import Estimate, bytes_touched

        sizes = {name: size // self._per_byte.get(name, 1) for name, size in bytes_touched(work.steps).items()}
        return Estimate(self.schedule.target, let, sizes, self._made)

    def candidates(self, work: Work, additions: Additions) -> Candidates:
        """Work that is more than one stage can also be done `APART`."""
        match work.steps:
            case (s.CubeStage() as matmul,):
                from tilefwk.passes.split.matmuls import matmul_candidates

                return matmul_candidates(matmul, additions)
            case (s.ConvolutionStage(),):
                return {"whole": lambda _: Candidate(work.steps)}
            case steps if any(isinstance(step, s.ConvolutionStage) for step in steps):
                from tilefwk.passes.split.bands import band_candidates

                return band_candidates(steps, self._local(work), additions)
            case (s.VectorStage() as stage,):
                from tilefwk.passes.split.vectors import vector_candidates

                return vector_candidates(stage, additions)
        from tilefwk.passes.split.chains import chain_candidates

        return chain_candidates(work.steps, self._local(work), additions)

    def _local(self, work: Work) -> list[str]:
        return [
            name
            for name, count in s.buffer_uses(work.steps).items()
            if name in work.scope and count == self._uses[name]
        ]

    def decide(self, work: Work) -> Decision:
        """Once for all the work that differs only in its buffers' names, as a model's layers do."""
        names, local = {name: str(place) for place, name in enumerate(s.buffer_uses(work.steps))}, self._local(work)
        key = (
            s.rename_buffers(work.steps, names),
            *((name in self._made, name in local, self._per_byte.get(name)) for name in names),
        )
        if (decision := self.decisions.get(key)) is None:
            decision = self.decisions[key] = Decision(self, work)
        return decision

    def pieces(self, run: Work) -> list[Work]:
        """The run, divided into the chains that together save the most."""
        for loop in (step for step in run.steps if isinstance(step, s.LoopStep)):  # It is costed by its first trip.
            self.trial.definitions[loop.index] = loop.start
            self.trial.definitions |= {step.variable: step.value for step in loop.body if isinstance(step, Assign)}
        saving = _Savings(self, run).of
        # For each count of steps from the first: the most that can be saved, and where the last piece then starts.
        best: list[tuple[float, int]] = [(0, 0)]
        for end in range(1, len(run.steps) + 1):
            starts = range(max(0, end - _SHORT_CHAIN), end)
            best.append(max((best[start][0] + saving(start, end), start) for start in starts))
        ends = [len(run.steps)]
        while ends[0]:
            ends.insert(0, best[ends[0]][1])

        joined = ends[:2]  # A chain then takes in the piece after it, for as long as that saves more.
        for end in ends[2:]:
            start, middle = joined[-2:]
            is_worth_trying = _SHORT_CHAIN < end - start <= _LONGEST_CHAIN and middle - start > 1
            if is_worth_trying and saving(start, end) > saving(start, middle) + saving(middle, end):
                joined.pop()
            joined.append(end)
        return [Work(run.steps[start:end], run.scope) for start, end in pairwise(joined)]


class _Savings:
    """What a chain saves, as a share of the whole run's time, on average over the probes."""

    def __init__(self, planner: Planner, run: Work) -> None:
        self.planner, self.run = planner, run

    @cached_property
    def _whole(self) -> Costs:
        return _added(self.planner.decide(Work((step,), self.run.scope)).costs for step in self.run.steps)

    def of(self, start: int, end: int) -> float:
        if end - start == 1:
            return 0
        decision = self.planner.decide(Work(self.run.steps[start:end], self.run.scope))
        if decision.variants == [APART]:
            self.planner.remarks += decision.why_apart(*self.run.steps[start:end]) if end - start == 2 else ()
            return -math.inf
        if decision.forced:
            return end - start
        return average((decision.costs_of[APART] - decision.costs) / self._whole)


def _added(costs: Iterable[Costs]) -> Costs:
    return at_every_probe(sum(costs))


class Decision:
    """Costs are worked out only when asked for, which they never are where there is no choice."""

    def __init__(self, planner: Planner, work: Work) -> None:
        self.planner, self.work = planner, work
        self.candidates = planner.candidates(work, planner.trial)
        self.names = [*([] if work.is_one_stage else [APART]), *self.candidates]
        wanted = planner.choices.get(work.subject) if planner.choices else None
        self.forced = wanted if wanted in self.names else None

    @cached_property
    def variants(self) -> list[str]:
        """The candidates that stay, for the host to pick from. The first applies at any size."""
        if len(self.names) == 1:
            return self.names
        general = [name for name in self.names if name == APART or self._plans[name].applies == 1]
        if self.forced:
            return [self.forced] if self.forced in general else [general[0], self.forced]
        has_loops = any(isinstance(step, s.LoopStep) for step in self.work.steps)
        # Bands are costed as if each began with empty pipes, which is margin enough.
        is_sure = self.work.is_one_stage or any(isinstance(step, s.ConvolutionStage) for step in self.work.steps)
        lead = 0 if is_sure else average(np.where(self._has_brief_vector_work, -TIE, _CHAIN_MARGIN))
        # Any of a reduction's axes may turn out to be the long one, and no tile suits them all.
        is_vector_stage = self.work.is_one_stage and isinstance(self.work.steps[0], s.VectorStage)
        most = 1 if has_loops else len(self.names) if is_vector_stage else USUAL_VARIANTS
        return variants_to_keep(self.costs_of, general, lead, most)

    def remarks_on(self, work: Work, plans: Iterable[Candidate]) -> Iterator[Remark]:
        """On the temporaries that each variant's plan adds, and on its stages if the host has nothing to pick."""
        own = s.buffers_written_in(work.steps)
        for name, plan in zip(self.variants, plans, strict=True):
            for stage in s.stages_in(plan.steps) if name != APART and len(self.names) > 1 else ():
                if len(self.variants) == 1:
                    yield Remark(Reason.CHOSEN, stage.location, (name, len(self.names)), stage.writes[0].buffer)
                added = (access.buffer for access in stage.writes if access.buffer not in own)
                yield from (Remark(Reason.PLANNED_COPY, stage.location, (name,), buffer) for buffer in added)

    def why_apart(self, first: s.Step, second: s.Step) -> list[Remark]:
        """For what passes between two steps that are not to be chained."""
        is_tiled = any(stage.tiling != Tiling() for stage in s.stages_in((first, second)))
        if not (is_tiled or self.candidates):
            return []
        reason = Reason.TILING_UNCHAINED if is_tiled else Reason.COSTLIER_CHAINED
        passed = s.buffers_written_in((first,)).intersection(s.buffer_uses((second,)))
        return [Remark(reason, second.location, (), buffer) for buffer in sorted(passed)]

    @cached_property
    def costs(self) -> Costs:
        return cheapest(self.costs_of, self.variants)

    @cached_property
    def _plans(self) -> dict[str, Candidate]:
        return {name: built(build, self.planner.trial) for name, build in self.candidates.items()}

    @cached_property
    def costs_of(self) -> dict[str, Costs]:
        from tilefwk.passes.split.estimate import launches_of

        schedule, read = self.planner.schedule, self.planner.probes.read
        estimate = self.planner.estimate(self.work, read)

        def cycles(plan: Candidate) -> Costs:
            # A probe may put a loop's index past its end, where a tile's length and so its cost are negative.
            estimated = np.maximum(1, estimate.cycles(launches_of(plan.costed, schedule.target)))
            return at_every_probe(np.where(read("applies", plan.applies), estimated, math.inf))

        by_plan = {plan: cycles(plan) for plan in dict.fromkeys(self._plans.values())}
        apart = {} if self.work.is_one_stage else {APART: self._apart + self._launching}
        return apart | {name: by_plan[plan] for name, plan in self._plans.items()}

    @cached_property
    def _has_brief_vector_work(self) -> NDArray[np.bool_]:
        """Whether it is matmuls, and vector stages that take less than a mixed launch does to start."""
        (steps, scope), target = self.work, self.planner.schedule.target
        vectors = [step for step in steps if isinstance(step, s.VectorStage)]
        is_mixed = 0 < len(vectors) == sum(not isinstance(step, s.CubeStage) for step in steps) < len(steps)
        own = _added(self.planner.decide(Work((step,), scope)).costs for step in vectors if is_mixed)
        return is_mixed & (own < target.rates.start_us(target.cube_cores, target.vector_cores) * target.clock_mhz)

    @property
    def _launching(self) -> Costs:
        """Brief stages have little to wait for in a block. Where the device's time is a tie, the host's decides."""
        most = np.minimum(_HOST_LAUNCH_US * self.planner.schedule.target.clock_mhz, _HOST_SHARE * self._apart)
        return at_every_probe(np.where(self._has_brief_vector_work, most, 0))

    @cached_property
    def _apart(self) -> Costs:
        planner, (steps, scope) = self.planner, self.work
        if len(steps) > 1:
            return _added(planner.decide(Work((step,), scope)).costs for step in steps)
        (loop,) = steps
        assert isinstance(loop, s.LoopStep)
        target, stages = planner.schedule.target, Work(tuple(s.stages_in(loop.body)), loop.private)
        reading = sum(isinstance(step, s.Fetch) for step in loop.body) * target.rates.host_read_us * target.clock_mhz
        each = _added(planner.decide(piece).costs for piece in planner.pieces(stages))
        return at_every_probe(np.maximum(1, planner.probes.read("trips", loop.trips)) * (each + reading))
