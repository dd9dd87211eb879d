"""Building large programs for `pto-cpu` in seconds. With the optimizer, the same builds take minutes."""

from unittest import mock

from tilefwk.codegen import flags


def unoptimized():
    """A decorator for tests. Without the second flag, zig adds sanitizers at -O0."""
    return mock.patch.object(flags, "CPU_MODE", (*flags.CPU_MODE, "-O0", "-fno-sanitize=all"))
