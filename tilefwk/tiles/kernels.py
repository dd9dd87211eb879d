"""`tiles.kernel`: a `jit` kernel whose graph is one call of the tile program that its function spells out."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any, overload

from tilefwk.dtypes import Array
from tilefwk.errors import Location, TraceError, UnsupportedError
from tilefwk.frontend.capture import trace_kernel
from tilefwk.frontend.location import entry_point
from tilefwk.frontend.ops.core import as_tensor
from tilefwk.frontend.trace.recorder import current, current_run, running, traced_target
from tilefwk.frontend.values.declarations import Annotation
from tilefwk.frontend.values.storage import LogicalTensor
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.ir.common import Require, Signature
from tilefwk.ir.graph import Graph, Invoke, Region, Value
from tilefwk.runtime.jit import Kernel
from tilefwk.runtime.nested_call import callee_of
from tilefwk.runtime.parameters import DECLARED, Kind
from tilefwk.runtime.program import DEFAULT_TARGET, Options
from tilefwk.symbolic import Expr, Symbol, bounds
from tilefwk.target import get_target
from tilefwk.tiles.lowering import lower_explicit
from tilefwk.tiles.recording import Recording, made_for, recorded


class ExplicitKernel(Kernel):
    def _trace(self, *how: Any) -> tuple[Graph, list[Array]]:
        with made_for(get_target(self.options.target).arch):
            return self._lowered(*how)

    @staticmethod
    def _lowered(
        call: Callable[[list[Any]], Any],
        inputs: Signature,
        sizes: Mapping[str, Expr],
        surroundings: Container[object],
        location: Location | None,
    ) -> tuple[Graph, list[Array]]:
        recordings: list[Recording] = []

        def with_token(arguments: list[Any]) -> Any:
            trace, cells = current(), [each._held.cell for each in arguments if isinstance(each, Tensor)]
            assert trace
            recordings.append(recording := Recording(trace, {trace.value_of(cell): cell for cell in cells if cell}))
            with recorded(recording):
                returned = call(arguments)
            return returned, Tensor.from_storage(LogicalTensor(recording.token.type, cell=recording.token))

        graph, captured = trace_kernel(with_token, inputs, sizes, surroundings, location)
        traced, count = graph.signature, len(graph.signature.results) - 1
        returns = json.dumps(json.loads(traced.returns)["tuple"][0])
        own = replace(traced, results=traced.results[:count], returns=returns)
        program = lower_explicit(
            Graph(own, Region(graph.body.nodes, graph.body.results[:count])), recordings[-1], location
        )
        if traced.written:
            raise UnsupportedError(f"{traced.written[0]} is assigned to; write it with tiles.store", location)

        # The guards go in the graph, where a call checks them before anything is allocated.
        signature, guards = program.signature, tuple(step for step in program.host if isinstance(step, Require))
        program = replace(program, host=tuple(step for step in program.host if not isinstance(step, Require)))
        callee = callee_of(program)
        given = {each.name: Value(each.name, each.type) for each in callee.signature.arguments}
        finals = [*signature.results, *(each for each in signature.arguments if each.name in signature.written)]
        outputs = tuple(Value(recordings[-1].trace.name(each.name), each.type) for each in finals)
        invoke = Invoke(callee, tuple(given.values()), signature.scalars, outputs, location)
        return Graph(signature, Region((*guards, invoke), outputs)), captured

    @entry_point
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Inside another kernel it is not traced in place: it is compiled for that one's target, and then called."""
        if current_run() is None and self.options.backend != "eager":
            return super().__call__(*args, **kwargs)
        values, flat, sizes = self._parameters.values(args, kwargs), list[Any](), dict[Expr, Symbol]()

        def declared(_: str, kind: Kind, value: Any) -> Any:
            flat.append(value)
            if kind is not None and not isinstance(kind, Annotation):
                return DECLARED
            held = as_tensor(value)._held
            for size in (size for size in held.type.shape if not isinstance(size, int)):
                sizes.setdefault(size, Symbol(f"size{len(sizes)}", max(0, bounds(size)[0]), bounds(size)[1]))
            shape = kind.shape if kind else tuple(sizes.get(size, size) for size in held.type.shape)
            return Tensor.from_storage(LogicalTensor(replace(held.type, shape=shape)))

        specs = self._parameters.substitute(values, declared)
        callee = self._unlowered(traced_target.get() or self.options.target)
        with running(None):
            program = self._parameters.call(callee.compile, specs)
        return program.call(flat)

    def _unlowered(self, target: str) -> Kernel:
        if target not in self._by_target:
            self._by_target[target] = self.with_options(backend="eager", target=target)
        return self._by_target[target]

    @functools.cached_property
    def _by_target(self) -> dict[str, Kernel]:
        return {self.options.target: self} if self.options.backend == "eager" else {}


@overload
def kernel(function: Callable[..., Any], /, *, target: str = ..., backend: str = ..., check: bool = ...) -> Kernel: ...
@overload
def kernel(*, target: str = ..., backend: str = ..., check: bool = ...) -> Callable[[Callable[..., Any]], Kernel]: ...
@entry_point
def kernel(
    function: Callable[..., Any] | None = None,
    /,
    *,
    target: str = DEFAULT_TARGET,
    backend: str = "sim",
    check: bool = True,
) -> Kernel | Callable[[Callable[..., Any]], Kernel]:
    """Make a kernel of a function that is written in tiles and instructions. The options are those of `jit`."""
    options = Options(target, backend, check)
    if function is None:
        return lambda decorated: ExplicitKernel(decorated, options)
    if not callable(function):
        raise TraceError(f"kernel takes a function, and options by name: @tiles.kernel(target={function!r})")
    return ExplicitKernel(function, options)
