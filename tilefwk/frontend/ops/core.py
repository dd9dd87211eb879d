"""What every op is built from: applying a primitive, coercing operands, and broadcasting under guards."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from tilefwk.dtypes import Array, DataType, TileOpFormat, as_dtype, bool_, category, float32, int32
from tilefwk.errors import AxisError, DTypeError, ShapeError, TraceError
from tilefwk.frontend.methods import PROVIDED, provide
from tilefwk.frontend.trace.guards import proves, require, simplify
from tilefwk.frontend.trace.paths import whole
from tilefwk.frontend.trace.recorder import current
from tilefwk.frontend.values import storage
from tilefwk.frontend.values.edges import common_part
from tilefwk.frontend.values.foreign import host_array
from tilefwk.frontend.values.scalar import (
    Index,
    Number,
    RunTimeNumber,
    SymbolicFloat,
    as_expr,
    from_expr,
    scalar_kind,
)
from tilefwk.frontend.values.storage import LogicalTensor
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.ir.common import Dims, Failure, FloatArg, TensorType
from tilefwk.ir.graph.ops import Bitcast, Broadcast, Cast, Full, Op
from tilefwk.nested import leaves
from tilefwk.numerics import cast, widen
from tilefwk.symbolic import Expr, Symbol, equal, less_equal

__all__ = [
    "Index",
    "Number",
    "Operand",
    "ShapeLike",
    "apply",
    "as_dims",
    "as_expr",
    "as_tensor",
    "as_widened",
    "broadcast",
    "broadcast_shapes",
    "copy",
    "cut_to_match",
    "dims",
    "expand",
    "from_expr",
    "full",
    "normalize_axes",
    "normalize_axis",
    "on_device",
    "proves",
    "require",
    "scalar_kind",
    "simplify",
]

Operand: TypeAlias = Any  # A Tensor, any DLPack producer, a nested list or a Number.
ShapeLike: TypeAlias = Index | Expr | Iterable[Index | Expr]

DEFAULT_DTYPES: dict[type | None, DataType] = {bool: bool_, int: int32, float: float32}


def apply(op: Op, *inputs: Tensor) -> Tensor:
    """A fresh tensor: computed if the inputs hold data, recorded in a kernel, and otherwise only a shape."""
    return Tensor.from_storage(storage.compute(op, *(tensor._held for tensor in inputs)))


def call(name: str, body: Callable[..., Tensor], *inputs: Tensor, rises: bool = False) -> Tensor:
    """`body` of `inputs`, which a kernel records as one library op."""

    def on_storages(*storages: LogicalTensor) -> LogicalTensor:
        return body(*map(Tensor.from_storage, storages))._held

    return Tensor.from_storage(storage.call(name, on_storages, *(tensor._held for tensor in inputs), rises=rises))


@provide
def copy(x: Operand) -> Tensor:
    """The same elements in memory of their own."""
    return Tensor.from_storage(storage.duplicate(as_tensor(x)._held))


def on_device(x: Tensor, device: object) -> Tensor:
    """For the array API's `device=`."""
    return x if device is None else x.to(device)


def dims(x: Tensor) -> Dims:
    return x._held.type.shape


@provide
def as_tensor(x: Operand, dtype: DataType | None = None) -> Tensor:
    """`x` as a tensor, on its own memory if it has any. Numbers and lists have no dtype, and take `dtype`."""
    if isinstance(x, Tensor):
        return x if x._held.frame is None else Tensor.from_storage(storage.valid_part(x._held))
    if kind := scalar_kind(x):
        return full((), x, dtype or DEFAULT_DTYPES[kind])
    if isinstance(x, list | tuple | range):
        return _tensor_of_list(x, dtype)
    if (array := host_array(x)) is None:
        raise DTypeError(f"a tensor, an array or a number is needed here, not a {type(x).__name__}")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
        array.flags.writeable = False
    return Tensor.from_storage(LogicalTensor.of_array(array))


def as_widened(x: Operand) -> Tensor:
    """`x` as a tensor that can be computed with, which one of a storage dtype is not."""
    tensor = as_tensor(x)
    return apply(Cast(tensor.dtype.widened), tensor) if tensor.dtype.is_storage else tensor


