"""Searching the planner's candidates on the timing model.

The planner goes by closed-form costs. The search times the others too, for one piece of work at a time, and keeps what
is fastest.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from importlib import metadata
from itertools import starmap
from pathlib import Path
from typing import Any, TypeAlias

from tqdm import tqdm

from tilefwk import sim
from tilefwk.backends.build_cache import cached, key_of
from tilefwk.dtypes import Array
from tilefwk.frozen import frozen
from tilefwk.ir import tile
from tilefwk.ir.graph import Choice, Graph
from tilefwk.ir.packing import pack
from tilefwk.ir.text import print_graph
from tilefwk.passes import candidates, lower
from tilefwk.runtime.binding import dense
from tilefwk.runtime.program import Program
from tilefwk.target import Target

Choices: TypeAlias = dict[str, str]  # A candidate for each of some pieces of work. The planner chooses for the rest.


def autotune(
    program: Program, args: Sequence[Any], kwargs: Mapping[str, Any], executor: Executor | None = None
) -> Program:
    """`program` with the plans that are fastest, as modelled, for this call. The author's own tiles are kept."""
    default_time = program.profile(*args, **kwargs).time_us
    problem = _Problem.of(program, args, kwargs)

    def search(output: Path) -> None:
        output.write_text(json.dumps(_search(problem, default_time, executor)))

    choices = json.loads(cached("autotune", problem.key(), ".json", search).read_text())
    # A result that another build of the compiler left in the cache may no longer be a gain.
    return program.with_graph(problem.tuned(choices)) if choices and problem.time(choices) < default_time else program


@frozen
class _Problem:
    """All that a worker needs to time a choice. It is pickled."""

    graph: Graph
    target: Target
    scalars: dict[str, Any]
    arrays: dict[str, Array] | None  # Only if control flow reads data.

    @classmethod
    def of(cls, program: Program, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Problem:
        tiles, bound = program.tiles, program.binder.bind(program.flatten(args, kwargs), needs_data=False)
        reads_data = any(isinstance(statement, tile.Read) for statement in tiles.statements())
        arrays = {name: dense(pack(array)) for name, array in bound.arrays.items()} if reads_data else None
        return cls(program.graph, tiles.target, bound.scalars, arrays)

    def key(self) -> str:
        digests = {name: hashlib.sha256(array.tobytes()).hexdigest() for name, array in (self.arrays or {}).items()}
        text = print_graph(self.graph, data=self.arrays is not None, base_names=True)
        return key_of(metadata.version("tilefwk"), text, self.target, sorted(self.scalars.items()), digests, "plans")

    def tuned(self, choices: Choices) -> Graph:
        return replace(self.graph, choices=tuple(starmap(Choice, choices.items())))

    def time(self, choices: Choices) -> float:
        """In microseconds."""
        return sim.profile(lower(self.tuned(choices), self.target), self.scalars, self.arrays).time_us


def _search(problem: _Problem, default_time: float, executor: Executor | None) -> Choices:
    found = candidates(problem.graph, problem.target)
    best = {choice.work: choice.plan for choice in problem.graph.choices}
    best_time, total = default_time, sum(map(len, found.values()))
    with tqdm(total=total, desc=f"tuning {problem.graph.signature.name}", unit="plan", disable=not total) as progress:
        for work, names in found.items():
            trials = [best | {work: name} for name in names]
            for choices, time in zip(trials, _times(problem, trials, executor), strict=True):
                if time < best_time:
                    best, best_time = choices, time
                progress.set_postfix_str(f"{default_time:.1f} -> {best_time:.1f} us modelled", refresh=False)
                progress.update()
    return best


def _times(problem: _Problem, trials: Sequence[Choices], executor: Executor | None) -> Iterator[float]:
    if executor is None:
        yield from map(problem.time, trials)
        return
    # Only `submit` is used, so that a Dask client will do as it is.
    futures = [executor.submit(problem.time, choices) for choices in trials]
    try:
        yield from (future.result() for future in futures)
    finally:
        for future in futures:
            future.cancel()
