"""torch's matmul of 8-bit and 4-bit floats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

import tilefwk as tw
from tilefwk import nn
from tilefwk.dtypes import SCALED_BLOCK
from tilefwk.importers.aten.rule import Operands, is_constant, rules
from tilefwk.nn.common import wide

_WHOLE, _BY_ROWS, _BY_BLOCKS = 0, 1, 3  # torch's ScalingType: TensorWise, RowWise and BlockWise1x32.
_BAND_ROWS, _BAND_BLOCKS = 128, 4  # Swizzled scales come in tiles of these, each with its quarters interleaved.
_PASSING_ON = ("aten.t.", "aten.transpose.", "aten.permute.")


def is_float4_operand(node: Node) -> bool:
    """Whether it is pairs of float4 that are only multiplied. Those stay the bytes that they were made of."""
    if getattr(node.meta.get("val"), "dtype", None) is not torch.float4_e2m1fn_x2:
        return False
    return all(
        str(user.target).startswith("aten._scaled_mm")
        or (str(user.target).startswith(_PASSING_ON) and is_float4_operand(user))
        for user in node.users
    )


def _scaled_mm(
    a: tw.Tensor,
    b: tw.Tensor,
    scale_a: tw.Tensor,
    scale_b: tw.Tensor,
    bias: tw.Tensor | None = None,
    scale_result: tw.Tensor | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> tw.Tensor:
    if scale_a.dtype is not tw.float8_e8m0fnu:
        total = _biased(_by_lines(a, b, scale_a, scale_b), bias)
    elif scale_a.ndim == scale_b.ndim == 1:
        total = _biased(_by_blocks(a, b, scale_a, scale_b, (True, True)), bias)
    else:
        raise tw.UnsupportedError(
            "a matrix of block scales is swizzled on some GPUs and not on others, and _scaled_mm does not say which; "
            "flatten swizzled ones, or use torch.nn.functional.scaled_mm, which takes their layout"
        )
    return total if scale_result is None else total / scale_result.reshape(())


def _scaled_mm_v2(
    a: tw.Tensor,
    b: tw.Tensor,
    scale_a: Sequence[tw.Tensor],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[tw.Tensor],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: tw.Tensor | None,
    out_dtype: Any,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> tw.Tensor:
    recipes = [*recipe_a, *recipe_b]
    if [axis % 2 for axis in contraction_dim] not in ([], [1, 0]):
        raise tw.UnsupportedError(f"scaled_mm sums over the axes [1, 0], not {list(contraction_dim)}; transpose first")
    if recipes == [_BY_BLOCKS] * 2:
        return _biased(_by_blocks(a, b, scale_a[0], scale_b[0], (any(swizzle_a), any(swizzle_b))), bias)
    if recipes in ([_WHOLE] * 2, [_BY_ROWS] * 2):
        return _biased(_by_lines(a, b, scale_a[0], scale_b[0]), bias)
    raise tw.UnsupportedError("scaled_mm takes TensorWise, RowWise or BlockWise1x32 scales, the same for both sides")


def _biased(total: tw.Tensor, bias: tw.Tensor | None) -> tw.Tensor:
    return total if bias is None else total + wide(bias)


def _elements(a: tw.Tensor, b: tw.Tensor) -> tuple[tw.Tensor, tw.Tensor]:
    """Bytes are pairs of float4 along K."""
    left, right = (tw.bitcast(each, tw.float4_e2m1fn) if each.dtype is tw.uint8 else each for each in (a, b.mT))
    return left, right.mT


def _by_lines(a: tw.Tensor, b: tw.Tensor, scale_a: tw.Tensor, scale_b: tw.Tensor) -> tw.Tensor:
    return tw.matmul(*_elements(a, b)) * _outside_the_sum(scale_a, 1) * _outside_the_sum(scale_b, 0)


def _by_blocks(
    a: tw.Tensor, b: tw.Tensor, scale_a: tw.Tensor, scale_b: tw.Tensor, are_swizzled: tuple[bool, bool]
) -> tw.Tensor:
    a, b = _elements(a, b)
    sides = zip((scale_a, scale_b), (a.shape[0], b.shape[1]), are_swizzled, strict=True)
    left, right = (_by_line(scales, lines, a.shape[1] // SCALED_BLOCK, how) for scales, lines, how in sides)
    return nn.block_scaled_matmul(a, b, left, right.mT, tw.float32)


def _by_line(scales: tw.Tensor, lines: Any, blocks: Any, is_swizzled: bool) -> tw.Tensor:
    """A row of scales for each row of a, or for each column of b."""
    if not is_swizzled:
        return scales.reshape(lines, blocks)
    down, across = -(-lines // _BAND_ROWS), -(-blocks // _BAND_BLOCKS)
    words = tw.bitcast(scales.reshape(-1), tw.int32).reshape(down, across, _BAND_ROWS // 4, 4)
    rows = tw.permute_dims(words, (0, 3, 2, 1)).reshape(down * _BAND_ROWS, across)
    return tw.bitcast(rows, scales.dtype)[:lines, :blocks]


def _outside_the_sum(scale: tw.Tensor, summed: int) -> tw.Tensor:
    if is_constant(scale.numel(), 1):
        return wide(scale).reshape(())
    if scale.ndim != 2 or not is_constant(scale.shape[summed], 1):
        raise tw.UnsupportedError(
            f"_scaled_mm takes one scale, or one for each row of a and column of b, but not {list(scale.shape)}; "
            "blocks are of 32, with scales of float8_e8m0fnu"
        )
    return wide(scale)


RULES = rules(Operands.AS_GIVEN, {"_scaled_mm": _scaled_mm, "_scaled_mm_v2": _scaled_mm_v2})
