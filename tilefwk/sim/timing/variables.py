"""Which variables of a kernel its time depends on, and which of those a loop carries from trip to trip."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from tilefwk.ir.common import Require
from tilefwk.ir.tile import (
    BLOCK,
    Assign,
    Body,
    For,
    If,
    Instruction,
    Read,
    SetFlag,
    Statement,
    Tile,
    WaitFlag,
    Window,
    bodies_of,
    map_bodies,
    walk,
)
from tilefwk.ir.tile.instructions import record_for
from tilefwk.sim.steps import KernelShape
from tilefwk.symbolic import Expr, Formula, Symbol, all_of, is_condition, substitute, symbols_in


def names_in(exprs: Iterable[Expr]) -> set[str]:
    return {symbol.name for symbol in symbols_in(*exprs)}


def reachable(edges: Mapping[str, set[str]], roots: Iterable[str]) -> set[str]:
    found = set(roots)
    stack = list(found)
    while stack:
        new = edges.get(stack.pop(), set()) - found
        found |= new
        stack += new
    return found


def own_expressions(statement: Statement) -> tuple[Expr, ...]:
    """What the scalar unit evaluates for a statement that is no instruction or flag, its bodies aside."""
    match statement:
        case Assign(value=expr) | Read(offset=expr) | If(condition=expr) | Require(condition=expr):
            return (expr,)
        case For(_, start, stop, step):
            return start, stop, step, statement.condition
    return ()


class Variables:
    """Those of one part of a kernel, by what they decide. Each set includes what its members are computed from."""

    def __init__(self, shape: KernelShape, body: Body) -> None:
        self._shape = shape
        self._inputs: dict[str, set[str]] = defaultdict(set)
        self.guards: dict[int, Expr] = {}  # By the id of a read: the guard that holds its value to a range.
        self._guarding: set[int] = set()  # The ids of the branches that only skip what a failed guard makes unsafe.
        self._find_guards(body)
        sizes: list[Expr] = []
        places: list[Expr] = []
        phases = [slot.phase for slot in shape.slots.values()]
        for statement in walk(body):
            if isinstance(statement, Assign | Read | For):
                variable = statement.index if isinstance(statement, For) else statement.variable
                self._inputs[variable.name] |= names_in(own_expressions(statement))
            elif isinstance(statement, SetFlag | WaitFlag):
                phases.append(statement.id)
            for inner in bodies_of(statement):
                self._find_guards(inner)
            sizes += self._sizes(statement)
            places += self._places(statement)
        places += [guard for guard in self.guards.values() if names_in([guard]) & self.sources(places)]
        self.sizing = self.sources(sizes)  # How much work there is.
        self.steering = self.sources(sizes + places)  # That, and where.
        self.used = self.sources(sizes + places + phases)
        self._read = {statement.variable.name for statement in walk(body) if isinstance(statement, Read)}
        self._positions = {BLOCK.name, *(each.index.name for each in walk(body) if isinstance(each, For))}
        working = (each for each in walk(body) if any(isinstance(inner, Instruction) for inner in walk((each,))))
        # The values in GM that decide how much its pipes do. A loop of nothing but guards does not count.
        self.sizing_reads = self._read & self.sources(size for each in working for size in self._sizes(each))

    def sources(self, exprs: Iterable[Expr]) -> set[str]:
        return reachable(self._inputs, names_in(exprs))

    def follows_data(self, statement: Statement) -> bool:
        return not self._read.isdisjoint(self.sources(own_expressions(statement)))

    def follows_only_data(self, statement: Statement) -> bool:
        """Whether values from GM decide it, and are not set against a loop's index or the block's number."""
        assigned = {name: inputs for name, inputs in self._inputs.items() if name not in self._read}
        names = reachable(assigned, names_in(own_expressions(statement)))
        return self.follows_data(statement) and names.isdisjoint(self._positions)

    def _find_guards(self, body: Body) -> None:
        guards: list[Expr] = []
        tests: dict[Symbol, Expr] = {}  # Conditions that were given a name.
        unguarded: dict[str, Read] = {}
        changed: dict[str, int] = {}  # When each variable was last set.
        for position, statement in enumerate(body):
            if isinstance(statement, Require):
                guards.append(substitute(statement.condition, tests))
                latest = max(names_in(guards[-1:]), key=lambda name: changed.get(name, -1), default="")
                if read := unguarded.pop(latest, None):
                    self.guards[id(read)] = guards[-1]
            elif isinstance(statement, Assign | Read):
                changed[statement.variable.name] = position
                if isinstance(statement, Read):
                    unguarded[statement.variable.name] = statement
                elif unguarded.pop(statement.variable.name, None) is None and is_condition(statement.value):
                    tests[statement.variable] = substitute(statement.value, tests)
            elif isinstance(statement, If) and guards:
                condition = substitute(statement.condition, tests)
                if condition in guards or any(condition == all_of(*guards[start:]) for start in range(len(guards))):
                    self._guarding.add(id(statement))

    def _sizes(self, statement: Statement) -> Iterator[Expr]:
        if isinstance(statement, For | If) and id(statement) not in self._guarding:
            yield from own_expressions(statement)
        for operand in statement.operands if isinstance(statement, Instruction) else ():
            if isinstance(operand, Tile):
                yield from operand.valid
            elif isinstance(operand, Window):
                yield from (*operand.extents, operand.stride)

    def _places(self, statement: Statement) -> Iterator[Expr]:
        if isinstance(statement, Read) or id(statement) in self._guarding:
            yield from own_expressions(statement)
        elif isinstance(statement, Instruction):
            for operand in statement.operands:
                if isinstance(operand, Tile | Window):
                    yield operand.offset
                elif isinstance(operand, Formula) and record_for(statement, self._shape.target.arch).indices:
                    yield operand

    def exposed(self, body: Body) -> set[str]:
        """The steering variables that `body` may use before it sets them."""
        live: set[str] = set()
        for statement in reversed(body):
            for inner in bodies_of(statement):
                live |= self.exposed(inner) - ({statement.index.name} if isinstance(statement, For) else set())
            if isinstance(statement, Assign | Read):
                live.discard(statement.variable.name)
                if isinstance(statement, Assign) and statement.variable.name not in self.steering:
                    continue
            live |= names_in([*own_expressions(statement), *self._sizes(statement), *self._places(statement)])
        return live & self.steering


def effect_on(names: set[str], body: Body) -> Body:
    """`body` with only the statements that decide what it leaves in the variables `names`."""

    def keep(body: Body) -> Body:
        kept = (map_bodies(statement, keep) for statement in body)
        return tuple(
            s for s in kept if any(bodies_of(s)) or (isinstance(s, Assign | Read) and s.variable.name in names)
        )

    while more := names_in(expr for statement in walk(keep(body)) for expr in own_expressions(statement)) - names:
        names = names | more
    return keep(body)
