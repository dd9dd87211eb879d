"""A model's weights as named constants, each stored once, in the form that its users read best."""

from __future__ import annotations

import enum
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

import tilefwk as tw
from tilefwk.dtypes import Array, as_dtype
from tilefwk.frontend.trace.recorder import current
from tilefwk.frontend.values.storage import LogicalTensor
from tilefwk.importers.aten import name_of
from tilefwk.importers.aten.layers import Joined
from tilefwk.ir import nz
from tilefwk.ir.common import TensorType

Weights = Mapping[Node, tuple[str, torch.Tensor]]  # With their names.

TRANSPOSES = ("aten.t", "aten.transpose", "aten.permute")


class _Use(enum.Enum):
    MATRIX = enum.auto()  # The right operand of a matmul.
    FILTER = enum.auto()
    TABLE = enum.auto()
    OTHER = enum.auto()


_USES = {
    **{(f"aten.{name}", 1): _Use.MATRIX for name in ("linear", "mm", "matmul")},
    **{(f"aten.{name}", 1): _Use.FILTER for name in ("convolution", "conv1d", "conv2d", "conv3d")},
    ("aten.addmm", 2): _Use.MATRIX,
    ("aten.embedding", 0): _Use.TABLE,
}


def _uses(node: Node) -> Iterator[_Use]:
    for user in node.users:
        name = name_of(user.target)
        if name in TRANSPOSES:
            yield from _uses(user)
        else:
            found = [_USES.get((name, place), _Use.OTHER) for place, given in enumerate(user.args) if given is node]
            yield from found or [_Use.OTHER]


def constants(weights: Weights, dtype: tw.DataType | None) -> dict[Node, tw.Tensor | Joined]:
    """A constant of the kernel being traced for each weight. `dtype` is for those that only layers read."""
    tied: defaultdict[Any, list[Node]] = defaultdict(list)
    for node, (_, weight) in weights.items():
        if node.users:
            tied[weight.data_ptr(), weight.dtype, weight.shape, weight.stride()].append(node)
    made: dict[Node, tw.Tensor | Joined] = {}
    for layers in _siblings([nodes[0] for nodes in tied.values() if len(nodes) == 1], weights):
        made |= _joined(layers, weights, dtype)
    for nodes in tied.values():
        if nodes[0] not in made:
            uses = {use for node in nodes for use in _uses(node)}
            made |= dict.fromkeys(nodes, _stored(*weights[nodes[0]], uses, dtype))
    return made


def _bias(layer: Node) -> Any:
    return layer.args[2] if len(layer.args) > 2 else None


def _siblings(candidates: Sequence[Node], weights: Weights) -> list[list[Node]]:
    """Linear layers on one input, such as the three before an attention. One wide matmul does the work of all."""
    groups: defaultdict[Any, list[Node]] = defaultdict(list)
    for node in candidates:
        layer, *others = node.users
        if others or name_of(layer.target) != "aten.linear" or list(_uses(node)) != [_Use.MATRIX]:
            continue
        weight, bias = weights[node][1], _bias(layer)
        if weight.ndim == 2 and (bias is None or (bias in weights and weights[bias][1].shape == weight.shape[:1])):
            groups[layer.args[0], bias is None].append(layer)
    return [layers for layers in groups.values() if len(set(map(_after_pointwise_ops, layers))) > 1]


def _after_pointwise_ops(node: Node) -> Node:
    """Layers that meet there, as a gate and what it gates do, stay apart: a block then takes a tile of each."""
    while len(node.users) == 1 and torch.Tag.pointwise in getattr(next(iter(node.users)).target, "tags", ()):
        (node,) = node.users
    return node


def _joined(layers: Sequence[Node], weights: Weights, dtype: tw.DataType | None) -> dict[Node, Joined]:
    def stacked(nodes: Sequence[Node], use: _Use) -> tw.Tensor:
        names, parts = zip(*(weights[node] for node in nodes), strict=True)
        return _stored("_and_".join(names), torch.cat([part.detach() for part in parts]), {use}, dtype)

    nodes = [layer.args[1] for layer in layers]
    matrix = stacked(nodes, _Use.MATRIX)
    biases = None if _bias(layers[0]) is None else stacked([_bias(layer) for layer in layers], _Use.OTHER)
    edges = itertools.pairwise(itertools.accumulate((len(weights[node][1]) for node in nodes), initial=0))
    return {node: Joined(matrix, biases, slice(*edge)) for node, edge in zip(nodes, edges, strict=True)}


def _stored(name: str, weight: torch.Tensor, uses: set[_Use], dtype: tw.DataType | None) -> tw.Tensor:
    try:
        array = tw.from_dlpack(weight.detach()).numpy()
    except tw.DTypeError as error:
        raise tw.DTypeError(f"the weight {name}: {error.message}") from None
    if dtype and weight.is_floating_point() and _Use.OTHER not in uses:
        array = _narrowed(name, array, dtype)
    if uses == {_Use.FILTER}:
        return tw.moveaxis(_constant(name, np.moveaxis(array, 1, -1)), -1, 1)
    is_packed = uses == {_Use.MATRIX} and array.ndim == 2 and array.size > 0
    return _constant(name, array, tw.TileOpFormat.NZ if is_packed else tw.TileOpFormat.ND)


def _narrowed(name: str, array: Array, dtype: tw.DataType) -> Array:
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype.numpy, copy=False)
    if (lost := np.isinf(narrow) & ~np.isinf(array)).any():
        raise tw.DTypeError(f"the weight {name} holds {array[lost][0]}, which does not fit {dtype}; use bfloat16")
    return narrow


def _constant(name: str, array: Array, format: tw.TileOpFormat = tw.TileOpFormat.ND) -> tw.Tensor:
    trace, dtype = current(), as_dtype(array.dtype)
    assert trace is not None
    data = nz.pack(array, dtype) if format is tw.TileOpFormat.NZ else np.array(array, order="C")
    value = trace.constant(TensorType(dtype, array.shape, format), data, name)
    return tw.Tensor.from_storage(LogicalTensor.of_value(trace, value))
