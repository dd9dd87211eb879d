"""Give a convolution's operands and result the layouts that the cube needs, with their channels last.

    y = convolve(x, w)     =>     vector: image[n, h, w, c] = x[n, c, h, w]         unless it is like that already
                                  vector: filters[c, i, j, o] = w[o, c, i, j]
                                  convolution: out[n, h, w, o] = image * filters

The result is a view of `out`. So whatever uses it turns it back as it reads, and the next convolution does not have to.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilefwk.dtypes import DataType, float32
from tilefwk.ir import schedule as s
from tilefwk.ir.common import Dims, TensorType
from tilefwk.ir.graph import Apply, Value, ops
from tilefwk.passes.schedule.sources import Recipe, Source, View
from tilefwk.symbolic import Expr, bounds

_NARROW = 128  # Bytes of a pixel. A transfer costs about as much for a shorter row as for this.

Allocate = Callable[[TensorType], View]
Write = Callable[[View, Source], None]


def lower_convolution(
    node: Apply, sources: list[Source], allocate: Allocate, write: Write
) -> tuple[s.ConvolutionStage, View]:
    """The stage, and its result. `write` adds the stages that have to come first."""
    op, (image, filters, *bias) = node.op, sources
    assert isinstance(op, ops.Convolve)
    (batch, _, *lengths), (first, second, *sizes) = image.shape, filters.shape
    inputs, outputs = (first // op.groups, second) if op.transposed else (second, first // op.groups)
    dtype, space, lacking = node.inputs[0].dtype, range(2, len(image.shape)), 5 - len(image.shape)

    def laid_out(shape: Dims, dtype: DataType, order: tuple[int, ...]) -> View:
        dense = allocate(TensorType(dtype, tuple(shape[axis] for axis in order)))
        view = dense.through(ops.Permute(tuple(map(order.index, range(len(order))))), shape)
        assert view is not None
        return view

    def channels_last(source: Source, dtype: DataType, order: tuple[int, ...]) -> s.Access:
        if _is_contiguous(source, order[-1]):
            assert isinstance(source, View)
            return source.access
        write(view := laid_out(source.shape, dtype, order), source)
        return view.access

    # Narrow pixels of all the images lie side by side, as those of groups do, so that a transfer takes several at once.
    is_narrow = min(bounds(inputs)[1], bounds(outputs)[1]) * dtype.itemsize < _NARROW
    side_by_side = op.groups == 1 and batch != 1 and (is_narrow or op.transposed) and not _is_contiguous(image, 1)
    order = (*space, 0, 1) if side_by_side else (0, *space, 1)
    result = laid_out(node.output.shape, op.dtype, order)

    def by_pixel(access: s.Access, channels: Expr) -> s.Access:
        by_image, by_channel, *steps = access.strides
        outer = (0, by_image) if side_by_side else (by_image, channels * by_channel)
        return replace(access, strides=(*outer, *[0] * lacking, *steps, 1))

    pixels = by_pixel(channels_last(image, dtype, order), inputs)
    weights = channels_last(filters, dtype, (0, *space, 1) if op.transposed else (1, *space, 0))
    by_first, by_second, *steps = weights.strides
    by_group, by_input = (inputs * by_first, by_first) if op.transposed else (outputs * by_first, by_second)
    weights = replace(weights, strides=(by_group * (op.groups > 1), *[0] * lacking, *steps, by_input, 1))
    row = replace(channels_last(bias[0], float32, (0,)), strides=(outputs * (op.groups > 1), 1)) if bias else None

    settings = zip(lengths, ops.numbers(tuple(sizes)), op.strides, op.dilations, op.before, op.after, strict=True)
    slides = (*[s.Slide(1)] * lacking, *(s.Slide(*each) for each in settings))
    if op.transposed and any(len(slide.phases()) < slide.stride for slide in slides):
        write(result, _bias_alone(node, bias))
    images, groups = (1, batch) if side_by_side else (batch, op.groups)
    out = by_pixel(result.access, outputs)
    stage = s.ConvolutionStage(images, groups, inputs, outputs, slides, op.transposed, pixels, weights, row, out)
    return replace(stage, location=node.location), result


def _is_contiguous(source: Source, axis: int) -> bool:
    if not isinstance(source, View) or source.repeats:
        return False
    return source.access.strides[axis] == 1 or source.shape[axis] == 1


def _bias_alone(node: Apply, bias: list[Source]) -> Source:
    """The result where no tap reaches."""
    dtype, shape = node.output.dtype, node.output.shape

    def applied(op: ops.Op, shape: Dims, *inputs: Source) -> Recipe:
        return Recipe(replace(node, op=op, output=Value(node.output.name, TensorType(dtype, shape))), inputs)

    if not bias:
        return applied(ops.Full(dtype, shape, 0.0), shape)
    column = (shape[1], *[1] * (len(shape) - 2))
    row = bias[0] if dtype is float32 else applied(ops.Cast(dtype), shape[1:2], bias[0])
    return applied(ops.Broadcast(shape), shape, applied(ops.Reshape(column), column, row))
