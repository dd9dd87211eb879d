"""Takes synchronisation out of compiled kernels: the simulator must notice."""

from collections import defaultdict
from functools import cache

import numpy as np
import pytest

import tilefwk as tw
from tests.passes.support import softmax
from tests.sim.programs import call, random, statements, without
from tilefwk.ir.tile import PipeBarrier, SetCrossFlag, SetFlag, WaitCrossFlag, WaitFlag
from tilefwk.sim.walk import Observer, Walker


def product(a, b):
    with tw.tiling(cube=(32, 32, 32)):
        return tw.matmul(a, b)


def mixed(a, b):
    out = tw.Tensor(tw.float32, [a.shape[0], 32, 32])
    for i in tw.loop(a.shape[0]):
        out[i] = tw.exp(tw.matmul(a[i], b[i], out_dtype=tw.float32))
    return out


# Large enough that every core goes round its buffers more than once.
KERNELS = {
    "add": (lambda a, b: a + b, [((48 * 40_000,), tw.float32)] * 2),
    "softmax": (softmax, [((1500, 1001), tw.float32)]),
    "product": (product, [((250, 1200), tw.float16), ((1200, 300), tw.float16)]),
    "mixed": (mixed, [((100, 32, 32), tw.float16)] * 2),
}


class Executed(Observer):
    def __init__(self):
        self.ids = set()

    def block(self, block):
        self.ids.update(id(step.statement) for step in block.steps)


@cache
def compiled(name):
    function, specs = KERNELS[name]
    arguments = [random(*shape, dtype=dtype) for shape, dtype in specs]
    tiles, executed = tw.jit(function).compile(*arguments).tiles, Executed()
    walker = Walker(tiles)
    walker.walk((), walker.extents(()), executed)
    assert np.isfinite(call(tiles, *arguments)).all()
    return tiles, arguments, executed.ids


def executed(name, kind):
    tiles, _, ids = compiled(name)
    return [statement for statement in statements(tiles, kind) if id(statement) in ids]


def fault(name, *removed):
    tiles, arguments, _ = compiled(name)
    try:
        call(without(tiles, *removed), *arguments)
    except tw.HazardError as error:
        return error.message
    return ""


@pytest.mark.parametrize("name", KERNELS)
def test_deleting_any_wait_is_a_hazard(name):
    waits = executed(name, WaitFlag | WaitCrossFlag)
    assert waits
    assert [wait for wait in waits if not fault(name, wait)] == []


@pytest.mark.parametrize("name", KERNELS)
def test_deleting_sets_with_their_waits_is_a_race(name):
    groups = defaultdict(list)
    for flag in statements(compiled(name)[0], SetFlag | WaitFlag | SetCrossFlag | WaitCrossFlag):
        groups[(flag.source, flag.target) if isinstance(flag, SetFlag | WaitFlag) else "cross"].append(flag)
    assert ("cross" in groups) == (name == "mixed")
    if "cross" in groups:  # Its round trips order so much that some flags within a core are spare.
        groups = {"cross": groups["cross"]}
    faults = {pipes: fault(name, *flags) for pipes, flags in groups.items()}
    assert {pipes: text for pipes, text in faults.items() if not text.startswith("race")} == {}


def test_deleting_a_barrier_is_a_race():
    barriers = executed("softmax", PipeBarrier)
    assert barriers
    assert [barrier for barrier in barriers if "pipe_barrier" not in fault("softmax", barrier)] == []
