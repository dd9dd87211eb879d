"""A Program, or an explicit kernel, called inside another kernel."""

import pickle

import numpy as np
import pytest

import tilefwk as tw
from tests.passes.support import eager_and_sim, launches, normal, verified, whole
from tests.vendor.support import needs_toolchain
from tilefwk import tiles

Rows = tw.Tensor[tw.float32, "M", 24]
TABLE = whole(24)


@tiles.kernel
def scale(x: Rows, factor: float):
    out = tw.empty(x.shape, tw.float32)
    for i in tiles.grid(0, x.shape[0], 16):
        tiles.store(out[i : i + 16], tiles.muls(tiles.load(x[i : i + 16], "UB"), factor, "UB"))
    return out


@tiles.kernel
def add_to(out: Rows, x: Rows):
    for i in tiles.grid(0, x.shape[0], 16):
        a, b = tiles.load(out[i : i + 16], "UB"), tiles.load(x[i : i + 16], "UB")
        tiles.store(out[i : i + 16], tiles.add(a, a, b))


@tw.jit
def inner(x: Rows, out: Rows, shift: int, factor: float):
    """It has a constant, a temporary, a written argument and results in a dictionary."""
    centred = x - tw.sum(x, axis=0)
    out[...] = out + TABLE * factor
    return {"gram": centred.T @ centred, "shifted": x + shift}


def outer_of(callee):
    def outer(x: Rows, out: tw.Tensor[tw.float32, 2, "M", 24], factor: float):
        found = callee(x * 2, out[1], x.shape[0] + 1, factor)
        return found["gram"] + 1, scale(found["shifted"], 0.5)

    return tw.jit(outer)


def check_outer(outer, sizes=(1, 37)):
    for rows in sizes:
        x, out = whole(rows, 24), whole(2, rows, 24)
        centred, expected = 2 * x - 2 * x.sum(0), out + [[[0]], [[3]]] * TABLE
        gram, shifted = outer(x, out, 3.0)
        np.testing.assert_array_equal(gram, centred.T @ centred + 1)
        np.testing.assert_array_equal(shifted, (2 * x + rows + 1) / 2)
        np.testing.assert_array_equal(out, expected)


@eager_and_sim
@pytest.mark.parametrize("origin", ["compile", "graph text", "tile text", "export"])
def test_a_program_from_anywhere(origin, backend, tmp_path):
    callee = inner.compile()
    if origin == "export":
        callee.export(tmp_path / "inner")
        callee = tw.load(tmp_path / "inner")
    elif origin != "compile":
        callee = tw.parse(str(callee.graph if origin == "graph text" else callee.tiles))
    outer = outer_of(callee).with_options(backend=backend)
    check_outer(outer)
    check_outer(verified(outer), [5])


def test_the_caller_survives_text_pickle_and_export(tmp_path):
    program = outer_of(inner.compile()).compile()
    program.export(tmp_path / "outer")
    copies = tw.parse(str(program.graph)), tw.parse(str(program.tiles)), tw.load(tmp_path / "outer")
    for copy in (*copies, pickle.loads(pickle.dumps(program)), tw.parse(str(program.graph), backend="eager")):
        check_outer(copy, [19])


@needs_toolchain
def test_the_caller_through_the_device_headers():
    check_outer(outer_of(inner.compile()).with_options(backend="pto-cpu"))


@eager_and_sim
def test_views_are_passed_and_written_back(backend):
    def views(x: Rows, wide: tw.Tensor[tw.float32, "M", 48], turned: tw.Tensor[tw.float32, 24, "M"]):
        before = wide + 0
        add_to(wide[:, ::2], x[::-1])
        add_to(turned.T, tw.broadcast_to(x[0], x.shape))
        mine = x.copy()
        add_to(mine, x)
        add_to(mine[1:], x[:-1])
        return before, mine, x + 0

    x, wide, turned = whole(21, 24), whole(21, 48), whole(24, 21)
    expected = [x.copy(), wide.copy(), turned.copy()]
    results = views_in_numpy(*expected)
    for found, wanted in zip(
        (*tw.jit(views, backend=backend)(x, wide, turned), x, wide, turned), (*results, *expected), strict=True
    ):
        np.testing.assert_array_equal(found, wanted)


def views_in_numpy(x, wide, turned):
    before, mine = wide.copy(), 2 * x
    wide[:, ::2] += x[::-1]
    turned += x[0, :, None]
    mine[1:] += x[:-1]
    return before, mine, x


def test_a_dense_part_is_written_in_place():
    @tw.jit
    def steps(x: tw.Tensor[tw.float32, "B", "M", 24], out: tw.Tensor[tw.float32, "B", "M", 24]):
        for b in tw.loop(x.shape[0]):
            add_to(out[b], x[b])

    x, out = whole(3, 19, 24), whole(3, 19, 24, seed=1)
    expected = out + x
    steps(x, out)
    np.testing.assert_array_equal(out, expected)
    assert len(launches(steps.compile())) == 1


