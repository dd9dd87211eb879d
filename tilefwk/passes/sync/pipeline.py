"""Multi-buffering: slots that one pipe fills and another drains get several copies in a ring, so that the two overlap.

    load a                  wait_flag V -> MTE2, phase      this copy is free
    exp b, a         =>     load a[phase]
                            set_flag, wait_flag MTE2 -> V, phase
                            exp b, a[phase]
                            set_flag V -> MTE2, phase
                            phase = (phase + 1) % 2

A *transaction* is one such passage from pipe to pipe and back to the first, within one block of statements, so its
flags balance on every path. All the transactions through the same pipes share a ring, its memory and its flags, across
loops and stages: the pipeline never drains between them. Only one that is open while others are needs its own ring.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from operator import attrgetter, or_
from typing import NamedTuple

from tilefwk.errors import CapacityError, UnsupportedError
from tilefwk.frozen import frozen
from tilefwk.ir.tile import (
    Assign,
    Body,
    For,
    Instruction,
    Kernel,
    Ring,
    SetFlag,
    Statement,
    WaitFlag,
    bodies_of,
    map_bodies,
    map_parts,
    walk,
)
from tilefwk.ir.tile.instructions import Effect, effects_of
from tilefwk.names import Names
from tilefwk.passes.memo import once_per_node
from tilefwk.passes.sync.flags import FIRST_RING_ID
from tilefwk.symbolic import Symbol, align_up
from tilefwk.target import Pipe, Space, Target

DEFAULT_COPIES = 2


class _RingKey(NamedTuple):
    pipes: tuple[Pipe, ...]
    height: int


# What L1 has to spare lets loads run further ahead, which rides out misses in L2.
_INTO_L1 = _RingKey((Pipe.MTE2, Pipe.MTE1), 0)
_L1_COPIES = 4


@dataclass
class _Transaction:
    slots: list[str]
    spans: dict[Pipe, tuple[int, int]]  # For each pipe in order, the positions of its first and last statements.
    height: int = 0  # Above that of every transaction through the same pipes that is nested in it.

    @property
    def pipes(self) -> tuple[Pipe, ...]:
        return tuple(self.spans)

    @property
    def first(self) -> int:
        return self.spans[self.pipes[0]][0]

    @property
    def last(self) -> int:
        return self.spans[self.pipes[-1]][1]

    @property
    def ring_key(self) -> _RingKey:
        return _RingKey(self.pipes, self.height)

    def overlaps(self, other: _Transaction) -> bool:
        return self.pipes == other.pipes and self.first <= other.last and other.first <= self.last

    def can_join(self, other: _Transaction) -> bool:
        """Whether each pipe finishes with both before the next begins on either."""
        hand_overs = (self, other), (other, self)
        return all(a.spans[p][1] < b.spans[q][0] for a, b in hand_overs for p, q in pairwise(self.pipes))

    def use(self, pipe: Pipe, first: int, last: int) -> None:
        known = self.spans.get(pipe, (first, last))
        self.spans[pipe] = min(known[0], first), max(known[1], last)


@frozen
class _Scanned:
    """A block of statements, with its own transactions."""

    statements: Body
    transactions: list[_Transaction]
    inner: list[_Scanned]  # The bodies of its statements, in order.


@once_per_node
def pipeline(kernel: Kernel, target: Target) -> Kernel:
    copies = kernel.ring_copies
    assert copies is not None, "it has its rings already"
    most = target.arch.flag_ids - FIRST_RING_ID - 1  # One id is left for a ring that stays open around this one.
    if not 1 <= copies <= most:
        raise CapacityError(f"buffers={copies} needs more flags than a core has; use 1 to {most}", kernel.location)
    pipeliner = _Pipeliner(kernel, target, copies)
    return replace(map_parts(kernel, pipeliner.part), slots=tuple(pipeliner.slots.values()), ring_copies=None)


class _Pipeliner:
    def __init__(self, kernel: Kernel, target: Target, copies: int) -> None:
        self.kernel, self.target, self.copies = kernel, target, copies
        self.names = Names(kernel.names)
        self.slots = {slot.name: slot for slot in kernel.slots}
        self.uses: Counter[str] = Counter()
        self.transactions: dict[_RingKey, list[_Transaction]] = {}
        self.rings: dict[_RingKey, Ring] = {}
        self.phases: dict[_RingKey, Symbol] = {}  # Of the rings that have several copies.

    def part(self, body: Body) -> Body:
        self.uses = Counter(effect.slot for statement in walk(body) for effect in self._effects(statement))
        self.transactions, self.rings, self.phases = {}, {}, {}
        scanned, _, _ = self._scan(body)
        ids = self._make_rings(repeats=any(isinstance(statement, For) for statement in walk(body)))
        free = [(ring.pipes[-1], ring.pipes[0], number) for key, ring in self.rings.items() for number in ids[key]]
        return (
            *(Assign(phase, 0) for phase in self.phases.values()),
            *(SetFlag(*flag) for flag in free),
            *self._rewrite(scanned),
            *(WaitFlag(*flag) for flag in free),
        )

    def _effects(self, statement: Statement) -> list[Effect]:
        return effects_of(statement, self.target.arch) if isinstance(statement, Instruction) else []

    def _scan(self, block: Body) -> tuple[_Scanned, list[Effect], list[_Transaction]]:
        """Also gives the block's effects on slots that are used outside it too, and every transaction within."""
        touched: defaultdict[str, list[tuple[int, Effect]]] = defaultdict(list)
        nested: list[tuple[int, _Transaction]] = []
        scanned = _Scanned(block, [], [])
        for position, statement in enumerate(block):
            effects = self._effects(statement)
            for body in bodies_of(statement):
                inner, more, transactions = self._scan(body)
                scanned.inner.append(inner)
                effects += more
                nested += [(position, transaction) for transaction in transactions]
            for effect in effects:
                touched[effect.slot].append((position, effect))

        outer = [effect for slot, uses in touched.items() if len(uses) < self.uses[slot] for _, effect in uses]
        for slot, uses in touched.items():
            if len(uses) == self.uses[slot] and len({effect.pipe for _, effect in uses}) > 1:
                _join(scanned.transactions, slot, uses)
        for count, each in enumerate(scanned.transactions):
            _check_order(each, block)
            inside = (inner for at, inner in nested if inner.pipes == each.pipes and each.first <= at <= each.last)
            each.height = max((inner.height + 1 for inner in inside), default=0)
            while any(each.overlaps(other) and other.height == each.height for other in scanned.transactions[:count]):
                each.height += 1
            self.transactions.setdefault(each.ring_key, []).append(each)
        return scanned, outer, [*scanned.transactions, *(transaction for _, transaction in nested)]

    def _make_rings(self, repeats: bool) -> dict[_RingKey, range]:
        """Gives each ring's flag ids. No other ring uses them between the same two pipes, in either direction."""
        next_id: defaultdict[frozenset[Pipe], int] = defaultdict(lambda: FIRST_RING_ID)
        ids, granted = {}, self._copies(repeats)
        for key, transactions in self.transactions.items():
            pipes, copies = key.pipes, granted[key]
            pairs = [frozenset(pair) for pair in pairwise((*pipes, pipes[0]))]
            first = max(next_id[pair] for pair in pairs)
            ids[key] = range(first, first + copies)
            next_id.update(dict.fromkeys(pairs, ids[key].stop))
            if ids[key].stop > self.target.arch.flag_ids:
                raise CapacityError(
                    f"with {self.copies} copies of each tile, {pipes[0]} and {pipes[1]} need {ids[key].stop} flags, "
                    f"and a core has {self.target.arch.flag_ids}; ask for fewer, as in tiling(buffers=1)",
                    self.kernel.location,
                )
            if copies > 1:
                stem = "_".join(pipe.name.lower() for pipe in pipes)
                self.phases[key] = Symbol(self.names.fresh(f"{stem}_phase"), 0, copies - 1)
            phase = self.phases.get(key, 0)
            self.rings[key] = ring = Ring(pipes, copies, first + phase)
            for name in (name for transaction in transactions for name in transaction.slots):
                self.slots[name] = replace(self.slots[name], phase=phase, ring=ring)
        return ids

    def _copies(self, repeats: bool) -> dict[_RingKey, int]:
        """Every ring has one, and the room that is left goes to the innermost first."""
        sizes = {key: reduce(or_, map(self._bytes_taken, each)) for key, each in self.transactions.items()}
        free = {memory.space: memory.size for memory in self.target.memories}
        for space, size in (pair for taken in sizes.values() for pair in taken.items()):
            free[space] -= size
        copies = dict.fromkeys(sizes, 1)
        innermost_first = sorted(sizes, key=attrgetter("height"))
        repeated = [key for key in innermost_first if repeats or len(self.transactions[key]) > 1]
        # UB is scarce, so only its innermost rings get more. In L1, so do the next ones out.
        wishes = [(key, self.copies) for key in repeated if key.height <= (1 if key.pipes[-1] is Pipe.MTE1 else 0)]
        if self.copies == DEFAULT_COPIES and _INTO_L1 in repeated:
            wishes.append((_INTO_L1, _L1_COPIES))
        for key, wanted in wishes:
            flags_taken = FIRST_RING_ID + sum(count for other, count in copies.items() if other.pipes == key.pipes)
            fitting = (free[space] // size for space, size in sizes[key].items())
            more = max(0, min(wanted - copies[key], self.target.arch.flag_ids - flags_taken, *fitting))
            copies[key] += more
            free |= {space: free[space] - more * size for space, size in sizes[key].items()}
        return copies

    def _bytes_taken(self, transaction: _Transaction) -> Counter[Space]:
        """UB is left out: it is shared with scratch, so there the tiles shrink instead."""
        sizes: Counter[Space] = Counter()
        for slot in (self.slots[name] for name in transaction.slots):
            if slot.space is not Space.UB:
                sizes[slot.space] += align_up(slot.size, self.target.memory(slot.space).alignment)
        return sizes

    def _rewrite(self, scanned: _Scanned) -> Body:
        block, inner = scanned.statements, iter(scanned.inner)
        before: defaultdict[int, list[Statement]] = defaultdict(list)
        after: defaultdict[int, list[Statement]] = defaultdict(list)
        for each in scanned.transactions:
            ring = self.rings[each.ring_key]
            before[each.first].append(WaitFlag(ring.pipes[-1], ring.pipes[0], ring.flag, block[each.first].location))
            for source, target in pairwise(ring.pipes):
                # Ahead of other rings' flags, and after all the source's earlier work: a store may overwrite in GM
                # whatever the loads before it read.
                start, _ = each.spans[target]
                flag = source, target, ring.flag, block[start].location
                before[start][:0] = [SetFlag(*flag), WaitFlag(*flag)]
            where = block[each.last].location
            after[each.last].append(replace(ring.release, location=where))
            if (phase := self.phases.get(each.ring_key)) is not None:
                after[each.last].append(Assign(phase, (phase + 1) % ring.copies, where))
        return tuple(
            each
            for at, statement in enumerate(block)
            for each in (*before[at], map_bodies(statement, lambda _: self._rewrite(next(inner))), *after[at])
        )


def _join(found: list[_Transaction], slot: str, uses: list[tuple[int, Effect]]) -> None:
    """Add a slot, to the transaction through the same pipes that is still open if it can share that one's flags."""
    new = _Transaction([slot], {})
    for position, effect in uses:
        new.use(effect.pipe, position, position)
    if old := next((old for old in found if old.overlaps(new) and old.can_join(new)), None):
        old.slots.append(slot)
        for pipe, span in new.spans.items():
            old.use(pipe, *span)
    else:
        found.append(new)


def _check_order(transaction: _Transaction, block: Body) -> None:
    """One flag hands a copy to the next pipe, so each pipe must have finished by then."""
    for (source, (_, end)), (target, (start, _)) in pairwise(transaction.spans.items()):
        if end >= start:
            raise UnsupportedError(
                f"{source} uses {' or '.join(transaction.slots)} again after {target} has begun to, and a tile passes "
                "through each pipe only once; give the later work a tile of its own",
                block[end].location,
            )
