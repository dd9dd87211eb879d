"""The transfers and the cube's instructions. They are A2's, but that a left operand lies in L0A as NZ.

The headers make the same calls of other builtins, whose fields are at least as wide. So A2's limits are safe here.
"""

from __future__ import annotations

from dataclasses import replace

from tilefwk.target.a2 import convolution, cube, transfer
from tilefwk.target.hardware import Layout, Space
from tilefwk.target.isa.record import Record


def _ported(record: Record) -> Record:
    parameters = (
        replace(each, layouts=(Layout.NZ,)) if each.spaces == (Space.L0A,) else each for each in record.parameters
    )
    return replace(record, parameters=tuple(parameters))


RECORDS = tuple(map(_ported, (*transfer.RECORDS, *cube.RECORDS, *convolution.RECORDS)))
