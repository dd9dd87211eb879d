"""Matrix products, and the contractions that are made of them."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Container, Iterable, Sequence
from typing import TypeAlias

from tilefwk.dtypes import DataType, accumulator_of, as_dtype, bfloat16, bool_, int8, int32
from tilefwk.errors import DTypeError, ShapeError
from tilefwk.frontend.hints import along_axis
from tilefwk.frontend.ops import reductions
from tilefwk.frontend.ops.choosing import diagonal_offsets, where
from tilefwk.frontend.ops.core import (
    Operand,
    apply,
    as_tensor,
    as_widened,
    broadcast_shapes,
    copy,
    dims,
    expand,
    normalize_axes,
    placeholders,
    require,
)
from tilefwk.frontend.ops.primitives import convert
from tilefwk.frontend.ops.promotion import common_dtype, promote
from tilefwk.frontend.ops.views import moveaxis, permute_dims, reshape, squeeze
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims
from tilefwk.ir.graph.ops import Matmul
from tilefwk.symbolic import Expr, bounds, equal, product

__all__ = ["einsum", "matmul", "tensordot", "vecdot"]

_ASSUMED_SIZE = 1024  # Of an axis that is known only at run time, when choosing the order of products.
_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")

Label: TypeAlias = str | int  # Names an axis. Those that `...` stands for count back from -1.
Labels: TypeAlias = tuple[Label, ...]


@frozen
class _Factor:
    """A tensor with a label for each axis."""

    tensor: Tensor
    labels: Labels

    def sizes(self, labels: Iterable[Label]) -> Dims:
        return tuple(dims(self.tensor)[self.labels.index(label)] if label in self.labels else 1 for label in labels)

    def arranged(self, labels: Labels) -> Tensor:
        """With its axes in the order of `labels`, and one of size 1 for each that it lacks."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        return reshape(permute_dims(self.tensor, order), self.sizes(labels))

    def as_matrices(self, batch: Labels, rows: Labels, columns: Labels) -> Tensor:
        shape = (*self.sizes(batch), product(self.sizes(rows)), product(self.sizes(columns)))
        return reshape(self.arranged((*batch, *rows, *columns)), shape)

    def summed_to(self, kept: Container[Label]) -> _Factor:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        if not axes:
            return self
        total = reductions.sum(self.tensor, axes, dtype=self.tensor.dtype)
        return _Factor(total, tuple(label for label in self.labels if label in kept))


def matmul(a: Operand, b: Operand, /, out_dtype: object = None) -> Tensor:
    """The matrix product, with NumPy's rules for batches and vectors.

    Floats accumulate in float32 and are rounded once, to `out_dtype` or else their own dtype. int8 gives int32,
    and two floats of 8 or 4 bits give float32.
    The cube takes no other integers, so those keep their dtype and run on the vector unit.
    """
    left, right = as_tensor(a), as_tensor(b)
    met = promote(left.dtype, right.dtype)
    are_minifloats = all(each.dtype.is_float and each.dtype.is_storage for each in (left, right))
    dtype = bfloat16 if are_minifloats else met.widened  # That holds them all, at the cube's full speed.
    natural = int32 if dtype is int8 else met.widened
    target = natural if out_dtype is None else as_dtype(out_dtype)
    if target is not natural and not _fits_cube(dtype):
        raise DTypeError(f"a matmul of {dtype} gives {dtype}, not {target}; convert the operands with astype")
    if target is not natural and not target.is_float:
        allowed = "a float" if dtype.is_float else "int32 or a float"
        raise DTypeError(f"a matmul of {dtype} gives {allowed}, not {target}; convert the result with astype")

    message = f"cannot matmul {placeholders(dims(left))} by {placeholders(dims(right))}: "
    sizes = (*dims(left), *dims(right))
    if not (left.ndim and right.ndim):
        raise ShapeError(message.format(*sizes) + "a tensor of rank 0 has no axis to sum over; use *")
    inner, other = dims(left)[-1], dims(right)[-min(right.ndim, 2)]
    message += "the inner sizes {} and {} must be equal; to multiply by a transpose, write a @ b.mT"
    require(equal(inner, other), message, *sizes, inner, other)

    if not _fits_cube(dtype):
        return _vector_product(left, right)
    op = Matmul(target if dtype.is_float else int32)
    return convert(_product(op, convert(left, dtype), convert(right, dtype)), target)


def _fits_cube(dtype: DataType) -> bool:
    return dtype.is_float or dtype is int8


def _vector_product(a: Tensor, b: Tensor) -> Tensor:
    """A matmul on the vector unit."""
    rows, columns = "m" * (a.ndim > 1), "n" * (b.ndim > 1)
    return einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", a, b)


