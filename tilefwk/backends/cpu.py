"""The `pto-cpu` back end: the emitted C++, run through the vendor's device headers on emulated builtins."""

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
from tilefwk.codegen import INCLUDE, emit_source, flags, header_of
from tilefwk.dtypes import Array
from tilefwk.ir.tile import TileProgram
from tilefwk.target import Architecture

LINKING = (flags.EMULATOR_LEVEL, "-shared", "-s")  # For each new set of these, zig spends minutes on its libc++.
_POISON = 0xFF  # A NaN in every float type.
# The headers reach UB from the scalar unit by plain pointers. With these, clang tells the emulator of each access.
_TRACED = [
    word
    for option in ("type=1", "trace-loads", "trace-stores")
    for word in ("-Xclang", f"-fsanitize-coverage-{option}")
]


def run(program: TileProgram, arrays: Mapping[str, Array], scalars: Mapping[str, int | float]) -> None:
    run_library(_libraries.get(program), program, arrays, scalars)


def run_library(
    library: Library, program: TileProgram, arrays: Mapping[str, Array], scalars: Mapping[str, int | float]
) -> None:
    """Run a build whose device memory is the host's."""
    signature = program.signature
    buffers = {constant.buffer.name: constant.elements for constant in signature.constants} | dict(arrays)
    for result in signature.results:
        arrays[result.name].reshape(-1).view(np.uint8).fill(_POISON)
    workspace = np.full(library.workspace_size(scalars), _POISON, np.uint8)
    addresses = {name: array.ctypes.data for name, array in buffers.items()}
    library.run({**addresses, **scalars}, workspace.ctypes.data, workspace.size)


def build(source: str, arch: Architecture) -> Path:
    """A shared library of `source`, from the cache if it is there."""
    compiler, setup = compiler_command()
    headers = toolchain.headers()
    for_kernels = [*compiler, flags.KERNEL_LEVEL, *_TRACED, "-isystem", headers]
    setup = key_of(setup, for_kernels, arch.name, toolchain.tree_digest(headers / "pto"))

    def precompile(output: Path) -> None:
        command = [*for_kernels, "-Xclang", "-fno-pch-timestamp", "-fpch-instantiate-templates", "-x", "c++-header"]
        toolchain.run_tool([*command, INCLUDE / header_of(arch), "-o", output], "the PTO-ISA headers do not compile")

    def link(output: Path) -> None:
        folder, units = output.parent, emulator()
        (folder / "kernels.cpp").write_text(source, encoding="utf-8")
        command = [*for_kernels, "-include-pch", cached("pto-cpu", setup, ".pch", precompile)]
        toolchain.run_tool([*command, "-c", "kernels.cpp", "-o", "kernels.o"], "the device headers refuse it", folder)
        # Of the inline functions that both files have, the linker keeps the first, which is the optimised one.
        command = [*compiler, *LINKING, units, "kernels.o", "-o", output]
        toolchain.run_tool(command, "the program does not link", folder)

    return cached("pto-cpu", key_of(setup, source), ".so", link)


def emulator() -> Path:
    """The object file that every program links."""
    compiler, setup = compiler_command()

    def compile_units(output: Path) -> None:
        print("tilefwk: setting up the pto-cpu back end. The first time, this takes a few minutes.", file=sys.stderr)
        units = sorted((INCLUDE / "tilefwk/emulator").glob("*.cpp"))
        output.with_name("units.cpp").write_text("".join(f"#include <tilefwk/emulator/{u.name}>\n" for u in units))
        command = [*compiler, flags.EMULATOR_LEVEL, "-c", "units.cpp", "-o", output]
        toolchain.run_tool(command, "the emulator does not compile", output.parent)

    return cached("pto-cpu", key_of(setup, flags.EMULATOR_LEVEL), ".o", compile_units)


def compiler_command() -> tuple[list[str | Path], str]:
    """The start of a command, and a key for all that its output depends on."""
    zig = toolchain.find_zig()
    options = ("-fPIC", "-g0", "-fvisibility=hidden", "-fno-sanitize=all")  # At -O0, zig would add sanitizers.
    command: list[str | Path] = [zig, "c++", *flags.EMULATED, *options, "-I", INCLUDE]
    version = toolchain.version_of(zig, "version")
    return command, key_of(command, version, _processor(), toolchain.tree_digest(INCLUDE))


@cache
def _processor() -> str:
    """What code built for this machine may use, since a cache can be on a shared disk."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    return platform.machine() + next((line for line in lines if line.startswith(("flags", "Features"))), "")


_libraries = PerProgram(lambda program: Library(program, build(emit_source(program), program.target.arch)))
