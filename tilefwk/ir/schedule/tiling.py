"""How tiles are numbered. The compiler's own loops and the emitters' go through them in the same order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from tilefwk.symbolic import Expr, bounds, minimum, product


class Namer(Protocol):
    def __call__(self, stem: str, value: Expr, low: float = ..., /) -> Expr:
        """A variable for `value`, which is at least `low`."""


def unflatten(flat: Expr, counts: Sequence[Expr]) -> list[Expr]:
    """The indices of position `flat` in a row-major grid."""
    if 0 in counts:
        return [0] * len(counts)  # The loop over it never runs.
    indices = []
    for axis, count in reversed(list(enumerate(counts))):
        indices.append(0 if count == 1 else flat if product(counts[:axis]) == 1 else flat % count)
        flat = flat // count
    return indices[::-1]


def place_in_band(let: Namer, flat: Expr, row_tiles: Expr, col_tiles: Expr, band: int) -> list[Expr]:
    """The row and the column of a tile, if tiles go down `band` rows before they move across."""
    if bounds(row_tiles)[1] <= band or col_tiles == 1:
        return unflatten(flat, [col_tiles, row_tiles])[::-1]
    top = let("band", flat // (band * col_tiles) * band)
    height = let("band_rows", minimum(band, row_tiles - top), 1)
    within = let("in_band", flat - top * col_tiles)
    return [top + within % height, within // height]
