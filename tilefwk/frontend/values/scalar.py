"""Numbers that are known only at run time. They behave like Python's, and whatever folds comes back as Python's."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self, SupportsIndex, TypeAlias

import numpy as np

from tilefwk import symbolic
from tilefwk.errors import DTypeError, ShapeError, TraceError
from tilefwk.frontend.location import is_called_by_author
from tilefwk.frontend.methods import PROVIDED
from tilefwk.frontend.trace.guards import proves, require, shortened, simplified_within_bounds, simplify
from tilefwk.frontend.trace.recorder import current, current_run
from tilefwk.frontend.values import arithmetic
from tilefwk.frontend.values.sizes import check_range
from tilefwk.ir.common import Failure
from tilefwk.symbolic import Expr, Formula

QUOTE = "\0"  # Encloses the number of a scalar in the text of a guard's message.
_LONGEST_RECIPE = 24
# A slightly different operand can change these by a lot, so float32 will not do for them where there is a double.
_STEPPED = ("floor_divide", "remainder", "floor", "ceil", "trunc", "round", "round_to")
_PYTHON: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "pow": operator.pow,
}


def _arithmetic(on_ints: Callable[[Expr, Expr], Expr] | None, name: str) -> tuple[_Operator, _Operator]:
    """An operator and its reflection."""

    def apply(a: Any, b: Any) -> Any:
        if scalar_kind(a) is None or scalar_kind(b) is None:
            is_array = isinstance(a, np.ndarray) or isinstance(b, np.ndarray)
            return PROVIDED[name](a, b) if is_array else NotImplemented
        a, b = resolved(a), resolved(b)
        is_fraction = name == "pow" and _is_known(b) and b < 0
        if on_ints is None or is_fraction or float in (scalar_kind(a), scalar_kind(b)):
            if name not in _PYTHON:
                raise DTypeError(f"{name} takes ints, not floats")
            return _PYTHON[name](a, b) if _is_known(a, b) else float_function(name, a, b)
        if name in _LOGICAL and scalar_kind(a) is scalar_kind(b) is bool:
            return from_condition(shortened(_LOGICAL[name](as_expr(a), as_expr(b))))
        return from_expr(shortened(on_ints(as_expr(a), as_expr(b))))

    return apply, lambda self, other: apply(other, self)


def _comparison(on_ints: Callable[[Expr, Expr], Expr], name: str) -> _Operator:
    def method(self: Any, other: Any) -> Any:
        if scalar_kind(other) is None:
            return PROVIDED[name](self, other) if isinstance(other, np.ndarray) else NotImplemented
        if float in (scalar_kind(self), scalar_kind(other)):
            return _compare_floats(name, resolved(self), resolved(other))
        return from_condition(on_ints(as_expr(self), as_expr(other)))

    return method


def _compare_floats(relation: str, a: Any, b: Any) -> Any:
    if scalar_kind(b) is not float:
        a, b, relation = b, a, _MIRRORED.get(relation, relation)
    first, second = double_of(a), double_of(b)
    if first is None or second is None:
        return PROVIDED["compare_floats"](relation, a, b)
    if type(a) is int and float(a) != a:
        return from_condition(arithmetic.compare_between_doubles(relation, a, second))
    if scalar_kind(a) is float or _is_known(a):
        return from_condition(arithmetic.compare(relation, first, second))
    return from_condition(arithmetic.compare_int(relation, as_expr(a), second))


def _guarded(divide: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    def checked(a: Expr, b: Expr) -> Expr:
        require(symbolic.not_equal(b, 0), arithmetic.DIVISION_BY_ZERO)
        return divide(a, b)

    return checked


_Operator: TypeAlias = Callable[[Any, Any], Any]
_MIRRORED = {"less": "greater", "greater": "less", "less_equal": "greater_equal", "greater_equal": "less_equal"}
_LOGICAL: dict[str, Callable[[Expr, Expr], Expr]] = {
    "bitwise_and": symbolic.all_of,
    "bitwise_or": symbolic.any_of,
    "bitwise_xor": symbolic.not_equal,
}


class RunTimeNumber:
    """What run-time ints and floats share."""

    __slots__ = ("kind_varies",)
    kind_varies: bool  # Whether it is a bool, an int or a float depends on the run.

    __add__, __radd__ = _arithmetic(operator.add, "add")
    __sub__, __rsub__ = _arithmetic(operator.sub, "subtract")
    __mul__, __rmul__ = _arithmetic(arithmetic.multiply, "multiply")
    __truediv__, __rtruediv__ = _arithmetic(None, "divide")
    __floordiv__, __rfloordiv__ = _arithmetic(_guarded(operator.floordiv), "floor_divide")
    __mod__, __rmod__ = _arithmetic(_guarded(operator.mod), "remainder")
    __pow__, __rpow__ = _arithmetic(arithmetic.power, "pow")
    __lshift__, __rlshift__ = _arithmetic(arithmetic.shift_left, "bitwise_left_shift")
    __rshift__, __rrshift__ = _arithmetic(arithmetic.shift_right, "bitwise_right_shift")
    __and__, __rand__ = _arithmetic(arithmetic.bitwise_and, "bitwise_and")
    __or__, __ror__ = _arithmetic(partial(symbolic.intrinsic, "or64"), "bitwise_or")
    __xor__, __rxor__ = _arithmetic(partial(symbolic.intrinsic, "xor64"), "bitwise_xor")

    __lt__ = _comparison(symbolic.less, "less")
    __le__ = _comparison(symbolic.less_equal, "less_equal")
    __gt__ = _comparison(lambda a, b: symbolic.less(b, a), "greater")
    __ge__ = _comparison(lambda a, b: symbolic.less_equal(b, a), "greater_equal")
    __eq__ = _comparison(symbolic.equal, "equal")
    __ne__ = _comparison(symbolic.not_equal, "not_equal")

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self * 1

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __bool__(self) -> bool:
        raise TraceError(
            f"whether {self} is true is known only at run time, and this use of it cannot be compiled; write a plain "
            "if statement, tw.where, tw.minimum or tw.maximum. An if needs the function's source, so it must be in a "
            "file or a notebook"
        )

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TraceError(
            f"{self} is known only at run time, but Python needs a number here (for a list or a NumPy array, say); "
            "use a tensor instead (tw.stack the list, tw.asarray the array, tw.zeros), or range() with constants"
        )

    __array__ = _refuse

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return self._refuse() if method != "__call__" or options else PROVIDED["scalar_ufunc"](ufunc, *inputs)

    if not TYPE_CHECKING:  # A type checker would let every name pass.

        @property
        def __class__(self) -> type:
            """So `isinstance` is right even in a library, or in a function that could not be rewritten."""
            return type_of(self) if is_called_by_author(sys._getframe(1)) and current() else type(self)

        def __getattr__(self, name: str) -> Any:
            if name == "kind_varies":
                return False
            if not name.startswith("_") and hasattr(scalar_kind(self), name):
                self._refuse()
            raise AttributeError(f"{scalar_kind(self).__name__!r} object has no attribute {name!r}")


class SymbolicScalar(RunTimeNumber):
    """An int64 expression: a size, a loop index, an int argument or an element read from a tensor."""

    __slots__ = ("_expr", "_is_declared", "is_bool")

    def __init__(self, expr: Expr, is_bool: bool = False, is_declared: bool = False) -> None:
        self._expr = expr
        self._is_declared = is_declared or current() is None
        self.is_bool = is_bool

    @property
    def expr(self) -> Expr:
        """In a kernel, a symbol that was declared outside stands for whatever the arguments bind its name to."""
        if not self._is_declared or (run := current_run()) is None:
            return self._expr
        bound = {each: run.sizes[each.name] for each in symbolic.symbols_in(self._expr) if each.name in run.sizes}
        return symbolic.substitute(self._expr, bound)

    def __index__(self) -> int:
        return value if isinstance(value := self.expr, int) else self._refuse()

    __int__ = __index__

    def __float__(self) -> float:
        return float(self.__index__())

    def __repr__(self) -> str:
        if (trace := current()) and trace.quoted is not None:
            trace.quoted.append(self.expr)
            return f"{QUOTE}{len(trace.quoted) - 1}{QUOTE}"
        if trace and not isinstance(self.expr, int):
            trace.texts += 1
        return repr(self.expr)

    def __format__(self, spec: str) -> str:
        return format(value, spec) if isinstance(value := self.expr, int) else repr(self)

    def __hash__(self) -> int:
        if current():  # A set or a dict would compare the expression, not its value.
            self._refuse()
        return hash(self.expr)

    def __bool__(self) -> bool:
        decided = simplify(symbolic.truth(self.expr))
        return bool(decided) if isinstance(decided, int) else super().__bool__()

    def __abs__(self) -> Index:
        return from_expr(shortened(simplify(symbolic.maximum(self.expr, -self.expr))))

    def __floor__(self) -> Index:
        return from_expr(self.expr)

    __ceil__ = __trunc__ = __floor__

    def __round__(self, digits: int | None = None) -> Index:
        unit = 10 ** max(0, -operator.index(digits or 0))
        return from_expr(self.expr if unit == 1 else arithmetic.nearest_even(self.expr, unit) * unit)

    def bit_length(self) -> Index:
        return from_expr(symbolic.intrinsic("bit_length64", self.expr))

    def __invert__(self) -> Index:
        return from_condition(symbolic.negate(self.expr)) if self.is_bool else from_expr(-self.expr - 1)

    def minimum(self, other: Number) -> Any:
        return minimum(self, other)

    def maximum(self, other: Number) -> Any:
        return maximum(self, other)

    def ceil_div(self, divisor: Index) -> Index:
        return ceil_div(self, divisor)

    def where(self, then: Number, otherwise: Number) -> Any:
        """`then if self else otherwise`."""
        return where(self, then, otherwise)

    def evaluate(self, /, **values: int) -> int:
        """The value, given each symbol's by name."""
        for each in symbolic.symbols_in(self.expr):
            if each.name not in values:
                raise ShapeError(f"{self} needs a value for {each}; pass {each}=...")
            check_range(each, operator.index(values[each.name]))
        try:
            result = symbolic.evaluate(self.expr, {name: operator.index(value) for name, value in values.items()})
        except ZeroDivisionError:
            raise ShapeError(f"{self} divides by zero at {values}") from None
        return bool(result) if self.is_bool else result


