"""Run a random program on NumPy and on tilefwk's back ends, and shrink one on which they differ."""

import contextlib
import random
from dataclasses import replace

import numpy as np

import tilefwk as tw
from tests.fuzz import edges
from tests.fuzz.programs import define
from tests.fuzz.tensors import LIMIT
from tests.passes.support import checked, with_choices
from tilefwk.passes import candidates
from tilefwk.target import get_target


class NumPy:
    """The names that a program uses, with no tilefwk behind them."""

    def __init__(self, in_float64):
        self.in_float64 = in_float64

    class Tensor:
        def __class_getitem__(cls, item):
            return cls

    def __getattr__(self, name):
        if name not in tw.DataType.__members__:
            return getattr(np, name)
        return np.float64 if self.in_float64 else tw.DataType[name].numpy

    def astype(self, x, dtype):
        return np.array(x).astype(dtype)

    def matmul(self, a, b, out_dtype=None):
        return a @ b

    def loop(self, *bounds, unroll=1, parallel=None):
        return range(*bounds)

    def tiling(self, **sizes):
        return contextlib.nullcontext()

    def get_tensor_data(self, tensor, offsets):
        return int(tensor[tuple(offsets)])


class NumPyOnThe950(NumPy):
    """Its division and its square root, which are in float32, take a subnormal for zero and never give one."""

    def divide(self, a, b):
        return _flushed(np.divide(_flushed(a), _flushed(b)))

    def sqrt(self, x):
        return np.sqrt(_flushed(x))


def _flushed(x):
    return np.where(np.abs(np.float64(x)) < 2.0**-126, x * np.zeros_like(x), x)


def arguments(program, sizes, exact):
    """The same values and the same sharing of memory, in float64 or in each argument's own dtype."""
    rng = np.random.default_rng(program.seed)
    arrays, earlier = [], {}
    for variable in program.arguments:
        shape = tuple(sizes.get(dim, dim) for dim in variable.shape)
        dtype = np.float64 if exact else tw.DataType[variable.dtype].numpy
        array, layout = np.asarray(rng.integers(-LIMIT, LIMIT, shape)).astype(dtype), rng.random()
        if program.elements == "edges":
            array = edges.elements(rng, shape, variable.dtype)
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
    results = function(*arrays, *(sizes[name] for name in program.scalars))
    return [_widened(np.asarray(array), program) for array in (*results, *arrays)]


def _widened(array, program):
    return array.astype(np.int64 if program.elements == "edges" and array.dtype.kind in "iu" else np.float64)


@np.errstate(all="ignore")
def with_random_plans(kernel, seed):
    """Its program, with a candidate picked at random for most of the work that has several."""
    try:
        program, picker = kernel.with_options(backend="eager").compile(), random.Random(seed)
    except tw.ShapeError:  # NumPy may reject it too. If not, the call raises this again.
        return kernel
    found = candidates(program.graph, get_target(program.options.target))
    choices = {work: picker.choice(names) for work, names in found.items() if picker.random() < 0.8}
    return with_choices(program, choices).with_options(backend=kernel.options.backend)


def check(program, backends=("eager", "sim"), verify=True, random_plans=False):
    """Raises on any difference. Gives how many of the program's calls NumPy accepts."""
    in_float64 = program.elements == "whole"
    numpy = NumPyOnThe950 if program.target.startswith("950") else NumPy
    reference, function = define(program, numpy(in_float64)), define(program, tw)
    kernels = [tw.jit(function, target=program.target, backend=backend) for backend in backends]
    random_plans = random_plans and "configure" not in function.__globals__  # A Program would keep the old settings.
    if random_plans:
        kernels = [with_random_plans(kernel, program.seed) for kernel in kernels]
    accepted = 0
    for sizes in program.sizes:
        for configure in filter(None, (each.__globals__.get("configure") for each in (reference, function))):
            configure(**sizes)
        try:
            expected = outcome(reference, program, sizes, in_float64)
        except (ValueError, OverflowError):  # The maximum of nothing, or the int of a NaN or an infinity.
            if not in_float64:
                np.testing.assert_raises(tw.Error, outcome, kernels[-1], program, sizes)
            continue
        accepted += 1
        for backend, kernel in zip(backends, kernels, strict=True):
            for position, (got, want) in enumerate(zip(outcome(kernel, program, sizes), expected, strict=True)):
                np.testing.assert_array_equal(got, want, strict=True, err_msg=f"{backend}, value {position}, {sizes}")
    if accepted and verify:
        checked(kernels[-1] if random_plans else kernels[-1].compile())
    return accepted


def failure_of(program, backends=("eager", "sim"), random_plans=False):
    try:
        check(program, backends, True, random_plans)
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


def shrink(program, backends=("eager", "sim"), random_plans=False):
    """A smaller program that fails with the same kind of error."""
    kind = type(failure_of(program, backends, random_plans))
    while smaller := next((p for p in _smaller(program) if type(failure_of(p, backends, random_plans)) is kind), None):
        program = smaller
    return program
