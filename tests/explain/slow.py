"""Kernels that are slow on purpose, each in its own way. `# slow` marks the line that is to blame.

Each takes `fast`, a constant that makes the change that `explain` asks for, unless that is in the call.
"""

from contextlib import nullcontext

import tilefwk as tw
from tilefwk import tiles


@tw.jit
def unproved_independence(x, rows, out, fast):
    for i in tw.loop(x.shape[0], parallel=fast or None):  # slow
        out[rows[i].item()] = tw.exp(x[i]) / tw.sum(x[i])


@tw.jit
def carried_number(x, out, fast):
    start = 0
    for i in tw.loop(x.shape[0]):  # slow
        if fast:
            start = i * x.shape[1]
        out[start : start + x.shape[1]] = tw.exp(x[i])
        start += x.shape[1]


@tw.jit
def carried_tensor(x, fast):
    if fast:
        return tw.sum(x / tw.max(x, axis=1, keepdims=True), axis=0)
    total = tw.zeros([x.shape[1]], dtype=x.dtype)
    for i in tw.loop(x.shape[0]):  # slow
        total = total + x[i] / tw.max(x[i])
    return total


@tw.jit
def host_read(x, scale, fast):
    if fast:
        return x * tw.where(scale[0] > 0, 2.0, 3.0)
    if scale[0].item() > 0:  # slow
        return x * 2.0
    return x * 3.0


@tw.jit
def few_trips(x, w, out, fast):
    rows = 64 if fast else x.shape[0] // 2
    for i in tw.loop(0, x.shape[0], rows):  # slow
        h = x[i : i + rows]
        for layer in tw.loop(w.shape[0]):
            h = tw.tanh(h * w[layer])
        out[i : i + rows] = h


@tw.jit
def tiny_tiles(x, fast):
    with nullcontext() if fast else tw.tiling(vec=(2, 64)):
        return tw.exp(x)  # slow


@tw.jit
def tiny_products(a, b, fast):
    with nullcontext() if fast else tw.tiling(cube=(32, 32, 256)):
        return a @ b  # slow


@tw.jit
def one_buffer(a, b, fast):
    with nullcontext() if fast else tw.tiling(buffers=1):
        return a @ b  # slow


@tw.jit
def unaligned_rows(x, fast):
    return x[:, :128] + 1  # slow


@tw.jit
def one_column(x, fast):
    return (x[3] if fast else x[:, 3]) * 2  # slow


@tw.jit
def float32_product(a, b, fast):
    if fast:
        a, b = a.astype(tw.float16), b.astype(tw.float16)
    return tw.matmul(a, b, out_dtype=tw.float32)  # slow


@tw.jit
def copied_to_write(cache, row, fast):
    old = cache.copy()
    early = tw.sum(old, axis=1) if fast else None
    cache[0] = row
    return (early if fast else tw.sum(old, axis=1)) * 2  # slow


@tw.jit
def long_rows(x, fast):
    peak = tw.max(x, axis=1, keepdims=True)
    if fast:
        return tw.mean(x * x, axis=1, keepdims=True) / (peak * peak)
    return tw.mean((x / peak) ** 2, axis=1, keepdims=True)  # slow


@tw.jit
def ordered_scatter(table, ids, rows, fast):
    return tw.scatter_add(table, tw.broadcast_to(ids[:, None], rows.shape), rows, axis=0)  # slow


@tw.jit
def doubled(x: tw.Tensor[tw.float32, "M", 2048]):
    return x * 2


DOUBLED = doubled.compile()


@tw.jit
def across_a_call(x, fast):
    y = tw.exp(x)
    return (doubled if fast else DOUBLED)(y) + 1  # slow


@tw.jit
def too_large_for_ub(x, w, out, fast):
    rows = 16 if fast else 128
    for i in tw.loop(0, x.shape[0], rows):
        h = x[i : i + rows]
        for layer in tw.loop(w.shape[0]):
            h = h * w[layer] + 1  # slow
        out[i : i + rows] = h


@tw.jit
def wide_integers(x, y, fast):
    if fast:
        x, y = x.astype(tw.int32), y.astype(tw.int32)
    return tw.sum(x[:, None] * y, axis=1).astype(tw.int64)  # slow


@tiles.kernel
def no_grid(x, out, fast):
    for i in (tiles.grid if fast else tw.loop)(0, x.shape[0], 16):  # slow
        tiles.store(out[i : i + 16], tiles.exp(tiles.load(x[i : i + 16], "UB"), "UB"))


@tiles.kernel
def one_copy(x, out, fast):
    for i in tiles.grid(0, x.shape[0], 16):
        a = tiles.load(x[i : i + 16], "UB", copies=None if fast else 1)  # slow
        for _ in range(3):
            tiles.sqrt(a, a)
        tiles.store(out[i : i + 16], a)
