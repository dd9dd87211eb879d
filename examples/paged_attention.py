"""A decoding step on a paged KV cache: store each sequence's new token, then attend to all of its tokens."""

import numpy as np

import tilefwk as tw
from tilefwk import nn
from tilefwk.testing import assert_close

PAGE, HEADS, KV_HEADS, DIM = 128, 8, 2, 64
Cache = tw.Tensor[tw.float16, "pages", PAGE, KV_HEADS, DIM]
Token = tw.Tensor[tw.float16, "B", KV_HEADS, DIM]


@tw.jit
def decode(
    q: tw.Tensor[tw.float16, "B", HEADS, DIM],
    k: Token,
    v: Token,
    k_cache: Cache,
    v_cache: Cache,
    block_table: tw.Tensor[tw.int32, "B", "blocks"],
    lengths: tw.Tensor[tw.int32, "B"],
):
    pages = block_table[tw.arange(lengths.shape[0]), lengths // PAGE]
    nn.update_kv_cache(k_cache, v_cache, k, v, pages * PAGE + lengths % PAGE)
    return nn.paged_attention(q, k_cache, v_cache, block_table, lengths + 1)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    lengths, block_table = np.int32([300, 0, 128]), rng.permutation(9).reshape(3, 3).astype(np.int32)
    q = rng.standard_normal((3, HEADS, DIM)).astype(np.float16)
    new = rng.standard_normal((2, 3, KV_HEADS, DIM)).astype(np.float16)
    caches = rng.standard_normal((2, 9, PAGE, KV_HEADS, DIM)).astype(np.float16)
    before = caches.astype(np.float64)

    out = decode(q, *new, *caches, block_table, lengths)

    for b, length in enumerate(lengths):
        past = before[:, block_table[b]].reshape(2, -1, KV_HEADS, DIM)[:, :length]
        keys, values = np.concat([past, new[:, b, None]], axis=1).repeat(HEADS // KV_HEADS, axis=2)
        weights = np.exp(np.einsum("hd,thd->ht", q[b], keys) * DIM**-0.5)
        assert_close(out[b], np.einsum("ht,thd->hd", weights / weights.sum(1, keepdims=True), values), atol=1e-3)
    print(f"decoded a token for sequences of {lengths.tolist()}")
