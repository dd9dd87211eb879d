"""Multiply each expert's rows by its own weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import tilefwk as tw
from tilefwk.nn.activations import swiglu
from tilefwk.nn.common import TensorLike, floats, shaped, to
from tilefwk.nn.experts.dispatch import Grouping, moe_combine, sort_by_expert
from tilefwk.nn.layers import linear, quantize, scaled_matmul

_Index: TypeAlias = int | tw.SymbolicScalar

_ZEROED_ROWS = 512
_ROW_BLOCK = 128
_LEAST_BLOCKS = 256  # With few rows, blocks are narrow enough to make about this many, for any chip to share out.
_COLUMN_UNIT = 32
_UP_COLUMNS, _DOWN_COLUMNS = 256, 1024  # The second is wide because each block quantises its rows again.


def grouped_matmul(x: TensorLike, weights: TensorLike, group_sizes: TensorLike, bias: TensorLike = None) -> tw.Tensor:
    """The first `group_sizes[0]` rows of `x` times `weights[0]`, the next by `weights[1]`, and so on; then zeros."""
    x = shaped("x", floats(x), rows=None, inputs=None)
    weights = shaped("weights", weights, groups=None, inputs=x.shape[1], outputs=None)
    rows, (groups, _, outputs) = x.shape[0], weights.shape
    group_sizes = shaped("group_sizes", group_sizes, groups=groups)
    if bias is not None:
        bias = shaped("bias", bias, groups=groups, outputs=outputs)
    ends, out = tw.cumulative_sum(to(group_sizes, tw.int32)), tw.empty((rows, outputs), x.dtype)
    for group in tw.loop(groups, parallel=True):
        size, end = tw.get_tensor_data(group_sizes, [group]), tw.get_tensor_data(ends, [group])
        if (size < 0) | (size > end) | (end > rows):
            raise tw.BoundsError(f"group {group} has {size} rows from row {end - size}, but x has {rows}")
        out[end - size : end] = linear(x[end - size : end], weights[group].mT, None if bias is None else bias[group])
    for start in tw.loop(0, rows, _ZEROED_ROWS, parallel=True):
        used = tw.get_tensor_data(ends, [groups - 1]) if groups > 0 else 0
        if used < start + _ZEROED_ROWS:
            out[max(start, used) : start + _ZEROED_ROWS] = 0
    return out


def grouped_by_depth(a: tw.Tensor, b: tw.Tensor, ends: tw.Tensor) -> tw.Tensor:
    """`a @ b` for each group of the contracted axis. The gradient of `grouped_matmul`'s weights is one."""
    edges = tw.concat([tw.zeros(1, ends.dtype), ends])
    out = tw.empty((ends.shape[0], a.shape[0], b.shape[1]), a.dtype)
    for group in tw.loop(ends.shape[0], parallel=True):
        start, end = tw.get_tensor_data(edges, [group]), tw.get_tensor_data(edges, [group + 1])
        if (start < 0) | (start > end) | (end > b.shape[0]):
            raise tw.BoundsError(f"group {group} runs from {start} to {end}, but the axis has {b.shape[0]} elements")
        out[group] = tw.matmul(a[:, start:end], b[start:end])
    return out


