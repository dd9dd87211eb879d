"""Convolution, in any number of dimensions. It lays the taps side by side, and is then one matmul."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import tilefwk as tw
from tilefwk.frozen import frozen
from tilefwk.importers.aten.layers import multiply
from tilefwk.importers.aten.rule import Operands, along, replaced, rules
from tilefwk.nn.common import TensorLike, to, wide

Sizes = Sequence[int]


@frozen
class _Sliding:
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
) -> list[_Sliding]:
    rank, windows = len(sizes), []
    settings = (_each(values, rank) for values in (stride or sizes, padding, dilation))
    for axis, size, step, pad, gap in zip(range(-rank - 1, -1), sizes, *settings, strict=True):
        room = x.shape[axis] + 2 * pad - (size - 1) * gap - 1
        count = room // step + 1
        if ceil:  # A last, partial window counts if it starts before the padding does.
            count = tw.minimum(tw.ceil_div(room, step) + 1, tw.ceil_div(x.shape[axis] + pad, step))
        windows.append(_Sliding(axis, size, step, pad, gap, count))
    return windows


def _padded(x: tw.Tensor, windows: Sequence[_Sliding], value: Any) -> tw.Tensor:
    widths = [(w.padding, tw.maximum(w.reach - w.padding - x.shape[w.axis], 0)) for w in windows]
    if all(isinstance(width, int) and width == 0 for pair in widths for width in pair):
        return x
    return tw.pad(x, [*[(0, 0)] * (x.ndim - len(windows) - 1), *widths, (0, 0)], constant_values=value)


def _all_taps(padded: tw.Tensor, windows: Sequence[_Sliding]) -> list[tw.Tensor]:
    """In row-major order of the window."""
    taps = [padded]
    for window in windows:
        taps = [tap for wider in taps for tap in window.taps(wider)]
    return taps


def _convolve(
    image: tw.Tensor, weight: tw.Tensor, bias: TensorLike, stride: Any, padding: Any, dilation: Any, groups: int
) -> tw.Tensor:
    outputs, inputs, *sizes = weight.shape
    x = tw.moveaxis(image, -len(sizes) - 1, -1)
    windows = _windows(x, sizes, stride, padding, dilation)
    filters = tw.moveaxis(weight, 1, -1).reshape(outputs, math.prod(sizes) * inputs)
    if inputs == 1 and outputs == groups:  # Depthwise: the cube would have nothing to sum over.
        taps = _all_taps(_padded(x, windows, 0), windows)
        out = functools.reduce(operator.add, (wide(tap) * wide(f) for tap, f in zip(taps, filters.T, strict=True)))
    else:
        patches = _padded(to(x, weight.dtype), windows, 0)
        for window in reversed(windows):
            taps = window.taps(patches)
            patches = tw.concat(taps, -1) if len(taps) > 1 else taps[0]
        out = multiply(patches, filters.mT) if groups == 1 else _multiply_groups(patches, filters, groups, inputs)
    return tw.moveaxis(out if bias is None else out + wide(bias), -1, -len(sizes) - 1)


def _multiply_groups(patches: tw.Tensor, filters: tw.Tensor, groups: int, inputs: int) -> tw.Tensor:
    places, (outputs, depth) = patches.shape[:-1], filters.shape
    apart = tw.moveaxis(patches.reshape(places.numel(), depth // inputs, groups, inputs), 2, 0)
    out = multiply(apart.reshape(groups, places.numel(), depth), filters.reshape(groups, outputs // groups, depth).mT)
    return tw.moveaxis(out, 0, 1).reshape((*places, outputs))


def _convolve_transposed(
    x: tw.Tensor, weight: tw.Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, extra: Any, groups: int
) -> tw.Tensor:
    """A plain convolution, by the mirrored filter, of the input with zeros between and around its elements."""
    inputs, outputs, *sizes = weight.shape
    rank = len(sizes)
    shape, places, kept = [], [], []
    settings = (_each(values, rank) for values in (stride, padding, dilation, extra))
    for n, size, step, pad, gap, more in zip(x.shape[-rank:], sizes, *settings, strict=True):
        margin, span = (size - 1) * gap, (n - 1) * step + 1
        shape.append(span + 2 * margin + more)
        places.append(slice(margin, margin + span, step))
        kept.append(slice(pad, shape[-1] - pad))
    spread = replaced(tw.zeros((*x.shape[:-rank], *shape), x.dtype), (..., *places), x)[(..., *kept)]
    grouped = tw.flip(weight, axis=range(2, rank + 2)).reshape(groups, inputs // groups, outputs, *sizes)
    mirrored = tw.moveaxis(grouped, 2, 1).reshape(groups * outputs, inputs // groups, *sizes)
    return _convolve(spread, mirrored, bias, 1, 0, dilation, groups)


def _convolution(
    x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, transposed: bool, extra: Any, groups: int
) -> tw.Tensor:
    if transposed:
        return _convolve_transposed(x, weight, bias, stride, padding, dilation, extra, groups)
    return _convolve(x, weight, bias, stride, padding, dilation, groups)


def _conv(x: Any, weight: Any, bias: Any = None, stride: Any = 1, pad: Any = 0, gap: Any = 1, groups: int = 1) -> Any:
    return _convolve(x, weight, bias, stride, pad, gap, groups)


RULES = rules(Operands.AS_GIVEN, {"convolution": _convolution, "conv1d.default conv2d.default conv3d.default": _conv})
