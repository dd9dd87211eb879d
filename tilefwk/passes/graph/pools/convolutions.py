"""Convolutions that suit what follows them. Sums of their results become smaller ones, which give float32."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import pairwise

from tilefwk.dtypes import float16, float32
from tilefwk.ir.common import with_axis
from tilefwk.ir.graph import Apply, Value, ops
from tilefwk.passes.graph.builder import GraphBuilder
from tilefwk.passes.graph.pools.chains import Pool
from tilefwk.symbolic import Expr, bounds, ceil_div, maximum, minimum, product
from tilefwk.target import FRACTAL_ROWS

_FEWEST_SUMMED = 16  # Stops. The cube takes four times as long in float32, and the image is read once for each tap.
_LARGEST_WEIGHT = 2.0**15  # Of a sum of float16 weights. A filter with a larger one is scaled down.
_WIDE_PIXEL = 64  # Channels. A drain pads fewer to whole fractals, and lays those of the images side by side.


def pooled_convolution(builder: GraphBuilder, node: Apply, pool: Pool) -> Value | None:
    """Each of the pool's taps moves the filters along the image, and the moved filters are added up.

    A transpose is its mirrored filters over an image with zeros between the pixels. If the pool strides over whole
    pixels, the same weights always meet those zeros, and the others make an ordinary convolution.
    """
    op, (image, filters, *bias) = node.op, node.inputs
    assert isinstance(op, ops.Convolve)
    window, ones = ops.numbers(filters.shape[2:]), (1,) * len(op.strides)
    strides, spacings = (ones, op.strides) if op.transposed else (op.strides, ones)
    shifts = [tuple(map(math.prod, zip(tap[2:], strides, strict=True))) for tap in pool.taps]
    sizes = tuple(size + max(along) for size, *along in zip(window, *shifts, strict=True))
    steps = [
        divmod(step * stride, spacing) for step, stride, spacing in zip(pool.steps[2:], strides, spacings, strict=True)
    ]
    saves = pool.shrinkage > 1 and math.prod(sizes) <= math.prod(window) * pool.shrinkage
    if not saves or op.dilations != ones or any(rest for _, rest in steps) or not _fill_a_box(shifts, window):
        return None
    before, after, firsts = op.before, op.after, (0,) * len(window)
    if op.transposed:
        if any(size < spacing for size, spacing in zip(sizes, spacings, strict=True)):
            return None
        before, firsts = zip(
            *(divmod(n - 1 - cut, t) for n, cut, t in zip(window, before, spacings, strict=True)), strict=True
        )
        after = tuple((n - 1 - cut) // t for n, cut, t in zip(window, after, spacings, strict=True))
        for step in op.mirroring(filters.shape):
            filters = builder.apply(step, filters)

    def moved(shift: tuple[int, ...]) -> Value:
        rest = (size - own - by for size, own, by in zip(sizes, window, shift, strict=True))
        return builder.apply(ops.Cast(float32), builder.apply(ops.Pad((0, 0, *shift), (0, 0, *rest), 0.0), filters))

    summed = reduce(partial(builder.apply, ops.Map("add")), map(moved, shifts))
    kept = (ceil_div(size - first, spacing) for size, first, spacing in zip(sizes, firsts, spacings, strict=True))
    summed = builder.apply(ops.Slice((0, 0, *firsts), (*summed.shape[:2], *kept), (1, 1, *spacings)), summed)
    op = ops.Convolve(float32, tuple(step for step, _ in steps), ones, before, after, op.groups)
    total = _in_range(builder, op, image, summed)
    if total.shape != pool.extents:
        total = builder.apply(ops.Slice((0,) * len(pool.extents), pool.extents, (1, 1, *ones)), total)
    return _with_bias(builder, total, bias, len(pool.taps))


def _fill_a_box(shifts: Sequence[tuple[int, ...]], window: Sequence[int]) -> bool:
    """A gap would be a weight of 0, which makes NaN of an infinite pixel that no tap reads."""
    places = [sorted(set(along)) for along in zip(*shifts, strict=True)]
    are_close = all(
        along[0] == 0 and all(later - earlier <= size for earlier, later in pairwise(along))
        for along, size in zip(places, window, strict=True)
    )
    return are_close and len(set(shifts)) == math.prod(map(len, places))


def _in_range(builder: GraphBuilder, op: ops.Convolve, image: Value, filters: Value) -> Value:
    """The convolution by float32 filters, which are rounded to the image's dtype."""
    if image.dtype is not float16:
        return builder.apply(op, image, builder.apply(ops.Cast(image.dtype), filters))
    rows = builder.reshape(filters, filters.shape[0], product(filters.shape[1:]))
    peaks = builder.apply(ops.Reduce(ops.Reduction.MAX, (1,)), builder.apply(ops.Map("abs"), rows))
    gains = builder.map("maximum", builder.map("divide", peaks, _LARGEST_WEIGHT), 1.0)
    rounded = builder.apply(ops.Cast(float16), builder.map("divide", rows, gains))
    total = builder.apply(op, image, builder.reshape(rounded, *filters.shape))
    return builder.map("multiply", total, _by_channel(builder, gains, total))


