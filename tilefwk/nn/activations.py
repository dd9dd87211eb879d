"""Activations. Each computes in float32 and rounds once."""

from __future__ import annotations

import math
import operator

import tilefwk as tw
from tilefwk.frontend.control.recompile import convert
from tilefwk.frontend.hints import along_axis
from tilefwk.frontend.ops.primitives import polynomial
from tilefwk.nn.common import Constant, TensorLike, floats, to, wide

# GELU is x * sigmoid(x * P(x^2)). For the tanh form that is the definition. For the exact form P is a minimax fit up to
# |x| = 6, past which the sigmoid is within 2e-9 of 0 or 1; it is as accurate as the formula with erf, in half the ops.
_TANH_GELU = (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
_EXACT_GELU = (1.5957689, 0.07266782, -6.5910746e-05, -0.00011055548, 7.946164e-06, -2.6728944e-07, 3.6186194e-09)
# A shorter fit is within a quarter of bfloat16's last place. It rises for ever, so its argument needs no limit.
_BFLOAT16_GELU = (1.5927747, 0.07563065, -0.0009538075, 7.713431e-06)
# For float16, log(2 Phi(-a)) / a up to a = 6, within a sixth of the last place of the result. That needs no division.
_FLOAT16_TAIL = (-0.79705258, -0.32096497, -0.033879338, 0.0041559088, -0.00023326911)


def _below_peak(x: tw.Tensor, axis: int) -> tw.Tensor:
    values = wide(x)
    return values - tw.max(values, axis, keepdims=True, initial=-math.inf)


@along_axis
def softmax(x: TensorLike, axis: Constant = -1) -> tw.Tensor:
    """exp(x), scaled to sum to 1 along an axis."""
    source, along = floats(x), operator.index(axis)
    powers = tw.exp(_below_peak(source, along))
    return to(powers / tw.sum(powers, along, keepdims=True), source.dtype)


@along_axis
def log_softmax(x: TensorLike, axis: Constant = -1) -> tw.Tensor:
    """The logarithm of `softmax`, finite even where that is 0."""
    source, along = floats(x), operator.index(axis)
    shifted = _below_peak(source, along)
    return to(shifted - tw.log(tw.sum(tw.exp(shifted), along, keepdims=True)), source.dtype)


@along_axis
def logcumsumexp(x: TensorLike, axis: Constant = -1) -> tw.Tensor:
    """The logarithm of the running sum of exp(x)."""
    source = floats(x)
    totals = wide(source).copy()
    # `jit` does not follow calls through the decorator, and the loop may have to stay one.
    convert(_scan_logaddexp)(tw.moveaxis(totals, operator.index(axis), -1))
    return to(totals, source.dtype)


def _scan_logaddexp(lines: tw.Tensor) -> None:
    """A shift by the maximum would lose whatever is far below it. So each round adds what lies twice as far back."""
    gap = 1
    while gap < lines.shape[-1]:
        back = max(1, gap)  # It is positive anyway, but the compiler needs a bound on the slices.
        lines[..., back:] = tw.logaddexp(lines[..., :-back], lines[..., back:])
        gap = 2 * gap


def gelu(x: TensorLike, approximate: str = "none") -> tw.Tensor:
    """x times the normal distribution function of x. `approximate="tanh"` is the form that GPT-2 uses."""
    if approximate not in ("none", "tanh"):
        raise tw.UnsupportedError(f'approximate is "none" or "tanh", not {approximate!r}')
    source = floats(x)
    values = wide(source)
    if approximate == "none" and source.dtype is tw.float16:
        return to(_relu_less_tail(values), source.dtype)
    fit = _TANH_GELU if approximate == "tanh" else _BFLOAT16_GELU if source.dtype is tw.bfloat16 else _EXACT_GELU
    square = tw.minimum(values * values, 36.0) if fit is _EXACT_GELU else values * values
    constant, *middle, highest = fit
    terms = square * -highest
    for coefficient in reversed(middle):
        terms = (terms - coefficient) * square
    return to(values / (1 + tw.exp(values * (terms - constant))), source.dtype)


def _relu_less_tail(x: tw.Tensor) -> tw.Tensor:
    """x Phi(x) = max(x, 0) - |x| Phi(-|x|)."""
    size = tw.minimum(abs(x), 6.0)
    exponent = size * polynomial(size, _FLOAT16_TAIL)
    result: tw.Tensor = tw.maximum(x, 0) - size * tw.exp(exponent) * 0.5
    return result


def silu(x: TensorLike) -> tw.Tensor:
    """x * sigmoid(x)."""
    source = floats(x)
    values = wide(source)
    return to(values / (1 + tw.exp(-values)), source.dtype)


def swiglu(gate: TensorLike, up: TensorLike) -> tw.Tensor:
    """silu(gate) * up."""
    source = floats(gate)
    return to(silu(wide(source)) * wide(up), source.dtype)
