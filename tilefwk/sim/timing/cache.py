"""What L2 holds: a write-back cache that drops what was least recently used. It starts empty.

Each sector of GM belongs to the group of the last window that used it, and the groups queue for eviction.

A window that stands for several, in a sampled loop, takes up the room of them all. Which sectors the others would have
brought in is not known, but how many is: once a whole buffer is accounted for, any window of it is a hit.

The skipped trips do not come between the trips of one sample, so their room must not part a window from its next use
there. While its sample lasts, a window goes round the queue once for each trip that it stands for. Nor may that
room push out a buffer which each trip writes anew, since the skipped trips would have kept it young.
"""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count, pairwise
from operator import attrgetter

import numpy as np

from tilefwk.dtypes import Array
from tilefwk.sim.geometry import Footprint
from tilefwk.sim.steps import Memo
from tilefwk.sim.timing.sampling import Passage
from tilefwk.target import SECTOR_BYTES

_OWNER_BYTES = 4
_NOTHING = 1e-6  # Of a sector: what rounding leaves.
_RENEWED_SHARE = 0.75
_UNPAGED_SECTORS = 1 << 23
_PAGE_SECTORS = 1 << 12


class Owners:
    """For each sector of an allocation, the number of its group.

    A large allocation's table is in pages that are made on first use, since samples touch few of them.
    """

    def __init__(self, size: int) -> None:
        sectors = size // SECTOR_BYTES + 1
        self._length = length = sectors if sectors <= _UNPAGED_SECTORS else _PAGE_SECTORS
        self._pages = Memo[int, Array](lambda _: np.zeros(length, np.int32))

    def exchange(self, start: int, footprint: Footprint, number: int) -> bytes:
        """Gives a window's sectors to a group, and returns their owners until now."""
        first, phase = divmod(start, SECTOR_BYTES)
        page, first = divmod(first, self._length)
        sectors = _sectors(phase, footprint)
        if first + (sectors.stop - 1 if isinstance(sectors, slice) else sectors.item(-1)) < self._length:
            return self._swap(self._pages[page][first:], sectors, number)
        pages, places = np.divmod(first + np.r_[sectors], self._length)
        parts = pairwise([0, *(np.flatnonzero(np.diff(pages)) + 1).tolist(), len(pages)])
        return b"".join(
            self._swap(self._pages[page + pages.item(low)], places[low:high], number) for low, high in parts
        )

    @staticmethod
    def _swap(owners: Array, sectors: Array | slice, number: int) -> bytes:
        before = owners[sectors].tobytes()
        owners[sectors] = number
        return before


@dataclass(eq=False, slots=True)
class Residence:
    """How much of one buffer is in L2."""

    size: int  # Sectors.
    absent: float = field(init=False)
    groups: deque[Group] = field(default_factory=deque)  # Oldest first. Some may have no room left.

    def __post_init__(self) -> None:
        self.absent = self.size


@dataclass(eq=False, slots=True)
class Windows:
    """The windows of one shape on one allocation."""

    allocation: str | None  # A buffer's name, or None for the workspace.
    footprint: Footprint
    groups: dict[int, Group] = field(default_factory=dict)  # By the offset of their first byte.


@dataclass(eq=False, slots=True)
class Group:
    """The sectors of one window."""

    number: int
    buffer: Residence
    windows: Windows
    start: int
    used: int  # When it was last used, as a count of accesses.
    passage: Passage  # The sample that used it last,
    laps: int = 1  # and which time through the queue this is since then.
    size: int = 0
    held: int = 0  # How many sectors a later, different window has not taken over.
    room: float = 0  # The sectors of L2 that they take up, with those of the skipped trips that they stand for.
    kept: float = 1  # The fraction that has not been evicted.
    dirty: float = 0  # The fraction that HBM lacks.
    ready: float = 0  # When they arrive.

    def room_for_next_lap(self) -> float:
        """What it keeps at the head of the queue: its room within one trip of a sample that is still running."""
        repeats = self.passage.repeats
        return min(self.room, self.held * self.passage.weight / repeats) if self.laps < repeats else 0


