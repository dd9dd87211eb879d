"""How far a convolution's result can go on as the cube leaves it, with its channels last.

A transpose costs as much as a few elementwise ops. It is not needed on the way to another product. Nor is it on the way
to pools, or to reductions over pixels: those then combine whole rows, and only what is left is transposed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilefwk.dtypes import bfloat16, float16, float32
from tilefwk.ir.graph import Apply, Node, Value, ops
from tilefwk.ir.graph.uses import operands_of
from tilefwk.symbolic import bounds, product

_WIDE_ROW = 64  # Elements. An instruction takes as long for a shorter one.


class Followers(NamedTuple):
    """Values that are made of a result, and are to be stored with their channels last."""

    whole: set[Value]  # These have all its pixels, and stay so.
    pooled: list[Value]  # These are then transposed.


def feeds_a_product(value: Value, later: Sequence[Node]) -> bool:
    """Whether it gets to a convolution or a matmul by way of elementwise work, views and padding alone."""
    reached = {value}
    for node in later:
        if isinstance(node, Apply) and not reached.isdisjoint(node.inputs):
            if isinstance(node.op, ops.Convolve | ops.Matmul | ops.BlockScaledMatmul):
                return True
            if isinstance(node.op, ops.Map | ops.Where | ops.Cast | ops.IndexMap | ops.Pad):
                reached.add(node.output)
    return False


def followers_of(value: Value, later: Sequence[Node], side_by_side: bool) -> Followers | None:
    """None unless all that is made of it ends in pools and reductions over pixels."""
    whole, taps, pooled, unread = {value}, set[Value](), list[Value](), {value}
    images, channels = value.shape[:2]
    is_wide, is_wide_together = (
        bounds(n)[1] >= _WIDE_ROW for n in (channels, channels * (images if side_by_side else 1))
    )
    narrow = set[Value]()  # Operands that are the same for each image, and so would end a tile's rows there.
    for node in later:
        if isinstance(node, Apply) and isinstance(node.op, ops.Broadcast) and not is_wide and _is_by_channel(node):
            narrow.add(node.output)
        if not (read := {each for each in operands_of(node) if each in whole or each in taps}):
            continue
        unread -= read
        is_pooled, is_whole = not read.isdisjoint(pooled), read <= whole
        match node:
            case Apply(ops.Reduce(axes=axes)) if min(axes, default=0) >= 2 and is_wide_together and not is_pooled:
                pooled += [node.output] * (product(node.output.shape[2:]) != 1)
            case Apply(ops.Slice()) if not is_pooled and (not is_whole or _thins(node)):
                taps.add(node.output)
            case Apply(ops.Map() | ops.Where() | ops.Cast() | ops.Reshape()) if is_whole:
                if not is_wide_together or node.output.shape[:2] != value.shape[:2] or narrow.intersection(node.inputs):
                    return None
                whole.add(node.output)
                unread.add(node.output)
            case Apply(ops.Cast()) if not is_pooled:
                taps.add(node.output)
            case Apply() if read <= taps and _goes_on_pooling(node, read):
                taps.add(node.output)
                pooled = [*(each for each in pooled if each not in read), node.output]
            case _ if not read <= set(pooled):
                return None
    return None if unread else Followers(whole, pooled)


def _goes_on_pooling(node: Apply, taps: set[Value]) -> bool:
    """Whether it combines two taps, or makes a rounded average of their sum, which has fewer bytes to transpose."""
    if isinstance(node.op, ops.Cast):
        return node.inputs[0].dtype is float32 and node.output.dtype in (float16, bfloat16)
    is_average = node.op == ops.Map("divide") and node.inputs[0] in taps
    return is_average or (isinstance(node.op, ops.Map) and len(taps) == 2)


def _thins(node: Apply) -> bool:
    """Whether a slice takes at most half of the pixels."""
    assert isinstance(node.op, ops.Slice)
    before, after = (bounds(product(each.shape[2:])) for each in (node.inputs[0], node.output))
    return max(node.op.steps[2:], default=1) > 1 or 2 * after[1] <= before[0]


def _is_by_channel(node: Apply) -> bool:
    own, shape = node.inputs[0].shape, node.output.shape
    own = *[1] * (len(shape) - len(own)), *own
    return len(shape) > 2 and own[0] == 1 != shape[0] and own[1] != 1
