"""Do like work on many scalars as one op on a vector.

    a = 0.9 ** (step_a + 1)             powers = 0.9 ** (stack(step_a, step_b, ...) + 1)
    b = 0.9 ** (step_b + 1)      =>     a, b, ... = powers

Adam corrects each parameter by its own count of steps. A power is some hundred instructions, for one element as for 64,
so for a model's parameters these would be most of the program.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

_FEWEST = 4  # That are worth stacking.


def batch_scalars(graph: Graph) -> None:
    start = next(node for node in graph.nodes if node.op != "placeholder")
    anchor = graph.create_node("placeholder", "anchor")  # What is batched reads only arguments, so it can all go first.
    start.prepend(anchor)
    vectors: dict[tuple[Node, ...], Node] = {}

    def added(target: Any, arguments: tuple[Any, ...], like: Node, shape: Sequence[int]) -> Node:
        with graph.inserting_before(anchor):
            node = graph.call_function(target, arguments, like.kwargs if target is like.target else {})
        node.meta = like.meta | {"val": like.meta["val"].new_empty(shape)}
        return node

    def as_vector(*column: Any) -> Any:
        if len(set(column)) == 1:
            return column[0]
        return vectors.get(column) or added(torch.ops.aten.stack.default, (column,), column[0], [len(column)])

    for group in _alike(graph):
        if len({node.args for node in group}) < _FEWEST:
            for node in group:
                anchor.prepend(node)
        else:
            arguments = tuple(map(as_vector, *(node.args for node in group)))
            vector = added(group[0].target, arguments, group[0], [len(group)])
            elements = [added(torch.ops.aten.select.int, (vector, 0, k), node, []) for k, node in enumerate(group)]
            vectors[tuple(elements)] = vector
            for node, element in zip(group, elements, strict=True):
                node.replace_all_uses_with(element)
                graph.erase_node(node)
    graph.erase_node(anchor)


def _alike(graph: Graph) -> list[list[Node]]:
    """The scalars that are one function of scalar arguments, for each function. A group comes after those it reads."""
    kinds: dict[Node, str] = {}  # The name of the first of its group.
    groups: defaultdict[Hashable, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        traced = node.meta.get("val")
        if not isinstance(traced, torch.Tensor) or traced.ndim or traced.dtype != torch.float32:
            continue
        if node.op == "placeholder":
            kinds[node] = ""
        elif _is_pointwise(node) and all(source in kinds for source in node.all_input_nodes):
            group = groups[node.target, repr(map_arg(node.args, kinds.__getitem__)), repr(node.kwargs)]
            group.append(node)
            kinds[node] = group[0].name
    return list(groups.values())


def _is_pointwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
