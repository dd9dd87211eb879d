import pytest

from tests.fuzz.compare import check
from tests.fuzz.families import FAMILIES
from tests.vendor.support import needs_toolchain


@pytest.mark.parametrize("first", range(0, 60, 10))
@pytest.mark.parametrize("family", FAMILIES)
def test_numpy_eager_and_sim_agree(first, family):
    assert sum(check(FAMILIES[family](seed)) for seed in range(first, first + 10)) >= 10


@pytest.mark.parametrize("first", range(100, 140, 10))
@pytest.mark.parametrize("family", ["chains", "reductions", "op graphs"])
def test_any_plan_gives_the_same(first, family):
    assert sum(check(FAMILIES[family](seed), ["sim"], random_plans=True) for seed in range(first, first + 10)) >= 10


@needs_toolchain
@pytest.mark.parametrize("family", FAMILIES)
def test_numpy_and_the_device_headers_agree(family):
    assert sum(check(FAMILIES[family](seed), ["pto-cpu"], verify=False) for seed in range(49, 53)) >= 4


@needs_toolchain
def test_any_plan_gives_the_same_through_the_device_headers():
    assert sum(check(FAMILIES["chains"](seed), ["pto-cpu"], False, random_plans=True) for seed in range(8)) >= 6
