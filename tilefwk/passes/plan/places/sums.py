"""Turn a loop inside out, if all that it does is to add up products that are too large for L0C.

for j in range(n):                              for i in range(0, N, 128):
    total += a[j] @ b[table[j]]         =>          for j in range(n):
                                                        sum_l0c += a[j] @ b[table[j]][:, i : i + 128]
                                                    t[:, i : i + 128] = sum_l0c
                                                total += t
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilefwk.frozen import frozen
from tilefwk.ir import schedule as s
from tilefwk.ir.common import Dims
from tilefwk.ir.schedule.plans import tile_count
from tilefwk.ir.schedule.tiling import unflatten
from tilefwk.names import Names
from tilefwk.passes.plan.cube import half_tile
from tilefwk.symbolic import Expr, Symbol, minimum, product
from tilefwk.target import Target


@frozen
class SumTiles:
    index: Symbol
    count: Expr
    starts: Dims  # Of the rows and the columns of tile `index`.
    extents: Dims

    @classmethod
    def of(cls, stage: s.CubeStage, target: Target, names: Names) -> SumTiles:
        whole, shape = (stage.m, stage.n), half_tile(stage, target)
        index, counts = Symbol(names.fresh("sum_tile"), 0), tuple(map(tile_count, whole, shape))
        starts = tuple(number * side for number, side in zip(unflatten(index, counts), shape, strict=True))
        extents = tuple(minimum(side, size - start) for side, size, start in zip(shape, whole, starts, strict=True))
        return cls(index, product(counts), starts, extents)

    def part(self, stage: s.CubeStage) -> s.CubeStage:
        for axis, (start, extent) in enumerate(zip(self.starts, self.extents, strict=True), len(stage.batch)):
            stage = stage.part(axis, start, extent)
        return stage

    def around(self, before: Sequence[s.Step], loop: s.LoopStep, drain: s.Step, *after: s.Step) -> s.Steps:
        """`drain` is for the whole sum."""
        assert isinstance(drain, s.CubeMove)
        (top, left), (rows, cols) = self.starts, self.extents
        drain = replace(drain, rows=rows, cols=cols, out=drain.out.from_index(0, top).from_index(1, left))
        body = (*before, loop, drain)
        return s.LoopStep(self.index, 0, self.count, 1, body, location=loop.location, independent=True), *after
