"""How each dtype is held in tiles, and how it gets there and back."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeAlias

import numpy as np

from tilefwk.dtypes import DataType, bool_, float16, float32, int16, int32, int64, uint8, uint32
from tilefwk.frozen import frozen
from tilefwk.ir.common import FloatArg, Scalar
from tilefwk.ir.numerics import Rounding, fill
from tilefwk.passes.select.machine import SIGN_BIT, Lane, Machine, Test
from tilefwk.passes.select.wide import Wide, unsigned_bits
from tilefwk.passes.stages import Access, Load
from tilefwk.symbolic import Formula, bounds, truth

Form: TypeAlias = Lane | Test | Wide


@frozen
class Value:
    """Floats are held as float32, integers as int32 (uint32 by its bits), int64 as a Wide and bool as a Test."""

    dtype: DataType
    form: Form
    stored: Lane | None = None  # Its bits as they lie in GM, where those are at hand.
    is_rounded: bool = True  # False for a 16-bit float that is carrying float32's precision.

    @property
    def lane(self) -> Lane:
        assert isinstance(self.form, Lane)
        return self.form


def accesses_for(access: Access) -> list[Access]:
    """The accesses that move a dtype: itself, one of the same size that DMA knows, or two words."""
    if access.dtype is not int64:
        return [replace(access, dtype={bool_: uint8, uint32: int32}.get(access.dtype, access.dtype))]
    strides = tuple(2 * stride for stride in access.strides)
    return [replace(access, dtype=int32, offset=2 * access.offset + word, strides=strides) for word in (0, 1)]


def load(machine: Machine, access: Access) -> Value:
    words = [machine.add(Load(part)) for part in accesses_for(access)]
    return Value(int64, Wide(*words)) if access.dtype is int64 else from_stored(words[0], access.dtype)


def from_stored(stored: Lane, dtype: DataType) -> Value:
    lane = stored.to(float16) if dtype.itemsize == 1 else stored.to(float32) if dtype is int16 else stored
    if dtype.itemsize < 4:
        lane = lane.to(int32, Rounding.TRUNC) if dtype.is_integer else lane.to(float32)
    return Value(dtype, Test.of_flag(lane) if dtype is bool_ else lane, stored)


def to_stored(value: Value) -> list[Lane]:
    form, dtype = value.form, value.dtype
    if value.stored:
        return [value.stored]
    if isinstance(form, Wide):
        return [form.low, form.high]
    if isinstance(form, Test):
        return [form.as_flag().to(float16).to(uint8)]
    if dtype.itemsize == 1:
        return [form.to(float32).to(float16).to(dtype)]
    return [form if dtype.itemsize == 4 else form.to(dtype)]


def literal(machine: Machine, number: Scalar, dtype: DataType) -> Value:
    if isinstance(number, FloatArg):
        return cast(Value(float32, machine.number(number, float32)), dtype, None)
    if not isinstance(number, Formula):
        number = fill((), number, dtype).astype(np.float32 if dtype.is_float else np.int64).item()
    assert not isinstance(number, FloatArg)
    if isinstance(number, float):
        return Value(dtype, machine.number(number, float32))
    if dtype is bool_:
        return Value(dtype, Test.of_flag(machine.number(truth(number), float32)))
    if dtype.is_float:
        return cast(Value(float32, machine.number(number, float32)), dtype, None)
    fits = bounds(number)[0] >= SIGN_BIT and bounds(number)[1] < -SIGN_BIT
    low = machine.number(number if fits else (number - SIGN_BIT) % (1 << 32) + SIGN_BIT, int32)
    if dtype is int64:
        return Value(dtype, Wide.signed(low) if fits else Wide(low, machine.number(number // (1 << 32), int32)))
    return Value(dtype, low if isinstance(number, int) else wrapped(low, dtype))


def wrapped(lane: Lane, dtype: DataType) -> Lane:
    """An int32 brought into the range of a narrower integer, as overflow would."""
    spare = 32 - 8 * dtype.itemsize
    return lane if spare <= 0 else lane & 0xFF if dtype is uint8 else (lane << spare) >> spare


def rounded(value: Value) -> Value:
    """At its declared precision, as a stored copy would be."""
    return value if value.is_rounded else from_stored(value.lane.to(value.dtype), value.dtype)


def cast(value: Value, dtype: DataType, rounding: Rounding | None) -> Value:
    if dtype is value.dtype:
        return rounded(value)
    if dtype is bool_:
        form = rounded(value).form
        assert not isinstance(form, Test)
        return Value(dtype, ~(form.low | form.high if isinstance(form, Wide) else form).compare("eq", 0))
    if dtype.is_float:
        lane = _as_float(rounded(value) if rounding else value, rounding or Rounding.RINT)
        return Value(dtype, lane) if dtype is float32 else from_stored(lane.to(dtype, rounding or Rounding.RINT), dtype)
    if value.dtype.is_float:
        return Value(dtype, _float_to_integer(rounded(value).lane, dtype, rounding or Rounding.TRUNC))
    wide = _as_wide(value)
    is_kept = value.dtype is bool_ or np.can_cast(value.dtype.numpy, dtype.numpy)
    return Value(dtype, wide if dtype is int64 else wide.low if is_kept else wrapped(wide.low, dtype))


def _as_wide(value: Value) -> Wide:
    form = value.form
    if isinstance(form, Test):
        return Wide.signed(form.as_flag().to(int32))
    if isinstance(form, Wide):
        return form
    return Wide(form, form.like(0)) if value.dtype is uint32 else Wide.signed(form)


def _as_float(value: Value, rounding: Rounding) -> Lane:
    if isinstance(value.form, Test):
        return value.form.as_flag()
    # Rounding to odd reaches float16 from float32 only, and no integer within its range is inexact in float32.
    return (
        value.lane
        if value.dtype.is_float
        else _as_wide(value).to_float(Rounding.RINT if rounding is Rounding.ODD else rounding)
    )


def _float_to_integer(lane: Lane, dtype: DataType, rounding: Rounding) -> Form:
    if dtype is int64:
        return Wide.from_float(lane.to(float32, rounding))
    if dtype is uint32:
        whole = lane.to(float32, rounding).op("max", 0)
        bits = unsigned_bits(whole)
        return whole.compare("ge", 2.0**32).choose(bits.like(-1), bits)
    limits, saturated = np.iinfo(dtype.numpy), lane.to(int32, rounding)
    return saturated if dtype is int32 else saturated.op("max", int(limits.min)).op("min", int(limits.max))
