"""Join elementwise instructions into vector functions, on a chip whose vector unit has registers.

    convert a, x                 fused y, s, x, mode="t0 = exp(x2); x0 = t0; x1 = row_sum(t0)"
    exp a, a             =>
    row_sum s, a                 with no tile for a, if nothing else reads it
    convert y, a

Each instruction is a loop that loads and stores every register, and takes 55 cycles to start. A function pays once.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from tilefwk.dtypes import bfloat16, float16, float32
from tilefwk.ir.tile import Body, Instruction, Kernel, Layout, Operand, Statement, Tile, map_bodies, map_parts, walk
from tilefwk.ir.tile.instructions import effects_of, record_for
from tilefwk.numerics import Rounding
from tilefwk.passes.emit.dense import is_dense, joined
from tilefwk.passes.memo import once_per_node
from tilefwk.target import REPEAT_BYTES, Architecture, Space, Target
from tilefwk.target.isa import functions
from tilefwk.target.isa.functions import LaneStep
from tilefwk.target.isa.record import FUSED, Role

_LANES = REPEAT_BYTES // float32.itemsize
_MOST_STEPS = 24  # A core has 32 registers, and each total of a row takes four.
_PLAIN = (*functions.UNARY, *functions.BINARY, *functions.WITH_SCALAR, *functions.REDUCING)
_SPREAD = {
    f"{prefix}_expand_{name}": (name, shape)
    for prefix, shape in (("row", "column"), ("col", "row"))
    for name in functions.BINARY
}

_Value: TypeAlias = Operand | str  # An operand as it is before the function, or the name of a step's result.


@once_per_node
def fuse_in_registers(kernel: Kernel, target: Target) -> Kernel:
    return map_parts(kernel, lambda body: _Fuser(kernel, target.arch, body).block(body))


def _tiles(statement: Statement) -> Iterator[Tile]:
    instructions = (each for each in walk((statement,)) if isinstance(each, Instruction))
    return (operand for each in instructions for operand in each.operands if isinstance(operand, Tile))


def _whole(instruction: Instruction) -> Tile | None:
    """The tile whose extents it covers, if it can be a step."""
    name, tiles = instruction.name, list(_tiles(instruction))
    dtypes = {tile.dtype for tile in tiles}
    if name == "convert":
        can = instruction.mode == Rounding.RINT.value and dtypes in ({float32, float16}, {float32, bfloat16})
    else:
        can = dtypes == {float32} and (name in (*_PLAIN, "axpy", "move") or name in _SPREAD)
    return tiles[name in functions.REDUCING] if can and all(tile.space is Space.UB for tile in tiles) else None


class _Fuser:
    def __init__(self, kernel: Kernel, arch: Architecture, body: Body) -> None:
        self.arch, self.pinned = arch, {slot.name for slot in kernel.slots if slot.pinned or slot.addresses}
        self.uses = Counter(tile.slot for statement in body for tile in _tiles(statement))

    def block(self, body: Body) -> Body:
        own = Counter(tile.slot for statement in body for tile in _tiles(statement))
        local = {slot for slot, count in own.items() if count == self.uses[slot]} - self.pinned
        done, rest = list[Statement](), [map_bodies(statement, self.block) for statement in body]
        while rest:
            group, later = self._gathered(rest)
            gains = len(group) > 1 or any(each.name in functions.REDUCING for each in group)  # It has more totals.
            function = gains and _function(group, self._needed(group, done, later, local))
            done.append(function or rest[0])
            rest = later if function else rest[1:]
        return tuple(done)

    def _gathered(self, statements: Sequence[Statement]) -> tuple[list[Instruction], list[Statement]]:
        """Those that can join the first, and the others. One may pass any instructions that it does not depend on."""
        first, *others = statements
        if not isinstance(first, Instruction) or not (whole := _whole(first)):
            return [], others
        group, passed = [first], list[Instruction]()
        for at, each in enumerate(others):
            if not isinstance(each, Instruction) or len(group) == _MOST_STEPS or len(passed) == _MOST_STEPS:
                return group, [*passed, *others[at:]]
            is_alike = (
                (own := _whole(each)) and own.valid == whole.valid and all(self._lanewise(x, each) for x in group)
            )
            (group if is_alike and not any(self._depends(each, other) for other in passed) else passed).append(each)
        return group, [*passed]

    def _depends(self, a: Instruction, b: Instruction) -> bool:
        ours, theirs = effects_of(a, self.arch), effects_of(b, self.arch)
        return any(x.slot == y.slot and (x.writes or y.writes) for x in ours for y in theirs)

    def _lanewise(self, a: Instruction, b: Instruction) -> bool:
        """Whether what one writes and the other touches is the same whole tile, so that each lane keeps to itself."""
        for writer, other in ((a, b), (b, a)):
            written = next(_tiles(writer))
            for at, tile in enumerate(_tiles(other)):
                is_spread = tile.layout is Layout.DN or (at == 2 and other.name in _SPREAD)
                if tile.slot == written.slot and (tile != written or is_spread):
                    return False
        return True

    def _needed(
        self, group: list[Instruction], before: list[Statement], after: list[Statement], local: set[str]
    ) -> list[Tile]:
        """The tiles that the group writes, but for those that only it reads, on this trip or any later one."""

        def overwrites(statement: Statement, tile: Tile) -> bool:
            if not isinstance(statement, Instruction):
                return False
            roles = zip(statement.operands, record_for(statement, self.arch).parameters, strict=True)
            on_slot = [(x, p.role) for x, p in roles if isinstance(x, Tile) and x.slot == tile.slot]
            return on_slot == [(tile, Role.WRITE)]

        def users(statements: Sequence[Statement], tile: Tile) -> list[Statement]:
            return [each for each in statements if any(other.slot == tile.slot for other in _tiles(each))]

        def is_dead(tile: Tile) -> bool:
            if later := users(after, tile):
                return overwrites(later[0], tile) and all(
                    isinstance(x, Instruction) for x in after[: after.index(later[0])]
                )
            earlier = users([*before, *group], tile)
            is_alone = all(other == tile for each in earlier for other in _tiles(each) if other.slot == tile.slot)
            return tile.slot in local and is_alone and overwrites(earlier[0], tile)

        return [tile for tile in dict.fromkeys(next(_tiles(each)) for each in group) if not is_dead(tile)]


def _function(group: Sequence[Instruction], results: Sequence[Tile]) -> Instruction | None:
    """None if its rows would leave most lanes idle, where the instructions alone might take them as one."""
    steps: list[tuple[str, tuple[_Value, ...]]] = []
    held: dict[Operand, _Value] = {}  # What each tile has been given, and before any rounding to its dtype.

    def step(name: str, *arguments: _Value) -> str:
        if (name, arguments) not in steps or name in functions.WITH_SCALAR:  # 0.0 equals -0.0.
            steps.append((name, arguments))
        return f"t{len(steps) - 1 - steps[::-1].index((name, arguments))}"

    def value(operand: Operand) -> _Value:
        if not isinstance(operand, Tile) or operand not in held:
            return operand
        return held[operand] if operand.dtype is float32 else step(operand.dtype.name, held[operand])

    reduced: dict[Operand, str] = {}
    for each in group:
        name, (result, *sources) = each.name, each.operands
        if name in _SPREAD:
            held[result] = step(_SPREAD[name][0], value(sources[0]), step(_SPREAD[name][1], sources[1]))
        elif name == "axpy":
            held[result] = step("add", value(result), step("muls", value(sources[0]), sources[1]))
        elif name in ("convert", "move", *functions.REDUCING):
            held[result], reduced[result] = value(sources[0]), name if name in functions.REDUCING else ""
        else:
            held[result] = step(name, *map(value, sources))
    stores = [(tile, reduced[tile] if tile.layout is Layout.DN else "", held[tile]) for tile in results]
    return _spelled(steps, stores, group[0]) if stores else None


def _spelled(
    steps: Sequence[tuple[str, tuple[_Value, ...]]], stores: Sequence[tuple[Tile, str, _Value]], first: Instruction
) -> Instruction | None:
    operands: list[Operand] = [tile for tile, _, _ in stores]
    as_rows: dict[int, Operand] = {}

    def named(value: _Value, is_row: bool = False) -> str:
        """A scalar gets a place of its own each time. So does a tile that is also used as a row."""
        if isinstance(value, str):
            return value
        places = (at for at, each in enumerate(operands) if (at in as_rows) == is_row and each == value)
        if (at := next(places, None) if isinstance(value, Tile) else None) is None:
            operands.append(value)
            at = len(operands) - 1
            as_rows.update({at: value} if is_row else {})
        return f"x{at}"

    spelled = [
        LaneStep(f"t{at}", name, tuple(named(each, name == "row") for each in arguments))
        for at, (name, arguments) in enumerate(steps)
    ]
    spelled += [LaneStep(named(tile), name, (named(value),)) for tile, name, value in stores]
    tiles = [each for each in operands if isinstance(each, Tile)]
    whole = next((each for at, each in enumerate(operands) if _is_whole(each) and at not in as_rows), None)
    if not isinstance(whole, Tile):
        return None
    if not as_rows and all(map(is_dense, tiles)):
        operands = [joined(each) if isinstance(each, Tile) else each for each in operands]
    elif whole.capacity[0] > 1 and whole.capacity[1] < _LANES:
        return None
    return replace(first, name=FUSED, operands=tuple(operands), mode="; ".join(map(str, spelled)))


def _is_whole(operand: Operand) -> bool:
    return isinstance(operand, Tile) and operand.layout is Layout.ND
