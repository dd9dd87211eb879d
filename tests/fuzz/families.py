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
_SHARES = dict(zip(FAMILIES, (2, 2, 7, 1, 3, 4, 1, 1, 1, 1, 1, 1, 1, 1), strict=True))
_CYCLE = [name for name, share in _SHARES.items() for _ in range(share)]


def family_of(seed):
    return _CYCLE[seed % len(_CYCLE)]
