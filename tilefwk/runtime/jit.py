"""`jit`: a function that is compiled on first use, and again whenever what it was compiled for changes."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

from tilefwk.dtypes import Array
from tilefwk.errors import Location, TraceError
from tilefwk.frontend.capture import trace_kernel
from tilefwk.frontend.control.recompile import convert, remember_source, rewritten_in_place, uses_invert
from tilefwk.frontend.control.snapshot import Snapshot
from tilefwk.frontend.location import entry_point
from tilefwk.frontend.trace.recorder import current_run, tracing_for
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.ir.common import Signature
from tilefwk.ir.graph import Graph
from tilefwk.runtime.binding import Binder
from tilefwk.runtime.direct import inline, rebinds_any, run_eagerly
from tilefwk.runtime.parameters import DECLARED, Key, Parameters, defining_scope
from tilefwk.runtime.program import DEFAULT_TARGET, Options, Program
from tilefwk.symbolic import Expr, substitute

_KEPT_PROGRAMS = 64
_RECOMPILES_BEFORE_WARNING = 8


class _Specialization:
    """A kernel for one key: its constants, its run-time parameters, and the Python state that it saw."""

    def __init__(self, kernel: Kernel, values: Sequence[Any], key: Key, earlier: Program | None) -> None:
        self.earlier = earlier  # From another state of Python. It serves again if the graph is the same.
        self.function, self.parameters, self.key = kernel._function, kernel._parameters, key
        self.tracer = kernel._trace
        self.inputs, self.sizes = self.parameters.declare(values, key)
        self.binder = Binder(self.inputs)
        # The caller's tensors are left out, so that they are neither watched nor kept alive.
        self.template = self.parameters.substitute(values, lambda *_: _Hole())
        self.snapshot = Snapshot({"the kernel": self.function, "an argument": self.template})
        self.program: Program | None = None
        self.captured: list[Array] = []

    @functools.cached_property
    def location(self) -> Location | None:
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        return code and Location(code.co_filename, code.co_firstlineno)

    def _call(self, function: Callable[..., Any], flat: Sequence[Any]) -> Any:
        rest = iter(flat)
        return self.parameters.call(function, self.parameters.substitute(self.template, lambda *_: next(rest)))

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any] | None:
        try:
            key, flat = self.parameters.split(self.parameters.values(args, kwargs))
        except TypeError:
            return None
        return flat if key.constants == self.key.constants else None

    def trace(self, inputs: Signature, spread: Callable[[list[Any]], list[Any]], sizes: Mapping[str, Expr]) -> Graph:
        fixed = {symbol: sizes[symbol.name] for symbol in self.inputs.sizes if symbol.name in sizes}
        meanings = {name: substitute(size, fixed) for name, size in self.sizes.items()}
        with rewritten_in_place(self.snapshot.functions):
            graph, self.captured = self.tracer(
                lambda flat: self._call(convert(self.function), spread(flat)),
                inputs,
                meanings,
                self.snapshot,
                self.location,
            )
        return graph

    @functools.cached_property
    def _eager_form(self) -> tuple[bool, bool]:
        """Whether it needs the rewrite, for `~` on a condition, and whether it rebinds a tensor argument."""
        tensors = [buffer.name for buffer in self.inputs.arguments]
        return any(map(uses_invert, self.snapshot.functions)), rebinds_any(self.function, tensors)

    def run_eagerly(self, flat: Sequence[Any]) -> Any:
        rewritten, rebinds = self._eager_form
        call = functools.partial(self._call, convert(self.function) if rewritten else self.function)
        return run_eagerly(call, self.binder, self.sizes, flat, rebinds)


class _Hole:
    """Where a run-time value goes. It passes for a tensor, so that it is found again."""

    __dlpack__ = None


class Kernel:
    """What `jit` makes of a function."""

    def __init__(self, function: Callable[..., Any], options: Options, parameters: Parameters | None = None) -> None:
        if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise TraceError("a kernel must be a plain function, not a generator or a coroutine")
        functools.update_wrapper(self, function, updated=())
        remember_source(function)
        self._function, self.options = function, options
        self._parameters = parameters or Parameters(function, defining_scope(function))
        self.compile_count = 0
        self._known: dict[Key, _Specialization] = {}
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"<Kernel {self._parameters.name} for {self.options.target} on {self.options.backend}>"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __reduce__(self) -> Any:
        """By name, as a function is, if it has one in its module. Its programs are compiled again."""
        if _found_by_name(self) is self:
            return self.__dict__["__qualname__"]
        owner = _owner(self._function)
        return _restored, (owner or self._function, self.options, self._parameters.scope, owner is not None, type(self))

    def __copy__(self) -> Kernel:
        return self

    def __deepcopy__(self, memo: object) -> Kernel:
        return self  # As for a function, so that an object which holds a kernel can be copied.

    if not TYPE_CHECKING:  # A type checker would let every name pass.

        def __getattr__(self, name: str) -> Any:
            remedy = f"; a Program has, so write kernel.compile(*args).{name}" if name in vars(Program) else ""
            raise AttributeError(f"a Kernel has no attribute {name!r}{remedy}")

    @entry_point
    def with_options(self, **options: Any) -> Kernel:
        """The same function with other options of `jit`."""
        return type(self)(self._function, self.options.changed(options), self._parameters)

    @entry_point
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values = self._parameters.values(args, kwargs)
        if run := current_run():
            return inline(convert(self._function), self._parameters, values, run)
        key, flat = self._parameters.split(values)
        known = self._specialize(values, key)
        if self.options.backend == "eager":
            return known.run_eagerly(flat)
        if known.program is None:
            known.binder.bind(flat, needs_data=False)  # A wrong argument is the first thing to report.
        return (known.program or self._compile(known)).run(flat)

    @entry_point
    def compile(self, /, *specs: Any, **named: Any) -> Program:
        """The program for arguments like these: arrays, or Tensors with no data. Annotated ones may be left out."""
        values = self._parameters.values(specs, named, partial=True)
        key, flat = self._parameters.split(values)
        known = self._specialize(values, key)
        if not any(value is DECLARED or (isinstance(value, Tensor) and _is_symbolic(value)) for value in flat):
            known.binder.bind(flat, needs_data=False)
        return known.program or self._compile(known)

    @entry_point
    def autotune(self, /, *args: Any, executor: Any = None, **kwargs: Any) -> Program:
        """The program whose tiling has the least modelled time for these arguments."""
        from tilefwk.runtime.autotune import autotune

        return autotune(self.compile(*args, **kwargs), args, kwargs, executor)

    def _trace(self, *how: Any) -> tuple[Graph, list[Array]]:
        with tracing_for(self.options.target):
            return trace_kernel(*how)

    def _specialize(self, values: Sequence[Any], key: Key) -> _Specialization:
        """The one for `key`, made anew if the Python state that it saw may have changed."""
        known = self._known.get(key)
        if known is None or not known.snapshot.is_complete or known.snapshot.changed() is not None:
            with self._lock:
                if self._known.get(key) is known:  # Or another thread has replaced it meanwhile.
                    if known is None and len(self._known) >= _KEPT_PROGRAMS:
                        del self._known[next(iter(self._known))]
                    self._known.pop(key, None)
                if key not in self._known:
                    earlier = (known.program or known.earlier) if known else None
                    self._known[key] = _Specialization(self, values, key, earlier)
                known = self._known[key]
        return known

    def _compile(self, known: _Specialization) -> Program:
        with self._lock:
            if known.program is None:
                graph = known.trace(known.inputs, spread=list, sizes={})
                earlier, known.earlier = known.earlier, None
                if earlier and earlier.graph == self.options.applied_to(graph):
                    known.program = earlier.with_origin(known)
                    return known.program
                program = Program(graph, self.options, known)
                if self.options.backend != "eager":
                    program.tiles  # noqa: B018 (what cannot be lowered raises now)
                known.program = program
                self.compile_count += 1
                if self.compile_count == 1 + _RECOMPILES_BEFORE_WARNING:
                    self._warn(known)
            return known.program

    def _warn(self, latest: _Specialization) -> None:
        advice: dict[str, None] = {}
        for other in self._known.values():
            for ours, theirs in zip(latest.inputs.arguments, other.inputs.arguments, strict=False):
                sizes = zip(ours.type.shape, theirs.type.shape, strict=False)
                for axis in (axis for axis, (a, b) in enumerate(sizes) if a != b):
                    advice[f"make axis {axis} of {ours.name} symbolic with a tw.Tensor[...] annotation"] = None
            for name, a, b in zip(self._parameters.names, latest.key.constants, other.key.constants, strict=True):
                if a != b:
                    advice[f"annotate {name} as int or float if it is a number"] = None
        remedy = ", and ".join(advice) or "a global or captured value keeps changing, so pass it as an argument"
        count = _RECOMPILES_BEFORE_WARNING
        warnings.warn(f"{self._parameters.name} has been recompiled {count} times; {remedy}", stacklevel=5)


def _found_by_name(named: Any) -> Any:
    found = sys.modules.get(getattr(named, "__module__", ""))
    for name in getattr(named, "__qualname__", "?").split("."):
        found = getattr(found, name, None)
    return found


def _owner(function: Callable[..., Any]) -> Kernel | None:
    """The kernel that has taken the function's name, as `@jit` makes it do."""
    found = _found_by_name(function)
    return found if isinstance(found, Kernel) and found._function is function else None


