"""A seeded slice of `python -m tests.tools.mutation`."""

import pytest

import tilefwk as tw
from tests.tools.audit import Audit
from tests.tools.mutation import CAUGHT, MISSED, MUTATIONS, mutants


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_a_mutant_is_caught_or_explained(mutation):
    verdicts = {mutant.verdict() for mutant in mutants(mutation, sample=8)}
    assert MISSED not in verdicts
    assert verdicts.intersection(CAUGHT)


@pytest.mark.parametrize("mutation", ["Drop a set with its wait", "Drop a barrier", "Overlap two buffers"])
def test_the_audit_clears_nothing_that_races_or_goes_wrong(mutation):
    harmful = []
    for mutant in mutants(mutation, sample=12, seed=1):
        try:
            if tw.Program(mutant.tiles)(*mutant.subject.arguments).tobytes() != mutant.subject.result.tobytes():
                harmful.append(mutant)
        except tw.HazardError as error:
            if error.message.startswith("race"):
                harmful.append(mutant)
    assert harmful
    assert all(audit.races or audit.lost for audit in (Audit(mutant.tiles) for mutant in harmful))
