"""The split: cut stages along an axis, and make the loop over the parts that an author could have written.

vector [M, N]: y = f(x)                     for i in range(0, M, size):
vector [M]:    z = g(y)         =>              vector [min(size, M - i), N]: y[i] = f(x[i])
                                                vector [min(size, M - i)]:    z[i] = g(y[i])
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import eq
from typing import NamedTuple, TypeAlias

from tilefwk.dtypes import DataType
from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir import schedule as s
from tilefwk.ir.common import Dims, dense_strides
from tilefwk.ir.schedule.access import disjoint
from tilefwk.ir.tile import RESERVED_NAMES, Assign
from tilefwk.ir.traversal import scalars_of
from tilefwk.names import Names
from tilefwk.passes.schedule.fuse import fuse
from tilefwk.symbolic import (
    Expr,
    Facts,
    Symbol,
    bounds,
    known_factor,
    maximum,
    minimum,
    product,
    static_upper,
    symbols_in,
    terms_of,
)

Cut: TypeAlias = tuple[int, ...]  # An axis of each of some stages. They have one extent, and are split alike.


class Additions:
    """The names, temporaries and host variables that splitting adds to a schedule."""

    def __init__(self, schedule: s.Schedule) -> None:
        signature = schedule.signature
        named = (*signature.buffers, *signature.scalars, *s.variables_set_in(schedule.steps))
        self.target, self.signature = schedule.target, signature
        self.names = Names([*RESERVED_NAMES, *schedule.temporaries, *(each.name for each in named)])
        self.temporaries = dict(schedule.temporaries)
        self.definitions: dict[Symbol, Expr] = {}
        self._defined: dict[Expr, Symbol] = {}

    def let(self, stem: str, value: Expr, low: float = -math.inf, high: float = math.inf, /) -> Expr:
        """A variable for `value`, which the host sets before its first use. It is known to be in [low, high]."""
        if isinstance(value, int) or _is_variable_within(value, low, high):
            return value
        if value not in self._defined:
            self._defined[value] = self.variable(stem, value, low, high)
            self.definitions[self._defined[value]] = value
        return self._defined[value]

    def variable(self, stem: str, value: Expr, low: float, high: float) -> Symbol:
        least, most = bounds(value)
        return Symbol(self.names.fresh(stem), max(low, least), min(high, most), known_factor(value))

    def assignments(self, tree: object, done: set[Symbol], location: Location | None) -> Iterator[Assign]:
        """Those that `tree` needs, in order, but for the variables that are `done`. They are added to those."""
        for variable in scalars_of(tree):
            if isinstance(variable, Symbol) and variable in self.definitions and variable not in done:
                yield from self.assignments(self.definitions[variable], done, location)
                done.add(variable)
                yield Assign(variable, self.definitions[variable], location)

    def bound(self, size: Expr) -> Expr | None:
        """One that is known at the call, as the size of a temporary has to be."""
        return size if symbols_in(size) <= set(self.signature.scalars) else static_upper(size)

    def temporary(self, stem: str, dtype: DataType, shape: Dims, most: Expr) -> s.Access:
        """A dense tensor of at most `most` elements."""
        name = self.names.fresh(stem)
        self.temporaries[name] = most * dtype.itemsize
        return s.Access(name, dtype, 0, dense_strides(shape))

    def fused(self, steps: s.Steps, unread: Iterable[str]) -> s.Steps:
        """No later step reads the temporaries in `unread`."""
        return fuse(s.Schedule(self.target, self.signature, dict.fromkeys(unread, 0), steps)).steps

    def at_most(self, size: Expr, most: int) -> Expr:
        bound = self.bound(size)
        return most if bound is None else minimum(most, maximum(0, bound))


def _is_variable_within(value: Expr, low: float, high: float) -> bool:
    return isinstance(value, Symbol) and low <= bounds(value)[0] and bounds(value)[1] <= high


class StepBuilder:
    """A block of steps under construction."""

    def __init__(self, additions: Additions, location: Location | None) -> None:
        self.additions, self.location = additions, location
        self.steps: list[s.Step] = []

    def let(self, stem: str, value: Expr, low: float = -math.inf, high: float = math.inf) -> Expr:
        """A variable for `value`, which the caller knows to be in [low, high]."""
        if isinstance(value, int) or _is_variable_within(value, low, high):
            return value
        variable = self.additions.variable(stem, value, low, high)
        self.steps.append(Assign(variable, value, self.location))
        return variable

    def index(self, stem: str, count: Expr) -> Symbol:
        return Symbol(self.additions.names.fresh(stem), 0, max(0, bounds(count)[1] - 1))

    def split(self, stages: Sequence[s.NestStage], cut: Cut, size: Expr, number: Expr) -> list[s.NestStage]:
        """Part `number` of the stages, when `cut` is split into parts of `size`."""
        extent = stages[0].extents[cut[0]]
        if number == 0 and bounds(extent)[1] <= bounds(size)[0]:
            return list(stages)
        start, length = self.part(extent, size, number)
        return [stage.part(axis, start, length) for stage, axis in zip(stages, cut, strict=True)]

    def part(self, extent: Expr, size: Expr, number: Expr) -> tuple[Expr, Expr]:
        """The start and the length of part `number` of an axis."""
        start = self.let("start", number * size, 0)
        is_even = isinstance(size, int) and extent % size == 0
        return start, self.let("length", size if is_even else minimum(size, extent - start), 1)

    def loop(self, index: Symbol, count: Expr, body: Sequence[s.Step], private: Sequence[str] = ()) -> s.LoopStep:
        """A loop over parts, with these steps and then `body`."""
        steps = (*self.steps, *s.map_steps(tuple(body), squeezed))
        return s.LoopStep(index, 0, count, 1, steps, (), tuple(private), location=self.location, independent=True)


def squeezed(step: s.Step) -> s.Step:
    return step.squeezed() if isinstance(step, s.VectorStage) else step


def cuts_of(steps: s.Steps, lead: int = 0) -> list[Cut]:
    """The cuts whose parts need nothing of each other, in the order of the axes of the stage numbered `lead`."""
    stages = [(step, facts) for step, facts in s.walk_with_facts(steps, Facts()) if isinstance(step, s.NestStage)]
    cutter, cuts = _Cutter(stages, s.variables_set_in(steps), s.buffers_written_in(steps)), list[Cut]()
    for axis, extent in enumerate(stages[lead][0].extents):
        if extent != 1 and (cut := cutter.along(lead, axis)) and not any(any(map(eq, cut, other)) for other in cuts):
            cuts.append(cut)
    return cuts


def _spans_an_axis(access: s.Access, extents: Dims, axis: int) -> bool:
    """Whether it fills its box, and `axis` goes along the whole of one of the tensor's. It may then lie anywhere."""
    box = access.box
    if box is None or product(box.spans) != product(extent for extent, _ in access.moving_axes(extents)):
        return False
    axes = zip(box.shape, box.spans, dense_strides(box.shape), strict=True)
    return (extents[axis], extents[axis], access.strides[axis]) in axes


