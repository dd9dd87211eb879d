"""What a graph means: run it in NumPy, one op's `reference` at a time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace

import numpy as np

from tilefwk.dtypes import Array, TileOpFormat
from tilefwk.errors import BoundsError, Error, ShapeError
from tilefwk.ir.common import Dims, FloatArg, Require, TensorType
from tilefwk.ir.graph import Apply, Branch, Graph, Loop, Node, Operand, ReadScalar, Region, Show, Value, Variable
from tilefwk.ir.ops import Op
from tilefwk.symbolic import Expr, evaluate


def interpret(graph: Graph, arrays: Mapping[str, Array], scalars: Mapping[str, int | float]) -> None:
    """Run `graph` as a back end does: fill its results and written arguments, which are in `arrays` as stored.

    Nothing is written unless the whole graph runs.
    """
    signature = graph.signature
    machine = _Machine(scalars)
    for buffer in signature.arguments:
        machine.tensors[buffer.name] = machine.unpacked(arrays[buffer.name], buffer.type)
    for constant in signature.constants:
        machine.tensors[constant.buffer.name] = machine.unpacked(constant.data, constant.buffer.type)
    # A result may be a view of an argument that is about to be overwritten.
    results = [np.array(result) for result in machine.run(graph.body)]
    types = {buffer.name: buffer.type for buffer in signature.buffers}
    for name, result in zip((*(buffer.name for buffer in signature.results), *signature.written), results, strict=True):
        is_packed = types[name].format is TileOpFormat.NZ
        arrays[name][...] = _packed(result, arrays[name].shape) if is_packed else result


def _packed(logical: Array, stored_shape: tuple[int, ...]) -> Array:
    *batch, strips, fractals, height, width = stored_shape
    padded = np.zeros((*batch, fractals * height, strips * width), logical.dtype)
    padded[..., : logical.shape[-2], : logical.shape[-1]] = logical
    return np.moveaxis(padded.reshape(*batch, fractals, height, strips, width), -2, -4)


class _Machine:
    def __init__(self, scalars: Mapping[str, int | float]) -> None:
        self.arguments = scalars
        self.integers = {name: int(value) for name, value in scalars.items() if not isinstance(value, float)}
        self.tensors: dict[str, Array] = {}

    def number(self, expr: Expr) -> int:
        return evaluate(expr, self.integers)

    def numbers(self, dims: Dims) -> tuple[int, ...]:
        return tuple(map(self.number, dims))

    def unpacked(self, stored: Array, type: TensorType) -> Array:
        if type.format is TileOpFormat.ND:
            return stored
        *batch, strips, fractals, height, width = stored.shape
        rows, cols = self.numbers(type.shape[-2:])
        return np.moveaxis(stored, -4, -2).reshape(*batch, fractals * height, strips * width)[..., :rows, :cols]

    def read(self, operands: Iterable[Operand]) -> list[Array | int]:
        return [self.tensors[item.name] if isinstance(item, Value) else self.number(item) for item in operands]

    def bind(self, variables: Sequence[Variable], values: Sequence[Array | int]) -> None:
        for variable, value in zip(variables, values, strict=True):
            if isinstance(variable, Value):
                self.tensors[variable.name] = np.asarray(value)
            else:
                self.integers[variable.name] = int(value)

    def run(self, region: Region) -> list[Array | int]:
        for node in region.nodes:
            try:
                self._execute(node)
            except Error as error:
                error.location = error.location or node.location
                raise
            except ZeroDivisionError:
                raise BoundsError("an integer was divided by zero; guard the divisor", node.location) from None
        return self.read(region.results)

    def _execute(self, node: Node) -> None:
        match node:
            case Apply():
                self._apply(node)
            case ReadScalar():
                source, index = self.tensors[node.source.name], self.numbers(node.index)
                if not all(0 <= position < size for position, size in zip(index, source.shape, strict=True)):
                    raise BoundsError(f"index {list(index)} is out of range for shape {list(source.shape)}")
                self.integers[node.symbol.name] = int(source[index])
            case Require():
                if not self.number(node.condition):
                    raise node.error(list(self.numbers(node.values)))
            case Show():
                print(f"{node.label}: {self.tensors[node.source.name]}")
            case Loop():
                self._loop(node)
            case Branch():
                self.bind(node.outputs, self.run(node.then if self.number(node.condition) else node.otherwise))

    def _apply(self, node: Apply) -> None:
        op, inputs = self._concrete(node.op), [self.tensors[value.name] for value in node.inputs]
        # With every size known, the type rule catches what a missing guard would let NumPy broadcast.
        op.infer(*(TensorType(value.dtype, array.shape) for value, array in zip(node.inputs, inputs, strict=True)))
        declared = self.numbers(node.output.shape)
        if min(declared, default=0) < 0:
            raise ShapeError(f"{node.output.name} would have the negative shape {list(declared)}")
        result = np.asarray(op.reference(*inputs))
        if result.shape != declared:
            raise ShapeError(f"{node.output.name} is declared {list(declared)}, but {op} gives {list(result.shape)}")
        self.tensors[node.output.name] = result

    def _concrete(self, op: Op) -> Op:
        attributes = {entry.name: getattr(op, entry.name) for entry in fields(op)}
        floats = {key: float(self.arguments[v.name]) for key, v in attributes.items() if isinstance(v, FloatArg)}
        return replace(op, **floats).map_exprs(self.number)

    def _loop(self, loop: Loop) -> None:
        start, stop, step = self.numbers((loop.start, loop.stop, loop.step))
        if step <= 0:
            raise BoundsError(f"a loop's step must be positive, not {step}")
        state = self.read(loop.initial)
        for index in range(start, stop, step):
            self.bind((loop.index, *loop.carries), (index, *state))
            state = self.run(loop.body)
        self.bind(loop.outputs, state)
