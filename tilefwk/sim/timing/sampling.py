"""Which trips of a long loop are timed.

    ##......####..........####..........####......###      # timed, . skipped
    first   a lead-in, then trips that stand for their third of the middle      last

The first and last trips are always timed, since pipelines fill and drain there and tails are ragged. The middle is cut
into equal strata, each with one sample at its centre, which is exact for work that grows evenly. A sample's first trips
only warm L2. All blocks skip alike, so they still meet in the memory system as they would have.

The samples give a time for each unit of work. An audit, which walks many more trips but times none, gives the work.
"""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import cycle, groupby, pairwise
from statistics import fmean
from typing import NamedTuple, TypeAlias

_NO_TRIPS = range(0)
PIPELINE_TRIPS = 3  # The least that a loop which is skewed between cube and vector cores is given to fill.
_STRATUM = 3  # The fewest trips of a sample, with its lead-in.
_LONG = 24  # An outermost loop with more trips has at least two strata, since L2 may fill part of the way through.
_MOST_STRATA = 16
_SAVING = 1.25  # The least that sampling must save, for what it gets wrong.
_SAVING_ON_LOOKUPS = 3  # Samples miss how far the scalar unit runs ahead, and which of its lines the next loop finds.
_OUTLIER = 3  # An item of this many times the mean effort is too unlike the others to stand for them.
_LEAST_STRETCH = 25_000  # Of surveyed effort. With less, a block gets too few items for their loads to overlap.
_LINE_TRIPS = 16  # A line of the scalar unit's cache holds this many int32 indices.

TripRanges: TypeAlias = Iterable[tuple[range, range]]  # Trips to skip, and then trips to take.


class Spread(enum.IntEnum):
    """How a loop's work lies among its trips, as the fewest of them that give a fair sample."""

    EVEN = 0
    RAGGED = 6  # As over sequences of different lengths.
    SEARCH = 256  # One trip may hold it all, as where each tile looks for its group.


class LoopTraits(NamedTuple):
    shared: bool  # The cores of a block signal each other in it.
    head: int  # The trips at each end that are never skipped. A pipeline leaves out stages in them.
    uneven: bool  # Data decides how long each trip is.
    nested: bool = False
    spread: Spread = Spread.EVEN
    period: int = 1  # Trips after which its branches repeat.
    looks_up: bool = False  # It is an innermost loop of one core, and reads an index in each trip.

    @property
    def deals(self) -> bool:
        """Whether it hands items of any size to the blocks, so that its samples have to go where the work is."""
        return self.spread is Spread.SEARCH and self.period == 1 and not self.looks_up


# For each loop that deals, by its traits and its number of trips: the effort that a survey found in each trip.
Dealt: TypeAlias = dict[tuple[LoopTraits, int], list[float]]


class Sample(NamedTuple):
    start: int
    stop: int
    weight: float  # How many trips each of these stands for.


