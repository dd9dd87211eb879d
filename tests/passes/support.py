"""Inputs, references and questions about a compiled program, for the tests of any area."""

from dataclasses import replace

import numpy as np
import pytest

import tilefwk as tw
from tilefwk.ir.graph import Choice
from tilefwk.ir.tile import Instruction, Launch, Read, walk
from tilefwk.ir.verifier import verify
from tilefwk.passes import candidates, run_passes
from tilefwk.target import get_target

eager_and_sim = pytest.mark.parametrize("backend", ["eager", "sim"])


def normal(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def whole(*shape, dtype=np.float32, seed=0):
    """Small whole numbers, whose sums and products are exact."""
    return np.asarray(np.random.default_rng([seed, *shape]).integers(-3, 4, shape)).astype(dtype)


def awkward(dtype, *shape):
    """Ties, neighbours, both ends of the range, and for floats zeros and NaNs of either sign. Rows differ in mix."""
    rng, dtype = np.random.default_rng(shape), np.dtype(dtype.numpy)
    if dtype == np.bool_:
        return rng.random(shape) < 0.3
    bits = np.dtype(f"u{dtype.itemsize}")
    marks = np.array([0] if dtype.kind in "iu" else [0, 1, np.inf]).astype(dtype).view(bits)
    marks = np.concatenate([marks, marks + bits.type(1 << 8 * dtype.itemsize - 1)])
    near = rng.choice(marks, shape) + rng.integers(-2, 3, shape).astype(bits)
    anything = rng.integers(0, np.iinfo(bits).max, shape, bits, endpoint=True)
    return np.where(rng.random(shape) < rng.random((*shape[:-1], 1)) ** 3, near, anything).view(dtype)


def verified(kernel, *specs):
    """The kernel's program, having run each IR's verifier after each pass."""
    return checked(kernel.compile(*specs))


def checked(program):
    for _, result in run_passes(program.graph, get_target(program.options.target)):
        verify(result)
    program._tiles = program._tiles or result  # Lowering it once more would double the time of many tests.
    return program


def schedule_after(program, name):
    return next(result for done, result in run_passes(program.graph, program.tiles.target) if done == name)


def with_choices(program, choices):
    return program.with_graph(replace(program.graph, choices=tuple(Choice(*pair) for pair in choices.items())))


def every_plan(kernel, *specs, of=""):
    """The planner's own program, and then one for each candidate of the work that has `of` in its name."""
    program = verified(kernel, *specs)
    yield "by cost", program
    for work, names in candidates(program.graph, program.tiles.target).items():
        yield from ((name, checked(with_choices(program, {work: name}))) for name in names if of in work)


def with_plan(program, name):
    """The program with that candidate for its one piece of work."""
    (work,) = (work for work, names in candidates(program.graph, program.tiles.target).items() if name in names)
    return checked(with_choices(program, {work: name}))


def launches_run(program, *arguments):
    return program.profile(*arguments).launches


def launches(program):
    return [statement for statement in walk(program.tiles.host) if isinstance(statement, Launch)]


def instructions(program):
    parts = (body for kernel in program.tiles.kernels for body in kernel.parts.values())
    return [statement for body in parts for statement in walk(body) if isinstance(statement, Instruction)]


def instruction_names(program):
    return {instruction.name for instruction in instructions(program)}


def reads_on_the_host(program):
    """Whether the host waits for the device, to read a value."""
    return any(isinstance(statement, Read) for statement in walk(program.tiles.host))


def softmax(x, axis=-1):
    e = tw.exp(x - tw.max(x, axis=axis, keepdims=True))
    return e / tw.sum(e, axis=axis, keepdims=True)


def numpy_softmax(x, axis=-1):
    e = np.exp(x.astype(np.float64) - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)
