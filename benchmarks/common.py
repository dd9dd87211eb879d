"""Arguments and kernels that the benchmarks share with each other and with the ceilings in tests/speed."""

import numpy as np

import tilefwk as tw
from tilefwk import nn


def half(*shape):
    return tw.Tensor(tw.float16, shape)


def single(*shape):
    return tw.Tensor(tw.float32, shape)


def shuffled(count, among):
    """Distinct scattered positions, the same with every NumPy."""
    return (np.arange(count) * 7919 % among).astype(np.int32)


def accumulated(x, w):
    out = tw.empty((x.shape[0], w.shape[1]))
    for i in tw.loop(0, x.shape[0], 128):
        rows = x[i : i + 128]
        total = tw.zeros((rows.shape[0], w.shape[1]))
        for k in tw.loop(0, w.shape[0], 128):
            total = total + tw.matmul(rows[:, k : k + 128], w[k : k + 128], out_dtype=tw.float32)
        out[i : i + 128] = total
    return out


def row_by_row(x):
    out = tw.empty_like(x)
    for row in tw.loop(x.shape[0]):
        out[row] = tw.exp(x[row])
    return out


def by_segments(x, starts, out):
    for segment in tw.loop(starts.shape[0] - 1, parallel=True):
        low, high = (tw.get_tensor_data(starts, [segment + end]) for end in (0, 1))
        out[low:high] = nn.softmax(x[low:high])


def store_rows(cache, rows, slots):
    cache[slots] = rows
