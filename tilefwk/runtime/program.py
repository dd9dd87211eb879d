"""A compiled kernel, and the back ends that run it."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from tilefwk.dtypes import Array
from tilefwk.errors import BackendError, DTypeError, UnsupportedError
from tilefwk.frontend.location import entry_point
from tilefwk.frontend.trace.recorder import Trace, current, current_run, running
from tilefwk.frontend.values.foreign import is_on_npu
from tilefwk.frozen import frozen
from tilefwk.garbage import loading
from tilefwk.ir.common import Buffer, Require, Signature
from tilefwk.ir.graph import Callee, Graph
from tilefwk.ir.packing import pack
from tilefwk.ir.tile import TileProgram
from tilefwk.runtime.binding import Binder, Bound, check_workspace, result_maker
from tilefwk.runtime.nested_call import call_eagerly, callee_of, is_nested, record_call
from tilefwk.runtime.shared_arguments import Sharing, overlapping_groups, refusal, share_memory
from tilefwk.symbolic import Expr
from tilefwk.target import get_target

# The passes, the back ends and the text parser are imported where they are used, so that `import tilefwk` stays quick.

BACKENDS = ("eager", "sim", "pto-cpu", "npu")
_KEPT_SHARINGS = 16


class _Unchosen(str):
    """A target's name that the author did not give."""


DEFAULT_TARGET: str = _Unchosen("910B2")


@frozen
class Options:
    target: str = DEFAULT_TARGET
    backend: str = "sim"
    check: bool = True
    deterministic: bool = True
    propagate_nan: bool = True

    def __post_init__(self) -> None:
        get_target(self.target)
        if self.backend not in BACKENDS:
            raise BackendError(f"there is no back end {self.backend!r}; choose one of {', '.join(BACKENDS)}")

    def changed(self, options: Mapping[str, Any]) -> Options:
        if unknown := options.keys() - vars(self).keys():
            raise DTypeError(f"there is no option {min(unknown)!r}; the options are {', '.join(vars(self))}")
        return replace(self, **options)

    def applied_to(self, graph: Graph) -> Graph:
        """The passes and the stored text see only the graph."""
        if _promises(graph.signature) == _promises(self):
            return graph
        return replace(graph, signature=replace(graph.signature, **_promises(self)))

    def as_in(self, signature: Signature) -> Options:
        """With the options that a stored program was compiled under."""
        return self.changed(_promises(signature))

    def for_this_machine(self) -> Options:
        """On the `npu` back end, the attached chip takes the default target's place."""
        if self.backend != "npu" or not isinstance(self.target, _Unchosen):
            return self
        from tilefwk.backends import npu

        return replace(self, target=npu.attached_target() or self.target)


def _promises(holder: Options | Signature) -> dict[str, Any]:
    """The options that say which answers are right."""
    return {"deterministic": bool(holder.deterministic), "propagate_nan": bool(holder.propagate_nan)}


class Origin(Protocol):
    """The function that a program was traced from."""

    captured: list[Array]  # The arrays that its constants are copies of.

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any] | None:
        """The run-time values in a call of the function, if the program was compiled for such a call."""

    def trace(self, inputs: Signature, spread: Callable[[list[Any]], list[Any]], sizes: Mapping[str, Expr]) -> Graph:
        """Trace it again, on `inputs`. `spread` turns those into its run-time values."""


