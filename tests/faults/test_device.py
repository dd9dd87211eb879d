"""What the vendor's CPU mode lets through, and a device gets wrong."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
from tests.passes.support import instructions, whole
from tests.sim.programs import matmul, statements
from tilefwk.codegen import INCLUDE
from tilefwk.ir.tile import Instruction, Tile
from tilefwk.ir.tile.instructions import record_for
from tilefwk.target import Space
from tilefwk.target.a2 import A2

COPY = """tilefwk tiles 1
target "910B2"
program copy with written=[y]
param x: float32[64]
param y: float32[64]
workspace 0
kernel copy(x, y) {{
  slot a, UB, size=256, addresses=[0]
  vector {{
    load UB(a, float32[8, 8], valid=[{rows}, 8]), GM(x, float32[{rows}, 8], offset=0, stride=8)
    set_flag MTE2, MTE3, 0
    wait_flag MTE2, MTE3, 0
    store GM(y, float32[8, 8], offset=0, stride=8), UB(a, float32[8, 8])
  }}
}}
host {{
  launch copy, blocks=1, buffers=[x, y], scalars=[]
}}
"""


def test_a_tile_is_stale_outside_what_was_loaded():
    x, y = whole(64), np.zeros(64, np.float32)
    tw.parse(COPY.format(rows=8))(x, y)
    assert_array_equal(y, x)
    with pytest.raises(tw.HazardError, match="24 of the 64 elements of 'y'"):
        tw.parse(COPY.format(rows=5))(x, y)


def test_every_tile_of_the_cube_is_spaced_by_its_valid_extents():
    header = (INCLUDE / "tilefwk" / "kernel.hpp").read_text()
    assert all(f"{kind} = pto::Tile{kind}Compact<" in header for kind in ("Left", "Right", "Acc"))


def test_an_accumulator_cannot_move_to_l1():
    drain = next(s for s in statements(matmul(), Instruction) if s.name == "store")
    accumulator = drain.operands[1]
    for name in ("move", "store", "extract"):
        with pytest.raises(tw.UnsupportedError, match="takes"):
            record_for(Instruction(name, (replace(accumulator, space=Space.L1), accumulator)), A2)


def test_no_matmul_accumulates_into_a_window_of_rows():
    @tw.jit
    def add_rows(total, a, b):
        total = total + a @ b
        total[16:32] += a[:16] @ b
        return total

    total, a, b = whole(64, 64), whole(64, 48), whole(48, 64)
    expected = total + a @ b
    expected[16:32] += a[:16] @ b
    assert_array_equal(add_rows(total, a, b), expected)
    tiles = [x for s in instructions(add_rows.compile(total, a, b)) for x in s.operands if isinstance(x, Tile)]
    assert {tile.offset for tile in tiles if tile.space is Space.L0C} == {0}


def test_a_cast_that_the_hardware_lacks_takes_several_steps():
    kernel, x = tw.jit(lambda x: x.astype(tw.int8)), np.float32([-128, -100.99, -0.5, 0.99, 126.99, 127])
    assert_array_equal(kernel(x), x.astype(np.int8))
    pairs = [(s.operands[1].dtype, s.operands[0].dtype) for s in instructions(kernel.compile(x)) if s.name == "convert"]
    assert pairs and (tw.float32, tw.int8) not in pairs


def test_a_load_cannot_step_over_elements_of_a_row():
    x = whole(9, 70)
    assert_array_equal(tw.jit(lambda x: x[:, 1::3] + 1)(x), x[:, 1::3] + 1)
    with pytest.raises(tw.ParseError):
        tw.parse(COPY.format(rows=8).replace("stride=8)", "stride=[8, 2])", 1))
