"""What a graph means: run it in NumPy, one op's `reference` at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilefwk.dtypes import Array, TileOpFormat
from tilefwk.errors import BoundsError, Error, ShapeError
from tilefwk.ir import nz, packing
from tilefwk.ir.common import Dims, FloatArg, Require, TensorType
from tilefwk.ir.graph import (
    Apply,
    Branch,
    Call,
    Graph,
    Invoke,
    Let,
    Loop,
    Node,
    Operand,
    ReadScalar,
    Region,
    Show,
    Value,
    Variable,
)
from tilefwk.ir.graph.ops import Slice, Update
from tilefwk.ir.tile import TileProgram
from tilefwk.ir.traversal import Tree, rewrite
from tilefwk.symbolic import Expr, Formula, evaluate

TileRunner: TypeAlias = Callable[[TileProgram, Mapping[str, Array], Mapping[str, int | float]], None]


def interpret(
    graph: Graph, arrays: Mapping[str, Array], scalars: Mapping[str, int | float], run_tiles: TileRunner | None = None
) -> None:
    """Run `graph` as a back end does: fill its results and written arguments, which are in `arrays` as stored.

    Nothing is written unless the whole graph runs. `run_tiles` is for the tile programs that it invokes.
    """
    signature = graph.signature
    interpreter = _Interpreter(scalars, run_tiles)
    for buffer in signature.arguments:
        interpreter.tensors[buffer.name] = interpreter.unpacked(arrays[buffer.name], buffer.type)
    for constant in signature.constants:
        interpreter.tensors[constant.buffer.name] = interpreter.unpacked(constant.elements, constant.buffer.type)
    # A result may be a view of an argument that is about to be overwritten.
    results = [np.array(result) for result in interpreter.run(graph.body)]
    outputs = list(zip(signature.outputs, results, strict=True))
    for buffer, result in outputs:
        interpreter.check_shape(buffer.name, buffer.type, result)
    for buffer, result in outputs:
        is_nz = buffer.type.format is TileOpFormat.NZ
        arrays[buffer.name][...] = nz.pack(result, buffer.type.dtype) if is_nz else packing.pack(result)


def _check_window(window: Slice, shape: tuple[int, ...]) -> None:
    """NumPy would wrap a negative start around, and cut a slice short."""
    axes = zip(window.slices(), shape, strict=True)
    if 0 not in window.extents and any(key.start < 0 or key.stop - key.step >= size for key, size in axes):
        raise BoundsError(f"{window} is out of range for shape {list(shape)}")


class _Interpreter:
    def __init__(self, scalars: Mapping[str, int | float], run_tiles: TileRunner | None) -> None:
        self.arguments, self.run_tiles = scalars, run_tiles
        self.integers = {name: int(value) for name, value in scalars.items() if not isinstance(value, float)}
        self.tensors: dict[str, Array] = {}

    def number(self, expr: Expr) -> int:
        return evaluate(expr, self.integers)

    def numbers(self, dims: Dims) -> tuple[int, ...]:
        return tuple(map(self.number, dims))

    def unpacked(self, stored: Array, type: TensorType) -> Array:
        shape = self.numbers(type.shape)
        return packing.unpack(stored, type.dtype, shape) if type.format is TileOpFormat.ND else nz.unpack(stored, shape)

    def check_shape(self, name: str, type: TensorType, array: Array) -> None:
        if array.shape != (declared := self.numbers(type.shape)):
            raise ShapeError(f"{name} is declared {list(declared)}, but would be {list(array.shape)}")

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
            case Let():
                self.integers[node.symbol.name] = self.number(node.value)
            case Require():
                if not self.number(node.condition):
                    raise node.error(list(self.numbers(node.values)))
            case Show():
                print(f"{node.label}: {self.tensors[node.source.name]}")
            case Loop():
                self._loop(node)
            case Branch():
                self.bind(node.outputs, self.run(node.then if self.number(node.condition) else node.otherwise))
            case Call():
                self.bind(node.parameters, self.read(node.inputs))
                self.bind(node.outputs, self.run(node.body))
            case Invoke():
                self._invoke(node)

    def _invoke(self, node: Invoke) -> None:
        program, signature = node.callee.program, node.callee.signature
        scalars: dict[str, Any] = {
            each.name: x for each, x in zip(signature.scalars, self._concrete(node.scalars), strict=True)
        }
        arrays = {}
        for param, value in zip(signature.arguments, node.inputs, strict=True):
            array, is_nz = self.tensors[value.name], param.type.format is TileOpFormat.NZ
            arrays[param.name] = nz.pack(array, value.dtype) if is_nz else np.array(packing.pack(array), order="C")
        for result, value in zip(signature.results, node.outputs, strict=False):
            arrays[result.name] = np.empty(self.numbers(value.type.packed.shape), value.type.packed.dtype.numpy)
        if isinstance(program, Graph):
            interpret(program, arrays, scalars, self.run_tiles)
        else:
            assert self.run_tiles
            self.run_tiles(program, arrays, scalars)
        outputs = zip(signature.outputs, node.outputs, strict=True)
        self.bind(node.outputs, [self.unpacked(arrays[buffer.name], value.type) for buffer, value in outputs])

    def _apply(self, node: Apply) -> None:
        op, inputs = self._concrete(node.op), [self.tensors[value.name] for value in node.inputs]
        # With every size known, the type rule catches what a missing guard would let NumPy broadcast.
        op.infer(*(TensorType(value.dtype, array.shape) for value, array in zip(node.inputs, inputs, strict=True)))
        if min(declared := self.numbers(node.output.shape), default=0) < 0:
            raise ShapeError(f"{node.output.name} would have the negative shape {list(declared)}")
        if isinstance(op, Slice | Update):
            _check_window(op if isinstance(op, Slice) else op.window(inputs[1].shape), inputs[0].shape)
        result = self.tensors[node.output.name] = np.asarray(op.reference(*inputs))
        self.check_shape(node.output.name, node.output.type, result)

    def _concrete(self, tree: Tree) -> Tree:
        def value(scalar: Formula | FloatArg) -> float:
            return float(self.arguments[scalar.name]) if isinstance(scalar, FloatArg) else self.number(scalar)

        return rewrite(tree, (Formula, FloatArg), value)

    def _loop(self, loop: Loop) -> None:
        start, stop, step = self.numbers((loop.start, loop.stop, loop.step))
        if step <= 0:
            raise BoundsError(f"a loop's step must be positive, not {step}")
        state = self.read(loop.initial)
        for index in range(start, stop, step):
            self.bind((loop.index, *loop.carries), (index, *state))
            if not self.number(loop.condition):
                break
            state = self.run(loop.body)
        self.bind(loop.outputs, state)
