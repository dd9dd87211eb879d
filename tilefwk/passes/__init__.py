"""From a graph to a tile program. Each pass is a plain function, and `_PIPELINE` is their order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tilefwk.errors import UnsupportedError
from tilefwk.ir.graph import Graph
from tilefwk.ir.tile import Kernel, TileProgram
from tilefwk.passes.allocate import allocate_slots, allocate_workspace
from tilefwk.passes.distribute import distribute
from tilefwk.passes.expand import expand
from tilefwk.passes.fuse import fuse
from tilefwk.passes.listing import list_schedule
from tilefwk.passes.pipeline import pipeline
from tilefwk.passes.rewriting import rewrite
from tilefwk.passes.select import select
from tilefwk.passes.simplify import simplify
from tilefwk.passes.stages import Schedule, VectorStage
from tilefwk.passes.synchronise import synchronise
from tilefwk.passes.tile import Tiles, tile
from tilefwk.target import Target


def _each_kernel(program: TileProgram, change: Callable[[Kernel], Kernel]) -> TileProgram:
    return replace(program, kernels=tuple(map(change, program.kernels)))


def _expand(graph: Graph) -> Graph:
    expanded = expand(graph)
    return graph if expanded is graph else simplify(expanded)


def _pipeline(tiles: Tiles, target: Target) -> TileProgram:
    return _each_kernel(tiles.program, lambda kernel: pipeline(kernel, target, tiles.copies[kernel.name]))


def _allocate(program: TileProgram, target: Target) -> TileProgram:
    return allocate_workspace(_each_kernel(program, lambda kernel: allocate_slots(kernel, target)))


_PIPELINE: dict[str, Callable[[Any, Target], Any]] = {
    "simplify": lambda graph, _: simplify(graph),
    "expand": lambda graph, _: _expand(graph),
    "fuse": fuse,
    "distribute": lambda schedule, _: distribute(schedule),
    "select": lambda schedule, _: replace(schedule, tasks=rewrite(schedule.tasks, VectorStage, select)),
    "tile": lambda schedule, _: tile(schedule),
    "pipeline": _pipeline,
    "allocate": _allocate,
    "synchronise": lambda program, _: _each_kernel(program, synchronise),
}
PASSES = tuple(_PIPELINE)


def run_passes(graph: Graph, target: Target) -> Iterator[tuple[str, Graph | Schedule | Tiles | TileProgram]]:
    """The program after each pass."""
    program: Any = graph
    for name, run in _PIPELINE.items():
        yield name, (program := run(program, target))


def lower(graph: Graph, target: Target) -> TileProgram:
    *_, (_, program) = run_passes(graph, target)
    assert isinstance(program, TileProgram)
    return program


def text_after(graph: Graph, target: Target, name: str) -> str:
    """The program after one pass. A schedule's text is for reading only."""
    if name not in PASSES:
        raise UnsupportedError(f"there is no pass {name!r}; the passes are {', '.join(PASSES)}")
    program = next(program for done, program in run_passes(graph, target) if done == name)
    return list_schedule(program) if isinstance(program, Schedule) else str(program)
