"""The rules that every graph obeys. A breach names its rule, at the line of the node that broke it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NoReturn

from tilefwk.dtypes import TileOpFormat
from tilefwk.errors import CapacityError, DTypeError, Error, ParseError, ShapeError
from tilefwk.ir.common import MAX_RANK, Buffer, FloatArg, Require, Signature, TensorType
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
    Tiling,
    Value,
    Variable,
)
from tilefwk.ir.graph.ops import Bitcast, Cast, Empty, Full, Iota, Map, Op, Where
from tilefwk.ir.graph.ops.base import surely_differ
from tilefwk.ir.traversal import scalars_of, substitute_all
from tilefwk.symbolic import Expr, Symbol, bounds, symbols_in


def verify_graph(graph: Graph) -> None:
    """Raise at the first broken rule: ShapeError, DTypeError or CapacityError for a type, ParseError for the rest."""
    _Verifier().graph(graph)


def result_type(op: Op, inputs: Sequence[Value]) -> TensorType:
    """The op's type rule, on inputs that may not even be of the right number."""
    if inputs and isinstance(op, Full | Empty | Iota):
        _broken("arity", f"{op} takes no inputs")
    try:
        return op.infer(*(value.type for value in inputs))
    except Error as error:
        _broken("types", error.message, type(error))
    except (ValueError, LookupError):  # A rule unpacks its inputs, and looks its attributes up.
        _broken("arity", f"{op} is not an op that takes {len(inputs)} inputs")


def _broken(rule: str, message: str, error: type[Error] = ParseError) -> NoReturn:
    raise error(f"{message} (rule: {rule})")


def _describe(type: TensorType) -> str:
    return f"{type.dtype}{list(type.shape)}" + (" NZ" if type.format is TileOpFormat.NZ else "")


def _check_match(rule: str, what: str, given: TensorType, wanted: TensorType) -> None:
    """As in the ops' own rules, sizes must not be provably different; a guard settles the rest at run time."""
    message = f"{what} is {_describe(given)}, but must be {_describe(wanted)}"
    if given.dtype is not wanted.dtype:
        _broken(rule, message, DTypeError)
    if surely_differ(given.shape, wanted.shape):
        _broken(rule, message, ShapeError)


