"""Numbers that are known only at run time. They behave like Python's, and whatever folds comes back as Python's."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, SupportsIndex, TypeAlias, overload

import numpy as np

from tilefwk import symbolic
from tilefwk.errors import BoundsError, DTypeError, ShapeError, TraceError
from tilefwk.frontend.methods import PROVIDED
from tilefwk.frontend.trace.guards import proves, require, simplify
from tilefwk.frontend.trace.recorder import current, current_run
from tilefwk.ir.common import Dims, dense_strides
from tilefwk.symbolic import Expr, Formula, Symbol

QUOTE = "\0"  # Encloses the number of a scalar in the text of a guard's message.
_MAX_POWER = 16
_PYTHON: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
}


def _arithmetic(
    on_ints: Callable[[Expr, Expr], Expr] | None, name: str, reflected: bool = False
) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if scalar_kind(other) is None:
            is_array = isinstance(other, np.ndarray)
            return PROVIDED[name](*((other, self) if reflected else (self, other))) if is_array else NotImplemented
        a, b = map(resolved, (other, self) if reflected else (self, other))
        if on_ints is None or float in (scalar_kind(a), scalar_kind(b)):
            return _PYTHON[name](a, b) if _is_known(a, b) else SymbolicFloat(name, a, b)
        return from_expr(on_ints(as_expr(a), as_expr(b)))

    return method


def _comparison(on_ints: Callable[[Expr, Expr], Expr], name: str) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if scalar_kind(other) is None:
            return PROVIDED[name](self, other) if isinstance(other, np.ndarray) else NotImplemented
        if float in (scalar_kind(self), scalar_kind(other)):
            return PROVIDED["compare_floats"](name, self, other)
        return from_condition(on_ints(as_expr(self), as_expr(other)))

    return method


def _guarded(divide: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    def checked(a: Expr, b: Expr) -> Expr:
        require(symbolic.not_equal(b, 0), "division by zero; test the divisor first")
        return divide(a, b)

    return checked


class _Symbolic:
    """What run-time ints and floats share."""

    __slots__ = ()
    __array_ufunc__ = None  # NumPy then leaves `array * scalar` to our reflected operators.

    __add__, __radd__ = _arithmetic(operator.add, "add"), _arithmetic(operator.add, "add", True)
    __sub__, __rsub__ = _arithmetic(operator.sub, "subtract"), _arithmetic(operator.sub, "subtract", True)
    __mul__, __rmul__ = _arithmetic(operator.mul, "multiply"), _arithmetic(operator.mul, "multiply", True)
    __truediv__, __rtruediv__ = _arithmetic(None, "divide"), _arithmetic(None, "divide", True)
    __floordiv__ = _arithmetic(_guarded(operator.floordiv), "floor_divide")
    __rfloordiv__ = _arithmetic(_guarded(operator.floordiv), "floor_divide", True)
    __mod__ = _arithmetic(_guarded(operator.mod), "remainder")
    __rmod__ = _arithmetic(_guarded(operator.mod), "remainder", True)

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

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __pow__(self, power: Any) -> Any:
        if scalar_kind(power) is None:
            return NotImplemented
        if _is_known(resolved(self), resolved(power)):
            return resolved(self) ** resolved(power)
        if float in (scalar_kind(self), scalar_kind(power)) or (isinstance(power, int) and power < 0):
            return SymbolicFloat("pow", self, power)
        if not isinstance(power, int) or power > _MAX_POWER:
            raise TraceError(f"an integer power needs a constant exponent up to {_MAX_POWER}; use a float base")
        return math.prod([self] * power)

    def __rpow__(self, base: Any) -> Any:
        if _is_known(resolved(self)):
            return base ** resolved(self)
        if float not in (scalar_kind(self), scalar_kind(base)):
            raise TraceError(f"{base} ** {self} is not index arithmetic; use a float base, or double a carried value")
        return SymbolicFloat("pow", base, self)

    def __bool__(self) -> bool:
        raise TraceError(
            f"whether {self} is true is known only at run time, and this use of it cannot be compiled; write a plain "
            "if statement, tw.where, tw.minimum or tw.maximum, or a tw.loop for a while. An if needs the function's "
            "source, so it must be in a file or a notebook"
        )

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TraceError(
            f"{self} is known only at run time, but Python needs a number here (for a list or a NumPy array, say); "
            "use a tensor instead (tw.stack the list, tw.asarray the array, tw.zeros), or range() with constants"
        )

    __array__ = _refuse


class SymbolicScalar(_Symbolic):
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
        return from_expr(simplify(symbolic.maximum(self.expr, -self.expr)))

    def __floor__(self) -> SymbolicScalar:
        return self

    __ceil__ = __trunc__ = __round__ = __floor__

    def __invert__(self) -> Index:
        return from_condition(symbolic.negate(self.expr)) if self.is_bool else from_expr(-self.expr - 1)

    def _logical(self, other: Any, sign: str, combine: Callable[[Expr, Expr], Expr]) -> Any:
        if scalar_kind(other) is None:
            return NotImplemented
        if self.is_bool and scalar_kind(other) is bool:
            return from_condition(combine(self.expr, as_expr(other)))
        if sign == "&" and isinstance(other, int) and other >= 0 and other & (other + 1) == 0:
            return self % (other + 1)
        raise TraceError(f"{sign} on run-time scalars joins conditions; put each comparison in parentheses")

    def __and__(self, other: Any) -> Any:
        return self._logical(other, "&", symbolic.all_of)

    def __or__(self, other: Any) -> Any:
        return self._logical(other, "|", symbolic.any_of)

    def __xor__(self, other: Any) -> Any:
        return self._logical(other, "^", symbolic.not_equal)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __lshift__(self, bits: int) -> Any:
        return self * (1 << operator.index(bits))

    def __rshift__(self, bits: int) -> Any:
        return self // (1 << operator.index(bits))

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


class SymbolicFloat(_Symbolic):
    """A float argument, or float arithmetic on run-time scalars. Like a Python float, it takes a tensor's dtype.

    It is a recipe, computed in float32 where a tensor op uses it. A leaf has no `function`, and its one operand is a
    FloatArg or a tensor of rank 0.
    """

    __slots__ = ("function", "operands")

    def __init__(self, function: str, *operands: Any) -> None:
        self.function = function
        self.operands = tuple(map(resolved, operands))

    def __repr__(self) -> str:
        return str(getattr(self.operands[0], "name", "")) if not self.function else "a float"

    def __abs__(self) -> SymbolicFloat:
        return SymbolicFloat("abs", self)

    __index__ = __int__ = __float__ = _Symbolic._refuse

    def _rounded(self, function: str) -> Any:
        if self.function != "divide" or float in map(scalar_kind, self.operands) or function == "round":
            return PROVIDED["as_tensor"](SymbolicFloat(function, self)).astype("int32").item()
        a, b = self.operands  # A ratio of integers rounds exactly.
        if function == "trunc":
            return where(a * b >= 0, a // b, ceil_div(a, b))
        return a // b if function == "floor" else ceil_div(a, b)

    def __floor__(self) -> Any:
        return self._rounded("floor")

    def __ceil__(self) -> Any:
        return self._rounded("ceil")

    def __trunc__(self) -> Any:
        return self._rounded("trunc")

    def __round__(self) -> Any:
        return self._rounded("round")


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
    return float if isinstance(value, np.generic) and value.dtype.name == "bfloat16" else None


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
    return value


def from_expr(expr: Expr) -> Index:
    return expr if isinstance(expr, int) else SymbolicScalar(expr)


def from_condition(expr: Expr) -> bool | SymbolicScalar:
    return bool(expr) if isinstance(expr, int) else SymbolicScalar(symbolic.truth(expr), is_bool=True)


def symbol(name: str, min: int | None = 0, max: int | None = None, multiple_of: int = 1) -> SymbolicScalar:
    """A size that is known only at run time. Its range and multiple are checked at each call."""
    if not isinstance(name, str) or not (name.isidentifier() and name.isascii()):
        raise ShapeError(
            f"a symbol's name must be an ASCII identifier, not {name!r}; for arithmetic, write 2 * tw.symbol('N')"
        )
    low = -math.inf if min is None else operator.index(min)
    high = math.inf if max is None else operator.index(max)
    if low > high or operator.index(multiple_of) < 1:
        raise ShapeError(f"{name} needs min <= max and multiple_of >= 1, but has {min}, {max} and {multiple_of}")
    return SymbolicScalar(Symbol(name, low, high, int(multiple_of)), is_declared=True)


def check_range(size: Symbol, value: int, source: str = "") -> None:
    low, high = symbolic.bounds(size)
    if value < low or value > high or value % size.multiple_of:
        limit = f"at least {low}" if value < low else f"at most {high}" if value > high else None
        rule = limit or f"a multiple of {size.multiple_of}"
        raise ShapeError(f"{size} is {value}{source}, but must be {rule}; change the value or the declaration")


def _is_known(*values: object) -> bool:
    return not any(isinstance(value, _Symbolic | Formula) for value in values)


def _extreme(name: str, values: tuple[Any, ...]) -> Any:
    if _is_known(*values):
        unordered = [value for value in values if value != value]
        return unordered[0] if unordered else getattr(builtins, name[:3])(values)
    if float in map(scalar_kind, values):
        first, *rest = values
        return SymbolicFloat(name, first, _extreme(name, tuple(rest))) if rest else first
    result = simplify(getattr(symbolic, name)(*map(as_expr, values)))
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
    if float in (scalar_kind(then), scalar_kind(otherwise)):
        return SymbolicFloat("where", from_condition(test), then, otherwise)
    a, b = as_expr(then), as_expr(otherwise)
    if scalar_kind(then) is bool and scalar_kind(otherwise) is bool:
        if isinstance(a, int):
            test, a, b = symbolic.negate(test), b, a
        if isinstance(b, int):
            return from_condition(symbolic.any_of(symbolic.negate(test), a) if b else symbolic.all_of(test, a))
        return from_condition(symbolic.select(test, a, b))
    return from_expr(a if proves(test) else symbolic.select(test, a, b))


class Shape(tuple[Any, ...]):
    """A tuple of ints and SymbolicScalars."""

    __slots__ = ()

    def __new__(cls, sizes: Iterable[Index | Expr] = ()) -> Shape:
        return super().__new__(cls, (from_expr(as_expr(size)) for size in sizes))

    def _dims(self) -> Dims:
        return tuple(map(as_expr, self))

    def numel(self) -> Index:
        return from_expr(symbolic.product(self._dims()))

    def strides(self) -> Shape:
        """Row-major, in elements."""
        return Shape(dense_strides(self._dims()))

    @overload
    def __getitem__(self, key: SupportsIndex) -> Any: ...
    @overload
    def __getitem__(self, key: slice) -> Shape: ...
    def __getitem__(self, key: SupportsIndex | slice) -> Any:
        if isinstance(key, int) and not -len(self) <= key < len(self):
            raise BoundsError(f"there is no axis {key} in the shape {list(self)}, which has rank {len(self)}")
        return Shape(super().__getitem__(key)) if isinstance(key, slice) else super().__getitem__(key)

    def __eq__(self, other: object) -> Any:
        """In a kernel, whether the sizes will be equal; elsewhere, whether they are the same expressions."""
        if not isinstance(other, tuple | list) or len(other) != len(self):
            return False
        if any(scalar_kind(size) is not int for size in other):
            return False
        pairs = list(zip(self._dims(), map(as_expr, other), strict=True))
        if current():
            return from_condition(symbolic.all_of(*(symbolic.equal(a, b) for a, b in pairs)))
        return all(a == b for a, b in pairs)

    def __ne__(self, other: object) -> Any:
        return from_condition(symbolic.negate(as_expr(self == other)))

    __hash__ = tuple.__hash__
