"""Calling a Program from inside a kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from tilefwk.dtypes import TileOpFormat
from tilefwk.errors import DTypeError, UnsupportedError
from tilefwk.frontend.ops.core import as_tensor
from tilefwk.frontend.trace import paths
from tilefwk.frontend.trace.guards import facts
from tilefwk.frontend.trace.recorder import Run, Trace, running
from tilefwk.frontend.values import storage
from tilefwk.frontend.values.scalar import (
    RunTimeNumber,
    SymbolicFloat,
    as_expr,
    resolved,
    scalar_kind,
    widened,
)
from tilefwk.frontend.values.storage import LogicalTensor
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.ir.common import Buffer, FloatArg, Scalar, Signature
from tilefwk.ir.graph import Callee, Graph, Invoke, Value
from tilefwk.ir.graph.ops import Slice
from tilefwk.ir.packing import unpack
from tilefwk.ir.tile import TileProgram
from tilefwk.ir.traversal import substitute_all
from tilefwk.runtime.binding import Binder
from tilefwk.runtime.direct import bind_symbol, check_declared, match_declared
from tilefwk.runtime.shared_arguments import share_memory
from tilefwk.symbolic import Expr, Symbol


def callee_of(program: Graph | TileProgram) -> Callee:
    """Its constants become its last parameters, so that the caller holds them among its own."""
    signature = program.signature
    params = (*signature.params, *(constant.buffer for constant in signature.constants))
    return Callee(replace(program, signature=replace(signature, params=params, constants=())))


def is_nested(values: Sequence[Any]) -> bool:
    """Whether a call is part of the kernel. One on plain arrays only works out a constant."""
    return any(isinstance(value, Tensor | RunTimeNumber) for value in values)


def float_operand(what: str, value: Any) -> float | FloatArg:
    """A core is handed floats as they are, so it can have a constant or a parameter."""
    value = resolved(value)
    if isinstance(value, SymbolicFloat) and isinstance(value.source, FloatArg):
        return value.source
    if scalar_kind(value) is None:
        raise DTypeError(f"{what} must be a float, not a {type(value).__name__}")
    if isinstance(value, RunTimeNumber):
        raise UnsupportedError(
            f"{what} must be a constant or a float parameter of the kernel, not a number that is worked out at run "
            "time; work it out in the caller, and pass it as a float"
        )
    return float(value)


def record_call(trace: Trace, callee: Callee, binder: Binder, values: Sequence[Any]) -> Any:
    """The program's signature becomes guards, and the call one node of the graph."""
    signature, given = binder.signature, _by_name(binder.signature, values)
    sizes: dict[str, Expr] = {bits: widened(given[name]) for name, bits in signature.doubles}
    for param in signature.params:
        if isinstance(param, Symbol):
            bind_symbol(param, as_expr(given[param.name]), sizes)
    tensors = _tensors(signature, given)
    match_declared([(each.name, each.type.shape, tensors[each.name].type.shape) for each in signature.arguments], sizes)
    scalars: list[Scalar] = [
        float_operand(each.name, given[each.name]) if isinstance(each, FloatArg) else sizes[each.name]
        for each in signature.scalars
    ]
    trace.use(*sizes.values())
    for constant in signature.constants:
        name, type_ = constant.buffer.name, constant.buffer.type
        elements = unpack(constant.elements, type_.dtype, storage.static(type_.shape))
        tensors[name] = LogicalTensor(type_, name, array=elements)

    def value_of(name: str) -> Value:
        held = tensors[name]
        if name in signature.written:  # It need hold nothing yet.
            return paths.read(trace, storage.cell_of(trace, held), held.path)
        return storage.value_of(trace, held)

    inputs = tuple(map(value_of, tensors))
    meanings = {each: sizes[each.name] for each in signature.scalars if isinstance(each, Symbol)}
    types = [substitute_all(each.type, meanings) for each in signature.results]
    types += [tensors[name].type for name in signature.written]
    outputs = tuple(Value(trace.name("v"), each) for each in types)
    trace.count_op()
    trace.scope.nodes.append(Invoke(callee, inputs, tuple(scalars), outputs, trace.location()))
    held = [LogicalTensor.of_value(trace, output) for output in outputs]
    for name, final in zip(signature.written, held[len(signature.results) :], strict=True):
        storage.write(tensors[name], final)
    return binder.nest(list(map(Tensor.from_storage, held)), lambda result: result)


def call_eagerly(run: Run, signature: Signature, execute: Callable[[list[Any]], Any], values: Sequence[Any]) -> Any:
    """On the eager back end, whose tensors have their elements."""
    given = _by_name(signature, values)
    tensors = _tensors(signature, given)
    for name, held in tensors.items():
        given[name] = Tensor.from_storage(replace(held, unwritten=None) if name in signature.written else held)
    with running(None):
        returned = execute(list(given.values()))
    for name in signature.written:
        run.has_effect = True
        if (unwritten := tensors[name].unwritten) is not None:
            unwritten[...] = False
    return returned


def _by_name(signature: Signature, values: Sequence[Any]) -> dict[str, Any]:
    return {param.name: resolved(value) for param, value in zip(signature.params, values, strict=True)}


def _tensors(signature: Signature, given: dict[str, Any]) -> dict[str, LogicalTensor]:
    tensors = {each.name: _tensor(each, given[each.name]) for each in signature.arguments}
    for name in signature.written:
        storage.check_writable(tensors[name])
    for (a, first), (b, second) in combinations(tensors.items(), 2):
        if (a in signature.written or b in signature.written) and _may_overlap(first, second):
            raise UnsupportedError(
                f"{a} and {b} may share memory, and {signature.name} is compiled to write one of them as a buffer of "
                "its own; pass a .copy() of the one that it reads"
            )
    return tensors


def _tensor(param: Buffer, value: Any) -> LogicalTensor:
    tensor = as_tensor(value)
    check_declared(param.name, param.type.dtype, param.type.shape, tensor)
    if tensor.format is not param.type.format:
        remedy = "tw.to_nz" if param.type.format is TileOpFormat.NZ else "tw.to_nd"
        raise DTypeError(f"{param.name} must be {param.type.format.name}; convert it with {remedy}")
    return tensor._held


def _may_overlap(a: LogicalTensor, b: LogicalTensor) -> bool:
    if isinstance(a.array, np.ndarray) and isinstance(b.array, np.ndarray):
        return share_memory(a.array, b.array)
    if a.cell is None or b.cell is None:
        return False
    return any(
        first.cell is second.cell and not _are_apart(first.path, second.path)
        for first in paths.resolve(a.cell, a.path).referents
        for second in paths.resolve(b.cell, b.path).referents
    )


def _are_apart(a: paths.Path, b: paths.Path) -> bool:
    if not (a and b and isinstance(a[0], Slice) and isinstance(b[0], Slice)):
        return False
    return any(
        facts().at_most(start + (extent - 1) * step + 1, other)
        for first, second in ((a[0], b[0]), (b[0], a[0]))
        for start, extent, step, other in zip(first.starts, first.extents, first.steps, second.starts, strict=True)
    )
