"""One segment of a graph as a program, which reads and writes tensors in the order that torch has them in memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch.fx import GraphModule, Node

import tilefwk as tw
from tilefwk.frontend.capture import trace_kernel
from tilefwk.frontend.ops.core import from_expr
from tilefwk.frontend.trace.recorder import tracing_for
from tilefwk.importers import private
from tilefwk.importers.aten.random import Draws, fresh_seed
from tilefwk.importers.aten.rule import is_constant
from tilefwk.importers.dynamo.batching import batch_scalars
from tilefwk.importers.dynamo.segments import WRITE
from tilefwk.importers.sizes import Sizes, example_strides, memory_order
from tilefwk.importers.translate import translate
from tilefwk.importers.weights import constants
from tilefwk.importers.writes import bound_to_their_offset, require_no_offset
from tilefwk.ir.common import Buffer, Signature
from tilefwk.ir.tile import RESERVED_NAMES
from tilefwk.names import Names
from tilefwk.runtime.program import Options
from tilefwk.symbolic import Symbol

Observer: TypeAlias = Callable[[tw.Program, list[Any]], object]


class CompiledSegment:
    def __init__(self, module: GraphModule, options: Options, on_call: Observer | None) -> None:
        self._module, self._on_call = module, on_call
        self._inputs = module.graph.find_nodes(op="placeholder")
        self._results: list[Node] = list(module.graph.output_node().args[0])
        unshifted = bound_to_their_offset(module.graph)
        self._unshifted = [node for node in self._inputs if node.name in unshifted]
        self._written = _as_results(module)
        batch_scalars(module.graph)
        self._orders = {node: _outermost_first(node.meta["val"]) for node in (*self._inputs, *self._results)}
        self._bind = functools.partial(private.shape_env().bind_symbols, [node.meta["val"] for node in self._inputs])

        names = Names(RESERVED_NAMES)
        self._sizes = Sizes(private.shape_env().var_to_range, names, retraces=True)
        self._params = {node: param for node in self._inputs if (param := self._parameter(node)) is not None}
        self._draws = Draws(names.fresh("seed"))
        signature = Signature("graph", (*self._params.values(), self._draws.seed), self._sizes.implied)
        with private.unset_fake_temporarily(), tracing_for(options.target):
            graph, _ = trace_kernel(self._trace, signature, {}, (), None)
        self._program = tw.Program(self._draws.trimmed(graph), options)
        if options.backend != "eager":
            self._program.tiles  # noqa: B018 (what cannot be lowered raises now)

    def _parameter(self, node: Node) -> Buffer | Symbol | None:
        traced = node.meta["val"]
        if not isinstance(traced, torch.Tensor):
            return self._sizes.parameter(node.name, traced) if isinstance(traced, torch.SymInt) else None
        buffer = self._sizes.buffer(node.name, traced)
        shape = tuple(buffer.type.shape[axis] for axis in self._orders[node])
        return replace(buffer, type=replace(buffer.type, shape=shape))

    def _trace(self, arguments: list[Any]) -> list[Any]:
        inputs = {node: node.meta["val"] for node in self._inputs}
        inputs |= {node: from_expr(self._sizes.of(x, node.name)) for node, x in inputs.items() if _is_size(x)}
        for node, argument in zip(self._params, arguments, strict=False):
            if isinstance(argument, tw.Tensor):
                inputs[node] = tw.permute_dims(argument, _inverse(self._orders[node]))
        module = self._module
        attributes = {node: getattr(module, node.target) for node in module.graph.find_nodes(op="get_attr")}
        weights = {node: (node.target, x) for node, x in attributes.items() if isinstance(x, torch.Tensor)}
        outputs = translate(module, inputs, constants(weights, None), self._draws)
        # Copies are free, and keep a view of an argument from seeing the writes below.
        outputs = [x.copy() if isinstance(x, tw.Tensor) else x for x in outputs]
        for node, value in zip(self._written, outputs[len(self._results) :], strict=True):
            inputs[node][...] = value
        results = zip(self._results, outputs, strict=False)
        return [tw.permute_dims(x, self._orders[node]) if isinstance(x, tw.Tensor) else x for node, x in results]

    def run(self, *arguments: Any) -> list[Any]:
        given = dict(zip(self._inputs, arguments, strict=True))
        for node in self._unshifted:  # torch guards the strides of an argument, but not its offset.
            require_no_offset(node.name, given[node])
        values = [
            given[node].detach().permute(self._orders[node]) if isinstance(param, Buffer) else given[node]
            for node, param in self._params.items()
        ]
        values += [fresh_seed()] if self._draws.count else []
        if self._on_call:
            self._on_call(self._program, values)
        results, symbols = self._program.run(values), self._bind(arguments)
        return [self._laid_out(node, result, symbols) for node, result in zip(self._results, results, strict=True)]

    def _laid_out(self, node: Node, result: Any, symbols: Mapping[Any, int]) -> Any:
        """With the strides that torch traced, on which its views rely. Only one that traced with gaps is copied."""
        if not isinstance(traced := node.meta["val"], torch.Tensor):
            return result
        tensor = result if isinstance(result, torch.Tensor) else torch.from_dlpack(tw.asarray(result))
        tensor = tensor.permute(_inverse(self._orders[node]))
        offset, *strides = (
            int(private.expr_of(size).xreplace(symbols)) if _is_size(size) else size
            for size in (traced.storage_offset(), *traced.stride())
        )
        axes = list(zip(tensor.shape, tensor.stride(), strides, strict=True))
        if not tensor.numel() or (not offset and all(size == 1 or own == wanted for size, own, wanted in axes)):
            return tensor.as_strided(tensor.shape, strides).detach()
        span = 1 + sum((size - 1) * stride for size, _, stride in axes)
        placed = tensor.new_empty(offset + span).as_strided(tensor.shape, strides, offset)
        distinct = tuple(slice(None if stride else 1) for stride in strides)
        placed[distinct] = tensor[distinct]
        return placed.detach()


def _is_size(value: Any) -> bool:
    return isinstance(value, torch.SymInt)


def _as_results(module: GraphModule) -> list[Node]:
    """Take out the writes, and return their values after the other results. Gives the arguments that were written."""
    output, writes = module.graph.output_node(), module.graph.find_nodes(op="call_function", target=WRITE)
    written = [write.args[0] for write in writes]
    output.args = ([*output.args[0], *writes],)
    for write in writes:
        write.target = torch.ops.aten.copy.default
    return written


def _outermost_first(traced: Any) -> list[int]:
    """The order of the axes in which a tensor is dense, if there is one. Any order is right, but others need a copy."""
    if not isinstance(traced, torch.Tensor):
        return []
    if 0 in example_strides(traced):
        return list(range(traced.ndim))
    moving = (axis for axis in memory_order(traced) if not is_constant(traced.shape[axis], 1))
    return [axis if is_constant(size, 1) else next(moving) for axis, size in enumerate(traced.shape)]


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
