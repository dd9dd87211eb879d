"""Multi-buffering: slots that one pipe fills and another drains take turns in a ring, so that the two overlap.

    load a                  wait_flag V -> MTE2, turn      this copy is free
    exp b, a         =>     load a[turn]
                            set_flag, wait_flag MTE2 -> V, turn
                            exp b, a[turn]
                            set_flag V -> MTE2, turn
                            turn = (turn + 1) % 2

A *transaction* is one such hand-over, within one block of statements, so its flags balance on every path. All the
transactions between two pipes share a ring, its memory and its flags, across loops and stages: the pipeline never
drains between them. Only a transaction that stays open around others needs a ring of its own.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from tilefwk.errors import CapacityError
from tilefwk.ir.tile import (
    Assign,
    Body,
    For,
    Instruction,
    Kernel,
    SetFlag,
    Statement,
    WaitFlag,
    bodies_of,
    map_bodies,
    map_parts,
    walk,
)
from tilefwk.passes.effects import Effect, effects_of
from tilefwk.passes.flags import FIRST_RING_ID
from tilefwk.symbolic import Expr, Symbol
from tilefwk.target import FLAG_IDS, Pipe, Space, Target

DEFAULT_COPIES = 2
MAX_COPIES = FLAG_IDS - FIRST_RING_ID - 1


@dataclass
class _Transaction:
    producer: Pipe
    consumer: Pipe
    slots: list[str]
    first: int  # Positions in the block: the producer's first statement, the consumer's first and its last.
    handover: int
    last: int
    height: int = 0  # How many transactions between the same pipes nest inside.


@dataclass
class _Ring:
    producer: Pipe
    consumer: Pipe
    transactions: list[_Transaction] = field(default_factory=list)
    copies: int = 1
    first_id: int = FIRST_RING_ID
    turn: Symbol = field(init=False)

    @property
    def flag(self) -> Expr:
        return self.first_id + (self.turn if self.copies > 1 else 0)


def pipeline(kernel: Kernel, target: Target, copies: int = DEFAULT_COPIES) -> Kernel:
    """Ring slots come out with a variable for a phase, and a placeholder address for each copy."""
    if not 1 <= copies <= MAX_COPIES:
        raise CapacityError(
            f"buffers={copies} needs more flags than a core has; use 1 to {MAX_COPIES}", kernel.location
        )
    pipeliner = _Pipeliner(kernel, target, copies)
    return replace(map_parts(kernel, pipeliner.part), slots=tuple(pipeliner.slots.values()))


class _Pipeliner:
    def __init__(self, kernel: Kernel, target: Target, copies: int) -> None:
        self.target = target
        self.copies = copies
        self.slots = {slot.name: slot for slot in kernel.slots}
        self.uses: Counter[str] = Counter()
        self.found: dict[int, list[_Transaction]] = {}
        self.rings: dict[tuple[Pipe, Pipe, int], _Ring] = {}

    def part(self, body: Body) -> Body:
        self.uses = Counter(e.slot for step in walk(body) if isinstance(step, Instruction) for e in effects_of(step))
        self.rings = {}
        self._scan(body)
        self._size_rings(repeats=any(isinstance(statement, For) for statement in walk(body)))
        tokens = [(ring, ring.first_id + copy) for ring in self.rings.values() for copy in range(ring.copies)]
        return (
            *(Assign(ring.turn, 0) for ring in self.rings.values()),
            *(SetFlag(ring.consumer, ring.producer, number) for ring, number in tokens),
            *self._rewrite(body),
            *(WaitFlag(ring.consumer, ring.producer, number) for ring, number in tokens),
        )

    def _scan(self, block: Body) -> tuple[list[Effect], list[_Transaction]]:
        """Find the block's transactions. Gives its effects on slots also used outside, and every transaction within."""
        touched: defaultdict[str, list[tuple[int, Effect]]] = defaultdict(list)
        nested: list[tuple[int, _Transaction]] = []
        for position, statement in enumerate(block):
            effects = effects_of(statement) if isinstance(statement, Instruction) else []
            for inner in bodies_of(statement):
                more, transactions = self._scan(inner)
                effects += more
                nested += [(position, transaction) for transaction in transactions]
            for effect in effects:
                touched[effect.slot].append((position, effect))

        outer = [effect for slot, uses in touched.items() if len(uses) < self.uses[slot] for _, effect in uses]
        found: list[_Transaction] = []
        for slot, uses in touched.items():
            (first, opening), (last, closing) = uses[0], uses[-1]
            if len(uses) == self.uses[slot] and opening.pipe is not closing.pipe:
                handover = next(position for position, effect in uses if effect.pipe is closing.pipe)
                _join(found, _Transaction(opening.pipe, closing.pipe, [slot], first, handover, last))
        for transaction in found:
            pipes = transaction.producer, transaction.consumer
            transaction.height = max(
                (
                    inner.height + 1
                    for position, inner in nested
                    if (inner.producer, inner.consumer) == pipes and transaction.first <= position <= transaction.last
                ),
                default=0,
            )
            self.rings.setdefault((*pipes, transaction.height), _Ring(*pipes)).transactions.append(transaction)
        self.found[id(block)] = found
        return outer, [*found, *(transaction for _, transaction in nested)]

    def _size_rings(self, repeats: bool) -> None:
        next_id: defaultdict[tuple[Pipe, Pipe], int] = defaultdict(lambda: FIRST_RING_ID)
        for (producer, consumer, height), ring in self.rings.items():
            # Scarce UB goes to the innermost ring; the cube's memories are tiled with room for both.
            if (height == 0 or consumer is Pipe.MTE1) and (repeats or len(ring.transactions) > 1):
                ring.copies = min(self.copies, *map(self._copies_that_fit, ring.transactions))
            ring.first_id = next_id[producer, consumer]
            next_id[producer, consumer] += ring.copies
            ring.turn = Symbol(f"{producer}_{consumer}_turn{height or ''}".lower(), 0, ring.copies - 1)
            for name in (name for transaction in ring.transactions for name in transaction.slots):
                self.slots[name] = replace(self.slots[name], addresses=(0,) * ring.copies, phase=ring.turn)

    def _copies_that_fit(self, transaction: _Transaction) -> int:
        """UB is left out: it is shared with scratch and other rings, so there the tiles shrink instead."""
        sizes: Counter[Space] = Counter()
        for name in transaction.slots:
            sizes[self.slots[name].space] += self.slots[name].size
        fitting = (self.target.memory(space).size // size for space, size in sizes.items() if space is not Space.UB)
        return max(1, min(fitting, default=self.copies))

    def _rewrite(self, block: Body) -> Body:
        before: defaultdict[int, list[Statement]] = defaultdict(list)
        after: defaultdict[int, list[Statement]] = defaultdict(list)
        for transaction in self.found[id(block)]:
            ring = self.rings[transaction.producer, transaction.consumer, transaction.height]
            forth, back = (ring.producer, ring.consumer, ring.flag), (ring.consumer, ring.producer, ring.flag)
            before[transaction.first].append(WaitFlag(*back, block[transaction.first].location))
            # Ahead of other rings' flags, and after all the producer's earlier work: a store may overwrite in GM
            # whatever the loads before it read.
            where = block[transaction.handover].location
            before[transaction.handover][:0] = [SetFlag(*forth, where), WaitFlag(*forth, where)]
            where = block[transaction.last].location
            after[transaction.last] += [SetFlag(*back, where), Assign(ring.turn, (ring.turn + 1) % ring.copies, where)]
        return tuple(
            each
            for position, statement in enumerate(block)
            for each in (*before[position], map_bodies(statement, self._rewrite), *after[position])
        )


def _join(found: list[_Transaction], new: _Transaction) -> None:
    """Add `new`, as part of the transaction between the same pipes that is still open, if there is one."""
    for old in found:
        if (old.producer, old.consumer) == (new.producer, new.consumer) and new.first <= old.last:
            assert new.first < old.handover, "tiling puts all of a block's loads first and its stores last"
            old.slots += new.slots
            old.handover, old.last = min(old.handover, new.handover), max(old.last, new.last)
            return
    found.append(new)
