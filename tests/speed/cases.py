"""Ordinary work in ordinary spellings, over a sweep of shapes, with no tile settings.

The shapes are not those that the compiler was tuned on, and most are ragged. Each is small enough to profile quickly.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import tilefwk as tw
from benchmarks import serving
from benchmarks.common import accumulated, by_segments, half, row_by_row, shuffled, single, store_rows
from tilefwk import nn


@dataclass(frozen=True)
class Case:
    function: Callable
    arguments: tuple
    compiled_for: tuple  # The arguments again, with any sizes that stay symbolic.
    target: str

    def program(self):
        return tw.jit(self.function, target=self.target).compile(*self.compiled_for)

    def time_us(self):
        return self.program().profile(*self.arguments).time_us


CASES = {}


def add(spelling, function, *arguments, symbolic=None, target="910B2"):
    shapes = " ".join(dict.fromkeys("x".join(map(str, argument.shape)) for argument in arguments))
    notes = ["symbolic"] * bool(symbolic) + [target] * (target != "910B2")
    CASES[" ".join([spelling, shapes, *notes])] = Case(function, arguments, symbolic or arguments, target)


# Products


for m, n, k in [(1, 3584, 3584), (96, 160, 24000), (250, 2560, 2560), (1025, 1025, 1025), (2304, 1792, 640)]:
    add("a @ b", lambda a, b: a @ b, half(m, k), half(k, n))
    add("a @ b", lambda a, b: a @ b, half(m, k), half(k, n), symbolic=(half("M", "K"), half("K", "N")))
    add("a @ b.T", lambda a, b: a @ b.T, half(m, k), half(n, k))
add("a @ b", lambda a, b: a @ b, half(2304, 640), half(640, 1792), target="910B4")
add("a @ b.T", lambda a, b: a @ b.T, half(220, 90_112), half(190, 90_112))
add("a @ b.T", lambda a, b: a @ b.T, half(800, 5120), half(600, 5120), symbolic=(half("M", 5120), half(600, 5120)))
add("a.T @ b", lambda a, b: a.T @ b, half(3000, 700), half(3000, 900))
add("float32 a @ b", lambda a, b: a @ b, single(900, 700), single(700, 1100))
add("batched a @ b", lambda a, b: a @ b, half(60, 200, 72), half(60, 72, 200))
add(
    "tanh(a) @ b + bias twice",
    lambda a, b, c, d: (tw.tanh(a) @ b + c, tw.tanh(a) @ b + d),
    *(single(*shape) for shape in [(900, 700), (700, 1100), (1100,), (1100,)]),
)
add("tanh(x)[i] twice", lambda x, i: (tw.tanh(x)[i] * 2, tw.tanh(x)[i] + 1), single(900, 700), shuffled(300, 900))
add("gelu(a @ b)", lambda a, b: nn.gelu(a @ b, "tanh"), half(2304, 640), half(640, 1792))
add("a @ b + residual", lambda a, b, r: a @ b + r, half(2304, 640), half(640, 1792), half(2304, 1792))
add("(x @ a) @ b", lambda x, a, b: (x @ a) @ b, half(3000, 1024), half(1024, 16), half(16, 1024))
add("a @ b in a loop over K", accumulated, half(1500, 1536), half(1536, 192))
for m, n, k in [(1500, 1792, 2048), (2900, 3840, 2304)]:
    operands = tw.Tensor(tw.int8, [m, k]), tw.Tensor(tw.int8, [k, n])
    add("int8 scaled_matmul", nn.scaled_matmul, *operands, single(m), single(n))

# Elementwise work and reductions


def windowed(x):
    back = tw.arange(x.shape[0])[:, None] - tw.arange(x.shape[1])
    return tw.where((back >= 0) & (back < 77), x, -math.inf)


for shape in [(3, 300_000), (37, 5000), (3000, 1000), (90_000, 12)]:
    add("x + y", lambda x, y: x + y, half(*shape), half(*shape))
    add("softmax", nn.softmax, half(*shape))
    add("softmax", nn.softmax, half(*shape), symbolic=(half("M", "N"),))
    add("sum of rows", lambda x: tw.sum(x, axis=1), single(*shape))
    add("sum of columns", lambda x: tw.sum(x, axis=0), single(*shape))
add("sum of all", lambda x: tw.sum(x), single(3000, 1000))
add("softmax of columns", lambda x: nn.softmax(x, axis=0), half(1500, 1500))
add("softmax down columns", lambda x: nn.softmax(x, axis=0), half(2500, 2700))
add("softmax of costly columns", lambda x: nn.softmax(nn.gelu(x), axis=1), half(12, 50, 9000))
add("outer product", lambda a, b: a * b, single(60_000, 1), single(64))
add("layer_norm", nn.layer_norm, half(3000, 1280), half(1280), half(1280))
add("layer_norm", nn.layer_norm, half(1900, 4000), half(4000), half(4000))
add("layer_norm", nn.layer_norm, half(900, 8100), half(8100), half(8100))
add("rms_norm", nn.rms_norm, half(700, 5120), half(5120))
add("add_rms_norm_quantize", nn.add_rms_norm_quantize, half(700, 5120), half(700, 5120), half(5120))
add("cross_entropy", nn.cross_entropy, half(300, 32003), shuffled(300, 32003))
add("swiglu", nn.swiglu, half(700, 5120), half(700, 5120))
add("quantized_linear", nn.quantized_linear, half(2, 5120), tw.Tensor(tw.int4, [3584, 5120]), half(3584, 40))
add("sin", lambda x: tw.sin(x), single(500, 1000))
add("transpose", lambda x: x.T.copy(), half(1500, 1100))
add("exp in a loop over rows", row_by_row, single(3, 300_000), symbolic=(single("B", 300_000),))
add("exp in a loop over rows", row_by_row, single(500, 3000), symbolic=(single("B", 3000),))
add("softmax by segments", by_segments, single(640, 768), np.int32([0, 500, 503, 503, 640]), single(640, 768))
add("window mask", windowed, single(1500, 700))

# Sorting, scans and indexing


for shape in (24, 50257), (3, 128256):
    add("argmax", lambda x: tw.argmax(x, axis=-1), single(*shape))
add("argmax", lambda x: tw.argmax(x, axis=-1), single(56, 128256), symbolic=(single("M", 128256),))
add("int32 argmax of columns", lambda x: tw.argmax(x, axis=0), tw.Tensor(tw.int32, [1500, 1100]))
add("top 8", lambda x: tw.topk(x, 8), single(200, 160))
add("top 50", lambda x: tw.topk(x, 50), half(3, 50257))
add("sort", lambda x: tw.sort(x), single(90, 700))
add("argsort", lambda x: tw.argsort(x), half(2, 30000))
add("cumulative_sum", lambda x: tw.cumulative_sum(x, axis=-1), single(200, 1500))
add("every second column", lambda x: x[:, ::2].copy(), single(300, 700))
add("flip", lambda x: tw.flip(x, axis=1), single(100, 300))
add(
    "gather of elements", lambda x, i: tw.take_along_axis(x, i), single(90, 700), shuffled(90 * 70, 700).reshape(90, 70)
)
add("sum of gathered rows", lambda x, i: tw.sum(x[i], axis=1), half(30000, 512), shuffled(900, 30000).reshape(-1, 6))
add("embedding", nn.embedding, shuffled(600, 30000), half(30000, 896))
add("scatter of rows", store_rows, half(9000, 512), half(600, 512), shuffled(600, 9000))
for interleaved in (False, True):
    add(
        "interleaved rope" if interleaved else "rope",
        lambda x, cos, sin, interleaved=interleaved: nn.rope(x, cos, sin, interleaved),
        half(50, 14, 64),
        single(50, 1, 32),
        single(50, 1, 32),
    )

# The library

for queries, keys in [((1, 6, 1000, 128), (1, 2, 1000, 128)), ((10, 14, 1, 64), (10, 2, 1500, 64))]:
    add("attention", nn.attention, half(*queries), half(*keys), half(*keys))
add("attention", nn.attention, *[half(1, 10, 3000, 128)] * 3)
add("attention", nn.attention, half(26, 64, 1, 576), half(26, 1, 1800, 576), half(26, 1, 1800, 512))
add("causal attention", lambda q, k, v: nn.attention(q, k, v, causal=True), *[half(1, 6, 1000, 128)] * 3)
for lengths in [(6000,), (700, 30, 1200, 1, 900, 450)]:
    add(
        "paged_attention",
        nn.paged_attention,
        half(len(lengths), 16, 128),
        *[half(60, 128, 4, 128)] * 2,
        shuffled(60, 60).reshape(len(lengths), -1),
        np.int32(lengths),
    )
add("grouped_matmul", nn.grouped_matmul, half(1200, 768), half(5, 768, 1024), np.int32([500, 0, 33, 407, 260]))

# Convolutions

add("conv2d", lambda x, w: nn.conv2d(x, w, padding=1), half(3, 48, 150, 170), half(96, 48, 3, 3))
add("depthwise conv2d", lambda x, w: nn.conv2d(x, w, padding=2, groups=200), half(2, 200, 90, 75), half(200, 1, 5, 5))
add("dilated max_pool1d", lambda x: nn.max_pool1d(x, 3, 2, 1, 3), half(1, 30000, 128))
add(
    "norm over two axes", lambda x, w: (x - tw.mean(x, (2, 3), keepdims=True)) * w, half(20, 8, 12, 250), half(8, 12, 1)
)
add("bilinear", lambda x: nn.interpolate(x, scale_factor=2, mode="bilinear"), half(2, 24, 150, 70))
add(
    "mean(gelu(conv2d))",
    lambda x, w: tw.mean(nn.gelu(nn.conv2d(x, w)), (2, 3)),
    half(6, 16, 130, 150),
    half(64, 16, 3, 3),
)
add("conv_transpose1d", nn.conv_transpose1d, half(10, 80, 3000), half(80, 96, 5))
add(
    "max_pool2d(silu(conv2d))",
    lambda x, w: nn.max_pool2d(nn.silu(nn.conv2d(x, w)), 2),
    half(6, 12, 140, 100),
    half(48, 12, 3, 3),
)
add("layer_norm(gelu(x))", lambda x, w: nn.layer_norm(nn.gelu(x), w, w), half(6, 500_000), half(500_000))

# The 950. The first three have published times: see benchmarks/operators.csv.

for spelling, name in {
    "causal attention": "a5x-01",
    "float8 block_scaled_matmul": "a5x-09",
    "rms_norm": "a5x-13",
}.items():
    add(spelling, *serving.ROWS[name].work(), target="950PR")
add("causal attention", *serving.tokens_first(half, 3, 1500, 1500, 24), target="950PR")
add("float8 block_scaled_matmul", *serving.block_scaled(1700, 2900, 2400), target="950PR")
add("float4 block_scaled_matmul", *serving.block_scaled(1500, 3584, 5120, tw.float4_e2m1fn), target="950PR")
add(
    "float8 block_scaled_matmul",
    *serving.block_scaled(40, 5120, 3584),
    symbolic=serving.block_scaled("M", 5120, 3584)[1:],
    target="950PR",
)
add(
    "float8 a @ b.T",
    lambda a, b: a @ b.T,
    *(tw.Tensor(tw.float8_e4m3fn, [n, 2560]) for n in (1900, 3000)),
    target="950PR",
)
add("quantize_mx", nn.quantize_mx, half(1500, 3584), target="950PR")
