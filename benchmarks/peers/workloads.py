"""The work that every tool is given, its right answers, and the clock. It needs only NumPy."""

import json
import resource
import statistics
import sys
import time
from dataclasses import dataclass

import numpy as np


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def matmul(a, b):
    """Through float32 BLAS. NumPy's own float16 matmul is a plain loop, and would flatter every simulator."""
    return (a.astype(np.float32) @ b.astype(np.float32)).astype(np.float16)


def attention(q, k, v):
    return softmax(q @ k.mT * q.shape[-1] ** -0.5) @ v


@dataclass(frozen=True)
class Kind:
    numpy: object
    operands: int
    dtype: type
    rtol: float
    atol: float


KINDS = {
    "add": Kind(np.add, 2, np.float32, 0, 0),
    "softmax": Kind(softmax, 1, np.float32, 1e-5, 0),
    "matmul": Kind(matmul, 2, np.float16, 1e-3, 1e-3),
    "attention": Kind(attention, 3, np.float32, 1e-4, 1e-5),
}


def inputs(kind, shape):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32).astype(KINDS[kind].dtype) for _ in range(KINDS[kind].operands)]


def cpu_seconds():
    """Of all threads, and of the child processes that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def timed(function, *args):
    start = cpu_seconds()
    result = function(*args)
    return cpu_seconds() - start, result


def time_calls(function, kind, shape, calls, batch=1):
    """The first call's seconds, and the median of the later ones. Every output is checked against NumPy's.

    Calls too short for the clock are timed a `batch` at a time.
    """
    arrays, spec = inputs(kind, shape), KINDS[kind]
    expected, seconds = spec.numpy(*arrays), []
    for count in [1, *[batch] * (calls - 1)]:
        elapsed, outputs = timed(lambda count: [np.asarray(function(*arrays)) for _ in range(count)], count)
        seconds.append(elapsed / count)
        while outputs:
            _check(outputs.pop(), expected, spec)
    return {"first": seconds[0], "later": statistics.median(seconds[1:]) if calls > 1 else None}


def _check(output, expected, spec):
    if output.shape != expected.shape or not np.allclose(output, expected, spec.rtol, spec.atol):
        np.testing.assert_allclose(output, expected, spec.rtol, spec.atol, strict=True)


def serve(*jobs):
    """Run the job that the command line names, and print its answer as the last line."""
    name, arguments = sys.argv[1], json.loads(sys.argv[2])
    answer = next(job for job in jobs if job.__name__ == name)(*arguments)
    print(f"\n{json.dumps(answer)}", flush=True)


def simulate(kind, shape, calls, batch=1):
    return time_calls(KINDS[kind].numpy, kind, shape, calls, batch)


if __name__ == "__main__":
    serve(simulate)
