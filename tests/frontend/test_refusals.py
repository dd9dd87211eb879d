"""What cannot be compiled raises at its line. Nothing is silently traced once."""

import collections
import contextlib
import importlib.util
import io
import linecache
import random
import traceback
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import tilefwk as tw
from tests.frontend.harness import F32, I32, Vector, check, every_way, numbers, refused, runner

calls = 0
CAPTURED = np.ones(8, np.float32)


def returns_nothing_without_trips(x: Vector):
    for i in tw.loop(x.shape[0]):
        return x[i]


def break_in_a_parallel_loop(x: Vector, n: int):
    for i in tw.loop(x.shape[0], parallel=True):
        if i == n:
            break
        x[i] = 0


def returns_a_shape_from_the_loop(x: Vector):
    for i in tw.loop(x.shape[0]):
        if x[i] > 0:
            return x[:i]
    return x


def iterator_left_half_way(x: Vector, n: int):
    source = iter([1, 2, 3, 4])
    for k in source:
        if n == k:
            break
    return x * sum(source)


def is_on_ints(x: Vector, n: int):
    return x * (n is x.shape[0])


def ping_pong(x: Vector, n: int):
    a, b = x * 1, x * 2
    current = a
    for _ in range(n):
        current = b if current is a else a
    return current


def type_of_either(x: Vector, n: int):
    return x * isinstance(1 if n else 2.5, int)


def match_in_a_mapping(x: Vector, n: int):
    match {"big": n > 1}:
        case {"big": True}:
            return x * 2
    return x


def fstring_key(x: Vector, n: int):
    return x * {"layer1": 3}.get(f"layer{n}", 1)


def joined_key(x: Vector, n: int):
    return x * ("_".join(["layer", "%s" % n]).upper() == "LAYER_1")  # noqa: UP031


def attribute_by_text(x: Vector, n: int):
    return x * getattr(SimpleNamespace(w1=3), "w" + str(n), 1)


def digits_counted(x: Vector, n: int):
    return x * sum(map(len, map(str, [n])))


def list_chosen(x: Vector, n: int):
    a, b = [1], [2]
    chosen = a if n > 1 else b
    chosen[0] = 50
    return x * a[0]


def lists_swapped(x: Vector, n: int):
    a, b = [1], [2]
    first = a
    for _ in tw.loop(n):
        a, b = b, a
    a[0] = 50
    return x * first[0]


def counter_in_a_userdict(x: Vector, n: int):
    state = collections.UserDict(k=0)
    for _ in range(n):
        state["k"] += 1
    return x * state["k"]


def text_written(x: Vector, n: int):
    log = io.StringIO()
    for _ in range(n):
        log.write("trip")
    return x * log.tell()


def suppressed(x: Vector, n: int):
    with contextlib.suppress(Exception):
        x = x * [1, 2, 3][n]
    return x


def raised_on_one_side(x: Vector, n: int):
    try:
        k = 1 if n else {}["missing"]
    except KeyError:
        k = 2
    return x * k


def unset_and_handled(x: Vector, n: int):
    if n:
        y = x * 2
    try:
        return y
    except NameError:
        return x


def growing(x: tw.Tensor[F32, 4], n: int):
    for _ in tw.loop(n):
        x = tw.concat([x, x])
    return x


def changing_dtype(x: Vector, n: int):
    for _ in tw.loop(n):
        x = x.astype(tw.float16)
    return x


def from_zero(x: Vector, n: int):
    total = 0
    for _ in tw.loop(n):
        total = total + x
    return total


def from_none(x: Vector, n: int):
    best = None
    for _ in tw.loop(n):
        best = x if best is None else best + x
    return best


def set_in_the_loop(x: Vector, n: int):
    for _ in tw.loop(n):
        y = x + 1
    return y


def set_on_one_side(x: Vector, n: int):
    if n:
        y = x + 1
    return y


def list_by_symbol(x: Vector, n: int):
    return [x, x][n]


def dict_by_symbol(x: Vector, n: int):
    return x * {1: 2}.get(n, 3)


def array_by_symbol(x: Vector, n: int):
    return x * np.ones(3, np.float32)[n]


def appended(x: Vector, n: int):
    parts = []
    for _ in tw.loop(n):
        parts.append(1)
    return x * len(parts)


def attribute_set(x: Vector, n: int):
    state = SimpleNamespace(count=0)
    if n > 0:
        state.count += 1
    return x * state.count


def count_call():
    global calls
    calls += 1


