"""Algebra on the graph: the same answers, with less work."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
from tests.passes.support import instruction_names, instructions, launches_run, verified, whole
from tilefwk.passes import text_after

AWKWARD = np.float32([-1e9, -300, -128.5, -127.5, -2.5, -0.5, -0.0, 0.5, 1.5, 126.5, 127.5, 255.5, 300, np.inf, np.nan])


@pytest.mark.parametrize("rounding", ["round", "floor", "ceil", "trunc"])
@pytest.mark.parametrize(
    ("low", "high", "dtype"), [(-128, 127, "int8"), (-7, 7, "int8"), (0, 255, "uint8"), (-200, 200, "int8")]
)
def test_a_cast_does_its_own_rounding_and_clamping(rounding, low, high, dtype):
    program = verified(
        tw.jit(lambda x: tw.clip(getattr(tw, rounding)(x), low, high).astype(tw.int32).astype(dtype)), AWKWARD
    )
    expected = np.nan_to_num(np.clip(getattr(np, rounding)(AWKWARD), low, high)).astype(np.int32).astype(dtype)
    assert_array_equal(program(AWKWARD), expected)
    if (low, high) == (np.iinfo(dtype).min, np.iinfo(dtype).max):
        assert instruction_names(program) == {"load", "convert", "store"}


@pytest.mark.parametrize(
    ("pieces", "is_covered"),
    [
        ([np.s_[:10], np.s_[25:], np.s_[10:25]], True),
        ([np.s_[:, ::2], np.s_[:, 1::2]], True),
        ([np.s_[:10], np.s_[11:]], False),
        ([np.s_[:10], np.s_[10:, :39]], False),
        ([np.s_[::3], np.s_[1::3]], False),
    ],
)
def test_a_fill_that_is_wholly_overwritten_is_dropped(pieces, is_covered):
    def assembled(xp, x):
        out = xp.ones((30, 40))
        for piece in pieces:
            out[piece] = x[piece] * 2
        return out

    program = verified(tw.jit(lambda x: assembled(tw, x)), x := whole(30, 40))
    assert_array_equal(program(x), assembled(np, x))
    assert ("fill" not in instruction_names(program)) == is_covered


def test_widened_int8_is_multiplied_as_it_is():
    a, b = whole(37, 300, dtype=np.int8) * 40, whole(300, 50, dtype=np.int8) * 40
    program = verified(tw.jit(lambda a, b: a.astype(tw.float32) @ b.astype(tw.float32)), a, b)
    assert_array_equal(program(a, b), a.astype(np.float32) @ b.astype(np.float32))
    assert {each.operands[1].dtype for each in instructions(program) if each.name == "matmul"} == {tw.int8}


def test_a_bias_of_one_row_is_added_by_the_cube():
    x, w, bias = whole(37, 20), whole(20, 50), whole(1, 50)
    program = verified(tw.jit(lambda x, w, bias: x @ w + bias), x, w, bias)
    assert_array_equal(program(x, w, bias), x @ w + bias)
    assert launches_run(program, x, w, bias) == 1 and program.tiles.kernels[0].vector is None


@pytest.mark.parametrize("reduces", [False, True])
def test_a_choice_between_two_halves_selects_nothing(reduces):
    def turned(xp, x):
        both = xp.where(xp.arange(2)[:, None] == 0, -x[:, None, 20:], x[:, None, :20]) * x.reshape(-1, 2, 20)
        return xp.sum(both, axis=-1) if reduces else both

    program = verified(tw.jit(lambda x: turned(tw, x)), x := whole(37, 40))
    assert_array_equal(program(x), turned(np, x))
    assert not {"select", "selects", "compare", "compares", "iota"} & instruction_names(program)


def test_a_permuted_product_is_narrowed_on_its_way_out():
    x, w = whole(4, 37, 20, dtype=np.float16), whole(4, 20, 48, dtype=np.float16)
    kernel = tw.jit(lambda x, w: tw.permute_dims(tw.matmul(x, w, out_dtype=tw.float32), (1, 0, 2)).astype(tw.float16))
    assert_array_equal((program := verified(kernel, x, w))(x, w), (x @ w).transpose(1, 0, 2))
    assert all(each.vector is None for each in program.tiles.kernels)


@pytest.mark.parametrize("window", [np.s_[3:33, 5:45], np.s_[1:61:2, 2:82:2]])
def test_pieces_are_joined_where_they_are_to_go(window):
    def assign(xp, out, x):
        out[window] = xp.concat([xp.concat([x[:, :7] + 1, -out[window][:, :33]], axis=1)[:20], x[20:]])
        out[window] = xp.concat([out[window][:, 7:] * 2, xp.concat([out[window][:, :3], x[:, :4]], axis=1)], axis=1)

    x, out, expected = whole(30, 40), whole(70, 90), whole(70, 90)
    verified(tw.jit(lambda out, x: assign(tw, out, x)), out, x)(out, x)
    assign(np, expected, x)
    assert_array_equal(out, expected)


def test_a_join_that_is_only_assigned_needs_no_temporary():
    @tw.jit
    def assign(out, x):
        out[:, 8:88] = tw.concat([x + 1, x * 2], axis=1)

    assert verified(assign, whole(300, 90), whole(300, 40)).tiles.temporaries == ()


def test_a_join_may_finish_overwriting_a_fill():
    def assembled(xp, x):
        out = xp.zeros((16, 40))
        out[:4] = x
        out[4:] = xp.concat([x + 1, x * 2, -x])
        return out

    program = verified(tw.jit(lambda x: assembled(tw, x)), x := whole(4, 40))
    assert_array_equal(program(x), assembled(np, x))


@pytest.mark.parametrize("how", ["reshape", "scatter", "read"])
def test_permuting_a_tensor_afterwards_keeps_the_trips_that_fill_it_apart(how):
    def filled(out, x, order, trips):
        for head in trips:
            if how == "reshape":
                out.reshape(4, 96)[head] = x[head].reshape(96)
            elif how == "scatter":
                out[order[head : head + 1]] = x[head : head + 1]
            else:
                out[head] = x[head]
                out[head, 0] = out.reshape(24, 16)[head * 6 + 2]
        return out

    @tw.jit
    def kernel(x, order):
        return tw.permute_dims(filled(tw.zeros(x.shape), x, order, tw.loop(4, parallel=True)), (1, 0, 2))

    x, order = whole(4, 6, 16), np.int32([3, 1, 0, 2])
    expected = filled(np.zeros_like(x), x, order, range(4)).transpose(1, 0, 2)
    assert_array_equal(verified(kernel, x, order)(x, order), expected)


@pytest.mark.parametrize(("start", "step", "is_slice"), [(5, 1, True), (2, 3, True), (-60, 1, False), (9, -1, False)])
def test_indices_that_only_count_take_a_slice(start, step, is_slice):
    x = whole(60, 8)
    program = verified(tw.jit(lambda x: x[tw.arange(20).astype(tw.int64) * step + start]), x)
    assert ("gather" not in text_after(program.graph, program.tiles.target, "simplify")) == is_slice
    assert_array_equal(program(x), x[np.arange(20) * step + start])


def test_indices_that_count_past_the_end_are_still_refused():
    with pytest.raises(tw.BoundsError, match="60"):
        tw.jit(lambda x: x[tw.arange(21) * 3])(whole(60, 8))
