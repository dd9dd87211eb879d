"""Addresses: on chip for slots, and in the workspace for temporaries. Whatever is never live together shares bytes."""

from __future__ import annotations

from bisect import bisect, insort
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from tilefwk.errors import CapacityError
from tilefwk.ir.common import in_whole_lines
from tilefwk.ir.instructions import Role, record_for
from tilefwk.ir.tile import (
    Body,
    For,
    If,
    Instruction,
    Kernel,
    Launch,
    Print,
    Read,
    Slot,
    Statement,
    Temporary,
    Tile,
    TileProgram,
    walk,
)
from tilefwk.passes.effects import effects_of
from tilefwk.symbolic import Expr, align_up, bounds, evaluate, maximum, symbols_in
from tilefwk.target import Pipe, Space, Target

# UB's 16 bank groups repeat every 512 bytes. Two sources at the same place in that period halve an instruction's rate.
_BANK_PERIOD = 512
_TYPICAL_SIZE = 256  # Stands for a symbol when temporaries are ranked by size. Any value gives a correct layout.

_Lifetime = tuple[int, int]


class Overflow(CapacityError):
    """A kernel's slots do not fit in one of the on-chip buffers."""

    def __init__(self, space: Space, needed: int, available: int) -> None:
        super().__init__(f"these tiles need {needed} bytes of {space}, which has {available}")
        self.space, self.needed, self.available = space, needed, available


def _lifetimes(body: Body, touched: Callable[[Statement], Iterable[str]], lasting: bool) -> dict[str, _Lifetime]:
    """First and last positions. What a loop finds already live stays so to the loop's end.

    If `lasting`, what is first touched in a loop may also carry over from one trip to the next.
    """
    lifetimes: dict[str, _Lifetime] = {}
    clock = 0

    def visit(block: Body) -> set[str]:
        nonlocal clock
        seen = set()
        for statement in block:
            clock += 1
            start = clock
            if isinstance(statement, For):
                names = visit(statement.body)
                names_kept = [name for name in names if lasting or lifetimes[name][0] < start]
                lifetimes.update((name, (min(lifetimes[name][0], start), clock)) for name in names_kept)
            elif isinstance(statement, If):
                names = visit(statement.then) | visit(statement.otherwise)
            else:
                names = set(listed := list(touched(statement)))
                lifetimes.update((name, (lifetimes.get(name, (clock,))[0], clock)) for name in listed)
            seen |= names
        return seen

    visit(body)
    return lifetimes


def _overlap(a: _Lifetime, b: _Lifetime) -> bool:
    return a[0] <= b[1] and b[0] <= a[1]


def allocate_slots(kernel: Kernel, target: Target) -> Kernel:
    """Each ring gets a stretch of its own for each copy, and the other slots share one. Pinned slots keep theirs."""
    lifetimes: dict[str, _Lifetime] = {}
    for body in kernel.parts.values():
        lifetimes |= _lifetimes(body, _slots_of, lasting=False)
    groups: defaultdict[tuple[Space, object], list[Slot]] = defaultdict(list)
    for slot in kernel.slots:
        is_pinned = slot.phase == 0 and bool(slot.addresses)
        if slot.name in lifetimes:
            groups[slot.space, slot.name if is_pinned else slot.phase].append(slot)

    shifted = _shifted_slots(kernel)
    placed: dict[str, Slot] = {}
    ends: defaultdict[Space, int] = defaultdict(int)
    for (space, _), slots in groups.items():
        alignment = target.memory(space).alignment
        offsets = _pack(slots, lifetimes, alignment, shifted)
        period = _BANK_PERIOD if not shifted.keys().isdisjoint(offsets) else alignment
        base, size = (
            align_up(ends[space], period),
            align_up(max(offsets[slot.name] + slot.size for slot in slots), period),
        )
        copies = max(1, len(slots[0].addresses))
        for slot in slots:
            placed[slot.name] = replace(
                slot, addresses=tuple(base + k * size + offsets[slot.name] for k in range(copies))
            )
        ends[space] = base + copies * size
    for space, end in ends.items():
        if end > target.memory(space).size:
            raise Overflow(space, end, target.memory(space).size)
    return replace(kernel, slots=tuple(placed[slot.name] for slot in kernel.slots if slot.name in placed))


def _slots_of(statement: Statement) -> list[str]:
    return [effect.slot for effect in effects_of(statement)] if isinstance(statement, Instruction) else []


