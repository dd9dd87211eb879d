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
from tilefwk.errors import BackendError
from tilefwk.ir.tile import TileProgram

# By the start of the driver's name for a chip. An A3 with 20 cube cores takes the 910B part with as many.
_TARGETS_BY_CHIP = {name: name for name in ("910B1", "910B2", "910B3", "910B4")}
_TARGETS_BY_CHIP |= {"910_939": "A3", "910_938": "A3", "910_937": "910B3", "910_936": "910B4"}
_TARGETS_BY_CHIP |= {"950PR_957": "950PR_9579", "950DT_957": "950DT_9572", "950PR": "950PR", "950DT": "950DT"}


def run(program: TileProgram, arrays: Mapping[str, Array], scalars: Mapping[str, int | float]) -> None:
    """Copy in, run and copy out. Weights stay on the device for as long as the program lives."""
    built, signature = builds.get(program), program.signature
    results = [buffer.name for buffer in signature.results]
    device = built.acl.device()
    built.acl.check_chip(program.target)
    weights = built.weights_on(device)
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


def attached_target() -> str | None:
    """The target that suits this machine's chip, if it has CANN and a chip that is known."""
    try:
        chip = runtime_of(toolchain.find_cann()).chip().removeprefix("Ascend")
    except BackendError:  # A run will say what is missing.
        return None
    return next((target for start, target in _TARGETS_BY_CHIP.items() if chip.startswith(start)), None)


def build(program: TileProgram, cann: Cann) -> Path:
    """The shared library that has the program's C interface, from the cache if it is there."""
    source, headers = emit_source(program), toolchain.headers()
    includes = [f"-I{folder}" for folder in (INCLUDE, headers, *(cann.root / each for each in flags.CANN_INCLUDES))]
    version = toolchain.version_of(cann.bisheng, "--version")
    digests = [toolchain.tree_digest(folder) for folder in (INCLUDE, headers / "pto")]
    setup = key_of(source, program.target.name, cann.bisheng.resolve(), cann.root.resolve(), version, digests)

    def library(options: tuple[str, ...], earlier: list[Path]) -> Path:
        # Without -Xlinker, -xcce would take a library for source.
        linked = [word for path in earlier for word in ("-Xlinker", str(path))]
        linked += [f"-L{cann.libraries}", *(f"-l{name}" for name in flags.CANN_LIBRARIES)]

        def link(output: Path) -> None:
            output.with_name("kernels.cpp").write_text(source, encoding="utf-8")
            command = [str(cann.bisheng), *options, *includes, "kernels.cpp", "-o", str(output), *linked]
            toolchain.run_tool(command, f"bisheng could not compile {program.signature.name}", output.parent)

        return cached("npu", key_of(setup, options, includes, linked), ".so", link)

    libraries: list[Path] = []
    for options in flags.device_builds(program).values():
        libraries.append(library(options, libraries))
    return libraries[-1]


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
                self._weights[device] = {each.buffer.name: held.upload(each.elements) for each in self._constants}
                weakref.finalize(self, held.hand_over().release)
            return self._weights[device]


builds = PerProgram(Built)
