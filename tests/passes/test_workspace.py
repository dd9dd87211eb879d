"""Where temporaries lie in the workspace."""

from itertools import combinations

import pytest

import tilefwk as tw
from tilefwk import nn
from tilefwk.ir.tile import Launch, walk
from tilefwk.symbolic import evaluate

B, S = tw.symbol("B", 1, 64), tw.symbol("S", 1, 512)


@tw.jit
def layers(
    x: tw.Tensor[tw.float32, B, S, 768],
    qkv: tw.Tensor[tw.float32, 768, 2304],
    out: tw.Tensor[tw.float32, 768, 768],
    up: tw.Tensor[tw.float32, 768, 3072],
):
    for _ in range(3):
        q, k, v = tw.permute_dims((nn.layer_norm(x) @ qkv).reshape(B, S, 3, 12, 64), (2, 0, 3, 1, 4))
        x = x + tw.permute_dims(nn.attention(q, k, v), (0, 2, 1, 3)).reshape(B, S, 768) @ out
        x = x + nn.gelu(nn.layer_norm(x) @ up) @ up.mT
    return x


@pytest.mark.parametrize("sizes", [{"B": 1, "S": 16}, {"B": 2, "S": 200}, {"B": 64, "S": 512}], ids=str)
def test_fixed_scratch_among_symbolic_sizes_is_packed_closely(sizes):
    tiles = layers.compile().tiles
    launches = [statement for statement in walk(tiles.host) if isinstance(statement, Launch)]
    live = [[] for _ in launches]
    for temporary in tiles.temporaries:
        uses = [position for position, launch in enumerate(launches) if temporary.name in launch.buffers]
        for spans in live[uses[0] : uses[-1] + 1]:
            spans.append((evaluate(temporary.offset, sizes), evaluate(temporary.size, sizes)))
    workspace = evaluate(tiles.workspace_size, sizes)
    for spans in live:
        assert all(
            start + size <= later for (start, size), (later, _) in combinations([*sorted(spans), (workspace, 0)], 2)
        )
    assert workspace < 1.25 * max(sum(size for _, size in spans) for spans in live)
