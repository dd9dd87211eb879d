"""A Program that is called like the module it was imported from, and what it checks of each call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

import tilefwk as tw
from tilefwk.frontend.location import entry_point
from tilefwk.frontend.ops.core import as_tensor
from tilefwk.frontend.trace.recorder import Trace, current_run
from tilefwk.frontend.values.foreign import host_array
from tilefwk.frozen import frozen
from tilefwk.garbage import rare_collections
from tilefwk.importers.aten.random import fresh_seed
from tilefwk.importers.private import pytree
from tilefwk.importers.sizes import example_strides
from tilefwk.importers.writes import require_no_offset
from tilefwk.ir.common import Buffer
from tilefwk.ir.graph import Graph
from tilefwk.runtime.direct import check_declared
from tilefwk.runtime.program import Options
from tilefwk.symbolic import Symbol

_THAW = "to make it dynamic, give it a torch.export.Dim in dynamic_shapes and an example of size 2 or more"


@frozen
class Fixed:
    """An argument that export made part of the program."""

    name: str
    value: object


@frozen
class Convention:
    """How the module is called."""

    names: Sequence[str]  # Of the arguments that the example had, the positional ones first.
    inputs: pytree.TreeSpec
    leaves: Sequence[Buffer | Symbol | Fixed]
    state: Sequence[torch.Tensor]  # The buffers that the module writes; they are the program's last parameters.
    outputs: pytree.TreeSpec
    layouts: Mapping[int, tuple[int, ...] | None]  # The `layout_of` that some of `leaves` must keep, by their place.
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
            if isinstance(leaf, Fixed) and not (type(value) is type(leaf.value) and repr(value) == repr(leaf.value)):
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
            if (strides := layout_of(values[place])) != traced:
                raise tw.UnsupportedError(
                    f"{self.leaves[place].name} has {_described(strides)}, but the example had {_described(traced)}. "
                    "The model views memory by strides, or reshapes it and then writes, so the layout matters; "
                    "export with an example that is laid out like it"
                )

    def check_repeats(self, values: Sequence[Any]) -> None:
        for place, first in self.repeats.items():
            if values[place] is not values[first]:
                raise tw.TraceError(repeated_example(self.leaves[first].name, self.leaves[place].name))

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

    def __init__(self, graph: Graph, options: Options, convention: Convention) -> None:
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
        passed = [value for leaf, value in zip(convention.leaves, leaves, strict=True) if not isinstance(leaf, Fixed)]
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


def repeated_example(first: str, second: str) -> str:
    return (
        f"the example had one tensor as both {first} and {second}, so export does not tell them apart, and each call "
        "must pass one tensor too; to pass two, export with a clone"
    )


def layout_of(x: Any) -> tuple[int, ...] | None:
    """The strides, unless it is contiguous."""
    if isinstance(x, torch.Tensor):
        return None if x.is_contiguous() else example_strides(x)
    array = x._held.array if isinstance(x, tw.Tensor) else host_array(x)
    return (
        None if array is None or array.flags.c_contiguous else tuple(step // array.itemsize for step in array.strides)
    )


def _described(layout: tuple[int, ...] | None) -> str:
    return "a contiguous layout" if layout is None else f"the strides {list(layout)}"
