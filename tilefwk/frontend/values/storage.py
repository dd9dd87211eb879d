"""A tensor's storage, and the three things done to it: compute a new one, take a view, and write.

A storage holds an array (ops compute at once), a cell of the kernel being traced (ops are recorded), or nothing (ops
infer shapes). While a kernel is traced, a storage that holds an array is a constant of the program.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilefwk.dtypes import Array, CachePolicy, DataType, TileOpFormat, as_dtype
from tilefwk.errors import CapacityError, DTypeError, HazardError, ShapeError, TraceError, UnsupportedError
from tilefwk.frontend.trace import paths
from tilefwk.frontend.trace.aliasing import Cell, Source
from tilefwk.frontend.trace.recorder import ESCAPED, Captured, Trace, current, current_run
from tilefwk.frontend.values.edges import Extents, uncut_result
from tilefwk.frontend.values.shape import Shape
from tilefwk.ir import nz
from tilefwk.ir.common import MAX_RANK, Dims, TensorType, dense_strides
from tilefwk.ir.graph import Value
from tilefwk.ir.graph.ops import Broadcast, Empty, IndexMap, Op, Reshape, Scatter, Slice, Update
from tilefwk.ir.traversal import scalars_of

MAX_BYTES = (1 << 63) - 1

CAPTURED = "this writes an array that the kernel captured; pass the array as an argument, or write a .copy() of it"
_UNWRITTEN = "this reads elements of a temporary that were never written; write them first, or start from tw.zeros"
_PACKED = "an NZ tensor cannot be written; write its tw.to_nd form and pack that again"


@dataclass(eq=False, repr=False)
class LogicalTensor:
    """What a Tensor holds. Handles that share one see the same elements, name and cache policy."""

    type: TensorType  # Of the valid part.
    name: str = ""
    policy: CachePolicy | None = None
    frame: Dims | None = None  # The shape asked of `view`, which the valid part may not fill.
    _uncut: Dims | None = None  # The shape that it would have if no view that it comes from were cut short.
    base: LogicalTensor | None = None  # What this is a view of.
    layout: Dims | None = None  # A view's strides.
    read_only: str = ""  # Why it cannot be written.
    is_argument: bool = False
    array: Array | None = None  # In the stored shape.
    unwritten: Array | None = None  # Of an eager temporary: which elements hold nothing yet.
    cell: Cell | None = None
    path: paths.Path = ()

    @classmethod
    def of_array(cls, array: Array) -> LogicalTensor:
        return cls(checked(TensorType(as_dtype(array.dtype), array.shape)), array=array)

    @classmethod
    def of_value(cls, trace: Trace, value: Value) -> LogicalTensor:
        return cls(value.type, cell=trace.allocate(value))

    @property
    def dtype(self) -> DataType:
        return self.type.dtype

    @property
    def format(self) -> TileOpFormat:
        return self.type.format

    @property
    def shape(self) -> Shape:
        return Shape(self.type.shape if self.frame is None else self.frame)

    @property
    def valid_shape(self) -> Shape:
        return Shape(self.type.shape)

    @property
    def strides(self) -> Dims:
        return dense_strides(self.type.shape) if self.layout is None else self.layout

    @property
    def root(self) -> LogicalTensor:
        return self.base or self

    def __repr__(self) -> str:
        return f"LogicalTensor({self.dtype}, {list(self.shape)}, name={self.name!r})"

    def elements(self) -> Array:
        """The array, in the logical shape."""
        if self.array is None:
            if self.cell is not None:
                raise TraceError(
                    "a tensor has no elements while its kernel is being compiled; use tw ops in place of NumPy's, "
                    "tw.get_tensor_data for one integer, or tw.print_tensor to look"
                )
            raise TraceError("this tensor has a shape but no data; give it some with `t.data = array`")
        if self.unwritten is not None and self.unwritten.any():
            raise HazardError(_UNWRITTEN)
        return self.array if self.format is TileOpFormat.ND else nz.unpack(self.array, static(self.type.shape))


def static(shape: Dims) -> tuple[int, ...]:
    sizes = tuple(size for size in shape if isinstance(size, int))
    if len(sizes) != len(shape):
        raise ShapeError(f"a tensor with data needs sizes that are numbers, not {list(shape)}")
    return sizes


def checked(type_: TensorType) -> TensorType:
    if len(type_.shape) > MAX_RANK:
        raise CapacityError(f"a tensor of rank {len(type_.shape)} is past the limit of {MAX_RANK}; merge some axes")
    if type_.format is TileOpFormat.NZ and type_.dtype.is_storage:
        raise DTypeError(f"NZ is for what the cube reads, and it reads no {type_.dtype}; leave the tensor in ND")
    if all(isinstance(size, int) for size in type_.shape) and static((type_.nbytes,))[0] > MAX_BYTES:
        raise CapacityError(f"the byte count of a {type_.dtype} tensor of shape {list(type_.shape)} overflows 64 bits")
    return type_


def cell_of(trace: Trace, storage: LogicalTensor) -> Cell:
    if storage.cell is not None:
        return storage.cell
    if storage.array is None:
        raise TraceError("this tensor was declared outside the kernel and has no data; pass it as an argument")
    array = storage.array
    key = (array.ctypes.data, array.strides, storage.type)
    # The author's array may change after this use, so the program keeps one copy for all the uses that agree.
    if key not in trace.captured or not _same_bits(trace.captured[key].copy, array):
        data = np.array(array, storage.dtype.numpy, order="C")
        cell = trace.allocate(trace.constant(storage.type, data, storage.name), is_captured=True)
        cell.frozen = CAPTURED
        trace.captured[key] = Captured(array, data, cell)
    return trace.captured[key].cell


def _same_bits(kept: Array, array: Array) -> bool:
    bits = f"u{kept.itemsize}"
    return np.array_equal(kept.view(bits), array.astype(kept.dtype, copy=False).view(bits))


def value_of(trace: Trace, storage: LogicalTensor) -> Value:
    """What `storage` holds at this point of the kernel."""
    cell = cell_of(trace, storage)
    if trace.value_of(cell) in trace.declared and 0 not in storage.type.shape:
        raise HazardError(_UNWRITTEN)
    return paths.read(trace, cell, storage.path)


def _refuse_traced(*storages: LogicalTensor) -> None:
    if any(storage.cell is not None for storage in storages):
        raise TraceError(ESCAPED.format("this tensor"))


def extents_of(storage: LogicalTensor) -> Extents:
    return Extents(storage.type.shape, storage._uncut or storage.type.shape)


def with_uncut(storage: LogicalTensor, uncut: Dims) -> LogicalTensor:
    storage._uncut = None if uncut == storage.type.shape else uncut
    return storage


def _remembering_edges(result: LogicalTensor, op: Op, *inputs: LogicalTensor) -> LogicalTensor:
    if any(storage._uncut for storage in inputs):
        return with_uncut(result, uncut_result(op, result.type.shape, list(map(extents_of, inputs))))
    return result


def compute(op: Op, *inputs: LogicalTensor) -> LogicalTensor:
    """A fresh storage that holds `op` of `inputs`."""
    return _remembering_edges(_compute(op, inputs), op, *inputs)


def _compute(op: Op, inputs: tuple[LogicalTensor, ...]) -> LogicalTensor:
    type_ = checked(op.infer(*(storage.type for storage in inputs)))
    # What an update passes through is not read, so it may be unwritten.
    base = inputs[0] if isinstance(op, Update) or (isinstance(op, Scatter) and not op.accumulate) else None
    read = inputs[1:] if base else inputs
    if trace := current():
        passed = [paths.read(trace, cell_of(trace, base), base.path)] if base else []
        value = trace.emit(op, *passed, *(value_of(trace, storage) for storage in read))
        if isinstance(op, Empty):
            trace.declared.add(value)
        return LogicalTensor.of_value(trace, value)
    _refuse_traced(*inputs)
    if scalars_of(op) or any(storage.array is None for storage in inputs):
        return LogicalTensor(type_)
    arrays = [replace(base, unwritten=None).elements()] if base else []
    arrays += [storage.elements() for storage in read]
    result = np.asarray(op.reference(*arrays), order="C")
    if not result.flags.writeable or any(np.may_share_memory(result, array) for array in arrays):
        result = result.copy()
    unwritten = np.ones(result.shape, bool) if isinstance(op, Empty) and current_run() else None
    if base and base.unwritten is not None:
        unwritten = op.reference(base.unwritten, np.zeros(arrays[1].shape, bool), *arrays[2:])
    if unwritten is not None and not unwritten.any():
        unwritten = None
    return LogicalTensor(type_, array=result, unwritten=unwritten)


def call(name: str, body: Callable[..., LogicalTensor], *inputs: LogicalTensor, rises: bool) -> LogicalTensor:
    """`body` of `inputs`, which a trace records as one library op. It reads nothing else, and gives a fresh storage."""
    if not (trace := current()):
        return body(*inputs)
    results = []

    def on_parameters(parameters: Sequence[Value]) -> Value:
        pairs = zip(parameters, inputs, strict=True)
        results.append(body(*(_holding(trace, value, like) for value, like in pairs)))
        return value_of(trace, results[0])

    output = trace.call(name, [value_of(trace, each) for each in inputs], on_parameters, rises)
    return _holding(trace, output, results[0])


def _holding(trace: Trace, value: Value, like: LogicalTensor) -> LogicalTensor:
    return LogicalTensor(value.type, _uncut=like._uncut, cell=trace.allocate(value))


def duplicate(source: LogicalTensor) -> LogicalTensor:
    """A fresh storage with the same elements."""
    if trace := current():
        return LogicalTensor.of_value(trace, paths.read(trace, cell_of(trace, source), source.path))
    _refuse_traced(source)
    array, unwritten = (None if part is None else part.copy() for part in (source.array, source.unwritten))
    return LogicalTensor(source.type, array=array, unwritten=unwritten)


def view(source: LogicalTensor, op: IndexMap) -> LogicalTensor:
    """`op` of `source`, on the same memory wherever NumPy's would be."""
    result = LogicalTensor(checked(op.infer(source.type)), base=source.root, read_only=source.read_only)
    _remembering_edges(result, op, source)
    if isinstance(op, Broadcast):
        result.read_only = paths.BROADCAST
    if source.format is TileOpFormat.NZ:
        result.read_only = _PACKED
    restrided = op.restride(source.type.shape, source.strides)
    result.layout = restrided and restrided[1]
    if trace := current():
        cell = cell_of(trace, source)
        if restrided is None:
            return _reshaped_copy(trace, source, op)
        result.cell, result.path = cell, paths.extend(cell.type, source.path, op)
        return result
    _refuse_traced(source)
    if source.array is not None and not scalars_of(op):
        result.array = op.reference(source.array if source.format is TileOpFormat.ND else source.elements())
        result.unwritten = None if source.unwritten is None else op.reference(source.unwritten)
        if isinstance(op, Reshape) and not np.may_share_memory(result.array, source.array):
            result.base, result.layout, result.read_only = None, None, ""
    return result


