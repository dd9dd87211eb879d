"""Ordinary work as an author would first write it, at seeded sizes, against a mark. All times are modelled.

python -m benchmarks.spellings [--sizes 3] [--seed 0] [PART OF A NAME]

A mark is a floor (the cube's peak or one trip through HBM, and a launch), a published time, or a twin: the same work,
spelled in a way that is easy to compile. Each case runs at its stated sizes, and then with each size drawn from half
to twice that. Narrower draws miss the cliffs: a wave more of tiles, a part too long for a tile, a row too short to hide
its latency.
"""

import argparse
import math
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import tilefwk as tw
from benchmarks.common import accumulated, by_segments, half, row_by_row, single, store_rows
from tilefwk import nn

_BYTES_PER_US, _FLOPS_PER_US, _LAUNCH_US = 1.45e6, 353.9e6, 3  # Of a 910B2.

Vary = Callable[[int], int]  # Gives a size near the stated one.
Case = Callable[[Vary], tuple[float, float]]  # Gives our time and the mark.
CASES: dict[str, tuple[Case, float]] = {}


def within(limit: float) -> Callable[[Case], Case]:
    def register(case: Case) -> Case:
        CASES[case.__name__.replace("_", " ")] = case, limit
        return case

    return register


def time_us(function: Callable[..., Any], *arguments: Any, compiled_for: tuple[tw.Tensor, ...] = ()) -> float:
    return float(tw.jit(function).compile(*compiled_for or arguments).profile(*arguments).time_us)


def _product(m: int, n: int, k: int) -> tuple[float, float]:
    floor = max(2 * (m * k + n * k + m * n) / _BYTES_PER_US, 2 * m * n * k / _FLOPS_PER_US) + _LAUNCH_US
    return time_us(lambda a, b: a @ b.T, half(m, k), half(n, k)), floor


def _floor(nbytes: float) -> float:
    return nbytes / _BYTES_PER_US + _LAUNCH_US


def _stream(function: Callable[..., Any], x: tw.Tensor, passes: float) -> tuple[float, float]:
    return time_us(function, x), _floor(passes * math.prod(x.shape) * x.dtype.itemsize)


def _multiples_of(unit: int, vary: Vary) -> Vary:
    """For the sizes of weights, which are round."""
    return lambda size: max(unit, round(vary(size) / unit) * unit)


@within(1.4)
def long_k(vary: Vary) -> tuple[float, float]:
    return _product(vary(128), vary(128), _multiples_of(256, vary)(65536))


@within(1.5)
def few_rows(vary: Vary) -> tuple[float, float]:
    return _product(vary(333), *map(_multiples_of(256, vary), (5120, 5120)))


@within(1.6)
def unaligned_product(vary: Vary) -> tuple[float, float]:
    return _product(*(vary(4097) | 1 for _ in range(3)))


@within(1.4)
def vocabulary(vary: Vary) -> tuple[float, float]:
    return _product(vary(2048), *map(_multiples_of(128, vary), (151936, 896)))


@within(1.1)
def all_sizes_symbolic(vary: Vary) -> tuple[float, float]:
    m, n, k = map(vary, (64, 192, 32768))
    arguments = half(m, k), half(k, n)
    return time_us(tw.matmul, *arguments, compiled_for=(half("M", "K"), half("K", "N"))), time_us(tw.matmul, *arguments)


@within(1.2)
def epilogue(vary: Vary) -> tuple[float, float]:
    m, (n, k) = vary(4096), map(_multiples_of(256, vary), (4096, 1024))
    arguments = half(m, k), half(k, n)
    return time_us(lambda a, b: nn.gelu(a @ b, "tanh"), *arguments), time_us(tw.matmul, *arguments)


@within(1.1)
def dequantise(vary: Vary) -> tuple[float, float]:
    m, (n, k) = vary(4096), map(_multiples_of(256, vary), (4096, 4096))
    operands = tw.Tensor(tw.int8, [m, k]), tw.Tensor(tw.int8, [k, n])
    return time_us(nn.scaled_matmul, *operands, single(m), single(n)), time_us(tw.matmul, *operands)


@within(1.15)
def accumulate(vary: Vary) -> tuple[float, float]:
    depth = _multiples_of(128, vary)(4096)
    arguments = half(vary(3072), depth), half(depth, _multiples_of(64, vary)(256))
    return time_us(accumulated, *arguments), time_us(lambda x, w: tw.matmul(x, w, out_dtype=tw.float32), *arguments)


@within(1.25)
def short_symbolic_loop(vary: Vary) -> tuple[float, float]:
    x = single(vary(2), width := vary(2_000_000))
    return time_us(row_by_row, x, compiled_for=(single("B", width),)), time_us(tw.exp, x)


