"""Searching tile sizes on the timing model.

The search takes one knob at a time and keeps its best setting: the cube tile of each shape of matmul, then the vector
tile, then the number of buffers. Vector ops share one tile, because stages that ask for different ones cannot fuse.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, TypeAlias

from tqdm import tqdm

from tilefwk import sim
from tilefwk.backends.build_cache import cached, key_of
from tilefwk.dtypes import Array
from tilefwk.errors import CapacityError
from tilefwk.frozen import frozen
from tilefwk.ir import tile
from tilefwk.ir.common import TensorType
from tilefwk.ir.graph import Apply, Graph, Node, Region, map_regions, walk
from tilefwk.ir.graph.ops import Matmul
from tilefwk.ir.text import print_graph
from tilefwk.passes import lower
from tilefwk.passes.plan.cube import most_area, most_depth
from tilefwk.runtime.binding import dense
from tilefwk.runtime.program import Program
from tilefwk.symbolic import Expr, Facts, Symbol, align_up, evaluate
from tilefwk.target import FRACTAL_ROWS, Target

_CUBE_SIDES = (32, 64, 128, 256, 512)
_VECTOR_ELEMENTS = (1024, 2048, 4096, 8192, 16384)
_VECTOR_WIDTHS = (256, 1024, 4096, 16384)
_BUFFERS = (1, 2, 3)

Choice: TypeAlias = tuple[int | None, ...]  # For each knob, which of its settings; None leaves it to the compiler.


@frozen
class _Knob:
    field: str  # Of Tiling.
    settings: Sequence[Any]
    operands: tuple[TensorType, ...] | None = None  # It is for the matmuls of these types, or else for every op.


def autotune(
    program: Program, args: Sequence[Any], kwargs: Mapping[str, Any], executor: Executor | None = None
) -> Program:
    """`program` with the tiles that are fastest, as modelled, for this call. The author's own tiles are kept."""
    default_time = program.profile(*args, **kwargs).time_us
    problem = _Problem.of(program, args, kwargs)

    def search(output: Path) -> None:
        output.write_text(json.dumps(_search(problem, default_time, executor)))

    choice = tuple(json.loads(cached("autotune", problem.key(), ".json", search).read_text()))
    # A result that another build of the compiler left in the cache may no longer be a gain.
    return program.with_graph(problem.tuned(choice)) if problem.time(choice) < default_time else program


