"""Store short rows as one run. A run that ends inside a block has to be read, merged and written, which is slow.

a tile holds     a0 b0 c0 ...          GM wants     a0 a1 a2 b0 b1 b2 c0 c1 c2 ...
                 a1 b1 c1 ...
                 a2 b2 c2 ...
"""

from __future__ import annotations

from tilefwk.dtypes import DataType, float32, int32
from tilefwk.ir.schedule.plans import VectorPlan
from tilefwk.ir.tile import Tile
from tilefwk.numerics import Rounding
from tilefwk.passes.emit.builder import Builder
from tilefwk.target import Space


def packing_order(builder: Builder, plan: VectorPlan) -> Tile | None:
    """For each element of a run, where it is in a tile. None if the stage has no store to pack."""
    if plan.streams or not any(map(plan.axes.packs, plan.stage.writes)):
        return None
    length = plan.axes.extent(plan.row)
    assert isinstance(length, int)
    size = 1, length * plan.cols

    def row(stem: str, dtype: DataType) -> Tile:
        return builder.tile(stem, Space.UB, dtype, size, size)

    # Element q is in column q // length and row q % length. Nothing divides integers, but floats are exact enough.
    order, quotient, column = row("order", int32), row("quotient", float32), row("column", int32)
    builder.emit("iota", order, 0)
    builder.emit("convert", quotient, order, mode=Rounding.RINT.value)
    builder.emit("adds", quotient, quotient, 0.5)
    builder.emit("muls", quotient, quotient, 1 / length)
    builder.emit("convert", column, quotient, mode=Rounding.FLOOR.value)
    builder.emit("muls", column, column, 1 - length * plan.cols)
    builder.emit("muls", order, order, plan.cols)
    builder.emit("add", order, order, column)
    return order
