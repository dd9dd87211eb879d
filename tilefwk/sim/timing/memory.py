"""What the cores share: the L2 cache, and the bandwidth of L2 and HBM."""

from __future__ import annotations

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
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
_OWNER_BYTES = 4
_NOTHING = 1e-6  # Of a sector: what rounding leaves.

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
class Residence:
    """How much of one buffer is in L2."""

    absent: float  # Sectors.
    groups: deque[int] = field(default_factory=deque)  # Oldest first. Some may have been dropped.


@dataclass(slots=True)
class _Group:
    """Sectors that were last used together."""

    buffer: Residence
    size: int
    held: int  # How many of them a later, different window has not taken over.
    room: float = 0  # The sectors of L2 that they take up, with those of the skipped trips that they stand for.
    kept: float = 1  # The fraction that has not been evicted.
    dirty: float = 0  # The fraction that HBM lacks.
    ready: float = 0  # When they arrive.


@lru_cache(1024)
def _sectors(phase: int, footprint: Footprint) -> Array | slice:
    """The sectors of a window that starts `phase` bytes into sector 0. One that two windows share is the later's."""
    if footprint.runs == 1:
        return slice(-(-footprint.length // _SECTOR_BYTES))
    rows = (phase + np.arange(footprint.runs) * footprint.pitch) // _SECTOR_BYTES
    sectors = np.sort(rows[:, None] + np.arange(-(-footprint.length // _SECTOR_BYTES)), axis=None)
    return sectors[np.diff(sectors, prepend=-1) > 0]  # np.unique would import numpy.ma, which outlasts a profile.


@lru_cache(4096)
def _moved_bytes(phase: int, footprint: Footprint, least: int) -> int:
    piece = max(least, next((size for size in _PIECE_BYTES if size >= footprint.length), _PIECE_BYTES[-1]))
    starts = (phase + np.arange(footprint.runs) * footprint.pitch) % piece
    return int(((starts + footprint.length + piece - 1) // piece).sum()) * piece


class Cache:
    """L2 as a write-back cache that drops what was least recently used. It starts empty.

    A window that stands for several, in a sampled loop, takes up the room of them all. Which sectors the others would
    have brought in is not known, but how many is: once a whole buffer is accounted for, any window of it is a hit.
    """

    def __init__(self, capacity: int, sizes: dict[str | None, int]) -> None:
        self._free: float = capacity // _SECTOR_BYTES
        self._groups: OrderedDict[int, _Group] = OrderedDict()
        self._numbers: dict[_Place, int] = {}
        self._owners: Memo[str | None, Array] = Memo(lambda name: np.zeros(sizes[name] // _SECTOR_BYTES + 1, np.int32))

    def touch(self, place: _Place, buffer: Residence, weight: float = 1) -> tuple[_Group, float, float]:
        """The group that now holds a window, the fraction of it that was missing, and the bytes written back for it."""
        groups = self._groups
        number = self._numbers.setdefault(place, len(self._numbers) + 1)
        if (group := groups.get(number)) and group.held * group.kept == group.size:
            groups.move_to_end(number)
            return group, 0, 0
        name, start, footprint = place
        owners, sectors = self._owners[name][start // _SECTOR_BYTES :], _sectors(start % _SECTOR_BYTES, footprint)
        before = owners[sectors].tobytes()
        owners[sectors] = number
        size = len(before) // _OWNER_BYTES
        group, unseen, dirty = _Group(buffer, size, size), float(size), 0.0
        for owner, taken in _tally(before):
            if old := groups.get(owner):
                unseen -= taken * old.kept
                room = old.room * taken / old.held
                old.held -= taken
                group.room += room
                if old.ready > group.ready:
                    group.ready = old.ready
                dirty += self._shrink(owner, room)
        missing = max(0, min(unseen * weight, buffer.absent - group.room))
        presumed = unseen * weight - missing
        while presumed > _NOTHING and buffer.groups:
            if old := groups.get(buffer.groups[0]):
                room = min(presumed, old.room)
                presumed -= room
                group.room += room
                dirty += self._shrink(buffer.groups[0], room)
            else:
                buffer.groups.popleft()
        group.room += missing
        group.dirty = dirty / (group.room or 1)
        groups[number] = group
        buffer.groups.append(number)
        buffer.absent -= group.room
        self._free -= group.room
        written_back = 0.0
        while self._free < -_NOTHING:
            oldest, old = next(iter(groups.items()))
            room = min(-self._free, old.room)
            old.kept *= 1 - room / (old.room or 1)
            written_back += self._shrink(oldest, room)
        return group, missing / weight / size, written_back / weight * _SECTOR_BYTES

    def _shrink(self, number: int, room: float) -> float:
        """Takes room from a group, and gives how much of that was dirty."""
        group = self._groups[number]
        group.room -= room
        group.buffer.absent += room
        self._free += room
        if group.room < _NOTHING or not group.held:
            del self._groups[number]
        return room * group.dirty


def _tally(owners: bytes) -> list[tuple[int, int]]:
    """How often each int32 occurs. Most windows have one owner, but for the sectors at their ends."""
    values = memoryview(owners).cast("i")
    if owners[_OWNER_BYTES : -2 * _OWNER_BYTES] != owners[2 * _OWNER_BYTES : -_OWNER_BYTES] or len(values) < 3:
        return _tally_mixed(owners)
    if values[0] == values[1] == values[-1]:
        return [(values[0], len(values))]
    return [(values[0], 1), (values[1], len(values) - 2), (values[-1], 1)]


@lru_cache(2048)
def _tally_mixed(owners: bytes) -> list[tuple[int, int]]:
    ordered = np.sort(np.frombuffer(owners, np.int32))
    ends = ((ordered[1:] != ordered[:-1]).nonzero()[0] + 1).tolist()
    return [(ordered.item(start), end - start) for start, end in pairwise([0, *ends, len(ordered)]) if end]


class MemorySystem:
    """Times the transfers of one run, in cycles since it began."""

    def __init__(self, target: Target, signature: Signature, extents: BufferRanges) -> None:
        self.hbm_bytes = 0.0
        self.hbm_cycles = self.l2_cycles = 0.0  # How long each has been busy.
        self._rates = rates = target.rates
        self._temporaries = extents.temporaries
        self._uncached = {buffer.name for buffer in signature.buffers if buffer.policy is CachePolicy.NONE_CACHEABLE}
        self._cache = Cache(target.l2_bytes, {None: extents.workspace} | dict(extents.sizes.items()))
        # Temporaries that are the same bytes of the workspace are one buffer to L2.
        spans = Memo[tuple[str | int, int], Residence](lambda span: Residence(span[1] // _SECTOR_BYTES + 1))
        self._buffers = {name: spans[self._temporaries.get(name, name), size] for name, size in extents.sizes.items()}
        self._hbm = Bandwidth()
        self._ports = [Bandwidth() for _ in range(max(1, target.cube_cores // rates.groups_per_port))]
        self._in_flight: dict[_Place, float] = {}
        gigahertz = target.clock_mhz / 1000
        self._hbm_read, self._hbm_write = gigahertz / rates.hbm_read_gbps, gigahertz / rates.hbm_write_gbps
        self._l2_read, self._l2_write = gigahertz / rates.l2_read_gbps, gigahertz / rates.l2_write_gbps

    def port(self, core: int) -> Bandwidth:
        """The way to L2 from the nth core of a launch. Cores are dealt out to the ports in turn."""
        return self._ports[core % len(self._ports)]

    def transfer(
        self, port: Bandwidth, step: Step, buffer: str, offset: int, now: float, least: float, own: float, weight: float
    ) -> tuple[float, float]:
        """When the pipe is free for the next transfer, and when this one has landed. It stands for `weight` like it.

        It holds the pipe for `own` cycles and what its bytes take, or for `least` if that is more.
        """
        assert step.window
        rates, footprint, reads = self._rates, step.window.footprint, step.window.role is Role.READ
        place: _Place = (buffer, offset, footprint)
        if buffer in self._temporaries:
            place = (None, self._temporaries[buffer] + offset, footprint)
        uncached = buffer in self._uncached
        moved = _moved_bytes(place[1] % _PIECE_BYTES[-1], footprint, _UNCACHED_BYTES if uncached else 0)

        group, missing, written_back = (
            (None, 1.0, 0.0) if uncached else self._cache.touch(place, self._buffers[buffer], weight)
        )
        # Short bursts that lie close together each move a piece from L2, but HBM sends it only once.
        distinct = moved if uncached else min(moved, footprint.end - footprint.start + 2 * _PIECE_BYTES[-1])
        fetched = distinct * missing if reads else 0
        written_back += moved if uncached and not reads else 0
        hbm = fetched * self._hbm_read + written_back * self._hbm_write
        if uncached and reads and self._in_flight.get(place, 0) > now:
            hbm *= rates.same_address_slowdown
        l2 = 0 if uncached else moved * (self._l2_read if reads else self._l2_write)

        if reads:
            into_l1 = step.tiles and step.tiles[0].space is Space.L1
            own += fetched / rates.miss_rate + (moved - fetched) / (
                rates.l1_fill_rate if into_l1 else rates.ub_fill_rate
            )
        elif step.pipe is Pipe.MTE3:
            own += moved / rates.ub_drain_rate
        free = now + max(own, least)
        if l2:
            self.l2_cycles += l2 * weight
            free = max(free, port.book(now, l2 * len(self._ports)))
        if hbm:
            self.hbm_cycles += hbm * weight
            self.hbm_bytes += (fetched + written_back) * weight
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
