"""Breaks compiled tile programs one edit at a time, and counts how many edits the verifier and the simulator catch.

    python -m tests.tools.mutation [--sample N] [--seed S]

A mutant that survives is explained by `tests.tools.audit`, which shares no check with the simulator.
"""

from __future__ import annotations

import argparse
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

import tilefwk as tw
from tests.tools.audit import Audit
from tilefwk import nn
from tilefwk.ir.tile import (
    Body,
    For,
    If,
    Instruction,
    Kernel,
    PipeBarrier,
    SetCrossFlag,
    SetFlag,
    Statement,
    Tile,
    TileProgram,
    WaitCrossFlag,
    WaitFlag,
    walk,
)
from tilefwk.ir.tile.instructions import record_for
from tilefwk.ir.tile.verifier import verify_tiles
from tilefwk.passes import lower
from tilefwk.target import Pipe, get_target
from tilefwk.target.a2 import A2
from tilefwk.target.isa.record import Role
from tilefwk.testing import assert_close

# The kernels


def add(a, b):
    with tw.tiling(vec=(4, 64)):
        return a + b


def norm(x, weight):
    with tw.tiling(vec=(8, 128)):
        return nn.layer_norm(x, weight)


def long_softmax(x):
    with tw.tiling(vec=(8, 64)):
        return nn.softmax(x)


def transposed_cast(x):
    with tw.tiling(vec=(32, 32)):
        return tw.where(x.T > 0, x.T, -1).astype(tw.int8)


def product(a, b):
    with tw.tiling(cube=(32, 32, 32)):
        return tw.matmul(a.T, b)


def linear(x, weight, bias):
    with tw.tiling(cube=(32, 32, 64)):
        return nn.linear(x, weight, bias)


def mixed(a, b):
    out = tw.empty([a.shape[0], a.shape[1], b.shape[2]])
    for i in tw.loop(a.shape[0]):
        out[i] = tw.exp(tw.matmul(a[i], b[i], out_dtype=tw.float32) / 8)
    return out


def attention(q, k, v):
    return nn.attention(q, k, v)


def recurrence(x):
    out = tw.empty_like(x)
    for b in tw.loop(x.shape[0]):
        state = x[b, 0] * 0
        for i in tw.loop(x.shape[1]):
            if i % 3:
                state = state / 2 + x[b, i]
            out[b, i] = state
    return out


def running_sum(x):
    return tw.cumulative_sum(x, axis=1)


HALF, SINGLE = np.float16, np.float32

# Each with a dtype, and ragged shapes that take every core round its buffers more than once.
KERNELS = {
    add: (SINGLE, (70, 100), (70, 100)),
    norm: (HALF, (150, 100), (100,)),
    long_softmax: (SINGLE, (100, 300)),
    transposed_cast: (HALF, (100, 150)),
    product: (HALF, (1100, 70), (1100, 75)),
    linear: (SINGLE, (70, 203), (75, 203), (75,)),
    mixed: (HALF, (9, 40, 24), (9, 24, 40)),
    attention: (HALF, (1, 3, 40, 32), (1, 3, 1100, 32), (1, 3, 1100, 32)),
    recurrence: (SINGLE, (13, 5, 50)),
    running_sum: (SINGLE, (9, 70)),
}
CHIP = replace(get_target("910B2"), cube_cores=2)  # With few cores, small inputs make many trips.


class Subject(NamedTuple):
    name: str
    tiles: TileProgram
    arguments: list[np.ndarray]
    result: np.ndarray
    executed: set[int]  # The ids of the statements that its run reaches.


@cache
def subject(function: Callable[..., tw.Tensor]) -> Subject:
    dtype, *shapes = KERNELS[function]
    rng = np.random.default_rng(0)
    arguments = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    eager = tw.jit(function, backend="eager")
    tiles = lower(eager.compile(*arguments).graph, CHIP)
    result, audit = tw.Program(tiles)(*arguments), Audit(tiles)
    assert_close(result, eager(*arguments), rtol=2e-3, atol=2e-3)
    assert not audit.races + audit.lost
    return Subject(function.__name__, tiles, arguments, result, audit.executed)


# Edits of a block of statements. Each gives what the block becomes, for every way that it applies at `place`.