def _tensor_of_list(values: Iterable[Any], dtype: DataType | None) -> Tensor:
    """Nested lists are one constant, unless they hold a run-time number, as `x.shape` may."""
    parts = [leaf for _, leaf in leaves(values)] if current() else []
    if any(isinstance(part, Tensor) and part.data is None for part in parts):
        raise TraceError("a list of tensors is not a tensor in a kernel; join them with tw.stack")
    if not any(isinstance(part, RunTimeNumber) for part in parts):
        return from_elements(array_of(values, dtype))
    if None in (kinds := set(map(scalar_kind, parts))):
        raise DTypeError("a list with a run-time number can hold only numbers; join tensors with tw.stack")
    dtype = dtype or max((DEFAULT_DTYPES[kind] for kind in kinds), key=category)
    result: Tensor = PROVIDED["stack"]([as_tensor(entry, dtype) for entry in values])
    return result


def array_of(values: object, dtype: DataType | None) -> Array:
    """A new array of Python numbers."""
    try:
        array = np.array(values)
        array = widen(array) if array.itemsize == 1 else array
    except ValueError:
        raise ShapeError("the nested lists are not all of one length") from None
    kind = {"b": bool, "i": int, "u": int, "f": float, "V": float}.get(array.dtype.kind)
    if kind is None:
        raise DTypeError("the values must be numbers that fit 64 bits")
    dtype = dtype or DEFAULT_DTYPES[kind]
    if kind is int and array.size:
        _check_fits(int(array.min()), dtype)
        _check_fits(int(array.max()), dtype)
    return np.asarray(cast(array, dtype))


def from_elements(array: Array, format: TileOpFormat = TileOpFormat.ND, shape: Dims | None = None) -> Tensor:
    """A writable tensor that takes over `array`. A packed array comes with its logical `shape`."""
    type_ = storage.checked(TensorType(as_dtype(array.dtype), shape or array.shape, format))
    if trace := current():
        return Tensor.from_storage(LogicalTensor.of_value(trace, trace.constant(type_, array)))
    return Tensor.from_storage(LogicalTensor(type_, array=array))


def _check_fits(value: Expr, dtype: DataType) -> None:
    if not dtype.is_integer or (dtype is DataType.int64 and not isinstance(value, int)):
        return
    low, high = dtype.limits
    message = f"{{}} does not fit {dtype}, which holds {low} to {high}; convert the tensor with astype"
    if isinstance(value, int) and not low <= value <= high:
        raise DTypeError(message.format(value))
    require(less_equal(low, value), message, value, failure=Failure.CAPACITY)
    require(less_equal(value, high), message, value, failure=Failure.CAPACITY)


def full(shape: Dims, value: Any, dtype: DataType) -> Tensor:
    """A tensor of one number."""
    if scalar_kind(value) is not float:
        number = as_expr(value)
        _check_fits(number, dtype)
        if isinstance(number, int) and number.bit_length() > 63 and not dtype.is_integer:
            return apply(Full(dtype, shape, float(number)))
        return apply(Full(dtype, shape, number))
    if not isinstance(value, SymbolicFloat):
        return apply(Full(dtype, shape, float(value)))
    if isinstance(argument := value.source, FloatArg):
        if (trace := current()) is None or not any(argument is own for own in trace.floats):
            raise TraceError(f"{argument.name} is an argument of another kernel; pass it to this one too")
        return apply(Full(dtype, shape, argument))
    element = _computed(value)
    return apply(Broadcast(shape), element if dtype is float32 else apply(Cast(dtype), element))


def _computed(value: SymbolicFloat) -> Tensor:
    """A run-time float as a float32 tensor of rank 0."""
    if (bits := value.float32_bits()) is not None:
        return apply(Bitcast(float32), apply(Full(int32, (), bits)))
    if value.source is not None:
        return as_tensor(value.source)
    first, *rest = value.operands
    if value.function == "float":
        return full((), first, float32)
    leader = full((), first, bool_ if value.function == "where" else float32)
    # Constants stay numbers, so that the ops can see an exponent of 2 or of -0.5.
    others = [x if isinstance(x, int | float) and value.function == "pow" else full((), x, float32) for x in rest]
    result: Tensor = PROVIDED[value.function](leader, *others)
    return result


@provide
def read_float_bits(value: Operand) -> Expr:
    """The bits of a float32, as a run-time int."""
    return as_expr(apply(Bitcast(int32), as_tensor(value).astype(float32)).item())


@provide
def compare_floats(relation: str, a: Number, b: Number) -> Any:
    return PROVIDED[relation](full((), a, float32), full((), b, float32)).item()


