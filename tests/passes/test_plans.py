"""Every candidate that the planner has for some work gives NumPy's answer, and it picks them where they should pay."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilefwk as tw
from tests.passes.support import (
    checked,
    every_plan,
    instruction_names,
    instructions,
    launches,
    launches_run,
    normal,
    numpy_softmax,
    schedule_after,
    softmax,
    verified,
    whole,
    with_choices,
)
from tilefwk.passes import candidates, text_after
from tilefwk.passes.split.decisions import Planner, Work

F16, F32 = tw.float16, tw.float32


def half(*shape, seed=0):
    return whole(*shape, dtype=np.float16, seed=seed)


def wide(a, b):
    return tw.matmul(a, b, out_dtype=F32)


def check_every_plan(function, reference, *arguments, specs=None, of="", expecting=()):
    """`expecting` are words that the name of some candidate must have."""
    names = []
    for name, program in every_plan(tw.jit(function), *(specs or arguments), of=of):
        names.append(name)
        assert_array_equal(program(*arguments), reference(*(each.astype(np.float64) for each in arguments)), name)
    assert [word for word in expecting if not any(word in name for name in names)] == []


@pytest.mark.parametrize(("flip_a", "flip_b"), [(False, False), (True, True)])
@pytest.mark.parametrize(
    ("m", "n", "k", "expecting"),
    [(37, 50, 3001, ["K split"]), (900, 1100, 290, ["A kept", "B kept"]), (300, 530, 521, ["repacked"])],
)
def test_matmuls(m, n, k, expecting, flip_a, flip_b):
    def turned(multiply):
        return lambda a, b: multiply(a.T if flip_a else a, b.T if flip_b else b)

    a, b = half(*(m, k)[:: -1 if flip_a else 1]), half(*(k, n)[:: -1 if flip_b else 1], seed=1)
    check_every_plan(turned(wide), turned(np.matmul), a, b, expecting=expecting)


def test_a_forced_plan_is_right_at_sizes_that_it_does_not_suit():
    plans = list(every_plan(tw.jit(wide), tw.Tensor(F16, ["M", "K"]), tw.Tensor(F16, ["K", "N"])))
    assert any("K split" in name for name, _ in plans) and any("repacked" in name for name, _ in plans)
    for m, n, k in [(3, 5, 1500), (0, 4, 600), (4, 4, 0), (270, 20, 515)]:
        a, b = half(m, k), half(k, n, seed=1)
        for name, program in plans:
            assert_array_equal(program(a, b), a.astype(np.float32) @ b, name)


def test_batches_with_a_bias():
    def linear(a, b, bias):
        return wide(a, b) + bias

    arguments = half(3, 20, 700), half(3, 700, 40, seed=1), whole(40)
    check_every_plan(linear, lambda a, b, bias: a @ b + bias, *arguments, expecting=["K split"])


CHAINS = {
    "epilogue": (lambda xp, x, w, v: xp.maximum(x @ w, 0) * 2, "128 x 256"),
    "two products": (lambda xp, x, w, v: xp.maximum(x @ w, 0) * (x @ (w + 1)), "parts"),
    "prologue": (lambda xp, x, w, v: (x - xp.max(x, axis=1, keepdims=True)) @ w, "parts"),
    "widened weights": (lambda xp, x, w, v: x @ (w * 2), "parts"),
    "chained products": (lambda xp, x, w, v: (x @ w) @ v, "parts"),
    "between products": (lambda xp, x, w, v: xp.maximum(x @ w, 0) @ v, "parts"),
    "whole rows after": (lambda xp, x, w, v: (h := x @ w) - xp.max(h, axis=1, keepdims=True), "parts"),
    "halves of rows": (lambda xp, x, w, v: (h := x @ w)[:, :150] * h[:, 150:], "parts"),
    "heads": (lambda xp, x, w, v: xp.sum((x @ w).reshape(-1, 3, 100), axis=-1), "parts"),
    "no axis to cut": (
        lambda xp, x, w, v: (h := v - xp.sum(v, axis=0)) - xp.sum(h, axis=1, keepdims=True),
        "one block",
    ),
}


@pytest.mark.parametrize(("name", "rows"), [*((name, 333) for name in CHAINS), ("prologue", "M"), ("heads", "M")])
def test_chains(name, rows):
    function, expected = CHAINS[name]
    arguments = whole(333, 40), whole(40, 300, seed=1), whole(300, 24, seed=2)
    specs = tw.Tensor(F32, [rows, 40]), *arguments[1:]
    ours, reference = (lambda x, w, v: function(tw, x, w, v)), (lambda x, w, v: function(np, x, w, v))
    check_every_plan(ours, reference, *arguments, specs=specs, of="], ", expecting=[expected])


@pytest.mark.parametrize("rows", [700, "M"])
def test_an_epilogue_of_a_matmul_that_keeps_an_operand(rows):
    def layer(xp, x, w, skip):
        return xp.maximum(x @ w, 0) + skip

    arguments = whole(700, 50), whole(50, 650, seed=1), whole(700, 650, seed=2)
    specs = tw.Tensor(F32, [rows, 50]), arguments[1], tw.Tensor(F32, [rows, 650])
    plans = dict(every_plan(tw.jit(lambda x, w, skip: layer(tw, x, w, skip)), *specs, of="], "))
    for name in ("one launch, A kept in L1", "one launch, B kept in L1"):
        assert_array_equal(plans[name](*arguments), layer(np, *arguments))
        assert any(task.places for task in schedule_after(plans[name], "place").tasks)


def test_a_sequential_loop_is_cut_along_its_batch():
    def recurrence(xp, steps, x, w):
        h = xp.zeros((5, *x.shape[1:]))
        for t in steps(4):
            h[t + 1] = xp.maximum(xp.minimum(h[t] @ w + x[t], 3), -3)
        return h

    arguments = whole(4, 200, 48), whole(48, 48, seed=1)
    ours, reference = (lambda x, w: recurrence(tw, tw.loop, x, w)), (lambda x, w: recurrence(np, range, x, w))
    check_every_plan(ours, reference, *arguments, expecting=["one launch"])
    assert launches_run(tw.jit(ours).compile(*arguments), *arguments) <= 2


def test_rows_that_shift_from_trip_to_trip_are_not_cut():
    def smear(xp, steps, x):
        y = x + 0
        for t in steps(3):
            y[t + 1 : t + 201] = y[t : t + 200] * 1 + xp.max(y[t : t + 200], axis=1, keepdims=True)
        return y

    check_every_plan(lambda x: smear(tw, tw.loop, x), lambda x: smear(np, range, x), whole(204, 100))


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis", "expecting"),
    [((3, 20_001), 1, "split"), ((3001, 37), 0, "split"), ((5003, 7), 1, "as columns"), ((5, 700, 9), 1, "split")],
)
def test_reductions(shape, axis, expecting, symbolic):
    x, specs = normal(*shape), [tw.Tensor(F32, list("ABC"[: len(shape)]) if symbolic else shape)]
    check_every_plan(
        lambda x: tw.sum(x, axis=axis), lambda x: x.sum(axis), whole(*shape), specs=specs, expecting=[expecting]
    )
    for name, program in every_plan(tw.jit(lambda x: softmax(x, axis)), *specs):
        assert_allclose(program(x), numpy_softmax(x, axis), rtol=1e-5, err_msg=name)


def test_a_split_softmax_of_parts_that_are_masked_or_not_finite():
    x = normal(5, 30_000) * 30
    x[0, :20_000], x[1], x[2, 7], x[3, -1] = -np.inf, -np.inf, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = numpy_softmax(x)
    plans = dict(every_plan(tw.jit(softmax), x))
    assert_allclose(plans["reduction split"](x), expected, rtol=1e-4, atol=1e-30)
    assert len(launches(plans["reduction split"])) <= 3


@pytest.mark.parametrize(
    ("shape", "declared", "axis", "mean"),
    [
        ((3, 40_001), (3, 40_001), 1, 100_000),
        ((2, 30_011), ("M", "N"), 1, 100_000),
        ((3001, 5, 3), (3001, 5, "K"), (0, 2), 3000),  # Its rows are added one after another, which rounds more.
    ],
)
def test_a_split_variance_shares_the_round_of_its_mean_and_nothing_cancels(shape, declared, axis, mean):
    x = mean + normal(*shape) + np.linspace(0, 5, math.prod(shape), dtype=np.float32).reshape(shape)
    plans = dict(every_plan(tw.jit(lambda x: tw.var(x, axis=axis)), tw.Tensor(F32, declared)))
    assert "reduction split" in plans
    for name, program in plans.items():
        assert_allclose(program(x), x.astype(np.float64).var(axis), rtol=2e-4, err_msg=name)
        assert program.profile(x).launches <= 2


def test_reductions_along_different_short_axes_are_one_stage():
    def balanced(xp, x):
        for _ in range(5):
            x = x / xp.sum(x, axis=-1, keepdims=True)
            x = x / xp.sum(x, axis=-2, keepdims=True)
        return x

    x = np.exp(normal(700, 3, 5))
    for name, program in every_plan(tw.jit(lambda x: balanced(tw, x)), x):
        assert_allclose(program(x), balanced(np, x.astype(np.float64)), rtol=1e-5, err_msg=name)
        assert len(launches(program)) == 1


def test_a_chain_that_cannot_be_cut_shares_a_launch_at_the_sizes_where_it_is_small():
    def centred(xp, x):
        return (h := x - xp.sum(x, axis=0)) - xp.sum(h, axis=1, keepdims=True)

    program = verified(tw.jit(lambda x: centred(tw, x)), tw.Tensor(F32, ["M", "N"]))
    for shape in (0, 3), (3, 0), (1, 1), (11, 37), (700, 300):
        assert_array_equal(program(x := whole(*shape)), centred(np, x))
    assert program.profile(whole(11, 37)).launches == 1
    assert max(launch.blocks for launch in program.profile(x).timeline) > 1


def test_a_chain_is_costed_with_the_short_rows_that_its_stages_keep_in_a_block():
    kernel = tw.jit(lambda x, gate: x * (gate / tw.sum(gate, axis=1, keepdims=True))[:, :, None, None])
    arguments = tw.Tensor(F32, [2, 320, 8, 8]), tw.Tensor(F32, [2, 320])
    symbolic = kernel.compile(tw.Tensor(F32, ["N", 320, "H", "W"]), tw.Tensor(F32, ["N", 320]))
    assert symbolic.profile(*arguments).time_us <= 2 * kernel.compile(*arguments).profile(*arguments).time_us


def test_independent_stages_share_a_launch():
    def several(xp, a, b, c):
        return a + 1, xp.sum(b, axis=1), c * 2, a @ b, b @ c

    arguments = whole(70, 33), whole(33, 200), whole(200, 90)
    program = tw.jit(lambda a, b, c: several(tw, a, b, c)).compile(*arguments)
    for got, expected in zip(program(*arguments), several(np, *arguments), strict=True):
        assert_array_equal(got, expected)
    assert len(launches(program)) <= 2


def test_independent_stages_of_symbolic_size_share_a_launch():
    program = verified(tw.jit(lambda a, b: (a + 1, b * 2)), tw.Tensor(F32, ["M", 64]), tw.Tensor(F32, ["N", 32]))
    assert len(launches(program)) == 1
    for m, n in [(700, 3), (0, 900), (5, 0)]:
        a, b = whole(m, 64), whole(n, 32)
        for got, expected in zip(program(a, b), (a + 1, b * 2), strict=True):
            assert_array_equal(got, expected)


def test_an_unrelated_scatter_does_not_stop_fusion():
    def plain(x):
        e = tw.exp(x - tw.max(x, axis=1, keepdims=True))
        return e / tw.sum(e, axis=1, keepdims=True)

    def interrupted(x, cache, slots, rows):
        e = tw.exp(x - tw.max(x, axis=1, keepdims=True))
        cache[slots] = rows
        return e / tw.sum(e, axis=1, keepdims=True)

    def store(cache, slots, rows):
        cache[slots] = rows

    x, update = normal(90, 300), (whole(50, 64), np.int32([7, 3]), whole(2, 64, seed=1))
    both, *apart = tw.jit(interrupted).compile(x, *update), tw.jit(plain).compile(x), tw.jit(store).compile(*update)
    assert_allclose(both(x, *update), numpy_softmax(x), rtol=1e-5)
    assert len(launches(both)) <= sum(len(launches(each)) for each in apart)


def _into_a_slice(cache, slots, rows):
    cache[64:][slots] = rows


def _into_a_head(cache, slots, rows):
    cache.reshape(-1, 4, 16)[slots, 2] = rows[:, :16]


def _after_reading_it(cache, slots, rows):
    before = cache[60:70] * 1
    cache[64:][slots] = rows
    cache[:10] = before + cache[60:70]


@pytest.mark.parametrize("update", [_into_a_slice, _into_a_head, _after_reading_it])
def test_a_scatter_through_a_view_copies_nothing_of_its_size(update):
    cache, expected, rest = whole(4000, 64), whole(4000, 64), (np.int32([5, -1, 2, 5]), whole(4, 64, seed=1))
    kernel = tw.jit(update)
    kernel(cache, *rest)
    update(expected, *rest)
    assert_array_equal(cache, expected)
    assert kernel.compile(cache, *rest).profile(cache, *rest).gm_bytes < cache.nbytes / 20


@pytest.mark.parametrize("dtypes", [(F16, F16), (tw.bfloat16, tw.int8), (F16, tw.bfloat16)], ids=str)
def test_operands_that_were_widened_exactly_are_multiplied_narrow(dtypes):
    a, b = (whole(*shape).astype(dtype.numpy) for shape, dtype in zip([(20, 70), (30, 70)], dtypes, strict=True))
    program = tw.jit(lambda a, b: a.astype(F32) @ b.astype(F32).T).compile(a, b)
    assert_array_equal(program(a, b), a.astype(np.float32) @ b.astype(np.float32).T)
    multiplied = {step.operands[1].dtype for step in instructions(program) if step.name == "matmul"}
    assert multiplied == {F32 if dtypes == (F16, tw.bfloat16) else dtypes[0]}


def test_a_choice_is_kept_in_the_text():
    (_, default), (_, forced), *_ = every_plan(tw.jit(wide), half(37, 30_001), half(30_001, 50))
    assert (len(launches(default)), len(launches(tw.parse(str(forced.graph))))) == (2, 1)


def test_idle_vector_cores_prefetch_for_few_rows():
    program = tw.jit(lambda a, b: a @ b.T).compile(
        *(specs := (tw.Tensor(F16, [350, 4096]), tw.Tensor(F16, [6144, 4096])))
    )
    profile = program.profile(*specs)
    assert profile.launches == 1
    assert profile.time_us < 75
    assert profile.hbm_bytes < 1.1 * 2 * 4096 * (350 + 6144)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_prefetched_products_and_strips_at_ragged_sizes(is_transposed):
    a, b = half(215, 2070), half(5100, 2070) if is_transposed else half(2070, 2100)
    program = tw.jit(lambda a, b: wide(a, b.T if is_transposed else b)).compile(a, b)
    ((work, _),) = candidates(program.graph, program.tiles.target).items()
    program = checked(with_choices(program, {work: "tiles of 128 x 256, prefetched"}))
    assert "prefetch" in instruction_names(program)
    assert bool(schedule_after(program, "plan").tasks[0].body[0].strip) == is_transposed
    assert_array_equal(program(a, b), a.astype(np.float32) @ (b.T if is_transposed else b).astype(np.float32))


def test_parts_of_a_long_k_go_in_strips():
    a, b = half(40, 66_100), half(245, 66_100, seed=1)
    program = tw.jit(lambda a, b: wide(a, b.T)).compile(a, b)
    ((work, _),) = candidates(program.graph, program.tiles.target).items()
    program = checked(with_choices(program, {work: "tiles of 48 x 256, K split over 24 cores"}))
    assert "strips" in text_after(program.graph, program.tiles.target, "plan")
    assert_array_equal(program(a, b), a.astype(np.float32) @ b.T.astype(np.float32))


def test_many_long_rows_are_searched_in_parts_that_share_a_tile():
    x = tw.Tensor(F32, [35, 210_001])
    assert tw.jit(lambda x: tw.argmax(x, axis=-1)).compile(x).profile(x).time_us < 38


@pytest.mark.parametrize("shape", [(200, 384, 3, 3), (48, 256, 7, 7), (6, 130, 90, 130)])
def test_a_transposing_copy_is_estimated_near_its_modelled_time(shape):
    program = tw.jit(lambda x: tw.permute_dims(x, (0, 3, 2, 1)).copy()).compile(x := tw.Tensor(F16, shape))
    schedule = schedule_after(program, "bypass")
    cycles = Planner(schedule).decide(Work(schedule.steps, ())).costs[0]
    assert cycles / schedule.target.clock_mhz == pytest.approx(program.profile(x).time_us, rel=0.25)


def test_a_scale_by_channel_of_unknown_image_sizes_is_not_left_to_a_few_blocks():
    def scaled(xp, x, w):
        return x * (w - xp.max(w, axis=1, keepdims=True))[..., None, None]

    x, w = whole(2, 320, 8, 7), whole(2, 320)
    program = verified(
        tw.jit(lambda x, w: scaled(tw, x, w)), tw.Tensor(F32, ["N", 320, "H", "W"]), tw.Tensor(F32, ["N", 320])
    )
    assert_array_equal(program(x, w), scaled(np, x, w))
    assert program.profile(x, w).time_us < 15
