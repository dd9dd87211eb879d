"""Random programs that rebind, alias and write tensors under run-time control flow give NumPy's answer, or raise."""

import copy
import linecache
import random

import numpy as np

import tilefwk as tw
from tests.frontend.harness import F32, numbers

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


def agrees(seed):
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
        program = tw.jit(space["kernel"], backend="eager").compile()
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
    assert sum(map(agrees, range(100))) > 60
