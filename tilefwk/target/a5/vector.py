"""The vector pipe works in registers. Its instructions mean what A2's do, on more dtypes and with no scratch.

The dtypes are those of the newest headers. Older ones also accept some that the hardware does not have.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tilefwk.dtypes import Array, DataType, bfloat16, float16, float32, int8, int16, int32, uint8, uint32
from tilefwk.target.a2 import sorting, vector
from tilefwk.target.a5.costs import cost_of
from tilefwk.target.isa import meanings
from tilefwk.target.isa.record import Record, Role
from tilefwk.target.isa.rules import comparable_capacities

_FLOATS = (float16, float32)
_INTEGERS = (int8, uint8, int16, int32, uint32)
_EVERY = (*_FLOATS, bfloat16, *_INTEGERS)
_MULTIPLIED = (*_FLOATS, bfloat16, int16, int32)
_FORMS = ("{}", "{}s", "row_expand_{}", "col_expand_{}")

# The dtypes of those that take more than on A2.
_DTYPES = {
    **{form.format(name): _EVERY for name in ("add", "sub", "max", "min") for form in _FORMS},
    **{form.format("mul"): _MULTIPLIED for form in _FORMS},
    **dict.fromkeys(("and", "or", "not", "shl", "shr", "shls", "shrs"), _INTEGERS),
    **dict.fromkeys(("col_sum", "col_max", "col_min", "fill", "row_expand", "select", "selects"), _EVERY),
    **dict.fromkeys(("compare", "compares"), (*_FLOATS, *_INTEGERS)),
    **dict.fromkeys(("row_sum", "row_max", "row_min"), (*_FLOATS, int16, int32)),
}
_MASK_AT = {"compare": 0, "compares": 0, "select": 1, "selects": 1}
_MORE_CONVERSIONS = (int8, int16), (int8, int32), (int16, int32), (int32, uint8)


def _flushed(values: Array) -> Array:
    tiny = np.finfo(values.dtype).smallest_normal
    return np.where(np.abs(values) < tiny, np.copysign(values.dtype.type(0), values), values)


def _without_subnormals(meaning: meanings.Meaning) -> meanings.Meaning:
    def flushing(dst: Array, *sources: Array) -> None:
        meaning(dst, *map(_flushed, sources))
        dst[...] = _flushed(dst)

    return flushing


def _operand_dtypes(record: Record, dtype: DataType) -> tuple[DataType, ...]:
    return tuple(uint8 if at == _MASK_AT.get(record.name) else dtype for at in range(len(record.dtypes[0])))


def _ported(record: Record) -> Record:
    name, parameters, cpp = record.name, record.parameters, record.cpp
    if parameters[-1].role is Role.SCRATCH:
        parameters, cpp = parameters[:-1], cpp.replace(f", {{{len(parameters) - 1}}}", "")
    is_slow = name.rpartition("_")[2] in ("div", "exp", "log", "sqrt")
    dtypes = tuple(_operand_dtypes(record, dtype) for dtype in _DTYPES[name]) if name in _DTYPES else record.dtypes
    return replace(
        record,
        parameters=parameters,
        dtypes=dtypes,
        meaning=_without_subnormals(record.meaning) if is_slow else record.meaning,
        cpp=cpp,
        views=record.views if name.startswith("pick") else None,
        scratch=None,
        rules=tuple(rule for rule in record.rules if rule is not comparable_capacities),
        cost=cost_of(name, dtypes[0]),
    )


def _records() -> Iterator[Record]:
    """Where A2 has several records of one name, for dtypes that it treats apart, the first serves for all."""
    seen = set()
    for record in vector.RECORDS:
        if record.name not in seen:
            yield _ported(record)
        if record.name in _DTYPES:
            seen.add(record.name)
    (widening,) = (each for each in vector.RECORDS if each.name == "convert" and each.dtypes == ((float32, int16),))
    for source, result in _MORE_CONVERSIONS:
        yield _ported(replace(widening, dtypes=((result, source),)))


RECORDS = (*_records(), *sorting.RECORDS)
