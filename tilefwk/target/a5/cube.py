"""The transfers and the cube's instructions. They are A2's, but that a left operand lies in L0A as NZ, and that the
cube also takes floats of 8 bits, in any pairing.

The headers make the same calls of other builtins, whose fields are at least as wide. So A2's limits are safe here.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import product

from tilefwk.dtypes import FLOAT8, float32, int8
from tilefwk.target.a2 import convolution, cube, transfer
from tilefwk.target.hardware import Layout, Pipe, Space
from tilefwk.target.isa import views
from tilefwk.target.isa.record import Record
from tilefwk.target.isa.rules import Operands


def _ported(record: Record) -> Record:
    parameters = (
        replace(each, layouts=(Layout.NZ,)) if each.spaces == (Space.L0A,) else each for each in record.parameters
    )
    return replace(record, parameters=tuple(parameters))


def _filled(operands: Operands) -> Operands:
    """TEXPANDS takes no float of 8 bits, and zero has the same bits in every dtype."""
    tile, zero = views.whole_tile(operands)
    return [replace(tile, dtype=int8) if tile.dtype in FLOAT8 else tile, zero]


def _with_float8(record: Record) -> Record:
    """They move by all the ways that int8 does."""
    count = len(record.dtypes[0])
    if record.pipe is Pipe.M:
        more = [(float32, a, b, float32)[:count] for a, b in product(FLOAT8, repeat=2)]
    elif (int8,) * count in record.dtypes:
        more = [(dtype,) * count for dtype in FLOAT8]
    else:
        return record
    return replace(record, dtypes=(*record.dtypes, *more), views=_filled if record.name == "fill" else record.views)


RECORDS = tuple(map(_ported, (*map(_with_float8, (*transfer.RECORDS, *cube.RECORDS)), *convolution.RECORDS)))
