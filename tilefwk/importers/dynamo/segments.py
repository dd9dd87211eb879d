"""Cut a graph at its collectives. Each segment between two becomes a program, and torch runs what is left.

    h = relu(x @ w.t())                 h = first(x, w)
    s = wait(all_reduce(h))      =>     s = wait(all_reduce(h))
    return (x + s).view(n * 2)          return second(x, s).view(n * 2)

Views and arithmetic on sizes move no data, so they belong to no segment, and are repeated wherever they are read. Only
whole tensors then pass between programs: a transposed weight that the backward pass needs is never copied.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from tilefwk.importers.aten import name_of
from tilefwk.importers.private import COLLECTIVE_NAMESPACES

WRITE = torch.ops.aten.copy_.default  # Of an argument's new value. No other op of these graphs writes.
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    return getattr(node.target, "is_view", False) or name_of(node.target) == "aten._unsafe_view"


def _is_free(node: Node) -> bool:
    is_number = isinstance(node.meta.get("val"), _NUMBERS) and node.target is not operator.getitem
    return node.op == "get_attr" or (node.op == "call_function" and (is_number or _is_view(node)))


def view_the_arguments(graph: Graph, aliases: Mapping[int, int], returned: int) -> None:
    """torch traces a view of a written argument as a view of its new value. Take it from the argument itself.

    That saves a copy. And torch cuts the real view by the strides of ours, which must have the argument's gaps.
    `aliases` has the place of the argument for that of each such result. The first `returned` results are new values.
    """
    output, arguments = graph.output_node(), graph.find_nodes(op="placeholder")
    results = list(output.args[0])
    writes = graph.find_nodes(op="call_function", target=WRITE)
    new_values = {*results[:returned], *writes, *(write.args[1] for write in writes)}

    def of_argument(node: Node, argument: Node) -> Node:
        if node in new_values:
            return argument
        if not _is_view(node):
            return node
        base = of_argument(node.args[0], argument)
        return graph.node_copy(node, lambda source: base if source is node.args[0] else source)

    with graph.inserting_before(output):
        for place, source in aliases.items():
            results[place] = of_argument(results[place], arguments[source])
    output.args = (results,)


def _cut(graph: Graph) -> list[list[Node]]:
    """Segments and collectives by turns, in the graph's order, which every rank has. The last one writes."""
    parts: list[list[Node]] = [[]]
    homes: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node.op != "call_function" or _is_free(node) or node.target is WRITE:
            continue
        if getattr(node.target, "namespace", None) in COLLECTIVE_NAMESPACES:
            parts += [[], []]
            homes[node] = parts[-2]
        else:
            homes[node] = homes[node.args[0]] if node.target is operator.getitem else parts[-1]
        homes[node].append(node)
    parts[-1] += graph.find_nodes(op="call_function", target=WRITE)
    return parts


def _reach(nodes: Iterable[Node]) -> set[Node]:
    """`nodes`, what they read, and what that reads if it is free."""
    found, waiting = set(nodes), list(nodes)
    while waiting:
        new = set(waiting.pop().all_input_nodes) - found
        found |= new
        waiting += filter(_is_free, new)
    return found


def _extracted(
    module: GraphModule, inputs: Sequence[Node], body: Sequence[Node], outputs: Sequence[Node]
) -> GraphModule:
    graph, copies = Graph(), dict[Node, Node]()
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = dict(node.meta)
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return GraphModule(module, graph)


def host_module(module: GraphModule, compile_segment: Callable[[GraphModule], Callable[..., Any]]) -> GraphModule:
    """What torch runs: collectives, views of their operands and of the results, and a call for each segment."""
    placeholders, output = module.graph.find_nodes(op="placeholder"), module.graph.output_node()
    sizes = {node for node in placeholders if isinstance(node.meta.get("val"), torch.SymInt)}
    order = {node: place for place, node in enumerate(module.graph.nodes)}
    parts = _cut(module.graph)
    reaches = [_reach(part) for part in (*parts, [output])]
    readers: defaultdict[Node, int] = defaultdict(int)  # How many parts have each node. Its own is one.
    for reach in reaches:
        for node in reach:
            readers[node] += 1

    host = Graph()
    copies = {node: host.placeholder(node.name) for node in placeholders}

    def on_host(node: Node) -> Node:
        if node not in copies:
            copies[node] = host.node_copy(node, on_host)
        return copies[node]

    for number, (part, reach) in enumerate(zip(parts, reaches, strict=False)):
        if number % 2:
            for node in part:
                on_host(node)
        elif part:
            body = {*part, *filter(_is_free, reach)}
            inputs, outputs = sorted(reach - body | sizes, key=order.__getitem__), [n for n in part if readers[n] > 1]
            segment = _extracted(module, inputs, sorted(body, key=order.__getitem__), outputs)
            results = host.call_function(compile_segment(segment), tuple(map(on_host, inputs)))
            copies |= {node: host.call_function(operator.getitem, (results, k)) for k, node in enumerate(outputs)}

    def as_result(node: Node) -> Node:
        """Autograd forbids writing a view that a compiled function made, unless it does not know of it."""
        return host.call_method("detach", (on_host(node),)) if _is_view(node) else on_host(node)

    host.output(map_arg(output.args[0], as_result))
    return GraphModule(module, host)
