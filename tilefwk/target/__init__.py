"""The hardware, as data: a Target for each chip, and an Architecture for each generation."""

from tilefwk.target.architecture import Architecture
from tilefwk.target.chips import ARCHITECTURES, TARGETS, Rates, Target, get_target
from tilefwk.target.hardware import (
    BLOCK_BYTES,
    FRACTAL_ROWS,
    KIB,
    L2_LINE_BYTES,
    MIB,
    REPEAT_BYTES,
    VECTORS_PER_CUBE,
    Core,
    Layout,
    Memory,
    Pipe,
    Space,
    block_elements,
    square_fractal,
)

__all__ = [
    "ARCHITECTURES",
    "BLOCK_BYTES",
    "FRACTAL_ROWS",
    "KIB",
    "L2_LINE_BYTES",
    "MIB",
    "REPEAT_BYTES",
    "TARGETS",
    "VECTORS_PER_CUBE",
    "Architecture",
    "Core",
    "Layout",
    "Memory",
    "Pipe",
    "Rates",
    "Space",
    "Target",
    "block_elements",
    "get_target",
    "square_fractal",
]
