"""CANN's runtime library, through ctypes. Every return code is checked."""

from __future__ import annotations

import ctypes
import re
import threading
import weakref
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int, c_int32, c_size_t, c_void_p
from typing import Any, Self

from tilefwk.backends.toolchain import Cann
from tilefwk.dtypes import Array
from tilefwk.errors import BackendError
from tilefwk.target import Target

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "aclInit": (c_char_p,),
    "aclFinalize": (),
    "aclrtGetDevice": (POINTER(c_int32),),
    "aclrtSetDevice": (c_int32,),
    "aclrtResetDevice": (c_int32,),
    "aclrtCreateStream": (POINTER(c_void_p),),
    "aclrtSynchronizeStream": (c_void_p,),
    "aclrtDestroyStream": (c_void_p,),
    "aclrtMalloc": (POINTER(c_void_p), c_size_t, c_int),
    "aclrtFree": (c_void_p,),
    "aclrtMemcpy": (c_void_p, c_size_t, c_void_p, c_size_t, c_int),
    "aclGetRecentErrMsg": (),
    "aclrtGetSocName": (),
}
_RETURN_TEXT = ("aclGetRecentErrMsg", "aclrtGetSocName")
_HUGE_PAGES_FIRST = 0
_HOST_TO_DEVICE, _DEVICE_TO_HOST = 1, 2
_ALREADY_INITIALISED = 100002


class Acl:
    """The runtime. What it takes for the whole process, it gives back when the process ends."""

    def __init__(self, cann: Cann) -> None:
        try:
            # By their full paths, so that a built program finds both loaded whatever LD_LIBRARY_PATH says.
            ctypes.CDLL(str(cann.libraries / "libruntime.so"))
            library = ctypes.CDLL(str(cann.libraries / "libascendcl.so"))
            self._functions = {name: library[name] for name in _SIGNATURES}
        except (OSError, AttributeError) as error:
            message = f"CANN's runtime does not load: {error}. Install the NPU driver and source CANN's set_env.sh"
            raise BackendError(message) from error
        for name, function in self._functions.items():
            function.argtypes, function.restype = _SIGNATURES[name], c_char_p if name in _RETURN_TEXT else c_int
        self._lock = threading.Lock()
        self._initialised = self._has_default_device = False
        self._held = Resources(self)
        weakref.finalize(self, self._held.release)

    def call(self, name: str, *arguments: Any, allowed: int = 0) -> int:
        code: int = self._functions[name](*arguments)
        if code not in (0, allowed):
            detail = self._text("aclGetRecentErrMsg")
            raise BackendError(f"{name} failed with code {code}{f': {detail}' if detail else ''}")
        return code

    def _text(self, name: str) -> str:
        text: bytes = self._functions[name]() or b""
        return text.decode(errors="replace").strip()

    def device(self) -> int:
        """This thread's device. If it has none, it is given the first that is visible."""
        with self._lock:
            if not self._initialised:
                if self.call("aclInit", None, allowed=_ALREADY_INITIALISED) == 0:
                    self._held.defer("aclFinalize")
                self._initialised = True
            current = c_int32()
            if self._functions["aclrtGetDevice"](byref(current)) != 0:  # The code says only that none is set.
                current.value = 0
                self.call("aclrtSetDevice", current)
                if not self._has_default_device:
                    self._held.defer("aclrtResetDevice", current)
                    self._has_default_device = True
        return current.value

    def chip(self) -> str:
        return self._text("aclrtGetSocName")

    def check_chip(self, target: Target) -> None:
        """Any chip of the target's generation will do, since a launch asks the device how many cores it has."""
        if not re.match(target.arch.device_names, chip := self.chip()):
            raise BackendError(
                f"the device is {chip or 'unknown'}, but the program is compiled for {target.name}, of another "
                "generation; `tilefwk doctor` says whether there is a target for it"
            )

    def download(self, array: Array, address: int) -> None:
        if array.nbytes:
            self.call("aclrtMemcpy", array.ctypes.data, array.nbytes, address, array.nbytes, _DEVICE_TO_HOST)


class Resources:
    """Device resources, released in reverse order. A release that fails stops no other and hides no error."""

    def __init__(self, acl: Acl) -> None:
        self._acl = acl
        self._releases: list[Callable[[], object]] = []

    def defer(self, name: str, *arguments: Any) -> None:
        self._releases.append(lambda: self._acl.call(name, *arguments))

    def allocate(self, size: int) -> int:
        if size == 0:  # The runtime refuses it.
            return 0
        address = c_void_p()
        self._acl.call("aclrtMalloc", byref(address), size, _HUGE_PAGES_FIRST)
        self.defer("aclrtFree", address)
        return address.value or 0

    def upload(self, array: Array) -> int:
        if address := self.allocate(array.nbytes):
            self._acl.call("aclrtMemcpy", address, array.nbytes, array.ctypes.data, array.nbytes, _HOST_TO_DEVICE)
        return address

    def stream(self) -> int:
        """A stream that is drained before anything taken earlier is released."""
        stream = c_void_p()
        self._acl.call("aclrtCreateStream", byref(stream))
        self.defer("aclrtDestroyStream", stream)
        self.defer("aclrtSynchronizeStream", stream)
        return stream.value or 0

    def hand_over(self) -> Resources:
        """Another holder of everything taken so far."""
        heir = Resources(self._acl)
        heir._releases, self._releases = self._releases, []
        return heir

    def release(self, quietly: bool = False) -> None:
        errors = []
        while self._releases:
            try:
                self._releases.pop()()
            except BackendError as error:
                errors.append(error)
        if errors and not quietly:
            raise errors[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.release(quietly=error is not None)
