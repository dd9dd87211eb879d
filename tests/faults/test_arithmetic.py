"""Integers, loop bounds and special values, where C++ or the hardware would answer otherwise than Python."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilefwk as tw
from tests.passes.support import whole
from tests.vendor.support import sim_and_emulator
from tilefwk import nn

F32, I32 = tw.float32, tw.int32


@sim_and_emulator
def test_run_time_integers_divide_as_in_python(backend):
    @tw.jit(backend=backend)
    def arithmetic(given: tw.Tensor[I32, 4], out: tw.Tensor[I32, 6]):
        seven, three, x, a = (tw.get_tensor_data(given, [k]) for k in range(4))
        quotients = -seven // three, -seven % three, tw.ceil_div(seven, -three)
        nested = (8 * (x % 4)) % 64, (2 * (x % 3)) % 3, ((2 * a + 2) * a + 5) // 6
        for place, value in enumerate((*quotients, *nested)):
            tw.set_tensor_data(value, [place], out)

    out = np.zeros(6, np.int32)
    arithmetic(np.int32([7, 3, 2, 1]), out)
    assert out.tolist() == [-3, 2, -2, 16, 1, 1]


@sim_and_emulator
def test_a_read_past_31_bits_reaches_its_row(backend):
    @tw.jit(backend=backend, check=False)
    def pick(table: tw.Tensor[tw.int8, "R", 102400], row: tw.Tensor[I32, 1]):
        return table[tw.get_tensor_data(row, [0])]

    table = np.zeros((20974, 102400), np.int8)  # Pages that are never touched take no memory.
    table[20972] = 7
    assert (pick(table, np.int32([20972])) == 7).all()


def test_a_write_past_31_bits_reaches_its_row():
    @tw.jit(check=False)
    def mark(rows: int, row: tw.Tensor[I32, 1]):
        table = tw.empty([rows, 102400], dtype=tw.int8)
        table[tw.get_tensor_data(row, [0])] = 7
        return table

    assert (mark(20974, np.int32([20972]))[20972] == 7).all()


def test_a_reciprocal_square_root_is_not_the_hardware_estimate():
    kernel, x = tw.jit(lambda x: tw.rsqrt(x + 1e-6)), np.geomspace(1e-9, 1e9, 999, dtype=np.float32)
    assert_allclose(kernel(x), (x.astype(np.float64) + 1e-6) ** -0.5, rtol=3e-7)
    assert "TRSQRT" not in kernel.compile(x).source


def test_clamping_keeps_a_nan():
    x = np.float32([np.nan, -2, 0.5, 2])
    assert_array_equal(tw.jit(lambda x: tw.clip(x, -1, 1))(x), [np.nan, -1, 0.5, 1])


def test_a_loop_may_count_down():
    @tw.jit
    def digits(x: tw.Tensor[I32, 1], start: int, step: int):
        for i in tw.loop(start, 0, step):
            x[...] = x * 10 + i
        for i in tw.loop(4, 0, -1):
            x[...] = x * 10 + i

    digits(x := np.zeros(1, np.int32), 4, -1)
    assert x.item() == 4321_4321


@pytest.mark.parametrize("unroll", [1, 2, 4])
@pytest.mark.parametrize("stop", [9, 12])
def test_unrolling_keeps_every_trip_and_one_first_and_last(unroll, stop):
    @tw.jit
    def count(out: tw.Tensor[I32, "B", 3], stop: int):
        for b in tw.loop(out.shape[0]):
            for i in tw.loop(0, stop, 4, unroll=unroll):
                out[b, :1] += 1
                if tw.is_loop_begin(i):
                    out[b, 1:2] += 100 + i
                if tw.is_loop_end(i):
                    out[b, 2:] += 100 + i

    count(out := np.zeros((2, 3), np.int32), stop)
    assert out.tolist() == [[3, 100, 108]] * 2


def test_a_length_that_is_only_a_bound_compiles_once():
    @tw.jit
    def rope(x: tw.Tensor[F32, 320, 64], cos: tw.Tensor[F32, 320, 32], sin: tw.Tensor[F32, 320, 32], length: int):
        return nn.rope(x[:length], cos[:length], sin[:length])

    x, cos, sin = whole(320, 64), whole(320, 32), whole(320, 32, seed=1)
    expected = np.hstack([x[:, :32] * cos - x[:, 32:] * sin, x[:, 32:] * cos + x[:, :32] * sin])
    for length in (112, 148, 205, 311):
        assert_array_equal(rope(x, cos, sin, length), expected[:length])
    assert rope.compile_count == 1


@pytest.mark.parametrize("source", [np.array(True), np.float32(3), np.arange(8, dtype=np.int32)[::-1]], ids=repr)
def test_rank_0_read_only_and_reversed_inputs_arrive_through_dlpack(source):
    array = np.asarray(source).view()
    array.flags.writeable = False
    tensor = tw.from_dlpack(array)
    assert_array_equal(tw.jit(lambda x: x.copy())(tensor).numpy(), array, strict=True)
    with pytest.raises(tw.TraceError, match="x is read-only"):
        tw.jit(lambda x: x.assign(tw.zeros_like(x)))(tensor)
