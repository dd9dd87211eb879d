"""Which kind of program each seed of a run is."""

from functools import partial

from tests.fuzz import (
    aliasing,
    chains,
    convolutions,
    edges,
    indexing,
    mixed,
    narrow,
    ordering,
    python,
    reductions,
    stencils,
    tensors,
)

FAMILIES = {
    "op graphs": partial(tensors.generate, control_flow=False),
    "loops and branches": partial(tensors.generate, control_flow=True),
    "python": python.generate,
    "narrow floats": narrow.generate,
    "aliasing": aliasing.generate,
    "edges": edges.generate,
    "mixed": mixed.generate,
    "chains": chains.generate,
    "reductions": reductions.generate,
    "ordering": ordering.generate,
    "stencils": stencils.generate,
    "indexing": indexing.generate,
    "convolutions": convolutions.generate,
    "bands": convolutions.in_bands,
}
# How many seeds of each cycle a family has, where that is more than one.
_SHARES = {"op graphs": 2, "loops and branches": 2, "python": 7, "aliasing": 3, "edges": 4}
_CYCLE = [name for name in FAMILIES for _ in range(_SHARES.get(name, 1))]


def family_of(seed):
    return _CYCLE[seed % len(_CYCLE)]
