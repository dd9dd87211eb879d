"""The small rewrite of a function's syntax that lets tracing see control flow.

Bodies stay where they are, in the same frame and on the same lines. Each statement gains calls around it:

    for i in tw.loop(n):            _tw1 = _tw0.loop(tw.loop(n), "i", ("acc", "i"), ...)
        acc = acc + x[i]     ->     for _tw1_item in _tw1.items:
                                        if _tw1.is_symbolic: <set acc and i from _tw0.values>
                                        i = _tw1_item
                                        acc = acc + x[i]
                                    else:
                                        if _tw1.is_symbolic: <set acc and i from _tw0.values>

`HOOKS` has the functions of `expressions`, and `_tw0` is this call's `statements.TracedCall`. `jumps` goes first.
"""

from __future__ import annotations

import ast
import itertools
from typing import Any

from tilefwk.frontend.control.jumps import AGAIN, HOOKS, SCOPES, Jumps, code, has, located, own_nodes
from tilefwk.frontend.control.statements import Usage

_SUSPENSIONS = (ast.Yield, ast.YieldFrom, ast.Await)


def _usage(body: list[Any], outer_names: set[str]) -> Usage:
    nodes = list(own_nodes(body))
    targets = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    plain, augmented, slots, containers, counters = (set[str]() for _ in range(5))
    for node in nodes:
        match node:
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()):
                (augmented if node in targets else plain).add(name)
            case ast.alias(name=name, asname=alias):
                plain.add(alias or name.partition(".")[0])
            case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="assign" | "move")):
                slots.add(name)
            case ast.Subscript(value=ast.Name(id=name), ctx=ast.Store()):
                (counters if node in targets else containers).add(name)
            case ast.FunctionDef() | ast.ClassDef() | ast.MatchAs() | ast.MatchStar() if node.name:
                plain.add(node.name)
    inner = [node for node in nodes if isinstance(node, (ast.comprehension, *SCOPES))]
    everything = nodes + [node for scope in inner for node in ast.walk(scope)]
    mentioned = {node.id for node in everything if isinstance(node, ast.Name)}
    mentioned |= {node.attr for node in everything if isinstance(node, ast.Attribute)}
    groups = (plain | augmented) - outer_names, augmented - plain - outer_names, slots, containers, counters, mentioned
    return Usage(*(tuple(sorted(group)) for group in groups))


def _call(function: str, like: ast.AST, *arguments: Any) -> ast.expr:
    """A call whose arguments are nodes, or constants."""
    call: ast.Call = code(f"{function}()", like)[0].value
    call.args = [each if isinstance(each, ast.expr) else located(ast.Constant(each), like) for each in arguments]
    return ast.copy_location(call, like) if isinstance(like, ast.expr) else call


def _thunk(body: ast.expr) -> ast.expr:
    thunk: ast.Lambda = code("lambda: 0", body)[0].value
    thunk.body = body
    return thunk


def _needs_frame(node: ast.AST) -> bool:
    """Whether an expression would mean something else inside a lambda."""
    return any(
        isinstance(part, (ast.NamedExpr, *_SUSPENSIONS))
        or (isinstance(part, ast.Name) and part.id in ("super", "locals", "vars"))
        for part in ast.walk(node)
    )


def _asks_for_identity(pattern: ast.AST) -> bool:
    if isinstance(pattern, ast.MatchSingleton):
        return pattern.value is not None
    return isinstance(pattern, ast.MatchClass) and not pattern.kwd_patterns


class Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._outer_names: set[str] = set()
        self._is_generator = False

    def _block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        visited = [self.visit(statement) for statement in body]
        return [part for each in visited for part in (each if isinstance(each, list) else [each])]

    def _stays_native(self, node: ast.stmt) -> bool:
        """A generator hands control to its caller, so it cannot keep a region open. Python then asks for the truth."""
        return self._is_generator and has([node], (*_SUSPENSIONS, ast.Return, ast.Break, ast.Continue))

    def _set_variables(self, test: str, usage: Usage, like: ast.AST) -> list[Any]:
        lines = [f"if {test}:", " pass"]
        for name in usage.rebound:
            lines += [f" {name} = _tw0.values.get({name!r})", f" if {name!r} not in _tw0.values: del {name}"]
        return code("\n".join(lines), like)

    def _open(self, method: str, like: ast.AST, *arguments: Any) -> tuple[str, ast.stmt]:
        site = f"_tw{next(self._numbers)}"
        (assignment,) = code(f"{site} = 0", like)
        assignment.value = _call(f"_tw0.{method}", like, *arguments)
        return site, assignment

    # Statements

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        outer = self._outer_names, self._is_generator
        (frame,) = code(f"with {HOOKS}.TracedCall() as _tw0: pass", node)
        # Declarations go first: the code that sets variables may mention a name before its declaration does.
        declarations = [each for each in own_nodes(node.body) if isinstance(each, ast.Global | ast.Nonlocal)]
        self._outer_names = {name for each in declarations for name in each.names}
        self._is_generator = has(node.body, _SUSPENSIONS)
        body = node.body + code("return", node)
        frame.body = self._block(body if self._is_generator else Jumps().function(body))
        docstring = node.body[:1] if ast.get_docstring(node, clean=False) else []
        node.body = [*docstring, *declarations, frame]
        self._outer_names, self._is_generator = outer
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        node.body = [
            self.visit(each) if isinstance(each, ast.FunctionDef | ast.ClassDef) else each for each in node.body
        ]
        return node

    def _untouched(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_TypeAlias = _untouched

    def _declared(self, node: ast.AST) -> ast.AST:
        return ast.copy_location(ast.Pass(), node)

    visit_Global = visit_Nonlocal = _declared

    def visit_For(self, node: ast.For) -> ast.AST | list[ast.stmt]:
        if self._stays_native(node):
            return self.generic_visit(node)
        usage = _usage([node.target, *node.body], self._outer_names)
        # `jumps` notes these on a loop that can stop early.
        index, going = vars(node).get("index", node.target), vars(node).get("going")
        names = {part.id for part in ast.walk(node.iter) if isinstance(part, ast.Name)}
        sources = tuple(sorted(names)) if going else ()
        index_name = index.id if isinstance(index, ast.Name) else "i"
        site, opening = self._open("loop", node, self.visit(node.iter), index_name, going, sources, *usage)
        loop, taken = code(f"for {site}_item in {site}.items: pass\n_ = {site}_item", node)
        taken.targets = [node.target]
        loop.body = [*self._set_variables(f"{site}.is_symbolic", usage, node), taken, *self._block(node.body)]
        loop.orelse = self._set_variables(f"{site}.is_symbolic", usage, node) + self._block(node.orelse)
        return [opening, loop]

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        match node:
            case ast.If(body=[ast.Raise(exc=ast.expr() as error)]) if not _needs_frame(error):
                node.test = _call(f"{HOOKS}.rejects", node, self._test(node.test), _thunk(error))
                node.orelse = self._block(node.orelse)
                return node
            case ast.If(orelse=[ast.Raise(exc=ast.expr() as error)]) if not _needs_frame(error):
                opposite = ast.copy_location(ast.UnaryOp(ast.Not(), node.test), node.test)
                return self.visit_If(ast.copy_location(ast.If(opposite, node.orelse, node.body), node))
        if self._stays_native(node):
            return self.generic_visit(node)
        usage, may_return = _usage(node.body + node.orelse, self._outer_names), has([node], ast.Return)
        site, opening = self._open("branch", node, self._test(node.test), may_return, *usage)
        sides = then, otherwise = code(f"if {site}.takes_then: pass\nif {site}.otherwise(): pass", node)
        then.body = self._block(node.body)
        otherwise.body = self._set_variables(f"{site}.is_symbolic", usage, node)
        otherwise.body += self._block(node.orelse)
        closing = self._set_variables(f"{site}.join()", usage, node)
        if may_return:
            sides = code(f"with {site}: pass\n" * 2, node)
            sides[0].body, sides[1].body = [then], [otherwise]
            closing += code(f"if {site}.has_returned: return _tw0.returns({site}.result)", node)
        return [opening, *sides, *closing]

    def visit_Return(self, node: ast.Return) -> ast.AST:
        node.value = _call("_tw0.returns", node, node.value and self.visit(node.value))
        return node

    def _watched(self, body: list[ast.stmt], like: ast.AST) -> list[ast.stmt]:
        """A body that something of the author's may catch exceptions from."""
        (watch,) = code("with _tw0.handled(): pass", like)
        watch.body = body
        return [watch]

    def visit_Try(self, node: ast.Try | ast.TryStar) -> ast.AST:
        self.generic_visit(node)
        if node.handlers:
            node.body = self._watched(node.body, node)
        return node

    visit_TryStar = visit_Try

    def visit_With(self, node: ast.With) -> ast.AST:
        self.generic_visit(node)
        node.items.append(code("with _tw0.handled(): pass", node)[0].items[0])
        return node

    def visit_Match(self, node: ast.Match) -> ast.AST:
        node.subject = self.visit(node.subject)
        if any(_asks_for_identity(part) for case in node.cases for part in ast.walk(case.pattern)):
            node.subject = _call(f"{HOOKS}.subject", node.subject, node.subject)
        for case in node.cases:
            case.guard, case.body = case.guard and self._test(case.guard), self._block(case.body)
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        default = located(ast.Constant(f"`{ast.unparse(node.test)}` does not hold"), node)
        message = node.msg if node.msg and not _needs_frame(node.msg) else default
        node.test = _call(f"{HOOKS}.holds", node, self._test(node.test), _thunk(message))
        return node

    # Expressions

    def _test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and not any(map(_needs_frame, node.values[1:])):
            return self._connect(node, [_call(f"{HOOKS}.decide", part, self._test(part)) for part in node.values])
        result: ast.expr = self.visit(node)
        return result

    def _connect(self, node: ast.BoolOp, parts: list[ast.expr]) -> ast.expr:
        *leading, result = parts
        hook = "both" if isinstance(node.op, ast.And) else "either"
        for part in reversed(leading):
            result = _call(f"{HOOKS}.{hook}", node, part, _thunk(result))
        return result

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if any(map(_needs_frame, node.values[1:])):
            return self.generic_visit(node)
        return self._connect(node, list(map(self.visit, node.values)))

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if _needs_frame(node.body) or _needs_frame(node.orelse):
            return self.generic_visit(node)
        sides = (_thunk(self.visit(side)) for side in (node.body, node.orelse))
        return _call(f"{HOOKS}.choose", node, self._test(node.test), *sides)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return _call(f"{HOOKS}.negated", node, self._test(node.operand))
        if isinstance(node.op, ast.Invert):
            return _call(f"{HOOKS}.invert", node, self.visit(node.operand))
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        (first, *rest), right = node.ops, node.comparators[0]
        is_about_none = isinstance(right, ast.Constant) and right.value is None
        is_ours = isinstance(node.left, ast.Name) and node.left.id.startswith(AGAIN)
        needs_hook = isinstance(first, ast.In | ast.NotIn | ast.Is | ast.IsNot) and not (is_about_none or is_ours)
        is_plain = not rest and not needs_hook  # Operators reach run-time values by themselves.
        if is_plain or any(map(_needs_frame, node.comparators[1:])):
            return self.generic_visit(node)
        arguments: list[Any] = [self.visit(node.left)]
        for place, (relation, right) in enumerate(zip(node.ops, node.comparators, strict=True)):
            arguments += [type(relation).__name__, _thunk(self.visit(right)) if place else self.visit(right)]
        return _call(f"{HOOKS}.compare", node, *arguments)

    def _as_text(self, node: ast.expr) -> ast.AST:
        return _call(f"{HOOKS}.text", node, _call(f"{HOOKS}.texts", node), node)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        for part in node.values:  # A format's own specification must stay a JoinedStr.
            if isinstance(part, ast.FormattedValue):
                part.value = self.visit(part.value)
        return self._as_text(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return self._as_text(node) if isinstance(node.op, ast.Mod) else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _call(f"{HOOKS}.convert", node.func, node.func)
        return node
