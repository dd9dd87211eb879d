"""The chips: one frozen record for each."""

from __future__ import annotations

from tilefwk.errors import UnsupportedError
from tilefwk.frozen import frozen
from tilefwk.target.a2 import A2
from tilefwk.target.a5 import A5
from tilefwk.target.architecture import Architecture
from tilefwk.target.hardware import MIB, VECTORS_PER_CUBE, Memory, Space

ARCHITECTURES = {arch.name: arch for arch in (A2, A5)}


@frozen
class Rates:
    """What the timing model knows of a chip. docs/internals/timing-model.md says where each figure comes from.

    A `_gbps` is 10^9 bytes a second for the whole chip, a `_rate` is bytes a cycle for one core, and a `_cycles` or
    `_latency` is core cycles.
    """

    hbm_read_gbps: float = 1440
    hbm_write_gbps: float = 708  # Writing back among reads, so with the bus's turnarounds.
    l2_read_gbps: float = 6000
    l2_write_gbps: float = 4700  # To reads as the vendor's 86 bytes a cycle are to its 110.
    same_address_slowdown: float = 1.28  # Of reads that bypass L2 while another core reads the same bytes.

    miss_rate: float = 46.9  # What one core's outstanding requests can draw from HBM.
    l1_fill_rate: float = 128
    ub_fill_rate: float = 110
    ub_drain_rate: float = 64
    row_cycles: float = 2.25  # For each burst of a transfer.
    transfer_cycles: float = 19.1  # The least that a transfer holds its pipe.
    hbm_latency: float = 272
    l2_latency: float = 170

    l0a_rate: float = 256
    l0b_rate: float = 128
    bias_rate: float = 32  # Block scales go to L0 at this rate too.
    extract_cycles: float = 50
    matmul_cycles: float = 10
    l0c_drain_rate: float = 118
    l0c_drain_cycles: float = 164
    l0c_row_cycles: float = 4.45  # The least for one row.

    issue_cycles: float = 4  # For the scalar unit to queue one hardware instruction.
    cross_flag_latency: float = 522
    launch_us: float = 0.855
    dispatch_us: float = 0.117  # More, for each vector core that the launch starts.
    host_read_us: float = 20
    cube_dispatch_us: float = 0.118  # The same for each cube core,
    mixed_launch_us: float = 1.23  # and once for a kernel with both kinds.

    # The scalar unit. Its integers have 64 bits.
    add_cycles: float = 1  # Also a comparison, a choice, a shift or a mask.
    multiply_cycles: float = 4
    constant_divide_cycles: float = 12  # A wide multiply, with shifts and corrections.
    divide_cycles: float = 70  # A bit each cycle.
    branch_cycles: float = 4
    scalar_hit_cycles: float = 10  # To read an element of GM that is in its data cache.
    sync_cycles: float = 1  # To queue a flag, a barrier or a write to the mask.

    barrier_cycles: float = 18  # Between two vector instructions inside one of the vendor's headers.
    mask_cycles: float = 16  # For a vector instruction whose rows end inside a repeat.
    ragged_store_cycles: float = 10  # For a burst that ends inside a block, which has to be read, merged and written.
    groups_per_port: int = 2  # The cube cores, with their vector cores, that share an equal part of L2's bandwidth.
    float32_cube_cycles: int = 2  # For a pair of fractals. Any other dtype takes one.

    def start_us(self, cubes: int, vectors: int) -> float:
        """The time before the first blocks of a launch start, on this many cores of each kind."""
        mixed = self.mixed_launch_us if cubes and vectors else 0
        return self.launch_us + mixed + cubes * self.cube_dispatch_us + vectors * self.dispatch_us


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

    @property
    def room_for_products(self) -> int:
        """The bytes of a block's two UBs that the cube may fill directly. The rest is for the work on them."""
        has_path = "drain_out" in self.arch.instructions
        return VECTORS_PER_CUBE * self.memory(Space.UB).size * 5 // 8 if has_path else 0

    def memory(self, space: Space) -> Memory:
        return next(memory for memory in self.memories if memory.space is space)


def _chip(name: str, cube_cores: int, clock_mhz: int, l2_mib: int, hbm_share: float = 1) -> Target:
    """`Rates` are those of a 910B1. L2 is reached through the cores' ports, so its bandwidth goes with them."""
    l2_share = cube_cores * clock_mhz / (24 * 1850)
    rates = Rates(
        hbm_read_gbps=Rates.hbm_read_gbps * hbm_share,
        hbm_write_gbps=Rates.hbm_write_gbps * hbm_share,
        l2_read_gbps=Rates.l2_read_gbps * l2_share,
        l2_write_gbps=Rates.l2_write_gbps * l2_share,
    )
    return Target(name, cube_cores, clock_mhz, l2_mib * MIB, rates=rates)


def _950(name: str, cube_cores: int, hbm_rate: float) -> Target:
    """`hbm_rate` is the vendor's bytes a cycle for each cube core. What no figure gives is as on a 910B1.

    HBM's shares of that rate, its latency and the dispatch are fitted on the 950PR.
    """
    gbps = cube_cores * 1.65
    rates = Rates(
        hbm_read_gbps=0.916 * hbm_rate * gbps,
        hbm_write_gbps=0.492 * hbm_rate * gbps,
        hbm_latency=374,
        l2_read_gbps=100 * gbps,
        l2_write_gbps=80 * gbps,
        l0b_rate=256,
        dispatch_us=0.0208,
        float32_cube_cycles=8,
    )
    return Target(name, cube_cores, 1650, 128 * MIB, rates=rates, architecture=A5.name)


TARGETS = {
    target.name: target
    for target in (
        _chip("910B1", cube_cores=24, clock_mhz=1850, l2_mib=192),
        _chip("910B2", cube_cores=24, clock_mhz=1800, l2_mib=192),
        _chip("910B3", cube_cores=20, clock_mhz=1800, l2_mib=192),
        _chip("910B4", cube_cores=20, clock_mhz=1500, l2_mib=96, hbm_share=0.5),
        _chip("910B4-1", cube_cores=20, clock_mhz=1650, l2_mib=192),
        _chip("A3", cube_cores=24, clock_mhz=1850, l2_mib=192),  # The 910_9391 and 910_9392.
        _950("950PR", cube_cores=32, hbm_rate=31),  # The 950PR_9589.
        _950("950PR_9579", cube_cores=28, hbm_rate=31),
        _950("950DT", cube_cores=32, hbm_rate=61),  # The 950DT_9581 and 9582.
        _950("950DT_9572", cube_cores=28, hbm_rate=80),
    )
}


def get_target(name: str) -> Target:
    if name not in TARGETS:
        raise UnsupportedError(f"there is no target {name!r}; choose one of {', '.join(TARGETS)}")
    return TARGETS[name]
