"""What turns an entry of the elementwise table into a public function: promotion, broadcasting and dispatch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tilefwk.dtypes import DataType, bool_, float32, int32, int64
from tilefwk.errors import DTypeError
from tilefwk.frontend.ops.core import Number, Operand, call, scalar_kind
from tilefwk.frontend.ops.primitives import convert
from tilefwk.frontend.ops.promotion import aligned, as_operands, common_dtype
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.frozen import frozen

Body: TypeAlias = Callable[..., Tensor]  # From tensors of one dtype and shape to a fresh tensor.

TABLE: dict[str, Elementwise] = {}


@frozen
class Composite:
    """A body of many float32 primitives, for any float: 16-bit operands are cast up once, and the result down once.

    The graph holds it as one Call, under the op's name.
    """

    in_float32: Body
    for_16_bits: Body | None = None  # A shorter one, whose error is under half of float16's last place.
    rises: bool = False  # Over all floats, so that a maximum may be taken before it.

    def __call__(self, *operands: Tensor) -> Tensor:
        body = self.in_float32 if operands[0].dtype is float32 else self.for_16_bits or self.in_float32
        result = body(*(convert(x, float32) for x in operands))
        return result if result.dtype is bool_ else convert(result, operands[0].dtype)


@frozen
class Elementwise:
    """An elementwise op, with a body for each kind of dtype. An op for floats alone takes the rest as float32."""

    name: str
    meaning: str
    floats: Body | None = None
    integers: Body | None = None
    bools: Body | None = None
    by_constant: Callable[[Tensor, float], Tensor | None] | None = None  # A cheaper form, for some second operands.
    check_number: Callable[[DataType, Number], None] | None = None  # Of a second operand that is a number.
    on_numbers: Callable[..., Any] | None = None  # For an op that makes a number of numbers.
    compares: bool = False  # Then a number need not fit the tensor's dtype.

    def __call__(self, *given: Operand) -> Any:
        if self.on_numbers and all(map(scalar_kind, given)):
            return self.on_numbers(*given)
        operands = as_operands(*given)
        dtype = self._dtype_for(operands)
        body = self.floats if dtype.is_float else self.integers if dtype.is_integer else self.bools
        if body is None:
            kinds = {"floats": self.floats, "integers": self.integers, "bools": self.bools}
            taken = " or ".join(kind for kind, body in kinds.items() if body)
            raise DTypeError(f"{self.name} takes {taken}, not {dtype}; convert with astype")
        if self.check_number and scalar_kind(operands[1]):
            self.check_number(dtype, operands[1])
        if self.by_constant and dtype is not bool_ and isinstance(number := operands[1], int | float | np.number):
            (first,) = aligned(operands[:1], [dtype])
            result = self.by_constant(convert(first, float32 if dtype.is_float else dtype), np.asarray(number).item())
            if result is not None:
                return convert(result, dtype)
        tensors = aligned(operands, [dtype] * len(operands))
        return call(self.name, body, *tensors, rises=body.rises) if isinstance(body, Composite) else body(*tensors)

    def _dtype_for(self, operands: list[Operand]) -> DataType:
        dtype = common_dtype(operands).widened
        if self.floats and not self.integers and not dtype.is_float:
            return float32
        if self.compares and dtype.is_integer:
            numbers = [int(x) for x in operands if isinstance(x, int | np.integer)]
            for wider in (dtype, int32) if dtype.itemsize < int32.itemsize else (dtype,):
                low, high = wider.limits
                if all(low <= number <= high for number in numbers):
                    return wider
            return int64
        return dtype


def _enter(function: Callable[..., Any], op: Elementwise) -> None:
    TABLE[op.name] = op
    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = f"Elementwise: {op.meaning}."


def unary(name: str, meaning: str, *bodies: Body | None) -> Callable[[Operand], Tensor]:
    def function(x: Operand, /) -> Any:
        return op(x)

    _enter(function, op := Elementwise(name, meaning, *bodies))  # type: ignore[arg-type]
    return function


def binary(name: str, meaning: str, *bodies: Body | None, **options: Any) -> Callable[[Operand, Operand], Any]:
    def function(x: Operand, y: Operand, /) -> Any:
        return op(x, y)

    _enter(function, op := Elementwise(name, meaning, *bodies, **options))  # type: ignore[arg-type]
    return function
