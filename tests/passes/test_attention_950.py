"""Attention on the 950: scores stay on chip, are masked in registers, and pass between the cores in queues."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilefwk as tw
from benchmarks.common import half
from tests.passes.support import instruction_names, instructions, normal, numpy_softmax, verified, whole
from tests.vendor.support import needs_toolchain
from tilefwk import nn
from tilefwk.ir.tile import WaitCrossFlag
from tilefwk.ir.traversal import rewrite
from tilefwk.target import Pipe


def causal(q, k, v):
    return nn.attention(q, k, v, causal=True)


def reference(q, k, v, left, right):
    """For one head of keys."""
    rows, cols = np.ogrid[: q.shape[2], : k.shape[2]]
    scores = np.float32(q) @ np.float32(k).mT / np.sqrt(q.shape[-1])
    is_seen = ((left < 0) | (cols >= rows - left)) & ((right < 0) | (cols <= rows + right))
    return numpy_softmax(np.where(is_seen, scores, -np.inf)) @ np.float32(v)


def check(heads, lengths, dim, window, backend="sim"):
    specs = [half(1, count, "S" if len(lengths) > 1 else lengths[0], dim) for count in (heads, 1, 1)]
    kernel = tw.jit(lambda q, k, v: nn.attention(q, k, v, window_size=window), target="950PR", backend=backend)
    program = kernel.compile(*specs)
    for length in lengths:
        arguments = [normal(1, n, length, dim, dtype=np.float16, seed=at) for at, n in enumerate((heads, 1, 1))]
        assert_allclose(program(*arguments), reference(*arguments, *window), atol=3e-3)
    assert {"insert", "drain_halves"} <= instruction_names(program)


@pytest.mark.parametrize(
    ("heads", "lengths", "dim", "window"),
    [(23, [384], 128, (-1, 0)), (2, [17, 333], 64, (100, 7)), (3, [200], 80, (-1, -1))],
    ids=["several items to a block", "a window, of any length", "no mask"],
)
def test_it_gives_numpys_numbers(heads, lengths, dim, window):
    check(heads, lengths, dim, window)


def test_causal_blocks_of_any_batch_and_length():
    program = tw.jit(causal, target="950PR").compile(*(half("B", heads, "S", 64) for heads in (2, 1, 1)))
    for batch, length in ((3, 265), (2, 100), (2, 0)):
        arguments = [normal(batch, n, length, 64, dtype=np.float16, seed=at) for at, n in enumerate((2, 1, 1))]
        expected = reference(*arguments, -1, 0) if length else arguments[0]
        assert_allclose(program(*arguments), expected, atol=3e-3)


@pytest.mark.parametrize("length", [300, 350], ids=["rows for one core", "rows for both"])
def test_the_sums_of_a_ragged_block_are_filled_in_the_function_that_adds_to_them(length):
    program = tw.jit(causal, target="950PR").compile(*[half(2, 16, length, 128)] * 3)
    assert "fill" not in instruction_names(program)


@needs_toolchain
def test_through_the_device_headers():
    check(1, [300], 64, (-1, 0), "pto-cpu")


def test_one_compile_for_every_length_keeps_up_with_the_vendors():
    """135.07 us is CANN Bench's time for npu_fused_infer_attention_score on a 950PR."""
    arguments = half(4, 32, 1024, 128), half(4, 8, 1024, 128), half(4, 8, 1024, 128)
    program = tw.jit(causal, target="950PR").compile(*(half("B", x.shape[1], "S", 128) for x in arguments))
    assert program.profile(*arguments).time_us < 1.15 * 135.07


@pytest.mark.parametrize(("pipe", "space"), [(Pipe.V, "UB"), (Pipe.MTE1, "L1")], ids=str)
def test_a_wait_holds_up_only_its_own_pipe(pipe, space):
    arguments = [normal(1, 1, 640, 64, dtype=np.float16)] * 3
    tiles = tw.jit(causal, target="950PR").compile(*arguments).tiles
    moved = rewrite(tiles, WaitCrossFlag, lambda wait: replace(wait, pipe=Pipe.MTE2) if wait.pipe is pipe else wait)
    with pytest.raises(tw.HazardError, match=f"race at {space}"):
        tw.parse(str(moved))(*arguments)


@pytest.mark.parametrize("shape", [(70, 200), (9, 1000)], ids=["short rows", "long rows"])
def test_masks_of_indices_join_a_function(shape):
    def banded(xp, x, shift):
        rows, cols = xp.arange(x.shape[0])[:, None], xp.arange(x.shape[1])
        inside = xp.where(3 * rows + shift > cols, x * 2, -50.0)
        return xp.max(xp.where(cols * 2 < rows, -70.0, inside) + 1, axis=1)

    def kernel(x, shift: int):
        return banded(tw, x, shift)

    x = whole(*shape)
    program = verified(tw.jit(kernel, target="950PR"), x, 0)
    assert any("half_plane" in each.mode and "row_max" in each.mode for each in instructions(program))
    for shift in (-1000, -20, 3, 150, 1 << 30):
        assert_array_equal(program(x, shift), banded(np, x, shift))


def test_the_width_of_a_product_follows_the_chip():
    def width(target, rows, most):
        found = []
        kernel = tw.jit(lambda x: found.append(tw.product_width(x.shape[0], most)) or x + 1, target=target)
        kernel.compile(half(rows, 8))
        return found[0]

    assert [width("950PR", rows, 512) for rows in (16, 64, 128)] == [512, 256, 128]
    # With no path, no bound on the rows, or no width that fits, there is nothing to gain.
    assert width("910B2", 128, 512) == width("950PR", "M", 512) == width("950PR", 4096, 512) == 512
    assert tw.product_width(128, 512) == 512
    with pytest.raises(tw.ShapeError, match="most must be"):
        tw.product_width(128, 0)
