"""Which dtype operands meet in.

Within a kind, the array API decides. Across kinds, as in PyTorch, the float wins over the integer and the integer over
the bool, whatever their widths. A number is weak: it takes the tensors' dtype unless it is of a higher kind.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, reduce

import numpy as np

from tilefwk.dtypes import DataType, as_dtype, bool_, category, float8_e8m0fnu, float16, float32
from tilefwk.frontend.ops.core import (
    DEFAULT_DTYPES,
    Operand,
    as_tensor,
    broadcast_shapes,
    cut_to_match,
    dims,
    expand,
    full,
    scalar_kind,
)
from tilefwk.frontend.ops.primitives import convert
from tilefwk.frontend.values.tensor import Tensor


@cache
def promote(a: DataType, b: DataType) -> DataType:
    if a is b or category(a) != category(b):
        return max(a, b, key=category)
    if a.is_float and a.is_storage != b.is_storage and {a, b} != {float8_e8m0fnu, float16}:
        return b if a.is_storage else a  # It holds all the other's values.
    if a.is_storage or b.is_storage:
        return promote(a.widened, b.widened)
    return float32 if a.is_float else as_dtype(np.promote_types(a.numpy, b.numpy))


def as_operands(*operands: Operand) -> list[Operand]:
    """Numbers as they are, and everything else as a Tensor."""
    return [x if scalar_kind(x) else as_tensor(x) for x in operands]


def common_dtype(operands: Sequence[Operand]) -> DataType:
    strong = reduce(promote, (x.dtype for x in operands if isinstance(x, Tensor)), bool_)
    weak = (DEFAULT_DTYPES[scalar_kind(x)] for x in operands if not isinstance(x, Tensor))
    return max((strong, *weak), key=category)


def aligned(operands: Sequence[Operand], dtypes: Sequence[DataType]) -> list[Tensor]:
    """The operands in their `dtypes` and one shape. The conversion comes first, while there is less to convert."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    operands = [cut_to_match(x, *tensors) if isinstance(x, Tensor) else x for x in operands]
    shape = broadcast_shapes(*(dims(x) for x in operands if isinstance(x, Tensor)))
    return [
        expand(convert(x, dtype), shape) if isinstance(x, Tensor) else full(shape, x, dtype)
        for x, dtype in zip(operands, dtypes, strict=True)
    ]
