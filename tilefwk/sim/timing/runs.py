"""Turns one core's part of a kernel into a Python generator of runs: what it does between the ends of loop trips.

    for i in range(0, n, 64):                      for skipped, taken in trips(k0, range(0, v1, 64)):
        load x[1, min(64, n - i)], window(at)          for v0 in skipped:
        if i > 0:                                          v2 = v2 + 64
            set_flag MTE2 V 0                          for v0 in taken:
        at = at + 64                                       path = path[k1, min(64, v1 - v0)]; offsets += (v2,)
                                                           if v0 > 0:
                                                               path = path[k2,]
                                                           v2 = v2 + 64
                                                           yield path.run, offsets; path = k3; offsets = ()

`k1` and `k2` are pieces with no branch in them. A path goes on by a piece and the values that the piece depends on, so
the costs of a run are worked out only the first time that it is taken. A trip that is skipped only updates the
variables that steer later ones. The phases of rings do not, and are left as they are.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeAlias

from tilefwk.ir.common import FloatArg, Require
from tilefwk.ir.tile import (
    BLOCK,
    BLOCKS,
    SUBBLOCK,
    Assign,
    Body,
    For,
    If,
    Instruction,
    Iteration,
    Read,
    SetCrossFlag,
    Statement,
    WaitCrossFlag,
    Window,
    bodies_of,
    walk,
)
from tilefwk.ir.tile.instructions import record_for
from tilefwk.sim.steps import KernelShape, Kind, Memo, Processor, Queued, Step
from tilefwk.sim.timing.costs import arithmetic_cycles, burst_cycles, cycles, issue_cycles
from tilefwk.sim.timing.sampling import PIPELINE_TRIPS, LoopTraits, Spread
from tilefwk.sim.timing.steering import ScatteredIndex
from tilefwk.sim.timing.variables import Variables, effect_on, names_in, own_expressions
from tilefwk.sim.translate import Line, Translator
from tilefwk.symbolic import Expr, Formula, as_division, bounds, parts_of, substitute
from tilefwk.target import Core, Pipe, Rates
from tilefwk.target.isa.record import Traversal

WORK, SET, WAIT, TRANSFER, READ, BARRIER, CROSS_SET, CROSS_WAIT, STALL = range(9)
_CODES = {
    Kind.INSTRUCTION: WORK,
    Kind.SET: SET,
    Kind.WAIT: WAIT,
    Kind.READ: READ,
    Kind.BARRIER: BARRIER,
    Kind.CROSS_SET: CROSS_SET,
    Kind.CROSS_WAIT: CROSS_WAIT,
}
# What these take to time, as a count of other entries. A window takes longer to follow through L2 if it is large, or
# if it is new, as a vector core's mostly are. Most reads stay in the scalar unit's cache.
_EFFORTS = {READ: 6, CROSS_SET: 5, CROSS_WAIT: 15}
_WINDOW_EFFORTS = {Core.CUBE: 18, Core.VECTOR: 45}
_BYTES_PER_EFFORT = 10_000
_LONGEST_LAG = 32
_PATH, _OFFSETS = "<path>", "<offsets>"  # Variables of the generated code.

# A code, the lane, the scalar unit's cycles up to its issue, the lane's cycles, and the step. Work also has the least
# time from its issue to its end, a transfer its bursts' cycles, and a flag its number.
Entry: TypeAlias = tuple[int, int, float, float, float, Step]


@dataclass(eq=False, slots=True)
class StraightRun:
    core: Core
    entries: list[Entry]
    merged: list[Entry]  # The same, with each chain of work on one pipe as one entry.
    rest: float  # The scalar unit's cycles after the last entry.
    effort: int  # What it takes to time.
    instructions: int
    work: float  # Roughly the cycles of all its pipes together.


def _merge(entries: list[Entry]) -> list[Entry]:
    merged: list[Entry] = []
    for entry in entries:
        code, lane, issue, cost, _, step = entry
        if code == WORK and merged and merged[-1][:2] == (WORK, lane):
            _, _, issued, held, least, _ = merged.pop()
            entry = WORK, lane, issued + issue, held + cost, max(least - issue, 0) + cost, step
        merged.append(entry)
    return merged


@dataclass(eq=False)
class _Piece:
    """Statements with no branch between them. Each has an entry for the values at its positions among the piece's."""

    statements: list[tuple[list[int], Memo[tuple[int, ...], Entry]]]
    rest: float


