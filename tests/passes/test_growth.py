"""Compile work, counted in Python calls, grows in proportion to the program and not at all with its tensors."""

import cProfile

import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
from benchmarks.peers.growth import branched, fused, staged
from benchmarks.peers.on_tilefwk import attention, matmul, softmax
from tests.passes.support import normal


def calls_in(compile_program):
    with cProfile.Profile() as profile:
        assert compile_program().source
    return sum(entry.callcount for entry in profile.getstats())


def calls_to_compile(kernel, *arguments):
    """After tracing."""
    traced = tw.jit(kernel, backend="eager").compile(*arguments)
    return calls_in(lambda: traced)


@pytest.mark.parametrize(("family", "length"), [(fused, 100), (staged, 250), (branched, 8)])
def test_work_is_near_linear_in_the_program(family, length):
    calls_to_compile(family(5))  # Loads the passes.
    assert calls_to_compile(family(8 * length)) < 11 * calls_to_compile(family(length))


def recurrence(steps):
    def kernel(x: tw.Tensor[tw.float32, "N"], n: int):
        for k in range(steps):
            n = min(abs(n - k), n // 2 + 3) + max(n % 5, k - n)
        return x + n

    return kernel


def row_updates(rows):
    def kernel(x: tw.Tensor[tw.float32, rows, "N"]):
        for k in range(1, rows):
            x[k] = x[k] * 2 + x[k - 1]

    return kernel


@pytest.mark.parametrize(("family", "length"), [(recurrence, 12), (row_updates, 64)])  # 64 rows fill a stage.
def test_unrolled_python_compiles_in_near_linear_work(family, length):
    def calls(steps):
        return calls_in(tw.jit(family(steps)).compile)

    calls(2)
    short = calls(length)
    assert calls(4 * length) < 5.5 * short


def test_scalars_carried_through_branches_compile_in_near_linear_work():
    def steps(x, n: int, branches):
        a, b = n, 1
        for i in tw.loop(n):
            for k in range(branches):
                if (a + i) % (k + 2) == 0:
                    a, b = (a + b) % 101, a
                else:
                    b = (b * 3 + k) % 103
        return x * (a - b)

    def calls(branches):
        kernel, x = tw.jit(steps), normal(8)
        count = calls_in(lambda: kernel.compile(x, 3, branches))
        assert_array_equal(kernel(x, 3, branches), steps(x, 3, branches))
        return count

    calls(1)  # Loads the compiler.
    assert 6 * calls(20) > calls(80)


@pytest.mark.parametrize(("kernel", "operands", "rank"), [(softmax, 1, 2), (matmul, 2, 2), (attention, 3, 3)])
def test_work_is_flat_in_tensor_size(kernel, operands, rank):
    def calls(size):
        shape = (size, size) if rank == 2 else (4, size, 64)
        return calls_to_compile(kernel, *(tw.Tensor(tw.float16, shape) for _ in range(operands)))

    calls(256)
    assert calls(1 << 15) < 3 * calls(1 << 10)
