"""The call that an export's self-test makes, with the simulator's answer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from tilefwk import sim
from tilefwk.dtypes import Array, TileOpFormat
from tilefwk.errors import BoundsError, CapacityError, Error, ShapeError
from tilefwk.frozen import frozen
from tilefwk.ir.common import FloatArg, Signature, TensorType
from tilefwk.ir.tile import TileProgram
from tilefwk.symbolic import Symbol, bounds, double_bits, evaluate

# Ragged and unequal sizes find the most faults. Equal and round ones are likelier to pass a program's guards.
_SIZE_CHOICES = ((37, 21, 5, 3, 2), (19,), (64,), (16,), (5,), (2,), (1,))
_MOST_GROWTH = 1 << 24  # Bytes by which the chosen sizes may grow the tensors, over the least ones.


@frozen
class Example:
    """The arguments of one call, as a back end takes them."""

    arrays: Mapping[str, Array]
    scalars: Mapping[str, int | float]


@frozen
class Answered:
    scalars: Mapping[str, int | float]
    before: dict[str, Array]
    after: dict[str, Array]  # Only what the program writes.


def answer(program: TileProgram, example: Example) -> Answered:
    signature = program.signature
    before = {buffer.name: example.arrays[buffer.name] for buffer in signature.arguments}
    before |= {b.name: np.zeros(_shape(b.type, example.scalars), b.type.packed.dtype.numpy) for b in signature.results}
    after = {name: before[name].copy() for name in (*signature.written, *(b.name for b in signature.results))}
    sim.run(program, before | after, example.scalars)
    return Answered(example.scalars, before, after)


def invent(program: TileProgram) -> Answered:
    """A call on seeded data, at the first sizes that the program accepts."""
    signature, problem = program.signature, None
    for scalars in _candidates(signature):
        random = np.random.RandomState(0)  # Unlike a Generator's, its stream is the same in every NumPy release.
        try:
            arrays = {buffer.name: _filled(buffer.type, scalars, random) for buffer in signature.arguments}
            return answer(program, Example(arrays, scalars))
        except (ShapeError, BoundsError, CapacityError) as error:
            problem = problem or error
    reason = f" ({problem.message})" if isinstance(problem, Error) else ""
    raise ShapeError(
        f"{signature.name} refused every input made up for its self-test{reason}; give the arguments of one call, "
        "as in program.export(folder, x, y)"
    )


def _candidates(signature: Signature) -> Iterator[dict[str, int | float]]:
    symbols = [scalar for scalar in signature.scalars if isinstance(scalar, Symbol)]
    floats = {scalar.name: 0.5 for scalar in signature.scalars if isinstance(scalar, FloatArg)}
    bits = {name: double_bits(floats[parameter]) for parameter, name in signature.doubles}
    buffers = (*signature.arguments, *signature.results)
    choices = [
        {s.name: _nearest(s, wish) for s, wish in zip(symbols, itertools.cycle(wishes))} | bits
        for wishes in _SIZE_CHOICES
    ]
    usable = []
    for sizes in choices:
        try:
            if all(size >= 0 for buffer in buffers for size in _shape(buffer.type, sizes)):
                usable.append((sum(evaluate(buffer.type.nbytes, sizes) for buffer in buffers), sizes))
        except ZeroDivisionError:
            continue
    least = min((size for size, _ in usable), default=0)
    yield from ({**sizes, **floats} for size, sizes in usable if size <= least + _MOST_GROWTH)


def _nearest(symbol: Symbol, wish: int) -> int:
    (low, high), step = bounds(symbol), symbol.multiple_of
    value = math.ceil(max(wish, low) / step) * step
    return value if value <= high else int(high) // step * step


def _shape(type: TensorType, scalars: Mapping[str, int | float]) -> tuple[int, ...]:
    sizes = {name: value for name, value in scalars.items() if isinstance(value, int)}
    return tuple(evaluate(size, sizes) for size in type.packed.stored_shape)


def _filled(type: TensorType, scalars: Mapping[str, int | float], random: np.random.RandomState) -> Array:
    """Integers are 0 or 1, since they may be indices or lengths."""
    shape = _shape(type, scalars)
    values = np.asarray(random.standard_normal(shape) if type.dtype.is_float else random.randint(0, 2, shape))
    if type.format is TileOpFormat.NZ:  # The padding of the fractals must be zero.
        *_, rows, cols = _shape(TensorType(type.dtype, type.shape), scalars)
        strip, block, row, col = np.indices(shape[-4:], sparse=True)
        values = np.where((block * shape[-2] + row < rows) & (strip * shape[-1] + col < cols), values, 0)
    return values.astype(np.float32).astype(type.packed.dtype.numpy)