@within(2)
def ragged_segments(vary: Vary) -> tuple[float, float]:
    starts = np.cumsum([0, *map(vary, (2000, 7, 0, 41))]).astype(np.int32)
    shape = int(starts[-1]), vary(1024)
    return time_us(by_segments, single(*shape), starts, single(*shape)), time_us(nn.softmax, single(*shape))


@within(2)
def argmax(vary: Vary) -> tuple[float, float]:
    return _stream(lambda x: tw.argmax(x, axis=-1), single(vary(64), vary(151936)), passes=1)


@within(1.25)
def argmax_of_a_symbolic_batch(vary: Vary) -> tuple[float, float]:
    x, greedy = single(vary(64), width := vary(151936)), lambda x: tw.argmax(x, axis=-1)
    return time_us(greedy, x, compiled_for=(single("B", width),)), time_us(greedy, x)


@within(1.1)
def integer_sum(vary: Vary) -> tuple[float, float]:
    shape, total = (vary(4096), vary(1000)), lambda x: tw.sum(x, axis=-1)
    return time_us(total, tw.Tensor(tw.int32, shape)), time_us(total, single(*shape))


@within(2)
def window_mask(vary: Vary) -> tuple[float, float]:
    def windowed(x: tw.Tensor) -> tw.Tensor:
        behind = tw.arange(x.shape[0])[:, None] - tw.arange(x.shape[1])
        return tw.where((behind >= 0) & (behind < reach), x, -math.inf)

    x, reach = single(vary(4096), vary(512)), vary(100)
    return time_us(windowed, x), time_us(lambda x: x * 2, x)


@within(1.5)
def column_sum(vary: Vary) -> tuple[float, float]:
    return _stream(lambda x: tw.sum(x, axis=0), single(vary(262144), vary(64)), passes=1)


@within(3)
def few_long_rows(vary: Vary) -> tuple[float, float]:
    return _stream(nn.softmax, half(vary(4), vary(1_000_000)), passes=2)


@within(2.5)
def softmax_down_columns(vary: Vary) -> tuple[float, float]:
    return _stream(lambda x: nn.softmax(x, axis=0), half(vary(4096), vary(4096)), passes=2)


@within(4)
def many_short_rows(vary: Vary) -> tuple[float, float]:
    return _stream(nn.softmax, half(vary(1_000_000), vary(8)), passes=2)


@within(4)
def small_loop(vary: Vary) -> tuple[float, float]:
    def balanced(x: tw.Tensor, rounds: int) -> tw.Tensor:
        for _ in range(rounds):
            x = x / tw.sum(x, axis=-1, keepdims=True)
            x = x / tw.sum(x, axis=-2, keepdims=True)
        return x

    x, rounds = single(vary(1024), 4, 4), vary(20)
    return time_us(lambda x: balanced(x, rounds), x), time_us(lambda x: balanced(x, 1), x)


def _top_k(x: tw.Tensor, k: int, published_us: float, elements: int) -> tuple[float, float]:
    """The vendor's time is for that many elements, and is scaled to those of `x`."""
    return time_us(lambda x: tw.topk(x, k), x), published_us * math.prod(x.shape) / elements


@within(1.3)
def top_k(vary: Vary) -> tuple[float, float]:
    """torch.topk on a 910B2: top_k case 17 of hicann/cann-bench, in tasks/metadata/910b2.json before dd6486f."""
    return _top_k(single(vary(512), vary(2049)), vary(512), 62.6, 512 * 2049)


@within(1.3)
def top_k_of_long_rows(vary: Vary) -> tuple[float, float]:
    """torch_npu, on a chip and in a dtype that are not given: pull request 6354 of flagos-ai/FlagGems."""
    return _top_k(half(vary(16), vary(65536)), vary(256), 45.97, 16 * 65536)


@within(2.5)
def running_sum(vary: Vary) -> tuple[float, float]:
    return _stream(lambda x: tw.cumulative_sum(x, axis=-1), single(vary(1024), vary(4096)), passes=2)


@within(1.05)
def requantise(vary: Vary) -> tuple[float, float]:
    def layer(x: tw.Tensor, w: tw.Tensor, bias: tw.Tensor) -> tw.Tensor:
        return tw.clip(tw.round(tw.maximum(x @ w + bias, 0) * (3 / 1024)), -128, 127).astype(tw.int8)

    m, (n, k) = vary(1024), map(_multiples_of(256, vary), (2048, 1024))
    operands = tw.Tensor(tw.int8, [m, k]), tw.Tensor(tw.int8, [k, n]), tw.Tensor(tw.int32, [n])
    return time_us(layer, *operands), time_us(lambda x, w, bias: x @ w + bias, *operands)


