"""`@frozen` is `@dataclass(frozen=True)`, made in a sixth of the time.

The standard one compiles six methods for each class, which for the IRs' hundred classes took longer than the rest of a
first compile. Here only `__init__` is compiled, once for each number of fields. Fields take plain defaults.

Every immutable record is one, unless it is unpacked, or made and hashed in a hot loop: that is a NamedTuple.
"""

from __future__ import annotations

from dataclasses import MISSING, Field, FrozenInstanceError, dataclass, field, fields
from functools import cache
from operator import attrgetter
from types import CodeType, FunctionType
from typing import Any, NoReturn, TypeVar, dataclass_transform

Class = TypeVar("Class", bound=type)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: Class) -> Class:
    cls.__doc__ = cls.__doc__ or cls.__name__  # Or `dataclass` would work out a signature to serve as one.
    dataclass(cls, init=False, repr=False, eq=False)
    entries = fields(cls)
    key = attrgetter("__class__", *[entry.name for entry in entries if entry.compare])
    methods = {
        "__init__": _initializer(cls, entries),
        "__eq__": lambda self, other: key(self) == key(other) if type(other) is type(self) else NotImplemented,
        "__hash__": lambda self: hash(key(self)),
        "__repr__": _repr,
        "__setattr__": _refuse,
        "__delattr__": _refuse,
    }
    for name, method in methods.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, method)
    return cls


def _initializer(cls: type, entries: tuple[Field[Any], ...]) -> FunctionType:
    names = {f"_{position}": entry.name for position, entry in enumerate(entries)}
    template = _template(len(names), hasattr(cls, "__post_init__"))
    code = template.replace(
        co_varnames=("self", *names.values()),
        co_consts=tuple(map(names.get, template.co_consts, template.co_consts)),
        co_qualname=f"{cls.__qualname__}.__init__",
    )
    defaults = tuple(entry.default for entry in entries if entry.default is not MISSING)
    if any(entry.default is MISSING for entry in entries[len(names) - len(defaults) :]):
        raise TypeError(f"in {cls.__name__}, a field without a default follows one that has one")
    return FunctionType(code, {"_assign": object.__setattr__, "__name__": cls.__module__}, argdefs=defaults)


@cache
def _template(count: int, has_post_init: bool) -> CodeType:
    """The code of an `__init__` for fields named _0, _1 and so on."""
    names = [f"_{position}" for position in range(count)]
    lines = [
        *(f"_assign(self, {name!r}, {name})" for name in names),
        "self.__post_init__()" if has_post_init else "pass",
    ]
    namespace: dict[str, FunctionType] = {}
    exec(f"def __init__({', '.join(['self', *names])}): {'; '.join(lines)}", namespace)
    return namespace["__init__"].__code__


def _repr(self: Any) -> str:
    shown = (f"{entry.name}={getattr(self, entry.name)!r}" for entry in fields(self) if entry.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _refuse(self: object, name: str, value: object = None) -> NoReturn:
    raise FrozenInstanceError(f"cannot change {name!r} of a {type(self).__name__}; use dataclasses.replace")
