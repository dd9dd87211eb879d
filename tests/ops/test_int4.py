"""int4 is stored two to a byte. Expected values come from NumPy on ml_dtypes' arrays, or on their int8 copies."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
from tests.passes.support import instructions, launches, verified, whole
from tests.vendor.support import sim_and_emulator

INT4 = tw.int4.numpy


def nibbles(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(-8, 8, shape)).astype(INT4)


def assert_same(found, wanted):
    assert found.dtype == wanted.dtype
    assert_array_equal(found.astype(np.float64), wanted.astype(np.float64), strict=True)


def agree(kernel, reference, *arrays, specs=(), backends=("eager", "sim")):
    """Both functions may write to their arguments."""
    program = verified(tw.jit(kernel), *specs or arrays)
    wanted_arguments = [array.copy() for array in arrays]
    wanted = (*reference(*wanted_arguments), *wanted_arguments)
    for backend in backends:
        arguments = [array.copy() for array in arrays]
        for pair in zip((*program.with_options(backend=backend)(*arguments), *arguments), wanted, strict=True):
            assert_same(*pair)
    return program


def moves(xp, w, ids):
    return w[1:], w[:, 1:], w[:, ::3], w.T, w.reshape(-1), xp.flip(w, axis=0), w[ids], xp.concat([w, w], axis=1)


@pytest.mark.parametrize("shape", [(5, 7), (3, 134), (3, 0)])
def test_moves_keep_the_dtype_at_any_place(shape):
    agree(lambda *args: moves(tw, *args), lambda *args: moves(np, *args), nibbles(*shape), np.int32([2, 0, 2]))


def test_casts_wrap_integers_and_saturate_floats():
    floats = np.float32([-100, -8.9, -7.5, -0.5, 0.5, 2.5, 6.5, 7.9, np.inf, np.nan, -np.inf])
    integers = np.arange(-40, 41, dtype=np.int32)
    targets = [tw.bool_, tw.uint8, tw.int16, tw.int64, tw.float16, tw.bfloat16, tw.float32]

    def kernel(x, n, w):
        narrowed = x.astype(tw.int4), tw.astype(x, tw.int4, "rint"), n.astype(tw.int4), tw.full((3,), 9.5, tw.int4)
        return *narrowed, w[4], *(w.astype(dtype) for dtype in targets)

    def reference(x, n, w):
        rounded = [np.clip(np.nan_to_num(to_whole(x)), -8, 7).astype(INT4) for to_whole in (np.trunc, np.rint)]
        widened = [w.astype(np.int8).astype(dtype.numpy) for dtype in targets]
        return *rounded, n.astype(INT4), np.full(3, 7, INT4), np.asarray(w[4]), *widened

    agree(kernel, reference, floats, integers, np.arange(-8, 8).astype(INT4))


@pytest.mark.parametrize("name", [name for name in tw.__all__ if hasattr(np, name) and name.islower()])
def test_an_op_gives_what_it_does_for_int8(name):
    function, w = getattr(tw, name), nibbles(4, 4)
    for count in (1, 2):
        try:
            wanted = function(*[tw.asarray(w.astype(np.int8))] * count)
        except (TypeError, tw.Error):
            continue
        if isinstance(wanted, tw.Tensor) and not name.startswith(("empty", "from_")):
            found = function(*[tw.asarray(w)] * count)
            assert found.dtype.widened is wanted.dtype
            assert_array_equal(found.numpy().astype(np.float64), wanted.numpy().astype(np.float64))


def test_arithmetic_widens_first():
    def results(w):
        return w * w + 100, -w, w.sum(axis=1, dtype=np.int32), w.max(axis=0), w.T < 0

    agree(results, lambda w: results(w.astype(np.int8)), nibbles(5, 70))


def test_writes_leave_the_other_half_of_a_byte():
    def write(w, v):
        w[0, 1:4] = v[:3]
        w[1] = v
        w[2, 2:4] = v[4:6]
        w[3, 6] = -8
        return ()

    agree(write, write, nibbles(4, 7), nibbles(7))


def test_rows_are_written_in_place_by_a_parallel_loop():
    def kernel(cache, x):
        for row in tw.loop(x.shape[0], parallel=True):
            cache[row + 1] = x[row].astype(tw.int4)
        return ()

    def reference(cache, x):
        cache[1:4] = x.astype(INT4)
        return ()

    specs = tw.Tensor(tw.int4, ["S", "N"]), tw.Tensor(tw.float32, ["M", "N"])
    assert len(launches(agree(kernel, reference, nibbles(6, 9), whole(3, 9), specs=specs))) == 1


def test_a_read_sees_the_bytes_as_they_were():
    def kernel(w, v):
        before = w.astype(tw.float16)
        for row in tw.loop(2):
            w[row] = v
        return before + 1, w.astype(tw.float16)

    def reference(w, v):
        before = w.astype(np.float16)
        w[:2] = v
        return before + 1, w.astype(np.float16)

    agree(kernel, reference, nibbles(4, 6), nibbles(6))


def test_bitcast_puts_the_first_element_in_the_low_bits():
    def kernel(words, w):
        return tw.bitcast(words, tw.int4).astype(tw.int8), tw.bitcast(w[:, 1:], tw.uint8)

    wanted = np.int8([[0, 1, 2, 3, 4, 5, -8, 7]]), np.uint8([[0xF2, 0x38]])
    agree(kernel, lambda *_: wanted, np.int32([[0x78543210]]), np.array([[0, 2, -1, -8, 3]]).astype(INT4))


@sim_and_emulator
def test_a_stage_loads_the_packed_bytes_itself_at_any_size(backend):
    specs = tw.Tensor(tw.int4, ["K", "N"]), tw.Tensor(tw.float16, ["N"])
    program = verified(tw.jit(lambda w, scale: w[1:] * scale, backend=backend), *specs)
    assert [each.name for each in instructions(program) if each.name not in ("load", "store")][:2] == [
        "unpack_int4",
        "col_expand_mul",
    ]
    assert not program.tiles.temporaries
    for shape in (1, 4), (2, 1), (9, 333), (4, 5001):
        w, scale = nibbles(*shape), whole(shape[1], dtype=np.float16)
        assert_same(program(w, scale), w[1:].astype(np.float16) * scale)


def test_a_matmul_takes_int4():
    def reference(x, q, w):
        wide = w.astype(np.int32)
        return (x.astype(np.float32) @ wide).astype(np.float16), q @ wide, wide.T @ wide

    arrays = whole(3, 50, dtype=np.float16), whole(3, 50, dtype=np.int8), nibbles(50, 21)
    agree(lambda x, q, w: (x @ w, q @ w, w.T @ w), reference, *arrays)


def test_text_and_exports_hold_the_packed_bytes(tmp_path):
    weight, w = nibbles(3, 5, seed=1), nibbles(3, 5)
    program = tw.jit(lambda w: tw.maximum(w, weight).astype(tw.int4)).compile(w)
    program.export(tmp_path)
    assert program.signature.constants[0].data.nbytes == 9
    for opened in tw.parse(str(program.graph), "eager"), tw.parse(str(program.tiles)), tw.load(tmp_path):
        assert_same(opened(w), np.maximum(w.astype(np.int8), weight.astype(np.int8)).astype(INT4))


def by_columns(w):
    for column in tw.loop(w.shape[1], parallel=True):
        w[:, column] = 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda w: tw.jit(by_columns)(w), "may begin or end inside a byte"),
        (tw.to_nz, "leave the tensor in ND"),
        (lambda w: tw.bitcast(w, tw.uint8), "one uint8 takes 2 of int4, but the last axis has 5"),
        (lambda w: tw.full_like(w, 8), "8 does not fit int4, which holds -8 to 7"),
    ],
)
def test_what_cannot_be_addressed_is_refused(mistake, message):
    with pytest.raises(tw.Error, match=message):
        mistake(nibbles(4, 5))
