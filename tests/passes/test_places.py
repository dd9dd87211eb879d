"""What a loop reuses stays in the cube's memories, and its cube and vector work overlap."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
from tests.passes.support import schedule_after, verified, whole
from tilefwk.ir import schedule as s
from tilefwk.target import Space

F32 = tw.float32


class NumPy:
    loop = staticmethod(lambda *bounds, parallel=None: range(*bounds))
    get_tensor_data = staticmethod(lambda tensor, index: int(tensor[tuple(index)]))

    def __getattr__(self, name):
        return getattr(np, name)


def check(function, *arguments, specs=None):
    """The tasks of `function(tw, ...)`, once it has been seen to agree with `function(NumPy, ...)`."""
    program = verified(tw.jit(lambda *args: function(tw, *args)), *(specs or arguments))
    assert_array_equal(program(*arguments), function(NumPy(), *arguments))
    return schedule_after(program, "skew").tasks


def spaces(tasks):
    return sorted(place.space.name for task in tasks for place in task.places)


def is_pipelined(tasks):
    return any(isinstance(step, s.Exchange) for task in tasks for step in s.walk(task.body))


def scores(xp, q, k):
    out = xp.zeros((q.shape[0], q.shape[1], 50))
    for b in xp.loop(q.shape[0], parallel=True):
        best = xp.zeros((q.shape[1], 50))
        for j in xp.loop(k.shape[1]):
            best = xp.maximum(best, q[b] @ k[b, j])
        out[b] = best
    return out


@pytest.mark.parametrize(("trips", "depth"), [(3, 70), (0, 70), (3, 0)])
def test_an_operand_that_every_trip_reads_stays_in_l1(trips, depth):
    size = tw.symbol("K", 0, 100)
    specs = tw.Tensor(F32, [2, 37, size]), tw.Tensor(F32, [2, "J", size, 50])
    assert spaces(check(scores, whole(2, 37, depth), whole(2, trips, depth, 50), specs=specs)) == [Space.L1.name]


def test_a_weight_that_every_iteration_reads_is_loaded_once_for_each_block():
    def each(xp, x, w):
        out = xp.zeros((x.shape[0], 20, 30))
        for b in xp.loop(x.shape[0], parallel=True):
            out[b] = xp.maximum(x[b] @ w.T, 0)
        return out

    tasks = check(each, whole(61, 20, 290), whole(30, 290))
    assert spaces(tasks) == [Space.L1.name] and is_pipelined(tasks)


@pytest.mark.parametrize("depth", [0, 64, 300])
def test_a_sum_of_products_stays_in_l0c_beside_other_work(depth):
    def accumulated(xp, x, w):
        out = xp.zeros((2, 37, 50))
        for b in xp.loop(2, parallel=True):
            total = xp.ones((37, 50))
            for j in xp.loop(0, w.shape[0], 64):
                total = total + xp.abs(x[b, :, j : j + 64]) @ w[j : j + 64]
            out[b] = total
        return out

    specs = tw.Tensor(F32, [2, 37, "K"]), tw.Tensor(F32, ["K", 50])
    tasks = check(accumulated, whole(2, 37, depth), whole(depth, 50), specs=specs)
    assert spaces(tasks) == [Space.L0C.name] and is_pipelined(tasks)


def test_work_overlaps_under_branches_and_with_a_carried_scalar():
    def sparse(xp, x, w, keep):
        out = xp.zeros((2, 9, 20, 30))
        for b in xp.loop(2, parallel=True):
            count = 0
            for j in xp.loop(9):
                if xp.get_tensor_data(keep, [b, j]) > 0:
                    out[b, count] = xp.maximum(x[b, j] @ w[count], 0)
                    count += 1
                else:
                    out[b, 8] += 1
            out[b, 8] += count
        return out

    keep = np.int32([[1, 0, 0, 1, 1, 1, 0, 1, 0], [0, 1, 1, 0, 1, 0, 0, 0, 1]])
    assert is_pipelined(check(sparse, whole(2, 9, 20, 40), whole(9, 40, 30), keep))
