"""Whatever the fuzzer writes can be explained, with costs that add up."""

import pytest

import tilefwk as tw
from tests.fuzz.compare import arguments
from tests.fuzz.families import FAMILIES
from tests.fuzz.programs import define
from tilefwk.sim.explain.explanation import Explanation
from tilefwk.sim.explain.text import explain


@pytest.mark.parametrize("family", ["loops and branches", "mixed", "ordering", "indexing", "convolutions"])
def test_a_random_program(family):
    program = FAMILIES[family](1)
    kernel, sizes = tw.jit(define(program, tw), target=program.target), program.sizes[-1]
    given = *arguments(program, sizes, exact=False), *(sizes[name] for name in program.scalars)
    profile = kernel.compile(*given).profile(*given)
    found = Explanation(profile)
    costs = (*found.host_reads, *(each for group in found.groups for each in group.costs))
    assert sum(each.time_us for each in costs) == pytest.approx(profile.time_us, rel=0.01)
    assert all(each.cause.endswith(".") and len(each.remedy) > 10 for each in costs)
    assert all(group.floor_us <= group.time_us for group in found.groups)
    assert explain(profile).count("Remedy:") >= len(found.groups)
    assert profile._repr_html_().count("<summary") >= len(found.groups)
