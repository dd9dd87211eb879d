"""A sum of matmuls whose operands are different tensors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Self

from tilefwk.frozen import frozen
from tilefwk.ir.schedule.access import Access
from tilefwk.ir.schedule.stages.cube import CubeStage, Matrix
from tilefwk.symbolic import Expr, maximum

LARGE_RESULT = 1 << 19  # Elements. A smaller product may need its K split over the cores, which a sum cannot have.


@frozen
class Factors:
    a: Matrix
    b: Matrix
    k: Expr


@frozen
class SumOfProducts(CubeStage):
    """`out = a @ b + bias`, plus the products of `others`, all added up in L0C. It cannot be cut along K."""

    others: tuple[Factors, ...] = ()

    @property
    def products(self) -> list[CubeStage]:
        shared = self.batch, self.m, self.n
        first = CubeStage(*shared, self.k, self.a, self.b, self.bias, self.out, location=self.location)
        return [first, *(replace(first, a=each.a, b=each.b, k=each.k, bias=None) for each in self.others)]

    @property
    def reads(self) -> list[Access]:
        return [access for each in self.products for access in each.reads]

    @property
    def footprints(self) -> list[Access]:
        """The stage has no axis for the K of the others, so each line of their operands is taken as a table."""
        first, *others = self.products
        *reads, out = first.footprints
        for each in others:
            lines = each.footprints[:-1]
            reads += (replace(line, strides=(*line.strides[:-1], 0), span=maximum(1, each.k)) for line in lines)
        return [*reads, out]

    def part(self, axis: int, start: Expr, extent: Expr) -> Self:
        assert axis not in self.inner or not self.others
        parts = (each.part(axis, start, extent) for each in self.products[1:])
        return replace(super().part(axis, start, extent), others=tuple(Factors(p.a, p.b, p.k) for p in parts))

    def listing(self) -> Iterator[str]:
        yield from super().listing()
        yield from (f"  + {each.a.access} @ {each.b.access} over {each.k}" for each in self.others)

    def problems(self) -> Iterator[str]:
        yield from (problem for each in self.products for problem in each.problems())
        if self.summed or self.scales:
            yield "a sum of products has no block scales, and is not summed along its batch"
