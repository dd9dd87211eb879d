"""How flag ids are shared out.

A flag is one bit, so setting it again before its wait has run can hang the core. Every flag here is therefore one half
of a round trip between two pipes: the next set comes after a wait that follows the last set's wait.
"""

from __future__ import annotations

from tilefwk.ir.tile import SetFlag, Sync, WaitFlag
from tilefwk.target import Pipe

RENDEZVOUS_ID = 0
FIRST_RING_ID = 1


def rendezvous(a: Pipe, b: Pipe) -> list[Sync]:
    """Later work on either pipe follows earlier work on both. Safe anywhere, since it always goes round one way."""
    first, second = sorted((a, b), key=str)
    return [
        kind(source, target, RENDEZVOUS_ID)
        for source, target in ((first, second), (second, first))
        for kind in (SetFlag, WaitFlag)
    ]
