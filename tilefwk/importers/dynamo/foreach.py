"""The ops on lists of tensors that optimisers use, as an op for each tensor.

They exist to save launches. Here, stages that are independent of each other share a launch anyway.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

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


FOREACH = {op: functools.partial(_for_each, how) for name, how in _OF_ONE.items() for op in _overloads(name)}
