"""When a kernel is compiled, and what a Program is."""

from __future__ import annotations

import copy
import dataclasses
import functools
import importlib.util
import math
import pickle
import re
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import numpy as np
import pytest

import tilefwk as tw
from tests.frontend.harness import F32, Vector, check, every_way, graph_of, numbers, runner

M = tw.symbol("M", min=1)


def add(x: Vector, y: Vector):
    return x + y


def test_one_compile_serves_every_size():
    kernel = tw.jit(add)
    for size in (64, 0, 1, 1001):
        np.testing.assert_array_equal(kernel(numbers(size), y=numbers(size)), numbers(size) * 2)
    assert kernel.compile() is kernel.compile(numbers(3), numbers(3))
    assert (kernel.compile_count, kernel.__name__) == (1, "add")


def test_forms_of_annotation():
    rows = tw.symbol("rows", max=9)

    def kernel(
        a: tw.Tensor[F32, rows, "K"],
        b: Annotated[tw.Tensor, tw.Tensor[F32, "rows", -1]],
        c: Annotated[tw.Tensor, np.float32, 2 * rows + 1],
        block: int,
        K: int,
        d: tw.Tensor[F32, 3] | None = None,
        e: Unimported = 1,
    ):
        return a

    signature = tw.jit(kernel, backend="eager").compile().signature
    assert [str(buffer.type.shape) for buffer in signature.arguments] == ["(rows, K)", "(rows, b_1)", "(rows * 2 + 1,)"]
    assert [scalar.name for scalar in signature.scalars] == ["rows", "b_1", "block_", "K"]


def test_round_brackets_annotate_as_square_ones_do():
    @tw.jit
    def double(x: tw.Tensor(tw.float32, ["N"])):
        return x * 2

    assert [double(np.ones(n, np.float32)).sum() for n in (3, 4)] == [6, 8]
    assert double.compile_count == 1


@every_way
def test_a_symbol_stands_for_its_size_in_the_body(way):
    def kernel(x: tw.Tensor[F32, "M"]):
        out = tw.Tensor(F32, ["M", 2])
        for i in tw.loop(M):
            out[i] = x[i] / M + M**-1.0
        return out[: M - 1]

    np.testing.assert_allclose(runner(kernel, way)(numbers(4)), np.stack([numbers(4)[:3] + 1] * 2, 1) / 4, rtol=1e-6)


@every_way
def test_a_nested_kernel_solves_its_sizes_in_any_order(way):
    a, b, c, d = map(tw.symbol, "abcd")

    @tw.jit
    def inner(w: tw.Tensor[F32, c + d], x: tw.Tensor[F32, b + c], y: tw.Tensor[F32, a + b], z: tw.Tensor[F32, a]):
        return w + d

    def outer(x: tw.Tensor[F32, 7]):
        return inner(x, x[:5], x[:3], x[:1])

    np.testing.assert_array_equal(runner(outer, way)(numbers(7)), numbers(7) + 4)


@dataclasses.dataclass
class Scaling:
    name: str
    factor: dataclasses.InitVar[int]

    def __post_init__(self, factor):
        self.factor, self.itself = factor, self

    @functools.cached_property
    def doubled(self):
        return 2 * self.factor


def tagged(kind, contents, tag):
    value = type("Tagged", (kind,), {})(contents)
    twin = type(value)(contents)
    value.tag, twin.tag = tag, tag + 1
    return value, twin


@pytest.mark.parametrize(
    ("read", "constants"),
    [
        (lambda span: span.stop, (range(0, 10, 4), range(0, 12, 4))),
        (lambda table: next(iter(table)), ({2: None}, {2.0: None})),
        (lambda scaling: scaling.doubled, (Scaling("a", 2), Scaling("a", 3))),
        (lambda number: number.tag, tagged(int, 1, tag=2)),
        (lambda pair: pair.tag, tagged(tuple, (1, 2), tag=2)),
    ],
)
def test_constants_that_are_equal_but_not_the_same_get_a_program_each(read, constants):
    kernel, x = tw.jit(lambda x, constant: x * read(constant), backend="eager"), np.ones(1, np.int32)
    for constant in constants * 2:
        result = kernel.compile(x, constant)(x, constant)
        assert (result[0], result.dtype.kind) == (read(constant), np.asarray(read(constant)).dtype.kind)
    assert kernel.compile_count == 2