class _PartUse(NamedTuple):
    access: s.Access
    writes: bool
    parts: object  # Uses for which this is equal give each element to the same part. None equals nothing.


@frozen
class _Cutter:
    stages: list[tuple[s.NestStage, Facts]]
    varying: set[Symbol]  # What changes from trip to trip of the loops among the stages.
    written: set[str]

    def along(self, lead: int, axis: int) -> Cut | None:
        extent, cut = self.stages[lead][0].extents[axis], dict[int, int]()
        seen: defaultdict[str, list[_PartUse]] = defaultdict(list)
        if not self.varying.isdisjoint(symbols_in(extent)):
            return None
        for place in (*range(lead, len(self.stages)), *reversed(range(lead))):
            stage, facts = self.stages[place]
            for candidate in range(len(stage.extents)) if cut else [axis]:
                if candidate not in stage.inner and stage.extents[candidate] == extent:
                    uses = self._uses(stage, candidate, facts)
                    if all(self._agree(use, other) for use in uses for other in (*seen[use.access.buffer], *uses)):
                        break
            else:
                return None
            cut[place] = candidate
            for use in uses:
                seen[use.access.buffer].append(use)
        return tuple(cut[place] for place in sorted(cut))

    def _uses(self, stage: s.NestStage, axis: int, facts: Facts) -> list[_PartUse]:
        return [
            _PartUse(access, place >= len(stage.reads), self._parts(access, stage.extents, axis, facts))
            for place, access in enumerate(stage.footprints)
            if access.buffer in self.written
        ]

    def _parts(self, access: s.Access, extents: Dims, axis: int, facts: Facts) -> object:
        """If the other axes stay within a step of this one, or go in whole periods of it, an address tells its part."""
        step, period = access.strides[axis], access.strides[axis] * extents[axis]
        walked = access.moving_axes(extents)
        if step == 0 or len({stride for _, stride in walked}) < len(walked):  # As a sum over sliding windows has.
            return None
        if not access.is_plain or any(coordinate.strides[axis] != 0 for coordinate in access.coordinates):
            return None
        start = sum(k * term for k, term in terms_of(access.offset) if k * term % period != 0) if period != 0 else 0
        reach = sum(
            (n - 1) * stride for n, stride in walked if stride != step and (period == 0 or stride % period != 0)
        )
        is_within_a_step = facts.at_most(0, start) and facts.at_most(start + reach + 1, step)
        if (is_within_a_step or _spans_an_axis(access, extents, axis)) and self.varying.isdisjoint(symbols_in(step)):
            return step, access.dtype
        if self.varying.isdisjoint(scalars_of((access, extents))):
            return step, access.dtype, access.offset, access.walk(extents)
        return None

    def _agree(self, a: _PartUse, b: _PartUse) -> bool:
        if not (a.writes or b.writes) or a.access.buffer != b.access.buffer or a.parts == b.parts is not None:
            return True
        return self.varying.isdisjoint(scalars_of((a.access.box, b.access.box))) and disjoint(a.access, b.access)