class Program:
    """A compiled kernel. Call it as you would the kernel."""

    def __init__(self, ir: Graph | TileProgram, options: Options | None = None, origin: Origin | None = None) -> None:
        options = options or Options().as_in(ir.signature)
        ir = options.applied_to(ir) if isinstance(ir, Graph) else ir
        self.options = options.for_this_machine() if isinstance(ir, Graph) else options
        self.signature = ir.signature
        self._graph = ir if isinstance(ir, Graph) else None
        self._tiles = ir if isinstance(ir, TileProgram) else None
        self._origin = origin
        self._by_sharing: dict[Sharing, Program] = {}
        self._lock = threading.RLock()
        statements = ir.body.nodes if isinstance(ir, Graph) else ir.host
        self.binder = Binder(ir.signature, [each for each in statements if isinstance(each, Require)])

    def __repr__(self) -> str:
        names = ", ".join(param.name for param in self.signature.params)
        return f"<Program {self.signature.name}({names}) for {self.options.target} on {self.options.backend}>"

    @property
    def graph(self) -> Graph:
        """The graph IR; `str` gives its text."""
        if self._graph is None:
            raise UnsupportedError("this program came from tile IR, so it has no graph and no eager form; see .tiles")
        return self._graph

    @property
    def tiles(self) -> TileProgram:
        """The tile IR; `str` gives its text."""
        if self._tiles is None:
            with self._lock, running(None), loading("tilefwk.passes"):
                from tilefwk.passes import lower

                if self._tiles is None:
                    self._tiles = lower(self.graph, get_target(self.options.target))
        return self._tiles

    @functools.cached_property
    def source(self) -> str:
        """The PTO-ISA C++."""
        from tilefwk.codegen import emit_source

        return emit_source(self.tiles)

    @entry_point
    def with_options(self, **options: Any) -> Program:
        """The same program with other options of `jit`."""
        changed = self.options.changed(options)
        changed = changed.for_this_machine() if self._graph else changed
        if (changed.target, _promises(changed)) != (self.options.target, _promises(self.options)):
            return Program(self.graph, changed, self._origin)
        twin = Program(self._graph or self.tiles, changed, self._origin)
        twin._tiles = self._tiles
        return twin

    def with_origin(self, origin: Origin) -> Program:
        """The same program, as another trace has given it."""
        twin = Program(self.graph, self.options, origin)
        twin._tiles = self._tiles
        return twin

    def __reduce__(self) -> Any:
        """Its IRs travel, and its function does not: the copy takes flat arguments, as one from `parse` does."""
        return _restored, (self._graph, self._tiles and str(self._tiles), self.options)

    def with_graph(self, graph: Graph) -> Program:
        """A program that is called like this one, from another graph with the same signature."""
        return Program(graph, self.options, self._origin)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """A value for each parameter of the signature. Compile-time constants may be repeated or left out."""
        if self._origin and (values := self._origin.flatten(args, kwargs)) is not None:
            return values
        names = [param.name for param in self.signature.params]
        if len(args) > len(names) or set(kwargs) != set(names[len(args) :]):
            given = ", ".join([f"{len(args)} arguments", *kwargs])
            raise DTypeError(
                f"this program of {self.signature.name} takes ({', '.join(names)}) and only the constants that it "
                f"was compiled with, but got {given}"
            )
        return [*args, *(kwargs[name] for name in names[len(args) :])]

    @entry_point
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(self.flatten(args, kwargs))

    def call(self, values: Sequence[Any]) -> Any:
        """As `run`, but inside a kernel it becomes a part of that kernel."""
        if (outer := current_run()) is None:
            return self.run(values)
        if not (self.signature.written or is_nested(values)):
            with running(None):
                return self.run(values)
        if trace := current():
            return self._record(trace, values)
        return call_eagerly(outer, self.signature, self.run, values)

    def _record(self, trace: Trace, values: Sequence[Any]) -> Any:
        return record_call(trace, self._callee, self.binder, values)

    @functools.cached_property
    def _callee(self) -> Callee:
        return callee_of(self._graph or self.tiles)

    def run(self, values: Sequence[Any]) -> Any:
        """Call it with flattened arguments."""
        if self.options.backend == "npu" and any(map(is_on_npu, values)):
            return self._run_in_device_memory(values)
        bound = self.binder.bind(values)
        for name in self.signature.written:
            if self._origin and any(share_memory(bound.arrays[name], array) for array in self._origin.captured):
                raise refusal([name, "an array that the kernel captured"], "a captured array is a constant")
        if self.signature.written and (groups := overlapping_groups(bound.arrays, self.signature.written)):
            return self._run_shared(values, bound, groups)
        return self.binder.nest(self.binder.run(bound, self._execute), result_maker(values))

    def _execute(self, arrays: dict[str, Array], scalars: dict[str, Any]) -> None:
        backend = self.options.backend
        if backend == "eager":
            from tilefwk.ir.graph.interpreter import interpret

            interpret(self.graph, arrays, scalars, self._simulate_callee)
            return
        check_workspace(self.tiles.workspace_size, scalars)
        if backend == "sim":
            from tilefwk import sim

            sim.run(self.tiles, arrays, scalars, check=self.options.check)
        elif backend == "pto-cpu":
            from tilefwk.backends import cpu

            cpu.run(self.tiles, arrays, scalars)
        else:
            from tilefwk.backends import npu

            npu.run(self.tiles, arrays, scalars)

    def _simulate_callee(
        self, tiles: TileProgram, arrays: Mapping[str, Array], scalars: Mapping[str, int | float]
    ) -> None:
        """A tile program has no meaning but what its instructions do, so the eager back end simulates it."""
        from tilefwk import sim
        from tilefwk.passes import finish

        finished = finish(tiles, get_target(self.options.target))
        check_workspace(finished.workspace_size, dict(scalars))
        sim.run(finished, arrays, scalars, check=self.options.check)

    def _run_in_device_memory(self, values: Sequence[Any]) -> Any:
        from tilefwk.backends import npu_torch

        bound = self.binder.bind(values, needs_data=False)
        given = zip(self.signature.params, values, strict=True)
        tensors = {param.name: value for param, value in given if isinstance(param, Buffer) and is_on_npu(value)}
        for buffer in self.signature.arguments:
            if buffer.name not in tensors and buffer.name not in bound.arrays:
                raise BackendError(f"{buffer.name} has a shape but no data; pass an array")
        results = npu_torch.run(self.tiles, tensors, *bound)
        return self.binder.nest(results, lambda result: result)

    def _run_shared(self, values: Sequence[Any], bound: Bound, groups: list[list[str]]) -> Any:
        if self._origin is None:
            raise refusal(groups[0], "this program was compiled for separate buffers and has no function to trace")
        sharing = Sharing.of(self.signature, bound, groups)
        retraced, flats = self._for_sharing(self._origin, sharing), sharing.gather(bound.arrays)
        given = {param.name: value for param, value in zip(self.signature.params, values, strict=True)} | flats
        for name, owner in sharing.owners:
            if not flats and name in self.signature.written:  # Of two handles on one array, this is a writable one.
                given[owner] = given[name]
        inner = retraced.binder.bind([given[param.name] for param in retraced.signature.params])
        results = retraced.binder.run(inner, retraced._execute)
        sharing.scatter(flats, bound.arrays, self.signature.written)
        return retraced.binder.nest(results, result_maker(values))

    def _for_sharing(self, origin: Origin, sharing: Sharing) -> Program:
        with self._lock:
            if sharing not in self._by_sharing:
                inputs = sharing.inputs(self.signature)
                names = [param.name for param in inputs.params]

                def spread(shared: list[Any]) -> list[Any]:
                    return sharing.spread(self.signature, dict(zip(names, shared, strict=True)))

                if len(self._by_sharing) >= _KEPT_SHARINGS:
                    self._by_sharing.clear()
                self._by_sharing[sharing] = Program(origin.trace(inputs, spread, dict(sharing.sizes)), self.options)
            return self._by_sharing[sharing]

    @entry_point
    def profile(self, /, *args: Any, **kwargs: Any) -> Any:
        """The modelled timeline of a call. Only tensors that steer it need data. Nothing is written."""
        from tilefwk import sim

        bound = self.binder.bind(self.flatten(args, kwargs), needs_data=False)
        return sim.profile(self.tiles, bound.scalars, {name: pack(x) for name, x in bound.arrays.items()})

    @entry_point
    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Why a call takes its modelled time: each launch's lines, plan and floor, and what is slow, with a remedy.

        It takes what `profile` takes.
        """
        from tilefwk.sim.explain.text import explain

        return explain(self.profile(*args, **kwargs))

    @entry_point
    def export(self, folder: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
        """Write a folder that builds without Python. Its self-test is the call given, or one on made-up inputs."""
        from tilefwk.runtime.export import Example, export

        example = None
        if args or kwargs:
            bound = self.binder.bind(self.flatten(args, kwargs))
            example = Example(self.binder.stage(bound), bound.scalars)
        export(self.tiles, folder, example)


def _restored(graph: Graph | None, tiles: str | None, options: Options) -> Program:
    parsed = parse(tiles).tiles if tiles else None
    ir = graph or parsed
    assert ir
    program = Program(ir, options)
    program._tiles = parsed
    return program


@entry_point
def load(folder: str | os.PathLike[str], backend: str = "sim", check: bool = True) -> Program:
    """The program of an export folder."""
    from tilefwk.runtime.export import load_tiles

    tiles = load_tiles(folder)
    return Program(tiles, Options(tiles.target.name, backend, check).as_in(tiles.signature))


@entry_point
def parse(text: str, backend: str = "sim", target: str | None = None, check: bool = True) -> Program:
    """The program in either IR's text. Tile text runs as it is written, so its hazards show."""
    from tilefwk.ir.text import parse_text

    if not isinstance(text, str):
        raise DTypeError(f"parse takes the text itself, not a {type(text).__name__}; pass Path(file).read_text()")
    ir = parse_text(text)
    if isinstance(ir, TileProgram) and target not in (None, ir.target.name):
        raise UnsupportedError(f"the text is tiled for {ir.target.name}, not {target}; parse the graph's text instead")
    chosen = ir.target.name if isinstance(ir, TileProgram) else target or Options.target
    return Program(ir, Options(chosen, backend, check).as_in(ir.signature))
