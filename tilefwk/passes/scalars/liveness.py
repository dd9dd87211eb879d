"""Remove the variables that nothing needs, and the loops and branches that held nothing else."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilefwk.ir.tile import Assign, Body, For, If, Read, Slot, Statement, walk
from tilefwk.ir.tile.expressions import variable_reader
from tilefwk.symbolic import Symbol, symbols_in


def without_dead_variables(body: Body, slots: Sequence[Slot]) -> tuple[Body, set[Symbol]]:
    """Also gives the variables that the body needs from outside."""
    variables_read, phases = variable_reader(slots), symbols_in(*(slot.phase for slot in slots))
    carried: dict[Symbol, set[Symbol]] = {}  # For each loop's index, what a trip is known to need of the trip before.

    def sweep(block: Body, live: set[Symbol]) -> Body:
        """`live` comes as what is needed after the block, and is left as what is needed before it."""
        kept = []
        for statement in reversed(block):
            if needed := visit(statement, live):
                live.update(variables_read(needed))
                kept.append(needed)
        return tuple(reversed(kept))

    def visit(statement: Statement, live: set[Symbol]) -> Statement | None:
        if isinstance(statement, Assign | Read):
            if statement.variable not in live and isinstance(statement, Assign):
                return None
            live.discard(statement.variable)
        elif isinstance(statement, If):
            then, otherwise = sweep(statement.then, live_in_then := set(live)), sweep(statement.otherwise, live)
            live.update(live_in_then)
            return replace(statement, then=then, otherwise=otherwise) if then or otherwise else None
        elif isinstance(statement, For):
            return loop(statement, live)
        return statement

    def loop(statement: For, live: set[Symbol]) -> For | None:
        assigned = {each.variable for each in walk(statement.body) if isinstance(each, Assign)}
        # A ring's phase is as good as certain to be needed, and assuming so saves a second sweep.
        known = carried.setdefault(statement.index, assigned & (phases | symbols_in(statement.condition)))
        while True:
            body = sweep(statement.body, before := live | known)
            if before & assigned <= live | known:
                break
            known.update(before & assigned)
        live.update(before - {statement.index})
        return replace(statement, body=body) if body else None

    return sweep(body, inputs := set[Symbol]()), inputs
