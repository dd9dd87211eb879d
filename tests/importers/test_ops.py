"""ATen ops and torch.nn layers against PyTorch, on the simulator."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilefwk as tw
from tests.importers.support import assert_same, check, export

torch.manual_seed(0)
X, Y = torch.randn(2, 3, 5, 8)
N = torch.randint(-9, 10, (3, 5, 8))
INDEX = torch.randint(5, (2, 4, 7))
IMAGE = torch.randn(2, 4, 9, 10)
SPECIAL = torch.tensor([float("nan"), float("inf"), -float("inf"), 0.0, -0.0, 2.5, -3.5])
GAPS = N.float().masked_fill(N > 6, torch.nan)


def each(*functions):
    return lambda *args: [function(*args) for function in functions]


def in_place(x, y):
    z = x.clone()
    z[:, 1:3] += y[:, :2]
    z[0, :, ::2] = 7
    z[z > 1] = -1
    return z.transpose(0, 1).mul_(2), z


def trained(module):
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return module


CASES = {
    "unary": (each(torch.exp, torch.tanh, torch.erf, torch.sin, torch.neg, torch.sigmoid, torch.atan, torch.log1p), X),
    "special values": (each(torch.sign, torch.round, torch.relu, torch.isnan, torch.isinf, torch.logical_not), SPECIAL),
    "binary": (each(torch.div, torch.fmod, torch.remainder, torch.max, torch.rsub, torch.atan2, torch.hypot), X, Y),
    "scalars": (lambda x: (2 - x, 2 / x, 2**x, x**3, torch.add(x, x, alpha=3), x.clamp(max=0.5), x // 0.25), X),
    "integers": (lambda n: (n // 3, n % -3, n.fmod(4), n.div(-4, rounding_mode="trunc"), n / 2, ~n, n << 2), N.int()),
    "int64": (lambda n: (n + 2**40, n * n, n > 0.5, n & 5, n.float(), n.bool(), n.sum(), n.cumsum(1), n.abs()), N),
    "divisors": (lambda n: (n.gcd(n[0] * 6), n.lcm(n[1].char())), N.short()),
    "promotion": (lambda x, n: (x * n, x > n, (x > 0) + (n > 0), (x > 0) * 3, torch.where(n > 0, n, 0.5)), X, N),
    "creation": (
        lambda x: (torch.arange(2, 11, 3), torch.eye(3), x.new_ones(2), torch.full_like(x, 2), torch.linspace(0, 1, 5)),
        X,
    ),
    "activations": (
        each(
            F.gelu, F.silu, F.elu, F.leaky_relu, F.softplus, F.hardswish, F.mish, F.relu6, F.glu, F.logsigmoid, F.selu
        ),
        X,
    ),
    "softmax": (lambda x: (x.softmax(1), x.log_softmax(-1), x.logsumexp(0), F.normalize(x)), X),
    "reductions": (
        lambda x: (
            x.sum(),
            x.mean((0, 2)),
            x.prod(1),
            x.amax(0, True),
            x.min(),
            tuple(x.max(1)),
            x.argmin(),
            x.argmax(2),
        ),
        X,
    ),
    "moments": (lambda x: (x.var(), x.std(1, keepdim=True), torch.var_mean(x, 2, correction=0), x.norm(1, 1)), X),
    "counts": (lambda x: ((x > 0).sum(1), (x > 0).cumsum(-1), (x > 2).any(), (x > -1).all(2)), X),
    "running extremes": (lambda x, n: (*x.cummax(1), *x.cummin(0), *n.cummax(-1), *(n > 0).cummin(1)), GAPS, N),
    "running products": (lambda x, n: (x.cumprod(1), n.cumprod(-1), n.int().cumprod(0, dtype=torch.float32)), X, N),
    "products of integers": (lambda n: ((n * 99991 | 1).prod(), n[:0].int().prod(0, True)), N[0, :2, :4]),
    "logcumsumexp": (
        lambda x, s: (
            (x * 200).logcumsumexp(-1),
            x.logcumsumexp(1),
            s[:, None].expand(7, 3).logcumsumexp(1),
            s.flip(0).logcumsumexp(0),
        ),
        X,
        SPECIAL,
    ),
    "medians": (
        lambda x, g: (
            *x.median(-1),
            x.median(),
            *x.kthvalue(2, 1, True),
            *g.median(1, True),
            g.nanmedian(),
            g.nanmedian(0)[0],
            g.median(),
            g[:0].median(),
            g.kthvalue(7)[0],
        ),
        X,
        GAPS + X,
    ),
    "searches": (
        lambda n, x, g: (
            torch.searchsorted(n.sort()[0], g, right=True),
            torch.searchsorted(n[0, 0], n, sorter=n[0, 0].argsort(), out_int32=True),
            torch.searchsorted(x[0, 0].sort()[0], 0.5, side="right"),
            torch.bucketize(g, n[0, 0].sort()[0]),
        ),
        N,
        X,
        GAPS,
    ),
    "sorts": (lambda x: (*x.sort(1, True), *x.topk(3), x.argsort(0), *x.topk(2, 1, largest=False)), X),
    "views": (
        lambda x: (
            x.flatten(1),
            x.unflatten(2, (2, -1)),
            x.mT,
            x[None].squeeze(),
            x[1, -3:, ::3],
            x[:, :1].expand(-1, 4, 8),
        ),
        X,
    ),
    "pieces": (lambda x: (x.split(3, 2), x.split([1, 4], 1), x.chunk(2, 1), x.unbind(), x.narrow(1, 1, 2)), X),
    "joins": (
        lambda x, y: (
            torch.cat([x, y], -1),
            torch.cat([x, y[:, :2], x], 1),
            torch.stack([x, y], 2),
            torch.stack([-y, x], -1).flatten(-2) * 2,
            torch.stack([x > 0, y > 0], -1),
            x.repeat(2, 1, 1, 2),
        ),
        X,
        Y,
    ),
    "moves": (lambda x: (x.flip(0, 2), x.roll(2, 1), x.tril(1), x.diagonal(1, 1, 2), x.repeat_interleave(2, 1)), X),
    "pads": (lambda x: [F.pad(x, (1, -2, 0, 3), value=2), *(F.pad(x, (2, 1), m) for m in ("reflect", "replicate"))], X),
    "gathers": (
        lambda x, i: (x.gather(1, i), x[:, i[0]], x[i[0, 0] % 3, i[1, 0]], x.index_select(2, i[0, 0])),
        X,
        INDEX,
    ),
    "scatters": (
        lambda x, y, i: (x.scatter(1, i, 3.0), x.scatter_add(1, i, y), x.index_add(1, i[0, 0, :5], y), F.one_hot(i, 5)),
        X,
        Y,
        INDEX,
    ),
    "scatters that combine": (
        lambda x, y, n, i: [
            result
            for how in ("sum", "prod", "mean", "amax", "amin")
            for own in (True, False)
            for result in (
                x.scatter_reduce(1, i, y, how, include_self=own),
                n.index_reduce(2, i[0, 0], n[..., :7], how, include_self=own)
                if how != "sum"
                else n.index_add(0, i[0, 0, :3] % 3, n, alpha=-2),
            )
        ],
        X,
        Y,
        N,
        INDEX,
    ),
    "writes in place": (in_place, X, Y),
    "products": (
        lambda x, y: (
            x @ y.mT,
            x[0] @ y[0, 0],
            torch.einsum("bij,bkj->ik", x, y),
            x[0].addmm(x[1, :, :5], y[0], beta=2),
        ),
        X,
        Y,
    ),
    "integer products": (
        lambda n, a: (n @ n.mT, n[0, :, :5].addmm(n[1], n[2].T, beta=3), a[:, 0].addbmm(a, a.mT[..., :3, :], alpha=2)),
        N * 1000003 + 1,
        N[:, :3, :3].int(),
    ),
    "special functions": (
        lambda x, n: (x.lgamma(), x.digamma(), x.polygamma(2), (x / 4).erfinv(), x.abs().igammac(n.abs()), x.i0()),
        X[0],
        N[0].float(),
    ),
    "polynomials": (
        lambda x, n: (
            torch.special.legendre_polynomial_p(x, n),
            torch.special.hermite_polynomial_he(x, 5),
            torch.special.shifted_chebyshev_polynomial_u(x.abs(), n.float()),
        ),
        X[0].tanh(),
        N[0],
    ),
    "parts of floats": (
        lambda s, x: (
            *s.frexp(),
            *x.frexp(),
            x.ldexp(torch.tensor(200)),
            s.angle(),
            s.fmax(s.flip(0)),
            s.view(torch.int16),
        ),
        SPECIAL,
        torch.tensor([1e-40, -(2.0**-100), 3e38]),
    ),
    "spacings": (
        lambda x: (torch.logspace(-2, 2, 5), torch.logspace(0, 3, 4, dtype=torch.int32), torch.linspace(x, 3, 6)),
        X[0, 0, 0],
    ),
    "writes in order": (
        lambda x, y, i: (
            x.masked_scatter(y > 0, y),
            x.masked_scatter(y[..., :1] > 0, y),
            x.put(i, y[0, 0].repeat(7), True),
        ),
        X,
        Y,
        INDEX,
    ),
    "runs": (
        lambda n: (
            *n.mode(-1),
            (n > 7).nonzero_static(size=9),
            torch.tril_indices(4, 3, -1),
            torch.triu_indices(2, 5, 1),
            torch.segment_reduce(n[0].float(), "mean", lengths=torch.tensor([2, 0, 3])),
            torch.tensor([2, 0, 3]).repeat_interleave(n.new_tensor([1, 0, 3]), output_size=4),
        ),
        N,
    ),
    "bags": (
        lambda x, i, starts: [
            F.embedding_bag(i, x, starts, mode="sum", per_sample_weights=i * 0.5),
            F.embedding_bag(i, x, starts, mode="max", padding_idx=1),
            F.embedding_bag(i.view(2, 14), x.clone(), max_norm=2.0),
        ],
        X[0],
        INDEX[0].flatten(),
        torch.tensor([0, 3, 3, 20, 28]),
    ),
    "distances": (lambda x, y: (torch.cdist(x, y[0], 1), F.pdist(x[0]), F.bilinear(x[0, :, :5], y[0], x)), X, Y),
    "sampling": (
        lambda x, grid: (
            F.grid_sample(x[None], grid, align_corners=False),
            F.grid_sample(x[None], grid, "nearest", "reflection", True),
            F.interpolate(x, (4, 13), mode="bicubic", antialias=True),
        ),
        IMAGE,
        X.reshape(1, 2, 4, 5, 3),
    ),
    "loss": (lambda x, i: F.cross_entropy(x[0], i[0, 0, :5]), X, INDEX),
    "layer norm": (trained(nn.LayerNorm((5, 8))), X),
    "rms norm": (trained(nn.RMSNorm(8)), X),
    "group norm": (trained(nn.GroupNorm(2, 4)), IMAGE),
    "large group norm": (trained(nn.GroupNorm(2, 26)), torch.randn(1, 26, 61, 65) + torch.arange(26.0)[:, None, None]),
    "batch norm": (trained(nn.BatchNorm2d(4)), IMAGE),
    "instance norm": (trained(nn.InstanceNorm2d(4, affine=True)), IMAGE),
    "conv1d": (nn.Conv1d(5, 6, 3, padding="same"), X),
    "conv2d": (nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2)), IMAGE),
    "conv2d of one image": (nn.Conv2d(4, 6, 3), IMAGE[0]),
    "conv3d": (nn.Conv3d(2, 3, 2, padding=1), IMAGE[None]),
    "grouped conv": (nn.Conv2d(4, 6, 3, groups=2), IMAGE),
    "depthwise conv": (nn.Conv2d(4, 4, 3, 2, 1, groups=4), IMAGE),
    "transposed conv": (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), IMAGE),
    "max pool": (lambda x: (F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, ceil_mode=True, return_indices=True)), IMAGE),
    "average pool": (
        lambda x: (F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool1d(x[0], 2)),
        IMAGE,
    ),
    "adaptive pool": (lambda x: (F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (4, 3))), IMAGE),
    "resize": (
        lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, (4, 7), mode="bilinear"), F.pixel_shuffle(x, 2)),
        IMAGE[:1, :, :3, :4],
    ),
    "encoder": (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), X),
    "decoder": (nn.TransformerDecoderLayer(8, 2, 16), X, Y),
    "lstm": (nn.LSTM(8, 4), X),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_pytorch(name):
    check(*CASES[name])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_in_16_bits(dtype):
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 4)).to(dtype)
    check(model, X.to(dtype), tolerance=4 * torch.finfo(dtype).eps)


def test_an_image_may_have_any_size():
    model = nn.Sequential(nn.Conv2d(4, 8, 3, 2, 1), nn.MaxPool2d(2, ceil_mode=True), nn.AdaptiveAvgPool2d(1))
    program = tw.from_torch(export(model, IMAGE, dynamic=[(0, 2, 3)]))
    for shape in ((1, 4, 7, 12), (3, 4, 16, 9)):
        assert_same(program(x := torch.randn(shape)), model(x))


def test_arithmetic_on_sizes():
    def function(x):
        n = x.shape[0]
        return x[n // 2 :] / n**0.5, x.reshape(2 * n, 4), torch.arange(n + 1), n * 3

    program = tw.from_torch(export(function, torch.randn(6, 8), dynamic=[(0,)]))
    assert_same(program(x := torch.randn(9, 8)), function(x))


def test_what_a_mask_picks_may_be_computed_with():
    def function(x, w):
        out, (rows,) = x.clone(), torch.where(x[:, 0] > 0)
        out[x > 1] *= 2
        return out.index_add(0, rows, x[rows] @ w), x.masked_select(x[0] > 0).exp().sum(), (x > 1).nonzero().sum(0)

    w = torch.randn(8, 8)
    program = tw.from_torch(export(function, X[0], w, dynamic=[(0,), ()]))
    for x in (torch.randn(37, 8), -torch.rand(4, 8)):
        assert_same(program(x, w), function(x, w))


def test_frames_by_strides_take_any_length():
    def function(x):
        return x.as_strided((x.shape[0], (x.shape[1] - 4) // 2 + 1, 4), (x.stride(0), 2, 1)) + 0

    program = tw.from_torch(export(function, torch.randn(3, 12), dynamic=[(0, 1)]))
    assert_same(program(x := torch.randn(2, 17)), function(x))


def test_a_number_may_be_outside_the_range_of_float16():
    check(lambda x: (x * 1e5, (x * 1e3) / 1e5), torch.tensor([1e-3, -0.25], dtype=torch.float16), tolerance=1e-6)


def test_squeeze_never_keeps_an_axis_that_pytorch_drops():
    program = tw.from_torch(export(torch.squeeze, torch.ones(3, 1, 2), dynamic=[(0,)]))
    assert program(torch.ones(5, 1, 2)).shape == (5, 2)
    with pytest.raises(tw.ShapeError, match="squeeze would drop axis 0"):
        program(torch.ones(1, 1, 2))


def test_scans_and_medians_take_any_length():
    def function(x):
        return x.logcumsumexp(1), *x.cummax(1), *x.median(1)

    program = tw.from_torch(export(function, X[0], dynamic=[(0, 1)]))
    for shape in ((2, 2), (3, 37)):
        assert_same(program(x := torch.randn(shape)), function(x))
