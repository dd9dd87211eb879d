"""What the timing model records of each launch."""

from __future__ import annotations

from dataclasses import field
from typing import NamedTuple

from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir.tile import Slot


class Event(NamedTuple):
    """One instruction on one pipe."""

    block: int
    core: str
    pipe: str
    name: str
    location: Location | None
    start_us: float
    end_us: float


@frozen
class LaunchProfile:
    kernel: str
    location: Location | None
    blocks: int
    start_us: float
    time_us: float  # With `overhead_us`, before the first block starts.
    overhead_us: float
    gm_bytes: int
    hbm_bytes: int
    operations: dict[str, int]  # By pipe.
    # How long each pipe is busy, averaged over all the chip's cores of the kind that uses it most; also "HBM" and "L2".
    busy_us: dict[str, float]
    lines: dict[tuple[Location | None, str], float]  # The same, by source line and pipe.
    slots: tuple[Slot, ...]
    events: tuple[Event, ...] = field(repr=False)  # Of every block in a small program, else of the first.
