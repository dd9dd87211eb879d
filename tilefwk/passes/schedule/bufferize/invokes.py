"""The step that runs another program, and the buffers that it is passed."""

from __future__ import annotations

from tilefwk.dtypes import TileOpFormat, uint8
from tilefwk.errors import UnsupportedError
from tilefwk.ir import graph as g
from tilefwk.ir import schedule as s
from tilefwk.ir.common import TensorType
from tilefwk.ir.graph import Value
from tilefwk.ir.remarks import Reason, Remark
from tilefwk.ir.tile import TileProgram
from tilefwk.ir.tile.linking import takes_offset
from tilefwk.passes.schedule.bufferize.buffers import Buffers
from tilefwk.passes.schedule.sources import Packed, View
from tilefwk.symbolic import (
    Expr,
    Symbol,
    substitute,
)


def lower_invoke(buffers: Buffers, node: g.Invoke) -> None:
    """The callee takes dense buffers, and one that it writes shares no memory with another."""
    program, signature = node.callee.program, node.callee.signature
    assert isinstance(program, TileProgram)
    waiting = {param.name: value for param, value in zip(signature.arguments, node.inputs, strict=True)}
    packed = {param.name for param in signature.arguments if param.type.format is TileOpFormat.NZ}
    places: dict[str, View] = {}
    for name in (*signature.written, *(name for name in waiting if name not in signature.written)):
        value = waiting.pop(name)
        if name in packed:
            places[name] = _whole_packed(buffers, value)
            continue
        source = buffers.source(value)
        view = source if isinstance(source, View) and source.is_dense else None
        if view and view.access.offset != 0 and not takes_offset(program, name, value.dtype):
            view = None
        if view and name in signature.written:
            view = buffers.claim(value, waiting.values())
        places[name] = view or buffers.copy(value)
    for result, output in zip(signature.results, node.outputs, strict=False):
        places[result.name] = buffers.allocate(output.type)
    passed = (view.access.buffer for view in places.values() if view.access.buffer in buffers.temporaries)
    buffers.remarks += (Remark(Reason.CROSSES_CALL, node.location, (), buffer) for buffer in passed)
    given = zip(signature.scalars, node.scalars, strict=True)
    sizes = {name: value for name, value in given if isinstance(name, Symbol) and isinstance(value, Expr)}
    scratch = [buffers.allocate(TensorType(uint8, (substitute(each.size, sizes),))) for each in program.temporaries]
    views = *(places[buffer.name] for buffer in signature.buffers), *scratch
    buffers.frame.steps.append(s.Linked(node.callee, tuple(view.access for view in views), node.scalars, node.location))
    finals = *(result.name for result in signature.results), *signature.written
    for name, output in zip(finals, node.outputs, strict=True):
        buffers.regions.bind(output, places[name])


def _whole_packed(buffers: Buffers, value: Value) -> View:
    """A part would have its neighbours where the callee counts on padding."""
    for buffer in buffers.signature.buffers:
        if buffer.type == value.type and buffers.regions.lookup(value) == Packed.whole(buffer.name, buffer.type):
            return View.whole(buffer.name, value.dtype, value.type.stored_shape)
    raise UnsupportedError("a program takes an NZ argument or constant whole, and not a view of one", buffers.location)
