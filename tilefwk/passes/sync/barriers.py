"""The barriers that on-chip byte ranges need within a pipe, on every path.

A pipe starts its instructions in order but may overlap them, so a dependence within one needs a barrier. Dependences
between pipes already have the flags of their ring.

    exp b, a                 exp b, a
    add c, b, b       =>     pipe_barrier V
                             add c, b, b
"""

from __future__ import annotations

from dataclasses import replace

from tilefwk.ir.tile import Body, If, Instruction, Kernel, PipeBarrier, SetFlag, Statement, Tile, map_parts
from tilefwk.ir.tile.instructions import Effect, effects_of
from tilefwk.passes.sync.dataflow import Site, rewrite_by_flow
from tilefwk.symbolic import ceil_div, less
from tilefwk.target import FRACTAL_ROWS, Architecture, Pipe, Target


def synchronise(kernel: Kernel, target: Target) -> Kernel:
    """No later pass needs the rings, so slots come out as plain addresses."""
    arch, slots = target.arch, {slot.name: slot for slot in kernel.slots}
    releases = {slot.name: slot.ring.release for slot in kernel.slots if slot.ring}

    def clash(a: Effect, b: Effect) -> bool:
        if a.pipe is not b.pipe or not (a.writes or b.writes) or a.pipe in arch.in_order_pipes:
            return False
        first, second = slots[a.slot], slots[b.slot]
        if first is second and (first.copies == 0 or (a.in_parts and b.in_parts)):
            return False
        if first.ring or second.ring or first.space is not second.space:
            # The slots of a ring that share bytes are never in one transaction, and a flag says when a copy is free.
            return first is second or (first.ring == second.ring and bool(first.ring and first.ring.is_closed))
        return (
            first.addresses[0] < second.addresses[0] + second.size
            and second.addresses[0] < first.addresses[0] + first.size
        )

    def visit(_: Site, statement: Statement, running: frozenset[Effect]) -> tuple[Body, frozenset[Effect]]:
        if isinstance(statement, SetFlag):  # Once a ring releases a copy, its flags order whatever uses that copy next.
            return (statement,), frozenset(effect for effect in running if releases.get(effect.slot) != statement)
        if not isinstance(statement, Instruction):
            return (statement,), running
        effects = effects_of(statement, arch)
        if not any(clash(earlier, effect) for effect in effects for earlier in running):
            return (statement,), running.union(effects)
        pipe = effects[0].pipe
        others = (effect for effect in running if effect.pipe is not pipe)
        return (*_barrier(pipe, statement, arch), statement), frozenset([*others, *effects])

    finished = tuple(replace(slot, ring=None, pinned=False, depth=None, copies=None) for slot in kernel.slots)
    return replace(map_parts(kernel, lambda body: rewrite_by_flow(body, visit)), slots=finished)


def _barrier(pipe: Pipe, instruction: Instruction, arch: Architecture) -> Body:
    barrier = PipeBarrier(pipe, instruction.location)
    if pipe is not Pipe.M:
        return (barrier,)
    accumulator = instruction.operands[0]
    assert isinstance(accumulator, Tile)
    rows, cols = (ceil_div(extent, FRACTAL_ROWS) for extent in accumulator.valid)
    is_small = less(rows * cols, arch.in_order_fractals)
    return (barrier,) * is_small if isinstance(is_small, int) else (If(is_small, (barrier,), (), instruction.location),)
