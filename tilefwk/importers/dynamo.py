"""The back end of `torch.compile(model, backend="tilefwk")`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch._aot_autograd.schemas import OutputType
from torch.fx import GraphModule, Node
from torch.utils._sympy.symbol import SymT, symbol_is_type

import tilefwk as tw
from tilefwk.frontend.capture import trace_kernel
from tilefwk.frontend.ops.core import from_expr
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
    _specialize_floats()
    forward, backward = (functools.partial(_compile, Options(**options or {}), source) for source in (module, None))
    table = decompositions(dict(core_aten_decompositions()))
    with AsInEager(differentiates=True):
        return aot_autograd(fw_compiler=forward, bw_compiler=backward, decompositions=table)(module, example_inputs)


def _shape_env() -> Any:
    return torch._guards.TracingContext.get().fake_mode.shape_env


def _specialize_floats() -> None:
    """With `dynamic=True`, Python floats arrive as float64 tensors. Have torch trace again with them as constants."""
    names = [str(symbol) for symbol in _shape_env().backed_var_to_val if symbol_is_type(symbol, SymT.FLOAT)]
    if dynamic := [name for name in names if not TensorifyState.should_specialize(name)]:
        for name in dynamic:
            TensorifyState.specialize(name)
        raise TensorifyScalarRestartAnalysis


def _compile(
    options: Options, source: GraphModule | None, module: GraphModule, example_inputs: Sequence[Any]
) -> Callable[[list[Any]], list[Any]]:
    """`module` has no writes in place. If it is a forward pass, `source` is the graph that torch made it from."""
    placeholders = module.graph.find_nodes(op="placeholder")
    sizes = Sizes(_shape_env().var_to_range, Names(RESERVED_NAMES), retraces=True)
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

    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        graph, _ = trace_kernel(trace, Signature("graph", tuple(params.values()), sizes.implied), {}, (), None)
    program = tw.Program(graph, options)
    places = [place for place, node in enumerate(placeholders) if node in params]
    inputs = [node.meta["val"] for node in placeholders]
    outputs = [node.meta.get("val") if isinstance(node, Node) else None for node in module.graph.output_node().args[0]]
    if source is not None:
        for place, view in _views_of_arguments(source):
            outputs[place] = view
    bind = functools.partial(_shape_env().bind_symbols, inputs)

    def run(arguments: list[Any]) -> list[Any]:
        results, symbols = program.run([arguments[place] for place in places]), bind(arguments)
        return [
            _laid_out(result, traced, symbols) if isinstance(traced, torch.Tensor) else result
            for result, traced in zip(results, outputs, strict=True)
        ]

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _views_of_arguments(source: GraphModule) -> Iterator[tuple[int, torch.Tensor]]:
    """Each such result's place among the outputs, and how it traced while the writes were still in place.

    torch cuts these from the real argument, by the strides of what we return. But it traces a view of a written
    argument as a view of the new value, which is dense even if the argument has gaps.
    """
    facts = torch._guards.TracingContext.get().fw_metadata
    results = zip(source.graph.output_node().args[0], facts.output_info, strict=True)
    for place, (node, result) in enumerate(results, facts.num_mutated_inp_runtime_indices):
        if result.output_type is OutputType.alias_of_input:
            yield place, node.meta["example_value"]


def _laid_out(result: Any, traced: torch.Tensor, symbols: Mapping[Any, int]) -> torch.Tensor:
    """`result` with the strides and the offset that torch traced. From those, torch finds which view of what it is."""
    tensor = result if isinstance(result, torch.Tensor) else torch.from_dlpack(tw.asarray(result))
    offset, *strides = (
        size if isinstance(size, int) else int(size.node.expr.xreplace(symbols))
        for size in (traced.storage_offset(), *traced.stride())
    )
    if (offset, *strides) == (tensor.storage_offset(), *tensor.stride()):
        return tensor
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    placed = tensor.new_empty(offset + span if tensor.numel() else 0).as_strided(tensor.shape, strides, offset)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    placed[distinct] = tensor[distinct]
    return placed
