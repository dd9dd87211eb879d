"""Loops, branches and carries mean what they do in Python."""

import math
from collections import namedtuple

import numpy as np
import pytest

import tilefwk as tw
from examples.ragged_sum import ragged_sum
from tests.frontend.harness import F32, I32, Matrix, Vector, check, every_way, graph_of, nodes_of, numbers, runner
from tilefwk.ir.common import Require
from tilefwk.ir.graph import Apply, Branch, Loop, Tiling
from tilefwk.ir.graph.ops import Slice, Update
from tilefwk.symbolic import bounds, static_upper

Rows = tw.Tensor[F32, "M", 8]
ROWS = [(numbers(trips, 8),) for trips in (0, 1, 2, 5)]
COUNTS = [(numbers(6), n) for n in (-3, 0, 1, 2, 3, 7)]


@every_way
def test_ragged_sum(way):
    x, lens, out = numbers(4, 300, 64), np.array([300, 0, 129, -1], np.int32), np.full((4, 64), 7, np.float32)
    runner(ragged_sum.__wrapped__, way)(x, lens, out)
    np.testing.assert_array_equal(out, [x[0].sum(0), np.full(64, 7), x[2, :129].sum(0), np.full(64, 7)])


def test_the_graph_is_plain_enough_to_prove_independence():
    graph = graph_of(ragged_sum.__wrapped__)
    outer, inner = nodes_of(graph, Loop)
    (update,) = nodes_of(graph, Update)
    assert len(outer.carries) == len(inner.carries) == 1
    assert update.op.starts == (outer.index, 0)
    assert not nodes_of(graph, Require)
    (block,) = nodes_of(graph, Slice)
    assert block.op.starts == (outer.index, inner.index, 0)
    assert static_upper(block.op.extents[1]) == 128
    assert bounds(inner.index)[0] == 0


def running_max(x: Rows):
    m = tw.full([8], -math.inf, dtype=F32)
    for i in tw.loop(x.shape[0]):
        m = tw.maximum(m, x[i])
    return m


def swapped(x: Rows):
    a, b, c = tw.zeros([8], dtype=F32), tw.ones([8], dtype=F32), tw.ones([8], dtype=F32) * 3
    for i in tw.loop(x.shape[0]):
        a, b, c = b, c + x[i], a
    return a, b, c


def in_place(x: Rows):
    acc = tw.zeros([8], dtype=F32)
    alias = acc[2:6]
    for i in tw.loop(x.shape[0]):
        acc += x[i]
        alias *= 2
    return acc


def rebound_and_in_place(x: Rows):
    acc = tw.ones([8], dtype=F32)
    for i in tw.loop(x.shape[0]):
        acc += x[i]
        acc = acc * 2
    acc -= 1
    return acc


def scan_through_a_view(x: Rows):
    previous = tw.zeros([8], dtype=F32)
    for i in tw.loop(x.shape[0]):
        x[i] = previous + x[i]
        previous = x[i]
    return previous


State = namedtuple("State", "total count")


def step(state, row):
    return State(state.total + row, state.count + 1)


def carried_tuple(x: Rows):
    state = State(tw.zeros([8], dtype=F32), 0)
    for i in tw.loop(x.shape[0]):
        state = step(state, x[i])
    return state.total * state.count


def carried_scalars(x: Rows):
    count, weight, seen = 0, 1.0, False
    total = tw.zeros([8], dtype=F32)
    for i in tw.loop(x.shape[0]):
        if i % 2 == 0 and not seen:
            count += i + 2
        seen = seen or i == 3
        weight *= 0.5
        total = total + x[i] * weight
    return total + count, count, seen


def name_reused(x: Rows):
    t = x * 2
    out = t + 1
    for i in tw.loop(x.shape[0]):
        t = x[i, :4]
        out[i, 4:] = t
    return out


def skipped(x: Rows):
    for i in tw.loop(x.shape[0]):
        if i == 1:
            continue
        if i > 2:
            x[i] = 0
            continue
        x[i] += 1