def summed_convolution(builder: GraphBuilder, node: Apply, axes: Sequence[int]) -> Value | None:
    """Along each axis, the image becomes a sum for each tap, of the pixels that the tap meets. One stop is left."""
    op, (image, filters, *bias) = node.op, node.inputs
    assert isinstance(op, ops.Convolve)
    count = product(node.output.shape[axis] for axis in axes)
    spread = math.prod(op.strides[axis - 2] for axis in axes) if op.transposed else 1
    if bounds(count)[1] < _FEWEST_SUMMED * spread:
        return None
    for axis in axes:
        (size,) = ops.numbers((filters.shape[axis],))
        sums = builder.apply(ops.Empty(float32, with_axis(image.shape, axis, size)))
        for tap in range(size):
            met = builder.apply(_met_by(tap, op, axis, image, node.output.shape[axis]), image)
            total = builder.apply(ops.Reduce(ops.Reduction.SUM, (axis,)), builder.apply(ops.Cast(float32), met))
            sums = builder.put(sums, total, axis, size - 1 - tap if op.transposed else tap)
        cut = (size - 1) * op.transposed
        settings = {"strides": 1, "dilations": 1, "before": cut, "after": cut}
        changed = {name: with_axis(getattr(op, name), axis - 2, value) for name, value in settings.items()}
        image, op = sums, replace(op, dtype=float32, **changed)  # type: ignore[arg-type]
    return _with_bias(builder, builder.apply(op, image, builder.apply(ops.Cast(float32), filters)), bias, count)


def in_whole_fractals(builder: GraphBuilder, node: Apply) -> Value | None:
    """With filters of zeros for the channels that the cube would drain anyway, if there are any."""
    op, (image, filters, *bias), (images, outputs) = node.op, node.inputs, node.output.shape[:2]
    assert isinstance(op, ops.Convolve)
    if op.groups != 1 or not isinstance(outputs, int) or not (idle := -outputs % FRACTAL_ROWS):
        return None
    if not outputs < _WIDE_PIXEL <= bounds(images * (outputs + idle))[1]:
        return None

    def padded(value: Value, axis: int) -> Value:
        margins = tuple(idle * (at == axis) for at in range(len(value.shape)))
        return builder.apply(ops.Pad((0,) * len(margins), margins, 0.0), value)

    return builder.apply(op, image, padded(filters, int(op.transposed)), *(padded(row, 0) for row in bias))


def _met_by(tap: int, op: ops.Convolve, axis: int, image: Value, results: Expr) -> ops.Slice:
    """One side is walked a step at a time, and the other a stride at a time."""
    stride, shift = op.strides[axis - 2], tap * op.dilations[axis - 2] - op.before[axis - 2]
    near, far = (image.shape[axis], results) if op.transposed else (results, image.shape[axis])
    first = max(0, -(shift // stride))
    count = maximum(0, minimum(near, ceil_div(far - shift, stride)) - first)
    start, step = (first, 1) if op.transposed else (first * stride + shift, stride)
    zeros, steps = (0,) * len(image.shape), tuple(step if at == axis else 1 for at in range(len(image.shape)))
    return ops.Slice(with_axis(zeros, axis, start), with_axis(image.shape, axis, count), steps)


def _with_bias(builder: GraphBuilder, total: Value, bias: Sequence[Value], count: Expr) -> Value:
    for row in bias:
        total = builder.map("add", total, _by_channel(builder, builder.map("multiply", row, count), total))
    return total


def _by_channel(builder: GraphBuilder, numbers: Value, like: Value) -> Value:
    return builder.reshape(numbers, like.shape[1], *[1] * (len(like.shape) - 2))
