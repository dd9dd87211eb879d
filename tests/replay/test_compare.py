import re

import pytest

import tilefwk as tw
from tests.replay.compare import difference
from tilefwk import nn


@pytest.fixture(scope="module")
def text():
    return str(tw.jit(lambda x: nn.softmax(x @ x.T)).compile(tw.Tensor(tw.float16, ["M", 64])).tiles)


def test_names_and_source_lines_make_no_difference(text):
    other = re.sub(r"\btmp", "zed", re.sub(r"\b(rows|cols|acc)\b", r"a_\1", text)).replace(".py:", ".py:1")
    assert other != text and difference(text, other) == []


@pytest.mark.parametrize(
    ("old", "new"), [("pipe_barrier V", "pipe_barrier MTE2"), ("row_max", "row_min"), ("[rows, cols]", "[cols, rows]")]
)
def test_any_other_change_shows(text, old, new):
    assert difference(text, text.replace(old, new, 1))


def test_a_new_refusal_shows(text):
    assert "+refused: CapacityError" in difference(text, "refused: CapacityError\n")
