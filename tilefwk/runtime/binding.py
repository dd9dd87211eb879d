"""From a caller's arguments to what a back end takes, and from its results back. Only the Signature is consulted."""

from __future__ import annotations

import json
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilefwk.dtypes import Array, TileOpFormat, as_dtype
from tilefwk.errors import BackendError, CapacityError, DTypeError, ShapeError, TraceError
from tilefwk.frontend.values.foreign import host_array, is_on_npu, is_torch
from tilefwk.frontend.values.scalar import scalar_kind
from tilefwk.frontend.values.sizes import check_range, match_shapes
from tilefwk.frontend.values.storage import MAX_BYTES, LogicalTensor, static
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.ir import returns
from tilefwk.ir.common import Buffer, FloatArg, Require, Signature, TensorType
from tilefwk.ir.packing import pack, unpack
from tilefwk.symbolic import Expr, Symbol, double_bits, evaluate, symbols_in

_KEPT_SHAPES = 256
_INT64 = range(-(1 << 63), 1 << 63)


class Bound(NamedTuple):
    arrays: dict[str, Array]  # The arguments that have data, as the caller laid them out.
    scalars: dict[str, Any]
    result_shapes: tuple[tuple[int, ...], ...]


class _Solution(NamedTuple):
    """What follows from a call's shapes and ints."""

    sizes: dict[str, int]
    result_shapes: tuple[tuple[int, ...], ...]


class Binder:
    """Checks arguments against a signature, and against the guards that need nothing but sizes."""

    def __init__(self, signature: Signature, guards: Sequence[Require] = ()) -> None:
        self.signature = signature
        known = set(signature.scalars)
        self._guards = [guard for guard in guards if symbols_in(guard.condition, *guard.values) <= known]
        self._solved: dict[tuple[Any, ...], _Solution] = {}
        self._returns = json.loads(signature.returns)

    def bind(self, values: Sequence[Any], needs_data: bool = True) -> Bound:
        """`values` has one entry for each of the signature's parameters."""
        arrays: dict[str, Array] = {}
        floats: dict[str, float] = {}
        key: list[Any] = []
        for param, value in zip(self.signature.params, values, strict=True):
            if isinstance(param, Buffer):
                array, shape = _unwrap(param, value)
                if array is not None:
                    arrays[param.name] = array
                elif needs_data:
                    raise _no_data(param.name, value)
                key.append(shape)
            elif isinstance(param, FloatArg):
                floats[param.name] = _as_float(param.name, value)
            else:
                key.append(_as_int(param.name, value))
        key += (double_bits(floats[name]) for name, _ in self.signature.doubles)
        solved = self._solved.get(frozen := tuple(key))
        if solved is None:
            if len(self._solved) >= _KEPT_SHAPES:
                self._solved.clear()
            solved = self._solved[frozen] = self._solve(key)
        for name in self.signature.written:
            if name in arrays:
                _check_writable(name, arrays[name])
        return Bound(arrays, solved.sizes | floats, solved.result_shapes)

    def _solve(self, key: list[Any]) -> _Solution:
        """`key` has the shape or the value of each tensor or int parameter, and then the bits of each double."""
        params = [param for param in self.signature.params if not isinstance(param, FloatArg)]
        sizes = {name: bits for (_, name), bits in zip(self.signature.doubles, key[len(params) :], strict=True)}
        shapes = []
        for param, entry in zip(params, key, strict=False):
            if isinstance(param, Symbol):
                check_range(param, entry)
                sizes[param.name] = entry
            else:
                shapes.append((param.name, param.type.shape, entry))
        match_shapes(shapes, sizes)
        try:
            for guard in self._guards:
                if not evaluate(guard.condition, sizes):
                    raise guard.error([evaluate(value, sizes) for value in guard.values])
            results = tuple(tuple(evaluate(size, sizes) for size in each.type.shape) for each in self.signature.results)
        except ZeroDivisionError:
            raise ShapeError(f"a size divides by zero at {sizes}; test the divisor first") from None
        for buffer, shape in zip(self.signature.results, results, strict=True):
            if min(shape, default=0) < 0:
                raise ShapeError(f"a result would have shape {list(shape)} at {sizes}; sizes cannot be negative")
            if math.prod(max(size, 1) for size in shape) * buffer.type.dtype.itemsize > MAX_BYTES:
                raise CapacityError(f"the byte count of a result of shape {list(shape)} overflows 64 bits")
        return _Solution(sizes, results)

    def stage(self, bound: Bound) -> dict[str, Array]:
        """What a back end takes: dense, packed arguments and fresh results."""
        arrays = {name: dense(pack(array)) for name, array in bound.arrays.items()}
        for buffer, shape in zip(self.signature.results, bound.result_shapes, strict=True):
            held = TensorType(buffer.type.dtype, shape).packed
            arrays[buffer.name] = np.empty(static(held.shape), held.dtype.numpy)
        return arrays

    def run(self, bound: Bound, execute: Callable[[dict[str, Array], dict[str, Any]], None]) -> list[Array]:
        """The results of `execute`. What it writes to a staged copy goes back to the caller's array."""
        arrays = self.stage(bound)
        execute(arrays, bound.scalars)
        for name in self.signature.written:
            if arrays[name] is not (given := bound.arrays[name]):
                given[...] = unpack(arrays[name], as_dtype(given.dtype), given.shape)
        results = zip(self.signature.results, bound.result_shapes, strict=True)
        return [unpack(arrays[buffer.name], buffer.type.dtype, shape) for buffer, shape in results]

    def nest(self, results: list[Any], make: Callable[[Any], Any]) -> Any:
        """What the kernel's function returned, with `make` of each result."""
        return returns.nest(self._returns, results, make)


