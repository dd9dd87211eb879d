"""What a profile costs at production sizes, and how far it is from timing every trip.

python -m benchmarks.sampling [WORD ...]    the cases whose names have any of these words
"""

import gc
import math
import sys
import time

import numpy as np

import tilefwk as tw
from benchmarks.common import half, shuffled, single, store_rows
from tilefwk import nn, sim


def layers(x, w):
    for layer in tw.loop(w.shape[0]):
        x = nn.rms_norm(x + nn.silu(x @ w[layer]), w[layer, 0])
    return x


def causal(q, k, v):
    return nn.attention(q, k, v, causal=True)


def packed(q, k, v, starts):
    return nn.varlen_attention(q, k, v, starts, starts, causal=True)


def experts(x, logits, up, down):
    return nn.fused_experts(x, up, down, *nn.moe_route(logits, 8))


LENGTHS = shuffled(96, 4000) + 1
STARTS = np.cumsum([0, *LENGTHS[:20]], dtype=np.int32)
CASES = {
    "attention 24x8192": (nn.attention, *[half(1, 24, 8192, 128)] * 3),
    "causal attention 24x8192": (causal, *[half(1, 24, 8192, 128)] * 3),
    "causal attention 128x1000": (causal, half(4, 32, 1000, 128), *[half(4, 8, 1000, 128)] * 2),
    "decode attention": (nn.attention, half(128, 32, 1, 128), *[half(128, 8, 4096, 128)] * 2),
    "ragged paged attention": (
        nn.paged_attention,
        half(96, 32, 128),
        *[half(3072, 128, 8, 128)] * 2,
        shuffled(3072, 3072).reshape(96, 32),
        LENGTHS,
    ),
    "ragged paged attention of 512": (
        nn.paged_attention,
        half(512, 32, 128),
        *[half(16384, 128, 8, 128)] * 2,
        shuffled(16384, 16384).reshape(512, 32),
        shuffled(512, 4000) + 1,
    ),
    "packed attention of 20": (packed, half(int(STARTS[-1]), 16, 128), *[half(int(STARTS[-1]), 4, 128)] * 2, STARTS),
    "matmul 8192x8000x8192": (lambda a, b: a @ b, half(8192, 8000), half(8000, 8192)),
    "matmul 12289x4097x9001": (lambda a, b: a @ b, half(12289, 4097), half(4097, 9001)),
    "ragged grouped matmul": (
        nn.grouped_matmul,
        half(int(LENGTHS[:16].sum()), 2048),
        half(16, 2048, 4096),
        LENGTHS[:16],
    ),
    "128 experts of 6000 tokens": (
        experts,
        half(6000, 2048),
        np.random.default_rng(0).standard_normal((6000, 128), np.float32),
        half(128, 1536, 2048),
        half(128, 2048, 768),
    ),
    "convolution 6x192x384x384": (
        lambda x, w: nn.silu(nn.conv2d(x, w, padding=1)),
        half(6, 192, 384, 384),
        half(192, 192, 3, 3),
    ),
    "softmax 400000x1000": (nn.softmax, half(400_000, 1000)),
    "add 32768x16384": (lambda x, y: x + y, *[single(32768, 16384)] * 2),
    "transpose 16384x16384": (lambda x: x.T.copy(), half(16384, 16384)),
    "sum of columns 200000x3000": (lambda x: tw.sum(x, axis=0), single(200_000, 3000)),
    "cumulative sum 4096x4000": (lambda x: tw.cumulative_sum(x, axis=-1), single(4096, 4000)),
    "top 8 of 512x2049": (lambda x: tw.topk(x, 8), single(512, 2049)),
    "top 512 of int64 4096x8192": (lambda x: tw.topk(x, 512), tw.Tensor(tw.int64, [4096, 8192])),
    "sort 256x1000": (lambda x: tw.sort(x), single(256, 1000)),
    "gather of elements": (
        lambda x, at: tw.take_along_axis(x, at, 0),
        half(4096, 1024),
        shuffled(512 * 1024, 4093).reshape(512, 1024),
    ),
    "scatter of rows": (store_rows, half(300_000, 512), half(200_000, 512), shuffled(200_000, 300_000)),
    "update of a KV cache": (
        nn.update_kv_cache,
        *[half(1500, 128, 4, 128)] * 2,
        *[half(50_000, 4, 128)] * 2,
        shuffled(50_000, 192_000),
    ),
    "rows in sorted order": (lambda x, keys: x[tw.argsort(keys)], half(100_000, 768), single(100_000)),
    "24 layers": (layers, half(4096, 2048), half(24, 2048, 2048)),
}


def measure(function, *arguments):
    """Modelled microseconds and CPU seconds: as a profile gives them, and with every trip timed."""
    program = tw.jit(function).compile(*arguments)
    tiles = program.tiles
    bound = program.binder.bind(program.flatten(arguments, {}), needs_data=False)
    for options in ({}, {"effort": math.inf}):
        gc.collect()  # What the last case left is not this one's cost.
        start = time.process_time()
        yield sim.profile(tiles, bound.scalars, bound.arrays, **options).time_us, time.process_time() - start


if __name__ == "__main__":
    print("| Case | Modelled, us | CPU, s | Every trip, us | CPU, s | Difference |\n|---|--:|--:|--:|--:|--:|")
    for name, case in CASES.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            (sampled, quick), (full, slow) = measure(*case)
            print(f"| {name} | {sampled:.0f} | {quick:.1f} | {full:.0f} | {slow:.1f} | {sampled / full - 1:+.1%} |")
