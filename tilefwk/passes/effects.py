"""What instructions do to on-chip slots, from the instruction table."""

from __future__ import annotations

from typing import NamedTuple

from tilefwk.ir.instructions import Role, record_for
from tilefwk.ir.tile import Instruction, Tile
from tilefwk.target import Pipe


class Effect(NamedTuple):
    slot: str
    pipe: Pipe
    writes: bool


def effects_of(instruction: Instruction) -> list[Effect]:
    record = record_for(instruction)
    return [
        Effect(operand.slot, record.pipe, parameter.role is not Role.READ)
        for parameter, operand in zip(record.parameters, instruction.operands, strict=True)
        if isinstance(operand, Tile)
    ]
