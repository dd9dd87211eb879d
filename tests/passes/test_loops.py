import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilefwk as tw
from examples.ragged_sum import ragged_sum
from tests.passes.support import launches, launches_run, normal, numpy_softmax, schedule_after, verified, whole
from tilefwk.ir.schedule import stages_in
from tilefwk.ir.tile import For

F16, F32 = tw.float16, tw.float32


def is_one_launch(program):
    return len(launches(program)) == 1 and not any(isinstance(step, For) for step in program.tiles.host)


@tw.jit
def flash(q: tw.Tensor[F16, "S", 64], k: tw.Tensor[F16, "S", 64], v: tw.Tensor[F16, "S", 64]):
    out = tw.Tensor(F16, q.shape)
    for i in tw.loop(0, q.shape[0], 128):
        rows = q[i : i + 128]
        top = tw.full([rows.shape[0], 1], -np.inf, dtype=F32)
        total = tw.zeros([rows.shape[0], 1], dtype=F32)
        acc = tw.zeros(rows.shape, dtype=F32)
        for j in tw.loop(0, k.shape[0], 256):
            scores = tw.matmul(rows, k[j : j + 256].T, out_dtype=F32) * 0.125
            new_top = tw.maximum(top, tw.max(scores, axis=-1, keepdims=True))
            weights, decay = tw.exp(scores - new_top), tw.exp(top - new_top)
            total = total * decay + tw.sum(weights, axis=-1, keepdims=True)
            acc = acc * decay + tw.matmul(weights.astype(F16), v[j : j + 256], out_dtype=F32)
            top = new_top
        out[i : i + 128] = (acc / total).astype(F16)
    return out


@pytest.mark.parametrize("length", [1, 33, 333, 2048])
def test_flash_attention(length):
    q, k, v = (normal(length, 64, dtype=np.float16, seed=seed) for seed in range(3))
    expected = numpy_softmax(q.astype(np.float64) @ k.astype(np.float64).T * 0.125) @ v
    assert_allclose(flash(q, k, v), expected, atol=2e-3)
    assert flash.compile_count == 1


def test_flash_attention_is_one_mixed_kernel_with_its_carries_on_chip():
    program = verified(flash)
    (kernel,) = program.tiles.kernels
    assert is_one_launch(program)
    assert kernel.cube and kernel.vector
    assert isinstance(program.tiles.workspace_size, int)
    assert len(program.tiles.temporaries) <= 3  # The scores, the weights and their product with V.


def test_the_running_totals_of_flash_attention_take_no_instructions_for_each_tile():
    @tw.jit
    def running(x: tw.Tensor[F32, 2, 3, "R", 512]):
        out = tw.zeros((2, 128))
        for b in tw.loop(2):
            rows = min(128, x.shape[2])
            top, total = tw.full((rows, 1), -9.0), tw.zeros((rows, 1))
            for j in tw.loop(3):
                higher = tw.maximum(top, tw.max(x[b, j, :rows], axis=-1, keepdims=True))
                added = tw.sum(tw.exp(x[b, j, :rows] - higher), axis=-1, keepdims=True)
                top, total = higher, total * tw.exp(top - higher) + added
            out[b, :rows] = (top + tw.log(total))[:, 0]
        return out

    program = verified(running)
    (reduction,) = (stage for stage in stages_in(schedule_after(program, "split").steps) if stage.inner)
    assert sum("exp" in line for line in reduction.listing()) == 1
    for rows in (128, 37):
        x = normal(2, 3, rows, 512)
        assert_allclose(program(x)[:, :rows], np.log(np.exp(x).sum(axis=(1, 3))), rtol=1e-5)


