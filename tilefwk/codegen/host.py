"""The host launcher: guards, workspace and launches, behind a C interface."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from itertools import takewhile

from tilefwk.codegen.control import ControlWriter, element_type
from tilefwk.codegen.interface import Interface
from tilefwk.codegen.kernel import has_guards, kind_of
from tilefwk.codegen.text import Identifiers, Writer, place, string
from tilefwk.dtypes import CachePolicy
from tilefwk.errors import UnsupportedError
from tilefwk.ir.common import Buffer, FloatArg, Require, in_whole_lines
from tilefwk.ir.tile import Launch, Print, Read, Statement, TileProgram
from tilefwk.symbolic import maximum


def write_host(out: Writer, interface: Interface, program: TileProgram, starts: Mapping[str, str]) -> None:
    _HostWriter(out, interface, program, starts).write()


class _HostWriter(ControlWriter):
    def __init__(self, out: Writer, interface: Interface, program: TileProgram, starts: Mapping[str, str]) -> None:
        super().__init__(out, interface, Identifiers(*starts.values(), f"{interface.prefix}_workspace_size"))
        self._interface = interface
        self._program = program
        self._starts = starts
        self._kernels = {kernel.name: kernel for kernel in program.kernels}
        self._buffers: dict[str, str] = {}
        self._aliases: dict[str, str] = {}
        self._has_status = any(map(has_guards, program.kernels))
        self._temporary_bytes = maximum(program.workspace_size, 0)
        if self._has_status:  # The status records start on a line that no temporary shares.
            self._temporary_bytes = in_whole_lines(self._temporary_bytes)

    def write(self) -> None:
        prefix, out = self._interface.prefix, self.out
        with out.block(f"TW_EXPORT int64_t {prefix}_workspace_size(const {prefix}_args *args)"):
            self._scalars()
            for guard in self._interface.range_guards:
                out.line(f"if (!({self.expr(guard.condition)})) return -1;")
            out.line(f"return {self.expr(self._temporary_bytes)}{' + tw::STATUS_BYTES' * self._has_status};")
        out.line()
        with out.block(f"TW_EXPORT int {prefix}_run(const {prefix}_args *args, void *stream, tw_error *error)"):
            self._guard_table()
            self._scalars()
            # The opening guards come first: with sizes that break them, the buffers' own sizes mean nothing.
            host = self._program.host
            opening = tuple(takewhile(lambda statement: isinstance(statement, Require), host))
            self.body((*self._interface.range_guards, *opening))
            self._memory()
            self.declare_variables(host)
            self.body(host[len(opening) :])
            out.line("return TW_OK;")

    def _scalars(self) -> None:
        self.out.line("using namespace tw::host;")
        for field in self._interface.fields:
            if field.bits:
                given = f"args->{field.member}"
                self.out.line(f"[[maybe_unused]] const float {self.variable(field.value.name)} = {given};")
                self.out.line(f"const int64_t {self.variable(field.bits)} = tw::host::double_bits({given});")
            elif not isinstance(field.value, Buffer):
                self.out.line(f"[[maybe_unused]] const auto {self.variable(field.value.name)} = args->{field.member};")

    def _guard_table(self) -> None:
        if guards := self._interface.guards:
            with self.out.block("static const tw::host::Guard guards[] =", "};"):
                for guard in guards:
                    message = f"{place(guard.location)}: {guard.message}" if guard.location else guard.message
                    self.out.line(f"{{TW_ERROR_{guard.failure.name}, {len(guard.values)}, {string(message)}}},")
        self.out.line(f"tw::host::Run run({'guards' if guards else 'nullptr'}, stream, error);")

    def _pointer(self, buffer: str, address: str) -> str:
        name = self._buffers[buffer] = self.names.fresh(f"{buffer}_gm")
        self.out.line(f"uint8_t *const {name} = (uint8_t *){address};")
        return name

    def _memory(self) -> None:
        out, signature = self.out, self._program.signature
        written = {buffer.name for buffer in signature.outputs}
        conditions = {each.buffer: each.condition for each in self._program.bypasses}
        for field in self._interface.fields:
            if isinstance(buffer := field.value, Buffer):
                name, size = self._pointer(buffer.name, f"args->{field.member}"), self.expr(buffer.type.nbytes)
                access = ", /*writable=*/true" * (buffer.name in written)
                out.line(f"TW_TRY(run.buffer({string(field.member)}, {name}, {size}{access}));")
                bypasses = 1 if buffer.policy is CachePolicy.NONE_CACHEABLE else conditions.get(buffer.name, 0)
                if bypasses != 0:
                    alias = self._aliases[buffer.name] = self.names.fresh(f"{buffer.name}_uncached")
                    out.line(f"uint8_t *{alias} = {name};")
                    with nullcontext() if bypasses == 1 else out.block(f"if ({self.expr(bypasses)})"):
                        out.line(f"TW_TRY(run.bypass_cache({alias}, {size}));")
        needed = f"{self._interface.prefix}_workspace_size(args)"
        out.line(f"TW_TRY(run.workspace(args->workspace, args->workspace_size, {needed}));")
        for temporary in self._program.temporaries:
            self._pointer(temporary.name, f"args->workspace + ({self.expr(temporary.offset)})")
        if self._has_status:
            out.line(f"uint8_t *const status = (uint8_t *)args->workspace + ({self.expr(self._temporary_bytes)});")
            out.line("TW_TRY(run.clear_status(status));")
        if any(kind_of(kernel) == "MIXED" for kernel in self._program.kernels):
            out.line("TW_TRY(run.prepare_cross_flags());")

    def failure(self, guard: int, values: list[str]) -> str:
        return f"return run.fail({guard}, {{{', '.join(values)}}})"

    def other(self, statement: Statement) -> None:
        match statement:
            case Launch():
                self._launch(statement)
            case Read(variable, buffer, dtype, offset):
                arguments = f"{self.variable(variable.name)}, {self._buffers[buffer]}, {self.expr(offset)}"
                self.out.line(f"TW_TRY(run.read<{element_type(dtype)}>({arguments}));")
            case Print():
                self.out.line("// Only the simulator prints tensors.")
            case _:
                raise UnsupportedError(f"{type(statement).__name__} belongs in a kernel", statement.location)

    def _launch(self, launch: Launch) -> None:
        kernel = self._kernels[launch.kernel]
        kind, guarded = kind_of(kernel), has_guards(kernel)
        arguments = ["run", self._starts[kernel.name], kind, self.expr(launch.blocks)]
        arguments += [self._aliases.get(buffer) or self._buffers[buffer] for buffer in launch.buffers]
        arguments += [self.variable(s.name) if isinstance(s, FloatArg) else self.expr(s) for s in launch.scalars]
        arguments += ["run.sync_address"] * (kind == "MIXED") + ["status"] * guarded
        self.out.line(f"TW_LAUNCH({', '.join(arguments)});")
        if guarded:
            self.out.line("TW_TRY(run.check_status(status));")
