"""DLPack exchange of host arrays, with no copy.

NumPy makes and consumes the capsules, so their lifetimes are its business. It lacks ml_dtypes' floats, which therefore
cross it as unsigned integers, with the type in the capsule changed on the way. Those of 4 bits cross two to a byte, as
torch has them, so they alone are copied.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from tilefwk.dtypes import Array, as_dtype, bfloat16, float4_e2m1fn, float8_e4m3fn, float8_e5m2, float8_e8m0fnu, int4
from tilefwk.errors import DTypeError, ShapeError, UnsupportedError
from tilefwk.ir.packing import pack, unpack

CPU_DEVICE = (1, 0)  # What `__dlpack_device__` gives for host memory.

_MAJOR_VERSION = 1
_HOST_DEVICES = {1, 3, 11}  # The CPU, and host memory pinned by CUDA or ROCm.
_UINT = 1
_TYPE_NAMES = {0: "int", _UINT: "uint", 2: "float", 5: "complex", 6: "bool"}
_CODES = {bfloat16: 4, float8_e4m3fn: 10, float8_e5m2: 12, float8_e8m0fnu: 14, float4_e2m1fn: 17}
_FOREIGN = {(code, dtype.bits, dtype.per_byte): dtype for dtype, code in _CODES.items()}  # By code, bits and lanes.
_LEGACY, _VERSIONED = b"dltensor", b"dltensor_versioned"


class _TensorHead(ctypes.Structure):
    """The start of a DLTensor, which is itself the start of a legacy DLManagedTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
    )


