"""DMA has no inner stride, so elements a few apart are moved as the dense run that holds them, and sorted out on chip.

x[0::2], x[1::2]     are two phases of the run     x0 x1 x2 x3 x4 x5 ...
"""

from __future__ import annotations

from collections.abc import Iterable

from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, with_axis
from tilefwk.ir.schedule.access import Access
from tilefwk.ir.schedule.stages import VectorStage
from tilefwk.symbolic import Expr, bounds, divides, product

MAX_STEP = 16  # Past this, a burst for each element is about as fast as picking.
PATTERN_STEPS = (2, 4)  # Picking at these takes no offsets, and is several times faster.
_MAX_MERGED_STEP = 4  # For a store that has to load the phases that it leaves alone.
_GAP = 2  # Any stride but 0 and 1.
_FEW_ELEMENTS = 64  # Their bursts take less than making the offsets for a gather.


@frozen
class DenseRun:
    """What one transfer moves: accesses that go along an axis by `step`, from offsets less than a step apart.

    An access that takes no short steps is a run by itself, with a step of 1.
    """

    accesses: tuple[Access, ...]  # By offset.
    strides: Dims  # As a tile sees them: 1 along the run, and a gap between lines that are picked by an index.
    step: int = 1

    @property
    def first(self) -> Access:
        return self.accesses[0]

    @property
    def phases(self) -> dict[int, Access]:
        return {access.shift_from(self.first) or 0: access for access in self.accesses}

    @property
    def width(self) -> int:
        """The elements that it moves for each that an access reaches."""
        return abs(self.step)

    @property
    def has_gaps(self) -> bool:
        return len(self.accesses) < self.width

    def length(self, count: Expr) -> Expr:
        """From the first element to the last, when each access reaches `count` of them."""
        return count if self.width == 1 else (count - 1) * self.width + max(self.phases) + 1


def runs_along(stage: VectorStage, axis: int | None) -> tuple[list[DenseRun], list[DenseRun]]:
    """Those that it would load and those that it would store, were its tiles to lie along `axis`."""
    loads, stores = (_grouped(stage, axis, accesses) for accesses in (stage.loads, stage.writes))
    return (
        [each for run in loads for each in _kept_if(not run.has_gaps or run.first.owns_gaps, run)],
        [each for run in stores for each in _kept_if(_can_store(run, stores), run)],
    )


def _kept_if(is_allowed: bool, run: DenseRun) -> Iterable[DenseRun]:
    return [run] if is_allowed else map(alone, run.accesses)


def _can_store(run: DenseRun, stores: list[DenseRun]) -> bool:
    """Bytes cannot be interleaved. What is put back in a gap could undo another store to the buffer."""
    is_only = sum(other.first.buffer == run.first.buffer for other in stores) == 1
    can_merge = is_only and run.first.owns_gaps and run.step <= _MAX_MERGED_STEP
    return run.first.dtype.itemsize > 1 and (can_merge or not run.has_gaps)


def alone(access: Access) -> DenseRun:
    indexed = access.indexed_axes
    return DenseRun((access,), tuple(_GAP if at in indexed else stride for at, stride in enumerate(access.strides)))


def _grouped(stage: VectorStage, axis: int | None, accesses: Iterable[Access]) -> list[DenseRun]:
    runs: list[DenseRun] = []
    for access in dict.fromkeys(accesses):
        own = alone(access)
        if axis is None or not (step := _step_of(stage, axis, access)):
            runs.append(own)
            continue
        joined = (
            (at, longer) for at, run in enumerate(runs) if run.step == step and (longer := _joined(run, access, axis))
        )
        at, run = next(joined, (len(runs), DenseRun((access,), with_axis(own.strides, axis, 1), step)))
        runs[at : at + 1] = [run]
    return runs


def _step_of(stage: VectorStage, axis: int, access: Access) -> int:
    """0 unless the access takes short steps along the axis, and along every other steps over all of those."""
    step, extent = access.strides[axis], stage.extents[axis]
    if not isinstance(step, int) or step in (0, 1) or abs(step) > MAX_STEP:
        return 0
    if access.adds or access.coordinates or axis in access.indexed_axes:
        return 0
    reach = (extent - 1 if isinstance(extent, int) else 1) * abs(step)
    is_outer = any(isinstance(other, int) and abs(other) <= reach for other in _other_strides(access, axis))
    return 0 if is_outer or bounds(product(stage.extents))[1] <= _FEW_ELEMENTS else step


def _other_strides(access: Access, axis: int) -> list[Expr]:
    skipped = {axis, *access.constant_axes, *access.indexed_axes}
    return [stride for other, stride in enumerate(access.strides) if other not in skipped]


def _joined(run: DenseRun, access: Access, axis: int) -> DenseRun | None:
    """Rows must start at whole steps, or the last phase of one could be the first of the next."""
    if (shift := access.shift_from(run.first)) is None:
        return None
    phases = run.phases | {shift: access}
    is_aligned = all(divides(run.width, stride) for stride in _other_strides(access, axis))
    if max(phases) - min(phases) >= run.width or not is_aligned:
        return None
    return DenseRun(tuple(phases[phase] for phase in sorted(phases)), run.strides, run.step)
