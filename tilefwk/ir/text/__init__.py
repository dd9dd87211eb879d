"""The text form of both IRs, which docs/reference/ir.md describes. It is stored, so old versions must always open."""

from __future__ import annotations

from collections.abc import Mapping

from tilefwk.dtypes import Array
from tilefwk.ir.graph import Graph
from tilefwk.ir.text.printer import print_graph, print_tiles
from tilefwk.ir.text.syntax import UNNAMED
from tilefwk.ir.tile import TileProgram

__all__ = ["parse_text", "print_graph", "print_tiles"]


def parse_text(
    text: str, *, filename: str = UNNAMED, constants: Mapping[str, Array] | None = None
) -> Graph | TileProgram:
    """The verified program that `text` holds. Whatever is wrong with it is a ParseError at its line in the text.

    `constants` supplies by name, in their stored shapes, the constants that were printed with `data=False`. A statement
    with no location of its own gets its line in `filename`.
    """
    from tilefwk.ir.text.reader import read_program  # It imports lark, which is slow to load.

    return read_program(text, filename, constants or {})
