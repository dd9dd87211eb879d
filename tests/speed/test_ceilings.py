"""No kernel gets slower. Modelled times are deterministic, so nothing here depends on the machine."""

import pytest

from tests.speed.cases import CASES
from tests.speed.ceilings import read_ceilings
from tests.tools.limits import assert_possible

CEILINGS = read_ceilings()


def test_every_case_has_a_ceiling():
    assert CEILINGS.keys() == CASES.keys()


@pytest.mark.parametrize("name", CASES)
def test_the_modelled_time_is_within_its_ceiling(name):
    profile = CASES[name].program().profile(*CASES[name].arguments)
    assert profile.time_us <= CEILINGS[name]
    assert_possible(profile, bits=4 if "float4" in name else 8 if "int8" in name or "float8" in name else 16)
