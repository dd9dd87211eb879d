"""Telling the author's frames from the compiler's."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from types import FrameType, TracebackType
from typing import Any

from tilefwk.errors import Error, Location

_LIBRARIES = frozenset(sys.stdlib_module_names) | {"numpy", "torch", "sympy", "ml_dtypes", "tilefwk"}


def is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _is_nn(space: Mapping[str, Any]) -> bool:
    return str(space.get("__name__")).startswith("tilefwk.nn")


def is_authored(space: Mapping[str, Any]) -> bool:
    """Whether a module is a kernel author's. `nn` is written in the public language, so it counts."""
    return not is_library(space.get("__name__")) or _is_nn(space)


def here(entry: FrameType | None = None, library: bool = True) -> Location | None:
    """The innermost line of an author's below the frame `entry`. Without `library`, a line that calls `nn` wins."""
    found = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not entry:
        if is_authored(frame.f_globals):
            found = Location(frame.f_code.co_filename, frame.f_lineno)
            if library or not _is_nn(frame.f_globals):
                break
        frame = frame.f_back
    return found


def author_frames(error: BaseException) -> TracebackType | None:
    """The traceback of `error` without the compiler's frames. Gives one of our errors its line if it has none.

    A foreign exception from inside the compiler is a fault of ours, and keeps its frames for the report.
    """
    entries = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    kept = [entry for entry in entries if is_authored(entry.tb_frame.f_globals)]
    if not isinstance(error, Error):
        if not kept or kept[-1] is not entries[-1]:
            return error.__traceback__
    elif error.location is None:
        own = [entry for entry in kept if not _is_nn(entry.tb_frame.f_globals)]
        error.location = (
            Location(own[-1].tb_frame.f_code.co_filename, own[-1].tb_lineno) if own else here(library=False)
        )
    trimmed = None
    for entry in reversed(kept):
        trimmed = TracebackType(trimmed, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trimmed
