"""`torch.cond` and `torch.while_loop` stay a branch and a loop."""

import pytest
import torch
from torch import nn

import tilefwk as tw
from tests.importers.support import assert_same, export


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        y, n = torch.cond(
            x.sum() > 0,
            lambda a: (self.linear(a).relu_(), a.argmax()),
            lambda a: (a.logsumexp(0) * a, a.argmin()),
            (x,),
        )
        return torch.cond(x.shape[0] > 4, lambda a: a + 1, lambda a: a * 2, (y,)), n


def halvings(x, limit):
    def step(count, total, y):
        return count + 1, total + 2, torch.cond(count == 0, lambda: y / 4, lambda: y / 2)

    return torch.while_loop(lambda count, _, y: (y.max() > 1) & (count < limit), step, (torch.tensor(0), 0, x))


def test_each_call_takes_its_own_branches():
    model = Gated().requires_grad_(False)
    program = tw.from_torch(export(model, torch.ones(3, 8), dynamic=[(0,)]))
    for x in (torch.rand(3, 8), -torch.rand(3, 8), torch.rand(7, 8), -torch.rand(7, 8)):
        assert_same(program(x), model(x))


def test_a_loop_makes_as_many_trips_as_the_data_ask_for():
    x, limit = torch.tensor([3.0, 40.0]), torch.tensor(9)
    for run in (tw.from_torch(export(halvings, x, limit)), torch.compile(halvings, backend="tilefwk", fullgraph=True)):
        assert_same(tuple(run(x, limit)), (torch.tensor(5), 10, x / 64))
        assert_same(tuple(run(x, torch.tensor(2))), (torch.tensor(2), 4, x / 8))
        assert_same(tuple(run(x / 64, limit)), (torch.tensor(0), 0, x / 64))


def test_a_refusal_reaches_into_branches():
    def function(x):
        return torch.cond(x.sum() > 0, torch.special.airy_ai, torch.sin, (x,)), x.nonzero()

    with pytest.raises(tw.UnsupportedError, match=r"airy_ai(?s:.*)cond: it holds(?s:.*)nonzero"):
        tw.from_torch(export(function, torch.ones(3)))


def test_a_loop_that_would_repeat_its_random_numbers_is_refused():
    def function(x):
        return torch.while_loop(lambda y: y.sum() < 9, lambda y: (y + torch.rand_like(y),), (x,))

    with pytest.raises(tw.UnsupportedError, match="every trip of the loop would draw the same") as caught:
        tw.from_torch(export(function, torch.ones(3)))
    assert "tests" in caught.value.location.file


def test_branches_of_different_shapes_are_refused():
    def function(x):
        return torch.cond(x.sum() > 0, lambda: x[:2] + 1, lambda: x * 2)

    with pytest.raises(tw.UnsupportedError, match="the shape of a result depends on data"):
        tw.from_torch(export(function, torch.ones(3)))
