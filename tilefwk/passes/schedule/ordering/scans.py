"""A scan is one stage. If its rows are too few for the cores, it is two: the totals of segments, and then the scan."""

from __future__ import annotations

from dataclasses import replace

from tilefwk.dtypes import DataType, float32, int32, int64, uint32
from tilefwk.ir import schedule as s
from tilefwk.ir.common import Dims, dense_strides
from tilefwk.ir.graph.ops import Reduction
from tilefwk.passes.schedule.ordering.steps import StepWriter
from tilefwk.symbolic import bounds, ceil_div, less, less_equal, maximum, minimum, select

_TINY_ROW = 64
_SHORT_ROW = 1024  # Longer ones fill a tile by themselves.
_LENGTH_PER_ROW = 10  # Cutting rows into parts is more work, and pays only while whole ones would leave lanes idle.
_LANES = 16  # The fewest that a tile has. Fewer rows would leave some empty.
_LEAST_SHARE = 4096  # Elements, for a core to be worth starting.
_LEAST_SPLIT = 4  # A split reads everything twice, and takes another launch.
_STRIP = 128


def widens_as_it_loads(source: DataType, dtype: DataType) -> bool:
    """Whether a scan of `dtype` can do the cast to that itself."""
    if dtype.is_float:
        return source.is_float and dtype is float32
    return not source.is_float and source not in (uint32, int64)


def write_scan(out: StepWriter, reduction: Reduction, extents: Dims, source: s.Access, result: s.Access) -> None:
    """Along the middle of three axes."""
    outer, length, inner = extents
    dtype = float32 if result.dtype.is_float else result.dtype
    stage = s.ScanStage(reduction, dtype, extents, length, s.Lanes.COLUMNS, source, result)
    if inner != 1:
        _shared_out(out, stage)
        return
    by_rows, by_parts = (replace(stage, lanes=lanes) for lanes in (s.Lanes.ROWS, s.Lanes.PARTS))
    longest = maximum(_SHORT_ROW, _LENGTH_PER_ROW * outer) if bounds(outer)[1] >= _LANES else _LANES**2
    is_short = less_equal(length, longest)

    def tiny_rows() -> None:
        """With the bound in sight, the planner gives a tile more of them."""
        bounded = out.let("length", minimum(length, _TINY_ROW))
        out.add(replace(by_rows, extents=(outer, bounded, inner), segment=bounded))

    def whole_rows() -> None:
        may_be_many = bounds(outer)[1] > _LANES * out.target.vector_cores and bounds(length)[1] > _TINY_ROW
        out.branch(less_equal(length, _TINY_ROW) if may_be_many else 0, tiny_rows, lambda: out.add(by_rows))

    out.branch(is_short, whole_rows, lambda: _shared_out(out, by_parts))


def _shared_out(out: StepWriter, stage: s.ScanStage) -> None:
    (outer, length, inner), cores = stage.extents, out.target.vector_cores
    shortest = _LEAST_SHARE // int(max(1, min(_STRIP, bounds(inner)[1])))
    spare = cores // maximum(1, outer * ceil_div(inner, _STRIP))
    wanted = minimum(spare, length // shortest)
    if (is_split := less_equal(_LEAST_SPLIT, wanted)) == 0:
        out.add(stage)
        return
    share = ceil_div(length, maximum(1, spare) * shortest) * shortest
    segment = out.let("segment", select(is_split, share, maximum(1, length)), 1)
    # There is a split only where all the strips of all the segments are no more than the cores.
    strides = dense_strides((outer, out.let("segments", ceil_div(length, segment)), inner))
    totals = tuple(out.temporary(int32, (cores, 1 if inner == 1 else _STRIP), strides) for _ in range(stage.words))
    stage = replace(stage, segment=segment, totals=totals)
    out.branch(less(segment, length), lambda: out.add(replace(stage, result=None)))
    out.add(stage)
