"""`loop`, its index and its step, and `tiling`."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tilefwk.dtypes import float32
from tilefwk.errors import ShapeError, TraceError
from tilefwk.frontend.trace.guards import require, simplify
from tilefwk.frontend.trace.recorder import Scope, Trace, TripRange, current, traced_target
from tilefwk.frontend.values.scalar import Index, SymbolicScalar, as_expr, from_condition, from_expr
from tilefwk.frozen import frozen
from tilefwk.ir.common import Failure
from tilefwk.symbolic import (
    Expr,
    Symbol,
    bounds,
    ceil_div,
    divides,
    equal,
    known_factor,
    less,
    less_equal,
    maximum,
    not_equal,
    select,
)
from tilefwk.target import REPEAT_BYTES, get_target


@frozen
class Range:
    """What `loop` returns. A `for` statement of a traced kernel turns it into a loop; elsewhere it is a `range`."""

    start: Expr
    stop: Expr
    step: Expr
    parallel: bool | None = None
    unroll: int = 1

    @property
    def trips(self) -> Expr:
        """How many; 0 or less if there are none."""
        return ceil_div(self.stop - self.start, self.step)

    def __iter__(self) -> Iterator[Any]:
        if current():
            raise TraceError(
                "a run-time loop must be written `for i in tw.loop(...)`, in a function whose source is in a file or "
                "a notebook; for a comprehension, enumerate, zip or a generator, use range() with constants"
            )
        if not (isinstance(self.start, int) and isinstance(self.stop, int) and isinstance(self.step, int)):
            raise TraceError(f"a loop from {self.start} to {self.stop} can run only in a kernel; decorate with tw.jit")
        return (_KnownIndex(value, self) for value in range(self.start, self.stop, self.step))

    def __getitem__(self, key: Index) -> Index:
        place, count = as_expr(key), maximum(self.trips, 0)
        for limit in (less(place, count), less_equal(-count, place)):
            require(limit, "index {} is out of range for a range of {}", place, count, failure=Failure.BOUNDS)
        return from_expr(self.start + simplify(select(less(place, 0), place + count, place)) * self.step)

    def __reversed__(self) -> Any:
        last = self.start + (self.trips - 1) * self.step
        backwards = replace(self, start=last, stop=self.start - self.step, step=-self.step)
        return backwards if current() else iter(backwards)

    def open(self, trace: Trace, hint: str, begins: Expr | None) -> tuple[Scope, Index]:
        """Open the body's region. A step that may not be positive goes through a counter."""
        is_direct = bounds(self.step)[0] > 0
        start, stop, step = (self.start, self.stop, self.step) if is_direct else (0, simplify(self.trips), 1)
        trace.use(self.start, self.stop, self.step)
        multiple = math.gcd(known_factor(start), known_factor(step))
        low, high = bounds(start)[0], bounds(stop)[1] - 1
        if not math.isinf(high):
            high -= (high - start) % step if isinstance(start, int) and isinstance(step, int) else high % multiple
        index = Symbol(trace.name(hint), low, max(low, high), multiple)
        margin = step if isinstance(step, int) and divides(step, stop - start) else 1
        known = trace.scope.facts.assume(less_equal(start, index), less_equal(index + margin, stop))
        trace.open(Scope(known, TripRange(index, start, stop, step, begins)))
        trace.homes[index] = trace.scope
        return trace.scope, _SymbolicIndex(index if is_direct else self.start + index * self.step, self)


ENDLESS = Range(0, 1 << 62, 1)  # For a `while`, whose condition ends it.


class _KnownIndex(int):
    loop: Range

    def __new__(cls, value: int, loop: Range) -> _KnownIndex:
        self = super().__new__(cls, value)
        self.loop = loop
        return self


class _SymbolicIndex(SymbolicScalar):
    __slots__ = ("loop",)

    def __init__(self, expr: Expr, loop: Range) -> None:
        super().__init__(expr)
        self.loop = loop