def global_set_by_a_helper(x: Vector, n: int):
    for _ in tw.loop(n):
        count_call()
    return x * calls


def nonlocal_set(x: Vector, n: int):
    def bump():
        nonlocal x
        x = x + 1

    for _ in tw.loop(n):
        bump()
    return x


def set_and_return(flags, n):
    if n > 0:
        flags[0] = 1
        return


def callers_list_set(x: Vector, n: int):
    flags = [0]
    set_and_return(flags, n)
    return x * flags[0]


def with_captured_state():
    count, counts = 0, [0]

    def captured_variable_set(x: Vector, n: int):
        nonlocal count
        for _ in tw.loop(n):
            count += 1
        return x

    def captured_list_set(x: Vector, n: int):
        for _ in tw.loop(n):
            counts[0] = counts[0] + 1
        return x

    return [(captured_variable_set, "changes count,", "for"), (captured_list_set, "changes counts", "for")]


def array_mutated(x: Vector, n: int):
    counts = np.zeros(1, np.float32)
    for _ in tw.loop(n):
        counts[0] += 1
    return x + counts


def iterator_advanced(x: Vector, n: int):
    source = enumerate(k * k for k in range(9))
    for _ in tw.loop(n):
        x += next(source)[1]


def random_drawn(x: Vector, n: int):
    for _ in tw.loop(n):
        x += random.random()


def in_a_comprehension(x: Vector):
    return sum([x[i] for i in tw.loop(3)])


def view_on_the_first_trip_only(x: tw.Tensor[F32, 4, 4], n: int):
    square = x * 1
    for _ in tw.loop(n):
        square.reshape(-1)[1] = 0
        square = (square + 1).T
    return square


def view_or_copy(x: tw.Tensor[F32, 4, 4], n: int):
    either = x.T if n else x
    either.reshape(-1)[1] = 0


def carry_becomes_a_captured_array(x: tw.Tensor[F32, 8], n: int):
    target = x * 1
    for _ in tw.loop(n):
        target[...] = 0
        target = CAPTURED
    return target


def swallowed(x: Vector, n: int):
    try:
        return [x, -x][n]
    except Exception:
        return x


def numpy_function(x: Vector):
    return np.linalg.norm(x)


def rebinding_the_output(x: Vector, out: Vector):
    out = x + 1  # noqa: F841


def unknown_symbol(x: Vector):
    return tw.zeros([tw.symbol("Q")], dtype=F32)


@pytest.mark.parametrize(
    ("function", "match", "line"),
    [
        (returns_nothing_without_trips, "and None if not", "for"),
        (break_in_a_parallel_loop, "drop parallel=True", "for"),
        (returns_a_shape_from_the_loop, "the result has no value.*its shape", "for"),
        (iterator_left_half_way, "changes source", "for"),
        (is_on_ints, "which object", "return"),
        (ping_pong, "which object", "current is a"),
        (type_of_either, "a bool, an int or a float", "return"),
        (match_in_a_mapping, "these patterns", "match"),
        (fstring_key, "printed but not used", "return"),
        (joined_key, "printed but not used", "return"),
        (attribute_by_text, "printed but not used", "return"),
        (digits_counted, "printed but not used", "return"),
        (list_chosen, "changed in place", "chosen = a"),
        (lists_swapped, "changed in place", "for"),
        (counter_in_a_userdict, "changes state", "for"),
        (text_written, "changes log", "for"),
        (suppressed, "known only at run time", "[1, 2, 3]"),
        (raised_on_one_side, "was caught outside", "def"),
        (unset_and_handled, "y has no value", "return y"),
        (growing, r"float32 \[4\] before .* float32 \[8\] after", "for"),
        (changing_dtype, "float16", "for"),
        (from_zero, "an int before .*tw.zeros", "for"),
        (from_none, "None before .*is_loop_begin", "best is None"),
        (set_in_the_loop, "y has no value here.*before the loop", "return y"),
        (set_on_one_side, "y has no value here.*both sides", "return y"),
        (list_by_symbol, "tw.stack", "return"),
        (dict_by_symbol, "known only at run time", "return"),
        (array_by_symbol, "tw.asarray", "return"),
        (appended, "changes parts", "for"),
        (attribute_set, "changes state.count", "if"),
        (global_set_by_a_helper, "changes calls", "for"),
        (nonlocal_set, "changes x", "for"),
        (callers_list_set, "changes flags", "if n > 0"),
        *with_captured_state(),
        (array_mutated, "changes counts", "for"),
        (iterator_advanced, "changes source", "for"),
        (random_drawn, "draw the same", "random"),
        (in_a_comprehension, "comprehension", "return"),
        (view_on_the_first_trip_only, "may or may not share", "reshape"),
        (view_or_copy, "may or may not share", "reshape"),
        (carry_becomes_a_captured_array, "captured", "target[...]"),
        (swallowed, "known only at run time", "[x, -x]"),
        (numpy_function, "use tw ops", "return"),
        (rebinding_the_output, r"no effect.*out\[...\] = value", "def"),
        (unknown_symbol, "Q is not a size of any argument", "return"),
    ],
)
def test_refused_at_its_line(function, match, line):
    refused(function, tw.TraceError, match, line)


