import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
from tests.passes.support import awkward, launches_run, normal, verified
from tests.vendor.support import needs_toolchain
from tilefwk.passes.schedule.ordering import sorts

F32 = tw.float32


def expected(x, count, descending, axis=-1):
    with np.errstate(invalid="ignore"):
        ranks = np.unique(x if x.dtype.kind in "iub" else x.astype(np.float64), return_inverse=True)[1]
    order = np.argsort(-ranks if descending else ranks, axis, kind="stable").take(range(count), axis)
    return np.take_along_axis(x, order, axis), order


def check(found, x, count, descending, axis=-1):
    values, order = expected(x, count, descending, axis)
    assert_array_equal(found[1], order)
    assert np.ascontiguousarray(found[0]).tobytes() == values.tobytes()


def both(x, axis=-1, descending=False):
    return tw.sort(x, axis, descending=descending), tw.argsort(x, axis, descending=descending)


@pytest.fixture
def small_chip(monkeypatch):
    """Rows take many rounds at lengths that simulate quickly."""
    monkeypatch.setattr(sorts, "_LONGEST", {1: 64, 2: 64})


@pytest.mark.parametrize("dtype", [dtype for dtype in tw.DataType if dtype is not tw.int4], ids=str)
def test_every_dtype_keeps_its_order_and_its_bits(dtype):
    x = awkward(dtype, 9, 200)
    if dtype is tw.float4_e2m1fn:  # ml_dtypes leaves the upper half of each byte clear.
        x = (x.view(np.uint8) & 15).view(x.dtype)

    def kernel(x):
        return both(x), both(x, descending=True), tw.topk(x, 40), tw.topk(x, 150, largest=False)

    for run in (verified(tw.jit(kernel), x), kernel):
        for found, *how in zip(run(x), (200, 200, 40, 150), (False, True, True, False), strict=True):
            check([np.asarray(each) for each in found], x, *how)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", [F32, tw.int32], ids=str)
def test_the_cut_may_fall_among_the_outermost_values(dtype, largest):
    """Those are what one pass cannot tell apart."""
    top = np.finfo(np.float32).max
    ends = [np.nan, np.inf, top, -top, -np.inf] if dtype is F32 else [2**31 - 1, 2**31 - 2, -1, 1 - 2**31, -(2**31)]
    x = np.random.default_rng(0).choice(np.array(ends, dtype.numpy), (40, 24))

    @tw.jit
    def kernel(x, k: int):
        return tw.topk(x, k, largest=largest)

    for k in range(0, 25, 3):
        check(kernel(x, k), x, k, largest)


def test_one_compile_sorts_any_length():
    program = verified(tw.jit(both), tw.Tensor(F32, ["M", "N"]))
    for shape in [(3, 0), (0, 300), (0, 5000), (2, 1), (70, 33), (5, 512), (2, 513), (1, 4096), (1, 6144), (2, 6145)]:
        check(program(x := awkward(F32, *shape)), x, shape[1], False)


def test_one_compile_takes_any_number_from_any_length():
    @tw.jit
    def top(x: tw.Tensor[tw.float16, "M", "N"], k: int):
        return tw.topk(x, k)

    for *shape, k in [(3, 0, 0), (2, 5000, 0), (1, 4097, 2048), (2, 4100, 7), (1, 20_000, 1500), (1, 9000, 4097)]:
        check(top(x := awkward(tw.float16, *shape), k), x, k, True)


@pytest.mark.parametrize("shape", [(300, 8), (100, 256), (50, 160), (3, 2049), (2, 50_000)])
def test_a_few_of_each_row(shape):
    x = awkward(F32, *shape)
    check(verified(tw.jit(lambda x: tw.topk(x, 8)), x)(x), x, 8, True)


@pytest.mark.parametrize(("shape", "k"), [((60, 1000), 70), ((2, 2100), 600), ((1, 9000), 265)])
def test_merges_keep_only_the_head_of_each_run(shape, k):
    x = awkward(F32, *shape)
    check(verified(tw.jit(lambda x: tw.topk(x, k)), x)(x), x, k, True)


