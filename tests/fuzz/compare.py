"""Run a random program on NumPy and on tilefwk's back ends, and shrink one on which they differ."""

import contextlib
from dataclasses import replace

import numpy as np

import tilefwk as tw
from tests.fuzz.programs import LIMIT, define
from tests.passes.support import verified


class NumPy:
    """The names that a program uses, with no tilefwk behind them. Dtypes are ignored: every value is exact in all."""

    class Tensor:
        def __class_getitem__(cls, item):
            return cls

    def __getattr__(self, name):
        return np.float64 if name in tw.DataType.__members__ else getattr(np, name)

    def astype(self, x, dtype):
        return np.array(x, np.float64)

    def matmul(self, a, b, out_dtype=None):
        return a @ b

    def loop(self, *bounds, unroll=1):
        return range(*bounds)

    def tiling(self, **sizes):
        return contextlib.nullcontext()

    def get_tensor_data(self, tensor, offsets):
        return int(tensor[tuple(offsets)])


def arguments(program, sizes, exact):
    """The same values and the same sharing of memory, in float64 or in each argument's own dtype."""
    rng = np.random.default_rng(program.seed)
    arrays, earlier = [], {}
    for variable in program.arguments:
        shape = tuple(sizes.get(dim, dim) for dim in variable.shape)
        dtype = np.float64 if exact else tw.DataType[variable.dtype].numpy
        array, layout = np.asarray(rng.integers(-LIMIT, LIMIT, shape)).astype(dtype), rng.random()
        if layout < 0.1:
            array = np.array(array, order="F")
        elif layout < 0.2 and shape:
            array = np.repeat(array, 2, axis=-1)[..., ::-2]
        elif layout < 0.3:
            array = earlier.get((variable.shape, variable.dtype), array)
        arrays.append(earlier.setdefault((variable.shape, variable.dtype), array) if layout > 0.97 else array)
        earlier[variable.shape, variable.dtype] = array
    return arrays


def outcome(function, program, sizes, exact=False):
    """The results, then the arguments as the call left them."""
    arrays = arguments(program, sizes, exact)
    return [np.asarray(array).astype(np.float64) for array in (*function(*arrays, sizes["n"]), *arrays)]


def check(program, backends=("eager", "sim")):
    """Raises on any difference. Gives how many of the program's size sets NumPy accepts."""
    reference, kernel = define(program, NumPy()), tw.jit(define(program, tw), target=program.target)
    kernels = [kernel.with_options(backend=backend) for backend in backends]
    accepted = 0
    for sizes in program.sizes:
        try:
            expected = outcome(reference, program, sizes, exact=True)
        except ValueError:  # The maximum of nothing.
            continue
        accepted += 1
        for backend, function in zip(backends, kernels, strict=True):
            for position, (got, want) in enumerate(zip(outcome(function, program, sizes), expected, strict=True)):
                np.testing.assert_array_equal(got, want, strict=True, err_msg=f"{backend}, value {position}, {sizes}")
    if accepted:
        verified(kernels[-1])
    return accepted


def failure_of(program, backends=("eager", "sim")):
    try:
        check(program, backends)
    except Exception as error:
        return error
    return None


def _without_one_statement(block):
    for position in reversed(range(len(block))):
        item = block[position]
        yield [*block[:position], *block[position + 1 :]]
        if not isinstance(item, str):
            for body in _without_one_statement(item[1]):
                yield [*block[:position], (item[0], body), *block[position + 1 :]]


def _smaller(program):
    if len(program.sizes) > 1:
        yield from (replace(program, sizes=[sizes]) for sizes in program.sizes)
    if program.results != ["x0"]:
        yield replace(program, results=["x0"])
        yield from (replace(program, results=[name]) for name in program.results if len(program.results) > 1)
    yield from (replace(program, body=body) for body in _without_one_statement(program.body))


def shrink(program, backends=("eager", "sim")):
    """A smaller program that fails with the same kind of error."""
    kind = type(failure_of(program, backends))
    while smaller := next((p for p in _smaller(program) if type(failure_of(p, backends)) is kind), None):
        program = smaller
    return program
