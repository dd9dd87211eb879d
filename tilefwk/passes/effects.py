"""What instructions do to on-chip slots, from the instruction table."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tilefwk.ir.instructions import Role, record_for
from tilefwk.ir.tile import Body, For, If, Instruction, Kernel, Statement, Tile
from tilefwk.target import Core, Pipe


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


def map_bodies(statement: Statement, rewrite: Callable[[Body], Body]) -> Statement:
    if isinstance(statement, For):
        return replace(statement, body=rewrite(statement.body))
    if isinstance(statement, If):
        return replace(statement, then=rewrite(statement.then), otherwise=rewrite(statement.otherwise))
    return statement


def map_parts(kernel: Kernel, rewrite: Callable[[Body], Body]) -> Kernel:
    parts = {core: rewrite(body) for core, body in kernel.parts.items()}
    return replace(kernel, cube=parts.get(Core.CUBE), vector=parts.get(Core.VECTOR))
