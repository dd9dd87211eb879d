"""`break`, `while`, `return` and the rest of Python's statements mean what they do in Python."""

import contextlib
import copy
import dataclasses
import functools
import itertools

import numpy as np
import pytest

import tilefwk as tw
from tests.frontend.harness import (
    F32,
    I32,
    Vector,
    assert_same,
    check,
    compiled_ways,
    graph_of,
    numbers,
    refused,
    runner,
)
from tests.passes.support import verified
from tests.vendor.support import sim_and_emulator

COUNTS = [(numbers(6), n) for n in (-1, 0, 1, 2, 3, 7)]


def search(x: Vector, n: int):
    for i in tw.loop(len(x)):
        if x[i] > n:
            break
        x[i] = 0
    else:
        x += 100
    return x * i


def break_from_a_python_loop(x: Vector, n: int):
    for k, scale in enumerate([2, 3, 5]):
        if n <= k:
            break
        x = x * scale
    return x + k


def only_the_inner_loop(x: Vector, n: int):
    for i in tw.loop(n):
        for j in tw.loop(len(x)):
            if j > i:
                break
            if j == 1:
                continue
            x[j] += i
        else:
            break


def stops_short_of_a_bad_index(x: Vector, n: int):
    for i in tw.loop(100):
        x[i] = 0
        if i == n % 6:
            break


def never_reaches_a_bad_index(x: Vector, n: int):
    k = n
    while 0 < k < 6:
        x[n] += 1
        k -= 1


def collatz(x: Vector, n: int):
    steps = 0
    while n > 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return x + steps


def until_small(x: Vector, n: int):
    while True:
        x = x / 2
        if (peak := np.max(abs(x))) < 1:
            break
        n -= 1
        if n == 0:
            return x * 0
    return x * peak


def while_with_else(x: Vector, n: int):
    i = 0
    while (left := n - i) > 0:
        i += 1
        if i == 2:
            continue
        if i == 5:
            break
        x += left
    else:
        x *= 2
    return x + i


def return_from_a_nest(x: Vector, n: int):
    for i in tw.loop(n):
        for j in range(2):
            if x[i % 6] * (j + 1) > 6:
                return x * i, {"found": True}
        x[i % 6] += 1
    return x, {"found": False}


def return_nothing_from_a_loop(x: Vector, n: int):
    for i in tw.loop(len(x)):
        if i == n:
            return
        x[i] = 0
    x += 1


def partly_returning(x: Vector, n: int):
    if n > 0:
        for k in range(2):
            if n == k + 1:
                return x[: k + 1]
            y = x + k
        x = y
    return x * 2


def many_partial_exits(x: Vector, n: int):
    for i in tw.loop(n):
        if i > 0 and x[0] > 0:
            x[0] -= 1
            if i == 1:
                continue
        with tw.tiling(buffers=1):
            x += 1
            if i == 4:
                break
        x[1] *= 2


def finally_on_every_path(x: Vector, n: int):
    try:
        if n > 1:
            return x * 5
    except KeyError:
        x[2] = -1
    else:
        x[1] = 50
    finally:
        x[0] = 100
    return x * 3


@contextlib.contextmanager
def shifted(x, n):
    x += max(n, 1)
    yield
    x -= 1


def exit_on_every_path(x: Vector, n: int):
    with shifted(x, n):
        if n > 1:
            return x * 5
        y = x * 2
    return y


def matched(x: Vector, n: int):
    match (n > 0, n % 3):
        case (True, 0 | 1):
            x = x * 2
        case (True, rest):
            x = x * 3 + rest
        case (False, _) if n < 0:
            return -x
    return x


def matched_simply(x: Vector, n: int):
    match n > 1, n:
        case True, int():
            x = x + 1
        case other if other[1] == 0:
            x = x + 2
    return x


def identity_and_types(x: Vector, n: int):
    big = n > 1
    return (
        x * (big is True) + (big is not False) + (n is None) + (n is True) + (type(n) is int) + isinstance(n / 2, float)
    )


@dataclasses.dataclass
class Window:
    size: int

    def __post_init__(self):
        self.size = max(self.size, 2) if isinstance(self.size, int) else 1

    @property
    def half(self):
        return self.size // 2 if self.size > 2 else 0

    def __getitem__(self, k):
        return min(k, self.size)

    def __iter__(self):
        for k in range(2):
            size = self.size
            if size > 3:
                size = 3
            yield size + k


def at_least_one(k):
    return k if k > 0 else 1


def implicit_calls(x: Vector, n: int):
    window = Window(n)
    total = functools.reduce(lambda a, b: max(a, b), map(at_least_one, [n, n - 2]))
    return x * window.size + window.half + window[3] + sum(window) + total


def temporary_in_a_loop(x: Vector, n: int):
    for i in range(n):
        if i % 2 == 0:
            t = x * 2
            x[...] = t + 1


def counter_in_a_list(x: Vector, n: int):
    state = [0, x * 1]
    for _ in range(n):
        state[0] += 1
        state[1] += state[0]
    return state[1] * state[0]


