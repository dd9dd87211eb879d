"""Trace an FX graph of ATen ops, node by node, through the table of rules."""

from __future__ import annotations

import functools
import inspect
import operator
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

import tilefwk as tw
from tilefwk.dtypes import as_dtype
from tilefwk.errors import Location
from tilefwk.frontend.trace.recorder import current
from tilefwk.importers.aten import RULES, Operands, Rule, name_of, rule_for
from tilefwk.importers.aten.doubles import in_doubles, meets_doubles, refuse_doubles
from tilefwk.importers.aten.promotion import converted, scaling
from tilefwk.importers.aten.random import Draws
from tilefwk.importers.aten.scaled import is_float4_operand
from tilefwk.importers.attention import AttentionFinder
from tilefwk.importers.private import example_of, schema_of
from tilefwk.importers.routing import round_robin, routers_without_data
from tilefwk.importers.weights import TRANSPOSES, constants
from tilefwk.importers.writes import KERNEL_CALL, call_writing_kernel, keep_gaps_between_windows, memory_of
from tilefwk.nn.common import is_static

# Where and how torch would keep a result changes none of its elements. The dtype is read from the traced result.
_IGNORED_KEYWORDS = ("dtype", "device", "layout", "memory_format", "pin_memory", "non_blocking", "requires_grad")
_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH_FOLDER = torch.__file__.removesuffix("__init__.py")
_GENERATED = "<eval_with_key>"  # The Python that torch writes for a graph.
_INSERTED = "torch/fx/passes/runtime_assert.py"  # The made-up frame of nodes that export adds for sizes from data.
_SHOWN_PATHS = 4
_MISSING = object()  # The value of a node that could not be translated, or that needs one.


def translate(
    module: GraphModule, inputs: Mapping[Node, Any], constants: Mapping[Node, Any], draws: Draws
) -> list[Any]:
    """The graph's outputs, in the kernel being traced. Raises one error for all that is not supported."""
    for graph in _graphs(module):
        keep_gaps_between_windows(graph)
    translator = _FxTranslator(constants, draws, routers_without_data(module.graph, constants))
    outputs = translator.run(module, {**inputs, **constants})
    translator.check_results(module.graph.output_node().all_input_nodes)
    if translator.refused:
        raise translator.refusal()
    refuse_doubles(outputs)
    return outputs


def inlined(node: Node) -> tuple[GraphModule, Sequence[Any]] | None:
    """The body and the arguments of a `no_grad` block, or of one that turns autocast off."""
    name = name_of(node.target)
    if name == "wrap_with_set_grad_enabled" or (name == "wrap_with_autocast" and not node.args[2]):
        body, *arguments = node.args[1 if name == "wrap_with_set_grad_enabled" else 4 :]
        return node.graph.owning_module.get_submodule(body.target), arguments
    return None


def _graphs(module: GraphModule) -> list[Graph]:
    """Its own, and those of its blocks, branches and loops."""
    return [each.graph for each in module.modules() if isinstance(each, GraphModule)]


def targets_without_rules(module: GraphModule) -> Iterator[Any]:
    for graph in _graphs(module):
        for node in graph.nodes:
            if node.op == "call_function" and rule_for(node.target) is None and not inlined(node):
                yield node.target