class SymbolicFloat(RunTimeNumber):
    """A float argument, or float arithmetic on run-time scalars. Like a Python float, it takes a tensor's dtype.

    The host has doubles and the cores do not, so it is held in two ways:

    - `bits` is the expression of the double that Python would have. A float from a tensor's elements has none.
      Comparisons and roundings use it, and so does a tensor op if the host can work it out before the launch.
    - `function` of `operands` is a *recipe* that the cores can follow in float32. A `leaf` has no function, and the
      function "double" has no operands: that float is only its `bits`.
    """

    __slots__ = ("_is_declared", "bits", "function", "length", "operands")

    def __init__(self, function: str, *operands: Any, bits: Expr | None = None) -> None:
        self.function, self.operands, self.bits = function, operands, bits
        self.length: int = 1 + sum(each.length for each in operands if isinstance(each, SymbolicFloat))
        self._is_declared = bool(function) and current_run() is None

    @classmethod
    def leaf(cls, source: Any, bits: Expr | None = None) -> SymbolicFloat:
        """The value of a FloatArg, or of a tensor of rank 0."""
        return cls("", source, bits=bits)

    @property
    def source(self) -> Any:
        """What a leaf is the value of; None for any other float."""
        return None if self.function else self.operands[0]

    def float32_bits(self) -> Expr | None:
        """What a tensor op should take in place of the recipe, if anything."""
        if self.bits is None or (trace := current()) is None:
            return None
        is_wanted = self.function in (*_STEPPED, "double") or trace.is_known_at_call(self.bits)
        return symbolic.intrinsic("double_to_float32", self.bits) if is_wanted else None

    def __repr__(self) -> str:
        if trace := current():
            trace.texts += 1
        return "a float" if self.function else str(getattr(self.source, "name", ""))

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __abs__(self) -> Any:
        return float_function("abs", self)

    __index__ = __int__ = __float__ = __hash__ = RunTimeNumber._refuse

    def _ratio(self) -> tuple[Expr, Expr] | None:
        """Two ints whose quotient this is, rounded once. Cores and proofs can work with those."""
        kinds = [scalar_kind(each) for each in self.operands]
        if self.function == "divide" and float not in kinds:
            return as_expr(self.operands[0]), as_expr(self.operands[1])
        if self.function in ("multiply", "divide") and kinds.count(float) == 1:
            factor, number = self.operands if kinds[0] is float else reversed(self.operands)
            # A short binary fraction, such as 0.75, is an exact ratio of small ints.
            if isinstance(factor, float) and abs(factor) < 1 << 16 and (factor * 1024).is_integer():
                above, below = factor.as_integer_ratio()
                if self.function == "multiply":
                    return as_expr(number) * above, below
                return (above, as_expr(number) * below) if kinds[0] is float else (as_expr(number) * below, above)
        return None

    def _rounded(self, function: str) -> Any:
        if (own := resolved(self)) is not self:
            return own._rounded(function)
        if ratio := self._ratio():
            return from_expr(shortened(arithmetic.rounded_ratio(function, *ratio)))
        if self.bits is not None:
            return from_expr(shortened(arithmetic.to_int(function, self.bits)))
        require(as_expr(abs(self) < 2.0**63), arithmetic.NOT_AN_INT, failure=Failure.CAPACITY)
        return PROVIDED["as_tensor"](SymbolicFloat(function, self)).astype("int64").item()

    def __floor__(self) -> Any:
        return self._rounded("floor")

    def __ceil__(self) -> Any:
        return self._rounded("ceil")

    def __trunc__(self) -> Any:
        return self._rounded("trunc")

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None:
            return self._rounded("round")
        if (digits := operator.index(digits)) < 0:
            return float_function("round", self / 10**-digits) * 10**-digits
        bits = shortened(symbolic.intrinsic("double_round_to", widened(self), digits))
        return SymbolicFloat("double", bits=bits)

    def is_integer(self) -> Any:
        return (float_function("floor", self) == self) & (abs(self) < math.inf)


