"""Convolution and its transpose, in 1 to 3 dimensions."""

from __future__ import annotations

import math
import operator
from dataclasses import replace
from typing import Any

import tilefwk as tw
from tilefwk.dtypes import DataType
from tilefwk.frontend.ops.core import apply, dims, placeholders, require
from tilefwk.frontend.values.scalar import from_expr
from tilefwk.ir.common import with_axis
from tilefwk.ir.graph.ops import Convolve, numbers
from tilefwk.nn.common import Constant, TensorLike, floats, is_static, shaped, to, wide
from tilefwk.nn.windows import sliding
from tilefwk.nn.windows.sliding import PerAxis, Sliding, constants, is_zero
from tilefwk.symbolic import all_of, equal, less

_LANES = 16  # The cube sums over this many channels at once, whether the image has them or not.
_MOST_PHASES = 16  # Of a depthwise transpose, which are all one stage.
_SMALL_IMAGE = 1024  # Pixels. Fewer make short, ragged rows for a drain.


def conv1d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: Constant = 1,
) -> tw.Tensor:
    """[N, C, L] by a weight of shape [outputs, C / groups, size]. `padding` may be "same" or "valid"."""
    return convolve(1, x, weight, bias, stride, padding, dilation, groups)


def conv2d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: Constant = 1,
) -> tw.Tensor:
    """[N, C, H, W] by a weight of shape [outputs, C / groups, height, width]."""
    return convolve(2, x, weight, bias, stride, padding, dilation, groups)


def conv3d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: Constant = 1,
) -> tw.Tensor:
    """[N, C, D, H, W] by a weight of shape [outputs, C / groups, depth, height, width]."""
    return convolve(3, x, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: Constant = 1,
    dilation: PerAxis = 1,
) -> tw.Tensor:
    """The transpose of `conv1d`, for a weight of shape [C, outputs / groups, size]."""
    return convolve(1, x, weight, bias, stride, padding, dilation, groups, output_padding)


def conv_transpose2d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: Constant = 1,
    dilation: PerAxis = 1,
) -> tw.Tensor:
    """The transpose of `conv2d`, for a weight of shape [C, outputs / groups, height, width]."""
    return convolve(2, x, weight, bias, stride, padding, dilation, groups, output_padding)


def conv_transpose3d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: Constant = 1,
    dilation: PerAxis = 1,
) -> tw.Tensor:
    """The transpose of `conv3d`, for a weight of shape [C, outputs / groups, depth, height, width]."""
    return convolve(3, x, weight, bias, stride, padding, dilation, groups, output_padding)


def convolve(
    rank: int,
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike,
    stride: PerAxis,
    padding: Any,
    dilation: PerAxis,
    groups: Constant,
    output_padding: PerAxis | None = None,
    dtype: DataType | None = None,
) -> tw.Tensor:
    """It is transposed if there is an `output_padding`. Sums are in float32, and are rounded once, to `dtype`."""
    image, filters = floats(x), floats(weight)
    if filters.ndim != rank + 2 or image.ndim - rank not in (1, 2):
        raise tw.ShapeError(
            f"a convolution over {rank} axes takes a weight of rank {rank + 2}, and an input of that rank or one less, "
            f"but their shapes are {list(filters.shape)} and {list(image.shape)}"
        )
    if image.dtype is not filters.dtype:
        raise tw.DTypeError(f"the input is {image.dtype} and the weight {filters.dtype}; convert one with astype")
    window = constants("the weight's window", filters.shape[2:], rank)
    strides, dilations = constants("stride", stride, rank), constants("dilation", dilation, rank)
    if output_padding is None:
        before, after = _margins(padding, window, strides, dilations)
    else:
        before, extra = constants("padding", padding, rank, 0), constants("output_padding", output_padding, rank, 0)
        if any(more >= max(pair) for more, *pair in zip(extra, strides, dilations, strict=True)):
            raise tw.ShapeError(f"output_padding is {list(extra)}, and must be below the stride or the dilation")
        after = tuple(map(operator.sub, before, extra))
    (count,), transposed = constants("groups", groups, 1), output_padding is not None
    op = Convolve(dtype or image.dtype, strides, dilations, before, after, count, transposed)
    images = image if image.ndim == filters.ndim else image[None]
    _check_sizes(op, images, filters)
    outputs = filters.shape[1] * count if transposed else filters.shape[0]
    result = _computed(op, images, filters, [] if bias is None else [wide(shaped("bias", bias, outputs=outputs))])
    return result if image.ndim == filters.ndim else result[0]


