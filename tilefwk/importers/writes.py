"""Where a graph of pure ops still depends on memory: views by strides, and some writes.

The writes are those by a kernel of ours, through `unfold`, and through an op that copies some layouts and not others.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

import tilefwk as tw
from tilefwk.importers.aten import RULES, name_of
from tilefwk.importers.aten.layout import StridedBase, unfold_scatter
from tilefwk.importers.aten.rule import along
from tilefwk.importers.private import is_merged_argument, schema_of
from tilefwk.importers.sizes import memory_order, storage_key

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


def _may_alias(node: Node) -> bool:
    schema, tags = schema_of(node.target), getattr(node.target, "tags", ())
    is_view = schema is not None and any(result.alias_info for result in schema.returns)
    return is_view or node.target is operator.getitem or torch.Tag.maybe_aliasing_or_mutating in tags


def _viewed(node: Node) -> Node:
    """The first tensor that `node` may be a view of."""
    while _may_alias(node) and node.args and isinstance(node.args[0], Node):
        node = node.args[0]
    return node


def written_by(node: Node) -> Iterator[Node]:
    """The tensors that it writes in place, themselves or through a view."""
    if (schema := schema_of(node.target)) and schema.is_mutable:
        for place, formal in enumerate(schema.arguments):
            given = node.args[place] if place < len(node.args) else node.kwargs.get(formal.name)
            if formal.is_write and isinstance(given, Node):
                yield _viewed(given)


def bound_to_their_layout(graph: Graph) -> set[str]:
    """The inputs that are written after such an op, so that their layout decides who sees the write.

    Results inherit layouts, so a view by strides binds every input that it is computed from.
    """
    reshaped, bound = set(), set()
    for node in graph.nodes:
        if name_of(node.target) in _COPY_SOME_LAYOUTS:
            reshaped.add(_viewed(node))
        else:
            bound |= {each.name for each in written_by(node) if each in reshaped}
    sources = {node.args[0] for node in _views_by_strides(graph)}
    for node in reversed(graph.nodes):
        sources.update(node.all_input_nodes if node in sources else ())
    return bound | {node.name for node in sources if isinstance(node.meta.get("val"), torch.Tensor)}


def _views_by_strides(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if name_of(node.target).startswith("aten.as_strided")]


def bound_to_their_offset(graph: Graph) -> set[str]:
    """The tensors of which a view by strides counts from the start of their memory, and not from their own."""

    def offset(node: Node) -> Any:
        place = [formal.name for formal in schema_of(node.target).arguments].index("storage_offset")
        return node.args[place] if place < len(node.args) else node.kwargs.get("storage_offset")

    return {_viewed(node.args[0]).name for node in _views_by_strides(graph) if offset(node) is not None}


def require_no_offset(name: str, argument: Any) -> None:
    if isinstance(argument, torch.Tensor) and (offset := argument.storage_offset()):
        raise tw.UnsupportedError(
            f"{name} starts {offset} elements into its memory, from where as_strided counts; pass a clone"
        )


def memory_of(operand: Node, values: Mapping[Node, Any]) -> StridedBase:
    whole = source = operand
    while _may_alias(source) and source.args and isinstance(source := source.args[0], Node):
        whole = source if _storage_of(source) == _storage_of(operand) else whole
    if is_merged_argument(whole):  # torch does not compile again when they overlap in another way.
        raise tw.UnsupportedError("arguments share memory, and one is written; pass a clone")
    traced, view = whole.meta["val"], operand.meta["val"]
    if traced.dtype != view.dtype:
        raise tw.UnsupportedError(f"its operand is a view of {traced.dtype} as {view.dtype}; pass a clone")
    _require_whole(traced)
    offset = view.storage_offset()
    is_operand = str((view.shape, view.stride())) == str((traced.shape, traced.stride()))  # As text, to add no guard.
    return StridedBase(values[whole], memory_order(traced), offset if isinstance(offset, int) else None, is_operand)


def _storage_of(node: Node) -> object:
    """Equal for the nodes that traced as views of one tensor."""
    traced = node.meta.get("val")
    return storage_key(traced) if isinstance(traced, torch.Tensor) else None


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
            _require_whole(traced)
            memory = StridedBase(base, memory_order(traced), 0, True)
            flat, places = memory.flat().copy(), memory.places(view["size"], view["stride"], view["storage_offset"])
            arguments.append(flat[places])
            gathered.append((place, memory, flat, places, arguments[-1]))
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
    for place, memory, flat, places, argument in gathered:
        flat[places] = argument
        bases[place] = memory.shaped(flat)
    return [*(results if isinstance(results, tuple) else [results]), *bases]


def _overlap() -> tw.UnsupportedError:
    return tw.UnsupportedError("two arguments are parts of one tensor, and one is written; pass a clone")


def _require_whole(traced: torch.Tensor) -> None:
    """torch tells where a view lies in memory, which says where it lies in a tensor only if that fills the memory."""
    if traced.storage_offset() != 0 or not traced.permute(memory_order(traced)).is_contiguous():
        raise tw.UnsupportedError("it takes a view of an argument that is itself a view; pass a whole tensor")