def _restored(
    source: Callable[..., Any], options: Options, scope: Mapping[str, Any], is_owner: bool, kind: type[Kernel] = Kernel
) -> Kernel:
    function = source._function if is_owner and isinstance(source, Kernel) else source
    return kind(function, options, Parameters(function, scope))


def _is_symbolic(tensor: Tensor) -> bool:
    return not all(isinstance(size, int) for size in tensor.valid_shape)


@overload
def jit(
    function: Callable[..., Any],
    /,
    *,
    target: str = ...,
    backend: str = ...,
    check: bool = ...,
    deterministic: bool = ...,
    propagate_nan: bool = ...,
) -> Kernel: ...
@overload
def jit(
    *, target: str = ..., backend: str = ..., check: bool = ..., deterministic: bool = ..., propagate_nan: bool = ...
) -> Callable[[Callable[..., Any]], Kernel]: ...
@entry_point
def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    target: str = DEFAULT_TARGET,
    backend: str = "sim",
    check: bool = True,
    deterministic: bool = True,
    propagate_nan: bool = True,
) -> Kernel | Callable[[Callable[..., Any]], Kernel]:
    """Make a kernel of a function.

    `backend` is "eager", "sim", "pto-cpu" or "npu". `check` has the simulator look for races and unwritten memory.
    With no `target` given, the "npu" back end compiles for the attached chip. A call always gives the same bits,
    unless `deterministic` is False, which lets a scatter add floats in any order. With `propagate_nan` False, the ReLU
    of a matmul may make 0 of NaN, which lets the cube do it.
    """
    options = Options(target, backend, check, deterministic, propagate_nan)
    if function is None:
        return lambda decorated: Kernel(decorated, options)
    if not callable(function):
        raise TraceError(f"jit takes a function, and options by name: @tw.jit(target={function!r})")
    return Kernel(function, options)
