"""From an ExportedProgram to a Program that is called like the module."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

import tilefwk as tw
from tilefwk.dtypes import as_dtype
from tilefwk.frontend.capture import trace_kernel
from tilefwk.frontend.location import entry_point
from tilefwk.frontend.ops.core import as_tensor
from tilefwk.frontend.trace.recorder import Trace, current_run
from tilefwk.frontend.values.foreign import host_array
from tilefwk.frozen import frozen
from tilefwk.importers.aten.random import Draws, fresh_seed
from tilefwk.importers.decompose import decomposed
from tilefwk.importers.garbage import rare_collections
from tilefwk.importers.guards import SizesOnly, trace_guard
from tilefwk.importers.private import expr_of, guards_of, pytree
from tilefwk.importers.sizes import Sizes, example_strides
from tilefwk.importers.translate import translate
from tilefwk.importers.weights import constants
from tilefwk.importers.writes import bound_to_their_layout, bound_to_their_offset, require_no_offset
from tilefwk.ir.common import Buffer, Signature
from tilefwk.ir.graph import Graph
from tilefwk.ir.tile import RESERVED_NAMES
from tilefwk.names import Names
from tilefwk.runtime.direct import check_declared
from tilefwk.runtime.program import Options
from tilefwk.symbolic import Symbol

_THAW = "to make it dynamic, give it a torch.export.Dim in dynamic_shapes and an example of size 2 or more"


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
    graph, _ = trace_kernel(importer.trace, importer.signature, {}, (), None)
    return ModuleProgram(importer.draws.trimmed(graph), options, importer.convention)


@frozen
class _Fixed:
    """An argument that export made part of the program."""

    name: str
    value: object


@frozen
class _Convention:
    """How the module is called."""

    names: Sequence[str]  # Of the arguments that the example had, the positional ones first.
    inputs: pytree.TreeSpec
    leaves: Sequence[Buffer | Symbol | _Fixed]
    state: Sequence[torch.Tensor]  # The buffers that the module writes; they are the program's last parameters.
    outputs: pytree.TreeSpec
    layouts: Mapping[int, tuple[int, ...] | None]  # The `_layout` that some of `leaves` must keep, by their place.
    unshifted: Sequence[int]  # The places of those that must start where their memory does.
    repeats: Mapping[int, int]  # For the place of a tensor that the example had twice, where it had it first.

    def arrange(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments as the example had them: each by position or by keyword."""
        count = self.inputs.child(0).num_children
        if len(args) > len(self.names) or set(kwargs) != set(self.names[len(args) :]):
            given = ", ".join([f"{len(args)} by position", *kwargs])
            raise tw.DTypeError(f"the model was exported with the arguments ({', '.join(self.names)}), but got {given}")
        values = [*args, *(kwargs[name] for name in self.names[len(args) :])]
        return tuple(values[:count]), dict(zip(self.names[count:], values[count:], strict=True))

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """A value for each of `leaves`."""
        try:
            values: list[Any] = self.inputs.flatten_up_to(self.arrange(args, kwargs))
        except ValueError as error:
            raise tw.DTypeError(f"the arguments do not nest as they did at export: {error}") from None
        for leaf, value in zip(self.leaves, values, strict=True):
            if isinstance(leaf, _Fixed) and not (type(value) is type(leaf.value) and repr(value) == repr(leaf.value)):
                raise tw.TraceError(f"export fixed {leaf.name} at {leaf.value!r}, but it is {value!r}; export again")
            if isinstance(leaf, Buffer) and getattr(value, "ndim", None) == len(leaf.type.shape):
                for axis, (size, actual) in enumerate(zip(leaf.type.shape, value.shape, strict=True)):
                    if isinstance(size, int) and isinstance(actual, int) and size != actual:
                        raise tw.ShapeError(
                            f"axis {axis} of {leaf.name} is {actual}, but export froze it at {size}; {_THAW}"
                        )
        return values

    def check_layouts(self, values: Sequence[Any]) -> None:
        for place in self.unshifted:
            require_no_offset(self.leaves[place].name, values[place])
        for place, traced in self.layouts.items():
            if (strides := _layout(values[place])) != traced:
                raise tw.UnsupportedError(
                    f"{self.leaves[place].name} has {_described(strides)}, but the example had {_described(traced)}. "
                    "The model views memory by strides, or reshapes it and then writes, so the layout matters; "
                    "export with an example that is laid out like it"
                )

    def check_repeats(self, values: Sequence[Any]) -> None:
        for place, first in self.repeats.items():
            if values[place] is not values[first]:
                raise tw.TraceError(_repeated(self.leaves[first].name, self.leaves[place].name))

    def sources(self, values: Sequence[Any]) -> dict[str, Any]:
        """A value for each of `leaves`, under the names by which torch's guards reach it."""
        args, kwargs = pytree.tree_unflatten(values, self.inputs)
        return {
            "flat_args": values,
            "args": args,
            "kwargs": kwargs,
            **dict(zip(self.names, args, strict=False)),
            **kwargs,
        }


