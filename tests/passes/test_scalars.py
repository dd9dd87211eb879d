"""Scalar arithmetic leaves the loops and the device, and still gives the same numbers."""

import random
from functools import cache

import numpy as np
import pytest

import tilefwk as tw
from tests.passes.support import normal, verified, whole
from tilefwk import nn
from tilefwk.ir.tile import Assign, For, walk
from tilefwk.ir.tile.expressions import formulas_in
from tilefwk.ir.verifier import verify
from tilefwk.passes.scalars import optimise_scalars
from tilefwk.symbolic import bounds, divides_by_a_variable, symbols_in
from tilefwk.target import get_target

KERNELS = {
    "broadcast": (tw.add, tw.Tensor(tw.float32, ["A", "B", "C"]), tw.Tensor(tw.float32, ["A", 1, "C"])),
    "softmax": (lambda x: nn.softmax(x), tw.Tensor(tw.float16, ["M", "N"])),
    "attention": (lambda q: nn.attention(q, q, q), tw.Tensor(tw.float16, ["B", "H", tw.symbol("S", min=17), 64])),
    "top k": (lambda x: tw.topk(x, 50), tw.Tensor(tw.float32, ["B", tw.symbol("N", min=50, max=2000)])),
    "matmul": (lambda a, b: a @ b, tw.Tensor(tw.float16, ["B", "M", "K"]), tw.Tensor(tw.float16, ["B", "K", "N"])),
}


@cache
def compiled(name):
    function, *specs = KERNELS[name]
    return verified(tw.jit(function), *specs)


def statements_of(program):
    return [(kernel, each) for kernel in program.tiles.kernels for each in kernel.statements()]


@pytest.mark.parametrize("name", KERNELS)
def test_the_host_does_what_depends_only_on_sizes(name):
    for kernel, statement in statements_of(compiled(name)):
        if isinstance(statement, Assign) and symbols_in(statement.value) <= set(kernel.scalars):
            assert not symbols_in(statement.value) or statement.value in kernel.scalars


@pytest.mark.parametrize("name", ["broadcast", "softmax", "attention"])
def test_no_loop_divides_by_a_size(name):
    loops = [each for _, each in statements_of(compiled(name)) if isinstance(each, For)]
    if name == "attention":  # Its outer loop has one trip on each block, and starts the counters of those inside.
        loops = [loop for loop in loops if bounds(loop.index)[1] > get_target("910B2").cube_cores]
    formulas = [formula for loop in loops for each in walk(loop.body) for formula in formulas_in(each)]
    assert formulas and not any(map(divides_by_a_variable, formulas))


@pytest.mark.parametrize("name", KERNELS)
def test_no_line_of_the_source_is_long(name):
    assert max(map(len, compiled(name).source.splitlines())) <= 120


@pytest.mark.parametrize("shape", [(0, 3, 5), (3, 0, 5), (1, 1, 1), (7, 100, 1030), (130, 1, 3), (2, 19, 50_000)])
def test_an_odometer_visits_every_tile(shape):
    x, y = whole(*shape), normal(shape[0], 1, shape[2])
    np.testing.assert_array_equal(compiled("broadcast")(x, y), x + y)


def random_body(rng, visible, depth, counter):
    """Lets, carries, loops and branches that fold their values into `total`. Each `let` is used only in its block."""

    def expression(size):
        if size == 0:
            return rng.choice([*visible, *visible[-2:], str(rng.randint(1, 9))])
        a, b = expression(rng.randint(0, size - 1)), expression(rng.randint(0, size - 1))
        divisor = rng.choice(["(n + 1)", "(m + 2)", "3", f"max(1, {b})"])
        forms = [f"({a} + {b})", f"({a} - {b})", f"({a} * {b})", f"min({a}, {b})", f"({a} // {divisor})"]
        return rng.choice([*forms, f"({a} % {divisor})", f"({a} // n if n > 0 else {b})"])

    lines, visible = [], list(visible)
    for _ in range(rng.randint(2, 4)):
        name, choice = f"v{next(counter)}", rng.randrange(6 if depth else 3)
        if choice == 0:
            lines.append(f"let {name}: int = {expression(2)} % 50")
            visible.append(name)
        elif choice == 1:
            lines.append(f"let state: int = ({expression(2)} + state) % 7")
        elif choice == 2:
            lines.append(f"let total: int = (total * 31 + {expression(3)}) % 1000003")
        elif choice == 3:
            arms = [random_body(rng, visible, depth - 1, counter) for _ in range(2)]
            lines += [f"if {expression(1)} % 2 == 0 {{", *arms[0], "} else {", *arms[1], "}"]
        else:
            steps = (
                f"{rng.choice(['0', 'm', '-3'])}, {rng.choice(['n', 'm + 6', '9'])}, {rng.choice(['1', '2', 'n + 1'])}"
            )
            use = f"let total: int = (total * 31 + {name} // (m + 2) % (n + 1) + ({name} + n) % (m + 2)) % 1000003"
            inner = random_body(rng, [*visible, name], depth - 1, counter)
            lines += [f"for {name}: int in range({steps}) {{", use, *inner, "}"]
    return lines


@pytest.mark.parametrize("seed", range(25))
def test_random_arithmetic_keeps_its_value(seed):
    check_arithmetic(random_body(random.Random(seed), ["n", "m", "state"], 3, iter(range(1000))))


def test_a_variable_that_is_set_early_as_a_stride_is_not_set_again():
    loop = ["for i: int in range(0, 5, 1) {", "let total: int = total + i * n * 2", "}"]
    check_arithmetic([*loop, "let width: int[0..] = n * 2", "let total: int = total * width"])


def test_a_range_that_holds_only_in_a_branch_does_not_keep_arithmetic_on_the_cores():
    lets = ["let few: int[1..6] = n", "let share: int[0..] = 60 // few + few * m", "let total: int = total + share"]
    (kernel,) = check_arithmetic(["if n > 0 and n < 7 {", *lets, "}"]).kernels
    assert not any(divides_by_a_variable(formula) for each in kernel.statements() for formula in formulas_in(each))


def check_arithmetic(body):
    """The expected values are those of the same text, run as it is written."""
    tile, scalars = "UB(a, int32[1, 8])", "n: int[0..], m: int[0..]"
    lines = [
        *("tilefwk tiles 1", 'target "910B2"', "program p", "param n: int[0..]", "param m: int[0..]"),
        *("result y: int32[8]", "workspace 0", f"kernel k(y, {scalars}) {{", "slot a, UB, size=32, addresses=[0]"),
        *("vector {", "let total: int = 0", "let state: int = 0", *body, "let total: int = total + state"),
        *(f"fill {tile}, total", "set_flag V, MTE3, 0", "wait_flag V, MTE3, 0"),
        *(f"store GM(y, int32[1, 8], offset=0, stride=8), {tile}", "}", "}"),
        *("host {", "launch k, blocks=1, buffers=[y], scalars=[n, m]", "}"),
    ]
    written = tw.parse("\n".join(lines))
    verify(tiles := optimise_scalars(written.tiles))
    for n, m in [(0, 0), (1, 4), (7, 1), (12, 3)]:
        assert tw.Program(tiles)(n, m)[0] == written(n, m)[0]
    return tiles
