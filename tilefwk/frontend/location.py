"""Telling the author's frames from the compiler's."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from types import FrameType, TracebackType

from tilefwk.errors import Error, Location

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY = _PACKAGE + "nn"  # Written in the public language, so its lines are an author's lines.


def is_compiler(file: str) -> bool:
    return file.startswith(_PACKAGE) and not file.startswith(_LIBRARY)


def _frames(entry: FrameType | None) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not entry:
        yield frame
        frame = frame.f_back


def here(entry: FrameType | None = None, library: bool = True) -> Location | None:
    """The innermost line of an author's below the frame `entry`. Without `library`, a line that calls `nn` wins."""
    found = None
    for frame in _frames(entry):
        file = frame.f_code.co_filename
        if not is_compiler(file):
            found = Location(file, frame.f_lineno)
            if library or not file.startswith(_LIBRARY):
                break
    return found


def author_frames(error: BaseException) -> TracebackType | None:
    """The traceback of `error` without the compiler's frames. Gives one of our errors its line if it has none.

    A foreign exception from deep inside the compiler is a fault of ours, and keeps its frames for the report.
    """
    entries = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    kept = [entry for entry in entries if not is_compiler(entry.tb_frame.f_code.co_filename)]
    if not isinstance(error, Error):
        if not kept or kept[-1] is not entries[-1]:
            return error.__traceback__
    elif error.location is None:
        places = [Location(entry.tb_frame.f_code.co_filename, entry.tb_lineno) for entry in kept]
        own = [place for place in places if not place.file.startswith(_LIBRARY)]
        error.location = own[-1] if own else here(library=False)
    trimmed = None
    for entry in reversed(kept):
        trimmed = TracebackType(trimmed, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trimmed
