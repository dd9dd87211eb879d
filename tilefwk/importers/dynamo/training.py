"""Decompositions for training: those that torch lacks, and one that suits us better than its own.

Optimisers use ops on lists of tensors, to save launches. Here independent stages share a launch anyway, so each becomes
an op for each tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

_MEAN = 1  # As a `reduction`.
_SAME_NAME = (
    "abs acos add asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp expm1 floor frac lerp lgamma log "
    "log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc"
)


def _power_sum(x: torch.Tensor, ord: float = 2, dtype: Any = None) -> torch.Tensor:
    return (x.to(dtype or x.dtype).abs() ** ord).sum()


_OF_ONE: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "copy": torch.ops.aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "powsum": _power_sum,
    "zero": torch.zeros_like,
}


def _for_each(function: Callable[..., Any], *arguments: Any, **named: Any) -> list[Any]:
    """An argument that is not a list is the same for all."""
    count = next(len(each) for each in arguments if isinstance(each, list | tuple))
    columns = (each if isinstance(each, list | tuple) else [each] * count for each in arguments)
    return [function(*row, **named) for row in zip(*columns, strict=True)]


def _overloads(name: str) -> list[Any]:
    """Those that return their results. One with its factors in a tensor is left out: torch reads that on the host."""
    packet = getattr(torch.ops.aten, f"_foreach_{name}", None)
    names = [] if packet is None else [each for each in packet.overloads() if not each.endswith("out")]
    return [getattr(packet, each) for each in names if not (name.startswith("addc") and each == "Tensor")]


def _nll_loss_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: torch.Tensor,
) -> torch.Tensor:
    """A comparison fuses with the softmax's gradient, but torch's scatter would write a zero for each logit."""
    axis = min(1, x.ndim - 1)
    by_class = (-1, *[1] * (x.ndim - axis - 1))
    labels = target.reshape((*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    share = grad / total_weight if reduction == _MEAN else grad.reshape(labels.shape) if grad.ndim else grad
    share = share if weight is None else share * weight.reshape(by_class)
    labels = torch.where(labels == ignore_index, -1, labels.int())  # The forward pass has checked their range.
    classes = torch.arange(x.shape[axis], dtype=torch.int32, device=x.device).reshape(by_class)
    return torch.where(classes == labels, -share, 0)


def _replication_pad_backward(grad: torch.Tensor, x: torch.Tensor, padding: Sequence[int]) -> torch.Tensor:
    """An axis at a time, the last first, each margin's sum goes to its edge."""
    for number, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True)):
        lines = grad.movedim(axis := -1 - number, -1).float()
        head, tail = lines[..., : max(before, 0)], lines[..., lines.shape[-1] - max(after, 0) :]
        places, total = torch.arange(x.shape[axis], dtype=torch.int32), functional.pad(lines, (-before, -after))
        total = total + torch.where(places == 0, head.sum(-1, True), 0)
        grad = (total + torch.where(places == x.shape[axis] - 1, tail.sum(-1, True), 0)).movedim(-1, axis)
    return grad.to(x.dtype)


FOR_TRAINING: dict[Any, Callable[..., Any]] = {
    **{op: functools.partial(_for_each, how) for name, how in _OF_ONE.items() for op in _overloads(name)},
    torch.ops.aten.nll_loss_backward.default: _nll_loss_backward,
    torch.ops.aten.nll_loss2d_backward.default: _nll_loss_backward,
    **{getattr(torch.ops.aten, f"replication_pad{n}d_backward").default: _replication_pad_backward for n in (1, 2, 3)},
}
