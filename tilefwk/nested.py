"""Tuples, lists and dicts within one another, as arguments, results and a kernel's variables hold tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

Keys: TypeAlias = tuple[Any, ...]  # The positions and dict keys that lead to a leaf.


def children(value: Any) -> dict[Any, Any] | None:
    """A container's entries, by position or key. A subclass of list or dict is a leaf: it may not be rebuilt."""
    if type(value) is dict:
        return value
    return dict(enumerate(value)) if isinstance(value, tuple) or type(value) is list else None


def rebuild(like: Any, entries: Iterable[Any]) -> Any:
    """A container of the same type, with the same keys."""
    if isinstance(like, dict):
        return dict(zip(like, entries, strict=True))
    return like._make(entries) if hasattr(like, "_make") else type(like)(list(entries))


def same_structure(a: Any, b: Any) -> bool:
    """Whether both are containers, and alike at the top level."""
    if children(a) is None or children(b) is None or len(a) != len(b):
        return False
    is_plain_tuple = isinstance(a, tuple) and isinstance(b, tuple) and not hasattr(a, "_make")
    return (type(a) is type(b) or is_plain_tuple) and (not isinstance(a, dict) or list(a) == list(b))


def leaves(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if (entries := children(value)) is None:
        yield keys, value
    for key, entry in (entries or {}).items():
        yield from leaves(entry, (*keys, key))


def map_leaves(value: Any, change: Callable[[Keys, Any], Any], keys: Keys = ()) -> Any:
    """A container in which no leaf changes stays the object that it was."""
    if (entries := children(value)) is None:
        return change(keys, value)
    changed = [map_leaves(entry, change, (*keys, key)) for key, entry in entries.items()]
    is_same = all(new is old for new, old in zip(changed, entries.values(), strict=True))
    return value if is_same else rebuild(value, changed)
