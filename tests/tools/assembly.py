"""Shorthand for writing tile programs by hand, with no help from the compiler."""

import sys

from tilefwk.errors import Location
from tilefwk.ir.common import Buffer, Signature, TensorType
from tilefwk.ir.tile import (
    Instruction,
    Kernel,
    Launch,
    Layout,
    PipeBarrier,
    SetFlag,
    Slot,
    Tile,
    TileProgram,
    WaitFlag,
    Window,
)
from tilefwk.ir.tile.instructions import scratch_for
from tilefwk.symbolic import align_up
from tilefwk.target import Pipe, Space, get_target
from tilefwk.target.a2 import A2

V, M, S, MTE1, MTE2, MTE3, FIX = Pipe.V, Pipe.M, Pipe.S, Pipe.MTE1, Pipe.MTE2, Pipe.MTE3, Pipe.FIX

_LAYOUTS = {Space.L1: Layout.NZ, Space.L0A: Layout.ZZ, Space.L0B: Layout.ZN, Space.L0C: Layout.NZ}


def here():
    """The line that called into this module."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno)


def flat(*statements):
    """Nested lists of statements as one body."""
    return tuple(s for item in statements for s in (flat(*item) if isinstance(item, list | tuple) else [item]))


def op(name, *operands, mode=""):
    return Instruction(name, operands, mode, here())


def set_flag(source, target, id=0):
    return SetFlag(source, target, id, here())


def wait_flag(source, target, id=0):
    return WaitFlag(source, target, id, here())


def sync(source, target, id=0):
    return [set_flag(source, target, id), wait_flag(source, target, id)]


def barrier(pipe):
    return PipeBarrier(pipe, here())


def window(buffer, offset, extents, stride, layout=Layout.ND):
    return Window(buffer.name, buffer.type.dtype, offset, extents, stride, layout)


def tensor(name, dtype, *shape, policy=None):
    return Buffer(name, TensorType(dtype, shape), policy)


class Memory:
    """Places slots one after another."""

    def __init__(self):
        self.slots = []
        self.used = dict.fromkeys(Space, 0)

    def tile(self, space, dtype, capacity, valid=None, layout=None, *, copies=1, phase=0, gap=0):
        size = align_up(capacity[0] * capacity[1] * dtype.itemsize, 32 if space is Space.UB else 512)
        start = self.used[space] + gap
        self.used[space] = start + copies * size
        name = f"{space}_{len(self.slots)}".lower()
        self.slots.append(Slot(name, space, size, tuple(range(start, start + copies * size, size)), phase))
        return Tile(name, space, dtype, capacity, valid or capacity, layout or _LAYOUTS.get(space, Layout.ND))

    def with_scratch(self, name, *operands):
        return op(name, *operands, self.tile(Space.UB, *scratch_for(name, operands, A2)))

    def kernel(self, buffers, *, cube=None, vector=None, scalars=(), name="main"):
        parts = [None if part is None else flat(part) for part in (cube, vector)]
        return Kernel(name, tuple(buffer.name for buffer in buffers), tuple(scalars), tuple(self.slots), *parts)


def launch(kernel, blocks=1):
    return Launch(kernel.name, blocks, kernel.buffers, kernel.scalars, here())


def program(kernels, params, results, *, blocks=1, host=None, sizes=(), written=(), temporaries=(), target="910B2"):
    """Unless `host` says otherwise, launches each kernel once."""
    signature = Signature("by_hand", tuple(params), tuple(sizes), tuple(results), tuple(b.name for b in written))
    workspace = max((temporary.offset + temporary.size for temporary in temporaries), default=0)
    host = [launch(kernel, blocks) for kernel in kernels] if host is None else host
    return TileProgram(get_target(target), signature, workspace, tuple(temporaries), tuple(kernels), flat(host))
