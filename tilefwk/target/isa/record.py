"""What the instruction table says about one instruction."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from tilefwk.dtypes import DataType
from tilefwk.frozen import frozen
from tilefwk.target.hardware import Layout, Pipe, Space
from tilefwk.target.isa.operands import Tile, Window

FUSED = "fused"  # The name of every vector function: see `functions`.


class Role(enum.Enum):
    """What an instruction does with an operand."""

    READ = "read"
    WRITE = "write"
    UPDATE = "update"  # Read, then written.
    SCRATCH = "scratch"  # Left holding junk, over its whole capacity.
    SCALAR = "scalar"


class Reach(enum.Enum):
    """How much of a tile or window an instruction touches."""

    VALID = "valid"
    FRACTALS = "fractals"  # The valid extents, rounded up to whole fractals.
    DEPTH = "depth"  # A cube operand: its valid m or n, and k rounded up to whole fractals.
    CAPACITY = "capacity"
    PACKED = "packed"  # Its valid rows, in whole strips that follow each other without a gap, as an image in L1 does.


class Grain(enum.Enum):
    """What the vendor's header rounds a tile's valid extents up to.

    What it reads beyond the reach has no effect on a valid result. What it writes there stays within the tile's
    capacity, which is allocated and synchronised as a whole.
    """

    ELEMENT = "element"
    BLOCK = "block"  # Each row, or each column of a DN or ZN tile, goes on to the end of a block.
    REPEAT = "repeat"  # Each row goes on to the end of a repeat. That may be past the tile, so this is for reads.
    FRACTAL = "fractal"  # Whole fractals.
    SQUARE = "square"  # Whole squares of fractals.
    TILE = "tile"  # The whole capacity.


@frozen
class Parameter:
    role: Role
    spaces: tuple[Space, ...] = ()  # Empty for a window or a scalar.
    reach: Reach = Reach.VALID
    layouts: tuple[Layout, ...] = (Layout.ND,)
    grain: Grain = Grain.ELEMENT
    # Parts written in a row do not overlap. If the last operand is a scalar, the part starts at that row of the tile.
    in_parts: bool = False
    # It is in another core's memory: the cube's, or that of the vector core which the mode or its position names.
    is_remote: bool = False
    # The position of the operand whose block scales it holds, and whose address gives its own.
    scales: int | None = None

    @property
    def spills(self) -> bool:
        """Whether it is written in whole blocks of UB or whole fractals of L1, so that the last ones end in junk."""
        return (
            self.role is Role.WRITE and {Grain.BLOCK: Space.UB, Grain.SQUARE: Space.L1}.get(self.grain) in self.spaces
        )

    def accepts(self, operand: object) -> bool:
        """Whether the operand is of this kind, space and layout."""
        if isinstance(operand, Tile):
            return operand.space in self.spaces and operand.layout in self.layouts
        if isinstance(operand, Window):
            return not self.spaces and self.role is not Role.SCALAR and operand.layout in self.layouts
        return self.role is Role.SCALAR

    def __str__(self) -> str:
        if self.role is Role.SCALAR:
            return "scalar"
        return f"{'/'.join(map(str, self.spaces)) or 'GM'} {'/'.join(layout.name for layout in self.layouts)}"


class Traversal(enum.Enum):
    """How the vendor's header covers a tile with hardware instructions. A strip is one repeat wide."""

    STRIDED = "strided"  # One for each row or one for each strip, whichever are fewer.
    FLAT = "flat"  # The same, but one in all if the rows have no gaps.
    PAIRED = "paired"  # As FLAT, but short rows take a repeat each, and unlike pitches make it ROWS_AND_TAIL.
    ROWS = "rows"  # One for each row.
    ROWS_AND_TAIL = "rows and tail"  # One for each row's whole repeats, and one down the ragged strip.
    ROWS_TWICE = "rows twice"  # One for each row's whole repeats, and another for the rest of it.
    REDUCING = "reducing"  # One for each strip, with a barrier between them.
    SCALAR = "scalar"  # Row by row, and the scalar unit waits for the result.
    REGISTERS = "registers"  # One hardware loop. It goes over rows as well, unless they are whole and have no gaps.
    REGISTER_ROWS = "register rows"  # The same, always over rows.
    TRANSPOSING = "transposing"  # One hardware loop, over the lines of the source's shorter side, by its capacity.
    LANES = "lanes"  # A vector function: over rows, 64 elements at a time whatever their dtype.


@frozen
class Cost:
    """A vector instruction takes `startup + per_repeat * repeats + per_row * rows` cycles.

    The timing model adds bank conflicts, and the loops, barriers and mask writes of its traversal.
    """

    per_repeat: float = 0
    startup: float = 0
    per_row: float = 0
    traversal: Traversal = Traversal.FLAT
    slowdown: Callable[..., float] | None = None  # Of a move to L0, from its scalars.
    # Of a vector function: the cycles of a row of so many registers, and whether the last may be partly masked.
    short_row: Callable[[int, bool], float] | None = None


# A rule gets the operands and says what is wrong with them, if anything. The verifier applies `rules`; the simulator
# applies `limits` to operands whose expressions it has replaced by their values.
Rule: TypeAlias = Callable[[Sequence[Any]], str | None]


@frozen
class Record:
    """The verifier, the synchroniser, the simulator and the code generator know an instruction only by this."""

    name: str
    pipe: Pipe
    parameters: tuple[Parameter, ...]
    dtypes: tuple[tuple[DataType, ...], ...]  # Each legal combination, over the tiles and windows other than scratch.
    # Takes, for each operand but scratch, a number or the operand's reach as a 2-D array, then the mode if there is
    # one; it writes its result into the first. A mask is uint8, eight columns to a byte, lowest bit first, and on a
    # device its bits past the last column are junk. The caller silences NumPy's floating-point warnings.
    meaning: Callable[..., object]
    cpp: str  # The PTO-ISA call: {0}, {1}, ... are the operands and {mode} is the mode's value in `modes`.
    modes: Mapping[str, str] | None = None
    views: Callable[[Sequence[Any]], Sequence[Any]] | None = None  # The same bytes, as `cpp` needs to see them.
    in_place: tuple[int, ...] = ()  # The operands that may be exactly the destination.
    moves_only: bool = False  # It copies elements without looking at them.
    takes_valid: bool = False  # `meaning` also takes the destination's valid extents, last.
    indices: bool = False  # Its scalars are positions or bits, not elements.
    scalar_dtype: DataType | None = None  # Of its scalars, if not that of the operand before each.
    scratch: Callable[[Sequence[Any]], tuple[DataType, tuple[int, int]]] | None = None  # The least that will do.
    rules: tuple[Rule, ...] = ()
    limits: tuple[Rule, ...] = ()
    cost: Cost = Cost()
    packing: int = 1  # How many of the numbers that it multiplies are in each element of its operands.

    @property
    def usage(self) -> str:
        """The operands that it takes, for messages."""
        return f"({', '.join(map(str, self.parameters))})"