def as_sizes(shape: ShapeLike) -> Dims:
    """A size or several, unchecked."""
    is_one = not isinstance(shape, Iterable) or getattr(shape, "ndim", 1) == 0
    return (as_expr(shape),) if is_one else tuple(map(as_expr, shape))  # type: ignore[arg-type]


def as_dims(shape: ShapeLike) -> Dims:
    sizes = as_sizes(shape)
    for size in sizes:
        require(less_equal(0, size), "a size is {}, but cannot be negative", size)
    return sizes


def normalize_axis(axis: int, ndim: int) -> int:
    try:
        axis = operator.index(axis)
    except TypeError:
        raise DTypeError(f"an axis is an int, not {axis!r}") from None
    if not -ndim <= axis < ndim:
        raise AxisError(f"there is no axis {axis} in a tensor of rank {ndim}; axes run from {-ndim} to {ndim - 1}")
    return axis % ndim


def normalize_axes(axes: int | Iterable[int] | None, ndim: int) -> tuple[int, ...]:
    """The axes in the order given, counted from 0. None is all of them."""
    given = range(ndim) if axes is None else tuple(axes) if isinstance(axes, Iterable) else (axes,)
    found = tuple(normalize_axis(axis, ndim) for axis in given)
    if len(set(found)) != len(found):
        raise ShapeError(f"the axes {list(given)} name one axis twice")
    return found


def placeholders(shape: Dims) -> str:
    """A shape in a guard's message."""
    return f"[{', '.join(['{}'] * len(shape))}]"


def _require_broadcast(size: Expr, wanted: Expr, shape: Dims, other: Dims, verb: str) -> None:
    if size == wanted:
        return
    remedy = "sizes must be equal, or 1"
    if len(shape) != len(other) and verb == "with":
        remedy = "axes line up from the last, so keep a reduced axis with keepdims=True, or add one with x[:, None]"
    elif not (isinstance(size, int | Symbol) and isinstance(wanted, int | Symbol)):
        remedy = (
            "a slice or a view ends where its tensor does, and a symbolic size never broadcasts; "
            "size the other tensor from its valid_shape, or use tw.pad or tw.assemble"
        )
    elif not (isinstance(size, int) and isinstance(wanted, int)):
        remedy = "a symbolic size never broadcasts, so declare an axis that should as the constant 1"
    message = f"cannot broadcast {placeholders(shape)} {verb} {placeholders(other)}: {remedy}"
    condition = equal(size, wanted)
    if condition == 0:
        raise ShapeError(message.format(*shape, *other))
    require(condition, message, *shape, *other)


def broadcast_shapes(*shapes: Dims) -> Dims:
    result: Dims = ()
    for shape in shapes:
        rank = max(len(result), len(shape))
        pairs = list(zip(*((1,) * (rank - len(each)) + each for each in (result, shape)), strict=True))
        for have, size in pairs:
            if have != 1 and size != 1:
                _require_broadcast(have, size, result, shape, "with")
        result = tuple(size if have == 1 else have for have, size in pairs)
    return result


def expand(x: Tensor, shape: Dims) -> Tensor:
    """`x` repeated to `shape`: `x` itself or a view of it."""
    have = dims(x)
    if have == shape:
        return x
    if len(have) > len(shape):
        raise ShapeError(f"cannot broadcast {list(have)} to {list(shape)}, which has fewer axes")
    for size, wanted in zip(reversed(have), reversed(shape), strict=False):
        if size != 1:
            _require_broadcast(size, wanted, have, shape, "to")
    repeats = len(have) < len(shape) or any(a == 1 and b != 1 for a, b in zip(have, shape, strict=True))
    return Tensor.from_storage(storage.view(x._held, Broadcast(shape) if repeats else whole(shape)))


def cut_to_match(x: Tensor, *others: Tensor) -> Tensor:
    """`x`, or a view of it that ends at the edges which have cut `others` short."""
    if not any(other._held._uncut for other in others):
        return x
    own = storage.extents_of(x._held)
    part = tuple(map(simplify, common_part(own, [storage.extents_of(other._held) for other in others])))
    if part == own.valid:
        return x
    return Tensor.from_storage(storage.with_uncut(storage.view(x._held, whole(part)), own.uncut))


def broadcast(*tensors: Tensor) -> list[Tensor]:
    shape = broadcast_shapes(*map(dims, tensors))
    return [expand(tensor, shape) for tensor in tensors]
