"""Every use of torch's private API, so that a new release of torch has one file to break. A test holds that.

The names of ATen ops are not here, though some start with an underscore: they are a part of the stored graphs.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_subclass_instance
from torch.utils._sympy.symbol import SymT, symbol_is_type

__all__ = [
    "NN_FUNCTIONS",
    "core_aten_decompositions",
    "decomposition_table",
    "is_subclass_instance",
    "pytree",
    "suggest_memory_format",
    "unset_fake_temporarily",
]

NN_FUNCTIONS = torch._C._nn  # The builtins behind `torch.nn.functional`.
COLLECTIVE_NAMESPACES = ("_c10d_functional", "_dtensor")  # Of the ops that a process group runs.


def schema_of(target: Any) -> Any:
    """None for what is not an overload of an op."""
    return getattr(target, "_schema", None)


def guards_of(exported: Any) -> list[str]:
    """What export assumed of the sizes, as Python."""
    return list(exported._guards_code)


def with_signature(exported: Any, signature: Any) -> Any:
    """A copy that shares the graph and the weights."""
    twin = copy.copy(exported)
    twin._graph_signature = signature
    return twin


def expr_of(size: torch.SymInt) -> Any:
    """In sympy."""
    return size.node.expr


def example_of(size: torch.SymInt) -> int | None:
    """None if it depends on data."""
    hint: int | None = size.node.hint
    return hint


# The rest is for `torch.compile`. Dynamo takes seconds to load, so each function imports its own part of it.


def aot_autograd(
    module: Any,
    inputs: Sequence[Any],
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    table: Mapping[Any, Any],
) -> Any:
    """Hands the two compilers graphs of ATen ops, whose only writes are last copies into arguments.

    Floats that come from sizes stay numbers. torch would turn them into tensors of float64.
    """
    from unittest.mock import patch

    from torch._dynamo.backends import common

    backend = common.aot_autograd(
        fw_compiler=forward,
        bw_compiler=backward,
        decompositions=table,
        partition_fn=_partition,
        keep_inference_input_mutations=True,
    )
    with patch("torch._functorch._aot_autograd.graph_compile.tensorify_python_scalars"):
        return backend(module, inputs)


def _partition(joint: Any, *arguments: Any, **named: Any) -> Any:
    """The forward and backward graphs. The second makes again what is cheaper to fuse than to store and load.

    It never draws again, even under `checkpoint`: torch would replay its own generator, which ours is not.
    """
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch.utils.checkpoint import CheckpointPolicy

    for node in joint.graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and "recompute" in node.meta:
            for drawn in [node, *node.users] if isinstance(node.meta["val"], tuple) else [node]:
                drawn.meta["recompute"] = CheckpointPolicy.PREFER_SAVE
    return min_cut_rematerialization_partition(joint, *arguments, **named)


def boxed(run: Callable[[list[Any]], list[Any]]) -> Callable[[list[Any]], list[Any]]:
    """Have torch pass the arguments as one list."""
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def shape_env() -> Any:
    """The symbols of the graph being compiled, with their ranges and guards."""
    return torch._guards.TracingContext.get().fake_mode.shape_env


def specialize_floats() -> None:
    """With `dynamic=True`, Python floats arrive as float64 tensors. Have torch trace again with them as constants."""
    from torch._dynamo.exc import TensorifyScalarRestartAnalysis
    from torch._dynamo.symbolic_convert import TensorifyState

    names = [str(symbol) for symbol in shape_env().backed_var_to_val if symbol_is_type(symbol, SymT.FLOAT)]
    if dynamic := [name for name in names if not TensorifyState.should_specialize(name)]:
        for name in dynamic:
            TensorifyState.specialize(name)
        raise TensorifyScalarRestartAnalysis


def is_merged_argument(node: Any) -> bool:
    """Whether it is the tensor that torch passes in place of several arguments that share its memory."""
    return type(node.meta.get("desc")).__name__ in ("SyntheticBaseAOTInput", "ViewBaseAOTInput")


def aliases_of_inputs() -> tuple[dict[int, int], int]:
    """The place of an argument, for that of each result of the forward graph that is it, or a view of it.

    And how many results come first that are new values of arguments, which torch itself then writes.
    """
    from torch._functorch._aot_autograd.schemas import OutputType

    facts = torch._guards.TracingContext.get().fw_metadata
    aliases = {
        place: info.base_idx
        for place, info in enumerate(facts.output_info, facts.num_mutated_inp_runtime_indices)
        if info.output_type in (OutputType.alias_of_input, OutputType.is_input)
        and not facts.input_info[info.base_idx].mutates_metadata
    }
    return aliases, facts.num_mutated_inp_runtime_indices
