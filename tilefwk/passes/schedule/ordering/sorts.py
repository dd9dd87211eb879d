"""A sort is one stage if a row fits on chip. A longer row takes several, whose work does not depend on the data.

The first few of a long row are found in a tournament: the first few of each segment, and then the first few of those.
All of it is sorted by merging many runs at a time, as in Leighton's columnsort.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count as counting
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tilefwk.dtypes import int32
from tilefwk.ir import schedule as s
from tilefwk.ir.common import Dims
from tilefwk.ir.schedule.ordering_plans import LONGEST_RUN, SORT_CYCLES
from tilefwk.passes.schedule.ordering.steps import StepWriter
from tilefwk.symbolic import Expr, all_of, any_of, bounds, ceil_div, less, less_equal, maximum, minimum
from tilefwk.target import KIB, Space

_LONGEST = {1: 4096, 2: 2048}  # What fits on chip with its positions and beside other work, by the number of keys.
_PAIRS_BYTES = 16  # For an item: a merge goes from one copy of its key and place to another.
_SPARE_BYTES = 8 * KIB  # For results on their way out, and scratch.
_SHORT_ROWS = 128, 512  # Where the length is not known, rows up to these get kernels that take several at a time.
_VERY_FEW = 64  # Where the count is not known, those up to this get kernels that merge only so many of each run.
_LEAST_SEGMENT = 1024
_LINE = 128  # Segments start on lines of L2.
_FAN_INS = (2, 4, 8, 12, 16, 24, 32, 38, 44)
_MOST_ITEMS = (1 << 31) - 1

Table = Sequence[s.Access]  # An access for each column.


def write_sort(out: StepWriter, rows: Expr, length: Expr, count: Expr, columns: Sequence[s.SortColumn]) -> None:
    """The columns are the keys, and then the positions if those are wanted."""
    _Sorter(out, rows, length, count, columns).write()


class _Merging(NamedTuple):
    """Runs are merged `fan_in` at a time, in `rounds` rounds. It is for rows of more than `past` items."""

    fan_in: int
    rounds: int
    past: int
    past_if_idle: int  # Where fewer runs would leave cores idle.

    @property
    def runs(self) -> int:
        return int(self.fan_in**self.rounds)

    @property
    def padding(self) -> int:
        """The most that it adds to a row."""
        return max(2 * self.fan_in * self.runs, 2 * self.fan_in**2 * self.runs - self.past_if_idle)


def _mergings(longest: int, most: float) -> Iterator[_Merging]:
    """For ever longer rows, up to `most` items. A run is a multiple of 2 * fan_in, and at least 2 * fan_in ** 2."""
    covered = 0
    for rounds in counting(1):
        for fan_in in (each for each in _FAN_INS if 2 * each**2 <= longest):
            if (capacity := longest // (2 * fan_in) * 2 * fan_in * fan_in**rounds) > covered:
                yield _Merging(fan_in, rounds, covered, min(covered, 2 * fan_in**3) if rounds == 1 else covered)
                if (covered := capacity) >= most:
                    return


class _Sorter:
    def __init__(self, out: StepWriter, rows: Expr, length: Expr, count: Expr, columns: Sequence[s.SortColumn]) -> None:
        self.out, self.rows, self.length, self.count, self.columns = out, rows, length, count, tuple(columns)
        self.longest = _LONGEST[sum(column.source is not None for column in columns)]

    def write(self) -> None:
        out, length, count = self.out, self.length, self.count
        few = self._room(0, loads_positions=True) // 2

        def whole(longest: int) -> Callable[[], None]:
            return lambda: self._add(self.columns, self.rows, length, length, count, count, longest)

        def on_chip() -> None:
            tiny, short = _SHORT_ROWS
            is_tiny = less_equal(length, tiny) if bounds(self.rows)[1] > out.target.vector_cores else 0
            out.branch(
                is_tiny, whole(tiny), lambda: out.branch(less_equal(length, short), whole(short), whole(self.longest))
            )

        def in_segments() -> None:
            out.branch(0 if count == length else less_equal(count, few), first_few, all_of_them)

        def all_of_them() -> None:
            room = self._room(count)
            out.branch(less_equal(length, room) if room > self.longest else 0, whole(room), self._columnsort)

        def first_few() -> None:
            is_very_few = 0 if isinstance(count, int) else less_equal(count, _VERY_FEW)
            out.branch(is_very_few, *(partial(self._first, minimum(count, most)) for most in (_VERY_FEW, few)))

        out.branch(less_equal(length, self.longest), on_chip, in_segments)

    def _add(
        self,
        columns: Sequence[s.SortColumn],
        rows: Expr,
        length: Expr,
        segment: Expr,
        count: Expr,
        kept: Expr,
        longest: int | None = None,
    ) -> None:
        if 0 not in (rows, kept):
            most = int(max(1, min(longest or self.longest, bounds(segment)[1])))
            stage = s.SortStage(rows, length, segment, count, kept, most, tuple(columns))
            self.out.add(stage, buffers=1 if most > self.longest else None)

    def _room(self, count: Expr, loads_positions: bool = False) -> int:
        """The longest segment, for a sort that has all of UB and a single buffer. Merges make no more than 8192."""
        sources = [column.source for column in self.columns]
        if not self.out.has_ub_to_itself or len(list(filter(None, sources))) > 1:
            return self.longest
        loaded = sum(source.dtype.itemsize if source else int32.itemsize * loads_positions for source in sources)
        between_passes = int32.itemsize * (bounds(count)[1] > self.longest)  # The order of them all.
        items = (self.out.target.memory(Space.UB).size - _SPARE_BYTES) // (_PAIRS_BYTES + loaded + between_passes)
        return min(2 * self.longest, items // LONGEST_RUN * LONGEST_RUN)

    def _with(self, sources: Table | None, results: Table | None) -> list[s.SortColumn]:
        """The columns, from and to other places than their own."""
        return [
            replace(
                each, source=sources[at] if sources else each.source, result=results[at] if results else each.result
            )
            for at, each in enumerate(self.columns)
        ]

    def _table(self, most: Dims, pitch: Expr) -> Table:
        dtypes = (column.source.dtype if column.source else int32 for column in self.columns)
        return [self.out.temporary(dtype, most, (pitch, 1)) for dtype in dtypes]

    def _most_length(self) -> Expr:
        most = self.out.largest(self.length)
        assert most is not None  # Or the keys would have had no place.
        return most

    # The first few

    def _first(self, count: Expr) -> None:
        room, length = self._room(count), self.length
        at_once = partial(self._add, self.columns, self.rows, length, length, count, count, room)
        self.out.branch(self._needs_heats(length, count, room), lambda: self._tournament(count), at_once)

    def _needs_heats(self, length: Expr, count: Expr, room: int) -> Expr:
        """Whether rows of that length do not fit, or idle cores would save more than their launch takes."""
        if room == self.longest:
            return less(room, length)
        target, rows = self.out.target, maximum(1, self.rows)
        parts = maximum(1, minimum(target.vector_cores // rows, length // maximum(_LEAST_SEGMENT, 4 * count)))
        saved = SORT_CYCLES * (length - length // parts - (parts + 1) * count)
        launch, each = (round(us * target.clock_mhz) for us in (target.rates.launch_us, target.rates.dispatch_us))
        pays = all_of(less(self.longest, length), less(launch + each * rows * parts, saved))
        return any_of(less(room, length), pays)

    def _tournament(self, count: Expr) -> None:
        """Winners stay in the order of their segments, so the rounds are as stable as one sort."""
        out, rows = self.out, self.rows
        first, later = (
            self._room(count, loads) if self._repays_waiting(count) else self.longest for loads in (False, True)
        )
        segment, pitch = self._heats(self.length, count, first)
        most, most_count = self._most_length(), out.largest(count)
        if most_count is not None:
            most = pitch if isinstance(pitch, int) else minimum(most, ceil_div(most, _LEAST_SEGMENT) * most_count)
        table = self._table((1 if less_equal(pitch, self.longest) == 1 else 2, rows, most), pitch)

        def half(which: Expr) -> Table:
            return [replace(access, offset=which * rows * pitch) for access in table]

        def play(length: Expr, which: Expr) -> tuple[Expr, Expr]:
            segment, winners = self._heats(length, count, later)
            self._add(self._with(half(which), half((which + 1) % 2)), rows, length, segment, count, winners, later)
            return winners, (which + 1) % 2

        self._add(self._with(None, half(0)), rows, self.length, segment, count, pitch, first)
        finalists, which = out.repeat((pitch, 0), lambda length, _: self._needs_heats(length, count, later), play)
        self._add(self._with(half(which), None), rows, finalists, finalists, count, count, later)

    def _repays_waiting(self, count: Expr) -> bool:
        """Segments twice as long have half the winners to pick and sort again, but no load overlaps their sorting."""
        loading = (
            sum(each.source.dtype.itemsize for each in self.columns if each.source) / self.out.target.rates.miss_rate
        )
        return SORT_CYCLES * bounds(count)[1] / self.longest > loading

    def _heats(self, length: Expr, count: Expr, room: int) -> tuple[Expr, Expr]:
        """A segment's length, and how many win in all. Idle cores get segments, while one more round can finish."""
        out, cores, rows = self.out, self.out.target.vector_cores, maximum(1, self.rows)
        in_one_wave = minimum(ceil_div(length, self.longest), cores // rows) if room > self.longest else 1
        fewest = out.let("fewest", maximum(1, ceil_div(length, room), in_one_wave), 1)
        filling = minimum(ceil_div(rows * fewest, cores) * cores // rows, self.longest // maximum(1, count))
        even = ceil_div(length, maximum(fewest, filling) * _LINE) * _LINE
        segment = out.let("segment", minimum(room, maximum(_LEAST_SEGMENT, 4 * count, even)), 1)
        return segment, out.let("winners", length // segment * count + minimum(length % segment, count))

    # All of them

    def _columnsort(self) -> None:
        """To merge f runs, deal their items out to f columns in turn, sort each, and interleave the columns again.

        Each run gave any two columns the same number of items below a value, to within one. So all that is out of order
        around that value lies within f * f places, and sorting blocks of twice that, shifted by half and then not,
        settles it. A column that is too long to sort is itself f runs, to be merged in the same way.

        Dealing loses the order of ties, so positions are the last key.
        """
        out, rows, length = self.out, self.rows, self.length
        mergings = list(_mergings(self.longest, min(_MOST_ITEMS, bounds(length)[1])))

        def chosen(values: list[int], has_passed: Callable[[_Merging, _Merging], Expr]) -> Expr:
            steps = zip(pairwise(mergings), pairwise(values), strict=True)
            return values[0] + sum((b - a) * has_passed(*pair) for pair, (a, b) in steps if a != b)

        def is_due(last: _Merging, merging: _Merging) -> Expr:
            if merging.past_if_idle == merging.past:
                return less(merging.past, length)
            is_idle = less(rows * last.runs, out.target.vector_cores)
            return any_of(less(merging.past, length), all_of(is_idle, less(merging.past_if_idle, length)))

        fan_in = out.let("fan_in", chosen([each.fan_in for each in mergings], is_due), 2)
        runs = out.let("runs", chosen([each.runs for each in mergings], is_due), 2)
        least = maximum(ceil_div(length, runs), 2 * fan_in * fan_in)
        run = out.let("run", minimum(self.longest, ceil_div(least, 2 * fan_in) * 2 * fan_in), 8)
        padded, most = out.let("padded", run * runs, 1), self._most_length()
        if not isinstance(padded, int):
            paddings = np.maximum.accumulate([each.padding for each in mergings]).tolist()
            most = (most + chosen(paddings, lambda _, each: less(each.past_if_idle, most))) * less(self.longest, most)
        self._merge_all(fan_in, run, padded, padded if isinstance(padded, int) else most)

    def _merge_all(self, fan_in: Expr, run: Expr, padded: Expr, most: Expr) -> None:
        out, rows, length = self.out, self.rows, self.length
        if self.columns[-1].source:
            self.columns += (s.SortColumn(None, None),)
        dealt, ordered = (self._table((rows, most), padded) for _ in range(2))
        out.branch(less(length, padded), lambda: self._pad(ordered, padded))
        self._add(self._with(None, ordered), rows, length, run, run, length)
        positions = replace(self.columns[-1], direction=s.Direction.RISING, bits=self._position_bits)
        self.columns = (*self.columns[:-1], positions)

        def sort_blocks() -> None:
            self._add(self._with(dealt, ordered), rows, padded, run, run, padded)

        def interleave(span: Expr, column: Expr) -> tuple[Expr, Expr]:
            sort_blocks()
            self._transpose(ordered, dealt, rows * padded // maximum(1, span), fan_in, span // fan_in)
            column = out.let("column", column * fan_in, 1)
            shifted = [replace(access, offset=run // 2, strides=(column, 1)) for access in dealt]
            self._add(self._with(shifted, shifted), rows * padded // column, column - run, run, run, column - run)
            return span, column

        def merge(merged: Expr) -> tuple[Expr]:
            span = out.let("span", merged * fan_in, 1)
            self._transpose(ordered, dealt, rows * padded // span, run, span // run)
            out.repeat((span, run), lambda span, column: less(column, span), interleave)
            out.branch(less(span, padded), sort_blocks)
            return (span,)

        out.repeat((run,), lambda merged: less(merged, padded), merge)
        self._add(self._with(dealt, None), rows, padded, run, run, self.count)

    @property
    def _position_bits(self) -> int:
        return int(min(_MOST_ITEMS, bounds(self.length)[1])).bit_length()

    def _pad(self, table: Table, padded: Expr) -> None:
        """With items that come after all others."""
        for column, access in zip(self.columns, table, strict=True):
            is_rising, dtype = column.direction is s.Direction.RISING, access.dtype
            if column.source is None:
                last: float = (1 << self._position_bits) - 1
            elif dtype.is_float:
                last = math.nan if is_rising else -math.inf
            else:
                last = int(np.iinfo(dtype.numpy).max if is_rising else np.iinfo(dtype.numpy).min)
            extents = self.rows, maximum(0, padded - self.length)
            self._copy(extents, s.Literal(last, dtype), replace(access, offset=self.length))

    def _transpose(self, sources: Table, results: Table, matrices: Expr, height: Expr, width: Expr) -> None:
        for source, result in zip(sources, results, strict=True):
            term = s.Load(replace(source, strides=(height * width, width, 1)))
            self._copy((matrices, height, width), term, replace(result, strides=(height * width, 1, height)))

    def _copy(self, extents: Dims, term: s.Term, result: s.Access) -> None:
        if 0 not in extents:
            store = s.Store(result, 0, self.out.location)
            self.out.add(s.VectorStage(extents, frozenset(), (term,), (store,)).squeezed())
