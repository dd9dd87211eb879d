"""Check a program in any of the three IRs."""

from __future__ import annotations

from tilefwk.ir.graph import Graph
from tilefwk.ir.graph.verifier import verify_graph
from tilefwk.ir.schedule import Schedule
from tilefwk.ir.schedule.verifier import verify_schedule
from tilefwk.ir.tile import TileProgram
from tilefwk.ir.tile.verifier import verify_tiles


def verify(program: Graph | Schedule | TileProgram) -> None:
    """Raise at the first broken rule, naming it."""
    if isinstance(program, Graph):
        verify_graph(program)
    elif isinstance(program, Schedule):
        verify_schedule(program)
    else:
        verify_tiles(program)
