"""On the 950, elementwise instructions share a loop, and pass their values in registers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilefwk as tw
from benchmarks.common import half
from tests.passes.support import instructions, normal, numpy_softmax, verified, whole
from tests.vendor.support import check_device_headers, needs_toolchain
from tilefwk import nn, tiles
from tilefwk.target.isa.functions import has_short_rows


def on_950(function, *specs, **options):
    return verified(tw.jit(function, target="950PR", **options), *specs)


def every_step(xp, x, y, row, scale):
    """Exact but for its last result."""
    wide = xp.astype(x, xp.float32)
    mixed = xp.minimum(xp.maximum(abs(wide * row - y) + 2, y), 40) * scale
    mixed = xp.maximum(xp.minimum(mixed - xp.max(mixed, axis=1, keepdims=True), row), -9) / 7
    rounded = xp.astype(xp.astype(mixed, x.dtype), xp.float32) * 64
    spread = xp.sqrt(abs(y) + 1) + rounded
    return xp.astype(spread, x.dtype), xp.min(rounded, axis=1), xp.sum(y * row, axis=1), xp.log(xp.exp(mixed) + 1)


def check_every_step(dtype, shapes, **options):
    def kernel(x, y, row, scale: float):
        return every_step(tw, x, y, row, scale)

    specs = tw.Tensor(dtype, ["M", "N"]), tw.Tensor(tw.float32, ["M", "N"]), tw.Tensor(tw.float32, ["N"])
    program = on_950(kernel, *specs, 0.5, **options)
    for shape in shapes:
        arguments = whole(*shape, dtype=dtype.numpy), whole(*shape, seed=1), whole(shape[1]), 0.3
        (*exact, close), (*wanted, nearly) = program(*arguments), every_step(np, *arguments)
        for pair in zip(exact, wanted, strict=True):
            assert_array_equal(*pair, strict=True)
        assert_allclose(close, nearly, 1e-6)
    return program


@pytest.mark.parametrize("dtype", [tw.float16, tw.bfloat16], ids=str)
def test_every_step_gives_numpys_numbers(dtype):
    check_every_step(dtype, [(1, 1), (37, 203), (130, 700), (2, 20_000)])


@needs_toolchain
@pytest.mark.parametrize("dtype", [tw.float16, tw.bfloat16], ids=str)
def test_every_step_through_the_device_headers(dtype):
    check_device_headers(check_every_step(dtype, [(1, 1), (37, 203)], backend="pto-cpu").tiles)


def test_a_softmax_is_a_few_vector_functions():
    x = normal(300, 1000, dtype=np.float16)
    program = on_950(nn.softmax, x)
    assert sum(each.name not in ("load", "store") for each in instructions(program)) <= 4
    assert_allclose(program(x), numpy_softmax(x), 1e-3, 1e-7)


def test_a_total_that_a_loop_carries_is_stored():
    x = whole(3, 150_000)
    assert_array_equal(on_950(lambda x: tw.sum(x * x + 1, axis=1), x)(x), np.sum(x * x + 1, axis=1))


@needs_toolchain
def test_totals_of_short_rows_through_the_device_headers():
    """Rows that fill their registers are joined with no mask, and the others merge their last."""

    def totals(xp, full, ragged):
        return [total for x in (full, ragged) for total in (xp.max(-1 - abs(x), axis=1), xp.sum(x + 1, axis=1))]

    arguments = whole(300, 128), whole(200, 150)
    program = on_950(lambda full, ragged: totals(tw, full, ragged), *arguments, backend="pto-cpu")
    assert all(has_short_rows(each.operands) for each in instructions(program) if "row_" in each.mode)
    for pair in zip(program(*arguments), totals(np, *arguments), strict=True):
        assert_array_equal(*pair)


def test_a_ragged_row_pays_to_merge_its_last_register():
    def busy_us(cols):
        @tiles.kernel(target="950PR")
        def sums(x: tw.Tensor[tw.float32, 64, cols]):
            out = tw.empty((64, 1), tw.float32)
            tiles.store(out, tiles.row_sum(tiles.load(x, "UB"), "UB"))
            return out

        profile = sums.compile().profile(tw.Tensor(tw.float32, (64, cols)))
        return sum(us for (_, pipe), us in profile.lines.items() if pipe == "V")

    assert busy_us(248) > 1.05 * busy_us(256)


def test_a_fill_in_a_branch_joins_the_steps_after_it():
    @tiles.kernel(target="950PR")
    def restarted(x: tw.Tensor[tw.float32, 6, 8, 64]):
        out, total = tw.empty(x.shape, tw.float32), tiles.empty((8, 64), tw.float32, copies=1)
        for i in tw.loop(6):
            part = tiles.load(x[i], "UB")
            if i % 3 == 0:
                tiles.fill(total, 5.0)
            tiles.store(out[i], tiles.muls(tiles.add(total, total, part), 2.0, "UB"))
        return out

    x = whole(6, 8, 64)
    sums = x.reshape(2, 3, 8, 64).cumsum(axis=1) + 5
    assert_array_equal(restarted(x), 2 * sums.reshape(x.shape))
    assert "fill" not in {each.name for each in instructions(restarted.compile())}


@needs_toolchain
def test_short_rows_of_every_length_through_the_device_headers():
    """One program, so each length takes another copy of the loop. The longest come first, and leave junk behind."""

    @tiles.kernel(target="950PR", backend="pto-cpu")
    def kernel(x: tw.Tensor[tw.float32, 5, "N"]):
        out, sums = tw.empty((5, 256), tw.float32), tw.empty((5, 1), tw.float32)
        shifted = tiles.adds(tiles.load(x[:, :256], "UB"), 1.0, "UB")
        tiles.store(sums, tiles.row_sum(shifted, "UB"))
        tiles.store(out[:, : min(256, x.shape[1])], shifted)
        return out, sums

    for cols in (256, 255, 193, 192, 129, 128, 65, 64, 63, 1):
        out, sums = kernel(x := whole(5, cols))
        assert_array_equal(out[:, :cols], x + 1)
        assert_array_equal(sums[:, 0], np.sum(x + 1, axis=1))


def test_rms_norm_keeps_up_with_the_vendors():
    """30.04 us is CANN Bench's time for npu_rms_norm on a 950PR."""
    arguments = half(4096, 4096), half(4096)
    assert on_950(nn.rms_norm, *arguments).profile(*arguments).time_us < 1.1 * 30.04


def test_the_text_of_a_function_is_read_and_checked():
    x = normal(5, 100)
    text = str(on_950(lambda x: tw.sqrt(x * x + 1), x).tiles)
    assert_array_equal(tw.parse(text)(x), np.sqrt(x * x + 1))
    with pytest.raises(tw.Error, match=r"tanh.* is not a step of a vector function"):
        tw.parse(text.replace("= sqrt(", "= tanh("))
    with pytest.raises(tw.Error, match="no registers"):
        tw.parse(text.replace('"950PR"', '"910B2"'))


def test_division_and_the_transcendentals_take_subnormals_for_zero():
    x = np.float32([1e-39, -1e-39, 4])
    found = on_950(lambda x: (tw.sqrt(x), x / 3, x * 3), x)(x)
    assert_array_equal(found, np.float32([[0, 0, 2], [0, 0, 4 / 3], x * 3]))