@pytest.mark.parametrize(
    ("dtype", "shape", "k", "largest", "launches"),
    [
        (F32, (2, 8192), 2048, True, 1),
        (F32, (49, 6145), 9, False, 1),
        (tw.int32, (1, 8161), 4096, False, 1),
        (tw.bfloat16, (2, 8191), 8191, True, 1),
        (F32, (1, 6001), 6001, False, 1),
        (F32, (2, 16_400), 2048, True, 2),
        (F32, (1, 25_000), 3072, False, 4),
    ],
    ids=str,
)
def test_a_sort_may_fill_ub(dtype, shape, k, largest, launches):
    x = awkward(dtype, *shape)
    program = verified(tw.jit(lambda x: tw.topk(x, k, largest=largest)), x)
    check(program(x), x, k, largest)
    assert launches_run(program, x) <= launches


@pytest.mark.parametrize(("dtype", "descending"), [(F32, True), (tw.int64, False), (tw.bfloat16, False)], ids=str)
def test_long_rows_merge_in_rounds(dtype, descending, small_chip):
    program = verified(tw.jit(lambda x: both(x, descending=descending)), tw.Tensor(dtype, ["M", "N"]))
    for shape in [(2, 65), (1, 256), (1, 257), *[(1, 1030)] * (dtype is F32)]:
        check(program(x := awkward(dtype, *shape)), x, shape[1], descending)


def test_a_merge_of_equal_runs(small_chip):
    """They all give their odd items to the same columns, which leaves the most out of order."""
    x = np.tile(np.arange(64) >= np.arange(1, 60, 5)[:, None], 4).astype(np.int32)
    check(tw.jit(both)(x), x, 256, False)


def test_along_any_axis_of_a_view():
    x = awkward(F32, 6, 70, 10)
    first, second = tw.jit(lambda x: (both(x[:, 3:, ::2], 1), tw.topk(x[1:, :, 2:7], 2, 0)))(x)
    check(first, x[:, 3:, ::2], 67, False, 1)
    check(second, x[1:, :, 2:7], 2, True, 0)


def test_inside_a_loop_with_a_matmul_and_lengths_from_data():
    @tw.jit
    def best(q: tw.Tensor[F32, "B", 4, 16], keys: tw.Tensor[F32, 16, "N"], lengths: tw.Tensor[tw.int32, "B"]):
        out = tw.zeros([q.shape[0], 4, 3], dtype=tw.int32)
        for b in tw.loop(q.shape[0]):
            out[b] = tw.topk((q[b] @ keys)[:, : lengths[b].item()], 3)[1]
        return out

    q, keys, lengths = np.round(normal(3, 4, 16)), np.round(normal(16, 4500)), np.int32([3, 700, 4500])
    found = verified(best)(q, keys, lengths)
    for b, length in enumerate(lengths):
        assert_array_equal(found[b], expected((q[b] @ keys)[:, :length], 3, True)[1])


def test_a_stored_argsort_still_runs():
    program = tw.jit(lambda x: tw.argsort(x)).compile(tw.Tensor(tw.int32, [3, 50]))
    text = str(program.graph).replace("= sort(", "= argsort(")
    assert "= argsort(" in text
    assert_array_equal(tw.parse(text)(x := awkward(tw.int32, 3, 50)), np.argsort(x, kind="stable"))


@pytest.mark.parametrize(
    ("shape", "k", "most"), [((4096, 256), 8, 1), ((1, 150_000), 50, 2), ((1, 150_000), 150_000, 7)]
)
def test_values_and_positions_take_few_launches_and_no_data(shape, k, most):
    x = tw.empty(shape, dtype=F32, device="meta")
    assert launches_run(tw.jit(lambda x: tw.topk(x, k)).compile(x), x) <= most


@needs_toolchain
def test_through_the_device_headers():
    """Their emulator refuses NaN and -0.0 as keys."""
    short, long = awkward(F32, 30, 200), awkward(F32, 1, 7000)
    found = tw.jit(lambda a, b: (tw.topk(a, 8), both(b), tw.topk(b, 2000)), backend="pto-cpu")(short, long)
    check(found[0], short, 8, True)
    check(found[1], long, 7000, False)
    check(found[2], long, 2000, True)
