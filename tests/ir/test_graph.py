"""The graph's interpreter and verifier."""

import numpy as np
import pytest

from tests.ir.samples import GRAPH
from tilefwk.dtypes import float32
from tilefwk.errors import BoundsError, Location, ParseError, ShapeError
from tilefwk.ir.common import Signature, TensorType
from tilefwk.ir.graph import Apply, Graph, Region, Value
from tilefwk.ir.graph.interpreter import interpret
from tilefwk.ir.graph.ops import Empty
from tilefwk.ir.graph.verifier import verify_graph
from tilefwk.ir.text import parse_text
from tilefwk.symbolic import Symbol


def graph_of(signature, body, options=""):
    lines = ["tilefwk graph 1", f"program f {options}", *signature.split(";"), "body {", *body.split(";"), "}"]
    return parse_text("\n".join(lines))


def sample_arrays():
    return {
        "x": np.arange(12, dtype=np.float32).reshape(3, 4),
        "w": np.zeros((2, 1, 16, 16), np.float16),
        "lens": np.int32([2, 0, 5]),
        "out": np.full((3, 4), -1, np.float32),
        "total": np.full((1, 4), -1, np.float32),
    }


def test_loops_branches_and_scalars(capsys):
    arrays = sample_arrays()
    interpret(parse_text(GRAPH), arrays, {"M": 3, "K": 16, "limit": 5, "scale": 0.25})
    assert arrays["total"].tolist() == [[8, 10, 12, 14]]
    assert (arrays["out"] == 0.5).all()
    assert capsys.readouterr().out.startswith("the sum")


def test_a_failed_guard_writes_nothing():
    arrays = sample_arrays()
    with pytest.raises(BoundsError, match="5 is over 4") as caught:
        interpret(parse_text(GRAPH), arrays, {"M": 3, "K": 16, "limit": 4, "scale": 0.25})
    assert caught.value.location == Location("/home/ada/model.py", 5)
    assert (arrays["total"] == -1).all() and (arrays["out"] == -1).all()


@pytest.mark.parametrize("trips", range(4))
def test_carries_and_written_arguments_change_all_at_once(trips):
    graph = graph_of(
        "param a: int32[]; param b: int32[]; param n: int",
        "for i: int in range(0, n, 1) carry %p: int32[] = %a, %q: int32[] = %b {; yield %q, %p;"
        "} -> %r: int32[], %s: int32[]; return %r, %s",
        "with written=[a, b]",
    )
    arrays = {"a": np.array(0, np.int32), "b": np.array(1, np.int32)}
    interpret(graph, arrays, {"n": trips})
    assert (arrays["a"], arrays["b"]) == (trips % 2, 1 - trips % 2)


def test_nz_is_packed_at_the_boundary():
    graph = graph_of(
        "param w: float32[2, 17, 9, format=NZ]; result nd: float32[2, 17, 9]; result nz: float32[2, 17, 9, format=NZ]",
        "return %w, %w",
    )
    logical, packed = np.arange(306, dtype=np.float32).reshape(2, 17, 9), np.zeros((2, 2, 2, 16, 8), np.float32)
    for (batch, row, col), value in np.ndenumerate(logical):
        packed[batch, col // 8, row // 16, row % 16, col % 8] = value
    arrays = {"w": packed, "nd": np.ones_like(logical), "nz": np.ones_like(packed)}
    interpret(graph, arrays, {})
    assert np.array_equal(arrays["nd"], logical) and np.array_equal(arrays["nz"], packed)


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("let v: int = read(%x, [n - 2])", BoundsError),
        ("%y = iota(length=4 // (n - 1))", BoundsError),
        ("%y = slice(%x, starts=[n], extents=[4], steps=[1])", BoundsError),
        ("%y = slice(%x, starts=[n - 4], extents=[2], steps=[1])", BoundsError),
        ("%y = iota(length=1); %z = update(%x, %y, starts=[n + 3], steps=[1])", BoundsError),
        ("%y = argsort(%x, count=n + 4)", ShapeError),
        ("%y = iota(length=n); %z = map(%x, %y, function=add)", ShapeError),
        ("%y = iota(length=n - 2)", ShapeError),
    ],
)
def test_a_missing_guard_is_still_an_error(body, error):
    with pytest.raises(error):
        interpret(graph_of("param x: int32[4]; param n: int", body), {"x": np.zeros(4, np.int32)}, {"n": 1})


def test_a_result_of_another_size_is_not_broadcast():
    graph = graph_of("param n: int; result r: int32[4]", "%y = iota(length=n); return %y")
    with pytest.raises(ShapeError, match=r"r is declared \[4\], but would be \[1\]"):
        interpret(graph, {"r": np.zeros(4, np.int32)}, {"n": 1})


LOOP = "for i: int[0..] in range(0, n, 1)"


@pytest.mark.parametrize(
    ("body", "rule"),
    [
        ("%x = iota(length=4)", "single definition"),
        ("let n: int = read(%x, [0])", "single definition"),
        (f"{LOOP} {{; %y = iota(length=4); }}; show s, %y", "scope"),
        (f"{LOOP} {{; }}; %y = iota(length=i)", "scope"),
        ("symbol n: int[1..]; %y = iota(length=n)", "scope"),
        ("symbol f: float; %y = full(dtype=float32, shape=[], value=f)", "scope"),
        ("%y = map(%x, function=exp)", "types"),
        ("%y: int32[5] = map(%x, function=abs)", "types"),
        ("let v: int = read(%x, [0, 0])", "types"),
        ("%y = where(%x)", "arity"),
        ("%y = map(%x, function=tanh)", "arity"),
        ("%y = iota(%x, length=4)", "arity"),
        ("%y = reshape(%x, shape=[1, 1, 1, 1, 1, 1, 1, 1, 4])", "rank"),
        ("%y = iota(length=4) with tiling=Tiling(vec=[0, 8])", "tiling"),
        ("for i: int in range(4, 0, -1) {; }", "loops"),
        (f"{LOOP} carry %c: int32[4] = %x {{; }} -> %d: int32[4]", "carries"),
        (f"{LOOP} carry %c: int32[4] = %x {{; yield n; }} -> %d: int32[4]", "carries"),
        (f"{LOOP} carry %c: int32[4] = %x {{; yield %c; }} -> %d: float32[4]", "carries"),
        (f"{LOOP} carry c: int[0..3] = 7 {{; yield c; }} -> d: int", "carries"),
        ("if n {; yield %x; } -> %y: int32[4]", "branch results"),
        ("return %x", "results"),
    ],
)
def test_the_verifier_names_the_broken_rule(body, rule):
    with pytest.raises(ParseError, match=rf"\(rule: {rule}\)"):
        graph_of("param x: int32[4]; param n: int", body)


def test_a_broken_rule_points_at_the_author():
    shape, place = (Symbol("ghost"),), Location("kernel.py", 9)
    node = Apply(Empty(float32, shape), (), Value("y", TensorType(float32, shape)), location=place)
    with pytest.raises(ParseError, match="ghost is used before it is defined") as caught:
        verify_graph(Graph(Signature("f", ()), Region((node,))))
    assert caught.value.location == place
