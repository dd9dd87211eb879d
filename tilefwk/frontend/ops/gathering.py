"""Reading and writing by integer tensors. Negative indices count from the end; any out of range raise BoundsError."""

from __future__ import annotations

from tilefwk.dtypes import float32
from tilefwk.errors import DTypeError, ShapeError, UnsupportedError
from tilefwk.frontend.hints import along_axis
from tilefwk.frontend.ops.core import (
    Operand,
    apply,
    as_tensor,
    as_widened,
    broadcast_shapes,
    dims,
    expand,
    normalize_axis,
)
from tilefwk.frontend.ops.creation import positions
from tilefwk.frontend.ops.joining import flatten
from tilefwk.frontend.ops.primitives import convert
from tilefwk.frontend.ops.promotion import as_operands, common_dtype
from tilefwk.frontend.ops.views import moveaxis, reshape
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.ir.common import Dims, with_axis
from tilefwk.ir.graph.ops import Gather, Reduction, Scatter

__all__ = ["scatter", "scatter_add", "take", "take_along_axis"]

_COMBINATIONS = {"add": Reduction.SUM, "multiply": Reduction.PROD, "max": Reduction.MAX, "min": Reduction.MIN}


def _as_indices(indices: Operand) -> Tensor:
    tensor = as_widened(indices)
    if not tensor.dtype.is_integer:
        raise DTypeError(f"indices must be integers, not {tensor.dtype}; convert with astype")
    return tensor


@along_axis
def take(x: Operand, indices: Operand, /, axis: int | None = None) -> Tensor:
    """The slices at `indices` along an axis, or the elements of the flattened tensor."""
    source, picks = as_tensor(x), _as_indices(indices)
    if axis is None:
        source, axis = flatten(source), 0
    axis = normalize_axis(axis, source.ndim)
    taken = apply(Gather(), moveaxis(source, axis, 0), picks)
    return moveaxis(taken, range(picks.ndim), range(axis, axis + picks.ndim))


def _along_axis(x: Tensor, indices: Operand, axis: int) -> tuple[Dims, list[Tensor]]:
    """The shape that is picked, and an index for each leading axis of `x`.

    Trailing axes along which `indices` is broadcast get none, so that they move as whole rows.
    """
    picks, axis = _as_indices(indices), normalize_axis(axis, x.ndim)
    if picks.ndim != x.ndim:
        raise ShapeError(f"the indices {list(picks.shape)} must have the rank of the tensor {list(x.shape)}")
    others = broadcast_shapes(with_axis(dims(x), axis, 1), with_axis(dims(picks), axis, 1))
    shape = with_axis(others, axis, dims(picks)[axis])
    indexed = max(each for each in range(x.ndim) if each == axis or dims(picks)[each] != 1) + 1
    key = []
    for each, size in enumerate(dims(x)[:indexed]):
        if each == axis:
            key.append(reshape(picks, dims(picks)[:indexed]))
        else:  # Each line is taken from its own position.
            key.append(reshape(positions(size), (size, *[1] * (indexed - each - 1))))
    return shape, [expand(index, shape[:indexed]) for index in key]


@along_axis
def take_along_axis(x: Operand, indices: Operand, /, axis: int = -1) -> Tensor:
    """For each line along an axis, the elements at that line of `indices`."""
    source = as_tensor(x)
    return apply(Gather(), source, *_along_axis(source, indices, axis)[1])


def _scattered(x: Operand, indices: Operand, values: Operand, axis: int, op: Scatter) -> Tensor:
    base = as_tensor(x)
    shape, key = _along_axis(base, indices, axis)
    (given,) = as_operands(values)
    if common_dtype((base, given)).is_float and not base.dtype.is_float:
        raise DTypeError(f"floats cannot be put in a tensor of {base.dtype}; convert one of them with astype")
    rounds = op.accumulate and op.kind in (Reduction.SUM, Reduction.PROD)
    dtype = float32 if rounds and base.dtype.is_float else base.dtype
    pieces = expand(convert(as_tensor(given, base.dtype), dtype), shape)
    return convert(apply(op, convert(base, dtype), pieces, *key), base.dtype)


@along_axis
def scatter(x: Operand, indices: Operand, values: Operand, /, axis: int = -1, reduce: str | None = None) -> Tensor:
    """A copy of `x` with `values` where `take_along_axis` would read. Of two values for one place, the later stays.

    With `reduce`, one of "add", "multiply", "max" and "min", each value is combined in turn with what is there.
    """
    if reduce is not None and (not isinstance(reduce, str) or reduce not in _COMBINATIONS):
        raise UnsupportedError(f"reduce={reduce!r} is not one of {', '.join(map(repr, _COMBINATIONS))}")
    return _scattered(x, indices, values, axis, Scatter(True, _COMBINATIONS[reduce]) if reduce else Scatter())


@along_axis
def scatter_add(x: Operand, indices: Operand, values: Operand, /, axis: int = -1) -> Tensor:
    """A copy of `x` with `values` added where `take_along_axis` would read. Every value counts."""
    return _scattered(x, indices, values, axis, Scatter(accumulate=True))
