"""The `npu` back end: the emitted C++, built by bisheng and launched on a device. This side takes host arrays."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from tilefwk.backends import toolchain
from tilefwk.backends.acl import Acl, Resources
from tilefwk.backends.build_cache import cached, key_of
from tilefwk.backends.library import Library, PerProgram
from tilefwk.backends.toolchain import Cann
from tilefwk.codegen import INCLUDE, emit_source, flags
from tilefwk.dtypes import Array
from tilefwk.ir.tile import TileProgram


def run(program: TileProgram, arrays: Mapping[str, Array], scalars: Mapping[str, int | float]) -> None:
    """Copy in, run and copy out. Weights stay on the device for as long as the program lives."""
    built, signature = builds.get(program), program.signature
    results = [buffer.name for buffer in signature.results]
    weights = built.weights_on(built.acl.device())
    with Resources(built.acl) as held:
        addresses = {buffer.name: held.upload(arrays[buffer.name]) for buffer in signature.arguments}
        addresses |= {name: held.allocate(arrays[name].nbytes) for name in results}
        size = built.library.workspace_size(scalars)
        workspace, stream = held.allocate(size), held.stream()
        built.library.run({**weights, **addresses, **scalars}, workspace, size, stream)
        built.acl.call("aclrtSynchronizeStream", stream)
        for name in (*signature.written, *results):
            built.acl.download(arrays[name], addresses[name])


@cache
def runtime_of(cann: Cann) -> Acl:
    return Acl(cann)


def build(program: TileProgram, cann: Cann) -> Path:
    """A shared library of the program, from the cache if it is there."""
    source, headers = emit_source(program), toolchain.headers()
    includes = (INCLUDE, headers, *(cann.root / folder for folder in flags.CANN_INCLUDES))
    compile_flags = [*flags.BISHENG, *program.target.arch.compiler_flags, *(f"-I{folder}" for folder in includes)]
    link_flags = [f"-L{cann.libraries}", *(f"-l{library}" for library in flags.CANN_LIBRARIES)]

    def link(output: Path) -> None:
        output.with_name("kernels.cpp").write_text(source, encoding="utf-8")
        command = [str(cann.bisheng), *compile_flags, "kernels.cpp", "-o", str(output), *link_flags]
        toolchain.run_tool(command, f"bisheng could not compile {program.signature.name}", output.parent)

    version = toolchain.version_of(cann.bisheng, "--version", cann.bisheng.stat().st_mtime)
    tools = (
        cann.bisheng.resolve(),
        cann.root.resolve(),
        version,
        *map(toolchain.tree_digest, (INCLUDE, headers / "pto")),
    )
    return cached("npu", key_of(source, compile_flags, link_flags, program.target.name, tools), ".so", link)


class Built:
    """A program that is ready to launch."""

    def __init__(self, program: TileProgram) -> None:
        cann = toolchain.find_cann()
        self.acl = runtime_of(cann)
        self.library = Library(program, build(program, cann))
        self._constants = program.signature.constants
        self._weights: dict[int, dict[str, int]] = {}
        self._lock = threading.Lock()

    def weights_on(self, device: int) -> dict[str, int]:
        """The address of each constant on the current device."""
        with self._lock, Resources(self.acl) as held:
            if device not in self._weights:
                self._weights[device] = {each.buffer.name: held.upload(each.data) for each in self._constants}
                weakref.finalize(self, held.hand_over().release)
            return self._weights[device]


builds = PerProgram(Built)