def _product(op: Matmul, a: Tensor, b: Tensor) -> Tensor:
    if b.ndim == 1:
        return _product(op, a, b[:, None])[..., 0]
    if a.ndim == 1:
        return _product(op, a[None], b)[..., 0, :]
    if b.ndim == 2 < a.ndim:  # One tall product fills the cube's tiles, where a batch of short ones would not.
        rows = dims(a)[:-1]
        return reshape(apply(op, reshape(a, (product(rows), dims(a)[-1])), b), (*rows, dims(b)[-1]))
    batch = broadcast_shapes(dims(a)[:-2], dims(b)[:-2])
    return apply(op, expand(a, batch + dims(a)[-2:]), expand(b, batch + dims(b)[-2:]))


def einsum(subscripts: str, /, *operands: Operand) -> Tensor:
    """NumPy's `einsum`, as matrix products of two operands at a time. Products of int8 are summed to int32."""
    if not isinstance(subscripts, str):
        raise DTypeError(f"einsum takes its subscripts first, as in 'ij,jk->ik', not a {type(subscripts).__name__}")
    tensors = [as_widened(x) for x in operands]
    written, arrow, wanted = subscripts.replace(" ", "").partition("->")
    if len(terms := written.split(",")) != len(tensors):
        raise ShapeError(f"{subscripts!r} has subscripts for {len(terms)} operands, but there are {len(tensors)}")
    factors = [_Factor(x, _labels_of(term, x)) for term, x in zip(terms, tensors, strict=True)]
    labels = [label for factor in factors for label in factor.labels]
    unnamed = tuple(sorted({label for label in labels if isinstance(label, int)}))
    if not arrow:
        single = (label for label in labels if isinstance(label, str) and labels.count(label) == 1)
        wanted = "..." + "".join(sorted(single))
    before, ellipsis, after = _parts_of(wanted)
    output: Labels = (*before, *unnamed, *after)
    if unnamed and not ellipsis:
        raise ShapeError(f"the operands of {subscripts!r} have axes under ..., so the result needs a ... too")
    if wrong := [label for label in output if label not in labels or output.count(label) > 1]:
        raise ShapeError(f"the result of {subscripts!r} must name {wrong[0]!r} only once, and only if an operand does")
    dtype = common_dtype(tensors)
    is_int8_matmul = dtype is int8 and len(factors) > 1 and len(set(labels)) > len(output)
    return _contract(factors, output, int32 if is_int8_matmul else dtype)


def _parts_of(term: str) -> tuple[str, ...]:
    if not (match := _SUBSCRIPTS.fullmatch(term)):
        raise ShapeError(f"{term!r} is not a list of subscripts; write a letter for each axis, and ... at most once")
    return match.groups("")


def _labels_of(term: str, x: Tensor) -> Labels:
    before, ellipsis, after = _parts_of(term)
    spare = x.ndim - len(before + after)
    if spare < 0 or (spare and not ellipsis):
        raise ShapeError(f"the subscripts {term!r} name {x.ndim - spare} axes, but the shape is {list(x.shape)}")
    return (*before, *range(-spare, 0), *after)


def _contract(factors: Sequence[_Factor], output: Labels, dtype: DataType) -> Tensor:
    """The product of `factors`, summed over the labels that `output` lacks."""
    common, sizes = common_dtype([factor.tensor for factor in factors]), _sizes_of(factors)
    working = int32 if common is bool_ else common
    pending = [_plain(_Factor(convert(each.tensor, working), each.labels), sizes) for each in factors]

    def needed_besides(*places: int) -> set[Label]:
        return {*output, *(label for k, other in enumerate(pending) if k not in places for label in other.labels)}

    def cost(pair: tuple[int, int]) -> tuple[bool, float]:
        """Outer products go last. Otherwise the least work goes first."""
        a, b = (set(pending[k].labels) for k in pair)
        assumed = (n if isinstance(n := sizes[label], int) else min(bounds(n)[1], _ASSUMED_SIZE) for label in a | b)
        return a.isdisjoint(b), math.prod(assumed)

    for k, factor in enumerate(pending):
        if not (needed := needed_besides(k)).issuperset(factor.labels):
            wide = factor.tensor if dtype is bool_ else convert(factor.tensor, dtype)
            pending[k] = _Factor(wide, factor.labels).summed_to(needed)
    while len(pending) > 1:
        i, j = min(itertools.combinations(range(len(pending)), 2), key=cost)
        a, b = pending[i], pending[j]
        if output and output[-1] in a.labels and output[-1] not in b.labels:  # This saves transposing the result.
            a, b = b, a
        pending[i] = _multiplied(a, b, needed_besides(i, j), dtype)
        del pending[j]
    return copy(convert(pending[0].arranged(output), dtype))


