"""What the timing model records of each launch."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import field
from functools import cached_property
from typing import NamedTuple, cast

from tilefwk.dtypes import DataType
from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir.remarks import Reason, Remark
from tilefwk.ir.tile import Assign, Slot
from tilefwk.symbolic import Expr, Symbol, substitute, symbols_in
from tilefwk.target import Core, Pipe, Target


class Event(NamedTuple):
    """One instruction on one pipe."""

    block: int
    core: str
    pipe: str
    name: str
    location: Location | None
    start_us: float
    end_us: float


class Extent(NamedTuple):
    """The size of an operand, in elements."""

    dtype: DataType
    rows: int
    cols: int
    pitch: int = 0  # From row to row, in GM.

    @property
    def nbytes(self) -> int:
        return self.rows * self.cols * self.dtype.itemsize


class Moved(NamedTuple):
    """What the transfers of one instruction moved."""

    buffer: str  # By the kernel's name for it.
    writes: bool
    nbytes: float  # That were asked for,
    in_pieces: float  # that crossed L2, in whole aligned pieces,
    fetched: float  # and that came from HBM.
    held_us: float  # Their time without latency, and without queueing for other cores.


class Activity(NamedTuple):
    """What one instruction of a kernel did in a launch. Counts and times are summed over the cores."""

    name: str
    pipe: Pipe
    core: Core
    location: Location | None
    times: float  # How often it ran.
    busy_us: float
    least_us: float  # For the same work at the pipe's peak.
    operations: float
    usual: Extent  # Where most of its work was done.
    copies: int  # Of the operand on chip that has the fewest.
    traffic: Moved | None


class Passed(NamedTuple):
    """A buffer of the program's, as a launch is given it."""

    name: str
    nbytes: int
    is_temporary: bool


@frozen
class CallSizes:
    """The integers of one call, and what its host part works out from them."""

    given: dict[Symbol, int]
    assignments: tuple[Assign, ...]

    @cached_property
    def _values(self) -> dict[Symbol, Expr]:
        """A variable that is set in several ways has no one value."""
        ways = Counter(variable for variable, _ in {(each.variable, each.value) for each in self.assignments})
        values: dict[Symbol, Expr] = dict(self.given)
        for each in self.assignments:
            if ways[each.variable] == 1 and isinstance(value := _with_values(each.value, values), int):
                values[each.variable] = value
        return values

    def known(self, expr: Expr) -> Expr:
        """An int, unless it depends on data or on the trip of a loop."""
        return _with_values(expr, self.given if symbols_in(expr) <= self.given.keys() else self._values)


def _with_values(expr: Expr, values: Mapping[Symbol, Expr]) -> Expr:
    try:
        return substitute(expr, {each: values[each] for each in symbols_in(expr) if each in values})
    except (ArithmeticError, ValueError):  # In a branch that this call does not take.
        return expr


@frozen
class LaunchProfile:
    kernel: str
    location: Location | None
    blocks: int
    start_us: float
    time_us: float  # With `overhead_us`, before the first block starts.
    overhead_us: float
    uneven_us: float  # How long a core that has finished waits for the last, on average.
    hbm_bytes: int
    # How long each pipe is busy, averaged over all the chip's cores of the kind that uses it most; also "HBM" and "L2".
    busy_us: dict[str, float]
    scalar_us: dict[Core, float]  # Arithmetic and issuing, summed over the cores of each kind that a block has.
    slots: tuple[Slot, ...]
    buffers: dict[str, Passed] = field(repr=False)  # By the kernel's names for them.
    activities: tuple[Activity, ...] = field(repr=False)
    remarks: tuple[Remark, ...] = field(repr=False)
    events: tuple[Event, ...] = field(repr=False)  # Of every block in a small program, else of the first.

    @property
    def gm_bytes(self) -> int:
        return round(sum(each.traffic.nbytes for each in self.activities if each.traffic))

    @property
    def operations(self) -> dict[str, int]:
        """By pipe."""
        total: dict[str, float] = defaultdict(float)
        for each in self.activities:
            total[each.pipe.name] += each.operations
        return {pipe: round(count) for pipe, count in total.items() if count}

    def own_line(self, location: Location | None, first_remark: int = 0) -> Location | None:
        """Its line for one of its kernel's. Launches that differ only in names share the first one's kernel."""
        remarks = self.remarks[first_remark:]
        for remark in remarks:
            if location and remark.reason is Reason.SAME_KERNEL:
                pairs = cast("tuple[tuple[Location, Location], ...]", remark.values)
                path = location.path
                location = next((own for first, own in pairs if first.path == path), location)
        return called_at(location, remarks)


def called_at(location: Location | None, remarks: tuple[Remark, ...]) -> Location | None:
    """A line of a launch, under the lines that called its program."""
    for remark in remarks:
        if remark.reason is Reason.CALLED and (call := remark.location):
            location = location.called_from(*call.path) if location else call
    return location


def cores_of_kind(target: Target, core: Core) -> int:
    return target.cube_cores if core is Core.CUBE else target.vector_cores
