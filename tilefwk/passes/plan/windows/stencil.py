"""Choose a stencil's tiles: which axes they span, which way up, and their shape, by what a core would spend on each.

Wide images lie in tiles as they do in memory, and share loads down their rows. Narrow ones would leave most of each
instruction idle, so they go across the channels instead.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import permutations
from typing import NamedTuple

from tilefwk.ir.common import Dims
from tilefwk.ir.schedule import Access, Primitive, VectorStage, args_of
from tilefwk.ir.schedule.patches import Course, HaloPatch, StencilPlan, Traffic, traffic_of, widenings
from tilefwk.ir.schedule.plans import Orientation, VectorPlan
from tilefwk.passes.plan.budget import Budget
from tilefwk.passes.plan.vector import MAX_ROWS, collapse
from tilefwk.passes.plan.windows import Effort
from tilefwk.passes.select.stages import select_stage
from tilefwk.passes.sync.pipeline import DEFAULT_COPIES
from tilefwk.symbolic import Facts, align_up, bounds
from tilefwk.target import (
    BLOCK_BYTES,
    FRACTAL_ROWS,
    L2_LINE_BYTES,
    REPEAT_BYTES,
    VECTORS_PER_CUBE,
    Space,
    Target,
    block_elements,
)
from tilefwk.target.isa.record import Traversal

_TYPICAL_ELEMENTS = 1 << 22  # Sizes that are not known yet are taken to share these evenly.
_LONGEST_RUN = 2032  # A transpose has at most 255 repeats.
_STARTUP = 40  # Of a vector instruction, on average.
_SPREAD_ROW = 14
_ROW_BY_ROW = ("compare", "select")


def plan_stencil(stage: VectorStage, facts: Facts, budget: Budget) -> StencilPlan:
    cores = (VECTORS_PER_CUBE if budget.is_mixed else 1) if budget.in_block else int(bounds(stage.cores)[1])
    way, rows, cols, _, _ = _best_tiles(stage, cores, budget)
    stage, row, col = way.axes.stage, way.axes.row, way.axes.col
    steps = tuple({row: rows, col: cols}.get(axis, 1) for axis in range(len(stage.extents)))
    return StencilPlan(stage, VectorPlan(stage, row, col, rows, cols, steps, False, picks=False), way.reloads)


@lru_cache(256)
def stencil_effort(stage: VectorStage, target: Target, cores: int) -> Effort:
    budget = Budget(target, False, False, 0, DEFAULT_COPIES, target.memory(Space.UB).size, 0)
    way, rows, cols, cycles, _ = _best_tiles(select_stage(stage, target.arch), cores, budget)
    return Effort(cycles, way.turns(rows, cols, cores) * way.spent(rows, cols, cores).moved)


def _best_tiles(stage: VectorStage, cores: int, budget: Budget) -> _TileChoice:
    stage = collapse(stage, stage.tiling.vec is not None)
    options = [
        _TileChoice(way, rows, cols, *way.cost(rows, cols, cores))
        for way in _ways(stage, _typical(stage.extents), budget)
        for rows, cols in way.shapes(cores)
    ]
    # If nothing seems to fit, allocation has the last word on the smallest.
    return min(options, key=lambda each: (max(each.ub_bytes, budget.ub_bytes), each.cycles))


class _TileChoice(NamedTuple):
    way: _Way
    rows: int
    cols: int
    cycles: float
    ub_bytes: int


def _typical(extents: Dims) -> list[int]:
    unknown = [extent for extent in extents if math.isinf(bounds(extent)[1])]
    known = math.prod(max(1, int(bounds(extent)[1])) for extent in extents if extent not in unknown)
    share = 2 ** max(3, int(math.log2(_TYPICAL_ELEMENTS / known) / max(1, len(unknown))))
    return [share if extent in unknown else max(1, int(bounds(extent)[1])) for extent in extents]


def _ways(stage: VectorStage, sizes: list[int], budget: Budget) -> list[_Way]:
    axes = range(len(sizes))
    pairs: list[tuple[int | None, int | None]] = [*permutations(reversed(axes), 2), *((None, axis) for axis in axes)]
    found = []
    for row, col in pairs or [(None, None)]:
        oriented, seen = Orientation(stage, row, col), list[Traffic]()
        for reloads in (False, True):
            if (traffic := traffic_of(oriented, reloads)) and traffic not in seen:
                seen.append(traffic)
                found.append(_Way(oriented, reloads, traffic, sizes, budget))
    return found


class _Spent:
    """On one tile: the cycles of each pipe, and bytes of UB."""

    def __init__(self, target: Target) -> None:
        self.transposing = target.arch.instructions.named("transpose")[0].cost
        self.loading = self.computing = self.storing = self.issuing = self.moved = 0.0
        self.passing = self.kept = 0  # In rings, and to the end of the tile.
        self.outgoing = self.largest_sheet = self.scratch = 0  # The largest of those that take turns.

    def instruction(self, rows: int, cols: int, itemsize: int, by_rows: bool = False, has_gaps: bool = False) -> None:
        strips = -(-cols * itemsize // REPEAT_BYTES)
        is_flat = cols % FRACTAL_ROWS == 0 and not (by_rows or has_gaps)
        self.computing += _STARTUP + rows * (cols * itemsize / REPEAT_BYTES if is_flat else strips)
        self.issuing += 9 * (rows if by_rows else 2)

    def transpose(self, rows: int, cols: int, itemsize: int, has_gaps: bool = False) -> int:
        """Into that shape. Gives its bytes."""
        length = align_up(cols, FRACTAL_ROWS) * itemsize / REPEAT_BYTES
        cost, lines, repeats = self.transposing, rows, math.ceil(length) if has_gaps else length
        if cost.traversal is Traversal.TRANSPOSING:  # Whole registers, along the longer side.
            lines, repeats = min(rows, cols), math.ceil(max(rows, cols) * itemsize / REPEAT_BYTES)
        self.computing += cost.startup + lines * (cost.per_row + cost.per_repeat * repeats)
        return int(rows * length * REPEAT_BYTES)


class _Way:
    """One choice of a tile's axes, and of how to serve the taps."""

    def __init__(self, axes: Orientation, reloads: bool, traffic: Traffic, sizes: list[int], budget: Budget) -> None:
        self.axes, self.reloads, self.traffic, self.sizes, self.budget = axes, reloads, traffic, sizes, budget
        self.height, self.width = (1 if axis is None else sizes[axis] for axis in (axes.row, axes.col))
        stage, spanned = axes.stage, {axes.row, axes.col} - {None}
        self.widened, varying = widenings(stage), stage.varying
        given = {self.widened.get(tap.term) for patch in traffic.patches for tap in patch.taps}
        work = {k: term for k, term in enumerate(stage.terms) if isinstance(term, Primitive) and k not in given}
        full = {k: term for k, term in work.items() if spanned <= varying[k] and term.name != "bitcast"}
        self.small = len(work) - len(full)
        self.work: Counter[tuple[int, bool, bool]] = Counter()  # By width, and whether row by row or a conversion.
        for term in full.values():
            with_a_row = len(spanned) > 1 and any(varying[arg] & spanned == {axes.col} for arg in term.args)
            kind = (
                4 if term.name == "convert" else term.dtype.itemsize,
                with_a_row or term.name in _ROW_BY_ROW,
                term.name == "convert",
            )
            self.work[kind] += 1
        self.fills_rows = traffic.fills_rows(axes)
        self.live = _most_alive(stage, full)

    def shapes(self, cores: int) -> Iterator[tuple[int, int]]:
        """For each of a few widths, the tallest tile that fits, and some that are not so tall."""
        unit = max(self.axes.lanes, FRACTAL_ROWS)
        if tiles := self.axes.stage.tiling.vec:
            yield tiles[0] if self.axes.row is not None else 1, align_up(tiles[1], unit)
            return
        even = (align_up(-(-self.width // pieces), unit) for pieces in (1, 2, 3, 4))
        for cols in sorted({*even, *(unit << power for power in range(8) if unit << power < self.width)}):
            low, high = 1, min(self.height, MAX_ROWS)
            while low < high:
                middle = (low + high + 1) // 2
                fits = self.cost(middle, cols, cores)[1] <= self.budget.ub_bytes
                low, high = (middle, high) if fits else (low, middle - 1)
            fewest = -(-self.height // low)
            yield from ((-(-self.height // pieces), cols) for pieces in {fewest, fewest + 1, 2 * fewest, 4 * fewest})
            yield low, cols

    def cost(self, rows: int, cols: int, cores: int) -> tuple[float, int]:
        """The cycles of the busiest core, and the bytes of UB."""
        spent, rates = self.spent(rows, cols, cores), self.budget.target.rates
        pipes = spent.loading, spent.computing + self.small * _STARTUP, spent.storing, spent.issuing + rates.l2_latency
        # The other pipes never quite keep out of the way of the busiest.
        cycles = self.turns(rows, cols, cores) * (0.9 * max(pipes) + 0.1 * sum(pipes)) + sum(pipes) - max(pipes)
        working = max(spent.scratch, spent.largest_sheet + self.live * rows * cols)
        return cycles, self.budget.copies * (spent.passing + spent.outgoing) + spent.kept + working

    def turns(self, rows: int, cols: int, cores: int) -> int:
        """How many tiles the busiest core takes."""
        tiles = math.prod(self.sizes) // (self.height * self.width) * -(-self.height // rows) * -(-self.width // cols)
        return -(-tiles // cores)

    def spent(self, rows: int, cols: int, cores: int) -> _Spent:
        spent = _Spent(self.budget.target)
        valid = {self.axes.row: min(rows, self.height), self.axes.col: min(cols, self.width), None: 1}
        computed = valid | {self.axes.col: cols} if self.fills_rows else valid
        for patch in self.traffic.patches:
            self._patch(spent, patch, computed)
        for weave in self.traffic.weaves:
            self._weave(spent, weave.course, weave.stores[0].access, valid)
        for access in self.traffic.others:
            self._other(spent, access, valid)
        # If the tiles of a row divide the cores, some core gets only those at its ragged end.
        is_ragged = not self.fills_rows and self.width % cols > 0 and cores % -(-self.width // cols) == 0
        for (itemsize, by_rows, converts), count in self.work.items():
            one = _Spent(self.budget.target)
            one.instruction(
                valid[self.axes.row], computed[self.axes.col], itemsize, by_rows or (converts and is_ragged)
            )
            spent.computing, spent.issuing = (
                spent.computing + count * one.computing,
                spent.issuing + count * one.issuing,
            )
        return spent

    def _moving(self, spent: _Spent, access: Access, lines: int, length: int, rate: float) -> float:
        rates, size = self.budget.target.rates, length * access.dtype.itemsize
        moved = size if size % L2_LINE_BYTES == 0 else max(size + L2_LINE_BYTES // 4, L2_LINE_BYTES // 4)
        spent.moved += lines * moved
        return max(rates.transfer_cycles, lines * (rates.row_cycles + moved / rate))

    def _storing(self, spent: _Spent, access: Access, lines: int, length: int, whole: int) -> None:
        """Runs of `whole` elements are cut into those of `length`. Perhaps only the last ends inside a block."""
        rates, block = self.budget.target.rates, block_elements(access.dtype)
        ragged = 1 if length % block else (whole % block != 0) / math.ceil(whole / length)
        merging = ragged * (rates.ragged_store_cycles - rates.row_cycles)
        spent.storing += self._moving(spent, access, lines, length, rates.ub_drain_rate) + lines * merging

    def _patch(self, spent: _Spent, patch: HaloPatch, valid: dict[int | None, int]) -> None:
        course, itemsize = patch.course, patch.access.dtype.itemsize
        lines, length = (int(bounds(n)[1]) for n in patch.extents(valid[course.line], valid[course.run]))
        spent.loading += self._moving(spent, patch.access, lines, length, self.budget.target.rates.ub_fill_rate)
        if course.line is None and course.run is None:
            spent.computing += 2 * _STARTUP + _SPREAD_ROW * length
            spent.kept += 4 * length * align_up(valid[self.axes.row], FRACTAL_ROWS)
            return
        is_padded = patch.is_padded_along(course.run)
        height = align_up(lines, FRACTAL_ROWS) if patch.is_transposed or is_padded else lines
        spent.passing += height * align_up(length, FRACTAL_ROWS) * itemsize
        transposed = 0
        if patch.is_transposed:
            transposed = spent.transpose(length, lines, itemsize)
        elif is_padded:  # Only the tiles at the edges go there and back.
            assert course.run is not None
            before, share = spent.computing, min(1, 1.5 * valid[course.run] / self.sizes[course.run])
            transposed = spent.transpose(length, lines, itemsize)
            spent.computing += (2 * share - 1) * (spent.computing - before)
        if transposed and length > _LONGEST_RUN:
            spent.kept += self.budget.ub_bytes
        sheet = 0
        for taps in patch.sheets.values():
            rows, cols = (
                (valid[course.run], valid[course.line]) if course.turned else (valid[course.line], valid[course.run])
            )
            rows, size = rows + max(row for _, row in taps), 0
            if course.turned and course.step > 1:
                spent.instruction(rows, cols, itemsize, has_gaps=True)
                size = itemsize
            elif patch.is_transposed and not course.turned:
                spent.transpose(rows, cols, itemsize)
                size = itemsize
            if taps[0][0] in self.widened:
                spent.instruction(rows, cols, 4, by_rows=cols % FRACTAL_ROWS != 0)
                size = 4
            # A tap that starts part of a repeat into its sheet meets its result in the banks of UB.
            pitch = align_up(cols, FRACTAL_ROWS) * (size or itemsize)
            spent.computing += sum(row * pitch % REPEAT_BYTES != 0 for _, row in taps) * rows * pitch / REPEAT_BYTES
            sheet = max(sheet, size * rows * align_up(cols, FRACTAL_ROWS))
        spent.kept += transposed * (len(patch.sheets) > 1 or not sheet)
        spent.scratch = max(spent.scratch, 2 * transposed)
        spent.largest_sheet = max(spent.largest_sheet, sheet)

    def _weave(self, spent: _Spent, course: Course, access: Access, valid: dict[int | None, int]) -> None:
        lines, length, itemsize = valid[course.line], valid[course.run], access.dtype.itemsize
        for _ in range(course.step):
            if course.turned:
                spent.instruction(length, lines, itemsize, has_gaps=True)
            else:
                spent.transpose(length, lines, itemsize, has_gaps=True)
        size = spent.transpose(lines, length * course.step, itemsize)
        spent.outgoing, spent.scratch = max(spent.outgoing, size), max(spent.scratch, 3 * size)
        whole = 1 if course.run is None else self.sizes[course.run]
        self._storing(spent, access, lines, length * course.step, whole * course.step)

    def _other(self, spent: _Spent, access: Access, valid: dict[int | None, int]) -> None:
        (down, across), itemsize = self.axes.steps(access.strides), access.dtype.itemsize
        lines, length = valid[self.axes.row if down != 0 else None], valid[self.axes.col if across != 0 else None]
        whole = self.width
        if across != 1:
            lines, length, whole = length, lines, self.height
        if across not in (0, 1):
            spent.scratch = max(spent.scratch, 2 * spent.transpose(lines, length, itemsize))
        spent.passing += lines * align_up(length * itemsize, BLOCK_BYTES)
        if (down if across == 1 else across) == length == block_elements(access.dtype):  # A strip is one run.
            lines, length, whole = 1, lines * length, lines * length
        if access in self.axes.stage.writes:
            self._storing(spent, access, lines, length, whole)
        else:
            spent.loading += self._moving(spent, access, lines, length, self.budget.target.rates.ub_fill_rate)


def _most_alive(stage: VectorStage, full: dict[int, Primitive]) -> int:
    """The most bytes, for each element of a tile, that the values of `full` hold at once."""
    last_use = {arg: k for k, term in enumerate(stage.terms) for arg in args_of(term)}
    last_use |= {store.term: len(stage.terms) for store in stage.stores}
    alive, most = dict[int, int](), 0
    for position, term in full.items():
        alive = {k: size for k, size in alive.items() if last_use.get(k, 0) > position}
        alive[position] = term.dtype.itemsize
        most = max(most, sum(alive.values()))
    return most
