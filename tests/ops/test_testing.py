"""The comparator that the other tests rely on."""

import ml_dtypes
import numpy as np
import pytest
import torch

import tilefwk as tw
from tilefwk.testing import assert_close

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize("actual, expected", [(NAN, 1), (1, NAN), (INF, -INF), (INF, 1e30), (1, INF), (NAN, INF)])
def test_a_special_value_matches_only_itself_at_any_tolerance(actual, expected):
    with pytest.raises(AssertionError, match="1 of 2"):
        assert_close(np.float32([0, actual]), np.float32([0, expected]), rtol=1e9, atol=INF)
    assert_close(np.float32([actual, expected]), np.float32([actual, expected]), rtol=0, atol=0)


@pytest.mark.parametrize(
    "dtype, close, far", [(np.float32, 1e-6, 3e-6), (np.float16, 9e-4, 2e-3), (ml_dtypes.bfloat16, 1e-2, 3e-2)]
)
def test_the_default_tolerance_follows_the_dtype_of_the_result(dtype, close, far):
    actual = np.array([1024], dtype)
    assert_close(actual, [1024 * (1 + close)])
    with pytest.raises(AssertionError):
        assert_close(actual, [1024 * (1 + far)])


@pytest.mark.parametrize("actual, expected", [(2**62, 2**62 + 1), (-(2**63), 2**63 - 1), (True, False), (1, 1.5)])
def test_integers_and_bools_must_be_equal(actual, expected):
    assert_close(actual, actual)
    with pytest.raises(AssertionError):
        assert_close(actual, expected)


def test_shapes_do_not_broadcast():
    with pytest.raises(AssertionError, match=r"shape is \[3, 1\], but \[3\]"):
        assert_close(np.zeros((3, 1)), np.zeros(3))
    assert_close(np.zeros((0, 3)), np.zeros((0, 3)))


def test_the_report_names_the_element_furthest_past_its_tolerance():
    with pytest.raises(AssertionError, match=r"2 of 4 float32 .* at \[1, 0\], 2.0 for an expected 1: off by 1,"):
        assert_close(np.float32([[1010, 5], [2, 7]]), [[1000, 5], [1, 7]])


def test_it_takes_tensors_of_any_library():
    assert_close(tw.ones(3, tw.bfloat16), torch.ones(3, dtype=torch.bfloat16, requires_grad=True))
    with pytest.raises(AssertionError, match="bfloat16"):
        assert_close(torch.ones(3, dtype=torch.bfloat16), tw.zeros(3))
