"""The chips: one frozen record for each."""

from __future__ import annotations

from tilefwk.errors import UnsupportedError
from tilefwk.frozen import frozen
from tilefwk.target.a2 import A2
from tilefwk.target.architecture import Architecture
from tilefwk.target.hardware import MIB, VECTORS_PER_CUBE, Memory, Space

ARCHITECTURES = {arch.name: arch for arch in (A2,)}


@frozen
class Rates:
    """What the timing model knows of a chip. docs/timing.md says which are published, fitted or assumed.

    A `_gbps` is 10^9 bytes a second for the whole chip, a `_rate` is bytes a cycle for one core, and a `_cycles` or
    `_latency` is core cycles.
    """

    hbm_read_gbps: float = 1440
    hbm_write_gbps: float = 730  # Writing back among reads, so with the bus's turnarounds.
    l2_read_gbps: float = 6000
    l2_write_gbps: float = 4700  # To reads as the vendor's 86 bytes a cycle are to its 110.
    same_address_slowdown: float = 1.28  # Of reads that bypass L2 while another core reads the same bytes.

    miss_rate: float = 45  # What one core's outstanding requests can draw from HBM.
    l1_fill_rate: float = 128
    ub_fill_rate: float = 110
    ub_drain_rate: float = 64
    row_cycles: float = 2.5  # For each separate run of bytes in a transfer.
    transfer_cycles: float = 21  # The least that a transfer holds its pipe.
    hbm_latency: float = 275
    l2_latency: float = 170

    l0a_rate: float = 256
    l0b_rate: float = 128
    bias_rate: float = 32
    extract_cycles: float = 50
    matmul_cycles: float = 10
    l0c_drain_rate: float = 118
    l0c_drain_cycles: float = 164
    l0c_row_cycles: float = 4.45  # The least for one row.

    issue_cycles: float = 4  # For the scalar unit to queue one statement.
    cross_flag_latency: float = 100
    launch_us: float = 2
    dispatch_us: float = 0.04  # More, for each block that starts with the launch.
    host_read_us: float = 20

    # The scalar unit's 64-bit integer arithmetic.
    add_cycles: float = 1  # Also a comparison, a choice, a shift or a mask.
    multiply_cycles: float = 4
    constant_divide_cycles: float = 12  # A wide multiply, with shifts and corrections.
    divide_cycles: float = 70  # A bit each cycle.
    branch_cycles: float = 4
    scalar_hit_cycles: float = 10  # To read an element of GM that is in its data cache.


@frozen
class Target:
    name: str
    cube_cores: int
    clock_mhz: int
    l2_bytes: int
    memories: tuple[Memory, ...] = ()  # Those of its architecture, unless they are given.
    rates: Rates = Rates()
    architecture: str = A2.name  # By name, since a target is stored as text and sent to other processes.

    def __post_init__(self) -> None:
        if not self.memories and self.architecture in ARCHITECTURES:
            object.__setattr__(self, "memories", self.arch.memories)

    @property
    def arch(self) -> Architecture:
        return ARCHITECTURES[self.architecture]

    @property
    def vector_cores(self) -> int:
        return self.cube_cores * VECTORS_PER_CUBE

    def memory(self, space: Space) -> Memory:
        return next(memory for memory in self.memories if memory.space is space)


_HALF_HBM = Rates(hbm_read_gbps=Rates.hbm_read_gbps / 2, hbm_write_gbps=Rates.hbm_write_gbps / 2)

TARGETS = {
    target.name: target
    for target in (
        Target("910B1", cube_cores=24, clock_mhz=1850, l2_bytes=192 * MIB),
        Target("910B2", cube_cores=24, clock_mhz=1800, l2_bytes=192 * MIB),
        Target("910B3", cube_cores=20, clock_mhz=1800, l2_bytes=192 * MIB),
        Target("910B4", cube_cores=20, clock_mhz=1500, l2_bytes=96 * MIB, rates=_HALF_HBM),
        Target("A3", cube_cores=24, clock_mhz=1850, l2_bytes=192 * MIB),  # The 910_9391 and 910_9392.
    )
}


def get_target(name: str) -> Target:
    if name not in TARGETS:
        raise UnsupportedError(f"there is no target {name!r}; choose one of {', '.join(TARGETS)}")
    return TARGETS[name]
