"""Leave no tensor of a storage dtype: each becomes its bytes, and its elements widened.

    w: int4[K, N]                       w: uint8[K, N / 2]
    y = cast(w) to float16      =>      wide: int8[K, N] = unpack(w)
                                        y = cast(wide) to float16

Both forms are built for every value, and `simplify` drops those that nothing needs. An op that moves whole bytes works
on the bytes. Any other works on the widened elements, which are packed again if their bytes are wanted.

A dtype that the chip has instructions for is left in two places: at a cast to or from float32, and in the operands of
a matmul. Both are bitcasts of the bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilefwk.dtypes import DataType, float32, int4, int8, int16, int32, uint8
from tilefwk.errors import Location, UnsupportedError
from tilefwk.ir import graph as g
from tilefwk.ir.common import Buffer, Dims, TensorType, with_axis
from tilefwk.ir.graph import Value, ops
from tilefwk.ir.graph.uses import operands_of, with_operands
from tilefwk.ir.traversal import rewrite
from tilefwk.numerics import Rounding
from tilefwk.passes.graph.builder import GraphBuilder
from tilefwk.passes.graph.minifloats import Codec
from tilefwk.passes.graph.narrow_products import NarrowOperands, in_pairs
from tilefwk.symbolic import Expr, divides
from tilefwk.target import Architecture

_MOVES = ops.Slice, ops.Update, ops.Reshape, ops.Broadcast, ops.Permute, ops.Flip, ops.Gather, ops.Where
_TRANSPOSE = ops.Permute((1, 0))


def without_storage_dtypes(graph: g.Graph, arch: Architecture) -> g.Graph:
    """The signature then has the bytes of such tensors too, until the tile program takes the author's back."""
    signature = rewrite(graph.signature, Buffer, lambda buffer: replace(buffer, type=_as_bytes(buffer.type)))
    given = (*graph.signature.arguments, *(constant.buffer for constant in graph.signature.constants))
    lowering = _Lowering(GraphBuilder.beside(graph), arch)
    body = lowering.region(graph.body, [Value(buffer.name, buffer.type) for buffer in given])
    return replace(graph, signature=signature, body=body)


def _as_bytes(type: TensorType) -> TensorType:
    return replace(type.packed, dtype=uint8) if type.dtype.is_storage else type


class _Forms(NamedTuple):
    held: Value  # Its bytes. Where a row ends inside one, the rest of that is anything.
    wide: Value


def _is_stored(item: object) -> bool:
    return isinstance(item, Value) and item.dtype.is_storage