def _reshaped_copy(trace: Trace, source: LogicalTensor, op: IndexMap) -> LogicalTensor:
    """A reshape that strides cannot express. With symbolic sizes, there may be some at which they can."""
    value = trace.emit(op, value_of(trace, source))
    is_certain = all(isinstance(size, int) for size in (*source.type.shape, *source.strides, *value.shape))
    cell = trace.allocate(value)
    if not is_certain:
        referents = paths.resolve(cell_of(trace, source), ()).referents
        trace.aliases.link(cell, None, *(Source(referent.cell, trace.now()) for referent in referents))
    return LogicalTensor(value.type, cell=cell)


def valid_part(storage: LogicalTensor) -> LogicalTensor:
    return storage if storage.frame is None else with_uncut(replace(storage, frame=None), storage.frame)


def check_writable(target: LogicalTensor) -> None:
    if target.format is TileOpFormat.NZ or target.read_only == _PACKED:
        raise UnsupportedError(_PACKED)
    if target.read_only:
        raise TraceError(target.read_only)
    if target.array is not None and not target.array.flags.writeable:
        name = f"the argument {target.root.name}" if target.root.is_argument else "this tensor's array"
        raise TraceError(f"{name} is read-only, but is written; pass a writable copy")


def write(target: LogicalTensor, source: LogicalTensor) -> None:
    """Replace every element of `target`. The two have one dtype, and sizes that guards have shown to be equal."""
    check_writable(target)
    if run := current_run():
        run.has_effect = True
    if trace := current():
        cell = cell_of(trace, target)
        if (cell, target.path) != (source.cell, source.path):  # `x[i] += 1` ends by writing `x[i]` over itself.
            paths.write(trace, cell, target.path, value_of(trace, source))
        return
    _refuse_traced(target, source)
    if target.array is not None:
        target.array[...] = source.elements()
        if target.unwritten is not None:
            target.unwritten[...] = False


def scatter(op: Scatter, target: LogicalTensor, values: LogicalTensor, indices: list[LogicalTensor]) -> None:
    """`target[*indices] = values`. The other elements stay unwritten if they were."""
    result = compute(op, target, values, *indices)
    write(target, replace(result, unwritten=None))
    if target.unwritten is not None and result.unwritten is not None:
        target.unwritten[...] = result.unwritten


def locate(trace: Trace, element: LogicalTensor) -> tuple[Value, Dims]:
    """A value and an index in it for a view of one element: the root, wherever the path allows."""
    first = element.path[0] if element.path else None
    if isinstance(first, Slice) and set(first.extents) == {1}:
        return value_of(trace, replace(element, path=())), first.starts
    return value_of(trace, element), (0,) * len(element.type.shape)
