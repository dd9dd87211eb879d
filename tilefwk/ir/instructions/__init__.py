"""The instruction table: one record for each thing that a pipe can do."""

from __future__ import annotations

from collections.abc import Sequence

from tilefwk.dtypes import DataType
from tilefwk.errors import UnsupportedError
from tilefwk.ir.instructions import cube, transfer, vector
from tilefwk.ir.instructions.record import Cost, Parameter, Reach, Record, Role
from tilefwk.ir.instructions.vector import CONVERSIONS, mask_capacity, mask_valid
from tilefwk.ir.tile import Instruction, Operand, Tile, Window

__all__ = [
    "CONVERSIONS",
    "RECORDS",
    "Cost",
    "Parameter",
    "Reach",
    "Record",
    "Role",
    "accepts",
    "form_of",
    "mask_capacity",
    "mask_valid",
    "record_for",
    "scratch_for",
]

RECORDS: tuple[Record, ...] = (*transfer.RECORDS, *cube.RECORDS, *vector.RECORDS)

_BY_NAME: dict[str, list[Record]] = {}
_BY_DTYPES: dict[tuple[str, tuple[DataType, ...]], list[Record]] = {}
for _record in RECORDS:
    _BY_NAME.setdefault(_record.name, []).append(_record)
    for _dtypes in _record.dtypes:
        _BY_DTYPES.setdefault((_record.name, _dtypes[:2]), []).append(_record)


def accepts(parameter: Parameter, operand: Operand) -> bool:
    """Whether the operand is of the parameter's kind, space and layout."""
    if isinstance(operand, Tile):
        return operand.space in parameter.spaces and operand.layout in parameter.layouts
    if isinstance(operand, Window):
        return not parameter.spaces and parameter.role is not Role.SCALAR and operand.layout in parameter.layouts
    return parameter.role is Role.SCALAR


def record_for(instruction: Instruction) -> Record:
    """Records that share a name are told apart by their operands' spaces, layouts and first two dtypes."""
    records = _BY_NAME.get(instruction.name)
    if records is None:
        raise UnsupportedError(f"there is no instruction {instruction.name!r}", instruction.location)
    if len(records) == 1:
        return records[0]
    dtypes = tuple(operand.dtype for operand in instruction.operands if isinstance(operand, Tile | Window))
    alike = _BY_DTYPES.get((instruction.name, dtypes[:2]), [])
    for record in (*alike, *records):  # A record that fails only on dtypes is the verifier's to refuse.
        if all(map(accepts, record.parameters, instruction.operands)):
            return record
    forms = " or ".join(dict.fromkeys(map(form_of, records)))
    raise UnsupportedError(f"{instruction.name} takes {forms}", instruction.location)


def form_of(record: Record) -> str:
    """The operands that a record takes, for messages."""

    def describe(parameter: Parameter) -> str:
        if parameter.role is Role.SCALAR:
            return "scalar"
        layouts = "/".join(layout.name for layout in parameter.layouts)
        return f"{'/'.join(map(str, parameter.spaces)) or 'GM'} {layouts}"

    return f"({', '.join(map(describe, record.parameters))})"


def scratch_for(name: str, operands: Sequence[Operand]) -> tuple[DataType, tuple[int, int]] | None:
    """The dtype and capacity of the scratch tile to append to `operands`, if the instruction needs one."""
    record = record_for(Instruction(name, tuple(operands)))
    return record.scratch(operands) if record.scratch else None
