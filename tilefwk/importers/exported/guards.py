"""What export assumed of the sizes, as guards of the program being traced, which its IR and its exports keep."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import tilefwk as tw
from tilefwk.frontend.control.recompile import convert
from tilefwk.frontend.ops.core import as_expr
from tilefwk.frontend.trace.guards import require
from tilefwk.frozen import frozen

# What torch's guards name, besides Python's builtins.
_NAMES = {"inf": math.inf, "math": math, "torch": SimpleNamespace(sym_float=float, _sym_sqrt=math.sqrt)}


@frozen
class SizesOnly:
    """What a guard may ask of a tensor, which a program always has dense."""

    shape: tw.Shape

    def size(self) -> tw.Shape:
        return self.shape

    def stride(self) -> Sequence[Any]:
        return self.shape.strides()

    def storage_offset(self) -> int:
        return 0


def trace_guard(guard: str, sources: Mapping[str, Any], shapes: Sequence[tw.Shape]) -> None:
    """`guard` is Python, in which `L` stands for `sources`. Its error lists the `shapes`."""
    tree = ast.fix_missing_locations(_Traceable().visit(ast.parse(guard, mode="eval")))
    try:
        holds = eval(compile(tree, "<guard>", "eval"), {**_NAMES, "convert": convert, "L": sources})
    except (tw.Error, NameError) as error:
        raise tw.UnsupportedError(
            f"export assumed {guard}, which a program cannot check; export with those sizes static"
        ) from error
    listed = ", ".join(f"[{', '.join(['{}'] * len(shape))}]" for shape in shapes)
    message = f"export assumed {guard}, which is false for the shapes [{listed}]; export again with such inputs"
    require(as_expr(holds), message, *(as_expr(size) for shape in shapes for size in shape))


class _Traceable(ast.NodeTransformer):
    """`min(a, b) and not c` becomes `convert(min)(a, b) & (c == 0)`, which asks no run-time value for its truth."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        op = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
        joined: ast.expr = functools.reduce(lambda a, b: ast.BinOp(a, op, b), map(self.visit, node.values))
        return joined

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return ast.Compare(self.visit(node.operand), [ast.Eq()], [ast.Constant(0)])

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        return ast.Call(ast.Call(ast.Name("convert", ast.Load()), [node.func], []), node.args, node.keywords)