class _Lowering:
    def __init__(self, builder: GraphBuilder, arch: Architecture) -> None:
        self.builder, self.codec, self.instructions = builder, Codec(builder), arch.instructions
        self.operands = NarrowOperands(builder, arch)
        self.transposes: dict[Value, Value] = {}  # The matrix that each is the transpose of.
        self.forms: dict[Value, _Forms] = {}
        self.splitting_writes: list[Location | None] = []  # Those that may change a part of a byte.

    def region(self, region: g.Region, given: Sequence[g.Variable] = ()) -> g.Region:
        def write() -> tuple[g.Operand, ...]:
            self._arrive(given)
            for node in region.nodes:
                self.builder.location = node.location
                self._node(node)
            return self._held(region.results)

        return self.builder.region(write)

    # A tensor crosses the edge of a region as its bytes.

    def _held(self, operands: Sequence[g.Operand]) -> tuple[g.Operand, ...]:
        return tuple(self.forms[g.as_value(each)].held if _is_stored(each) else each for each in operands)

    def _declared(self, variables: Sequence[g.Variable]) -> tuple[g.Variable, ...]:
        return tuple(
            replace(each, type=_as_bytes(each.type)) if isinstance(each, Value) else each for each in variables
        )

    def _arrive(self, variables: Sequence[g.Variable]) -> None:
        for old, new in zip(variables, self._declared(variables), strict=True):
            if isinstance(old, Value) and isinstance(new, Value) and _is_stored(old):
                self.forms[old] = _Forms(new, self._unpacked(new, old.type))

    def _node(self, node: g.Node) -> None:
        if isinstance(node, g.Loop):
            before, body = len(self.splitting_writes), self.region(node.body, node.carries)
            if node.parallel and any(map(_is_stored, node.carries)) and self.splitting_writes[before:]:
                raise UnsupportedError(
                    "this write may begin or end inside a byte, so the trips of a parallel loop cannot share it out; "
                    "write whole rows or slices that start and end at even places, or drop parallel=True",
                    self.splitting_writes[before],
                )
            node = replace(node, carries=self._declared(node.carries), initial=self._held(node.initial), body=body)
        elif isinstance(node, g.Branch):
            node = g.map_regions(node, self.region)
        elif isinstance(node, g.Invoke):
            node = replace(node, inputs=tuple(map(g.as_value, self._held(node.inputs))))
        elif isinstance(node, g.Apply) and _is_stored(node.output):
            self.forms[node.output] = self._apply(node)
            return
        elif isinstance(node, g.Call):
            node = self._block_scaled(node)
        elif isinstance(node, g.Apply) and isinstance(node.op, ops.Repack | ops.Bitcast) and _is_stored(node.inputs[0]):
            bits = self._as(self.forms[node.inputs[0]].held, node.op.dtype)
            node = replace(node, op=ops.Reshape(node.output.shape), inputs=(bits,))
        else:
            if isinstance(node, g.Apply):
                node = self.operands.follow(node, lambda value: self.forms[value].held)
            node = with_operands(
                node, {each: self.forms[each].wide for each in operands_of(node) if each in self.forms}
            )
        if isinstance(node, g.Loop | g.Branch | g.Invoke):
            outputs: Any = self._declared(node.outputs)
            self.builder.nodes.append(replace(node, outputs=outputs))
            self._arrive(node.outputs)
        else:
            self.builder.nodes.append(node)

    def _block_scaled(self, call: g.Call) -> g.Apply:
        builder, (a, b, *scales), (output,) = self.builder, call.inputs, call.outputs
        if a.dtype.per_byte == 1:
            inputs = [self._as(self.forms[each].held, each.dtype) for each in (a, b)]
        else:
            inputs = [self.forms[a].held, builder.apply(_TRANSPOSE, self._columns(b))]
        a_scales, b_scales = (self.forms[each].held for each in scales)
        b_scales = builder.apply(_TRANSPOSE, b_scales)
        a_scales, b_scales = (self._as(in_pairs(builder, each), scales[0].dtype) for each in (a_scales, b_scales))
        inputs += a_scales, builder.apply(_TRANSPOSE, b_scales)
        return g.Apply(ops.BlockScaledMatmul(output.dtype), tuple(inputs), output, _tiling_of(call), call.location)

    def _columns(self, matrix: Value) -> Value:
        """The bytes of its transpose. For a weight that was made by rows and then turned, those are at hand."""
        if matrix in self.transposes:
            return self.forms[self.transposes[matrix]].held
        turned = self.builder.apply(_TRANSPOSE, self.forms[matrix].wide)
        return self._held_as(turned, TensorType(matrix.dtype, turned.shape))

    def _converts(self, dtype: DataType) -> bool:
        """Whether one instruction casts it to float32, and one back."""
        pairs = (dtype, float32), (float32, dtype)
        return all(self.instructions.takes("convert", pair, Rounding.RINT.value) for pair in pairs)

    def _apply(self, node: g.Apply) -> _Forms:
        op, type, apply = node.op, node.output.type, self.builder.apply
        if op == _TRANSPOSE:
            self.transposes[node.output] = node.inputs[0]
        wide = [self.forms[each].wide if _is_stored(each) else each for each in node.inputs]
        if isinstance(op, ops.Cast):
            if node.inputs[0].dtype is type.dtype:
                return self.forms[node.inputs[0]]
            return self._narrowed(wide[0], op)
        if isinstance(op, ops.Full):
            number = apply(replace(op, dtype=int32 if isinstance(op.value, Expr) else float32))
            return self._narrowed(number, ops.Cast(type.dtype))
        if isinstance(op, ops.Repack | ops.Bitcast):
            held = self._as(g.as_value(*self._held(node.inputs)), uint8)
        elif on_bytes := _on_bytes(node):
            held = apply(on_bytes, *map(g.as_value, self._held(node.inputs)))
        else:
            self.splitting_writes += [node.location] * (
                isinstance(op, ops.Update | ops.Scatter) and type.dtype.bits < 8
            )
            elements = apply(rewrite(op, DataType, lambda dtype: dtype.widened), *wide)
            return _Forms(self._held_as(elements, type), elements)
        # A view of what is unpacked can be read straight from the bytes, wherever in them it starts.
        return _Forms(held, apply(op, *wide) if isinstance(op, ops.IndexMap) else self._unpacked(held, type))

    def _as(self, value: Value, dtype: DataType) -> Value:
        """The same bits."""
        if value.dtype is dtype:
            return value
        return self.builder.apply((ops.Bitcast if value.dtype.bits == dtype.bits else ops.Repack)(dtype), value)

    def _unpacked(self, held: Value, type: TensorType) -> Value:
        builder = self.builder
        if self._converts(type.dtype):
            return builder.apply(ops.Cast(float32), self._as(held, type.dtype))
        if type.dtype.per_byte == 1:
            return self.codec.decoded(self._as(held, int8), type.dtype)
        is_native = type.dtype.is_float and "unpack_float4" in self.instructions
        rows = builder.apply(ops.Unpack(type.dtype if is_native else int4), held)
        elements = builder.reshape(builder.along(rows, -1, 0, (1, *type.shape)[-1]), *type.shape)
        if is_native:
            return builder.apply(ops.Cast(float32), elements)
        return self.codec.decoded(elements, type.dtype) if type.dtype.is_float else elements

    def _narrowed(self, value: Value, cast: ops.Cast) -> _Forms:
        """In an integer dtype, floats saturate and integers wrap around."""
        builder, type = self.builder, TensorType(cast.dtype, value.shape)
        wide = builder.apply(replace(cast, dtype=cast.dtype.widened), value)
        if self._converts(cast.dtype):
            return _Forms(held := self._held_as(wide, type), self._unpacked(held, type))
        if cast.dtype.is_float:
            codes = self.codec.encoded(wide, cast.dtype)
            return _Forms(self._packed(codes, type), self.codec.decoded(self._signed(codes, cast.dtype), cast.dtype))
        if value.dtype.is_float:
            wide = builder.map("minimum", builder.map("maximum", wide, cast.dtype.limits[0]), cast.dtype.limits[1])
        else:
            wide = self._signed(wide, cast.dtype)
        return _Forms(self._packed(wide, type), wide)

    def _signed(self, codes: Value, dtype: DataType) -> Value:
        """With the top bit of the dtype's own copied into all those above it."""
        spare = codes.dtype.bits - dtype.bits
        return self.builder.map("shift_right", self.builder.map("shift_left", codes, spare), spare)

    def _held_as(self, wide: Value, type: TensorType) -> Value:
        if self._converts(type.dtype):
            return self._as(self.builder.apply(ops.Cast(type.dtype), wide), uint8)
        return self._packed(self.codec.encoded(wide, type.dtype) if type.dtype.is_float else wide, type)

    def _packed(self, codes: Value, type: TensorType) -> Value:
        if type.dtype.per_byte == 1:
            return self.builder.apply(ops.Cast(uint8), codes)
        wide = self.builder.apply(ops.Cast(int8), codes)
        builder, shape = self.builder, type.packed.shape
        rows, whole = builder.reshape(wide, *(type.shape or (1,))), with_axis(shape, -1, 2 * shape[-1])
        if rows.shape != whole:
            rows = builder.put(builder.full(wide.dtype, whole, 0), rows, -1, 0)
        pairs = builder.apply(ops.Repack(int16), rows)
        second = builder.map("and", builder.map("shift_right", pairs, 4), 0xF0)
        return builder.apply(ops.Cast(uint8), builder.map("or", builder.map("and", pairs, 0x0F), second))


