"""A mixture of experts on the meta device. Its router has no weights, so a profile takes the experts in turn."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from torch.fx import Graph, Node

import tilefwk as tw
from tilefwk.importers.aten import name_of

GROUPED_PRODUCTS = ("aten._grouped_mm", "transformers.grouped_mm_fallback")


def routers_without_data(graph: Graph, weights: Iterable[Node]) -> set[Node]:
    """Each `topk` that depends on a weight with only a shape, and decides the groups of a grouped matmul.

    A program with such a weight can never run, so nothing but a profile sees what is made up for these.
    """
    unknown = {node for node in weights if node.meta["val"].device.type == "meta"}
    if not unknown:
        return set()
    deciding = {ends for node in graph.nodes if name_of(node.target) in GROUPED_PRODUCTS for ends in node.args[2:3]}
    for node in reversed(graph.nodes):
        deciding.update(node.all_input_nodes if node in deciding else ())
    for node in graph.nodes:
        if not unknown.isdisjoint(node.all_input_nodes):
            unknown.add(node)
    routers = {node for node in unknown & deciding if name_of(node.target) == "aten.topk"}
    if routers:
        warnings.warn("the router's weights have no data, so a profile shares the tokens out evenly", stacklevel=1)
    return routers


def round_robin(chosen: Sequence[tw.Tensor], scores: tw.Tensor, k: Any, dim: int = -1, *_: Any) -> Sequence[tw.Tensor]:
    """The results of `topk(scores, k, dim)`, if each token took the experts after those of the one before."""
    values, places = chosen
    lines = tw.moveaxis(places, dim, -1)
    return values, tw.moveaxis(tw.arange(lines.numel()).reshape(lines.shape) % scores.shape[dim], -1, dim)
