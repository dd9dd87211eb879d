"""Pooling, in any number of dimensions, with the channels last, where the rows of each tap are contiguous."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import tilefwk as tw
from tilefwk.frozen import frozen
from tilefwk.importers.aten.rule import Operands, along, rules
from tilefwk.nn.common import wide

Sizes = Sequence[int]


@frozen
class _Window1d:
    """How a window slides along one axis. The axis is counted from the end, behind which are the channels."""

    axis: int
    size: int
    stride: int
    padding: int
    dilation: int
    count: Any  # Of places where it stops.

    @property
    def reach(self) -> Any:
        """How many elements it passes over, padding included."""
        return (self.count - 1) * self.stride + (self.size - 1) * self.dilation + 1

    def taps(self, padded: tw.Tensor) -> list[tw.Tensor]:
        starts = range(0, self.size * self.dilation, self.dilation)
        span = (self.count - 1) * self.stride + 1
        return [padded[along(padded, self.axis, slice(start, start + span, self.stride))] for start in starts]


def _each(values: int | Sizes, rank: int) -> Sizes:
    values = [values] if isinstance(values, int) else values
    return values if len(values) == rank else [*values] * rank


def _windows(
    x: tw.Tensor, sizes: Sizes, stride: Any, padding: Any, dilation: Any, ceil: bool = False
) -> list[_Window1d]:
    rank, windows = len(sizes), []
    settings = (_each(values, rank) for values in (stride or sizes, padding, dilation))
    for axis, size, step, pad, gap in zip(range(-rank - 1, -1), sizes, *settings, strict=True):
        room = x.shape[axis] + 2 * pad - (size - 1) * gap - 1
        count = room // step + 1
        if ceil:  # A last, partial window counts if it starts before the padding does.
            count = tw.minimum(tw.ceil_div(room, step) + 1, tw.ceil_div(x.shape[axis] + pad, step))
        windows.append(_Window1d(axis, size, step, pad, gap, count))
    return windows


def _padded(x: tw.Tensor, windows: Sequence[_Window1d], value: Any) -> tw.Tensor:
    widths = [(w.padding, tw.maximum(w.reach - w.padding - x.shape[w.axis], 0)) for w in windows]
    if all(isinstance(width, int) and width == 0 for pair in widths for width in pair):
        return x
    return tw.pad(x, [*[(0, 0)] * (x.ndim - len(windows) - 1), *widths, (0, 0)], constant_values=value)


def _all_taps(padded: tw.Tensor, windows: Sequence[_Window1d]) -> list[tw.Tensor]:
    """In row-major order of the window."""
    taps = [padded]
    for window in windows:
        taps = [tap for wider in taps for tap in window.taps(wider)]
    return taps


def _slide(x: tw.Tensor, windows: Sequence[_Window1d], combine: Callable[[Any, Any], Any], outside: Any) -> tw.Tensor:
    result: tw.Tensor = functools.reduce(combine, _all_taps(_padded(x, windows, outside), windows))
    return result


def _max_pool(
    rank: int, image: tw.Tensor, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> tuple[tw.Tensor, tw.Tensor]:
    """The maxima, and their places in the flattened image: the first of equals, or the last NaN."""
    x = tw.moveaxis(image, -rank - 1, -1)
    if not x.dtype.is_float:
        raise tw.UnsupportedError(f"pooling takes floats, not {x.dtype}; convert with x.float()")
    windows = _windows(x, _each(size, rank), stride, padding, dilation, ceil)
    peak = _slide(x, windows, tw.maximum, -math.inf)
    area = x.shape[-rank - 1 : -1]
    numbers = _padded(tw.arange(area.numel()).reshape((*area, 1)), windows, -1)
    place = tw.full(peak.shape, -1)
    for tap, number in zip(
        _all_taps(_padded(x, windows, -math.inf), windows), _all_taps(numbers, windows), strict=True
    ):
        place = tw.where(((tap == peak) & (place < 0)) | tw.isnan(tap), number, place)
    return tw.moveaxis(peak, -1, -rank - 1), tw.moveaxis(place, -1, -rank - 1)


def _avg_pool(
    rank: int,
    image: tw.Tensor,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> tw.Tensor:
    x = wide(tw.moveaxis(image, -rank - 1, -1))
    windows = _windows(x, _each(size, rank), stride, padding, 1, ceil)
    counts: Any = 1
    for window in windows:
        margin = window.padding if count_padding else 0
        starts = tw.arange(window.count) * window.stride - window.padding
        covered = tw.minimum(starts + window.size, x.shape[window.axis] + margin) - tw.maximum(starts, -margin)
        counts = counts * wide(covered).reshape((window.count, *[1] * (-window.axis - 1)))
    return tw.moveaxis(_slide(x, windows, operator.add, 0) / (divisor or counts), -1, -rank - 1)


def _adaptive_avg_pool(image: tw.Tensor, sizes: Sizes) -> tw.Tensor:
    x = wide(image)
    if all(isinstance(count, int) and count == 1 for count in sizes):
        return tw.mean(x, range(-len(sizes), 0), keepdims=True)
    for axis, count in zip(range(-len(sizes), 0), sizes, strict=True):
        n = x.shape[axis]
        if not isinstance(count, int):
            raise tw.UnsupportedError("adaptive pooling to a dynamic size; give it a constant one")
        spans = (
            slice(a // count, tw.ceil_div(b, count)) for a, b in itertools.pairwise(k * n for k in range(count + 1))
        )
        x = tw.stack([tw.mean(x[along(x, axis, span)], axis) for span in spans], axis)
    return x


def _pooling(rank: int) -> dict[str, Callable[..., Any]]:
    return {
        f"max_pool{rank}d": lambda *arguments: _max_pool(rank, *arguments)[0],
        f"max_pool{rank}d_with_indices": functools.partial(_max_pool, rank),
        f"avg_pool{rank}d": functools.partial(_avg_pool, rank),
        f"adaptive_avg_pool{rank}d _adaptive_avg_pool{rank}d": _adaptive_avg_pool,
    }


RULES = rules(
    Operands.AS_GIVEN,
    {
        **_pooling(1),
        **_pooling(2),
        **_pooling(3),
    },
)
