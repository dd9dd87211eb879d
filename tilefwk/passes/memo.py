"""Work that is done once for each IR node.

The planner learns whether tiles fit by running the later passes on trial. When those passes run in earnest, on the task
that it chose, they find their results already there.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

Node = TypeVar("Node")
Setting = TypeVar("Setting")
Result = TypeVar("Result")


def once_per_node(function: Callable[[Node, Setting], Result]) -> Callable[[Node, Setting], Result]:
    """The result is kept on the node, as `cached_property` keeps its own: no hashing, and it dies with the node."""
    key = f"_{function.__name__}"

    @wraps(function)
    def remembering(node: Node, setting: Setting) -> Result:
        kept: tuple[Setting, Result] | None = vars(node).get(key)
        if kept is None or kept[0] is not setting:
            kept = vars(node)[key] = setting, function(node, setting)
        return kept[1]

    return remembering
