"""What a loop reuses stays in the cube's memories, and its cube and vector work overlap."""

from functools import reduce

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
from tests.fuzz.compare import NumPy
from tests.passes.support import instructions, schedule_after, verified, whole
from tests.vendor.support import sim_and_emulator
from tilefwk.ir import schedule as s
from tilefwk.passes.plan import places
from tilefwk.target import Space

F32 = tw.float32


def check(function, *arguments, specs=None):
    """The tasks of `function(tw, ...)`, once it has been seen to agree with `function(NumPy, ...)`."""
    program = verified(tw.jit(lambda *args: function(tw, *args)), *(specs or arguments))
    assert_array_equal(program(*arguments), function(NumPy(in_float64=False), *arguments))
    return schedule_after(program, "skew").tasks


def spaces(tasks):
    return sorted(place.space.name for task in tasks for place in task.places)


def is_pipelined(tasks):
    return any(isinstance(step, s.Exchange | s.Await) for task in tasks for step in s.walk(task.body))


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


@pytest.mark.parametrize("keys", [333, 700])
def test_rows_that_pass_between_the_cores_start_on_lines(keys):
    def mixed(xp, q, k):
        out = xp.zeros(q.shape)
        for b in xp.loop(q.shape[0], parallel=True):
            for first in xp.loop(0, k.shape[0], 512):
                some = k[first : first + 512]
                out[b] += xp.maximum(q[b] @ some.T, 1) @ some
        return out

    (*_, task) = check(mixed, whole(2, 37, 16), whole(keys, 16))
    products = [stage for stage in s.stages_in(task.body) if isinstance(stage, s.CubeStage)]
    assert {products[0].out.strides[-2] % 128, products[-1].a.access.strides[-2] % 128} == {0}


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


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize(("rows", "cols"), [(37, 50), (37, 600), (150, 200)])
def test_a_sum_over_pages_stays_in_l0c_whatever_its_size(rows, cols, start):
    def paged(xp, x, pages, table, counts):
        out = xp.zeros((3, rows, cols))
        for b in xp.loop(3, parallel=True):
            total = xp.full((rows, cols), float(start))
            for j in xp.loop(xp.get_tensor_data(counts, [b])):
                total = total + x[b, j] @ pages[xp.get_tensor_data(table, [b, j])]
            out[b] = xp.maximum(total, 0)
        return out

    table = np.int32([[4, 0, 2], [9, 9, 9], [1, 9, 9]])
    assert spaces(check(paged, whole(3, 3, rows, 20), whole(5, 20, cols), table, np.int32([3, 0, 1]))) == ["L0C"]


@pytest.mark.parametrize("items", [1, 25, 70])
def test_a_ragged_nest_runs_through_one_pipeline(items):
    def ragged(xp, q, k, counts):
        out = xp.zeros((q.shape[0], q.shape[1], 9, 20))
        for b in xp.loop(q.shape[0]):
            for head in xp.loop(q.shape[1]):
                best = xp.zeros((9, 20))
                for j in xp.loop(xp.get_tensor_data(counts, [b])):
                    best = xp.maximum(best, xp.abs(q[b, head] @ k[j]) @ k[j].T @ k[j])
                out[b, head] = best
        return out

    counts = np.resize(np.int32([3, 0, 11, 1]), items)
    specs = tw.Tensor(F32, ["B", "H", 9, 5]), tw.Tensor(F32, [11, 5, 20]), tw.Tensor(tw.int32, ["B"])
    tasks = check(ragged, whole(items, 2, 9, 5), whole(11, 5, 20), counts, specs=specs)
    assert any(isinstance(step, s.Await) for task in tasks for step in s.walk(task.body))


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


def halves(*shapes):
    return [whole(*shape, dtype=np.float16, seed=seed) for seed, shape in enumerate(shapes)]


def exactly(a, b):
    """NumPy's own float16 matmul gives the same, slowly."""
    return (a.astype(np.float32) @ b.astype(np.float32)).astype(a.dtype)


def drains(program):
    return sum(each.name == "drain" for each in instructions(program))


def looped(body, *arguments):
    """The program for `body` on each matrix of the first argument, once it has been seen to agree with NumPy."""

    @tw.jit
    def kernel(out, x, *weights):
        for i in tw.loop(x.shape[0], parallel=True):
            out[i] = body(tw.matmul, x[i], *weights)

    x, *weights = arguments
    with np.errstate(all="ignore"):
        expected = np.stack([body(exactly, each, *weights) for each in x])
    program = verified(kernel, expected, *arguments)
    program(out := np.zeros_like(expected), *arguments)
    assert_array_equal(out, expected)
    return program


