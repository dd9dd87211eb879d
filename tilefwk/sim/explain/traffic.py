"""The time of a launch that is bound by transfers, by the buffer that they move and by why."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tilefwk.ir.remarks import Reason, Topic
from tilefwk.sim.explain.budget import HBM, L2, NOTABLE, Finding, TimeBudget, unit_of
from tilefwk.sim.explain.words import amount, counted, innermost, sentence
from tilefwk.sim.timing.records import Activity, Moved
from tilefwk.target import L2_LINE_BYTES, Core, Pipe

_OVERFETCH = 1.1  # Moving or reading this many times the bytes is worth a word.
_SHORT_ROW = L2_LINE_BYTES // 2
_SMALL_TRANSFER = 4096


def traffic_findings(budget: TimeBudget) -> Iterator[Finding]:
    by_buffer: dict[str, list[tuple[float, Activity, Moved]]] = defaultdict(list)
    for weight, activity, moved in _weighed(budget):
        by_buffer[moved.buffer].append((budget.charged(weight), activity, moved))
    for transfers in by_buffer.values():
        rest = sum(time for time, _, _ in transfers)
        _, activity, moved = max(transfers, key=lambda each: each[0])
        wasted = sum(time * _waste(budget, each, its) for time, each, its in transfers)
        wasted = _notable_part(budget, wasted, rest)
        if wasted and (found := _badly_shaped(budget, activity, moved, wasted)):
            yield found
            rest -= wasted
        yield from _why_moved(budget, activity, moved, rest)


def _notable_part(budget: TimeBudget, part_us: float, whole_us: float) -> float:
    """A part that is too small to be shown by itself takes the whole if it is most of it, and otherwise nothing."""
    return part_us if part_us >= NOTABLE * budget.launch.time_us else whole_us * (2 * part_us > whole_us)


def _weighed(budget: TimeBudget) -> list[tuple[float, Activity, Moved]]:
    """Each transfer, with the time that it takes of the busiest unit."""
    rates, transfers = budget.target.rates, list(budget.transfers)
    if budget.bound == L2:
        speeds = rates.l2_read_gbps, rates.l2_write_gbps
        return [(moved.in_pieces / speeds[moved.writes] / 1000, each, moved) for each, moved in transfers]
    if budget.bound == HBM:  # What is not fetching is writing back, which the writes have caused.
        reads = [
            (moved.fetched / rates.hbm_read_gbps / 1000, each, moved) for each, moved in transfers if moved.fetched
        ]
        rest = max(0, budget.busy[HBM] - sum(time for time, _, _ in reads))
        written = sum(moved.nbytes for _, moved in transfers if moved.writes)
        return reads + [(rest * moved.nbytes / written, each, moved) for each, moved in transfers if moved.writes]
    own = ((each, moved) for each, moved in transfers if unit_of(each) == budget.bound and each.pipe is not Pipe.S)
    return [(each.busy_us, each, moved) for each, moved in own]


def _waste(budget: TimeBudget, activity: Activity, moved: Moved) -> float:
    """The share of its time that long, aligned rows would save."""
    if budget.bound.core is None:
        carried = moved.fetched if budget.bound == HBM else moved.in_pieces
        return max(0, 1 - moved.nbytes / carried) if carried else 0
    is_small = activity.usual.nbytes < _SMALL_TRANSFER  # Then the rest of its time is latency, and not queueing.
    return 1 - activity.least_us / max(activity.busy_us if is_small else moved.held_us, activity.least_us, 1e-9)


def name_of(budget: TimeBudget, buffer: str) -> str:
    passed = budget.launch.buffers[buffer]
    if not passed.is_temporary:
        return f"`{passed.name}`"
    own = (each.location for each, moved in budget.transfers if moved.writes and moved.buffer == buffer)
    return f"the value made at {innermost(next(own, None) or budget.provenances[passed.name].written_at)}"


def _badly_shaped(budget: TimeBudget, activity: Activity, moved: Moved, time: float) -> Finding | None:
    usual, name, overfetch = activity.usual, name_of(budget, moved.buffer), moved.in_pieces / moved.nbytes
    row, pitch = usual.cols * usual.dtype.itemsize, usual.pitch * usual.dtype.itemsize
    rows = f"{counted(usual.rows, 'row')} of {row:,} bytes"
    rows += f", {pitch:,} apart" if usual.rows > 1 and pitch != row else ""
    cause = f"Each `{activity.name}` of {name} moves {rows}."
    cause += f" Memory moves aligned pieces, so {overfetch:.1f} times the bytes cross L2." * (overfetch >= _OVERFETCH)
    line = L2_LINE_BYTES // usual.dtype.itemsize
    if row >= _SHORT_ROW and overfetch >= _OVERFETCH:
        title, remedy = "unaligned rows", f"pad its rows, and start its slices, at multiples of {line} elements"
    elif row < _SHORT_ROW and usual.rows > 1:
        title, cause = "short rows", f"{cause} Each row is a burst, with a cost of its own."
        remedy = f"lay it out, or slice it, so that {line} elements or more are used side by side"
        if activity.core is Core.CUBE and not moved.writes and not budget.launch.buffers[moved.buffer].is_temporary:
            remedy += "; a weight can be stored with tw.to_nz"
    elif usual.nbytes < _SMALL_TRANSFER:
        title, remedy = "small transfers", "move more at a time, with longer slices or larger tiles"
        cause += f" It runs {counted(activity.times, 'time')}, with a start-up and a latency whatever its size."
    else:
        return None
    reasons = budget.remarks(Topic.ROWS, moved.buffer) or budget.remarks(Topic.ROWS, "")
    if not reasons and title != "unaligned rows":
        reasons = budget.remarks(Topic.TILES) + budget.remarks(Topic.WIDTH)
    if reasons:
        cause, remedy = f"{cause} {sentence(budget.says(reasons[0]))}", reasons[0].reason.remedy
    return Finding(title, time, activity.location, cause, sentence(remedy), moved.buffer)


def why_in_gm(budget: TimeBudget, buffer: str) -> tuple[str, str] | None:
    """What the passes say, up to the first that has a remedy. Within a block, only the planner's word counts."""
    known, said = budget.provenances[budget.launch.buffers[buffer].name].remarks, list[str]()
    for remark in [known[each] for each in _OF_A_BLOCK if each in known] or known.values():
        said.append(sentence(budget.says(remark)))
        if remark.reason.remedy:
            return " ".join(said), sentence(remark.reason.remedy)
    return (" ".join(said), "") if said else None


