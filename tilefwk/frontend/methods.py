"""The functions behind the operators of Tensor and SymbolicFloat.

Those functions are written in terms of Tensor, so Tensor cannot import them. They enter this table as they are defined.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

PROVIDED: dict[str, Callable[..., Any]] = {}

_NUMPY_NAMES = {
    "absolute": "abs",
    "invert": "bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "power": "pow",
    "right_shift": "bitwise_right_shift",
    "rint": "round",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
# Outside a kernel, programs count on getting NumPy's own arrays from these.
GIVE_ARRAYS = frozenset(name for name in _NUMPY_NAMES if name.startswith("arc") or name.endswith("_shift"))


def op_for(ufunc: str) -> Callable[..., Any] | None:
    """The op that does what a NumPy ufunc does."""
    return PROVIDED.get(_NUMPY_NAMES.get(ufunc, ufunc))


def provide(function: _Function, name: str | None = None) -> _Function:
    """Enter `function` under its array API name."""
    PROVIDED[name or function.__name__] = function
    return function
