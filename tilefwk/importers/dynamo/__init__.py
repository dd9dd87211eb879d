"""The back end of `torch.compile(model, backend="tilefwk")`.

torch traces a forward graph and, if gradients are wanted, a backward one. `segments` cuts each at its collectives, and
`compiled` makes a program of each segment.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

import tilefwk as tw
from tilefwk.garbage import rare_collections
from tilefwk.importers import private
from tilefwk.importers.decompose import decompositions
from tilefwk.importers.dynamo.attention import WithFusedAttention
from tilefwk.importers.dynamo.compiled import CompiledSegment, Observer
from tilefwk.importers.dynamo.segments import host_module, view_the_arguments
from tilefwk.importers.dynamo.training import FOR_TRAINING
from tilefwk.runtime.program import Options

_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def backend(
    module: GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str = "default"
) -> Any:
    """Weights are arguments here, so a change to one needs no new compile.

    `options` are those of `tw.jit`, and `on_call`: a function that is given each program, and the list of its
    arguments, before it runs. A `mode` tunes torch's own compiler and changes no result, so all give the same program.
    """
    if mode not in _MODES:
        raise tw.UnsupportedError(f"{mode!r} is not a mode of torch.compile; use one of {', '.join(_MODES)}")
    private.specialize_floats()
    of_jit = dict(options or {})
    on_call = of_jit.pop("on_call", None)
    backward = functools.partial(_compile, Options().changed(of_jit), on_call)

    def forward(graph: GraphModule, inputs: Sequence[Any]) -> Any:
        view_the_arguments(graph.graph, *private.aliases_of_inputs())
        return backward(graph, inputs)

    table = decompositions(dict(private.core_aten_decompositions()) | FOR_TRAINING)
    with WithFusedAttention(differentiates=True), rare_collections():
        return private.aot_autograd(module, example_inputs, forward, backward, table)


def _compile(
    options: Options, on_call: Observer | None, module: GraphModule, _: Sequence[Any]
) -> Callable[[list[Any]], list[Any]]:
    with rare_collections():  # torch compiles a backward graph later, when it first runs.
        host = host_module(module, lambda segment: CompiledSegment(segment, options, on_call).run)
    return private.boxed(lambda arguments: list(host.forward(*arguments)))
