"""Cut the body of a loop into pipeline stages, which take turns on the two kinds of core."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from tilefwk.ir import schedule as s
from tilefwk.target import Core


def cores_of(*steps: s.Step) -> set[Core]:
    return {stage.core for stage in s.stages_in(steps)}


def work_in(steps: s.Steps) -> Iterator[s.Step]:
    """The stages and the loops of stages, in whichever branches."""
    for step in steps:
        if isinstance(step, s.BranchStep):
            yield from work_in((*step.then, *step.otherwise))
        elif cores_of(step):
            yield step


def map_work(steps: s.Steps, change: Callable[[s.Step], s.Steps]) -> s.Steps:
    """With each of `work_in(steps)` replaced, in that order. A branch that is left empty goes."""
    found: list[s.Step] = []
    for step in steps:
        if isinstance(step, s.BranchStep):
            then, otherwise = map_work(step.then, change), map_work(step.otherwise, change)
            if then or otherwise:
                found.append(s.BranchStep(step.condition, then, otherwise, step.location, step.implies))
        else:
            found += change(step) if cores_of(step) else [step]
    return tuple(found)


def in_turns(body: s.Steps) -> list[int]:
    """The pipeline stage of each piece of work, if every change of core starts one. None may need both kinds."""
    kinds, turns = [cores_of(step) for step in work_in(body)], list[int]()
    if any(len(cores) > 1 for cores in kinds):
        return []

    def last_turn(steps: s.Steps, now: int) -> int:
        for step in steps:
            if isinstance(step, s.BranchStep):
                now = max(last_turn(step.then, now), last_turn(step.otherwise, now))
            elif cores := cores_of(step):
                now += (cores == kinds[0]) != (now % 2 == 0)  # The first kind of core has the even turns.
                turns.append(now)
        return now

    last_turn(body, 0)
    return turns


def with_ends(before: Sequence[s.Step], body: s.Steps, after: Sequence[s.Step]) -> list[int]:
    """The same for the work before, in and after a loop. Each end joins the pipeline stage that shares its buffers.

    So an accumulator is set, added to and read in one pipeline stage, and needs one copy.
    """
    placed = list(zip(work_in(body), in_turns(body), strict=True))

    def turn_for(step: s.Step, direction: int, default: int) -> int:
        own = [*s.walk((step,))]
        bound = [turn for other, turn in placed if any(s.conflict(other, each) for each in own)] or [default]
        turn = direction * max(direction * each for each in bound)
        known, its_turn = placed[0]
        return turn + direction * ((cores_of(step) == cores_of(known)) != ((turn - its_turn) % 2 == 0))

    last = max(turn for _, turn in placed)
    for step in reversed(before):
        placed.insert(0, (step, turn_for(step, -1, last)))
    for step in after:
        placed.append((step, turn_for(step, 1, 0)))
    first = min(turn for _, turn in placed)
    return [turn - first for _, turn in placed]


def pipeline_stages(body: s.Steps, turns: Sequence[int]) -> list[s.Steps]:
    """The body, once for each turn, with only that turn's work."""

    def only(turn: int) -> s.Steps:
        remaining = iter(turns)
        return map_work(body, lambda step: (step,) * (next(remaining) == turn))

    return [only(turn) for turn in range(max(turns, default=-1) + 1)]


def passes_scalars(loop: s.LoopStep) -> bool:
    """Whether some scalar depends on the work itself, so that another pipeline stage could not work it out again."""
    inner = [step for step in work_in(loop.body) if isinstance(step, s.LoopStep)]
    if any(each.carried for each in inner):
        return True
    fetches, own = (buffers_fetched(steps) for steps in (loop.body, tuple(inner)))
    return not s.buffers_written_in(loop.body).isdisjoint(fetches - own)


def buffers_fetched(steps: s.Steps) -> Counter[str]:
    return Counter(step.access.buffer for step in s.walk(steps) if isinstance(step, s.Fetch))
