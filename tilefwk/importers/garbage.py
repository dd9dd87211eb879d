"""Keep Python's collector from walking torch's heap again and again."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS = 100_000  # Between two collections of young objects. A full one then comes after ten million.


@contextmanager
def rare_collections() -> Iterator[None]:
    """For work that makes many small objects, and few cycles.

    torch and transformers keep about a million objects alive, and each full collection visits them all. At Python's
    default rate that is a fifth of the time to compile a large model.
    """
    young, *older = gc.get_threshold()
    if not 0 < young < _ALLOCATIONS:  # The user has seen to it, or another thread has and will undo it.
        yield
        return
    gc.set_threshold(_ALLOCATIONS, *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
