"""A kernel function's parameters: which are passed at run time, and what a call must be compiled for."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import math
import re
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import FrameType, UnionType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilefwk.dtypes import CachePolicy, TileOpFormat, as_dtype
from tilefwk.errors import DTypeError, Error, ShapeError, TraceError, UnsupportedError
from tilefwk.frontend.trace.recorder import running
from tilefwk.frontend.values.declarations import FRESH_PREFIX, Annotation
from tilefwk.frontend.values.foreign import is_on_npu
from tilefwk.frontend.values.scalar import SymbolicScalar
from tilefwk.frontend.values.sizes import check_solvable
from tilefwk.frontend.values.storage import checked
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.frontend.values.variables import is_tensor
from tilefwk.ir.common import Buffer, FloatArg, Signature, TensorType
from tilefwk.ir.tile import RESERVED_NAMES
from tilefwk.ir.traversal import substitute_all
from tilefwk.names import Names
from tilefwk.nested import Keys, children, map_leaves
from tilefwk.runtime.binding import argument_array
from tilefwk.symbolic import Expr, Symbol, bounds, symbols_in

# A run-time parameter is a declared tensor, an int or a float. Without a kind, the value decides.
Kind: TypeAlias = Annotation | Symbol | FloatArg | None

DECLARED = object()  # Stands for a run-time argument that `compile` was not given.
_BY_VALUE = (int, str, bytes, np.dtype, type(None))
_BY_TEXT = (float, np.generic, range, slice, SymbolicScalar)  # 0.0 equals -0.0, and range(0, 3, 2) range(0, 4, 2).


class ArgumentKey(NamedTuple):
    """What a tensor argument settles at compile time. An annotated one leaves `type` to its annotation."""

    type: TensorType | None
    format: TileOpFormat
    policy: CachePolicy | None


_PLAIN = ArgumentKey(None, TileOpFormat.ND, None)


class Key(NamedTuple):
    """Calls with equal keys run one program."""

    constants: tuple[Any, ...]
    layouts: tuple[ArgumentKey | None, ...]  # One for each run-time value; None for a scalar.


def defining_scope(function: Any) -> dict[str, Any]:
    """The variables around a definition that is being decorated, which annotations kept as text may name."""
    frame: FrameType | None = sys._getframe(1)
    code = getattr(inspect.unwrap(function), "__code__", None)
    while frame is not None and not any(constant is code for constant in frame.f_code.co_consts):
        frame = frame.f_back
    texts = [text for text in getattr(function, "__annotations__", {}).values() if isinstance(text, str)]
    names = set(re.findall(r"\w+", " ".join(texts)))
    if frame is None or not names or frame.f_locals is frame.f_globals:
        return {}
    return {name: value for name, value in frame.f_locals.items() if name in names}


def _applied(alias: Any, arguments: Sequence[Any]) -> Any:
    """What a generic `type` alias stands for, if that is one of its own parameters or does not depend on them."""
    given = dict(zip(map(id, alias.__type_params__), arguments, strict=False))
    return given.get(id(alias.__value__), alias.__value__)


def _kind(name: str, annotation: Any) -> Kind:
    if type(annotation).__name__ == "TypeAliasType":  # What Python 3.12's `type` statement makes.
        return _kind(name, annotation.__value__)
    if isinstance(annotation, Annotation):
        return annotation
    if isinstance(annotation, Tensor) and not annotation.is_empty:  # Round brackets for square ones.
        declared = annotation._held
        return Annotation(declared.dtype, declared.type.shape, declared.format, declared.policy)
    if annotation is int:
        return Symbol(name)
    if annotation is float:
        return FloatArg(name)
    if isinstance(annotation, SymbolicScalar) and isinstance(annotation.expr, Symbol):
        return annotation.expr
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if type(origin).__name__ == "TypeAliasType":
        return _kind(name, _applied(origin, parts))
    if origin is typing.Annotated:
        return _annotated_kind(name, *parts)
    if origin in (typing.Union, UnionType) and len(parts) == 2 and type(None) in parts:
        return _kind(name, next(part for part in parts if part is not type(None)))
    return None


def _annotated_kind(name: str, base: Any, *extras: Any) -> Kind:
    """For `Annotated[Tensor, Tensor[dtype, ...]]`, `Annotated[Tensor, dtype, ...]` and `Annotated[int, symbol]`."""
    if base is not Tensor:
        return _kind(name, extras[0] if base is int and isinstance(extras[0], SymbolicScalar) else base)
    for extra in extras:
        if isinstance(kind := _kind(name, extra), Annotation):
            return kind
    return None if isinstance(extras[0], str) else Annotation.of(*extras)  # Text is a remark, and not a dtype.


class Parameters:
    """Those of one function. A call's *values* are one for each, and its *flat* values the run-time ones among them."""

    def __init__(self, function: Callable[..., Any], scope: Mapping[str, Any]) -> None:
        self.name = re.sub(r"\W", "", getattr(function, "__name__", ""), flags=re.ASCII) or "kernel"
        self.signature = inspect.signature(function)
        self.names = list(self.signature.parameters)
        self._globals = getattr(inspect.unwrap(getattr(function, "func", function)), "__globals__", {})
        self.scope = scope
        params = self.signature.parameters.values()
        self._is_positional = all(param.kind <= param.POSITIONAL_OR_KEYWORD for param in params)

    @cached_property
    def kinds(self) -> list[Kind]:
        kinds: list[Kind] = []
        for param in self.signature.parameters.values():
            is_many = param.kind in (param.VAR_POSITIONAL, param.VAR_KEYWORD)
            with running(None):
                kinds.append(None if is_many else _kind(param.name, self._evaluated(param)))
        return kinds

    def _evaluated(self, param: inspect.Parameter) -> Any:
        if not isinstance(text := param.annotation, str):
            return text
        try:
            return eval(text, self._globals, dict(self.scope))
        except Error:
            raise
        except Exception as error:
            if "Tensor[" not in text and "Annotated[" not in text:
                return None  # A type that only a type checker imports.
            raise TraceError(f"the annotation of {param.name}, {text}, cannot be evaluated: {error}") from None

    def values(self, args: Sequence[Any], kwargs: Mapping[str, Any], partial: bool = False) -> Sequence[Any]:
        """A value for each parameter. With `partial`, those that are run-time ones may be missing."""
        if self._is_positional and not kwargs and len(args) == len(self.names):
            return args
        try:
            bound = (self.signature.bind_partial if partial else self.signature.bind)(*args, **kwargs)
        except TypeError as error:
            raise DTypeError(f"{self.name}({', '.join(self.names)}): {error}") from None
        bound.apply_defaults()
        for name, kind in zip(self.names, self.kinds, strict=True):
            if name not in bound.arguments and kind is None:
                raise DTypeError(f"{name} has no annotation to compile from; pass an example or a Tensor(dtype, shape)")
        return [bound.arguments.get(name, DECLARED) for name in self.names]

    def call(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        bound = inspect.BoundArguments(self.signature, dict(zip(self.names, values, strict=True)))
        return function(*bound.args, **bound.kwargs)

    def split(self, values: Sequence[Any]) -> tuple[Key, list[Any]]:
        """What to compile for, and the run-time values."""
        constants: list[Any] = []
        layouts: list[ArgumentKey | None] = []
        flat: list[Any] = []
        for name, kind, value in zip(self.names, self.kinds, values, strict=True):
            if kind is None or value is None:
                constants.append(_constant_key(name, value, layouts, flat))
                continue
            constants.append(DECLARED)
            flat.append(value)
            if not isinstance(kind, Annotation):
                layouts.append(None)
            elif isinstance(value, Tensor):
                layouts.append(ArgumentKey(None, value.format, value._held.policy))
            else:
                layouts.append(_PLAIN)
        return Key(tuple(constants), tuple(layouts)), flat

    def substitute(self, values: Sequence[Any], replace: Callable[[str, Kind, Any], Any]) -> list[Any]:
        """`values` with `replace(name, kind, value)` for each run-time one, in order."""

        def visit(name: str, value: Any) -> Any:
            def change(keys: Keys, leaf: Any) -> Any:
                return replace("_".join(map(str, (name, *keys))), None, leaf) if is_tensor(leaf) else leaf

            return map_leaves(value, change)

        return [
            visit(name, value) if kind is None or value is None else replace(name, kind, value)
            for name, kind, value in zip(self.names, self.kinds, values, strict=True)
        ]

    def declare(self, values: Sequence[Any], key: Key) -> tuple[Signature, dict[str, Expr]]:
        """The parameters of the program for a call, and what each of the author's symbols is called in it."""
        found: list[tuple[str, Kind]] = []
        self.substitute(values, lambda name, kind, _: found.append((name, kind)))
        params: list[Buffer | Symbol | FloatArg] = []
        for (name, kind), layout in zip(found, key.layouts, strict=True):
            if isinstance(kind, Symbol | FloatArg):
                params.append(kind)
            elif layout is not None:
                params.append(_buffer(name, kind, layout))
        return _with_distinct_names(self.name, params)


class _Identity:
    """Keys on an object itself. What it holds is the snapshot's to watch."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


def _constant_key(name: str, value: Any, layouts: list[ArgumentKey | None], flat: list[Any]) -> Any:
    """The key of an unannotated value. The tensors in it go to `flat`, and their layouts to `layouts`."""
    if isinstance(value, Tensor):
        storage = value._held
        layouts.append(ArgumentKey(storage.type, storage.format, storage.policy))
    elif is_tensor(value):
        array = value if is_on_npu(value) else argument_array(name, value)
        layouts.append(ArgumentKey(TensorType(as_dtype(array.dtype), tuple(array.shape)), TileOpFormat.ND, None))
    elif (entries := children(value)) is not None:
        keys = tuple(_constant_key(name, entry, layouts, flat) for entry in entries.values())
        labels = tuple(map(_value_key, value)) if isinstance(value, dict) else ()
        return type(value), labels, keys, _attributes_key(value)
    else:
        return _value_key(value)
    flat.append(value)
    return DECLARED


def _value_key(value: Any, owners: tuple[int, ...] = ()) -> Any:
    """Equal for two values only if no kernel can tell them apart. `owners` are the ids of the objects that hold it."""
    if isinstance(value, enum.Enum) or id(value) in owners:
        return _Identity(value)
    if inspect.ismethod(value):
        return value.__func__, _Identity(value.__self__)
    owners = (*owners, id(value))
    contents: object
    if isinstance(value, _BY_VALUE):
        contents = value
    elif isinstance(value, _BY_TEXT):
        contents = repr(value)
    elif isinstance(value, tuple | list):
        contents = tuple(_value_key(entry, owners) for entry in value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        contents = tuple(_value_key(getattr(value, field.name), owners) for field in dataclasses.fields(value))
    else:
        return _Identity(value)
    return type(value), contents, _attributes_key(value, owners)


def _attributes_key(value: Any, owners: tuple[int, ...] = ()) -> tuple[Any, ...]:
    """What an instance has besides its items or fields. A cached property follows from those, and appears mid-trace."""
    if not (attributes := getattr(value, "__dict__", None)):
        return ()
    fields = {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else ()
    return tuple(
        (name, _value_key(attribute, owners))
        for name, attribute in attributes.items()
        if name not in fields and not isinstance(getattr(type(value), name, None), cached_property)
    )


def _buffer(name: str, annotation: Annotation | None, layout: ArgumentKey) -> Buffer:
    if annotation is None:
        assert layout.type
        return Buffer(name, checked(layout.type), layout.policy)
    if annotation.policy and layout.policy not in (None, annotation.policy):
        raise UnsupportedError(f"{name} has {layout.policy}, but is declared with {annotation.policy}; keep one")
    type_ = TensorType(annotation.dtype, annotation.shape, annotation.format or layout.format)
    return Buffer(name, type_, annotation.policy or layout.policy)


def _with_distinct_names(kernel: str, params: list[Buffer | Symbol | FloatArg]) -> tuple[Signature, dict[str, Expr]]:
    """Symbols of one name become one symbol, and then everything gets a name of its own."""
    ints = [param for param in params if isinstance(param, Symbol)]
    owners: dict[Symbol, str] = {}
    for buffer in (param for param in params if isinstance(param, Buffer)):
        for axis, size in enumerate(buffer.type.shape):
            for symbol in sorted(symbols_in(size), key=repr):
                owners.setdefault(symbol, f"{buffer.name}_{axis}")
    if len({symbol.name for symbol in ints}) < len(ints):
        raise ShapeError("two int parameters are annotated with one symbol; give each its own")
    names = Names(RESERVED_NAMES, lambda stem, count: stem + "_" * count)

    def distinct(name: str) -> str:
        return names.fresh(re.sub(r"\W", "_", name, flags=re.ASCII))

    merged: dict[str, Symbol] = {}
    for name in dict.fromkeys(symbol.name for symbol in (*owners, *ints)):
        same = [symbol for symbol in (*owners, *ints) if symbol.name == name]
        low, high = max(bounds(each)[0] for each in same), min(bounds(each)[1] for each in same)
        if low > high:
            raise ShapeError(f"{name} is declared twice, with ranges that have nothing in common; rename one")
        label = owners[same[0]] if name.startswith(FRESH_PREFIX) else name
        merged[name] = Symbol(distinct(label), low, high, math.lcm(*(each.multiple_of for each in same)))
    renaming = {symbol: merged[symbol.name] for symbol in owners}
    renamed: list[Buffer | Symbol | FloatArg] = []
    for param in params:
        if isinstance(param, Buffer):
            type_ = substitute_all(param.type, renaming)
            renamed.append(Buffer(distinct(param.name), type_, param.policy))
        else:
            renamed.append(merged[param.name] if isinstance(param, Symbol) else FloatArg(distinct(param.name)))
    signature = Signature(kernel, tuple(renamed), tuple(symbol for symbol in merged.values() if symbol not in renamed))
    passed = [param.name for param in renamed if isinstance(param, Symbol)]
    check_solvable([(buffer.name, buffer.type.shape) for buffer in signature.arguments], passed)
    return signature, dict(merged)
