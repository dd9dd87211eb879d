"""What the IRs share: the calling convention, run-time scalars and guards."""

from __future__ import annotations

import enum
from dataclasses import field
from typing import TypeAlias

import numpy as np

from tilefwk.dtypes import Array, CachePolicy, DataType, TileOpFormat, uint8
from tilefwk.errors import BackendError, BoundsError, CapacityError, Error, Location, ShapeError
from tilefwk.frozen import frozen
from tilefwk.symbolic import Expr, Symbol, ceil_div, product
from tilefwk.target import FRACTAL_ROWS, L2_LINE_BYTES, block_elements

MAX_RANK = 8

Dims: TypeAlias = tuple[Expr, ...]


def dense_strides(shape: Dims) -> Dims:
    """Row-major strides, in elements."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def with_axis(dims: Dims, axis: int, extent: Expr) -> Dims:
    """`dims` with `extent` in place of one axis."""
    return tuple(extent if position == axis % len(dims) else dim for position, dim in enumerate(dims))


def in_whole_lines(size: Expr) -> Expr:
    """Bytes of GM, rounded up to lines of L2."""
    return ceil_div(size, L2_LINE_BYTES) * L2_LINE_BYTES


@frozen
class TensorType:
    dtype: DataType
    shape: Dims
    format: TileOpFormat = TileOpFormat.ND

    @property
    def stored_shape(self) -> Dims:
        """The dense array in memory. NZ stores [..., R, C] as [..., C/C0, R/16, 16, C0], padded with zeros."""
        if self.format is TileOpFormat.ND:
            return self.shape
        *batch, rows, cols = self.shape
        width = block_elements(self.dtype)
        return (*batch, ceil_div(cols, width), ceil_div(rows, FRACTAL_ROWS), FRACTAL_ROWS, width)

    @property
    def packed(self) -> TensorType:
        """What a device holds. Elements that share bytes are just those bytes: see `ir.packing`."""
        if self.dtype.per_byte == 1:
            return self
        *outer, last = self.shape or (1,)
        return TensorType(uint8, (*outer, ceil_div(last, self.dtype.per_byte)))

    @property
    def nbytes(self) -> Expr:
        return product(self.packed.stored_shape) * self.dtype.itemsize


@frozen
class Buffer:
    """A dense tensor in global memory (GM) that crosses the program's boundary."""

    name: str
    type: TensorType
    policy: CachePolicy | None = None


@frozen
class FloatArg:
    """A float that is passed at run time. Cores get it as a float32."""

    name: str


# A number that an op or an instruction takes. It is converted to the dtype of the elements it meets.
Scalar: TypeAlias = Expr | float | FloatArg


def exactly(value: object) -> object:
    """What to compare in a number's place. As floats, 0.0 equals -0.0 and NaN differs from itself."""
    return repr(value) if isinstance(value, float) else value


@frozen
class Constant:
    """A tensor whose elements are part of the program. `data` is contiguous, packed and in the stored shape.

    A weight on torch's meta device has none. A program with such a constant can be compiled and timed, but not run.
    """

    buffer: Buffer
    data: Array | None

    @property
    def elements(self) -> Array:
        if self.data is None:
            raise BackendError(
                f"the weight {self.buffer.name} has a shape but no data, so the program can be profiled, but not run "
                "or exported; import the model from the CPU and not from the meta device"
            )
        return self.data

    def __hash__(self) -> int:
        return hash(self.buffer)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant) or self.buffer != other.buffer:
            return False
        if self.data is other.data or self.data is None or other.data is None:
            return self.data is other.data
        return np.array_equal(self.data.reshape(-1).view(np.uint8), other.data.reshape(-1).view(np.uint8))


@frozen
class Signature:
    """How a program is called. Buffers, symbols and float arguments all have distinct names.

    The caller passes `params` in order, gives every symbol in `sizes` the value that the arguments' shapes imply, and
    allocates `results`, whose shapes depend only on those symbols and on the int parameters. No two buffers overlap
    if either is written.
    """

    name: str
    params: tuple[Buffer | Symbol | FloatArg, ...]
    sizes: tuple[Symbol, ...] = ()
    results: tuple[Buffer, ...] = ()
    written: tuple[str, ...] = ()  # The parameters that the program writes.
    constants: tuple[Constant, ...] = ()
    returns: str = "null"  # How the results nest in what a Python caller gets back: see `ir.returns`.
    # Each float parameter that the host needs as a double, and the one of `sizes` that takes that double's bits.
    doubles: tuple[tuple[str, str], ...] = ()
    deterministic: bool = True  # If not, floats may be summed in any order, and two calls may differ in rounding.
    propagate_nan: bool = True  # If not, the ReLU of a product may make 0 of NaN.

    @property
    def arguments(self) -> tuple[Buffer, ...]:
        return tuple(param for param in self.params if isinstance(param, Buffer))

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (*self.arguments, *self.results, *(constant.buffer for constant in self.constants))

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        """The results, and then the parameters that are written."""
        arguments = {buffer.name: buffer for buffer in self.arguments}
        return (*self.results, *(arguments[name] for name in self.written))

    @property
    def scalars(self) -> tuple[Symbol | FloatArg, ...]:
        return (*self.sizes, *(param for param in self.params if not isinstance(param, Buffer)))


class Failure(enum.Enum):
    """What a failed guard raises."""

    SHAPE = "shape"
    BOUNDS = "bounds"
    CAPACITY = "capacity"

    @property
    def error(self) -> type[Error]:
        return {"shape": ShapeError, "bounds": BoundsError, "capacity": CapacityError}[self.value]


@frozen
class Require:
    """A guard. Each `{}` in the message stands for the next of `values`.

    On the host a failed guard ends the program. A kernel cannot stop its partners, so on a device it records the
    failure for the host to report and runs on; the compiler keeps the accesses that follow inside their buffers.
    """

    condition: Expr
    failure: Failure
    message: str
    values: Dims = ()
    location: Location | None = field(default=None, compare=False)

    def error(self, values: list[int]) -> Error:
        first, *pieces = self.message.split("{}", len(values))
        text = first + "".join(f"{value}{piece}" for value, piece in zip(values, pieces, strict=False))
        return self.failure.error(text, self.location)
