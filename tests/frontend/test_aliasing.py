"""Random programs that rebind, alias and write tensors under run-time control flow give NumPy's answer, or raise."""

import copy
import linecache
import random

import numpy as np
import pytest

import tilefwk as tw
from tests.frontend.harness import F32, Vector, check, compiled_ways, numbers

NAMES = "abc"


def tensor(rng, indices):
    row = rng.choice([*indices, "0", "-1", "k % 4"])
    return rng.choice([*NAMES, *NAMES, "y", f"x[{row}]", f"x.T[{row}]", f"{rng.choice(NAMES)}[::-1]"])


def statement(rng, indices, depth):
    name, other = rng.sample(NAMES, 2)
    fresh = f"{tensor(rng, indices)} {rng.choice('+-')} {tensor(rng, indices)} + k"
    test = rng.choice(["n > 1", "n % 2", "k < 2 or n == 3", *(f"{index} == 1" for index in indices)])
    kind = rng.randrange(12 if depth < 3 else 8)
    if kind < 8:
        return [
            [
                *[f"{name} = {fresh}"] * 2,
                f"{name} = {tensor(rng, indices)}",
                f"{name}, {other} = {other}, {name}",
                f"{name} += {tensor(rng, indices)}",
                f"{tensor(rng, indices)}[1:] = ({fresh})[:3]",
                f"k = (k * 2 + {rng.choice([*indices, 'n'])}) % 7",
                f"if {test}: {'continue' if indices else 'return a + 0, b + 1, c + 2'}",
            ][kind]
        ]
    if kind < 10:
        return [f"for i{depth} in tw.loop(n):", *block(rng, [*indices, f"i{depth}"], depth + 1)]
    return [f"if {test}:", *block(rng, indices, depth + 1), "else:", *block(rng, indices, depth + 1)]


def block(rng, indices, depth):
    return [f"    {line}" for _ in range(rng.randint(1, 3)) for line in statement(rng, indices, depth)]


def agrees(seed, backend="eager"):
    """Whether the program compiles. If it does, it must be right."""
    rng = random.Random(seed)
    lines = [
        "def kernel(x: tw.Tensor[F32, 4, 4], y: tw.Tensor[F32, 4], n: int):",
        "    a, b, c, k = x[0] * 2, y + 1, y * 3, 1",
        *block(rng, [], 0),
        *block(rng, [], 0),
        f"    return {rng.choice(NAMES)} + k, {rng.choice(NAMES)} + 0, y + 0",
    ]
    source, name, space = "\n".join(lines), f"<program {seed}>", {"tw": tw, "F32": F32}
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), space)
    try:
        program = tw.jit(space["kernel"], backend=backend).compile()
    except tw.TraceError:
        return False
    finally:
        del linecache.cache[name]
    for n in range(5):
        ours = (np.arange(16, dtype=np.float32).reshape(4, 4), numbers(4), n)
        theirs = copy.deepcopy(ours)
        expected = space["kernel"](*theirs)
        for pair in zip((*program(*ours), *ours), (*expected, *theirs), strict=True):
            np.testing.assert_array_equal(*pair, err_msg=f"n = {n} in\n{source}")
    return True


def test_random_programs():
    assert sum(map(agrees, range(150))) > 120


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
