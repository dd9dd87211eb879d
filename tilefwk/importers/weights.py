"""A model's weights as named constants, each stored once, in the form that its users read best."""

from __future__ import annotations

import enum
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

import tilefwk as tw
from tilefwk.dtypes import Array, as_dtype
from tilefwk.frontend.trace.recorder import current
from tilefwk.frontend.values.storage import LogicalTensor, static
from tilefwk.importers.aten import name_of
from tilefwk.importers.aten.layers import Joined
from tilefwk.importers.routing import GROUPED_PRODUCTS
from tilefwk.importers.sizes import storage_key
from tilefwk.ir import nz
from tilefwk.ir.common import TensorType

Weights = Mapping[Node, tuple[str, torch.Tensor]]  # With their names.

TRANSPOSES = ("aten.t", "aten.transpose", "aten.permute")
_MOST_PACKED_ROWS = 1 << 16  # A taller NZ matrix takes a load for each strip, and is slower than ND.
_ELEMENTS_AT_ONCE = 1 << 18


class _Use(enum.Enum):
    MATRIX = enum.auto()  # The right operand of a matmul.
    FILTER = enum.auto()
    EXPERTS = enum.auto()
    TABLE = enum.auto()
    OTHER = enum.auto()


_USES = {
    **{(f"aten.{name}", 1): _Use.MATRIX for name in ("linear", "mm", "matmul")},
    **{(f"aten.{name}", 1): _Use.FILTER for name in ("convolution", "conv1d", "conv2d", "conv3d")},
    ("aten.addmm", 2): _Use.MATRIX,
    **{(name, 1): _Use.EXPERTS for name in GROUPED_PRODUCTS},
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
            tied[storage_key(weight), weight.storage_offset(), weight.dtype, weight.shape, weight.stride()].append(node)
    made: dict[Node, tw.Tensor | Joined] = {}
    for layers in _siblings([nodes[0] for nodes in tied.values() if len(nodes) == 1], weights):
        made |= _joined(layers, weights, dtype)
    for nodes in tied.values():
        if nodes[0] not in made:
            uses = {use for node in nodes for use in _uses(node)}
            made |= dict.fromkeys(nodes, _stored([weights[nodes[0]]], uses, dtype))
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
        return _stored([weights[node] for node in nodes], {use}, dtype)

    nodes = [layer.args[1] for layer in layers]
    matrix = stacked(nodes, _Use.MATRIX)
    biases = None if _bias(layers[0]) is None else stacked([_bias(layer) for layer in layers], _Use.OTHER)
    edges = itertools.pairwise(itertools.accumulate((len(weights[node][1]) for node in nodes), initial=0))
    return {node: Joined(matrix, biases, slice(*edge)) for node, edge in zip(nodes, edges, strict=True)}


def _stored(parts: Sequence[tuple[str, torch.Tensor]], uses: set[_Use], dtype: tw.DataType | None) -> tw.Tensor:
    """One constant of the parts, one below the other."""
    trace, name, first = current(), "_and_".join(name for name, _ in parts), parts[0][1]
    assert trace is not None
    try:
        own = as_dtype(first.dtype)
    except tw.DTypeError as error:
        raise tw.DTypeError(f"the weight {name}: {error.message}") from None
    if "lifted_tensor" in name and not first.ndim and not first.is_meta:  # A number in the code, as in `x[mask] = 0`.
        return tw.full((), first.item(), own)
    is_filter, is_matrix = uses == {_Use.FILTER}, uses == {_Use.MATRIX} and first.ndim == 2
    parts = [(name, part.detach().movedim(1, -1) if is_filter else part.detach()) for name, part in parts]
    shape = (sum(len(part) for _, part in parts), *parts[0][1].shape[1:]) if first.ndim else ()
    type_ = TensorType(
        dtype if dtype and own.is_float and _Use.OTHER not in uses else own,
        shape,
        tw.TileOpFormat.NZ if is_matrix and all(shape) and shape[0] <= _MOST_PACKED_ROWS else tw.TileOpFormat.ND,
    )
    data = None if any(part.is_meta for _, part in parts) else _filled(type_, parts)
    tensor = tw.Tensor.from_storage(LogicalTensor.of_value(trace, trace.constant(type_, data, name)))
    return tw.moveaxis(tensor, -1, 1) if is_filter else tensor


def _filled(type_: TensorType, parts: Sequence[tuple[str, torch.Tensor]]) -> Array:
    """Rows are joined, cast and packed a few at a time, so that the result is the only copy that is ever whole."""
    shape, is_packed = static(type_.shape), type_.format is tw.TileOpFormat.NZ
    data = nz.zeros(shape, type_.dtype) if is_packed else np.empty(shape, type_.dtype.numpy)
    top, step = 0, max(1, _ELEMENTS_AT_ONCE // max(1, math.prod(shape[1:])))
    for name, part in parts:
        array = np.atleast_1d(tw.from_dlpack(part).numpy())
        for start in range(0, len(array), step):
            rows = _narrowed(name, array[start : start + step], type_.dtype)
            if is_packed:
                nz.put_rows(data, top, rows)
            else:
                np.atleast_1d(data)[top : top + len(rows)] = rows
            top += len(rows)
    return data


def _narrowed(name: str, array: Array, dtype: tw.DataType) -> Array:
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype.numpy, copy=False)
    if narrow is not array and (lost := np.isinf(narrow) & ~np.isinf(array)).any():
        raise tw.DTypeError(f"the weight {name} holds {array[lost][0]}, which does not fit {dtype}; use bfloat16")
    return narrow
