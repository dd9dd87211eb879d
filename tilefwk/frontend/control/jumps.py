"""Turning `break`, `continue`, `return` and `match` into flags and `if` statements, which tracing can follow.

    for i in items:                     going = True
        if x[i] < 0:                    for item in items:          # It ends once `going` is False.
            break               ->          if going:
        total += x[i]                           i = item
                                                if x[i] < 0:
                                                    going = False
                                                else:
                                                    total += x[i]

What follows a jump moves into the sides of the `if` that go on. A jump out of any other statement sets a flag, and is
made again after that statement, so that its `finally` or `__exit__` runs on every path. Afterwards the only jumps left
are returns within `if` statements. With known conditions, all this means what the original does.
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

HOOKS = "'tilefwk hooks'"  # A constant in the rewritten code, which `recompile` replaces with the hooks themselves.
RETURNED = "_tw_returned"  # Starts the name of a flag that is True once a `return` has been reached.
AGAIN = "_tw_again"  # And of one that says whether a `while` makes another trip.
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)

_Node = TypeVar("_Node", bound=ast.AST)
_Body: TypeAlias = list[ast.stmt]
_JUMPS = (ast.Break, ast.Continue, ast.Return)
_MAX_COPIES = 5  # How often the rest of a body may be doubled.


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Every node of the same function."""
    found = list(nodes)
    for node in found:
        yield node
        if isinstance(node, ast.comprehension):
            found += [node.iter, *node.ifs]
        elif not isinstance(node, (ast.Name, *SCOPES)):
            found += ast.iter_child_nodes(node)


def has(nodes: Iterable[ast.AST], kinds: Any) -> bool:
    return any(isinstance(node, kinds) for node in own_nodes(nodes))


def located(node: _Node, like: Any) -> _Node:
    """Put a new tree on the first line of `like`."""
    for part in ast.walk(node):
        if "lineno" in part._attributes:
            vars(part).update(lineno=like.lineno, end_lineno=like.lineno, col_offset=0, end_col_offset=0)
    return node


def code(text: str, like: ast.AST) -> list[Any]:
    """The statements of `text`, on the first line of `like`."""
    return located(ast.parse(text), like).body


def _assign(name: str, value: ast.expr | None, like: ast.AST) -> ast.stmt:
    (assignment,) = code(f"{name} = None", like)
    assignment.value = value or assignment.value
    statement: ast.stmt = assignment
    return statement


def _when(test: str, body: _Body, like: ast.AST) -> ast.If:
    branch: ast.If = code(f"if {test}: pass", like)[0]
    branch.body = body
    return branch


def _jumps(body: _Body) -> Iterator[ast.stmt]:
    """Those of a body that has been lowered, where only `if` statements have any."""
    for statement in body:
        if isinstance(statement, ast.If):
            yield from _jumps(statement.body + statement.orelse)
        elif isinstance(statement, _JUMPS):
            yield statement


def _always_leaves(body: _Body) -> bool:
    last = body[-1] if body else None
    if isinstance(last, ast.If):
        return _always_leaves(last.body) and _always_leaves(last.orelse)
    return isinstance(last, (*_JUMPS, ast.Raise))


class _Flags:
    """The jumps out of one statement."""

    def __init__(self, number: int, like: ast.AST) -> None:
        self.like, self.value = like, f"_tw_value{number}"
        self.names = {ast.Break: f"_tw_broke{number}", ast.Continue: f"_tw_skipped{number}"}
        self.names[ast.Return] = f"{RETURNED}{number}"
        self.used: dict[Any, str] = {}

    def set(self, jump: ast.stmt) -> _Body:
        name = self.used[type(jump)] = self.names[type(jump)]
        kept = [_assign(self.value, jump.value, jump)] if isinstance(jump, ast.Return) else []
        return [*kept, *code(f"{name} = True", jump)]

    def around(self, statements: _Body) -> _Body:
        """Clear the flags before the statements, and jump after them."""
        before, after = [f"{name} = False" for name in self.used.values()], []
        for kind, name in self.used.items():
            if kind is ast.Return:
                before.append(f"{self.value} = {HOOKS}.UNSPECIFIED")
                after.append(f"if {name}: return {self.value}")
            else:
                after.append(f"if {name}: {'break' if kind is ast.Break else 'continue'}")
        return [*code("\n".join(before), self.like), *statements, *code("\n".join(after), self.like)]


