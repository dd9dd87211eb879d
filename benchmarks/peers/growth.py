"""How tilefwk's costs grow. Modules are loaded before the clock starts, so that their fixed cost hides nothing."""

import linecache
import tracemalloc

import numpy as np

import tilefwk as tw
from benchmarks.peers.on_tilefwk import KERNELS, compiled
from benchmarks.peers.workloads import KINDS, inputs, serve, timed

Rows = tw.Tensor[tw.float32, "rows", 64]


def fused(ops):
    """One long expression."""

    def kernel(x: Rows):
        for step in range(ops // 2):
            x = tw.maximum(x * 0.5, -1 / (1 + step))
        return x

    return kernel


def staged(ops):
    """Layers of five ops, each with a reduction and a matmul, so that there are many launches and temporaries."""

    def kernel(x: Rows, w: tw.Tensor[tw.float32, 64, 64]):
        for _ in range(ops // 5):
            x = tw.abs(x @ w)
            x = x / tw.sum(x, axis=1, keepdims=True) + 0.5
        return x

    return kernel


def branched(depth):
    """Run-time branches, each inside the last."""
    lines = ["def kernel(x: Rows, n: int):"]
    for level in range(1, depth + 1):
        lines += [f"{' ' * level}if n > {level}:", f"{' ' * level} x = x * 0.5 + {level}"]
    source, filename = "\n".join([*lines, " return x\n"]), f"<branches {depth}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    exec(compile(source, filename, "exec"), namespace := {"Rows": Rows})
    return namespace["kernel"]


def _warm_up():
    for kind, shape in {"softmax": (8, 8), "matmul": (8, 8), "attention": (1, 8, 8)}.items():
        arrays = inputs(kind, shape)
        compiled(KERNELS[kind], arrays)(*arrays)


def compile_size(kind, shape):
    _warm_up()
    spec = KINDS[kind]
    tensors = [tw.Tensor(tw.DataType[spec.dtype.__name__], shape) for _ in range(spec.operands)]
    return {"seconds": timed(compiled, KERNELS[kind], tensors)[0]}


def compile_length(family, length):
    _warm_up()
    kernel = {family.__name__: family for family in (fused, staged, branched)}[family](length)
    seconds, program = timed(compiled, kernel, [])
    x, w = inputs("add", (64, 64))
    arguments = {"fused": [x], "staged": [x, np.abs(w)], "branched": [x, length - 2]}[family]
    np.testing.assert_allclose(program(*arguments), tw.jit(kernel, backend="eager")(*arguments), rtol=1e-4)
    return {"seconds": seconds}


def simulate_size(kind, shape):
    """The seconds of a first checked call, and the most bytes that another such call holds, its result included."""
    _warm_up()
    arrays, spec = inputs(kind, shape), KINDS[kind]
    seconds, output = timed(compiled(KERNELS[kind], arrays), *arrays)
    assert np.allclose(output, spec.numpy(*arrays), spec.rtol, spec.atol)
    fresh = compiled(KERNELS[kind], arrays)
    tracemalloc.start()
    fresh(*arrays)
    return {"seconds": seconds, "bytes": tracemalloc.get_traced_memory()[1]}


if __name__ == "__main__":
    serve(compile_size, compile_length, simulate_size)
