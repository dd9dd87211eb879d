"""The architecture of the 910B and A3 chips, which the vendor's headers call A2/A3."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilefwk.dtypes import float16
from tilefwk.target.a2.limits import IMG2COL, MAX_DMA_ROWS, MAX_MATRIX_STRIDE, MAX_STRIP_GAP
from tilefwk.target.architecture import Architecture
from tilefwk.target.hardware import KIB, Core, Layout, Memory, Pipe, Space

if TYPE_CHECKING:
    from tilefwk.target.isa.table import InstructionTable


def _instructions() -> InstructionTable:
    from tilefwk.target.a2 import convolution, cube, sorting, transfer, vector
    from tilefwk.target.isa.table import InstructionTable

    return InstructionTable((*transfer.RECORDS, *cube.RECORDS, *convolution.RECORDS, *vector.RECORDS, *sorting.RECORDS))


def _pairs(*names: str) -> frozenset[frozenset[Pipe]]:
    return frozenset(frozenset(Pipe[pipe] for pipe in pair.split("-")) for pair in names)


A2 = Architecture(
    "A2",
    _instructions,
    narrow_dtypes=(float16,),
    memories=(
        Memory(Space.UB, 184 * KIB, 32),  # Of 192 KiB: PTO-ISA uses the top 8 KiB as hidden scratch.
        Memory(Space.L1, 512 * KIB, 32),
        Memory(Space.L0A, 64 * KIB, 512),
        Memory(Space.L0B, 64 * KIB, 512),
        Memory(Space.L0C, 128 * KIB, 64),
        Memory(Space.BIAS, 1 * KIB, 64),
    ),
    bank_period=512,
    left_layout=Layout.ZZ,
    right_layout=Layout.ZN,
    max_dma_rows=MAX_DMA_ROWS,
    max_matrix_stride=MAX_MATRIX_STRIDE,
    max_strip_gap=MAX_STRIP_GAP,
    img2col=IMG2COL,
    flag_pairs={
        Core.VECTOR: _pairs("S-V", "S-MTE2", "S-MTE3", "V-MTE2", "V-MTE3", "MTE2-MTE3"),
        Core.CUBE: _pairs(
            "M-MTE1", "M-MTE2", "M-FIX", "MTE1-MTE2", "MTE1-MTE3", "MTE1-FIX", "MTE2-MTE3", "FIX-MTE2", "FIX-MTE3"
        ),
    },
    flag_ids=6,  # The hardware has 8 per pipe pair, but Ascend C keeps the last two.
    cross_flag_ids=11,
    max_pending_cross_flags=15,
    in_order_pipes=frozenset([Pipe.S, Pipe.MTE1]),
    in_order_fractals=10,
    device_names=r"Ascend910(B\d|_93)",  # The plain "Ascend910B" is of the generation before.
    # MEMORY_BASE selects PTO-ISA's manual mode. The plain dav-c220 has a pass for each kind of core.
    compiler_flags={
        kind: ("-DMEMORY_BASE", f"--cce-aicore-arch=dav-c220{suffix}")
        for kind, suffix in (("VECTOR", "-vec"), ("CUBE", "-cube"), ("MIXED", ""))
    },
)
