"""Convolution, in any number of dimensions."""

from __future__ import annotations

from typing import Any

from tilefwk.frontend.control.recompile import convert
from tilefwk.importers.aten.rule import Operands, rules
from tilefwk.nn.common import to
from tilefwk.nn.windows import gradients
from tilefwk.nn.windows.convolution import convolve


def _convolution(
    x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, transposed: bool, extra: Any, groups: int
) -> Any:
    """The weight sets the precision of the products, since it may be one that was cast."""
    settings = stride, padding, dilation, groups, extra if transposed else None
    return convert(convolve)(weight.ndim - 2, to(x, weight.dtype), weight, bias, *settings, dtype=x.dtype)


def _plain(x: Any, weight: Any, bias: Any = None, stride: Any = 1, pad: Any = 0, gap: Any = 1, groups: int = 1) -> Any:
    return _convolution(x, weight, bias, stride, pad, gap, False, 0, groups)


RULES = rules(
    Operands.AS_GIVEN,
    {
        "convolution": _convolution,
        "conv1d conv2d conv3d": _plain,
        "convolution_backward": convert(gradients.convolution),
    },
)
