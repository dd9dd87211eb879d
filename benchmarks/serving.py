"""The kernels of `tilefwk.nn` against published device times of the vendor's library. Our times are modelled.

python -m benchmarks.serving [PART OF AN ID OR A NAME]

operators.csv has each figure and its source. Where a source does not name the chip's SKU, a row takes the 910B2,
or among the 950s the 950PR.
The vendor's mla-01 and mla-02 read the values from a tensor of their own. Ours are part of the keys: half the bytes.
"""

import argparse
import csv
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tilefwk as tw
from benchmarks.common import half, single
from tilefwk import nn

_DIM, _PAGE = 128, 128
_RANK, _ROTATED, _LATENT_HEADS = 512, 64, 128  # DeepSeek-V3's.

Work = tuple[Any, ...]  # A kernel, then its arguments.


class Row(NamedTuple):
    work: Callable[[], Work]
    limit: float = 1.0  # Times the published figure.
    chip: str = "910B2"

    def profile(self) -> tw.Profile:
        kernel, *arguments = self.work()
        return tw.jit(kernel, target=self.chip).compile(*arguments).profile(*arguments)


def bfloat(*shape: int, format: tw.TileOpFormat = tw.TileOpFormat.ND) -> tw.Tensor:
    return tw.Tensor(tw.bfloat16, shape, format=format)


def _shuffled(count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count).astype(np.int32)