def double_of(value: Any) -> Expr | None:
    """The bits of the double that Python has for a number. None for one of NumPy's or a tensor's narrower floats."""
    if isinstance(value, SymbolicFloat):
        return value.bits
    if scalar_kind(value) is not float:
        return symbolic.intrinsic("double_from_int", as_expr(value))
    return symbolic.double_bits(value) if isinstance(value, float) else None


def widened(value: Any) -> Expr:
    """`double_of`, for narrower floats and tensors of rank 0 too."""
    if scalar_kind(value) and (bits := double_of(resolved(value))) is not None:
        return bits
    return symbolic.intrinsic("double_from_float32", PROVIDED["read_float_bits"](value))


def float_function(function: str, *operands: Any, may_raise: bool = True) -> Any:
    """A function of numbers, by its array API name. Python's `may_raise`, where NumPy's give a NaN or an infinity."""
    if (trace := current()) is None:
        return SymbolicFloat(function, *map(resolved, operands))
    operands = tuple(map(resolved, operands))
    doubles = [bits for bits in map(double_of, operands) if bits is not None]
    bits = trace.shortened(arithmetic.evaluate_double(function, *doubles)) if len(doubles) == len(operands) else None
    if may_raise and function in ("divide", "floor_divide", "remainder") and scalar_kind(operands[1]) is not float:
        require(symbolic.not_equal(as_expr(operands[1]), 0), arithmetic.DIVISION_BY_ZERO)
    elif may_raise and (trace.handlers or (bits is not None and trace.is_known_at_call(bits))):
        # Elsewhere the check would keep a loop off the cores, and no handler could tell that it is missing.
        doubles = [widened(operand) for operand in operands]
        arithmetic.require_defined(function, arithmetic.evaluate_double(function, *doubles), *doubles)
    result = _with_short_recipe(SymbolicFloat(function, *operands, bits=bits))
    result.kind_varies = function != "float" and any(getattr(each, "kind_varies", False) for each in operands)
    return symbolic.double_from(bits) if isinstance(bits, int) else result


