"""Tensor: a variable that holds a storage."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tilefwk.dtypes import Array, CachePolicy, DataType, TileOpFormat
from tilefwk.errors import BackendError, DTypeError, ShapeError, TraceError, UnsupportedError
from tilefwk.frontend.hints import no_attribute
from tilefwk.frontend.location import entry_point
from tilefwk.frontend.methods import GIVE_ARRAYS, PROVIDED, op_for
from tilefwk.frontend.trace.recorder import current, current_run
from tilefwk.frontend.values import dlpack, einops_backend
from tilefwk.frontend.values.declarations import FRESH_PREFIX, Annotation, Dim, declared_type
from tilefwk.frontend.values.foreign import borrow
from tilefwk.frontend.values.scalar import Index, SymbolicFloat, scalar_kind
from tilefwk.frontend.values.shape import Shape
from tilefwk.frontend.values.storage import LogicalTensor, compute
from tilefwk.ir.graph.ops import Empty
from tilefwk.symbolic import Symbol

ARRAY_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")

_ids = itertools.count()

_Operator: TypeAlias = Callable[["Tensor", Any], "Tensor"]


def _method(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: Any, **options: Any) -> Tensor:
        result: Tensor = PROVIDED[name](self, *args, **options)
        return result

    method.__doc__ = f"`tw.{name}` of this tensor."
    return method


def _reduction(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, axis: Any = None, **options: Any) -> Tensor:
        given = {key: value for key, value in options.items() if value is not None}  # np.sum(t) passes out=None.
        result: Tensor = PROVIDED[name](self, axis=axis, **given)
        return result

    method.__doc__ = f"`tw.{name}` of this tensor."
    return method


def _operator(name: str, reflected: bool = False) -> _Operator:
    def method(self: Tensor, other: Any) -> Any:
        is_operand = isinstance(other, Tensor | list | tuple) or scalar_kind(other) or hasattr(other, "__dlpack__")
        return PROVIDED[name](*((other, self) if reflected else (self, other))) if is_operand else NotImplemented

    return method


def _operators(name: str) -> tuple[_Operator, _Operator, _Operator]:
    """The plain, reflected and in-place forms."""

    def in_place(self: Tensor, other: Any) -> Tensor:
        PROVIDED["store_result"](self, PROVIDED[name](self, other))
        return self

    return _operator(name), _operator(name, reflected=True), in_place


class Tensor:
    """A variable whose storage is a `LogicalTensor`.

    `Tensor(dtype, shape)` has a shape and no data; inside a kernel it declares a temporary. A size is an int, an
    expression, a symbol's name, or -1 for a fresh symbol. `Tensor[dtype, *sizes]` annotates a kernel's argument.
    """

    __slots__ = ("__weakref__", "_id", "_storage")

    def __init__(
        self,
        dtype: object = None,
        shape: Sequence[Dim] | None = None,
        name: str = "",
        format: TileOpFormat = TileOpFormat.ND,
        data: object = None,
    ) -> None:
        if einops_backend.HOST in sys.modules:
            einops_backend.register(Tensor)
        self._id = next(_ids)
        self._storage: LogicalTensor | None = None
        if dtype is None and shape is None and data is None:
            return
        if dtype is None or shape is None:
            raise ShapeError("Tensor takes a dtype and a shape; to wrap an array, use tw.from_dlpack(array)")
        type_ = declared_type(dtype, shape, format)
        if data is not None or current_run() is None:
            self._storage = LogicalTensor(type_)
        elif type_.format is TileOpFormat.NZ:
            raise UnsupportedError("a temporary cannot be NZ; leave out the format")
        elif any(isinstance(size, Symbol) and size.name.startswith(FRESH_PREFIX) for size in type_.shape):
            raise ShapeError("a temporary needs a value for every size, so none can be -1")
        else:
            self._storage = compute(Empty(type_.dtype, type_.shape))
            if self._storage.array is None and self._storage.cell is None:
                raise ShapeError(f"the sizes {list(type_.shape)} have no values here; take them from x.shape")
        self.name = name
        if data is not None:
            self.data = data

    @classmethod
    @entry_point
    def __class_getitem__(cls, key: Any) -> Any:
        return Annotation.of(*key) if isinstance(key, tuple) else Annotation.of(key)

    if not TYPE_CHECKING:  # A type checker would let every name pass.

        def __getattr__(self, name: str) -> Any:
            raise no_attribute("a Tensor", name)

    # The slot

    @classmethod
    def from_storage(cls, storage: LogicalTensor | None) -> Tensor:
        """A new variable on `storage`."""
        if not isinstance(storage, LogicalTensor | None):
            raise DTypeError(f"from_storage takes a tensor's .storage, not a {type(storage).__name__}")
        tensor = cls()
        tensor._storage = storage
        return tensor

    def __copy__(self) -> Tensor:
        return Tensor.from_storage(self._storage)

    def __deepcopy__(self, memo: object) -> Tensor:
        if self._storage is None:
            return Tensor()
        twin = self.copy()
        twin.name, twin._held.policy = self.name, self._held.policy
        return twin

    @property
    def id(self) -> int:
        return self._id

    @property
    def is_empty(self) -> bool:
        return self._storage is None

    @property
    def storage(self) -> LogicalTensor | None:
        return self._storage

    def get_storage(self, read_slot: bool = True) -> LogicalTensor | None:
        """The storage. `read_slot` records a read, which makes it an input of the enclosing loop; False only peeks."""
        if read_slot and self._storage is not None and self._storage.cell is not None and (trace := current()):
            trace.load(self._storage.cell)
        return self._storage

    @property
    def _held(self) -> LogicalTensor:
        """The storage of a tensor that must have one."""
        if self._storage is None:
            raise ShapeError("this Tensor is empty: it has no dtype or shape; give it a value with t.assign(u)")
        return self._storage

    def _rebind(self, storage: LogicalTensor | None) -> None:
        """Take `storage` as it is."""
        self._storage = storage

    def assign(self, other: Any) -> Tensor:
        """Take `other`'s storage, keeping this id and name. On a kernel's argument, write the argument."""
        if self._storage is not None and self._storage.is_argument:
            self[...] = other
            return self
        name = self.name
        storage = (other if isinstance(other, Tensor) else PROVIDED["as_tensor"](other)).get_storage()
        if storage is not None and storage.is_argument:  # The variable is not the argument, only a view of it.
            storage = replace(storage, is_argument=False, base=storage)
        self._storage = storage
        if name and storage is not None:
            storage.name = name
        return self

    def move(self, other: Tensor) -> Tensor:
        """`assign`, leaving `other` empty."""
        if other is not self:
            self.assign(other)
            other._storage = None
        return self

    # What it is

    @property
    def dtype(self) -> DataType:
        return self._held.dtype

    @property
    def shape(self) -> Shape:
        return self._held.shape

    @property
    def valid_shape(self) -> Shape:
        """The part of a `view` that lies inside its parent. Ops work on this part."""
        return self._held.valid_shape

    @property
    def strides(self) -> Shape:
        """In elements."""
        array = self._held.array
        if array is None or self.format is TileOpFormat.NZ or not array.size:
            return Shape(self._held.strides)
        return Shape(stride // array.itemsize for stride in array.strides)

    @property
    def ndim(self) -> int:
        return 0 if self._storage is None else len(self._storage.type.shape)

    @property
    def format(self) -> TileOpFormat:
        return TileOpFormat.ND if self._storage is None else self._storage.format

    @property
    def name(self) -> str:
        return "" if self._storage is None else self._storage.name

    @name.setter
    def name(self, name: str) -> None:
        self._held.name = str(name)

    def numel(self) -> Index:
        return self.shape.numel()

    @property
    def size(self) -> Index:
        return self.numel()

    def __len__(self) -> int:
        if not self.ndim:
            raise DTypeError("a tensor of rank 0 has no length; use t.numel()")
        if not isinstance(length := self.shape[0], int):
            raise TraceError(f"the length {length} is known only at run time; use t.shape[0], and tw.loop to iterate")
        return length

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def set_cache_policy(self, policy: CachePolicy, value: bool = True) -> None:
        """Ask for, or take back, a way to use the L2 cache. Only a kernel's inputs and outputs can have one."""
        policy, storage = CachePolicy(policy), self._held
        if value and storage.policy not in (None, policy):
            raise UnsupportedError(
                f"a tensor takes one cache policy, and this one has {storage.policy}; set that to False first"
            )
        if value or storage.policy is policy:
            storage.policy = policy if value else None
        if trace := current():
            trace.policies[storage] = trace.location()

    def get_cache_policy(self, policy: CachePolicy) -> bool:
        return self._storage is not None and self._storage.policy is CachePolicy(policy)

    def __repr__(self) -> str:
        if (storage := self._storage) is None:
            return "Tensor()"
        parts = [str(storage.dtype), str(list(storage.shape))]
        if storage.frame not in (None, storage.type.shape):
            parts.append(f"valid_shape={list(storage.valid_shape)}")
        parts += [f"name={storage.name!r}"] if storage.name else []
        parts += ["format=NZ"] if storage.format is TileOpFormat.NZ else []
        parts += [f"policy={storage.policy.name}"] if storage.policy else []
        if storage.array is not None and storage.unwritten is None:
            shown = storage.elements().astype(np.float32) if storage.dtype.is_float else storage.elements()
            text = np.array2string(shown, threshold=64, precision=4, separator=", ")
            parts.append(f"data=\n{text}" if "\n" in text else f"data={text}")
        return f"Tensor({', '.join(parts)})"

    # Data

    @property
    def data(self) -> Array | None:
        """The host memory, as stored: an NZ tensor's is in fractals. Setting it borrows a buffer without a copy."""
        return None if self._storage is None else self._storage.array

    @data.setter
    def data(self, buffer: object) -> None:
        storage = self._held
        if storage.cell is not None or storage.is_argument:
            raise TraceError("a kernel cannot point a tensor at other memory; write it with t[...] = value")
        if buffer is None:
            storage.array = None
            return
        storage.type, storage.array = borrow(storage.type, buffer.numpy() if isinstance(buffer, Tensor) else buffer)
        storage.base = storage.layout = storage.unwritten = storage.frame = None

    def data_ptr(self) -> int:
        """The address of the first element, or 0 without data."""
        return 0 if self.data is None else int(self.data.ctypes.data)

    def numpy(self) -> Array:
        """The elements, on the same memory unless the format is NZ."""
        return self._held.elements()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def tolist(self) -> Any:
        array = self.numpy()
        return (array.astype(np.float32) if self.dtype.is_float else array).tolist()

    def item(self) -> Any:
        """The only element, as a number. In a kernel it is a run-time scalar."""
        if self._held.type.shape != (1,) * self.ndim:
            raise ShapeError(
                f"only a tensor of one element is a number or a truth value, but the shape is {list(self.shape)}; "
                "for each element, use tw.where, tw.maximum, & and |, or another tw op; for all, tw.any or tw.all"
            )
        element = self.reshape(())
        if not self.dtype.is_float:
            value = PROVIDED["get_tensor_data"](element, ())
            return value != 0 if self.dtype is DataType.bool_ else value
        if self.data is None:
            return SymbolicFloat.leaf(element.astype(DataType.float32))
        return element.tolist()

    def _as_scalar(self) -> Any:
        """What this tensor means as an index or a size."""
        if self.dtype.is_float:
            raise DTypeError(f"an index or a size must be an integer, not {self.dtype}; convert with astype")
        return self.item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(float(self))

    def __index__(self) -> int:
        return int(self._as_scalar())

    def __contains__(self, value: Any) -> bool:
        return bool(PROVIDED["any"](self == value))

    @property
    def device(self) -> str:
        """Either "cpu" or, for a tensor outside a kernel that has no data, "meta"."""
        return "meta" if self._held.array is None and self._held.cell is None else "cpu"

    def to(self, device: object) -> Tensor:
        """This tensor on "cpu", or its shape alone on "meta"."""
        if isinstance(device, DataType):
            raise DTypeError(f"to() takes a device; to convert, write x.astype({device!r})")
        kind = str(device).partition(":")[0]
        if kind == self.device:
            return self
        if kind == "meta":
            return Tensor.from_storage(LogicalTensor(self._held.type, self.name, self._held.policy))
        if kind == "cpu":
            raise BackendError("this tensor has no data to move; give it some with `t.data = array`")
        raise BackendError(
            f"tensors live on the cpu, not on {device!r}; a kernel with backend='npu' copies its arguments by itself"
        )

    def to_device(self, device: object, /, *, stream: None = None) -> Tensor:
        """The array API's name for `to`."""
        if stream is not None:
            raise BackendError(f"host memory has no streams, so stream must be None, not {stream!r}")
        return self.to(device)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, *ARRAY_API_VERSIONS):
            raise ShapeError(f"{api_version!r} is not a version of the array API up to {ARRAY_API_VERSIONS[-1]}")
        return sys.modules["tilefwk"]

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if self.format is TileOpFormat.NZ:
            raise BufferError("DLPack cannot describe the NZ layout; export tw.to_nd(t), or t.data for the fractals")
        return dlpack.export_capsule(
            self.numpy(), stream=stream, max_version=max_version, dl_device=dl_device, copy=copy
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU_DEVICE

    @staticmethod
    def from_dlpack(
        x: Any,
        require_alignment: int = 0,
        require_contiguous: bool = False,
        *,
        device: object = None,
        copy: bool | None = None,
    ) -> Tensor:
        """A tensor on the memory of `x`, which it keeps alive, or with `copy`, on a copy of it."""
        source = x.numpy() if isinstance(x, Tensor) and x.format is TileOpFormat.ND else x
        array = dlpack.import_array(source, require_alignment, require_contiguous)
        tensor = Tensor.from_storage(LogicalTensor.of_array(array))
        return (tensor.copy() if copy else tensor).to("cpu" if device is None else device)

    # Ops

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __neg__, __pos__ = _method("negative"), _method("positive")
    __abs__, __invert__ = _method("abs"), _method("bitwise_invert")
    __getitem__, __setitem__ = _method("get_item"), _method("set_item")

    astype, copy = _method("astype"), _method("copy")
    sum, mean, max, min = _reduction("sum"), _reduction("mean"), _reduction("max"), _reduction("min")

    def reshape(self, *shape: Any) -> Tensor:
        result: Tensor = PROVIDED["reshape"](self, shape[0] if len(shape) == 1 else shape)
        return result

    @property
    def T(self) -> Tensor:
        """The axes in reverse order."""
        result: Tensor = PROVIDED["permute_dims"](self, range(self.ndim)[::-1])
        return result

    @property
    def mT(self) -> Tensor:
        """The last two axes swapped."""
        result: Tensor = PROVIDED["matrix_transpose"](self)
        return result

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        """`array + t`, `array += t` and `np.exp(t)` are our ops, so that they compile."""
        is_numpys = ufunc.__name__ in GIVE_ARRAYS and current_run() is None
        if method == "__call__" and not options and not is_numpys and (op := op_for(ufunc.__name__)):
            result = op(*inputs)
            if out is None:
                return result
            PROVIDED["store_result"](PROVIDED["as_tensor"](out[0]), result)
            return out[0]
        if out is not None:
            options["out"] = tuple(x.numpy() if isinstance(x, Tensor) else x for x in out)
        return getattr(ufunc, method)(*(x.numpy() if isinstance(x, Tensor) else x for x in inputs), **options)
