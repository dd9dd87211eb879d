"""Each term of the timing model, on the smallest program that shows it."""

import numpy as np
import pytest

import tilefwk as tw
from benchmarks import schedules
from tests.sim.programs import INDEX, UB
from tests.tools.assembly import Memory, op, program, tensor, window
from tilefwk import sim, tiles
from tilefwk.dtypes import float16, float32, int32
from tilefwk.ir.tile import Assign, For, Layout, Read
from tilefwk.symbolic import Symbol
from tilefwk.target import Space, get_target

TARGET = get_target("910B2")
RATES = TARGET.rates


def launched(memory, body, buffers=(), arrays=None, core="vector"):
    (only,) = sim.profile(program([memory.kernel(buffers, **{core: body})], buffers, []), {}, arrays).timeline
    return only


def cycles(*arguments, **options):
    launch = launched(*arguments, **options)
    return (launch.time_us - launch.overhead_us) * TARGET.clock_mhz


def vector_cycles(name, rows, cols):
    memory = Memory()
    matrix, row = memory.tile(UB, float32, (rows, cols)), memory.tile(UB, float32, (1, cols))
    column = memory.tile(UB, float32, (rows, 1), layout=Layout.DN)
    if name == "row_expand":
        return cycles(memory, [op(name, matrix, column)])
    return cycles(memory, [op(name, row, matrix) if name[:3] == "col" else memory.with_scratch(name, column, matrix)])


@pytest.mark.parametrize("dtype", [tw.uint8, float16, float32], ids=str)
def test_the_950_transposes_along_the_shorter_side(dtype):
    @tiles.kernel(target="950PR")
    def turned(x, out):
        tiles.store(out, tiles.transpose(tiles.load(x, "UB"), "UB"))

    def busy_us(rows, cols):
        arguments = tw.Tensor(dtype, [rows, cols]), tw.Tensor(dtype, [cols, rows])
        return turned.compile(*arguments).profile(*arguments).timeline[0].busy_us["V"]

    assert busy_us(32, 448) == pytest.approx(busy_us(448, 32))
    assert busy_us(32, 448) < busy_us(64, 448)


# PTO-ISA's fits for float32: the cycles for each row and for the whole instruction.
@pytest.mark.parametrize(
    ("name", "cols", "per_row", "fixed"),
    [
        ("row_sum", 32, 7, 59),
        ("row_sum", 64, 7, 44),
        ("row_sum", 128, 8, 62),
        ("row_sum", 208, 11.1, 99),
        ("row_sum", 336, 14.1, 121),
        ("row_max", 336, 14, 131),
        ("col_sum", 128, 22, 8),
        ("col_sum", 336, 28, 34),
        ("col_max", 96, 35, 2),
        ("row_expand", 64, 14, 37),
    ],
)
@pytest.mark.parametrize("rows", [8, 32])
def test_reductions_and_broadcasts_follow_the_vendors_fits(name, cols, per_row, fixed, rows):
    assert 0.9 < vector_cycles(name, rows, cols) / (per_row * rows + fixed) < 1.3


def test_a_wide_row_is_reduced_with_a_barrier_after_each_repeat():
    assert vector_cycles("row_sum", 8, 2048) > 31 * RATES.barrier_cycles + 8 * 32


def test_only_some_headers_join_short_rows():
    def time(name, *scalar):
        memory = Memory()
        tile = memory.tile(UB, float32, (200, 8))
        return cycles(memory, [op(name, tile, tile, *scalar)])

    assert time("abs") < 100 < 200 < time("muls", 2.0)


def test_a_loop_over_rows_holds_up_the_scalar_unit():
    def time(*shape):
        memory = Memory()
        tiles = (memory.tile(UB, dtype, shape) for dtype in (float16, float32))
        return cycles(memory, [op("convert", *tiles, mode="rint")])

    assert time(128, 64) > 127 * RATES.issue_cycles > 2 * time(1, 8192)


def test_arithmetic_costs_by_operation():
    def each(expr):
        body = [Assign(Symbol("n", 1), 1000), For(INDEX, 0, 100, 1, (Assign(Symbol("at"), expr),))]
        return cycles(Memory(), body) / 100

    n = Symbol("n", 1)
    extra = [each(expr) - each(INDEX) for expr in (INDEX // 8, INDEX * n, INDEX // 7, INDEX // n)]
    expected = [RATES.add_cycles, RATES.multiply_cycles, RATES.constant_divide_cycles, RATES.divide_cycles]
    assert extra == pytest.approx(expected)


def test_a_scalar_read_stalls_unless_its_line_is_cached():
    def each(stride, refresh=False):
        x, read = tensor("x", int32, 6400), Read(Symbol("value"), "x", int32, INDEX * stride, refresh=refresh)
        return cycles(Memory(), [For(INDEX, 0, 100, 1, (read,))], [x], {"x": np.zeros(6400, np.int32)}) / 100

    assert each(0) < each(1) < RATES.l2_latency < each(0, refresh=True) < RATES.hbm_latency < each(64)


@pytest.mark.parametrize(("name", "cols", "rate"), [("load", 8, "row_cycles"), ("store", 3, "ragged_store_cycles")])
def test_each_short_row_is_a_burst_even_with_no_gaps(name, cols, rate):
    def time(rows, cols):
        memory, x = Memory(), tensor("x", float32, 8000)
        operands = memory.tile(UB, float32, (rows, -(-cols // 8) * 8), (rows, cols)), window(x, 0, (rows, cols), cols)
        return cycles(memory, [op(name, *operands[:: 1 if name == "load" else -1])], [x])

    assert time(1000, cols) - time(1, 1000 * cols) == pytest.approx(1000 * getattr(RATES, rate), rel=0.01)


def test_a_load_by_rows_is_a_transfer_for_each():
    memory, x = Memory(), tensor("x", float16, 64, 70_000)
    load = op("load_rows", memory.tile(Space.L1, float16, (64, 16)), window(x, 0, (64, 16), 70_000))
    assert cycles(memory, [load], [x], core="cube") > 64 * RATES.transfer_cycles


def test_a_launch_costs_by_the_cores_that_it_starts():
    def overhead(blocks, **parts):
        return sim.profile(program([Memory().kernel([], **parts)], [], [], blocks=blocks), {}).time_us

    vector, cube, mixed = overhead(48, vector=[]), overhead(24, cube=[]), overhead(24, cube=[], vector=[])
    assert overhead(1, vector=[]) < vector == overhead(500, vector=[])
    assert mixed == pytest.approx(vector + cube - RATES.launch_us + RATES.mixed_launch_us)


def test_a_round_trip_between_cores_is_two_flags():
    short, long = (sim.profile(schedules.hand_offs(trips), {}).timeline[1].time_us for trips in (2, 12))
    assert (long - short) / 10 * TARGET.clock_mhz > 2 * (RATES.cross_flag_latency + RATES.l2_latency)


def test_attention_slows_down_once_cores_share_ports():
    def running(blocks):
        warm = sim.profile(schedules.attention(128 * blocks, 2048, "910B2", runs=2), {}).timeline[1]
        return warm.time_us - warm.overhead_us

    one, twelve, sixteen = map(running, (1, 12, 16))
    assert twelve < 1.05 * one < 1.15 * one < sixteen