def _pages(batch: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """A block table and the lengths."""
    return _shuffled(batch * length // _PAGE).reshape(batch, -1), np.full(batch, length, np.int32)


def tokens_first(tensor: Callable[..., tw.Tensor], batch: int, queries: int, keys: int, heads: int) -> Work:
    """Causal attention on [batch, seq, heads, dim], as the vendor's was timed."""

    def kernel(q: tw.Tensor, k: tw.Tensor, v: tw.Tensor) -> tw.Tensor:
        heads_first = (tw.permute_dims(x, (0, 2, 1, 3)) for x in (q, k, v))
        return tw.permute_dims(nn.attention(*heads_first, causal=True, align="lower_right"), (0, 2, 1, 3))

    return kernel, tensor(batch, queries, heads, _DIM), *(tensor(batch, keys, 8, _DIM) for _ in "kv")


def unmasked() -> Work:
    return nn.attention, *(bfloat(1, 16, 4096, _DIM) for _ in "qkv")


def paged() -> Work:
    table, lengths = _pages(32, 2048)
    return nn.paged_attention, half(32, 32, _DIM), *(half(table.size, _PAGE, 8, _DIM) for _ in "kv"), table, lengths


def latent(batch: int) -> Work:
    (table, lengths), dim = _pages(batch, 2048), _RANK + _ROTATED
    q, cache = half(batch, _LATENT_HEADS, dim), half(table.size, _PAGE, dim)
    return partial(nn.mla_decode, head_dim_v=_RANK), q, cache, table, lengths


def prolog(tokens: int) -> Work:
    hidden, q_rank, packed = 7168, 1536, partial(bfloat, format=tw.TileOpFormat.NZ)
    w_dq, w_dkv = packed(hidden, q_rank), packed(hidden, _RANK + _ROTATED)
    w_uq, w_uk = packed(q_rank, _LATENT_HEADS * (_DIM + _ROTATED)), bfloat(_LATENT_HEADS, _DIM, _RANK)
    norms, angles = (bfloat(q_rank), bfloat(_RANK)), [bfloat(tokens, _ROTATED // 2) for _ in range(2)]
    cache, slots = bfloat(16, _PAGE, _RANK + _ROTATED), _shuffled(16 * _PAGE)[:tokens]
    return nn.mla_prolog, bfloat(tokens, hidden), w_dq, w_uq, w_uk, w_dkv, *norms, *angles, cache, slots


def sparse() -> Work:
    def kernel(q: tw.Tensor, cache: tw.Tensor, table: tw.Tensor, positions: tw.Tensor) -> tw.Tensor:
        slots = table[positions // _PAGE] * _PAGE + positions % _PAGE
        return nn.sparse_attention(q, cache.reshape(-1, cache.shape[-1]), slots, _RANK)

    table, dim = _pages(1, 2560)[0][0], _RANK + _ROTATED
    return kernel, half(1, _LATENT_HEADS, dim), half(table.size, _PAGE, dim), table, _shuffled(2560)[None, :2048]


def indexer() -> Work:
    return partial(nn.topk_indexer, topk=2048), half(16, 5, 64, _DIM), half(16, 3072, _DIM), half(16, 5, 64)


def delta_rule() -> Work:
    return nn.gated_delta_rule, *(half(16, 8192, 16, _DIM) for _ in "qkv"), single(16, 8192, 16), half(16, 8192, 16)


def backward() -> Work:
    return nn.attention_backward, *(half(2, 16, 1024, _DIM) for _ in range(5)), single(2, 16, 1024)


def grouped() -> Work:
    def kernel(x: tw.Tensor, weights: tw.Tensor, sizes: tw.Tensor, bias: tw.Tensor) -> tw.Tensor:
        return nn.grouped_matmul(x, weights.mT, sizes, bias)

    return kernel, half(8 * 512, 1024), half(8, 2048, 1024), np.full(8, 512, np.int32), half(8, 2048)


def add_norm_quantize() -> Work:
    return nn.add_rms_norm_quantize, half(8192, 8192), half(8192, 8192), half(8192)


def loss() -> Work:
    return partial(nn.cross_entropy, reduction="none"), single(4096, 16384), _shuffled(16384)[:4096].astype(np.int64)


def block_scaled(m: int | str, n: int, k: int, dtype: tw.DataType = tw.float8_e5m2) -> Work:
    """Both sides lie along K, and so do their scales, as the vendor's were timed."""

    def kernel(a: tw.Tensor, a_scale: tw.Tensor, w: tw.Tensor, w_scale: tw.Tensor) -> tw.Tensor:
        return nn.block_scaled_matmul(a, w.mT, a_scale, w_scale.mT)

    sides = (dtype, k), (tw.float8_e8m0fnu, k // 32)
    return kernel, *(tw.Tensor(each, (rows, cols)) for rows in (m, n) for each, cols in sides)


def norm() -> Work:
    return nn.rms_norm, half(4096, 4096), half(4096)


ROWS = {
    "pre-01": Row(partial(tokens_first, half, 4, 1024, 1024, 32)),
    "pre-03": Row(partial(tokens_first, bfloat, 4, 512, 512, 128)),
    "pre-08": Row(unmasked),
    "dec-01": Row(partial(tokens_first, half, 16, 1, 2048, 32)),
    "dec-03": Row(partial(tokens_first, half, 128, 1, 512, 128)),
    "dec-07": Row(paged),
    "mla-01": Row(partial(latent, 16)),
    "mla-02": Row(partial(latent, 60)),
    "mla-06": Row(partial(prolog, 1), 1.1),
    "mla-07": Row(partial(prolog, 128), 1.1),
    "spa-01": Row(sparse, 1.25, "A3"),
    "spa-05": Row(indexer, 1.25, "910B3"),
    "lin-07": Row(delta_rule, 1.25),
    "bwd-01": Row(backward, 1.25),
    "gmm-01": Row(grouped, 1.1),
    "vop-04": Row(add_norm_quantize),
    "vop-12": Row(loss),
    "a5x-01": Row(partial(tokens_first, half, 4, 1024, 1024, 32), 1.15, "950PR"),
    "a5x-09": Row(partial(block_scaled, 4096, 4096, 4096), 1.1, "950PR"),
    "a5x-13": Row(norm, 1.1, "950PR"),
}


def print_table(only: str = "") -> None:
    with Path(__file__).with_name("operators.csv").open(encoding="utf-8") as file:
        published = {each["id"]: each for each in csv.DictReader(file)}
    print("| Row | Kernel | Launches | Modelled, us | Published, us | Ratio |\n|---|---|--:|--:|--:|--:|")
    for name, row in ROWS.items():
        what, theirs = published[name]["what"], float(published[name]["us"])
        if only in f"{name} {what}":
            profile = row.profile()
            times = f"{profile.time_us:.1f} | {theirs:.1f} | {profile.time_us / theirs:.2f}"
            print(f"| {name} | {what} | {profile.launches} | {times} |", flush=True)
            if profile.time_us > row.limit * theirs:
                print(f"{name} is over its limit of {row.limit}", file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="?", default="")
    print_table(parser.parse_args().only)
