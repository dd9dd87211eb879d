"""The export folder: a program that builds without Python, and that any back end can open again.

It is a stored format. docs/guides/deployment.md describes it, and old versions must always open.
"""

from __future__ import annotations

import os
from pathlib import Path

from tilefwk.codegen import interface_of
from tilefwk.codegen.project import SelfTest, project_files
from tilefwk.ir.text import parse_text, print_tiles
from tilefwk.ir.tile import TileProgram
from tilefwk.runtime.export import safetensors
from tilefwk.runtime.export.example import Example, answer, invent
from tilefwk.runtime.export.folder import (
    Content,
    Manifest,
    damaged,
    digest_of,
    read_checked,
    read_manifest,
    write_folder,
)

__all__ = ["Example", "export", "load_tiles"]

_PROGRAM = "program.tiles"
_WEIGHTS = "weights.safetensors"
_SELFTEST = "selftest.safetensors"


def export(program: TileProgram, folder: str | os.PathLike[str], example: Example | None = None) -> None:
    """Write the folder. The self-test repeats `example`, or a call on made-up inputs."""
    members = {field.value.name: field.member for field in interface_of(program).fields}
    constants = {constant.buffer.name: constant.elements for constant in program.signature.constants}
    weights, weight_places = safetensors.encode({members[name]: data for name, data in constants.items()})

    call = invent(program) if example is None else answer(program, example)
    stages = {"before": call.before, "after": call.after}
    tensors, places = safetensors.encode(
        {f"{stage}.{members[name]}": array for stage, arrays in stages.items() for name, array in arrays.items()}
    )
    before, after = ({name: places[f"{stage}.{members[name]}"] for name in arrays} for stage, arrays in stages.items())

    stored_weights = {name: weight_places[members[name]] for name in constants}
    texts = project_files(program, stored_weights, SelfTest(call.scalars, before, after))
    texts[_PROGRAM] = print_tiles(program, data=False, base_names=True)
    contents: dict[str, Content] = {name: [text.encode()] for name, text in texts.items()}
    contents |= {_WEIGHTS: weights, _SELFTEST: tensors}
    digests = {name: digest_of(contents[name]) for name in sorted(contents)}
    weight_names = {members[name]: name for name in constants}
    write_folder(Path(folder), Manifest(program.signature.name, program.target.name, weight_names, digests), contents)


def load_tiles(folder: str | os.PathLike[str]) -> TileProgram:
    """The tile program of an export. It reads only data: the folder's C++ is neither built nor run."""
    root = Path(folder)
    manifest = read_manifest(root)
    text, weights = (read_checked(root, manifest, name) for name in (_PROGRAM, _WEIGHTS))
    try:
        tensors = safetensors.decode(weights)
    except (ValueError, RecursionError) as error:
        raise damaged(root / _WEIGHTS, str(error)) from None
    if tensors.keys() != manifest.weights.keys():
        raise damaged(root / _WEIGHTS, "its tensors are not those in the manifest")
    constants = {name: tensors[key] for key, name in manifest.weights.items()}
    program = parse_text(text.decode(errors="replace"), filename=str(root / _PROGRAM), constants=constants)
    if not isinstance(program, TileProgram):
        raise damaged(root / _PROGRAM, "it holds a graph, not a tile program")
    return program
