"""Symbolic and empty sizes, hidden values and refusals."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilefwk as tw
from tests.nn import sequences as seq
from tests.nn.experts import mixed_experts, routed_by_groups
from tests.passes.support import eager_and_sim, reads_on_the_host
from tilefwk import nn
from tilefwk.testing import assert_close


def ones(*shape):
    return np.ones(shape, np.float32)


@tw.jit
def causal_attention(
    q: tw.Tensor[tw.float32, "B", "H", "S", 16],
    k: tw.Tensor[tw.float32, "B", "G", "T", 16],
    v: tw.Tensor[tw.float32, "B", "G", "T", 16],
):
    return nn.attention(q, k, v, causal=True)


def test_a_small_batch_is_decoded_in_as_many_parts_as_there_are_cores():
    generator = torch.Generator().manual_seed(0)
    q, cache = torch.randn(4, 128, 48, generator=generator), torch.randn(44, 96, 48, generator=generator)
    table = torch.randperm(44, generator=generator).reshape(4, 11).int()
    lengths = torch.tensor([1056, 700, 193, 1], dtype=torch.int32)
    decode = tw.jit(lambda *arguments: nn.mla_decode(*arguments, 32))
    found = decode(q, cache, table, lengths)
    for b, length in enumerate(lengths):
        keys = cache[table[b]].flatten(0, 1)[:length]
        torch.testing.assert_close(found[b], F.scaled_dot_product_attention(q[b], keys, keys[:, :32]))
    assert decode.compile(q, cache, table, lengths).profile(q, cache, table, lengths).launches == 2
    assert tw.parts_per_trip(4) == 1


def test_the_sequences_of_a_last_wave_are_split_over_its_idle_cores():
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(13, heads, keys, 16, generator=generator) for heads, keys in ((4, 1), (2, 1100), (2, 1100)))
    assert_close(tw.jit(nn.attention)(q, k, v), F.scaled_dot_product_attention(q, k, v, enable_gqa=True))

    cache, table = torch.randn(40, 128, 48, generator=generator), torch.randint(40, (27, 9), generator=generator).int()
    q, lengths = torch.randn(27, 8, 48, generator=generator), torch.tensor([70] * 23 + [1152, 1152, 1, 600]).int()
    found = tw.jit(lambda *arguments: nn.mla_decode(*arguments, 32))(q, cache, table, lengths)
    for b, length in enumerate(lengths):
        keys = cache[table[b]].flatten(0, 1)[:length]
        torch.testing.assert_close(found[b], F.scaled_dot_product_attention(q[b], keys, keys[:, :32]))


def test_a_window_over_pages_in_a_small_batch_takes_little_workspace():
    generator = torch.Generator().manual_seed(0)
    q, cache = torch.randn(2, 3, 16, generator=generator), torch.randn(30, 128, 1, 16, generator=generator)
    table, lengths = torch.randint(30, (2, 17), generator=generator).int(), torch.tensor([2100, 333]).int()
    arguments = q, cache, cache, table, lengths
    program = tw.jit(partial(nn.paged_attention, window_size=(700, 0))).compile(*arguments)
    assert program.tiles.workspace_size < 2**21
    assert_close(program(*arguments), seq.decoded(*arguments, window=(700, 0))[0].float())


def test_a_soft_cap_may_be_a_run_time_float():
    def both_ways(q, k, v, gradient, cap: float):
        out, lse = nn.attention(q, k, v, softcap=cap, return_lse=True)
        return out, *nn.attention_backward(gradient, q, k, v, out, lse, softcap=cap)

    *inputs, gradient = torch.randn(4, 1, 2, 37, 16, generator=torch.Generator().manual_seed(0))
    kernel, (q, k, v) = tw.jit(both_ways), (each.clone().requires_grad_() for each in inputs)
    for cap in 1.5, 0.0:
        scores = q @ k.mT / 4
        out = (torch.tanh(scores / cap) * cap if cap else scores).softmax(-1) @ v
        expected = out.detach(), *torch.autograd.grad(out, (q, k, v), gradient)
        torch.testing.assert_close(kernel(*inputs, gradient, cap), expected)
    with pytest.raises(tw.ShapeError, match="softcap is the greatest score"):
        kernel(*inputs, gradient, -1.0)


@pytest.mark.parametrize(("topk", "launches"), [(197, 3), (198, 4)])
def test_the_indexer_marks_hidden_keys_only_if_it_may_choose_them(topk, launches):
    q, k, weights = torch.ones(1, 4, 2, 16), torch.ones(1, 200, 16), torch.full((1, 4, 2), -torch.inf)
    program = tw.jit(partial(nn.topk_indexer, topk=topk)).compile(q, k, weights)
    order = torch.arange(topk, dtype=torch.int32)  # Every score is -inf, as those of the hidden keys are.
    assert torch.equal(program(q, k, weights)[0], torch.where(order < torch.arange(197, 201)[:, None], order, -1))
    assert program.profile(q, k, weights).launches <= launches


@pytest.fixture(scope="module")
def plain_attention():
    queries, keys = (tw.Tensor(tw.float16, ["B", "H", length, 128]) for length in "ST")
    return tw.jit(nn.attention).compile(queries, keys, keys)


@pytest.mark.parametrize(("heads", "queries", "keys"), [(1, 3301, 2500), (2, 150, 600)], ids=["large", "usual"])
def test_either_size_of_block_is_as_accurate_as_torch(plain_attention, heads, queries, keys):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (2 * torch.randn(1, heads, rows, 128, generator=generator).half() for rows in (queries, keys, keys))
    exact, theirs = (
        F.scaled_dot_product_attention(q.double(), k.double(), v.double()),
        F.scaled_dot_product_attention(q, k, v),
    )
    for ours in (plain_attention(q, k, v), tw.jit(nn.attention)(q, k, v)):
        assert (ours - exact).norm() <= 1.05 * (theirs - exact).norm()


def test_symbolic_sizes_get_the_blocks_that_static_ones_do(plain_attention):
    arguments = [tw.Tensor(tw.float16, [1, 1, 3900, 128])] * 3
    static = tw.jit(nn.attention).compile(*arguments)
    assert len(static.tiles.kernels) == 1
    assert plain_attention.profile(*arguments).time_us <= 1.05 * static.profile(*arguments).time_us


def test_one_compile_of_attention_serves_every_size():
    sizes = [
        (1, 1, 1, 1, 1),
        (2, 4, 1, 129, 129),
        (1, 2, 2, 5, 400),
        (1, 1, 1, 400, 385),
        (1, 2, 1, 3, 0),
        (0, 1, 1, 3, 3),
    ]
    for batch, heads, kv_heads, queries, keys in sizes:
        q, (k, v) = torch.randn(batch, heads, queries, 16), torch.randn(2, batch, kv_heads, keys, 16)
        expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True, enable_gqa=True)
        assert_close(causal_attention(q, k, v), expected)
    assert causal_attention.compile_count == 1
    assert causal_attention.compile().profile(ones(1, 2, 300, 16), *ones(2, 1, 1, 300, 16)).launches == 1


def test_symbolic_head_counts_are_checked_at_the_call():
    with pytest.raises(tw.ShapeError, match="3 query heads cannot share 2"):
        causal_attention(ones(1, 3, 4, 16), ones(1, 2, 4, 16), ones(1, 2, 4, 16))


@eager_and_sim
def test_a_masked_key_has_no_effect_even_if_it_is_nan(backend):
    k, v = ones(1, 1, 3, 8), np.arange(24, dtype=np.float32).reshape(1, 1, 3, 8)
    k[0, 0, 1] = np.nan
    out = tw.jit(nn.attention, backend=backend)(ones(1, 1, 1, 8), k, v, mask=np.array([True, False, True]))
    assert_close(out, v[:, :, ::2].mean(2, keepdims=True))


def test_one_compile_of_softmax_serves_every_size():
    @tw.jit
    def softmax(x: tw.Tensor[tw.float32, "M", "N"]):
        return nn.softmax(x)

    for shape in [(0, 5), (3, 0), (1, 1), (37, 1001), (3, 100000)]:
        x = torch.randn(shape)
        assert_close(softmax(x), x.double().softmax(-1), rtol=1e-5, atol=0)
    assert softmax.compile_count == 1


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_over_its_whole_range(approximate):
    sizes = torch.cat([torch.linspace(0, 12, 100001), torch.logspace(-38, 38, 1001)])
    x = torch.cat([sizes, -sizes])
    assert_close(nn.gelu(x, approximate), F.gelu(x.double(), approximate=approximate), rtol=3e-7, atol=1.5e-7)


def test_gelu_of_every_finite_bfloat16_is_within_three_quarters_of_the_last_place():
    x = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    x = x[x.isfinite()]
    exact, ours = F.gelu(x.double()), torch.from_numpy(np.asarray(nn.gelu(x).astype(tw.float32)))
    last_place = 2.0 ** (exact.abs().log2().floor() - 7)
    assert ((ours - exact).abs() <= 0.75 * last_place + 1e-7).all()


@pytest.mark.parametrize(
    "ours, theirs, dtype",
    [
        (nn.gelu, F.gelu, torch.float16),
        *(
            (getattr(tw, name), getattr(torch, name), dtype)
            for name in ("tanh", "expm1", "log1p")
            for dtype in (torch.float16, torch.bfloat16)
        ),
    ],
)
def test_the_short_forms_are_within_three_quarters_of_the_last_place_for_every_16_bit_float(ours, theirs, dtype):
    x, limits = torch.arange(-(2**15), 2**15).short().view(dtype), torch.finfo(dtype)
    x = x[x.isfinite()]
    exact, result = theirs(x.double()), torch.from_numpy(np.asarray(ours(x).astype(tw.float32)))
    last_place = 2.0 ** exact.abs().clamp(min=limits.tiny).log2().floor() * limits.eps
    is_rounded = torch.isclose(result, exact.to(dtype).float(), rtol=0, atol=0, equal_nan=True)
    assert (is_rounded | ((result - exact).abs() <= 0.75 * last_place)).all()


@pytest.mark.parametrize("outliers", [0, 1, 1024])
def test_a_long_row_has_its_variance_however_far_its_start_is_from_its_mean(outliers):
    x = 500 + torch.randn(2, 1 << 16, generator=torch.Generator().manual_seed(0))
    x[:, :outliers] = -3e4
    exact = F.layer_norm(x.half().double(), x.shape[1:])
    assert_close(tw.jit(nn.layer_norm)(x.half()), exact.half(), rtol=1e-3, atol=1e-4)


def test_a_quantized_layer_with_no_inputs_gives_zeros():
    weight, scale = np.zeros((3, 0), np.int8), np.ones(3, np.float32)
    program = tw.jit(nn.quantized_linear).compile(tw.Tensor(tw.float32, ["M", 0]), weight, scale)
    assert_close(program(np.zeros((2, 0), np.float32), weight, scale), np.zeros((2, 3), np.float32))


@pytest.mark.parametrize("dtype, groups", [(tw.int8, 1), (tw.int4, 3)])
def test_one_compile_of_quantized_linear_serves_every_row_count(dtype, groups):
    rng = np.random.default_rng(0)
    weight, scale = rng.integers(-8, 8, (37, 384)).astype(dtype.numpy), rng.random((37, groups), np.float32) / 50
    program = tw.jit(nn.quantized_linear).compile(tw.Tensor(tw.float32, ["M", 384]), weight, scale)
    for rows in (0, 1, 2, 4, 16, 17, 70):
        x = rng.standard_normal((rows, 384), np.float32)
        x[1:2], x[:1, 5] = 0, 300  # A row of zeros, and an outlier.
        expected = x @ (weight.astype(np.float64) * scale.repeat(384 // groups, 1)).T
        assert_close(program(x, weight, scale), expected, rtol=1e-5, atol=1e-4)


@eager_and_sim
def test_quantized_linear_keeps_nan_to_its_row(backend):
    x = ones(3, 128)
    x[1, 7] = np.nan
    out = tw.jit(nn.quantized_linear, backend=backend)(x, np.ones((5, 128), np.int8), ones(5))
    assert_close(out, x @ ones(128, 5))


@eager_and_sim
@pytest.mark.parametrize("sizes", [[], [0, 0], [600, 0, 1]])
def test_rows_of_no_group_are_zeros(sizes, backend):
    out = tw.jit(nn.grouped_matmul, backend=backend)(ones(1100, 4), ones(len(sizes), 4, 3), np.int32(sizes))
    assert_close(out, 4 * (np.arange(1100) < sum(sizes))[:, None] * ones(1100, 3))


def test_one_compile_of_dispatch_serves_every_token_count():
    specs = tw.Tensor(tw.float32, ["T", 3]), tw.Tensor(tw.int32, ["T", 3])
    program = tw.jit(lambda x, experts: nn.moe_dispatch(x, experts, 7)).compile(*specs)
    for tokens in (0, 1, 401):
        x, experts = torch.randn(tokens, 3), torch.randint(-7, 7, (tokens, 3), dtype=torch.int32)  # With repeats.
        order = (experts % 7).flatten().argsort(stable=True)
        expected = x[order // 3], (experts % 7).flatten().bincount(minlength=7), order.argsort().view_as(experts)
        for pair in zip(program(x, experts), expected, strict=True):
            assert_close(*pair, rtol=0, atol=0)
    with pytest.raises(tw.BoundsError, match="index 7 is out of range"):
        program(ones(1, 3), np.int32([[0, 7, 1]]))


def test_256_quantised_experts_take_six_launches_and_no_host_read():
    def layer(x, logits, bias, w1, w2, w1_scale, w2_scale):
        routes = nn.moe_route(logits, 8, scoring="sigmoid", bias=bias, groups=8, top_groups=4, scale=2.5)
        return nn.fused_experts(x, w1, w2, *routes, w1_scale, w2_scale)

    w1, w2 = (torch.randint(-128, 128, (256, *shape), dtype=torch.int8) for shape in ((48, 41), (41, 24)))
    weights = torch.randn(256) / 10, w1, w2, torch.rand(256, 48) / 400, torch.rand(256, 41) / 400
    arguments = torch.randn(3, 41), torch.randn(3, 256), *weights
    program = tw.jit(layer).compile(*arguments)
    assert not reads_on_the_host(program)
    x, logits, bias, *_, w1_scale, w2_scale = arguments
    routes = routed_by_groups(logits.double(), bias, k=8, groups=8)
    assert_close(
        program(*arguments), mixed_experts(x.double(), w1, w2, *routes, w1_scale.double(), w2_scale.double()), atol=1e-3
    )
    assert program.profile(*arguments).launches <= 6


@eager_and_sim
@pytest.mark.parametrize("sizes", [[3, 3], [-1, 2]])
def test_groups_that_do_not_fit_the_rows_raise(sizes, backend):
    with pytest.raises(tw.BoundsError, match="but x has 5"):
        tw.jit(nn.grouped_matmul, backend=backend)(ones(5, 4), ones(2, 4, 4), np.int32(sizes))


@eager_and_sim
@pytest.mark.parametrize(
    "table, length, words", [([[0, 2]], 17, "index 2 is out of range"), ([[0, 1]], 33, "33 tokens.*room for 32")]
)
def test_a_sequence_outside_the_cache_raises(table, length, words, backend):
    with pytest.raises(tw.BoundsError, match=words):
        kernel = tw.jit(nn.paged_attention, backend=backend)
        kernel(ones(1, 1, 8), *ones(2, 2, 16, 1, 8), np.int32(table), np.int32([length]))


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: nn.softmax(np.int32([1])), tw.DTypeError, "not int32"),
        (lambda: nn.gelu(ones(3), "sigmoid"), tw.UnsupportedError, "sigmoid"),
        (lambda: nn.attention(*ones(3, 1, 1, 2, 8), align="right"), tw.UnsupportedError, "lower_right"),
        (lambda: nn.attention(*ones(3, 1, 1, 2, 8), window_size=(-2, 0)), tw.ShapeError, "-1 for all"),
        (lambda: nn.varlen_attention(*ones(3, 2, 1, 8), np.int32([0, 2])), tw.ShapeError, "cu_seqlens_k"),
        (lambda: nn.sparse_attention(ones(1, 1, 8), ones(2, 8), np.int32([[0]]), 9), tw.ShapeError, "is not 9"),
        (lambda: nn.causal_conv1d_update(ones(1, 2), ones(1, 2, 2), ones(2, 4)), tw.ShapeError, "last 3 inputs"),
        (lambda: nn.layer_norm(ones(3, 1), ones(4)), tw.ShapeError, "broadcast"),
        (lambda: nn.linear(ones(3, 4), ones(5, 4), ones(4)), tw.ShapeError, "outputs must be 5, not 4"),
        (lambda: nn.quantized_linear(ones(3, 4), ones(5, 4), ones(5)), tw.DTypeError, "int8 or int4, not float32"),
        (lambda: nn.quantized_linear(ones(4), np.int8(ones(5, 4)), ones(5, 3)), tw.ShapeError, "must divide the 4"),
        (lambda: nn.moe_route(ones(3, 8), 3, groups=4), tw.ShapeError, "only 2 experts"),
        (lambda: nn.moe_route(ones(3, 8), 2, groups=3), tw.ShapeError, "3 equal groups of 8"),
        (
            lambda: nn.fused_experts(ones(1, 4), np.int8(ones(2, 6, 4)), ones(2, 4, 3), ones(1, 1), np.int32([[0]])),
            tw.DTypeError,
            "must both be int8",
        ),
        (lambda: nn.attention(*ones(3, 2, 5, 8)), tw.ShapeError, r"\[batch, heads, seq, dim\]"),
        (lambda: nn.attention(*ones(2, 1, 1, 5, 8), ones(1, 1, 6, 8)), tw.ShapeError, "seq must be 5, not 6"),
        (lambda: nn.attention(*ones(3, 1, 1, 2, 8), mask=np.int32([1, 0])), tw.DTypeError, "bool or float"),
        (lambda: nn.rope(ones(5, 8), ones(5, 8), ones(5, 8)), tw.ShapeError, "only 4 pairs"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call()


@eager_and_sim
def test_padding_slots_are_skipped(backend):
    Cache, New = tw.Tensor[tw.float32, "pages", 4, 2, 8], tw.Tensor[tw.float32, "tokens", 2, 8]

    @tw.jit(backend=backend)
    def append(k_cache: Cache, v_cache: Cache, k: New, slots: tw.Tensor[tw.int64, "tokens"]):
        nn.update_kv_cache(k_cache, v_cache, k, -k, slots, skip_negative=True)

    k = np.arange(1, 97, dtype=np.float32).reshape(6, 2, 8)
    caches, expected = np.zeros((2, 3, 4, 2, 8), np.float32), np.zeros((12, 2, 8), np.float32)
    append(*caches, k, np.int64([5, -1, 0, -99, 5, 10]))
    expected[[0, 5, 10]] = k[[2, 4, 5]]
    assert_close(caches.reshape(2, 12, 2, 8), np.stack([expected, -expected]), rtol=0, atol=0)
    with pytest.raises(tw.BoundsError, match="index 3 is out of range"):
        append(*caches, k[:1], np.int64([12]))


def sized(x, *names):
    """The type of `x`, with symbols for its first axes."""
    return tw.Tensor(tw.asarray(x).dtype, [*names, *x.shape[len(names) :]])


DELTA_RULE = tw.jit(lambda q, k, v, g, beta, state: nn.gated_delta_rule(q, k, v, g, beta, initial_state=state))


@pytest.mark.parametrize("length", [0, 1, 64, 67])
def test_the_delta_rule_takes_any_length(length):
    *sequences, state = arguments = seq.delta_inputs(lambda *shape: torch.randn(shape), 1, length)
    program = DELTA_RULE.compile(*(sized(x, "B", "T") for x in sequences), sized(state, "B"))
    expected = seq.delta_steps(*(x.double() for x in arguments)) if length else (sequences[2], state)
    for result, wanted in zip(program(*arguments), expected, strict=True):
        assert_close(result, wanted, atol=1e-5)


@pytest.mark.parametrize("gate", [-1e6, -np.inf])
def test_a_closed_gate_clears_the_state(gate):
    *sequences, state = arguments = seq.delta_inputs(lambda *shape: torch.randn(shape), 1, 67)
    sequences[3][:, 5] = gate
    program = DELTA_RULE.compile(*(sized(x, "B", "T") for x in sequences), sized(state, "B"))
    for result, wanted in zip(program(*arguments), seq.delta_steps(*(x.double() for x in arguments)), strict=True):
        assert_close(result, wanted, atol=1e-4)


def test_the_backward_pass_takes_symbolic_sizes_and_masks():
    kernel = tw.jit(lambda dout, q, k, v, out, lse, mask: nn.attention_backward(dout, q, k, v, out, lse, mask=mask))
    for queries, keys in ((1, 1), (130, 7), (5, 520)):
        mask = torch.rand(queries, keys) < 0.6
        q, k, v = torch.randn(1, 2, queries, 8), *torch.randn(2, 1, 1, keys, 8)
        arguments = seq.with_forward(lambda *shape: torch.randn(shape), q, k, v, mask=mask)
        specs = [sized(x, 1, x.shape[1], "S" if x.shape[1] == 2 else "T") for x in arguments]
        results = kernel.compile(*specs, sized(mask, "S", "T"))(*arguments, mask)
        for result, wanted in zip(results, seq.gradients(*(x.double() for x in arguments[:4]), mask=mask), strict=True):
            assert_close(result, wanted, atol=1e-5)
    assert kernel.compile_count == 1


@eager_and_sim
@pytest.mark.parametrize("bounds", [[0, 4, 3, 5], [1, 5, 5, 5], [0, 2, 3, 4], [0, 2, 6, 5]])
def test_packed_sequences_must_cover_the_tokens_in_order(bounds, backend):
    with pytest.raises(tw.BoundsError, match="cu_seqlens_q must rise from 0 to 5"):
        tw.jit(nn.varlen_attention, backend=backend)(*ones(3, 5, 1, 8), np.int32(bounds), np.int32([0, 1, 2, 5]))


@eager_and_sim
@pytest.mark.parametrize("side", [2**31 - 1, 2**63 - 1])
def test_the_widest_window_hides_nothing(side, backend):
    q, (k, v) = torch.randn(1, 1, 20, 8), torch.randn(2, 1, 1, 7, 8)
    kernel = tw.jit(lambda *qkv: nn.attention(*qkv, window_size=(side, side), align="lower_right"), backend=backend)
    assert_close(kernel(q, k, v), F.scaled_dot_product_attention(q.double(), k.double(), v.double()))


def test_arguments_in_the_order_of_flash_attn_are_refused():
    packed, bounds = ones(3, 5, 1, 8), np.int32([0, 2, 5])
    with pytest.raises(tw.DTypeError, match="causal is True or False, not 3"):
        nn.varlen_attention(*packed, bounds, bounds, 3, 3)
    with pytest.raises(tw.DTypeError, match=r"causal is True or False, not 0\.0"):
        nn.attention(*packed[:, None], 0.0, 0.125)


def test_tokens_need_a_sequence():
    with pytest.raises(tw.ShapeError, match="cu_seqlens_q must rise from 0 to 5"):
        nn.varlen_attention(*ones(3, 5, 1, 8), np.int32([0]), np.int32([0]))
