"""The workloads in pypto's SIM mode. It computes no numbers, so only its times are compared."""

import contextlib
import tempfile
from pathlib import Path

import pypto
import torch

from benchmarks.peers.workloads import inputs, serve, timed

jit = pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.SIM})
CUBE_TILES = [128, 128], [128, 128], [128, 128]


def softmax(x: pypto.Tensor(), out: pypto.Tensor()):
    pypto.set_vec_tile_shapes(8, 1024)
    weights = pypto.exp(x - pypto.amax(x, -1, True))
    out[:] = weights / pypto.sum(weights, -1, True)


def matmul(a: pypto.Tensor(), b: pypto.Tensor(), out: pypto.Tensor()):
    pypto.set_cube_tile_shapes(*CUBE_TILES)
    out[:] = pypto.matmul(a, b, pypto.DT_FP16)


def attention(q: pypto.Tensor(), k: pypto.Tensor(), v: pypto.Tensor(), out: pypto.Tensor()):
    pypto.set_cube_tile_shapes([128, 128], [64, 64], [128, 128])
    pypto.set_vec_tile_shapes(16, 512)
    scores = pypto.matmul(q, k, pypto.DT_FP32, b_trans=True) * 0.125
    weights = pypto.exp(scores - pypto.amax(scores, -1, True))
    shares = weights / pypto.sum(weights, -1, True)
    pypto.set_cube_tile_shapes([128, 128], [128, 128], [64, 64])
    out[:] = pypto.matmul(shares, v, pypto.DT_FP32)


def compile_and_model(kind, shape):
    """One call compiles and then runs the cost model, so the two are told apart by timing its `compile`."""
    kernel = jit({kernel.__name__: kernel for kernel in (softmax, matmul, attention)}[kind])
    tensors = [torch.from_numpy(array) for array in inputs(kind, shape[-2:])]
    seconds, untimed = {}, kernel.compile

    def timed_compile(*args):
        seconds["compile"], _ = timed(untimed, *args)

    kernel.compile = timed_compile
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        total, _ = timed(kernel, *tensors, torch.empty_like(tensors[0]))
        assert any(Path().rglob("*.stat.report.txt")), "the cost model wrote no report"
    return seconds | {"model": total - seconds["compile"]}


if __name__ == "__main__":
    serve(compile_and_model)
