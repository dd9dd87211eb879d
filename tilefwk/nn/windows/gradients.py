"""The gradients of convolution and pooling. Each takes the arguments of PyTorch's backward op."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import tilefwk as tw
from tilefwk.nn.common import is_static, to, wide
from tilefwk.nn.windows import pooling, sliding
from tilefwk.nn.windows.convolution import convolve
from tilefwk.nn.windows.sliding import Sliding, along, constants

_ITEMS = 96  # Products for the cores to share: a few waves.
_LEAST_DEPTH = 2048  # Of each, to be worth its drain.


def convolution(
    grad: tw.Tensor,
    x: tw.Tensor,
    weight: tw.Tensor,
    _bias_sizes: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    _output_padding: Any,
    groups: int,
    wanted: Sequence[bool],
) -> list[tw.Tensor | None]:
    rank, results = x.ndim - 2, list[tw.Tensor | None]([None] * 3)
    strides = constants("stride", stride, rank)
    if wanted[0]:  # It is made at least as large as the input, which a stride may not have read to its end.
        extra = None if transposed else [step - 1 for step in strides]
        whole = convolve(rank, grad, weight, None, strides, padding, dilation, groups, extra)
        results[0] = whole[tuple(map(slice, x.shape))]
    if wanted[1]:
        image, stops = (grad, x) if transposed else (x, grad)
        settings = strides, constants("dilation", dilation, rank), constants("padding", padding, rank, 0)
        windows = [*map(Sliding, range(-rank, 0), weight.shape[2:], *settings, stops.shape[2:])]
        results[1] = _correlation(image, stops, windows, groups).reshape(weight.shape)
    if wanted[2]:
        results[2] = tw.sum(wide(grad), (0, *range(2, grad.ndim)))
    return results


def _correlation(image: tw.Tensor, stops: tw.Tensor, windows: list[Sliding], groups: int) -> tw.Tensor:
    """For each pair of channels in a group and each tap, the sum of products over every stop of every image.

    The image is parted by the remainders of the strides, and the stops are padded to the size of a part. With a
    channel's images end to end, each tap is then one matmul, of one part from some offset.
    """
    (batch, channels, *_), outputs = image.shape, stops.shape[1]
    sides = [w.count + (w.size - 1) * w.dilation // w.stride for w in windows]
    remainders, area = list(product(*(range(w.stride) for w in windows))), math.prod(sides)
    parts = tw.zeros((len(remainders), channels, batch + 1, *sides), image.dtype)  # The last is for the offsets.
    padded = sliding.padded(tw.moveaxis(image, 1, 0), windows, 0)
    for number, firsts in enumerate(remainders):
        part = padded[(..., *(slice(first, w.reach, w.stride) for first, w in zip(firsts, windows, strict=True)))]
        parts[(number, *map(slice, part.shape))] = part
    margins = [(0, 0), (0, 0), *((0, side - w.count) for side, w in zip(sides, windows, strict=True))]
    left = tw.pad(tw.moveaxis(stops, 1, 0), margins).reshape(groups, outputs // groups, batch * area)
    right = parts.reshape(len(remainders), groups, channels // groups, (batch + 1) * area)

    taps, depth = math.prod(w.size for w in windows), batch * area
    pieces = max(1, _ITEMS // (taps * groups))
    pieces = max(1, min(pieces, depth // _LEAST_DEPTH)) if is_static(depth) else pieces
    length = tw.ceil_div(depth, 256 * pieces) * 256
    sums = tw.empty((pieces, taps, *left.shape[:2], right.shape[2]))
    for piece in tw.loop(pieces):
        for tap in tw.loop(taps):
            number, offset = _place_of(tap, windows, sides)
            a = left[..., piece * length : (piece + 1) * length]
            b = right[number, ..., offset : offset + depth][..., piece * length : (piece + 1) * length]
            sums[piece, tap] = tw.matmul(a, b.mT, out_dtype=tw.float32)
    return tw.moveaxis(tw.sum(sums, 0), 0, -1)


def _place_of(tap: Any, windows: list[Sliding], sides: list[Any]) -> tuple[Any, Any]:
    """Which part of the image a tap reads, and from where."""
    number, offset, later = 0, 0, math.prod(w.size for w in windows)
    for window, side in zip(windows, sides, strict=True):
        later //= window.size
        shift = tap // later % window.size * window.dilation
        number, offset = number * window.stride + shift % window.stride, offset * side + shift // window.stride
    return number, offset


def max_pool(rank: int, grad: tw.Tensor, x: tw.Tensor, *rest: Any) -> tw.Tensor:
    """The last argument has the places of the maxima."""

    def flat(image: tw.Tensor) -> tw.Tensor:
        return image.reshape(image.shape[:-rank].numel(), image.shape[-rank:].numel())

    return tw.scatter_add(tw.zeros(flat(x).shape), to(flat(rest[-1]), tw.int32), wide(flat(grad)), 1).reshape(x.shape)


def avg_pool(
    rank: int, grad: tw.Tensor, x: tw.Tensor, size: Any, stride: Any, padding: Any, ceil_mode: bool, *dividing: Any
) -> tw.Tensor:
    """An axis at a time, each share goes back to the elements of its window."""
    windows = pooling.windows_of(x, rank, size, stride, padding, 1, ceil_mode)
    shares: tw.Tensor = wide(grad) / pooling.divisor_of(x, windows, *dividing)
    for window in reversed(windows):
        axis, length = window.axis, x.shape[window.axis]
        spread = tw.zeros(pooling.shape_with(shares, axis, tw.maximum(window.reach, window.padding + length)))
        for number in range(window.size):
            tap = window.tap(spread, number)
            tap[...] = shares if number < window.stride else tap + shares
        shares = along(spread, axis, slice(window.padding, window.padding + length))
    return shares


def adaptive_avg_pool(rank: int, grad: tw.Tensor, x: tw.Tensor) -> tw.Tensor:
    shares = wide(grad)
    for axis in range(-rank, 0):
        length, count = x.shape[axis], grad.shape[axis]
        spread = tw.zeros(pooling.shape_with(shares, axis, length))
        for index in tw.loop(count):
            span = along(spread, axis, pooling.span_of(index, length, count))
            span += along(shares, axis, slice(index, index + 1)) / span.shape[axis]
        shares = spread
    return shares
