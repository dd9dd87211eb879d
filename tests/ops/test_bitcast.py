"""`bitcast` of what the table's rows do not have: computed values, awkward views, and memory that is written later."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
from tests.passes.support import eager_and_sim, launches, verified, whole

BYTES = np.random.default_rng(0).integers(0, 256, (5, 43), np.uint8)


def view(x, dtype):
    return tw.bitcast(x, dtype) if isinstance(x, tw.Tensor) else x.copy().view(dtype)


def written_later(x):
    words = view(x[:, :40], np.int32)
    x[...] = 0
    words[1] = 7
    return words


def row_by_row(x):
    for i in range(x.shape[0]):
        x[i, 8:16] = view(view(x[i, 8:16], np.int16) * 3, np.uint8)
    return x


CASES = {
    "misaligned": lambda x: view(x[:, 1:41], np.int32),
    "a prefix of an odd buffer": lambda x: view(x.reshape(-1)[:208], np.int64) + 1,
    "with gaps": lambda x: view(x[:, :40:2], np.int16),
    "transposed": lambda x: view(x[:4].T, np.uint32),
    "computed": lambda x: view(x.astype(np.float16) * 0.3, np.int8),
    "rounded first": lambda x: view(x.astype(np.float16) * 0.3, np.int16) & 7,
    "used as floats": lambda x: view(x.astype(np.int16) + 0x3C00, np.float16) * 3,
    "a mask": lambda x: view(x[:, :40] > 99, np.int32),
    "rank 0": lambda x: view(x[0, 0], np.int8) * x.astype(np.int8),
    "written later": written_later,
    "row by row": row_by_row,
}


@pytest.mark.parametrize("name", CASES)
def test_bitcast_is_numpys_view(name):
    expected = CASES[name](BYTES.copy())
    program = verified(tw.jit(CASES[name]), tw.Tensor(tw.uint8, ["M", 43]))
    assert_array_equal(program(BYTES.copy()), expected, strict=True)
    assert_array_equal(tw.jit(CASES[name], backend="eager")(BYTES.copy()), expected, strict=True)


def test_the_bits_of_a_product():
    def bits(a):
        return view(view(a @ a.T, np.int16), np.int32)

    a = whole(20, 30)
    assert_array_equal(tw.jit(bits)(a), bits(a), strict=True)


def test_unpacking_is_no_stage_of_its_own():
    program = tw.jit(lambda x: tw.bitcast(x, tw.int8) >> 4).compile(tw.Tensor(tw.int32, ["M", "N"]))
    assert len(launches(program)) == 1


@eager_and_sim
def test_a_row_must_make_whole_elements(backend):
    @tw.jit(backend=backend)
    def words(x: tw.Tensor[tw.uint8, "M", "N"]):
        return tw.bitcast(x, tw.int32)

    assert_array_equal(words(BYTES[:, :8]), view(BYTES[:, :8], np.int32))
    with pytest.raises(tw.ShapeError, match="one int32 takes 4 of uint8, but the last axis has 43"):
        words(BYTES)


def test_refusals():
    with pytest.raises(tw.DTypeError, match="!= 0"):
        tw.bitcast(BYTES, tw.bool_)
    with pytest.raises(tw.ShapeError, match="there is none"):
        tw.bitcast(1.0, tw.int8)
