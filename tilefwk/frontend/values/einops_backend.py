"""Lets `einops.rearrange` and its kin take a Tensor.

Only `einops.array_api` asks a tensor for its namespace. The usual functions look among the subclasses of a class of
theirs, so one is defined when a Tensor is first made with einops loaded. Nothing here loads it.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

HOST = "einops._backends"


@cache
def register(tensor_type: type) -> type:
    """The subclass. The cache keeps it alive, since its base refers to it only weakly."""
    base: Any = sys.modules[HOST].AbstractBackend

    class EinopsBackend(base):  # type: ignore[misc]
        framework_name = "tilefwk"

        def __init__(self) -> None:
            self.xp = xp = sys.modules["tilefwk"]
            self.from_numpy, self.arange, self.transpose = xp.asarray, xp.arange, xp.permute_dims
            self.stack_on_zeroth_dimension, self.concat, self.add_axis = xp.stack, xp.concat, xp.expand_dims
            self.tile, self.einsum = xp.tile, xp.einsum

        def is_appropriate_type(self, x: object) -> bool:
            return isinstance(x, tensor_type)

        def is_float_type(self, x: Any) -> Any:
            return x.dtype.is_float

        def to_numpy(self, x: Any) -> Any:
            return x.numpy()

        def reduce(self, x: Any, operation: str, axes: tuple[int, ...]) -> Any:
            return getattr(self.xp, operation)(x, axis=axes)

        def add_axes(self, x: Any, n_axes: int, pos2len: dict[int, Any]) -> Any:
            """A broadcast, where einops would copy."""
            spread = self.xp.expand_dims(x, tuple(pos2len))
            return self.xp.broadcast_to(spread, [pos2len.get(axis, size) for axis, size in enumerate(spread.shape)])

    return EinopsBackend