def fused_experts(
    x: TensorLike,
    w1: TensorLike,
    w2: TensorLike,
    weights: TensorLike,
    experts: TensorLike,
    w1_scale: TensorLike = None,
    w2_scale: TensorLike = None,
) -> tw.Tensor:
    """For each token, the weighted sum of its experts' SwiGLU layers, with vLLM's layouts.

    `w1` is [experts, 2 * inner, width], the gate's rows first, and `w2` is [experts, width, inner]. If they are int8,
    they have a scale for each row, and each product's input is quantised token by token.
    """
    x = shaped("x", floats(x), tokens=None, width=None)
    experts = shaped("experts", experts, tokens=x.shape[0], k=None)
    w2 = shaped("w2", w2, experts=None, width=x.shape[1], inner=None)
    (count, width, inner), copies = w2.shape, experts.numel()
    w1 = shaped("w1", w1, experts=count, outputs=2 * inner, width=width)
    is_quantized = w1.dtype is tw.int8
    if any(has != is_quantized for has in (w2.dtype is tw.int8, w1_scale is not None, w2_scale is not None)):
        raise tw.DTypeError("w1 and w2 must both be int8, with w1_scale and w2_scale, or both be floats, with neither")

    if is_quantized:
        w1_scale = shaped("w1_scale", w1_scale, experts=count, outputs=2 * inner)
        w2_scale = shaped("w2_scale", w2_scale, experts=count, width=width)
        rows, scales, grouping = _quantized_by_expert(x, experts, count)
    else:
        rows = tw.empty((copies, width), x.dtype)
        grouping = sort_by_expert(rows, lambda tokens: x[tokens], experts, count)

    def projected(expert: _Index, own: slice, columns: slice, first: int) -> tw.Tensor:
        weight = w1[expert, first : first + inner][columns].mT
        if not is_quantized:
            return tw.matmul(rows[own], weight, out_dtype=tw.float32)
        by_channel = w1_scale[expert, first : first + inner][columns]
        return scaled_matmul(rows[own], weight, scales[own], by_channel, out_dtype=tw.float32)

    def up(expert: _Index, own: slice, columns: slice) -> tw.Tensor:
        return to(swiglu(projected(expert, own, columns, 0), projected(expert, own, columns, inner)), x.dtype)

    def down(expert: _Index, own: slice, columns: slice) -> tw.Tensor:
        if not is_quantized:
            return linear(hidden[own], w2[expert, columns])
        values, by_token = quantize(hidden[own])
        return scaled_matmul(values, w2[expert, columns].mT, by_token, w2_scale[expert, columns], out_dtype=x.dtype)

    hidden, y = tw.empty((copies, inner), x.dtype), tw.empty((copies, width), x.dtype)
    _fill_by_blocks(hidden, up, grouping, _UP_COLUMNS)
    _fill_by_blocks(y, down, grouping, _DOWN_COLUMNS)
    return moe_combine(y, grouping.places, weights)


def _quantized_by_expert(x: tw.Tensor, experts: tw.Tensor, count: int) -> tuple[tw.Tensor, tw.Tensor, Grouping]:
    """The rows in int8, and their scales. A token is quantised once, and its scale moves at the end of its row."""
    width, word = x.shape[1], tw.float32.itemsize
    gap = -width % word
    length = width + gap + word

    def packed(tokens: slice) -> tw.Tensor:
        values, scales = quantize(x[tokens])
        return tw.concat(
            [values, tw.zeros((values.shape[0], gap), tw.int8), tw.bitcast(scales[:, None], tw.int8)], axis=1
        )

    # At twice the pitch, each row is as well aligned as it would be without its scale.
    rows = tw.empty((experts.numel(), max(length, 2 * (width + gap))), tw.int8)
    grouping = sort_by_expert(rows[:, :length], packed, experts, count)
    return rows[:, :width], tw.bitcast(rows[:, length - word : length], tw.float32)[:, 0], grouping


def _fill_by_blocks(
    out: tw.Tensor, block: Callable[[_Index, slice, slice], tw.Tensor], grouping: Grouping, widest: int
) -> None:
    """`block` gives the part of `out` at some columns and some of one expert's rows."""
    columns, count = out.shape[1], grouping.busy.shape[0]
    units = max(count, out.shape[0] // _ROW_BLOCK) * columns // (_LEAST_BLOCKS * _COLUMN_UNIT)
    width = max(1, min(units, widest // _COLUMN_UNIT)) * _COLUMN_UNIT
    across = -(-columns // width)
    for place in tw.loop(count, parallel=True):
        expert = tw.get_tensor_data(grouping.busy, [place])
        size, end = tw.get_tensor_data(grouping.sizes, [expert]), tw.get_tensor_data(grouping.ends, [expert])
        for item in tw.loop(-(-size // _ROW_BLOCK) * across, parallel=True):
            top, left = max(0, end - size + item // across * _ROW_BLOCK), item % across * width
            own, part = slice(top, top + max(0, min(_ROW_BLOCK, end - top))), slice(left, left + width)
            out[own, part] = block(expert, own, part)
