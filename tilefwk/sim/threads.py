"""Plays the blocks of a launch on several threads. NumPy lets go of the interpreter while it works on a large tile.

The simulator takes as many threads as NumPy's BLAS may use, and holds BLAS to one meanwhile: a tile is too small to
share out, and a product's last bits could depend on how it was.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

_MOST_THREADS = 4  # Past this they only queue for the interpreter.


class _Blas:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._allowed: list[int] = []

    @cached_property
    def _libraries(self) -> list[Any]:
        from threadpoolctl import ThreadpoolController  # It searches the process, which a small kernel need not await.

        return list(ThreadpoolController().select(user_api="blas").lib_controllers)

    @contextmanager
    def borrow_threads(self) -> Iterator[int]:
        """How many threads the caller may use. One that comes while another has them gets only its own."""
        with self._lock:
            if is_first := not self._holders:
                self._allowed = [library.num_threads or 1 for library in self._libraries]
                for library in self._libraries:
                    library.set_num_threads(1)
            self._holders += 1
        try:
            yield min(*self._allowed, _MOST_THREADS) if is_first and self._allowed else 1
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    for library, count in zip(self._libraries, self._allowed, strict=True):
                        library.set_num_threads(count)


BLAS = _Blas()


def run_together(jobs: Sequence[Callable[[], None]]) -> None:
    """The first job runs on this thread. All have ended when it returns or raises."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(len(jobs) - 1) as pool:
        others = [pool.submit(np.errstate(all="ignore")(job)) for job in jobs[1:]]
        jobs[0]()
        for other in others:
            other.result()
