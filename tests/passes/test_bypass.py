"""Which arguments go past L2 with no policy from the author."""

import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
from tests.passes.support import normal, softmax, verified

SIDE = 8192
LARGE = tw.Tensor(tw.float32, [SIDE, SIDE])


def bypassing(function, *specs):
    return {each.buffer for each in verified(tw.jit(function), *specs).tiles.bypasses}


def test_what_is_read_once_leaves_l2_to_the_result_in_a_large_call_only():
    @tw.jit
    def scale(x: tw.Tensor[tw.float32, "M", SIDE], w: tw.Tensor[tw.float32, SIDE]):
        return x * w

    program, w = verified(scale), normal(SIDE)
    (bypass,) = program.tiles.bypasses
    assert bypass.buffer == "x"
    assert tw.parse(str(program.tiles)).tiles.bypasses == (bypass,)
    assert_array_equal(program(x := normal(3, SIDE), w), x * w)
    # 256 MiB are read, and all but the 192 MiB that L2 holds of the result are written back.
    assert program.profile(LARGE, w).hbm_bytes < 1.05 * (256 + 64) * 2**20


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + x.T,
        lambda x: x[1:] - x[:-1],
        lambda x: x[:, :16] * 2,
        lambda x: softmax(x, axis=0),
        lambda x: softmax(x.reshape(256, -1)),
    ],
    ids=["transposed", "shifted", "short runs", "down columns", "long rows"],
)
def test_what_is_read_again_or_in_short_runs_is_cached(function):
    assert bypassing(function, LARGE) == set()


def test_short_runs_go_past_l2_if_they_are_whole_pieces():
    rows = tw.Tensor(tw.float32, [SIDE * 64, 128])
    assert bypassing(lambda x: x[:, :64] - x[:, 64:], rows) == {"x"}
    assert bypassing(lambda x: x[:, 8:72] * 2, rows) == set()


def test_a_small_call_and_the_authors_policy_are_left_alone():
    assert bypassing(lambda x: x * 2, tw.Tensor(tw.float32, [1024, SIDE])) == set()
    fetched = tw.Tensor(tw.float32, [SIDE, SIDE])
    fetched.set_cache_policy(tw.CachePolicy.PREFETCH)
    assert bypassing(lambda x, y: x + y, fetched, LARGE) == {"y"}