def test_eager_also_reports_a_rebound_output():
    with pytest.raises(tw.TraceError, match="no effect"):
        runner(rebinding_the_output, "eager")(numbers(3), numbers(3))


def test_a_result_whose_shape_depends_on_data():
    def kernel(x: Vector, n: tw.Tensor[I32, 1]):
        return x[: tw.get_tensor_data(n, [0])]

    refused(kernel, tw.ShapeError, "depends on data", "def kernel")


def test_a_carry_whose_size_may_change_is_guarded():
    def kernel(x: Vector, n: int):
        for _ in tw.loop(n):
            x = x[1:] * 1
        return tw.sum(x)

    with pytest.raises(tw.ShapeError, match=r"\[5\] before the loop and \[4\] after"):
        runner(kernel, "graph")(numbers(5), 2)


@every_way
def test_reading_an_unwritten_temporary(way):
    def kernel(x: tw.Tensor[F32, 8], written: bool):
        scratch = tw.Tensor(F32, [16])
        if written:
            scratch[:8] = x
        return scratch[:8] + 1

    np.testing.assert_array_equal(runner(kernel, way)(numbers(8), True), numbers(8) + 1)
    with pytest.raises(tw.HazardError, match="never written"):
        runner(kernel, way)(numbers(8), False)


def test_a_traceback_shows_the_author_and_leaves_no_state():
    leaked = []

    def helper(x):
        return x + tw.ones([3], dtype=F32)

    def kernel(x: tw.Tensor[F32, 4], n: int):
        leaked.append(x)
        for _ in tw.loop(n):
            x = helper(x)

    with pytest.raises(tw.ShapeError, match=r"\[4\] with \[3\]") as caught:
        tw.jit(kernel)(numbers(4), 2)
    assert [frame.name for frame in traceback.extract_tb(caught.tb)][2:] == ["kernel", "helper"]
    assert (tw.ones([2], dtype=F32) + 1).tolist() == [2, 2]
    with pytest.raises(tw.TraceError, match="used outside"):
        leaked[0] + 1


SOURCE = "def kernel(x: Vector, n: int):\n    return x + 1 if n > 0 else x\n"


def test_without_source_only_control_flow_is_refused():
    space = {"Vector": Vector}
    exec(SOURCE + "def plain(x: Vector, n: int):\n    return x[:n] + n", space)
    check(space["plain"], "graph", (numbers(4), 2))
    with pytest.raises(tw.TraceError, match="in a file or a notebook"):
        runner(space["kernel"], "graph")(numbers(4), 2)


def rectified(x, n):
    return x if n > 0 else x * 0


def test_a_function_without_source_can_call_one_with():
    space = {"Vector": Vector, "rectified": rectified, "module": ModuleType("module")}
    space["module"].rectified = rectified
    exec("def inner(x, n):\n    return module.rectified(x, n) + rectified(x, n - 2)", space)
    exec("def kernel(x: Vector, n: int):\n    return inner(x, n)[: min(n, len(x) - 1)]", space)
    check(space["kernel"], "graph", *[(numbers(4), n) for n in (0, 1, 9)])


def test_a_notebook_cell(monkeypatch):
    space, name = {"Vector": Vector}, "<ipython-input-1-abc>"
    monkeypatch.setitem(linecache.cache, name, (len(SOURCE), None, SOURCE.splitlines(keepends=True), name))
    exec(compile(SOURCE, name, "exec"), space)
    check(space["kernel"], "graph", (numbers(4), 2), (numbers(4), 0))


def test_a_file_edited_after_import_is_not_trusted(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text("def kernel(x):\n    return x + 1\n")
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text("def kernel(x):\n    return x - 1\n")
    np.testing.assert_array_equal(runner(module.kernel, "graph")(numbers(4)), numbers(4) + 1)
