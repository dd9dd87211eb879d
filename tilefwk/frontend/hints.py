"""What to write in place of a habit from NumPy or PyTorch."""

from __future__ import annotations

import re

from tilefwk.frontend.methods import PROVIDED

_OTHER_NAMES = {
    "tw.concat([a, b], axis=0)": ("cat", "concatenate", "hstack", "vstack"),
    "x.T, x.mT or tw.permute_dims(x, axes)": ("permute", "swapaxes", "t", "transpose"),
    "x.reshape(shape)": ("flatten", "ravel", "view"),
    "x[None] or tw.expand_dims(x, axis)": ("unsqueeze",),
    "tw.broadcast_to(x, shape)": ("expand",),
    "x.astype(tw.float32), or another dtype": ("bfloat16", "cast", "float", "half", "int", "long", "type"),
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
    "tw.bool_": ("bool",),
    "tw.float32, since Ascend has no float64": ("double", "float64"),
    "tw.nn.{}": ("attention", "gelu", "layer_norm", "linear", "log_softmax", "rms_norm", "silu", "softmax"),
}
_INSTEAD = {name: spelling.format(name) for spelling, names in _OTHER_NAMES.items() for name in names}

# Python raises these at the author's line, before any code of ours could.
_NOTES = {
    r"unexpected keyword argument 'dim'": "tilefwk follows the array API: write axis= for dim=",
    r"unexpected keyword argument 'keepdim'": "tilefwk follows the array API: write keepdims= for keepdim=",
    r"must be Tensor, not Tensor": "torch cannot work on a tw.Tensor; use tw ops, or import a model with tw.from_torch",
    r"'SymbolicScalar' object is not callable": "x.size is the number of elements; for one axis, write x.shape[axis]",
}


def no_attribute(owner: str, name: str) -> AttributeError:
    """The error for a name that `owner`, the package or a tensor, lacks."""
    instead = _INSTEAD.get(name) or (f"tw.{name}(x, ...)" if name in PROVIDED and owner != "tilefwk" else None)
    return AttributeError(f"{owner} has no attribute {name!r}" + (f"; write {instead}" if instead else ""))


def note_for(error: BaseException) -> str | None:
    if not isinstance(error, TypeError):
        return None
    return next((note for pattern, note in _NOTES.items() if re.search(pattern, str(error))), None)
