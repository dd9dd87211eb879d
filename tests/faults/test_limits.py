"""Threads, interrupts, failed runs, and the stated limits."""

import inspect
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
from tests.passes.support import eager_and_sim, whole
from tilefwk.frontend.trace import recorder as trace

F32 = tw.float32
Vector = tw.Tensor[F32, "N"]


def accumulate(x: Vector, n: int):
    for i in tw.loop(n):
        with tw.tiling(buffers=1):
            if i % 2:
                x[...] = x + i


def test_threads_that_start_together_compile_once_and_keep_their_own_answers():
    shared, gate, interval = tw.jit(accumulate), threading.Barrier(6), sys.getswitchinterval()

    def work(k):
        own, x = tw.jit(lambda a: tw.exp(a @ a.T * 0) * k), np.zeros(50 + k, np.float32)
        gate.wait()
        for _ in range(5):
            shared(x, 4)
        return x, own(whole(20, 8 + k))

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            results = list(pool.map(work, range(6)))
    finally:
        sys.setswitchinterval(interval)
    for k, (x, product) in enumerate(results):
        assert (x == 20).all() and (product == k).all()
    assert shared.compile_count == 1


def test_a_thread_is_not_inside_the_kernel_that_another_is_tracing():
    def kernel(x: Vector):
        with ThreadPoolExecutor(1) as pool:
            return x + pool.submit(lambda: (tw.ones([1]) + 2).item()).result()

    assert_array_equal(tw.jit(kernel)(whole(5)), whole(5) + 3)


def run_until_interrupted(action, calls):
    """Raises KeyboardInterrupt, as Ctrl-C would, at the start of one of tilefwk's functions. Says whether it did."""
    counter = itertools.count()

    def watch(frame, event, _):
        # A generator that is being collected would swallow the interrupt.
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if frame.f_globals.get("__name__", "").startswith("tilefwk") and not is_generator and next(counter) == calls:
            raise KeyboardInterrupt

    previous = sys.gettrace()
    sys.settrace(watch)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.parametrize("compiled", [False, True], ids=["while compiling", "while running"])
def test_ctrl_c_anywhere_leaves_the_kernel_and_its_arguments_usable(compiled):
    tw.jit(accumulate)(whole(70), 6)  # Loads the compiler.
    calls, interrupted = 0, True
    while interrupted:
        kernel, x = tw.jit(accumulate), whole(70)
        if compiled:
            kernel.compile()
        interrupted = run_until_interrupted(lambda: kernel(x, 6), calls)  # noqa: B023
        assert (tw.ones([1]) + 1).tolist() == [2]
        assert np.unique(x - whole(70)).tolist() in ([0], [9])
        kernel(again := whole(70), 6)
        assert_array_equal(again, whole(70) + 9)
        calls = calls * 3 // 2 + 1
    assert calls > 100


def test_an_error_in_a_nested_region_leaves_no_tracing_state():
    def kernel(x: Vector, n: int, fails):
        for _ in tw.loop(n):
            with tw.tiling(vec=(1, 8)):
                if n > 1 and fails:
                    x = x @ tw.ones([2, 2, 2, 2]).reshape(3)
        return x + 1

    compiled = tw.jit(kernel)
    with pytest.raises(tw.ShapeError):
        compiled(whole(9), 2, True)
    assert list(tw.loop(2)) == [0, 1]
    assert_array_equal(compiled(whole(9), 2, False), whole(9) + 1)


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("layout", ["dense", "strided", "overlapping"])
def test_a_run_that_fails_late_leaves_the_callers_arrays_alone(layout, check):
    @tw.jit(check=check)
    def kernel(x: Vector, y: Vector, ids: tw.Tensor[tw.int32, 1]):
        x += 1
        ids += 90
        y[tw.get_tensor_data(ids, [0])] = 0

    memory, ids = whole(40), np.int32([5])
    x, y = {"dense": memory.reshape(2, 20), "strided": memory.reshape(20, 2).T}.get(layout, (memory[1:], memory[:-1]))
    with pytest.raises(tw.BoundsError, match="index 95"):
        kernel(x, y, ids)
    assert_array_equal(memory, whole(40))
    assert ids.tolist() == [5]


def test_rank_is_limited_to_8():
    assert tw.jit(lambda x: x + 1)(np.ones((1,) * 8, np.float32)).item() == 2
    for function, rank in ((lambda x: x + 1, 9), (lambda x: x[None], 8)):
        with pytest.raises(tw.CapacityError, match="rank 9 is past the limit of 8"):
            tw.jit(function)(np.ones((1,) * rank, np.float32))


def looped(x, n, depth):
    if not depth:
        x += 1
        return
    for _ in tw.loop(n):
        looped(x, n, depth - 1)


def test_nesting_is_limited_to_64():
    @tw.jit
    def kernel(x: tw.Tensor[F32, 8], n: int, depth):
        looped(x, n, depth)
        x += 1

    kernel(x := whole(8), 1, 64)
    assert_array_equal(x, whole(8) + 2)
    with pytest.raises(tw.CapacityError, match="nest more than 64 deep"):
        kernel(x, 1, 65)


def test_an_unbounded_recursion_is_refused():
    def power(x: Vector, n: int):
        return x if n == 0 else x * power(x, n - 1)

    with pytest.raises(tw.CapacityError, match="is a recursion unbounded"):
        tw.jit(power).compile()


@pytest.mark.parametrize(
    "step",
    [lambda x, k: x + 1, lambda x, k: tw.get_tensor_data(x, [k]) is None or x, lambda x, k: x[k] is None or x],
    ids=["ops", "scalar reads", "guards"],
)
def test_an_endless_python_loop_is_refused(step, monkeypatch):
    def kernel(x: tw.Tensor[tw.int32, "N"]):
        for k in range(200):
            x = step(x, k)
        return x

    monkeypatch.setattr(trace, "MAX_OPS", 100)
    with pytest.raises(tw.CapacityError, match=r"more than 100 ops.*tw.loop"):
        tw.jit(kernel, backend="eager").compile()


@eager_and_sim
@pytest.mark.parametrize(
    "body",
    [
        lambda n: tw.zeros([1 << 40, 1 << 40]),
        lambda n: tw.zeros([n, n]),
        lambda n: tw.sum(tw.cumulative_sum(tw.ones([n, n]), axis=1)),
    ],
    ids=["constant", "result", "temporary"],
)
def test_a_byte_count_that_overflows_is_refused(body, backend):
    def kernel(n: int):
        return body(n)

    with pytest.raises(tw.CapacityError, match="overflows 64 bits"):
        tw.jit(kernel, backend=backend)(1 << 40)
