"""Telling the author's frames from the compiler's."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from types import FrameType, TracebackType
from typing import Any, ParamSpec, TypeVar

from tilefwk.errors import Error, Location
from tilefwk.frontend.hints import note_for

_LIBRARIES = frozenset(sys.stdlib_module_names) | {"numpy", "torch", "sympy", "ml_dtypes", "tilefwk"}

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _is_nn(module: str | None) -> bool:
    return (module or "").startswith("tilefwk.nn")


@functools.lru_cache(1 << 12)  # Each op that is traced asks this of a dozen frames.
def _is_authored(module: str | None) -> bool:
    return not is_library(module) or _is_nn(module)


def is_authored(space: Mapping[str, Any]) -> bool:
    """Whether a module is a kernel author's. `nn` is written in the public language, so it counts."""
    return _is_authored(space.get("__name__"))


def is_generated(name: str) -> bool:
    """Whether a variable is one that the rewrite of control flow adds to an author's function."""
    return name.startswith("_tw")


def is_called_by_author(frame: FrameType | None) -> bool:
    """Whether `frame` is an author's, or a library's that works for one and not for the compiler."""
    while frame is not None and not _is_authored(module := frame.f_globals.get("__name__", "")):
        if module.startswith("tilefwk"):
            return False
        frame = frame.f_back
    return frame is not None


def here(entry: FrameType | None = None) -> Location | None:
    """The innermost line of an author's below the frame `entry`. One in `nn` counts only if there is no other.

    With an `entry`, the location's `path` also has the author's lines between that frame and this one.
    """
    lines, in_nn = list[Location](), None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not entry and (entry or not lines):
        if _is_authored(module := frame.f_globals.get("__name__")):
            location = Location(frame.f_code.co_filename, frame.f_lineno)
            if _is_nn(module):
                in_nn = in_nn or location
            elif location not in lines[-1:]:  # A lambda or a generator is on the line that runs it.
                lines.append(location)
        frame = frame.f_back
    if len(lines) > 1:
        return lines[0].called_from(*reversed(lines[1:]))
    return lines[0] if lines else in_nn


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
    if isinstance(error, Error):
        kept = [entry for entry in kept if not _is_nn(entry.tb_frame.f_globals.get("__name__"))]
        if error.location is None:
            error.location = Location(kept[-1].tb_frame.f_code.co_filename, kept[-1].tb_lineno) if kept else here()
    elif note := note_for(error):
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
    elif not kept or (kept[-1] is not entries[-1] and entries[-1].tb_frame.f_code.co_name != "__getattr__"):
        return error.__traceback__
    trimmed = None
    for entry in reversed(kept):
        trimmed = TracebackType(trimmed, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trimmed


def entry_point(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """For a function that authors call: its errors show their frames, and not the compiler's."""

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            raise error.with_traceback(author_frames(error))  # noqa: B904

    return call
