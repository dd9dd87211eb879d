"""Loops and branches whose bounds are read from a tensor at run time."""

import numpy as np

import tilefwk as tw
from tilefwk.testing import assert_close


@tw.jit
def ragged_sum(
    x: tw.Tensor[tw.float32, "B", "S", 64], lengths: tw.Tensor[tw.int32, "B"], out: tw.Tensor[tw.float32, "B", 64]
):
    for b in tw.loop(x.shape[0]):  # Spread over cores, since no trip touches another's row of `out`.
        length = tw.get_tensor_data(lengths, [b])
        total = tw.zeros([64])
        for s in tw.loop(0, length, 128):  # Stays in order, since it carries `total`.
            total = total + tw.sum(x[b, s : min(s + 128, length)], axis=0)
        if length > 0:
            out[b] = total


if __name__ == "__main__":
    x = np.random.default_rng(0).random((4, 300, 64), np.float32)
    lengths, out = np.int32([300, 0, 1, 129]), np.full((4, 64), -1, np.float32)
    ragged_sum(x, lengths, out)
    assert_close(out, [x[b, :n].sum(0, np.float64) if n else np.full(64, -1) for b, n in enumerate(lengths)])
    print(f"summed sequences of {lengths.tolist()} rows")