Edit = Callable[[Body, int], Iterator[Body]]


def drop(wanted: Callable[[Statement], bool], body: Body, place: int) -> Iterator[Body]:
    if wanted(body[place]):
        yield body[:place] + body[place + 1 :]


def drop_pair(body: Body, place: int) -> Iterator[Body]:
    """A set and its wait together, so that the flags still balance."""
    if isinstance(flag := body[place], SetFlag) and WaitFlag(flag.source, flag.target, flag.id) in body[place:][1:2]:
        yield body[:place] + body[place + 2 :]


def _works_on(statement: Statement, pipe: Pipe | None) -> bool:
    return any(
        isinstance(each, Instruction) and pipe in (None, record_for(each, A2).pipe) for each in walk((statement,))
    )


def delay(kind: type, body: Body, place: int) -> Iterator[Body]:
    """A wait comes after the next work that it was to hold back."""
    if isinstance(wait := body[place], kind):
        for later in range(place + 1, len(body)):
            if _works_on(body[later], getattr(wait, "target", None)):
                yield (*body[:place], *body[place + 1 : later + 1], wait, *body[later + 1 :])
                return


def hasten(kind: type, body: Body, place: int) -> Iterator[Body]:
    """A set comes before the last work that it was to announce."""
    if isinstance(flag := body[place], kind):
        for earlier in reversed(range(place)):
            if _works_on(body[earlier], flag.source if kind is SetFlag else flag.pipe):
                yield (*body[:earlier], flag, *body[earlier:place], *body[place + 1 :])
                return


