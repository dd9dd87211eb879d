"""The writes that torch cannot quite turn into pure ops.

They are those by a kernel of ours, through `unfold`, and through an op that copies some layouts and not others.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

import tilefwk as tw
from tilefwk.importers.aten import RULES, name_of
from tilefwk.importers.aten.layout import unfold_scatter
from tilefwk.importers.aten.rule import along
from tilefwk.importers.private import schema_of
from tilefwk.importers.sizes import memory_order

KERNEL_CALL = "auto_functionalized_v2"  # What torch wraps a custom op in, if the op writes an argument.
_COPY_SOME_LAYOUTS = ("aten.reshape", "aten.reshape_as", "aten.flatten", "aten.ravel", "aten.contiguous")


def keep_gaps_between_windows(graph: Graph) -> None:
    """torch undoes a written `unfold` by its gradient, which has zeros between the windows.

    `corrections` takes each `unfold` of a whole slice, and undoing that shows which tensor was written:

        slice_scatter(x, unfold_backward(windows, ...))    =>    unfold_scatter(x, windows, ...)

    A true gradient is scattered into zeros, so it comes out the same.
    """
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.unfold_backward.default):
        windows, _, dim, size, step = node.args
        for user in list(node.users):
            is_whole = name_of(user.target) == "aten.slice_scatter" and all(end is None for end in user.args[3:5])
            if is_whole and user.args[1] is node and size <= step and user.args[0].meta["val"].ndim:
                user.target, user.args = unfold_scatter, (user.args[0], windows, dim, size, step)
        if not node.users:
            graph.erase_node(node)


def _viewed(node: Node) -> Node:
    """The first tensor that `node` may be a view of."""
    schema, tags = schema_of(node.target), getattr(node.target, "tags", ())
    is_view = schema is not None and any(result.alias_info for result in schema.returns)
    may_alias = is_view or node.target is operator.getitem or torch.Tag.maybe_aliasing_or_mutating in tags
    return _viewed(node.args[0]) if may_alias and node.args and isinstance(node.args[0], Node) else node


def bound_to_their_layout(graph: Graph) -> set[str]:
    """The inputs that are written after such an op, so that their layout decides who sees the write."""
    reshaped, bound = set(), set()
    for node in graph.nodes:
        if name_of(node.target) in _COPY_SOME_LAYOUTS:
            reshaped.add(_viewed(node))
        elif (schema := schema_of(node.target)) and schema.is_mutable:
            for place, formal in enumerate(schema.arguments):
                given = node.args[place] if place < len(node.args) else node.kwargs.get(formal.name)
                if formal.is_write and isinstance(given, Node) and _viewed(given) in reshaped:
                    bound.add(_viewed(given).name)
    return bound


def _storage_of(node: Node) -> StorageWeakRef | None:
    """Equal for the nodes that traced as views of one tensor."""
    traced = node.meta.get("val")
    return StorageWeakRef(traced.untyped_storage()) if isinstance(traced, torch.Tensor) else None


def call_writing_kernel(node: Node, op: Any, _all_bases: Sequence[tw.Tensor], **given: Any) -> list[Any]:
    """The op's results, or None, and then what each of the tensors that it writes a part of has become."""
    sources, bases = node.kwargs["_all_bases"], [base.copy() for base in _all_bases]
    arguments, gathered, written = [], [], []
    for name in (argument.name for argument in schema_of(op).arguments):
        if name in given:
            read = node.kwargs[name]
            if isinstance(read, Node) and read in sources:
                given[name] = bases[sources.index(read)]
                written.append(sources.index(read))
            elif isinstance(read, Node) and _storage_of(read) in map(_storage_of, sources):
                raise _overlap()
            arguments.append(given[name])
            continue
        written.append(place := given[f"_{name}_base_index"])
        view = {key.removeprefix(f"_{name}_"): value for key, value in given.items()}
        base, traced = bases[place], sources[place].meta["val"]
        if f"_{name}_storage_offset" in given:
            flat, places = _in_memory(base, traced, view["size"], view["stride"], view["storage_offset"])
            arguments.append(flat[places])
            gathered.append((place, flat, places, arguments[-1]))
        elif f"_{name}_slice_dim" in given:
            _require_whole(traced)
            arguments.append(base[along(base, view["slice_dim"], slice(view["slice_start"], view["slice_end"]))])
        else:
            arguments.append(base)
    if any(written.count(place) > 1 for place, *_ in gathered):
        raise _overlap()
    rule = RULES[name_of(op)]
    assert rule is not None
    results = rule.function(*arguments)
    for place, flat, places, argument in gathered:
        flat[places] = argument
        order = memory_order(sources[place].meta["val"])
        laid_out = flat.reshape([bases[place].shape[axis] for axis in order])
        bases[place] = tw.moveaxis(laid_out, range(len(order)), order)
    return [*(results if isinstance(results, tuple) else [results]), *bases]


def _overlap() -> tw.UnsupportedError:
    return tw.UnsupportedError("two arguments are parts of one tensor, and one is written; pass a clone")


def _require_whole(traced: torch.Tensor) -> None:
    """torch tells where a view lies in memory, which says where it lies in a tensor only if that fills the memory."""
    if traced.storage_offset() != 0 or not traced.permute(memory_order(traced)).is_contiguous():
        raise tw.UnsupportedError("it writes a view of an argument that is itself a view; pass a whole tensor")


def _in_memory(
    base: tw.Tensor, traced: torch.Tensor, shape: Sequence[Any], strides: Sequence[Any], offset: Any
) -> tuple[tw.Tensor, tw.Tensor]:
    """A copy of `base` in the order of torch's memory, and the places in it of a strided view."""
    _require_whole(traced)
    places = tw.full((), offset, tw.int32)
    for size, stride in zip(shape, strides, strict=True):
        places = places[..., None] + tw.arange(size) * stride
    return tw.permute_dims(base, memory_order(traced)).reshape(base.numel()).copy(), places
