"""Matmuls that take their operands where they lie: joined along K, or with rows from two axes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
from tests.passes.support import every_plan, schedule_after, verified, whole
from tilefwk.ir import schedule as s

F16, F32 = np.float16, np.float32


@pytest.fixture
def small_is_large(monkeypatch):
    monkeypatch.setattr(s, "LARGE_RESULT", 0)
    monkeypatch.setattr("tilefwk.passes.graph.simplify.pieces.LARGE_RESULT", 0)


def kinds(program):
    return [stage.kind for stage in s.stages_in(schedule_after(program, "fuse").steps)]


@pytest.mark.parametrize(("dtype", "depths"), [(F16, (200, 24)), (F32, (7, 150)), (np.int8, (64, 33))])
def test_operands_joined_along_k_are_not_copied(small_is_large, dtype, depths):
    @tw.jit
    def scores(q1, q2, k1, k2):
        return tw.concat([q1, q2], axis=-1) @ tw.permute_dims(tw.concat([k1, k2], axis=-1), (1, 2, 0))

    q, k = ([whole(*shape, depth, dtype=dtype) for depth in depths] for shape in ((2, 150), (300, 2)))
    expected = np.concatenate(q, -1).astype(F32) @ np.concatenate(k, -1).astype(F32).transpose(1, 2, 0)
    assert kinds(verified(scores, *q, *k)) == ["matmul"]
    for name, program in every_plan(scores, *q, *k):
        assert_array_equal(program(*q, *k), expected, name)


def test_products_that_are_added_in_a_loop_meet_in_l0c():
    @tw.jit
    def cell(x: tw.Tensor[tw.float16, 3, "M", 96], h: tw.Tensor[tw.float16, 3, "M", "K"], w, u, bias):
        out = tw.empty((3, x.shape[1], 80))
        for b in tw.loop(3):
            first, second = (tw.matmul(*pair, out_dtype=tw.float32) for pair in ((x[b], w), (h[b], u[: h.shape[2]])))
            out[b] = tw.abs(first + bias + second + tw.matmul(x[b] * 2, w, out_dtype=tw.float32))
        return out

    w, u, bias = whole(96, 80, dtype=F16), whole(50, 80, dtype=F16), whole(80)
    for rows, depth in ((140, 50), (3, 0)):
        x, h = whole(3, rows, 96, dtype=F16), whole(3, rows, depth, dtype=F16)
        program = verified(cell, x, h, w, u, bias)
        assert kinds(program).count("matmul") == 1
        assert_array_equal(program(x, h, w, u, bias), abs(3 * x.astype(F32) @ w + bias + h.astype(F32) @ u[:depth]))


@pytest.mark.parametrize(("target", "depths"), [("910B2", (32, 96)), ("910B2", (96, 32)), ("950PR", (32, 96))])
def test_any_product_of_a_sum_takes_an_operand_that_was_left_in_l1(target, depths):
    @tw.jit(target=target)
    def adapted(x, y, down, up, w):
        out = tw.empty((3, 40, 80))
        for b in tw.loop(3):
            low = tw.matmul(x[b], down)
            out[b] = tw.abs(tw.matmul(low, up, out_dtype=tw.float32) + tw.matmul(y[b], w, out_dtype=tw.float32))
        return out

    shapes = (3, 40, 16), (3, 40, depths[1]), (16, depths[0]), (depths[0], 80), (depths[1], 80)
    arguments = [whole(*shape, dtype=F16) for shape in shapes]
    x, y, down, up, w = (each.astype(F32) for each in arguments)
    program = verified(adapted, *arguments)
    assert kinds(program).count("matmul") == 2 and any(task.places for task in schedule_after(program, "place").tasks)
    assert_array_equal(program(*arguments), abs(x @ down @ up + y @ w))


def test_a_sum_of_products_is_not_written_over_the_operand_of_a_later_one(small_is_large):
    @tw.jit
    def update(x, w, state, u):
        state[...] = x @ w + state @ u

    x, w, state, u = whole(40, 320), whole(320, 300), whole(40, 300), whole(300, 300)
    expected = x @ w + state @ u
    update(x, w, state, u)
    assert_array_equal(state, expected)


def test_a_product_that_is_needed_apart_or_whose_operand_changes_is_not_added_in_l0c(small_is_large):
    @tw.jit
    def twice(a, b, c):
        first = tw.matmul(a, b)
        a += 1
        second, third, fourth = tw.matmul(c, b), tw.matmul(a, c), tw.matmul(b, c)
        return first + second, (third + fourth) * third

    a, b, c = (whole(40, 40, seed=seed) for seed in range(3))
    expected = a @ b + c @ b, ((a + 1) @ c + b @ c) * ((a + 1) @ c)
    assert_array_equal(twice(a, b, c), expected)


def test_products_that_are_padded_or_seen_as_bits_are_not_added_in_l0c(small_is_large):
    @tw.jit
    def padded(a, b, c):
        return tw.pad(a @ b, 1, constant_values=1.0) + tw.pad(b @ c, 1, constant_values=1.0)

    @tw.jit
    def as_bits(a, b, c):
        return tw.bitcast(a @ b, tw.int16) + tw.bitcast(b @ c, tw.int16)

    a, b, c = (abs(whole(40, 40, seed=seed)) for seed in range(3))
    assert_array_equal(padded(a, b, c), np.pad(a @ b + b @ c, 1, constant_values=2))
    assert_array_equal(as_bits(a, b, c), (a @ b).view(np.int16) + (b @ c).view(np.int16))


@pytest.mark.parametrize(("tokens", "group", "is_copied"), [(130, 3, False), (2, 140, False), (20, 4, True)])
def test_heads_that_are_folded_into_rows_are_not_copied(tokens, group, is_copied):
    def grouped(q, k, v, xp=tw):
        folded = xp.permute_dims(q.reshape(tokens, 2, group, 32), (1, 2, 0, 3)).reshape(2, group * tokens, 32)
        mixed = (xp.abs(folded @ k) @ v).reshape(2, group, tokens, 24)
        return xp.permute_dims(mixed, (2, 0, 1, 3)).reshape(tokens, 2 * group, 24)

    arguments = whole(tokens, 2 * group, 32), whole(2, 32, 40), whole(2, 40, 24)
    program = verified(tw.jit(lambda q, k, v: grouped(q, k, v)), *arguments)
    assert (kinds(program) == ["matmul", "map", "matmul"]) != is_copied
    assert_array_equal(program(*arguments), grouped(*arguments, np))


def test_rows_are_still_copied_if_their_source_changes_before_the_matmul():
    @tw.jit
    def stale(q, k):
        folded = tw.permute_dims(q, (1, 0, 2)).reshape(-1, 32)
        q += 1
        return folded @ k

    q, k = whole(130, 2, 32), whole(32, 16)
    expected = q.transpose(1, 0, 2).reshape(-1, 32) @ k
    assert_array_equal(stale(q, k), expected)


def test_one_matmul_does_not_write_early_what_another_reads_late():
    @tw.jit
    def crossing(q, a, w):
        rows = tw.permute_dims(q, (1, 0, 2)).reshape(256, 32)
        new, old = a @ w, rows @ w
        q[...] = tw.permute_dims(new.reshape(2, 128, 32), (1, 0, 2))
        return old

    q, a, w = whole(128, 2, 32), whole(256, 32, seed=1), whole(32, 32)
    expected = q.transpose(1, 0, 2).reshape(256, 32) @ w
    assert_array_equal(crossing(q, a, w), expected)
    assert_array_equal(q, (a @ w).reshape(2, 128, 32).transpose(1, 0, 2))
