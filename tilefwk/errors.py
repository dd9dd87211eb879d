"""The errors tilefwk raises. Each gives the author's line, the actual numbers and a remedy."""

from __future__ import annotations

import linecache
from typing import NamedTuple

_LONGEST_QUOTE = 200


class Location(NamedTuple):
    """A line of the author's source."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def text(self) -> str:
        """The line itself, or nothing where the source is not at hand."""
        line = linecache.getline(self.file, self.line).strip()
        return line if len(line) <= _LONGEST_QUOTE else f"{line[:_LONGEST_QUOTE]}..."

    @property
    def path(self) -> tuple[Location, ...]:
        """The lines that called its function, outermost first, and then itself."""
        return (self,)

    def called_from(self, *callers: Location) -> Location:
        """The same line, inside calls at `callers` too."""
        called = _CalledLocation(*self)
        called.callers = (*callers, *self.path[:-1])
        return called


class _CalledLocation(Location):
    """It equals the bare line and prints as that does, so only what asks for the `path` can tell."""

    callers: tuple[Location, ...]

    @property
    def path(self) -> tuple[Location, ...]:
        return (*self.callers, Location(*self))


class Error(Exception):
    """Base of every tilefwk error."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location

    def __str__(self) -> str:
        if self.location is None:
            return self.message
        quoted = f"\n    {text}" if (text := self.location.text) else ""
        return f"{self.location}: {self.message}{quoted}"


class ShapeError(Error, ValueError):
    """Shapes do not fit together, or a size is outside its declared range."""


class AxisError(ShapeError, IndexError):
    """A tensor lacks the axis that is named. The array API asks for an IndexError."""


class DTypeError(Error, TypeError):
    """A dtype is not the one that an argument or an op needs."""


class BoundsError(Error, IndexError):
    """An index or an access is out of range."""


class TraceError(Error, RuntimeError):
    """The kernel does something in Python that cannot be compiled."""


class CapacityError(Error, ValueError):
    """Something does not fit in a buffer, or is past a stated limit."""


class HazardError(Error, RuntimeError):
    """The result would depend on timing or on unwritten memory, or the program would hang."""


class ParseError(Error, ValueError):
    """IR text or an export folder is malformed."""


class UnsupportedError(Error, NotImplementedError):
    """The target has no exact way to do this."""


class BackendError(Error, RuntimeError):
    """A toolchain or a device is missing, or failed."""
