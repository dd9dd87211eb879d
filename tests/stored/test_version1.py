"""What a release stored must always open and run right. Never regenerate these files: add new ones beside them.

An export here keeps only the files that `load` reads.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilefwk as tw
from tests.vendor.support import needs_toolchain

STORED = Path(__file__).with_name("version1")
TEXTS = [("graph", "eager"), ("graph", "sim"), ("tiles", "sim")]
EVERY_FORMAT = [
    *TEXTS,
    ("export", "sim"),
    *(pytest.param(stored_as, "pto-cpu", marks=needs_toolchain) for stored_as in ("tiles", "export")),
]


def opened(kernel, stored_as, backend):
    if stored_as == "export":
        return tw.load(STORED / kernel / "export", backend=backend)
    return tw.parse((STORED / kernel / f"{stored_as}.txt").read_text(encoding="utf-8"), backend=backend)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("batch", [0, 1, 27])
@pytest.mark.parametrize(("stored_as", "backend"), TEXTS)
def test_control_flow(stored_as, backend, batch):
    x, keep = normal(batch, 16, 32).astype(np.float16), np.arange(1, batch + 1, dtype=np.int32) % 3
    out = np.ones((batch, 16, 16), np.float32)

    total, peaks = opened("control_flow", stored_as, backend)(x, keep, out, 0.25, 3)

    weights, bias = np.arange(32 * 16).reshape(32, 16) % 7 - 3, np.arange(16) / 4
    expected = np.where(keep[:, None, None] > 0, np.maximum(x.astype(np.float64) @ weights * 0.25 + bias, 0), 1)
    assert_allclose(out, expected, rtol=1e-5, atol=1e-5)
    assert_allclose(total, 1.75 * expected.sum(axis=(0, 1)), rtol=1e-5)
    assert_array_equal(peaks, x.max(axis=-1))


def test_an_export_with_a_float_argument():
    x, weight = normal(5, 8), np.arange(8 * 24, dtype=np.float32).reshape(8, 24) % 7 - 3
    assert_allclose(opened("scaled_relu", "export", "sim")(x, 0.5), np.maximum(x @ weight, 0) * 0.5, atol=1e-5)


@pytest.mark.parametrize(("stored_as", "backend"), EVERY_FORMAT)
def test_a_kernel_with_an_iota(stored_as, backend):
    program = opened("lower_triangle", stored_as, backend)
    for x in (normal(3, 64), normal(4096, 64)):
        assert_array_equal(program(x), np.tril(x))


def test_exporting_again_brings_the_cpp_up_to_date(tmp_path):
    folder = shutil.copytree(STORED / "lower_triangle/export", tmp_path / "export")
    tw.load(folder).export(folder)
    assert "tw::iota(" in (folder / "kernels.cpp").read_text()
    assert_array_equal(tw.load(folder)(x := normal(70, 64)), np.tril(x))


@pytest.mark.parametrize(("stored_as", "backend"), EVERY_FORMAT)
def test_a_mixed_kernel(stored_as, backend):
    program, weight = opened("causal_attention", stored_as, backend), np.arange(32 * 32).reshape(32, 32) % 5 - 2
    for length in (1, 700):
        q, k, v = normal(3, 1, 2, length, 32).astype(np.float16)
        scores = np.tril(np.exp(q.astype(np.float64) @ k.mT * 32**-0.5))
        expected = scores / scores.sum(-1, keepdims=True) @ v @ weight
        assert_allclose(program(q, k, v), expected, rtol=2e-3, atol=1e-2)
