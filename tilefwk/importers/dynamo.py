"""The back end of `torch.compile(model, backend="tilefwk")`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

import tilefwk as tw
from tilefwk.frontend.capture import trace_kernel
from tilefwk.frontend.ops.core import from_expr
from tilefwk.importers import private
from tilefwk.importers.corrections import AsInEager
from tilefwk.importers.decompose import decompositions
from tilefwk.importers.sizes import Sizes
from tilefwk.importers.translate import translate
from tilefwk.importers.weights import constants
from tilefwk.ir.common import Buffer, Signature
from tilefwk.ir.tile import RESERVED_NAMES
from tilefwk.names import Names
from tilefwk.runtime.program import Options
from tilefwk.symbolic import Symbol

_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def backend(
    module: GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str = "default"
) -> Any:
    """`options` are those of `tw.jit`. Weights are arguments here, so a change to one needs no new compile.

    A `mode` tunes torch's own compiler and changes no result, so all give the same program.
    """
    if mode not in _MODES:
        raise tw.UnsupportedError(f"{mode!r} is not a mode of torch.compile; use one of {', '.join(_MODES)}")
    private.specialize_floats()
    forward, backward = (functools.partial(_compile, Options(**options or {}), source) for source in (module, None))
    table = decompositions(dict(private.core_aten_decompositions()))
    with AsInEager(differentiates=True):
        return private.aot_autograd(forward, backward, table)(module, example_inputs)


def _compile(
    options: Options, source: GraphModule | None, module: GraphModule, example_inputs: Sequence[Any]
) -> Callable[[list[Any]], list[Any]]:
    """`module` has no writes in place. If it is a forward pass, `source` is the graph that torch made it from."""
    placeholders = module.graph.find_nodes(op="placeholder")
    sizes = Sizes(private.shape_env().var_to_range, Names(RESERVED_NAMES), retraces=True)
    params: dict[Node, Buffer | Symbol] = {}
    for node, example in zip(placeholders, example_inputs, strict=True):
        if isinstance(example, torch.Tensor):
            params[node] = sizes.buffer(node.name, node.meta["val"])
        elif isinstance(example, torch.SymInt) and (symbol := sizes.parameter(node.name, example)) is not None:
            params[node] = symbol

    def trace(arguments: list[Any]) -> list[Any]:
        inputs = {
            node: from_expr(sizes.of(example, node.name)) if isinstance(example, torch.SymInt) else example
            for node, example in zip(placeholders, example_inputs, strict=True)
        }
        attributes = {node: getattr(module, node.target) for node in module.graph.find_nodes(op="get_attr")}
        weights = {node: (node.target, x) for node, x in attributes.items() if isinstance(x, torch.Tensor)}
        return translate(module, inputs | dict(zip(params, arguments, strict=True)), constants(weights, None))

    with private.unset_fake_temporarily():
        graph, _ = trace_kernel(trace, Signature("graph", tuple(params.values()), sizes.implied), {}, (), None)
    program = tw.Program(graph, options)
    places = [place for place, node in enumerate(placeholders) if node in params]
    inputs = [node.meta["val"] for node in placeholders]
    outputs = [node.meta.get("val") if isinstance(node, Node) else None for node in module.graph.output_node().args[0]]
    if source is not None:
        for place, view in _views_of_arguments(source):
            outputs[place] = view
    bind = functools.partial(private.shape_env().bind_symbols, inputs)

    def run(arguments: list[Any]) -> list[Any]:
        results, symbols = program.run([arguments[place] for place in places]), bind(arguments)
        return [
            _laid_out(result, traced, symbols) if isinstance(traced, torch.Tensor) else result
            for result, traced in zip(results, outputs, strict=True)
        ]

    return private.boxed(run)


def _views_of_arguments(source: GraphModule) -> Iterator[tuple[int, torch.Tensor]]:
    """Each such result's place among the outputs, and how it traced while the writes were still in place.

    torch cuts these from the real argument, by the strides of what we return. But it traces a view of a written
    argument as a view of the new value, which is dense even if the argument has gaps.
    """
    for place, node in private.aliases_of_inputs(source.graph.output_node().args[0]).items():
        yield place, node.meta["example_value"]


def _laid_out(result: Any, traced: torch.Tensor, symbols: Mapping[Any, int]) -> torch.Tensor:
    """`result` with the strides and the offset that torch traced. From those, torch finds which view of what it is."""
    tensor = result if isinstance(result, torch.Tensor) else torch.from_dlpack(tw.asarray(result))
    offset, *strides = (
        size if isinstance(size, int) else int(private.expr_of(size).xreplace(symbols))
        for size in (traced.storage_offset(), *traced.stride())
    )
    if (offset, *strides) == (tensor.storage_offset(), *tensor.stride()):
        return tensor
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    placed = tensor.new_empty(offset + span if tensor.numel() else 0).as_strided(tensor.shape, strides, offset)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    placed[distinct] = tensor[distinct]
    return placed
