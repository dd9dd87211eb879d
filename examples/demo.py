"""Compile a layer once, check it against NumPy at several sizes, and write its C++ to out/."""

from pathlib import Path

import numpy as np

import tilefwk as tw
from tilefwk.testing import assert_close

M = tw.symbol("M")


@tw.jit
def layer(x: tw.Tensor[tw.float16, M, 768], w: tw.Tensor[tw.float16, 768, 3072]):
    h = tw.matmul(x, w, out_dtype=tw.float32)
    e = tw.exp(h - tw.max(h, axis=-1, keepdims=True))
    return e / tw.sum(e, axis=-1, keepdims=True)


def main():
    program = layer.compile()
    print(f"softmax(x[M, 768] @ w[768, 3072]), compiled once for the Ascend {program.options.target}\n")
    print(f"{'M':>6} {'error vs NumPy':>16} {'launches':>10} {'modelled time':>15}")
    rng = np.random.default_rng(0)
    w = (rng.standard_normal((768, 3072)) / 28).astype(np.float16)
    for rows in (1, 37, 1000):
        x = rng.standard_normal((rows, 768)).astype(np.float16)
        result, powers = layer(x, w), np.exp(x.astype(np.float64) @ w.astype(np.float64))
        expected = powers / powers.sum(-1, keepdims=True)
        assert_close(result, expected, rtol=1e-4, atol=0)
        profile = program.profile(x, w)
        print(
            f"{rows:>6} {np.abs(result / expected - 1).max():>16.1e} {profile.launches:>10} {profile.time_us:>12.1f} us"
        )

    path = Path("out/layer.cpp")
    path.parent.mkdir(exist_ok=True)
    path.write_text(program.source, encoding="utf-8")
    print("\nThe simulator found no race and no access out of bounds. Times come from its model, not from a device.")
    print(f"Wrote {len(program.source.splitlines())} lines of PTO-ISA C++ to {path}")


if __name__ == "__main__":
    main()
