"""Ops that make each element from those at its place."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilefwk.dtypes import Array, DataType, bfloat16, bool_, float4_e2m1fn, int4, int8, uint8
from tilefwk.errors import ShapeError
from tilefwk.frozen import frozen
from tilefwk.ir import packing
from tilefwk.ir.common import TensorType
from tilefwk.ir.graph.ops.base import ANY, FLOATS, INTEGERS, NUMBERS, Op, check_axes, check_dtype, check_shapes
from tilefwk.numerics import Rounding, cast, widen


@frozen
class Function:
    """An elementwise primitive. Integers wrap around, and NaN propagates."""

    numpy: Callable[..., Array]
    arity: int
    dtypes: tuple[DataType, ...]
    is_predicate: bool = False


FUNCTIONS = {
    "add": Function(np.add, 2, NUMBERS),
    "subtract": Function(np.subtract, 2, NUMBERS),
    "multiply": Function(np.multiply, 2, NUMBERS),
    "divide": Function(np.divide, 2, FLOATS),
    "maximum": Function(np.maximum, 2, ANY),
    "minimum": Function(np.minimum, 2, ANY),
    "abs": Function(np.abs, 1, NUMBERS),
    "exp": Function(np.exp, 1, FLOATS),
    "log": Function(np.log, 1, FLOATS),
    "sqrt": Function(np.sqrt, 1, FLOATS),
    "floor": Function(np.floor, 1, FLOATS),
    "ceil": Function(np.ceil, 1, FLOATS),
    "trunc": Function(np.trunc, 1, FLOATS),
    "round": Function(np.rint, 1, FLOATS),
    # These never give -0.0. Nor does the vector unit's rounding, so they are cheaper.
    "floor_plus_zero": Function(lambda x: np.floor(x) + x.dtype.type(0), 1, FLOATS),
    "trunc_plus_zero": Function(lambda x: np.trunc(x) + x.dtype.type(0), 1, FLOATS),
    "round_plus_zero": Function(lambda x: np.rint(x) + x.dtype.type(0), 1, FLOATS),
    "less": Function(np.less, 2, ANY, is_predicate=True),
    "less_equal": Function(np.less_equal, 2, ANY, is_predicate=True),
    "equal": Function(np.equal, 2, ANY, is_predicate=True),
    "not_equal": Function(np.not_equal, 2, ANY, is_predicate=True),
    "and": Function(np.bitwise_and, 2, (bool_, *INTEGERS)),
    "or": Function(np.bitwise_or, 2, (bool_, *INTEGERS)),
    "xor": Function(np.bitwise_xor, 2, (bool_, *INTEGERS)),
    "shift_left": Function(np.left_shift, 2, INTEGERS),  # Both shifts need an amount from 0 to the width less one.
    "shift_right": Function(np.right_shift, 2, INTEGERS),
}


@frozen
class Map(Op):
    """One of FUNCTIONS, on inputs of one dtype and shape."""

    function: str

    def infer(self, *inputs: TensorType) -> TensorType:
        record, first = FUNCTIONS[self.function], inputs[0]
        if len(inputs) != record.arity:
            raise ShapeError(f"{self.function} takes {record.arity} inputs, not {len(inputs)}")
        check_dtype(self.function, first.dtype, *record.dtypes)
        for other in inputs[1:]:
            check_dtype(self.function, other.dtype, first.dtype)
            check_shapes(self.function, first.shape, other.shape)
        return TensorType(bool_ if record.is_predicate else first.dtype, first.shape)

    def reference(self, *inputs: Array) -> Array:
        record = FUNCTIONS[self.function]
        with np.errstate(all="ignore"):
            result = np.asarray(record.numpy(*map(widen, inputs)))
            return result if record.is_predicate else result.astype(inputs[0].dtype, copy=False)


@frozen
class Where(Op):
    def infer(self, *inputs: TensorType) -> TensorType:
        condition, then, otherwise = inputs
        check_dtype("the condition of where", condition.dtype, bool_)
        check_dtype("where", otherwise.dtype, then.dtype)
        check_shapes("where", condition.shape, then.shape)
        check_shapes("where", condition.shape, otherwise.shape)
        return TensorType(then.dtype, condition.shape)

    def reference(self, *inputs: Array) -> Array:
        condition, then, otherwise = inputs
        return np.where(condition, then, otherwise)


@frozen
class Cast(Op):
    """Convert values, as `numerics.cast` defines."""

    dtype: DataType
    rounding: Rounding | None = None

    def infer(self, *inputs: TensorType) -> TensorType:
        (source,) = inputs
        return TensorType(self.dtype, source.shape)

    def reference(self, *inputs: Array) -> Array:
        return cast(inputs[0], self.dtype, self.rounding)


@frozen
class Bitcast(Op):
    """The bits of each element as another dtype of the same size."""

    dtype: DataType

    def infer(self, *inputs: TensorType) -> TensorType:
        (source,) = inputs
        check_dtype("bitcast", self.dtype, *(each for each in DataType if each is not bool_))
        check_dtype("bitcast", source.dtype, *(each for each in DataType if each.bits == self.dtype.bits))
        return TensorType(self.dtype, source.shape)

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].view(self.dtype.numpy)


@frozen
class Repack(Op):
    """The bits along the last axis, little-endian, as elements of another size. They must make a whole number."""

    dtype: DataType

    def infer(self, *inputs: TensorType) -> TensorType:
        (source,) = inputs
        others = (each for each in DataType if each is not bool_ and each.bits != source.dtype.bits)
        check_dtype("repack", self.dtype, *others)
        check_axes("repack", (len(source.shape) - 1,), source.shape)
        *outer, last = source.shape
        return TensorType(self.dtype, (*outer, last * source.dtype.bits // self.dtype.bits))

    def reference(self, *inputs: Array) -> Array:
        held = np.ascontiguousarray(packing.pack(inputs[0]))
        return _unpacked(held.view(np.uint8), self.dtype) if self.dtype.per_byte > 1 else held.view(self.dtype.numpy)


_UNPACKED = {int4: int8, float4_e2m1fn: bfloat16}


@frozen
class Unpack(Op):
    """The elements of a storage `dtype` that lie in the bytes along the last axis, as int8 or bfloat16."""

    dtype: DataType

    def infer(self, *inputs: TensorType) -> TensorType:
        (source,) = inputs
        check_dtype("unpack", self.dtype, *_UNPACKED)
        check_dtype("unpack", source.dtype, uint8)
        return TensorType(_UNPACKED[self.dtype], Repack(self.dtype).infer(source).shape)

    def reference(self, *inputs: Array) -> Array:
        return cast(_unpacked(inputs[0], self.dtype), _UNPACKED[self.dtype])


def _unpacked(held: Array, dtype: DataType) -> Array:
    return packing.unpack(held, dtype, (*held.shape[:-1], held.shape[-1] * dtype.per_byte))