class Jumps:
    def __init__(self) -> None:
        self._numbers = itertools.count(1)

    def function(self, body: _Body) -> _Body:
        return self._with_whole_returns(self._lowered(body), _MAX_COPIES)

    def _lowered(self, body: _Body) -> _Body:
        """`body`, with jumps only at its top and within `if` statements."""
        return [part for statement in body for part in self._statement(statement)]

    def _statement(self, node: ast.stmt) -> _Body:
        if isinstance(node, ast.If):
            node.body, node.orelse = self._lowered(node.body), self._lowered(node.orelse)
        elif isinstance(node, ast.For | ast.While):
            return self._loop(node)
        elif isinstance(node, ast.Match) and (chain := _as_branches(node, f"_tw_subject{next(self._numbers)}")):
            return self._lowered(chain)
        elif isinstance(node, ast.With | ast.Try | ast.TryStar | ast.Match):
            return self._block(node)
        return [node]

    def _block(self, node: Any) -> _Body:
        if isinstance(node, ast.With) and len(node.items) > 1 and has(node.body, _JUMPS):
            # An inner manager's exit may raise, which cancels the jump, and an outer one may suppress that.
            node.items, node.body = node.items[:1], [ast.copy_location(ast.With(node.items[1:], node.body), node)]
        flags = _Flags(next(self._numbers), node)
        for part in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            for field in ("body", "orelse"):
                if body := getattr(part, field, None):
                    skips = list(flags.used.values()) if field == "orelse" else []
                    body = self._closed(self._lowered(body), flags.set)
                    setattr(part, field, [_when(f"not ({' or '.join(skips)})", body, node)] if skips else body)
        return flags.around(self._finally(node) if getattr(node, "finalbody", None) else [node])

    def _finally(self, node: ast.Try) -> _Body:
        """A jump out of a `finally` takes the place of the jump or the exception that led there."""
        flags = _Flags(next(self._numbers), node)
        node.finalbody = self._closed(self._lowered(node.finalbody), flags.set)
        if not flags.used:
            return [node]
        (outer,) = code(f"try: pass\nexcept Exception:\n if not ({' or '.join(flags.used.values())}): raise", node)
        outer.body = [node]
        return flags.around([outer])

    def _loop(self, node: ast.For | ast.While) -> _Body:
        number, body, orelse = next(self._numbers), self._lowered(node.body), self._lowered(node.orelse)
        flags, going = _Flags(number, node), f"_tw_going{number}"
        can_stop = any(not isinstance(jump, ast.Continue) for jump in _jumps(body))

        def replace(jump: ast.stmt) -> _Body:
            stop = code("pass" if isinstance(jump, ast.Continue) else f"{going} = False", jump)
            return [*flags.set(jump), *stop] if isinstance(jump, ast.Return) else stop

        body = self._closed(body, replace)
        if isinstance(node, ast.For):
            node.body, node.orelse = body, []
            if not can_stop:
                return [node, *orelse]
            (taken,) = code(f"_ = _tw_item{number}", node)
            taken.targets = [node.target]
            node.target = located(ast.Name(f"_tw_item{number}", ast.Store()), node)
            node.body = [_when(going, [taken, *body], node)]
            vars(node).update(going=going, index=taken.targets[0])
            statements = [*code(f"{going} = True", node), node]
        else:
            statements = _as_trips(node, body, going, f"{AGAIN}{number}")
        return [*flags.around(statements), *([_when(going, orelse, node)] if orelse else [])]

    def _closed(self, body: _Body, replace: Callable[[ast.stmt], _Body], copies: int = _MAX_COPIES) -> _Body:
        """`body` with each jump replaced, and last on its path."""
        for place, statement in enumerate(body):
            if isinstance(statement, _JUMPS):
                return [*body[:place], *replace(statement)]
            if isinstance(statement, ast.If) and any(_jumps([statement])):
                rest = body[place + 1 :]
                open_sides = [side for side in (statement.body, statement.orelse) if not _always_leaves(side)]
                if rest and len(open_sides) > 1 and (copies := copies - 1) < 0:
                    return body[:place] + self._closed(self._flagged(statement) + rest, replace, 0)
                for side in open_sides:
                    side += copy.deepcopy(rest) if len(open_sides) > 1 else rest
                statement.body = self._closed(statement.body, replace, copies)
                statement.orelse = self._closed(statement.orelse, replace, copies)
                return body[: place + 1]
        return body

    def _flagged(self, branch: ast.If) -> _Body:
        flags = _Flags(next(self._numbers), branch)
        return flags.around(self._closed([branch], flags.set, 0))

    def _with_whole_returns(self, body: _Body, copies: int) -> _Body:
        """`body`, in which each side of an `if` returns on all of its paths or on none."""
        for place, statement in enumerate(body):
            if not (isinstance(statement, ast.If) and any(_jumps([statement]))):
                continue
            rest = body[place + 1 :]
            open_sides = [side for side in (statement.body, statement.orelse) if not _always_leaves(side)]
            is_partial = any(any(_jumps(side)) for side in open_sides)
            if is_partial and len(open_sides) > 1 and (copies := copies - 1) < 0:
                return body[:place] + self._with_whole_returns(self._flagged(statement) + rest, 0)
            for side in open_sides if is_partial else ():
                side += copy.deepcopy(rest)
            statement.body = self._with_whole_returns(statement.body, copies)
            statement.orelse = self._with_whole_returns(statement.orelse, copies)
            if is_partial:
                return body[: place + 1]
        return body


