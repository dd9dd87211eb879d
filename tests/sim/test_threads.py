"""A replay shares a heavy launch's blocks among threads, and gives the bits that one thread gave."""

import threading

import numpy as np
import pytest
import threadpoolctl

import tilefwk as tw
from tests.passes.support import whole
from tests.sim.programs import random
from tilefwk import nn
from tilefwk.dtypes import float16
from tilefwk.sim import execute


@pytest.fixture
def players(monkeypatch):
    """The threads that play calls, while BLAS may use three."""
    seen, play = set(), execute.play
    monkeypatch.setattr(execute, "play", lambda *arguments: (seen.add(threading.get_ident()), play(*arguments)))
    with threadpoolctl.threadpool_limits(3, "blas"):
        if not blas_threads():
            pytest.skip("this NumPy's BLAS has no count of threads")
        yield seen
        assert blas_threads() == {3}


def blas_threads():
    return {library["num_threads"] for library in threadpoolctl.threadpool_info() if library["user_api"] == "blas"}


@pytest.mark.parametrize("check", [True, False])
def test_threads_give_the_same_bits(players, check):
    layer = tw.jit(lambda a, b: nn.softmax(a @ b) @ b.T, check=check)
    a, b = random(700, 500, dtype=float16) / 8, random(500, 900, dtype=float16)
    first = layer(a, b)
    assert len(players) == 1
    weights = np.exp((np.float32(a) @ np.float32(b)).astype(np.float16).astype(np.float64))
    np.testing.assert_allclose(first, weights / weights.sum(axis=1, keepdims=True) @ b.T, atol=2e-2, rtol=2e-2)
    assert not np.array_equal(layer(-a, b), first)
    np.testing.assert_array_equal(layer(a, b), first)
    assert len(players) > 1


def test_overflow_on_another_thread_does_not_warn(players, recwarn):
    square, x = tw.jit(lambda x: x @ x), np.full((640, 640), 1e30, np.float32)
    assert all(np.isinf(square(x)).all() for _ in range(2))
    assert len(players) > 1
    assert not recwarn


def test_vector_work_stays_on_one_thread(players):
    square, x = tw.jit(lambda x: x * x), random(2048, 2048)
    for _ in range(2):  # Only a later call may use threads.
        np.testing.assert_array_equal(square(x), x * x)
    assert len(players) == 1


def test_a_light_launch_stays_on_one_thread(players):
    product, x = tw.jit(lambda x: x @ x), whole(100, 100, dtype=np.float16)
    for _ in range(2):
        np.testing.assert_array_equal(product(x), x @ x)
    assert len(players) == 1