def check_workspace(size: Expr, scalars: dict[str, Any]) -> None:
    try:
        overflows = not isinstance(size, int) and evaluate(size, scalars) > MAX_BYTES
    except ZeroDivisionError:  # A guard of the program is about to fail, and will say why.
        return
    if overflows:
        raise CapacityError(f"the byte count of the kernel's temporaries overflows 64 bits at {scalars}")


def result_maker(values: Sequence[Any]) -> Callable[[Array], Any]:
    """Results are of the kind of the first tensor passed. A packed weight has no other kind to be, so it has no say."""
    for value in values:
        if isinstance(value, np.ndarray):
            break
        if is_torch(value):
            return _as_torch
        if isinstance(value, Tensor) and value.format is TileOpFormat.ND:
            return _as_tensor
    return np.asarray


def _as_tensor(array: Array) -> Tensor:
    return Tensor.from_storage(LogicalTensor.of_array(array))


def _as_torch(array: Array) -> Any:
    """torch has no dtype of less than a byte, so such a result stays a Tensor."""
    tensor = _as_tensor(array)
    return tensor if tensor.dtype.per_byte > 1 else sys.modules["torch"].from_dlpack(tensor)


def dense(array: Array) -> Array:
    """`array`, or a copy that is contiguous, aligned and native-endian."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def argument_array(name: str, value: object) -> Array:
    """The memory of an argument that is not a Tensor."""
    try:
        array = np.asarray(value) if isinstance(value, np.generic) else host_array(value)
        if array is not None:
            as_dtype(array.dtype)
            return array
    except DTypeError as error:
        raise DTypeError(f"the argument {name}: {error.message}") from None
    raise DTypeError(f"{name} must be a tensor, not a {type(value).__name__}; make one with np.asarray(x, dtype)")


def _unwrap(param: Buffer, value: Any) -> tuple[Array | None, tuple[int, ...]]:
    """An argument's stored array and its logical shape."""
    wanted = param.type
    if type(value) is np.ndarray and value.dtype == wanted.dtype.numpy and wanted.format is TileOpFormat.ND:
        return value, value.shape
    if isinstance(value, Tensor):
        storage = value._held
        if storage.cell is not None or storage.unwritten is not None:
            storage.elements()  # It raises for a traced tensor, and for unwritten elements.
        array, dtype, format, shape = storage.array, storage.dtype, storage.format, static(storage.type.shape)
    elif is_on_npu(value) or (is_torch(value) and value.is_meta):
        array, dtype, format, shape = None, as_dtype(value.dtype), TileOpFormat.ND, tuple(value.shape)
    else:
        array = argument_array(param.name, value)
        dtype, format, shape = as_dtype(array.dtype), TileOpFormat.ND, array.shape
    if dtype is not wanted.dtype:
        raise DTypeError(f"{param.name} must be {wanted.dtype}, but is {dtype}; convert it with astype")
    if format is not wanted.format:
        convert = f"tw.to_{wanted.format.name.lower()}"
        raise DTypeError(f"{param.name} must be {wanted.format.name}, but is {format.name}; convert it with {convert}")
    return array, shape


def _no_data(name: str, value: object) -> BackendError:
    if is_on_npu(value):
        return BackendError(f"{name} is on an NPU; use backend='npu', or pass {name}.cpu()")
    return BackendError(f"{name} has a shape but no data; pass an array, or call compile instead")


def _check_writable(name: str, array: Array) -> None:
    if not array.flags.writeable:
        raise TraceError(f"the argument {name} is read-only, but is written; pass a writable copy")
    if not array.flags.forc and repeats_elements(array):
        raise TraceError(f"the argument {name} is written, but its elements overlap each other; pass a copy")


def repeats_elements(array: Array) -> bool:
    """None overlap if each axis, from the narrowest step up, steps past all that the earlier ones reach."""
    reach = array.itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(array.strides, array.shape, strict=True)):
        if size > 1 and stride < reach:  # Interleaved, at least: only the addresses can tell.
            steps = [np.arange(count) * step for count, step in zip(array.shape, array.strides, strict=True)]
            addresses = np.sort(sum(np.ix_(*steps)), axis=None)
            return bool((np.diff(addresses) < array.itemsize).any())
        reach += stride * (size - 1)
    return False


def _as_int(name: str, value: Any) -> int:
    try:
        number = int(operator.index(value))
    except TypeError:
        raise DTypeError(f"{name} must be an int, not {value!r}") from None
    if number not in _INT64:
        raise CapacityError(f"{name} is {number}, which does not fit 64 bits")
    return number


def _as_float(name: str, value: Any) -> float:
    if scalar_kind(value) is None and getattr(value, "ndim", None) != 0:
        raise DTypeError(f"{name} must be a float, not {value!r}")
    return float(value)
