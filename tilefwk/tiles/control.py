"""What an explicit kernel can say about who does its work, and when."""

from __future__ import annotations

from tilefwk.errors import ShapeError
from tilefwk.frontend.control.loops import Range, loop
from tilefwk.frontend.trace.recorder import Scope, Trace
from tilefwk.frontend.values.scalar import Index, SymbolicScalar, as_expr
from tilefwk.ir.tile import SUBBLOCK
from tilefwk.symbolic import Expr
from tilefwk.tiles.recording import Delay, recording_for


class _Grid(Range):
    def open(self, trace: Trace, hint: str, begins: Expr | None) -> tuple[Scope, Index]:
        scope, index = super().open(trace, hint, begins)
        assert scope.span
        recording_for("grid").grid.add(scope.span.index)
        return scope, index


def grid(start: Index, stop: Index | None = None, step: Index = 1) -> Range:
    """A `tw.loop` whose trips are independent, and are dealt out to the blocks. Grids may nest."""
    recording_for("grid")
    trips = loop(start, stop, step)
    return _Grid(trips.start, trips.stop, trips.step, parallel=True)


def vector_core() -> SymbolicScalar:
    """0 or 1. In a kernel that also uses the cube, both vector cores of a block run every vector instruction."""
    recording = recording_for("vector_core")
    trace = recording.trace
    recording.core_asked_at = recording.core_asked_at or trace.location()
    trace.homes[SUBBLOCK] = trace.scopes[0]
    trace.from_data.add(SUBBLOCK)
    return SymbolicScalar(SUBBLOCK)


def lag(trips: int) -> None:
    """Run the rest of this loop's body `trips` trips behind what comes before. The results do not change."""
    recording = recording_for("lag")
    if not isinstance(count := as_expr(trips), int) or count < 0:
        raise ShapeError(f"a lag is a constant number of trips, 0 or more, not {trips}")
    if count:
        recording.add(Delay(count))
