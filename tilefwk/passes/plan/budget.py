"""What a stage may use of the chip."""

from __future__ import annotations

from tilefwk.frozen import frozen
from tilefwk.target import Target


@frozen
class Budget:
    target: Target
    cores: int  # How many the stage can spread over.
    in_block: bool  # Whether it shares a block, and its memories, with the other stages of a loop.
    is_mixed: bool  # Whether that block has a cube, and so two vector cores.
    copies: int  # Of each tile that passes from one pipe to another.
    ub_bytes: int
    narrow: bool = False  # Whether to cap the width of a matmul's tiles.
