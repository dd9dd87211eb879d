"""The small rewrite of a function's syntax that lets tracing see control flow.

Bodies stay where they are, in the same frame and on the same lines. Each statement gains calls around it:

    for i in tw.loop(n):            _tw1 = _tw0.loop(tw.loop(n), "i", ("acc", "i"), ...)
        acc = acc + x[i]     ->     if _tw1.is_symbolic: <set acc and i from _tw0.values>
                                    for i in _tw1.items:
                                        acc = acc + x[i]
                                    else:
                                        if _tw1.leave(): <set acc and i from _tw0.values>

`_tw` holds the functions of `expressions`, and `_tw0` is this call's `statements.TracedCall`.
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from tilefwk.frontend.control.statements import Usage

HOOKS = "_tw"

_Node = TypeVar("_Node", bound=ast.AST)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_LOOPS = (ast.For, ast.While)
_MAX_COPIES = 5  # How often the rest of a body may be doubled.


def _own_nodes(nodes: Iterable[ast.AST], opaque: tuple[type, ...] = _SCOPES) -> Iterator[ast.AST]:
    """Every node of the same function."""
    found = list(nodes)
    for node in found:
        yield node
        if isinstance(node, ast.comprehension):
            found += [node.iter, *node.ifs]
        elif not isinstance(node, (ast.Name, *opaque)):
            found += ast.iter_child_nodes(node)


def _has(nodes: Iterable[ast.AST], kinds: Any, opaque: tuple[type, ...] = _SCOPES) -> bool:
    return any(isinstance(node, kinds) for node in _own_nodes(nodes, opaque))


def _usage(body: list[Any], outer_names: set[str]) -> Usage:
    nodes = list(_own_nodes(body))
    targets = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    plain, augmented, slots, containers = (set[str]() for _ in range(4))
    for node in nodes:
        match node:
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()):
                (augmented if node in targets else plain).add(name)
            case ast.alias(name=name, asname=alias):
                plain.add(alias or name.partition(".")[0])
            case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="assign" | "move")):
                slots.add(name)
            case ast.Subscript(value=ast.Name(id=name), ctx=ast.Store()) if node not in targets:
                containers.add(name)
            case ast.FunctionDef() | ast.ClassDef() | ast.MatchAs() | ast.MatchStar() if node.name:
                plain.add(node.name)
    inner = [node for node in nodes if isinstance(node, (ast.comprehension, *_SCOPES))]
    everything = nodes + [node for scope in inner for node in ast.walk(scope)]
    mentioned = {node.id for node in everything if isinstance(node, ast.Name)}
    mentioned |= {node.attr for node in everything if isinstance(node, ast.Attribute)}
    groups = ((plain | augmented) - outer_names, augmented - plain - outer_names, slots, containers, mentioned)
    return Usage(*(tuple(sorted(group)) for group in groups))


def _placed(node: _Node, like: Any) -> _Node:
    """Put a new tree on the first line of `like`."""
    for part in ast.walk(node):
        if "lineno" in part._attributes:
            vars(part).update(lineno=like.lineno, end_lineno=like.lineno, col_offset=0, end_col_offset=0)
    return node


def _code(text: str, like: ast.AST) -> list[Any]:
    return _placed(ast.parse(text), like).body


def _call(function: str, like: ast.AST, *arguments: Any) -> ast.expr:
    """A call whose arguments are nodes, or constants."""
    call: ast.Call = _code(f"{function}()", like)[0].value
    call.args = [each if isinstance(each, ast.expr) else _placed(ast.Constant(each), like) for each in arguments]
    return ast.copy_location(call, like) if isinstance(like, ast.expr) else call


def _thunk(body: ast.expr) -> ast.expr:
    thunk: ast.Lambda = _code("lambda: 0", body)[0].value
    thunk.body = body
    return thunk


def _needs_frame(node: ast.AST) -> bool:
    """Whether an expression would mean something else inside a lambda."""
    return any(
        isinstance(part, ast.NamedExpr) or (isinstance(part, ast.Name) and part.id in ("super", "locals", "vars"))
        for part in ast.walk(node)
    )


def _fold(body: list[ast.stmt], exit: type[ast.stmt], copies: int = _MAX_COPIES) -> list[ast.stmt]:
    """Move what follows an `if` with a `continue` or a `return` into the sides of it that go on.

    A `continue` is then last, and can be dropped. A `return` needs this only where a side has it on some of its paths.
    """
    opaque = _SCOPES + _LOOPS
    for place, statement in enumerate(body):
        if isinstance(statement, ast.Continue):
            return [*body[:place], ast.copy_location(ast.Pass(), statement)]
        if not (isinstance(statement, ast.If) and _has([statement], exit, opaque)):
            continue
        rest = body[place + 1 :]
        open_sides = [side for side in (statement.body, statement.orelse) if not _always_exits(side)]
        if exit is ast.Return and not any(_has(side, exit, opaque) for side in open_sides):
            open_sides, rest = [], []
        if rest and len(open_sides) > 1 and (copies := copies - 1) < 0:
            break
        for side in open_sides:
            side += copy.deepcopy(rest)
        statement.body, statement.orelse = _fold(statement.body, exit, copies), _fold(statement.orelse, exit, copies)
        if open_sides:
            return body[: place + 1]
    return body


def _always_exits(body: list[ast.stmt]) -> bool:
    last = body[-1] if body else None
    if isinstance(last, ast.If):
        return _always_exits(last.body) and _always_exits(last.orelse)
    return isinstance(last, ast.Continue | ast.Return | ast.Raise)


class Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._outer_names: set[str] = set()
        self._enclosing: list[str] = []  # The statements from the innermost loop inwards.

    def _block(self, body: list[ast.stmt], enclosing: list[str]) -> list[ast.stmt]:
        outer, self._enclosing = self._enclosing, enclosing
        visited = [self.visit(statement) for statement in body]
        self._enclosing = outer
        return [part for each in visited for part in (each if isinstance(each, list) else [each])]

    def _set_variables(self, test: str, usage: Usage, like: ast.AST) -> list[Any]:
        lines = [f"if {test}:", " pass"]
        for name in usage.rebound:
            lines += [f" {name} = _tw0.values.get({name!r})", f" if {name!r} not in _tw0.values: del {name}"]
        return _code("\n".join(lines), like)

    def _open(self, method: str, like: ast.AST, *arguments: Any) -> tuple[str, ast.stmt]:
        site = f"_tw{next(self._numbers)}"
        (assignment,) = _code(f"{site} = 0", like)
        assignment.value = _call(f"_tw0.{method}", like, *arguments)
        return site, assignment

    # Statements

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if _has(node.body, ast.Yield | ast.YieldFrom):
            return node
        outer = self._outer_names
        (frame,) = _code("with _tw.TracedCall() as _tw0: pass", node)
        # Declarations go first: the code that sets variables may mention a name before its declaration does.
        declarations = [each for each in _own_nodes(node.body) if isinstance(each, ast.Global | ast.Nonlocal)]
        self._outer_names = {name for each in declarations for name in each.names}
        frame.body = self._block(_fold(node.body + _code("return", node), ast.Return), [])
        node.body, self._outer_names = [*declarations, frame], outer
        return node

    def _untouched(self, node: ast.AST) -> ast.AST:
        return node

    visit_ClassDef = visit_AsyncFunctionDef = _untouched

    def _declared(self, node: ast.AST) -> ast.AST:
        return ast.copy_location(ast.Pass(), node)

    visit_Global = visit_Nonlocal = _declared

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        usage = _usage([node.target, *node.body], self._outer_names)
        index_name = node.target.id if isinstance(node.target, ast.Name) else "i"
        site, opening = self._open("loop", node, self.visit(node.iter), index_name, *usage)
        node.iter = _code(f"{site}.items", node)[0].value
        node.body = self._block(_fold(node.body, ast.Continue), [site])
        node.orelse = self._set_variables(f"{site}.leave()", usage, node) + self._block(node.orelse, self._enclosing)
        return [opening, *self._set_variables(f"{site}.is_symbolic", usage, node), node]

    def visit_While(self, node: ast.While) -> ast.AST:
        node.test = self._test(node.test)
        node.body, node.orelse = (
            self._block(_fold(node.body, ast.Continue), []),
            self._block(node.orelse, self._enclosing),
        )
        return node

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        match node:
            case ast.If(body=[ast.Raise(exc=ast.expr() as error)]) if not _needs_frame(error):
                node.test = _call("_tw.rejects", node, self._test(node.test), _thunk(error))
                node.orelse = self._block(node.orelse, self._enclosing)
                return node
            case ast.If(orelse=[ast.Raise(exc=ast.expr() as error)]) if not _needs_frame(error):
                opposite = ast.copy_location(ast.UnaryOp(ast.Not(), node.test), node.test)
                return self.visit_If(ast.copy_location(ast.If(opposite, node.orelse, node.body), node))
        usage, may_return = _usage(node.body + node.orelse, self._outer_names), _has([node], ast.Return)
        if may_return:  # Only the result is merged then, so objects that the caller may see must stay as they are.
            usage = usage._replace(slots=(), containers=())
        site, opening = self._open("branch", node, self._test(node.test), *usage)
        sides = then, otherwise = _code(f"if {site}.takes_then: pass\nif {site}.otherwise(): pass", node)
        then.body = self._block(node.body, [*self._enclosing, site])
        otherwise.body = self._set_variables(f"{site}.is_symbolic", usage, node)
        otherwise.body += self._block(node.orelse, [*self._enclosing, site])
        closing = self._set_variables(f"{site}.join()", usage, node)
        if may_return:
            sides = _code(f"with {site}: pass\n" * 2, node)
            sides[0].body, sides[1].body = [then], [otherwise]
            closing += _code(f"if {site}.has_returned: return _tw0.returns({site}.result)", node)
        return [opening, *sides, *closing]

    def visit_Return(self, node: ast.Return) -> ast.AST:
        node.value = _call("_tw0.returns", node, node.value and self.visit(node.value))
        return node

    def _jump(self, node: ast.stmt) -> list[ast.stmt]:
        word = type(node).__name__.lower()
        return [*_code(f"_tw0.jump({', '.join([repr(word), *self._enclosing])})", node), node]

    visit_Break = visit_Continue = _jump

    def visit_Try(self, node: ast.Try) -> ast.AST:
        self.generic_visit(node)
        for handler in node.handlers:
            handler.body[:0] = _code("_tw0.caught()", handler)
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        default = _placed(ast.Constant(f"`{ast.unparse(node.test)}` does not hold"), node)
        message = node.msg if node.msg and not _needs_frame(node.msg) else default
        node.test = _call("_tw.holds", node, self._test(node.test), _thunk(message))
        return node

    # Expressions

    def _test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and not any(map(_needs_frame, node.values[1:])):
            return self._connect(node, [_call("_tw.decide", part, self._test(part)) for part in node.values])
        result: ast.expr = self.visit(node)
        return result

    def _connect(self, node: ast.BoolOp, parts: list[ast.expr]) -> ast.expr:
        *leading, result = parts
        for part in reversed(leading):
            result = _call("_tw.both" if isinstance(node.op, ast.And) else "_tw.either", node, part, _thunk(result))
        return result

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if any(map(_needs_frame, node.values[1:])):
            return self.generic_visit(node)
        return self._connect(node, list(map(self.visit, node.values)))

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if _needs_frame(node.body) or _needs_frame(node.orelse):
            return self.generic_visit(node)
        sides = (_thunk(self.visit(side)) for side in (node.body, node.orelse))
        return _call("_tw.choose", node, self._test(node.test), *sides)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return _call("_tw.negated", node, self._test(node.operand))
        if isinstance(node.op, ast.Invert):
            return _call("_tw.invert", node, self.visit(node.operand))
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        is_plain = len(node.ops) == 1 and not isinstance(node.ops[0], ast.In | ast.NotIn)
        if is_plain or any(map(_needs_frame, node.comparators[1:])):
            return self.generic_visit(node)
        arguments: list[Any] = [self.visit(node.left)]
        for place, (relation, right) in enumerate(zip(node.ops, node.comparators, strict=True)):
            arguments += [type(relation).__name__, _thunk(self.visit(right)) if place else self.visit(right)]
        return _call("_tw.compare", node, *arguments)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _call("_tw.convert", node.func, node.func)
        return node
