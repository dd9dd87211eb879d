"""The architecture of the 950, which the vendor's headers call A5. It is stated as what differs from A2."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from tilefwk.dtypes import bfloat16, float16, int8, int16, uint8
from tilefwk.target.a2 import A2
from tilefwk.target.hardware import KIB, Core, Layout, Memory, Pipe, Space

if TYPE_CHECKING:
    from tilefwk.target.isa.table import InstructionTable


def _instructions() -> InstructionTable:
    from tilefwk.target.a5 import channels, cube, functions, microscaling, vector
    from tilefwk.target.isa.table import InstructionTable

    records = *cube.RECORDS, *microscaling.RECORDS, *vector.RECORDS, *channels.RECORDS, *functions.RECORDS
    return InstructionTable(records, functions.record_of)


A5 = replace(
    A2,
    name="A5",
    build_instructions=_instructions,
    narrow_dtypes=(float16, bfloat16, int8, uint8, int16),
    memories=(
        Memory(Space.UB, 248 * KIB, 32),  # Of 256 KiB.
        Memory(Space.L1, 512 * KIB, 32),
        Memory(Space.L0A, 64 * KIB, 512),
        Memory(Space.L0B, 64 * KIB, 512),
        Memory(Space.L0C, 256 * KIB, 64),
        Memory(Space.BIAS, 4 * KIB, 64),
        Memory(Space.L0A_MX, 4 * KIB, 64),  # So an operand that has scales starts at a multiple of 1 KiB.
        Memory(Space.L0B_MX, 4 * KIB, 64),
    ),
    bank_period=None,
    left_layout=Layout.NZ,
    # A cube core has no way from L1 to GM, so it has no MTE3.
    flag_pairs={
        Core.VECTOR: A2.flag_pairs[Core.VECTOR],
        Core.CUBE: frozenset(pair for pair in A2.flag_pairs[Core.CUBE] if Pipe.MTE3 not in pair),
    },
    cross_flag_ids=16,  # Those within a block have ids of their own.
    in_order_pipes=A2.in_order_pipes | {Pipe.V},
    can_bypass_l2=False,
    has_registers=True,
    has_intra_flags=True,
    device_names="Ascend950",
    compiler_flags={
        kind: ("-DREGISTER_BASE", f"--cce-aicore-arch=dav-c310{suffix}")
        for kind, suffix in (("VECTOR", "-vec"), ("CUBE", "-cube"), ("MIXED", ""))
    },
)