_OF_A_BLOCK = Reason.NO_ROOM, Reason.CUT_DIFFERENTLY, Reason.BETWEEN_CORES


def _why_moved(budget: TimeBudget, activity: Activity, moved: Moved, time: float) -> Iterator[Finding]:
    buffer, name = moved.buffer, name_of(budget, moved.buffer)
    passed = budget.launch.buffers[buffer]
    read, written = (
        sum(each.nbytes for _, each in budget.transfers if (each.buffer, each.writes) == (buffer, writes))
        for writes in (False, True)
    )
    volume = " and ".join(f"{verb} {amount(n)}" for verb, n in (("reads", read), ("writes", written)) if n)
    found = Finding("traffic", time, activity.location, f"It {volume} of {name}.", "", buffer)

    if (loops := budget.remarks(Topic.HOST)) and not (written or passed.is_temporary) and read >= passed.nbytes:
        cause = f"{found.cause[:-1]} again in each trip of the loop at {innermost(loops[0].location)}."
        yield replace(found, title="read again", cause=cause, remedy="Do the work of all the trips in one op.")
        return
    is_reread = not (moved.writes or (passed.is_temporary and written)) and read >= _OVERFETCH * passed.nbytes
    if is_reread and (again := _notable_part(budget, time * (1 - passed.nbytes / read), time)):
        yield _read_again(budget, replace(found, time_us=again), activity, read / passed.nbytes)
        found = replace(found, time_us=time - again, cause=f"It reads {amount(passed.nbytes)} of {name} once.")
    is_wide = activity.usual.dtype.itemsize > 2
    if (why := why_in_gm(budget, buffer) or _why_copied(budget)) or passed.is_temporary:
        cause, remedy = why or ("", "")
        narrower = "Make it 16 bits wide if that is precise enough, or reduce" if is_wide else "Reduce"
        remedy = remedy or f"{narrower} it before it is handed on, so that there are fewer bytes."
        yield replace(found, title="through GM", cause=f"{found.cause} {cause}".rstrip(), remedy=remedy)
    else:
        narrower = "a narrower dtype, or " * (activity.usual.dtype.itemsize > 1)
        yield replace(found, remedy=f"To move less takes {narrower}fewer elements.")


def _why_copied(budget: TimeBudget) -> tuple[str, str] | None:
    """A launch that only makes a copy reads its source for the same reason."""
    written = {moved.buffer for _, moved in budget.transfers if moved.writes}
    is_copy = len(written) == 1 and not any(each.operations for each in budget.activities)
    return why if is_copy and (why := why_in_gm(budget, *written)) and why[1] else None


def _read_again(budget: TimeBudget, found: Finding, activity: Activity, times: float) -> Finding:
    cause = f"{found.cause[:-1]}, which is {times:.3g} times its size."
    if reasons := budget.remarks(Topic.REREAD, found.buffer) or budget.remarks(Topic.TILES):
        why, remedy = budget.says(reasons[0]), reasons[0].reason.remedy
    elif activity.core is Core.CUBE:
        why = "each tile of a product loads its own rows and columns of the operands"
        remedy = "a narrower dtype moves less, or the kernel's autotune may find other tiles"
        if budget.remarks(Topic.CORES) or budget.remarks(Topic.SCALARS) or not budget.remarks(Topic.PLAN):
            why += ", and no tile spans two trips of a loop"
            remedy = "multiply more rows and columns at a time, with larger steps or one product outside the loop"
    else:
        why = "each tile, trip or core that uses it loads it again"
        remedy = "do more with it in each trip, or load it once outside the loop"
    return replace(found, title="read again", cause=f"{cause} {sentence(why)}", remedy=sentence(remedy))
