"""The gradients of convolution and pooling. Each takes the arguments of PyTorch's backward op."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import tilefwk as tw
from tilefwk.nn.common import is_static, to, wide
from tilefwk.nn.windows import pooling, sliding
from tilefwk.nn.windows.convolution import convolve
from tilefwk.nn.windows.sliding import Sliding, along, constants

_ITEMS = 96  # Products for the cores to share: a few waves.
_MOST_TAPS = 256  # Of a window that is unrolled.
_FEW_CHANNELS = 4  # They would leave three quarters of the cube's 16 columns idle.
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
        extra = None if transposed else _unread(x, weight, strides, padding, dilation)
        whole = convolve(rank, grad, weight, None, strides, padding, dilation, groups, extra)
        results[0] = whole[tuple(map(slice, x.shape))]
    if wanted[1]:
        image, stops = (grad, x) if transposed else (x, grad)
        settings = strides, constants("dilation", dilation, rank), constants("padding", padding, rank, 0)
        windows = [*map(Sliding, range(-rank, 0), weight.shape[2:], *settings, stops.shape[2:])]
        is_depthwise = is_static(weight.shape[1]) and weight.shape[1] == 1 and groups > 1
        correlate = _depthwise_correlation if is_depthwise else _correlation
        results[1] = correlate(image, stops, windows, groups).reshape(weight.shape)
    if wanted[2]:
        results[2] = tw.sum(wide(grad), (0, *range(2, grad.ndim)))
    return results


def _unread(x: tw.Tensor, weight: tw.Tensor, strides: Sequence[int], padding: Any, dilation: Any) -> list[int]:
    """How much of each padded axis is left after the last stop, or at most may be."""
    windows = sliding.slidings(x, weight.shape[2:], strides, padding, dilation)
    rests = ((x.shape[w.axis] + 2 * w.padding - w.reach, w.stride - 1) for w in windows)
    return [rest if is_static(rest) else most for rest, most in rests]


def _depthwise_correlation(image: tw.Tensor, stops: tw.Tensor, windows: list[Sliding], groups: int) -> tw.Tensor:
    """`_correlation` with one channel in a group, where the cube would multiply a row by a column."""
    batch, outputs, *counts = stops.shape
    factors = wide(stops).reshape(batch, groups, outputs // groups, *counts)
    sums = tw.empty((*(w.size for w in windows), groups, outputs // groups))
    for place, tap in sliding.taps(image, windows, 0):
        sums[place] = tw.sum(factors * wide(tap)[:, :, None], (0, *range(3, factors.ndim)))
    return tw.moveaxis(sums, (-2, -1), (0, 1))


def _correlation(image: tw.Tensor, stops: tw.Tensor, windows: list[Sliding], groups: int) -> tw.Tensor:
    """For each pair of channels in a group and each tap, the sum of products over every stop of every image.

    The image is parted by the remainders of the strides, and the stops are padded to the size of a part. With a
    channel's images end to end, each tap is then one matmul, of one part from some offset. With few channels, the taps
    are copied side by side, and share a matmul.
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
    if is_static(channels) and channels // groups <= _FEW_CHANNELS and 1 < taps <= _MOST_TAPS:
        places = (_place_of(tap, windows, sides) for tap in range(taps))
        stacked = tw.stack([right[number, ..., offset : offset + depth] for number, offset in places], 2)
        return _products(left, 1, lambda _: stacked.reshape(groups, channels // groups * taps, depth))

    def shifted(tap: Any) -> tw.Tensor:
        number, offset = _place_of(tap, windows, sides)
        return right[number, ..., offset : offset + depth]

    return _products(left, taps, shifted)


def _products(left: tw.Tensor, count: int, right: Callable[[Any], tw.Tensor]) -> tw.Tensor:
    """`left @ right(k).mT` for each k, along a new last axis. The sums are long, so they are taken in pieces."""
    groups, rows, depth = left.shape
    pieces = max(1, _ITEMS // (count * groups))
    pieces = max(1, min(pieces, depth // _LEAST_DEPTH)) if is_static(depth) else pieces
    length = tw.ceil_div(depth, 256 * pieces) * 256
    sums = tw.empty((pieces, count, groups, rows, right(0).shape[1]))
    for piece in tw.loop(pieces):
        for number in tw.loop(count):
            part = slice(piece * length, (piece + 1) * length)
            sums[piece, number] = tw.matmul(left[..., part], right(number)[..., part].mT, out_dtype=tw.float32)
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
    """Each element sums the gradients of the windows that chose it. The last argument has their choices.

    Elements with one remainder of the stride meet the same taps, so each such part of the image is a stencil.
    """
    windows = pooling.windows_of(x, rank, *rest[:-1])
    if math.prod(w.size for w in windows) > _MOST_TAPS:
        return adaptive_max_pool(rank, grad, x, rest[-1])
    sides = [tw.ceil_div(x.shape[w.axis] + w.padding, w.stride) for w in windows]
    backs = [(w.size - 1) * w.dilation // w.stride for w in windows]  # How many stops before its own reach an element.
    margins = [(0, 0)] * (x.ndim - rank) + [(b, n - w.count) for b, n, w in zip(backs, sides, windows, strict=True)]
    shares, choices = tw.pad(wide(grad), margins), tw.pad(to(rest[-1], tw.int32), margins)
    spread = tw.empty((*x.shape[:-rank], *(n * w.stride for n, w in zip(sides, windows, strict=True))))
    for firsts in product(*(range(w.stride) for w in windows)):
        own: Any = 0
        stops = []
        for w, first, side, back in zip(windows, firsts, sides, backs, strict=True):
            own = own * x.shape[w.axis] + sliding.on_axis(tw.arange(side) * w.stride + (first - w.padding), w.axis)
            steps = (divmod(number * w.dilation, w.stride) for number in range(w.size))
            stops.append([slice(back - ago, back - ago + side) for ago, remainder in steps if remainder == first])
        total = sum(tw.where(choices[(..., *key)] == own, shares[(..., *key)], 0) for key in product(*stops))
        spread[(..., *(slice(first, None, w.stride) for first, w in zip(firsts, windows, strict=True)))] = total
    return spread[(..., *(slice(w.padding, w.padding + x.shape[w.axis]) for w in windows))]


def adaptive_max_pool(rank: int, grad: tw.Tensor, x: tw.Tensor, choices: tw.Tensor) -> tw.Tensor:
    """A scatter takes hundreds of cycles for each window, which only large ones are worth."""

    def flat(image: tw.Tensor) -> tw.Tensor:
        return image.reshape(image.shape[:-rank].numel(), image.shape[-rank:].numel())

    return tw.scatter_add(tw.zeros(flat(x).shape), to(flat(choices), tw.int32), wide(flat(grad)), 1).reshape(x.shape)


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
