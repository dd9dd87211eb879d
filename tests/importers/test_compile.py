"""torch.compile, and kernels as custom ops."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import tilefwk as tw
from tests.importers.support import assert_same, export


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    counters.clear()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.scale = nn.LayerNorm(16), nn.Linear(16, 48), 0.35

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        spelled_out = (q @ k.mT * self.scale).softmax(-1) @ v
        mixed = spelled_out + nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + mixed.transpose(1, 2).flatten(2) + torch.tensor([1.0, 2.0]).repeat(8)


@torch.no_grad()
def test_one_compile_serves_every_size_and_sees_new_weights():
    model = Block().eval()
    compiled = torch.compile(model, backend="tilefwk", dynamic=True)
    for shape in ((3, 5, 16), (4, 37, 16)):
        assert_same(compiled(x := torch.randn(shape)), model(x))
        model.qkv.weight.mul_(0.5)
    assert counters["frames"]["ok"] == 1


def test_a_new_float_compiles_again():
    compiled = torch.compile(lambda x, scale: x * scale, backend="tilefwk", dynamic=True)
    for scale in (0.35, 0.1):
        assert_same(compiled(x := torch.randn(3), scale), x * scale)


def test_results_are_laid_out_as_in_pytorch_and_writes_are_kept():
    def function(x, total):
        total += x.sum()
        return x.T * 2, x[1:], torch.ones(2)

    x, ours, theirs = torch.randn(3, 4), torch.ones(()), torch.ones(())
    results = torch.compile(function, backend="tilefwk", options={"backend": "eager"})(x, ours)
    assert_same((results, ours), (function(x, theirs), theirs))
    assert results[0].stride() == (1, 4)


@pytest.mark.parametrize(
    "layers",
    [
        lambda: (nn.Conv2d(4, 6, (3, 2), (2, 3), 1, (1, 2), 2), nn.MaxPool2d(2, 1), nn.AdaptiveAvgPool2d((2, 3))),
        lambda: (nn.ConvTranspose2d(4, 3, 3, 2, 1, 1), nn.AvgPool2d(3, 2, 1, True, False)),
    ],
    ids=["convolution", "transposed"],
)
def test_gradients_of_convolution_and_pooling(layers):
    model, x = nn.Sequential(*layers()), torch.randn(2, 4, 10, 14, requires_grad=True)
    ours, theirs = (
        torch.autograd.grad(form(x).square().sum(), [x, *model.parameters()])
        for form in (torch.compile(model, backend="tilefwk"), model)
    )
    assert_same(ours, theirs)


def test_nothing_falls_back():
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=r"UnsupportedError(?s:.*)aten\.special_airy_ai"):
        torch.compile(torch.special.airy_ai, backend="tilefwk")(torch.ones(3))


@tw.jit
def halves(x: tw.Tensor[tw.float32, "M", "N"], gain: float, rows: int):
    return x[::2] * gain, tw.sum(x[: tw.maximum(rows, 0)], axis=1).astype(tw.float16)


@tw.jit
def accumulate(total: tw.Tensor[tw.float32, "N"], x: tw.Tensor[tw.float32, "M", "N"]):
    total += tw.sum(x, axis=0)


halves_op, accumulate_op = tw.torch_op("tests::halves", halves), tw.torch_op("tests::accumulate", accumulate)


def test_custom_ops_pass_torchs_own_checks():
    torch.library.opcheck(halves_op, (torch.randn(5, 3), 2.0, 4))
    torch.library.opcheck(accumulate_op, (torch.randn(3), torch.randn(5, 3)))


def with_the_op(x):
    a, b = torch.ops.tests.halves(x + 1, 3.0, 2)
    return a.flatten(), b


@pytest.mark.parametrize("backend", ["aot_eager", "tilefwk", None])
def test_a_custom_op_keeps_sizes_dynamic(backend):
    if backend:
        compiled = torch.compile(with_the_op, backend=backend, dynamic=True, fullgraph=True)
    else:
        compiled = tw.from_torch(export(with_the_op, torch.ones(7, 4), dynamic=[(0, 1)]))
    for shape in ((7, 4), (12, 9)):
        x = torch.randn(shape)
        assert_same(compiled(x), (((x + 1)[::2] * 3).flatten(), (x + 1)[:2].sum(1).half()), 1e-3)
    assert not backend or counters["stats"]["unique_graphs"] == 1


def test_a_tensor_parallel_llama_layer_on_two_ranks():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    example = Path(__file__).parents[2] / "examples" / "tensor_parallel.py"
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, example],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert "on 2 ranks match PyTorch" in done.stdout
    assert 4 <= int(re.search(r"runs (\d+) programs", done.stdout)[1]) <= 9
