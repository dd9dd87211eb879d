"""What to write in place of a habit from NumPy or PyTorch."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from tilefwk.errors import DTypeError
from tilefwk.frontend.methods import PROVIDED

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_OTHER_NAMES = {
    "tw.concat([a, b], axis=0)": ("cat", "concatenate", "hstack", "vstack"),
    "x.T, x.mT or tw.permute_dims(x, axes)": ("permute", "swapaxes", "t", "transpose"),
    "x.reshape(shape)": ("flatten", "ravel", "view"),
    "x[None] or tw.expand_dims(x, axis)": ("unsqueeze",),
    "tw.broadcast_to(x, shape)": ("expand",),
    "x.astype(tw.float32), or another dtype": ("bfloat16", "bool", "cast", "float", "half", "int", "long", "type"),
    "x.copy()": ("clone", "contiguous"),
    "x.ndim": ("dim",),
    "a @ b": ("bmm", "dot", "mm"),
    "tw.clip(x, low, high)": ("clamp",),
    "tw.maximum(x, 0)": ("relu",),
    "tw.cumulative_sum(x, axis=0)": ("cumsum",),
    "tw.take(x, indices, axis=0) or tw.take_along_axis": ("gather", "index_select"),
    "tw.where(mask, value, x)": ("masked_fill",),
    "tw.asarray(values)": ("array", "tensor"),
    "tw.loop": ("range",),
    "tw.float32, since Ascend has no float64": ("double",),
    "tw.cumulative_prod(x, axis=0)": ("cumprod",),
    "tw.cumulative_max(x, axis=0)": ("cummax",),
    "tw.cumulative_min(x, axis=0)": ("cummin",),
    "tw.unique_values(x)": ("unique",),
    "tw.random_uniform(seed, shape) or tw.random_normal": ("rand", "randn", "random"),
    "tw.nn.{}": ("attention", "gelu", "layer_norm", "linear", "log_softmax", "rms_norm", "silu", "softmax"),
}
_INSTEAD = {name: spelling.format(name) for spelling, names in _OTHER_NAMES.items() for name in names}

_KEYWORDS = {"dim": "axis", "dims": "axis", "keepdim": "keepdims"}

# Python raises these at the author's line, before any code of ours could.
_NOTES = {
    r"must be Tensor, not Tensor": "torch cannot work on a tw.Tensor; use tw ops, or import a model with tw.from_torch",
    r"'SymbolicScalar' object is not callable": "x.size is the number of elements; for one axis, write x.shape[axis]",
}


def no_attribute(owner: str, name: str) -> AttributeError:
    """The error for a name that `owner`, the package or a tensor, lacks."""
    instead = _INSTEAD.get(name) or (f"tw.{name}(x, ...)" if name in PROVIDED and owner != "tilefwk" else None)
    return AttributeError(f"{owner} has no attribute {name!r}" + (f"; write {instead}" if instead else ""))


def along_axis(op: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """For an op that takes `axis`: PyTorch's keywords are refused with ours."""

    @functools.wraps(op)
    def checked(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if not _KEYWORDS.keys().isdisjoint(kwargs):
            changes = " and ".join(f"{_KEYWORDS[name]}= for {name}=" for name in kwargs if name in _KEYWORDS)
            raise DTypeError(f"{op.__name__} follows the array API: write {changes}")
        return op(*args, **kwargs)

    return checked


def note_for(error: BaseException) -> str | None:
    if not isinstance(error, TypeError):
        return None
    return next((note for pattern, note in _NOTES.items() if re.search(pattern, str(error))), None)