def test_a_quotient_keeps_a_limit_that_a_guard_implies():
    @tw.jit
    def first_parts(x: tw.Tensor[F32, "B", 8, 64], lengths: tw.Tensor[tw.int32, "B"]):
        out = tw.empty((x.shape[0], 64))
        for b in tw.loop(x.shape[0]):
            length = tw.get_tensor_data(lengths, [b])
            if not 0 < length <= 2048:
                raise tw.BoundsError("too long")
            out[b] = tw.sum(x[b, : min(tw.ceil_div(length, max(256, length // 4)), 8)], axis=0)
        return out

    program, x = verified(first_parts), whole(2, 8, 64)
    assert "dealt" not in str(program.tiles)  # Trips of no known size would be.
    assert_array_equal(program(x, np.array([300, 2048], np.int32)), [x[0, :2].sum(axis=0), x[1, :4].sum(axis=0)])


def test_ragged_rows_with_lengths_read_at_run_time():
    x, lens = whole(60, 300, 64), np.arange(60, dtype=np.int32) * 5
    out = np.full((60, 64), 7, np.float32)
    ragged_sum(x, lens, out)
    assert_array_equal(out, [x[b, :n].sum(0) if n else np.full(64, 7) for b, n in enumerate(lens)])
    assert is_one_launch(verified(ragged_sum))
    assert ragged_sum.compile().tiles.workspace_size == 0


@pytest.mark.parametrize("trips", range(6))
@pytest.mark.parametrize("parallel", [None, False])
def test_carries_all_change_at_once(trips, parallel):
    @tw.jit
    def fibonacci(x: tw.Tensor[F32, 3, 40], n: int):
        out = tw.zeros(x.shape, dtype=F32)
        for row in tw.loop(3, parallel=parallel):
            older, old = x[row] + 0, x[row] + 1
            for _ in tw.loop(n):
                older, old = old, older + old
            out[row] = old - 2 * older
        return out

    older, old = whole(3, 40), whole(3, 40) + 1
    for _ in range(trips):
        older, old = old, older + old
    assert_array_equal(fibonacci(whole(3, 40), trips), old - 2 * older)


def test_iterations_that_depend_on_each_other_stay_in_order():
    @tw.jit
    def running(x: tw.Tensor[F32, "N", 50]):
        for i in tw.loop(1, x.shape[0]):
            x[i] = x[i] + x[i - 1]

    x = whole(70, 50)
    running(x)
    assert_array_equal(x, whole(70, 50).cumsum(0))
    (task,) = schedule_after(running.compile(), "distribute").tasks
    assert "i" not in [loop.index.name for loop in task.grid]


def test_a_false_promise_names_both_iterations():
    @tw.jit
    def running(x: tw.Tensor[F32, "N", 50]):
        for i in tw.loop(1, x.shape[0], parallel=True):
            x[i] = x[i] + x[i - 1]

    with pytest.raises(tw.HazardError, match=r"(?s)iteration.*\b1\b.*\b2\b|iteration.*\b2\b.*\b1\b"):
        running(whole(3, 50))


def test_a_body_larger_than_every_buffer_is_tiled_further():
    @tw.jit
    def gram(x: tw.Tensor[F32, 2, 700, 300]):
        out = tw.Tensor(F32, [2, 700])
        for b in tw.loop(2):
            total = tw.zeros([700, 700], dtype=F32)
            for _ in tw.loop(2):
                total = total + x[b] @ x[b].T
            out[b] = tw.max(total, axis=0)
        return out

    x = whole(2, 700, 300)
    assert_array_equal(gram(x), (2 * x @ x.mT).max(1))
    assert is_one_launch(verified(gram))


def test_a_scalar_read_sees_what_the_same_iteration_computed():
    @tw.jit
    def pick(x: tw.Tensor[tw.int8, "B", 16, 16], table: tw.Tensor[F32, 5, 32]):
        out = tw.Tensor(F32, [x.shape[0], 32])
        for b in tw.loop(x.shape[0]):
            out[b] = table[tw.get_tensor_data(x[b] @ x[b], [1, 2]) % 5]
        return out

    x, table = whole(60, 16, 16, dtype=np.int8), whole(5, 32)
    assert_array_equal(pick(x, table), table[(x.astype(int) @ x)[:, 1, 2] % 5])


def test_a_producer_cannot_run_far_ahead_of_its_consumer():
    @tw.jit
    def sparse(x: tw.Tensor[F32, 2, 16, 16], n: int):
        out = tw.zeros(x.shape, dtype=F32)
        for b in tw.loop(2):
            product = x[b] * 1
            for i in tw.loop(n):
                if i == 3:
                    product = x[b] @ x[b]
                out[b] = out[b] + product
        return out

    x = whole(2, 16, 16)
    assert_array_equal(sparse(x, 40), 3 * x + 37 * (x @ x))


def test_a_value_that_crosses_the_cube_between_two_vector_stages():
    @tw.jit
    def mixed(x: tw.Tensor[F32, "B", "N", 32, 32], w: tw.Tensor[F32, 32, 32], out: tw.Tensor[F32, "B", 32, 32]):
        for b in tw.loop(x.shape[0]):
            acc = tw.zeros([32, 32], dtype=F32)
            for j in tw.loop(x.shape[1]):
                doubled = x[b, j] * 2
                acc = acc + doubled @ w + doubled.T  # Each vector core reads rows that the other wrote.
            out[b] = acc

    x, w, out = whole(30, 7, 32, 32), whole(32, 32), np.empty((30, 32, 32), np.float32)
    mixed(x, w, out)
    assert_array_equal(out, (2 * x @ w + 2 * x.mT).sum(1))


def test_the_workspace_for_a_slice_with_ends_read_from_data_is_bounded_by_its_tensor():
    @tw.jit
    def segments(x: tw.Tensor[F32, "N", 24], spans: tw.Tensor[tw.int32, "B", 2], out: tw.Tensor[F32, "B"]):
        for b in tw.loop(spans.shape[0]):
            start = tw.get_tensor_data(spans, [b, 0])
            rows = x[start : start + tw.get_tensor_data(spans, [b, 1])]
            out[b] = tw.sum(tw.abs(tw.reshape(rows @ rows.T, (-1,)) + 1))

    x, spans, out = whole(50, 24), np.int32([[3, 9], [-7, 3], [40, 99], [5, 0]]), np.empty(4, np.float32)
    segments(x, spans, out)
    assert_array_equal(out, [np.abs(x[s : s + n] @ x[s : s + n].T + 1).sum() for s, n in spans])


def test_the_items_of_a_few_large_trips_take_a_tile_of_workspace_each():
    def rectified(y, x, w):
        for b in tw.loop(2):
            y[b] = tw.maximum(x[b] @ w, 0)

    def workspace(rows):
        x = tw.Tensor(F32, [2, rows, 1024])
        return tw.jit(rectified).compile(x, x, tw.Tensor(F32, [1024, 1024])).tiles.workspace_size

    assert workspace(1 << 14) == workspace(1 << 12)
    y, x, w = whole(2, 300, 270), whole(2, 300, 20), whole(20, 270)
    verified(tw.jit(rectified), y, x, w)(y, x, w)
    assert_array_equal(y, np.maximum(x @ w, 0))


@pytest.mark.parametrize("width", [32, "N"])
def test_ragged_trips_of_unknown_number_with_a_temporary(width):
    @tw.jit
    def rectified(y, x, w, lengths):
        for b in tw.loop(x.shape[0]):
            n = tw.get_tensor_data(lengths, [b])
            y[b, :n] = tw.maximum(x[b, :n] @ w, 0)

    shapes = ["B", "L", width], ["B", "L", 16], [16, width]
    program = verified(rectified, *(tw.Tensor(F32, shape) for shape in shapes), tw.Tensor(tw.int32, ["B"]))
    y, x, w = np.zeros((2, 700, 32), np.float32), whole(2, 700, 16), whole(16, 32)
    program(y, x, w, np.int32([700, 333]))
    x[1, 333:] = 0
    assert_array_equal(y, np.maximum(x @ w, 0))


@pytest.mark.parametrize("depends", [False, True])
def test_short_independent_loops_share_a_launch(depends):
    @tw.jit
    def two_loops(x, rows):
        a, b = tw.empty((3, 2, 50)), tw.empty((5, 50))
        for i in tw.loop(3, parallel=True):
            for j in tw.loop(2):
                a[i, j] = x[tw.get_tensor_data(rows, [i + j])] * 2
        for i in tw.loop(5, parallel=True):
            b[i] = (a.reshape(6, 50) if depends else x)[tw.get_tensor_data(rows, [i])] + 1
        return a, b

    x, rows = whole(6, 50), np.int32([4, 0, 5, 2, 2])
    a = x[rows[np.arange(3)[:, None] + np.arange(2)]] * 2
    program = verified(two_loops, x, rows)
    for result, expected in zip(program(x, rows), (a, (a.reshape(6, 50) if depends else x)[rows] + 1), strict=True):
        assert_array_equal(result, expected)
    assert launches_run(program, x, rows) <= 1 + depends


def test_rows_that_may_be_empty_take_one_pass_where_they_are_not():
    @tw.jit
    def peaks(x, lengths):
        out = tw.empty((3, 20))
        for b in tw.loop(3, parallel=True):
            for _ in tw.loop(2, parallel=False):
                out[b] = tw.max(x[b, :, : max(0, tw.get_tensor_data(lengths, [b]))], axis=1, initial=-9)
        return out

    x, lengths = whole(3, 20, 70), np.int32([70, 0, 3])
    program = verified(peaks, x, lengths)
    assert_array_equal(program(x, lengths), [x[b, :, :n].max(axis=1, initial=-9) for b, n in enumerate(lengths)])
    (task,) = schedule_after(program, "plan").tasks
    assert not all(plan.streams for plan in stages_in(task.body))


@pytest.mark.parametrize("is_product", [False, True])
def test_trips_marked_sequential_are_not_shared_out(is_product):
    def rows(x: tw.Tensor[F32, 96, 16, 16], parallel):
        out = tw.empty(x.shape, F32)
        for i in tw.loop(96, parallel=parallel):
            out[i] = x[i] @ x[i] + 1 if is_product else x[i] - tw.max(x[i])
        return out

    x = whole(96, 16, 16)
    ordered, free = (tw.jit(rows).compile(x, parallel) for parallel in (False, None))
    assert_array_equal(ordered(x, False), x @ x + 1 if is_product else x - x.max((1, 2), keepdims=True))
    assert "marked parallel=False" in " ".join(ordered.explain(x, False).split())
    assert {launch.blocks for launch in launches(ordered)} == {1}
    assert all(launch.blocks > 1 for launch in launches(free))


def test_an_inner_loop_on_one_core_runs_in_order_whatever_it_promises():
    def update(x, rows):
        x = x.copy()
        for b in tw.loop(x.shape[0]):
            for _ in tw.loop(2, parallel=False):
                for i in tw.loop(rows.shape[0], parallel=True):
                    row = tw.get_tensor_data(rows, [i])
                    x[b, row] = x[b, row] * 2 + 1
        return x

    expected = np.broadcast_to(np.float32([1, 127, 7, 1])[:, None], (3, 4, 64))
    assert_array_equal(tw.jit(update)(np.ones((3, 4, 64), np.float32), np.int32([1, 1, 2, 1])), expected)


def test_a_limit_that_the_loop_implies_still_sizes_its_temporaries():
    def sum_of_a_stretch(x, ends):
        start, stop, total = max(0, tw.get_tensor_data(ends, [0])), tw.get_tensor_data(ends, [1]), tw.zeros(())
        stop = min(stop, start + 20)
        for first in tw.loop(start, stop, 50):
            some = tw.empty(min(50, stop - first))
            for at in tw.loop(some.shape[0]):
                some[at] = x[first + at]
            total = total + tw.sum(some)
        return total

    x, ends = np.arange(100, dtype=np.float32), np.array([7, 90], np.int32)
    program = tw.jit(sum_of_a_stretch).compile(x, ends)
    assert program.tiles.workspace_size < 2**16
    assert program(x, ends) == x[7:27].sum()


def _triangle(a, b):
    """Each block of rows sums its products with the blocks up to itself."""
    out = tw.empty((*a.shape[:3], 32))
    for n in tw.loop(a.shape[0]):
        for top in tw.loop(0, a.shape[2], 32):
            for h in tw.loop(a.shape[1]):
                rows = a[n, h, top : top + 32]
                total = tw.zeros((rows.shape[0], 32))
                for j in tw.loop(top // 32 + 1):
                    total = total + tw.abs(tw.matmul(rows, b[j % 3], out_dtype=tw.float32))
                out[n, h, top : top + 32] = total
    return out


def test_trips_that_get_longer_are_each_dealt_once():
    b = whole(3, 32, 32, dtype=np.float16)
    program = verified(tw.jit(_triangle), tw.Tensor(F16, ["N", "H", "S", 32]), b)
    for shape in ((1, 5, 330), (3, 7, 100), (2, 6, 128), (1, 1, 5), (0, 2, 40), (2, 0, 40), (2, 2, 0)):
        a = whole(*shape, 32, dtype=np.float16, seed=1)
        terms = (np.abs(np.float32(a) @ b[j % 3]) * (np.arange(shape[2]) >= 32 * j)[:, None] for j in range(11))
        assert_array_equal(program(a, b), sum(terms))


def test_trips_that_get_longer_are_shared_evenly():
    def time_us(batch, heads, blocks):
        arguments = tw.Tensor(F16, [batch, heads, blocks * 32, 32]), tw.Tensor(F16, [3, 32, 32])
        return tw.jit(_triangle).compile(*arguments).profile(*arguments).time_us

    # In order, two waves would give the last block 72 products where the mean is 49, and take 33 us.
    assert time_us(1, 1, 48) < 28
    # And here one block would get every longest trip, unless a wave is all of one length.
    assert time_us(24, 1, 8) < 1.1 * time_us(1, 24, 8)


@pytest.mark.parametrize("target", ["910B2", "950PR"])
def test_a_row_stays_with_its_vector_core_while_the_number_of_rows_changes(target):
    def kernel(a, b, height: int):
        out, most = tw.zeros((a.shape[0], 4, 64, 32)), max(4, min(height, 64))
        for n in tw.loop(a.shape[0]):
            kept = tw.empty((64, 32))
            for j in tw.loop(4):
                rows = max(1, most - 9 * j)
                product = tw.matmul(a[n, :rows], b[j], out_dtype=tw.float32)
                if j == 0:
                    kept[:rows] = product
                else:
                    kept[:rows] = tw.maximum(kept[:rows], product)
                out[n, j, :rows] = kept[:rows]
        return out

    a, b = whole(3, 64, 32, dtype=np.float16), whole(4, 32, 32, dtype=np.float16, seed=1)
    program = verified(tw.jit(kernel, target=target), a, b, 0)
    for height in (64, 48, 37, 5):
        is_written = np.arange(64) < np.maximum(1, height - 9 * np.arange(4))[:, None]
        expected = np.maximum.accumulate(np.float32(a)[:, None] @ b, axis=1)
        assert_array_equal(program(a, b, height), expected * is_written[..., None])


def test_the_last_tiles_of_two_loops_on_the_host_can_be_costed():
    def kernel(a, b):
        length, total = a.shape[0], tw.zeros(())
        for top in tw.loop(0, length, 32):
            for left in tw.loop(0, length, min(1024, 512 + length // 1000)):
                total = total + tw.sum(tw.matmul(a[top : top + 32], b[left : left + 512].T, out_dtype=tw.float32))
        return total

    a, b = whole(40, 128, dtype=np.float16), whole(40, 128, dtype=np.float16, seed=1)
    program = tw.jit(kernel).compile(*[tw.Tensor(F16, ["S", 128])] * 2)
    assert program(a, b) == (np.float32(a) @ b.T).sum()
