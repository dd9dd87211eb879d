"""What `explain` says of helpers, models, callees and stored programs, and what remarks leave as it was."""

import re
from string import Formatter

import numpy as np
import pytest

import tilefwk as tw
from tests.explain import slow
from tilefwk import nn
from tilefwk.ir.remarks import Reason, Topic
from tilefwk.ir.tile import Launch, walk

X = tw.Tensor(tw.float32, [512, 2048])


def rows_under(label, text):
    """Those of each group, as a share, a depth of calls and the source."""
    blocks = re.findall(rf"^  {label} +(.*(?:\n {{9}}.*)*)", text, re.MULTILINE)
    return [
        [(int(share), len(indent) // 2, source) for share, indent, source in re.findall(r"(\d+)%  ( *)\S+  (.*)", each)]
        for each in blocks
    ]


def activated(x):
    return tw.tanh(x)


def block(x):
    return activated(x) * 2


def test_a_helpers_time_is_under_each_line_that_calls_it():
    @tw.jit
    def kernel(x, y, gain):
        a = block(x)
        b = activated(y)
        return nn.rms_norm(a + b, gain)

    (rows,) = rows_under("lines", kernel.compile(*(given := (X, X, tw.Tensor(tw.float32, [2048])))).explain(*given))
    outermost = {source: share for share, depth, source in rows if depth == 0}
    assert outermost.keys() == {"a = block(x)", "b = activated(y)", "return nn.rms_norm(a + b, gain)"}
    assert sum(outermost.values()) == pytest.approx(100, abs=2) and min(outermost.values()) >= 10
    nesting = [(depth, source) for _, depth, source in rows]
    at = nesting.index((0, "a = block(x)"))
    assert nesting[at + 1 : at + 3] == [(1, "return activated(x) * 2"), (2, "return tw.tanh(x)")]
    assert nesting[nesting.index((0, "b = activated(y)")) + 1] == (1, "return tw.tanh(x)")


def test_a_profile_charges_a_library_kernel_to_the_line_that_calls_it():
    def kernel(x):
        return tw.nn.softmax(x)

    x = np.ones((8, 64), np.float32)
    lines = tw.jit(kernel).compile(x).profile(x).lines
    assert {location.text for location, _ in lines} == {"return tw.nn.softmax(x)"}


def test_launches_that_share_a_kernel_keep_their_own_lines():
    @tw.jit
    def kernel(a, b):
        with tw.tiling(cube=(128, 128, 64)):
            c = a @ b
            d = c @ b
            return d @ b

    program = kernel.compile(a := tw.Tensor(tw.float16, [256, 256]), a)
    assert len(program.tiles.kernels) == 1
    expected = {"c = a @ b", "d = c @ b", "return d @ b"}
    assert {source for (_, _, source), *_ in rows_under("lines", program.explain(a, a))} == expected
    assert {location.text for location, _ in program.profile(a, a).lines} == expected


def test_a_called_program_keeps_its_remarks_under_the_callers_line():
    @tw.jit
    def kernel(x: tw.Tensor[tw.float32, "M", 2048]):
        return slow.DOUBLED(x[:100])

    text = kernel.compile().explain(X)
    assert rows_under("lines", text) == [[(100, 0, "return slow.DOUBLED(x[:100])"), (100, 1, "return x * 2")]]
    assert "map over [204800]" in text  # By the callee's M, which is not the caller's.


def test_the_plan_is_that_of_the_variant_which_runs():
    @tw.jit
    def softmax(x: tw.Tensor[tw.float32, "M", "N"]):
        return nn.softmax(x)

    short, long = (softmax.compile().explain(tw.Tensor(tw.float32, [96, n])) for n in (300, 12_000))
    assert "reduce over [96, 300]" in short and "reduce over [96, 12000]" in long


def test_it_names_the_candidate_that_the_host_took():
    @tw.jit
    def total(x: tw.Tensor[tw.float32, "M", 1 << 19]):
        return tw.sum(x, axis=1)

    many, few = (total.compile().explain(tw.Tensor(tw.float32, shape)) for shape in ([48, 1 << 19], [2, 1 << 19]))
    assert 'took "whole"' in many and "split" not in many
    assert 'took "reduction split"' in few and '"whole"' not in few and "?" not in few


def test_a_loop_on_the_host_is_one_group_with_its_dependence():
    @tw.jit
    def kernel(x):
        for i in tw.loop(1, x.shape[0]):
            before = x[i - 1] @ x[0]
            x[i] = before

    text = " ".join(kernel.compile(x := tw.Tensor(tw.float16, [6, 1024, 1024])).explain(x).split())
    read, write = (kernel.__wrapped__.__code__.co_firstlineno + n for n in (3, 4))
    assert re.search(rf"py:{read} may read what an earlier trip wrote at \w+.py:({read}|{write})\.", text), text


def test_stored_programs_explain_what_their_text_holds(tmp_path):
    arguments = tw.Tensor(tw.float32, [96, 1024]), tw.Tensor(tw.float32, [96 * 1024])
    program = slow.carried_number.compile(*arguments, False)
    full = program.explain(*arguments)
    assert tw.parse(str(program.graph)).explain(*arguments) == full

    program.export(tmp_path / "folder")
    for stored in (tw.parse(str(program.tiles)), tw.load(tmp_path / "folder")):
        text = stored.explain(*arguments)
        assert text.splitlines()[0] == full.splitlines()[0]
        assert "96 launches" in text and "slow.py:" in text and "starting the launch" in text
        assert "holds no remarks" in text and "`start`" not in text


def test_no_text_holds_a_remark():
    program = slow.ordered_scatter.compile(X, tw.Tensor(tw.int32, [512]), X, False)
    assert any(each.remarks for each in walk(program.tiles.host) if isinstance(each, Launch))
    assert "remark" not in str(program.tiles).lower() and tw.parse(str(program.tiles)).tiles == program.tiles
    with pytest.raises(tw.ParseError, match="remarks"):
        tw.parse(re.sub(r"(?m)^(kernel .*\)) \{", r"\1 with remarks=[] {", str(program.tiles)))


def test_a_reason_that_blames_has_a_remedy():
    may_lack_one = Topic.PLAN, Topic.LINE, Topic.THROUGH_GM  # For the last, the dtype says what to suggest.
    assert len(Reason) == len(Reason.__members__)
    for reason in Reason:
        assert reason.remedy or reason.topic in may_lack_one
        assert all(name is None for _, name, _, _ in Formatter().parse(reason.remedy))


def test_a_call_that_launches_nothing():
    assert "in 0 launches" in slow.DOUBLED.explain(np.zeros((0, 2048), np.float32))


def test_an_imported_models_layers_are_grouped_under_its_own_lines():
    import torch

    class Layer(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(Layer() for _ in range(3))

        def forward(self, x):
            for layer in self.layers:
                x = layer(x)
            return x

    x = torch.zeros(1, 24, 256, 64, dtype=torch.float16)
    text = tw.from_torch(torch.export.export(Model(), (x,))).explain(x)
    attention = "return torch.nn.functional.scaled_dot_product_attention(x, x, x)"
    assert rows_under("lines", text) == [[(100, 0, "x = layer(x)"), (100, 1, attention)]]
    assert "3 launches on" in text and set(re.findall(r"(\w+)\.py", text)) == {"test_explain"}