def _with_short_recipe(value: SymbolicFloat) -> SymbolicFloat:
    """A recipe is followed again at each use, so a long one is worked out now."""
    if value.length <= _LONGEST_RECIPE or not current():
        return value
    if value.float32_bits() is not None:
        return SymbolicFloat("double", bits=value.bits)
    return SymbolicFloat.leaf(PROVIDED["as_tensor"](value), bits=value.bits)


Index: TypeAlias = int | SymbolicScalar
Number: TypeAlias = int | float | SymbolicScalar | SymbolicFloat


def scalar_kind(value: object) -> type | None:
    """bool, int or float for a number, known or not; None for anything else."""
    if isinstance(value, SymbolicScalar):
        return bool if value.is_bool else int
    if isinstance(value, bool | np.bool_):
        return bool
    if isinstance(value, int | np.integer | Formula):
        return int
    if isinstance(value, float | SymbolicFloat | np.floating):
        return float
    if isinstance(value, np.generic) and value.dtype.kind == "V":  # One of ml_dtypes'.
        return float if "float" in value.dtype.name else int if "int" in value.dtype.name else None
    return None


def type_of(value: RunTimeNumber) -> Any:
    """What Python's `type` would be."""
    if value.kind_varies:
        raise TraceError(
            "whether this is a bool, an int or a float depends on the run; convert it with int() or float()"
        )
    return scalar_kind(value)


