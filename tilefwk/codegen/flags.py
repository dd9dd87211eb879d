"""How the emitted source is compiled. The back ends and an export's CMakeLists.txt both take their flags from here."""

BISHENG = ("-fPIC", "-shared", "-xcce", "-O2", "-std=c++17")  # The architecture adds its own.
CANN_INCLUDES = ("include", "pkg_inc", "pkg_inc/runtime", "pkg_inc/profiling")
CANN_LIBRARIES = ("runtime", "ascendcl", "stdc++")

# Slots are seen through tiles of several dtypes, a device's integers wrap around, and its vector unit rounds after
# every step. Nothing here names a processor, so these serve x86-64 and aarch64 alike.
CPU_MODE = ("-std=c++20", "-O2", "-D__CPU_SIM", "-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off", "-w")
