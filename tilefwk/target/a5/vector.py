"""The vector pipe works in registers. Its instructions mean what A2's do, on more dtypes and with no scratch.

Each is a loop of load, compute and store under a predicate, so it touches only valid elements. Where a call still has
a parameter for scratch, it is given one of the other operands, which it ignores.

A dtype is listed if both the pinned and the newest headers take it. The pinned ones also accept some that the hardware
does not have, such as a product of bytes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from tilefwk.dtypes import FLOAT8, Array, DataType, bfloat16, float16, float32, int8, int16, int32, uint8, uint32
from tilefwk.target.a2 import sorting, vector
from tilefwk.target.a5.costs import cost_of
from tilefwk.target.isa import meanings
from tilefwk.target.isa.record import Grain, Record, Role
from tilefwk.target.isa.rules import comparable_capacities

Dtypes: TypeAlias = tuple[DataType, ...]

_FLOATS = (float16, float32)
_INTEGERS = (int8, uint8, int16, int32, uint32)
_EVERY = (*_FLOATS, bfloat16, *_INTEGERS)
_WIDE = (*_FLOATS, bfloat16, int16, int32, uint32)
_MULTIPLIED = (*_FLOATS, bfloat16, int16, int32)
_ROW_REDUCED = (*_FLOATS, int16, int32)
_COMPARED = (*_FLOATS, *_INTEGERS)

_OF_A2 = {record.name: record for record in reversed(vector.RECORDS)}  # The first of each name.


def _record(name: str, cpp: str, dtypes: tuple[Dtypes, ...], like: Record | None = None, **changes: Any) -> Record:
    """The operands, meaning and limits are those of A2's instruction of this name."""
    like = like or _OF_A2[name]
    parameters = [replace(each, grain=Grain.ELEMENT) for each in like.parameters if each.role is not Role.SCRATCH]
    if name.startswith("compare"):  # A row of a mask is stored 16 or 32 bytes at a time.
        parameters[0] = replace(parameters[0], grain=Grain.BLOCK)
    return replace(
        like,
        parameters=tuple(parameters),
        dtypes=dtypes,
        cpp=cpp,
        views=None,
        scratch=None,
        rules=tuple(rule for rule in like.rules if rule is not comparable_capacities),
        cost=cost_of(name, dtypes[0]),
        **changes,
    )


def _uniform(name: str, cpp: str, dtypes: Dtypes, **changes: Any) -> Record:
    """All its tiles have one dtype."""
    tiles = len(_OF_A2[name].dtypes[0])
    return _record(name, cpp, tuple((dtype,) * tiles for dtype in dtypes), **changes)


def _flushed(values: Array) -> Array:
    tiny = np.finfo(values.dtype).smallest_normal
    return np.where(np.abs(values) < tiny, np.copysign(values.dtype.type(0), values), values)


def _slow(name: str, cpp: str) -> Iterator[Record]:
    """Division and the transcendentals take subnormals for zero, and give none. Their cost goes by the element."""

    def meaning(dst: Array, *sources: Array) -> None:
        _OF_A2[name].meaning(dst, *map(_flushed, sources))
        dst[...] = _flushed(dst)

    return (_uniform(name, cpp, (dtype,), meaning=meaning) for dtype in _FLOATS)


def _flat(name: str, operands: int) -> str:
    """A call that takes the header's single loop when its tiles' rows are full."""
    return f"tw::flat::T{name.upper()}({', '.join(f'{{{at}}}' for at in range(operands))})"


def _broadcasting(name: str) -> dict[str, str]:
    """The calls with a second tile, a column and a row."""
    return {name: _flat(name, 3)} | {
        f"{axis}_expand_{name}": f"T{axis.upper()}EXPAND{name.upper()}({{0}}, {{1}}, {{2}})" for axis in ("row", "col")
    }


def _conversions() -> Iterator[Record]:
    """A2's and four more. Only a float saturates, on its way to an integer. The header's own default varies."""
    of_a2 = {record.dtypes[0]: record for record in vector.RECORDS if record.name == "convert"}
    more = dict.fromkeys([(int16, int8), (int32, int8), (int32, int16), (uint8, int32)], of_a2[float32, int16])
    for (dst, src), like in (of_a2 | more).items():
        saturation = "ON" if src.is_float and dst.is_integer else "OFF"
        cpp = f"tw::flat::TCVT({{0}}, {{1}}, {{mode}}, SaturationMode::{saturation})"
        yield _record("convert", cpp, ((dst, src),), like=like)


