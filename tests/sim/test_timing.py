import pickle
import statistics
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import calibration, schedules, vector_loops
from tests.sim.programs import INDEX, UB, matmul, softmax
from tests.tools.assembly import MTE2, MTE3, Memory, S, V, launch, op, program, sync, tensor, window
from tests.tools.limits import assert_possible
from tilefwk import sim
from tilefwk.dtypes import float32, int32
from tilefwk.errors import TraceError
from tilefwk.ir.tile import For, Read, Temporary
from tilefwk.sim.geometry import Footprint
from tilefwk.sim.timing.cache import Cache, Residence, Windows
from tilefwk.sim.timing.memory import Bandwidth
from tilefwk.sim.timing.sampling import Passage
from tilefwk.symbolic import Symbol
from tilefwk.target import TARGETS


def test_counts_of_a_softmax():
    profile = sim.profile(softmax(), {"rows": 37, "cols": 61})
    assert (profile.launches, profile.gm_bytes) == (1, 2 * 37 * 61 * 4)
    assert {pipe for pipe, share in profile.utilization.items() if share} == {"S", "V", "MTE2", "MTE3"}
    assert any('op("exp"' in location.text and pipe == "V" for location, pipe in profile.lines)
    assert "overhead" in profile.bottleneck
    assert pickle.loads(pickle.dumps(profile)) == profile


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_nothing_beats_the_chip(target):
    n, rows = 3072, 64 * target.vector_cores
    product = sim.profile(schedules.gemm((n, n, n), (128, 256, 64), (256, 256), schedules.swizzled(3), target.name), {})
    assert product.time_us > 2 * n**3 / (target.cube_cores * 8192 * target.clock_mhz)
    stream = sim.profile(schedules.loads("UB", (rows, 4096), (64, 1024), target=target.name), {})
    assert stream.time_us > rows * 4096 * 2 / (target.rates.hbm_read_gbps * 1000)
    assert "HBM" in stream.bottleneck or target.cube_cores < 24
    assert all(0 <= share <= 1 for profile in (product, stream) for share in profile.utilization.values())


def test_a_large_profile_allocates_no_operands():
    tiles = schedules.loads("UB", (12288, 12288), (64, 1024))
    tracemalloc.start()
    profile = sim.profile(tiles, {})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < profile.gm_bytes / 10


def test_blocks_beyond_the_cores_wait_their_turn():
    def running(tiles_down):
        (only,) = sim.profile(matmul(blocks=tiles_down), {"rows": 32 * tiles_down, "cols": 32, "depth": 512}).timeline
        return only.time_us - only.overhead_us

    assert running(25) > 1.5 * running(24)


def test_a_second_launch_finds_its_data_in_l2_if_that_fits():
    def second(rows):
        tiles = schedules.loads("UB", (rows, 12288), (64, 1024))
        return sim.profile(replace(tiles, host=tiles.host * 2), {}).timeline[1]

    assert second(6144).hbm_bytes == 0
    assert second(9216).hbm_bytes == 9216 * 12288 * 2


@pytest.mark.parametrize("computed", [False, True])
def test_control_flow_that_reads_data_needs_it(computed):
    count, copy, memory, trips = tensor("count", int32, 1), tensor("copy", int32, 1), Memory(), Symbol("trips")
    cell, tile = memory.tile(UB, int32, (1, 8), (1, 1)), memory.tile(UB, float32, (1, 8))
    body = [
        op("load", cell, window(count, 0, (1, 1), 1)),
        sync(MTE2, MTE3),
        op("store", window(copy, 0, (1, 1), 1), cell),
    ]
    body += [sync(MTE3, S), Read(trips, "copy" if computed else "count", int32, 0, refresh=True)]
    kernel = memory.kernel([count, copy], vector=[body, For(INDEX, 0, trips, 1, (op("fill", tile, 0.0),))])
    tiles = program([kernel], [count], [], host=[launch(kernel)], temporaries=[Temporary("copy", 0, 4)])
    for n in (0, 7):
        (only,) = sim.profile(tiles, {}, {"count": np.int32([n])}).timeline
        assert sum(event.pipe == V.name for event in only.events) == n
    with pytest.raises(TraceError, match="real data"):
        sim.profile(tiles, {})


@given(st.lists(st.tuples(st.floats(0, 5000), st.floats(1, 2000)), min_size=1, max_size=30))
def test_bandwidth_is_never_booked_twice(requests):
    bandwidth = Bandwidth()
    ends = [bandwidth.book(*request) for request in requests]
    for end in ends:
        assert sum(cycles for (_, cycles), other in zip(requests, ends, strict=True) if other <= end) <= end + 1e-6


@pytest.mark.parametrize("size", [1 << 20, 1 << 50], ids=["one table", "pages"])
def test_the_cache_follows_bytes_across_different_tilings(size):
    cache, buffer = Cache(16384, {"x": size}), Residence(size >> 7)

    def touch(windows, start):
        return cache.touch(windows, size // 2 - 2048 + start, buffer, Passage())

    rows, columns = Windows("x", Footprint.of(0, 1, 4096, 4096)), Windows("x", Footprint.of(0, 8, 256, 1024))
    assert touch(rows, 0)[1] == 1
    assert touch(columns, 256)[1] == 0.5
    touch(Windows("x", Footprint.of(0, 1, 12288, 12288)), 65536)
    assert touch(columns, 256)[1] == 0
    assert touch(rows, 0)[1] == pytest.approx(0.25)


def test_skipped_trips_do_not_push_out_a_buffer_that_each_of_them_writes():
    cache, ring, stream = Cache(16384, {"ring": 4096, "x": 1 << 20}), Residence(32), Residence(1 << 13)
    slot, rows = (Windows(name, Footprint.of(0, 1, 4096, 4096)) for name in ("ring", "x"))

    def missing_after_a_sample(start):
        cache.touch(slot, 0, ring, Passage())
        cache.touch(rows, start, stream, Passage(10, Passage(), is_over=True))
        return cache.touch(slot, 0, ring, Passage())[1]

    cache.renew(ring)
    assert missing_after_a_sample(0) == 0
    cache.end_launch()
    assert missing_after_a_sample(4096) == 1


@pytest.mark.parametrize("is_same_sample", [True, False])
def test_skipped_trips_come_between_samples_and_not_between_the_windows_of_one(is_same_sample):
    cache, buffer = Cache(16384, {"x": 1 << 20}), Residence(1 << 13)
    rows, sample = Windows("x", Footprint.of(0, 1, 4096, 4096)), Passage(3, Passage())
    cache.touch(rows, 0, buffer, sample)
    sample.is_over = not is_same_sample
    for start in (4096, 8192):
        cache.touch(rows, start, buffer, sample if is_same_sample else Passage(3, Passage()))
    assert cache.touch(rows, 0, buffer, Passage())[1] == (0 if is_same_sample else 1)


def test_the_halves_of_the_calibration():
    rows = calibration.published()
    assert [row.half for row in rows] == ["fit", "held out"] * (len(rows) // 2)


@pytest.mark.parametrize("row", vector_loops.ROWS, ids=lambda row: row.what.partition(",")[0])
def test_the_vendors_vector_functions_are_modelled_no_faster_than_published(row):
    assert 0 <= row.error < 0.3


def test_the_model_is_close_to_the_held_out_half():
    """Deselect this while changing the model, and work from `benchmarks.calibration --only-fit`."""
    errors = []
    for row in calibration.published("held out"):
        profile = row.profile(effort=300_000)
        assert_possible(profile)
        errors.append(abs(row.time_us(profile) / row.published_us - 1))
    assert statistics.median(errors) <= 0.08
