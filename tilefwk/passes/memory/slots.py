"""Addresses on chip for slots."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeAlias

from tilefwk.errors import CapacityError, UnsupportedError
from tilefwk.ir.tile import (
    Instruction,
    Kernel,
    Slot,
    Statement,
    Tile,
    walk,
)
from tilefwk.ir.tile.instructions import effects_of, record_for
from tilefwk.passes.memo import once_per_node
from tilefwk.passes.memory.lifetimes import Lifetime, lifetimes_in, overlap
from tilefwk.symbolic import align_up
from tilefwk.target import SCALE_ADDRESS_RATIO, Architecture, Pipe, Space, Target
from tilefwk.target.isa.record import Role

_Order: TypeAlias = Iterator[tuple[Slot, list[Slot]]]  # Each slot, with those before it that are live when it is.


class Overflow(CapacityError):
    """A kernel's slots do not fit in one of the on-chip buffers."""

    def __init__(self, space: Space, needed: int, available: int) -> None:
        super().__init__(f"these tiles need {needed} bytes of {space}, which has {available}")
        self.space, self.needed, self.available = space, needed, available


@once_per_node
def allocate_slots(kernel: Kernel, target: Target) -> Kernel:
    """Each ring gets a range of its own for each copy, and so does a pinned slot. The rest of a pipe share one."""
    try:
        return _allocated(kernel, target, _by_birth)
    except Overflow:
        if any(slot.ring and slot.ring.copies > 1 for slot in kernel.slots):
            raise  # Smaller tiles cost such a kernel little. One with single buffers has tiles that cannot shrink.
    return _allocated(kernel, target, _by_size)


