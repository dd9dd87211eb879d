"""Join elementwise instructions into vector functions, on a chip whose vector unit has registers.

    convert a, x                 fused y, s, x, mode="t0 = exp(x2); x0 = t0; x1 = row_sum(t0)"
    exp a, a             =>
    row_sum s, a                 with no tile for a, if nothing else reads it
    convert y, a

Each instruction is a loop that loads and stores every register, and takes 55 cycles to start. A function pays once.

The scalar unit skips a mask on the tiles that it keeps whole, and fills a running total only on a loop's first trip. So
that such a branch does not cut a function in three, the instructions on either side of it are first copied into both
of its ways.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from tilefwk.dtypes import bfloat16, float16, float32
from tilefwk.ir.tile import (
    Assign,
    Body,
    If,
    Instruction,
    Kernel,
    Layout,
    Operand,
    Statement,
    Tile,
    bodies_of,
    map_bodies,
    map_parts,
    walk,
)
from tilefwk.ir.tile.expressions import variable_reader
from tilefwk.ir.tile.instructions import effects_of, record_for
from tilefwk.numerics import Rounding
from tilefwk.passes.emit.dense import is_dense, joined
from tilefwk.passes.emit.fills import with_fills_sunk
from tilefwk.passes.memo import once_per_node
from tilefwk.symbolic import Symbol
from tilefwk.target import Architecture, Space, Target
from tilefwk.target.isa import functions
from tilefwk.target.isa.functions import LaneStep
from tilefwk.target.isa.record import FUSED, Role

_MOST_STEPS = 24  # A core has 32 registers, and each total of a row takes four.
_MOST_BRANCHES = 2  # That share a function. Each doubles its copies.
_SKIPPED = ("select_plane", "fill")
_PLAIN = (*functions.UNARY, *functions.BINARY, *functions.WITH_SCALAR, *functions.REDUCING, "select_plane")
_SPREAD = {
    f"{prefix}_expand_{name}": (name, shape)
    for prefix, shape in (("row", "column"), ("col", "row"))
    for name in functions.BINARY
}

_Value: TypeAlias = Operand | str  # An operand as it is before the function, or the name of a step's result.
_Computed: TypeAlias = tuple[str, tuple[_Value, ...]]
_Reader: TypeAlias = Callable[[Statement], frozenset[Symbol]]


@once_per_node
def fuse_in_registers(kernel: Kernel, target: Target) -> Kernel:
    reads = variable_reader(kernel.slots)
    branched = map_parts(kernel, lambda body: _around_branches(reads, with_fills_sunk(body, reads)))
    return map_parts(branched, lambda body: _Fuser(kernel, target.arch, body).block(body))


def _skipped(statement: Statement) -> Tile | None:
    """The tile that a branch may mask or fill."""
    inner = walk((statement,)) if isinstance(statement, If) and _is_among_steps(statement) else ()
    return next((_whole(each) for each in inner if isinstance(each, Instruction) and each.name in _SKIPPED), None)


def _is_among_steps(branch: If) -> bool:
    """Whether some way through it is only steps of functions. A branch around a whole stage is not."""

    def is_plain(body: Body) -> bool:
        return all(_is_among_steps(x) if isinstance(x, If) else isinstance(x, Instruction) and _whole(x) for x in body)

    return any(body and is_plain(body) for body in (branch.then, branch.otherwise))


def _closed_up(reads: _Reader, body: Body) -> Body:
    """With such a branch after the assignments that follow it, and as one with the next if that has its condition."""
    done = list[Statement]()
    for each in body:
        last = done[-1] if done and _skipped(done[-1]) else None
        if not isinstance(last, If) or not all(isinstance(x, If | Instruction) for x in walk((last,))):
            done.append(each)
        elif isinstance(each, Assign) and not any(each.variable in reads(x) for x in walk((last,))):
            done.insert(-1, each)
        elif isinstance(each, If) and _skipped(each) and each.condition == last.condition:
            done[-1] = replace(last, then=last.then + each.then, otherwise=last.otherwise + each.otherwise)
        else:
            done.append(each)
    return tuple(done)


def _around_branches(reads: _Reader, body: Body) -> Body:
    body, again = _closed_up(reads, body), partial(_around_branches, reads)
    at, tile = next(((at, tile) for at, each in enumerate(body) if (tile := _skipped(each))), (len(body), None))
    if tile is None:
        return tuple(map_bodies(each, again) for each in body)

    def is_step(statement: Statement) -> bool:
        own = _whole(statement) if isinstance(statement, Instruction) else _skipped(statement)
        return own is not None and own.valid == tile.valid

    first, end, branches = at, at + 1, 1
    while first and is_step(body[first - 1]):
        first -= 1
    while (
        end < len(body) and is_step(body[end]) and (branches := branches + isinstance(body[end], If)) <= _MOST_BRANCHES
    ):
        end += 1
    joined_in = map_bodies(body[at], lambda way: again((*body[first:at], *way, *body[at + 1 : end])))
    return *again(body[:first]), joined_in, *again(body[end:])


def _tiles(statement: Statement) -> Iterator[Tile]:
    instructions = (each for each in walk((statement,)) if isinstance(each, Instruction))
    return (operand for each in instructions for operand in each.operands if isinstance(operand, Tile))


def _whole(instruction: Instruction) -> Tile | None:
    """The tile whose extents it covers, if it can be a step."""
    name, tiles = instruction.name, list(_tiles(instruction))
    dtypes = {tile.dtype for tile in tiles}
    if name == "convert":
        can = instruction.mode == Rounding.RINT.value and dtypes in ({float32, float16}, {float32, bfloat16})
    elif name == "to_fractals":
        can = dtypes in ({float16}, {bfloat16}) and functions.has_short_rows(tiles)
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
            if function and rest and (direct := self._without_move(function, rest[0])):
                done[-1], rest = direct, rest[1:]
        return tuple(done)

    def _without_move(self, function: Instruction, move: Statement) -> Instruction | None:
        """With its rows' totals stored where `move` takes them as one row, if nothing else reads them."""
        if not isinstance(move, Instruction) or move.name != "move":
            return None
        (result, source), tiles = _tiles(move), list(_tiles(function))
        totals = next((each for each in tiles if each.slot == source.slot), None)
        is_private = self.uses[source.slot] == 2 and source.slot not in self.pinned
        if not (totals and is_private) or result.space is not Space.UB or result.slot in {each.slot for each in tiles}:
            return None
        as_row = replace(totals, capacity=totals.capacity[::-1], valid=totals.valid[::-1], layout=Layout.ND)
        if totals.layout is not Layout.DN or source != as_row or result.capacity != source.capacity:
            return None
        placed = replace(totals, slot=result.slot, offset=result.offset)
        return replace(function, operands=tuple(placed if each is totals else each for each in function.operands))

    def _gathered(self, statements: Sequence[Statement]) -> tuple[list[Instruction], list[Statement]]:
        """Those that can join the first, and the others. One may pass any instructions that it does not depend on."""
        first, *others = statements
        if not isinstance(first, Instruction) or first.name == "to_fractals" or not (whole := _whole(first)):
            return [], others
        group, passed = [first], list[Instruction]()
        for at, each in enumerate(others):
            if not isinstance(each, Instruction) or len(group) == _MOST_STEPS or len(passed) == _MOST_STEPS:
                return group, [*passed, *others[at:]]
            is_alike = (
                (own := _whole(each)) and own.valid == whole.valid and all(self._lanewise(x, each) for x in group)
            )
            if each.name == "to_fractals":  # Alone, it moves twice as much at a time.
                is_alike = is_alike and any(x.operands[0] == each.operands[1] for x in group)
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
            if isinstance(statement, If):
                return all(any(overwrites(x, tile) for x in users(way, tile)[:1]) for way in bodies_of(statement))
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
    steps: list[_Computed] = []
    held: dict[Operand, _Value] = {}  # What each tile has been given, and before any rounding to its dtype.

    def step(name: str, *arguments: _Value) -> str:
        if name in ("add", "mul"):  # With a tile that was just filled, the unit can take the scalar itself.
            for filled, other in (arguments, arguments[::-1]):
                if isinstance(filled, str) and steps[int(filled[1:])][0] == "fill":
                    return step(f"{name}s", other, *steps[int(filled[1:])][1])
        if (name, arguments) not in steps or name in functions.SCALARS:  # 0.0 equals -0.0.
            steps.append((name, arguments))
        return f"t{len(steps) - 1 - steps[::-1].index((name, arguments))}"

    def value(operand: Operand) -> _Value:
        if not isinstance(operand, Tile) or operand not in held:
            return operand
        return held[operand] if operand.dtype is float32 else step(operand.dtype.name, held[operand])

    stored_by: dict[Operand, str] = {}
    for each in group:
        name, (result, *sources) = each.name, each.operands
        if name in _SPREAD:
            held[result] = step(_SPREAD[name][0], value(sources[0]), step(_SPREAD[name][1], sources[1]))
        elif name == "axpy":
            held[result] = step("add", value(result), step("muls", value(sources[0]), sources[1]))
        elif name == "select_plane":
            held[result] = step(functions.HALF_PLANE, *map(value, sources))
        elif name == "to_fractals":
            held[result], stored_by[result] = held[sources[0]], functions.FRACTALS
        elif name in ("convert", "move", *functions.REDUCING):
            held[result], stored_by[result] = value(sources[0]), name if name in functions.REDUCING else ""
        else:
            held[result] = step(name, *map(value, sources))
    stores = [(tile, "" if tile.layout is Layout.ND else stored_by[tile], held[tile]) for tile in results]
    return _spelled(_fewest(steps, [each for *_, each in stores]), stores, group[0]) if stores else None


