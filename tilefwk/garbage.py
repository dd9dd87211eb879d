"""Keep Python's collector from walking the heap again and again during a compile."""

from __future__ import annotations

import gc
import sys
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


@contextmanager
def loading(module: str) -> Iterator[None]:
    """For work that may be the first to import `module`, and with it many others.

    What they define lives to the end, so it goes straight to the oldest generation. Searching it for garbage on the way
    there is a tenth of a first compile.
    """
    is_first = module not in sys.modules and not gc.get_freeze_count()  # What the user has frozen must stay so.
    with rare_collections():
        yield
        if is_first:
            gc.freeze()
            gc.unfreeze()
