"""A linear layer whose weights alone are quantised: W8A16 and W4A16.

The cube multiplies operands of one dtype, so one side has to be converted. Widened weights pass through GM, which takes
most of the time that their smaller size saves. So while the rows are few, it is the rows that are converted: each value
becomes a few int8 digits, and the digits meet the weights as integers.

    x = unit * (d0 + d1 / 254 + d2 / 254**2)        x @ w = unit * (d0 @ w + d1 @ w / 254 + d2 @ w / 254**2)
"""

from __future__ import annotations

import math

import tilefwk as tw
from tilefwk.nn.common import TensorLike, floats, is_static, shaped, to, wide
from tilefwk.nn.layers import linear, quantize

_BASE = 254  # Rounding leaves at most a half, so this many times what it leaves is again an int8.
_LONGEST_SUM = 1 << 17  # Of products of int8 that an int32 holds.
_SHORT_GROUP = 256  # Up to here, two digits lose less than rounding the weights to 16 bits does.
_RUN = 512  # Weights of one row that are read together.
_FEW_ROWS = 64  # With more, it is the products that take the time, and digits multiply those.
_BYTES_FOR_A_SUM = 32  # Of widened weights, which take as long as one int32 sum does to be stored, loaded and scaled.


def quantized_linear(
    x: TensorLike, weight: TensorLike, scale: TensorLike, zero_point: TensorLike = None, bias: TensorLike = None
) -> tw.Tensor:
    """x @ ((weight - zero_point) * scale).T + bias, for an int8 or int4 weight of shape [outputs, inputs].

    `scale` and `zero_point` are [outputs], or [outputs, groups] for equal groups of consecutive inputs.
    """
    source, weight, scale = floats(x), shaped("weight", weight, outputs=None, inputs=None), floats(scale)
    if weight.dtype not in (tw.int8, tw.int4):
        raise tw.DTypeError(f"weight must be int8 or int4, not {weight.dtype}; for floats, use linear")
    (outputs, inputs), batch = weight.shape, source.shape[:-1]
    rows = shaped("x", source.reshape(batch.numel(), *source.shape[-1:]), rows=None, inputs=inputs)
    scale = shaped("scale", _by_group(scale), outputs=outputs, groups=None)
    groups = scale.shape[1]
    if groups == 0 or inputs % groups != 0:
        raise tw.ShapeError(f"scale has {groups} groups, which must divide the {inputs} inputs")
    if zero_point is not None:
        zero_point = shaped("zero_point", _by_group(zero_point), outputs=outputs, groups=groups)
    if bias is not None:
        bias = shaped("bias", bias, outputs=outputs)

    few = _most_rows_for_digits(rows.dtype, weight.dtype, inputs // groups)
    out = tw.empty((rows.shape[0], outputs), rows.dtype)
    if 0 < rows.shape[0] <= few:
        total = _by_digits(rows[:few], weight, scale, zero_point)  # The slice bounds the workspace.
        out[:few] = to(total if bias is None else total + wide(bias), rows.dtype)
    else:
        out[...] = linear(rows, _dequantized(weight, scale, zero_point, rows.dtype), bias)
    return out.reshape((*batch, outputs))


def _most_rows_for_digits(dtype: tw.DataType, weight_dtype: tw.DataType, size: int) -> int:
    """For each output and group, widening moves `size` weights, and digits move a sum for each digit of each row."""
    saved = size * dtype.itemsize // (4 if weight_dtype is tw.int4 else 1)  # Digits too need int4 unpacked, through GM.
    return min(_FEW_ROWS, saved // (_BYTES_FOR_A_SUM * _digit_count(dtype, size))) if size < _LONGEST_SUM else 0


def _digit_count(dtype: tw.DataType, size: int) -> int:
    return 2 if is_static(size) and size <= _SHORT_GROUP and dtype is not tw.float32 else 3


def _by_group(x: TensorLike) -> tw.Tensor:
    tensor = tw.asarray(x)
    return tensor[:, None] if tensor.ndim == 1 else tensor


def _dequantized(weight: tw.Tensor, scale: tw.Tensor, zero_point: tw.Tensor | None, dtype: tw.DataType) -> tw.Tensor:
    (outputs, inputs), groups = weight.shape, scale.shape[1]
    working = tw.float16 if dtype is scale.dtype is tw.float16 else tw.float32
    values = to(weight.reshape(outputs, groups, inputs // groups), working)
    if zero_point is not None:
        values = values - to(zero_point, working)[..., None]
    return to(values * to(scale, working)[..., None], dtype).reshape(outputs, inputs)


def _by_digits(rows: tw.Tensor, weight: tw.Tensor, scale: tw.Tensor, zero_point: tw.Tensor | None) -> tw.Tensor:
    (outputs, inputs), groups, count = weight.shape, scale.shape[1], rows.shape[0]
    values = _in_runs(wide(rows), groups)
    runs, joined, _, length = values.shape
    first, unit = quantize(values)
    digits, rest = [first], values / unit[..., None]
    for _ in range(_digit_count(rows.dtype, inputs // groups) - 1):
        rest = (rest - wide(digits[-1])) * _BASE
        digits.append(tw.astype(rest, tw.int8, rounding="rint"))

    left = tw.stack(digits, axis=2).reshape(runs, joined * len(digits) * count, length)
    right = tw.permute_dims(to(weight, tw.int8).reshape(outputs, runs, length), (1, 2, 0))
    sums = tw.matmul(left, right).reshape(groups, len(digits), count, outputs)
    total = wide(sums[:, -1])
    for place in reversed(range(len(digits) - 1)):
        total = wide(sums[:, place]) + total * (1 / _BASE)
    total = total * unit.reshape(groups, count, 1)
    if zero_point is not None:
        total = total - tw.sum(values, axis=-1).reshape(groups, count, 1) * wide(zero_point).mT[:, None]
    return tw.sum(total * wide(scale).mT[:, None], axis=0)


def _in_runs(rows: tw.Tensor, groups: int) -> TensorLike:
    """As [runs, groups in a run, rows, inputs in a run].

    Short groups share a product, so that it reads long runs of weights. Each has rows of its own, with zeros elsewhere.
    """
    count, size = rows.shape[0], rows.shape[1] // groups
    joined = math.gcd(groups, max(1, _RUN // max(1, size))) if is_static(groups) and is_static(size) else 1
    by_run = tw.permute_dims(rows.reshape(count, groups // joined, 1, joined * size), (1, 2, 0, 3))
    if joined == 1:
        return by_run
    back = tw.arange(joined * size) - size * tw.arange(joined)[:, None, None]
    return tw.where((back >= 0) & (back < size), by_run, 0)
