"""Pooling over the last one, two or three axes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import tilefwk as tw
from tilefwk.nn.common import TensorLike, is_static, to, wide
from tilefwk.nn.windows.sliding import (
    PerAxis,
    Sliding,
    along,
    constants,
    image,
    is_zero,
    on_axis,
    padded,
    per_axis,
    slidings,
    taps,
)

_MOST_TAPS = 32  # In one stage. A larger window goes an axis at a time, and a longer axis in pieces.
_PIECE = 8


class _Monoid(NamedTuple):
    combine: Callable[[Any, Any], Any]
    reduce: Callable[..., Any]
    identity: float

    def of_taps(self, x: tw.Tensor, windows: Sequence[Sliding]) -> tw.Tensor:
        return functools.reduce(self.combine, (self.widened(tap) for _, tap in taps(x, windows, self.identity)))

    def widened(self, x: tw.Tensor) -> tw.Tensor:
        return wide(x) if self is _SUM else x


_SUM = _Monoid(operator.add, tw.sum, 0)
_MAX = _Monoid(tw.maximum, functools.partial(tw.max, initial=-math.inf), -math.inf)


def _pooled(x: tw.Tensor, windows: Sequence[Sliding], monoid: _Monoid) -> tw.Tensor:
    if all(w.dilation == 1 and is_zero(w.count - 1) for w in windows):  # One window, which may be all of the image.
        inside = x[(..., *(slice(w.size - w.padding) for w in windows))]
        result: tw.Tensor = monoid.reduce(monoid.widened(inside), range(-len(windows), 0), keepdims=True)
        return result
    *outer, last = windows
    # Whole rows combine as they lie. If that leaves few of them, it saves rearranging the others for the last axis.
    if math.prod(w.size for w in windows) <= (_MOST_TAPS // 2 if any(w.stride > 1 for w in outer) else _MOST_TAPS):
        return monoid.of_taps(x, windows)
    if len(outer) > 1 and math.prod(w.size for w in outer) <= _MOST_TAPS:
        x, outer = monoid.of_taps(x, outer), []
    for window in (*outer, last):
        x = _along_one_axis(x, window, monoid)
    return x


def _along_one_axis(x: tw.Tensor, window: Sliding, monoid: _Monoid) -> tw.Tensor:
    axis, size, gap = window.axis, window.size, window.dilation
    if size <= _MOST_TAPS:
        return monoid.of_taps(x, [window])
    x, window = along(padded(x, [window], monoid.identity), axis, slice(window.reach)), replace(window, padding=0)
    if (window.stride, gap) == (size, 1):
        apart = x.reshape((*x.shape[:axis], window.count, size, *x.shape[axis:][1:]))
        result: tw.Tensor = monoid.reduce(monoid.widened(apart), axis)
        return result
    # Neighbouring windows share pieces, so each piece is pooled once, and then the pieces and what they leave over.
    pieces, left = divmod(size, _PIECE)
    short = Sliding(axis, _PIECE, 1, gap, 0, window.reach - (_PIECE - 1) * gap)
    result = _along_one_axis(monoid.of_taps(x, [short]), replace(window, size=pieces, dilation=_PIECE * gap), monoid)
    rest = (monoid.widened(window.tap(x, number)) for number in range(size - left, size))
    return functools.reduce(monoid.combine, rest, result)


def windows_of(
    x: tw.Tensor, rank: int, size: PerAxis, stride: PerAxis | None, padding: PerAxis, gap: PerAxis, ceil_mode: bool
) -> list[Sliding]:
    sizes, margins = constants("kernel_size", size, rank), constants("padding", padding, rank, least=0)
    if any(2 * margin > n for margin, n in zip(margins, sizes, strict=True)):
        raise tw.ShapeError(f"padding may be at most half of kernel_size, but they are {padding} and {size}")
    return slidings(x, sizes, sizes if stride is None or stride in ((), []) else stride, margins, gap, ceil_mode)


def _numbered(x: tw.Tensor, rank: int) -> tw.Tensor:
    """The place of each element in its flattened image."""
    return tw.arange(x.shape[-rank:].numel()).reshape(x.shape[-rank:])


def _places_of_maxima(x: tw.Tensor, windows: Sequence[Sliding]) -> tw.Tensor:
    """The first of equals, or the last NaN."""
    places = _numbered(x, len(windows))
    for window in reversed(windows):
        peak = _MAX.of_taps(x, [window])
        best = tw.full(peak.shape, -1)
        for (_, tap), (_, place) in zip(taps(x, [window], -math.inf), taps(places, [window], -1), strict=True):
            best = tw.where(((tap == peak) & (best < 0)) | tw.isnan(tap), place, best)
        x, places = peak, best
    return places


def _named(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = f"{function.__name__}{rank}d"
    return function


def _max_pool(rank: int) -> Callable[..., Any]:
    def max_pool(
        input: TensorLike,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """The greatest element of each window, and with `return_indices` its int32 place in the flattened image."""
        x = image(input, rank)
        windows = windows_of(x, rank, kernel_size, stride, padding, dilation, ceil_mode)
        peaks = _pooled(x, windows, _MAX).copy()
        return (peaks, _places_of_maxima(x, windows).copy()) if return_indices else peaks

    return _named(max_pool, rank)


def _avg_pool(rank: int) -> Callable[..., Any]:
    def avg_pool(
        input: TensorLike,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> tw.Tensor:
        """The mean of each window."""
        x = image(input, rank)
        windows = windows_of(x, rank, kernel_size, stride, padding, 1, ceil_mode)
        return to(_pooled(x, windows, _SUM) / divisor_of(x, windows, count_include_pad, divisor_override), x.dtype)

    return _named(avg_pool, rank)


def divisor_of(x: tw.Tensor, windows: Sequence[Sliding], count_padding: bool, override: int | None) -> Any:
    if override == 0:
        raise tw.ShapeError("divisor_override is 0; give another number, or None")
    return override or math.prod(_covered(window, x.shape[window.axis], count_padding) for window in windows)


def _covered(window: Sliding, length: Any, count_padding: bool) -> Any:
    """How many elements each window counts."""
    margin = window.padding if count_padding else 0
    if margin == window.padding and is_zero(tw.maximum(window.reach - length - 2 * margin, 0)):
        return window.size
    starts = wide(tw.arange(window.count) * window.stride - window.padding)
    return on_axis(tw.minimum(starts + window.size, length + margin) - tw.maximum(starts, -margin), window.axis)


# Adaptive pooling


def _counts(x: tw.Tensor, rank: int, output_size: Any) -> dict[int, Any]:
    """By axis. None keeps a size."""
    pairs = zip(range(-rank, 0), per_axis("output_size", output_size, rank), strict=True)
    for axis in range(-rank, 0):
        if x.shape[axis] < 1:
            raise tw.ShapeError(f"adaptive pooling needs an element along each axis, and axis {axis} has none")
    return {axis: x.shape[axis] if count is None else count for axis, count in pairs}


def _even_windows(x: tw.Tensor, counts: dict[int, Any]) -> list[Sliding] | None:
    """The same pooling with windows of one size, if the counts divide the axes."""
    sizes = {axis: x.shape[axis] // tw.maximum(count, 1) for axis, count in counts.items()}
    if all(is_static(n) and n > 0 and is_zero(n * counts[axis] - x.shape[axis]) for axis, n in sizes.items()):
        return [Sliding(axis, n, n, 1, 0, counts[axis]) for axis, n in sizes.items()]
    return None


def span_of(index: Any, length: Any, count: Any) -> slice:
    return slice(index * length // count, ((index + 1) * length + count - 1) // count)


def shape_with(x: tw.Tensor, axis: int, size: Any) -> tuple[Any, ...]:
    return *x.shape[:axis], size, *x.shape[axis:][1:]


def _adapted(x: tw.Tensor, counts: dict[int, Any], monoid: _Monoid) -> tw.Tensor:
    """Means, or maxima."""
    if all(is_zero(count - 1) for count in counts.values()):
        whole: tw.Tensor = (tw.mean if monoid is _SUM else monoid.reduce)(monoid.widened(x), [*counts], keepdims=True)
        return whole
    if windows := _even_windows(x, counts):
        pooled = _pooled(x, windows, monoid)
        return pooled / math.prod(window.size for window in windows) if monoid is _SUM else pooled
    for axis, count in counts.items():
        if not is_zero(count - x.shape[axis]):
            x = _adapted_along(x, axis, count, monoid)
    return x


def _adapted_along(x: tw.Tensor, axis: int, count: Any, monoid: _Monoid) -> tw.Tensor:
    """The axis goes first, so that all the others make long rows however short the spans are."""
    lines = tw.moveaxis(x, axis, 0)
    flat = lines.reshape(lines.shape[0], lines.shape[1:].numel()).copy()
    out = tw.empty((count, flat.shape[1]), monoid.widened(flat).dtype)
    for index in tw.loop(count):
        span = monoid.widened(flat[span_of(index, flat.shape[0], count)])
        out[index] = tw.mean(span, 0) if monoid is _SUM else monoid.reduce(span, 0)
    return tw.moveaxis(out.reshape((count, *lines.shape[1:])), 0, axis)


def _adapted_places(x: tw.Tensor, counts: dict[int, Any]) -> tw.Tensor:
    places, area = tw.broadcast_to(_numbered(x, len(counts)), x.shape), x.shape[-len(counts) :].numel()
    for axis, count in reversed(counts.items()):
        x, places = _adapted_places_along(x, places, axis, count, area)
    return places


def _adapted_places_along(x: tw.Tensor, places: tw.Tensor, axis: int, count: Any, area: Any) -> tuple[Any, Any]:
    peaks, best = (tw.empty(shape_with(x, axis, count), dtype) for dtype in (x.dtype, tw.int32))
    for index in tw.loop(count):
        span, here = span_of(index, x.shape[axis], count), (..., slice(index, index + 1), *[slice(None)] * (-axis - 1))
        values, numbers = along(x, axis, span), along(places, axis, span)
        peaks[here] = peak = _MAX.reduce(values, axis, keepdims=True)
        # The greatest rank is that of the last NaN, or else of the first maximum.
        ranks = tw.where(tw.isnan(values), numbers, tw.where(values == peak, -1 - numbers, -1 - area))
        rank = tw.max(ranks, axis, keepdims=True, initial=-1 - area)
        best[here] = tw.maximum(rank, -1 - rank)
    return peaks, best


def _adaptive_avg_pool(rank: int) -> Callable[..., Any]:
    def adaptive_avg_pool(input: TensorLike, output_size: Any) -> tw.Tensor:
        """The means of `output_size` windows that cover the image."""
        x = image(input, rank)
        return tw.astype(_adapted(x, _counts(x, rank, output_size), _SUM), x.dtype)

    return _named(adaptive_avg_pool, rank)


def _adaptive_max_pool(rank: int) -> Callable[..., Any]:
    def adaptive_max_pool(input: TensorLike, output_size: Any, return_indices: bool = False) -> Any:
        """The maxima of `output_size` windows that cover the image."""
        x = image(input, rank)
        counts = _counts(x, rank, output_size)
        peaks, windows = _adapted(x, counts, _MAX).copy(), _even_windows(x, counts)
        if not return_indices:
            return peaks
        is_small = windows and max(window.size for window in windows) <= _MOST_TAPS
        return peaks, (_places_of_maxima(x, windows) if windows and is_small else _adapted_places(x, counts)).copy()

    return _named(adaptive_max_pool, rank)


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_adaptive_max_pool, (1, 2, 3))
