"""Builds the graph nodes that an expansion is made of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from tilefwk.dtypes import DataType, bool_, int32
from tilefwk.errors import Location
from tilefwk.ir.common import Dims, Scalar, with_axis
from tilefwk.ir.graph import (
    Apply,
    Branch,
    Graph,
    Let,
    Loop,
    Node,
    Operand,
    ReadScalar,
    Region,
    Tiling,
    Value,
    Variable,
    as_value,
    ops,
)
from tilefwk.ir.graph.uses import scalar_names
from tilefwk.ir.remarks import Reason, Remark
from tilefwk.ir.traversal import find
from tilefwk.names import Names
from tilefwk.symbolic import Expr, Symbol, bounds

Carried: TypeAlias = Sequence[Operand]


class GraphBuilder:
    def __init__(self, names: Names) -> None:
        self.names = names
        self.nodes: list[Node] = []
        self.location: Location | None = None

    @classmethod
    def beside(cls, graph: Graph) -> GraphBuilder:
        """One that gives no name that the graph has."""
        buffers, values = (each.name for each in graph.signature.buffers), find(graph.body, Value)
        return cls(Names([*buffers, *(value.name for value in values), *scalar_names(graph)]))

    def apply(self, op: ops.Op, *inputs: Value) -> Value:
        output = Value(self.names.fresh("e"), op.infer(*(value.type for value in inputs)))
        self.nodes.append(Apply(op, inputs, output, Tiling(), self.location))
        return output

    def full(self, dtype: DataType, shape: Dims, value: Scalar) -> Value:
        return self.apply(ops.Full(dtype, shape, value))

    def spread(self, value: Value, shape: Dims) -> Value:
        return self.apply(ops.Broadcast(shape), value)

    def reshape(self, value: Value, *shape: Expr) -> Value:
        return self.apply(ops.Reshape(shape), value)

    def counting(self, shape: Dims, axis: int = -1) -> Value:
        """Each element's index along an axis."""
        line = self.reshape(self.apply(ops.Iota(shape[axis])), *with_axis((1,) * len(shape), axis, shape[axis]))
        return self.spread(line, shape)

    def map(self, function: str, a: Value, b: Value | Scalar) -> Value:
        """`b` is broadcast to `a`."""
        b = self.spread(b, a.shape) if isinstance(b, Value) else self.full(a.dtype, a.shape, b)
        return self.apply(ops.Map(function), a, b)

    def along(self, value: Value, axis: int, start: Expr, extent: Expr) -> Value:
        rank = len(value.shape)
        starts, extents = with_axis((0,) * rank, axis, start), with_axis(value.shape, axis, extent)
        return self.apply(ops.Slice(starts, extents, (1,) * rank), value)

    def put(self, base: Value, piece: Value, axis: int, start: Expr, step: int = 1) -> Value:
        rank = len(base.shape)
        steps = tuple(step if position == axis % rank else 1 for position in range(rank))
        return self.apply(ops.Update(with_axis((0,) * rank, axis, start), steps), base, piece)

    def read(self, source: Value, index: Dims, if_finite: int | None = None) -> Symbol:
        limits = np.iinfo((int32 if source.dtype is bool_ else source.dtype).numpy)
        symbol = Symbol(self.names.fresh("index"), *((int(limits.min), int(limits.max)) if limits.bits < 64 else ()))
        self.nodes.append(ReadScalar(symbol, source, index, self.location, if_finite))
        return symbol

    def let(self, stem: str, value: Expr) -> Expr:
        if isinstance(value, int | Symbol):
            return value
        symbol = Symbol(self.names.fresh(stem), *bounds(value))
        self.nodes.append(Let(symbol, value, self.location))
        return symbol

    def region(self, write: Callable[[], Carried]) -> Region:
        outer, self.nodes = self.nodes, []
        results = tuple(write())
        region, self.nodes = Region(tuple(self.nodes), results), outer
        return region

    def _variables(self, like: Carried) -> tuple[Variable, ...]:
        """No scalar here is negative."""
        return tuple(
            Value(self.names.fresh("e"), item.type) if isinstance(item, Value) else Symbol(self.names.fresh("gap"), 0)
            for item in like
        )

    def loop(
        self,
        trips: Expr,
        initial: Carried,
        body: Callable[..., Carried],
        parallel: bool | None = None,
        until_zero: int | None = None,
        reason: Reason = Reason.INDEXING,
    ) -> Carried:
        """`body` takes the index, then the carries. The loop ends early once the carry numbered `until_zero` is 0."""
        index, carries = Symbol(self.names.fresh("at"), 0, max(0, bounds(trips)[1] - 1)), self._variables(initial)
        region, outputs = self.region(lambda: body(index, *carries)), self._variables(initial)
        goes_on = 1 if until_zero is None else carries[until_zero]
        assert not isinstance(goes_on, Value)
        options = parallel, 1, self.location, goes_on, (Remark(reason, self.location),)
        self.nodes.append(
            Loop(index, 0, trips, 1, carries, tuple(initial), region, outputs, *options, proved=bool(parallel))
        )
        return outputs

    def carry(
        self,
        trips: Expr,
        initial: Value,
        body: Callable[[Expr, Value], Value],
        parallel: bool | None = None,
        reason: Reason = Reason.INDEXING,
    ) -> Value:
        """A loop that carries one tensor."""
        return as_value(
            self.loop(trips, [initial], lambda index, value: [body(index, value)], parallel, reason=reason)[0]
        )

    def remark(self, reason: Reason) -> None:
        """On the loop that has just been built."""
        loop = self.nodes[-1]
        assert isinstance(loop, Loop)
        self.nodes[-1] = replace(loop, remarks=(*loop.remarks, Remark(reason, self.location)))

    def branch(self, condition: Expr, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
        if isinstance(condition, int):
            return then() if condition else otherwise()
        arms = self.region(lambda: [then()]), self.region(lambda: [otherwise()])
        outputs = self._variables(arms[0].results)
        self.nodes.append(Branch(condition, *arms, outputs, self.location))
        return as_value(outputs[0])
