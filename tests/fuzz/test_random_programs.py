from dataclasses import replace

import pytest

from tests.fuzz.compare import check
from tests.fuzz.families import FAMILIES
from tests.vendor.support import needs_toolchain

# The planner would choose no bands at these sizes, and narrow floats are for the 950.
BY_COST = [name for name in FAMILIES if name not in ("bands", "narrow floats")]


@pytest.mark.parametrize("first", range(0, 60, 10))
@pytest.mark.parametrize("family", BY_COST)
def test_numpy_eager_and_sim_agree(first, family):
    assert sum(check(FAMILIES[family](seed)) for seed in range(first, first + 10)) >= 10


@pytest.mark.parametrize("first", range(100, 140, 10))
@pytest.mark.parametrize("family", ["chains", "reductions", "op graphs"])
def test_any_plan_gives_the_same(first, family):
    assert sum(check(FAMILIES[family](seed), ["sim"], random_plans=True) for seed in range(first, first + 10)) >= 10


@pytest.mark.parametrize("family", BY_COST)
def test_the_950_agrees(family):
    assert sum(check(replace(FAMILIES[family](seed), target="950PR"), ["sim"]) for seed in range(200, 205)) >= 5


@needs_toolchain
@pytest.mark.parametrize("family", BY_COST)
def test_numpy_and_the_device_headers_agree(family):
    assert sum(check(FAMILIES[family](seed), ["pto-cpu"], verify=False) for seed in range(49, 53)) >= 4


def test_narrow_floats_agree_on_the_950():
    programs = (replace(FAMILIES["narrow floats"](seed), target="950PR") for seed in range(6))
    assert sum(check(program, ["sim"], random_plans=program.seed % 2) for program in programs) == 6


def test_any_bands_give_the_same():
    assert sum(check(FAMILIES["bands"](seed), ["sim"], random_plans=True) for seed in range(10)) >= 8


@needs_toolchain
def test_bands_give_the_same_through_the_device_headers():
    assert check(FAMILIES["bands"](1), ["pto-cpu"], False, random_plans=True)


@needs_toolchain
def test_any_plan_gives_the_same_through_the_device_headers():
    assert sum(check(FAMILIES["chains"](seed), ["pto-cpu"], False, random_plans=True) for seed in range(8)) >= 6
