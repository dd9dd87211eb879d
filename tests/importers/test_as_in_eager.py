"""Where torch's tracing, its decompositions or tilefwk's own rules could part from eager PyTorch.

Each kind is one model, since torch is slow to start tracing. The rules are the same on every back end, so most of these
run on `eager`; the fuzzer runs on the simulator.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilefwk as tw
from tests.importers.support import assert_same, export

INF, NAN = float("inf"), float("nan")
pytestmark = pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def exported(function, *args):
    return tw.from_torch(export(function, *(x.clone() for x in args)), backend="eager")


def compiled(function, *_, dynamic=False):
    torch._dynamo.reset()
    return torch.compile(function, backend="tilefwk", fullgraph=True, dynamic=dynamic, options={"backend": "eager"})


def agrees(function, *args, by=exported, tolerance=0):
    ours, theirs = ([x.clone() for x in args] for _ in range(2))
    assert_same((by(function, *args)(*ours), ours), (function(*theirs), theirs), tolerance)


@pytest.mark.parametrize("by", [exported, compiled])
def test_a_write_reaches_every_alias_and_nothing_else(by):
    def function(x, y):
        F.dropout(x, 0.1, training=False).add_(5)
        F.dropout(x, 0.0).mul_(2)
        x.type_as(y).sub_(1)
        y.unfold(0, 2, 3).neg_()
        y.view(2, 4).fill_diagonal_(9)
        return x * 2, y.unfold(0, 3, 2) + 0

    agrees(function, torch.tensor([1.0, 2.0]), torch.arange(1.0, 9.0), by=by)


def test_a_result_may_be_a_view_of_an_argument_of_dynamic_size():
    def function(x):
        return x[1:, ::2], x[2].expand(2, -1), x.diagonal(1), x.diagonal(6), x * x[1:2]

    x = torch.randn(4, 5)
    assert_same(compiled(function, dynamic=True)(x), function(x), 0)


def test_a_result_may_be_a_view_of_a_written_argument_with_gaps():
    def function(x):
        return x.unflatten(0, (1, -1)).add_(1)

    ours, theirs = torch.arange(6).view(3, 2), torch.arange(6).view(3, 2)
    assert_same((compiled(function, dynamic=True)(ours[:, 1]), ours), (function(theirs[:, 1]), theirs))


def test_a_layout_that_would_change_what_a_write_reaches_is_refused():
    program = exported(lambda x: x.reshape(-1).add_(1).sum(), torch.zeros(2, 3))
    assert program(x := torch.zeros(2, 3)) == x.sum() == 6
    with pytest.raises(tw.UnsupportedError, match=r"strides \[1, 2\], but the example had a contiguous layout"):
        program(torch.zeros(3, 2).T)


@pytest.mark.parametrize("by", [exported, compiled])
def test_a_view_by_strides_reads_and_writes_memory(by):
    def function(x):
        y = x.T * 2
        x.as_strided([2, 2], [7, 2], 1).add_(100)
        return x[1].as_strided([2, 3], [3, 1]) + 0, y.as_strided([3, 2], [1, 5]), y[1:].as_strided([4], [3], 0)

    ours, theirs = (torch.arange(24.0).reshape(4, 6) for _ in range(2))
    run = by(function, ours.clone())
    assert_same((run(ours), ours), (function(theirs), theirs))
    with pytest.raises(tw.UnsupportedError, match="starts 6 elements into its memory"):
        run(torch.ones(5, 6)[1:])


def test_a_view_by_strides_binds_the_layout_of_what_it_is_computed_from():
    program = exported(lambda x: (x + 1).as_strided([2], [1]), torch.zeros(2, 3))
    with pytest.raises(tw.UnsupportedError, match="views memory by strides"):
        program(torch.zeros(3, 2).T)


def test_written_arguments_that_share_memory_are_refused():
    x = torch.zeros(6)
    with pytest.raises(Exception, match="arguments share memory, and one is written"):
        compiled(lambda a, b: a.add_(1) + b)(x[:3], x[1:4])


@tw.jit
def mirror_into(source: tw.Tensor[tw.float32, "N"], target: tw.Tensor[tw.float32, "N"]):
    for i in tw.loop(len(source)):
        target[len(source) - 1 - i] = source[i]


mirror = tw.torch_op("tests::mirror_into", mirror_into)


@pytest.mark.parametrize("by", [exported, compiled])
def test_a_custom_op_may_write_a_tensor_or_a_view(by):
    def function(x, table):
        mirror(x.clone(), x)
        mirror(x[:2] + 1, x[1:3])
        mirror(x, table[:, 1])
        return x + 1

    agrees(function, torch.arange(4.0), torch.zeros(4, 3), by=by)


def test_numbers_and_rank_zero_are_promoted_as_in_torch():
    def function(h, s, i, u):
        halves = h * s, s * h, h / s, h // s, h + s, h - 1.0001, h % 70000, h < 70000, torch.where(h > 0, h, s)
        wrapped = i + 300, i == 300, u < -1, u.clamp_max(-1), u.masked_fill(u > 0, -1), s.neg().to(torch.int16)
        return halves, wrapped, torch.add(u, u, alpha=-1), (u > 0).sign(), torch.logical_and(u, s.long() + 144)

    h, i, u = torch.tensor([0.5, 1.0, -6e4]).half(), torch.tensor([44, -128]).char(), torch.tensor([0, 255]).byte()
    agrees(function, h, torch.tensor(70000.0), i, u)


def test_a_power_that_torch_traces_with_another_dtype_is_refused():
    agrees(lambda x: (x**0, x**2, x.half() ** 2), torch.tensor([True, False]))
    with pytest.raises(tw.UnsupportedError, match="as int64, but runs it as bool"):
        exported(lambda x: x**False, torch.tensor([True, False]))


def test_the_extreme_integers_divide_towards_zero():
    x, y = torch.tensor([-(2**31), -(2**31), 7, 2**31 - 1]).int(), torch.tensor([3, 10, -(2**31), -2]).int()
    agrees(lambda x, y: (x.fmod(y), x.div(y, rounding_mode="trunc"), (x.long() << 32).fmod(y)), x, y)


def test_a_write_through_a_mask():
    def function(x, mask, flags):
        places = torch.tensor([0, 1, 1])
        return (
            x.index_put((mask,), x[0] * 9),
            x.index_put((mask,), x[:2] * 9, accumulate=True),
            x.index_put((x > 3,), torch.tensor([-1.0, -2.0])),
            flags.index_put((places,), ~flags, accumulate=True),
        )

    arguments = torch.arange(6.0).view(3, 2), torch.tensor([2, 0, 1]).byte(), torch.tensor([True, False, False])
    program = exported(function, *arguments)
    assert_same(program(*arguments), function(*arguments), 0)
    with pytest.raises(tw.ShapeError, match="the mask picks 3 places, but there are 2 values"):
        program(arguments[0], torch.ones(3).byte(), arguments[2])


def test_rank_zero_answers_to_axis_zero():
    def function(x, i):
        picked = x.gather(0, i), x.index_select(0, i), x.scatter(-1, i, 2.0), x.index_fill(0, i, 1)
        return x.cumsum(0), x.softmax(-1), *x.sort(0), *x.topk(1), *x.max(0, True), x.flip(0), picked

    agrees(function, torch.tensor(3.0), torch.tensor(0))


@pytest.mark.parametrize("by", [exported, compiled])
def test_what_torch_decomposes_differently(by):
    def function(x, y):
        nearest = F.interpolate(x, scale_factor=(1.25, 2.3)), F.interpolate(x[0], scale_factor=1.25)
        blended = F.interpolate(x, scale_factor=(1.25, 2.0), mode="bilinear")
        return nearest, blended, y.round(decimals=-1), y.round(decimals=2), torch.linspace(0, 7, 50, dtype=torch.int32)

    agrees(function, torch.randn(1, 1, 3, 3), torch.tensor([25.0, 35.0, -1.256]), by=by, tolerance=1e-6)


def test_a_dynamic_length_is_resized_in_double_precision():
    def shrink(x):
        return F.interpolate(x, scale_factor=1 / 300, mode="linear")

    program = compiled(shrink, dynamic=True)
    for frames in (5, 396):
        assert_same(program(x := torch.randn(1, 2, frames * 300)), shrink(x), 1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_fused_attention_masks_as_the_model_does(dtype):
    def function(q, k, v, hidden):
        scores, lowest = q @ k.mT, torch.finfo(dtype).min
        masked = [scores.masked_fill(hidden, fill) for fill in (-INF, lowest, -1.0)]
        return [each.softmax(-1) @ v for each in (*masked, scores + hidden.to(dtype) * lowest)]

    q, k, v = torch.randn(3, 2, 2, 4, dtype=dtype)
    k[0, 1] = NAN
    hidden = torch.tensor([[False, True], [True, True]])
    agrees(function, q, k, v, hidden, tolerance=8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_path_of_the_stock_encoder_layer(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3]) if norm_first else None
    assert_same(compiled(layer)(x, None, padding), layer(x, None, padding))


def test_the_modes_of_torch_compile_are_accepted():
    assert torch.compile(lambda x: x + 1, backend="tilefwk", mode="reduce-overhead")(torch.ones(1)) == 2


@pytest.mark.parametrize("by", [exported, compiled])
def test_a_refusal_names_what_the_model_calls(by):
    def function(x):
        return torch.linalg.inv(x), torch.special.airy_ai(x)

    with pytest.raises(Exception, match=r"inv, which needs aten.linalg_inv_ex(?s:.*)  aten.special_airy_ai"):
        by(function, torch.ones(2, 2))(torch.ones(2, 2))
