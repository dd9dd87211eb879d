"""Running one function every way, against NumPy."""

import copy

import numpy as np
import pytest

import tilefwk as tw
from tilefwk.ir.graph import walk
from tilefwk.ir.graph.verifier import verify_graph

F32, I32 = tw.float32, tw.int32
Vector = tw.Tensor[F32, "N"]
Matrix = tw.Tensor[F32, "M", "N"]

# "graph" interprets the traced graph, which tells a fault of tracing from one of lowering.
every_way = pytest.mark.parametrize("way", ["eager", "graph", "sim"])
compiled_ways = pytest.mark.parametrize("way", ["graph", "sim"])


def runner(function, way):
    kernel = tw.jit(function, backend="sim" if way == "sim" else "eager")

    def interpreted(*args, **kwargs):
        program = kernel.compile(*args, **kwargs)
        verify_graph(program.graph)
        return program(*args, **kwargs)

    return interpreted if way == "graph" else kernel


def numbers(*shape, dtype=np.float32):
    """Small whole numbers, on which arithmetic is exact."""
    return np.random.default_rng(sum(shape)).integers(-8, 9, shape).astype(dtype)


def assert_same(actual, expected):
    if isinstance(expected, tuple | list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif expected is None:
        assert actual is None
    else:
        assert np.shape(actual) == np.asarray(expected).shape
        np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=1e-5, atol=1e-6)


def check(function, way, *calls):
    """Each call returns, and leaves in its arguments, what the plain function does on NumPy arrays."""
    run = runner(function, way)
    for args in calls:
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        assert_same(run(*ours), function(*theirs))
        assert_same(ours, theirs)


def graph_of(function, *specs):
    graph = tw.jit(function, backend="eager").compile(*specs).graph
    verify_graph(graph)
    return graph


def nodes_of(graph, kind):
    """The nodes of a kind, or those that apply an op of that kind."""
    return [node for node in walk(graph.body) if isinstance(node, kind) or isinstance(getattr(node, "op", None), kind)]


def refused(function, error, match, line, *specs):
    """Compiling raises `error` at the line that contains `line`."""
    with pytest.raises(error, match=match) as caught:
        tw.jit(function, backend="eager").compile(*specs)
    assert line in caught.value.location.text
