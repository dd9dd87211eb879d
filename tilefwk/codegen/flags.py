"""How the emitted source is compiled. The back ends and an export's CMakeLists.txt both take their flags from here."""

from __future__ import annotations

from tilefwk.codegen.kernel import kind_of
from tilefwk.ir.tile import TileProgram

# The stack is as large as in the vendor's own builds of PTO-ISA kernels, since each tile is an object on it.
_STACK = ("-mllvm", "-cce-aicore-stack-size=0x8000", "-mllvm", "-cce-aicore-function-stack-size=0x8000")
_LONG_JUMPS = ("-mllvm", "-cce-aicore-jump-expand=true")  # Without them, a branch reaches only as far as an int16.
BISHENG = ("-fPIC", "-shared", "-xcce", "-O2", "-std=c++17", *_STACK, *_LONG_JUMPS)
CANN_INCLUDES = ("include", "pkg_inc", "pkg_inc/runtime", "pkg_inc/profiling")
CANN_LIBRARIES = ("runtime", "ascendcl", "stdc++")

# Slots are seen through tiles of several dtypes, a device's integers wrap around, and its vector unit rounds after
# every step. Nothing here names a processor, so these serve x86-64 and aarch64 alike.
EMULATED = ("-std=c++20", "-DTW_EMULATE", "-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off", "-w")
# A run's time goes on the emulator. Optimising the kernels that call it would gain little, and take minutes.
EMULATOR_LEVEL, KERNEL_LEVEL = "-O2", "-O0"

# The newest feature of PTO-ISA that the kernels use: its header, and a word that older versions of that lack.
NEWEST_FEATURE = ("pto/npu/a2a3/TCI.hpp", "TileDataTmp")


def device_builds(program: TileProgram) -> dict[str, tuple[str, ...]]:
    """bisheng's flags for each kind of kernel in the program, since all the kernels of one build are launched alike.

    Each build is a shared library. The last also holds the host's code, and links the others.
    """
    kinds = sorted(set(map(kind_of, program.kernels))) or ["VECTOR"]
    arch_flags = program.target.arch.compiler_flags
    builds = {kind: (*BISHENG, *arch_flags[kind], f"-DTW_{kind}_KERNELS") for kind in kinds}
    builds[kinds[-1]] += ("-DTW_HOST",)
    return builds
