"""The compiler's kernels, with no tile settings, against published device times and the roofline. All times modelled.

python -m benchmarks.tuning [--only PART OF A NAME]
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import tilefwk as tw
from tilefwk import nn
from tilefwk.target import get_target

ROWS, WIDTH = 16384, 4096
BATCH, HEADS, KV_HEADS, DIM, PAGE, CONTEXT = 48, 32, 8, 128, 128, 4096


@dataclass(frozen=True)
class Case:
    name: str
    chip: str
    kernel: Callable
    arguments: Callable  # Takes the size that may be symbolic.
    size: int
    published_us: float | None  # None for a kernel that is held to the roofline.
    limit: float  # Times the published figure, or the roofline.

    def profile(self, symbolic):
        program = tw.jit(self.kernel, target=self.chip).compile(*self.arguments("M" if symbolic else self.size))
        return program.profile(*self.arguments(self.size))


def half(*shape, policy=None, format=tw.TileOpFormat.ND):
    tensor = tw.Tensor(tw.float16, shape, format=format)
    if policy:
        tensor.set_cache_policy(policy)
    return tensor


def gemm(name, chip, m, n, k, published_us, limit, out_dtype=tw.float16):
    def kernel(a, b):
        return tw.matmul(a, b.T, out_dtype=out_dtype)

    return Case(name, chip, kernel, lambda rows: (half(rows, k), half(n, k)), m, published_us, limit)


def add(name, policy, published_us):
    def arguments(rows):
        return half(rows, 8192, policy=policy), half(rows, 8192, policy=policy)

    return Case(name, "910B1", lambda a, b: a + b, arguments, 8192, published_us, 1.05)


def norm(function, weights):
    def arguments(rows):
        return half(rows, WIDTH), *(half(WIDTH) for _ in range(weights))

    return Case(f"{function.__name__} {ROWS}x{WIDTH}", "910B2", function, arguments, ROWS, None, 1 / 0.85)


def paged_arguments(batch):
    pages = BATCH * CONTEXT // PAGE
    caches = half(pages, PAGE, KV_HEADS, DIM), half(pages, PAGE, KV_HEADS, DIM)
    if isinstance(batch, str):
        table, lengths = tw.Tensor(tw.int32, [batch, CONTEXT // PAGE]), tw.Tensor(tw.int32, [batch])
    else:
        table = np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(batch, -1)
        lengths = np.full(batch, CONTEXT, np.int32)
    return half(batch, HEADS, DIM), *caches, table, lengths


CASES = (
    gemm("GEMM 6144 cubed", "A3", 6144, 6144, 6144, 1506, 1.05, tw.float32),
    gemm("GEMM 1536 cubed", "A3", 1536, 1536, 1536, 38.8, 1.05, tw.float32),
    gemm("GEMM 1024x576x6144", "910B3", 1024, 576, 6144, 48.6, 1.1),
    Case(
        "GEMM 20x6144x16384, NZ weights",
        "910B3",
        lambda a, b: a @ b,
        lambda rows: (half(rows, 16384), half(16384, 6144, format=tw.TileOpFormat.NZ)),
        20,
        139.6,
        1.1,
    ),
    add("add 8192x8192", None, 264),
    add("add 8192x8192, NONE_CACHEABLE", tw.CachePolicy.NONE_CACHEABLE, 185),
    Case(
        "GEMM with GELU, 8192 cubed",
        "910B1",
        lambda a, b: nn.gelu(tw.matmul(a, b.T, out_dtype=tw.float32), "tanh"),
        lambda rows: (half(rows, 8192), half(8192, 8192)),
        8192,
        4237,
        1.05,
    ),
    Case(
        "attention 4096x4096x128", "910B2", nn.attention, lambda s: [half(1, 1, s, 128) for _ in "qkv"], 4096, 88.9, 1.2
    ),
    norm(nn.softmax, 0),
    norm(nn.layer_norm, 2),
    norm(nn.rms_norm, 1),
    Case(
        f"paged decoding, {BATCH}x{CONTEXT} tokens", "910B2", nn.paged_attention, paged_arguments, BATCH, None, 1 / 0.85
    ),
)
SYMBOLIC_COST = 0.05


def roofline_us(case):
    """Each argument crosses HBM once, and so does a result like the first, at the rate measured for reads."""
    sizes = [np.prod(x.shape) * x.dtype.itemsize for x in case.arguments(case.size)]
    return (sum(sizes) + sizes[0]) / get_target(case.chip).rates.hbm_read_gbps / 1000


def row(case):
    static, symbolic = (case.profile(symbolic).time_us for symbolic in (False, True))
    mark, kind = (case.published_us, "published") if case.published_us else (roofline_us(case), "roofline")
    ratio, extra = static / mark, symbolic / static - 1
    if ratio > case.limit or extra > SYMBOLIC_COST:
        print(f"{case.name} is over its limit of {case.limit:.2f}, or {SYMBOLIC_COST:.0%} if symbolic", file=sys.stderr)
    return f"| {case.name} | {case.chip} | {static:.1f} | {mark:.1f} {kind} | {ratio:.2f} | {extra:+.1%} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", metavar="NAME", default="")
    only = parser.parse_args().only
    print("| Kernel (float16) | Chip | Modelled, us | Against, us | Ratio | With a symbolic size |")
    print("|---|---|--:|--:|--:|--:|")
    for case in CASES:
        if only in case.name:
            print(row(case), flush=True)
