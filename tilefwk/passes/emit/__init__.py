"""From a planned schedule to a tile program. The emitters follow the plans, and choose no size."""

from __future__ import annotations

from tilefwk.ir.tile import Kernel
from tilefwk.target import Target


def in_registers(kernel: Kernel, target: Target) -> Kernel:
    if not target.arch.has_registers:
        return kernel
    from tilefwk.passes.emit.registers import fuse_in_registers

    return fuse_in_registers(kernel, target)