def samples(traits: LoopTraits, count: int, thinning: float, shift: int = 0) -> list[Sample]:
    """About one in `thinning` of a loop's trips, or as few as are safe. Each sample is `shift` trips off centre."""
    if (period := traits.period) > 1:  # Skipping part of a period would part a flag's wait from its set.
        *found, last = samples(traits._replace(period=1), count // period, thinning)
        found = [Sample(start * period, stop * period, weight) for start, stop, weight in found]
        return [*found, Sample(last.start * period, count, 1)]
    head = traits.head
    middle = count - 2 * head - 1
    shortest = _STRATUM * (head if head > PIPELINE_TRIPS else 1)  # With a long lag, cores advance in bursts of trips.
    least = traits.spread or shortest * (1 + (count > _LONG and not traits.nested))
    kept = max(least, shortest, int(count / thinning) - 2 * head - 1)
    if middle < kept * (_SAVING_ON_LOOKUPS if traits.looks_up else _SAVING):
        return [Sample(0, count, 1)]
    strata = min(max(least // shortest, math.isqrt(kept // 3)), kept // shortest, _MOST_STRATA)
    length = max(2, kept // strata // 3 * 2)  # Even, since double buffers make trips alternate.
    lead = kept // strata - length
    found = [Sample(0, head, 1)]
    for stratum in range(strata):
        low, high = (head + middle * end // strata for end in (stratum, stratum + 1))
        centred = (low + high + stratum % 2 - length) // 2
        start = max(low + lead, min(centred + shift, high - length))
        found += [Sample(start - lead, start, 1), Sample(start, start + length, (high - low - lead) / length)]
    return [*found, Sample(head + middle, count, 1)]


def samples_by_effort(efforts: Sequence[float], thinning: float) -> list[Sample]:
    """Of a loop that deals. Its largest items are all taken, and thinned inside. The others are taken in stretches.

    Items that follow each other reach all blocks alike, which items picked one by one would not. Those with no work
    have stretches of their own, or a sample might hold nothing else.
    """
    idle, usual = min(efforts), fmean(efforts)
    weights = [float(effort > _OUTLIER * usual) for effort in efforts]
    weights[0] = weights[-1] = 1
    for is_idle in (False, True):
        alike = [at for at, effort in enumerate(efforts) if not weights[at] and (effort == idle) == is_idle]
        strata = min(max(2, math.isqrt(int(len(alike) / thinning))), _MOST_STRATA)
        for low, high in pairwise(len(alike) * end // strata for end in range(strata + 1)):
            stratum = alike[low:high]
            whole = sum(efforts[at] for at in stratum)
            share = max(1 / thinning, _LEAST_STRETCH / max(whole, 1))
            taken = stratum[: max(2, math.ceil(len(stratum) * share))]
            part = sum(efforts[at] for at in taken)
            for at in taken:
                weights[at] = whole / part
    runs = ((weight, list(trips)) for weight, trips in groupby(range(len(weights)), weights.__getitem__))
    return [Sample(trips[0], trips[-1] + 1, weight) for weight, trips in runs if weight]


class Samples:
    """The samples of one launch's loops, for all its cores.

    A loop of lookups stalls in the trips that start a new line of indices. Samples that all lay alike would have such
    a trip always or never, so each visit to the loop takes them one trip further along the line.
    """

    def __init__(self, dealt: Mapping[tuple[LoopTraits, int], Sequence[float]]) -> None:
        self._dealt = dealt
        self._chosen: dict[tuple[LoopTraits, int, float, int], list[Sample]] = {}
        self._shifts = cycle(range(-_LINE_TRIPS // 2, _LINE_TRIPS // 2))

    def of(self, traits: LoopTraits, count: int, thinning: float) -> list[Sample]:
        shift = next(self._shifts) if traits.looks_up else 0
        if not (chosen := self._chosen.get((traits, count, thinning, shift))):
            efforts = self._dealt.get((traits, count))
            chosen = samples_by_effort(efforts, thinning) if efforts else samples(traits, count, thinning, shift)
            self._chosen[traits, count, thinning, shift] = chosen
            # The last blocks often have a trip less than the first, and still share data with them trip by trip.
            self._chosen.setdefault((traits, count - 1, thinning, shift), chosen)
        return chosen


@dataclass(eq=False, slots=True)
class Passage:
    """One core's passage through one sample, inside those of the loops around it."""

    weight: float = 1  # With theirs.
    outer: Passage | None = None
    is_over: bool = False

    @property
    def repeats(self) -> float:
        """The weight of the innermost of these samples that the core is still in."""
        return self.outer.repeats if self.is_over and self.outer else self.weight


class Sampler:
    """Chooses the trips of one core. Outer loops are thinned first, since they share the least data between trips.

    Loops that the core runs alone are thinned by `own_share` of what others are.
    """

    def __init__(self, thinning: float, samples: Samples, own_share: float = 1) -> None:
        self.passage = Passage()  # Of the trip that is running.
        self.resumes_lookups = False  # The trip before was skipped, and would have fetched this one's indices.
        self._thinning, self._samples, self._own_share = thinning, samples, own_share

    def charging(self, repeats: float, traits: LoopTraits) -> AbstractContextManager[None]:
        """Around a sample. The trips that were skipped would have taken `repeats` times as long."""
        return nullcontext()

    def trips(self, traits: LoopTraits, trips: range) -> TripRanges:
        thinning = self._thinning * (1 if traits.shared else self._own_share)
        if thinning <= 1 or len(trips) <= 2 * _STRATUM:
            return ((_NO_TRIPS, trips),)
        return self._sampled(traits, trips, thinning)

    def _sampled(self, traits: LoopTraits, trips: range, thinning: float) -> Iterator[tuple[range, range]]:
        passage, outer = self.passage, self._thinning
        chosen = self._samples.of(traits, len(trips), thinning)
        saving = fmean([each.weight for each in chosen], [each.stop - each.start for each in chosen])
        done = 0
        for start, stop, stands_for in chosen:
            self.passage = Passage(passage.weight * stands_for, passage)
            self._thinning = outer / (stands_for if traits.deals else saving)
            self.resumes_lookups = (traits.looks_up or traits.deals) and start > done
            with self.charging(stands_for - 1, traits):
                yield trips[done:start], trips[start:stop]
            self.passage.is_over, done = True, stop
        self.passage, self._thinning = passage, outer


class Audit(Sampler):
    """Takes every trip whose length depends on data. It warms nothing, so four trips do for a short inner loop."""

    def __init__(self, thinning: float, samples: Samples) -> None:
        super().__init__(thinning, samples)
        self._visits = Counter[int]()

    def trips(self, traits: LoopTraits, trips: range) -> TripRanges:
        if traits.uneven or len(trips) <= _STRATUM + 1:
            return ((_NO_TRIPS, trips),)
        if self._thinning > 1 and len(trips) <= _LONG and traits.nested and traits.period == 1 and not traits.shared:
            return self._ends_and_a_pair(trips)
        return super().trips(traits, trips)

    def _ends_and_a_pair(self, trips: range) -> Iterator[tuple[range, range]]:
        """The pair is symmetric, which is exact for work that grows evenly, and moves inwards at each visit."""
        passage, inner = self.passage, len(trips) - 2
        self._visits[inner] += 1
        at = 1 + self._visits[inner] % (inner // 2)
        yield _NO_TRIPS, trips[:1]
        self.passage = Passage(passage.weight * inner / 2)
        yield trips[1:at], trips[at : at + 1]
        yield trips[at + 1 : -at - 1], trips[-at - 1 : -at]
        self.passage = passage
        yield trips[-at:-1], trips[-1:]


class Survey:
    """Takes one trip of each loop, `position` of the way through, to estimate how much there is to time.

    It takes every trip of a loop that deals, and adds what each one held to `dealt`.
    """

    def __init__(self, position: float, dealt: Dealt) -> None:
        self.weight, self._position, self._dealt = 1, position, dealt
        self.effort = 0  # Of the runs so far, with those that they stand for.

    def trips(self, traits: LoopTraits, trips: range) -> TripRanges:
        if traits.deals:
            efforts = self._dealt.setdefault((traits, len(trips)), [0] * len(trips))
            for at in range(len(trips)):
                before = self.effort
                yield _NO_TRIPS, trips[at : at + 1]
                efforts[at] += self.effort - before
        elif traits.spread is Spread.SEARCH and len(trips) <= Spread.SEARCH:
            yield _NO_TRIPS, trips
        else:
            weight, at = self.weight, int(len(trips) * self._position)
            self.weight *= len(trips)
            yield trips[:at], trips[at : at + 1]
            self.weight = weight
            yield trips[at + 1 :], _NO_TRIPS
