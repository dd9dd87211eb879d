"""The functions behind the operators of Tensor and SymbolicFloat.

Those functions are written in terms of Tensor, so Tensor cannot import them. They enter this table as they are defined.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

PROVIDED: dict[str, Callable[..., Any]] = {}


def provide(function: _Function, name: str | None = None) -> _Function:
    """Enter `function` under its array API name."""
    PROVIDED[name or function.__name__] = function
    return function
