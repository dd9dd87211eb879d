"""What a kernel's variables hold: tensors and numbers, in tuples, lists and dicts, or nothing that can be compiled."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tilefwk.frontend.values.foreign import host_array
from tilefwk.frontend.values.scalar import scalar_kind
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.frozen import frozen
from tilefwk.nested import rebuild


@frozen
class Unbound:
    """Stands for a variable that has no value, or none that can be compiled."""

    reason: str = ""


class Placed:
    """A tile of an explicit kernel. Its place is fixed, so no branch or loop can choose which one a variable holds."""

    REMEDY = "make one tile before it with tiles.empty, and have each instruction write that one"


class _Unspecified:
    """What a function returns, before it has reached a `return`. Nothing reads it, so any value may take its place."""


UNSPECIFIED = _Unspecified()


def is_tensor(value: object) -> bool:
    return not value.is_empty if isinstance(value, Tensor) else hasattr(type(value), "__dlpack__")


def describe(value: object) -> str:
    if is_tensor(value):
        source: Any = value if isinstance(value, Tensor) else host_array(value)
        return f"a tensor of {source.dtype} {list(source.shape)}"
    if isinstance(value, Unbound):
        return "unset"
    if isinstance(value, Placed):
        return "a tile"
    if isinstance(value, tuple | list | dict):
        return f"a {type(value).__name__} of {len(value)}"
    kind = (scalar_kind(value) or type(value)).__name__
    return "None" if value is None else f"an {kind}" if kind[0] in "aeiou" else f"a {kind}"


def rebuild_or_unbound(like: Any, entries: Iterable[Any]) -> Any:
    """A container that would hold an Unbound is unbound itself."""
    entries = list(entries)
    return next((entry for entry in entries if isinstance(entry, Unbound)), None) or rebuild(like, entries)