def halve_scratch(body: Body, place: int) -> Iterator[Body]:
    if isinstance(step := body[place], Instruction) and record_for(step, A2).parameters[-1].role is Role.SCRATCH:
        *operands, scratch = step.operands
        rows, cols = scratch.capacity
        smaller = (rows, cols // 2) if cols > rows else (rows // 2, cols)
        step = replace(step, operands=(*operands, replace(scratch, capacity=smaller, valid=smaller)))
        yield (*body[:place], step, *body[place + 1 :])


# Mutations of a kernel. Each gives the new kernel, and the statement that it changed if it was just one.

Mutated = Iterator[tuple[Kernel, Statement | None]]


def _edited(edit: Edit, body: Body) -> Iterator[tuple[Body, Statement]]:
    for place, statement in enumerate(body):
        yield from ((changed, statement) for changed in edit(body, place))
        for part in {For: ("body",), If: ("then", "otherwise")}.get(type(statement), ()):
            for inner, site in _edited(edit, getattr(statement, part)):
                yield (*body[:place], replace(statement, **{part: inner}), *body[place + 1 :]), site


def everywhere(*edits: Edit) -> Callable[[Kernel], Mutated]:
    return lambda kernel: (
        (replace(kernel, **{core.value: changed}), site)
        for edit in edits
        for core, body in kernel.parts.items()
        for changed, site in _edited(edit, body)
    )


def _with_slot(kernel: Kernel, name: str, **changes: object) -> tuple[Kernel, None]:
    return replace(kernel, slots=tuple(replace(s, **changes) if s.name == name else s for s in kernel.slots)), None


def _uses(kernel: Kernel) -> dict[str, list[int]]:
    """Where in the text each slot is used."""
    uses = defaultdict(list)
    for place, statement in enumerate(each for body in kernel.parts.values() for each in walk(body)):
        for operand in getattr(statement, "operands", ()):
            if isinstance(operand, Tile):
                uses[operand.slot].append(place)
    return uses


def overlap(kernel: Kernel) -> Mutated:
    """Two copies of a multi-buffered slot, or two slots of which one is used in the midst of the other's uses."""
    uses = _uses(kernel)
    slots = [slot for slot in kernel.slots if slot.name in uses]
    for slot in slots:
        if len(set(slot.addresses)) > 1:
            yield _with_slot(kernel, slot.name, addresses=slot.addresses[:1] * len(slot.addresses))
    for pair in combinations(slots, 2):
        small, large = sorted(pair, key=lambda slot: slot.size)
        ours, theirs = uses[small.name], uses[large.name]
        if small.space is large.space and ours[0] < theirs[-1] and theirs[0] < ours[-1]:
            yield _with_slot(kernel, small.name, addresses=(large.addresses[0], *small.addresses[1:]))


def misalign(kernel: Kernel) -> Mutated:
    for slot in kernel.slots:
        half = CHIP.memory(slot.space).alignment // 2
        yield _with_slot(kernel, slot.name, addresses=(*slot.addresses[:-1], slot.addresses[-1] + half))


def _is(kind: type) -> Callable[[Statement], bool]:
    return lambda statement: isinstance(statement, kind)


MUTATIONS = {
    "Drop a wait or a set": everywhere(partial(drop, _is(WaitFlag | SetFlag))),
    "Drop a set with its wait": everywhere(drop_pair),
    "Move a wait later or a set earlier": everywhere(partial(delay, WaitFlag), partial(hasten, SetFlag)),
    "Drop a cross-core wait or set": everywhere(partial(drop, _is(WaitCrossFlag | SetCrossFlag))),
    "Move a cross-core wait or set": everywhere(partial(delay, WaitCrossFlag), partial(hasten, SetCrossFlag)),
    "Drop a barrier": everywhere(partial(drop, _is(PipeBarrier))),
    "Overlap two buffers": overlap,
    "Halve scratch": everywhere(halve_scratch),
    "Skip the K padding": everywhere(partial(drop, lambda statement: getattr(statement, "name", "") == "zero_pad")),
    "Misalign an address": misalign,
}

# Judging

CAUGHT = VERIFIER, SIMULATOR, WRONG = "Verifier", "Simulator", "Wrong result"
SURVIVED = MASKED, NOT_RUN, HARMLESS, MISSED = "Masked", "Never runs", "Harmless", "Missed race"


class Mutant(NamedTuple):
    subject: Subject
    tiles: TileProgram
    site: Statement | None

    def verdict(self) -> str:
        try:
            verify_tiles(self.tiles)
        except tw.Error:
            return VERIFIER
        try:
            result = tw.Program(self.tiles)(*self.subject.arguments)
        except tw.Error:
            return SIMULATOR
        if result.tobytes() != self.subject.result.tobytes():
            return WRONG
        if self.site is not None and id(self.site) not in self.subject.executed:
            return NOT_RUN
        audit = Audit(self.tiles)
        return MISSED if audit.races else MASKED if audit.lost else HARMLESS


def mutants(mutation: str, sample: int | None = None, seed: int = 0) -> list[Mutant]:
    found = []
    for each in map(subject, KERNELS):
        kernels = each.tiles.kernels
        for place, kernel in enumerate(kernels):
            for changed, site in MUTATIONS[mutation](kernel):
                tiles = replace(each.tiles, kernels=(*kernels[:place], changed, *kernels[place + 1 :]))
                found.append(Mutant(each, tiles, site))
    return found if sample is None else random.Random(seed).sample(found, min(sample, len(found)))


def _row(label: str, counts: Counter[str]) -> str:
    return f"| {label} | {counts.total()} | {' | '.join(str(counts[name]) for name in (*CAUGHT, *SURVIVED))} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sample", type=int, help="at most this many mutants of each kind")
    parser.add_argument("--seed", type=int, default=0)
    options, total = parser.parse_args(), Counter[str]()
    print(f"| Mutation | Mutants | {' | '.join((*CAUGHT, *SURVIVED))} |\n|{'---|' * 9}")
    for mutation in MUTATIONS:
        counts = Counter[str]()
        for mutant in mutants(mutation, options.sample, options.seed):
            counts[verdict := mutant.verdict()] += 1
            if verdict in (MASKED, MISSED):
                audit = Audit(mutant.tiles)
                print(f"{verdict} in {mutant.subject.name}: {(audit.races or audit.lost)[0]}", file=sys.stderr)
        print(_row(mutation, counts), flush=True)
        total += counts
    print(_row("All", total))
    raised, harmful = total[VERIFIER] + total[SIMULATOR], total.total() - total[NOT_RUN] - total[HARMLESS]
    print(f"\nRefused: {raised / total.total():.1%} of all mutants, {raised / harmful:.1%} of the {harmful} harmful.")
    return 1 if total[MISSED] else 0


if __name__ == "__main__":
    sys.exit(main())
