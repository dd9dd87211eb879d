"""Calling a kernel's function without compiling it: on the eager back end, or from inside another kernel."""

from __future__ import annotations

import dis
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilefwk.dtypes import Array, DataType, TileOpFormat
from tilefwk.errors import DTypeError, ShapeError, TraceError
from tilefwk.frontend.capture import NO_EFFECT
from tilefwk.frontend.ops.core import as_tensor, copy, dims, placeholders
from tilefwk.frontend.trace.guards import require
from tilefwk.frontend.trace.recorder import Run, current, running
from tilefwk.frontend.values.declarations import Annotation
from tilefwk.frontend.values.scalar import SymbolicFloat, as_expr, from_expr, resolved, scalar_kind
from tilefwk.frontend.values.sizes import solvable_for
from tilefwk.frontend.values.storage import LogicalTensor
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.frontend.values.variables import is_tensor
from tilefwk.ir.common import Buffer, Dims
from tilefwk.nested import map_leaves
from tilefwk.runtime.binding import Binder, dense, result_maker
from tilefwk.runtime.parameters import Kind, Parameters
from tilefwk.runtime.shared_arguments import overlapping_groups
from tilefwk.symbolic import Expr, Symbol, bounds, equal, evaluate, less_equal, split_linear, substitute, symbols_in


def _map_results(value: Any, change: Callable[[Tensor], Any]) -> Any:
    return map_leaves(value, lambda _, leaf: change(as_tensor(leaf)) if is_tensor(leaf) else resolved(leaf))


def run_eagerly(
    call: Callable[[list[Any]], Any], binder: Binder, sizes: Mapping[str, Expr], values: Sequence[Any], rebinds: bool
) -> Any:
    """`call` takes the run-time values. With `rebinds`, it is an error if it has no effect."""
    bound = binder.bind(values)
    # As on the other back ends, an argument is dense unless it shares memory with another.
    shared = {name for group in overlapping_groups(bound.arrays, bound.arrays) for name in group}
    staged = {name: array if name in shared else _staged(array) for name, array in bound.arrays.items()}
    arguments: list[Any] = []
    for param in binder.signature.params:
        if isinstance(param, Buffer):
            type_ = replace(param.type, shape=tuple(evaluate(size, bound.scalars) for size in param.type.shape))
            storage = LogicalTensor(type_, param.name, param.policy, is_argument=True, array=staged[param.name])
            arguments.append(Tensor.from_storage(storage))
        else:
            arguments.append(bound.scalars[param.name])
    run, make = Run(), result_maker(values)
    run.sizes = {name: evaluate(size, bound.scalars) for name, size in sizes.items()}
    with running(run):
        returned = _map_results(call(arguments), lambda result: _own_result(result, make))
    if returned is None and rebinds and not run.has_effect:
        raise TraceError(NO_EFFECT)
    for name, array in bound.arrays.items():
        if staged[name] is not array and array.flags.writeable and staged[name].tobytes() != dense(array).tobytes():
            array[...] = staged[name]
    return returned


def _staged(array: Array) -> Array:
    if (staged := dense(array)) is not array:
        staged.flags.writeable = array.flags.writeable
    return staged


def _own_result(result: Tensor, make: Callable[[Array], Any]) -> Any:
    if result.format is TileOpFormat.NZ:
        return copy(result)
    return make(np.array(result.numpy(), result.dtype.numpy, order="C"))


def rebinds_any(function: Any, names: Sequence[str]) -> bool:
    """Whether the function has a plain assignment to one of `names`."""
    steps = list(dis.get_instructions(function)) if hasattr(function, "__code__") else []
    # `out += x` stores to `out` too, after an operator that is spelled with an equals sign.
    return any(
        step.opname.startswith(("STORE_FAST", "STORE_DEREF")) and step.argval in names and "=" not in before.argrepr
        for before, step in itertools.pairwise(steps)
    )


def inline(function: Callable[..., Any], parameters: Parameters, values: Sequence[Any], run: Run) -> Any:
    """Call a kernel from another. Its annotations become guards, and its symbols stand for the sizes passed."""
    sizes: dict[str, Expr] = {}
    shapes: list[tuple[str, Dims, Dims]] = []

    def convert(name: str, kind: Kind, value: Any) -> Any:
        if isinstance(kind, Symbol):
            return from_expr(bind_symbol(kind, as_expr(value), sizes))
        if kind is not None and not isinstance(kind, Annotation):
            number = value.item() if isinstance(value, Tensor) else resolved(value)
            if scalar_kind(number) is None:
                raise DTypeError(f"{name} must be a float, not {value!r}")
            return number if isinstance(number, SymbolicFloat) else number * 1.0
        tensor = as_tensor(value)
        if kind is not None:
            check_declared(name, kind.dtype, kind.shape, tensor)
            shapes.append((name, kind.shape, dims(tensor)))
        return Tensor.from_storage(replace(tensor._held, is_argument=True, base=None, policy=None))

    arguments = parameters.substitute(list(map(resolved, values)), convert)
    match_declared(shapes, sizes)
    policies = dict(trace.policies) if (trace := current()) else {}
    outer, run.sizes = run.sizes, run.sizes | sizes
    try:
        return _map_results(parameters.call(function, arguments), copy)
    finally:
        run.sizes = outer
        if trace := current():  # Cache policies are the outermost kernel's to set.
            trace.policies = policies


def check_declared(name: str, dtype: DataType, shape: Dims, tensor: Tensor) -> None:
    if tensor.dtype is not dtype:
        raise DTypeError(f"{name} must be {dtype}, but is {tensor.dtype}; convert it with astype")
    if tensor.ndim != len(shape):
        raise ShapeError(f"{name} must have shape {list(shape)}, but has {list(tensor.shape)}")


def bind_symbol(symbol: Symbol, value: Expr, sizes: dict[str, Expr]) -> Expr:
    low, high = bounds(symbol)
    if isinstance(low, int):
        require(less_equal(low, value), f"{symbol} is {{}}, but must be at least {low}", value)
    if isinstance(high, int):
        require(less_equal(value, high), f"{symbol} is {{}}, but must be at most {high}", value)
    multiple = symbol.multiple_of
    require(equal(value % multiple, 0), f"{symbol} is {{}}, but must be a multiple of {multiple}", value)
    return sizes.setdefault(symbol.name, value)


def match_declared(shapes: list[tuple[str, Dims, Dims]], sizes: dict[str, Expr]) -> None:
    """`match_shapes` inside a kernel, where actual sizes are expressions too, and each check is a guard."""

    def known(size: Expr) -> Expr:
        return substitute(size, {symbol: sizes[symbol.name] for symbol in symbols_in(size) if symbol.name in sizes})

    axes = [pair for _, declared, actual in shapes for pair in zip(declared, actual, strict=True)]
    axes.sort(key=lambda pair: not isinstance(pair[0], Symbol))
    while any(solvable_for(size, sizes) is not None for size, _ in axes):
        for size, value in axes:
            if (unknown := solvable_for(size, sizes)) is not None:
                scale, rest = map(known, split_linear(size, unknown))
                bind_symbol(unknown, as_expr(from_expr(value - rest) // from_expr(scale)), sizes)
    for name, declared, actual in shapes:
        wanted = tuple(map(known, declared))
        message = f"{name} must have shape {list(declared)}, here {placeholders(wanted)}, "
        message += f"but has {placeholders(actual)}"
        for size, value in zip(wanted, actual, strict=True):
            require(equal(size, value), message, *wanted, *actual)