def over_range(x: Rows):
    for i in reversed(range(1, len(x))):
        for half in range(2):
            x[i - 1, half * 4 : half * 4 + 4] += x[i, :4]


def float_total(x: Rows):
    total = 0.0
    for i in tw.loop(x.shape[0]):
        total += tw.sum(x[i])
    return x * total


def slot_assigned(x: Rows):
    acc = tw.zeros([8], dtype=F32)
    for i in tw.loop(x.shape[0]):
        acc.assign(acc + x[i])
    return acc


def items_set(x: Rows):
    halves, counts = [tw.zeros([4], dtype=F32) for _ in range(2)], {"odd": 0}
    for i in tw.loop(x.shape[0]):
        for half in range(2):
            halves[half] = halves[half] + x[i, half::2]
        if i % 2:
            counts["odd"] = counts["odd"] + 1
    return halves[0] - halves[1] + counts["odd"]


def closure_reads_a_carry(x: Rows):
    acc = tw.ones([8], dtype=F32)

    def doubled():
        return acc * 2

    for i in tw.loop(x.shape[0]):
        acc = doubled() + x[i]
    return acc


def triangle(x: Rows):
    for i in tw.loop(x.shape[0]):
        for j in tw.loop(i):
            x[i] += x[j]
    else:
        x *= 2


@every_way
@pytest.mark.parametrize(
    "function",
    [
        *(running_max, swapped, in_place, rebound_and_in_place, scan_through_a_view, carried_tuple, carried_scalars),
        items_set,
        *(name_reused, skipped, over_range, float_total, slot_assigned, closure_reads_a_carry, triangle),
    ],
)
def test_loops(function, way):
    check(function, way, *ROWS)


def three_ways(x: Vector, n: int):
    if n < 0:
        y = -x
    elif n == 0 or n == 3:
        y = x * 0
    else:
        y = x + n
    return y


def early_return(x: Vector, n: int):
    if n == 0:
        return x + 1
    y = x * 2
    if n < 2:
        y += 5
    else:
        return y * y
    return y


def nested_return(x: Vector, n: int):
    if n > 0:
        x += 1
        if n > 2:
            return x + 7
    return x * 2


def rebound_or_written(x: Vector, n: int):
    y = x * 1
    if n > 1:
        for _ in tw.loop(n):
            y = y + x
    else:
        y += 1
    return y


def clamp(n, low, high):
    if n < low:
        return low
    if n > high:
        return high
    return n


def through_a_helper(x: Vector, n: int):
    return x[: clamp(n, 1, 4)] * clamp(n, 0, 2)


