"""Times, sizes, lines and remarks, as a person reads them."""

from __future__ import annotations

import math
from pathlib import PurePath

from tilefwk.errors import Location
from tilefwk.ir.remarks import Remark
from tilefwk.sim.timing.records import CallSizes, Extent
from tilefwk.symbolic import Formula, bounds
from tilefwk.target import KIB

_LIBRARY = str(PurePath(__file__).parents[2] / "nn")
_SHOWN_CALLERS = 2
_LARGE = 1 << 30  # A bound past this comes from a dtype, and says nothing.


def duration(us: float) -> str:
    return f"{us / 1000:.4g} ms" if us >= 10_000 else f"{us:.4g} us" if us >= 10 else f"{us:.2f} us"


def amount(nbytes: float) -> str:
    power = min(int(math.log(max(nbytes, 1), KIB)), 4)
    return f"{nbytes / KIB**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def counted(count: float, noun: str) -> str:
    ending = "" if round(count) == 1 else "es" if noun.endswith("ch") else "s"
    return f"{round(count):,} {noun}{ending}"


def shape(extent: Extent) -> str:
    return f"{extent.rows} x {extent.cols} {extent.dtype}"


def authors_path(location: Location | None) -> tuple[Location, ...]:
    """From the kernel's own line inwards. What `nn` does belongs to the line that called it."""
    path = location.path if location else ()
    return tuple(line for line in path if not line.file.startswith(_LIBRARY)) or path


def short(line: Location) -> str:
    return f"{PurePath(line.file).name}:{line.line}"


def place(location: Location | None) -> str:
    """A line, after the nearest of those that called it, as in `model.py:30 > 12 > layers.py:7`."""
    path = authors_path(location)[-1 - _SHOWN_CALLERS :]
    steps = (str(line.line) if at and path[at - 1].file == line.file else short(line) for at, line in enumerate(path))
    return " > ".join(steps) or "no source line"


def innermost(location: Location | None) -> str:
    return place(authors_path(location)[-1] if location else None)


def source(location: Location | None) -> str:
    return authors_path(location)[-1].text if location else ""


def sentence(text: str) -> str:
    return f"{text}." if text.startswith("tw.") else f"{text[:1].upper()}{text[1:]}."


def spelled(remark: Remark, sizes: CallSizes) -> str:
    """At the sizes of one call."""

    def spell(value: object) -> object:
        if isinstance(value, Location):
            return innermost(value)
        if isinstance(value, tuple):
            return f"[{', '.join(str(spell(each)) for each in value)}]"
        if isinstance(value, Formula) and isinstance(value := sizes.known(value), Formula):
            return f"<={most}" if (most := bounds(value)[1]) < _LARGE else "?"
        return value

    return remark.reason.text.format(*map(spell, remark.values))
