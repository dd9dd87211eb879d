"""Branches and loops over functions, for the importers. They are here because `jit` rewrites the Python of `nn`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

Block: TypeAlias = Callable[..., Sequence[Any]]


def cond(condition: Any, then: Block, otherwise: Block, operands: Sequence[Any]) -> Sequence[Any]:
    return then(*operands) if condition else otherwise(*operands)


def while_loop(test: Block, body: Block, carried: Sequence[Any], others: Sequence[Any]) -> Sequence[Any]:
    state = tuple(carried)
    while test(*state, *others)[0]:
        state = tuple(body(*state, *others))
    return state
