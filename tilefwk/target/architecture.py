"""Everything that differs between generations of the chip. The passes and the simulator ask, and assume nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import field
from functools import cached_property
from typing import TYPE_CHECKING

from tilefwk.dtypes import DataType
from tilefwk.frozen import frozen
from tilefwk.target.hardware import Core, Layout, Memory, Pipe

if TYPE_CHECKING:
    from tilefwk.target.isa.table import InstructionTable


@frozen
class Img2colLimits:
    """The most that each of its fields holds."""

    stride: int
    field: int  # A filter's side, a dilation or a padding.
    column: int  # Of the patches.


@frozen
class Architecture:
    name: str
    build_instructions: Callable[[], InstructionTable] = field(repr=False)  # Called on first use, to keep import quick.
    narrow_dtypes: tuple[DataType, ...]  # Those under 32 bits that are computed as they are, where an instruction can.

    # Memory
    memories: tuple[Memory, ...]
    # Bytes after which UB's bank groups repeat, if two sources can be kept out of each other's.
    bank_period: int | None
    left_layout: Layout  # Of a matmul's operands, in L0A and L0B.
    right_layout: Layout
    max_dma_rows: int
    max_matrix_stride: int  # In elements, of a GM matrix that is turned into fractals on its way to L1.
    max_strip_gap: int  # In blocks, between the strips of fractals that one load takes from an NZ matrix.
    img2col: Img2colLimits

    # Flags
    flag_pairs: Mapping[Core, frozenset[frozenset[Pipe]]]  # The pipes that a flag can join, in either direction.
    flag_ids: int
    cross_flag_ids: int
    max_pending_cross_flags: int

    # Barriers. A pipe starts its instructions in order but may overlap them, with two exceptions.
    in_order_pipes: frozenset[Pipe]
    in_order_fractals: int  # A matmul with this many in its result writes the first before the next one reads it.

    device_names: str  # A regular expression for the start of what the driver calls its chips.
    # What tells bisheng, and the vendor's headers, to build VECTOR, CUBE or MIXED kernels for this generation.
    compiler_flags: Mapping[str, tuple[str, ...]]

    can_bypass_l2: bool = True  # Whether PTO-ISA's transfers can.
    has_registers: bool = False  # Whether its vector unit runs vector functions: see `isa.functions`.
    # Whether the cores of a block have flags of their own. Then no flag has an address, and a wait names a pipe.
    has_intra_flags: bool = False

    @cached_property
    def instructions(self) -> InstructionTable:
        return self.build_instructions()

    def pipes(self, core: Core) -> list[Pipe]:
        """Those of one kind of core, the scalar unit first."""
        return [pipe for pipe in Pipe if pipe is Pipe.S or any(pipe in pair for pair in self.flag_pairs[core])]
