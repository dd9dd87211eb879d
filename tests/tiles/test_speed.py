"""The explicit examples against the vendor's schedules, in modelled time."""

import runpy
from functools import cache
from pathlib import Path

import pytest

from benchmarks import calibration, schedules
from benchmarks.common import half
from tilefwk import sim

EXAMPLES = Path(__file__).parents[2] / "examples"


@cache
def example(name, target):
    return runpy.run_path(str(EXAMPLES / f"explicit_{name}.py"))[name].with_options(target=target).compile()


@pytest.mark.parametrize("n", [1536, 3072])
def test_gemm(n):
    vendors = sim.profile(calibration.pto_gemm(n), {}).time_us
    assert example("gemm", "A3").profile(half(n, n), half(n, n)).time_us <= 1.05 * vendors


@pytest.mark.parametrize(("queries", "keys"), [(128, 1024), (512, 2048), (1024, 8192)])
def test_attention(queries, keys):
    vendors = sim.profile(schedules.attention(queries, keys, "910B1"), {}).time_us
    tensors = (half(1, length, 128) for length in (queries, keys, keys))
    assert example("attention", "910B1").profile(*tensors).time_us <= 1.05 * vendors


@pytest.mark.parametrize(("name", "most"), [("gemm", 40), ("attention", 80)])
def test_the_examples_are_short(name, most):
    assert len((EXAMPLES / f"explicit_{name}.py").read_text(encoding="utf-8").splitlines()) <= most
