"""How an imported program is called, what it keeps of the module, and what it refuses."""

import gc
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from transformers.modeling_outputs import BaseModelOutput

import tilefwk as tw
from tests.importers.support import Function, assert_same, check, export
from tests.passes.support import eager_and_sim
from tilefwk.cli import main
from tilefwk.importers import private


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(24, 40), nn.GELU(), nn.LayerNorm(40), nn.Linear(40, 8)).eval()


def stored(program):
    return {constant.buffer.name: constant.buffer.type for constant in program.signature.constants}


class Nested(nn.Module):
    def forward(self, x, pair, *, scale, shift, unused=None):
        return {"sum": x + pair[0], "rest": [(pair[1]["y"] * scale + shift,), None, 3]}


def test_arguments_and_results_nest_as_the_modules_do():
    x, pair, shift = torch.randn(3), (torch.randn(3), {"y": torch.randn(2)}), torch.randn(2)
    program = tw.from_torch(torch.export.export(Nested(), (x, pair), {"scale": 2.0, "shift": shift, "unused": None}))
    expected = Nested()(x, pair, scale=2.0, shift=shift)
    assert_same(program(x, pair, shift=shift, unused=None, scale=2.0), expected)
    assert_same(program.with_options(backend="eager")(x=x, pair=pair, scale=2.0, shift=shift, unused=None), expected)
    with pytest.raises(tw.TraceError, match=r"fixed scale at 2\.0, but it is 3\.0"):
        program(x, pair, scale=3.0, shift=shift, unused=None)
    with pytest.raises(tw.DTypeError, match=r"\(x, pair, scale, shift, unused\), but got 2 by position"):
        program(x, pair)
    with pytest.raises(tw.DTypeError, match="do not nest"):
        program(x, x, scale=2.0, shift=shift, unused=None)


def test_numpy_in_numpy_out():
    model, x = mlp(), torch.randn(5, 24)
    result = tw.from_torch(export(model, x))(x.numpy())
    assert isinstance(result, np.ndarray)
    assert_same(torch.from_numpy(result), model(x))


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64), persistent=False)

    def forward(self, x):
        before = self.total.clone()
        self.total += x
        self.calls += 1
        x.mul_(2)
        return before, self.total / self.calls


def test_buffers_and_arguments_are_written_in_place():
    ours, theirs = Running(), Running()
    program = tw.from_torch(export(ours, torch.ones(4)))
    for _ in range(3):
        x = torch.randn(4)
        twin = x.clone()
        assert_same((program(x), x, ours.total, ours.calls), (theirs(twin), twin, theirs.total, theirs.calls))


def test_sizes_keep_their_ranges_and_relations():
    n = Dim("n", min=3, max=9)
    module = Function(lambda x, y: x + y[1::2])
    program = tw.from_torch(
        torch.export.export(module, (torch.ones(4), torch.ones(8)), dynamic_shapes=(({0: n}, {0: 2 * n}),))
    )
    x, y = torch.randn(9), torch.randn(18)
    assert_same(program(x, y), module(x, y))
    with pytest.raises(tw.ShapeError, match=r"is 10 .* at most 9"):
        program(torch.ones(10), torch.ones(20))
    with pytest.raises(tw.ShapeError, match="must have shape"):
        program(torch.ones(4), torch.ones(10))


def test_an_int_may_be_dynamic():
    module = Function(lambda x, n: x[:n] * n)
    program = tw.from_torch(torch.export.export(module, (torch.ones(9), 4), dynamic_shapes=((None, Dim.DYNAMIC),)))
    assert_same(program(x := torch.randn(9), 6), module(x, 6))


