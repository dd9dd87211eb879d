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

A slot may also go back to a pipe, or change pipes inside a loop or a branch. Whichever pipe holds it hands it to the
next that needs it, and each body gives it back to the pipe that held it on entry. Every set then follows the wait
before it, so one flag id still serves. When a core has no id left, each hand-over is a rendezvous.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import combinations, pairwise
from operator import attrgetter, or_
from typing import NamedTuple

from tilefwk.errors import CapacityError
from tilefwk.frozen import frozen
from tilefwk.ir.remarks import Reason, Remark
from tilefwk.ir.tile import (
    Assign,
    Body,
    For,
    If,
    Instruction,
    Kernel,
    Ring,
    SetFlag,
    Slot,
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
from tilefwk.passes.sync.flags import FIRST_RING_ID, RENDEZVOUS_ID, rendezvous
from tilefwk.symbolic import Symbol, align_up
from tilefwk.target import KIB, Pipe, Space, Target

DEFAULT_COPIES = 2


class _RingKey(NamedTuple):
    pipes: tuple[Pipe, ...]
    height: int
    is_straight: bool = True
    copies: int | None = None  # As the author asks.


# What L1 has to spare lets loads run further ahead, which rides out misses in L2.
_INTO_L1 = _RingKey((Pipe.MTE2, Pipe.MTE1), 0)
_L1_COPIES = 4
# A short row that only passes through UB spends most of its time in the two latencies, so more of them go at once.
_THROUGH_UB = _RingKey((Pipe.MTE2, Pipe.MTE3), 0)
_ROW_COPIES, _SHORT_ROW_BYTES = 6, 4 * KIB


@dataclass(repr=False, eq=False)
class _Transaction:
    slots: list[str]
    spans: dict[Pipe, tuple[int, int]]  # For each pipe in order, the positions of its first and last statements.
    copies: int | None
    height: int = 0  # Above that of every transaction through the same pipes that is nested in it.

    @property
    def is_straight(self) -> bool:
        """Whether each pipe has finished with it before the next begins."""
        return all(earlier[1] < later[0] for earlier, later in pairwise(self.spans.values()))

    @property
    def pipes(self) -> tuple[Pipe, ...]:
        """From the one that it starts with to the one that it ends with."""
        first, *others = self.spans
        last = max(reversed(self.spans), key=lambda pipe: self.spans[pipe][1])
        return first, *(pipe for pipe in others if pipe is not last), last

    @property
    def first(self) -> int:
        return next(iter(self.spans.values()))[0]

    @property
    def last(self) -> int:
        return max(last for _, last in self.spans.values())

    @property
    def ring_key(self) -> _RingKey:
        return _RingKey(self.pipes, self.height, self.is_straight, self.copies)

    def overlaps(self, other: _Transaction) -> bool:
        return self.pipes == other.pipes and self.first <= other.last and other.first <= self.last

    def can_join(self, other: _Transaction) -> bool:
        """Whether each pipe finishes with both before the next begins on either."""
        if not (self.is_straight and other.is_straight) or self.copies != other.copies:
            return False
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
    piped = map_parts(kernel, pipeliner.part)
    return replace(piped, slots=tuple(pipeliner.slots.values()), ring_copies=None, remarks=tuple(pipeliner.remarks))


class _Pipeliner:
    def __init__(self, kernel: Kernel, target: Target, copies: int) -> None:
        self.kernel, self.target, self.copies = kernel, target, copies
        self.names, self.remarks = Names(kernel.names), list(kernel.remarks)
        self.slots = {slot.name: slot for slot in kernel.slots}
        self.uses: Counter[str] = Counter()
        self.transactions: dict[_RingKey, list[_Transaction]] = {}
        self.rings: dict[_RingKey, Ring] = {}
        self.phases: dict[_RingKey, Symbol] = {}  # Of the rings that have several copies.

    def part(self, body: Body) -> Body:
        self.uses = Counter(effect.slot for statement in walk(body) for effect in self._effects(statement))
        self.transactions, self.rings, self.phases = {}, {}, {}
        scanned, _, _ = self._scan(body, 0)
        ids = self._make_rings(repeats=any(isinstance(statement, For) for statement in walk(body)))
        rings = [(key, ring) for key, ring in self.rings.items() if not ring.is_closed]
        free = [(ring.pipes[-1], ring.pipes[0], number) for key, ring in rings for number in ids[key]]
        return (
            *(Assign(phase, 0) for phase in self.phases.values()),
            *(SetFlag(*flag) for flag in free),
            *self._rewrite(scanned),
            *(WaitFlag(*flag) for flag in free),
        )

    def _effects(self, statement: Statement) -> list[Effect]:
        return effects_of(statement, self.target.arch) if isinstance(statement, Instruction) else []

    def _scan(self, block: Body, depth: int) -> tuple[_Scanned, list[Effect], list[_Transaction]]:
        """Also gives the block's effects on slots that are used outside it too, and every transaction within."""
        touched: defaultdict[str, list[tuple[int, Effect]]] = defaultdict(list)
        nested: list[tuple[int, _Transaction]] = []
        scanned = _Scanned(block, [], [])
        for position, statement in enumerate(block):
            effects = self._effects(statement)
            for body in bodies_of(statement):
                inner, more, transactions = self._scan(body, depth + isinstance(statement, For))
                scanned.inner.append(inner)
                effects += more
                nested += [(position, transaction) for transaction in transactions]
            for effect in effects:
                touched[effect.slot].append((position, effect))

        outer = []
        for slot, uses in touched.items():
            if len(uses) < self.uses[slot] or self.slots[slot].outlasts(depth):
                outer += [effect for _, effect in uses]
            elif len({effect.pipe for _, effect in uses}) > 1 and self.slots[slot].copies != 0:
                _join(scanned.transactions, self.slots[slot], uses)
        for count, each in enumerate(scanned.transactions):
            inside = (inner for at, inner in nested if inner.pipes == each.pipes and each.first <= at <= each.last)
            each.height = max((inner.height + 1 for inner in inside), default=0)
            rivals = [other for other in scanned.transactions[:count] if self._turns(other) == self._turns(each)]
            while any(each.overlaps(other) and other.height == each.height for other in rivals):
                each.height += 1
            self.transactions.setdefault(each.ring_key, []).append(each)
        return scanned, outer, [*scanned.transactions, *(transaction for _, transaction in nested)]

    def _turns(self, transaction: _Transaction) -> bool:
        """Whether its slots have phases of their own. Those get other rings anyway, so need not be above the rest."""
        return self.slots[transaction.slots[0]].phase != 0

    def _make_rings(self, repeats: bool) -> dict[_RingKey, range]:
        """Gives each ring's flag ids."""
        granted = self._copies(repeats)
        ids = self._ids(granted)
        for key, transactions in self.transactions.items():
            pipes, copies = key.pipes, granted[key]
            if copies > 1:
                stem = "_".join(pipe.name.lower() for pipe in pipes)
                self.phases[key] = Symbol(self.names.fresh(f"{stem}_phase"), 0, copies - 1)
            phase = self.phases.get(key, 0)
            if copies:
                self.rings[key] = Ring(pipes, copies, ids[key].start + phase)
            else:
                self.rings[key] = Ring((*pipes, pipes[0]), 1, RENDEZVOUS_ID, len(self.rings))
            for name in (name for transaction in transactions for name in transaction.slots):
                slot = self.slots[name]  # One with a phase of its own moves on at most once in a transaction.
                self.slots[name] = replace(slot, phase=phase if slot.phase == 0 else slot.phase, ring=self.rings[key])
        return ids

    def _ids(self, granted: dict[_RingKey, int]) -> dict[_RingKey, range]:
        """One for each copy. No other ring uses them between the same two pipes, in either direction.

        Where they run out, the outermost ring that is in the way gives one up, and `granted` says so.
        """
        next_id: defaultdict[frozenset[Pipe], int] = defaultdict(lambda: FIRST_RING_ID)
        ids, most = {}, self.target.arch.flag_ids
        for key, copies in granted.items():
            pairs = _pairs_of(key.pipes) if copies else set()
            first = max((next_id[pair] for pair in pairs), default=0)
            ids[key] = range(first, first + copies)
            next_id.update(dict.fromkeys(pairs, ids[key].stop))
            if ids[key].stop > most:
                rivals = [other for other in ids if granted[other] and pairs & _pairs_of(other.pipes)]
                willing = [other for other in rivals if other.copies in (None, 1) and self.copies <= DEFAULT_COPIES]
                if not willing:
                    remedy = "copies=1" if key.copies else "tiling(buffers=1)"
                    raise CapacityError(
                        f"with {key.copies or self.copies} copies of each tile, {key.pipes[0]} and {key.pipes[1]} need "
                        f"{ids[key].stop} flags, and a core has {most}; ask for fewer, as in {remedy}",
                        self.kernel.location,
                    )
                granted[max(willing, key=lambda other: (other.height, granted[other]))] -= 1
                return self._ids(granted)
        return ids

    def _copies(self, repeats: bool) -> dict[_RingKey, int]:
        """Every ring has one, and the room that is left goes to the innermost first."""
        sizes = {key: reduce(or_, map(self._bytes_taken, each)) for key, each in self.transactions.items()}
        free = {memory.space: memory.size for memory in self.target.memories}
        ringed = {name for transactions in self.transactions.values() for each in transactions for name in each.slots}
        for slot in self.kernel.slots:
            if slot.pinned and slot.name not in ringed:  # Such as an operand that the vector cores put in L1.
                free[slot.space] -= slot.size
        copies = {key: key.copies or 1 for key in sizes}
        for key, taken in sizes.items():
            free |= {space: free[space] - copies[key] * size for space, size in taken.items()}
        innermost_first = sorted((key for key in sizes if not key.copies), key=attrgetter("height"))
        repeated = [key for key in innermost_first if repeats or len(self.transactions[key]) > 1]
        # UB is scarce, so only its innermost rings get more. In L1, so do the next ones out.
        wishes = [(key, self.copies) for key in repeated if key.height <= (1 if key.pipes[-1] is Pipe.MTE1 else 0)]
        if self.copies == DEFAULT_COPIES and _INTO_L1 in repeated:
            wishes.append((_INTO_L1, _L1_COPIES))
        if self.copies == DEFAULT_COPIES and _THROUGH_UB in repeated:
            slots = (self.slots[name] for each in self.transactions[_THROUGH_UB] for name in each.slots)
            wishes += [(_THROUGH_UB, _ROW_COPIES)] * all(slot.size <= _SHORT_ROW_BYTES for slot in slots)
        for key, wanted in wishes:
            flags_taken = FIRST_RING_ID + sum(count for other, count in copies.items() if other.pipes == key.pipes)
            fitting = (free[space] // size for space, size in sizes[key].items())
            more = max(0, min(wanted - copies[key], self.target.arch.flag_ids - flags_taken, *fitting))
            copies[key] += more
            if copies[key] == 1 < wanted:
                full = ((size, space.name) for space, size in sizes[key].items() if size > free[space])
                self.remarks += (Remark(Reason.NO_ROOM_FOR_COPY, self.kernel.location, values) for values in full)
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
        inner = iter(scanned.inner)
        block = [map_bodies(statement, lambda _: self._rewrite(next(inner))) for statement in scanned.statements]
        before: defaultdict[int, list[Statement]] = defaultdict(list)
        after: defaultdict[int, list[Statement]] = defaultdict(list)
        for each in scanned.transactions:
            ring, where = self.rings[each.ring_key], block[each.last].location
            if not ring.is_closed:
                wait = WaitFlag(ring.pipes[-1], ring.pipes[0], ring.flag, block[each.first].location)
                before[each.first].append(wait)
            if each.is_straight and not ring.is_closed:
                for source, target in pairwise(ring.pipes):
                    # Ahead of other rings' flags, and after all the source's earlier work: a store may overwrite in GM
                    # whatever the loads before it read.
                    start, _ = each.spans[target]
                    before[start][:0] = _hand_over(ring, source, target, block[start])
            else:
                routed, last = self._route(block, each.slots, ring, ring.pipes[0], ring.pipes[-1])
                for at, (hand_over, statement) in routed.items():
                    before[at] += hand_over
                    block[at] = statement
                after[each.last] += last
            if not ring.is_closed:
                after[each.last].append(replace(ring.release, location=where))
            if (phase := self.phases.get(each.ring_key)) is not None:
                after[each.last].append(Assign(phase, (phase + 1) % ring.copies, where))
        return tuple(each for at, statement in enumerate(block) for each in (*before[at], statement, *after[at]))

    def _route(
        self, block: Sequence[Statement], slots: Collection[str], ring: Ring, holder: Pipe, end: Pipe
    ) -> tuple[dict[int, tuple[Body, Statement]], Body]:
        """Pass some slots from `holder` to each pipe that uses them, and then to `end`.

        Gives the hand-over ahead of each statement that uses them, with that statement, and the one after them all.
        """
        found = (
            [each.pipe for inner in walk((statement,)) for each in self._effects(inner) if each.slot in slots]
            for statement in block
        )
        uses = {at: pipes for at, pipes in enumerate(found) if pipes}
        # A loop starts from the pipe that it ends on, so that no trip waits for a pipe before it has to.
        wanted = [*(pipes[-1] for pipes in uses.values()), end]
        routed = {}
        for (at, pipes), (pipe, following) in zip(uses.items(), pairwise(wanted), strict=True):
            statement = block[at]
            if isinstance(statement, If) and following is holder:  # Then a branch that is not taken costs nothing.
                pipe = holder
            if set(pipes) != {pipe}:
                statement = map_bodies(statement, partial(self._round_trip, slots=slots, ring=ring, holder=pipe))
            routed[at], holder = (_hand_over(ring, holder, pipe, statement), statement), pipe
        return routed, _hand_over(ring, holder, end, block[max(uses)]) if uses else ()

    def _round_trip(self, body: Body, slots: Collection[str], ring: Ring, holder: Pipe) -> Body:
        routed, last = self._route(body, slots, ring, holder, holder)
        pairs = (routed.get(at, ((), statement)) for at, statement in enumerate(body))
        return (*(each for hand_over, statement in pairs for each in (*hand_over, statement)), *last)


def _pairs_of(pipes: tuple[Pipe, ...]) -> set[frozenset[Pipe]]:
    return set(map(frozenset, combinations(set(pipes), 2)))


def _hand_over(ring: Ring, source: Pipe, target: Pipe, user: Statement) -> Body:
    if source is target:
        return ()
    if ring.flag == RENDEZVOUS_ID:
        return tuple(replace(sync, location=user.location) for sync in rendezvous(source, target))
    return SetFlag(source, target, ring.flag, user.location), WaitFlag(source, target, ring.flag, user.location)


def _join(found: list[_Transaction], slot: Slot, uses: list[tuple[int, Effect]]) -> None:
    """Add a slot, to the transaction through the same pipes that is still open if it can share that one's flags."""
    new = _Transaction([slot.name], {}, slot.copies)
    for position, effect in uses:
        new.use(effect.pipe, position, position)
    if old := next((old for old in found if old.overlaps(new) and old.can_join(new)), None):
        old.slots.append(slot.name)
        for pipe, span in new.spans.items():
            old.use(pipe, *span)
    else:
        found.append(new)