def _weights_only(
    vary: Vary, rows: int, dtype: tw.DataType, group: int = 0, outputs: int = 14336
) -> tuple[float, float]:
    """Against the same layer in float16."""
    n, k = map(_multiples_of(512, vary), (outputs, 4096))
    x, weight, scale = half(max(1, vary(rows)), k), tw.Tensor(dtype, [n, k]), half(n, k // (group or k))
    return time_us(nn.quantized_linear, x, weight, scale), time_us(nn.linear, x, half(n, k))


@within(0.8)
def int8_weights(vary: Vary) -> tuple[float, float]:
    return _weights_only(vary, 16, tw.int8)


@within(0.8)
def int4_weights_in_groups(vary: Vary) -> tuple[float, float]:
    return _weights_only(vary, 1, tw.int4, 128)


@within(1)
def int8_weights_of_a_square_layer(vary: Vary) -> tuple[float, float]:
    return _weights_only(vary, 32, tw.int8, outputs=4096)


@within(1)
def int4_weights_of_a_square_layer(vary: Vary) -> tuple[float, float]:
    return _weights_only(vary, 8, tw.int4, 128, outputs=4096)


@within(1)
def int4_weights_widened_by_hand(vary: Vary) -> tuple[float, float]:
    def layer(x: tw.Tensor, w: tw.Tensor, scale: tw.Tensor) -> tw.Tensor:
        return x @ (w.reshape(-1, 128, n).astype(tw.float16) * scale[:, None]).reshape(k, n)

    n, k = map(_multiples_of(512, vary), (4096, 14336))
    x = half(vary(16), k)
    return time_us(layer, x, tw.Tensor(tw.int4, [k, n]), half(k // 128, n)), time_us(tw.matmul, x, half(k, n))


@within(1.5)
def every_second(vary: Vary) -> tuple[float, float]:
    return _stream(lambda x: x[:, ::2].copy(), single(vary(2048), vary(1024)), passes=1.5)


@within(2)
def flip(vary: Vary) -> tuple[float, float]:
    return _stream(lambda x: tw.flip(x, axis=1), single(vary(512), vary(1024)), passes=2)


@within(1.5)
def interleaved_rope(vary: Vary) -> tuple[float, float]:
    tokens, heads, pairs = vary(256), vary(32), vary(64)
    arguments = tw.Tensor(tw.bfloat16, [tokens, heads, 2 * pairs]), single(tokens, 1, pairs), single(tokens, 1, pairs)
    return time_us(lambda x, cos, sin: nn.rope(x, cos, sin, True), *arguments), time_us(nn.rope, *arguments)


@within(3)
def scatter_rows(vary: Vary) -> tuple[float, float]:
    count, width = vary(4096), vary(1024)
    cache, rows = (tw.Tensor(tw.bfloat16, [height, width]) for height in (16 * count, count))
    slots = np.random.default_rng(0).permutation(16 * count)[:count].astype(np.int32)
    return time_us(store_rows, cache, rows, slots), _floor(4 * count * width)


@within(3)
def gather_elements(vary: Vary) -> tuple[float, float]:
    rows, width = vary(256), vary(1024)
    places = np.random.default_rng(0).integers(0, width, (rows, width), np.int32)
    return time_us(lambda x, i: tw.take_along_axis(x, i), single(rows, width), places), _floor(12 * rows * width)


def _images(vary: Vary, *shape: int) -> tw.Tensor:
    """Channels come in whole fractals, and the other sizes are ragged."""
    batch, channels, *space = shape
    return tw.Tensor(tw.bfloat16, [vary(batch), _multiples_of(16, vary)(channels), *map(vary, space)])


def _convolution(vary: Vary, is_depthwise: bool, published_us: float) -> tuple[float, float]:
    """The vendor's time for 2 x 256 x 128 x 128 is scaled by the number of products.

    It is for a 910B2: case 3 of conv_2d or depthwise_conv_2d in hicann/cann-bench, tasks/metadata/910b2.json.
    """
    x = _images(vary, 2, 256, 128, 128)
    channels = x.shape[1]
    groups, share = (channels, 1) if is_depthwise else (1, channels / 256)
    weight, bias = tw.Tensor(x.dtype, [channels, channels // groups, 5, 5]), tw.Tensor(x.dtype, [channels])
    ours = time_us(lambda x, weight, bias: nn.conv2d(x, weight, bias, 1, 2, 1, groups), x, weight, bias)
    return ours, published_us * share * math.prod(x.shape) / (2 * 256 * 128 * 128)


@within(1.2)
def window_convolution(vary: Vary) -> tuple[float, float]:
    return _convolution(vary, False, 426.35)


@within(1.2)
def window_depthwise(vary: Vary) -> tuple[float, float]:
    return _convolution(vary, True, 195.68)


@within(4)
def window_transposed(vary: Vary) -> tuple[float, float]:
    x, outputs = _images(vary, 8, 128, 64, 64), _multiples_of(16, vary)(128)
    weight, bias = tw.Tensor(x.dtype, [x.shape[1], outputs, 4, 4]), tw.Tensor(x.dtype, [outputs])
    count = math.prod(x.shape)
    floor = max(_floor(2 * count * (1 + 4 * outputs / x.shape[1])), 32 * count * outputs / _FLOPS_PER_US + _LAUNCH_US)
    return time_us(lambda x, weight, bias: nn.conv_transpose2d(x, weight, bias, 2, 1), x, weight, bias), floor


@within(2.5)
def window_max_pool(vary: Vary) -> tuple[float, float]:
    x = _images(vary, 4, 64, 128, 128)
    return time_us(lambda x: nn.max_pool2d(x, 2), x), _floor(2.5 * math.prod(x.shape))


@within(3)
def window_resize(vary: Vary) -> tuple[float, float]:
    x = _images(vary, 2, 32, 128, 128)
    return time_us(lambda x: nn.interpolate(x, scale_factor=2, mode="bilinear"), x), _floor(10 * math.prod(x.shape))


def _sampling(vary: Vary, top_k: Callable[[int], Any], rows: int = 16) -> tuple[float, float]:
    logits = np.random.default_rng(0).normal(0, 3, (max(1, vary(rows)), vary(151936))).astype(np.float32)
    count = top_k(len(logits))
    ours = time_us(lambda x: nn.sample(x, 0, 0.8, count, 0.9), logits)
    return ours, time_us(lambda x: tw.topk(x, 50), logits)


@within(2)
def sample_top_k_and_top_p(vary: Vary) -> tuple[float, float]:
    return _sampling(vary, lambda rows: 50)


@within(2)
def sample_top_k_by_row(vary: Vary) -> tuple[float, float]:
    return _sampling(vary, lambda rows: np.int32(50 - np.arange(rows)))


@within(2)
def sample_top_k_of_one_row(vary: Vary) -> tuple[float, float]:
    return _sampling(vary, lambda rows: np.full(rows, 50, np.int32), rows=1)


@within(2)
def sample_top_p(vary: Vary) -> tuple[float, float]:
    return _sampling(vary, lambda rows: 0)


@within(1.2)
def ragged_groups(vary: Vary) -> tuple[float, float]:
    sizes = np.array([vary(512) for _ in range(8)], np.int32)
    rows, (n, k) = int(sizes.sum()), map(_multiples_of(256, vary), (2048, 1024))
    twin = time_us(tw.matmul, half(8, -(-rows // 8), k), half(8, k, n))
    return time_us(nn.grouped_matmul, half(rows, k), half(8, k, n), sizes), twin


@within(1.3)
def quantised_experts(vary: Vary) -> tuple[float, float]:
    """An eighth of DeepSeek-V3's layer, against one read of the weights that its tokens choose."""

    def route(logits: Any, bias: Any) -> tuple[tw.Tensor, tw.Tensor]:
        return nn.moe_route(logits, 8, scoring="sigmoid", bias=bias, groups=8, top_groups=4, scale=2.5)

    def layer(
        x: tw.Tensor, logits: tw.Tensor, bias: tw.Tensor, w1: tw.Tensor, w2: tw.Tensor, *scales: Any
    ) -> tw.Tensor:
        return nn.fused_experts(x, w1, w2, *route(logits, bias), *scales)

    tokens, width, inner = vary(64), _multiples_of(512, vary)(7168), _multiples_of(64, vary)(256)
    routing = np.random.default_rng(0).standard_normal((tokens, 256), np.float32), np.zeros(256, np.float32)
    weights = tw.Tensor(tw.int8, [256, 2 * inner, width]), tw.Tensor(tw.int8, [256, width, inner])
    ours = time_us(layer, half(tokens, width), *routing, *weights, single(256, 2 * inner), single(256, width))
    return ours, len(np.unique(route(*routing)[1])) * 3 * inner * width / _BYTES_PER_US + _LAUNCH_US


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", default="")
    parser.add_argument("--sizes", type=int, default=3, help="how many sets of seeded sizes")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| Work | Modelled, us | Over its mark | At sizes near it |\n|---|--:|--:|--:|")
    for name, (case, limit) in CASES.items():
        if options.part in name:
            picker = random.Random(f"{options.seed} {name}")
            ours, mark = case(lambda size: size)
            seeded = [case(_near(picker)) for _ in range(options.sizes)]
            ratios = ", ".join(f"{time / other:.2f}" for time, other in seeded)
            print(f"| {name} | {ours:.1f} | {ours / mark:.2f} | {ratios} |", flush=True)
            if any(time > limit * other for time, other in [(ours, mark), *seeded]):
                print(f"{name} is over its limit of {limit}", file=sys.stderr)


def _near(picker: random.Random) -> Vary:
    return lambda size: round(size * 2 ** picker.uniform(-1, 1))


if __name__ == "__main__":
    main()
