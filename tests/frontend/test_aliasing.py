"""Tensors that are rebound, aliased and written under run-time control give NumPy's answer."""

import pytest

import tilefwk as tw
from tests.frontend.harness import F32, Matrix, Vector, check, compiled_ways, numbers


def swapped_then_written(x: Vector, y: Vector, n: int):
    a, b = x * 1, y * 1
    for _ in tw.loop(n):
        a, b = b, a
    a += 1
    b[1:] = 7
    return a, b


def shifted_then_written(x: Vector, y: Vector, n: int):
    previous, current = x * 1, y * 1
    for _ in tw.loop(n):
        previous, current = current, current + previous
    current -= previous
    return previous, current


def swapped_by_a_branch_in_a_loop(x: Vector, y: Vector, n: int):
    a, b = x * 1, y * 1
    for i in tw.loop(n):
        if i % 3:
            a, b = b, a
        a += b
    return a, b


def arguments_take_turns(source: Vector, target: Vector, n: int):
    for _ in tw.loop(n):
        target[1:-1] = source[:-2] + source[2:]
        source, target = target, source
    source *= 2


def three_buffers_take_turns(x: Vector, y: Vector, n: int):
    older, old, new = x, y, x * 0
    for _ in tw.loop(n):
        new[...] = older + 2 * old
        older, old, new = old, new, older
    return old


def either_argument(x: Vector, y: Vector, n: int):
    target = x if n % 2 else y
    target[2:] += 5
    return x - y


def the_argument_if_there_are_no_trips(x: Vector, y: Vector, n: int):
    for _ in tw.loop(n):
        x = x + y
    x += 1
    return x


def take_turns_in_each_row(x: Vector, y: Vector, n: int):
    out = tw.zeros([3, x.shape[0]])
    for row in tw.loop(3):
        first, second = x * 3, y * 1
        source, target = first, second
        for _ in tw.loop(n):
            target[1:] = source[:-1] * 2
            source, target = target, source
        out[row] = first - second
    return out


@compiled_ways
@pytest.mark.parametrize(
    "function",
    [
        swapped_then_written,
        shifted_then_written,
        swapped_by_a_branch_in_a_loop,
        arguments_take_turns,
        three_buffers_take_turns,
        either_argument,
        the_argument_if_there_are_no_trips,
        take_turns_in_each_row,
    ],
)
def test_a_write_to_a_tensor_that_only_the_run_can_name(function, way):
    check(function, way, *((numbers(9), numbers(9)[::-1] + 1, n) for n in range(-1, 5)))


def write_to_either(x: tw.Tensor[F32, 4, 8], n: int):
    target = x[0] if n else x[1]
    target[...] = 0


def stale_but_only_passed_on(x: Vector, n: int):
    a, b, c = x * 1, x * 2, x * 3
    for _ in tw.loop(n):
        c += c
        a, b = b, c
    return a


def one_tensor_from_the_third_trip(x: Vector, n: int):
    a, b, c, d, total = (x * k for k in range(5))
    for _ in tw.loop(n):
        a += 1
        total = total + c
        a, c = b, d
        b = d = x * 7
    return total


def carry_becomes_an_argument(x: Vector, n: int):
    target = x * 1
    for _ in tw.loop(n):
        target[...] = 0
        target = x


def view_written_behind_a_carry(x: tw.Tensor[F32, 4, 8], n: int):
    previous = x[0] * 0
    for i in tw.loop(n % 4):
        x[i] = 1
        x[3] = previous
        previous = x[i + 1]


def chosen_and_carried_unchanged(x: Matrix, n: int):
    row, total = x[0] if n % 2 else x[-1][::-1], x[1] * 1
    for _ in tw.loop(n):
        row, total = row, total + row
        row += 1
    return total


def turned_over_and_over(x: tw.Tensor[F32, 4, 4], n: int):
    side = x
    for i in tw.loop(n):
        side[0] += i + 1
        side = side[::-1].T


def first_large_row(x, n):
    for i in tw.loop(len(x)):
        if x[i, 0] > n:
            return x[i]
    return x[0] * 1


def written_through_a_search(x: Matrix, n: int):
    first_large_row(x, n)[1:] = 0


@compiled_ways
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (write_to_either, (4, 8)),
        (stale_but_only_passed_on, (5,)),
        (one_tensor_from_the_third_trip, (5,)),
        (carry_becomes_an_argument, (5,)),
        (view_written_behind_a_carry, (4, 8)),
        (chosen_and_carried_unchanged, (3, 5)),
        (turned_over_and_over, (4, 4)),
        (written_through_a_search, (6, 3)),
    ],
)
def test_views_and_old_names_see_the_write(function, shape, way):
    check(function, way, *((numbers(*shape), n) for n in range(6)))