def _float8_conversions() -> Iterator[Record]:
    """They round only to nearest. Since kernels turn saturation off, what is too large is infinite, or else NaN."""
    cpp = "tw::flat::TCVT({0}, {1}, {mode}, SaturationMode::OFF)"
    for pair in (pair for dtype in FLOAT8 for pair in ((dtype, float32), (float32, dtype))):
        yield _record("convert", cpp, (pair,), modes={"rint": "RoundMode::CAST_RINT"}, in_place=())


_ARITHMETIC = {"add": _EVERY, "sub": _EVERY, "mul": _MULTIPLIED, "max": _EVERY, "min": _EVERY}
_COLUMN_REDUCTIONS = {"sum": _EVERY, "max": _EVERY, "min": _EVERY, "prod": _MULTIPLIED}
_RELATIONS = {name: f"CmpMode::{name.upper()}" for name in meanings.COMPARISONS}

RECORDS = (
    *(_uniform(*form, dtypes) for name, dtypes in _ARITHMETIC.items() for form in _broadcasting(name).items()),
    *(_uniform(f"{name}s", _flat(f"{name}s", 3), _ARITHMETIC[name]) for name in ("add", "mul", "max", "min")),
    *(record for form in _broadcasting("div").items() for record in _slow(*form)),
    *(record for name in ("exp", "log", "sqrt") for record in _slow(name, _flat(name, 2))),
    _uniform("abs", _flat("abs", 2), _FLOATS),
    _record("axpy", "tw::axpy({0}, {1}, {2})", _OF_A2["axpy"].dtypes),
    *(_uniform(name, _flat(name, 3), _INTEGERS) for name in ("and", "or", "shr", "shrs")),
    *(_uniform(name, "tw::shift_left({0}, {1}, {2})", _INTEGERS) for name in ("shl", "shls")),
    _uniform("not", _flat("not", 2), _INTEGERS),
    *(
        _uniform(f"row_{name}", f"TROW{name.upper()}({{0}}, {{1}}, {{1}})", _ROW_REDUCED)
        for name in ("sum", "max", "min", "prod")
    ),
    *(
        _uniform(f"col_{name}", f"TCOL{name.upper()}({{0}}, {{1}})", dtypes)
        for name, dtypes in _COLUMN_REDUCTIONS.items()
    ),
    *_conversions(),
    *_float8_conversions(),
    _record("unpack_int4", "tw::unpack_nibbles({0}, {1})", ((float16, uint8),)),
    replace(
        _record("unpack_int4", "tw::unpack_nibbles({0}, {1})", ((bfloat16, uint8),)),
        name="unpack_float4",
        meaning=meanings.unpack_float4,
    ),
    _record("compare", "TCMP({0}, {1}, {2}, {mode})", tuple((uint8, t, t) for t in _COMPARED), modes=_RELATIONS),
    _record("compares", "TCMPS({0}, {1}, {2}, {mode})", tuple((uint8, t) for t in _COMPARED), modes=_RELATIONS),
    _record("select", "tw::select({0}, {1}, {2}, {3})", tuple((t, uint8, t, t) for t in _EVERY)),
    _record("selects", "tw::select_scalar({0}, {1}, {2}, {3})", tuple((t, uint8, t) for t in _EVERY)),
    _uniform("move", "tw::move({0}, {1})", _EVERY),
    _uniform("fill", _flat("expands", 2), _EVERY),
    _uniform("row_expand", "TROWEXPAND({0}, {1})", _EVERY),
    _uniform("col_expand", "TCOLEXPAND({0}, {1})", _EVERY),
    _uniform("transpose", "tw::transpose({0}, {1})", _EVERY),
    *(_uniform(name, _OF_A2[name].cpp, _WIDE) for name in ("pick_of_2", "pick_of_4")),
    _uniform("iota", "TCI<decltype({0}), decltype({0}), int32_t, 0>({0}, {1}, {0})", (int32,)),
    _record("gather", "TGATHER({0}, {1}, {2}, {2})", tuple((t, t, int32) for t in _WIDE)),
    *sorting.RECORDS,
)