def _fewest(steps: Sequence[_Computed], stored: Sequence[_Value]) -> dict[str, _Computed]:
    """By their names, without those that nothing reads, and with a difference inside the only `exp` that reads it."""
    named, readers = {f"t{at}": each for at, each in enumerate(steps)}, Counter(stored)
    for result in reversed([*named]):
        if readers[result]:
            readers.update(named[result][1])
        else:
            del named[result]
    for result, (name, (source, *_)) in [*named.items()]:
        if name == "exp" and isinstance(source, str) and named[source][0] == "sub" and readers[source] == 1:
            named[result] = functions.EXP_OF_SUB, named.pop(source)[1]
    return named


def _spelled(
    steps: Mapping[str, _Computed], stores: Sequence[tuple[Tile, str, _Value]], first: Instruction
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
        LaneStep(result, name, tuple(named(each, name == "row") for each in arguments))
        for result, (name, arguments) in steps.items()
    ]
    spelled += [LaneStep(named(tile), name, (named(value),)) for tile, name, value in stores]
    tiles = [each for each in operands if isinstance(each, Tile)]
    whole = next((each for at, each in enumerate(operands) if _is_whole(each) and at not in as_rows), None)
    if not isinstance(whole, Tile):
        return None
    counts_rows = any(name == functions.HALF_PLANE for name, _ in steps.values())
    if not as_rows and not counts_rows and all(map(is_dense, tiles)):
        operands = [joined(each) if isinstance(each, Tile) else each for each in operands]
    elif whole.capacity[0] > 1 and whole.capacity[1] < functions.LANES:
        return None
    if any(tile.layout is Layout.NZ for tile in tiles) and not functions.has_short_rows(operands):
        return None
    return replace(first, name=FUSED, operands=tuple(operands), mode="; ".join(map(str, spelled)))


def _is_whole(operand: Operand) -> bool:
    return isinstance(operand, Tile) and operand.layout is Layout.ND
