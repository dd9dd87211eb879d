import pytest

from tests.importers.fuzz.compare import BATCH, judge, route_of


@pytest.mark.parametrize("first", [0, BATCH], ids=route_of)
def test_the_importers_agree_with_eager_pytorch(first):
    judged = judge(range(first, first + 5))
    assert not [f"{program}\n{verdict}: {reason}" for program, verdict, reason in judged if verdict != "agreed"]