def _shifted_slots(kernel: Kernel) -> dict[str, bool]:
    """For the slots that are read side by side, whether each sits half a bank period along."""
    shifted: dict[str, bool] = {}
    for statement in walk(kernel.vector or ()):
        if isinstance(statement, Instruction) and (record := record_for(statement)).pipe is Pipe.V:
            sources = [
                operand.slot
                for parameter, operand in zip(record.parameters, statement.operands, strict=True)
                if isinstance(operand, Tile) and parameter.role is Role.READ and operand.nbytes >= _BANK_PERIOD
            ]
            if len(sources) >= 2 and sources[-2] != sources[-1]:
                a, b = sorted(sources[-2:], key=lambda name: name not in shifted)
                shifted.setdefault(b, not shifted.setdefault(a, False))
    return shifted


def _pack(
    slots: list[Slot], lifetimes: dict[str, _Lifetime], alignment: int, shifted: dict[str, bool]
) -> dict[str, int]:
    """First fit, in order of birth."""
    offsets: dict[str, int] = {}
    live: list[Slot] = []
    for slot in sorted(slots, key=lambda slot: (lifetimes[slot.name][0], -slot.size)):
        live = [other for other in live if _overlap(lifetimes[other.name], lifetimes[slot.name])]
        period = _BANK_PERIOD if slot.name in shifted else alignment
        offset = shift = _BANK_PERIOD // 2 if shifted.get(slot.name) else 0
        for other in sorted(live, key=lambda other: offsets[other.name]):
            if offset + slot.size <= offsets[other.name]:
                break
            offset = max(offset, align_up(offsets[other.name] + other.size - shift, period) + shift)
        offsets[slot.name] = offset
        live.append(slot)
    return offsets


def allocate_workspace(program: TileProgram) -> TileProgram:
    """Temporaries go into cells, and a cell is as large as its largest tenant turns out to be.

    Those of a fixed size and one lifetime, such as a launch's scratch, lie end to end as one tenant. Apart, each would
    set a floor under a cell of its own.
    """
    lifetimes = _lifetimes(program.host, _buffers_of, lasting=True)
    leaders: dict[object, str] = {}
    sizes: dict[str, Expr] = {}  # Of each tenant, by its first temporary.
    places: list[tuple[Temporary, str, Expr]] = []
    for each in program.temporaries:
        leader = leaders.setdefault(lifetimes[each.name] if isinstance(each.size, int) else each.name, each.name)
        places.append((each, leader, start := in_whole_lines(sizes.get(leader, 0))))
        sizes[leader] = start + each.size

    offsets: dict[str, Expr] = {}
    end: Expr = 0
    for tenants in _cells(sizes, lifetimes):
        offsets.update(dict.fromkeys(tenants, end))
        end = end + in_whole_lines(maximum(*{sizes[name]: None for name in tenants}))
    temporaries = tuple(replace(each, offset=offsets[leader] + start) for each, leader, start in places)
    return replace(program, workspace_size=end, temporaries=temporaries)


def _cells(sizes: dict[str, Expr], lifetimes: dict[str, _Lifetime]) -> list[list[str]]:
    """Largest first. Fixed sizes are grouped by themselves, so that they set a floor under few cells.

    Placed before the rest they share with the largest, but may be in its way, so both orders are tried.
    """
    typical = {name: _typical(size) for name, size in sizes.items()}
    ranked = sorted(sizes, key=lambda name: -typical[name])
    varying = [[name] for name in ranked if not isinstance(sizes[name], int)]
    fixed = _merged([[name] for name in ranked if isinstance(sizes[name], int)], lifetimes)
    layouts = _merged(fixed + varying, lifetimes), _merged(varying + fixed, lifetimes)
    return min(layouts, key=lambda cells: sum(max(typical[name] for name in cell) for cell in cells))


def _merged(groups: list[list[str]], lifetimes: dict[str, _Lifetime]) -> list[list[str]]:
    """Each group joins the first before it that it is never live with."""
    cells: list[tuple[list[str], list[_Lifetime]]] = []
    for group in groups:
        vacant = (cell for cell in cells if all(_is_vacant(cell[1], lifetimes[name]) for name in group))
        if (cell := next(vacant, None)) is None:
            cells.append(cell := ([], []))
        for name in group:
            cell[0].append(name)
            insort(cell[1], lifetimes[name])
    return [tenants for tenants, _ in cells]


def _is_vacant(taken: list[_Lifetime], lifetime: _Lifetime) -> bool:
    """`taken` are in order and apart, so only the two neighbours can overlap."""
    place = bisect(taken, lifetime)
    return not any(_overlap(lifetime, other) for other in taken[max(place - 1, 0) : place + 1])


def _buffers_of(statement: Statement) -> tuple[str, ...]:
    if isinstance(statement, Launch):
        return statement.buffers
    return (statement.buffer,) if isinstance(statement, Read | Print) else ()


def _typical(size: Expr) -> int:
    values = {
        symbol.name: int(min(max(_TYPICAL_SIZE, bounds(symbol)[0]), bounds(symbol)[1])) for symbol in symbols_in(size)
    }
    try:
        return evaluate(size, values)
    except ZeroDivisionError:
        return 0
