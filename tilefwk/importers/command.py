"""What `tilefwk import` does."""

from __future__ import annotations

import importlib
import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.export import ExportedProgram
from tqdm import tqdm

import tilefwk as tw
from tilefwk.importers.exported import from_exported
from tilefwk.ir.common import Buffer
from tilefwk.ir.tile import Launch, TileProgram
from tilefwk.passes import PASSES, run_passes
from tilefwk.runtime.program import Options
from tilefwk.symbolic import Symbol, bounds
from tilefwk.target import get_target

_BAR = "{desc:<12}{bar:30} {n}/{total} [{elapsed}]"


def import_file(path: Path, folder: Path | None, target: str, weight_dtype: str | None, modules: Sequence[str]) -> str:
    """Compile a saved model, write its export folder if there is one to write, and describe the program."""
    names = ["load", "translate", *PASSES, *(["write"] if folder else [])]
    with tqdm(total=len(names), desc=names[0], bar_format=_BAR, leave=False, disable=None) as bar:

        def advance() -> None:
            bar.update()
            bar.set_description_str(names[min(int(bar.n), len(names) - 1)])

        exported = _load(path, modules)
        advance()
        graph = from_exported(exported, Options(target), weight_dtype).graph
        advance()
        for _, tiles in run_passes(graph, get_target(target)):  # noqa: B007 (the last is the tile program)
            advance()
        assert isinstance(tiles, TileProgram)
        if folder:
            tw.Program(tiles, Options(target)).export(folder)
    return _describe(tiles)


def _load(path: Path, modules: Sequence[str]) -> ExportedProgram:
    for name in modules:
        importlib.import_module(name)
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise tw.ParseError(f"{path} is not a saved ExportedProgram; write one with torch.export.save")
    try:
        return torch.export.load(path)
    except Exception as error:  # torch has no error type of its own for a file that it cannot read.
        raise tw.ParseError(
            f"torch cannot load {path}: {error}\nif the model has classes or ops of its own, name the module that "
            "registers them, as in --with transformers.modeling_outputs"
        ) from error


def _describe(tiles: TileProgram) -> str:
    signature = tiles.signature

    def typed(buffer: Buffer) -> str:
        return f"{buffer.name}: {buffer.type.dtype}{list(buffer.type.shape)}"

    lines = [f"input   {typed(buffer)}" for buffer in signature.arguments]
    lines += [f"output  {typed(buffer)}" for buffer in signature.results]
    symbols = [scalar for scalar in signature.scalars if isinstance(scalar, Symbol)]
    lines += [f"size    {symbol}: from {bounds(symbol)[0]} to {bounds(symbol)[1]}" for symbol in symbols]
    if not symbols:
        lines.append("export froze every axis; pass it dynamic_shapes to compile for more than one shape")
    launches = sum(isinstance(statement, Launch) for statement in tiles.host)
    size = sum(constant.elements.nbytes for constant in signature.constants) / 2**20
    return "\n".join([*lines, f"{launches} launches of {len(tiles.kernels)} kernels, {size:,.1f} MiB of weights"])
