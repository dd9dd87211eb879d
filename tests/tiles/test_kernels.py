"""Explicit kernels against NumPy. The simulator checks every flag and address that the compiler has added."""

import numpy as np
import pytest

import tilefwk as tw
from tests.passes.support import eager_and_sim, normal, verified, whole
from tests.vendor.support import check_device_headers, needs_toolchain
from tilefwk import tiles
from tilefwk.ir.tile import PipeBarrier, SetCrossFlag, walk
from tilefwk.target import Pipe

Rows = tw.Tensor[tw.float32, "M", 64]
Halves = tw.Tensor[tw.float16, "M", 64]
Square = tw.Tensor[tw.float16, 64, 64]


@tiles.kernel
def halve(x: Rows, out: Rows):
    for i in tiles.grid(0, x.shape[0], 128):
        a = tiles.load(x[i : i + 128], "UB")
        tiles.muls(a, a, 0.5)
        tiles.store(out[i : i + 128], a)


@eager_and_sim
@pytest.mark.parametrize("rows", [0, 1, 129, 13000])
def test_a_tile_is_changed_in_place(rows, backend):
    x, out = normal(rows, 64), np.ones((rows, 64), np.float32)
    halve.with_options(backend=backend)(x, out)
    np.testing.assert_array_equal(out, x / 2)


def test_an_argument_may_be_passed_twice():
    x = whole(200, 64)
    halve(x, x)
    np.testing.assert_array_equal(x, whole(200, 64) / 2)


def test_lengths_come_from_data():
    @tiles.kernel
    def ragged_sums(x: tw.Tensor[tw.float32, "B", "S", 40], lens: tw.Tensor[tw.int32, "B"]):
        out = tw.empty((x.shape[0], 40), tw.float32)
        for b in tiles.grid(x.shape[0]):
            total, rows = tiles.fill(tiles.empty((40,), tw.float32), 0.0), x[b, : max(lens[b].item(), 0)]
            for s in tw.loop(0, rows.shape[0], 32):
                tiles.add(total, total, tiles.col_sum(tiles.load(rows[s : s + 32], "UB"), "UB"))
            if rows.shape[0] == 0:
                tiles.fill(total, -1.0)
            tiles.store(out[b], total)
        return out

    x, lens = whole(70, 100, 40), np.arange(70, dtype=np.int32) * 7 % 101
    expected = [x[b, :n].sum(0) if n else np.full(40, -1) for b, n in enumerate(lens)]
    np.testing.assert_array_equal(verified(ragged_sums)(x, lens), expected)


def test_a_loop_carries_numbers_and_ends_early():
    @tiles.kernel
    def compact(x: Rows, keep: tw.Tensor[tw.int32, "M"], out: tw.Tensor[tw.float32, "N", 64]):
        count = 0
        for i in tw.loop(x.shape[0]):
            if count == out.shape[0]:
                break
            if keep[i].item() > 0:
                tiles.store(out[count], tiles.load(x[i], "UB"))
                count += 1

    x, keep, out = normal(40, 64), whole(40, dtype=np.int32), np.zeros((7, 64), np.float32)
    verified(compact)(x, keep, out)
    np.testing.assert_array_equal(out, x[keep > 0][:7])


def test_a_trip_reads_what_the_last_one_stored():
    @tiles.kernel
    def running_sum(x: Rows):
        for i in tw.loop(1, x.shape[0]):
            a, b = tiles.load(x[i - 1], "UB"), tiles.load(x[i], "UB")
            tiles.store(x[i], tiles.add(a, b, "UB"))

    x = whole(20, 64)
    verified(running_sum)(x)
    np.testing.assert_array_equal(x, whole(20, 64).cumsum(0))


def test_a_variable_that_changes_hides_no_overlap():
    @tiles.kernel
    def chain(x: tw.Tensor[tw.float32, 12, 64]):
        at = 0
        for _ in tw.loop(x.shape[0] - 1):
            tiles.store(x[at + 1], tiles.adds(tiles.load(x[at], "UB"), 1.0, "UB"))
            at = at + 1

    x = whole(12, 64)
    chain(x)
    np.testing.assert_array_equal(x, x[0] + np.arange(12)[:, None])


def test_parts_that_are_apart_need_no_barrier():
    @tiles.kernel
    def swap_halves(x: Rows, out: Rows):
        for i in tiles.grid(0, x.shape[0], 16):
            a = tiles.load(x[i : i + 16], "UB")
            tiles.store(out[i : i + 16, :32], a[:, 32:])
            tiles.store(out[i : i + 16, 32:], a[:, :32])

    x, out = normal(1001, 64), normal(1001, 64, seed=1)
    swap_halves(x, out)
    np.testing.assert_array_equal(out, np.roll(x, 32, 1))
    statements = walk(swap_halves.compile().tiles.kernels[0].vector)
    assert PipeBarrier(Pipe.MTE3) not in statements


def test_instructions_with_modes_and_masks():
    @tiles.kernel
    def floor_of_larger(x: Rows, y: Rows):
        out = tw.empty(x.shape, tw.int32)
        for i in tiles.grid(0, x.shape[0], 16):
            a, b = tiles.load(x[i : i + 16], "UB"), tiles.load(y[i : i + 16], "UB")
            mask = tiles.compare(tiles.empty((a.shape[0], 8), tw.uint8), a, b, mode="gt")
            larger = tiles.select(mask, a, b, "UB")
            tiles.store(out[i : i + 16], tiles.convert(larger, "UB", dtype=tw.int32, mode="floor"))
        return out

    x, y = 9 * normal(2, 37, 64)
    np.testing.assert_array_equal(floor_of_larger(x, y), np.floor(np.maximum(x, y)))


