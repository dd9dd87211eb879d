"""The odds of `nn.sample`, against those of a sorted softmax."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
from tests.passes.support import eager_and_sim
from tilefwk import nn


def odds_of(logits, temperature, top_k, top_p):
    odds = np.exp(logits.astype(np.float64) / temperature)
    odds[np.argsort(-logits, kind="stable")[top_k or len(odds) :]] = 0
    odds[(odds > odds[:, None]) @ odds >= top_p * odds.sum()] = 0
    return odds / odds.sum()


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 0.7), (6, 0.9)])
def test_tokens_come_with_their_odds(top_k, top_p):
    logits, draws = np.full(2100, -np.inf, np.float32), 200
    logits[[3, 4, 1023, 1024, 1500, 2047, 2048, 2099]] = 0.5, 1.2, 0, 1.5, 1, 1, 0.5, 1.4
    counts = np.bincount(nn.sample(np.tile(logits, (draws, 1)), 1, 0.8, top_k, top_p).numpy(), minlength=2100)
    expected = draws * odds_of(logits, 0.8, top_k, top_p)
    assert_array_equal(counts > 0, expected > 0)
    assert ((counts - expected) ** 2 / np.maximum(expected, 1)).sum() < 20.5  # Chi-squared of 5 degrees, at 0.999.


def test_one_compile_serves_every_size_and_setting():
    @tw.jit
    def kernel(logits: tw.Tensor[tw.float16, "B", "V"], seed: int, temperature: float, top_k: int, top_p: float):
        return nn.sample(logits, seed, temperature, top_k, top_p)

    for *shape, top_k, top_p in [(0, 9, 3, 1), (2, 1, 0, 0.5), (3, 1024, -1, 0.2), (2, 5000, 40, 0.9), (3, 70, 99, 1)]:
        logits = np.random.default_rng(0).standard_normal(shape).astype(np.float16)
        settings = 7, 0.9, top_k, float(top_p)
        assert_array_equal(kernel(logits, *settings), nn.sample(logits, *settings))


@eager_and_sim
@pytest.mark.parametrize("top_k", [0, 3])
def test_greedy_rows_and_rows_with_no_softmax(top_k, backend):
    inf, nan = np.inf, np.nan
    logits = np.float32([[1, 7, 7, 7], [-inf, -inf, -3e38, -inf], [-inf] * 4, [0, nan, 1, 2], [0, inf, 1, 2]])
    kernel = tw.jit(lambda x, temperature: nn.sample(x, 0, temperature, top_k, 0.9), backend=backend)
    assert_array_equal(kernel(logits, np.float32([0, 1, 1, 1, 0])), [1, 2, 4, 4, 4])


def test_settings_are_checked():
    logits = np.zeros((2, 9), np.float32)
    with pytest.raises(tw.ShapeError, match="batch must be 2, not 3"):
        nn.sample(logits, 0, top_p=np.ones(3, np.float32))
    with pytest.raises(tw.DTypeError, match="top_k is a number of tokens"):
        nn.sample(logits, 0, top_k=0.9)


@eager_and_sim
def test_a_top_p_over_1_keeps_every_token(backend):
    logits = np.float32([[0, 40, 1], [-np.inf, -np.inf, 0]])
    assert_array_equal(tw.jit(lambda x: nn.sample(x, 0, top_p=1.5), backend=backend)(logits), [1, 2])
