"""Resizing an image, an axis at a time: each new element is a weighted sum of a few old ones.

Where the sizes are in a small ratio the weights repeat, and the whole is a stencil for each place in the period.
Otherwise the old elements are gathered.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import tilefwk as tw
from tilefwk.nn.common import TensorLike, floats, is_static, to, wide
from tilefwk.nn.windows.pooling import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d
from tilefwk.nn.windows.sliding import along, is_zero, on_axis, per_axis

_NEAREST = {"nearest": 0.0, "nearest-exact": 0.5}  # Where in a new element its old one is looked for.
_BLENDED = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2}  # The axes that each takes.
_LONGEST_PERIOD = 8
_MOST_PHASES = 16  # In one stage.


class _Axis(NamedTuple):
    axis: int
    old: Any
    new: Any
    factor: float | None  # It places the new elements, if there is one. Otherwise the ratio of the sizes does.


def interpolate(
    input: TensorLike,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> tw.Tensor:
    """Resize the axes after the batch and the channels, to `size` or by `scale_factor`."""
    x = tw.asarray(input) if mode in _NEAREST else floats(input)
    rank = x.ndim - 2
    if mode not in (modes := (*_NEAREST, *_BLENDED, "area")):
        raise tw.UnsupportedError(f"there is no mode {mode!r}; choose one of {', '.join(modes)}")
    if not 1 <= rank <= 3 or _BLENDED.get(mode, rank) != rank:
        more = _BLENDED.get(mode, "1 to 3")
        raise tw.ShapeError(f"{mode} takes a batch, channels and {more} more axes, not the shape {list(x.shape)}")
    if (size is None) == (scale_factor is None):
        raise tw.ShapeError("interpolate takes either size or scale_factor; give just one")
    if antialias or (align_corners is not None and mode not in _BLENDED):
        raise tw.UnsupportedError(f"{mode} has no {'antialias' if antialias else 'align_corners'} here; leave it out")
    factors = per_axis("scale_factor", scale_factor, rank)
    sizes = [*map(_scaled, x.shape[2:], factors)] if size is None else per_axis("size", size, rank)
    if mode == "area":
        pooled: tw.Tensor = (adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d)[rank - 1](x, sizes)
        return pooled
    return resize(x, sizes, [None] * rank if recompute_scale_factor else factors, mode, bool(align_corners))


def _scaled(size: Any, factor: float) -> Any:
    top, bottom = float(factor).as_integer_ratio()
    return size * top // bottom if bottom <= _LONGEST_PERIOD else math.floor(size * factor)


def resize(x: tw.Tensor, sizes: Sequence[Any], factors: Sequence[Any], mode: str, align_corners: bool) -> tw.Tensor:
    axes = [
        _Axis(axis, x.shape[axis], *pair) for axis, *pair in zip(range(-len(sizes), 0), sizes, factors, strict=True)
    ]
    for each in axes:
        if each.old < 1 or each.new < 1:
            raise tw.ShapeError(f"cannot resize an axis of {each.old} to {each.new}; both must be at least 1")
    axes = [each for each in axes if not _stays(each, mode)]
    periods = {each.axis: period for each in axes if not align_corners and (period := _period(each, mode))}
    # Gathering is dearest along the last axis, so that goes where there are fewest rows.
    order = sorted(axes, key=lambda each: -abs(each.axis) if _shrinks(each) else abs(each.axis))
    result = x
    for each in order:
        if each.axis not in periods:
            result = _gathered(result, each, mode, align_corners)
    phases = [_phases(each, periods[each.axis], mode) for each in axes if each.axis in periods]
    if math.prod(len(each.weights) for each in phases) > _MOST_PHASES:
        for inner in reversed(phases[1:]):
            result = _repeating(result, [inner], x.dtype if mode in _NEAREST else tw.float32)
        phases = phases[:1]
    return _repeating(result, phases, x.dtype) if phases else tw.astype(result, x.dtype)


def _stays(each: _Axis, mode: str) -> bool:
    """Linear resizing ignores the factor of an axis that stays as long as it was."""
    return is_zero(each.new - each.old) and (each.factor in (None, 0, 1) or mode.endswith("linear"))


def _shrinks(each: _Axis) -> bool:
    return is_zero(tw.maximum(each.new - each.old, 0))


def _weights(share: Any, mode: str) -> dict[int, Any]:
    """For a point that is `share` of the way to the next element, by the distance from the one before it."""
    if mode != "bicubic":
        return {0: 1 - share, 1: share}
    a = -0.75  # Keys' kernel, with PyTorch's slope.

    def near(d: Any) -> Any:
        return ((a + 2) * d - (a + 3)) * d * d + 1

    def far(d: Any) -> Any:
        return ((a * d - 5 * a) * d + 8 * a) * d - 4 * a

    return {-1: far(share + 1), 0: near(share), 1: near(1 - share), 2: far(2 - share)}


def _gathered(x: tw.Tensor, each: _Axis, mode: str, align_corners: bool) -> tw.Tensor:
    """Places are worked out in float32, as PyTorch does."""
    axis, old, new, factor = each
    places = wide(tw.arange(new))
    if align_corners:
        sources = places * _quotient(old - 1, tw.maximum(new - 1, 1))
    else:
        ratio = 1 / factor if factor else _quotient(old, new)
        if mode in _NEAREST:
            return tw.take(x, tw.minimum(to((places + _NEAREST[mode]) * ratio, tw.int32), old - 1), axis=axis)
        sources = (places + 0.5) * ratio - 0.5
    if mode != "bicubic":
        sources = tw.where(tw.asarray(old == new), places, tw.maximum(sources, 0))
    before = tw.minimum(tw.floor(sources), old - 1)
    terms = (
        wide(tw.take(x, tw.clip(to(before, tw.int32) + distance, 0, old - 1), axis=axis)) * on_axis(weight, axis)
        for distance, weight in _weights(tw.minimum(sources - before, 1), mode).items()
    )
    return functools.reduce(operator.add, terms)


def _quotient(a: Any, b: Any) -> tw.Tensor:
    result: tw.Tensor = tw.full((), a, tw.float32) / tw.full((), b, tw.float32)
    return result


class _Phases(NamedTuple):
    """`count` periods along an axis, each `stride` old elements after the last."""

    axis: int
    count: Any
    stride: int
    weights: list[dict[int, float]]  # For each new element of a period, by the distance from the period's start.


def _period(each: _Axis, mode: str) -> Fraction | None:
    """The new elements for each old one, if the axis is a whole number of short periods."""
    sides = range(1, _LONGEST_PERIOD + 1)
    for period in (Fraction(new, old) for new in sides for old in sides if math.gcd(new, old) == 1):
        new, old = period.as_integer_ratio()
        if each.factor == float(period) if each.factor else is_zero(each.new * old - each.old * new):
            # Rounding in float32 may choose another neighbour than the exact ratio does.
            is_exact = mode not in _NEAREST or old == 1 or new.bit_count() == 1
            may_stay = old < new < 2 * old and not is_static(each.old)
            return period if is_exact and is_zero(each.new % new) and not may_stay else None
    return None


def _phases(each: _Axis, period: Fraction, mode: str) -> _Phases:
    def weights(phase: int) -> dict[int, float]:
        if mode in _NEAREST:
            return {math.floor((phase + Fraction(_NEAREST[mode])) / period): 1}
        before, share = divmod((phase + Fraction(1, 2)) / period - Fraction(1, 2), 1)
        return {before + distance: weight for distance, weight in _weights(float(share), mode).items() if weight}

    new, old = period.as_integer_ratio()
    return _Phases(each.axis, each.new // new, old, [weights(phase) for phase in range(new)])


def _repeating(x: tw.Tensor, phases: Sequence[_Phases], dtype: tw.DataType) -> tw.Tensor:
    margins, shape, by_axis = dict[int, tuple[Any, Any]](), list[Any](), {each.axis: each for each in phases}
    for axis, count, stride, weights in phases:
        distances = [distance for each in weights for distance in each]
        reach = (count - 1) * stride + max(distances) + 1
        margins[axis] = max(0, -min(distances)), tw.maximum(reach - x.shape[axis], 0)
    for axis in range(-x.ndim, 0):
        shape += (each.count, len(each.weights)) if (each := by_axis.get(axis)) else (x.shape[axis],)
    out, sizes = tw.empty(shape, dtype), [*x.shape]
    if not all(is_zero(width) for pair in margins.values() for width in pair):
        x = tw.pad(x, [margins.get(axis, (0, 0)) for axis in range(-x.ndim, 0)], mode="edge")
    for chosen, values in _blends({(): x}, phases, {axis: before for axis, (before, _) in margins.items()}):
        keys = ((slice(None), chosen[axis]) if axis in chosen else (slice(None),) for axis in range(-x.ndim, 0))
        out[tuple(part for key in keys for part in key)] = to(values, dtype)
    for each in phases:
        sizes[each.axis] = each.count * len(each.weights)
    return out.reshape(sizes)


_Taps = dict[tuple[int, ...], tw.Tensor]  # By their distances along the axes that are still to be blended.


def _blends(
    taps: _Taps, phases: Sequence[_Phases], margins: dict[int, int]
) -> Iterator[tuple[dict[int, int], tw.Tensor]]:
    """A phase for each axis, and the new elements there."""
    for axis, count, stride, weights in phases:
        starts = {distance: distance + margins[axis] for each in weights for distance in each}
        taps = {
            (*place, distance): along(tap, axis, slice(start, start + (count - 1) * stride + 1, stride))
            for place, tap in taps.items()
            for distance, start in starts.items()
        }
    return _blended(taps, phases)


def _blended(taps: _Taps, phases: Sequence[_Phases]) -> Iterator[tuple[dict[int, int], tw.Tensor]]:
    if not phases:
        yield {}, taps[()]
        return
    first, *rest = phases
    for phase, weights in enumerate(first.weights):
        places = dict.fromkeys(place[1:] for place in taps)
        sums = {place: _sum([(taps[distance, *place], w) for distance, w in weights.items()]) for place in places}
        yield from (({first.axis: phase} | chosen, values) for chosen, values in _blended(sums, rest))


def _sum(terms: Sequence[tuple[tw.Tensor, float]]) -> tw.Tensor:
    return terms[0][0] if len(terms) == 1 else functools.reduce(operator.add, (wide(x) * w for x, w in terms))
