"""The public ops, written over the graph's primitives. Names and meanings follow the Python array API standard."""

from typing import TYPE_CHECKING

from tilefwk.frontend.methods import provide
from tilefwk.frontend.ops import (
    choosing,
    creation,
    elementwise,
    gathering,
    joining,
    linalg,
    reductions,
    searching,
    sorting,
)
from tilefwk.frontend.ops.choosing import *  # noqa: F403
from tilefwk.frontend.ops.creation import *  # noqa: F403
from tilefwk.frontend.ops.creation import random
from tilefwk.frontend.ops.creation.random import *  # noqa: F403
from tilefwk.frontend.ops.elementwise import *  # noqa: F403
from tilefwk.frontend.ops.gathering import *  # noqa: F403
from tilefwk.frontend.ops.joining import *  # noqa: F403
from tilefwk.frontend.ops.linalg import *  # noqa: F403
from tilefwk.frontend.ops.reductions import *  # noqa: F403
from tilefwk.frontend.ops.searching import *  # noqa: F403
from tilefwk.frontend.ops.sorting import *  # noqa: F403

if not TYPE_CHECKING:  # A type checker follows the imports above by itself, but only if it sees no `__all__`.
    __all__ = []
    for _module in (
        elementwise,
        choosing,
        creation,
        reductions,
        joining,
        gathering,
        sorting,
        searching,
        linalg,
        random,
    ):
        for _name in _module.__all__:
            provide(getattr(_module, _name), _name)
            __all__ += [_name]
