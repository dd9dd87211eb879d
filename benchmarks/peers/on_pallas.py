"""The workloads in Pallas: in blocks under the TPU interpreter's race detector, or whole with no checks."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from benchmarks.peers.workloads import inputs, serve, time_calls

BLOCK = 128
VECTOR_BLOCK = 16 * 1024  # Elements. Three such float32 blocks fill an Ascend vector core's buffer.


def add(x, y, out):
    out[...] = x[...] + y[...]


def softmax(x, out):
    out[...] = jax.nn.softmax(x[...], axis=-1)


def matmul(a, b, out):
    out[...] = jnp.dot(a[...].astype(jnp.float32), b[...].astype(jnp.float32)).astype(out.dtype)


def attention(q, k, v, out):
    out[...] = jax.nn.softmax(q[...] @ k[...].mT * q.shape[-1] ** -0.5, axis=-1) @ v[...]


def _blocks(kind, shape):
    """The grid, the inputs' blocks and the output's."""
    if kind == "add":
        run = pl.BlockSpec((VECTOR_BLOCK,), lambda i: (i,))
        return (shape[0] // VECTOR_BLOCK,), [run, run], run
    if kind == "softmax":
        rows = pl.BlockSpec((VECTOR_BLOCK // shape[1], shape[1]), lambda i: (i, 0))
        return (shape[0] * shape[1] // VECTOR_BLOCK,), [rows], rows
    if kind == "matmul":
        panels = [
            pl.BlockSpec((BLOCK, shape[0]), lambda i, _: (i, 0)),
            pl.BlockSpec((shape[0], BLOCK), lambda _, j: (0, j)),
        ]
        return (shape[0] // BLOCK,) * 2, panels, pl.BlockSpec((BLOCK, BLOCK), lambda i, j: (i, j))
    heads, length, dim = shape
    queries = pl.BlockSpec((1, BLOCK, dim), lambda h, i: (h, i, 0))
    head = pl.BlockSpec((1, length, dim), lambda h, _: (h, 0, 0))
    return (heads, length // BLOCK), [queries, head, head], queries


def simulate(kind, shape, calls, detect_races=False):
    kernel = {kernel.__name__: kernel for kernel in (add, softmax, matmul, attention)}[kind]
    arrays = inputs(kind, shape)
    options = {"interpret": True}
    if detect_races:
        grid, in_specs, out_specs = _blocks(kind, shape)
        interpret = pltpu.InterpretParams(detect_races=True)
        options = {"interpret": interpret, "grid": grid, "in_specs": in_specs, "out_specs": out_specs}
    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct(shape, arrays[0].dtype), **options)
    return time_calls(jax.jit(call).lower(*arrays).compile(), kind, shape, calls)


def simulate_with_races(kind, shape):
    """This takes up to a minute, so it is timed once, after a small add has warmed the interpreter up."""
    simulate("add", (VECTOR_BLOCK,), 1, detect_races=True)
    return {"later": simulate(kind, shape, 1, detect_races=True)["first"]}


if __name__ == "__main__":
    serve(simulate, simulate_with_races)
