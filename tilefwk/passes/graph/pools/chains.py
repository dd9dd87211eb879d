"""Find pools among a graph's slices, and the *chain* of pointwise steps that leads to one."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from tilefwk.dtypes import float32
from tilefwk.ir.common import Dims
from tilefwk.ir.graph import Apply, Call, Region, Value, as_value, ops
from tilefwk.numerics import fill
from tilefwk.passes.graph.builder import GraphBuilder
from tilefwk.symbolic import Expr, product

_POOLING = "add", "maximum", "minimum"
_SCALING = "multiply", "divide"
_LINEAR = "add", "subtract", *_SCALING
_MONOTONIC = *_LINEAR, "maximum", "minimum", "exp"


class Pool(NamedTuple):
    """`function` over slices of `source` that differ only in where they start."""

    function: str
    source: Value
    taps: tuple[tuple[int, ...], ...]
    extents: Dims
    steps: tuple[int, ...]
    readers: frozenset[Value]  # The slices that are taken straight from the source.

    @property
    def shrinkage(self) -> int:
        return math.prod(self.steps)

    @property
    def first_axis(self) -> int:
        """It takes those before this one whole."""
        axes = enumerate(zip(self.extents, self.source.shape, strict=True))
        return next((axis for axis, (extent, size) in axes if extent != size), len(self.extents))

    def applied(self, builder: GraphBuilder, source: Value, function: str) -> Value:
        taps = (builder.apply(ops.Slice(starts, self.extents, self.steps), source) for starts in self.taps)
        return reduce(partial(builder.apply, ops.Map(function)), taps)


class Link(NamedTuple):
    """A step of a chain. Its other operand, if it has one, is `operand` repeated along its last axes."""

    node: Apply | Call
    position: int = 0  # Of the operand that the chain passes through.
    operand: Apply | None = None
    kept: int = 0  # How many axes come before those.

    @property
    def function(self) -> str | None:
        return self.node.op.function if isinstance(self.node, Apply) and isinstance(self.node.op, ops.Map) else None

    @property
    def number(self) -> float | None:
        """Its other operand as its dtype holds it, if that is a constant."""
        match self.operand:
            case Apply(ops.Full(dtype=dtype, value=int() | float() as value)):
                return float(fill((), value, dtype))
        return None

    @property
    def is_linear(self) -> bool:
        """A rounding counts as linear."""
        return self.is_monotonic and (self.function in _LINEAR if self.function else isinstance(self.node, Apply))

    @property
    def is_monotonic(self) -> bool:
        """As far as can be known. A constant factor or divisor may be 0 or infinite."""
        return self.keeps_ends or self.number is None

    @property
    def keeps_ends(self) -> bool:
        """Whether its results, NaN included, lie between those of the least and the greatest element.

        A factor may be infinite, or a divisor 0, unless it is a constant. Then a 0 between the ends would give NaN.
        """
        return self.function not in _SCALING or 0 < abs(self.number or 0) < math.inf

    @property
    def rises(self) -> bool:
        """Whether one end is enough. An infinite addend makes NaN of the other end, if that is infinite too."""
        if self.function not in _LINEAR:
            return True
        if self.number is None or not math.isfinite(self.number):
            return False
        return self.number > 0 if self.function in _SCALING else (self.function, self.position) != ("subtract", 1)


class PointwiseChain(NamedTuple):
    root: Value
    links: tuple[Link, ...]
    shape: Dims  # Of its result.
    axis: int  # From this one on, all the elements go through the same function.
    is_shared: bool  # Whether anything else needs a value on the way.

    @property
    def rises(self) -> bool:
        return all(link.rises for link in self.links)

    @property
    def does_work(self) -> bool:
        return any(link.function or isinstance(link.node, Call) for link in self.links)

    def applied(self, builder: GraphBuilder, value: Value) -> Value:
        """To fewer elements, along `axis` and after."""
        for link in self.links:
            if isinstance(link.node, Call):
                value = _called(builder, link.node, value)
            elif link.operand:
                value = _combined(builder, link, value, self._numbers(builder, link))
            else:
                value = builder.apply(link.node.op, value)
        return value

    def applied_to_sum(self, builder: GraphBuilder, total: Value, count: Expr) -> Value:
        """The float32 sum of a linear chain's results, from that of `count` roots."""
        for link in (link for link in self.links if link.operand):
            numbers = builder.apply(ops.Cast(float32), self._numbers(builder, link))
            if link.function in ("add", "subtract"):
                numbers = builder.map("multiply", numbers, count)
            total = _combined(builder, link, total, numbers)
        return total

    def unknown_factors(self, builder: GraphBuilder) -> list[Value]:
        """What it multiplies by, where that may be infinite."""

        def factor(link: Link) -> Value:
            numbers = builder.apply(ops.Cast(float32), self._numbers(builder, link))
            return (
                builder.map("divide", builder.full(float32, numbers.shape, 1.0), numbers)
                if link.function == "divide"
                else numbers
            )

        return [factor(link) for link in self.links if not link.keeps_ends]

    def _numbers(self, builder: GraphBuilder, link: Link) -> Value:
        """A link's operand, without its repeats along `axis` and after."""
        assert link.operand is not None
        if isinstance(op := link.operand.op, ops.Full):
            return builder.apply(replace(op, shape=()))
        (numbers,), whole = link.operand.inputs, link.operand.output.shape
        if whole == self.shape:
            return numbers
        once = builder.spread(numbers, (*whole[: link.kept], *[1] * (len(whole) - link.kept)))
        return builder.reshape(once, *self.shape[: self.axis], *[1] * (len(self.shape) - self.axis))


