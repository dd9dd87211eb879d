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
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import cycle
from typing import NamedTuple, TypeAlias

_NO_TRIPS = range(0)
PIPELINE_TRIPS = 3  # The least that a loop which is skewed between cube and vector cores is given to fill.
_STRATUM = 3  # The fewest trips of a sample, with its lead-in.
_LONG = 24  # An outermost loop with more trips has at least two strata, since L2 may fill part of the way through.
_MOST_STRATA = 16
_SAVING = 1.25  # The least that sampling must save, for what it gets wrong.
_SAVING_ON_LOOKUPS = 3  # Samples miss how far the scalar unit runs ahead, and which of its lines the next loop finds.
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


class Samples:
    """The samples of one launch's loops, for all its cores.

    A loop of lookups stalls in the trips that start a new line of indices. Samples that all lay alike would have such
    a trip always or never, so each visit to the loop takes them one trip further along the line.
    """

    def __init__(self) -> None:
        self._chosen: dict[tuple[LoopTraits, int, float, int], list[Sample]] = {}
        self._shifts = cycle(range(-_LINE_TRIPS // 2, _LINE_TRIPS // 2))

    def of(self, traits: LoopTraits, count: int, thinning: float) -> list[Sample]:
        shift = next(self._shifts) if traits.looks_up else 0
        if not (chosen := self._chosen.get((traits, count, thinning, shift))):
            chosen = self._chosen[traits, count, thinning, shift] = samples(traits, count, thinning, shift)
            # The last blocks often have a trip less than the first, and still share data with them trip by trip.
            self._chosen.setdefault((traits, count - 1, thinning, shift), chosen)
        return chosen


class Sampler:
    """Chooses the trips of one core. Outer loops are thinned first, since they share the least data between trips.

    Loops that the core runs alone are thinned by `own_share` of what others are.
    """

    def __init__(self, thinning: float, samples: Samples, own_share: float = 1) -> None:
        self.weight = 1.0  # Of the trip that is running.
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
        weight, outer = self.weight, self._thinning
        chosen = self._samples.of(traits, len(trips), thinning)
        self._thinning *= sum(stop - start for start, stop, _ in chosen) / chosen[-1].stop
        done = 0
        for start, stop, stands_for in chosen:
            self.weight = weight * stands_for
            self.resumes_lookups = traits.looks_up and start > done
            with self.charging(stands_for - 1, traits):
                yield trips[done:start], trips[start:stop]
            done = stop
        self.weight, self._thinning = weight, outer


class Audit(Sampler):
    """Takes every trip whose length depends on data. It warms nothing, so three trips do for a short inner loop."""

    def trips(self, traits: LoopTraits, trips: range) -> TripRanges:
        if traits.uneven or len(trips) <= _STRATUM:
            return ((_NO_TRIPS, trips),)
        if self._thinning > 1 and len(trips) <= _LONG and traits.nested and traits.period == 1 and not traits.shared:
            return self._ends_and_middle(trips)
        return super().trips(traits, trips)

    def _ends_and_middle(self, trips: range) -> Iterator[tuple[range, range]]:
        weight, middle = self.weight, len(trips) // 2
        yield _NO_TRIPS, trips[:1]
        self.weight = weight * (len(trips) - 2)
        yield trips[1:middle], trips[middle : middle + 1]
        self.weight = weight
        yield trips[middle + 1 : -1], trips[-1:]


class Survey:
    """Takes one trip of each loop, `position` of the way through, to estimate how much there is to time."""

    def __init__(self, position: float) -> None:
        self.weight, self._position = 1, position

    def trips(self, traits: LoopTraits, trips: range) -> TripRanges:
        if traits.spread is Spread.SEARCH and len(trips) <= Spread.SEARCH:
            yield _NO_TRIPS, trips
            return
        weight, at = self.weight, int(len(trips) * self._position)
        self.weight *= len(trips)
        yield trips[:at], trips[at : at + 1]
        self.weight = weight
        yield trips[at + 1 :], _NO_TRIPS
