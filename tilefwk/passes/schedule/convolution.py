"""Give a convolution's operands and result the layouts that the cube needs, with their channels last.

    y = convolve(x, w)     =>     vector: image[n, c // 16, h, w, c % 16] = x[n, c, h, w]
                                  vector: filters[c // 16, i, j, c % 16, o] = w[o, c, i, j]
                                  convolution: out[n, h, w, o] = image * filters
                                  vector: y[n, o, h, w] = out[n, h, w, o]

That image is in strips, as it will be in L1, so that it loads in long runs however few its channels are. One that has
its channels last already stays so. The result is left as a view of `out` where `channels_last` allows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tilefwk.dtypes import DataType, float32
from tilefwk.ir import schedule as s
from tilefwk.ir.common import Dims, TensorType, with_axis
from tilefwk.ir.graph import Apply, Node, Value, ops
from tilefwk.ir.schedule.convolution import in_fractals
from tilefwk.passes.schedule.channels_last import feeds_a_product, followers_of
from tilefwk.passes.schedule.sources import NeedsCopy, Recipe, Source, View, inline
from tilefwk.symbolic import Expr, bounds, ceil_div, maximum, product
from tilefwk.target import FRACTAL_ROWS, L2_LINE_BYTES, block_elements

_NARROW = 128  # Bytes of a pixel. A transfer costs about as much for a shorter row as for this.
_SHORT_DRAIN = 64  # Channels. A drain takes as long for a row of twice as many.
_FILTERS_IN_L1 = 320 << 10  # Bytes. Larger ones are loaded again for each tile, and are worth packing.
_LOOK_AHEAD = 256  # Nodes, for the next product.

Allocate = Callable[[TensorType], View]
Write = Callable[[View, Source], None]


def lower_convolution(
    nodes: Sequence[Node], sources: list[Source], allocate: Allocate, write: Write, add: Callable[[s.Step], None]
) -> tuple[View, dict[Value, Callable[[], View]], list[Value]]:
    """The first of `nodes`. `write` and `add` make its stages.

    Also how to allocate the later values that keep their channels last, and which of them need a dense copy.
    """
    node, (image, filters, *bias) = nodes[0], sources
    assert isinstance(node, Apply)
    op = node.op
    assert isinstance(op, ops.Convolve)
    (batch, _, *lengths), (first, second, *sizes) = image.shape, filters.shape
    inputs, outputs = (first // op.groups, second) if op.transposed else (second, first // op.groups)
    layouts, dtype, lacking = _Layouts(node, allocate, write), node.inputs[0].dtype, 5 - len(image.shape)
    space = range(3, len(image.shape) + 1)  # Once the groups have an axis.

    # A drain costs much the same for a short row, and more for a ragged one. So narrow pixels get whole fractals, and
    # those of all the images lie side by side, as those of groups do, for one drain to take several.
    is_narrow = bounds(outputs)[1] * op.dtype.itemsize < _NARROW
    width = in_fractals(outputs) if is_narrow else outputs
    is_fed = not is_narrow and feeds_a_product(node.output, nodes[1:_LOOK_AHEAD])
    drains_slowly = is_narrow or (not is_fed and bounds(outputs)[1] <= _SHORT_DRAIN and outputs == in_fractals(outputs))
    side_by_side = op.groups == 1 and batch != 1 and (drains_slowly or op.transposed)

    def by_pixel(view: View) -> s.Access:
        by_image, by_group, *_ = strides = view.access.strides
        outer = (0, by_image) if side_by_side else (by_image, by_group)
        return replace(view.access, strides=(*outer, *[0] * lacking, *strides[-len(lengths) :], 1))

    grouped = layouts.reshaped(filters, dtype, (op.groups, first // op.groups, second, *sizes))
    if op.transposed:
        grouped = layouts.permuted(grouped, dtype, (0, 2, 1, *space))
    in_place = _filters_in_place(grouped, dtype) if width == outputs else None
    weights, filter_strip = in_place or layouts.filters(grouped, dtype, width)
    row = None
    if bias:
        rows = layouts.padded(layouts.reshaped(bias[0], float32, (op.groups, outputs)), float32, (op.groups, width))
        row = layouts.in_order(rows, float32, (0, 1)).access
        row = replace(row, strides=(row.strides[0] * (op.groups > 1), 1))

    shape = batch, op.groups, outputs, *node.output.shape[2:]
    out = layouts.allocated(
        with_axis(shape, 2, width), op.dtype, (*space, 0, 1, 2) if side_by_side else (0, *space, 1, 2)
    )
    result = _corner(out, shape)

    settings = zip(lengths, ops.numbers(tuple(sizes)), op.strides, op.dilations, op.before, op.after, strict=True)
    slides = (*[s.Slide(1)] * lacking, *(s.Slide(*each) for each in settings))
    if op.transposed and any(slide.leaves_gaps for slide in slides):
        write(result, layouts.bias_alone(bias, shape, op.relu))
    # The image comes last, so that its copy can share a launch with the convolution.
    pixels, strip = layouts.image(layouts.reshaped(image, dtype, (batch, op.groups, inputs, *lengths)), dtype)
    images, groups = (1, batch) if side_by_side else (batch, op.groups)
    operands = by_pixel(pixels), weights, row, by_pixel(out), filter_strip, strip
    stage = s.ConvolutionStage(images, groups, inputs, width, slides, op.transposed, *operands, location=node.location)
    add(replace(stage, relu=op.relu, has_packed_filters=not in_place))

    view = result.through(ops.Reshape(node.output.shape), node.output.shape)
    followers = followers_of(node.output, nodes[1:_LOOK_AHEAD], side_by_side) if view and width == outputs else None
    if view is None or not (is_fed or followers):
        view = allocate(node.output.type)
        write(View.whole(view.access.buffer, op.dtype, shape), result)

    def like_the_result(value: Value) -> View:
        pixels = range(2, len(value.shape))
        return layouts.allocated(value.shape, value.dtype, (*pixels, 0, 1) if side_by_side else (0, *pixels, 1))

    whole, pooled = followers or ((), [])
    return view, {value: partial(like_the_result, value) for value in (*whole, *pooled)}, pooled


def _filters_in_place(source: Source, dtype: DataType) -> tuple[s.Access, Expr] | None:
    """Small ones whose outputs are contiguous, even if mirrored. They load a tap at a time, and need no launch."""
    groups, _, channels, *window = source.shape
    inline(source, terms := s.Terms())
    is_small = bounds(product(source.shape))[1] * dtype.itemsize <= _FILTERS_IN_L1
    match terms.items:
        case [s.Load(access)] if is_small and not (access.coordinates or access.indices):
            by_group, by_output, by_channel, *steps = access.strides
            is_whole = channels == maximum(FRACTAL_ROWS, in_fractals(channels))
            if (
                is_whole
                and by_output == 1
                and bounds(by_channel - source.shape[1])[0] >= 0
                and (groups == 1 or by_group != 0)
            ):
                strides = by_group * (groups != 1), *[0] * (3 - len(window)), *steps, by_channel, 1
                return s.Access(access.buffer, dtype, access.offset, strides), by_channel * block_elements(dtype)
    return None


def _corner(view: View, shape: Dims) -> View:
    return view.part((0,) * len(shape), shape)


class _Layouts:
    """Views and copies of one convolution's operands."""

    def __init__(self, node: Apply, allocate: Allocate, write: Write) -> None:
        self.node, self.allocate, self.write = node, allocate, write

    def image(self, source: Source, dtype: DataType) -> tuple[View, Expr]:
        """Of [images, groups, channels, *space]; and how far apart its strips are, or 0 if it has none."""
        (*outer, channels), space = source.shape[:3], source.shape[3:]
        inline(source, terms := s.Terms())
        walks = [term.access.strides for term in terms.items if isinstance(term, s.Load)]
        is_channels_last = any(strides[2] == 1 and any(stride != 0 for stride in strides[3:]) for strides in walks)
        if is_channels_last and bounds(channels)[1] * dtype.itemsize >= _NARROW // 2:
            return self.in_order(source, dtype, (0, *range(3, len(source.shape)), 1, 2)), 0
        lanes, whole = block_elements(dtype), maximum(FRACTAL_ROWS, in_fractals(channels))
        padded = self.padded(source, dtype, (*outer, whole, *space))
        strips = self.reshaped(padded, dtype, (*outer, whole // lanes, lanes, *space))
        view = self.allocated(strips.shape, dtype, (0, 1, 2, *range(4, len(strips.shape)), 3))
        self.write(view, strips)
        return view, view.access.strides[2]

    def filters(self, source: Source, dtype: DataType, width: Expr) -> tuple[s.Access, Expr]:
        """Of [groups, outputs, channels, *window], in the order in which img2col gives the patches."""
        groups, _, channels, *window = source.shape
        lanes, whole = block_elements(dtype), maximum(FRACTAL_ROWS, in_fractals(channels))
        padded = self.padded(source, dtype, (groups, width, whole, *window))
        shape = groups, width, whole // lanes, lanes, *[1] * (3 - len(window)), *window
        # Rows that start on a line of L2 move in the fewest pieces.
        line = L2_LINE_BYTES // 2 // dtype.itemsize
        pitch = width if bounds(width)[1] <= line else ceil_div(width, 2 * line) * 2 * line
        view = _corner(self.allocated(with_axis(shape, 1, pitch), dtype, (0, 4, 2, 5, 6, 3, 1)), shape)
        self.write(view, self.reshaped(padded, dtype, shape))
        by_group, _, strip, by_channel, *steps = view.access.strides
        return replace(view.access, strides=(by_group * (groups != 1), *steps, by_channel, 1)), strip

    def permuted(self, source: Source, dtype: DataType, axes: tuple[int, ...]) -> Source:
        op, shape = ops.Permute(axes), tuple(source.shape[axis] for axis in axes)
        view = source.through(op, shape) if isinstance(source, View) else None
        return view or self._applied(op, dtype, shape, source)

    def allocated(self, shape: Dims, dtype: DataType, order: tuple[int, ...]) -> View:
        dense = self.allocate(TensorType(dtype, tuple(shape[axis] for axis in order)))
        view = dense.through(ops.Permute(tuple(map(order.index, range(len(order))))), shape)
        assert view is not None
        return view

    def in_order(self, source: Source, dtype: DataType, order: tuple[int, ...]) -> View:
        """A copy with its axes in that order in memory, unless the last of them is contiguous as it is."""
        is_contiguous = isinstance(source, View) and 1 in (source.access.strides[order[-1]], source.shape[order[-1]])
        if is_contiguous and isinstance(source, View) and not source.repeats:
            return source
        self.write(view := self.allocated(source.shape, dtype, order), source)
        return view

    def reshaped(self, source: Source, dtype: DataType, shape: Dims) -> Source:
        op = ops.Reshape(shape)
        if isinstance(source, View) and (view := source.through(op, shape)):
            return view
        try:
            inline(recipe := self._applied(op, dtype, shape, source), s.Terms())
        except NeedsCopy:
            return self.reshaped(self._copy(source, dtype), dtype, shape)
        return recipe

    def padded(self, source: Source, dtype: DataType, shape: Dims) -> Source:
        """With zeros after it, up to that shape."""
        if shape == source.shape:
            return source
        view = source if isinstance(source, View) and not source.repeats else self._copy(source, dtype)
        margins = tuple(new - old for new, old in zip(shape, view.shape, strict=True))
        return self._applied(ops.Pad((0,) * len(shape), margins, 0.0), dtype, shape, view)

    def bias_alone(self, bias: list[Source], shape: Dims, relu: bool) -> Source:
        """The result where no tap reaches."""
        dtype = self.node.output.dtype
        if not bias:
            return self._applied(ops.Full(dtype, shape, 0.0), dtype, shape)
        row = bias[0] if dtype is float32 else self._applied(ops.Cast(dtype), dtype, bias[0].shape, bias[0])
        if relu:
            zeros = self._applied(ops.Full(dtype, row.shape, 0.0), dtype, row.shape)
            row = self._applied(ops.Map("maximum"), dtype, row.shape, row, zeros)
        column = self.reshaped(row, dtype, (*shape[1:3], *[1] * (len(shape) - 3)))
        return self._applied(ops.Broadcast(shape), dtype, shape, column)

    def _copy(self, source: Source, dtype: DataType) -> View:
        self.write(view := self.allocate(TensorType(dtype, source.shape)), source)
        return view

    def _applied(self, op: ops.Op, dtype: DataType, shape: Dims, *inputs: Source) -> Recipe:
        return Recipe(replace(self.node, op=op, output=Value(self.node.output.name, TensorType(dtype, shape))), inputs)