def list_changed_before_a_return(x: Vector, n: int):
    state = [1]
    if n > 1:
        state[0] += 1
        return x * state[0], state
    state[0] += 5
    return x, state


@functools.singledispatch
def weight_of(value):
    return 1


weight_of.register(int, lambda value: 2)


def types_as_libraries_see_them(x: Vector, n: int):
    return x * weight_of(n) + weight_of(n / 2) + np.isscalar(n) + list(map(type, copy.deepcopy([n]))).count(int)


def lists_of_their_own(x: Vector, n: int):
    parts = [x]
    if n > 1:
        parts = [x * 2]
    parts.append(x)
    return parts[0] + parts[1]


@compiled_ways
@pytest.mark.parametrize(
    "function",
    [
        *(search, break_from_a_python_loop, only_the_inner_loop, collatz, until_small, while_with_else),
        *(return_from_a_nest, return_nothing_from_a_loop, many_partial_exits, finally_on_every_path),
        *(stops_short_of_a_bad_index, never_reaches_a_bad_index),
    ],
)
def test_jumps(function, way):
    check(function, way, *COUNTS)


@pytest.mark.parametrize(
    "function",
    [
        *(partly_returning, exit_on_every_path, matched, matched_simply, identity_and_types, implicit_calls),
        *(temporary_in_a_loop, counter_in_a_list, lists_of_their_own, list_changed_before_a_return),
        types_as_libraries_see_them,
    ],
)
def test_statements(function):
    check(function, "graph", *COUNTS)


def finally_replaces_a_jump(x: Vector, n: int):
    for i in range(n):
        try:
            if i == 1:
                return x * 7
            if i != 4:
                continue
        finally:
            x += 1
            if n > 2 and i == 1:
                continue  # noqa: B012
            if i == 3:
                break  # noqa: B012
    return x


def finally_replaces_an_exception(x: Vector, n: int):
    def scale(is_forgiving):
        try:
            raise KeyError
        finally:
            if is_forgiving:
                return 3  # noqa: B012

    try:
        return x * scale(False)
    except KeyError:
        return x * scale(True) * n


def exit_cancels_a_return(x: Vector, n: int):
    with contextlib.suppress(KeyError), contextlib.ExitStack() as stack:
        stack.callback({}.pop, "missing")
        return x
    return x * n


def passes_its_locals(x: Vector, n: int):
    def total(a, b):
        return sum(locals().values())

    return total(x, n)


@pytest.mark.parametrize(
    "function", [finally_replaces_a_jump, finally_replaces_an_exception, exit_cancels_a_return, passes_its_locals]
)
def test_the_rewrite_does_not_show(function):
    check(function, "graph", *COUNTS)


def test_an_endless_iterator_that_only_the_run_can_leave_is_refused():
    def kernel(n: int):
        for i in itertools.count():
            if n == i:
                break
        return i

    refused(kernel, tw.TraceError, "write a while loop", "itertools.count()")


def test_functions_get_their_own_code_back():
    codes = [Window.__post_init__.__code__, at_least_one.__code__]
    graph_of(implicit_calls)
    assert codes == [Window.__post_init__.__code__, at_least_one.__code__]


def test_what_a_loop_first_sets_needs_a_trip_only_if_it_is_used():
    with pytest.raises(tw.ShapeError, match="i is first set in a loop that makes no trips"):
        runner(search, "graph")(numbers(0), 1)


def test_text_of_a_run_time_number_can_be_shown(capsys):
    def kernel(x: Vector, n: int):
        message = f"{n:>3} of {x.shape}, " + str(n / 2)
        print(message.strip())
        return x * n

    graph_of(kernel)
    assert capsys.readouterr().out == "n of (N,), a float\n"


def ragged_power(x: tw.Tensor[F32, "B", 16, 16], w: tw.Tensor[F32, 16, 16], lens: tw.Tensor[I32, "B", 4]):
    for b in tw.loop(x.shape[0]):
        j = 0
        while lens[b, j] > 0:
            x[b] = np.minimum(x[b] @ w, 3)
            j += 1


@sim_and_emulator
def test_cube_and_vector_cores_leave_a_loop_together(backend):
    program = verified(tw.jit(ragged_power)).with_options(backend=backend)
    assert [kernel.cube is not None for kernel in program.tiles.kernels] == [True]
    x, w, lens = numbers(3, 16, 16), numbers(16, 16) % 2, np.array([[1, 1, 0, 1], [0] * 4, [1, 1, 1, 0]], np.int32)
    expected = x.copy()
    ragged_power(expected, w, lens)
    for each in (program, tw.parse(str(program.graph)), tw.parse(str(program.tiles))):
        each(ours := x.copy(), w, lens)
        assert_same(ours, expected)
    with pytest.raises(tw.BoundsError, match="index 4"):
        program(x, w, np.ones((3, 4), np.int32))


def test_a_profile_times_the_trips_that_are_made():
    program, x, w = tw.jit(ragged_power).compile(), numbers(3, 16, 16), numbers(16, 16)
    times = [program.profile(x, w, np.int32([np.arange(4) < trips] * 3)).time_us for trips in range(4)]
    assert times == sorted(set(times))
