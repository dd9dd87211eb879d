import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.passes.support import numpy_softmax
from tests.sim.programs import INDEX, UB, call, exp_of_square, matmul, random, softmax
from tests.tools.assembly import MTE2, MTE3, Memory, V, launch, op, program, sync, tensor, window
from tilefwk.dtypes import bfloat16, float16, float32, int8, int32
from tilefwk.errors import BoundsError, HazardError, Location, ShapeError
from tilefwk.ir.common import Failure, FloatArg, Require
from tilefwk.ir.tile import Assign, For, If, Print, Read
from tilefwk.symbolic import Symbol, less


@pytest.mark.parametrize("check", [True, False])
def test_one_program_serves_every_size_and_every_call(check):
    tiles, rng = softmax(), np.random.default_rng(0)
    for rows, cols in [(0, 5), (1, 1), (37, 61), (80, 64), (37, 61)] * 2:
        x = rng.standard_normal((rows, cols), np.float32)
        np.testing.assert_allclose(call(tiles, x, rows=rows, cols=cols, check=check), numpy_softmax(x), rtol=1e-5)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [float16, bfloat16, float32, int8])
def test_ragged_matmul(dtype, transposed):
    tiles = matmul(dtype, 64, 64, 64, transposed)
    for m, n, k in [(1, 1, 1), (64, 64, 128), (70, 83, 139), (17, 130, 40)]:
        a, b = random(m, k, dtype=dtype), random(k, n, dtype=dtype)
        stored = [x.T.copy() if transposed else x for x in (a, b)]
        expected = a.astype(np.float64) @ b.astype(np.float64)
        np.testing.assert_allclose(call(tiles, *stored, rows=m, cols=n, depth=k), expected, atol=1e-4)


def test_mixed_kernel():
    x = random(6, 16, 16, dtype=float16) / 4
    wide = x.astype(np.float64)
    np.testing.assert_allclose(call(exp_of_square(), x), np.exp(wide @ wide), rtol=1e-5)


def scaled(factor, host=lambda start: start):
    x, memory = tensor("x", float32, 8), Memory()
    tile, whole = memory.tile(UB, float32, (1, 8)), window(x, 0, (1, 8), 8)
    body = [op("load", tile, whole), sync(MTE2, V), op("muls", tile, tile, factor), sync(V, MTE3)]
    scalars = [factor] if isinstance(factor, FloatArg) else []
    kernel = memory.kernel([x], vector=[body, op("store", whole, tile)], scalars=scalars)
    return program([kernel], [x, *scalars], [], written=[x], host=[host(launch(kernel))])


def test_float_arguments_keep_their_sign_and_may_have_any_name():
    tiles = scaled(FloatArg("import os; 'é"))
    for factor in (0.0, -0.0, 2.5, np.nan):
        x = np.ones(8, np.float32)
        call(tiles, x, **{"import os; 'é": factor})
        assert x.tobytes() == np.full(8, factor, np.float32).tobytes()


def test_host_loops_nest_deeper_than_python_allows():
    count = Symbol("count")

    def host(start):
        body = (start, Assign(count, count + 1))
        for depth in range(60):
            body = (For(Symbol(f"i{depth}"), 0, 2 if depth < 3 else 1, 1, (If(less(count, 7), body),)),)
        return [Assign(count, 0), body]

    x = np.ones(8, np.float32)
    call(scaled(2.0, host), x)
    assert x.tolist() == [128] * 8


def test_print_shows_each_call(capsys):
    tiles = scaled(2.0, lambda start: [start, Print("twice", "x", tensor("x", float32, 2).type)])
    x = np.ones(8, np.float32)
    call(tiles, x)
    call(tiles, x)
    assert capsys.readouterr().out == "twice: [2. 2.]\ntwice: [4. 4.]\n"


def test_a_failed_run_leaves_the_arguments_alone():
    guard = Require(less(INDEX, 2), Failure.SHAPE, "trip {} is one too many", (INDEX,))
    tiles = scaled(2.0, lambda start: For(INDEX, 0, 5, 1, (guard, start)))
    x = np.ones(8, np.float32)
    with pytest.raises(ShapeError, match="trip 2 is one too many"):
        call(tiles, x)
    assert x.tolist() == [1] * 8


def test_addresses_read_from_data_are_checked_on_every_call():
    table, index, y = tensor("table", float32, 4, 8), tensor("index", int32, 1), tensor("y", float32, 8)
    memory = Memory()
    tile = memory.tile(UB, float32, (1, 8))
    body = [
        Read(INDEX, "index", int32, 0),
        op("load", tile, window(table, INDEX * 8, (1, 8), 8)),
        sync(MTE2, MTE3),
        op("store", window(y, 0, (1, 8), 8), tile),
    ]
    tiles, x = program([memory.kernel([table, index, y], vector=body)], [table, index], [y]), random(4, 8)
    for row in (1, 3):
        np.testing.assert_array_equal(call(tiles, x, np.int32([row])), x[row])
    with pytest.raises(BoundsError, match="elements 32 to 39 of 'table', which has 32"):
        call(tiles, x, np.int32([4]))
    with pytest.raises(BoundsError, match="elements -8 to -1 of 'table'"):
        call(tiles, x, np.int32([-1]), check=False)


def test_threads_do_not_share_buffers():
    tiles, inputs = softmax(), [random(400, 64) + random(400 + seed, 64)[:400] for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda x: call(tiles, x, rows=400, cols=64), inputs))
    for x, y in zip(inputs, outputs, strict=True):
        np.testing.assert_allclose(y, numpy_softmax(x), rtol=1e-5)


def test_running_a_program_does_not_keep_it_alive():
    tiles = softmax()
    call(tiles, random(3, 5), rows=3, cols=5)
    reference = weakref.ref(tiles)
    del tiles
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(("value", "error"), [(4 // INDEX, BoundsError), (Symbol("unset") + 1, HazardError)])
def test_a_fault_in_arithmetic_is_reported_at_its_statement(value, error):
    faulty = Assign(Symbol("n"), value, Location("kernel.py", 7))
    with pytest.raises(error, match=r"kernel\.py:7"):
        call(scaled(2.0, lambda start: For(INDEX, 0, 2, 1, (start, faulty))), np.ones(8, np.float32))