class _Verifier:
    def __init__(self) -> None:
        self.defined: set[tuple[bool, str]] = set()  # Tensors and scalars have a name space each.
        self.visible: set[Variable | FloatArg] = set()
        self.hidden: set[Value] = set()  # The tensors around the call that is being checked.

    def graph(self, graph: Graph) -> None:
        signature = graph.signature
        self._signature(signature)
        self._region(graph.body, [Value(buffer.name, buffer.type) for buffer in signature.outputs], "results")

    def _signature(self, signature: Signature) -> None:
        names = [item.name for item in signature.buffers] + [item.name for item in signature.scalars]
        if len(set(names)) != len(names):
            repeated = next(name for name in names if names.count(name) > 1)
            _broken("signature", f"the name {repeated!r} is used twice in the signature")
        written = set(signature.written)
        if len(written) != len(signature.written) or not written <= {buffer.name for buffer in signature.arguments}:
            _broken("signature", f"the written names {list(signature.written)} must be distinct tensor parameters")
        for scalar in signature.scalars:
            self._define(scalar)
        for buffer in (*signature.arguments, *(constant.buffer for constant in signature.constants)):
            self._define(Value(buffer.name, buffer.type))
        for buffer in signature.results:
            self._type(buffer)
        for constant in signature.constants:
            type, data = constant.buffer.type, constant.data
            if data is not None and (data.dtype, data.shape) != (type.packed.dtype.numpy, type.packed.stored_shape):
                held = f"{data.dtype}{list(data.shape)}"
                _broken("constants", f"constant {constant.buffer.name} is {_describe(type)}, but holds {held}")

    def _type(self, tensor: Value | Buffer) -> None:
        shape = tensor.type.shape
        if len(shape) > MAX_RANK:
            _broken("rank", f"{tensor.name} has rank {len(shape)}, and the limit is {MAX_RANK}", CapacityError)
        if tensor.type.format is TileOpFormat.NZ and len(shape) < 2:
            _broken("rank", f"{tensor.name} has rank {len(shape)}, and NZ needs at least 2", ShapeError)
        if any(bounds(size)[1] < 0 for size in shape):
            _broken("types", f"{tensor.name} has the negative shape {list(shape)}", ShapeError)
        self._use(*shape)

    def _define(self, variable: Variable | FloatArg) -> None:
        key = isinstance(variable, Value), variable.name
        if key in self.defined:
            _broken("single definition", f"{variable.name} is defined twice")
        if isinstance(variable, Value):
            self._type(variable)
        self.defined.add(key)
        self.visible.add(variable)

    def _use(self, *operands: Operand | FloatArg) -> None:
        for operand in operands:
            used: Iterable[Variable | FloatArg]
            used = [operand] if isinstance(operand, Value | FloatArg) else symbols_in(operand)
            if missing := [variable for variable in used if variable not in self.visible]:
                self._explain_missing(min(missing, key=lambda variable: variable.name))

    def _explain_missing(self, variable: Variable | FloatArg) -> NoReturn:
        if any(type(other) is type(variable) and other.name == variable.name for other in self.visible):
            difference = "type" if isinstance(variable, Value) else "range"
            _broken("scope", f"{variable.name} is used with another {difference} than it was defined with")
        if variable in self.hidden:
            _broken("calls", f"{variable.name} is used in the body of a call that is not given it; make it an input")
        if (isinstance(variable, Value), variable.name) in self.defined:
            _broken("scope", f"{variable.name} is used outside the region that defines it; make it a result")
        _broken("scope", f"{variable.name} is used before it is defined")

    def _flow(self, rule: str, operands: Sequence[Operand], variables: Sequence[Variable]) -> None:
        """Check that each operand can become the variable in its position."""
        if len(operands) != len(variables):
            _broken(rule, f"{len(operands)} values are given for {[variable.name for variable in variables]}")
        for operand, variable in zip(operands, variables, strict=True):
            if isinstance(operand, Value) and isinstance(variable, Value):
                _check_match(rule, f"{operand.name}, given for {variable.name},", operand.type, variable.type)
            elif isinstance(operand, Value) or isinstance(variable, Value):
                _broken(rule, f"{variable.name} cannot be both a tensor and a scalar")
            elif bounds(operand)[1] < bounds(variable)[0] or bounds(operand)[0] > bounds(variable)[1]:
                _broken(rule, f"{operand} is never in the range declared for {variable.name}")

    def _region(self, region: Region, takers: Sequence[Variable], rule: str, entry: Sequence[Variable] = ()) -> None:
        outside = set(self.visible)
        for variable in entry:
            self._define(variable)
        for node in region.nodes:
            try:
                self._node(node)
            except Error as error:
                error.location = error.location or node.location
                raise
        self._use(*region.results)
        self._flow(rule, region.results, takers)
        self.visible = outside

    def _node(self, node: Node) -> None:
        match node:
            case Apply():
                self._apply(node)
            case ReadScalar():
                self._use(node.source, *node.index)
                if node.source.dtype.is_float:
                    _broken("types", f"a scalar is an integer, but {node.source.name} holds floats", DTypeError)
                if len(node.index) != len(node.source.shape):
                    message = f"{list(node.index)} is not one element of {_describe(node.source.type)}"
                    _broken("types", message, ShapeError)
                self._define(node.symbol)
            case Let():
                self._use(node.value)
                self._define(node.symbol)
            case Require():
                self._use(node.condition, *node.values)
            case Show():
                self._use(node.source)
            case Loop():
                self._loop(node)
            case Branch():
                self._use(node.condition)
                self._region(node.then, node.outputs, "branch results")
                self._region(node.otherwise, node.outputs, "branch results")
                self._define_outputs(node.outputs)
            case Call():
                self._call(node)
            case Invoke():
                self._invoke(node)

    def _invoke(self, node: Invoke) -> None:
        signature = node.callee.signature
        self._use(*node.inputs, *scalars_of(node.scalars))
        if signature.constants:
            _broken("calls", f"{signature.name} is called, so it takes its constants as parameters")
        kinds = [isinstance(each, FloatArg) for each in signature.scalars]
        if kinds != [isinstance(each, float | FloatArg) for each in node.scalars]:
            _broken("calls", f"{signature.name} takes the scalars {[each.name for each in signature.scalars]}")
        pairs = zip(signature.scalars, node.scalars, strict=True)
        sizes = {name: value for name, value in pairs if isinstance(name, Symbol) and isinstance(value, Expr)}
        declared = {each.name: Value(each.name, substitute_all(each.type, sizes)) for each in signature.buffers}
        self._flow("calls", node.inputs, [declared[each.name] for each in signature.arguments])
        for value, param in zip(node.inputs, signature.arguments, strict=True):
            if value.type.format is not param.type.format:
                _broken("calls", f"{param.name} of {signature.name} must be {param.type.format.name}")
        self._flow("calls", [declared[each.name] for each in signature.outputs], node.outputs)
        self._define_outputs(node.outputs)

    def _call(self, call: Call) -> None:
        if call.rises and not (
            len(call.inputs) == len(call.outputs) == 1 and all(map(_is_elementwise, call.body.nodes))
        ):
            _broken("calls", f"{call.name} rises, so it must be elementwise ops on one operand")
        self._use(*call.inputs)
        self._flow("calls", call.inputs, call.parameters)
        tensors = {each for each in self.visible if isinstance(each, Value)}
        self.visible, self.hidden = self.visible - tensors, self.hidden | tensors
        self._region(call.body, call.outputs, "calls", entry=call.parameters)
        self.visible, self.hidden = self.visible | tensors, self.hidden - tensors
        self._define_outputs(call.outputs)

    def _apply(self, node: Apply) -> None:
        self._use(*node.inputs, *scalars_of(node.op))
        inferred = result_type(node.op, node.inputs)
        _check_match("types", node.output.name, node.output.type, inferred)
        if node.output.type.format is not inferred.format:
            _broken("types", f"{node.output.name} is declared NZ, but the result of an op is ND")
        _check_tiling(node.tiling)
        self._define(node.output)

    def _loop(self, loop: Loop) -> None:
        self._use(loop.start, loop.stop, loop.step, *loop.initial)
        if bounds(loop.step)[1] <= 0 or loop.unroll < 1:
            _broken("loops", f"a loop needs a positive step and unroll, not {loop.step} and {loop.unroll}")
        if loop.condition != 1 and loop.condition not in loop.carries:
            _broken("loops", f"a loop's condition must be one of its carries, not {loop.condition}")
        for carry in loop.carries:
            if isinstance(carry, Value):
                self._type(carry)  # Before the index is visible: a carry keeps its shape.
        self._flow("carries", loop.initial, loop.carries)
        self._region(loop.body, loop.carries, "carries", entry=(loop.index, *loop.carries))
        self._flow("carries", loop.carries, loop.outputs)
        self._define_outputs(loop.outputs)

    def _define_outputs(self, outputs: Sequence[Variable]) -> None:
        # Scalars come first, since the size of a tensor may be another output.
        for output in sorted(outputs, key=lambda output: not isinstance(output, Symbol)):
            self._define(output)


def _check_tiling(tiling: Tiling) -> None:
    sizes: Sequence[Expr] = [*(tiling.vec or ()), *(tiling.cube or ()), 1 if tiling.buffers is None else tiling.buffers]
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        _broken("tiling", f"the sizes in {tiling} must be positive ints")


def _is_elementwise(node: Node) -> bool:
    return isinstance(node, Apply) and isinstance(node.op, Map | Cast | Bitcast | Where | Full)
