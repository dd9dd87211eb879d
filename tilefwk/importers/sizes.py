"""torch's symbolic sizes as ours."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

import tilefwk as tw
from tilefwk.dtypes import as_dtype
from tilefwk.frontend.ops.core import as_expr
from tilefwk.importers.private import example_of, expr_of
from tilefwk.ir.common import Buffer, TensorType
from tilefwk.names import Names
from tilefwk.symbolic import Expr, Symbol, maximum, minimum, product

# torch traces a dynamic size as if it were at least 2. An exported program may still be run with less.
_TRACED_MINIMUM = 2

_BUILDERS: dict[str, Callable[..., Expr]] = {
    "Add": lambda *terms: functools.reduce(operator.add, terms),
    "Mul": lambda *factors: product(factors),
    "Pow": lambda base, exponent: product([base] * exponent),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": maximum,
    "Min": minimum,
}


def example_strides(traced: torch.Tensor) -> tuple[int, ...]:
    return tuple(stride if isinstance(stride, int) else example_of(stride) or 0 for stride in traced.stride())


def storage_key(tensor: torch.Tensor) -> StorageWeakRef:
    """Equal for the views of one tensor, also where it has no address: while it is traced, or on the meta device."""
    return StorageWeakRef(tensor.untyped_storage())


def memory_order(traced: torch.Tensor) -> list[int]:
    """The axes of a traced tensor, outermost first."""
    strides = example_strides(traced)
    return sorted(range(traced.ndim), key=lambda axis: -strides[axis])


class Sizes:
    """Declares a program's parameters. Each of torch's symbols is named after where it first appears."""

    def __init__(self, ranges: Mapping[Any, Any], names: Names, retraces: bool = False) -> None:
        """With `retraces`, torch traces again for a size outside its range, so the ranges hold as they are."""
        self._ranges, self._names, self._retraces = ranges, names, retraces
        self._symbols: dict[Any, Symbol] = {}
        self._passed: set[Symbol] = set()

    @property
    def implied(self) -> tuple[Symbol, ...]:
        """The symbols that only shapes give a value."""
        return tuple(symbol for symbol in self._symbols.values() if symbol not in self._passed)

    def buffer(self, name: str, example: torch.Tensor) -> Buffer:
        try:
            dtype = as_dtype(example.dtype)
        except tw.DTypeError as error:
            raise tw.DTypeError(f"the input {name}: {error.message}") from None
        shape = tuple(self.of(size, f"{name}_size{axis}") for axis, size in enumerate(example.shape))
        return Buffer(self._names.fresh(name), TensorType(dtype, shape))

    def parameter(self, name: str, example: torch.SymInt) -> Symbol | None:
        """The parameter for an int, unless it is a constant or made of other ones."""
        if not expr_of(example).is_Symbol:
            return None
        symbol = self.of(example, name)
        assert isinstance(symbol, Symbol)
        is_new = symbol not in self._passed
        self._passed.add(symbol)
        return symbol if is_new else None

    def of(self, size: int | torch.SymInt, hint: str) -> Expr:
        return size if isinstance(size, int) else self._convert(expr_of(size), hint)

    def _convert(self, expr: Any, hint: str) -> Expr:
        if expr.is_Integer:
            return int(expr)
        if expr.is_Symbol:
            if expr not in self._symbols:
                self._symbols[expr] = self._declare(self._names.fresh(hint), self._ranges[expr])
            return self._symbols[expr]
        if (kind := type(expr).__name__) not in _BUILDERS:
            raise tw.UnsupportedError(
                f"the size {expr} of an input is not integer arithmetic; give it a Dim of its own"
            )
        return _BUILDERS[kind](*(self._convert(part, hint) for part in expr.args))

    def _declare(self, name: str, limits: Any) -> Symbol:
        low, high = (int(limit) if limit.is_Integer else None for limit in (limits.lower, limits.upper))
        symbol = as_expr(tw.symbol(name, 1 if low == _TRACED_MINIMUM and not self._retraces else low, high))
        assert isinstance(symbol, Symbol)
        return symbol
