"""The smallest kernel. One compile serves every length; the compiler handles tiles, tails and cores."""

import numpy as np

import tilefwk as tw
from tilefwk.testing import assert_close


@tw.jit
def add(x: tw.Tensor[tw.float32, "N"], y: tw.Tensor[tw.float32, "N"]):
    return x + y


if __name__ == "__main__":
    for length in (0, 1, 100_003):
        x, y = np.random.default_rng(0).standard_normal((2, length), np.float32)
        assert_close(add(x, y), x + y)
    print(f"right at 3 lengths, from {add.compile_count} compile")