@tw.jit
def decorated(x: Vector, scale: float):
    return x[: math.ceil(len(x) * scale)] + np.float32(1)


def test_kernels_and_programs_pickle():
    x, program = numbers(50), decorated.compile()
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert copy.deepcopy([decorated]) == [decorated]
    for original in (decorated.with_options(backend="eager"), program, tw.parse(str(program.tiles))):
        twin = pickle.loads(pickle.dumps(original))
        assert twin.options == original.options
        np.testing.assert_array_equal(twin(x, 0.3), x[:15] + 1)
    assert pickle.loads(pickle.dumps(program)).graph == program.graph
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(tw.jit(add)))(x, x), x * 2)


NEWER = """
import tilefwk as tw

type Row = tw.Tensor[tw.float32, "N"]
type Count[T] = int

class Twice[T]:
    def __call__[U](self, x: U, n: T) -> U:
        type Local = list[U]
        return x * 2 if n else x

def clipped[T](x: T, n) -> T:
    kept: list[T] = [x[:n] if n > 0 and T else x]
    return kept[0]

def kernel[T](x: Row, n: Count[T]):
    return clipped(Twice[int]()(x, n), n)
"""


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is Python 3.12's")
def test_generics_and_type_aliases(tmp_path):
    (tmp_path / "newer.py").write_text(NEWER)
    spec = importlib.util.spec_from_file_location("newer", tmp_path / "newer.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    kernel = tw.jit(module.kernel)
    for size, n in [(4, 0), (5, 2)]:
        np.testing.assert_array_equal(kernel(numbers(size), n), module.kernel(numbers(size), n))
    assert kernel.compile_count == 1


@dataclasses.dataclass
class Config:
    scale: float


def test_constants_specialise_and_annotated_scalars_do_not():
    @tw.jit(backend="eager")
    def kernel(x: Vector, n: int, scale: float, config, sign=0.0):
        return x * n * scale * config.scale * np.copysign(1, sign)

    x = np.ones(1, np.float32)
    calls = [(2, 0.5, Config(3)), (4, 2, Config(3)), (4, 2, Config(5)), (4, 2, Config(5), -0.0)]
    assert [kernel.compile(x, *call)(x, *call).item() for call in calls] == [3, 24, 40, -40]
    assert kernel.compile_count == 3
    program = kernel.compile(config=Config(3))
    assert program(x, 1, 1.0) == 3
    with pytest.raises(tw.DTypeError, match="only the constants"):
        program(x, 1, 1.0, Config(4))


def test_the_eighth_recompile_names_the_axis():
    kernel = tw.jit(lambda x: x + 1, backend="eager")
    with warnings.catch_warnings(action="error"):
        for rows in range(8):
            kernel.compile(numbers(2, rows))
    with pytest.warns(UserWarning, match="make axis 1 of x symbolic") as caught:
        kernel.compile(numbers(2, 8))
    assert caught[0].filename == __file__


def test_a_spec_may_be_symbolic():
    program = tw.jit(lambda x, k: x * k).compile(tw.Tensor(F32, [-1, 3]), 2)
    for rows in (0, 5):
        np.testing.assert_array_equal(program(numbers(rows, 3)), numbers(rows, 3) * 2)


@every_way
def test_nested_arguments_and_results(way):
    def kernel(pair, *rest, named):
        return {"sum": pair[0] + pair[1] + rest[0], "more": [named["w"] * 2, None, (3, pair[0].shape[0])]}

    x = numbers(3)
    result = runner(kernel, way)([x, x], x, named={"w": x})
    np.testing.assert_array_equal([result["sum"], result["more"][0]], [x * 3, x * 2])
    assert result["more"][1:] == [None, (3, 3)]


@every_way
def test_a_kernel_inside_a_kernel(way):
    @tw.jit
    def mean_into(x: tw.Tensor[F32, M], scale: float, out: tw.Tensor[F32, 1]):
        out.assign(tw.sum(x) / M * scale)

    def kernel(x: tw.Tensor[F32, M, "N"], out: tw.Tensor[F32, M]):
        for i in tw.loop(M):
            mean_into(x[i], M, out[i : i + 1])

    x, out = numbers(3, 5), numbers(3)
    runner(kernel, way)(x, out)
    np.testing.assert_allclose(out, x.mean(1) * 3, rtol=1e-6)
    assert mean_into.compile_count == 0
    with pytest.raises(tw.ShapeError, match="M is 0, but must be at least 1"):
        runner(kernel, way)(numbers(3, 0), out)


def test_methods_partials_and_decorated_functions():
    def doubled(function):
        @functools.wraps(function)
        def wrapper(*args):
            return function(*args) * 2

        return wrapper

    class Layer:
        bias = 1

        @tw.jit(backend="eager")
        def forward(self, x: Vector):
            return x + self.bias

    @doubled
    def clipped(x: Vector, n: int):
        return x[:n] if n > 0 else x

    np.testing.assert_array_equal(Layer().forward(numbers(3)), numbers(3) + 1)
    check(clipped, "graph", (numbers(4), 2), (numbers(4), 0))
    check(functools.partial(lambda k, x: x * k, 3), "graph", (numbers(4),))


def test_both_texts_parse_back():
    program, x = tw.jit(add).compile(), numbers(70)
    for text in (str(program.graph), str(program.tiles)):
        np.testing.assert_array_equal(tw.parse(text)(x, y=x), x * 2)
    assert "TADD" in program.source
    with pytest.raises(tw.UnsupportedError, match="no graph"):
        tw.parse(str(program.tiles), backend="eager")(x, x)
    with pytest.raises(tw.UnsupportedError, match="share memory"):
        tw.parse(str(graph_of(lambda a, b: a.assign(b + 1), x, x)))(x, x)


def test_options():
    kernel = tw.jit(add).with_options(target="910B4", check=False)
    assert kernel.compile().tiles.target.name == "910B4"
    with pytest.raises(tw.BackendError, match="eager, sim"):
        tw.jit(backend="cuda")
    with pytest.raises(tw.UnsupportedError, match="910B2"):
        kernel.with_options(target="910")


def test_threads():
    def function(x: Vector, k):
        for _ in tw.loop(k):
            x = x + 1
        return x

    shared = tw.jit(function)

    def work(k):
        assert (tw.ones([1], dtype=F32) + k).tolist() == [k + 1]
        return shared(numbers(k), k % 2), tw.jit(function, backend="eager").compile(k=k)(numbers(k))

    with ThreadPoolExecutor(4) as pool:
        for k, (first, second) in enumerate(pool.map(work, range(12))):
            np.testing.assert_array_equal([first, second], [numbers(k) + k % 2, numbers(k) + k])
    assert shared.compile_count == 2


def test_an_interrupt_leaves_no_tracing_state():
    def kernel(x: Vector, n: int):
        for _ in tw.loop(n):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tw.jit(kernel).compile()
    assert list(tw.loop(2)) == [0, 1]


def test_importing_loads_nothing_slow():
    code = (
        "import sys, tilefwk; print(*{'torch', 'lark', 'ml_dtypes', 'tilefwk.sim', 'tilefwk.passes'} & {*sys.modules})"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.split() == []


@pytest.mark.parametrize(("body", "most"), [("x @ x", 105), ("nn.softmax(x)", 120)])
def test_a_first_compile_loads_only_the_passes_that_it_needs(body, most):
    code = (
        "import sys, tilefwk as tw; from tilefwk import nn; before = {*sys.modules}; "
        f"tw.jit(lambda x: {body}).compile(tw.Tensor(tw.float16, [512, 512])).source; print(*{{*sys.modules}} - before)"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, text=True).stdout.split()
    assert [name for name in loaded if re.search(r"passes.*\.(windows|ordering|indexing\.|skew)|\.sim\b", name)] == []
    assert len(loaded) <= most


@pytest.mark.parametrize("setup", ["pass", "gc.freeze()"])
def test_a_first_compile_leaves_the_collector_as_it_found_it(setup):
    code = (
        f"import gc, tilefwk as tw; {setup}; state = lambda: (gc.get_threshold(), gc.get_freeze_count() > 0); "
        "before = state(); tw.jit(lambda x: x + x).compile(tw.Tensor(tw.float16, [8])); assert state() == before"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
