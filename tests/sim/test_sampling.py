"""A profile times only some trips of a long loop, and computes only the data that steers."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilefwk as tw
from benchmarks import schedules
from benchmarks.common import half, shuffled, single, store_rows
from examples import explicit_attention
from tests.sim.programs import INDEX, UB
from tests.tools.assembly import Memory, op, program, tensor, window
from tilefwk import nn, sim
from tilefwk.dtypes import float32, int32
from tilefwk.errors import BoundsError, TraceError
from tilefwk.ir.tile import Assign, For, If, Read
from tilefwk.sim.timing.sampling import LoopTraits, Spread, samples, samples_by_effort
from tilefwk.sim.timing.steering import Steering
from tilefwk.symbolic import Symbol, equal


def both(tiles, effort):
    return sim.profile(tiles, {}, effort=effort), sim.profile(tiles, {}, effort=math.inf)


@given(
    st.builds(
        LoopTraits, st.booleans(), st.integers(1, 9), *[st.booleans()] * 2, st.sampled_from(Spread), st.integers(1, 9)
    ),
    st.integers(1, 10**7),
    st.floats(1, 1e6),
)
def test_samples_stand_for_every_trip_once(traits, count, thinning):
    chosen = samples(traits, count, thinning)
    ends = [end for sample in chosen for end in sample[:2]]
    assert (ends[0], ends[-1], ends) == (0, count, sorted(ends))
    assert sum((stop - start) * weight for start, stop, weight in chosen) == pytest.approx(count)


@given(st.lists(st.integers(1, 10**6), min_size=7), st.floats(1, 1e6))
def test_no_item_that_holds_much_of_a_loop_is_skipped_or_stands_for_others(efforts, thinning):
    chosen = samples_by_effort(efforts, thinning)
    ends = [end for sample in chosen for end in sample[:2]]
    assert (ends[0], ends[-1], ends) == (0, len(efforts), sorted(ends))
    alone = {at for start, stop, weight in chosen if weight == 1 for at in range(start, stop)}
    assert alone >= {at for at, effort in enumerate(efforts) if effort > sum(efforts) / 2}


def two_passes(x):
    return tw.sum(x - tw.max(x), axis=1)


def repeated(x, w):
    for layer in tw.loop(w.shape[0]):
        x = x @ w[layer]
    return x


@pytest.mark.parametrize(
    ("function", "arguments", "effort"),
    [
        (nn.softmax, [half(70_000, 1000)], 350_000),  # L2 fills part of the way through, and then HBM sets the pace.
        (two_passes, [single(40_000, 1000)], 40_000),
        (lambda a, b: a @ b, [half(6000, 1100), half(1100, 3000)], 40_000),
        (nn.attention, [half(1, 1, 256, 64), *[half(1, 1, 30_000, 64)] * 2], 40_000),
        (repeated, [half(512, 512), half(12, 512, 512)], 40_000),
    ],
    ids=["streaming", "reuse between launches", "matmul", "skewed loop", "like launches"],
)
def test_a_sampled_profile_is_close_to_the_full_one(function, arguments, effort):
    sampled, full = both(tw.jit(function).compile(*arguments).tiles, effort)
    assert sampled.time_us == pytest.approx(full.time_us, rel=0.03)
    assert sampled.time_us != full.time_us or function is repeated
    assert sampled.gm_bytes == pytest.approx(full.gm_bytes, rel=0.03)
    assert sampled.launches == full.launches


def test_launches_that_data_sizes_are_alike_only_if_that_data_is():
    def prefixes(x, short, long):
        for counts in (short, short, short, long):
            for row in tw.loop(x.shape[0], parallel=True):
                x[row, : tw.get_tensor_data(counts, [row])] += 1

    x, short = single(8, 40_000), np.full(8, 100, np.int32)
    program = tw.jit(prefixes).compile(x, short, short)
    timeline = sim.profile(program.tiles, {}, {"short": short, "long": 400 * short}, effort=1).timeline
    assert [bool(launch.events) for launch in timeline] == [True, True, False, True]
    assert timeline[3].gm_bytes > 300 * timeline[2].gm_bytes


def test_a_few_ragged_trips_of_each_block_stand_for_the_rest():
    lengths = np.random.default_rng(0).integers(1, 700, 150, np.int32)
    table = np.arange(150 * 6, dtype=np.int32).reshape(150, 6)
    arguments = half(150, 16, 64), *[half(150 * 6, 128, 4, 64)] * 2, table, lengths
    program = tw.jit(nn.paged_attention).compile(*arguments)
    bound = program.binder.bind(program.flatten(arguments, {}), needs_data=False)
    sampled, full = (sim.profile(program.tiles, bound.scalars, bound.arrays, effort=each) for each in (1, math.inf))
    assert sampled.time_us != full.time_us
    assert sampled.time_us == pytest.approx(full.time_us, rel=0.03)


GROUPS = {
    "like groups": np.random.default_rng(0).integers(300, 600, 150),
    "a few large groups": np.minimum(np.random.default_rng(0).zipf(1.4, 100) * 50, 9000),
    "every other is empty": np.arange(300) % 2 * 500,
}


@pytest.mark.parametrize("name", GROUPS)
def test_some_of_the_groups_that_a_loop_deals_out_stand_for_the_rest(name):
    sizes = GROUPS[name].astype(np.int32)
    program = tw.jit(nn.grouped_matmul).compile(half(int(sizes.sum()), 512), half(len(sizes), 512, 1024), sizes)
    arrays = {program.tiles.signature.arguments[-1].name: sizes}
    sampled, full = (sim.profile(program.tiles, {}, arrays, effort=each) for each in (50_000, math.inf))
    assert sampled.time_us != full.time_us
    assert sampled.time_us == pytest.approx(full.time_us, rel=0.03)


def test_a_launch_that_computes_steering_data_is_sampled_too():
    def kernel(x, counts, out):
        more = tw.empty_like(counts)
        for row in tw.loop(x.shape[0], parallel=True):
            x[row], more[row] = x[row] * 2, counts[row] + 1
        for row in tw.loop(tw.get_tensor_data(more, [0])):
            out[row] += 1

    counts = np.ones(3000, np.int32)
    tiles = tw.jit(kernel).compile(single(3000, 4096), counts, single(8, 64)).tiles
    sampled, full = (sim.profile(tiles, {}, {"counts": counts}, effort=each) for each in (1, math.inf))
    assert sampled.timeline[0].time_us != full.timeline[0].time_us
    assert sampled.time_us == pytest.approx(full.time_us, rel=0.03)


def test_lists_whose_lengths_are_data_are_not_taken_for_a_search():
    """A search keeps all its trips, which would leave too few for the lists within."""
    slots = shuffled(50_000, 70_000)
    tiles = tw.jit(store_rows).compile(half(70_000, 128), half(50_000, 128), slots).tiles
    sampled, full = (sim.profile(tiles, {}, {"slots": slots}, **options) for options in ({}, {"effort": math.inf}))
    assert sampled.time_us != full.time_us
    assert sampled.time_us == pytest.approx(full.time_us, rel=0.02)


def test_vector_work_that_has_lengths_of_its_own_is_counted():
    def kernel(q, k, x, products, additions, out):
        for item in tw.loop(q.shape[0], parallel=True):
            total = tw.zeros((64, 128), dtype=tw.float32)
            for at in tw.loop(tw.get_tensor_data(products, [item])):
                total = total + tw.exp(tw.matmul(q[item], k[at], out_dtype=tw.float32))
            for at in tw.loop(tw.get_tensor_data(additions, [item])):
                total = tw.tanh(total + x[at])
            out[item] = total

    is_long = np.random.default_rng(0).random(240) < 0.1
    data = {"products": np.ones(240, np.int32), "additions": np.where(is_long, 60, 1).astype(np.int32)}
    tensors = half(240, 64, 128), half(64, 128, 128), single(64, 64, 128)
    tiles = tw.jit(kernel).compile(*tensors, *data.values(), single(240, 64, 128)).tiles
    sampled, full = (sim.profile(tiles, {}, data, effort=effort) for effort in (1, math.inf))
    assert sampled.time_us == pytest.approx(full.time_us, rel=0.03)


def test_an_inner_loop_whose_length_is_data_is_sampled():
    x, lengths, memory = tensor("x", float32, 200, 8192), tensor("lengths", int32, 200), Memory()
    count, width, row = Symbol("count"), Symbol("width", 1, 8192), Symbol("row")
    load = op("load", memory.tile(UB, float32, (1, 8192), (1, width)), window(x, row * 8192, (1, width), 8192))
    rows = For(row, 1, count, 1, (Read(width, "lengths", int32, row), load))
    kernel = memory.kernel([x, lengths], vector=[For(INDEX, 0, 1, 1, (Read(count, "lengths", int32, 0), rows))])
    tiles, data = program([kernel], [x, lengths], []), {"lengths": np.int32([200] + [8192] * 199)}
    sampled, full = (sim.profile(tiles, {}, data, effort=effort) for effort in (2500, math.inf))
    assert len(sampled.timeline[0].events) < len(full.timeline[0].events) / 2
    assert sampled.time_us == pytest.approx(full.time_us, rel=0.03)


@pytest.mark.parametrize(
    ("table", "lookups", "dtype"), [((5000, 32), (4, 40_000), np.int32), ((100, 16), (1, 60_000), np.int64)]
)
def test_sampled_lookups_stall_as_often_as_all_do_and_outlast_the_work_that_hides_them(table, lookups, dtype):
    def mixed(table, rows):
        return tw.tanh(tw.exp(sum(table[rows[at]] for at in range(lookups[0]))))

    arguments = half(*table), np.random.default_rng(0).integers(table[0], size=lookups, dtype=dtype)
    tiles = tw.jit(mixed).compile(*arguments).tiles
    sampled, full = (sim.profile(tiles, {}, {"rows": arguments[1]}, effort=effort) for effort in (40_000, math.inf))
    assert sampled.time_us == pytest.approx(full.time_us, rel=0.03)


def test_flags_placed_by_hand_survive_sampling():
    sampled, full = both(schedules.attention(128, 16384, "910B2"), effort=1000)
    assert sampled.time_us == pytest.approx(full.time_us, rel=0.03)


def test_a_loop_with_a_long_lag_is_sampled():
    """If a trip that fills the pipeline were skipped, the cores would deadlock, and every trip would be timed."""
    tiles = explicit_attention.attention.compile().tiles
    sampled, full = (sim.profile(tiles, {"H": 1, "S": 128, "T": 32768}, effort=each) for each in (5000, math.inf))
    assert len(sampled.timeline[0].events) < len(full.timeline[0].events) / 2
    assert sampled.time_us == pytest.approx(full.time_us, rel=0.03)


def test_counters_advance_through_skipped_trips():
    """Only the last trip leaves the buffer, and only if the counters have counted every trip before it."""
    x, memory, row, col = tensor("x", float32, 999, 80), Memory(), Symbol("row"), Symbol("col")
    load = op("load", memory.tile(UB, float32, (1, 8)), window(x, row * 80 + col * 8, (1, 8), 8))
    advance = Assign(col, col + 1), If(equal(col, 10), (Assign(col, 0), Assign(row, row + 1)))

    def profile(trips):
        kernel = memory.kernel([x], vector=[Assign(row, 0), Assign(col, 0), For(INDEX, 0, trips, 1, (load, *advance))])
        return sim.profile(program([kernel], [x], []), {}, effort=1000)

    assert len(profile(9990).timeline[0].events) < 100
    with pytest.raises(BoundsError, match="elements 79920 to 79927"):
        profile(9991)


def test_a_profile_of_a_hundred_gibibytes():
    x = single(1 << 22, 6400)
    tiles = tw.jit(nn.softmax).compile(x).tiles
    profile = sim.profile(tiles, {}, effort=100_000)
    assert profile.gm_bytes == pytest.approx(2 * 100 * 2**30)
    assert profile.time_us > profile.gm_bytes / (tiles.target.rates.hbm_read_gbps * 1000)


@pytest.mark.parametrize("function", [tw.sort, tw.argsort, lambda x: tw.topk(x, 3)], ids=["sort", "argsort", "topk"])
def test_sorting_needs_no_data(function):
    x = single(4, 40)
    sorter = tw.jit(lambda x: function(x)).compile(x)
    assert sorter.profile(x).time_us == sorter.profile(np.ones(x.shape, np.float32)).time_us > 0


def test_indices_that_are_made_up_find_no_row_in_l2():
    rows, keys = half(1000, 512), single(1000)
    profile = tw.jit(lambda rows, keys: rows[tw.argsort(keys)]).compile(rows, keys).profile(rows, keys)
    assert profile.timeline[-1].hbm_bytes >= 1000 * 1024


def test_only_indices_need_data():
    table, ids = half(1 << 26, 1024), np.int32([5, 1 << 25, 77])
    lookup = tw.jit(lambda ids, table: nn.embedding(ids, table)).compile(ids, table)
    assert lookup.profile(ids, table).gm_bytes == ids.nbytes + 2 * 3 * 2048
    with pytest.raises(TraceError, match="values in 'ids', so"):
        lookup.profile(tw.Tensor(tw.int32, [3]), table)


def test_the_fallback_of_a_pool_asks_for_no_data_and_finite_data_are_not_convolved():
    def kernel(x, weight, mask, out):
        for row in tw.loop(tw.get_tensor_data(tw.sum(mask, axis=0, keepdims=True), [0])):
            out[row] += 1
        return tw.sum(nn.conv1d(x, weight), 2)

    x, weight = np.ones((1, 16, 66), np.float16), np.ones((4, 16, 3), np.float16)
    rest = np.int32([1, 0, 1]), single(8, 64)
    pooled = tw.jit(kernel).compile(x, weight, *rest)
    assert pooled.profile(half(*x.shape), half(*weight.shape), *rest) == pooled.profile(x, weight, *rest)
    arrays = {"x": x, "weight": weight, "mask": rest[0]}
    assert "x" not in Steering(pooled.tiles, arrays).buffers
    assert "x" in Steering(pooled.tiles, arrays | {"weight": weight * np.inf}).buffers


def test_only_what_steers_is_computed():
    def kernel(x, mask, out):
        out[:] = x * 2
        for row in tw.loop(tw.get_tensor_data(tw.sum(mask, axis=0, keepdims=True), [0])):
            out[row] += 1

    x, mask = single(1 << 24, 2048), np.int32([1, 0, 1, 1])
    masked = tw.jit(kernel).compile(x, mask, x)
    moved = [sim.profile(masked.tiles, {}, {"mask": each}, effort=10_000).gm_bytes for each in (mask, 0 * mask)]
    assert moved[0] - moved[1] == pytest.approx(3 * 2 * 8192, abs=1)
    with pytest.raises(TraceError, match="values in 'mask', so"):
        masked.profile(x, tw.Tensor(tw.int32, [4]), x)
