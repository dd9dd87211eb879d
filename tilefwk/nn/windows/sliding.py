"""Windows that slide over the last axes of a tensor, written as slices of it. The compiler shares their loads."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import tilefwk as tw
from tilefwk.frozen import frozen
from tilefwk.nn.common import Constant, TensorLike, floats, is_static, to, wide

PerAxis: TypeAlias = Constant | Sequence[Constant]


@frozen
class Sliding:
    """How a window slides along one axis, which is counted from the end."""

    axis: int
    size: int
    stride: int
    dilation: int
    padding: Any  # Before the first element.
    count: Any  # Of places where it stops.

    @property
    def reach(self) -> Any:
        """How many elements it passes over, padding included."""
        return (self.count - 1) * self.stride + (self.size - 1) * self.dilation + 1

    def tap(self, x: tw.Tensor, number: int) -> tw.Tensor:
        """One element of the window, at each place."""
        start = number * self.dilation
        return along(x, self.axis, slice(start, start + (self.count - 1) * self.stride + 1, self.stride))


def is_zero(size: Any) -> bool:
    """Whether it is known to be, at compile time."""
    return is_static(size) and size == 0


def along(x: tw.Tensor, axis: int, key: Any) -> tw.Tensor:
    return x[(..., key, *[slice(None)] * (-axis - 1))]


def on_axis(line: tw.Tensor, axis: int) -> tw.Tensor:
    return line[(..., *[None] * (-axis - 1))]


def per_axis(name: str, values: Any, rank: int) -> list[Any]:
    listed = list(values) if isinstance(values, Sequence) else [values]
    if len(listed) not in (1, rank):
        raise tw.ShapeError(f"{name} is one number, or one for each of the {rank} axes, not {values}")
    return listed * (rank // len(listed))


def constants(name: str, values: PerAxis, rank: int, least: int = 1) -> tuple[int, ...]:
    listed = per_axis(name, values, rank)
    if not all(map(is_static, listed)):
        raise tw.UnsupportedError(
            f"{name} must be known at compile time; pass a constant, not a size or an int argument"
        )
    numbers = tuple(map(operator.index, listed))
    if min(numbers) < least:
        raise tw.ShapeError(f"{name} must be at least {least}, not {values}")
    return numbers


def image(x: TensorLike, rank: int) -> tw.Tensor:
    source = floats(x)
    if source.ndim - rank not in (1, 2):
        raise tw.ShapeError(
            f"an image has channels, perhaps a batch, and {rank} more axes, but the shape is {list(source.shape)}"
        )
    return source


def slidings(
    x: tw.Tensor, sizes: Sequence[int], stride: PerAxis, padding: Any, dilation: PerAxis, ceil_mode: bool = False
) -> list[Sliding]:
    """For the last axes of `x`. An axis's padding is a number, or one for each end."""
    rank, found = len(sizes), []
    settings = constants("stride", stride, rank), constants("dilation", dilation, rank)
    for axis, size, step, gap, pad in zip(
        range(-rank, 0), sizes, *settings, per_axis("padding", padding, rank), strict=True
    ):
        length, (before, after) = x.shape[axis], pad if isinstance(pad, Sequence) else (pad, pad)
        room = length + before + after - (size - 1) * gap - 1
        count = room // step + 1
        if ceil_mode:  # A last, partial window counts if it starts before the padding does.
            count = tw.minimum(tw.ceil_div(room, step) + 1, tw.ceil_div(length + before, step))
        if count < 1:
            raise tw.ShapeError(
                f"a window that spans {(size - 1) * gap + 1} does not fit in an axis of {length} "
                f"with padding of {before} and {after}; use a smaller window, or more padding"
            )
        found.append(Sliding(axis, size, step, gap, before, count))
    return found


def padded(x: tw.Tensor, windows: Sequence[Sliding], outside: float) -> tw.Tensor:
    widths = {w.axis: (w.padding, tw.maximum(w.reach - w.padding - x.shape[w.axis], 0)) for w in windows}
    if all(is_zero(width) for pair in widths.values() for width in pair):
        return x
    return tw.pad(x, [widths.get(axis, (0, 0)) for axis in range(-x.ndim, 0)], constant_values=outside)


