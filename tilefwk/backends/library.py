"""A built program, called through its C interface."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Generic, TypeVar

from tilefwk.codegen import interface_of
from tilefwk.codegen.text import place
from tilefwk.errors import BackendError, BoundsError, Error, HazardError
from tilefwk.ir.common import Buffer, FloatArg
from tilefwk.ir.tile import TileProgram
from tilefwk.ir.tile.verifier import MAX_GUARD_VALUES

_ERRORS: dict[int, type[Error]] = {2: BoundsError, 6: HazardError}  # By the codes of tilefwk/status.h.

T = TypeVar("T")


class PerProgram(Generic[T]):
    """One value for each live program, by identity: hashing a program would cost more than many runs of it."""

    def __init__(self, make: Callable[[TileProgram], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}
        self._lock = threading.Lock()

    def get(self, program: TileProgram) -> T:
        if id(program) not in self._values:
            with self._lock:
                if id(program) not in self._values:
                    self._values[id(program)] = self._make(program)
                    weakref.finalize(program, self._values.pop, id(program))
        return self._values[id(program)]


class _ErrorRecord(ctypes.Structure):
    """The `tw_error` of tilefwk/status.h."""

    _fields_ = (
        ("guard", ctypes.c_int64),
        ("values", ctypes.c_int64 * MAX_GUARD_VALUES),
        ("message", ctypes.c_char * 1024),
    )


class Library:
    def __init__(self, program: TileProgram, path: Path) -> None:
        self._interface = interface = interface_of(program)
        locations = {statement.location for kernel in program.kernels for statement in kernel.statements()}
        self._locations = {place(location): location for location in locations if location}
        try:
            library = ctypes.CDLL(str(path))
            self._workspace_size = library[f"{interface.prefix}_workspace_size"]
            self._run = library[f"{interface.prefix}_run"]
        except (OSError, AttributeError) as error:
            raise BackendError(f"the built program does not load: {error}") from error
        self._workspace_size.restype = ctypes.c_int64
        kinds = {Buffer: ctypes.c_void_p, FloatArg: ctypes.c_float}
        members = [
            (field.member, ctypes.c_double if field.bits else kinds.get(type(field.value), ctypes.c_int64))
            for field in interface.fields
        ]
        members += [("workspace", ctypes.c_void_p), ("workspace_size", ctypes.c_int64)]
        self._arguments = type("Arguments", (ctypes.Structure,), {"_fields_": members})

    def _pack(self, values: Mapping[str, int | float], workspace: int = 0, size: int = 0) -> ctypes.Structure:
        members = (values.get(field.value.name, 0) for field in self._interface.fields)
        packed: ctypes.Structure = self._arguments(*members, workspace, size)
        return packed

    def workspace_size(self, scalars: Mapping[str, int | float]) -> int:
        """With a size out of range this is 0, and `run` raises."""
        return max(0, int(self._workspace_size(ctypes.byref(self._pack(scalars)))))

    def run(self, values: Mapping[str, int | float], workspace: int, size: int, stream: int | None = None) -> None:
        """`values` has each buffer's address and each scalar's value."""
        failure = _ErrorRecord()
        arguments = self._pack(values, workspace, size)
        if code := self._run(ctypes.byref(arguments), ctypes.c_void_p(stream), ctypes.byref(failure)):
            raise self._error(code, failure)

    def _error(self, code: int, failure: _ErrorRecord) -> Error:
        if failure.guard >= 0:
            guard = self._interface.guards[int(failure.guard)]
            return guard.error(failure.values[: len(guard.values)])
        error, message = _ERRORS.get(code, BackendError), failure.message.decode(errors="replace")
        for prefix, location in self._locations.items():  # The emulator starts its message with the author's line.
            if message.startswith(f"{prefix}: "):
                return error(message.removeprefix(f"{prefix}: "), location)
        return error(message)