@pytest.mark.parametrize(
    "holds", [lambda n: n % 3 == 1, lambda n: abs(n * 0.3 - 1.65) > 0.4, lambda n: round(n / 5) == 1 and n != 6]
)
def test_a_branch_that_export_took_is_guarded_in_the_ir(holds):
    program = tw.from_torch(export(lambda x: x + 1 if holds(x.shape[0]) else x - 1, torch.ones(4), dynamic=[(0,)]))
    assert_same(program(torch.ones(7)), torch.full((7,), 2.0))
    for form in (program, tw.parse(str(program.tiles))):
        with pytest.raises(tw.ShapeError, match=r"export assumed .*\[\[6\]\]"):
            form(torch.ones(6))


def test_a_branch_on_size_1_is_guarded_where_export_records_it():
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        plain = export(lambda x: x + 1, torch.ones(4), dynamic=[(0,)])
        branching = export(lambda x: x - 1 if x.shape[0] == 1 else x + 1, torch.ones(4), dynamic=[(0,)])
    assert_same(tw.from_torch(plain)(torch.ones(1)), torch.full((1,), 2.0))
    program = tw.from_torch(branching)
    assert_same(program(torch.ones(2)), torch.full((2,), 2.0))
    with pytest.raises(tw.ShapeError, match=r"export assumed .* != 1"):
        program(torch.ones(1))


def test_one_tensor_for_two_arguments_of_the_example_binds_every_call():
    x, y = torch.randn(2, 3)
    with pytest.warns(UserWarning, match="one tensor as both args_0 and args_2") as caught:
        program = tw.from_torch(export(lambda a, b, c: a - 2 * b + 3 * c, x, y, x))
    assert caught[0].filename == __file__
    assert_same(program(y, x, y), 4 * y - 2 * x)
    with pytest.raises(tw.TraceError, match="export with a clone"):
        program(x, y, y)


def test_the_example_need_not_be_kept():
    exported = export(torch.add, torch.ones(3), torch.ones(3))
    exported.example_inputs = None
    assert tw.from_torch(exported)(torch.ones(3), torch.zeros(3)).tolist() == [1, 1, 1]


def test_autograd_learns_that_an_argument_was_written():
    x = torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * x).sum()
    tw.from_torch(export(lambda x: x.mul_(2).sum(), torch.ones(3)))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_collector_is_left_as_it_was():
    before = gc.get_threshold()
    tw.from_torch(export(torch.exp, torch.ones(3))).profile(torch.ones(3))
    with pytest.raises(tw.DTypeError):
        tw.from_torch(None)
    assert gc.get_threshold() == before


@eager_and_sim
def test_a_kernel_calls_it_like_the_module(backend):
    def halves(x, pair):
        is_short = (x.shape[0] % 3 == 1) | (x.shape[0] < 3)
        return {"y": model(x) if is_short else x, "sum": pair[0].add_(pair[1])}

    model, ones = mlp(), torch.ones(8)
    n, module = {0: Dim.DYNAMIC}, Function(halves)
    module.model = model
    example = torch.ones(4, 24), (ones, ones + 1)
    program = tw.from_torch(torch.export.export(module, example, dynamic_shapes=((n, (None, None)),)))

    @tw.jit(backend=backend)
    def outer(x: tw.Tensor[tw.float32, "M", 24], total: tw.Tensor[tw.float32, 8]):
        results = program(x[1:] * 2, (total, tw.ones(8)))
        return results["y"] + results["sum"]

    x, total = torch.randn(8, 24), torch.ones(8)
    assert_same((outer(x, total), total), (model(x[1:] * 2).detach() + 2, ones + 1))
    with pytest.raises(tw.ShapeError, match=r"export assumed .*% 3.*\[\[8, 24\], \[8\], \[8\]\]"):
        outer(torch.ones(9, 24), total)


def test_a_kernel_gets_a_result_of_transformers_class():
    program = tw.from_torch(export(lambda x: BaseModelOutput(x + 1), torch.ones(2, 4), dynamic=[(0,)]), backend="eager")

    @tw.jit
    def outer(x: tw.Tensor[tw.float32, "M", 4]):
        return program(x).last_hidden_state * 2

    assert_same(outer(x := torch.randn(3, 4)), (x + 1) * 2)


