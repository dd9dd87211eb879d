"""Grouped matmuls and triangular systems."""

from __future__ import annotations

from typing import Any

import tilefwk as tw
from tilefwk import nn
from tilefwk.frontend.control.recompile import convert
from tilefwk.importers.aten.rule import Operands, rules
from tilefwk.nn.common import TensorLike, to, wide
from tilefwk.nn.experts.products import grouped_by_depth
from tilefwk.nn.recurrent import unit_triangular_inverse


def _by_rows(x: tw.Tensor, weights: tw.Tensor, ends: tw.Tensor) -> tw.Tensor:
    """`weights` sets the precision, since it may have been cast."""
    starts = tw.concat([tw.zeros(1, ends.dtype), ends])[:-1]
    product: tw.Tensor = convert(nn.grouped_matmul)(to(x, weights.dtype), weights, ends - starts)
    return product


def _grouped_mm(a: tw.Tensor, b: tw.Tensor, offs: TensorLike = None, bias: None = None, out_dtype: Any = None) -> Any:
    """An operand of rank 2 is cut at `offs`. torch itself refuses a bias, and a dtype other than that of `a`."""
    if a.ndim == 2:
        return _by_rows(a, b, offs) if b.ndim == 3 else convert(grouped_by_depth)(a, b, offs)
    return tw.matmul(to(a, b.dtype), b) if b.ndim == 3 else _by_rows(b.mT, a.mT, offs).mT


def _grouped_mm_backward(x: tw.Tensor, weights: tw.Tensor, ends: tw.Tensor, gradient: tw.Tensor) -> Any:
    return _grouped_mm(gradient, weights.mT, ends), _grouped_mm(x.mT, gradient, ends)


def _solve_triangular(
    a: tw.Tensor, b: tw.Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> tw.Tensor:
    """By the inverse, which is matmuls, where substitution would be a step for each row."""
    lower = wide(a.mT if upper else a)
    order = tw.arange(lower.shape[-1])
    diagonal: Any = 1 if unitriangular else tw.sum(tw.where(order[:, None] == order, lower, 0), -2, keepdims=True)
    inverse = convert(unit_triangular_inverse)(lower / diagonal, lower.shape[-1])
    inverse = inverse if unitriangular else inverse / diagonal.mT
    inverse = inverse.mT if upper else inverse
    return tw.matmul(inverse, wide(b)) if left else tw.matmul(wide(b), inverse)


RULES = {
    **rules(Operands.AS_GIVEN, {"_grouped_mm": _grouped_mm, "linalg_solve_triangular": _solve_triangular}),
    # torch traces its own op only in bfloat16, so transformers puts these in its place for other dtypes.
    **rules(
        Operands.AS_GIVEN,
        {"grouped_mm_fallback": _grouped_mm, "grouped_mm_fallback_backward": _grouped_mm_backward},
        namespace="transformers.",
    ),
}