@frozen
class _Problem:
    """All that a worker needs to time a choice. It is pickled."""

    graph: Graph
    target: Target
    scalars: dict[str, Any]
    arrays: dict[str, Array] | None  # Only if control flow reads data.
    knobs: tuple[_Knob, ...]

    @classmethod
    def of(cls, program: Program, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Problem:
        tiles, bound = program.tiles, program.binder.bind(program.flatten(args, kwargs), needs_data=False)
        bodies = [tiles.host, *(body for kernel in tiles.kernels for body in kernel.parts.values())]
        reads_data = any(isinstance(statement, tile.Read) for body in bodies for statement in tile.walk(body))
        arrays = {name: dense(array) for name, array in bound.arrays.items()} if reads_data else None
        knobs = tuple(_knobs(program.graph, tiles.target, bound.scalars))
        return cls(program.graph, tiles.target, bound.scalars, arrays, knobs)

    def key(self) -> str:
        digests = {name: hashlib.sha256(array.tobytes()).hexdigest() for name, array in (self.arrays or {}).items()}
        text = print_graph(self.graph, data=self.arrays is not None, base_names=True)
        return key_of(metadata.version("tilefwk"), text, self.target, sorted(self.scalars.items()), digests, self.knobs)

    def tuned(self, choice: Choice) -> Graph:
        chosen = [
            (knob, knob.settings[pick]) for knob, pick in zip(self.knobs, choice, strict=True) if pick is not None
        ]

        def region(inner: Region) -> Region:
            return replace(inner, nodes=tuple(map(hinted, inner.nodes)))

        def hinted(node: Node) -> Node:
            if not isinstance(node, Apply):
                return map_regions(node, region)
            hints = {knob.field: setting for knob, setting in chosen if _sets(knob, node)}
            return replace(node, tiling=replace(node.tiling, **hints))

        return replace(self.graph, body=region(self.graph.body))

    def time(self, choice: Choice) -> float:
        """In microseconds; infinite if the tiles do not fit."""
        try:
            tiles = lower(self.tuned(choice), self.target)
        except CapacityError:
            return math.inf
        return sim.profile(tiles, self.scalars, self.arrays).time_us


def _operands(node: Apply) -> tuple[TensorType, ...]:
    return tuple(value.type for value in node.inputs[:2]) if isinstance(node.op, Matmul) else ()


def _sets(knob: _Knob, node: Apply) -> bool:
    return getattr(node.tiling, knob.field) is None and knob.operands in (None, _operands(node))


def _knobs(graph: Graph, target: Target, scalars: Mapping[str, Any]) -> Iterator[_Knob]:
    known = [scalar for scalar in graph.signature.scalars if isinstance(scalar, Symbol)]

    def most(size: Expr) -> float:
        """How large a size can be in this call. One that depends on a loop or on data may have no bound."""
        bound = Facts().upper_bound(size, known)
        return math.inf if bound is None else max(1, evaluate(bound, scalars))

    nodes = [node for node in walk(graph.body) if isinstance(node, Apply)]
    for a, b in dict.fromkeys(_operands(node) for node in nodes if _operands(node) and node.tiling.cube is None):
        rows = math.prod(map(most, a.shape[:-1]))  # A batch may be tiled as one taller matrix.
        yield _Knob("cube", _cube_tiles(rows, most(b.shape[-1]), most(a.shape[-1]), a.dtype.itemsize, target), (a, b))
    if shapes := [node.output.shape for node in nodes if not _operands(node) and node.tiling.vec is None]:
        widest = max(most(shape[-1]) if shape else 1 for shape in shapes)
        widths = sorted({_fitted(width, widest, 64) for width in _VECTOR_WIDTHS})
        tiles = [(elements // width, width) for width in widths for elements in _VECTOR_ELEMENTS if elements >= width]
        yield _Knob("vec", list(dict.fromkeys(tiles)))
    if any(node.tiling.buffers is None for node in nodes):
        yield _Knob("buffers", _BUFFERS)


def _fitted(size: int, extent: float, unit: int) -> int:
    return align_up(int(min(size, extent)), unit)


def _cube_tiles(rows: float, cols: float, depth: float, itemsize: int, target: Target) -> list[tuple[int, int, int]]:
    """Each output tile that L0C holds, as deep as half of L0A allows, and half as deep."""
    tiles = []
    for wanted_m, wanted_n in itertools.product(_CUBE_SIDES, repeat=2):
        m, n = _fitted(wanted_m, rows, FRACTAL_ROWS), _fitted(wanted_n, cols, FRACTAL_ROWS)
        # Small tiles only pay by giving more cores work, and they are the slowest to model.
        has_use = 4 * m * n >= min(rows * cols / target.cube_cores, most_area(target))
        if has_use and m * n <= most_area(target):
            deepest = most_depth(target, m, n, itemsize) // FRACTAL_ROWS * FRACTAL_ROWS
            tiles += [(m, n, _fitted(k, depth, FRACTAL_ROWS)) for k in (deepest, deepest // 2) if k]
    return list(dict.fromkeys(tiles))


def _search(problem: _Problem, default_time: float, executor: Executor | None) -> Choice:
    best: Choice = (None,) * len(problem.knobs)
    best_time, total = default_time, sum(len(knob.settings) for knob in problem.knobs)
    with tqdm(total=total, desc=f"tuning {problem.graph.signature.name}", unit="tiling", disable=not total) as progress:
        for position, knob in enumerate(problem.knobs):
            choices = [(*best[:position], pick, *best[position + 1 :]) for pick in range(len(knob.settings))]
            for choice, time in zip(choices, _times(problem, choices, executor), strict=True):
                if time < best_time:
                    best, best_time = choice, time
                progress.set_postfix_str(f"{default_time:.1f} -> {best_time:.1f} us modelled", refresh=False)
                progress.update()
    return best


def _times(problem: _Problem, choices: Sequence[Choice], executor: Executor | None) -> Iterator[float]:
    if executor is None:
        yield from map(problem.time, choices)
        return
    # Only `submit` is used, so that a Dask client will do as it is.
    futures = [executor.submit(problem.time, choice) for choice in choices]
    try:
        yield from (future.result() for future in futures)
    finally:
        for future in futures:
            future.cancel()
