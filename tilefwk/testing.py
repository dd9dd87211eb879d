"""Comparing a kernel's result with a reference."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilefwk.dtypes import Array
from tilefwk.frontend.values.foreign import host_array, is_torch
from tilefwk.frontend.values.tensor import Tensor

__all__ = ["assert_close"]

# (rtol, atol), as torch.testing has them: a unit or two in the last place of a 16-bit float, and ten of a float32.
_TOLERANCES = {"float16": (1e-3, 1e-5), "bfloat16": (1.6e-2, 1e-5), "float32": (1.3e-6, 1e-5), "float64": (1e-7, 1e-7)}


def _as_array(x: Any) -> Array:
    if is_torch(x) and x.dtype.itemsize == 8:  # A reference may be float64, which no kernel takes.
        return np.asarray(x.detach())
    array = None if isinstance(x, Tensor) else host_array(x)
    return np.asarray(x) if array is None else array


def _as_float64(array: Array) -> Array:
    with np.errstate(invalid="ignore"):  # Widening a signalling NaN raises a flag.
        return array.astype(np.float64)


def assert_close(actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None) -> None:
    """Raise AssertionError unless the shapes are equal and |actual - expected| <= atol + rtol * |expected|.

    Either may be a Tensor, an array of any library, a list or a number. The default tolerances are those of `actual`'s
    dtype, so `expected` may be more precise; integers and bools must be equal. NaN matches only NaN, and an infinity
    only itself.
    """
    __tracebackhide__ = True
    got, wanted = _as_array(actual), _as_array(expected)
    if got.shape != wanted.shape:
        raise AssertionError(f"the shape is {list(got.shape)}, but {list(wanted.shape)} was expected")
    default_rtol, default_atol = _TOLERANCES.get(got.dtype.name, (0.0, 0.0))
    rtol, atol = default_rtol if rtol is None else rtol, default_atol if atol is None else atol
    a, b = _as_float64(got), _as_float64(wanted)
    with np.errstate(all="ignore"):
        gap, allowed = np.abs(a - b), atol + rtol * np.abs(b)
        if got.dtype.kind in "biu" and wanted.dtype.kind in "biu":  # float64 cannot tell large integers apart.
            gap = _as_float64(np.asarray(np.abs(got.astype(object) - wanted.astype(object))))
        is_finite = np.isfinite(a) & np.isfinite(b)
        wrong = ~np.where(is_finite, gap <= allowed, (a == b) | (np.isnan(a) & np.isnan(b)))
        if not wrong.any():
            return
        excess = np.where(is_finite, gap / np.maximum(allowed, 1e-100), np.inf)
    worst = np.unravel_index(np.argmax(np.where(wrong, excess, -1)), got.shape)
    margin = f": off by {gap[worst]:.3g}, where {allowed[worst]:.3g} is allowed" if is_finite[worst] else ""
    raise AssertionError(
        f"{wrong.sum()} of {wrong.size} {got.dtype.name} elements differ (rtol={rtol:g}, atol={atol:g}). "
        f"The worst is at {list(map(int, worst))}, {got[worst]} for an expected {wanted[worst]}{margin}"
    )
