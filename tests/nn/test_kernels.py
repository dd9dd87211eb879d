"""Every kernel of tilefwk.nn against PyTorch in float64, on every back end."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F

import tilefwk as tw
from tests.nn import sequences as seq
from tests.nn.experts import dispatched, grouped, mixed_experts, quantized, routed, routed_by_groups
from tests.nn.sequences import rotated
from tests.nn.test_windows import CASES as POOLS_AND_RESIZES
from tests.vendor.support import check_device_headers, needs_toolchain
from tilefwk import nn
from tilefwk.testing import assert_close

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


@dataclass(frozen=True)
class Case:
    """`arguments(normal)` makes the inputs, where `normal(*shape)` gives random floats of the dtype under test."""

    kernel: str
    arguments: Callable
    expected: Callable
    call: Callable | None = None  # None passes the arguments to the kernel as they are.
    variant: str = ""
    rounds_twice: bool = False  # Then its error is relative to the inputs, which are near 1, and not to the result.
    atol: float = 0  # For a kernel that quantises on the way, where a rounding can tip a value to the next step.

    def __str__(self):
        return f"{self.kernel}-{self.variant}" if self.variant else self.kernel

    def ours(self, *arguments):
        results = (self.call or getattr(nn, self.kernel))(*arguments)
        return results if isinstance(results, tuple) else (results,)


def ints(high, *shape, low=0, dtype=torch.int32):
    return torch.randint(low, high, shape, dtype=dtype)


def sdpa(q, k, v, mask=None, **options):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)


def qkv(normal, queries, keys):
    return normal(2, 4, queries, 24), normal(2, 2, keys, 24), normal(2, 2, keys, 40)


def padding_mask(queries, keys):
    """It hides every key from some queries, and the whole first block of keys from others."""
    mask = torch.rand(2, 1, queries, keys) < 0.7
    mask[0, :, :3], mask[1, :, 5, :260] = False, False
    return mask


def additive(mask, normal):
    return normal(*mask.shape).masked_fill(~mask, -torch.inf)


def with_state(kernel, position, **options):
    """The result of a kernel that changes one argument, and that argument."""

    def call(*arguments):
        state = tw.asarray(arguments[position], copy=True)
        return kernel(*arguments[:position], state, *arguments[position + 1 :], **options), state

    return call


def updated_caches(k_cache, v_cache, k, v, slots):
    caches = tw.asarray(k_cache, copy=True), tw.asarray(v_cache, copy=True)
    nn.update_kv_cache(*caches, k, v, slots)
    return caches


def with_slots(cache_, new, slots):
    return cache_.flatten(0, 1).index_put((slots,), new).view_as(cache_)


def addends(normal):
    """Eighths, so that their sums are exact in every dtype. One row adds up to 0."""
    x, residual = ((normal(7, 513) * 8).round() / 8 for _ in range(2))
    x[2] = -residual[2]
    return x, residual, normal(513)


def labelled(normal, batch, classes, *rest):
    labels = ints(classes, batch, *rest, dtype=torch.int64)
    labels[::5] = -100
    return normal(batch, classes, *rest) * 9, labels


def loss_case(variant, arguments, **options):
    expected, ours = (partial(each.cross_entropy, **options) for each in (F, nn))
    return Case("cross_entropy", arguments, expected, ours, variant)


def weights_only(normal, rows, inputs, *groups, high=128):
    """x, then the weight, scale, zero point and bias of a layer whose results are near 1."""
    weight, zero_point = (ints(high, 45, *shape, low=-high, dtype=torch.int8) for shape in ((inputs,), groups))
    return normal(*rows, inputs), weight, normal(45, *groups) / high / inputs**0.5 / 2, zero_point, normal(45)


def dequantized_linear(x, weight, scale, zero_point=0, bias=None):
    groups = weight.double().unflatten(1, (scale[0].numel(), -1))
    zero_point = zero_point.view(45, -1, 1) if torch.is_tensor(zero_point) else zero_point
    return F.linear(x, ((groups - zero_point) * scale.view(45, -1, 1)).flatten(1), bias)


def with_int4(x, weight, *others):
    return nn.quantized_linear(x, tw.astype(weight, tw.int4), *others)


def route_by_groups(logits, bias=None):
    scoring = "softmax" if bias is None else "sigmoid"
    return nn.moe_route(logits, 3, scoring=scoring, bias=bias, groups=4, top_groups=2, scale=2.5)


def layer_of_experts(normal, quantized):
    """Expert 0 has more rows than a block, and expert 4 has none."""
    experts = torch.stack([torch.zeros(131, dtype=torch.int32), ints(4, 131, low=1)], 1)
    shapes, mixing = ((5, 80, 70), (5, 70, 40)), normal(131, 2) / 2
    if not quantized:
        return normal(131, 70), *(normal(*shape) / 12 for shape in shapes), mixing, experts
    weights = (ints(128, *shape, low=-128, dtype=torch.int8) for shape in shapes)
    return normal(131, 70), *weights, mixing, experts, *((normal(*shape[:2]) / 9).float() / 100 for shape in shapes)


def sampling(normal):
    """The rows with no top-k can give only their likeliest token."""
    logits, top_k = normal(6, 1100), torch.tensor([50, 7, 1, 300, 0, 1100], dtype=torch.int32)
    logits[4, 1090] = 5
    return logits, torch.tensor([1, 0.5, 2, 1.5, 1, 0]), top_k, torch.tensor([0.9, 0.6, 1, 1, 0.01, 1])


def sampled(logits, temperature, top_k, top_p):
    ordered, tokens = logits.sort(descending=True, stable=True)
    is_cut = torch.arange(logits.shape[1]) >= top_k.masked_fill(temperature * top_k == 0, 1)[:, None]
    odds = (ordered / temperature.clamp(min=0.1)[:, None]).masked_fill(is_cut, -torch.inf).softmax(-1)
    likelier = ((ordered[:, None] > ordered[..., None]) * odds[:, None]).sum(-1)
    totals = (odds * (likelier < top_p[:, None])).cumsum(-1)
    uniforms = torch.from_dlpack(tw.random_uniform(5, (len(logits), 128)))[:, :1]
    return tokens.gather(1, torch.searchsorted(totals, uniforms * totals[:, -1:], right=True))[:, 0]


def convolution(name, *sizes):
    """With a stride of 2 and padding."""
    return Case(
        name,
        lambda n: [n(2, 5, *sizes), n(5, 5, *[3] * len(sizes)) / 8, n(5)],
        lambda *a: getattr(F, name)(*a, 2, 1),
        lambda *a: getattr(nn, name)(*a, 2, 1),
    )


CASES = [
    *(convolution(f"conv{kind}{rank}d", *(19, 6, 4)[:rank]) for kind in ("", "_transpose") for rank in (1, 2, 3)),
    Case("softmax", lambda n: [n(3, 7, 101) * 9], lambda x: x.softmax(-1)),
    Case("softmax", lambda n: [n(3, 37, 5)], lambda x: x.softmax(1), lambda x: nn.softmax(x, axis=1), "middle"),
    Case("log_softmax", lambda n: [n(7, 513) * 50], lambda x: x.log_softmax(-1)),
    Case("logcumsumexp", lambda n: [n(3, 7) * 99], lambda x: x.logcumsumexp(-1)),
    Case("sample", sampling, sampled, lambda logits, *settings: nn.sample(logits, 5, *settings)),
    Case("layer_norm", lambda n: [n(2, 7, 513) + 3, n(513), n(513)], lambda x, w, b: F.layer_norm(x, [513], w, b)),
    Case("layer_norm", lambda n: [n(7, 3, 9), n(3, 9)], lambda x, w: F.layer_norm(x, [3, 9], w), variant="two axes"),
    Case("rms_norm", lambda n: [n(7, 513) * 300, n(513)], lambda x, w: F.rms_norm(x, [513], w, 2.0**-23)),
    Case("gelu", lambda n: [n(7, 301) * 4], F.gelu),
    Case(
        "gelu", lambda n: [n(7, 301) * 4], lambda x: F.gelu(x, approximate="tanh"), lambda x: nn.gelu(x, "tanh"), "tanh"
    ),
    Case("silu", lambda n: [n(7, 301) * 40], F.silu),
    Case("swiglu", lambda n: [n(7, 301), n(7, 301)], lambda gate, up: F.silu(gate) * up),
    Case("linear", lambda n: [n(2, 19, 70), n(45, 70) / 8, n(45)], F.linear),
    Case("linear", lambda n: [n(70), n(45, 70) / 8], F.linear, variant="vector"),
    Case("embedding", lambda n: [ints(50, 3, 7, dtype=torch.int64), n(50, 45)], F.embedding),
    Case("rope", lambda n: [n(2, 3, 19, 44), n(19, 22), n(19, 22)], rotated),
    Case(
        "rope",
        lambda n: [n(2, 19, 3, 44), n(19, 1, 10), n(19, 1, 10)],
        lambda *a: rotated(*a, interleaved=True),
        lambda *a: nn.rope(*a, interleaved=True),
        "interleaved and partial",
    ),
    Case("attention", lambda n: qkv(n, 33, 300), sdpa, rounds_twice=True),
    Case(
        "attention",
        lambda n: qkv(n, 290, 141),
        lambda *a: sdpa(*a, is_causal=True, scale=0.3),
        lambda *a: nn.attention(*a, causal=True, scale=0.3),
        "causal",
        rounds_twice=True,
    ),
    Case(
        "attention",
        lambda n: [*qkv(n, 133, 300), padding_mask(133, 300)],
        lambda q, k, v, mask: sdpa(q, k, v, mask.tril()),
        lambda q, k, v, mask: nn.attention(q, k, v, causal=True, mask=mask),
        "causal and masked",
        rounds_twice=True,
    ),
    Case(
        "attention",
        lambda n: [*qkv(n, 33, 300), additive(padding_mask(33, 300), n)],
        sdpa,
        lambda q, k, v, mask: nn.attention(q, k, v, mask=mask),
        "additive",
        rounds_twice=True,
    ),
    Case(
        "attention",
        lambda n: qkv(n, 150, 700),
        lambda *a: seq.plain_attention(*a, 550, (530, 9), 1.5),
        lambda *a: nn.attention(*a, align="lower_right", window_size=(530, 9), softcap=1.5, return_lse=True),
        "window and cap",
        rounds_twice=True,
    ),
    Case(
        "attention",
        lambda n: qkv(n, 3, 2100),
        lambda *a: seq.plain_attention(*a, 2097, (-1, 0)),
        lambda *a: nn.attention(*a, causal=True, align="lower_right", return_lse=True),
        "few queries",
        rounds_twice=True,
    ),
    Case(
        "attention_backward",
        lambda n: seq.with_forward(n, *qkv(n, 150, 140), first=-10, window=(100, 0), softcap=2.0),
        lambda *a: seq.gradients(*a[:4], first=-10, window=(100, 0), softcap=2.0),
        lambda *a: nn.attention_backward(*a, causal=True, align="lower_right", window_size=(100, -1), softcap=2.0),
        rounds_twice=True,
    ),
    Case(
        "paged_attention",
        lambda n: seq.paged(n, 4, [37, 0, 16, 1]),
        lambda *a: seq.decoded(*a)[0],
        rounds_twice=True,
    ),
    Case(
        "paged_attention",
        lambda n: seq.paged(n, 2, [1500, 70], 96),
        lambda *a: seq.decoded(*a, window=(1300, 0)),
        lambda *a: nn.paged_attention(*a, window_size=(1300, 0), return_lse=True),
        "split and windowed",
        rounds_twice=True,
    ),
    Case(
        "paged_attention",
        seq.int8_pages,
        lambda q, k, v, table, lengths, scale: seq.decoded(q, k * scale, v.double() / 32, table, lengths)[0],
        lambda *a: nn.paged_attention(*a[:-1], k_scale=a[-1], v_scale=1 / 32),
        "int8",
        rounds_twice=True,
    ),
    Case(
        "varlen_attention",
        lambda n: [n(150, 4, 24), n(700, 2, 24), n(700, 2, 40), *torch.tensor([[0, 9, 9, 150], [0, 4, 30, 700]])],
        lambda q, k, v, own, keys: seq.ragged_attention(*map(seq.split_at, (q, k, v), (own, keys, keys))),
        lambda *a: nn.varlen_attention(*a, causal=True, return_lse=True),
        rounds_twice=True,
    ),
    Case(
        "varlen_attention",
        lambda n: [*seq.paged(n, 40, [37, 5, 600], 48), torch.tensor([0, 37, 37, 40])],
        lambda q, k, v, table, lengths, own: seq.ragged_attention(
            seq.split_at(q, own), *(seq.sequences_in(x, table, lengths) for x in (k, v))
        )[0],
        lambda *a: nn.varlen_attention(*a[:3], a[5], causal=True, block_table=a[3], seqused_k=a[4]),
        "over pages",
        rounds_twice=True,
    ),
    Case(
        "mla_decode",
        seq.latent_pages,
        lambda q, cache_, *a: seq.decoded(q, cache_[:, :, None], cache_[:, :, None, :24], *a)[0],
        lambda *a: nn.mla_decode(*a, 24),
        rounds_twice=True,
    ),
    Case("mla_prolog", seq.prolog_inputs, seq.prolog, with_state(nn.mla_prolog, 9), rounds_twice=True),
    Case(
        "sparse_attention",
        seq.chosen_rows,
        seq.sparse,
        lambda *a: nn.sparse_attention(*a, 24, return_lse=True),
        rounds_twice=True,
    ),
    Case(
        "topk_indexer",
        lambda n: [n(2, 3, 5, 24).round(), n(2, 530, 24).round(), n(2, 3, 5).round()],  # Exact, and full of ties.
        lambda *a: (seq.best_keys(*a, 40), seq.best_keys(*a, 533)),
        lambda *a: (nn.topk_indexer(*a, 40), nn.topk_indexer(*a, 533)),
    ),
    Case(
        "gated_delta_rule",
        lambda n: seq.delta_inputs(n, 2, 150),
        seq.delta_steps,
        lambda *a: nn.gated_delta_rule(*a[:-1], initial_state=a[-1]),
        rounds_twice=True,
    ),
    Case(
        "gated_delta_rule_step",
        lambda n: seq.delta_inputs(n, 3),
        seq.delta_step,
        with_state(nn.gated_delta_rule_step, 5),
    ),
    Case(
        "causal_conv1d_update",
        lambda n: [n(3, 70), n(3, 70, 4), n(70, 4), n(70)],
        seq.convolved,
        with_state(nn.causal_conv1d_update, 1, activation="silu"),
    ),
    Case(
        "update_kv_cache",
        lambda n: [n(4, 12, 2, 24), n(4, 12, 2, 9), n(5, 2, 24), n(5, 2, 9), torch.randperm(48)[:5]],
        lambda k_cache, v_cache, k, v, slots: (with_slots(k_cache, k, slots), with_slots(v_cache, v, slots)),
        updated_caches,
    ),
    loss_case("of each row", lambda n: labelled(n, 19, 1001), reduction="none"),
    loss_case("weighted and smoothed", lambda n: [*labelled(n, 7, 21, 5, 9), n(21).abs()], label_smoothing=0.1),
    loss_case("probabilities", lambda n: [n(45), n(45).softmax(0), n(45).abs()], reduction="sum", label_smoothing=0.2),
    Case("add_rms_norm_quantize", addends, lambda x, r, w: (*quantized(F.rms_norm(x + r, [513], w, 2.0**-23)), x + r)),
    Case("quantize", lambda n: [n(7, 101) * torch.arange(7)[:, None]], quantized),
    Case(
        "scaled_matmul",
        lambda n: [
            *(ints(128, *s, low=-128, dtype=torch.int8) for s in ((19, 70), (70, 45))),
            n(19) / 99,
            n(45) / 999,
            n(45),
        ],
        lambda a, b, a_scale, b_scale, bias: (a.double() * a_scale[:, None]) @ (b.double() * b_scale) + bias,
        lambda *a: nn.scaled_matmul(*a, out_dtype=a[-1].dtype),
    ),
    Case("quantized_linear", lambda n: weights_only(n, (2, 3), 301)[:3], dequantized_linear, variant="digits"),
    Case(
        "quantized_linear",
        lambda n: weights_only(n, (), 768, 6, high=8),
        dequantized_linear,
        with_int4,
        "digits by groups of int4",
        rounds_twice=True,
    ),
    Case(
        "quantized_linear",
        lambda n: weights_only(n, (43,), 90, 3, high=8),
        dequantized_linear,
        with_int4,
        "widened",
        rounds_twice=True,
    ),
    Case(
        "moe_route",
        lambda n: [n(19, 10)],
        lambda x: (*routed(x, True), *routed(x, False)),
        lambda x: (*nn.moe_route(x, 3), *nn.moe_route(x, 3, normalize=False)),
    ),
    Case("moe_route", lambda n: [n(2, 37, 24), n(24) / 4], routed_by_groups, route_by_groups, "groups and a bias"),
    Case("moe_route", lambda n: [n(37, 24)], routed_by_groups, route_by_groups, "groups"),
    Case("fused_experts", partial(layer_of_experts, quantized=False), mixed_experts, rounds_twice=True),
    Case("fused_experts", partial(layer_of_experts, quantized=True), mixed_experts, variant="W8A8", atol=0.02),
    Case(
        "grouped_matmul",
        lambda n: [n(70, 40), n(3, 50, 40) / 6, torch.tensor([0, 61, 2]), n(3, 50)],
        lambda x, weights, *others: grouped(x, weights.mT, *others),
        lambda x, weights, *others: nn.grouped_matmul(x, weights.mT, *others),
        "transposed, with a bias",
    ),
    Case("moe_dispatch", lambda n: [n(19, 45), ints(5, 19, 2)], dispatched, lambda x, e: nn.moe_dispatch(x, e, 6)),
    Case("grouped_matmul", lambda n: [n(290, 40), n(4, 40, 270) / 6, torch.tensor([3, 0, 200, 70])], grouped),
    Case(
        "moe_combine",
        lambda n: [n(38, 45), torch.randperm(38).view(19, 2), n(19, 2)],
        lambda y, places, weights: torch.einsum("tkd,tk->td", y[places], weights),
    ),
]


@cache
def problem(case, dtype):
    torch.manual_seed(0)
    arguments = list(case.arguments(lambda *shape: torch.randn(shape).to(dtype)))
    expected = case.expected(*(x.double() if x.is_floating_point() else x for x in arguments))
    return arguments, expected if isinstance(expected, tuple) else (expected,)


def check(case, dtype, results):
    atol = max(torch.finfo(dtype).eps, 1e-5) if case.rounds_twice else case.atol or None
    for result, expected in zip(results, problem(case, dtype)[1], strict=True):
        assert_close(result, expected, atol=atol)
    if case.kernel not in ("quantize", "add_rms_norm_quantize", "moe_route", "topk_indexer", "sample"):
        assert tw.asarray(results[0]).dtype is tw.asarray(torch.empty(0, dtype=dtype)).dtype


def test_every_kernel_has_a_case():
    in_test_minifloats = {"quantize_mx", "block_scaled_matmul"}
    elsewhere = {name for name, *_ in POOLS_AND_RESIZES} | in_test_minifloats
    assert {case.kernel for case in CASES} | elsewhere == set(nn.__all__)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_called_on_arrays(case, dtype):
    check(case, dtype, case.ours(*problem(case, dtype)[0]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_in_the_simulator(case, dtype):
    check(case, dtype, tw.jit(lambda arguments: case.ours(*arguments))(problem(case, dtype)[0]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@needs_toolchain
def test_with_the_vendors_headers(dtype):
    @tw.jit(backend="pto-cpu")
    def every_kernel(arguments):  # A build costs seconds, so the cases share one.
        return [case.ours(*each) for case, each in zip(CASES, arguments, strict=True)]

    arguments = [problem(case, dtype)[0] for case in CASES]
    check_device_headers(every_kernel.compile(arguments).source)
    for case, results in zip(CASES, every_kernel(arguments), strict=True):
        check(case, dtype, results)