class _VersionedHead(ctypes.Structure):
    """The start of a DLManagedTensorVersioned."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _TensorHead),
    )


# Prototypes of our own: the attributes of ctypes.pythonapi are shared with every other library in the process.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_capsule(x: object) -> bool:
    return type(x).__name__ == "PyCapsule"


def import_array(x: Any, require_alignment: int = 0, require_contiguous: bool = False) -> Array:
    """The memory of `x`, which has `__dlpack__` or is a capsule, as an array that keeps its producer alive.

    Strides are kept, and the array is read-only if the producer says so. `require_alignment` is in bytes.
    """
    if require_alignment < 0:
        raise ShapeError(f"require_alignment is a number of bytes, or 0 for none, not {require_alignment}")
    array = _view(x) if isinstance(x, np.ndarray) else _consume(x if is_capsule(x) else _ask_for_capsule(x))
    if require_alignment and array.size and (excess := array.ctypes.data % require_alignment):
        raise ShapeError(
            f"the data starts {excess} bytes past a multiple of {require_alignment}, the required alignment; "
            "pass a copy that is aligned"
        )
    if require_contiguous and not array.flags.c_contiguous:
        strides = [stride // array.itemsize for stride in array.strides]
        raise ShapeError(
            f"shape {list(array.shape)} with strides {strides} is not contiguous; "
            "pass np.ascontiguousarray(x), or x.contiguous() in torch"
        )
    return array


def export_capsule(
    array: Array,
    *,
    stream: object = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """`array.__dlpack__(...)`, with ml_dtypes' floats. As the protocol has it, a refusal is a BufferError.

    With `copy=None` there are two cases for a copy: negative strides, on which some consumers abort the process, and
    read-only data for a legacy consumer, which could not be told.
    """
    if stream is not None:
        raise BufferError(f"host memory has no streams, so stream must be None, not {stream!r}")
    if dl_device is not None and tuple(dl_device) != CPU_DEVICE:
        raise BufferError(f"the data is on the host, DLPack device {CPU_DEVICE}, and cannot go to {tuple(dl_device)}")
    dtype = as_dtype(array.dtype)
    if dtype is int4 or (1, *array.shape)[-1] % dtype.per_byte:
        shown = f"{dtype} {list(array.shape)}"
        raise BufferError(f"{shown} cannot be shared by DLPack; convert it with astype, or use tw.bitcast")
    if dtype.per_byte > 1:
        array, copy = pack(array), _must_copy(copy, "has to be packed, two elements to a byte")
    if min(array.strides, default=0) < 0:
        axes = list(zip(array.shape, array.strides, strict=True))
        if not array.size or all(size == 1 or stride >= 0 for size, stride in axes):
            array = np.lib.stride_tricks.as_strided(_bits(array), strides=[abs(s) for _, s in axes]).view(array.dtype)
        else:
            copy = _must_copy(copy, "has negative strides")
    if not array.flags.writeable and (max_version is None or max_version[0] < _MAJOR_VERSION):
        copy = _must_copy(copy, "is read-only, which only a versioned capsule can say")
    capsule = _bits(array).__dlpack__(max_version=max_version, copy=copy)
    if dtype in _CODES:
        _retype(_head(capsule), _CODES[dtype], dtype.bits, dtype.per_byte)
    return capsule


def _must_copy(copy: bool | None, reason: str) -> bool:
    if copy is False:
        raise BufferError(f"the tensor {reason}; allow a copy")
    return True


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}") if as_dtype(array.dtype) in _CODES else array


def _retype(head: Any, code: int, bits: int, lanes: int) -> None:
    head.code, head.bits, head.lanes = code, bits, lanes


def _view(array: Array) -> Array:
    as_dtype(array.dtype)
    if not array.dtype.isnative:
        raise DTypeError(f"{array.dtype} has a foreign byte order; convert with x.astype('{array.dtype.name}')")
    return array.view(np.ndarray)


def _ask_for_capsule(producer: Any) -> Any:
    kind = type(producer).__name__
    if not hasattr(producer, "__dlpack__"):
        raise DTypeError(f"a {kind} is not a DLPack capsule and has no __dlpack__; convert it with np.asarray(x)")
    if hasattr(producer, "is_neg") and producer.is_neg():
        # torch would export the memory and drop the sign.
        raise UnsupportedError("the tensor is negated lazily, which DLPack cannot say; pass x.resolve_neg()")
    try:
        try:
            return producer.__dlpack__(max_version=(_MAJOR_VERSION, 0))
        except TypeError:  # A producer from before DLPack 1.0.
            return producer.__dlpack__()
    except (BufferError, RuntimeError, ValueError) as error:
        raise UnsupportedError(f"the {kind} cannot be shared through DLPack: {error}") from error


def _head(capsule: Any) -> Any:
    name = _capsule_name(capsule)
    if name == _LEGACY:
        return _TensorHead.from_address(_capsule_pointer(capsule, name))
    if name != _VERSIONED:
        raise DTypeError(f"a capsule named {name!r} was used before, or is not a DLPack one; make a new one")
    managed = _VersionedHead.from_address(_capsule_pointer(capsule, name))
    if managed.major != _MAJOR_VERSION:
        raise UnsupportedError(f"the capsule is of DLPack {managed.major}; ask its producer for max_version=(1, 0)")
    return managed.tensor


def _type_name(head: Any) -> str:
    if head.lanes == 1 and head.code in _TYPE_NAMES:
        return f"{_TYPE_NAMES[head.code]}{head.bits}".replace("bool8", "bool")
    return f"DLPack type {head.code} of {head.lanes} x {head.bits} bits"


def _consume(capsule: Any) -> Array:
    head, is_legacy = _head(capsule), _capsule_name(capsule) == _LEGACY
    if head.device_type not in _HOST_DEVICES:
        raise UnsupportedError(f"the tensor is on DLPack device type {head.device_type}; move it to the host: x.cpu()")
    given = head.code, head.bits, head.lanes
    dtype = _FOREIGN.get(given) or as_dtype(_type_name(head))
    if given in _FOREIGN:
        _retype(head, _UINT, 8 * dtype.itemsize, 1)
    try:
        array = np.from_dlpack(_Offer(capsule))
    finally:
        _retype(head, *given)  # The producer may hand the same record out again.
    if dtype.per_byte == 1:
        return (np.asarray(_Writable(array)) if is_legacy else array).view(dtype.numpy)
    array = np.atleast_1d(array)
    elements = unpack(array, dtype, (*array.shape[:-1], array.shape[-1] * dtype.per_byte))
    elements.flags.writeable = False  # A write would not reach the producer.
    return elements


class _Offer:
    """A capsule, in the form that np.from_dlpack takes."""

    def __init__(self, capsule: Any) -> None:
        self.capsule = capsule

    def __dlpack__(self, /, **options: object) -> Any:
        return self.capsule


class _Writable:
    """NumPy takes a legacy capsule as read-only, but the protocol bars putting read-only data in one."""

    def __init__(self, array: Array) -> None:
        self.owner = array
        self.__array_interface__ = {**array.__array_interface__, "data": (array.ctypes.data, False)}
