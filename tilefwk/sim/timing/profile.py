"""What the timing model found. Every time here is modelled, not measured on a device."""

from __future__ import annotations

from collections import defaultdict
from os import PathLike
from pathlib import Path

from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.sim.timing.records import CallSizes, LaunchProfile, cores_of_kind
from tilefwk.target import Pipe, Target


@frozen
class Profile:
    """The modelled timing of one call."""

    name: str
    target: Target
    time_us: float
    timeline: tuple[LaunchProfile, ...]
    host_reads: tuple[Location | None, ...]  # The line of each read that made the host wait for the device.
    sizes: CallSizes

    @property
    def launches(self) -> int:
        return len(self.timeline)

    @property
    def gm_bytes(self) -> int:
        """What the cores read from and write to global memory, whether or not L2 serves it."""
        return sum(launch.gm_bytes for launch in self.timeline)

    @property
    def hbm_bytes(self) -> int:
        return sum(launch.hbm_bytes for launch in self.timeline)

    @property
    def utilization(self) -> dict[str, float]:
        """The share of the time that each pipe is busy, over the whole chip: idle cores count."""
        return {pipe.name: self.share(pipe.name) for pipe in Pipe}

    def share(self, resource: str) -> float:
        """The share of the time that a pipe, "HBM" or "L2" is busy."""
        return sum(launch.busy_us.get(resource, 0) for launch in self.timeline) / (self.time_us or 1)

    @property
    def lines(self) -> dict[tuple[Location | None, str], float]:
        """Busy microseconds by source line and pipe, longest first."""
        total: dict[tuple[Location | None, str], float] = defaultdict(float)
        for launch in self.timeline:
            for each in launch.activities:
                total[launch.own_line(each.location), each.pipe.name] += each.busy_us / cores_of_kind(
                    self.target, each.core
                )
        return dict(sorted(total.items(), key=lambda item: -item[1]))

    @property
    def bottleneck(self) -> str:
        """What limits the time, in a sentence."""
        if not self.timeline:
            return "Nothing is launched."
        shares = {resource: self.share(resource) for resource in _RESOURCES}
        # A transfer pipe also counts as busy while it queues for memory, so it is blamed only if nothing else is full.
        full = [resource for resource in ("M", "V", "HBM", "L2") if shares[resource] >= FULL]
        worst = max(full or shares, key=shares.__getitem__)
        overhead = 1 - sum(launch.time_us - launch.overhead_us for launch in self.timeline) / self.time_us
        if overhead > max(shares[worst], 1 / 3):
            return f"Bound by overhead: launching, and any reads by the host, take {overhead:.0%} of the time."
        if shares[worst] < 0.5:
            return (
                f"Bound by waiting and idle cores: the busiest unit, {_RESOURCES[worst]}, is {shares[worst]:.0%} busy."
            )
        return f"Bound by {_RESOURCES[worst]}, which is busy {shares[worst]:.0%} of the time."

    def save_trace(self, path: str | PathLike[str]) -> None:
        """Write a trace for Perfetto, with a lane for each pipe."""
        from tilefwk.sim.timing.trace import trace_json  # Most runs write no report, so its code loads here.

        _write(path, trace_json(f"{self.name} on {self.target.name}, modelled", self.timeline))

    def save_html(self, path: str | PathLike[str]) -> None:
        """Write a report as one HTML file that needs nothing else."""
        from tilefwk.sim.explain.report import report_page

        _write(path, report_page(self))

    def _repr_html_(self) -> str:
        """A notebook shows the report."""
        from tilefwk.sim.explain.report import report_fragment

        return report_fragment(self)

    def __repr__(self) -> str:
        return (
            f"<Profile of {self.name} on {self.target.name}: {self.time_us:.1f} us modelled, "
            f"launches={self.launches}, gm_bytes={self.gm_bytes}. {self.bottleneck}>"
        )


def _write(path: str | PathLike[str], text: str) -> None:
    Path(path).write_text(text, encoding="utf-8", errors="backslashreplace")


FULL = 0.75  # A unit that is busy for this share of the time is taken to set the pace.
_RESOURCES = {
    "M": "the cube (M)",
    "V": "vector arithmetic (V)",
    "HBM": "HBM bandwidth",
    "L2": "L2 bandwidth",
    "MTE1": "loading L0 from L1 (MTE1)",
    "MTE2": "loading from GM (MTE2)",
    "MTE3": "storing to GM (MTE3)",
    "FIX": "draining L0C (FIX)",
    "S": "the scalar unit (S)",
}
