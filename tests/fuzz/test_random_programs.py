import pytest

from tests.fuzz.compare import check
from tests.fuzz.programs import generate


@pytest.mark.parametrize("first", range(0, 240, 20))
@pytest.mark.parametrize("control_flow", [False, True], ids=["op graphs", "loops and branches"])
def test_numpy_eager_and_sim_agree(first, control_flow):
    accepted = [check(generate(seed, control_flow)) for seed in range(first + control_flow, first + 20, 2)]
    assert sum(accepted) >= 10
