"""The workloads in Triton's interpreter, which checks nothing."""

import os

import torch
import triton
import triton.language as tl

from benchmarks.peers.workloads import serve, time_calls

assert os.environ["TRITON_INTERPRET"] == "1"

ADD_BLOCK = 1024  # As in Triton's tutorial.
BLOCK = 128


@triton.jit
def add_kernel(x, y, out, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < size) + tl.load(y + at, mask=at < size), mask=at < size)


@triton.jit
def softmax_kernel(x, out, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    row = tl.load(x + at)
    weights = tl.exp(row - tl.max(row, axis=0))
    tl.store(out + at, weights / tl.sum(weights, axis=0))


@triton.jit
def matmul_kernel(a, b, out, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    span = tl.arange(0, BLOCK)
    rows, cols = (tl.program_id(0) * BLOCK + span)[:, None] * SIZE, (tl.program_id(1) * BLOCK + span)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for k in range(0, SIZE, BLOCK):
        total += tl.dot(tl.load(a + rows + (k + span)[None, :]), tl.load(b + (k + span)[:, None] * SIZE + cols))
    tl.store(out + rows + cols, total.to(tl.float16))


@triton.jit
def attention_kernel(q, k, v, out, scale, LENGTH: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr):
    block = tl.program_id(0) * LENGTH * DIM + tl.arange(0, BLOCK)[:, None] * DIM + tl.arange(0, DIM)[None, :]
    own = block + tl.program_id(1) * BLOCK * DIM
    queries = tl.load(q + own) * scale
    peak, total = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    mixed = tl.zeros((BLOCK, DIM), tl.float32)
    for start in range(0, LENGTH * DIM, BLOCK * DIM):
        scores = tl.dot(queries, tl.trans(tl.load(k + block + start)))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, axis=1)
        mixed = mixed * decay[:, None] + tl.dot(weights, tl.load(v + block + start))
    tl.store(out + own, mixed / total[:, None])


def add(x, y, out):
    add_kernel[(triton.cdiv(len(x), ADD_BLOCK),)](x, y, out, len(x), min(ADD_BLOCK, len(x)))


def softmax(x, out):
    softmax_kernel[(len(x),)](x, out, x.shape[1])


def matmul(a, b, out):
    matmul_kernel[(len(a) // BLOCK,) * 2](a, b, out, len(a), BLOCK)


def attention(q, k, v, out):
    heads, length, dim = q.shape
    attention_kernel[heads, length // BLOCK](q, k, v, out, dim**-0.5, length, dim, BLOCK)


def simulate(kind, shape, calls, batch=1):
    launch = {launch.__name__: launch for launch in (add, softmax, matmul, attention)}[kind]

    def call(*arrays):
        tensors = [torch.from_numpy(array) for array in arrays]
        launch(*tensors, out := torch.empty_like(tensors[0]))
        return out.numpy()

    return time_calls(call, kind, shape, calls, batch)


if __name__ == "__main__":
    serve(simulate)
