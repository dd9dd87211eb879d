"""The time in which nothing useful is done: cores that are starting, idle or waiting."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from tilefwk.ir.remarks import Reason, Remark, Topic
from tilefwk.sim.explain.budget import Finding, TimeBudget, unit_of
from tilefwk.sim.explain.traffic import name_of, why_in_gm
from tilefwk.sim.explain.words import counted, duration, innermost, sentence, shape
from tilefwk.symbolic import Expr
from tilefwk.target import Core, Pipe

_FEW_TILES = 4  # For each core. Nothing overlaps with its first load and its last store.


def lost_time(budget: TimeBudget, launches: int) -> Iterator[Finding]:
    """`launches` is how many like it the call has."""
    if loops := budget.remarks(Topic.HOST):
        yield _on_the_host(budget, loops[0], launches)
    else:
        yield from (_starting(budget, launches), _too_few_blocks(budget))
    yield from (_uneven(budget), _waiting(budget))


def _on_the_host(budget: TimeBudget, loop: Remark, launches: int) -> Finding:
    """It pays for a start on each trip, and one trip may be too little work for the chip."""
    start = budget.launch.overhead_us
    cause = f"Each trip is a launch, {launches:,} in all, and each takes {duration(start)} to start"
    cause += f" and keeps {budget.width} of {budget.most_blocks} cores busy." if budget.narrow_us else "."
    reasons = (each for each in budget.remarks(Topic.DEPENDENCE) if each.location == loop.location)
    if why := next(reasons, None):
        cause += f" The trips run in order because {budget.says(why)}."
    remedy = sentence((why or loop).reason.remedy)
    return Finding("loop on the host", start + budget.narrow_us, loop.location, cause, remedy)


def _starting(budget: TimeBudget, launches: int) -> Finding:
    launch = budget.launch
    cores = " and ".join(counted(budget.cores(core), f"{core.value} core") for core in budget.kinds)
    cause = f"Starting {cores} takes {duration(launch.overhead_us)}, however little work there is."
    remedy = "Give each launch more work, such as a larger batch."
    if launches > 1:
        remedy += " If a Python loop repeats this line on independent data, make that a tw.loop, or one op."
    passed = (traffic.buffer for _, traffic in budget.transfers if not traffic.writes)
    written = {traffic.buffer for _, traffic in budget.transfers if traffic.writes}
    for buffer in (name for name in passed if name not in written):
        if found := why_in_gm(budget, buffer):
            cause += f" It waits for {name_of(budget, buffer)}, which an earlier launch leaves in GM. {found[0]}"
            remedy = found[1] or remedy
            break
    return Finding("starting the launch", launch.overhead_us, launch.location, cause, remedy)


def _too_few_blocks(budget: TimeBudget) -> Finding:
    kind = Core.CUBE if Core.CUBE in budget.kinds else Core.VECTOR
    cause = f"It runs on {budget.width} of {budget.most_blocks} {kind.value} cores"
    found = Finding("idle cores", budget.narrow_us, budget.launch.location, cause, "")
    loops = budget.remarks(Topic.DEPENDENCE)
    if why := next(iter(_limits_on_sharing(budget)), None):
        cause += f": {budget.says(why)}."
        if loops:
            cause += f" The loop at {innermost(loops[0].location)} stays within a block: {budget.says(loops[0])}."
    elif why := next(iter(loops), None):
        cause += f". The trips of this loop run in order because {budget.says(why)}."
    else:
        return _as_planned(budget, found, "Give it more independent rows")
    return replace(found, location=why.location, cause=cause, remedy=sentence(why.reason.remedy))


def _uneven(budget: TimeBudget) -> Finding:
    cause = f"The average core of {budget.width} ends {duration(budget.uneven_us)} before the last"
    found = Finding("uneven work", budget.uneven_us, budget.launch.location, cause, "")
    if not (reasons := _limits_on_sharing(budget)):
        return _as_planned(budget, found, "Choose sizes that divide among the cores")
    cause += f", as its items of work are few or unequal: {budget.says(reasons[0])}."
    return replace(found, location=reasons[0].location, cause=cause, remedy=sentence(reasons[0].reason.remedy))


def _limits_on_sharing(budget: TimeBudget) -> list[Remark]:
    return budget.remarks(Topic.CORES) or budget.remarks(Topic.ROWS, "") or budget.remarks(Topic.TILES)


def _as_planned(budget: TimeBudget, found: Finding, remedy: str) -> Finding:
    if not budget.remarks(Topic.PLAN):
        return replace(found, cause=f"{found.cause}.", remedy="Cut the work into more pieces, of one size.")
    cause = f"{found.cause}. The planner's costs gave no faster way to cut up the work."
    return replace(found, cause=cause, remedy=f"{remedy}, or time the other candidates with the kernel's autotune.")


def _waiting(budget: TimeBudget) -> Finding:
    others = [each for each in budget.activities if unit_of(each) != budget.bound]
    cause = f"The busiest unit, {budget.bound}, is idle meanwhile."
    found = Finding("no overlap", budget.waiting_us, budget.launch.location, cause, "")
    if not others:
        return replace(found, remedy="Give each core more tiles.")
    other = max(others, key=lambda each: each.busy_us / budget.cores(each.core))
    what = f"`{other.name}`" + (f" of {name_of(budget, other.traffic.buffer)}" if other.traffic else "")
    cause += f" The longest work beside it is on {unit_of(other)}: the {what}."
    tiles, reasons = other.times / budget.cores(other.core), budget.remarks(Topic.ROWS, "")
    if tiles > 1 and (reasons := reasons or budget.remarks(Topic.OVERLAP)):
        where, why, remedy = reasons[0].location, budget.says(reasons[0]), reasons[0].reason.remedy
    elif other.pipe is Pipe.S:
        where, why = other.location, "a core issues nothing until a scalar read is back"
        remedy = "read fewer scalars, and do more for each"
    elif (tiles := min(tiles, _pieces_of_work(budget))) <= _FEW_TILES:
        found = replace(found, title="filling and draining")
        where, remedy = found.location, "give each launch more work, such as a larger batch"
        why = f"a core has only {counted(max(1, tiles), 'piece')} of work, and nothing hides its start and its end"
    elif any(each.reason is Reason.SKEWED for each in budget.remarks(Topic.PLAN)):
        where, remedy = other.location, "do more in each trip, so that the cores hand over less often"
        why = "the two kinds of core work on different trips already, but their turns are unequal, and flags take time"
    elif reasons := budget.remarks(Topic.TILES) or budget.remarks(Topic.DEPENDENCE):
        where, remedy = reasons[0].location, reasons[0].reason.remedy
        why = f"each step waits out the latency of the one before: {budget.says(reasons[0])}"
    elif other.copies == 1:
        where, why = other.location, f"its tile of {shape(other.usual)} has one copy, which is filled and used in turn"
        remedy = "make the tile inside the loop, and small enough for two copies"
    else:
        where, why = other.location, "each step waits for the one before, on another pipe or another core"
        remedy = "do more in each step, so that there are fewer waits"
    return replace(found, location=where, cause=f"{cause} {sentence(why)}", remedy=sentence(remedy))


def _pieces_of_work(budget: TimeBudget) -> float:
    """How many pass through a block from end to end, if no loop of the author's runs within it."""
    plan = budget.remarks(Topic.PLAN)
    if budget.remarks(Topic.DEPENDENCE) or all(each.reason in (Reason.EXPLICIT, Reason.GRID) for each in plan):
        return math.inf
    for count in (each.values[0] for each in plan if each.reason is Reason.GRID):
        if isinstance(count, Expr) and isinstance(count := budget.sizes.known(count), int):
            return math.ceil(count / budget.width)
    return max(
        (each.times / budget.cores(each.core) for each, moved in budget.transfers if moved.writes), default=math.inf
    )
