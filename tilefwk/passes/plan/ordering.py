"""Size the tiles of sorts and scans."""

from __future__ import annotations

import math

from tilefwk.dtypes import int32
from tilefwk.ir.schedule import Lanes, ScanStage, SortStage
from tilefwk.ir.schedule.ordering_plans import LONGEST_RUN, SORT_CYCLES, SORTED_RUN, ScanPlan, SortPlan, pieces_of
from tilefwk.passes.plan.budget import Budget
from tilefwk.passes.plan.cores import cores_worth
from tilefwk.symbolic import Expr, align_up, bounds, ceil_div, maximum, minimum, product
from tilefwk.target import L2_LINE_BYTES, REPEAT_BYTES, VECTORS_PER_CUBE, Target, block_elements

_SORT_BYTES = 24  # For an item, beside its columns: two copies of its pair, and its key on the way there.
_MOST_SORTED = 4096
_MOST_ROWS = 128
_SCAN_BYTES = 16  # For a word, in the tiles between a load and a store.
_SIDE = 16  # Of the squares that are transposed.
_WIDEST_STRIP = 128
_AROUND_A_SCAN = 10  # Passes over a tile that convert and transpose it.
_STARTUP = 30  # Of a vector instruction.
_LONG_SCAN = 1 << 16


def _cores(cycles: Expr, budget: Budget) -> Expr:
    if budget.in_block:
        return VECTORS_PER_CUBE if budget.is_mixed else 1
    return cores_worth(cycles, budget.target)


def _power_of_two_below(number: int) -> int:
    return 1 << (max(1, number).bit_length() - 1)


def plan_sort(stage: SortStage, budget: Budget) -> SortPlan:
    """A segment has to fit whole, so a smaller budget gives fewer rows, and then smaller stores."""
    share = min(1, bounds(stage.count)[1] / stage.longest)
    loaded, stored = (sum(access.dtype.itemsize for access in each) for each in (stage.reads, stage.writes))
    items = min(_MOST_SORTED, int(budget.ub_bytes / (_SORT_BYTES + budget.copies * (loaded + share * stored))))
    pitch = max(SORTED_RUN, _power_of_two_below(2 * stage.longest - 1))
    segments = pieces_of(stage.kept, stage.count)
    cores = _cores(SORT_CYCLES * stage.rows * maximum(SORTED_RUN, stage.length), budget)
    rows = int(max(1, min(items // pitch, _MOST_ROWS, bounds(stage.rows)[1])))
    if rows == 1:
        # Merges read whole runs. Where UB is nearly full, every tile has room for those, to fit where another was.
        cols = align_up(stage.longest, LONGEST_RUN if stage.longest > _MOST_SORTED else SORTED_RUN)
        return SortPlan(stage, 1, cols, 1, max(SORTED_RUN, _power_of_two_below(items // 2)), cores)
    sharing = maximum(1, cores // maximum(1, segments))
    waves = maximum(1, ceil_div(stage.rows, sharing * rows))
    step = minimum(rows, maximum(1, ceil_div(stage.rows, sharing * waves)))
    return SortPlan(stage, int(bounds(step)[1]), pitch, step, pitch, cores)


def plan_scan(stage: ScanStage, budget: Budget) -> ScanPlan:
    outer, length, inner = stage.extents
    moved = stage.source.dtype.itemsize + (stage.result.dtype.itemsize if stage.result else 0)
    items = budget.ub_bytes // (_SCAN_BYTES * stage.words + budget.copies * moved)
    cores = _cores(product(stage.extents) * stage.words**3, budget)
    longest = min(bounds(length)[1], bounds(stage.segment)[1])
    unit = max(block_elements(access.dtype) for access in (*stage.reads, *stage.writes))  # For a row of a tile.
    if stage.lanes is Lanes.COLUMNS:
        width = align_up(
            int(max(1, min(bounds(inner)[1], _WIDEST_STRIP, items // 8))), max(unit, block_elements(int32))
        )
        return ScanPlan(stage, _even_depth(longest, items // width, 1), width, cores)
    if stage.lanes is Lanes.PARTS:
        return ScanPlan(stage, _even_depth(longest / _SIDE, items // _SIDE, _SIDE), _SIDE, cores)
    widths = range(_SIDE, min(_MOST_ROWS, max(_SIDE, items // max(unit, _SIDE))) + 1, _SIDE)
    plans = [ScanPlan(stage, _even_depth(longest, items // width, max(unit, _SIDE)), width, cores) for width in widths]
    rows = bounds(ceil_div(outer, cores))[1]  # For each core.
    if math.isinf(rows):  # They may be few, so only lanes that cost no depth are added.
        return [plan for plan in plans if plan.depth == plans[0].depth][-1]
    return min(plans, key=lambda plan: _scan_cycles(plan, int(rows), min(longest, _LONG_SCAN), budget.target))


def _scan_cycles(plan: ScanPlan, rows: int, length: float, target: Target) -> float:
    """For one core. More lanes make tiles shallower, so they take fewer doublings, but their transfers are shorter."""
    stage, tiles = plan.stage, math.ceil(rows / plan.width) * math.ceil(length / plan.depth)
    steps = 2 * (plan.depth - 1).bit_length() * stage.words + _AROUND_A_SCAN * stage.words**2
    computing = steps * (plan.depth * plan.width * int32.itemsize / REPEAT_BYTES + _STARTUP)
    run = max(L2_LINE_BYTES // 4, plan.depth * max(access.dtype.itemsize for access in (*stage.reads, *stage.writes)))
    return tiles * max(computing, plan.width * (target.rates.row_cycles + 2 * run / target.rates.miss_rate))


def _even_depth(longest: float, most: int, unit: int) -> int:
    """Each doubling of a tile's depth costs one more step, so it is best at a power of two, or shared out evenly."""
    most = max(unit, _power_of_two_below(most))
    if longest > 64 * most:
        return most
    tiles = max(1, -(-longest // most))
    return align_up(int(max(1, -(-longest // tiles))), unit)
