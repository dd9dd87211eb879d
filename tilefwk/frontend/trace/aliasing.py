"""Which of a kernel's tensors may be the same memory, when only the run can tell.

After `y = a if n else b`, `y` is a *phi*: a cell of its own, with a copy of one of its `sources`. That is exact
until a write. The cells that may be the same memory as the written one are then stale, and using them is an error.

Phis that are made together take their sources together, so two that are swapped are still known to be apart:

    if n: a, b = b, a           a' has sources (b, a), and b' has (a, b)
    a += 1                      b' is not stale: b is not a, and a is not b

Where a condition tells which cell a phi is, a write goes through to that cell too, so it does not go stale.

A loop's body is traced knowing only what its carries are on the first trip. When it closes they get a second source,
what a trip leaves, and everything that the body did is judged again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

from tilefwk.errors import Location, TraceError
from tilefwk.ir.common import TensorType
from tilefwk.symbolic import Expr

if TYPE_CHECKING:
    from tilefwk.frontend.trace.recorder import Scope

_AMBIGUOUS_WRITE = (
    "this writes a tensor that may or may not share memory with another one, depending on run-time values, and the "
    "other is used afterwards or is an argument; take a copy with .copy() before the loop, branch or reshape that "
    "links them"
)


class Moment(NamedTuple):
    time: int
    scopes: tuple[Scope, ...]  # The regions that are open.


class Write(NamedTuple):
    moment: Moment
    location: Location | None
    reached: set[Cell]  # The cells that have the new contents.


class Source(NamedTuple):
    """A cell, as it was handed to a phi."""

    cell: Cell
    moment: Moment
    is_whole: bool = False  # All of it, and not a view.


class Equality(NamedTuple):
    """A phi is all of `cell` when `condition` holds. Otherwise it is one of `others`."""

    condition: Expr
    cell: Cell
    others: Sequence[Cell]


@dataclass(eq=False, repr=False)
class Cell:
    """Memory that tensors are views of."""

    type: TensorType
    scope: Scope
    born: int
    frozen: str = ""  # Why it may not be written.
    junction: object = None  # What phis that are made together have in common.
    sources: list[Cell] = field(default_factory=list)
    equals: list[Equality] = field(default_factory=list)
    heirs: list[tuple[Moment, Cell]] = field(default_factory=list)  # The phis that it is a source of.
    reads: dict[Scope, Moment] = field(default_factory=dict)  # The last in each region.
    writes: list[Write] = field(default_factory=list)
    spoiled: Write | None = None  # The write that had made a source stale, if that was found too late to refuse it.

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
    if cell.born > time or cell in write.reached:
        return False
    if use.time > time and not any(scope.rival in scopes for scope in use.scopes):
        return True
    return any(scope.span and cell.born < scope.began and scope in use.scopes for scope in scopes)


class _Recent(dict[Cell, int]):
    """Cells in the order of the last time that something happened to each."""

    def note(self, cell: Cell, time: int) -> None:
        self.pop(cell, None)
        self[cell] = time

    def since(self, time: int) -> list[Cell]:
        return list(takewhile(lambda cell: self[cell] > time, reversed(self)))


class Aliases:
    def __init__(self) -> None:
        self.used, self.written, self._written_phis = _Recent(), _Recent(), _Recent()
        self._apart: set[tuple[Cell, Cell]] = set()
        self._relied_on: list[tuple[Cell, Cell, Location | None]] = []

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

    def rely_on(self, equality: Equality, location: Location | None) -> None:
        """It is an error if a later trip of a loop makes the cell one of the others."""
        self._relied_on += [(equality.cell, other, location) for other in equality.others]

    def link(self, heir: Cell, junction: object, *sources: Source) -> None:
        heir.junction = junction
        for source in sources:
            heir.sources.append(source.cell)
            heir.spoiled = heir.spoiled or source.cell.spoiled
            source.cell.heirs.append((source.moment, heir))

    def check_fresh(self, cell: Cell, now: Moment) -> None:
        if cell.spoiled:
            raise TraceError(_AMBIGUOUS_WRITE, cell.spoiled.location)
        self.used.note(cell, now.time)
        for other in (self.written if cell.sources else self._written_phis).since(cell.born):
            if other is not cell and self.may_share(cell, other):
                for write in reversed(other.writes):
                    if _misses(cell, now, write):
                        raise TraceError(_AMBIGUOUS_WRITE, write.location)

    def note_write(self, cell: Cell, write: Write) -> None:
        cell.writes.append(write)
        self.written.note(cell, write.moment.time)
        if cell.sources:
            self._written_phis.note(cell, write.moment.time)

    def judge_again(self, began: int) -> None:
        """Check what has happened since a loop `began`, now that its carries have all their sources."""
        self._apart.clear()
        for first, second, location in self._relied_on:
            if self.may_share(first, second):
                raise TraceError(_AMBIGUOUS_WRITE, location)
        used = self.used.since(began)
        phis = [cell for cell in used if cell.sources]
        for written in self.written.since(began):
            if frozen := max(cell.frozen for cell in written.lineage()):
                raise TraceError(frozen, written.writes[-1].location)
            for cell in used if written.sources else phis:
                if cell is not written and self.may_share(cell, written):
                    for write in written.writes:
                        _judge(cell, write)


def _judge(cell: Cell, write: Write) -> None:
    """To read a stale cell is an error. To hand it over is not, unless what it is handed to is read."""
    if any(_misses(cell, read, write) for read in cell.reads.values()):
        raise TraceError(_AMBIGUOUS_WRITE, write.location)
    pending = [heir for moment, heir in cell.heirs if _misses(cell, moment, write)]
    while pending:
        if (heir := pending.pop()).reads:
            raise TraceError(_AMBIGUOUS_WRITE, write.location)
        if not heir.spoiled:
            heir.spoiled = write
            pending += [later for _, later in heir.heirs]
