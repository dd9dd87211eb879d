"""Every record of the instruction table can be written from Python, on the operands that test it against the vendor."""

import keyword

import pytest

import tilefwk as tw
from tests.vendor.cases import FAMILIES, family
from tests.vendor.cases.operands import SIZES
from tilefwk import tiles
from tilefwk.ir.tile import Instruction, Layout, Tile, Window
from tilefwk.ir.tile.instructions import record_for
from tilefwk.symbolic import Formula, evaluate
from tilefwk.target.a2 import A2
from tilefwk.target.isa.record import Role


def instructions_of(program):
    return [each for kernel in program.kernels for each in kernel.statements() if isinstance(each, Instruction)]


def number(value):
    return evaluate(value, SIZES[2]) if isinstance(value, Formula) else value


def tensor_for(window):
    rows, cols = map(number, window.extents)
    shape = [rows, cols] if window.layout in (Layout.ND, Layout.NZ) else [cols, rows]
    is_packed = window.layout in (Layout.NZ, Layout.ZN)
    return tw.Tensor(window.dtype, shape, format=tw.TileOpFormat.NZ if is_packed else tw.TileOpFormat.ND)


def argument_for(operand, tensor):
    if isinstance(operand, Window):
        return tensor if operand.layout in (Layout.ND, Layout.NZ) else tensor.T
    if isinstance(operand, Tile):
        shape = tuple(map(number, operand.valid))
        return tiles.empty(
            shape, operand.dtype, operand.space.name, layout=operand.layout.name, capacity=operand.capacity
        )
    return number(operand)


@pytest.fixture(scope="module")
def samples():
    found = (each for name in FAMILIES for each in instructions_of(family(name)[1]))
    return {id(record_for(each, A2)): each for each in found}


@pytest.mark.parametrize("record", list(A2.instructions), ids=lambda record: record.name)
def test_a_record(record, samples):
    sample = samples[id(record)]
    operands = [
        x for x, parameter in zip(sample.operands, record.parameters, strict=True) if parameter.role is not Role.SCRATCH
    ]
    function, mode = getattr(tiles, record.name + "_" * keyword.iskeyword(record.name)), sample.mode or None

    @tiles.kernel(backend="eager")
    def kernel(tensor):
        function(*(argument_for(operand, tensor) for operand in operands), mode=mode)

    tensors = [tensor_for(each) for each in operands if isinstance(each, Window)] or [tw.Tensor(tw.float32, [1])]
    issued = instructions_of(kernel.compile(*tensors).graph.body.nodes[-1].callee.program)
    assert record_for(issued[0], A2) is record
