"""Distances between rows, and contractions over several axes."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any

import tilefwk as tw
from tilefwk.importers.aten.promotion import converted
from tilefwk.importers.aten.reductions import norm
from tilefwk.importers.aten.rule import Operands, rules
from tilefwk.nn.common import wide


def _cdist(x: tw.Tensor, y: tw.Tensor, p: float, compute_mode: int | None = None) -> Any:
    return norm(wide(x)[..., None, :] - wide(y)[..., None, :, :], p, -1)


def _pdist(x: tw.Tensor, p: float = 2) -> tw.Tensor:
    """The upper triangle of `cdist`, row by row. The rest goes to a place past the last."""
    n = x.shape[0]
    count, row, column = n * (n - 1) // 2, tw.arange(n)[:, None], tw.arange(n)
    places = tw.where(column > row, row * n - (row + 1) * (row + 2) // 2 + column, count)
    return tw.scatter(tw.zeros(count + 1), places.reshape(n * n), _cdist(x, x, p).reshape(n * n))[:count]


def _addbmm(bias: tw.Tensor, a: tw.Tensor, b: tw.Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    a, b, bias = (wide(x) if x.dtype.is_float else x for x in (a, b, bias))
    product = tw.tensordot(a, b, ((0, 2), (0, 1))) * converted(alpha, a.dtype)
    return product if beta == 0 else product + bias * converted(beta, a.dtype)


def _trilinear(*arguments: Any) -> tw.Tensor:
    """Three tensors, the axes that each lacks, and those that are summed."""
    tensors, lacking, summed = arguments[:3], arguments[3:6], arguments[6]
    labels = string.ascii_letters[: tensors[0].ndim + len(lacking[0])]

    def without(axes: Sequence[int]) -> str:
        return "".join(label for label in labels if label not in [labels[axis] for axis in axes])

    widened = (wide(x) if x.dtype.is_float else x for x in tensors)
    return tw.einsum(f"{','.join(map(without, lacking))}->{without(summed)}", *widened)


RULES = rules(
    Operands.AS_GIVEN, {"_cdist_forward": _cdist, "_pdist_forward": _pdist, "addbmm": _addbmm, "_trilinear": _trilinear}
)