def _tiling_of(call: g.Call) -> g.Tiling:
    """What the author had set where the call was made."""
    return next(node.tiling for node in reversed(call.body.nodes) if isinstance(node, g.Apply))


def _on_bytes(node: g.Apply) -> ops.Op | None:
    """The op that does the same to the bytes, if this one moves them whole."""
    op, result = node.op, node.output.type
    count, packed = result.dtype.per_byte, result.packed.shape
    if isinstance(op, ops.Empty):  # A later write may have to read the rest of a byte.
        return ops.Full(uint8, packed, 0)
    if count == 1 and isinstance(op, _MOVES):
        return op
    if not node.inputs or not result.shape or not (shape := node.inputs[0].shape):
        return None
    last, keeps_rows = len(shape) - 1, shape[-1] == result.shape[-1]

    def in_bytes(starts: Dims) -> Dims:
        return with_axis(starts, -1, starts[-1] // count)

    match op:
        case ops.Slice(starts, _, steps) if steps[-1] == 1 and divides(count, starts[-1]):
            return ops.Slice(in_bytes(starts), packed, steps)
        case ops.Update(starts, steps) if steps[-1] == 1 and divides(count, starts[-1]):
            end = starts[-1] + node.inputs[1].shape[-1]
            return ops.Update(in_bytes(starts), steps) if end == shape[-1] or divides(count, end) else None
        case ops.Reshape() if keeps_rows or (divides(count, shape[-1]) and divides(count, result.shape[-1])):
            return ops.Reshape(packed)
        case ops.Broadcast() if keeps_rows:
            return ops.Broadcast(packed)
        case ops.Permute(axes) if axes[-1] == last:
            return op
        case ops.Flip(axes) if last not in axes:
            return op
        case ops.Gather() if len(node.inputs) - 1 <= last:
            return op
        case ops.Scatter() if len(node.inputs) - 2 <= last:
            return op
    return None