def _combined(builder: GraphBuilder, link: Link, value: Value, numbers: Value) -> Value:
    assert link.function is not None
    operand = builder.spread(numbers, value.shape)
    return builder.apply(ops.Map(link.function), *((operand, value) if link.position else (value, operand)))


def _called(builder: GraphBuilder, call: Call, value: Value) -> Value:
    """The body of an elementwise call, at another shape."""
    values = {call.parameters[0]: value}
    for node in call.body.nodes:
        assert isinstance(node, Apply)
        op = replace(node.op, shape=value.shape) if isinstance(node.op, ops.Full) else node.op
        values[node.output] = builder.apply(op, *map(values.__getitem__, node.inputs))
    return values[as_value(call.body.results[0])]


class Dataflow:
    """What makes each value of a region, and which of them are whole pools."""

    def __init__(self, region: Region, uses: Counter[Value]) -> None:
        self.uses = uses
        self.applies = {node.output: node for node in region.nodes if isinstance(node, Apply)}
        self.calls = {node.outputs[0]: node for node in region.nodes if isinstance(node, Call)}
        pools: dict[Value, Pool] = {}
        for output, node in self.applies.items():
            if isinstance(node.op, ops.Map) and node.op.function in _POOLING and self._has_only_own_inputs(node):
                parts = [pools.get(each) or self._tap(each, node.op.function) for each in node.inputs]
                if pool := _joined(node.op.function, *parts):
                    pools = {value: each for value, each in pools.items() if value not in node.inputs} | {output: pool}
        self.pools = {value: pool for value, pool in pools.items() if len(pool.readers) == uses[pool.source]}

    def _has_only_own_inputs(self, node: Apply) -> bool:
        return all(self.uses[value] == 1 for value in node.inputs)

    def _tap(self, value: Value, function: str) -> Pool | None:
        node = self.applies.get(value)
        if node and node.op == ops.Cast(float32) and node.inputs[0].dtype.is_float:
            node = self.applies.get(node.inputs[0])
        found, starts, steps = None, (0,) * len(value.shape), (1,) * len(value.shape)
        while node and isinstance(op := node.op, ops.Slice) and all(isinstance(start, int) for start in op.starts):
            starts = tuple(a + b * step for a, b, step in zip(ops.numbers(op.starts), starts, op.steps, strict=True))
            steps = tuple(map(math.prod, zip(steps, op.steps, strict=True)))
            found = Pool(function, node.inputs[0], (starts,), value.shape, steps, frozenset([node.output]))
            node = self.applies.get(node.inputs[0])
        return found

    def chain(self, end: Value, axis: int, admits: Callable[[Link], bool]) -> PointwiseChain:
        """The longest of such links. Only what costs nothing may have other users."""
        root, links, is_shared = end, list[Link](), False
        while node := self.applies.get(root) or self.calls.get(root):
            is_reshape = isinstance(node, Apply) and isinstance(node.op, ops.Reshape)
            link = Link(node) if is_reshape else self._link(node, product(end.shape[axis:]))
            is_free = is_reshape or (isinstance(node, Apply) and node.op == ops.Cast(float32))
            if link is None or not admits(link) or (is_shared and not is_free):
                break
            links, root = links if is_reshape else [link, *links], node.inputs[link.position]
            is_shared |= self.uses[root] > 1
        return PointwiseChain(root, tuple(links), end.shape, axis, is_shared)

    def convolution_of(self, chain: PointwiseChain) -> Apply | None:
        """The one that it starts from, if nothing else needs that, and no step rounds more coarsely than it does."""
        node = self.applies.get(chain.root)
        if not node or not isinstance(node.op, ops.Convolve) or chain.root.shape != chain.shape:
            return None
        casts = (link.node.op for link in chain.links if isinstance(link.node, Apply))
        dtypes = {op.dtype for op in casts if isinstance(op, ops.Cast)}
        return node if not chain.is_shared and dtypes <= {float32, node.inputs[0].dtype} else None

    def _link(self, node: Apply | Call, area: Expr) -> Link | None:
        if not all(value.dtype.is_float and not value.dtype.is_storage for value in node.inputs):
            return None
        if isinstance(node, Call):
            return Link(node) if node.rises else None
        if isinstance(node.op, ops.Cast):
            return Link(node) if node.op == ops.Cast(node.op.dtype) and not node.op.dtype.is_storage else None
        if Link(node).function not in _MONOTONIC:
            return None
        if len(node.inputs) == 1:
            return Link(node)
        for position in (0,) if Link(node).function == "divide" else (0, 1):
            operand = self.applies.get(node.inputs[1 - position])
            if operand and (kept := _axes_before(operand, area)) is not None:
                return Link(node, position, operand, kept)
        return None


def _axes_before(node: Apply, area: Expr) -> int | None:
    """If each run of `area` elements of its result is one number, how many axes those runs leave."""
    if not isinstance(node.op, ops.Broadcast):
        return 0 if isinstance(node.op, ops.Full) else None
    shape, own = node.output.shape, node.inputs[0].shape
    own = *[1] * (len(shape) - len(own)), *own
    return next((at for at in range(len(shape)) if product(shape[at:]) == area and set(own[at:]) == {1}), None)


def _joined(function: str, first: Pool | None, second: Pool | None) -> Pool | None:
    if not first or not second or {first.function, second.function} != {function}:
        return None
    if (first.source, first.steps) != (second.source, second.steps):
        return None
    return first._replace(taps=first.taps + second.taps, readers=first.readers | second.readers)