class ModuleProgram(tw.Program):
    """A Program with a module's arguments and results. Its signature has them flattened."""

    def __init__(self, graph: Graph, options: Options, convention: _Convention) -> None:
        super().__init__(graph, options)
        self._convention = convention

    def with_options(self, **options: Any) -> tw.Program:
        plain = super().with_options(**options)
        twin = ModuleProgram(plain.graph, plain.options, self._convention)
        twin._tiles = plain._tiles
        return twin

    def with_graph(self, graph: Graph) -> tw.Program:
        return ModuleProgram(graph, self.options, self._convention)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        convention = self._convention
        leaves = convention.flatten(args, kwargs)
        passed = [value for leaf, value in zip(convention.leaves, leaves, strict=True) if not isinstance(leaf, _Fixed)]
        values = [*passed, *convention.state]
        if current_run() is None:
            values += [fresh_seed()] if len(values) < len(self.signature.params) else []
            self.binder.bind(values, needs_data=False)  # Its errors say more than those below.
        else:
            self._check_inside_a_kernel(passed)
        convention.check_repeats(leaves)
        convention.check_layouts(leaves)
        return values

    def _check_inside_a_kernel(self, passed: Sequence[Any]) -> None:
        convention, params = self._convention, self.signature.params
        obstacles = {
            "writes buffers of its own; pass them to it as arguments": convention.state,
            "draws random numbers; pass them to it as an argument": params[len(passed) + len(convention.state) :],
            "depends on how an argument lies in memory; call it from the host": convention.layouts
            or convention.unshifted,
        }
        for reason in filter(obstacles.get, obstacles):
            raise tw.UnsupportedError(f"this model cannot be called inside a kernel, because it {reason}")
        for param, value in zip(params, passed, strict=True):
            if isinstance(param, Buffer):
                check_declared(param.name, param.type.dtype, param.type.shape, as_tensor(value))

    def run(self, values: Sequence[Any]) -> Any:
        results = super().run(values)
        for param, value in zip(self.signature.params, values, strict=True):
            if param.name in self.signature.written and isinstance(value, torch.Tensor):
                torch.autograd.graph.increment_version(value)  # A backward pass that saved it must raise.
        return pytree.tree_unflatten(results, self._convention.outputs)

    @entry_point
    def profile(self, /, *args: Any, **kwargs: Any) -> Any:
        with rare_collections():
            return super().profile(*args, **kwargs)

    def _record(self, trace: Trace, values: Sequence[Any]) -> Any:
        """transformers' classes of results iterate over what is no torch tensor, so they are built around some."""
        results = super()._record(trace, values)
        placeholders = [torch.empty(0) for _ in results]
        nest = pytree.tree_unflatten(placeholders, self._convention.outputs)
        return _with_leaves(nest, dict(zip(placeholders, results, strict=True)))


