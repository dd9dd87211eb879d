"""On the 950, what passes between the cube and the vector cores of a block stays on chip."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
from tests.passes.support import instruction_names, verified, whole
from tilefwk import sim
from tilefwk.ir.tile import Instruction, SetCrossFlag, map_bodies, map_parts
from tilefwk.ir.tile.verifier import verify_tiles
from tilefwk.target import Pipe


def between_matmul(x, w):
    out = tw.empty((x.shape[0], w.shape[1]), tw.float32)
    for top in tw.loop(0, x.shape[0], 100):
        out[top : top + 100] = tw.abs(tw.matmul(x[top : top + 100] * 2, w, out_dtype=tw.float32)) + 1
    return out


def expected(x, w):
    return np.abs(2 * np.float32(x) @ np.float32(w)) + 1


@cache
def compiled(depth, width, target="950PR", dtype=tw.float16):
    specs = tw.Tensor(dtype, ["M", depth]), tw.Tensor(dtype, [depth, width])
    return verified(tw.jit(between_matmul, target=target), *specs)


@pytest.mark.parametrize("dtype", [tw.float16, tw.bfloat16, tw.float32], ids=str)
def test_an_operand_goes_to_l1_and_a_product_to_ub(dtype):
    program = compiled(64, 75, dtype=dtype)
    assert {"insert", "drain_out"} <= instruction_names(program)
    for rows in (1, 57, 6531):  # One core has no rows, a few, and each block has several trips.
        x, w = whole(rows, 64, dtype=dtype.numpy), whole(64, 75, dtype=dtype.numpy)
        assert_array_equal(program(x, w), expected(x, w))


def test_only_the_arguments_and_the_result_move_through_gm():
    x, w = whole(12800, 64, dtype=np.float16), whole(64, 128, dtype=np.float16)
    least = x.nbytes + 12800 * 128 * 4
    assert compiled(64, 128).profile(x, w).gm_bytes < 1.3 * least
    assert compiled(64, 128, "910B2").profile(x, w).gm_bytes > 2.5 * least


@pytest.mark.parametrize("dtype", [tw.float16, tw.float32], ids=str)
def test_an_operand_whose_depth_ends_inside_a_fractal(dtype):
    """The last block of a row is filled with zeros. That is enough unless a fractal is two blocks deep."""
    program, x, w = compiled(70, 64, dtype=dtype), whole(300, 70, dtype=dtype.numpy), whole(70, 64, dtype=dtype.numpy)
    assert ("insert" in instruction_names(program)) == (dtype is tw.float16)
    assert_array_equal(program(x, w), expected(x, w))


@pytest.mark.parametrize(
    ("rows", "depth", "width"),
    [(64, 48, 272), (235, 320, 15)],
    ids=["its last tile is ragged", "the other operand's copies would fill L1"],
)
def test_an_inserted_operand_has_room(rows, depth, width):
    def batched(x, w):
        out = tw.empty((x.shape[0], rows, width), tw.float32)
        for i in tw.loop(x.shape[0]):
            out[i] = tw.matmul(x[i], w[i] * 2, out_dtype=tw.float32)
        return out

    specs = tw.Tensor(tw.float16, ["B", rows, depth]), tw.Tensor(tw.float16, ["B", depth, width])
    program = verified(tw.jit(batched, target="950PR"), *specs)
    x, w = whole(3, rows, depth, dtype=np.float16), whole(3, depth, width, dtype=np.float16)
    assert "insert" in instruction_names(program)
    assert_array_equal(program(x, w), np.float32(x) @ np.float32(w) * 2)


def edited(program, change):
    def body(statements):
        return tuple(map_bodies(change(each), body) for each in statements)

    return replace(program.tiles, kernels=tuple(map_parts(kernel, body) for kernel in program.tiles.kernels))


def run(tiles, rows=12800):
    x, w = whole(rows, 64, dtype=np.float16), whole(64, 64, dtype=np.float16)
    (result,), (size,) = tiles.signature.results, tiles.signature.scalars
    sim.run(tiles, {"x": x, "w": w, result.name: np.empty((rows, 64), np.float32)}, {size.name: rows})


@pytest.mark.parametrize(("pipe", "space"), [(Pipe.FIX, "UB"), (Pipe.MTE3, "L1")], ids=["drain", "insert"])
def test_a_write_to_another_cores_memory_races_without_its_flag(pipe, space):
    def from_the_wrong_pipe(each):
        return replace(each, pipe=Pipe.MTE2) if isinstance(each, SetCrossFlag) and each.pipe is pipe else each

    with pytest.raises(tw.HazardError, match=f"race at {space} .* must set a cross-core flag on {pipe}"):
        run(edited(compiled(64, 64), from_the_wrong_pipe))


def test_each_vector_core_has_its_own_ub():
    def to_the_other(each):
        is_drain = isinstance(each, Instruction) and each.name == "drain_out"
        return replace(each, mode="to_second" if each.mode == "to_first" else "to_first") if is_drain else each

    with pytest.raises(tw.HazardError, match="unwritten"):
        run(edited(compiled(64, 64), to_the_other), rows=10)


def test_another_cores_memory_needs_a_mixed_kernel():
    tiles = compiled(64, 64).tiles
    with pytest.raises(tw.UnsupportedError, match="a cube and a vector part"):
        verify_tiles(replace(tiles, kernels=tuple(replace(kernel, vector=None) for kernel in tiles.kernels)))
