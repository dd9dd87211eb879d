"""Cut the body of a loop into pipeline stages, which alternate between the two kinds of core."""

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


def stage_numbers(body: s.Steps) -> list[int]:
    """The pipeline stage of each piece of work, if every change of core starts one. None may need both kinds."""
    kinds, numbers = [cores_of(step) for step in work_in(body)], list[int]()
    if any(len(cores) > 1 for cores in kinds):
        return []

    def last_number(steps: s.Steps, number: int) -> int:
        for step in steps:
            if isinstance(step, s.BranchStep):
                number = max(last_number(step.then, number), last_number(step.otherwise, number))
            elif cores := cores_of(step):
                if (cores == kinds[0]) != (number % 2 == 0):  # The first kind of core has the even numbers.
                    number += 1
                numbers.append(number)
        return number

    last_number(body, 0)
    return numbers


def with_ends(before: Sequence[s.Step], body: s.Steps, after: Sequence[s.Step]) -> list[int]:
    """The same for the work before, in and after a loop. Each end joins the pipeline stage that shares its buffers.

    So an accumulator is set, added to and read in one pipeline stage, and needs one copy.
    """
    placed = list(zip(work_in(body), stage_numbers(body), strict=True))

    def number_for(step: s.Step, direction: int, default: int) -> int:
        """The nearest on the step's own kind of core that is not past any work which it conflicts with."""
        own = [*s.walk((step,))]
        limits = [number for other, number in placed if any(s.conflict(other, each) for each in own)] or [default]
        number = max(limits) if direction > 0 else min(limits)
        known, its_number = placed[0]
        is_on_its_kind = (cores_of(step) == cores_of(known)) == ((number - its_number) % 2 == 0)
        return number if is_on_its_kind else number + direction

    last = max(number for _, number in placed)
    for step in reversed(before):
        placed.insert(0, (step, number_for(step, -1, last)))
    for step in after:
        placed.append((step, number_for(step, 1, 0)))
    first = min(number for _, number in placed)
    return [number - first for _, number in placed]


def pipeline_stages(body: s.Steps, numbers: Sequence[int]) -> list[s.Steps]:
    """The body, once for each pipeline stage, with only its own work. `numbers` has the stage of each piece of work."""

    def only(number: int) -> s.Steps:
        remaining = iter(numbers)
        return map_work(body, lambda step: (step,) * (next(remaining) == number))

    return [only(number) for number in range(max(numbers, default=-1) + 1)]


def passes_scalars(loop: s.LoopStep) -> bool:
    """Whether some scalar depends on the work itself, so that another pipeline stage could not work it out again."""
    inner = [step for step in work_in(loop.body) if isinstance(step, s.LoopStep)]
    if any(each.carried for each in inner):
        return True
    fetches, own = (buffers_fetched(steps) for steps in (loop.body, tuple(inner)))
    return not s.buffers_written_in(loop.body).isdisjoint(fetches - own)


def buffers_fetched(steps: s.Steps) -> Counter[str]:
    return Counter(step.access.buffer for step in s.walk(steps) if isinstance(step, s.Fetch))