def _margins(
    padding: PerAxis | str, window: tuple[int, ...], strides: tuple[int, ...], dilations: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The zeros before and after each axis."""
    if not isinstance(padding, str):
        return (margins := constants("padding", padding, len(window), 0)), margins
    if padding == "valid":
        return (margins := (0,) * len(window)), margins
    if padding != "same" or set(strides) != {1}:
        raise tw.ShapeError(f'padding is {padding!r}; give numbers, "valid", or "same" with a stride of 1')
    totals = [(size - 1) * dilation for size, dilation in zip(window, dilations, strict=True)]
    return tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)


def _check_sizes(op: Convolve, images: tw.Tensor, filters: tw.Tensor) -> None:
    (_, channels, *space), (first, second, *window) = shapes = dims(images), dims(filters)
    message = f"cannot convolve {placeholders(shapes[0])} by {placeholders(shapes[1])} with groups={op.groups}: "
    sizes, wanted = (*shapes[0], *shapes[1]), first if op.transposed else second * op.groups
    require(equal(first % op.groups, 0), message + "the groups must divide the weight's first axis", *sizes)
    require(equal(channels, wanted), message + "the weight is for {} channels", *sizes, wanted)
    counts = op.space(tuple(space), tuple(window))
    message += f"the result would be {placeholders(counts)}; change the padding, or give a larger input"
    require(all_of(*(less(0, count) for count in counts)), message, *sizes, *counts)


def _computed(op: Convolve, images: tw.Tensor, filters: tw.Tensor, bias: list[tw.Tensor]) -> tw.Tensor:
    if op.transposed and set(op.strides) == {1}:
        op, filters = _as_ordinary(op, filters)
    channels, (_, inputs, *window) = images.shape[1], dims(filters)
    is_padded = min(*op.before, *op.after) >= 0  # And not cropped.
    if op.groups > 1 and inputs == 1 and not op.transposed and is_padded:  # The cube would have nothing to sum over.
        margins = list(zip(op.before, op.after, strict=True))
        row = bias[0] if bias else None
        return to(sliding.depthwise(images, filters, row, op.strides, margins, op.dilations), op.dtype)
    if op.transposed and op.groups > 1 and is_zero(channels - op.groups) and math.prod(op.strides) <= _MOST_PHASES:
        lengths = map(from_expr, op.space(dims(images)[2:], tuple(window)))
        windows = [
            *map(Sliding, range(-len(window), 0), numbers(tuple(window)), op.strides, op.dilations, op.before, lengths)
        ]
        return sliding.depthwise_transposed(images, filters, bias[0] if bias else None, windows, op.dtype)
    if {*window, *op.strides, op.groups} == {1} and {*op.before, *op.after} == {0}:
        return _pointwise(images, filters.reshape(filters.shape[:2]), bias, op.dtype)
    # img2col slows down with a stride along the rows. Any other axis has longer runs to copy.
    axis = -1 if op.strides[-1] > 1 else -len(window)
    may_fold = op.groups == 1 and not op.transposed and is_padded
    if may_fold and _is_worth_folding(channels, window[axis], op.strides[axis]):
        op, images, filters = _folded(op, images, filters, axis)
    return apply(op, images, filters, *bias)


def _as_ordinary(op: Convolve, filters: tw.Tensor) -> tuple[Convolve, tw.Tensor]:
    """With no stride, a transpose slides the mirrored filters over the image, as far as any tap meets it."""
    for step in op.mirroring(dims(filters)):
        filters = apply(step, filters)
    halos = [(size - 1) * dilation for size, dilation in zip(filters.shape[2:], op.dilations, strict=True)]
    before, after = (tuple(map(operator.sub, halos, cut)) for cut in (op.before, op.after))
    return replace(op, before=before, after=after, transposed=False), filters


def _pointwise(images: tw.Tensor, matrix: tw.Tensor, bias: list[tw.Tensor], dtype: DataType) -> tw.Tensor:
    """The cube reads either layout. It writes a large image as it is wanted, and a small one with its channels last."""
    planes = images.reshape(*images.shape[:2], area := images.shape[2:].numel())
    if is_static(area) and area < _SMALL_IMAGE:
        result = to(sum(bias, tw.matmul(planes.mT, matrix.mT, out_dtype=tw.float32)), dtype).mT
    else:
        result = to(sum((row[:, None] for row in bias), tw.matmul(matrix, planes, out_dtype=tw.float32)), dtype)
    return result.reshape(*result.shape[:2], *images.shape[2:])


def _is_worth_folding(channels: Any, size: Any, stride: int) -> bool:
    """Whether it halves the cube's work, and at most doubles the padded copy of the image that the cube reads."""
    if not is_static(channels) or channels > _LANES // 2:
        return False
    return bool(tw.ceil_div(channels * size, _LANES) <= min(size // 2, 2 * stride))


def _folded(op: Convolve, images: tw.Tensor, filters: tw.Tensor, axis: int) -> tuple[Convolve, tw.Tensor, tw.Tensor]:
    """The taps along one axis become channels, in the lanes that few channels would leave idle."""
    margins = list(zip(op.before, op.after, strict=True))
    window = sliding.slidings(images, [*filters.shape[2:]], op.strides, margins, op.dilations)[axis]
    # Short rows that end inside a block are slow to store, so they go on, and the convolution crops them.
    beyond = -window.count % _LANES if axis == -1 and images.ndim > 3 and is_static(window.count) else 0
    window = replace(window, count=window.count + beyond)
    taps = tw.stack([tap for _, tap in sliding.taps(images, [window], 0)], axis=1)
    weights = tw.expand_dims(tw.moveaxis(filters, axis, 1), axis)
    settings = {"strides": 1, "dilations": 1, "before": 0, "after": -beyond}
    changed: Any = {name: with_axis(getattr(op, name), axis, value) for name, value in settings.items()}
    return replace(op, **changed), _joined(taps), _joined(weights)


def _joined(x: tw.Tensor) -> tw.Tensor:
    return x.reshape(x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:])