@pytest.mark.parametrize("target", ["910B2", "910B4", "950PR"])
def test_a_result_is_carried_round_a_loop(target):
    @tw.jit(target=target)
    def powers(x: Rows, count: int):
        for trip in tw.loop(count):
            if trip != 1:
                x = scale(x + 1, 2.0)
        return x

    x = whole(900, 24)
    np.testing.assert_array_equal(powers(x, 4), 8 * x + 14)
    np.testing.assert_array_equal(powers(x, 0), x)


def test_a_program_keeps_the_generation_that_it_was_tiled_for():
    callee = scale.compile()
    with pytest.raises(tw.UnsupportedError, match=r"scale is tiled for \S+ chips, and its caller is for 950PR"):
        tw.jit(lambda x: callee(x, 2.0), target="950PR")(whole(3, 24))


def test_an_nz_weight_is_passed_whole():
    product = tw.jit(lambda x, w: x @ w)
    x, w = whole(5, 40, dtype=np.float16), tw.to_nz(whole(40, 24, dtype=np.float16))
    callee = product.compile(x, w)
    np.testing.assert_array_equal(tw.jit(lambda x, w: callee(x + 1, w))(x, w), (x + 1) @ whole(40, 24))
    with pytest.raises(tw.DTypeError, match="w must be NZ"):
        tw.jit(lambda x, w: callee(x, w[:40]))(x, tw.to_nz(whole(48, 24, dtype=np.float16)))


def test_a_call_on_arrays_is_a_constant():
    doubled = scale.compile()
    np.testing.assert_array_equal(tw.jit(lambda x: x + doubled(TABLE[None], 2.0))(TABLE), 3 * TABLE[None])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, _: scale(x.astype(tw.float16), 1.0), tw.DTypeError, "x must be float32"),
        (lambda x, _: scale(x[:, :8], 1.0), tw.ShapeError, "x must have shape"),
        (lambda x, _: add_to(x[1:], x[:-1]), tw.UnsupportedError, "may share memory"),
        (lambda x, f: scale(x, f * 2), tw.UnsupportedError, "constant or a float parameter"),
    ],
)
def test_a_wrong_call_names_its_line(call, error, message):
    def caller(x: Rows, factor: float):
        return call(x, factor)

    with pytest.raises(error, match=message) as caught:
        tw.jit(caller)(normal(4, 24), 1.0)
    assert caught.value.location.line == call.__code__.co_firstlineno


def test_an_explicit_kernel_is_a_torch_op():
    import torch

    x = torch.from_numpy(whole(19, 24))
    assert torch.equal(tw.torch_op("tiles_test::scale", scale)(x, 3.0), x * 3)


def test_a_caller_is_a_torch_op():
    import torch

    @tw.jit
    def caller(x: Rows, out: Rows):
        add_to(out, x + 1)
        return scale(out, 2.0)

    x, out = torch.from_numpy(whole(19, 24)), torch.ones(19, 24)
    assert torch.equal(tw.torch_op("tiles_test::caller", caller)(x, out), 2 * x + 4)
    assert torch.equal(out, x + 2)


def test_a_write_spares_what_was_read_before():
    def reads_first(x):
        y = x + 1
        before = y * 2
        add_to(y, x)
        add_to(y, before)
        return before, y

    x = whole(19, 24)
    np.testing.assert_array_equal(tw.jit(reads_first)(x), [2 * x + 2, 4 * x + 3])


@eager_and_sim
def test_a_callee_with_a_captured_array_fills_an_empty_tensor(backend):
    @tiles.kernel
    def shift(x: Rows, out: Rows):
        table = tiles.load(TABLE, "UB")
        for i in tiles.grid(0, x.shape[0], 8):
            tiles.store(out[i : i + 8], tiles.col_expand_add(tiles.load(x[i : i + 8], "UB"), table, "UB"))

    def both(x):
        out = tw.empty((38, 24), tw.float32)
        shift(x, out[:19])
        shift(x * 2, out[19:])
        return out

    x = whole(19, 24)
    np.testing.assert_array_equal(tw.jit(both, backend=backend)(x), np.concatenate([x, 2 * x]) + TABLE)


def test_a_size_comes_from_data():
    @tw.jit
    def prefix_sum(x: Rows, count: tw.Tensor[tw.int32, 1]):
        return tw.sum(scale(x[: count[0].item()], 2.0), axis=0)

    x = whole(19, 24)
    for count in (0, 17):
        np.testing.assert_array_equal(prefix_sum(x, np.int32([count])), 2 * x[:count].sum(0))
