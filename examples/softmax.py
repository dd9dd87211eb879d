"""Reductions. Five ops fuse into one launch, whether or not a row fits on the chip."""

import numpy as np

import tilefwk as tw
from tilefwk.testing import assert_close


@tw.jit
def softmax(x: tw.Tensor[tw.float32, "M", "N"]):
    powers = tw.exp(x - tw.max(x, axis=-1, keepdims=True))
    return powers / tw.sum(powers, axis=-1, keepdims=True)


if __name__ == "__main__":
    for shape in ((37, 1001), (3, 100_000)):
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        powers = np.exp(x.astype(np.float64))
        assert_close(softmax(x), powers / powers.sum(-1, keepdims=True), rtol=1e-5, atol=0)
        profile = softmax.compile().profile(x)
        print(f"{shape}: {profile.launches} launch, {profile.time_us:.1f} us modelled")
