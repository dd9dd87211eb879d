"""A Call is a library op that stays whole in the graph, and means its body."""

import numpy as np
import pytest

import tilefwk as tw
from tests.passes.support import eager_and_sim, normal, verified
from tilefwk.ir.graph import Call, walk
from tilefwk.passes import run_passes, text_after
from tilefwk.target import get_target

TEXT = """tilefwk graph 1
program by_hand
size M: int[0..]
param x: float32[M, 8]
param y: float32[M, 8]
result first: float32[M, 8]
result second: float32[M, 8]
body {
  call both(%a: float32[M, 8] = %x, %b: float32[M, 8] = %y) {
    require M != 3, shape, "not {}", values=[M]
    call running_sum(%c: float32[M, 8] = %a) {
      %sums = scan(%c, axis=1)
      yield %sums
    } -> %d: float32[M, 8]
    yield %d, %b
  } -> %p: float32[M, 8], %q: float32[M, 8]
  return %q, %p
}
"""


def calls(graph):
    return [node.name for node in walk(graph.body) if isinstance(node, Call)]


@tw.jit
def wave(x: tw.Tensor[tw.float32, "M", 8]):
    tw.cos(x)
    return tw.atan2(tw.sin(x[:, :1]), x) + x


def test_composite_maths_stays_whole_until_it_is_lowered():
    program, x = verified(wave), normal(5, 8)
    after = dict(run_passes(program.graph, get_target("910B2")))
    assert calls(program.graph) == ["sin", "atan2"]
    assert calls(after["inline"]) == []
    np.testing.assert_allclose(program(x), np.arctan2(np.sin(x[:, :1]), x) + x, atol=2e-6)


@pytest.mark.parametrize("name", ["inline", "expand", "tile", "pipeline", "allocate"])
def test_the_text_after_a_pass_reads_back(name):
    text = text_after(wave.compile().graph, get_target("910B2"), name)
    program = tw.parse(text)
    assert str(program.graph if text.startswith("tilefwk graph") else program.tiles) == text


@eager_and_sim
def test_a_call_means_its_body(backend):
    x, y = np.arange(40, dtype=np.float32).reshape(5, 8), normal(5, 8)
    first, second = tw.parse(TEXT, backend=backend)(x, y)
    np.testing.assert_array_equal(first, y)
    np.testing.assert_array_equal(second, x.cumsum(1))


def test_an_unused_call_keeps_its_guards():
    with pytest.raises(tw.ShapeError, match="not 3"):
        tw.parse(TEXT.replace("return %q, %p", "return %x, %y"))(normal(3, 8), normal(3, 8))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("scan(%c", "scan(%x", "x is used in the body of a call that is not given it"),
        ("return %q, %p", "return %q, %d", "d is used outside the region"),
        ("%c: float32[M, 8] = %a", "%c: float32[M, 9] = %a", "rule: calls"),
        ("yield %d, %b", "yield %d", "1 values are given"),
        ("-> %d: float32[M, 8]", "-> d: int", "expected a type"),
    ],
)
def test_a_broken_call_is_refused(old, new, message):
    with pytest.raises(tw.ParseError, match=message):
        tw.parse(TEXT.replace(old, new))


def test_call_is_still_a_name():
    program = tw.jit(lambda call: call + 1).compile(tw.Tensor(tw.int32, ["call"]))
    for ir in (program.graph, program.tiles):
        assert tw.parse(str(ir))(np.arange(3, dtype=np.int32)).tolist() == [1, 2, 3]
