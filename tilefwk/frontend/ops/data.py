"""Making tensors from data, comparing them, and showing them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilefwk.dtypes import TileOpFormat, as_dtype
from tilefwk.errors import ShapeError, TraceError, UnsupportedError
from tilefwk.frontend.methods import PROVIDED
from tilefwk.frontend.ops.core import Operand, ShapeLike, array_of, as_sizes, as_tensor, copy, dims, from_elements, full
from tilefwk.frontend.trace.recorder import current, current_run
from tilefwk.frontend.values.foreign import host_array
from tilefwk.frontend.values.scalar import as_expr, scalar_kind
from tilefwk.frontend.values.storage import checked, static, value_of
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.ir import nz
from tilefwk.ir.common import TensorType
from tilefwk.ir.graph import Show
from tilefwk.symbolic import less

from_dlpack = Tensor.from_dlpack


def constant(shape: ShapeLike, values: Any, dtype: object = None) -> Tensor:
    """One value for every element, or one for each in row-major order."""
    sizes = as_sizes(shape)
    if any(less(0, size) == 0 for size in sizes):
        raise ShapeError(f"a constant needs sizes of 1 or more, not {list(sizes)}; tw.zeros makes empty tensors")
    asked = None if dtype is None else as_dtype(dtype)
    if scalar_kind(values):
        return full(sizes, values, asked or as_tensor(values).dtype)
    given = values.numpy() if isinstance(values, Tensor) else host_array(values)
    array = array_of(values, asked) if given is None else array_of(given, asked or as_dtype(given.dtype))
    if array.size == 1:
        return full(sizes, array.reshape(())[()], as_dtype(array.dtype))
    if array.size != (count := math.prod(static(sizes))):
        raise ShapeError(f"a constant of shape {list(sizes)} takes 1 value or {count}, but got {array.size}")
    return from_elements(np.ascontiguousarray(array).reshape(static(sizes)))


def array_equal(a: Operand, b: Operand) -> Any:
    """Whether rank, dtype, device, shape and elements are the same. NaN differs from itself."""
    if any(isinstance(x, Tensor) and x.is_empty for x in (a, b)):
        return all(isinstance(x, Tensor) and x.is_empty for x in (a, b))
    first, second = as_tensor(a), as_tensor(b)
    if (first.ndim, first.dtype, first.device) != (second.ndim, second.dtype, second.device):
        return False
    if not first.shape == second.shape:  # noqa: SIM201 (raises where only the run can tell)
        return False
    return PROVIDED["all"](first == second).item() if current() else bool((first.numpy() == second.numpy()).all())


def to_nz(x: Operand) -> Tensor:
    """A copy that is stored in the cube's fractals, so that a matmul loads it with no conversion."""
    source = as_tensor(x)
    if source.ndim < 2:
        raise ShapeError(f"NZ is a layout of matrices, but the shape is {list(source.shape)}")
    if source.format is TileOpFormat.NZ:
        return copy(source)
    checked(TensorType(source.dtype, dims(source), TileOpFormat.NZ))
    if source._held.cell is not None:
        raise UnsupportedError("a kernel cannot pack a tensor; call tw.to_nz on the weight and pass that in")
    if source.data is None:
        return Tensor(source.dtype, dims(source), format=TileOpFormat.NZ)
    return from_elements(nz.pack(source.numpy(), source.dtype), TileOpFormat.NZ, dims(source))


def to_nd(x: Operand) -> Tensor:
    """A copy in row-major order."""
    source = as_tensor(x)
    if source.format is TileOpFormat.ND:
        return copy(source)
    if source._held.cell is not None:
        raise UnsupportedError("a kernel can give an NZ tensor only to matmul; call tw.to_nd before passing it in")
    return Tensor(source.dtype, dims(source)) if source.data is None else from_elements(source.numpy())


def print_tensor(label: str, t: Operand) -> None:
    """Show a tensor or a scalar each time the kernel reaches this line, on the eager and sim back ends."""
    if not isinstance(label, str):
        raise TraceError("print_tensor takes a label first: tw.print_tensor('x', x)")
    source = full((), as_expr(t), as_dtype("int64")) if scalar_kind(t) is int else as_tensor(t)
    if run := current_run():
        run.has_effect = True
    if trace := current():
        trace.scope.nodes.append(Show(label, value_of(trace, source._held), trace.location()))
    else:
        print(f"{label}: {source if source.data is None else source.numpy()}")
