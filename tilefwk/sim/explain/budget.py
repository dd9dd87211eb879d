"""Where the time of one launch goes, in parts that add up to it, and the least that its work could take.

    |  start  |  idle cores  |  the busiest unit's work  |  that unit waiting  |

Units work side by side, so only the busiest is charged: to speed up another would gain nothing yet.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir.remarks import Reason, Remark, Topic
from tilefwk.sim.explain.words import spelled
from tilefwk.sim.timing.profile import FULL, Profile
from tilefwk.sim.timing.records import Activity, LaunchProfile, Moved, cores_of_kind
from tilefwk.target import VECTORS_PER_CUBE, Core, Pipe

NOTABLE = 0.1  # Of a launch's time.
_LATENCIES = 6  # What filling and draining its pipes takes a core, however little work it has.


@frozen
class Finding:
    """Something that costs time."""

    title: str
    time_us: float
    location: Location | None
    cause: str
    remedy: str
    buffer: str = ""


class Unit(NamedTuple):
    """A pipe of one kind of core, or a memory that all share."""

    name: str
    core: Core | None = None

    def __str__(self) -> str:
        is_on_both = self.core and self.name in (Pipe.MTE2.name, Pipe.S.name)
        return f"{self.core.value} {self.name}" if self.core and is_on_both else self.name


HBM, L2 = Unit("HBM"), Unit("L2")


@dataclass
class Provenance:
    """What the whole call knows of a buffer."""

    written_at: Location | None = None
    remarks: dict[Reason, Remark] = field(default_factory=dict)  # On why it is in GM.


class TimeBudget:
    """`provenances` are those of the program's buffers, by their names."""

    def __init__(self, launch: LaunchProfile, profile: Profile, provenances: Mapping[str, Provenance]) -> None:
        self.launch, self.target, self.sizes, self.provenances = launch, profile.target, profile.sizes, provenances
        self.activities = [each._replace(location=launch.own_line(each.location)) for each in launch.activities]
        self.kinds = list(launch.scalar_us)
        self.most_blocks = cores_of_kind(self.target, Core.CUBE if Core.CUBE in self.kinds else Core.VECTOR)
        self.width = min(launch.blocks, self.most_blocks)

        running = launch.time_us - launch.overhead_us
        self._shared_us = max(launch.busy_us["HBM"], launch.busy_us["L2"])
        self.uneven_us = max(0, min(launch.uneven_us, running - self._shared_us))
        self._active_us = running - self.uneven_us
        self.narrow_us = max(map(self._saved_on, range(self.width, self.most_blocks + 1)))
        # What more cores would save is taken from the work and the waiting alike.
        self._scale = 1 - self.narrow_us / (self._active_us or 1)
        self.working_us = min(self.busy[self.bound], self._active_us) * self._scale
        self.waiting_us = self._active_us * self._scale - self.working_us

    def cores(self, core: Core, blocks: int | None = None) -> int:
        """How many of a kind are started."""
        in_block = VECTORS_PER_CUBE if core is Core.VECTOR and len(self.kinds) > 1 else int(core in self.kinds)
        return (blocks or self.width) * in_block

    def _saved_on(self, blocks: int) -> float:
        """By sharing the same work among more blocks, each of which takes time to start."""
        rates = self.target.rates
        fixed = min(self._active_us, _LATENCIES * rates.hbm_latency / self.target.clock_mhz)
        running = max(fixed + (self._active_us - fixed) * self.width / blocks, self._shared_us)
        starting = rates.start_us(self.cores(Core.CUBE, blocks), self.cores(Core.VECTOR, blocks))
        return max(0, self._active_us + self.launch.overhead_us - running - starting)

    @cached_property
    def busy(self) -> dict[Unit, float]:
        """Microseconds, on an average core of those that are started."""
        busy = defaultdict(float, {HBM: self.launch.busy_us["HBM"], L2: self.launch.busy_us["L2"]})
        for core, time in self.launch.scalar_us.items():
            busy[Unit(Pipe.S.name, core)] += time / self.cores(core)
        for each in self.activities:
            busy[unit_of(each)] += each.busy_us / self.cores(each.core)
        return dict(busy)

    @cached_property
    def bound(self) -> Unit:
        """A transfer pipe counts as busy while it queues for memory, so it is blamed only if nothing else is full."""
        suspects = (unit for unit in self.busy if unit.core is None or unit.name in (Pipe.M.name, Pipe.V.name))
        full = [unit for unit in suspects if self.busy[unit] >= FULL * self._active_us]
        return max(full or self.busy, key=self.busy.__getitem__)

    def charged(self, busy_us: float) -> float:
        """The part of the launch's time that stands for some work of the busiest unit, summed over its cores."""
        cores = self.cores(self.bound.core) if self.bound.core else 1
        return self.working_us * busy_us / cores / (self.busy[self.bound] or 1)

    @property
    def transfers(self) -> Iterator[tuple[Activity, Moved]]:
        return ((each, each.traffic) for each in self.activities if each.traffic)

    @cached_property
    def floor(self) -> tuple[float, str]:
        """Its arithmetic at the whole chip's peak, or each byte moved once, whichever takes longer; and which."""
        moved, fetched = defaultdict[tuple[str, bool], float](float), defaultdict[str, float](float)
        for _, traffic in self.transfers:
            moved[traffic.buffer, traffic.writes] += traffic.nbytes
            fetched[traffic.buffer] += traffic.fetched
        buffers, rates = self.launch.buffers, self.target.rates
        needed = {
            (name, writes): min(nbytes, buffers[name].nbytes)
            for (name, writes), nbytes in moved.items()
            if not (buffers[name].is_temporary and (name, not writes) in moved)
        }
        # What L2 held at the start, or holds at the end, need not cross HBM.
        read = sum(min(nbytes, fetched[name]) for (name, writes), nbytes in needed.items() if not writes)
        written = sum(nbytes for (_, writes), nbytes in needed.items() if writes)
        written_back = max(0, min(written, self.launch.hbm_bytes - sum(fetched.values())))
        floors = {
            "HBM": (read + written_back) / rates.hbm_read_gbps / 1000,
            "L2": sum(needed.values()) / rates.l2_read_gbps / 1000,
        }
        for name, pipe, core in (("cube", Pipe.M, Core.CUBE), ("vector", Pipe.V, Core.VECTOR)):
            least = sum(each.least_us for each in self.activities if each.pipe is pipe and each.operations)
            floors[name] = least / cores_of_kind(self.target, core)
        return max((time, name) for name, time in floors.items())

    def remarks(self, topic: Topic, buffer: str | None = None) -> list[Remark]:
        """Those about one buffer, if it is given."""
        return [
            replace(each, location=self.launch.own_line(each.location, at))
            for at, each in enumerate(self.launch.remarks)
            if each.reason.topic is topic and buffer in (None, each.buffer)
        ]

    def says(self, remark: Remark) -> str:
        return spelled(remark, self.sizes)


def unit_of(activity: Activity) -> Unit:
    return Unit(activity.pipe.name, activity.core)
