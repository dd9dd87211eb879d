"""Sorting and gathering. Each token goes to two of eight experts, whose group sizes are known only at run time."""

import numpy as np

import tilefwk as tw
from tilefwk import nn
from tilefwk.testing import assert_close

EXPERTS, WIDTH = 8, 96


@tw.jit
def mixture(
    x: tw.Tensor[tw.float32, "T", WIDTH],
    router: tw.Tensor[tw.float32, WIDTH, EXPERTS],
    experts: tw.Tensor[tw.float32, EXPERTS, WIDTH, WIDTH],
):
    weights, chosen = nn.moe_route(x @ router, k=2)
    rows, group_sizes, places = nn.moe_dispatch(x, chosen, EXPERTS)
    return nn.moe_combine(nn.grouped_matmul(rows, experts, group_sizes), places, weights)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x = rng.standard_normal((77, WIDTH), np.float32)
    router = rng.standard_normal((WIDTH, EXPERTS), np.float32) / 10
    experts = rng.standard_normal((EXPERTS, WIDTH, WIDTH), np.float32) / 10

    gates = np.exp(x.astype(np.float64) @ router)
    gates[gates < np.sort(gates)[:, -2:-1]] = 0
    expected = np.einsum("te,ti,eio->to", gates / gates.sum(1, keepdims=True), x, experts)
    assert_close(mixture(x, router, experts), expected)
    print(f"mixed 2 of {EXPERTS} experts for {len(x)} tokens")
