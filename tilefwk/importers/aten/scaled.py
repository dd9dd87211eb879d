"""torch's matmul of 8-bit floats."""

from __future__ import annotations

from typing import Any

import tilefwk as tw
from tilefwk.importers.aten.rule import Operands, is_constant, rules
from tilefwk.nn.common import wide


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
    total = tw.matmul(a, b) * _outside_the_sum(scale_a, 1) * _outside_the_sum(scale_b, 0)
    total = total if bias is None else total + wide(bias)
    return total if scale_result is None else total / scale_result.reshape(())


def _outside_the_sum(scale: tw.Tensor, summed: int) -> tw.Tensor:
    if is_constant(scale.numel(), 1):
        return wide(scale).reshape(())
    if scale.ndim != 2 or not is_constant(scale.shape[summed], 1):
        raise tw.UnsupportedError(
            f"_scaled_mm takes one scale, or one for each row of a and column of b, but not {list(scale.shape)}; "
            "for blocks, whose layout in torch is one GPU's, use nn.block_scaled_matmul"
        )
    return wide(scale)


RULES = rules(Operands.AS_GIVEN, {"_scaled_mm": _scaled_mm})
