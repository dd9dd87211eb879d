"""Move a first trip's fill into the stage after it, where both count the same rows at run time.

    if first:                                   n2 = count
        n1 = count                              if n2 > 0:
        if n1 > 0:  fill t[:n1]         =>          if first:  fill t[:n2]
    n2 = count                                      add t[:n2], ...
    if n2 > 0:  add t[:n2], ...

Their tiles are then equal, so they can be one vector function.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile

from tilefwk.ir.tile import Assign, Body, If, Instruction, Statement, map_bodies, walk
from tilefwk.ir.tile.expressions import assignments_in
from tilefwk.ir.traversal import substitute_all
from tilefwk.symbolic import Symbol, bounds


def with_fills_sunk(body: Body, reads: Callable[[Statement], frozenset[Symbol]]) -> Body:
    """For all of one core's statements."""
    assignments = assignments_in(body)

    def block(statements: Body) -> Body:
        done: Body = ()
        for each in reversed([map_bodies(statement, block) for statement in statements]):
            done = (isinstance(each, If) and sunk(each, done)) or (each, *done)
        return done

    def are_twins(a: Assign, b: Assign) -> bool:
        """A variable that is set once, in a branch, has no readers outside it."""
        is_alike = a.value == b.value and bounds(a.variable) == bounds(b.variable)
        return is_alike and assignments[a.variable.name] == assignments[b.variable.name] == 1

    def sunk(branch: If, after: Body) -> Body | None:
        if branch.otherwise or not branch.then or not isinstance(own := branch.then[0], Assign):
            return None
        lets = [each for each in takewhile(lambda each: isinstance(each, Assign), after) if isinstance(each, Assign)]
        twin = next((each.variable for each in lets if are_twins(own, each)), None)
        changed, rest = {each.variable for each in lets}, after[len(lets) :]
        if twin is None or any(changed & reads(each) for each in walk((branch,))):
            return None
        match substitute_all(branch.then[1:], {own.variable: twin}), rest[:1]:
            case (If(condition, then, ()),), (If(otherwise=()) as stage,) if condition == stage.condition:
                inside = sunk(replace(branch, then=then), stage.then)
                return inside and (*lets, replace(stage, then=inside), *rest[1:])
            case fills, _ if fills and all(isinstance(each, Instruction) and each.name == "fill" for each in fills):
                return *lets, replace(branch, then=fills), *rest
        return None

    return block(body)
