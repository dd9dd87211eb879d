"""Compute each expression once, outside every loop that it does not depend on.

    for i in range(0, M, 8):                        for i in range(0, M, 8):
        for j in range(0, N, 64):                       x_base = i * i_stride        the host gives N * 2 as i_stride
            load a, x[i * N * 2 + j]         =>         for j in range(0, N, 64):
            load b, y[i * N * 2 + j]                        x_offset = x_base + j
                                                            load a, x[x_offset]; load b, y[x_offset]

This is loop-invariant code motion with value numbering, in which a kernel's body counts as a loop, with the host around
it. It takes a variable that is set once to be used only within the block that sets it, as the emitters' are.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache

from tilefwk.errors import Location
from tilefwk.ir.common import FloatArg, Require
from tilefwk.ir.tile import BLOCK, BLOCKS, SUBBLOCK, Assign, Body, For, If, Read, Statement, bodies_of
from tilefwk.ir.tile.expressions import assignments_in, formulas_in, map_formulas
from tilefwk.names import Names
from tilefwk.symbolic import (
    Expr,
    Formula,
    Symbol,
    as_division,
    bounds,
    factors_of,
    is_atom,
    is_condition,
    known_factor,
    map_operands,
    maximum,
    may_divide_by_zero,
    minimum,
    parts_of,
    product,
    split_linear,
    substitute,
    symbols_in,
    terms_of,
)

_VAGUE_ROLES = ("", "condition", "value", "operands", "scalars", "indices", "id")


@dataclass(repr=False, eq=False)
class _OpenBlock:
    """What is added to one that is not the innermost comes before the loop or branch that is open in it."""

    repeats: bool
    statements: list[Statement] = field(default_factory=list)
    values: dict[Expr, Symbol] = field(default_factory=dict)  # The expressions that it has variables for.
    assigned: set[str] = field(default_factory=set)


class Hoister:
    """For the host program, or for the parts of one kernel. A *depth* is a position in the stack of open blocks."""

    def __init__(self, names: Names, arguments: Iterable[Symbol | FloatArg]) -> None:
        self.names = names
        self.is_kernel = False
        self.blocks = [_OpenBlock(repeats=False)]
        self.depths = {argument.name: 0 for argument in arguments}  # Of the block where each variable last changed.
        self.aliases: dict[Symbol, Expr] = {}
        self.mutable: set[str] = set()
        self.stale_after: defaultdict[str, list[Expr]] = defaultdict(list)  # By mutable variable.
        self.shared: set[Expr] = set()  # What is computed again where an earlier result would be at hand.
        self.lets: dict[Expr, Symbol] = {}  # The variables that can be set wherever their values are first needed.
        self.location: Location | None = None

    @property
    def tiling_data(self) -> list[Assign]:
        """What has left the kernel."""
        return [statement for statement in self.blocks[0].statements if isinstance(statement, Assign)]

    def host(self, body: Body) -> Body:
        self._survey(body)
        for statement in body:
            self._statement(statement)
        return tuple(self.blocks[0].statements)

    def kernel_part(self, body: Body) -> Body:
        self._survey(body)
        self.is_kernel = True
        self.depths |= {symbol.name: 1 for symbol in (BLOCK, BLOCKS, SUBBLOCK)}
        return self._block(body, repeats=True)

    def _survey(self, body: Body) -> None:
        self.mutable = {name for name, count in assignments_in(body).items() if count > 1}
        self.aliases, self.shared, self.lets = {}, set(), {}

        def visit(block: Body, seen: set[Expr]) -> None:
            for statement in block:
                pending = list(formulas_in(statement))
                if isinstance(statement, Assign) and statement.variable.name in self.mutable:
                    pending = [part for formula in pending for part in parts_of(formula)]
                elif isinstance(statement, Assign) and _can_move(statement):
                    self.lets.setdefault(statement.value, statement.variable)
                elif isinstance(statement, For):
                    self.shared.update((statement.stop, statement.step))  # Every trip uses them.
                while pending:
                    if (formula := pending.pop()) in seen:
                        self.shared.add(formula)
                    else:
                        seen.add(formula)
                        pending += parts_of(formula)
                for inner in bodies_of(statement):
                    visit(inner, set(seen))

        visit(body, set())

    # Statements

    def _block(self, body: Body, repeats: bool, changing: Iterable[str] = ()) -> Body:
        self.blocks.append(block := _OpenBlock(repeats))
        for name in changing:
            self._changed(name)
        for statement in body:
            self._statement(statement)
        self.blocks.pop()
        for name in block.assigned & self.mutable:
            self._changed(name)
        return tuple(block.statements)

    def _changed(self, name: str) -> None:
        self.depths[name] = len(self.blocks) - 1
        self.blocks[-1].assigned.add(name)
        for expr in self.stale_after.pop(name, ()):
            for block in self.blocks:
                block.values.pop(expr, None)

    def _statement(self, statement: Statement) -> None:
        self.location, here = statement.location, len(self.blocks) - 1
        if isinstance(statement, Assign) and statement.variable.name not in self.mutable:
            self._let(statement, here)
            return
        if isinstance(statement, Require):  # A caller checks the host's guards by itself, knowing only the sizes.
            statement = map_formulas(statement, lambda formula, _: substitute(formula, self.aliases))
        elif isinstance(statement, For):
            statement = self._loop(statement, here)
        elif not all(
            _is_trivial(each) and self.aliases.keys().isdisjoint(symbols_in(each)) for each in formulas_in(statement)
        ):
            statement = map_formulas(statement, lambda formula, role: self._value(formula, here, role))
        if isinstance(statement, If):
            then, otherwise = (self._block(arm, repeats=False) for arm in (statement.then, statement.otherwise))
            statement = replace(statement, then=then, otherwise=otherwise)
        elif isinstance(statement, Assign | Read):
            self._changed(statement.variable.name)
        self.blocks[-1].statements.append(statement)

    def _loop(self, loop: For, here: int) -> For:
        name = loop.index.name
        loop = map_formulas(loop, lambda formula, role: self._value(formula, here, f"{name}_{role}"))
        changing = [name, *(self.mutable & assignments_in(loop.body).keys())]
        return replace(loop, body=self._block(loop.body, True, changing))

    def _let(self, let: Assign, here: int) -> None:
        if self.is_kernel and not _can_move(let) and self._home(let.value, here) == 0:
            let = _held_to_its_range(let)
        variable, value = let.variable, let.value
        if (known := self._known(value, here)) == variable:  # It was set where its value was first needed.
            return
        is_elsewhere = _is_trivial(value) or known is not None or self._home(value, here) < here
        if _can_move(let) and known is None and not _is_copy(value):
            value = self._define(value, self._home(value, here), variable.name)
        elif is_elsewhere:
            value = self._value(value, here, variable.name)
        else:
            self._assign(variable, value, here)
            return
        # A copy is kept only to say that it is not negative, which makes dividing it cheaper.
        says_more = bounds(value)[0] < 0 <= bounds(variable)[0]
        if isinstance(value, Symbol) and value.name not in self.mutable and not says_more:
            self.depths[variable.name] = self._depth(value) if _can_move(let) else here
            if value != variable:
                self.aliases[variable] = value
        else:
            self.blocks[here].statements.append(replace(let, value=value))
            self.depths[variable.name] = here

    # Expressions

    def _depth(self, expr: Expr) -> int:
        return max((self.depths[symbol.name] for symbol in symbols_in(expr)), default=0)

    def _home(self, expr: Expr, depth: int) -> int:
        """The block just outside the outermost loop that `expr` can leave, if it is needed at `depth`."""
        if isinstance(expr, Formula) and may_divide_by_zero(expr):
            return depth
        return next((at - 1 for at in range(self._depth(expr) + 1, depth + 1) if self.blocks[at].repeats), depth)

    def _known(self, expr: Expr, depth: int) -> Symbol | None:
        return next((block.values[expr] for block in self.blocks[: depth + 1] if expr in block.values), None)

    def _value(self, expr: Expr, depth: int, role: str = "") -> Expr:
        """What to write for `expr` in the block at `depth`."""
        if isinstance(expr, int) or _is_trivial(expr):
            return substitute(expr, self.aliases)
        if (known := self._known(expr, depth)) is not None:
            return known
        home = self._home(expr, depth)
        if home == depth and (expr not in self.shared or may_divide_by_zero(expr)):
            return self._from_parts(expr, depth, role)
        return self._define(expr, home, role)

    def _define(self, expr: Expr, depth: int, role: str) -> Symbol:
        if (known := self._known(substitute(expr, self.aliases), depth)) is not None:
            return known  # As the kernel's other part wrote it, say.
        if (variable := self.lets.pop(expr, None)) is None:
            stem = role if role not in _VAGUE_ROLES else _describe(expr)
            variable = Symbol(self.names.fresh(stem), *bounds(expr), known_factor(expr) or 1)
        self._assign(variable, expr, depth)
        return variable

    def _assign(self, variable: Symbol, expr: Expr, depth: int) -> None:
        # What leaves a kernel stays whole. It is taken apart along with the rest of the host's arithmetic.
        is_leaving = depth == 0 and self.is_kernel
        value = substitute(expr, self.aliases) if is_leaving else self._from_parts(expr, depth, variable.name)
        self.blocks[depth].statements.append(Assign(variable, value, self.location))
        self.blocks[depth].values[expr], self.depths[variable.name] = variable, depth
        for symbol in symbols_in(expr):
            if symbol.name in self.mutable:
                self.stale_after[symbol.name].append(expr)

    def _from_parts(self, expr: Expr, depth: int, role: str) -> Expr:
        if isinstance(expr, int):
            return expr
        if is_atom(expr):
            return map_operands(expr, lambda part: self._value(part, depth))
        # A sum is regrouped as a polynomial in what varies in this loop, so that its coefficients can leave the loop.
        coefficients: defaultdict[Expr, Expr] = defaultdict(int)
        total: Expr = 0
        for scale, term in terms_of(expr):
            fixed = [atom for atom in factors_of(term) if self._home(atom, depth) < depth]
            varying = [atom for atom in factors_of(term) if atom not in fixed]
            if fixed:
                coefficients[product(varying)] += scale * product(fixed)
            else:
                total += scale * product(self._value(atom, depth) for atom in varying)
        for term, coefficient in coefficients.items():
            sign = -1 if all(scale < 0 for scale, _ in terms_of(coefficient)) else 1
            if term == 1:
                stem = role.replace("offset", "base") if "offset" in role else ""
                fixed_part = self._value(sign * coefficient, depth, stem)
            else:
                fixed_part = self._stride(sign * coefficient, depth, f"{_subject(term)}_stride")
            total += sign * fixed_part * product(self._value(atom, depth) for atom in factors_of(term))
        return total

    def _stride(self, expr: Expr, depth: int, role: str) -> Expr:
        """As `_value`, but even one multiplication is saved: the result is about to be multiplied again."""
        if _is_trivial(expr) and not _is_copy(expr):
            return self._define(expr, self._home(expr, depth), role)
        return self._value(expr, depth, role)


def _can_move(let: Assign) -> bool:
    """A variable whose range says more than its value does stays where it is: elsewhere that may not be true."""
    (low, high), (least, most) = bounds(let.variable), bounds(let.value)
    return low <= least and most <= high and known_factor(let.value) % let.variable.multiple_of == 0


def _held_to_its_range(let: Assign) -> Assign:
    """The same wherever the kernel reaches it, and true to its range elsewhere. So the host can compute on from it."""
    (low, high), (least, most), factor = bounds(let.variable), bounds(let.value), let.variable.multiple_of
    value = maximum(let.value, int(low)) if least < low else let.value
    value = minimum(value, int(high)) if high < most else value
    return replace(let, value=value // factor * factor)


def _is_copy(expr: Expr) -> bool:
    return isinstance(expr, int | Symbol)


@lru_cache(1 << 12)
def _is_trivial(expr: Expr) -> bool:
    """Whether a variable would save next to nothing: it is one cheap operation on a symbol, or a test of that."""
    if isinstance(expr, int | Symbol):
        return True
    if len(parts := parts_of(expr)) != 1:
        return False
    if is_condition(expr):
        return _is_trivial(parts[0])
    if division := as_division(expr):
        return (
            isinstance(division.dividend, Symbol)
            and isinstance(division.divisor, int)
            and division.divisor.bit_count() == 1
        )
    scale, rest = split_linear(expr, parts[0])
    return isinstance(parts[0], Symbol) and isinstance(scale, int) and (rest == 0 or scale in (1, -1))


def _subject(expr: Expr) -> str:
    """The symbol that an expression is chiefly about."""
    while not isinstance(expr, Symbol):
        assert isinstance(expr, Formula)
        expr = parts_of(expr)[0]
    return expr.name


def _describe(expr: Expr) -> str:
    if division := as_division(expr):
        return f"{_subject(expr)}_{'mod' if division.is_remainder else 'div'}"
    assert isinstance(expr, Formula)
    return f"{_subject(expr)}_{'test' if is_condition(expr) else 'bound' if is_atom(expr) else 'term'}"
