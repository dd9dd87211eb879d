"""Indexing, views and writes through them, against NumPy."""

import itertools
import random

import numpy as np
import pytest

import tilefwk as tw
from tests.frontend.harness import (
    F32,
    I32,
    Matrix,
    Vector,
    check,
    compiled_ways,
    every_way,
    graph_of,
    nodes_of,
    numbers,
    refused,
    runner,
)
from tilefwk.ir.graph.ops import Update

Cube = tw.Tensor[F32, "A", "B", "C"]
ROWS, COLS = np.array([2, 0, -1], np.int32), np.array([[1], [3]], np.int64)
s = np.s_

KEYS = [
    *(s[1], s[-1, 2], s[1, 2, 3], s[..., 1], s[1, 2, 3, ...], s[None, 1:, None, -2], s[1:100], s[3:1], s[-100:-1]),
    *(s[::2, 1::3], s[::-1], s[:, 3:0:-2, ::-3], s[:, -1:-100:-1], s[:, 0:3:-1], s[()]),
    *(s[ROWS], s[:, ROWS], s[..., COLS], s[ROWS, COLS], s[ROWS, :, COLS], s[1, :, ROWS], s[:, 1, ROWS], s[[0, 2], 1:]),
    *(s[:, ROWS, None, 2], s[::-1, [1, 1]], s[:, 0, ..., ROWS]),
]


@every_way
@pytest.mark.parametrize("key", KEYS)
def test_reading_and_writing(key, way):
    def kernel(x: Cube, y: Cube):
        y[key] = x[key] * 2
        return x[key]

    check(kernel, way, (numbers(3, 4, 5), numbers(3, 4, 5) + 100))


@every_way
@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_run_time_bounds_of_any_sign(way, step):
    def kernel(x: Vector, start: int, stop: int):
        x[start:stop:step] += 1
        return x[start:stop:step], x[start : start + 2]

    edges = (-9, -5, -1, 0, 2, 5, 9)
    check(kernel, way, *[(numbers(size), *pair) for size in (0, 5) for pair in itertools.product(edges, edges)])


def random_view(rng, shape):
    """A function that takes a random view of an array of this shape."""
    steps, probe = [], np.zeros(shape)
    for _ in range(rng.randint(1, 4)):
        axes = rng.sample(range(probe.ndim), probe.ndim)
        key = tuple(
            rng.choice([s[:], s[1:], s[:-1], s[::2], s[::-1], s[1:3], *([rng.randrange(-size, size)] if size else [])])
            for size in probe.shape
        )
        steps.append(
            rng.choice(
                [
                    lambda x, key=key: x[(*key, ...)],
                    lambda x, key=key: x[(None, *key)],
                    lambda x, axes=axes: (np if isinstance(x, np.ndarray) else tw).permute_dims(x, axes),
                    lambda x: x.reshape(-1),
                    lambda x: x.reshape(*x.shape[::-1], 1),
                ]
            )
        )
        probe = steps[-1](probe)

    def view(x):
        for step in steps:
            x = step(x)
        return x

    return view


@pytest.mark.parametrize(("way", "count"), [("eager", 200), ("graph", 200), ("sim", 15)])
def test_writes_through_random_views(way, count):
    for seed in range(count):
        view = random_view(random.Random(seed), (3, 4, 2))

        def kernel(x, view=view):
            seen, written = view(x), view(x)
            written[...] = written * 2 + 1
            x[0] += 1
            return seen

        check(kernel, way, (numbers(3, 4, 2),))


@every_way
def test_one_element_is_a_copy_and_a_row_is_a_view(way):
    def kernel(x: Vector, y: Matrix):
        x[0], x[1] = x[1], x[0]
        y[0], y[1] = y[1], y[0]
        x[1:] = x[:-1]

    check(kernel, way, (np.arange(4, dtype=np.float32), numbers(3, 4)))


@every_way
def test_assignment_broadcasts_and_casts(way):
    def kernel(x: tw.Tensor[I32, "M", "N"], row: Vector):
        x[1:] = row[None, None] * 1.5
        x[0] = True
        x[x < -3] = 9

    check(kernel, way, (numbers(3, 4, dtype=np.int32), numbers(4)))