def _with_leaves(nest: Any, leaves: Mapping[torch.Tensor, Any]) -> Any:
    """A dict is changed in place, so its constructor does not run again."""

    def swapped(part: Any) -> Any:
        if not isinstance(part, dict):
            return leaves[part] if isinstance(part, torch.Tensor) else part
        for key, value in list(part.items()):
            part[key] = _with_leaves(value, leaves)
        return part

    return pytree.tree_map(swapped, nest, is_leaf=lambda part: isinstance(part, dict))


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
        self.leaves: dict[Node, Buffer | Symbol | _Fixed] = {}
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

        passed = {node: leaf for node, leaf in self.leaves.items() if not isinstance(leaf, _Fixed)}
        self.params = passed | {node: buffer for node, (buffer, _) in state.items()}
        self.draws = Draws(names.fresh("seed"))
        self.signature = Signature("model", (*self.params.values(), self.draws.seed), self.sizes.implied)
        self.convention = _Convention(
            _argument_names(original),
            original.call_spec.in_spec,
            list(self.leaves.values()),
            [tensor for _, tensor in state.values()],
            original.call_spec.out_spec,
            {place: _layout(x) for place, x in _examples(original, bound_to_their_layout(original.graph)).items()},
            list(_examples(original, bound_to_their_offset(original.graph))),
            _repeats(original),
        )
        self.guards = guards_of(original)

    def _leaf(self, node: Node, argument: Any) -> Buffer | Symbol | _Fixed:
        example = node.meta.get("val")
        if isinstance(example, torch.Tensor):
            buffer = self.sizes.buffer(node.name, example)
            for axis, (traced, size) in enumerate(zip(example.shape, buffer.type.shape, strict=True)):
                if isinstance(traced, torch.SymInt) and isinstance(size, int):
                    message = f"axis {axis} of {node.name} was to be dynamic, but export froze it at {size}"
                    warnings.warn(f"{message}; Dim.DYNAMIC in place of Dim.AUTO shows the line that did", stacklevel=5)
            return buffer
        if not isinstance(example, torch.SymInt):
            return _Fixed(node.name, argument.value)
        if expr_of(example).is_Integer:
            return _Fixed(node.name, int(expr_of(example)))
        if (symbol := self.sizes.parameter(node.name, example)) is None:
            raise tw.UnsupportedError(f"export tied the int {node.name} to other arguments; compute it in the model")
        return symbol

    def trace(self, arguments: list[Any]) -> list[Any]:
        inputs: dict[Node, Any] = {node: leaf.value for node, leaf in self.leaves.items() if isinstance(leaf, _Fixed)}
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
    examples = exported.call_spec.in_spec.flatten_up_to(exported.example_inputs) if exported.example_inputs else ()
    leaves, firsts, repeats = _leaves(exported), dict[int, int](), {}
    for place, example in enumerate(examples):
        if isinstance(example, torch.Tensor) and (first := firsts.setdefault(id(example), place)) != place:
            warnings.warn(_repeated(leaves[first].name, leaves[place].name), stacklevel=5)
            repeats[place] = first
    return repeats


def _repeated(first: str, second: str) -> str:
    return (
        f"the example had one tensor as both {first} and {second}, so export does not tell them apart, and each call "
        "must pass one tensor too; to pass two, export with a clone"
    )


def _layout(x: Any) -> tuple[int, ...] | None:
    """The strides, unless it is contiguous."""
    if isinstance(x, torch.Tensor):
        return None if x.is_contiguous() else example_strides(x)
    array = x._held.array if isinstance(x, tw.Tensor) else host_array(x)
    return (
        None if array is None or array.flags.c_contiguous else tuple(step // array.itemsize for step in array.strides)
    )


def _described(layout: tuple[int, ...] | None) -> str:
    return "a contiguous layout" if layout is None else f"the strides {list(layout)}"


def _argument_names(exported: ExportedProgram) -> list[str]:
    positional, keywords = exported.call_spec.in_spec.children()
    count = positional.num_children
    known = exported.module_call_graph[0].signature.forward_arg_names or [f"args_{k}" for k in range(count)]
    return [*known[:count], *keywords.context]