def _as_trips(node: ast.While, body: _Body, going: str, again: str) -> _Body:
    """Python makes the trips of a `while` for as long as it knows that they happen. A run-time loop makes the rest.

    while test:             again = decide(test)
        body        ->      while again is not False:
                                for _ in trips_while(again):        # One trip if `again` is True, or else ENDLESS.
                                    body
                                    again = decide(test) if going else False
    """
    test = code(f"{HOOKS}.decide(0)", node)[0].value
    test.args = [node.test]
    next_test = _when(going, [_assign(again, copy.deepcopy(test), node)], node)
    next_test.orelse = code(f"{again} = False", node)
    (outer,) = code(f"while {again} is not False:\n for _tw_trip in {HOOKS}.trips_while({again}): pass", node)
    (inner,) = outer.body
    inner.body = [*code(f"{going} = True", node), *body, next_test]
    vars(inner).update(going=again)
    return [*code(f"{going} = True", node), _assign(again, test, node), outer]


def _as_branches(node: ast.Match, subject: str) -> _Body | None:
    """A `match` as `if` statements, if its patterns are simple enough."""
    chain: _Body = []
    for case in reversed(node.cases):
        bindings: list[str] = []
        test = _test_for(case.pattern, subject, bindings)
        if test is None or (case.guard and bindings and test != "True"):
            return None
        branch, bound = _when(test, case.body, case.pattern), code("\n".join(bindings), case.pattern)
        branch.orelse = chain
        if case.guard:
            branch.test = ast.copy_location(ast.BoolOp(ast.And(), [branch.test, case.guard]), case.guard)
        else:
            branch.body, bound = bound + case.body, []
        chain = branch.body if test == "True" and not case.guard else [*bound, branch]
    return [_assign(subject, node.subject, node), *chain]


def _test_for(pattern: ast.pattern, subject: str, bindings: list[str]) -> str | None:
    tests: list[str | None]
    match pattern:
        case ast.MatchValue(value):
            return f"{subject} == {ast.unparse(value)}"
        case ast.MatchSingleton(value):
            return f"{subject} is {value}"
        case ast.MatchAs(inner, name):
            bindings += [f"{name} = {subject}"] if name else []
            return _test_for(inner, subject, bindings) if inner else "True"
        case ast.MatchClass(cls, [], []):
            return f"isinstance({subject}, {ast.unparse(cls)})"
        case ast.MatchOr(options):
            bound: list[str] = []
            word, tests = " or ", [_test_for(option, subject, bound) for option in options]
            if bound:  # Which alternative binds the names would depend on the run.
                return None
        case ast.MatchSequence(parts):
            word, tests = " and ", [f"{HOOKS}.is_sequence({subject}, {len(parts)})"]
            tests += (_test_for(part, f"{subject}[{place}]", bindings) for place, part in enumerate(parts))
        case _:
            return None
    return None if None in tests else word.join(f"({test})" for test in tests)
