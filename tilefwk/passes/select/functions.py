"""The graph's elementwise functions and reductions, for each way of holding a dtype."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from itertools import pairwise

from tilefwk.dtypes import DataType, bool_, float16, float32, int16, int32, uint32
from tilefwk.errors import UnsupportedError
from tilefwk.ir.graph.ops import FUNCTIONS, Reduction
from tilefwk.ir.schedule import ReduceTerm
from tilefwk.numerics import SIGN_BIT, Rounding
from tilefwk.passes.select import wide
from tilefwk.passes.select.lanes import Lane, Test
from tilefwk.passes.select.values import Representation, Selected, from_stored, rounded, to_stored, wrapped
from tilefwk.passes.select.wide import Wide
from tilefwk.symbolic import product, static_upper

_UNKNOWN_COUNT_BITS = 28  # An axis of symbolic size is taken to have at most 2**28 elements.
_ROUNDINGS = {"floor": Rounding.FLOOR, "ceil": Rounding.CEIL, "trunc": Rounding.TRUNC, "round": Rounding.RINT}
_PLUS_ZERO = {f"{name}_plus_zero": rounding for name, rounding in _ROUNDINGS.items()}
_MODES = {"less": "lt", "less_equal": "le", "equal": "eq", "not_equal": "eq"}
_EXTREMES = {"maximum": "max", "minimum": "min"}
_EXACT = frozenset([*_EXTREMES, *_ROUNDINGS, *_PLUS_ZERO, "abs"])  # The result fits the dtype of the operands.
# These round, or wrap around, correctly at any width. Each has the name of its instruction.
_AT_ANY_WIDTH = {
    **_EXTREMES,
    "abs": "abs",
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "and": "and",
    "or": "or",
}
_OPERATORS: dict[str, Callable[..., Lane]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
}


def apply(function: str, values: list[Selected]) -> Selected:
    dtype = values[0].dtype
    held = [value.held for value in values]
    if FUNCTIONS[function].is_predicate:
        test = _compare(_MODES[function], dtype, *(_as_stored(values, "compare") or held))
        return Selected(bool_, ~test if function == "not_equal" else test)
    if dtype.is_float:
        return _of_floats(function, dtype, values)
    first, last = held[0], held[-1]
    if isinstance(first, Test) and isinstance(last, Test):
        if function == "xor":
            return Selected(dtype, first ^ last)
        name, (a, b) = "and" if function in ("and", "minimum") else "or", (value.stored for value in values)
        return Selected(dtype, first & last if name == "and" else first | last, a and b and a.op(name, b))
    if isinstance(first, Wide) and isinstance(last, Wide):
        return Selected(dtype, _of_wides(function, first, last))
    if stored := _as_stored(values, _AT_ANY_WIDTH.get(function, "")):
        return from_stored(stored[0].op(_AT_ANY_WIDTH[function], *stored[1:]), dtype)
    return Selected(dtype, _of_integers(function, dtype, values[0].lane, values[-1].lane))


def _is_native(value: Selected, instruction: str) -> bool:
    """Whether it is of a narrow dtype that the instruction takes as it is, and so at two or four times the rate."""
    if not isinstance(value.held, Lane) or value.dtype not in value.held.selection.narrow_dtypes:
        return False
    return any(
        row[-1] is value.dtype for each in value.held.selection.instructions.named(instruction) for row in each.dtypes
    )


def _as_stored(values: list[Selected], instruction: str) -> list[Lane] | None:
    """Narrow values as the instruction takes them, if none would have to be narrowed first."""
    lanes = [value.stored for value in values if value.stored and _is_native(value, instruction)]
    return lanes if len(lanes) == len(values) else None


def _compare(mode: str, dtype: DataType, a: Representation, b: Representation) -> Test:
    if isinstance(a, Wide) and isinstance(b, Wide):
        return a.equals(b) if mode == "eq" else a.is_below(b) if mode == "lt" else ~b.is_below(a)
    if isinstance(a, Test) and isinstance(b, Test):
        return ~(a ^ b) if mode == "eq" else ~a & b if mode == "lt" else ~a | b
    assert isinstance(a, Lane) and isinstance(b, Lane)
    return a.signed_order().compare(mode, b.signed_order()) if dtype is uint32 else a.compare(mode, b)


def _of_floats(function: str, dtype: DataType, values: list[Selected]) -> Selected:
    """Every result is rounded to its dtype. Precision kept for the next op would hide an overflow or a tie."""
    lanes = [value.lane for value in values]
    if function in _AT_ANY_WIDTH and (dtype is float32 or _is_native(values[0], _AT_ANY_WIDTH[function])):
        return from_stored(_of_lanes(function, *(lane for value in values for lane in to_stored(value))), dtype)
    result = _of_lanes(function, *lanes)
    is_exact = function in _EXACT or (function == "multiply" and lanes[1].known == -1)
    return Selected(dtype, result) if is_exact else rounded(result, dtype)


def _of_lanes(function: str, a: Lane, *rest: Lane) -> Lane:
    if function in _PLUS_ZERO:
        return a.to(float32, _PLUS_ZERO[function])
    if function in _ROUNDINGS:
        whole = a.to(float32, _ROUNDINGS[function])  # The instruction never gives -0.0, so the sign is put back.
        return (whole.bits_as(int32) | (a.bits_as(int32) & SIGN_BIT)).bits_as(float32)
    if function == "divide":
        (divisor,) = rest
        known = divisor.known
        has_exact_inverse = (
            known is not None and 2.0**-126 <= abs(known) <= 2.0**126 and abs(math.frexp(known)[0]) == 0.5
        )
        return a * (1 / known) if known and has_exact_inverse else a.op("div", divisor)
    return _OPERATORS[function](a, *rest) if function in _OPERATORS else a.op(_EXTREMES.get(function, function), *rest)


def _of_integers(function: str, dtype: DataType, a: Lane, b: Lane) -> Lane:
    if function == "abs":
        return a if dtype is uint32 else wrapped(a.op("max", a * -1), dtype)
    if function in _EXTREMES:
        if dtype is uint32:
            return a.signed_order().op(_EXTREMES[function], b.signed_order()).signed_order()
        return a.op(_EXTREMES[function], b)
    result = _OPERATORS[function](a, b)
    if function == "shift_right" and dtype is uint32:
        return result & ~((a.like(SIGN_BIT) >> b) << 1)
    return wrapped(result, dtype) if function in ("add", "subtract", "multiply", "shift_left") else result


def _of_wides(function: str, a: Wide, b: Wide) -> Wide:
    if function == "abs":
        return wide.choose(a.high.compare("lt", 0), -a, a)
    if function in _EXTREMES:
        return wide.choose(a.is_below(b), *((b, a) if function == "maximum" else (a, b)))
    if function.startswith("shift"):
        return a.shifted(b.low, left=function == "shift_left")
    if function in ("and", "or", "xor"):
        return Wide(_OPERATORS[function](a.low, b.low), _OPERATORS[function](a.high, b.high))
    return a + b if function == "add" else a - b if function == "subtract" else a * b


def where(condition: Selected, then: Selected, otherwise: Selected) -> Selected:
    test, a, b = condition.held, then.held, otherwise.held
    assert isinstance(test, Test)
    if isinstance(a, Wide) and isinstance(b, Wide):
        return Selected(then.dtype, wide.choose(test, a, b))
    if isinstance(a, Test) and isinstance(b, Test):
        return Selected(bool_, (test & a) | (~test & b))
    if stored := _as_stored([then, otherwise], "select"):
        return from_stored(test.choose(*stored), then.dtype)
    return Selected(then.dtype, test.choose(then.lane, otherwise.lane))


def zeroing_rows(condition: Selected, then: Selected, otherwise: Selected) -> Selected | None:
    """A `where` between a tensor and zero, by a condition that holds for whole rows: its bits times 1 or 0.

    That is one instruction for a tile. A select needs a bit for each element, and goes row by row.
    """
    test, sides = condition.held, (then.held, otherwise.held)
    assert isinstance(test, Test)
    zeros = [isinstance(side, Lane) and repr(side.known) in ("0", "0.0") for side in sides]
    if zeros.count(True) != 1 or test.mask.known is not None:
        return None
    kept, flag = (otherwise, ~test) if zeros[0] else (then, test)
    if kept.stored and kept.stored.dtype.itemsize == 2:
        bits = kept.stored.bits_as(int16) * flag.as_flag().to(int16)
        return from_stored(bits.bits_as(kept.stored.dtype), kept.dtype)
    return Selected(kept.dtype, (kept.lane.bits_as(int32) * flag.as_flag(int32)).bits_as(kept.lane.dtype))


def reduce(kind: Reduction, value: Selected) -> Selected:
    dtype, held = value.dtype, value.held
    is_extreme = kind in (Reduction.MAX, Reduction.MIN)

    def reduced(lane: Lane) -> Lane:
        return lane.selection.add(ReduceTerm(kind, (lane.term,), lane.dtype, lane.selection.location))

    if isinstance(held, Test):  # The extreme of nothing is infinite, hence the clamp.
        return Selected(dtype, Test.of_flag(reduced(held.as_flag(float16)).op("max", 0).op("min", 1)))
    if is_extreme and (stored := _as_stored([value], f"row_{kind.name.lower()}")):
        return from_stored(reduced(*stored), dtype)
    if isinstance(held, Wide):
        return Selected(dtype, _reduce_wides(kind, held, reduced))
    if dtype.is_float:
        return Selected(dtype, reduced(held)) if is_extreme else rounded(reduced(held), dtype)
    if is_extreme and dtype is uint32:
        return Selected(dtype, reduced(held.signed_order()).signed_order())
    if is_extreme and dtype is not int32:
        return Selected(dtype, reduced(held).op(_EXTREMES[kind.value], kind.identity(dtype)))
    return Selected(dtype, wrapped(reduced(held), dtype))


def _reduce_wides(kind: Reduction, value: Wide, reduced: Callable[[Lane], Lane]) -> Wide:
    low = value.low
    if kind is Reduction.PROD:
        message = (
            "the vector unit has no exact int64 product; convert with astype(tw.int32) or astype(tw.float32) first"
        )
        raise UnsupportedError(message, low.selection.location)
    if kind is not Reduction.SUM:
        high = reduced(value.high)
        contenders = value.high.compare("eq", high).choose(low.signed_order(), low.like(kind.identity(int32)))
        return Wide(reduced(contenders).signed_order(), high)
    return _sum_of_wides(value, reduced)


def _sum_of_wides(value: Wide, summed: Callable[[Lane], Lane]) -> Wide:
    """A sum of words wraps around. That of the same words shifted right says how often, if the bits dropped fit a word.

    So the fewer the elements, the further apart the shifts can be. The last is far enough that its sum cannot wrap.
    """
    low, selection = value.low, value.low.selection
    count = static_upper(product(selection.extents[axis] for axis in selection.inner))
    count_bits = _UNKNOWN_COUNT_BITS if count is None else min(31, max(1, count - 1).bit_length())
    shifts = [count_bits, *reversed(range(0, count_bits, 32 - count_bits))]
    total = Wide.signed(summed(low >> count_bits))
    for above, shift in pairwise(shifts):
        step = above - shift
        scaled = Wide(total.low << step, (total.high << step) | total.low.shifted_in_zeros(32 - step))
        wrapped_sum = summed(low >> shift if shift else low)
        total = Wide(wrapped_sum, (scaled + Wide(wrapped_sum - scaled.low, low.like(0))).high)
    # The low words were read with a sign.
    return total if value.is_narrow else Wide(total.low, total.high + summed(value.high - (low >> 31)))