class _FxTranslator:
    def __init__(self, constants: Iterable[Node], draws: Draws, routers: Container[Node]) -> None:
        self.draws, self.routers = draws, routers
        self.values: dict[Node, Any] = {}
        self.attention = AttentionFinder(self.values, constants)
        self.refused: defaultdict[str, list[Node]] = defaultdict(list)

    def run(self, module: GraphModule, inputs: Mapping[Node, Any]) -> list[Any]:
        self.values.update(inputs)
        for node in module.graph.nodes:
            if node.op == "get_attr" and node not in inputs:
                self.values[node] = self._attribute(node, operator.attrgetter(node.target)(module))
            elif node.op != "call_function" or (node.target is operator.getitem and not node.users):
                self.values.setdefault(node, None)
            elif block := inlined(node):
                body, arguments = block
                given = zip(body.graph.find_nodes(op="placeholder"), self._read(arguments), strict=True)
                self.values[node] = self.run(body, dict(given))
            else:
                self.values[node] = self._call(node)
        outputs = self._read(module.graph.output_node().args[0])
        return list(outputs) if isinstance(outputs, tuple | list) else [outputs]

    def _attribute(self, node: Node, value: Any) -> Any:
        """A branch or the body of a loop is a function to its rule."""
        if isinstance(value, torch.Tensor):
            return constants({node: (node.target, value)}, None)[node]
        return functools.partial(self._run_block, value) if isinstance(value, GraphModule) else None

    def _run_block(self, body: GraphModule, *arguments: Any) -> list[Any]:
        outputs = self.run(body, dict(zip(body.graph.find_nodes(op="placeholder"), arguments, strict=True)))
        if any(output is _MISSING for output in outputs):
            raise tw.UnsupportedError("it holds some of the above")
        return outputs

    def _read(self, arguments: Any) -> Any:
        return map_arg(arguments, self.values.__getitem__)

    def _call(self, node: Node) -> Any:
        trace, rule, location = current(), rule_for(node.target), _location(node)
        assert trace is not None
        if name_of(node.target) == KERNEL_CALL and name_of(node.args[0]) in RULES:
            rule = Rule(functools.partial(call_writing_kernel, node))
        if rule is None:
            self.refused[_as_written(node, with_part=True)].append(node)
        if rule is None or any(self.values[source] is _MISSING for source in node.all_input_nodes):
            return _MISSING
        start, trace.caller = len(trace.scope.nodes), location
        try:
            result = self._apply(node, rule)
        except (tw.UnsupportedError, tw.DTypeError, tw.TraceError) as error:
            self.refused[f"{_as_written(node)}: {error.message}"].append(node)
            return _MISSING
        except tw.Error as error:
            raise type(error)(f"{_as_written(node)} in {_module_path(node)}: {error.message}", location) from None
        finally:
            trace.caller = None
        trace.scope.nodes[start:] = [replace(made, location=location) for made in trace.scope.nodes[start:]]
        return result

    def _apply(self, node: Node, rule: Rule) -> Any:
        traced, arguments = node.meta.get("val"), self.attention.operands(node, self._read(node.args))
        keywords = {key: value for key, value in self._read(node.kwargs).items() if key not in _IGNORED_KEYWORDS}
        if meets_doubles(arguments, traced):
            return in_doubles(name_of(node.target), rule.function, arguments, keywords, traced)
        if (fused := self.attention.fused(node, arguments)) is not None:
            return _conformed(fused, traced)
        if name_of(node.target) == "aten.view" and is_float4_operand(node):
            return tw.bitcast(arguments[0], tw.uint8)
        if rule.operands is Operands.WITH_DTYPE:
            keywords["dtype"] = as_dtype(traced.dtype)
        elif rule.operands is Operands.WITH_COUNT:
            keywords["count"] = len(traced)
        elif rule.operands is Operands.WITH_DRAWS:
            first = traced[0] if isinstance(traced, tuple | list) else traced
            keywords |= {"draws": self.draws, "dtype": as_dtype(first.dtype)}
        operands = _promoted(node, rule.operands, arguments)
        if rule.has_axis:
            operands = [x.reshape(1) if isinstance(x, tw.Tensor) and not x.ndim else x for x in operands]
        if rule.operands is Operands.IN_MEMORY:
            operands = [memory_of(node.args[0], self.values), *operands[1:]]
        result = _called(rule, operands, keywords)
        if node in self.routers:
            result = round_robin(result, *operands)
        if rule.has_axis:
            result = _without_added_axis(result, traced)
        if name_of(node.target) not in TRANSPOSES:  # A weight that was cast stays so on the way to its matmul.
            result = _conformed(result, traced)
        self.attention.note(node, arguments, result)
        return result

    def check_results(self, nodes: Iterable[Node]) -> None:
        """Results are allocated before a program runs."""
        for node in nodes:
            if isinstance(value := self.values[node], tw.Tensor) and isinstance(node.meta.get("val"), torch.Tensor):
                sizes = [
                    own for own, ours in zip(node.meta["val"].shape, value.shape, strict=True) if not is_static(ours)
                ]
                if any(isinstance(size, torch.SymInt) and example_of(size) is None for size in sizes):
                    remedy = "reduce or scatter it in the model, or use torch.where or torch.nonzero_static"
                    self.refused[f"{_as_written(node)}: the shape of a result depends on data; {remedy}"].append(node)

    def refusal(self) -> tw.UnsupportedError:
        lines = []
        for what, nodes in self.refused.items():
            paths = list(dict.fromkeys(map(_module_path, nodes)))
            rest = f" and {len(paths) - _SHOWN_PATHS} more" if len(paths) > _SHOWN_PATHS else ""
            lines.append(f"  {what}\n      in {', '.join(paths[:_SHOWN_PATHS])}{rest}")
        return tw.UnsupportedError(
            "the model uses what tilefwk cannot compile:\n"
            + "\n".join(lines)
            + "\nrewrite these with other ops, or write a kernel and register it with tw.torch_op",
            next(filter(None, (_location(nodes[0]) for nodes in self.refused.values())), None),
        )


