"""What a vector instruction costs, as the hardware instructions that the vendor's header issues for it.

One hardware instruction repeats along a row, or down a strip that is one repeat wide. A tile with gaps takes several,
from a loop on the scalar unit. These are the header's paths for valid extents that are set at run time, as ours are.
"""

from __future__ import annotations

from itertools import combinations
from typing import NamedTuple

from tilefwk.dtypes import float32
from tilefwk.ir.tile import Instruction, Layout, Tile
from tilefwk.sim.geometry import Placement
from tilefwk.sim.steps import Step
from tilefwk.target import BLOCK_BYTES, REPEAT_BYTES, Rates
from tilefwk.target.isa.functions import LANES, short_row_registers
from tilefwk.target.isa.record import Role, Traversal

_MAX_REPEATS = 255  # Also the most blocks from one repeat to the next.
_IN_REGISTERS = Traversal.REGISTERS, Traversal.REGISTER_ROWS, Traversal.TRANSPOSING, Traversal.LANES
_REGISTER_IN_A_ROW = 1.87  # The least cycles, where a loop over rows works out each address.
_SHORT_INDICES = 1 << 16  # A tile of narrow elements that has more is transposed in squares.

# UB has 16 groups of banks, a block wide each. Every 64 KiB of addresses uses another bank of each group.
_GROUPS_BYTES = 16 * BLOCK_BYTES
_BANK_SET_BYTES = 1 << 16


class Expansion(NamedTuple):
    instructions: int
    repeats: int  # Of them all.
    rows: int  # How often the record's cost for a row is paid.
    barriers: int
    is_masked: bool  # Rows end inside a repeat, so the mask is written before and after.


def matrices(step: Step) -> list[Placement]:
    tiles = [tile for tile in step.tiles if tile.role is not Role.SCRATCH]
    return [tile.placement for tile in (tiles[:1] if step.indices else tiles)]


def expand(step: Step) -> Expansion:
    assert step.record
    traversal, operands = step.record.cost.traversal, matrices(step)
    if traversal is Traversal.LANES:
        rows, cols = max(matrix.shape for matrix in operands if not matrix.transposed)
        return Expansion(1, rows * -(-cols * float32.itemsize // REPEAT_BYTES), rows, 0, False)
    if traversal is Traversal.TRANSPOSING:
        return _transposing(step)
    widest = max(operands, key=lambda matrix: (not matrix.transposed, matrix.nbytes))
    rows, length = widest.rows, widest.cols * widest.dtype.itemsize
    whole, rest = divmod(length, REPEAT_BYTES)
    strips, bands = whole + bool(rest), -(-rows // _MAX_REPEATS)
    pitches = {matrix.pitch for matrix in operands if matrix.shape == widest.shape}
    can_stride = max(pitches) <= _MAX_REPEATS * BLOCK_BYTES
    by_rows = Expansion(rows, rows * strips, rows, 0, bool(rest))

    match traversal:
        case Traversal.REGISTERS if (
            all(each.pitch == each.cols * each.dtype.itemsize for each in operands) or rows == 1
        ):
            return Expansion(1, -(-widest.nbytes // REPEAT_BYTES), 0, 0, False)
        case Traversal.REGISTERS | Traversal.REGISTER_ROWS:
            return by_rows._replace(instructions=1, is_masked=False)
        case Traversal.FLAT | Traversal.PAIRED if pitches == {length} or rows == 1:
            if traversal is Traversal.PAIRED and length < REPEAT_BYTES and bands == 1:
                return by_rows._replace(instructions=1)
            return by_rows._replace(instructions=1, repeats=-(-widest.nbytes // REPEAT_BYTES))
        case Traversal.PAIRED if len(pitches) > 1:
            traversal = Traversal.ROWS_AND_TAIL
        case Traversal.FLAT | Traversal.PAIRED | Traversal.STRIDED if can_stride and (bands == 1 or not whole):
            return by_rows._replace(instructions=min(rows, strips * bands))
        case Traversal.REDUCING:
            return by_rows._replace(instructions=strips * (bands if can_stride else rows), barriers=strips - 1)
        case Traversal.ROWS_TWICE if whole and rest:
            return by_rows._replace(instructions=2 * rows, rows=2 * rows)
    if traversal is Traversal.ROWS_AND_TAIL:
        return by_rows._replace(instructions=rows * bool(whole) + (bands if can_stride else rows) * bool(rest))
    return by_rows


def _transposing(step: Step) -> Expansion:
    """The header scatters a wide source's rows, and gathers any other's columns. Bytes take lanes of 16 bits."""
    assert isinstance(step.statement, Instruction)
    tile, source = step.statement.operands[1], step.tiles[1].placement
    assert isinstance(tile, Tile)
    (rows, cols), size = tile.capacity, source.dtype.itemsize
    is_wide = rows < cols and (size == 4 or rows * cols <= _SHORT_INDICES)
    lines, length = source.shape if is_wide else source.shape[::-1]
    return Expansion(1, lines * -(-length * max(2, size) // REPEAT_BYTES), lines, 0, False)


def vector_cycles(step: Step, rates: Rates) -> float:
    assert step.record
    cost, issued = step.record.cost, expand(step)
    operands = step.statement.operands if isinstance(step.statement, Instruction) else ()
    if cost.short_row and (room := short_row_registers(operands)):
        is_ragged = max(matrix.cols for matrix in matrices(step) if not matrix.transposed) < room * LANES
        return cost.startup + issued.rows * cost.short_row(issued.repeats // issued.rows, is_ragged)
    if cost.traversal in _IN_REGISTERS:  # The fits include UB's conflicts.
        per_register = max(cost.per_repeat, _REGISTER_IN_A_ROW if issued.rows else 0)
        return cost.startup + per_register * issued.repeats + cost.per_row * issued.rows
    return (
        cost.startup
        + (cost.per_repeat + bank_stall(step)) * issued.repeats
        + cost.per_row * issued.rows
        + rates.barrier_cycles * issued.barriers
        + rates.mask_cycles * issued.is_masked
    )


def bank_stall(step: Step) -> float:
    """The cycles that each repeat loses to operands that meet in the banks of UB."""
    assert step.record
    result, *others = matrices(step)
    alike = result.cols, result.dtype.itemsize, Layout.ND, False
    sources = [m.start for m in others if (m.cols, m.dtype.itemsize, m.layout, m.transposed) == alike]
    sources += [result.start] * (step.tiles[0].role is Role.UPDATE)
    # A repeat covers half of the groups, so two reads miss each other only if they are exactly half of them apart.
    if any((a - b) % _GROUPS_BYTES != REPEAT_BYTES for a, b in combinations(sources, 2)):
        return min(step.record.cost.per_repeat, 2)
    # The hardware can delay a write by a whole repeat to dodge a read of its bank, but not by part of one.
    same_banks = (start for start in sources if start // _BANK_SET_BYTES == result.start // _BANK_SET_BYTES)
    return any((start - result.start) % REPEAT_BYTES for start in same_banks)
