import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilefwk as tw
from tests.passes.support import normal, verified

F32, I32 = tw.float32, tw.int32


def test_repeated_indices_are_scattered_in_order():
    @tw.jit
    def assign(table: tw.Tensor[F32, 4, 9], ids: tw.Tensor[I32, "N"], rows: tw.Tensor[F32, "N", 9]):
        table[ids] = rows

    ids, rows = np.arange(200, dtype=np.int32) % 7 % 3 - 1, normal(200, 9)
    table, expected = np.zeros((2, 4, 9), np.float32)
    verified(assign)(table, ids, rows)
    expected[ids] = rows
    assert_array_equal(table, expected)


@pytest.mark.parametrize("index", [4, -5, 2**40])
def test_an_index_out_of_range_raises(index):
    with pytest.raises(tw.BoundsError, match=f"index {index} is out of range for an axis of size 4"):
        tw.jit(lambda table, ids: table[ids])(normal(4, 9), np.array([0, index]))


@pytest.mark.parametrize("length", [0, 5, 239, 241, 1_000_003])
def test_one_sum_of_many_elements_is_shared_out(length):
    @tw.jit
    def total(x: tw.Tensor[F32, "N"]):
        return tw.sum(x)

    x = normal(length)
    assert_allclose(verified(total)(x), x.sum(dtype=np.float64), atol=1e-3)
    # Past half of the cores, one more takes longer to start than it saves on four megabytes.
    assert length < 10**6 or max(launch.blocks for launch in total.compile().profile(x).timeline) >= 24