def _called(rule: Rule, operands: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """A rule serves all of an op's overloads, and torch may have one that it did not foresee."""
    try:
        return rule.function(*operands, **keywords)
    except TypeError:
        try:
            inspect.signature(rule.function).bind(*operands, **keywords)
        except TypeError as error:
            raise tw.UnsupportedError(f"this overload has no rule ({error})") from None
        raise


def _promoted(node: Node, operands: Operands, arguments: Sequence[Any]) -> Sequence[Any]:
    if operands not in (Operands.CAST, Operands.PROMOTED, Operands.SCALED, Operands.COMPARED):
        return arguments
    dtype = as_dtype(_common_dtype(node) if operands is Operands.COMPARED else node.meta["val"].dtype)
    if operands is Operands.SCALED:
        return (*scaling(arguments[0], arguments[1], dtype), *arguments[2:])
    count = 1 if operands is Operands.CAST else len(arguments)
    return (*converted(arguments[:count], dtype), *arguments[count:])


def _without_added_axis(result: Any, traced: Any) -> Any:
    if isinstance(traced, tuple | list):
        return [_without_added_axis(part, own) for part, own in zip(result, traced, strict=True)]
    return result if traced.ndim else result.reshape(())


def _common_dtype(node: Node) -> torch.dtype:
    """Only a number's kind matters, and the ranks and dtypes of tensors."""

    def example(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty((0,) * value.ndim, dtype=value.dtype)
        return 0.0 if isinstance(value, torch.SymFloat) else 0 if isinstance(value, torch.SymInt) else value

    return torch.result_type(*(example(x.meta["val"] if isinstance(x, Node) else x) for x in node.args[:2]))


def _conformed(result: Any, traced: Any) -> Any:
    """`result` in the dtypes that torch traced. A shape that differs means an overload that no rule foresaw."""
    if isinstance(traced, tuple | list):
        return [None if part is None else _conformed(part, own) for part, own in zip(result, traced, strict=True)]
    if not isinstance(traced, torch.Tensor):
        return result
    if result is None:
        raise tw.UnsupportedError("it has no gradient here; run the model under torch.no_grad()")
    pairs = zip(result.shape, traced.shape, strict=False)
    if result.ndim != traced.ndim or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        raise tw.UnsupportedError(f"with these arguments torch gives {list(traced.shape)}, not {list(result.shape)}")
    return converted(result, as_dtype(traced.dtype))


def _as_written(node: Node, with_part: bool = False) -> str:
    """The op as the model calls it. Decomposing may have made `node` a part of that."""
    if node.target is operator.getitem:  # One of an op's results.
        return _as_written(node.args[0], with_part)
    wrapped = {KERNEL_CALL: 0, "with_effects": 1}.get(name_of(node.target))
    op = node.target if wrapped is None else node.args[wrapped]
    if str(op).startswith("prims."):
        op = node.meta.get("original_aten", op)
    own = str(op) if schema_of(op) else name_of(op)
    if stack := node.meta.get("source_fn_stack"):  # From dynamo.
        called = name_of(stack[-1][1])
    else:
        called = (node.meta.get("torch_fn") or ("", name_of(op)))[1]
    called = called.removesuffix(".default").rpartition(".")[2]
    if not schema_of(op) or called == op.overloadpacket.__name__:
        return own
    return f"{called}, which needs {own}" if with_part else called


def _module_path(node: Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return str(paths[-1]) if paths and paths[-1] else "the top module"


def _location(node: Node) -> Location | None:
    """The innermost line of the model's own source, or else of torch's."""
    frames = [Location(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]
    if any(frame.file == _INSERTED for frame in frames):
        return next(filter(None, map(_location, node.all_input_nodes)), None)
    frames = [frame for frame in frames if not frame.file.startswith(_GENERATED)]
    own = [frame for frame in frames if not frame.file.startswith(_TORCH_FOLDER)]
    return (own or frames)[-1].called_from(*own[:-1]) if frames else None
