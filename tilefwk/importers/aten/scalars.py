"""Arithmetic on sizes, control flow, and the assertions that tracing leaves in a graph."""

from __future__ import annotations

import math
import operator
from typing import Any

import tilefwk as tw
from tilefwk.frontend.control.recompile import convert
from tilefwk.frontend.ops.core import as_expr, require
from tilefwk.importers.aten.rule import Operands, rules
from tilefwk.nn import control

_OPERATORS = "add and_ eq floordiv ge getitem gt le lshift lt mod mul ne neg or_ pos pow rshift sub truediv abs"


def _assert(condition: Any, message: str) -> None:
    holds = condition.item() != 0 if isinstance(condition, tw.Tensor) else condition
    require(as_expr(holds), "the model asserts: " + message.replace("{", "(").replace("}", ")"))


RULES = {
    **rules(Operands.AS_GIVEN, {name: getattr(operator, name) for name in _OPERATORS.split()}, ""),
    **rules(
        Operands.AS_GIVEN,
        {
            "ceil": math.ceil,
            "floor": math.floor,
            "trunc sym_int": math.trunc,
            "sym_float": lambda x: x * 1.0,
            "sqrt sym_sqrt _sym_sqrt": lambda x: x**0.5,
            "sym_max": tw.maximum,
            "sym_min": tw.minimum,
            "sym_ite": tw.where,
            "sym_not": lambda x: x == 0,
            "sym_sum": sum,
            "cond": lambda *arguments: convert(control.cond)(*arguments),
            "while_loop": lambda *arguments: convert(control.while_loop)(*arguments),
        },
        "",
    ),
    **rules(
        Operands.AS_GIVEN,
        {
            "sym_size.int": lambda x, dim: x.shape[dim],
            "sym_numel": tw.Tensor.numel,
            "item _local_scalar_dense": tw.Tensor.item,
            "_assert_scalar _assert_async.msg": _assert,
            # Hints to torch's own compiler. What they claim of a run is also asserted.
            "_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size": lambda *_, **__: None,
        },
    ),
}
