"""Writes steps whose branches and loops are settled at once where the sizes are known, and otherwise at the call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilefwk.dtypes import DataType
from tilefwk.errors import Location
from tilefwk.ir import schedule as s
from tilefwk.ir.common import Dims, TensorType
from tilefwk.ir.graph import Apply, Tiling
from tilefwk.ir.tile import Assign
from tilefwk.names import Names
from tilefwk.passes.schedule.sources import View
from tilefwk.symbolic import Expr, Facts, Symbol, bounds, negate, size_of
from tilefwk.target import Target

_LONGEST_SIZE = 8  # In parts of an expression.
_MOST_TRIPS = 64  # Each trip of these loops at least halves or doubles a size.


@dataclass
class StepWriter:
    target: Target
    names: Names
    facts: Facts
    allocate: Callable[[TensorType], View]
    largest: Callable[[Expr], Expr | None]  # A bound that is known at the call.
    node: Apply
    steps: list[s.Step]
    in_loop: bool

    @property
    def has_ub_to_itself(self) -> bool:
        """Whether a stage may fill it. A loop's stages may share a block, and the author may ask for buffers."""
        return not self.in_loop and not self.node.tiling.buffers

    @property
    def location(self) -> Location | None:
        return self.node.location

    def add(self, stage: s.SortStage | s.ScanStage | s.VectorStage, buffers: int | None = None) -> None:
        if isinstance(stage, s.SortStage):
            stage = self._with_short_sizes(stage)
        self.steps.append(
            replace(stage, tiling=Tiling(buffers=buffers or self.node.tiling.buffers), location=self.location)
        )

    def _with_short_sizes(self, stage: s.SortStage) -> s.SortStage:
        """Its plan shares rows among cores by a formula that has each size hundreds of times. Long ones get names."""
        sizes = stage.rows, stage.length, stage.segment, stage.count, stage.kept
        named = {size: self.let("size", size) for size in dict.fromkeys(sizes) if size_of(size) > _LONGEST_SIZE}
        rows, length, segment, count, kept = (named.get(size, size) for size in sizes)
        return replace(stage, rows=rows, length=length, segment=segment, count=count, kept=kept)

    def temporary(self, dtype: DataType, most: Dims, strides: Dims) -> s.Access:
        """One that has room for a tensor of shape `most`."""
        return s.Access(self.allocate(TensorType(dtype, most)).access.buffer, dtype, 0, strides)

    def let(self, stem: str, value: Expr, low: int = 0) -> Expr:
        """A variable for `value`, which is at least `low`."""
        if isinstance(value, int):
            return value
        variable = Symbol(self.names.fresh(stem), max(low, bounds(value)[0]), max(low, bounds(value)[1]))
        self.steps.append(Assign(variable, value, self.location))
        return variable

    def _block(self, write: Callable[[], None], condition: Expr = 1) -> s.Steps:
        outer, self.steps, known, self.facts = self.steps, [], self.facts, self.facts.assume(condition)
        write()
        block, self.steps, self.facts = tuple(self.steps), outer, known
        return block

    def branch(self, condition: Expr, then: Callable[[], None], otherwise: Callable[[], None] = lambda: None) -> None:
        condition = self.facts.simplify(condition)
        if isinstance(condition, int):
            (then if condition else otherwise)()
        else:
            arms = self._block(then, condition), self._block(otherwise, negate(condition))
            self.steps.append(s.BranchStep(condition, *arms, self.location))

    def repeat(
        self, state: Sequence[Expr], goes_on: Callable[..., Expr], body: Callable[..., Sequence[Expr]]
    ) -> Sequence[Expr]:
        """`while goes_on(*state): state = body(*state)`, for numbers that are not negative."""
        while isinstance(condition := goes_on(*state), int):
            if not condition:
                return state
            state = body(*state)
        *variables, again = carried = [Symbol(self.names.fresh("state"), 0) for _ in (*state, condition)]

        def become(values: Sequence[Expr]) -> None:
            staged = [self.let("next", value) for value in values]
            for variable, value in zip(carried, (*staged, goes_on(*staged)), strict=True):
                self.steps.append(Assign(variable, value, self.location))

        become(state)
        index = Symbol(self.names.fresh("trip"), 0, _MOST_TRIPS - 1)
        steps = self._block(lambda: become(body(*variables)))
        loop = s.LoopStep(index, 0, _MOST_TRIPS, 1, steps, tuple(carried), location=self.location, condition=again)
        self.steps.append(loop)
        return variables
