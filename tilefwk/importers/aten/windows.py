"""Pooling, resizing and padding with edges."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tilefwk as tw
from tilefwk.frontend.control.recompile import convert
from tilefwk.importers.aten.rule import Operands, pad_widths, rules
from tilefwk.nn.windows import gradients, pooling
from tilefwk.nn.windows.resizing import resize

_BACKWARD = "max", "avg", "adaptive_max", "adaptive_avg"


def _with_indices(max_pool: Callable[..., Any], *arguments: Any) -> Any:
    return max_pool(*arguments, return_indices=True)


def _pooling(rank: int) -> dict[str, Callable[..., Any]]:
    """The ops take what the functions do, in the same order."""
    names = {kind: f"{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_max", "adaptive_avg")}
    of = {kind: convert(getattr(pooling, name)) for kind, name in names.items()}
    back = {kind: functools.partial(convert(getattr(gradients, f"{kind}_pool")), rank) for kind in _BACKWARD}
    return {
        f"{names['max']}_with_indices_backward": back["max"],
        f"{names['adaptive_max']}_backward": back["adaptive_max"],
        f"{names['avg']}_backward": back["avg"],
        f"_{names['adaptive_avg']}_backward": back["adaptive_avg"],
        names["max"]: of["max"],
        names["max"] + "_with_indices": functools.partial(_with_indices, of["max"]),
        names["avg"]: of["avg"],
        names["adaptive_max"]: functools.partial(_with_indices, of["adaptive_max"]),
        f"{names['adaptive_avg']} _{names['adaptive_avg']}": of["adaptive_avg"],
    }


def _replication_pad(x: tw.Tensor, pad: Sequence[Any]) -> tw.Tensor:
    pairs = pad_widths(x, pad)
    padded = tw.pad(x, [(tw.maximum(a, 0), tw.maximum(b, 0)) for a, b in pairs], mode="edge")
    return padded[
        tuple(slice(tw.maximum(-a, 0), n + tw.minimum(b, 0)) for (a, b), n in zip(pairs, padded.shape, strict=True))
    ]


RULES = {
    **rules(Operands.AS_GIVEN, _pooling(1) | _pooling(2) | _pooling(3)),
    **rules(Operands.AS_GIVEN, {"replication_pad1d replication_pad2d replication_pad3d": _replication_pad}),
    **rules(Operands.AS_GIVEN, {"resize": convert(resize)}, namespace="tilefwk_import."),
}
