"""The tiles of the stages that slide a window over an image."""

from typing import NamedTuple


class Effort(NamedTuple):
    """About what the busiest core spends."""

    cycles: float
    moved: float  # Bytes, through L2.
