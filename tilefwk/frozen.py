"""`@frozen` is `@dataclass(frozen=True)`, made in a sixth of the time.

The standard one compiles six methods for each class, which for the IRs' hundred classes took longer than the rest of a
first compile. Here only `__init__` is compiled, and fields take plain defaults.

Every immutable record is one, unless it is unpacked, or made and hashed in a hot loop: that is a NamedTuple.
"""

from __future__ import annotations

from dataclasses import MISSING, FrozenInstanceError, dataclass, field, fields
from operator import attrgetter
from typing import Any, NoReturn, TypeVar, dataclass_transform

Class = TypeVar("Class", bound=type)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: Class) -> Class:
    cls.__doc__ = cls.__doc__ or cls.__name__  # Or `dataclass` would work out a signature to serve as one.
    dataclass(cls, init=False, repr=False, eq=False)
    key = attrgetter("__class__", *(entry.name for entry in fields(cls) if entry.compare))
    methods = {
        "__init__": _initializer(cls),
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


def _initializer(cls: type) -> Any:
    parameters, lines = ["self"], []
    namespace: dict[str, Any] = {"_assign": object.__setattr__, "__name__": cls.__module__}
    for entry in fields(cls):
        namespace[entry.name] = entry.default
        parameters.append(entry.name if entry.default is MISSING else f"{entry.name}={entry.name}")
        lines.append(f"_assign(self, {entry.name!r}, {entry.name})")
    if hasattr(cls, "__post_init__"):
        lines.append("self.__post_init__()")
    exec(f"def __init__({', '.join(parameters)}): {'; '.join(lines) or 'pass'}", namespace)
    namespace["__init__"].__qualname__ = f"{cls.__qualname__}.__init__"
    return namespace["__init__"]


def _repr(self: Any) -> str:
    shown = (f"{entry.name}={getattr(self, entry.name)!r}" for entry in fields(self) if entry.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _refuse(self: object, name: str, value: object = None) -> NoReturn:
    raise FrozenInstanceError(f"cannot change {name!r} of a {type(self).__name__}; use dataclasses.replace")
