"""What the cores share: the way to L2 and HBM, and their bandwidth."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial

import numpy as np

from tilefwk.dtypes import CachePolicy
from tilefwk.ir.common import Signature
from tilefwk.sim.geometry import Footprint
from tilefwk.sim.steps import Memo, Step
from tilefwk.sim.timing.cache import Cache, Residence, Windows
from tilefwk.sim.timing.sampling import Passage
from tilefwk.sim.walk import BufferRanges
from tilefwk.target import SECTOR_BYTES, Pipe, Space, Target
from tilefwk.target.isa.record import Role

_LARGEST_PIECE = 512
_PIECE_BYTES = SECTOR_BYTES, 256, _LARGEST_PIECE  # A run moves in aligned pieces of the first size that holds it.
_UNCACHED_BYTES = 256  # The least piece where no line of L2 gathers neighbouring requests.
_PERIOD_CYCLES = 512


class Bandwidth:
    """A resource that serves one request at a time. Time is booked in periods, so requests may come out of order."""

    def __init__(self) -> None:
        self._booked: dict[int, float] = {}
        self._full_until: dict[int, int] = {}

    def book(self, start: float, cycles: float) -> float:
        """When `cycles` of service, asked for at `start`, have been given."""
        booked, full_until = self._booked, self._full_until
        first = period = int(start) // _PERIOD_CYCLES
        while True:
            while period in full_until:
                period = full_until[period]
            cycles += booked.pop(period, 0)
            if cycles < _PERIOD_CYCLES:
                break
            cycles -= _PERIOD_CYCLES
            full_until[period] = period + 1
        booked[period] = cycles
        if period > first:
            full_until[first] = period
        return period * _PERIOD_CYCLES + cycles


@lru_cache(4096)
def _moved_bytes(footprint: Footprint, least: int, phase: int) -> int:
    piece = max(least, next((size for size in _PIECE_BYTES if size >= footprint.length), _LARGEST_PIECE))
    starts = (phase + np.arange(footprint.runs) * footprint.pitch) % piece
    return int(((starts + footprint.length + piece - 1) // piece).sum()) * piece


@dataclass(slots=True)
class Route:
    """What the transfers of one step have in common, within a launch."""

    buffer: str
    itemsize: int
    last: int  # The greatest offset, in bytes, at which the window is inside the buffer.
    base: int  # Where the buffer starts in its allocation.
    windows: Windows
    residence: Residence | None  # None if it bypasses L2.
    reads: bool
    moved: Memo[int, int]  # Bytes, by where the window starts within a piece.
    distinct: int  # The most that HBM sends: short bursts that lie close together share pieces.
    byte_cycles: float  # Of the core's pipe, on a hit.
    written: set[int] = field(default_factory=set)  # Where its windows have started.
    busy: float = 0  # The cycles that they have taken so far,
    moved_bytes: float = 0  # what they have moved,
    fetched_bytes: float = 0  # and how much of that came from HBM.


class MemorySystem:
    """Times the transfers of one run, in cycles since it began."""

    def __init__(self, target: Target, signature: Signature, extents: BufferRanges) -> None:
        self.hbm_bytes = 0.0
        self.hbm_cycles = self.l2_cycles = 0.0  # How long each has been busy.
        self.cache = Cache(target.l2_bytes, {None: extents.workspace} | dict(extents.sizes.items()))
        self._rates = rates = target.rates
        self._extents = extents
        self._uncached = {buffer.name for buffer in signature.buffers if buffer.policy is CachePolicy.NONE_CACHEABLE}
        self._uncached = self._uncached | extents.bypassing if target.arch.can_bypass_l2 else set()
        self._windows = Memo[tuple[str | None, Footprint], Windows](lambda key: Windows(*key))
        # Temporaries that are the same bytes of the workspace are one buffer to L2.
        spans = Memo[tuple[str | int, int], Residence](lambda span: Residence(span[1] // SECTOR_BYTES + 1))
        self._buffers = {name: spans[extents.temporaries.get(name, name), size] for name, size in extents.sizes.items()}
        self._hbm = Bandwidth()
        self._ports = [Bandwidth() for _ in range(max(1, target.cube_cores // rates.groups_per_port))]
        self._in_flight: dict[tuple[Windows, int], float] = {}
        gigahertz = target.clock_mhz / 1000
        self._hbm_read, self._hbm_write = gigahertz / rates.hbm_read_gbps, gigahertz / rates.hbm_write_gbps
        self._l2_read, self._l2_write = gigahertz / rates.l2_read_gbps, gigahertz / rates.l2_write_gbps

    def port(self, core: int) -> Bandwidth:
        """The way to L2 from the nth core of a launch. Cores are dealt out to the ports in turn."""
        return self._ports[core % len(self._ports)]

    def route(self, step: Step, buffers: Mapping[str, str]) -> Route:
        """`buffers` has the program's buffer for each of the kernel's."""
        assert step.window
        buffer = buffers[step.window.name]
        rates, temporaries, footprint = self._rates, self._extents.temporaries, step.window.footprint
        reads, uncached = step.window.role is Role.READ, buffer in self._uncached
        if reads:
            into_l1 = step.tiles and step.tiles[0].space is Space.L1
            byte_cycles = 1 / (rates.l1_fill_rate if into_l1 else rates.ub_fill_rate)
        else:
            byte_cycles = 1 / rates.ub_drain_rate if step.pipe is Pipe.MTE3 else 0  # A drain's rate is in its cost.
        return Route(
            buffer,
            itemsize=step.window.placement.dtype.itemsize,
            last=self._extents.sizes[buffer] - step.span,
            base=temporaries.get(buffer, 0),
            windows=self._windows[None if buffer in temporaries else buffer, footprint],
            residence=None if uncached else self._buffers[buffer],
            reads=reads,
            moved=Memo(partial(_moved_bytes, footprint, _UNCACHED_BYTES if uncached else 0)),
            distinct=footprint.end - footprint.start + 2 * _LARGEST_PIECE,
            byte_cycles=byte_cycles,
        )

    def transfer(
        self, port: Bandwidth, route: Route, offset: int, now: float, least: float, own: float, passage: Passage
    ) -> tuple[float, float]:
        """When the pipe is free for the next transfer, and when this one has landed.

        It holds the pipe for `own` cycles and what its bytes take, or for `least` if that is more. This runs for every
        transfer, so it compares where `max` would be a call.
        """
        start, weight = route.base + offset, passage.weight
        moved, rates = route.moved[start % _LARGEST_PIECE], self._rates
        route.moved_bytes += moved * weight
        if route.residence is None:
            return self._bypass(route, start, moved, now, least, own, weight)
        group, missing, written_back = self.cache.touch(route.windows, start, route.residence, passage)
        fetched = min(moved, route.distinct) * missing if missing and route.reads else 0
        own += fetched / rates.miss_rate + (moved - fetched) * route.byte_cycles
        free = now + (own if own > least else least)

        l2 = moved * (self._l2_read if route.reads else self._l2_write)
        self.l2_cycles += l2 * weight
        if (served := port.book(now, l2 * len(self._ports))) > free:
            free = served
        if fetched or written_back:
            route.fetched_bytes += fetched * weight
            hbm = fetched * self._hbm_read + written_back * self._hbm_write
            free = max(free, self._use_hbm(now, hbm, fetched + written_back, weight))

        landed = free + (rates.hbm_latency if fetched else rates.l2_latency)
        if not route.reads:
            group.dirty = 1
            if weight > 1 and start in route.written:
                self.cache.renew(route.residence)
            route.written.add(start)
        elif group.ready > landed:  # Another core's miss is still on its way.
            landed = group.ready
        elif fetched:
            group.ready = landed
        return free, landed

    def _bypass(
        self, route: Route, start: int, moved: int, now: float, least: float, own: float, weight: float
    ) -> tuple[float, float]:
        rates, place = self._rates, (route.windows, start)
        if route.reads:
            own, hbm, latency = own + moved / rates.miss_rate, moved * self._hbm_read, rates.hbm_latency
            route.fetched_bytes += moved * weight
            if self._in_flight.get(place, 0) > now:
                hbm *= rates.same_address_slowdown
        else:
            own, hbm, latency = own + moved * route.byte_cycles, moved * self._hbm_write, rates.l2_latency
        free = max(now + own, now + least, self._use_hbm(now, hbm, moved, weight))
        self._in_flight[place] = free + latency
        return free, free + latency

    def _use_hbm(self, now: float, cycles: float, size: float, weight: float) -> float:
        self.hbm_cycles += cycles * weight
        self.hbm_bytes += size * weight
        return self._hbm.book(now, cycles)
