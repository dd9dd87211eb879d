"""Reading an image between its pixels: at the points of a grid, and through a filter that prevents aliasing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tilefwk as tw
from tilefwk.importers.aten.rule import Operands, rules
from tilefwk.nn.common import to, wide

_NEAREST, _BORDER, _REFLECTION = 1, 1, 2  # torch's numbers for a mode, and for two kinds of padding.


def _coordinates(grid: tw.Tensor, size: Any, padding: int, align_corners: bool) -> Any:
    """From -1 and 1 at the edges, to pixels."""
    x = (grid + 1) / 2 * (size - 1) if align_corners else ((grid + 1) * size - 1) / 2
    if padding == _REFLECTION:
        low, span = (0, tw.maximum(size - 1, 1)) if align_corners else (-0.5, size)
        x = abs(x - low - 2 * span * tw.round((x - low) / (2 * span))) + low
    return tw.clip(x, 0, size - 1) if padding in (_BORDER, _REFLECTION) else x


def _grid_sampler(image: tw.Tensor, grid: tw.Tensor, mode: int, padding: int, align_corners: bool) -> tw.Tensor:
    """A point's coordinates come last axis first. Each corner around it is gathered as one row of all the channels."""
    batch, channels, *sizes = image.shape
    points = wide(grid).reshape(batch, grid.shape[1:-1].numel(), len(sizes))
    corners = tw.arange(1 if mode == _NEAREST else 1 << len(sizes))[:, None, None]
    rows: Any = tw.arange(batch)[:, None]
    shares: Any = 1.0
    is_inside: Any = True
    for axis, size in enumerate(sizes):
        x = _coordinates(points[..., -1 - axis], size, padding, align_corners)
        place = (tw.round(x) if mode == _NEAREST else tw.floor(x)) + ((corners >> axis) & 1)
        shares = shares * (tw.ones_like(place) if mode == _NEAREST else 1 - abs(x - place))
        is_inside = is_inside & (place >= 0) & (place < size)
        rows = rows * size + tw.clip(to(place, tw.int32), 0, size - 1)
    pixels = tw.moveaxis(image, 1, -1).reshape(tw.Shape((batch, *sizes)).numel(), channels)
    total: Any = sum(
        tw.where(is_inside[at, ..., None], wide(tw.take(pixels, rows[at], 0)) * shares[at, ..., None], 0)
        for at in range(corners.shape[0])
    )
    return tw.moveaxis(total.reshape((*grid.shape[:-1], channels)), -1, 1)


def _triangle(distance: tw.Tensor) -> Any:
    return tw.maximum(1 - distance, 0)


def _cubic(distance: tw.Tensor) -> Any:
    """Keys' kernel with a = -1/2, as in Pillow."""
    outer = tw.where(distance < 2, ((2.5 - 0.5 * distance) * distance - 4) * distance + 2, 0)
    return tw.where(distance < 1, (1.5 * distance - 2.5) * distance * distance + 1, outer)


def _antialiased(
    kernel: Callable[[tw.Tensor], Any], reach: int, x: Any, sizes: Sequence[Any], align_corners: bool, *factors: Any
) -> Any:
    """When an axis shrinks, the kernel widens by as much."""
    if not x.dtype.is_float:
        raise tw.UnsupportedError(f"interpolate blends floats, not {x.dtype}; convert with x.float()")
    for axis, new, factor in reversed(list(zip((2, 3), sizes, (*factors, None, None), strict=False))):
        if not (isinstance(old := x.shape[axis], int) and isinstance(new, int)):
            raise tw.UnsupportedError("the width of the filter must be a constant; make height and width static")
        if new == old:
            continue
        scale = ((old - 1) / (new - 1) if new > 1 else 0) if align_corners else 1 / factor if factor else old / new
        stretch = max(scale, 1)
        centres = (tw.arange(new, dtype=tw.float32)[:, None] + 0.5) * scale
        first, end = (to(centres + side * reach * stretch + 0.5, tw.int32) for side in (-1, 1))
        places = tw.maximum(first, 0) + tw.arange(2 * math.ceil(reach * stretch) + 1)
        is_read = places < tw.minimum(end, old)
        weights = tw.where(is_read, kernel(abs(places - centres + 0.5) / stretch), 0)
        totals = tw.sum(weights, 1, keepdims=True)
        rows = wide(tw.take(tw.moveaxis(x, axis, 0), tw.minimum(places, old - 1), 0))
        terms = rows * (weights / tw.where(totals == 0, 1, totals))[..., None, None, None]
        x = tw.moveaxis(tw.sum(tw.where(is_read[..., None, None, None], terms, 0), 1), 0, axis)
    return x


RULES = rules(
    Operands.AS_GIVEN,
    {
        "grid_sampler_3d": _grid_sampler,
        "_upsample_bilinear2d_aa.default": partial(_antialiased, _triangle, 1),
        "_upsample_bicubic2d_aa.default": partial(_antialiased, _cubic, 2),
    },
)
