"""The `pto-cpu` back end: the emitted C++, built against the CPU mode of the vendor's headers."""

from __future__ import annotations

import platform
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

from tilefwk.backends import toolchain
from tilefwk.backends.build_cache import cached, key_of
from tilefwk.backends.library import Library, PerProgram
from tilefwk.codegen import INCLUDE, emit_source, flags
from tilefwk.dtypes import Array
from tilefwk.ir.tile import TileProgram

_POISON = 0xFF  # A NaN in every float type.


def run(program: TileProgram, arrays: Mapping[str, Array], scalars: Mapping[str, int | float]) -> None:
    run_library(_libraries.get(program), program, arrays, scalars)


def run_library(
    library: Library, program: TileProgram, arrays: Mapping[str, Array], scalars: Mapping[str, int | float]
) -> None:
    """Run a build whose device memory is the host's."""
    signature = program.signature
    buffers = {constant.buffer.name: constant.data for constant in signature.constants} | dict(arrays)
    for result in signature.results:
        arrays[result.name].reshape(-1).view(np.uint8).fill(_POISON)
    workspace = np.full(library.workspace_size(scalars), _POISON, np.uint8)
    addresses = {name: array.ctypes.data for name, array in buffers.items()}
    library.run({**addresses, **scalars}, workspace.ctypes.data, workspace.size)


def build(source: str) -> Path:
    """A shared library of `source`, from the cache if it is there."""
    zig, headers = toolchain.find_zig(), toolchain.headers()
    compiler: list[str | Path] = [
        zig,
        "c++",
        *flags.CPU_MODE,
        "-fPIC",
        "-g0",
        "-fvisibility=hidden",
        "-I",
        INCLUDE,
        "-isystem",
        headers,
    ]
    version = toolchain.version_of(zig, "version", zig.stat().st_mtime)
    setup = key_of(compiler, version, _processor(), *map(toolchain.tree_digest, (INCLUDE, headers / "pto")))

    def precompile(output: Path) -> None:
        print("tilefwk: setting up the pto-cpu back end. The first time, this takes a few minutes.", file=sys.stderr)
        command = [*compiler, "-Xclang", "-fno-pch-timestamp", "-fpch-instantiate-templates", "-x", "c++-header"]
        toolchain.run_tool([*command, INCLUDE / "tilefwk/port.hpp", "-o", output], "the PTO-ISA headers do not compile")

    def link(output: Path) -> None:
        header = cached("pto-cpu", setup, ".pch", precompile)
        output.with_name("kernels.cpp").write_text(source, encoding="utf-8")
        command = [*compiler, "-include-pch", header, "-shared", "-s", "kernels.cpp", "-o", output]
        toolchain.run_tool(command, "the program does not compile in the vendor's CPU mode", output.parent)

    return cached("pto-cpu", key_of(setup, source), ".so", link)


@cache
def _processor() -> str:
    """What code built for this machine may use, since a cache can be on a shared disk."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    return platform.machine() + next((line for line in lines if line.startswith(("flags", "Features"))), "")


_libraries = PerProgram(lambda program: Library(program, build(emit_source(program))))
