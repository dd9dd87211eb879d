"""The Python state that some code can reach, recorded so that a change shows.

A trace bakes in whatever Python values it meets. So a kernel is traced again when one of them has changed, and a
run-time loop or branch, whose body is traced only once, may not change any. An object whose state is hidden in
C cannot be watched: a kernel that reaches one is traced again at every call.
"""

from __future__ import annotations

import dataclasses
import dis
import functools
import gc
import itertools
import operator
import pickle
import re
import sys
import threading
import weakref
import zlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from enum import Enum
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    GenericAlias,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    UnionType,
)
from typing import Any

import numpy as np

from tilefwk.dtypes import Array
from tilefwk.frontend.location import is_generated, is_library
from tilefwk.frontend.values.foreign import is_torch
from tilefwk.frontend.values.scalar import RunTimeNumber
from tilefwk.frontend.values.tensor import Tensor

_PLAIN = frozenset([bool, int, float, complex, str, bytes, range, type(None)])
_MISSING = object()
# Written in C, but with no state that could bear on a kernel.
_INERT = (np.dtype, np.ufunc, type(np.prod), re.Pattern, CodeType, GenericAlias, UnionType, type(...))
_INERT_MODULES = ("tilefwk", "typing", "logging", "_thread", "pathlib", "decimal", "datetime")
_TRANSPARENT = (object, SimpleNamespace, tuple, frozenset, list, set, dict, deque, OrderedDict, int, float, str)
_HOLDERS = (MethodType, functools.partial, property, staticmethod, classmethod, MappingProxyType, slice)
_DESCRIPTORS = (FunctionType, property, staticmethod, classmethod)
# With these, code can read an attribute without naming it.
_REFLECTION = frozenset(["getattr", "vars", "globals", "__dict__", "attrgetter", "eval", "format", "format_map"])
_IS_IMMUTABLE_TYPE = 1 << 8  # Of `type.__flags__`. Only a class written in C has it.
OWN_CODE: dict[FunctionType, CodeType] = {}  # Of the functions that have their rewritten code for the time being.
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")


@functools.cache
def _is_watched(module: str | None) -> bool:
    """Whether a module's state may bear on a kernel: it is the author's own, or an installed one that uses tilefwk."""
    if is_library(module):
        return False
    space = getattr(sys.modules.get(module or ""), "__dict__", {})
    if not _INSTALLED.search(space.get("__file__") or ""):
        return True
    owners = (
        value.__name__ if isinstance(value, ModuleType) else value.__module__
        for value in list(space.values())
        if isinstance(value, ModuleType | FunctionType | type)
    )
    return any(str(owner).startswith("tilefwk") for owner in owners)


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def has_instruction(codes: Iterable[CodeType], *names: str) -> bool:
    """Without disassembling: every other byte of the code is an opcode."""
    return any(dis.opmap[name] in code.co_code[::2] for code in codes for name in names)


def _same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and repr(a) == repr(b))


def _all_same(a: tuple[object, ...], b: tuple[object, ...]) -> bool:
    return len(a) == len(b) and all(map(_same, a, b))


def _is_numpy_constant(value: object) -> bool:
    """A NumPy scalar, unless it is a structured one: that is a view, and changes with its array."""
    return isinstance(value, np.generic) and not value.dtype.names


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _may_be_written(memory: object) -> bool:
    """Through any of the objects that lend it. A read-only view can be of memory that is not."""
    if isinstance(memory, memoryview):
        return not memoryview(memory.obj).readonly
    if isinstance(memory, np.ndarray) and memory.flags.writeable:
        return True
    lender = getattr(memory, "base", None)
    return isinstance(memory, bytearray) if lender is None else _may_be_written(lender)


def _digest(array: Array) -> tuple[object, ...]:
    if array.dtype.hasobject or not _may_be_written(array):
        return (array.shape,)
    return array.shape, zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _progress(iterator: Any) -> tuple[object, ...]:
    if isinstance(iterator, GeneratorType) and (frame := iterator.gi_frame):
        return frame.f_lasti, *frame.f_locals.values()
    return (repr(iterator) if isinstance(iterator, itertools.count) else operator.length_hint(iterator),)