@pytest.mark.parametrize(("module", "reason"), [(Running(), "buffers of its own"), (torch.rand_like, "random numbers")])
def test_a_kernel_cannot_call_a_model_with_hidden_state(module, reason):
    program = tw.from_torch(export(module, torch.ones(4)), backend="eager")
    with pytest.raises(tw.UnsupportedError, match=f"inside a kernel.*{reason}"):
        tw.jit(lambda x: program(x + 1))(torch.ones(4))


def test_a_frozen_axis_is_reported():
    module = Function(lambda x: x + torch.ones(4))
    exported = torch.export.export(module, (torch.ones(3, 4),), dynamic_shapes=(({0: Dim.AUTO, 1: Dim.AUTO},),))
    with pytest.warns(UserWarning, match="axis 1 of args_0 was to be dynamic, but export froze it at 4") as caught:
        program = tw.from_torch(exported)
    assert caught[0].filename == __file__
    with pytest.raises(tw.ShapeError, match=r"axis 1 of args_0 is 5, but export froze it at 4.*dynamic_shapes"):
        program(torch.ones(3, 5))


def test_a_tensor_that_is_a_plain_attribute_may_be_written():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.total, self.scale = torch.zeros(3), torch.full([3], 2.0)

        def forward(self, x):
            self.total[1:].add_(x[1:])
            return self.total * self.scale

    model, x = Total(), torch.ones(3)
    exported = export(model, x)
    before = repr(exported.graph_signature)
    program = tw.from_torch(exported)
    assert [program(x).tolist() for _ in range(2)] == [[0, 2, 2], [0, 4, 4]]
    assert model.total.tolist() == [0, 2, 2]
    assert repr(exported.graph_signature) == before


def test_an_exception_from_decomposing_becomes_a_refusal(monkeypatch):
    def fail(*_):
        raise RuntimeError("no such case\nand a long story")

    monkeypatch.setitem(private.decomposition_table, torch.ops.aten.dist.default, fail)
    with pytest.raises(tw.UnsupportedError, match=r"decompose the model's aten.dist \(RuntimeError: no such case\);"):
        tw.from_torch(export(torch.dist, torch.ones(3), torch.ones(3)))


def test_one_error_lists_all_that_is_unsupported():
    model = nn.Sequential()
    model.add_module("spectrum", Function(lambda x: torch.fft.rfft(x).abs()))
    model.add_module("head", nn.Sequential(nn.ReLU(), Function(torch.special.airy_ai)))
    model.add_module("tail", Function(lambda x: torch.histogram(x, 3).hist))
    with pytest.raises(tw.UnsupportedError) as caught:
        tw.from_torch(export(model, torch.ones(8)))
    assert caught.value.message.count("\n      in ") == 3
    for op, path in (
        ("_fft_r2c.default", "spectrum"),
        ("special_airy_ai.default", "head.1"),
        ("histogram.bin_ct", "tail"),
    ):
        assert f"aten.{op}\n      in {path}\n" in caught.value.message


def test_a_result_whose_shape_is_data_names_the_models_line():
    class Distinct(torch.nn.Module):
        def forward(self, x):
            return torch.unique(x, return_inverse=True)

    line = Distinct.forward.__code__.co_firstlineno + 1
    with pytest.raises(tw.UnsupportedError, match=rf"test_exported.py:{line}: .*\n.*unique: the shape"):
        tw.from_torch(export(Distinct(), torch.ones(4)))


def test_what_is_not_a_program_or_not_float32_is_refused():
    with pytest.raises(tw.DTypeError, match=r"torch\.export\.export"):
        tw.from_torch(mlp())
    with pytest.raises(tw.DTypeError, match=r"the input args_0: .*float64"):
        tw.from_torch(export(torch.exp, torch.ones(3, dtype=torch.float64)))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(50, 16), nn.Linear(16, 16), nn.Linear(16, 50, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.mix(self.mix(self.embed(ids))))


