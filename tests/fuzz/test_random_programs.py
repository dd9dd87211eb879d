import pytest

from tests.fuzz.compare import check
from tests.fuzz.families import FAMILIES


@pytest.mark.parametrize("first", range(0, 60, 10))
@pytest.mark.parametrize("family", FAMILIES)
def test_numpy_eager_and_sim_agree(first, family):
    assert sum(check(FAMILIES[family](seed)) for seed in range(first, first + 10)) >= 10