def left(mm, x, a, b):
    return mm(mm(x, a), b)


def three(mm, x, a, b, c):
    return mm(mm(mm(x, a), b), c)


def shared(mm, x, a, b):
    t = mm(x, a)
    return mm(mm(t, b), t.T)


CHAINS = {  # The body, the shapes of its arguments, and how many products stay on the core.
    "ragged rows": (left, [(50, 37, 20), (20, 48), (48, 30)], 1),
    "one row": (left, [(30, 1, 20), (20, 16), (16, 30)], 1),
    "several tiles": (left, [(24, 150, 8), (8, 272), (272, 140)], 1),
    "on the right": (lambda mm, x, a, b: mm(b, mm(x, a)), [(24, 272, 4), (4, 100), (7, 272)], 1),
    "transposed": (lambda mm, x, a, b: mm(mm(x, a).T, b), [(24, 144, 8), (8, 21), (144, 9)], 1),
    "both operands": (lambda mm, x, a, b: mm(mm(x, a), mm(x, b).T), [(24, 21, 4), (4, 32), (4, 32)], 2),
    "three": (three, [(24, 140, 2), (2, 16), (16, 144), (144, 5)], 2),
    "read twice": (shared, [(24, 19, 1), (1, 16), (16, 16)], 2),
    "ragged K": (left, [(24, 37, 20), (20, 40), (40, 30)], 0),
    "read in part": (lambda mm, x, a, b: mm(mm(x, a)[:, 16:], b), [(24, 37, 20), (20, 48), (32, 30)], 0),
    "read by the vector cores": (lambda mm, x, a, b: mm(t := mm(x, a), b) + t, [(24, 9, 4), (4, 16), (16, 16)], 0),
    "too large": (left, [(24, 2, 1), (1, 8208), (8208, 1)], 0),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_product_that_only_matmuls_read_stays_on_the_core(name):
    body, shapes, count = CHAINS[name]
    assert drains(looped(body, *halves(*shapes))) == count


def test_a_chain_too_long_for_l1_keeps_some_of_its_products_there():
    (x,), turn = halves((25, 140, 144)), np.eye(144, dtype=np.float16)[::-1].copy()
    assert 0 < drains(looped(lambda mm, x, a: reduce(mm, [a] * 7, x), x, turn)) < 6


def test_an_infinite_product_meets_no_padding():
    x, a, b = (np.ones(shape, np.float16) for shape in [(24, 5, 20), (20, 16), (16, 9)])
    x[:, 2] = np.inf
    assert drains(looped(left, x, a, b)) == 1


@sim_and_emulator
def test_the_planners_own_chain_stays_on_the_core_for_any_rows(backend):
    a, b = halves((24, 48), (48, 40))
    program = verified(tw.jit(lambda x, a, b: x @ a @ b, backend=backend), tw.Tensor(tw.float16, ["M", 24]), a, b)
    assert drains(program)
    for rows in (0, 1, 45, 1000, 3001):
        (x,) = halves((rows, 24))
        assert_array_equal(program(x, a, b), left(exactly, x, a, b))


def test_a_product_stays_for_an_inner_loop_of_both_kinds_of_work():
    def projected(xp, x, w, k):
        out = xp.zeros((2, 37, 50), dtype=xp.float16)
        for b in xp.loop(2, parallel=True):
            q, best = x[b] @ w, xp.zeros((37, 50), dtype=xp.float16)
            for j in xp.loop(k.shape[0]):
                best = xp.maximum(best, q @ k[j])
            out[b] = best
        return out

    tasks = check(projected, *halves((2, 37, 8), (8, 32), (3, 32, 50)))
    written = {step.out.buffer for task in tasks for step in s.walk(task.body) if isinstance(step, s.CubeStage)}
    assert is_pipelined(tasks) and any(place.name in written for task in tasks for place in task.places)


def test_staying_on_the_core_is_faster(monkeypatch):
    def microseconds():
        arguments = halves((8192, 64), (64, 64), (64, 64))
        return tw.jit(lambda x, a, b: x @ a @ b).compile(*arguments).profile(*arguments).time_us

    on_the_core = microseconds()
    monkeypatch.setattr(places, "with_products_in_l1", lambda task, *_: task)
    assert on_the_core < 0.9 * microseconds()
