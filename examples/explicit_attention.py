"""Flash attention in explicit tiles, for any lengths. Values pass between the cube and the vector cores through GM."""

import numpy as np

import tilefwk as tw
from tilefwk import tiles
from tilefwk.testing import assert_close

Keys = tw.Tensor[tw.float16, "H", tw.symbol("T", min=1), 128]


def softmax_step(scores, weights, peak, new_peak, mass):
    """Some rows of scores become weights. `mass` is their sum, and `new_peak` the largest score so far."""
    s = tiles.load(scores, "UB")
    tiles.muls(s, s, 128**-0.5)
    tiles.max(new_peak, tiles.row_max(new_peak, s), peak)
    tiles.exp(s, tiles.row_expand_sub(s, s, new_peak))
    tiles.store(weights, tiles.convert(s, "UB", dtype=tw.float16))
    tiles.row_sum(mass, s)


@tiles.kernel
def attention(q: tw.Tensor[tw.float16, "H", "S", 128], k: Keys, v: Keys):
    out = tw.empty(q.shape, tw.float32)
    mine = slice(tiles.vector_core() * 64, tiles.vector_core() * 64 + 64)  # Each vector core takes half the rows.
    for h in tiles.grid(q.shape[0]):
        for i in tiles.grid(0, q.shape[1], 128):
            queries, result = tiles.load(q[h, i : i + 128], "L1"), out[h, i : i + 128][mine]
            rows, own = queries.shape[0], result.shape[0]
            peak, total = (tiles.fill(tiles.empty((own, 1), tw.float32), start) for start in (-1e30, 0.0))
            mixed = tiles.fill(tiles.empty((own, 128), tw.float32), 0.0)
            for j in tw.loop(0, k.shape[1], 256):
                keys = k[h, j : j + 256]
                scores = tiles.empty((rows, keys.shape[0]), tw.float32, "GM", copies=8)
                weights = tiles.empty(scores.shape, tw.float16, "GM", copies=8)
                for c in tw.loop(0, keys.shape[0], 128):
                    part = tiles.load(keys[c : c + 128].T, "L1")
                    left, right = tiles.extract(queries, "L0A"), tiles.extract(part, "L0B")
                    tiles.store(scores[:, c : c + 128], tiles.matmul(left, right, "L0C"))
                new_peak, mass = (tiles.empty((own, 1), tw.float32) for _ in range(2))
                for r in tw.loop(0, own, 32):
                    softmax_step(*(each[r : r + 32] for each in (scores[mine], weights[mine], peak, new_peak, mass)))
                decay = tiles.exp(tiles.sub(peak, new_peak, "UB"), "UB")  # How much the earlier weights have shrunk.
                tiles.add(total, tiles.mul(total, total, decay), mass)
                tiles.move(peak, new_peak)

                tiles.lag(4)  # The cube goes on to later scores while the vector cores work on these.
                product = tiles.empty((rows, 128), tw.float32, "L0C")
                values, weighing = tiles.load(v[h, j : j + 256], "L1"), tiles.load(weights, "L1")
                for c in tw.loop(0, keys.shape[0], 128):
                    left = tiles.extract(weighing[:, c : c + 128], "L0A")
                    right = tiles.extract(values[c : c + 128], "L0B")
                    if c == 0:
                        tiles.matmul(product, left, right)
                    else:
                        tiles.matmul_acc(product, left, right)
                passed = tiles.store(tiles.empty(product.shape, tw.float32, "GM", copies=8), product)
                tiles.add(mixed, tiles.row_expand_mul(mixed, mixed, decay), tiles.load(passed[mine], "UB"))
            tiles.store(result, tiles.row_expand_div(mixed, mixed, total))
    return out


def reference(q, k, v):
    weights = np.exp(q.astype(np.float64) @ k.mT / 128**0.5)
    return weights / weights.sum(-1, keepdims=True) @ v


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    for queries, keys in ((1, 1), (200, 333), (33, 2500)):
        q, k, v = (rng.standard_normal((2, n, 128)).astype(np.float16) for n in (queries, keys, keys))
        assert_close(attention(q, k, v), reference(q, k, v), atol=1e-3)
        print(f"{queries} queries, {keys} keys: {attention.compile().profile(q, k, v).time_us:.1f} us modelled")
