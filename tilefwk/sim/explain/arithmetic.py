"""The time of a launch that is bound by work on chip: what its units compute, and what they lose on small operands."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from tilefwk.dtypes import float32
from tilefwk.ir.remarks import Topic
from tilefwk.sim.explain.budget import Finding, TimeBudget, unit_of
from tilefwk.sim.explain.traffic import name_of
from tilefwk.sim.explain.words import counted, sentence, shape
from tilefwk.sim.timing.records import Activity
from tilefwk.target import BLOCK_BYTES, FRACTAL_ROWS, REPEAT_BYTES, Pipe

_SMALL_TILE = 32 * REPEAT_BYTES  # Below this, an instruction's start-up is about as long as its repeats.
_NAMED = 3


def arithmetic_findings(budget: TimeBudget) -> Iterator[Finding]:
    own = [each for each in budget.activities if unit_of(each) == budget.bound]
    if budget.bound.name == Pipe.S.name:
        yield from _scalar(budget, own)
    elif own := [each for each in own if not each.traffic]:
        yield _overheads(budget, own)
        if computing := [each for each in own if each.operations]:
            yield (_products if budget.bound.name == Pipe.M.name else _vector_work)(budget, computing)
        if moving := [each for each in own if not each.operations]:
            yield _moves(budget, moving)


def _on_costliest_line(activities: Sequence[Activity], cost: Callable[[Activity], float]) -> Activity:
    lines: dict[object, list[Activity]] = defaultdict(list)
    for each in activities:
        lines[each.location and each.location.path].append(each)
    return max(max(lines.values(), key=lambda line: sum(map(cost, line))), key=cost)


def _remedied(budget: TimeBudget, cause: str, remedy: str, *topics: Topic) -> tuple[str, str]:
    """With what the passes say on the first of `topics` that they speak of."""
    if why := next((each for topic in topics for each in budget.remarks(topic)), None):
        return f"{cause} {sentence(budget.says(why))}", sentence(why.reason.remedy)
    return cause, sentence(remedy)


def _overheads(budget: TimeBudget, activities: list[Activity]) -> Finding:
    worst = _on_costliest_line(activities, lambda each: each.busy_us - each.least_us)
    usual, time = worst.usual, budget.charged(sum(each.busy_us - each.least_us for each in activities))
    cause = (
        f"Each `{worst.name}` of {shape(usual)} runs at {worst.least_us / (worst.busy_us or 1):.0%} of the unit's peak"
    )
    lanes = REPEAT_BYTES // usual.dtype.itemsize
    if worst.pipe is Pipe.M and min(usual.rows, usual.cols) < FRACTAL_ROWS:
        title, why = "thin products", f"the cube pads each side to {FRACTAL_ROWS}"
        remedy = f"multiply at least {FRACTAL_ROWS} rows and columns at a time"
    elif worst.pipe is Pipe.V and usual.rows > 1 and max(each.usual.cols for each in activities) < lanes:
        title, why = "short rows", f"each row takes a whole repeat of {lanes} elements"
        remedy = f"put an axis of {lanes} elements or more last"
    elif worst.pipe is not Pipe.V or max(each.usual.nbytes for each in activities) < _SMALL_TILE:
        title, why, remedy = "small tiles", "each instruction has a start-up", "work on more at a time"
    else:
        title = "vector overheads"
        why = "it pays to start, for each row or strip, and where operands meet in UB's banks"
        remedy = "use fewer such ops; reductions along rows, selects and casts pay most"
    topics = Topic.TILES, *[Topic.WIDTH] * (usual.cols < BLOCK_BYTES), Topic.ARITHMETIC
    found = _remedied(budget, f"{cause}, since {why}.", remedy, *topics)
    return Finding(title, time, worst.location, *found)


def _products(budget: TimeBudget, activities: list[Activity]) -> Finding:
    worst = _on_costliest_line(activities, lambda each: each.least_us)
    dtype, operations = worst.usual.dtype, sum(each.operations for each in activities)
    cause = f"The cube does {operations / 1e9:.3g} billion operations on {dtype}"
    if dtype is float32:
        slowness = 2 * budget.target.rates.float32_cube_cycles  # Its fractals are half as deep too.
        cause += f", which take {slowness:g} times as long as on 16 bits"
        remedy = "Cast the operands to float16 or bfloat16 if that is precise enough. The sums stay in float32."
    else:
        remedy = f"This is the work itself. To do less takes {'int8, or ' * (dtype.itemsize > 1)}fewer products."
    time = budget.charged(sum(each.least_us for each in activities))
    return Finding("cube arithmetic", time, worst.location, f"{cause}.", remedy)


def _vector_work(budget: TimeBudget, activities: list[Activity]) -> Finding:
    worst, total = _on_costliest_line(activities, lambda each: each.least_us), sum(each.least_us for each in activities)
    names: dict[str, float] = defaultdict(float)
    for each in activities:
        names[each.name] += each.least_us / (total or 1)
    longest = sorted(names, key=names.__getitem__, reverse=True)[:_NAMED]
    cause = f"It has {counted(len(activities), 'vector instruction')}: "
    cause += ", ".join(f"{name} takes {names[name]:.0%}" for name in longest) + " of their time."
    remedy = "use fewer or cheaper ops, and work out beforehand what does not change from row to row"
    found = _remedied(budget, cause, remedy, Topic.ARITHMETIC)
    return Finding("vector arithmetic", budget.charged(total), worst.location, *found)


def _moves(budget: TimeBudget, activities: list[Activity]) -> Finding:
    worst = _on_costliest_line(activities, lambda each: each.least_us)
    cause = f"Each `{worst.name}` of {shape(worst.usual)}"
    time = budget.charged(sum(each.least_us for each in activities))
    if worst.pipe is Pipe.V:
        remedy = "lay out the operands alike, so that nothing is transposed or picked apart"
        found = _remedied(budget, f"{cause} only rearranges elements.", remedy, Topic.ROWS)
        return Finding("moves on chip", time, worst.location, *found)
    cause += " takes longer than the product that it serves, which has too few rows or columns to use it often."
    remedy = "multiply more rows and columns at a time"
    return Finding("feeding the cube", time, worst.location, *_remedied(budget, cause, remedy, Topic.TILES))


def _scalar(budget: TimeBudget, reads: list[Activity]) -> Iterator[Finding]:
    core = budget.bound.core
    assert core
    if reads:
        worst = max(reads, key=lambda each: each.busy_us)
        assert worst.traffic
        cause = f"It reads {counted(worst.times, 'scalar')} of {name_of(budget, worst.traffic.buffer)}."
        cause += " A core issues nothing until each is back."
        found = _remedied(budget, cause, "read fewer scalars, and do more for each", Topic.ROWS)
        yield Finding("scalar reads", budget.charged(sum(each.busy_us for each in reads)), worst.location, *found)
    issued = [each for each in budget.activities if each.core is core and each.pipe is not Pipe.S]
    cause = f"It works out the addresses for {counted(sum(each.times for each in issued), 'instruction')}"
    where = budget.launch.location
    if issued:
        usual = _on_costliest_line(issued, lambda each: each.times)
        where, cause = usual.location, f"{cause}, such as `{usual.name}` of {shape(usual.usual)}"
    found = _remedied(
        budget, f"{cause}.", "work on more at a time", Topic.TILES, Topic.SCALARS, Topic.WIDTH, Topic.ROWS
    )
    yield Finding("scalar unit", budget.charged(budget.launch.scalar_us[core]), where, *found)
