"""Which back ends work on this machine, and how to get the others. Nothing is downloaded or built to find out."""

from __future__ import annotations

from collections.abc import Callable

from tilefwk.backends import npu, toolchain
from tilefwk.backends.build_cache import cache_root
from tilefwk.errors import BackendError


def report() -> str:
    probes: dict[str, Callable[[], str]] = {
        "eager": lambda: "needs only NumPy",
        "sim": lambda: "needs only NumPy",
        "pto-cpu": _emulator,
        "npu": _device,
    }
    lines = []
    for backend, probe in probes.items():
        try:
            lines.append(f"{backend:8} ready    {probe()}")
        except BackendError as error:
            lines.append(f"{backend:8} missing  {error}")
    return "\n".join([*lines, f"Builds are cached in {cache_root()}; set TILEFWK_CACHE_DIR to move them."])


def _headers() -> str:
    if folder := toolchain.find_headers():
        return f"PTO-ISA headers in {folder}"
    return "the first use downloads the PTO-ISA headers, or set PTO_ISA_ROOT"


def _emulator() -> str:
    zig = toolchain.find_zig()
    return f"zig {toolchain.version_of(zig, 'version')}; {_headers()}"


def _device() -> str:
    cann = toolchain.find_cann()
    toolchain.version_of(cann.bisheng, "--version")  # It raises if the compiler does not run.
    acl = npu.runtime_of(cann)
    device = acl.device()
    if (target := npu.attached_target()) is None:
        raise BackendError(f"device {device} is {acl.chip() or 'unknown'}, and tilefwk has no target for it")
    return f"device {device} is an {acl.chip()}, so the target is {target}; CANN in {cann.root}; {_headers()}"
