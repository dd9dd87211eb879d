"""Recognise attention that a model spells out, and compute it with the fused kernel.

    s = (q @ k.mT * scale + bias).masked_fill(hidden, low)
    out = softmax(s) @ v        =>     out = attend(q, k, v, [(add, bias), (fill with low, hidden)], scale)

The kernel makes the model's own edits, in their order, to each block of scores. None stands in for another: adding
-inf, unlike filling with it, lets a NaN through.

Each step is translated as usual, and also noted here. Once the last product is replaced, the steps before it are dead
code, unless the model has another use for them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

import tilefwk as tw
from tilefwk.frontend.ops.core import dims, scalar_kind
from tilefwk.frozen import frozen
from tilefwk.importers.aten import name_of
from tilefwk.importers.aten.layers import OutlinedMask, attend
from tilefwk.importers.aten.promotion import as_tensor_of
from tilefwk.importers.aten.rule import is_constant
from tilefwk.nn.attending.scoring import Edit
from tilefwk.nn.common import to, wide

_PRODUCTS = ("aten.matmul", "aten.bmm")
_RESHAPES = ("aten.view", "aten.reshape", "aten._unsafe_view")
_COPIES = ("aten.clone", "aten.contiguous", "aten.detach", "aten.alias", "aten.dropout", "aten.expand")
_CASTS = ("aten.to", "aten._to_copy", "aten.type_as")
_SOFTMAXES = ("aten.softmax", "aten._softmax")
_CONJUNCTIONS = ("aten.__and__", "aten.bitwise_and", "aten.logical_and")
_SAME_FLAGS = ("aten.expand", "aten.clone", "aten.contiguous", "aten.alias", *_CASTS)
_FUSED = ("aten.scaled_dot_product_attention", "aten._scaled_dot_product_flash_attention_for_cpu")


@frozen
class _Scores:
    """`queries @ keys * scale` after some edits, or its softmax."""

    queries: tw.Tensor
    keys: Node
    shape: tw.Shape  # Of the product.
    scale: Any = 1.0
    edits: tuple[Edit, ...] = ()
    batch: tw.Shape | None = None  # The batch axes of the softmax, once there has been one.
    outline: tw.Tensor | None = None  # Where this is False, the last edit has made a score -inf.


class AttentionFinder:
    def __init__(self, values: Mapping[Node, Any], constants: Iterable[Node]) -> None:
        self._values = values
        self._scores: dict[Node, _Scores | None] = {}
        self._constants = set(constants)  # What depends on no argument's data.

    def fused(self, node: Node, arguments: Sequence[Any]) -> tw.Tensor | None:
        """The result of `node`, if it is the product that ends an attention."""
        scores = self._scores.get(node.args[0]) if name_of(node.target) in _PRODUCTS else None
        if scores is None or scores.batch is None or arguments[1].ndim != arguments[0].ndim:
            return None
        weights, values = arguments
        if any(size not in (1, own) for size, own in zip(dims(values)[:-2], dims(weights), strict=False)):
            return None
        batch = scores.batch

        def regrouped(x: tw.Tensor, old: tw.Shape) -> tw.Tensor:
            return tw.broadcast_to(x, (*old[:-2], *x.shape[-2:])).reshape((*batch, *x.shape[-2:]))

        q, k = regrouped(scores.queries, scores.shape), regrouped(self._values[scores.keys], scores.shape).mT
        v = regrouped(values, weights.shape)
        is_as_given = dims(q)[:-2] == dims(self._values[scores.keys])[:-2] == dims(values)[:-2]
        if is_as_given and (shared := self._shared_heads(_transposed(scores.keys), node.args[1])):
            k, v = shared
        edits = [(edit, operand.reshape((*batch, *weights.shape[-2:]))) for edit, operand in scores.edits]
        least_total = 1.0 * (weights.shape[-1] == 0)  # A softmax of nothing but -inf is NaN, yet an empty sum is 0.
        out, _ = attend(q, k, v, edits, False, scores.scale, least_total, scores.outline)
        return out.reshape((*weights.shape[:-1], v.shape[-1]))

    def operands(self, node: Node, arguments: Sequence[Any]) -> Sequence[Any]:
        """The arguments of `node`, without the copies of heads that grouped-query attention does not need."""
        if name_of(node.target) not in _FUSED:
            return arguments
        q, k, v, *rest = arguments
        if rest and isinstance(rest[0], tw.Tensor) and (outline := self._outline(node.args[3])) is not None:
            rest[0] = OutlinedMask(rest[0], outline)
        return (q, *(self._shared_heads(*node.args[1:3]) or (k, v)), *rest)

    def _outline(self, mask: Node) -> tw.Tensor | None:
        """The factors of a bool mask that are constants, as a causal one is. It is False wherever they are."""
        value, name = self._values[mask], name_of(mask.target)
        if not isinstance(value, tw.Tensor) or value.dtype is not tw.bool_:
            return None
        if mask in self._constants:
            return value if value.ndim >= 2 else None
        factors = mask.args[:2] if name in _CONJUNCTIONS else mask.args[:1] if name in _SAME_FLAGS else ()
        found = [self._outline(each) for each in factors if isinstance(each, Node)]
        known = [each for each in found if each is not None]
        return functools.reduce(tw.logical_and, known) if known else None

    def note(self, node: Node, arguments: Sequence[Any], result: Any) -> None:
        tensors = (
            each for each in node.all_input_nodes if isinstance(each.meta.get("val"), torch.Tensor | tuple | list)
        )
        if self._constants.issuperset(tensors):
            self._constants.add(node)
        if not isinstance(result, tw.Tensor) or not result.dtype.is_float or result.ndim < 3 or not node.args:
            return
        name, source = name_of(node.target), node.args[0]
        if name in _PRODUCTS:
            if min(arguments[0].ndim, arguments[1].ndim) >= 3:
                self._scores[node] = _Scores(arguments[0], node.args[1], result.shape)
            return
        scores = self._scores.get(source) if isinstance(source, Node) else None
        if scores is None or dims(result)[-2:] != dims(arguments[0])[-2:]:
            return
        if name == "aten.dropout" and all(arguments[1:]):
            return  # It is at work.
        if scores.batch is None and result.dtype not in (arguments[0].dtype, tw.float32):
            return  # The kernel's scores are float32, and would not overflow as these may.
        if name in _RESHAPES or (dims(result) == dims(arguments[0]) and name in (*_COPIES, *_CASTS)):
            self._scores[node] = scores
        elif dims(result) == dims(arguments[0]) and scores.batch is None and not node.kwargs:
            if name not in _SOFTMAXES:
                hides = name == "aten.masked_fill" and is_constant(arguments[2], -math.inf)
                is_outlined = hides and node.args[1] in self._constants and arguments[1].ndim >= 2
                scores = replace(scores, outline=~arguments[1] if is_outlined else None)
            self._scores[node] = _step(scores, name, arguments[1:], result)

    def _shared_heads(self, keys: Any, values: Any) -> tuple[tw.Tensor, tw.Tensor] | None:
        k, v = self._before_repeating(keys), self._before_repeating(values)
        return (k, v) if k is not None and v is not None and dims(k)[:3] == dims(v)[:3] else None

    def _before_repeating(self, node: Any) -> tw.Tensor | None:
        """`x`, if `node` is `x[:, :, None].expand(b, h, g, s, d).reshape(b, h * g, s, d)`."""
        if not isinstance(node, Node) or name_of(node.target) not in _RESHAPES:
            return None
        spread = node.args[0].args[0] if name_of(node.args[0].target) == "aten.clone" else node.args[0]
        if name_of(spread.target) != "aten.expand" or len(shape := dims(self._values[spread])) != 5:
            return None
        b, h, g, s, d = shape
        source: tw.Tensor = self._values[spread.args[0]]
        matches = dims(source) == (b, h, 1, s, d) and dims(self._values[node]) == (b, h * g, s, d)
        return source[:, :, 0] if matches else None


def _transposed(node: Node) -> Node | None:
    """What `node` swaps the last two of four axes of."""
    if name_of(node.target) == "aten.transpose" and {axis % 4 for axis in node.args[1:]} == {2, 3}:
        return node.args[0]
    return None


def _step(scores: _Scores, name: str, rest: Sequence[Any], result: tw.Tensor) -> _Scores | None:
    """The scores after an op that keeps their shape, if it belongs in an attention."""
    if name in _SOFTMAXES:
        return replace(scores, batch=result.shape[:-2]) if rest[0] in (-1, result.ndim - 1) else None
    if name in ("aten.mul", "aten.div") and not scores.edits and (scalar_kind(rest[0]) or not rest[0].ndim):
        if is_constant(rest[0], 0):
            return None
        factor = rest[0] if scalar_kind(rest[0]) else wide(rest[0])
        return replace(scores, scale=scores.scale * factor if name == "aten.mul" else scores.scale / factor)
    edit: Callable[..., tw.Tensor]
    if name == "aten.add" and isinstance(rest[0], tw.Tensor):
        edit, operand = _add, to(rest[0], result.dtype)
    elif name == "aten.masked_fill":
        edit, operand = functools.partial(_fill, wide(as_tensor_of(rest[1], result.dtype))), rest[0]
    else:
        return None
    return replace(scores, edits=(*scores.edits, (edit, tw.broadcast_to(operand, result.shape))))


def _add(scores: tw.Tensor, bias: tw.Tensor) -> tw.Tensor:
    """Rounded as the model's sum is, in which the lowest float16 swamps a score."""
    return wide(to(scores + bias, bias.dtype))


def _fill(value: tw.Tensor, scores: tw.Tensor, hidden: tw.Tensor) -> Any:
    return tw.where(hidden, value, scores)
