"""The stage of a matmul. An operand that does not lie as the cube can load it is copied first."""

from __future__ import annotations

from dataclasses import replace

from tilefwk.dtypes import float16, int8
from tilefwk.ir import graph as g
from tilefwk.ir import schedule as s
from tilefwk.ir.common import TensorType
from tilefwk.ir.graph import Value, ops
from tilefwk.passes.schedule.bufferize.buffers import Buffers
from tilefwk.passes.schedule.sources import Packed, Recipe, View, lies_in_columns
from tilefwk.symbolic import (
    divides,
)
from tilefwk.target import SCALES_PER_FRACTAL


def lower_matmul(buffers: Buffers, op: ops.Matmul, node: g.Apply) -> View:
    a, b, *bias = node.inputs
    *batch, m, n = node.output.shape
    left, right, row = _matrix(buffers, a), _matrix(buffers, b), _bias(buffers, *bias) if bias else None
    out = buffers.allocate(node.output.type)
    if 0 not in node.output.shape:
        stage = s.CubeStage(
            tuple(batch), m, n, a.shape[-1], left, right, row, out.access, buffers.tiling, buffers.location
        )
        buffers.frame.steps.append(replace(stage, relu=op.relu, scale=op.scale))
    return out


def lower_block_scaled_matmul(buffers: Buffers, node: g.Apply) -> View:
    (a, b, a_scales, b_scales), (m, n) = node.inputs, node.output.shape
    left, right = (_matrix(buffers, each).seen_as(each.dtype if each.dtype.is_float else int8) for each in (a, b))
    out = buffers.allocate(node.output.type)
    if 0 not in node.output.shape:
        stage = s.CubeStage((), m, n, a.shape[-1], left, right, None, out.access, buffers.tiling, buffers.location)
        buffers.frame.steps.append(
            replace(stage, scales=(_scales(buffers, a_scales, 1), _scales(buffers, b_scales, -1)))
        )
    return out


def _scales(buffers: Buffers, value: Value, order: int) -> s.Access:
    """In lines along K, which the cube loads as aligned pairs. `order` is -1 if those are the columns."""
    source = buffers.source(value)
    if isinstance(source, View):
        pitch, step = source.access.strides[::order]
        is_aligned = all(divides(SCALES_PER_FRACTAL, each) for each in (source.access.offset, pitch))
        if step == 1 and pitch != 0 and is_aligned:
            return source.access
    lines = buffers.allocate(TensorType(value.dtype, value.shape[::order]))
    view = lines.through(ops.Permute((0, 1)[::order]), value.shape)
    assert view is not None
    buffers.write(view, source)
    return view.access


def _matrix(buffers: Buffers, value: Value) -> s.Matrix:
    source = buffers.regions.lookup(value)
    if isinstance(source, Packed):
        return source.matrix
    if isinstance(source, View):
        view = source
    elif lies_in_columns(source):  # The cube takes either way, so the vector unit need not transpose it.
        *outer, last = range(len(value.shape))
        swap, shape = ops.Permute((*outer[:-1], last, outer[-1])), (*value.shape[:-2], *value.shape[:-3:-1])
        turned = buffers.allocate(TensorType(value.dtype, shape)).through(swap, value.shape)
        assert turned is not None
        buffers.write(view := turned, source)
    else:
        view = buffers.copy(value)
    *batch, down, across = view.access.strides
    rows, cols = value.shape[-2:]
    if (across == 1 or cols == 1) and (down != 0 or rows == 1):
        return s.Matrix(replace(view.access, strides=(*batch, cols if rows == 1 else down, 1)))
    if (down == 1 or rows == 1) and (across != 0 or cols == 1):
        return s.Matrix(replace(view.access, strides=(*batch, 1, rows if cols == 1 else across)), transposed=True)
    return s.Matrix(buffers.copy(value).access)


def _bias(buffers: Buffers, value: Value) -> s.Access:
    source = buffers.source(value)
    if isinstance(source, Recipe) and source.is_widened_view and source.node.inputs[0].dtype is float16:
        source = source.inputs[0]  # The cube widens a float16 bias as it loads it.
    is_row = isinstance(source, View) and source.access.strides == (1,)
    return (source if isinstance(source, View) and is_row else buffers.copy(value)).access
