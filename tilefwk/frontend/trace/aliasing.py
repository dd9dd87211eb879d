"""Which of a kernel's tensors may be the same memory, when only the run can tell.

After `y = a if n else b`, `y` is a *phi*: a cell of its own, with a copy of one of its `sources`. That is exact
until a write. The cells that may be the same memory as the written one are then stale.

Phis that are made together take their sources together, so two that are swapped are still known to be apart:

    if n: a, b = b, a           a' has sources (b, a), and b' has (a, b)
    a += 1                      b' is not stale: b is not a, and a is not b

A loop's body is traced knowing only what its carries are on the first trip. When it closes they get a second source,
what a trip leaves, and everything that the body did is checked again.

If a stale cell is used, the kernel is traced again, and each phi is then a `Reference` and no copy. That is exact, but
every read and write through one is a branch.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from tilefwk.errors import Location, TraceError
from tilefwk.ir.common import TensorType
from tilefwk.ir.graph.ops import IndexMap
from tilefwk.symbolic import Expr

if TYPE_CHECKING:
    from tilefwk.frontend.trace.recorder import Scope

AMBIGUOUS_WRITE = (
    "a tensor that may or may not share memory with another one, depending on run-time values, is written, and the "
    "other is used afterwards or is an argument; take a copy with .copy() before the loop, branch or reshape that "
    "links them"
)


class Moment(NamedTuple):
    time: int
    scopes: tuple[Scope, ...]  # The regions that are open.


class Write(NamedTuple):
    moment: Moment
    location: Location | None


class Source(NamedTuple):
    """A cell, as it was handed to a phi."""

    cell: Cell
    moment: Moment


class Referent(NamedTuple):
    """A view of a cell."""

    cell: Cell
    path: tuple[IndexMap, ...]


class Reference(NamedTuple):
    """The one of `referents` that is at place `selector`."""

    selector: Expr
    referents: tuple[Referent, ...]


@dataclass(eq=False, repr=False)
class Cell:
    """Memory that tensors are views of."""

    type: TensorType
    scope: Scope
    born: int
    frozen: str = ""  # Why it may not be written.
    junction: object = None  # The branch or loop that made it, if it is a phi.
    sources: list[Cell] = field(default_factory=list)
    reference: Reference | None = None  # If it has one, reads and writes go there, and its own value is not used.
    phis: list[tuple[Moment, Cell]] = field(default_factory=list)  # The phis that it is a source of.
    reads: dict[Scope, Moment] = field(default_factory=dict)  # The last in each region.
    writes: list[Write] = field(default_factory=list)
    stale_since: Write | None = None  # A write that a source had missed, found only when its loop closed.

    def lineage(self) -> Iterator[Cell]:
        """This cell, its sources, and theirs."""
        seen, pending = {self}, [self]
        while pending:
            yield (cell := pending.pop())
            pending += set(cell.sources) - seen
            seen.update(cell.sources)


def _misses(cell: Cell, use: Moment, write: Write) -> bool:
    """Whether `use` can come after `write`, which `cell` is older than and has not seen."""
    time, scopes = write.moment
    if cell.born > time:
        return False
    # Later in the trace, unless the two are on opposite sides of a branch.
    if use.time > time and not any(scope.sibling in scopes for scope in use.scopes):
        return True
    # Or on a later trip of a loop that holds both, and that the cell is older than.
    return any(scope.span and cell.born < scope.began and scope in use.scopes for scope in scopes)


class _Recent(dict[Cell, int]):
    """Cells in the order of the last time that something happened to each."""

    def note(self, cell: Cell, time: int) -> None:
        self.pop(cell, None)
        self[cell] = time

    def since(self, time: int) -> list[Cell]:
        return list(takewhile(lambda cell: self[cell] > time, reversed(self)))


class Aliases:
    """The reads and writes of one trace, and whether any read is of a stale cell."""

    def __init__(self) -> None:
        self.used, self.written, self._written_phis = _Recent(), _Recent(), _Recent()
        self._apart: set[tuple[Cell, Cell]] = set()
        self.went_stale = False

    def _refuse(self, write: Write) -> NoReturn:
        self.went_stale = True
        raise TraceError(AMBIGUOUS_WRITE, write.location)

    def may_share(self, first: Cell, second: Cell) -> bool:
        """Follows both back, the younger first, to see whether they can meet."""
        seen, pending = set(), [(first, second)]
        while pending:
            a, b = pending.pop()
            if a is b:
                return True
            older, younger = pair = (a, b) if a.born < b.born else (b, a)
            if pair in seen or pair in self._apart:
                continue
            seen.add(pair)
            if younger.junction is not None and younger.junction is older.junction:
                pending += zip(older.sources, younger.sources, strict=False)
            else:
                pending += [(older, source) for source in younger.sources]
        self._apart |= seen
        return False

    def link(self, phi: Cell, junction: object, *sources: Source) -> None:
        phi.junction = junction
        for source in sources:
            phi.sources.append(source.cell)
            phi.stale_since = phi.stale_since or source.cell.stale_since
            source.cell.phis.append((source.moment, phi))

    def check_fresh(self, cell: Cell, now: Moment) -> None:
        """Refuse a use of `cell` that would miss a write to the same memory. One of the two must be a phi."""
        if cell.stale_since:
            self._refuse(cell.stale_since)
        self.used.note(cell, now.time)
        for other in (self.written if cell.sources else self._written_phis).since(cell.born):
            if other is not cell and self.may_share(cell, other):
                for write in reversed(other.writes):
                    if _misses(cell, now, write):
                        self._refuse(write)

    def check_unwritten(self, phi: Cell) -> None:
        for cell in self._written_phis.since(phi.born):
            if phi in cell.lineage():
                self._refuse(cell.writes[-1])

    def note_write(self, cell: Cell, write: Write) -> None:
        cell.writes.append(write)
        self.written.note(cell, write.moment.time)
        if cell.sources:
            self._written_phis.note(cell, write.moment.time)

    def check_again(self, began: int) -> None:
        """Check what has happened since a loop `began`, now that its carries have all their sources."""
        self._apart.clear()
        used = self.used.since(began)
        phis = [cell for cell in used if cell.sources]
        for written in self.written.since(began):
            if frozen := next((cell.frozen for cell in written.lineage() if cell.frozen), ""):
                raise TraceError(frozen, written.writes[-1].location)
            for cell in used if written.sources else phis:
                if cell is not written and self.may_share(cell, written):
                    for write in written.writes:
                        self._check_against(cell, write)

    def _check_against(self, cell: Cell, write: Write) -> None:
        """To read a stale cell is an error. To hand it over is not, unless what it is handed to is read."""
        if any(_misses(cell, read, write) for read in cell.reads.values()):
            self._refuse(write)
        pending = [phi for moment, phi in cell.phis if _misses(cell, moment, write)]
        while pending:
            if (phi := pending.pop()).reads:
                self._refuse(write)
            if not phi.stale_since:
                phi.stale_since = write
                pending += [later for _, later in phi.phis]
