"""Rings, hand-offs and barriers, on programs that the emitters do not happen to make."""

from dataclasses import replace

import numpy as np
import pytest

import tilefwk as tw
from tests.passes.support import normal
from tilefwk.ir import schedule as s
from tilefwk.ir.tile import SetFlag, walk
from tilefwk.ir.verifier import verify
from tilefwk.passes import run_passes
from tilefwk.passes.memory.slots import allocate_slots
from tilefwk.passes.sync.barriers import synchronise
from tilefwk.passes.sync.handoff import insert_handoffs
from tilefwk.passes.sync.pipeline import pipeline
from tilefwk.symbolic import bounds
from tilefwk.target import Pipe, get_target

TARGET = get_target("910B2")
HEAD = """tilefwk tiles 1
target "910B2"
program by_hand
param x: float32[40, 64]
result y: float32[40, 64]
workspace 0
host {
  launch rows, blocks=1, buffers=[x, y], scalars=[]
}
"""
WINDOW = "float32[8, 64], offset=i * 64, stride=64"
A, B = (f"UB({slot}, float32[8, 64])" for slot in "ab")
LOAD_A, STORE_A, STORE_B = f"load {A}, GM(x, {WINDOW})", f"store GM(y, {WINDOW}), {A}", f"store GM(y, {WINDOW}), {B}"


def finished(*statements, copies=2, a=""):
    """A loop over rows, given its rings, addresses and barriers."""
    slots = [f"slot a, UB, size=2048{a}", "slot b, UB, size=2048"]
    loop = ["for i: int[0..] in range(0, 40, 8) {", *statements, "}"]
    lines = [f"kernel rows(x, y) with ring_copies={copies} {{", *slots, "vector {", *loop, "}", "}"]
    tiles = tw.parse(HEAD + "\n".join(lines)).tiles
    (kernel,) = tiles.kernels
    tiles = replace(tiles, kernels=(synchronise(allocate_slots(pipeline(kernel, TARGET), TARGET), TARGET),))
    verify(tiles)
    return tw.Program(tiles)


@pytest.mark.parametrize("copies", [1, 2, 4])
def test_a_slot_may_pass_through_three_pipes(copies):
    program, x = finished(LOAD_A, f"muls {A}, {A}, 0.5", f"adds {A}, {A}, 1.0", STORE_A, copies=copies), normal(40, 64)
    np.testing.assert_array_equal(program(x), x * np.float32(0.5) + 1)
    assert [len(slot.addresses) for slot in program.tiles.kernels[0].slots] == [copies]


@pytest.mark.parametrize("copies", [1, 2])
def test_a_slot_may_go_back_to_a_pipe(copies):
    program = finished(LOAD_A, f"muls {B}, {A}, 0.5", STORE_B, f"adds {B}, {B}, 1.0", LOAD_A, copies=copies)
    np.testing.assert_array_equal(program(x := normal(40, 64)), x * np.float32(0.5))


def test_a_slot_may_outlast_the_trips_of_its_loop():
    program, x = finished("if i == 0 {", LOAD_A, "}", f"muls {B}, {A}, 0.5", STORE_B, a=", depth=0"), normal(40, 64)
    np.testing.assert_array_equal(program(x), np.tile(x[:8] * np.float32(0.5), (5, 1)))


def test_rings_that_share_two_pipes_do_not_share_flags():
    program = finished(LOAD_A, f"muls {A}, {A}, 0.5", f"adds {B}, {A}, 1.0", STORE_A, STORE_B)
    sets = [each for each in walk(program.tiles.kernels[0].vector) if isinstance(each, SetFlag)]
    first, second = sorted(map(bounds, {each.id for each in sets if each.source is Pipe.V}))
    assert 0 < first[0] < first[1] < second[0] < second[1] <= 4  # A flag for each copy. Flag 0 is the rendezvous's.


def test_running_out_of_flags_is_an_error():
    with pytest.raises(tw.CapacityError, match="V and MTE3 need 9 flags, and a core has 6"):
        finished(LOAD_A, f"muls {A}, {A}, 0.5", f"adds {B}, {A}, 1.0", STORE_A, STORE_B, copies=4)


def test_a_phase_takes_no_name_of_the_authors():
    @tw.jit
    def shift(x: tw.Tensor[tw.int32, 100_000, 64], mte2_v_phase: int, v_mte3_phase: int):
        return x + mte2_v_phase - v_mte3_phase

    x = np.arange(6_400_000, dtype=np.int32).reshape(100_000, 64)
    np.testing.assert_array_equal(shift(x, 7, 2), x + 5)


def test_one_node_may_stand_at_two_places():
    @tw.jit
    def grow(x: tw.Tensor[tw.float32, "B", 64]):
        for b in tw.loop(x.shape[0], parallel=True):
            x[b] += 1

    (task,) = dict(run_passes(grow.compile().graph, TARGET))["plan"].tasks
    (stage,) = s.stages_in(task.body)
    body = insert_handoffs(replace(task, body=(stage, stage)), TARGET).body
    assert (body[0], body[-1]) == (stage, stage)
    assert body[1:-1] and all(isinstance(step, s.CoreSync) for step in body[1:-1])
