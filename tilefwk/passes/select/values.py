"""How each dtype is held in tiles, and how it gets there and back."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeAlias

import numpy as np

from tilefwk.dtypes import (
    DataType,
    bfloat16,
    bool_,
    float4_e2m1fn,
    float16,
    float32,
    int4,
    int16,
    int32,
    int64,
    uint8,
    uint32,
)
from tilefwk.frozen import frozen
from tilefwk.ir.common import FloatArg, Scalar
from tilefwk.ir.schedule import Access, Load
from tilefwk.numerics import SIGN_BIT, Rounding, fill
from tilefwk.passes.select.lanes import Lane, Selection, Test
from tilefwk.passes.select.wide import Wide, unsigned_bits
from tilefwk.symbolic import Formula, bounds, truth

Representation: TypeAlias = Lane | Test | Wide


@frozen
class Selected:
    """Floats are held as float32, integers as int32 (uint32 by its bits), int64 as a Wide and bool as a Test.

    What is held is always a value of `dtype`, so fusing ops changes no bit of their results.
    """

    dtype: DataType
    held: Representation
    stored: Lane | None = None  # Its bits as they lie in GM, where those are at hand.
    half: Lane | None = None  # An integer of at most 8 bits as float16, by way of which it was loaded.

    @property
    def lane(self) -> Lane:
        assert isinstance(self.held, Lane)
        return self.held


def _is_float8(dtype: DataType) -> bool:
    """`widen` leaves one only to be moved, or on a chip that can convert it."""
    return dtype.is_float and dtype.bits == 8


def _moved_as(dtype: DataType) -> DataType:
    """The dtype of the same size that DMA knows."""
    return uint8 if _is_float8(dtype) else {bool_: uint8, uint32: int32}.get(dtype, dtype)


def accesses_for(access: Access) -> list[Access]:
    """The accesses that move a dtype: one, or two words for int64."""
    if access.dtype is not int64:
        return [replace(access, dtype=_moved_as(access.dtype))]
    strides = tuple(2 * stride for stride in access.strides)
    indices = tuple(replace(index, stride=2 * index.stride) for index in access.indices)
    if box := access.box:  # It is the proof that stages which share a launch are apart, so it gains an axis of words.
        box = replace(box, shape=(*box.shape, 2), starts=(*box.starts, 0), spans=(*box.spans, 2))
    words = replace(access, dtype=int32, strides=strides, indices=indices, box=box)
    return [replace(words, offset=2 * access.offset + word) for word in (0, 1)]


def load(selection: Selection, access: Access) -> Selected:
    words = [selection.add(Load(part)) for part in accesses_for(access)]
    return Selected(int64, Wide(*words)) if access.dtype is int64 else from_stored(words[0], access.dtype)


def look_up(table: Access, offsets: Lane) -> Selected:
    """An int64 table is twice as many words."""
    selection, (words, *high) = offsets.selection, accesses_for(table)
    held = selection.add(Load(replace(words, span=table.span * (1 + len(high)))))
    if not high:
        return from_stored(selection.apply("gather", held.dtype, held, offsets), table.dtype)
    return Selected(int64, Wide(*(selection.apply("gather", int32, held, at) for at in (offsets * 2, offsets * 2 + 1))))


def from_stored(stored: Lane, dtype: DataType) -> Selected:
    if _is_float8(dtype):
        return Selected(dtype, stored.bits_as(dtype).to(float32), stored.bits_as(uint8))
    if dtype is float4_e2m1fn:
        return Selected(dtype, stored.selection.apply("unpack_float4", bfloat16, stored).to(float32), stored)
    if dtype is int4:
        lane = stored.selection.apply("unpack_int4", float16, stored)
    else:
        lane = stored.to(float16) if dtype.itemsize == 1 else stored.to(float32) if dtype is int16 else stored
    half = lane if dtype.itemsize == 1 else None
    if dtype.is_integer and stored.selection.instructions.takes("convert", (int32, dtype), Rounding.RINT.value):
        lane = stored.to(int32)
    elif dtype.itemsize < 4:
        lane = lane.to(int32, Rounding.TRUNC) if dtype.is_integer else lane.to(float32)
    return Selected(dtype, Test.of_flag(lane) if dtype is bool_ else lane, stored, half)


def to_stored(value: Selected) -> list[Lane]:
    held, dtype = value.held, value.dtype
    if value.stored:
        return [value.stored]
    if isinstance(held, Wide):
        return [held.low, held.high]
    if isinstance(held, Test):
        return [held.as_flag(float16).to(uint8)]
    if _is_float8(dtype):
        return [held.to(dtype).bits_as(uint8)]
    if dtype.itemsize == 1 and not held.selection.instructions.takes("convert", (dtype, int32), Rounding.RINT.value):
        return [(value.half or held.to(float32).to(float16)).to(dtype)]
    return [held if dtype.itemsize == 4 else held.to(dtype)]


def literal(selection: Selection, number: Scalar, dtype: DataType) -> Selected:
    if isinstance(number, FloatArg):
        return cast(Selected(float32, selection.number(number, float32)), dtype, None)
    if not isinstance(number, Formula):
        number = fill((), number, dtype).astype(np.float32 if dtype.is_float else np.int64).item()
    assert not isinstance(number, FloatArg)
    if isinstance(number, float):
        stored = selection.number(number, dtype) if dtype is float32 or dtype in selection.narrow_dtypes else None
        return Selected(dtype, selection.number(number, float32), stored)
    if dtype is bool_:
        return Selected(dtype, Test.of_flag(selection.number(truth(number), float32)))
    if dtype.is_float:
        return cast(Selected(float32, selection.number(number, float32)), dtype, None)
    fits = bounds(number)[0] >= SIGN_BIT and bounds(number)[1] < -SIGN_BIT
    low = selection.number(number if fits else (number - SIGN_BIT) % (1 << 32) + SIGN_BIT, int32)
    if dtype is int64:
        return Selected(dtype, Wide.signed(low) if fits else Wide(low, selection.number(number // (1 << 32), int32)))
    if not isinstance(number, int):
        return Selected(dtype, wrapped(low, dtype))
    return Selected(dtype, low, selection.number(number, dtype) if dtype in selection.narrow_dtypes else None)


def wrapped(lane: Lane, dtype: DataType) -> Lane:
    """An int32 brought into the range of a narrower integer, as overflow would."""
    spare = 32 - 8 * dtype.itemsize
    return lane if spare <= 0 else lane & 0xFF if dtype is uint8 else (lane << spare) >> spare


def rounded(lane: Lane, dtype: DataType, rounding: Rounding = Rounding.RINT) -> Selected:
    """A float32 brought to the precision and range of a float dtype, as storing it would."""
    return Selected(dtype, lane) if dtype is float32 else from_stored(lane.to(dtype, rounding), dtype)


def cast(value: Selected, dtype: DataType, rounding: Rounding | None) -> Selected:
    if dtype is value.dtype:
        return value
    if dtype is bool_:
        held = value.held
        assert not isinstance(held, Test)
        return Selected(dtype, ~(held.low | held.high if isinstance(held, Wide) else held).compare("eq", 0))
    if value.half and dtype.is_float:  # Every float holds it exactly.
        return from_stored(value.half, dtype) if dtype is float16 else Selected(dtype, value.half.to(float32))
    if value.dtype.is_storage:
        return cast(replace(value, dtype=value.dtype.widened, stored=None), dtype, rounding)
    if dtype.is_float:
        return rounded(_as_float(value, rounding or Rounding.RINT), dtype, rounding or Rounding.RINT)
    if value.dtype.is_float:
        how = value.lane, dtype, rounding or Rounding.TRUNC
        return Selected(dtype, _float_to_integer(*how), _float_to_narrow(*how) if dtype.itemsize < 4 else None)
    wide = _as_wide(value)
    is_kept = value.dtype is bool_ or np.can_cast(value.dtype.numpy, dtype.numpy)
    return Selected(dtype, wide if dtype is int64 else wide.low if is_kept else wrapped(wide.low, dtype))


def bitcast(value: Selected, dtype: DataType) -> Selected:
    return value if dtype is value.dtype else from_stored(to_stored(value)[0].bits_as(_moved_as(dtype)), dtype)


def _as_wide(value: Selected) -> Wide:
    held = value.held
    if isinstance(held, Test):
        return Wide.signed(held.as_flag(int32))
    if isinstance(held, Wide):
        return held
    return Wide(held, held.like(0)) if value.dtype is uint32 else Wide.signed(held)


def _as_float(value: Selected, rounding: Rounding) -> Lane:
    if isinstance(value.held, Test):
        return value.held.as_flag()
    # Rounding to odd reaches float16 from float32 only, and no integer within its range is inexact in float32.
    return (
        value.lane
        if value.dtype.is_float
        else _as_wide(value).to_float(Rounding.RINT if rounding is Rounding.ODD else rounding)
    )


def _float_to_integer(lane: Lane, dtype: DataType, rounding: Rounding) -> Representation:
    if dtype is int64:
        return Wide.from_float(lane.to(float32, rounding))
    if dtype is uint32:
        whole = lane.to(float32, rounding).op("max", 0)
        bits = unsigned_bits(whole)
        return whole.compare("ge", 2.0**32).choose(bits.like(-1), bits)
    limits, saturated = np.iinfo(dtype.numpy), lane.to(int32, rounding)
    return saturated if dtype is int32 else saturated.op("max", int(limits.min)).op("min", int(limits.max))


def _float_to_narrow(lane: Lane, dtype: DataType, rounding: Rounding) -> Lane:
    """Conversions saturate, so nothing is clamped. Bytes come only from float16, which is exact in their range."""
    source = lane.narrowest
    if dtype is not int16 and source.dtype is not float16:
        source = source.to(int16, rounding).to(float16)
    return source.to(dtype, rounding)