def test_nested_views_are_one_update_of_the_root():
    def kernel(out: Cube, b: int, start: tw.symbol("start")):
        out[b].T[start : start + 16][:, 1:] = 0

    (update,) = nodes_of(graph_of(kernel), Update)
    assert update.inputs[0].name == "out"
    assert [str(start) for start in update.op.starts[1:]] == ["1", "start"]


def test_a_reshape_that_may_or_may_not_copy_cannot_be_written():
    def kernel(x: Matrix, n: int):
        x[:, :n].reshape(-1)[...] = 0

    refused(kernel, tw.TraceError, "may or may not share", "reshape")


@every_way
def test_an_index_out_of_range(way):
    def kernel(x: Vector, where: tw.Tensor[I32, "K"], out: tw.Tensor[F32, "K"]):
        for k in tw.loop(where.shape[0]):
            out[k] = x[where[k]]

    check(kernel, way, (numbers(5), np.array([4, -5, 0], np.int32), numbers(3)))
    for index in (5, -6):
        with pytest.raises(tw.BoundsError, match=f"index {index} is out of range for an axis of size 5") as caught:
            runner(kernel, way)(numbers(5), np.array([0, index], np.int32), numbers(2))
        assert "x[where[k]]" in caught.value.location.text


@every_way
def test_view_and_assemble_clamp_at_the_edges(way):
    def kernel(x: Matrix, out: Matrix):
        for i in tw.loop(0, x.shape[0], 4):
            for j in tw.loop(0, x.shape[1], 8):
                tile = tw.view(x, [4, 8], [i, j])
                assert tile.shape == (4, 8)
                assert tw.get_input_shape(tile) == x.shape
                tw.assemble(tile * 2 + tile.valid_shape[0], [i, j], out)

    x, out = numbers(7, 19), numbers(7, 19)
    runner(kernel, way)(x, out)
    np.testing.assert_array_equal(out, x * 2 + np.array([4] * 4 + [3] * 3)[:, None])


def test_a_view_of_a_view_stays_inside_the_valid_part():
    x = tw.from_dlpack(numbers(10, 6))
    outer = tw.view(x, [8, 8], [4, 0], valid_shape=[5, 8])
    inner = tw.view(outer, [4, 4], [3, 4])
    assert (outer.valid_shape, inner.shape, inner.valid_shape) == ((5, 6), (4, 4), (2, 2))
    np.testing.assert_array_equal(inner, numbers(10, 6)[7:9, 4:])
    assert tw.view(x, [2, 2], [12, 0]).valid_shape == (0, 2)
    with pytest.raises(tw.BoundsError, match="offset is -1"):
        tw.view(x, [2, 2], [-1, 0])


@compiled_ways
def test_a_run_time_size_of_one_does_not_broadcast(way):
    def kernel(x: Vector, y: tw.Tensor[F32, "K"]):
        return x + y

    check(kernel, way, (numbers(3), numbers(3)))
    with pytest.raises(tw.ShapeError, match=r"\[3\] with \[1\].*constant 1"):
        runner(kernel, way)(numbers(3), numbers(1))


@pytest.mark.parametrize(
    ("action", "error", "match"),
    [
        (lambda x: x[3], tw.BoundsError, "index 3 is out of range for an axis of size 3"),
        (lambda x: x[0, 0, 0], tw.BoundsError, "3 indices"),
        (lambda x: x[1.0], tw.DTypeError, "divide with //"),
        (lambda x: x[:, x[0] > 0], tw.UnsupportedError, "tw.where"),
        (lambda x: x[x[0] > 0], tw.BoundsError, r"a mask of shape \[4\]"),
        (lambda x: x[::0], tw.ShapeError, "step cannot be 0"),
        (lambda x: x.reshape(5, -1), tw.ShapeError, r"\[3, 4\] to \[5, -1\]"),
        (lambda x: tw.reshape(x.T, [12], copy=False), tw.ShapeError, "need a copy"),
        (lambda x: tw.broadcast_to(x, [2, 3, 4]).__setitem__(0, 1), tw.TraceError, "broadcast"),
        (lambda x: x.__setitem__(0, x), tw.ShapeError, "fewer axes"),
        (lambda x: x.astype(I32).__iadd__(0.5), tw.DTypeError, "cannot be put back"),
        (lambda x: tw.get_tensor_data(x, [0, 0]), tw.DTypeError, "for integers"),
    ],
)
def test_mistakes(action, error, match):
    with pytest.raises(error, match=match):
        action(tw.from_dlpack(numbers(3, 4)))
