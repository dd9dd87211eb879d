"""The cube. All three sizes are symbolic, the weight is read transposed, and the bias joins the product."""

import numpy as np

import tilefwk as tw
from tilefwk.testing import assert_close


@tw.jit
def linear(x: tw.Tensor[tw.float16, "M", "K"], w: tw.Tensor[tw.float16, "N", "K"], bias: tw.Tensor[tw.float32, "N"]):
    return tw.matmul(x, w.T, out_dtype=tw.float32) + bias


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    for m, k, n in ((300, 200, 129), (5, 0, 7)):
        x, w = rng.standard_normal((m, k)).astype(np.float16), rng.standard_normal((n, k)).astype(np.float16)
        bias = rng.standard_normal(n, np.float32)
        assert_close(linear(x, w, bias), x.astype(np.float64) @ w.T + bias, atol=1e-4)

    square = tw.Tensor(tw.float16, [2048, 2048])  # A profile needs only shapes.
    time_us = linear.compile().profile(square, square, tw.Tensor(tw.float32, [2048])).time_us
    print(f"2048 cubed: {time_us:.0f} us, {2 * 2048**3 / time_us / 1e6:.0f} TFLOP/s modelled")