def as_expr(value: object) -> Expr:
    if type(value) is int or isinstance(value, Formula):
        return value
    if isinstance(value, SymbolicScalar):
        return value.expr
    if scalar_kind(value) is bool:
        return int(bool(value))
    if hasattr(value, "_as_scalar"):
        return as_expr(value._as_scalar())
    if isinstance(value, SymbolicFloat) or not isinstance(value, SupportsIndex):
        raise DTypeError(f"an integer is needed here, not {value!r}; divide with // or tw.ceil_div, not /")
    return int(operator.index(value))


def resolved(value: Any) -> Any:
    """`value`, or what it stands for here if it is made of declared symbols."""
    if isinstance(value, SymbolicScalar) and value._is_declared:
        return from_condition(value.expr) if value.is_bool else from_expr(value.expr)
    if isinstance(value, SymbolicFloat) and value._is_declared and current():
        return where(*value.operands) if value.function == "where" else float_function(value.function, *value.operands)
    return value


def from_expr(expr: Expr) -> Index:
    return expr if isinstance(expr, int) else SymbolicScalar(expr)


def from_condition(expr: Expr) -> bool | SymbolicScalar:
    return bool(expr) if isinstance(expr, int) else SymbolicScalar(symbolic.truth(expr), is_bool=True)


def _is_known(*values: object) -> bool:
    return not any(isinstance(value, RunTimeNumber | Formula) for value in values)


def _extreme(name: str, values: tuple[Any, ...]) -> Any:
    if _is_known(*values):
        unordered = [value for value in values if value != value]
        return unordered[0] if unordered else (min if name == "minimum" else max)(values)
    if float in map(scalar_kind, values):
        first, *rest = values
        return float_function(name, first, _extreme(name, tuple(rest))) if rest else first
    result = simplified_within_bounds(getattr(symbolic, name)(*map(as_expr, values)))
    return from_condition(result) if set(map(scalar_kind, values)) == {bool} else from_expr(result)


def minimum(*values: Any) -> Any:
    return _extreme("minimum", values)


def maximum(*values: Any) -> Any:
    return _extreme("maximum", values)


def ceil_div(a: Index, b: Index) -> Index:
    """The least integer that is not below a / b."""
    return from_expr(_guarded(symbolic.ceil_div)(as_expr(a), as_expr(b)))


def where(condition: Any, then: Any, otherwise: Any) -> Any:
    if _is_known(condition):
        return then if condition else otherwise
    test = symbolic.truth(as_expr(condition != 0))
    return one_of(_select(test, resolved(then), resolved(otherwise)), then, otherwise)


def one_of(result: Any, *choices: Any) -> Any:
    """`result`, a new scalar that the run picks from `choices`. If they differ in kind, its `type` is refused."""
    if isinstance(result, RunTimeNumber):
        varies = any(isinstance(choice, RunTimeNumber) and choice.kind_varies for choice in choices)
        result.kind_varies = varies or len(set(map(scalar_kind, choices))) > 1
    return result


def _select(test: Expr, then: Any, otherwise: Any) -> Any:
    if float in (scalar_kind(then), scalar_kind(otherwise)):
        first, second = double_of(then), double_of(otherwise)
        bits = None if first is None or second is None else shortened(symbolic.select(test, first, second))
        return _with_short_recipe(SymbolicFloat("where", from_condition(test), then, otherwise, bits=bits))
    a, b = as_expr(then), as_expr(otherwise)
    if scalar_kind(then) is bool and scalar_kind(otherwise) is bool:
        if isinstance(a, int):
            test, a, b = symbolic.negate(test), b, a
        if isinstance(b, int):
            return from_condition(symbolic.any_of(symbolic.negate(test), a) if b else symbolic.all_of(test, a))
        return from_condition(symbolic.select(test, a, b))
    return from_expr(a if proves(test) else shortened(symbolic.select(test, a, b)))