def _sizes_of(factors: Sequence[_Factor]) -> dict[Label, Expr]:
    sizes: dict[Label, Expr] = {}
    for factor in factors:
        for label, size in zip(factor.labels, dims(factor.tensor), strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size != 1 or factor.labels.count(label) > 1:
                name = repr(label) if isinstance(label, str) else "an axis"
                message = f"{name} has size {{}} in one place and {{}} in another; they must be equal"
                require(equal(sizes[label], size), message, sizes[label], size)
    return sizes


def _plain(factor: _Factor, sizes: dict[Label, Expr]) -> _Factor:
    """With the diagonal taken for each repeated label, and without the axes of size 1 that are broadcast."""
    x, labels = factor.tensor, list(factor.labels)
    while repeated := [label for label in labels if labels.count(label) > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        x = moveaxis(x, pair, (-2, -1))
        rows, columns = dims(x)[-2:]
        message = f"the diagonal {repeated[0]!r} needs equal sizes, not {{}} and {{}}"
        require(equal(rows, columns), message, rows, columns)
        x = reductions.sum(where(diagonal_offsets(rows, columns) == 0, x, 0), -1, dtype=x.dtype)
        labels = [*(label for axis, label in enumerate(labels) if axis not in pair), repeated[0]]
    spread = [axis for axis, label in enumerate(labels) if dims(x)[axis] == 1 != sizes[label]]
    kept = tuple(label for axis, label in enumerate(labels) if axis not in spread)
    return _Factor(squeeze(x, spread), kept)


def _multiplied(a: _Factor, b: _Factor, kept: Container[Label], dtype: DataType) -> _Factor:
    """The product of two factors, summed over the shared labels that are not `kept`."""
    rows = tuple(label for label in a.labels if label not in b.labels)
    columns = tuple(label for label in b.labels if label not in a.labels)
    batch = tuple(label for label in a.labels if label in b.labels and label in kept)
    inner = tuple(label for label in a.labels if label in b.labels and label not in kept)
    labels, common = (*batch, *rows, *columns), promote(a.tensor.dtype, b.tensor.dtype)
    # The cube takes only floats and int8, and a batch of dot products would use one element of each of its tiles.
    if inner and (rows or columns) and _fits_cube(common):
        result = matmul(a.as_matrices(batch, rows, inner), b.as_matrices(batch, inner, columns))
        return _Factor(reshape(result, (*a.sizes(batch + rows), *b.sizes(columns))), labels)
    wide = promote(common, accumulator_of(common) if inner else dtype)
    left, right = (convert(each.arranged(labels + inner), wide) for each in (a, b))
    total = _Factor(left * right, labels + inner).summed_to(labels).tensor
    return _Factor(convert(total, common) if common.is_float else total, labels)


def tensordot(x1: Operand, x2: Operand, /, axes: int | Sequence[int | Iterable[int]] = 2) -> Tensor:
    """Sum products over the last `axes` axes of `x1` and the first of `x2`, or over two lists of axes."""
    a, b = as_widened(x1), as_widened(x2)
    pair = axes if isinstance(axes, Sequence) else (range(-axes, 0), range(axes))
    if len(pair) != 2 or (not isinstance(axes, Sequence) and axes < 0):
        raise ShapeError(f"the axes of tensordot are a count from 0 up, or a list for each operand, not {axes}")
    left, right = normalize_axes(pair[0], a.ndim), normalize_axes(pair[1], b.ndim)
    if len(left) != len(right):
        raise ShapeError(f"tensordot got {len(left)} axes of one operand and {len(right)} of the other")
    for mine, theirs in zip(left, right, strict=True):
        _require_summable("tensordot", dims(a)[mine], dims(b)[theirs])
    first = tuple(range(a.ndim))
    second = tuple(left[right.index(axis)] if axis in right else a.ndim + axis for axis in range(b.ndim))
    output = tuple(label for label in first + second if label not in left)
    return _contract([_Factor(a, first), _Factor(b, second)], output, promote(a.dtype, b.dtype))


@along_axis
def vecdot(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Tensor:
    """The dot products along an axis. The other axes broadcast."""
    a, b = (moveaxis(as_widened(x), axis, -1) for x in (x1, x2))
    _require_summable("vecdot", dims(a)[-1], dims(b)[-1])
    factors = [_Factor(x, tuple(range(-x.ndim, 0))) for x in (a, b)]
    return _contract(factors, tuple(range(-max(a.ndim, b.ndim), -1)), promote(a.dtype, b.dtype))


def _require_summable(op: str, size: Expr, other: Expr) -> None:
    require(equal(size, other), f"{op} sums over axes of sizes {{}} and {{}}, which must be equal", size, other)
