"""`frozen` against the standard decorator that it stands in for."""

import pickle
from dataclasses import FrozenInstanceError, dataclass, field, replace

import pytest

from tilefwk.frozen import frozen
from tilefwk.ir.tile import Slot
from tilefwk.target import Space


@pytest.mark.parametrize("decorate", [frozen, dataclass(frozen=True)], ids=["ours", "standard"])
def test_it_behaves_as_a_frozen_dataclass(decorate):
    @decorate
    class Point:
        x: float
        y: int = 2
        note: str = field(default="", compare=False, repr=False)

    @decorate
    class Twin(Point):
        pass

    point = Point(1, note="a")
    assert {point, Point(x=1, y=2, note="b")} == {Point(1)}
    assert point not in (Point(1, 3), Twin(1), (1, 2))
    assert replace(point, y=5) == Point(1, 5) and replace(point, y=5).note == "a"
    assert repr(point).endswith("Point(x=1, y=2)")
    assert Point.__match_args__ == ("x", "y", "note")
    with pytest.raises(FrozenInstanceError):
        point.x = 3
    with pytest.raises(FrozenInstanceError):
        del point.x
    with pytest.raises(TypeError, match="missing 1 required"):
        Point()


def test_a_class_keeps_its_own_methods():
    @frozen
    class Name:
        text: str

        def __eq__(self, other):
            return self.text.lower() == other.text.lower()

    assert Name("a") == Name("A")


def test_it_pickles():
    slot = Slot("a", Space.UB, 256, (0, 256))
    assert pickle.loads(pickle.dumps(slot)) == slot