@pytest.mark.parametrize("dtype", [tw.float32, tw.float16, tw.bfloat16])
def test_weights_are_named_stored_once_cast_and_packed(dtype):
    tolerance = {tw.float32: 2e-5, tw.float16: 5e-3, tw.bfloat16: 4e-2}[dtype]
    program = check(Tied(), torch.tensor([[3, 49, 0]]), weight_dtype=dtype, tolerance=tolerance)
    assert {name: (kind.dtype, kind.format.name) for name, kind in stored(program).items()} == {
        "head_weight": (dtype, "ND"),
        "mix_weight": (dtype, "NZ"),
        "mix_bias": (tw.float32, "ND"),
    }


class Siblings(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.Linear(width, width + 5), nn.Linear(width, 2 * width)

    def forward(self, x):
        return self.first(x), self.second(x)


@pytest.mark.parametrize("dtype", [tw.float32, tw.float16])
def test_joining_casting_and_packing_make_one_copy(dtype):
    model, x = Siblings(1500), torch.randn(1, 1500)
    exported = export(model, x)
    tracemalloc.start()
    program = tw.from_torch(exported, weight_dtype=dtype, backend="eager")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.2 * dtype.itemsize * sum(weight.numel() for weight in model.parameters())
    with torch.no_grad():
        assert_same(program(x), model(x), 5e-3)


def test_a_model_on_the_meta_device_is_timed_like_the_real_one(tmp_path):
    tokens = torch.tensor([[3, 49, 0]])
    with torch.device("meta"):
        shell = Tied()
    real, program = tw.from_torch(export(Tied(), tokens)), tw.from_torch(export(shell, tokens.to("meta")))
    assert stored(program) == stored(real)
    assert program.profile(tokens).time_us == real.profile(tokens).time_us
    for use in (program, program.with_options(backend="eager"), lambda x: program.export(tmp_path / "out", x)):
        with pytest.raises(tw.BackendError, match=r"weight .* has a shape but no data"):
            use(tokens)


def test_weights_of_one_shape_on_the_meta_device_are_not_taken_for_tied():
    with torch.device("meta"):
        model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.ones(2, 8)
    program = tw.from_torch(export(model, x))
    assert len(stored(program)) == 4
    assert program.profile(x).hbm_bytes >= 2 * 8 * 8 * 4


def test_a_weight_too_large_for_float16_is_refused():
    model = mlp()
    model[0].weight.data[0, 0] = 1e6
    with pytest.raises(tw.DTypeError, match=r"0\.weight holds 1e\+06|0\.weight holds 1000000"):
        tw.from_torch(export(model, torch.ones(2, 24)), weight_dtype=torch.float16)


@pytest.mark.parametrize("token", [50, -1])
def test_a_bad_token_names_the_models_line(token):
    program = tw.from_torch(export(Tied(), torch.tensor([[3, 4]])))
    with pytest.raises(tw.BoundsError, match=r"size 50(?s:.*)self\.embed\(ids\)"):
        program(torch.tensor([[3, token]]))


def repeat_heads(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).reshape(x.shape[0], -1, *x.shape[2:])


LOWEST = torch.finfo(torch.float32).min
ATTENTIONS = {
    "added mask": lambda q, k, v, m: (q @ k.transpose(2, 3) / 3 + torch.where(m, 0, LOWEST)).softmax(-1) @ v,
    "filled mask": lambda q, k, v, m: (q @ k.transpose(2, 3) * 0.3).masked_fill(~m, LOWEST).softmax(-1) @ v,
    "one head": lambda q, k, v, m: torch.bmm(torch.bmm(q[:, 0], k[:, 0].transpose(1, 2)).softmax(2), v[:, 0]),
    "one key head": lambda q, k, v, m: (q @ k[:, :1].transpose(2, 3)).softmax(-1) @ v[:, :1],
    "repeated heads": lambda q, k, v, m: (
        (q @ repeat_heads(k[:, :2]).transpose(2, 3)).softmax(-1) @ repeat_heads(v[:, :2])
    ),
    "sdpa": lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, m),
    "causal grouped sdpa": lambda q, k, v, m: F.scaled_dot_product_attention(
        q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True
    ),
}


