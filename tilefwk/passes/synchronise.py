"""The barriers that on-chip byte ranges need within a pipe, on every path.

A pipe starts its instructions in order but may overlap them, so a dependence within one needs a barrier. Dependences
between pipes already have the flags of their ring.

    exp b, a                 exp b, a
    add c, b, b       =>     pipe_barrier V
                             add c, b, b
"""

from __future__ import annotations

from dataclasses import replace

from tilefwk.ir.tile import Assign, Body, If, Instruction, Kernel, PipeBarrier, Statement, Tile, map_bodies, map_parts
from tilefwk.passes.dataflow import flow
from tilefwk.passes.effects import Effect, effects_of
from tilefwk.symbolic import ceil_div, less
from tilefwk.target import FRACTAL_ROWS, Pipe

_SELF_ORDERING_FRACTALS = 10  # From this size up, a matmul has written its first fractal before the next one reads it.


def synchronise(kernel: Kernel) -> Kernel:
    # A ring of one copy has no further use for its turn.
    idle_turns = {slot.phase for slot in kernel.slots if len(slot.addresses) == 1} - {0}
    slots = {slot.name: slot for slot in kernel.slots}
    barriers: dict[int, Pipe] = {}

    def clash(a: Effect, b: Effect) -> bool:
        if a.pipe is not b.pipe or not (a.writes or b.writes):
            return False
        first, second = slots[a.slot], slots[b.slot]
        if first.phase != 0 or second.phase != 0 or first.space is not second.space:
            return first is second  # The slots of a ring that share bytes are never in one transaction.
        return (
            first.addresses[0] < second.addresses[0] + second.size
            and second.addresses[0] < first.addresses[0] + first.size
        )

    def visit(statement: Statement, running: frozenset[Effect]) -> frozenset[Effect]:
        if isinstance(statement, Assign):  # A ring's turn ends: its flags order whatever next uses this copy.
            return frozenset(effect for effect in running if slots[effect.slot].phase != statement.variable)
        if not isinstance(statement, Instruction):
            return running
        effects = effects_of(statement)
        barriers.pop(id(statement), None)
        if any(clash(earlier, effect) for effect in effects for earlier in running):
            pipe = barriers[id(statement)] = effects[0].pipe
            running = frozenset(effect for effect in running if effect.pipe is not pipe)
        return running.union(effects)

    def rewrite(block: Body) -> Body:
        statements: list[Statement] = []
        for statement in block:
            if isinstance(statement, Instruction) and id(statement) in barriers:
                statements += _barrier(barriers[id(statement)], statement)
            if not (isinstance(statement, Assign) and statement.variable in idle_turns):
                statements.append(map_bodies(statement, rewrite))
        return tuple(statements)

    for body in kernel.parts.values():
        flow(body, visit)
    final_slots = tuple(replace(slot, phase=0) if slot.phase in idle_turns else slot for slot in kernel.slots)
    return replace(map_parts(kernel, rewrite), slots=final_slots)


def _barrier(pipe: Pipe, instruction: Instruction) -> Body:
    barrier = PipeBarrier(pipe, instruction.location)
    if pipe is not Pipe.M:
        return (barrier,)
    accumulator = instruction.operands[0]
    assert isinstance(accumulator, Tile)
    rows, cols = (ceil_div(extent, FRACTAL_ROWS) for extent in accumulator.valid)
    is_small = less(rows * cols, _SELF_ORDERING_FRACTALS)
    return (barrier,) * is_small if isinstance(is_small, int) else (If(is_small, (barrier,), (), instruction.location),)