class _Path(dict[tuple[Any, ...], "_Path"]):
    """The pieces that a core has taken since its last run. It maps a piece and its values to the longer path."""

    def __init__(self, core: Core, rates: Rates, entries: list[Entry], rest: float) -> None:
        self._core, self._rates, self._entries, self._rest = core, rates, entries, rest

    def __missing__(self, key: tuple[Any, ...]) -> _Path:
        piece, *values = key
        entries, rest = [entry[tuple([values[at] for at in where])] for where, entry in piece.statements], self._rest
        if entries:
            code, lane, issue, cost, detail, step = entries[0]
            entries[0], rest = (code, lane, rest + issue, cost, detail, step), 0
        path = self[key] = _Path(self._core, self._rates, self._entries + entries, rest + piece.rest)
        return path

    @cached_property
    def run(self) -> StraightRun:
        entries, rates = self._entries, self._rates
        merged = _merge(entries)
        windows = [entry[-1].window.placement.nbytes for entry in merged if entry[-1].window]
        transfers = sum(entry[0] == TRANSFER for entry in merged)
        effort = 2 + sum(_EFFORTS.get(entry[0], 1) for entry in merged)
        effort += _WINDOW_EFFORTS[self._core] * transfers + sum(windows) // _BYTES_PER_EFFORT
        moving = sum(windows) / rates.miss_rate + len(windows) * rates.l2_latency
        work = self._rest + sum(issue + cost for _, _, issue, cost, _, _ in entries) + moving
        instructions = sum(bool(entry[-1].tiles) for entry in entries)
        return StraightRun(self._core, entries, merged, self._rest, effort, instructions, work)


def _has_cross_flags(body: Body) -> bool:
    return any(isinstance(statement, SetCrossFlag | WaitCrossFlag) for statement in walk(body))


def _loops(body: Body, depth: int = 0) -> Iterator[tuple[For, int]]:
    for statement in body:
        if isinstance(statement, For):
            yield statement, depth
        for inner in bodies_of(statement):
            yield from _loops(inner, depth + isinstance(statement, For))


def _moduli(expr: Expr, index: str) -> Iterator[int]:
    if isinstance(expr, Formula) and index in names_in([expr]):
        match as_division(expr):
            case (_, int(modulus), True):
                yield modulus
        for part in parts_of(expr):
            yield from _moduli(part, index)


def _period(loop: For) -> int:
    step = loop.step if isinstance(loop.step, int) else 1
    tests = [statement.condition for statement in walk(loop.body) if isinstance(statement, If)]
    return math.lcm(*(n // math.gcd(n, step) for test in tests for n in _moduli(test, loop.index.name)))


def _lag(loop: For, stage: If) -> int:
    """How many trips pass before a stage first runs. Skipping one of them would part a flag's wait from its set."""
    at_trip = (substitute(stage.condition, {loop.index: loop.start + n * loop.step}) for n in range(_LONGEST_LAG + 1))
    return next((trip for trip, condition in enumerate(at_trip) if condition != 0), 0)


def _head(loop: For) -> int:
    """Of a loop in which cores signal each other."""
    branches = [each for each in loop.body if isinstance(each, If)]
    if not any(isinstance(each, Instruction) for branch in branches for each in walk(branch.then)):
        return 1
    return max([PIPELINE_TRIPS, *(_lag(loop, branch) for branch in branches if _has_cross_flags(branch.then))])


def _spread(loop: For, variables: Variables, depth: int) -> Spread:
    """How the work of a loop lies among its trips, given that they read how much of it there is.

        for row in rows:           for at in range(count):        for group in groups:
            for at in range(n):        if keep: ...                   for tile in range(block - first, n, blocks):
        RAGGED: lists              EVEN: one list                 SEARCH: a block has work in few trips

    Here `n`, `count` and `keep` are read from GM. An outermost loop is never a search: it deals out the work.
    """
    inner = [each for each in loop.body if isinstance(each, For)]
    entered = [each for each in inner if bounds(each.stop - each.start)[0] > 0]
    if any(map(variables.follows_data, entered)) or any(map(variables.follows_only_data, inner)):
        return Spread.RAGGED
    if variables.follows_data(loop):
        return Spread.EVEN
    return Spread.SEARCH if depth else Spread.RAGGED


def _looks_up(loop: For) -> bool:
    kinds = {type(statement) for statement in walk(loop.body)}
    return Read in kinds and For not in kinds


def _loop_traits(shape: KernelShape, variables: dict[Core, Variables]) -> dict[int, LoopTraits]:
    """By id. The cores of a block have to skip the same trips of the loops in which they signal each other."""
    kin: dict[tuple[int, int | None], list[tuple[For, Variables]]] = {}
    for core, body in shape.kernel.parts.items():
        for loop, depth in _loops(body):
            kin.setdefault((depth, None if _has_cross_flags(loop.body) else id(loop)), []).append(
                (loop, variables[core])
            )
    traits: dict[int, LoopTraits] = {}
    for (depth, alone), loops in kin.items():
        shared = alone is None
        head = max(_head(loop) for loop, _ in loops) if shared else 1
        uneven = any(
            isinstance(s, Read) and s.variable.name in its.sizing for loop, its in loops for s in walk(loop.body)
        )
        spread = min(_spread(loop, its, depth) for loop, its in loops) if uneven else Spread.EVEN
        period = math.lcm(*(_period(loop) for loop, _ in loops))
        found = LoopTraits(shared, head, uneven, depth > 0, spread, period)
        traits |= {id(loop): found._replace(looks_up=not shared and _looks_up(loop)) for loop, _ in loops}
    return traits


class _RunTranslator(Translator):
    def __init__(self, kernel: TimedKernel, processor: Processor) -> None:
        super().__init__()
        self._kernel, self._shape, self._processor = kernel, kernel.shape, processor
        self._variables, self._rates = kernel.variables[processor.core], kernel.shape.target.rates
        self._pending: list[tuple[float, Queued | None]] = []  # The piece so far, with each statement's arithmetic.
        self._pending_names: set[str] = set()
        self._later: list[Body] = []  # What may run after the statement being translated.
        self._skipping = False
        self._no_path = self.constant(_Path(processor.core, self._rates, [], 0))
        reads = [s for s in walk(kernel.shape.kernel.parts[processor.core]) if isinstance(s, Read)]
        self._made_up = {read.variable.name for read in reads if id(read) not in kernel.true_reads}

    def whole(self, body: Body) -> list[Line]:
        return [(f" {self._start_run()}", None), *super().whole(body), self._end_run(1)]

    def statements(self, body: Body, depth: int) -> Iterator[Line]:
        if self._skipping:
            yield from super().statements(body, depth)
            return
        for position, statement in enumerate(body):
            if isinstance(statement, Iteration):
                continue
            if isinstance(statement, Queued):
                self._queue(statement)
            else:
                branch = 0 if isinstance(statement, Assign) else self._rates.branch_cycles
                self._pending.append((self._arithmetic(own_expressions(statement)) + branch, None))
            ends_piece = statement.variable.name in self._pending_names if isinstance(statement, Assign) else True
            if ends_piece and isinstance(statement, Assign | Read | For | If):
                yield from self._end_piece(depth)
            if self._is_evaluated(statement):
                self._later.append(body[position + 1 :] if isinstance(statement, For | If) else ())
                yield from self.lines(statement, depth)
                self._later.pop()
        yield from self._end_piece(depth)

    def _is_evaluated(self, statement: Statement) -> bool:
        if isinstance(statement, Assign):
            return statement.variable.name in self._variables.used
        if isinstance(statement, Require):
            behind = self._variables.sources([statement.condition, *statement.values])
            return behind <= self._variables.steering and behind.isdisjoint(self._made_up)
        return isinstance(statement, Read | For | If)

    def loop(self, loop: For, trips: str, depth: int) -> Iterator[Line]:
        if self._skipping:
            yield from super().loop(loop, trips, depth)
            return
        yield self._end_run(depth)
        if loop.condition != 1:  # There is no telling how many trips it makes, so each is timed.
            self._later.append((loop,))
            self._pending.append((2 * self._rates.add_cycles + 2 * self._rates.branch_cycles, None))
            yield from super().loop(loop, trips, depth)
            yield self._end_run(depth + 1)
            self._later.pop()
            return
        traits = self.constant(self._kernel.traits[id(loop)])
        yield f"{' ' * depth}for skipped, taken in trips({traits}, {trips}):", loop.location
        self._later.append(loop.body)
        if changed := {s.variable.name for s in walk(loop.body) if isinstance(s, Assign | Read)}:
            live = set().union(*map(self._variables.exposed, self._later))
            if effect := effect_on(changed & live, loop.body):
                self._skipping = True
                yield from super().loop(replace(loop, body=effect), "skipped", depth + 1)
                self._skipping = False
        self._pending.append((2 * self._rates.add_cycles + self._rates.branch_cycles, None))
        yield from super().loop(loop, "taken", depth + 1)
        yield self._end_run(depth + 2)
        self._later.pop()

    def simple(self, statement: Statement) -> str:
        assert isinstance(statement, Read), f"a kernel cannot run {statement}"
        variable, offset = self.text(statement.variable), self.text(statement.offset)
        if id(statement) in self._kernel.true_reads:
            return f"{variable} = read({self.constant(statement)}, {offset})"
        if statement.variable.name not in self._variables.used:
            return "pass"
        guard = self.text(self._variables.guards[id(statement)])
        return f"{variable} = {self.constant(ScatteredIndex())}({offset}, lambda {variable}: {guard})"

    def _arithmetic(self, exprs: Sequence[Expr | FloatArg]) -> float:
        return sum(arithmetic_cycles(expr, self._rates) for expr in dict.fromkeys(exprs) if isinstance(expr, Formula))

    def _queue(self, statement: Queued) -> None:
        exprs = [*self._shape.inputs(statement), *_offsets(statement)]
        self._pending.append((self._arithmetic(exprs), self._without_values(statement)))
        self._pending_names |= names_in(expr for expr in exprs if isinstance(expr, Formula))

    def _without_values(self, statement: Queued) -> Queued:
        """An instruction takes as long whatever number it is given."""
        if not isinstance(statement, Instruction) or record_for(statement, self._shape.target.arch).indices:
            return statement
        operands = tuple(1 if isinstance(each, Formula | FloatArg) else each for each in statement.operands)
        return statement if operands == statement.operands else replace(statement, operands=operands)

    def _end_piece(self, depth: int) -> Iterator[Line]:
        pending, self._pending, self._pending_names = self._pending, [], set()
        if not pending:
            return
        inputs: dict[Expr | FloatArg, int] = {}
        parts: list[tuple[list[int], Memo[tuple[int, ...], Entry]]] = []
        rest, offsets, location = 0.0, [], None
        for arithmetic, statement in pending:
            rest += arithmetic
            if statement:
                own = list(dict.fromkeys(expr for expr in self._shape.inputs(statement) if not isinstance(expr, int)))
                positions = [inputs.setdefault(expr, len(inputs)) for expr in own]
                parts.append((positions, Memo(partial(self._entry, statement, own, rest))))
                offsets += _offsets(statement)
                rest, location = 0, location or statement.location

        path, windows = self.variable(_PATH), self.variable(_OFFSETS)
        piece = self.constant(_Piece(parts, rest))
        text = f"{path} = {path}[{piece}, {', '.join(map(self.text, inputs))}]"
        yield " " * depth + text + (f"; {windows} += {self.sequence(offsets)}" if offsets else ""), location

    def _start_run(self) -> str:
        return f"{self.variable(_PATH)} = {self._no_path}; {self.variable(_OFFSETS)} = ()"

    def _end_run(self, depth: int) -> Line:
        return f"{' ' * depth}yield {self.variable(_PATH)}.run, {self.variable(_OFFSETS)}; {self._start_run()}", None

    def _entry(
        self, statement: Queued, inputs: Sequence[Expr | FloatArg], arithmetic: float, values: tuple[int, ...]
    ) -> Entry:
        step = self._shape.step(statement, self._processor, dict(zip(inputs, values, strict=True)))
        code, cost = _CODES[step.kind], cycles(step, self._rates)
        (first, rest), detail = issue_cycles(step, self._rates), cost
        if step.window:
            code, detail = READ if code == READ else TRANSFER, burst_cycles(step, self._rates)
        elif code in (SET, WAIT):
            detail = self._kernel.flags[step.flag]
        elif step.record and step.record.cost.traversal is Traversal.SCALAR:
            code, rest = STALL, 0
        elif step.record:  # The pipe starts on the first of a header's instructions while the rest are issued.
            detail = max(cost - rest, step.record.cost.startup)
        elif code == BARRIER and step.pipe in (Pipe.V, Pipe.M):
            code = WORK  # These pipes have nothing in flight to wait for.
        return code, step.lane, arithmetic + first + rest, cost, detail, step


def _offsets(statement: Queued) -> list[Expr]:
    if isinstance(statement, Instruction):
        return [operand.offset for operand in statement.operands if isinstance(operand, Window)]
    return [statement.offset] if isinstance(statement, Read) else []


class TimedKernel:
    """A generator function for each core of a block.

    Each takes `trips` and `read`, then BLOCK, BLOCKS, SUBBLOCK and the kernel's scalars.
    """

    def __init__(self, shape: KernelShape, variables: dict[Core, Variables], true_reads: frozenset[int]) -> None:
        self.shape, self.variables, self.true_reads = shape, variables, true_reads
        self.traits = _loop_traits(shape, variables)
        statements = (statement for body in shape.kernel.parts.values() for statement in walk(body))
        self.truly_read = sorted({s.buffer for s in statements if isinstance(s, Read) and id(s) in true_reads})
        self.is_sized_by_data = any(
            isinstance(statement, Read) and statement.variable.name in variables[core].sizing
            for core, body in shape.kernel.parts.items()
            for statement in walk(body)
        )
        # Whether data sizes the cube's work, and sizes the vector cores' by no other values.
        reads = {core: variables[core].sizing_reads if core in variables else set() for core in Core}
        self.vectors_follow_cube = bool(reads[Core.CUBE]) and reads[Core.VECTOR] <= reads[Core.CUBE]
        self.flags: Memo[tuple[int, int, int], int] = Memo(lambda _: len(self.flags))
        parameters = (BLOCK, BLOCKS, SUBBLOCK, *shape.kernel.scalars)
        self.cores: dict[Processor, Callable[..., Iterator[tuple[StraightRun, tuple[int, ...]]]]] = {
            processor: _RunTranslator(self, processor).function(
                "trips, read", parameters, shape.kernel.parts[processor.core]
            )
            for processor in shape.processors
        }