def attention_inputs(length):
    mask = torch.rand(2, 1, length, length) < 0.7
    mask[0, 0, 1] = False
    return *torch.randn(3, 2, 4, length, 8), mask


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_fused(name):
    program = tw.from_torch(export(ATTENTIONS[name], *attention_inputs(5), dynamic=[(2,), (2,), (2,), (2, 3)]))
    inputs = attention_inputs(21)
    assert_same(program(*inputs), ATTENTIONS[name](*inputs))
    profile = program.profile(*inputs)
    assert sum("M" in launch.operations for launch in profile.timeline) == 1
    assert profile.launches <= 2


def sliding(q, k, v, padding):
    ahead = torch.arange(k.shape[2]) - torch.arange(q.shape[2])[:, None]
    return F.scaled_dot_product_attention(q, k, v, ((ahead <= 0) & (ahead > -200)) & padding[:, None, None])


def filled_above(q, k, v, padding):
    above = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(1)
    return (q @ k.transpose(2, 3)).masked_fill(above, -torch.inf).softmax(-1) @ v


@pytest.mark.parametrize("function", [sliding, filled_above])
def test_keys_that_a_constant_mask_hides_are_skipped(function):
    def inputs(length):
        return *torch.randn(3, 2, 1, length, 8), torch.rand(2, length) < 0.9

    program = tw.from_torch(export(function, *inputs(5), dynamic=[(2,), (2,), (2,), (1,)]))
    for arguments in map(inputs, (3, 650)):
        assert_same(program(*arguments), function(*arguments))
    length = 2048
    profile = program.profile(*[tw.Tensor(tw.float32, [2, 1, length, 8])] * 3, tw.Tensor(tw.bool_, [2, length]))
    all_scores = 2 * length * length * 4 * 4  # The scores and the weights are each written and read.
    assert profile.gm_bytes < 0.7 * all_scores


def test_attention_is_cut_up_for_the_chip_as_in_a_kernel():
    from tilefwk.nn import attention

    inputs = [torch.zeros(1, 3, 2048, 128).half() for _ in "qkv"]
    imported = tw.from_torch(export(Function(F.scaled_dot_product_attention), *inputs))
    assert imported.profile(*inputs).time_us <= 1.02 * tw.jit(attention).compile(*inputs).profile(*inputs).time_us


def test_what_only_resembles_attention_keeps_its_meaning():
    def function(q, k, v, m):
        scores = q @ k.transpose(2, 3)
        weights = scores.softmax(-1)
        return (
            weights,
            weights @ v,
            scores.softmax(2) @ v,
            (weights * 2) @ v,
            ((scores + m) * 2).softmax(-1) @ v,
            scores.masked_fill(m, -1.0).softmax(-1) @ v,
            weights.transpose(2, 3) @ v,
            scores @ v,
        )

    check(function, *attention_inputs(8))


def test_the_command_writes_a_folder_that_runs(tmp_path, capsys):
    model = mlp()
    torch.export.save(export(model, torch.ones(2, 24), dynamic=[(0,)]), tmp_path / "model.pt2")
    assert main(["import", str(tmp_path / "model.pt2"), "-o", str(tmp_path / "out")]) == 0
    assert "input: float32[input_size0, 24]" in capsys.readouterr().out
    assert_same(tw.load(tmp_path / "out")(x := torch.randn(7, 24)), [model(x)])


def test_the_command_explains_a_file_that_is_no_model(tmp_path, capsys):
    (tmp_path / "model.pt2").write_text("weights")
    assert main(["import", str(tmp_path / "model.pt2")]) == 1
    assert "torch.export.save" in capsys.readouterr().err


def test_torch_is_needed_only_by_the_importer():
    script = "import sys; sys.modules['torch'] = None; import tilefwk.cli, tilefwk as tw; tw.from_torch(None)"
    assert (
        "pip install '.[torch]'"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )
