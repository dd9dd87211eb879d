"""A whole call, explained: like launches in groups, the costliest first."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from tilefwk.ir.remarks import Reason, Topic
from tilefwk.sim.explain.arithmetic import arithmetic_findings
from tilefwk.sim.explain.budget import NOTABLE, Finding, Provenance, TimeBudget, Unit
from tilefwk.sim.explain.cores import lost_time
from tilefwk.sim.explain.lines import CallTree, LineTime
from tilefwk.sim.explain.traffic import traffic_findings
from tilefwk.sim.explain.words import authors_path, counted, duration, innermost
from tilefwk.sim.timing.profile import Profile
from tilefwk.sim.timing.records import LaunchProfile

_LINES = 12  # Of one group.
_STEPS = 12
_VISIBLE = 0.005  # A smaller share would be shown as 0%.
_LEAST_FLOOR = 0.01
_NO_PLAN = "not known, since tile text holds no remarks"


class LaunchGroup:
    """The launches of one line with one plan, as those of a loop on the host or of a model's layers are."""

    def __init__(self, launches: list[LaunchProfile], budgets: list[tuple[TimeBudget, int]]) -> None:
        """`budgets` has each different time, with the number of launches that take it."""
        self.launches, self.budgets = launches, budgets
        self.usual, _ = max(budgets, key=lambda pair: pair[0].launch.time_us * pair[1])
        self.time_us = sum(launch.time_us for launch in launches)
        self.floor_us = sum(budget.floor[0] * count for budget, count in budgets)

    @property
    def against_floor(self) -> str:
        times = "against" if self.floor_us < _LEAST_FLOOR else f"{self.time_us / self.floor_us:.1f} times"
        return f"{duration(self.time_us)}, {times} its floor of {duration(self.floor_us)} ({self.usual.floor[1]})"

    @property
    def size(self) -> str:
        fewest, most = (pick(launch.blocks for launch in self.launches) for pick in (min, max))
        return f"{counted(len(self.launches), 'launch')} on {f'{fewest} to ' * (fewest < most)}{counted(most, 'block')}"

    @property
    def plan(self) -> list[str]:
        steps = _plan_of(self.usual) or [_NO_PLAN]
        return steps[:_STEPS] + [f"and {len(steps) - _STEPS} more"] * (len(steps) > _STEPS)

    @property
    def busy(self) -> dict[Unit, float]:
        """The share of the time that each unit is busy, on the cores that are started."""
        times: dict[Unit, float] = defaultdict(float)
        for budget, count in self.budgets:
            for unit, time in budget.busy.items():
                times[unit] += time * count / self.time_us
        return {unit: share for unit, share in sorted(times.items(), key=lambda item: -item[1]) if share >= _VISIBLE}

    @property
    def lines(self) -> list[LineTime]:
        return [each for each in _tree([self]).costliest(_LINES) if each.time_us >= _VISIBLE * self.time_us]

    @cached_property
    def costs(self) -> list[Finding]:
        """All of them, however small. They add up to its time."""
        found = (
            replace(each, time_us=each.time_us * count)
            for budget, count in self.budgets
            for each in (
                *lost_time(budget, len(self.launches)),
                *traffic_findings(budget),
                *arithmetic_findings(budget),
            )
        )
        return _summed(found, lambda each: (each.title, each.buffer, authors_path(each.location)))

    @property
    def findings(self) -> list[Finding]:
        """Those over a tenth of its time. Lesser ones of one kind count together."""
        least = NOTABLE * self.time_us
        small = [each for each in self.costs if each.time_us < least]
        kinds = Counter(each.title for each in small)
        together = (
            replace(each, cause=f"{each.cause} It is the largest of {kinds[each.title]} like it.")
            for each in _summed(small, lambda each: each.title)
        )
        return _ranked(each for each in (*self.costs, *together) if each.time_us >= least)


class Explanation:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.groups = sorted(_groups(profile), key=lambda group: -group.time_us)
        self.floor_us = sum(group.floor_us for group in self.groups)

    @cached_property
    def host_reads(self) -> list[Finding]:
        lines = {authors_path(location): location for location in self.profile.host_reads}
        each, remedy = self.profile.target.rates.host_read_us, _HOST_READ_REMEDY
        return _ranked(
            Finding(
                "host reads",
                count * each,
                lines[path],
                _HOST_READ.format("once" if count == 1 else f"{count:,} times", duration(each)),
                remedy,
            )
            for path, count in Counter(map(authors_path, self.profile.host_reads)).items()
        )

    @property
    def overall(self) -> list[Finding]:
        """Each kind of cost over a tenth of the call, at the line that has most of it."""
        costs = (*self.host_reads, *(each for group in self.groups for each in group.costs))
        by_line = _summed(costs, lambda each: (each.title, authors_path(each.location)))
        kinds = _summed(by_line, lambda each: each.title)
        return [each for each in kinds if each.time_us >= NOTABLE * self.profile.time_us]

    def lines(self, count: int) -> list[LineTime]:
        tree = _tree(self.groups)
        for each in self.host_reads:
            tree.charge(each.location, "host", each.time_us)
        return tree.costliest(count)


_HOST_READ = (
    "The host waits for the device {}, to read a number that steers a branch, a loop or a size. A read takes {}."
)
_HOST_READ_REMEDY = (
    "Keep the number in a tensor and choose with tw.where, or read it inside a loop of independent trips, where a "
    "core reads it."
)


def _groups(profile: Profile) -> Iterator[LaunchGroup]:
    """The timing model gives launches that repeat one time the same activities, so those are looked into once."""
    provenances = _provenances(profile)
    repeats: dict[Hashable, list[LaunchProfile]] = defaultdict(list)
    for launch in profile.timeline:
        repeats[id(launch.activities), authors_path(launch.location)].append(launch)
    groups: dict[Hashable, list[tuple[TimeBudget, list[LaunchProfile]]]] = defaultdict(list)
    plans: dict[Hashable, tuple[str, ...]] = {}
    for launches in repeats.values():
        budget = TimeBudget(launches[0], profile, provenances)
        kernel = launches[0].kernel
        path = authors_path(launches[0].location)
        if (kernel, path) not in plans:
            plans[kernel, path] = tuple(_plan_of(budget)) or (kernel,)
        groups[path, plans[kernel, path]].append((budget, launches))
    for pairs in groups.values():
        every = [launch for _, launches in pairs for launch in launches]
        yield LaunchGroup(every, [(budget, len(launches)) for budget, launches in pairs])


def _provenances(profile: Profile) -> dict[str, Provenance]:
    found: dict[str, Provenance] = defaultdict(Provenance)
    for launch in profile.timeline:
        for each in launch.activities:
            if each.traffic and each.traffic.writes:
                known = found[launch.buffers[each.traffic.buffer].name]
                known.written_at = known.written_at or launch.own_line(each.location)
        for remark in launch.remarks:
            if remark.reason.topic is Topic.THROUGH_GM and remark.buffer in launch.buffers:
                found[launch.buffers[remark.buffer].name].remarks[remark.reason] = remark
    return found


def _plan_of(budget: TimeBudget) -> list[str]:
    own = authors_path(budget.launch.location)
    remarks = budget.remarks(Topic.PLAN)
    steps = []
    for each in remarks:
        is_elsewhere = each.reason not in (Reason.CHOSEN, Reason.PICKED) and authors_path(each.location) != own
        steps.append(budget.says(each) + (f" ({innermost(each.location)})" if is_elsewhere else ""))
    return list(dict.fromkeys(steps))


def _tree(groups: Sequence[LaunchGroup]) -> CallTree:
    tree = CallTree()
    for group in groups:
        for budget, count in group.budgets:
            tree.add(budget, count)
    return tree


def _summed(findings: Iterable[Finding], key: Callable[[Finding], Hashable]) -> list[Finding]:
    """Those with one key as one, in the words of the costliest."""
    alike: dict[Hashable, list[Finding]] = defaultdict(list)
    for each in _ranked(findings):
        alike[key(each)].append(each)
    return _ranked(replace(same[0], time_us=sum(each.time_us for each in same)) for same in alike.values())


def _ranked(findings: Iterable[Finding]) -> list[Finding]:
    return sorted((each for each in findings if each.time_us > 0), key=lambda each: -each.time_us)
