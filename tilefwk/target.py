"""The hardware, as data: one frozen record per chip."""

from __future__ import annotations

import enum

from tilefwk.dtypes import DataType
from tilefwk.errors import UnsupportedError
from tilefwk.frozen import frozen

KIB = 1 << 10
MIB = 1 << 20

BLOCK_BYTES = 32  # The unit of every on-chip address and of a plain tile's pitch.
REPEAT_BYTES = 256  # What a vector instruction handles in one step.
L2_LINE_BYTES = 512  # DMA runs fastest from whole lines.
FRACTAL_ROWS = 16  # A fractal is 16 rows of one block.
VECTORS_PER_CUBE = 2

MAX_DMA_ROWS = 4095
MAX_MATRIX_STRIDE = 65535  # In elements, of a GM matrix that is turned into fractals on its way to L1.
FLAG_IDS = 6  # The hardware has 8 per pipe pair, but Ascend C keeps the last two.
CROSS_FLAG_IDS = 11
MAX_PENDING_CROSS_FLAGS = 15


def block_elements(dtype: DataType) -> int:
    """Elements in one 32-byte block, which is also a fractal's width (the vendor's C0)."""
    return BLOCK_BYTES // dtype.itemsize


class _Named(enum.Enum):
    __hash__ = object.__hash__  # Enum's own hash runs Python code, and these key many hot tables.

    def __str__(self) -> str:
        return str(self.name)


class Core(_Named):
    CUBE = "cube"
    VECTOR = "vector"


class Pipe(_Named):
    """An instruction queue of a core. Pipes run side by side, ordered only by flags."""

    S = "S"
    V = "V"
    M = "M"
    MTE1 = "MTE1"
    MTE2 = "MTE2"
    MTE3 = "MTE3"
    FIX = "FIX"


class Space(_Named):
    """An on-chip buffer."""

    UB = "UB"
    L1 = "L1"
    L0A = "L0A"
    L0B = "L0B"
    L0C = "L0C"
    BIAS = "BIAS"

    @property
    def core(self) -> Core:
        return Core.VECTOR if self is Space.UB else Core.CUBE


def _pairs(*names: str) -> frozenset[frozenset[Pipe]]:
    return frozenset(frozenset(Pipe[pipe] for pipe in pair.split("-")) for pair in names)


# The pipes that a flag can join, in either direction.
FLAG_PAIRS = {
    Core.VECTOR: _pairs("S-V", "S-MTE2", "S-MTE3", "V-MTE2", "V-MTE3", "MTE2-MTE3"),
    Core.CUBE: _pairs(
        "M-MTE1", "M-MTE2", "M-FIX", "MTE1-MTE2", "MTE1-MTE3", "MTE1-FIX", "MTE2-MTE3", "FIX-MTE2", "FIX-MTE3"
    ),
}


@frozen
class Memory:
    space: Space
    size: int  # Bytes that a kernel may use.
    alignment: int


_A2_MEMORIES = (
    Memory(Space.UB, 184 * KIB, 32),  # Of 192 KiB: PTO-ISA uses the top 8 KiB as hidden scratch.
    Memory(Space.L1, 512 * KIB, 32),
    Memory(Space.L0A, 64 * KIB, 512),
    Memory(Space.L0B, 64 * KIB, 512),
    Memory(Space.L0C, 128 * KIB, 64),
    Memory(Space.BIAS, 1 * KIB, 64),
)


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


@frozen
class Target:
    name: str
    cube_cores: int
    clock_mhz: int
    l2_bytes: int
    memories: tuple[Memory, ...] = _A2_MEMORIES
    rates: Rates = Rates()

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
