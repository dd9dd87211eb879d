"""Explicit tiles: a kernel written as instructions on tiles, for which the compiler adds tails, addresses and flags.

Every name in the instruction table is a function here, such as `tiles.load` or `tiles.matmul_acc`.
See docs/guides/explicit-tiles.md.
"""

from __future__ import annotations

import keyword
from collections.abc import Callable
from typing import Any

from tilefwk.target import ARCHITECTURES
from tilefwk.tiles.control import grid, lag, vector_core
from tilefwk.tiles.handles import empty
from tilefwk.tiles.instructions import instruction_function
from tilefwk.tiles.kernels import kernel

__all__ = ["empty", "grid", "kernel", "lag", "vector_core"]


def _instruction_names() -> dict[str, str]:
    """By their spelling in Python, in which `and` is `and_`."""
    names = (record.name for arch in ARCHITECTURES.values() for record in arch.instructions)
    return {name + "_" * keyword.iskeyword(name): name for name in names}


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("_") or name not in (names := _instruction_names()):
        raise AttributeError(f"tilefwk.tiles has no function or instruction {name!r}; dir(tiles) lists them", name=name)
    return globals().setdefault(name, instruction_function(names[name]))  # type: ignore[no-any-return]


def __dir__() -> list[str]:
    return [*__all__, *_instruction_names()]
