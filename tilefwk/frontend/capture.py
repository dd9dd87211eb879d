"""Running a kernel's function on placeholders, to get its Graph."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any

from tilefwk.dtypes import Array, CachePolicy, TileOpFormat, bool_, float32, int64
from tilefwk.errors import CapacityError, Location, ShapeError, TraceError, UnsupportedError
from tilefwk.frontend.control.branches import storage_of
from tilefwk.frontend.control.identity import RunTimeText
from tilefwk.frontend.ops.core import full
from tilefwk.frontend.trace import paths
from tilefwk.frontend.trace.recorder import CAUGHT, Trace, running
from tilefwk.frontend.values.scalar import RunTimeNumber, SymbolicFloat, SymbolicScalar, resolved, scalar_kind
from tilefwk.frontend.values.storage import LogicalTensor, value_of
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.frontend.values.variables import is_tensor
from tilefwk.ir.common import Buffer, FloatArg, Signature
from tilefwk.ir.graph import Graph, Region, Value
from tilefwk.ir.graph.dead_code import without_dead_code
from tilefwk.ir.graph.uses import Uses, substitute_values
from tilefwk.ir.traversal import scalars_of
from tilefwk.symbolic import Expr, Symbol

MAX_PREFETCHES = 4

NO_EFFECT = (
    "the kernel has no effect: it returns nothing and writes no argument; `out = value` only rebinds the name, "
    "so write `out[...] = value`, or return the value"
)


def trace_kernel(
    call: Callable[[list[Any]], Any],
    inputs: Signature,
    sizes: Mapping[str, Expr],
    surroundings: Container[object],
    location: Location | None,
) -> tuple[Graph, list[Array]]:
    """The graph, and the author's arrays that its constants are copies of.

    `call` takes a value for each of `inputs.params`. `sizes` says what the author's symbols stand for.
    """
    trace = Trace(sys._getframe(), surroundings)
    try:
        return _traced(trace, call, inputs, sizes, location)
    except TraceError:
        if not trace.aliases.went_stale:
            raise
    # A tensor that crossed the edge of a region as a copy would have missed a write: see `aliasing`.
    return _traced(Trace(sys._getframe(), surroundings, by_reference=True), call, inputs, sizes, location)


def _traced(
    trace: Trace,
    call: Callable[[list[Any]], Any],
    inputs: Signature,
    sizes: Mapping[str, Expr],
    location: Location | None,
) -> tuple[Graph, list[Array]]:
    trace.sizes, trace.last_return = dict(sizes), location
    for each in (*inputs.sizes, *inputs.params):
        trace.names.reserve(each.name)
        if isinstance(each, Symbol):
            trace.homes[each] = trace.scope
            trace.at_call.add(each)
    doubles = {param: _bits_symbol(trace, param) for param in inputs.params if isinstance(param, FloatArg)}
    with running(trace):
        arguments = [_placeholder(trace, param, doubles) for param in inputs.params]
        storages = {each.name: each._held for each in arguments if isinstance(each, Tensor)}
        returned = call(arguments)
        if trace.refusal:
            raise trace.refusal
        if trace.is_broken or len(trace.scopes) > 1:
            raise TraceError(CAUGHT, location)
        for check in trace.last_checks:
            check()
        results: list[LogicalTensor] = []
        try:
            returns = _encode(returned, results)
            values = [_result_value(trace, result) for result in results]
        except (TraceError, ShapeError, UnsupportedError, CapacityError) as error:
            error.location = error.location or location
            raise
        finals = {name: trace.load(each.cell) for name, each in storages.items() if each.cell}
    written = {name: value for name, value in finals.items() if value.name != name}
    is_empty = any(0 in buffer.type.shape for buffer in inputs.arguments)
    if returned is None and not trace.has_effect and not is_empty:
        raise TraceError(NO_EFFECT, location)
    # Tracing carries every variable that a loop rebinds and every tensor that it touches, not knowing what comes later.
    body = Region(tuple(trace.scope.nodes), (*values, *written.values()))
    body = without_dead_code(substitute_values(body, trace.unchanged), trace.lazy_guards)
    used = {value.name for value in Uses().last(body)} if trace.constants else ()
    needed = set(scalars_of(body)) if doubles else set()
    doubles = {param: bits for param, bits in doubles.items() if bits in needed}
    _check_policies(trace, storages, results, list(written), location)
    signature = replace(
        inputs,
        params=tuple(replace(p, policy=storages[p.name].policy) if isinstance(p, Buffer) else p for p in inputs.params),
        results=tuple(Buffer(trace.name("result"), v.type, _policy(r)) for v, r in zip(values, results, strict=True)),
        sizes=(*inputs.sizes, *doubles.values()),
        doubles=tuple((param.name, bits.name) for param, bits in doubles.items()),
        written=tuple(written),
        constants=tuple(constant for constant in trace.constants if constant.buffer.name in used),
        returns=json.dumps(returns),
    )
    return Graph(signature, body), [each.original for each in trace.captured.values()]


def _bits_symbol(trace: Trace, param: FloatArg) -> Symbol:
    symbol = trace.symbol(f"{param.name}_bits", -math.inf, math.inf, from_data=False)
    trace.at_call.add(symbol)
    return symbol


def _placeholder(trace: Trace, param: Buffer | Symbol | FloatArg, doubles: Mapping[FloatArg, Symbol]) -> Any:
    if isinstance(param, Symbol):
        return SymbolicScalar(param)
    if isinstance(param, FloatArg):
        trace.floats.append(param)
        return SymbolicFloat.leaf(param, bits=doubles[param])
    cell = trace.allocate(Value(param.name, param.type))
    return Tensor.from_storage(LogicalTensor(param.type, param.name, param.policy, is_argument=True, cell=cell))


def _encode(value: Any, results: list[LogicalTensor]) -> Any:
    """How `value` nests, as `ir.returns` has it. Adds the tensors to `results`."""
    value = resolved(value)
    if value is None:
        return None
    if isinstance(value, RunTimeText):
        value.refuse()
    if is_tensor(value):
        results.append(storage_of(value))
        return len(results) - 1
    if isinstance(value, RunTimeNumber):
        dtype = float32 if scalar_kind(value) is float else bool_ if scalar_kind(value) is bool else int64
        return {"scalar": _encode(full((), value, dtype), results)}
    if (kind := scalar_kind(value)) or isinstance(value, str):
        return {"value": (kind or str)(value)}
    if isinstance(value, tuple | list):
        return {"tuple" if isinstance(value, tuple) else "list": [_encode(entry, results) for entry in value]}
    if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
        return {"dict": [[key, _encode(entry, results)] for key, entry in value.items()]}
    raise TraceError(f"a kernel returns tensors and numbers, in tuples, lists or dicts, not a {type(value).__name__}")


def _result_value(trace: Trace, result: LogicalTensor) -> Value:
    value = value_of(trace, result)
    if value.type.format is TileOpFormat.NZ:
        raise UnsupportedError("a kernel cannot return an NZ tensor; it can only give one to matmul")
    if not trace.is_known_at_call(*value.shape):
        raise ShapeError(
            f"the shape of a result, {list(value.shape)}, depends on data, but results are allocated before the kernel "
            "runs; write into a slice of a tensor of the largest size, and return the length beside it"
        )
    return paths.relabel(trace, value, tuple(map(trace.spelled_out, value.shape)))


def _policy(result: LogicalTensor) -> CachePolicy | None:
    return None if result.is_argument else result.policy


def _check_policies(
    trace: Trace,
    arguments: dict[str, LogicalTensor],
    results: list[LogicalTensor],
    written: list[str],
    location: Location | None,
) -> None:
    outputs = [*(result for result in results if not result.is_argument), *(arguments[name] for name in written)]
    prefetched = []
    for storage in dict.fromkeys([*arguments.values(), *trace.policies]):
        where, name = trace.policies.get(storage, location), storage.name or "this tensor"
        if storage.policy and storage not in [*arguments.values(), *outputs]:
            raise UnsupportedError(
                f"{name} is not an input or an output of the kernel, so it takes no cache policy", where
            )
        if storage.policy is CachePolicy.PREFETCH:
            if storage in outputs:
                raise UnsupportedError(f"PREFETCH is for inputs, but the kernel writes {name}; drop the policy", where)
            prefetched.append(name)
        if len(prefetched) > MAX_PREFETCHES:
            raise CapacityError(
                f"a kernel can prefetch at most {MAX_PREFETCHES} tensors, not {', '.join(prefetched)}; drop one", where
            )