def layers(lag):
    """(x @ w + 1) @ w, from the cube to the vector cores and back."""

    def two_layers(x: Halves, w: Square):
        out = tw.empty(x.shape, tw.float32)
        right = tiles.extract(tiles.load(w, "L1"), "L0B")
        mine = slice(tiles.vector_core() * 16, tiles.vector_core() * 16 + 16)
        for band in tiles.grid(0, x.shape[0], 160):
            rows, result = x[band : band + 160], out[band : band + 160]
            for i in tw.loop(0, rows.shape[0], 32):
                first = tiles.matmul(tiles.extract(tiles.load(rows[i : i + 32], "L1"), "L0A"), right, "L0C")
                passed = tiles.store(tiles.empty(first.shape, tw.float32, "GM"), first)
                hidden = tiles.empty(first.shape, tw.float16, "GM")
                shifted = tiles.adds(tiles.load(passed[mine], "UB"), 1.0, "UB")
                tiles.store(hidden[mine], tiles.convert(shifted, "UB", dtype=tw.float16))
                tiles.lag(lag)
                left = tiles.extract(tiles.load(hidden, "L1"), "L0A")
                tiles.store(result[i : i + 32], tiles.matmul(left, right, "L0C"))
        return out

    return tiles.kernel(two_layers)


def check_layers(program):
    for rows in (1, 47, 4100):
        x, w = whole(rows, 64, dtype=np.float16), whole(64, 64, dtype=np.float16)
        np.testing.assert_array_equal(program(x, w), (np.float32(x) @ w + 1) @ w)


@pytest.mark.parametrize("lag", [0, 1, 7])
def test_cube_and_vector_cores_pass_values_both_ways(lag):
    check_layers(verified(layers(lag)))


@needs_toolchain
def test_a_mixed_kernel_through_the_device_headers():
    program = layers(2).with_options(backend="pto-cpu").compile()
    check_device_headers(program.tiles)
    check_layers(program)


def test_cores_meet_in_a_tensor():
    @tiles.kernel
    def crossed(x: Square, scratch: tw.Tensor[tw.float32, 64, 64]):
        out, core, a = tw.empty(x.shape, tw.float32), tiles.vector_core(), tiles.load(x, "L1")
        tiles.store(scratch, tiles.matmul(tiles.extract(a, "L0A"), tiles.extract(a, "L0B"), "L0C"))
        for r in tw.loop(core * 32, core * 32 + 32, 16):
            tiles.store(scratch[r : r + 16], tiles.muls(tiles.load(scratch[r : r + 16], "UB"), 2.0, "UB"))
        theirs = slice(32 - core * 32, 64 - core * 32)
        tiles.store(out[theirs], tiles.load(scratch[theirs], "UB"))
        return out

    x = whole(64, 64, dtype=np.float16)
    np.testing.assert_array_equal(verified(crossed)(x, normal(64, 64)), 2 * np.float32(x) @ x)


def test_more_queues_than_flags():
    @tiles.kernel
    def many(x: Square):
        out, a = tw.empty((10, 64, 64), tw.float32), tiles.load(x, "L1")
        product = tiles.matmul(tiles.extract(a, "L0A"), tiles.extract(a, "L0B"), "L0C")
        mine = slice(tiles.vector_core() * 32, tiles.vector_core() * 32 + 32)
        for k in range(10):
            passed = tiles.store(tiles.empty((64, 64), tw.float32, "GM"), product)
            tiles.store(out[k, mine], tiles.adds(tiles.load(passed[mine], "UB"), float(k), "UB"))
        return out

    x = whole(64, 64, dtype=np.float16)
    np.testing.assert_array_equal(many(x), np.float32(x) @ x + np.arange(10)[:, None, None])
    assert any(isinstance(each, SetCrossFlag) for each in walk(many.compile().tiles.kernels[0].cube))


def test_a_bias_and_an_nz_weight():
    @tiles.kernel
    def linear(x, w, bias):
        out = tw.empty((x.shape[0], w.shape[1]), tw.float32)
        for j in tiles.grid(0, w.shape[1], 32):
            left, right = (
                tiles.extract(tiles.load(x, "L1"), "L0A"),
                tiles.extract(tiles.load(w[:, j : j + 32], "L1"), "L0B"),
            )
            row = tiles.move(tiles.load(bias[j : j + 32], "L1"), "BIAS")
            tiles.store_relu(out[:, j : j + 32], tiles.matmul_bias(left, right, row, "L0C"))
        return out

    x, w, bias = whole(21, 40, dtype=np.float16), whole(40, 75, dtype=np.float16), whole(75)
    np.testing.assert_array_equal(linear(x, tw.to_nz(w), bias), np.maximum(x @ w + bias, 0))


def test_a_slice_gives_its_bound_to_a_tile():
    """Though the tracer can prove that the author's `min` is idle, and drops it."""

    @tiles.kernel
    def negate(x: tw.Tensor[tw.float32, 64000]):
        for first in tiles.grid(0, 64000, 1300):
            for at in tw.loop(first, min(first + 1300, 64000), 4096):
                part = x[at : min(at + 4096, first + 1300)]
                tiles.store(part, tiles.muls(tiles.empty(part.shape, tw.float32), tiles.load(part, "UB"), -1.0))

    x = normal(64000)
    negate(x)
    np.testing.assert_array_equal(x, -normal(64000))
