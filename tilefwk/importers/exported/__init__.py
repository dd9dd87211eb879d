"""From an ExportedProgram to a Program that is called like the module."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

import tilefwk as tw
from tilefwk.dtypes import as_dtype
from tilefwk.frontend.capture import trace_kernel
from tilefwk.frontend.trace.recorder import tracing_for
from tilefwk.importers.aten.random import Draws
from tilefwk.importers.decompose import decomposed
from tilefwk.importers.exported.guards import SizesOnly, trace_guard
from tilefwk.importers.exported.program import Convention, Fixed, ModuleProgram, layout_of, repeated_example
from tilefwk.importers.private import expr_of, guards_of
from tilefwk.importers.sizes import Sizes
from tilefwk.importers.translate import translate
from tilefwk.importers.weights import constants
from tilefwk.importers.writes import bound_to_their_layout, bound_to_their_offset
from tilefwk.ir.common import Buffer, Signature
from tilefwk.ir.tile import RESERVED_NAMES
from tilefwk.names import Names
from tilefwk.runtime.program import Options
from tilefwk.symbolic import Symbol


def from_exported(exported: ExportedProgram, options: Options, weight_dtype: object = None) -> tw.Program:
    if not isinstance(exported, ExportedProgram):
        raise tw.DTypeError(
            f"from_torch takes an ExportedProgram, not a {type(exported).__name__}; "
            "pass torch.export.export(model, example_inputs)"
        )
    dtype = None if weight_dtype is None else as_dtype(weight_dtype)
    if dtype and not dtype.is_float:
        raise tw.DTypeError(f"weight_dtype is float16, bfloat16 or float32, not {dtype}")
    importer = _Importer(exported, dtype)
    with tracing_for(options.target):
        graph, _ = trace_kernel(importer.trace, importer.signature, {}, (), None)
    return ModuleProgram(importer.draws.trimmed(graph), options, importer.convention)


class _Importer:
    def __init__(self, original: ExportedProgram, weight_dtype: tw.DataType | None) -> None:
        self.exported = exported = decomposed(original)
        self.weight_dtype = weight_dtype
        names = Names(RESERVED_NAMES)
        self.sizes = Sizes(exported.range_constraints, names)
        self.weights: dict[Node, tuple[str, torch.Tensor]] = {}
        self.by_target: dict[str, Node] = {}  # As the output specs name what they write.

        written = {spec.target for spec in exported.graph_signature.output_specs if spec.target}
        tensors = {**original.state_dict, **exported.constants, **original.constants}
        self.leaves: dict[Node, Buffer | Symbol | Fixed] = {}
        state: dict[Node, tuple[Buffer, torch.Tensor]] = {}
        placeholders = exported.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
            self.by_target[spec.target or node.name] = node
            if spec.kind is InputKind.USER_INPUT:
                self.leaves[node] = self._leaf(node, spec.arg)
            elif spec.kind is InputKind.CUSTOM_OBJ:
                raise tw.UnsupportedError(f"the model has a script object ({node.name}); remove it")
            elif spec.kind is InputKind.TOKEN:  # It orders ops that have side effects, which are refused by name.
                continue
            elif spec.target in written:
                state[node] = self.sizes.buffer(node.name, tensors[spec.target]), tensors[spec.target]
            else:
                self.weights[node] = spec.target, tensors[spec.target]

        memories = {tensor.untyped_storage().data_ptr() for _, tensor in state.values()} - {0}
        for name, weight in self.weights.values():
            if weight.untyped_storage().data_ptr() in memories:
                raise tw.UnsupportedError(f"{name} shares memory with a buffer that the model writes; make it a clone")

        passed = {node: leaf for node, leaf in self.leaves.items() if not isinstance(leaf, Fixed)}
        self.params = passed | {node: buffer for node, (buffer, _) in state.items()}
        self.draws = Draws(names.fresh("seed"))
        self.signature = Signature("model", (*self.params.values(), self.draws.seed), self.sizes.implied)
        self.convention = Convention(
            _argument_names(original),
            original.call_spec.in_spec,
            list(self.leaves.values()),
            [tensor for _, tensor in state.values()],
            original.call_spec.out_spec,
            {place: layout_of(x) for place, x in _examples(original, bound_to_their_layout(original.graph)).items()},
            list(_examples(original, bound_to_their_offset(original.graph))),
            _repeats(original),
        )
        self.guards = guards_of(original)

    def _leaf(self, node: Node, argument: Any) -> Buffer | Symbol | Fixed:
        example = node.meta.get("val")
        if isinstance(example, torch.Tensor):
            buffer = self.sizes.buffer(node.name, example)
            for axis, (traced, size) in enumerate(zip(example.shape, buffer.type.shape, strict=True)):
                if isinstance(traced, torch.SymInt) and isinstance(size, int):
                    message = f"axis {axis} of {node.name} was to be dynamic, but export froze it at {size}"
                    warnings.warn(f"{message}; Dim.DYNAMIC in place of Dim.AUTO shows the line that did", stacklevel=5)
            return buffer
        if not isinstance(example, torch.SymInt):
            return Fixed(node.name, argument.value)
        if expr_of(example).is_Integer:
            return Fixed(node.name, int(expr_of(example)))
        if (symbol := self.sizes.parameter(node.name, example)) is None:
            raise tw.UnsupportedError(f"export tied the int {node.name} to other arguments; compute it in the model")
        return symbol

    def trace(self, arguments: list[Any]) -> list[Any]:
        inputs: dict[Node, Any] = {node: leaf.value for node, leaf in self.leaves.items() if isinstance(leaf, Fixed)}
        inputs |= dict(zip(self.params, arguments[:-1], strict=True))
        self._trace_guards([inputs[node] for node in self.leaves])
        outputs = translate(self.exported.graph_module, inputs, constants(self.weights, self.weight_dtype), self.draws)
        # Copies are free, and keep a view of an argument from seeing the writes below.
        outputs = [x.copy() if isinstance(x, tw.Tensor) else x for x in outputs]
        results = []
        for spec, output in zip(self.exported.graph_signature.output_specs, outputs, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                results.append(output)
            else:
                inputs[self.by_target[spec.target]][...] = output
        return results

    def _trace_guards(self, values: Sequence[Any]) -> None:
        sources = self.convention.sources([SizesOnly(x.shape) if isinstance(x, tw.Tensor) else x for x in values])
        for guard in self.guards:
            trace_guard(guard, sources, [x.shape for x in values if isinstance(x, tw.Tensor)])


def _leaves(exported: ExportedProgram) -> list[Node]:
    """The module's arguments, flattened."""
    inputs = zip(exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True)
    return [node for node, spec in inputs if spec.kind is InputKind.USER_INPUT]


def _examples(exported: ExportedProgram, names: set[str]) -> dict[int, Any]:
    """Those of the module's arguments that have these names, by their place."""
    return {place: node.meta["val"] for place, node in enumerate(_leaves(exported)) if node.name in names}


def _repeats(exported: ExportedProgram) -> dict[int, int]:
    """Given one tensor for two arguments, export reads only one of them, and records no guard."""
    try:
        examples = exported.call_spec.in_spec.flatten_up_to(exported.example_inputs)
    except ValueError:  # They were dropped, or their containers have changed since.
        return {}
    leaves, firsts, repeats = _leaves(exported), dict[int, int](), {}
    for place, example in enumerate(examples):
        if isinstance(example, torch.Tensor) and (first := firsts.setdefault(id(example), place)) != place:
            warnings.warn(repeated_example(leaves[first].name, leaves[place].name), stacklevel=5)
            repeats[place] = first
    return repeats


def _argument_names(exported: ExportedProgram) -> list[str]:
    positional, keywords = exported.call_spec.in_spec.children()
    count = positional.num_children
    known = exported.module_call_graph[0].signature.forward_arg_names or [f"args_{k}" for k in range(count)]
    return [*known[:count], *keywords.context]