def short_circuit(x: Vector, n: int):
    return x * (n != 0 and 12 // n > 4) + (n or 5) + (n and 2)


def chained(x: Vector, n: int):
    return x + x[n] if 0 <= n < x.shape[0] else x


def membership(x: Vector, n: int):
    return x * (n in (1, 3)) + (n not in {0, 7}) + (n in range(1, 8, 2)) + all([n > 0, n < 3]) + any([n < 0, n > 5])


def shapes_differ(x: Vector, n: int):
    return x[:2] if n > 1 else x[1:]


def written_on_one_side(x: Vector, n: int):
    if not n > 1:
        x[::2] = n


def returns_nothing_early(x: Vector, n: int):
    if n <= 0:
        return
    x[:n] = max(n, 2, -n)


def returns_from_a_python_loop(x: Vector, n: int):
    for k in range(3):
        if n == k:
            return x * k
    return x - 1


def numpy_spelling(x: Vector, n: int):
    if (m := n + 1) > 2 and m < 8:
        x = x / np.sqrt(x.shape[0])
    return np.exp(x) * np.float32(n) + np.sum(x) + np.minimum(n, 2)


def float_arithmetic(x: Vector, n: int):
    scale = 2.0 if n > 1 else x.shape[0] ** -0.5
    return x * scale + n / 4 + math.sqrt(abs(n)) + math.ceil(n / 2) + int(n / 2) + float(n) + min(n, 1.5)


@every_way
@pytest.mark.parametrize(
    "function",
    [
        *(three_ways, early_return, through_a_helper, short_circuit, chained, membership, shapes_differ),
        *(numpy_spelling, nested_return, rebound_or_written),
        *(written_on_one_side, returns_nothing_early, returns_from_a_python_loop, float_arithmetic),
    ],
)
def test_branches(function, way):
    check(function, way, *COUNTS)


@every_way
def test_a_branch_on_data(way):
    def kernel(x: Vector, scale: float):
        if tw.sum(x) > 0 and scale > 1:
            x *= scale

    check(kernel, way, *[(x, scale) for x in (abs(numbers(5)), -abs(numbers(5))) for scale in (0.5, 2.0)])


@every_way
def test_invert_negates_a_condition(way):
    def kernel(x: Vector, n: int):
        return x + 1 if ~(n > 0) | (n == 5) else x

    run, x = runner(kernel, way), numbers(3)
    assert [bool((run(x, n) == x + 1).all()) for n in (0, 1, 5)] == [True, False, True]


@every_way
@pytest.mark.parametrize("unroll", [1, 2])
def test_first_and_last_trips_for_any_step(way, unroll):
    def kernel(marks: tw.Tensor[I32, 12], start: int, stop: int, step: int):
        for i in tw.loop(start, stop, step, unroll=unroll):
            tw.set_tensor_data(1 + 2 * tw.is_loop_begin(i) + 4 * tw.is_loop_end(i), [i], marks)

    run = runner(kernel, way)
    for bounds_ in [(0, 12, 4), (4, 0, -1), (11, 0, -5), (3, 3, 1), (5, 2, 1), (2, 3, 9)]:
        marks, expected, trips = np.zeros(12, np.int32), np.zeros(12, np.int32), list(range(*bounds_))
        run(marks, *bounds_)
        expected[trips] += 1
        expected[trips[:1]] += 2
        expected[trips[-1:]] += 4
        np.testing.assert_array_equal(marks, expected)
    with pytest.raises(tw.ShapeError, match="step cannot be 0"):
        run(marks, 0, 4, 0)


@every_way
def test_python_division(way):
    def kernel(out: tw.Tensor[I32, 3], a: int, b: int):
        for place, value in enumerate([a // b, a % b, tw.ceil_div(a, b)]):
            tw.set_tensor_data(value, [place], out)

    run, out = runner(kernel, way), np.zeros(3, np.int32)
    run(out, -7, 3)
    assert out.tolist() == [-3, 2, -2]
    run(out, 7, -3)
    assert out.tolist() == [-3, -2, -2]
    with pytest.raises((tw.ShapeError, ZeroDivisionError), match="by zero"):
        run(out, 7, 0)


@every_way
def test_scalar_reads_see_earlier_writes(way):
    def kernel(t: tw.Tensor[I32, "N"]):
        for i in tw.loop(1, t.shape[0]):
            tw.set_tensor_data(tw.get_tensor_data(t, [i - 1]) + tw.get_tensor_data(t, [i]), [i], t)

    t = numbers(9, dtype=np.int32)
    expected = np.cumsum(t)
    runner(kernel, way)(t)
    np.testing.assert_array_equal(t, expected)


@every_way
def test_groups_of_run_time_size(way):
    def kernel(x: Rows, sizes: tw.Tensor[I32, "G"]):
        offset = 0
        for g in tw.loop(sizes.shape[0]):
            n = tw.get_tensor_data(sizes, [g])
            x[offset : offset + n] *= g
            offset += n

    check(kernel, way, (numbers(9, 8), np.array([2, 0, 4, 3], np.int32)))


@every_way
def test_asserts_and_raises_become_guards(way):
    def kernel(x: Vector, n: int):
        assert n % 2 == 0
        if n > x.shape[0]:
            raise tw.BoundsError(f"{n:d} is too large for {list(x.shape)}")
        if n >= 0:
            y = x[:n]
        else:
            raise ValueError("n is negative")
        return y

    run = runner(kernel, way)
    np.testing.assert_array_equal(run(numbers(5), 2), numbers(5)[:2])
    with pytest.raises((AssertionError, tw.ShapeError)):
        run(numbers(5), 3)
    with pytest.raises(tw.BoundsError, match=r"6 is too large for \[5\]"):
        run(numbers(5), 6)
    with pytest.raises(ValueError, match="negative"):
        run(numbers(5), -2)


@every_way
def test_print_tensor(way, capsys):
    def kernel(x: tw.Tensor[F32, "M", 2]):
        for i in tw.loop(x.shape[0]):
            tw.print_tensor("row", x[i] + 1)

    runner(kernel, way)(np.array([[0, 1], [2, 3]], np.float32))
    assert capsys.readouterr().out == "row: [1. 2.]\nrow: [3. 4.]\n"


def test_tiling_reaches_the_ops_inside():
    def kernel(x: Matrix):
        with tw.tiling(vec=(4, 64)), tw.tiling(buffers=1):
            y = x + x
        return y * x

    assert [node.tiling for node in nodes_of(graph_of(kernel), Apply)] == [Tiling((4, 64), None, 1), Tiling()]
    with pytest.raises(tw.ShapeError, match="rows, cols"), tw.tiling(vec=(4,)):
        pass


def test_an_index_guard_moves_before_the_loop():
    def kernel(x: Rows, out: tw.Tensor[F32, "K", 8]):
        for b in tw.loop(x.shape[0]):
            out[b // 2][2:6] = x[b, :4]

    graph = graph_of(kernel)
    (loop,), (update,) = nodes_of(graph, Loop), nodes_of(graph, Update)
    assert [type(node) for node in graph.body.nodes] == [Require, Loop]
    assert (update.op.starts, update.inputs[0]) == ((loop.index // 2, 2), loop.carries[0])
    run = runner(kernel, "graph")
    run(numbers(0, 8), numbers(0, 8))
    run(numbers(6, 8), numbers(3, 8))
    with pytest.raises(tw.BoundsError, match="index 3 is out of range for an axis of size 3"):
        run(numbers(7, 8), numbers(3, 8))


def test_a_body_is_traced_once_however_deep(capsys):
    def nest(x, n, depth):
        if depth == 0:
            print("traced")
            return x + 1
        for i in tw.loop(n):
            if i % 3 != depth:
                x = nest(x, n, depth - 1)
        return x

    def kernel(x: Vector, n: int):
        return nest(x, n, 20)

    assert len(nodes_of(graph_of(kernel), Loop)) == 20
    assert capsys.readouterr().out == "traced\n"


def test_scalars_through_many_branches_stay_small():
    def kernel(x: Vector, n: int):
        for k in range(60):
            n = n // 2 if n % 2 == 0 else 3 * n + k % 2
        return x + n

    graph = graph_of(kernel)
    assert len(nodes_of(graph, Branch)) <= 60
    assert len(str(graph)) < 40_000
    check(kernel, "graph", (numbers(3), 27))


class Scaler:
    def __init__(self):
        self.__factor = 3

    def __call__(self, x, n):
        return x * self.__factor if n > 0 else x


class Shifted(Scaler):
    def __call__(self, x, n):
        if n > 2:
            x = x + 1
        return super().__call__(x, n)


def test_methods_lambdas_and_callable_objects():
    pick, other = (lambda n: 1 if n > 1 else 2), (lambda n: 5 if n > 1 else 6)

    def kernel(x: Vector, n: int):
        return Shifted()(x, n) + pick(n) * other(n)

    check(kernel, "graph", *COUNTS)


def test_every_node_has_a_line():
    def kernel(x: Matrix):
        return tw.max(x, axis=-1), x.T

    assert {node.location.text[:6] for node in graph_of(kernel).body.nodes} == {"return"}
