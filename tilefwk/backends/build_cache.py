"""Built files, kept by a key. Safe against concurrent processes, a kill in mid-write and a corrupt entry."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tilefwk.errors import BackendError

_PARTIAL = "partial-"


def cache_root() -> Path:
    if chosen := os.environ.get("TILEFWK_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "tilefwk"


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def building(entry: Path) -> Iterator[Path]:
    """Lock an entry against other builders, and give a scratch folder in it. A kill releases the lock."""
    try:
        entry.mkdir(parents=True, exist_ok=True)
        with (entry / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for abandoned in entry.glob(f"{_PARTIAL}*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            with tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=entry, ignore_cleanup_errors=True) as scratch:
                yield Path(scratch)
    except OSError as error:
        raise BackendError(f"cannot build in {entry}: {error}; set TILEFWK_CACHE_DIR to a writable folder") from error


def cached(kind: str, key: str, suffix: str, build: Callable[[Path], None]) -> Path:
    """The file for `key`. If there is none, `build` writes it to the path it is given, in a folder of its own.

    A file is named by the digest of its bytes and arrives by a rename, so a reader needs no lock to trust it.
    """
    entry = cache_root() / kind / key
    if found := _sound_file(entry, suffix):
        return found
    with building(entry) as scratch:
        if found := _sound_file(entry, suffix):
            return found
        for corrupt in entry.glob(f"*{suffix}"):
            corrupt.unlink()
        build(output := scratch / f"output{suffix}")
        if not output.is_file():
            raise BackendError(f"the compiler reported success but did not write {output.name}")
        return output.replace(entry / f"{file_digest(output)}{suffix}")


def _sound_file(entry: Path, suffix: str) -> Path | None:
    try:
        return next((path for path in entry.glob(f"*{suffix}") if file_digest(path) == path.stem), None)
    except OSError:  # Another process is replacing it.
        return None
