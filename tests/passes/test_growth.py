"""Compile work, counted in Python calls, grows in proportion to the program and not at all with its tensors."""

import cProfile

import pytest

import tilefwk as tw
from benchmarks.peers.growth import branched, fused, staged
from benchmarks.peers.on_tilefwk import attention, matmul, softmax


def calls_to_compile(kernel, *arguments):
    traced = tw.jit(kernel, backend="eager").compile(*arguments)
    with cProfile.Profile() as profile:
        assert traced.source
    return sum(entry.callcount for entry in profile.getstats())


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
        with cProfile.Profile() as profile:
            assert tw.jit(family(steps)).compile().source
        return sum(entry.callcount for entry in profile.getstats())

    calls(2)
    short = calls(length)
    assert calls(4 * length) < 5.5 * short


@pytest.mark.parametrize(("kernel", "operands", "rank"), [(softmax, 1, 2), (matmul, 2, 2), (attention, 3, 3)])
def test_work_is_flat_in_tensor_size(kernel, operands, rank):
    def calls(size):
        shape = (size, size) if rank == 2 else (4, size, 64)
        return calls_to_compile(kernel, *(tw.Tensor(tw.float16, shape) for _ in range(operands)))

    calls(256)
    assert calls(1 << 15) < 3 * calls(1 << 10)
