"""A matmul in explicit tiles, for any sizes. The compiler adds the tails, the double buffering and every flag."""

import numpy as np

import tilefwk as tw
from tilefwk import tiles
from tilefwk.testing import assert_close

K = tw.symbol("K", min=1)


@tiles.kernel
def gemm(a: tw.Tensor[tw.float16, "M", K], b: tw.Tensor[tw.float16, "N", K]):
    out = tw.empty((a.shape[0], b.shape[0]), tw.float32)
    for i in tiles.grid(0, a.shape[0], 128):
        for j in tiles.grid(0, b.shape[0], 256):
            total = tiles.empty(out[i : i + 128, j : j + 256].shape, tw.float32, "L0C")
            for k in tw.loop(0, a.shape[1], 256):
                rows = tiles.load(a[i : i + 128, k : k + 256], "L1")
                cols = tiles.load(b[j : j + 256, k : k + 256].T, "L1")
                for step in tw.loop(0, rows.shape[1], 64):
                    left = tiles.extract(rows[:, step : step + 64], "L0A")
                    right = tiles.extract(cols[step : step + 64], "L0B")
                    if k + step == 0:
                        tiles.matmul(total, left, right)
                    else:
                        tiles.matmul_acc(total, left, right)
            tiles.store(out[i : i + 128, j : j + 256], total)
    return out


if __name__ == "__main__":
    for m, n, k in ((1, 1, 1), (300, 257, 333), (0, 5, 7)):
        a, b = np.split(np.random.default_rng(0).standard_normal((m + n, k)).astype(np.float16), [m])
        assert_close(gemm(a, b), a.astype(np.float64) @ b.T, atol=1e-4)
    square = tw.Tensor(tw.float16, [3072, 3072])
    print(f"3072 cubed: {gemm.compile().profile(square, square).time_us:.0f} us modelled")
