"""The workloads in tilefwk. A job has a fresh process, so it pays for every module that loads on first use."""

import tilefwk as tw
from benchmarks.peers.workloads import inputs, serve, time_calls, timed
from tilefwk import nn


def add(x, y):
    return x + y


def softmax(x):
    return nn.softmax(x)


def matmul(a, b):
    return a @ b


def attention(q, k, v):
    return nn.attention(q[None], k[None], v[None])[0]


KERNELS = {kernel.__name__: kernel for kernel in (add, softmax, matmul, attention)}


def compiled(function, arrays):
    program = tw.jit(function).compile(*arrays)
    assert program.source
    return program


def compile_and_model(kind, shape):
    arrays = inputs(kind, shape)
    cold, program = timed(compiled, KERNELS[kind], arrays)
    model, profile = timed(program.profile, *arrays)
    assert profile.time_us > 0
    time_calls(program, kind, shape, calls=1)
    return {"compile": cold, "model": model}


def simulate(kind, shape, calls, batch=1, check=True):
    kernel = tw.jit(KERNELS[kind], check=check)
    kernel.compile(*inputs(kind, shape))
    return time_calls(kernel, kind, shape, calls, batch)


if __name__ == "__main__":
    serve(compile_and_model, simulate)