class Cache:
    """Cores that hand a tile back and forth in different shapes would take its sectors from each other without end.

    So a window that is known to hit only moves up the queue, and takes its sectors back when eviction comes near them.
    """

    def __init__(self, capacity: int, sizes: Mapping[str | None, int]) -> None:
        self._owners = Memo[str | None, Owners](lambda name: Owners(sizes[name]))
        self._capacity = capacity // SECTOR_BYTES
        self._free: float = self._capacity
        self._renewed: set[Residence] = set()
        self._queue: OrderedDict[int, Group] = OrderedDict()
        self._accesses = count(1)
        self._evicted = 0  # The `used` of the last group to lose sectors. Any later group still has all of its own.
        self._owed: set[Group] = set()  # Those that have yet to take their sectors back,
        self._owed_since = math.inf  # from groups that are no older than this.

    def touch(self, windows: Windows, start: int, buffer: Residence, passage: Passage) -> tuple[Group, float, float]:
        """The group that now holds a window, the fraction of it that was missing, and the bytes written back for it."""
        now, group = next(self._accesses), windows.groups.get(start)
        if group and group.used > self._evicted:
            if group.held < group.size:
                self._owed.add(group)
                if group.used < self._owed_since:
                    self._owed_since = group.used
            group.used, group.passage, group.laps = now, passage, 1
            self._queue.move_to_end(group.number)
            return group, 0, 0
        group = windows.groups[start] = self._queue[now] = Group(now, buffer, windows, start, now, passage)
        weight = passage.weight
        unseen = self._take_over(group) * weight
        missing = max(0, min(unseen, buffer.absent))
        if unseen - missing > _NOTHING:
            self._presume(group, unseen - missing)
        if missing:
            group.dirty *= group.room / (group.room + missing)
            group.room += missing
            buffer.absent -= missing
            self._free -= missing
        buffer.groups.append(group)
        written_back = self._evict() if self._free < -_NOTHING else 0
        return group, missing / weight / group.size, written_back / weight * SECTOR_BYTES

    def renew(self, buffer: Residence) -> None:
        """Keeps a buffer until the launch ends, if that leaves room for what streams past it."""
        if buffer in self._renewed:
            return
        if buffer.size + sum(each.size for each in self._renewed) < _RENEWED_SHARE * self._capacity:
            self._renewed.add(buffer)

    def end_launch(self) -> None:
        self._renewed.clear()
        self._settle()

    def _settle(self) -> None:
        """Gives each sector to the window that used it last."""
        for group in sorted(self._owed, key=attrgetter("used")):
            is_written = group.dirty == 1
            self._take_over(group)
            group.dirty = 1 if is_written else group.dirty
        self._owed, self._owed_since = set(), math.inf

    def _take_over(self, group: Group) -> float:
        """Makes a group the owner of its sectors, and gives how many of them were not in L2."""
        before = self._owners[group.windows.allocation].exchange(group.start, group.windows.footprint, group.number)
        group.size = group.held = len(before) // _OWNER_BYTES
        unseen: float = group.size
        for owner, taken in _tally(before):
            if old := self._queue.get(owner):
                unseen -= taken * old.kept
                if old is not group:
                    self._move(old, group, old.room * taken / old.held)
                    old.held -= taken
                    group.ready = max(group.ready, old.ready)
        return unseen

    def _presume(self, group: Group, room: float) -> None:
        """Takes sectors that skipped trips must have brought in from the oldest groups of the same buffer."""
        others = group.buffer.groups
        while room > _NOTHING and others:
            if (taken := min(room, others[0].room)) > _NOTHING:
                self._move(others[0], group, taken)
                room -= taken
            else:
                others.popleft()

    def _move(self, old: Group, new: Group, room: float) -> None:
        if room > 0:
            new.dirty = (new.dirty * new.room + old.dirty * room) / (new.room + room)
            old.room -= room
            new.room += room
            old.buffer.absent += room
            new.buffer.absent -= room

    def _evict(self) -> float:
        """Drops what does not fit, and gives how many of those sectors were dirty."""
        dirty = 0.0
        while self._free < -_NOTHING:
            oldest = next(iter(self._queue.values()))
            if oldest.used >= self._owed_since:
                self._settle()
            stays = oldest.room if oldest.buffer in self._renewed else oldest.room_for_next_lap()
            room = min(-self._free, oldest.room - stays)
            if stays < _NOTHING:
                oldest.kept *= 1 - room / (oldest.room or 1)
                self._evicted = oldest.used
            oldest.room -= room
            oldest.buffer.absent += room
            self._free += room
            dirty += room * oldest.dirty
            if oldest.room < _NOTHING:
                del self._queue[oldest.number]
            elif oldest.room < stays + _NOTHING:
                oldest.used, oldest.laps = next(self._accesses), oldest.laps + 1
                self._queue.move_to_end(oldest.number)
        return dirty


@lru_cache(1024)
def _sectors(phase: int, footprint: Footprint) -> Array | slice:
    """The sectors of a window that starts `phase` bytes into sector 0. One that two windows share is the later's."""
    if footprint.runs == 1:
        return slice(-(-footprint.length // SECTOR_BYTES))
    rows = (phase + np.arange(footprint.runs) * footprint.pitch) // SECTOR_BYTES
    sectors = np.sort(rows[:, None] + np.arange(-(-footprint.length // SECTOR_BYTES)), axis=None)
    return sectors[np.diff(sectors, prepend=-1) > 0]  # np.unique would import numpy.ma, which outlasts a profile.


def _tally(owners: bytes) -> list[tuple[int, int]]:
    """How often each int32 occurs. Most windows have one owner, but for the sectors at their ends."""
    values = memoryview(owners).cast("i")
    if owners[_OWNER_BYTES:] == owners[:-_OWNER_BYTES]:
        return [(values[0], len(values))]
    if owners[_OWNER_BYTES : -2 * _OWNER_BYTES] != owners[2 * _OWNER_BYTES : -_OWNER_BYTES] or len(values) < 3:
        return _tally_mixed(owners)
    return [(values[0], 1), (values[1], len(values) - 2), (values[-1], 1)]


def _tally_mixed(owners: bytes) -> list[tuple[int, int]]:
    ordered = np.sort(np.frombuffer(owners, np.int32))
    ends = ((ordered[1:] != ordered[:-1]).nonzero()[0] + 1).tolist()
    return [(ordered.item(start), end - start) for start, end in pairwise([0, *ends, len(ordered)]) if end]