def loop(
    start: Index, stop: Index | None = None, step: Index = 1, parallel: bool | None = None, unroll: int = 1
) -> Range:
    """A `range` that stays a loop in the compiled kernel, so its bounds may be known only at run time.

    Its meaning is sequential. Trips are spread over cores where they are provably independent, or where `parallel`
    promises so; False keeps them in order.
    """
    first, last = (0, as_expr(start)) if stop is None else (as_expr(start), as_expr(stop))
    if parallel not in (None, True, False):
        raise TraceError(f"parallel is True, False or None, not {parallel!r}")
    if operator.index(unroll) < 1:
        raise ShapeError(f"unroll is {unroll}, but must be 1 or more")
    require(not_equal(as_expr(step), 0), "a loop's step cannot be 0")
    return Range(first, last, as_expr(step), parallel, operator.index(unroll))


def product_width(rows: Index, most: int) -> int:
    """A step for a loop whose trips each work on a float32 product of `rows` rows: `most`, or a half of it, and so on.

    It is less than `most` only on a chip whose cube can hand so narrow a product straight to the vector cores.
    """
    (width,), target = _tile_sizes("most", [most], "a count"), traced_target.get()
    room = get_target(target).room_for_products if target and current() else 0
    column = bounds(as_expr(rows))[1] * float32.itemsize
    # There are two copies in flight, and as much room again is left for the product that follows.
    while 4 * column * width > room and width % (2 * REPEAT_BYTES // float32.itemsize) == 0:
        width //= 2
    return width if 4 * column * width <= room else operator.index(most)


def parts_per_trip(trips: int) -> int:
    """How many parts each of a loop's `trips` can be cut into, and the chip still multiply for all of them at once.

    Outside a trace it is 1.
    """
    (count,), target = _tile_sizes("trips", [trips], "a count"), traced_target.get()
    return max(1, get_target(target).cube_cores // count) if target and current() else 1


def _loop_of(index: Index, what: str) -> Range:
    if not isinstance(index, _KnownIndex | _SymbolicIndex):
        raise TraceError(f"{index} is not itself the index of a tw.loop; say where the loop would {what}: {what}=...")
    return index.loop


def is_loop_begin(i: Index, begin: Index | None = None) -> bool | SymbolicScalar:
    """Whether this is the first trip of the loop over `i`."""
    return from_condition(equal(as_expr(i), _loop_of(i, "begin").start if begin is None else as_expr(begin)))


def is_loop_end(i: Index, end: Index | None = None) -> bool | SymbolicScalar:
    """Whether this is the last trip of the loop over `i`: whether one more step would reach `end`."""
    stop = _loop_of(i, "end").stop if end is None else as_expr(end)
    step = i.loop.step if isinstance(i, _KnownIndex | _SymbolicIndex) else 1
    following = as_expr(i) + step
    return from_condition(select(less(0, step), less_equal(stop, following), less_equal(following, stop)))


def _tile_sizes(what: str, sizes: Sequence[int], form: str) -> tuple[int, ...]:
    found = tuple(map(as_expr, sizes)) if isinstance(sizes, tuple | list) else ()
    constants = tuple(size for size in found if isinstance(size, int) and size > 0)
    if not len(constants) == len(found) == len(form.split(",")):
        raise ShapeError(f"{what} must be positive constants ({form}), not {tuple(map(from_expr, found)) or sizes}")
    return constants


@contextmanager
def tiling(
    vec: Sequence[int] | None = None, cube: Sequence[int] | None = None, buffers: int | None = None
) -> Iterator[None]:
    """Override the compiler's tile sizes, or how many buffers it rotates, for the ops inside. Results do not change."""
    asked: dict[str, Any] = {}
    if vec is not None:
        asked["vec"] = _tile_sizes("vec", vec, "rows, cols")
    if cube is not None:
        asked["cube"] = _tile_sizes("cube", cube, "m, n, k")
    if buffers is not None:
        (asked["buffers"],) = _tile_sizes("buffers", [buffers], "a count")
    if (trace := current()) is None:
        yield
        return
    outer, trace.tiling = trace.tiling, replace(trace.tiling, **asked)
    try:
        yield
    finally:
        trace.tiling = outer
