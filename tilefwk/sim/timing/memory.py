"""What the cores share: the L2 cache, and the bandwidth of L2 and HBM."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import TypeAlias

import numpy as np

from tilefwk.dtypes import Array, CachePolicy
from tilefwk.ir.common import Signature
from tilefwk.sim.geometry import Footprint
from tilefwk.sim.steps import Memo, Step
from tilefwk.sim.walk import BufferRanges
from tilefwk.target import Pipe, Space, Target
from tilefwk.target.isa.record import Role

_SECTOR_BYTES = 128  # The least that moves, and the grain at which L2's contents are followed.
_PIECE_BYTES = (_SECTOR_BYTES, 256, 512)  # A run moves in aligned pieces of the first size that holds it, or the last.
_UNCACHED_BYTES = 256  # The least piece where no line of L2 gathers neighbouring requests.
_PERIOD_CYCLES = 512

_Place: TypeAlias = tuple[str | None, int, Footprint]  # A buffer, or None for the workspace; an offset; a shape.


class Bandwidth:
    """A resource that serves one request at a time. Time is booked in periods, so requests may come out of order."""

    def __init__(self) -> None:
        self._booked: dict[int, float] = {}
        self._full_until: dict[int, int] = {}

    def book(self, start: float, cycles: float) -> float:
        """When `cycles` of service, asked for at `start`, have been given."""
        booked, full_until = self._booked, self._full_until
        first = period = int(start // _PERIOD_CYCLES)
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


@dataclass(slots=True)
class _Group:
    """Sectors that were last used together."""

    place: _Place
    size: int
    held: int  # How many of them a later, different window has not taken over.
    dirty: float  # The fraction that HBM lacks.
    ready: float  # When they arrive.


@lru_cache(1024)
def _sectors(phase: int, footprint: Footprint) -> Array:
    """The sectors of a window that starts `phase` bytes into sector 0. One that two windows share is the later's."""
    rows = (phase + np.arange(footprint.runs) * footprint.pitch) // _SECTOR_BYTES
    sectors = np.sort(rows[:, None] + np.arange(-(-footprint.length // _SECTOR_BYTES)), axis=None)
    return sectors[np.diff(sectors, prepend=-1) > 0]  # np.unique would import numpy.ma, which outlasts a profile.


@lru_cache(4096)
def _moved_bytes(phase: int, footprint: Footprint, least: int) -> int:
    piece = max(least, next((size for size in _PIECE_BYTES if size >= footprint.length), _PIECE_BYTES[-1]))
    starts = (phase + np.arange(footprint.runs) * footprint.pitch) % piece
    return int(((starts + footprint.length + piece - 1) // piece).sum()) * piece


class Cache:
    """L2 as a write-back cache that drops what was least recently used. It starts empty."""

    def __init__(self, capacity: int, sizes: dict[str | None, int]) -> None:
        self._room = capacity // _SECTOR_BYTES
        self._groups: OrderedDict[int, _Group] = OrderedDict()
        self._latest: dict[_Place, int] = {}
        self._numbers = count(1)
        self._owners: Memo[str | None, Array] = Memo(lambda name: np.zeros(sizes[name] // _SECTOR_BYTES + 1, np.int32))

    def touch(self, place: _Place) -> tuple[_Group, float, float]:
        """The group that now holds a window, the fraction of it that was missing, and the bytes written back."""
        groups = self._groups
        number = self._latest.get(place, 0)
        if (group := groups.get(number)) and group.held == group.size:
            groups.move_to_end(number)
            return group, 0, 0
        name, start, footprint = place
        owners, sectors = self._owners[name][start // _SECTOR_BYTES :], _sectors(start % _SECTOR_BYTES, footprint)
        before = owners[sectors]
        owners[sectors] = self._latest[place] = number = next(self._numbers)
        size = missing = len(sectors)
        group = _Group(place, size, size, 0, 0)
        for owner, taken in _tally(before):
            if old := groups.get(owner):
                missing -= taken
                group.dirty += old.dirty * taken / size
                group.ready = max(group.ready, old.ready)
                old.held -= taken
                if not old.held:
                    self._drop(owner)
        groups[number] = group
        self._room -= missing
        written_back = 0.0
        while self._room < 0:
            old = self._drop(next(iter(groups)))
            self._room += old.held
            written_back += old.held * old.dirty * _SECTOR_BYTES
        return group, missing / size, written_back

    def _drop(self, number: int) -> _Group:
        group = self._groups.pop(number)
        if self._latest.get(group.place) == number:
            del self._latest[group.place]
        return group


def _tally(values: Array) -> list[tuple[int, int]]:
    if len(values) == 1 or not np.count_nonzero(values != values[0]):
        return [(int(values[0]), len(values))]
    distinct, counts = np.unique(values, return_counts=True)
    return list(zip(distinct.tolist(), counts.tolist(), strict=True))


class MemorySystem:
    """Times the transfers of one run, in cycles since it began."""

    def __init__(self, target: Target, signature: Signature, extents: BufferRanges) -> None:
        self.hbm_bytes = 0.0
        self.hbm_cycles = self.l2_cycles = 0.0  # How long each has been busy.
        self._rates = rates = target.rates
        self._temporaries = extents.temporaries
        self._uncached = {buffer.name for buffer in signature.buffers if buffer.policy is CachePolicy.NONE_CACHEABLE}
        self._cache = Cache(target.l2_bytes, {None: extents.workspace} | dict(extents.sizes.items()))
        self._hbm, self._l2 = Bandwidth(), Bandwidth()
        self._in_flight: dict[_Place, float] = {}
        gigahertz = target.clock_mhz / 1000
        self._hbm_read, self._hbm_write = gigahertz / rates.hbm_read_gbps, gigahertz / rates.hbm_write_gbps
        self._l2_read, self._l2_write = gigahertz / rates.l2_read_gbps, gigahertz / rates.l2_write_gbps

    def transfer(self, step: Step, buffer: str, offset: int, now: float, least: float) -> tuple[float, float]:
        """When the pipe is free for the next transfer, and when this one has landed."""
        assert step.window
        rates, footprint, reads = self._rates, step.window.footprint, step.window.role is Role.READ
        place: _Place = (buffer, offset, footprint)
        if buffer in self._temporaries:
            place = (None, self._temporaries[buffer] + offset, footprint)
        uncached = buffer in self._uncached
        moved = _moved_bytes(place[1] % _PIECE_BYTES[-1], footprint, _UNCACHED_BYTES if uncached else 0)

        group, missing, written_back = (None, 1.0, 0.0) if uncached else self._cache.touch(place)
        fetched = moved * missing if reads else 0
        written_back += moved if uncached and not reads else 0
        hbm = fetched * self._hbm_read + written_back * self._hbm_write
        if uncached and reads and self._in_flight.get(place, 0) > now:
            hbm *= rates.same_address_slowdown
        l2 = 0 if uncached else moved * (self._l2_read if reads else self._l2_write)

        own = footprint.runs * rates.row_cycles
        if reads:
            into_l1 = step.tiles and step.tiles[0].space is Space.L1
            own += fetched / rates.miss_rate + (moved - fetched) / (
                rates.l1_fill_rate if into_l1 else rates.ub_fill_rate
            )
        elif step.pipe is Pipe.MTE3:
            own += moved / rates.ub_drain_rate
        free = now + max(own, least)
        if l2:
            self.l2_cycles += l2
            free = max(free, self._l2.book(now, l2))
        if hbm:
            self.hbm_cycles += hbm
            self.hbm_bytes += fetched + written_back
            free = max(free, self._hbm.book(now, hbm))
        landed = free + (rates.hbm_latency if fetched else rates.l2_latency)

        if group is None:
            self._in_flight[place] = landed
        elif reads:
            landed = max(landed, group.ready)  # Another core's miss may still be on its way.
            group.ready = landed if fetched else group.ready
        else:
            group.dirty = 1
        return free, landed
