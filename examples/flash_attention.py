"""Flash attention with no tile settings. The loop body mixes matmuls and vector work, and becomes one kernel."""

import numpy as np

import tilefwk as tw
from tilefwk.testing import assert_close

Heads = tw.Tensor[tw.float16, "H", "S", 64]


@tw.jit
def flash_attention(q: Heads, k: Heads, v: Heads):
    heads, length, dim = q.shape
    out = tw.empty_like(q)
    for h in tw.loop(heads):
        for i in tw.loop(0, length, 128):
            queries = q[h, i : i + 128]
            peak = tw.full((queries.shape[0], 1), -np.inf)
            total, mixed = tw.zeros_like(peak), tw.zeros(queries.shape)
            for j in tw.loop(0, length, 256):
                scores = tw.matmul(queries, k[h, j : j + 256].T, out_dtype=tw.float32) * dim**-0.5
                new_peak = tw.maximum(peak, tw.max(scores, axis=1, keepdims=True))
                weights, decay = tw.exp(scores - new_peak), tw.exp(peak - new_peak)
                total = total * decay + tw.sum(weights, axis=1, keepdims=True)
                mixed = mixed * decay + tw.matmul(weights.astype(tw.float16), v[h, j : j + 256], out_dtype=tw.float32)
                peak = new_peak
            out[h, i : i + 128] = mixed / total
    return out


def reference(q, k, v):
    weights = np.exp(q.astype(np.float64) @ k.mT / 8)
    return weights / weights.sum(-1, keepdims=True) @ v


if __name__ == "__main__":
    for length in (1, 33, 333, 2048):
        q, k, v = np.random.default_rng(0).standard_normal((3, 2, length, 64)).astype(np.float16)
        assert_close(flash_attention(q, k, v), reference(q, k, v), atol=1e-3)
        profile = flash_attention.compile().profile(q, k, v)
        print(f"length {length}: {profile.launches} launch, {profile.time_us:.1f} us modelled")
    print(f"{flash_attention.compile_count} compile")