def taps(x: tw.Tensor, windows: Sequence[Sliding], outside: float) -> Iterator[tuple[tuple[int, ...], tw.Tensor]]:
    """Each place in the window, with the elements that it passes over.

    The last axis changes slowest. A shift along it takes a tile of its own, which can then soon be given up.
    """
    return _taps(padded(x, windows, outside), windows)


def _taps(x: tw.Tensor, windows: Sequence[Sliding]) -> Iterator[tuple[tuple[int, ...], tw.Tensor]]:
    if not windows:
        yield (), x
        return
    *outer, last = windows
    for number in range(last.size):
        yield from (((*place, number), tap) for place, tap in _taps(last.tap(x, number), outer))


def depthwise(
    x: TensorLike, weight: TensorLike, bias: TensorLike, stride: PerAxis, padding: Any, dilation: PerAxis
) -> tw.Tensor:
    """The float32 convolution in which each output channel has one input channel. The cube has nothing to sum over."""
    filters = floats(weight)
    outputs, _, *sizes = filters.shape
    rank = len(sizes)
    source = image(x, rank)
    windows = slidings(source, constants("the filter's size", sizes, rank), stride, padding, dilation)
    channels, spread = source.shape[-rank - 1], (None,) * rank
    multiplier = 1 if is_zero(outputs - channels) else outputs // tw.maximum(channels, 1)
    filters = filters.reshape(channels, multiplier, *sizes)
    products = (
        wide(tw.expand_dims(tap, -rank - 1)) * wide(filters[(..., *place, *spread)])
        for place, tap in taps(source, windows, 0)
    )
    total: tw.Tensor = functools.reduce(operator.add, products)
    if bias is not None:
        total = total + wide(tw.asarray(bias).reshape(channels, multiplier)[(..., *spread)])
    return total.reshape((*source.shape[: -rank - 1], outputs, *total.shape[-rank:]))


def depthwise_transposed(
    x: tw.Tensor, filters: tw.Tensor, bias: TensorLike, windows: Sequence[Sliding], dtype: tw.DataType
) -> tw.Tensor:
    """The transpose of `depthwise`, for filters [C, outputs / C, *window]. A window's count is the result's length.

    The results that have one remainder of each stride meet the same taps, so each such *phase* is a stencil.
    """
    (channels, multiplier), spread = filters.shape[:2], (None,) * len(windows)
    counts = [tw.ceil_div(w.count, w.stride) for w in windows]
    # At stop m of phase r, a tap meets pixel m + (r + padding - tap * dilation) / stride, if that is whole.
    leads = [max(0, ((w.size - 1) * w.dilation - w.padding) // w.stride) for w in windows]
    lasts = [count + (w.stride - 1 + w.padding) // w.stride for count, w in zip(counts, windows, strict=True)]
    margins = [
        (lead, tw.maximum(last - x.shape[w.axis], 0)) for lead, last, w in zip(leads, lasts, windows, strict=True)
    ]
    source = tw.expand_dims(tw.pad(x, [(0, 0), (0, 0), *margins]), 2)
    sides = [side for count, w in zip(counts, windows, strict=True) for side in (count, w.stride)]
    out = tw.empty((x.shape[0], channels * multiplier, *sides), dtype)
    for phase in itertools.product(*(range(w.stride) for w in windows)):
        terms = [] if bias is None else [bias.reshape(channels, multiplier)[(..., *spread)]]
        for place in itertools.product(*(range(w.size) for w in windows)):
            shifts = [
                divmod(r + w.padding - tap * w.dilation, w.stride)
                for r, tap, w in zip(phase, place, windows, strict=True)
            ]
            if not any(rest for _, rest in shifts):
                key = (slice(lead + by, lead + by + n) for (by, _), lead, n in zip(shifts, leads, counts, strict=True))
                terms.insert(0, wide(source[(..., *key)]) * wide(filters[(..., *place, *spread)]))
        total = to(functools.reduce(operator.add, terms), dtype) if terms else tw.zeros((), dtype)
        total = tw.broadcast_to(total, (x.shape[0], channels, multiplier, *counts)).reshape(*out.shape[:2], *counts)
        out[(..., *(part for r in phase for part in (slice(None), r)))] = total
    lengths = (count * w.stride for count, w in zip(counts, windows, strict=True))
    return out.reshape(x.shape[0], channels * multiplier, *lengths)[(..., *(slice(w.count) for w in windows))]