class Snapshot:
    """Follows globals, closures, containers, and the attributes whose names the code mentions.

    `names` are those that the code at hand mentions, `rebound` the variables that it is allowed to rebind, and
    `ignored` the objects that it is allowed to change. With `every`, all attributes count as mentioned.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        names: Iterable[str] = (),
        rebound: Collection[str] = (),
        ignored: Iterable[object] = (),
        every: bool = False,
    ) -> None:
        self.is_complete = True  # Whether every change would show.
        self.has_run_time_scalars = False
        self.functions: list[FunctionType] = []
        # Each entry ends with the label that a change is reported under. A binding is a name in a namespace, with its
        # value. A probe is a function that reads some state, what it gave, and whether to compare that with ==.
        self._bindings: list[tuple[Mapping[str, object], str, object, str]] = []
        self._probes: list[tuple[Callable[[], tuple[object, ...]], tuple[object, ...], bool, str]] = []
        self._spaces: list[tuple[Mapping[str, object], frozenset[str], str]] = []  # With the names that they had.
        self._names = set(names)
        self._every = every or not _REFLECTION.isdisjoint(self._names)
        self._rebound = rebound
        self._seen = {id(value): value for value in ignored}
        self._unmentioned: defaultdict[str, list[tuple[Mapping[str, object], str]]] = defaultdict(list)
        self._queue = deque(roots.items())
        self._drain()

    def watch_frame(self, frame: FrameType, names: Collection[str]) -> None:
        """Also watch those of `names` that a running function has from outside."""
        for name in names:
            if name in frame.f_code.co_freevars:
                self._probe(functools.partial(lambda name: (frame.f_locals.get(name),), name), name)
            elif name not in frame.f_locals:
                self._bind(frame.f_globals, name, name)
        self._drain()

    def __contains__(self, value: object) -> bool:
        return id(value) in self._seen

    def changed(self) -> str | None:
        """The name of something that is not as it was."""
        for space, name, value, label in self._bindings:
            if (now := space.get(name, _MISSING)) is not value and not _same(now, value):
                return label
        for read, before, by_value, label in self._probes:
            if not (operator.eq if by_value else _all_same)(read(), before):
                return label
        for space, known, label in self._spaces:
            for name in () if known.issuperset(space) else space.keys() - known:
                if self._may_read(name):
                    return f"{label}.{name}"
        return None

    def _may_read(self, name: str, every: bool = False) -> bool:
        return name in self._names or ((every or self._every) and not name.endswith("__"))

    def _drain(self) -> None:
        while self._queue:
            label, value = self._queue.popleft()
            if isinstance(value, RunTimeNumber):
                self.has_run_time_scalars = True
            elif type(value) in _PLAIN or _is_numpy_constant(value) or value is _MISSING:
                continue
            elif id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value, label)

    def _bind(self, space: Mapping[str, object], name: str, label: str) -> None:
        self._bindings.append((space, name, space.get(name, _MISSING), label))
        self._queue.append((label, self._bindings[-1][2]))

    def _probe(self, read: Callable[[], tuple[object, ...]], label: str, by_value: bool = False) -> None:
        self._probes.append((read, read(), by_value, label))
        if not by_value:
            self._follow(self._probes[-1][1], label)

    def _follow(self, values: Iterable[object], label: str) -> None:
        self._queue.extend((label, value) for value in values)

    def _attributes(self, space: Mapping[str, object], label: str, every: bool = False) -> None:
        self._spaces.append((space, frozenset(space), label))
        for name in list(space):
            if self._may_read(name, every):
                self._bind(space, name, f"{label}.{name}")
            else:  # A function that is found later may mention it.
                self._unmentioned[name].append((space, label))

    def _visit(self, value: Any, label: str) -> None:
        if isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, Tensor):
            self._probe(lambda: (value.storage, value.data), label)
        elif isinstance(value, np.ndarray):
            self._probe(lambda: _digest(value), label, by_value=True)
            if value.dtype == object:
                self._probe(lambda: tuple(value.flat), label)
        elif is_torch(value):
            self._probe(lambda: (value.data_ptr(), value.shape, _torch_version(value)), label, by_value=True)
        elif isinstance(value, ModuleType):
            if _is_watched(value.__name__):
                self._attributes(vars(value), label)
        elif isinstance(value, type):
            for base in value.__mro__:
                if _is_watched(base.__module__):
                    self._attributes(vars(base), base.__name__)
                    for name, member in vars(base).items():  # Python calls these without their names.
                        if name.endswith("__") and isinstance(member, _DESCRIPTORS):
                            self._bind(vars(base), name, f"{base.__name__}.{name}")
        elif isinstance(value, _HOLDERS):
            self._follow(gc.get_referents(value), label)
        elif isinstance(value, BuiltinFunctionType):
            self._follow([value.__self__], label)
        elif isinstance(value, weakref.ref):
            self._probe(lambda: (id(value()),), label, by_value=True)
            self._follow([value()], label)
        elif isinstance(value, ContextVar):
            self._probe(lambda: (value.get(_MISSING),), label)
        elif isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools"):
            self._probe(lambda: _progress(value), label)
            self._follow((part for part in gc.get_referents(value) if isinstance(part, Iterator)), label)
        else:
            self._items(value, label)
            if type(value) not in _TRANSPARENT or isinstance(value, SimpleNamespace):
                self._instance(value, label)

    def _items(self, value: Any, label: str) -> None:
        if isinstance(value, tuple | frozenset):
            self._follow(value, label)
        elif isinstance(value, list | set | deque):
            self._probe(lambda: tuple(value), label)
        elif isinstance(value, dict):
            self._probe(lambda: (*value, *value.values()), label)
        elif isinstance(value, threading.local):  # Each thread that calls has its own attributes.
            self._probe(lambda: (*vars(value), *vars(value).values()), label)

    def _instance(self, value: Any, label: str) -> None:
        kind = type(value)
        space = getattr(value, "__dict__", {})
        self._follow([kind, wrapped := space.get("__wrapped__")], label)
        if isinstance(value, _INERT) or kind.__module__.partition(".")[0] in _INERT_MODULES:
            return
        bases = [base for base in kind.__mro__ if base not in _TRANSPARENT and base is not defaultdict]
        if any(map(_is_written_in_c, bases)):
            # torch's dtypes, devices and the like never change. Its random generators do.
            is_torch_constant = kind.__module__ == "torch" and "Gen" not in kind.__name__
            if not (wrapped or hasattr(kind, "__get__") or is_torch_constant):
                self.is_complete = False
                self._probe(lambda: (_pickled(value),), label, by_value=True)
            return
        # A library's methods are not followed, so there is no telling which attributes they read.
        is_open = hasattr(kind, "__getattr__") or dataclasses.is_dataclass(kind)
        is_open |= any(not _is_watched(base.__module__) and base.__module__ not in ("abc", "typing") for base in bases)
        self._probe(lambda: (len(space), type(value)), label, by_value=True)  # An attribute may be added.
        self._attributes(space, label, every=is_open and not isinstance(value, Enum))
        slots = [name for base in bases for name, part in vars(base).items() if isinstance(part, MemberDescriptorType)]
        if slots:
            self._probe(lambda: tuple(getattr(value, name, _MISSING) for name in slots), label)

    def _function(self, function: FunctionType) -> None:
        self._follow([vars(function).get("__wrapped__")], function.__name__)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if not _is_watched(function.__globals__.get("__name__")):
            held = map(_contents, cells.values())  # It may be a library's wrapper around a function of the author's.
            self._follow((each for each in held if isinstance(each, FunctionType)), function.__name__)
            return
        self.functions.append(function)
        codes = list(code_objects(own_code(function)))
        mentioned = {name for code in codes for name in code.co_names}
        texts = {text for code in codes for text in code.co_consts if isinstance(text, str) and text.isidentifier()}
        self._names |= mentioned | texts
        self._every |= not _REFLECTION.isdisjoint(mentioned)
        for name in list(self._unmentioned) if self._every else mentioned | texts:
            if self._may_read(name):
                for space, label in self._unmentioned.pop(name, ()):
                    self._bind(space, name, f"{label}.{name}")
        if not mentioned.isdisjoint(["globals", "eval"]):
            self.is_complete = False
        for name in mentioned:  # One that is not a global yet may become one.
            self._bind(function.__globals__, name, name)
        for name in _imported(codes, function.__globals__.get("__package__")):
            self._bind(sys.modules, name, name)
        for name, cell in cells.items():
            if name not in self._rebound and not is_generated(name):
                self._probe(functools.partial(lambda cell: (_contents(cell),), cell), name)
        self._attributes(vars(function), function.__name__)
        self._probe(lambda: (own_code(function), function.__defaults__, function.__kwdefaults__), function.__name__)


def _imported(codes: list[CodeType], package: str | None) -> set[str]:
    """The modules that a function may import as it runs."""
    importers = (code for code in codes if has_instruction([code], "IMPORT_NAME"))
    names = {step.argval for code in importers for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"}
    return names | {f"{package}.{name}".rstrip(".") for name in names if package}


def own_code(function: FunctionType) -> CodeType:
    return OWN_CODE.get(function) or function.__code__


def _is_written_in_c(kind: type) -> bool:
    is_generic = kind.__module__ == "typing"
    return not is_generic and bool(
        kind.__flags__ & _IS_IMMUTABLE_TYPE or isinstance(vars(kind).get("__new__"), BuiltinFunctionType)
    )


def _pickled(value: object) -> bytes | None:
    """Much of what C hides shows here, though not all."""
    try:
        return pickle.dumps(value)
    except Exception:
        return None


def _torch_version(tensor: Any) -> object:
    """torch's count of writes. It has none in inference mode, and misses those through NumPy or `.data`.

    So a checksum takes its place there, and wherever one is cheap.
    """
    if tensor.is_inference() or tensor.numel() <= 1 << 16:
        flat = tensor.detach().cpu().contiguous().reshape(-1)
        return _digest(flat.view(sys.modules["torch"].uint8).numpy()) if tensor.numel() else None
    return tensor._version
