"""What a stage may use of the chip."""

from __future__ import annotations

from tilefwk.frozen import frozen
from tilefwk.target import Target


@frozen
class Budget:
    target: Target
    in_block: bool  # Whether it shares a block, and its memories, with the other stages of a loop.
    is_mixed: bool  # Whether that block has a cube, and so two vector cores.
    matmuls: int  # How many share L1.
    copies: int  # Of each tile that passes from one pipe to another.
    ub_bytes: int
    l1_bytes: int  # What is left for operands that pass through.
    placed: frozenset[str] = frozenset()  # The matrices that are on chip already.
    long_rows: bool = False  # Whether other variants take the reduced rows that fit on chip.
    favours_reductions: bool = False  # Whether elementwise stages make do with modest tiles.
    has_residents: bool = True  # Whether temporaries may stay in UB, where each tile must start on a block.
