"""Lists and dicts that a run-time branch or loop chooses between.

Tracing builds a new one, entry by entry. That is exact until one of them is changed in place, since the others would
not follow. So if another name still has one of the originals, none of them may change.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from types import FrameType
from typing import Any

from tilefwk.errors import TraceError
from tilefwk.frontend.control.snapshot import Snapshot
from tilefwk.frontend.location import is_authored, is_generated
from tilefwk.frontend.trace.recorder import Trace


def _entries(container: Any) -> list[object]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


class Copies:
    """Those that one statement has made."""

    def __init__(self) -> None:
        self._made: list[tuple[str, Any, list[Any]]] = []

    def note(self, name: str, copy: Any, *originals: Any) -> Any:
        if isinstance(copy, list | dict):
            self._made.append((name, copy, [each for each in originals if isinstance(each, list | dict)]))
        return copy

    def watch(
        self, trace: Trace, rebound: Collection[str], frame: FrameType | None = None, refilled: Mapping[str, Any] = {}
    ) -> None:
        """The variables `rebound` of `frame` have lost their old values. Those `refilled` take a copy's entries."""
        made = [entry for entry in self._made if not _is_top(entry, refilled)]
        if not made:
            return
        others = visible_to(trace, lambda owner, name: owner is not frame or name not in rebound)
        holders = {(id(each), name) for name, _, originals in made for each in originals}
        names = Counter(original for original, _ in holders)  # How many of this statement's variables held each.
        for name, copy, originals in made:
            shared = [each for each in originals if each in others or each in trace.surroundings or names[id(each)] > 1]
            if shared:
                trace.chosen[id(copy)] = copy
                _hold_still(trace, name, [copy, *shared])


def _is_top(entry: tuple[str, Any, list[Any]], refilled: Mapping[str, Any]) -> bool:
    """Whether the copy only lends its entries to a container that is refilled, and so is never seen itself."""
    name, copy, _ = entry
    return name in refilled and type(copy) is type(refilled[name]) and len(copy) == len(refilled[name])


def visible_to(trace: Trace, counts: Callable[[FrameType, str], bool]) -> Snapshot:
    """What can be reached from some of the variables of the author's running functions."""
    roots = {}
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not trace.entry:
        for name, value in frame.f_locals.items() if is_authored(frame.f_globals) else ():
            if not is_generated(name) and counts(frame, name):
                roots[f"{name} {id(frame)}"] = value
        frame = frame.f_back
    return Snapshot(roots, every=True)


def _hold_still(trace: Trace, name: str, containers: list[Any]) -> None:
    """Refuse the kernel if any of `containers` has changed by the time that it returns."""
    location, before = trace.location(), list(map(_entries, containers))

    def check() -> None:
        for old, new in zip(before, map(_entries, containers), strict=True):
            if list(map(id, old)) != list(map(id, new)):
                raise TraceError(
                    f"the run decides which {type(containers[0]).__name__} {'this' if name == 'choice' else name} is, "
                    "and one of them is changed in place afterwards; take a copy here, with list() or dict()",
                    location,
                )

    trace.last_checks.append(check)