def _allocated(kernel: Kernel, target: Target, order: Callable[..., _Order]) -> Kernel:
    arch, by_name, pipes = target.arch, {slot.name: slot for slot in kernel.slots}, dict[str, Pipe]()

    scaled = _scaled_slots(kernel, arch)

    def slots_of(statement: Statement) -> list[str]:
        effects = effects_of(statement, arch) if isinstance(statement, Instruction) else []
        pipes.update((effect.slot, effect.pipe) for effect in effects)
        return [scaled.get(effect.slot, effect.slot) for effect in effects]

    lifetimes: dict[str, Lifetime] = {}
    for body in kernel.parts.values():
        lifetimes |= lifetimes_in(body, slots_of, lambda name, depth: by_name[name].outlasts(depth))
    groups: defaultdict[tuple[Space, object], list[Slot]] = defaultdict(list)
    for slot in kernel.slots:
        if slot.name in lifetimes and not slot.addresses:
            groups[slot.space, slot.name if slot.pinned else slot.ring or pipes[slot.name]].append(slot)

    shifted = _shifted_slots(kernel, arch)
    placed = {slot.name: slot for slot in kernel.slots if slot.addresses}  # By the author. The rest go after them.
    ends: defaultdict[Space, int] = defaultdict(int)
    for slot in placed.values():
        ends[slot.space] = max(ends[slot.space], max(slot.addresses) + slot.size)
    for (space, _), slots in groups.items():
        scales = (by_name[name] for name, slot in scaled.items() if by_name[slot] in slots)
        alignments = (target.memory(each.space).alignment * SCALE_ADDRESS_RATIO for each in scales)
        alignment = max(alignments, default=target.memory(space).alignment)
        bank_period = arch.bank_period or alignment
        offsets = dict[str, int]()
        for slot, neighbours in order(slots, lifetimes):
            taken = [(offsets[other.name], other.size) for other in neighbours]
            period, shift = (
                bank_period if slot.name in shifted else alignment,
                bank_period // 2 * shifted.get(slot.name, 0),
            )
            offsets[slot.name] = _first_fit(slot.size, taken, period, shift)
        period = bank_period if not shifted.keys().isdisjoint(offsets) else alignment
        base = align_up(ends[space], period)
        size = align_up(max(offsets[slot.name] + slot.size for slot in slots), period)
        copies = slots[0].ring.copies if slots[0].ring else 1
        for slot in slots:
            placed[slot.name] = replace(
                slot, addresses=tuple(base + k * size + offsets[slot.name] for k in range(copies))
            )
        ends[space] = base + copies * size
    for slot in placed.values():
        ends[slot.space] = max(ends[slot.space], max(slot.addresses) + slot.size + slot.overhang)
    for space, end in ends.items():
        if end > target.memory(space).size:
            raise Overflow(space, end, target.memory(space).size)
    for name, operand in scaled.items():
        addresses = tuple(address // SCALE_ADDRESS_RATIO for address in placed[operand].addresses)
        placed[name] = replace(by_name[name], addresses=addresses)
    return replace(kernel, slots=tuple(placed[slot.name] for slot in kernel.slots if slot.name in placed))


def _scaled_slots(kernel: Kernel, arch: Architecture) -> dict[str, str]:
    """For each slot of block scales in L0, that of its operand. The operand's address settles both."""
    scaled: dict[str, str] = {}
    rings = {slot.name: slot.ring for slot in kernel.slots}
    for statement in (each for each in walk(kernel.cube or ()) if isinstance(each, Instruction)):
        for parameter, scales in zip(record_for(statement, arch).parameters, statement.operands, strict=True):
            if parameter.scales is None:
                continue
            operand = statement.operands[parameter.scales]
            assert isinstance(scales, Tile)
            assert isinstance(operand, Tile)
            is_shared = scaled.setdefault(scales.slot, operand.slot) != operand.slot
            if is_shared or len(set(scaled.values())) < len(scaled) or rings[scales.slot] != rings[operand.slot]:
                raise UnsupportedError(
                    f"the cube finds the scales of {operand.slot} by its address, so it needs one tile of them that "
                    "is its own; extract the two together",
                    statement.location,
                )
    return scaled


def _shifted_slots(kernel: Kernel, arch: Architecture) -> dict[str, bool]:
    """For the slots that are read side by side, whether each sits half a bank period along.

    Two sources at the same place in that period are in the same banks, which halves an instruction's rate. So does a
    source that is part of a repeat away from the result, so what such a slot is made from starts a period too.
    """
    shifted, made_from = dict[str, bool](), list[tuple[str, ...]]()
    if arch.bank_period is None:
        return shifted
    sizes = {slot.name: slot.size for slot in kernel.slots}  # The smaller moves, since it may do so within a ring.
    for statement in walk(kernel.vector or ()):
        if isinstance(statement, Instruction) and (record := record_for(statement, arch)).pipe is Pipe.V:
            sources = [
                operand.slot
                for parameter, operand in zip(record.parameters, statement.operands, strict=True)
                if isinstance(operand, Tile)
                and parameter.role in (Role.READ, Role.UPDATE)
                and operand.nbytes > arch.bank_period
            ]
            if len(sources) >= 2 and sources[-2] != sources[-1]:
                a, b = sorted(sources[-2:], key=lambda name: (name not in shifted, -sizes[name]))
                shifted.setdefault(b, not shifted.setdefault(a, False))
            elif len(sources) == 1 and statement.name.startswith("row_expand_"):
                made_from += [(result.slot, *sources) for result in statement.operands[:1] if isinstance(result, Tile)]
    return {source: False for result, source in made_from if result in shifted} | shifted


def _by_birth(slots: list[Slot], lifetimes: dict[str, Lifetime]) -> _Order:
    live: list[Slot] = []
    for slot in sorted(slots, key=lambda slot: (lifetimes[slot.name][0], -slot.size)):
        live = [other for other in live if overlap(lifetimes[other.name], lifetimes[slot.name])]
        yield slot, live
        live.append(slot)


def _by_size(slots: list[Slot], lifetimes: dict[str, Lifetime]) -> _Order:
    """It takes quadratic time, but small slots leave no holes that are too small for large ones."""
    ordered = sorted(slots, key=lambda slot: (-slot.size, lifetimes[slot.name][0]))
    for at, slot in enumerate(ordered):
        yield slot, [other for other in ordered[:at] if overlap(lifetimes[other.name], lifetimes[slot.name])]


def _first_fit(size: int, taken: list[tuple[int, int]], period: int, shift: int) -> int:
    """The least offset, `shift` into a period, that is clear of the ranges with those starts and sizes."""
    offset = shift
    for start, length in sorted(taken):
        if offset + size <= start:
            break
        offset = max(offset, align_up(start + length - shift, period) + shift)
    return offset
