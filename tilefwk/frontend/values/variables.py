"""What a kernel's variables hold: tensors and numbers, in tuples, lists and dicts, or nothing that can be compiled."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tilefwk.frontend.values.scalar import scalar_kind
from tilefwk.frontend.values.tensor import Tensor, host_array


@dataclass(frozen=True)
class Unbound:
    """Stands for a variable that has no value, or none that can be compiled."""

    reason: str = ""


def is_tensor(value: object) -> bool:
    return not value.is_empty if isinstance(value, Tensor) else hasattr(type(value), "__dlpack__")


def describe(value: object) -> str:
    if is_tensor(value):
        source: Any = value if isinstance(value, Tensor) else host_array(value)
        return f"a tensor of {source.dtype} {list(source.shape)}"
    if isinstance(value, Unbound):
        return "unset"
    if isinstance(value, tuple | list | dict):
        return f"a {type(value).__name__} of {len(value)}"
    kind = (scalar_kind(value) or type(value)).__name__
    return "None" if value is None else f"an {kind}" if kind[0] in "aeiou" else f"a {kind}"


def children(value: Any) -> list[Any] | None:
    """The entries of a tuple, a list or a dict."""
    if isinstance(value, tuple) or type(value) in (list, dict):
        return list(value.values() if isinstance(value, dict) else value)
    return None


def same_structure(a: Any, b: Any) -> bool:
    if children(a) is None or children(b) is None or len(a) != len(b):
        return False
    is_plain_tuple = isinstance(a, tuple) and isinstance(b, tuple) and not hasattr(a, "_make")
    return (type(a) is type(b) or is_plain_tuple) and (not isinstance(a, dict) or list(a) == list(b))


def rebuild(like: Any, entries: Iterable[Any]) -> Any:
    entries = list(entries)
    for entry in entries:
        if isinstance(entry, Unbound):
            return entry
    if isinstance(like, dict):
        return dict(zip(like, entries, strict=True))
    return like._make(entries) if hasattr(like, "_make") else type(like)(entries)
