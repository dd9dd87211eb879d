"""What an architecture's table says about an instruction of a tile program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilefwk.dtypes import DataType
from tilefwk.ir.tile.nodes import Instruction, Operand
from tilefwk.target import Architecture, Pipe
from tilefwk.target.isa.operands import Tile
from tilefwk.target.isa.record import FUSED, Record, Role


class Effect(NamedTuple):
    """What an instruction does to an on-chip slot."""

    slot: str
    pipe: Pipe
    writes: bool
    in_parts: bool = False


def record_for(instruction: Instruction, arch: Architecture) -> Record:
    if instruction.name == FUSED:
        return arch.instructions.function(instruction.mode, instruction.operands, instruction.location)
    return arch.instructions.find(instruction.name, instruction.operands, instruction.location)


def scratch_for(name: str, operands: Sequence[Operand], arch: Architecture) -> tuple[DataType, tuple[int, int]] | None:
    """The dtype and capacity of the scratch tile to append to `operands`, if the instruction needs one."""
    record = arch.instructions.find(name, operands)
    return record.scratch(operands) if record.scratch else None


def effects_of(instruction: Instruction, arch: Architecture) -> list[Effect]:
    record = record_for(instruction, arch)
    return [
        Effect(operand.slot, record.pipe, parameter.role is not Role.READ, parameter.in_parts)
        for parameter, operand in zip(record.parameters, instruction.operands, strict=True)
        if isinstance(operand, Tile)
    ]
