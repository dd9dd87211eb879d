"""An export's manifest, and the rule that it enforces: only a file that an export wrote, unchanged, is replaced."""

from __future__ import annotations

import hashlib
import json
import os
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TypeAlias

from tilefwk.backends.build_cache import file_digest
from tilefwk.errors import BackendError, ParseError
from tilefwk.frozen import frozen

MANIFEST = "manifest.json"
FORMAT = "tilefwk-export"
VERSION = 1

Content: TypeAlias = Sequence[bytes | memoryview]

_INSIDE = re.compile(r"(\w[\w.]*/)*\w[\w.]*", re.ASCII)  # A relative path with no way up.


@frozen
class Manifest:
    name: str
    target: str
    weights: dict[str, str]  # The constant that each key of the weights file holds.
    files: dict[str, str]  # The SHA-256 of every file but the manifest.


def digest_of(content: Content) -> str:
    digest = hashlib.sha256()
    for piece in content:
        digest.update(piece)
    return digest.hexdigest()


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise ParseError(f"{folder} is not an export: cannot read {MANIFEST} ({error.strerror})") from None
    except (ValueError, RecursionError) as error:
        raise damaged(path, str(error)) from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise ParseError(f"{path} is not the manifest of a tilefwk export")
    if type(version := fields.get("version")) is int and version > VERSION:
        raise ParseError(
            f"{folder} is an export of version {version}, newer than {VERSION}; upgrade tilefwk to open it"
        )
    match fields:
        case {"version": 1, "name": str(name), "target": str(target), "weights": dict(weights), "files": dict(files)}:
            are_texts = all(isinstance(entry, str) for entry in (*weights.values(), *files.values()))
            if are_texts and all(map(_INSIDE.fullmatch, files)):
                return Manifest(name, target, weights, files)
    raise damaged(path, "a field is missing or malformed")


def damaged(path: Path, reason: str) -> ParseError:
    return ParseError(f"{path} is damaged: {reason}; copy the export again, or export the program anew")


def read_checked(folder: Path, manifest: Manifest, name: str) -> bytes:
    try:
        content = (folder / name).read_bytes()
    except OSError as error:
        raise damaged(folder / name, f"it cannot be read ({error.strerror})") from None
    if (written := _as_written(content, manifest.files.get(name))) is None:
        raise damaged(folder / name, "its SHA-256 is not the one in the manifest")
    return written


def _as_written(content: bytes, digest: str | None) -> bytes | None:
    """None if the file has changed, other than by a checkout that gave its lines CRLF ends."""
    if digest_of([content]) == digest:
        return content
    content = content.replace(b"\r\n", b"\n")
    return content if digest_of([content]) == digest else None


def write_folder(folder: Path, manifest: Manifest, contents: Mapping[str, Content]) -> None:
    """Write the files, then the manifest, and remove what is left of an earlier export. Refuses before it writes."""
    text = json.dumps({"format": FORMAT, "version": VERSION, **asdict(manifest)}, indent=2) + "\n"
    try:
        ours = _written_earlier(folder)
        for name in (*contents, MANIFEST):
            path = folder / name
            in_the_way = os.path.lexists(path) and name not in ours and not _is_intact(path, manifest.files.get(name))
            if in_the_way or not _is_within(folder, name):
                raise BackendError(
                    f"{path} is in the way: no export wrote it, or it has been changed since. Move it, or export to "
                    "another folder; nothing was written"
                )
        for name, content in {**contents, MANIFEST: [text.encode()]}.items():
            _replace(folder / name, content)
        for name in ours - {*contents, MANIFEST}:
            (folder / name).unlink()
    except OSError as error:
        raise BackendError(f"cannot export to {folder}: {error}") from error


def _written_earlier(folder: Path) -> set[str]:
    try:
        files = read_manifest(folder).files
    except ParseError:
        return set()
    inside = (name for name in files if _is_within(folder, name))
    return {MANIFEST} | {name for name in inside if _is_intact(folder / name, files[name])}


def _is_intact(path: Path, digest: str | None) -> bool:
    # Weights may be gigabytes, so a file is held in memory only if it differs.
    return path.is_file() and (file_digest(path) == digest or _as_written(path.read_bytes(), digest) is not None)


def _is_within(folder: Path, name: str) -> bool:
    """No link leads the path elsewhere, and no file stands where it needs a folder."""
    parents = [folder / parent for parent in Path(name).parents]
    return (folder / name).resolve() == folder.resolve() / name and not any(parent.is_file() for parent in parents)


def _replace(path: Path, content: Content) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.writelines(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
