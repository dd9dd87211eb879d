"""torch's random ops. The numbers are our generator's, so their distributions are what is compared."""

import pytest
import torch
from torch.nn import functional

import tilefwk as tw
from tests.importers.support import Function, assert_same, compiled

COUNT = 20_000
WEIGHTS = torch.tensor([0.5, 0.0, 2.0, 1.5])
DRAWS = {
    "rand": lambda x: torch.rand(x.shape),
    "rand_like": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "uniform": lambda x: x.clone().uniform_(-2, 5),
    "randn": lambda x: torch.randn(x.shape) - torch.randn_like(x),
    "normal": lambda x: torch.normal(x + 2, 3.0) + x.clone().normal_(1, 2) + torch.normal(1.0, 2.0, x.shape),
    "exponential": lambda x: x.clone().exponential_(3),
    "log_normal": lambda x: x.clone().log_normal_(0.5, 0.25),
    "cauchy": lambda x: x.clone().cauchy_(1, 2),
    "geometric": lambda x: x.clone().geometric_(0.3),
    "randint": lambda x: torch.randint(-3, 4, x.shape) + torch.randint_like(x, 3),
    "wide randint": lambda x: torch.randint(1 << 60, x.shape),
    "bernoulli": lambda x: torch.bernoulli(x * 0.3) + x.clone().bernoulli_(0.9),
    "multinomial": lambda x: torch.multinomial(WEIGHTS, len(x), replacement=True),
    "without replacement": lambda x: torch.multinomial(x[:, None] * WEIGHTS, 2).mul(torch.tensor([4, 1])).sum(1),
    "dropout": lambda x: functional.dropout(x, 0.25),
    "channels": lambda x: functional.dropout1d(x[None, :, None].expand(1, -1, 2), 0.6).sum(-1)[0],
}


def imported(importer, function, *arguments, **options):
    if importer == "compile":
        return compiled(function, **options)[0]
    return tw.from_torch(torch.export.export(Function(function), arguments), **options)


def distance(a, b):
    """Kolmogorov and Smirnov's."""
    a, b = a.double().sort().values, b.double().sort().values
    both = torch.cat([a, b])
    return (torch.searchsorted(a, both, right=True) - torch.searchsorted(b, both, right=True)).abs().max() / len(a)


@pytest.mark.parametrize("importer", ["compile", "export"])
def test_each_op_has_torchs_distribution(importer):
    def draw(x):
        return {name: function(x) for name, function in DRAWS.items()}, torch.randperm(100)

    x = torch.ones(COUNT)
    (ours, order), (theirs, _) = imported(importer, draw, x, backend="eager")(x), draw(x)
    assert [name for name in DRAWS if ours[name].dtype != theirs[name].dtype] == []
    assert [name for name in DRAWS if distance(ours[name], theirs[name]) > 0.025] == []  # By chance, 1 in 100,000.
    assert ours["rand_like"].max() < 1
    assert sorted(order.tolist()) == list(range(100)) != order.tolist()


@pytest.mark.parametrize("importer", ["compile", "export"])
def test_each_call_and_each_op_draws_afresh_and_manual_seed_repeats_them(importer):
    x = torch.zeros(64)
    draw = imported(importer, lambda x: torch.stack([torch.rand_like(x), torch.rand_like(x)]), x)
    runs = []
    for seed in (5, 5, 6):
        torch.manual_seed(seed)
        runs.append(torch.cat([draw(x), draw(x)]))
    assert torch.equal(runs[0], runs[1])
    assert len(torch.cat(runs[1:]).unique(dim=0)) == 8


def test_a_model_that_draws_nothing_takes_no_seed():
    x = torch.ones(3)
    program = imported("export", lambda x: functional.dropout(x, 0.5, training=False) + 1, x)
    state = torch.get_rng_state()
    assert_same(program(x), x + 1)
    assert len(program.signature.params) == 1
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "attention",
    [
        lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, dropout_p=0.5, scale=1.0),
        lambda q, k, v: functional.dropout((q @ k.mT).softmax(-1), 0.5) @ v,
    ],
    ids=["fused", "spelled out"],
)
def test_exported_attention_drops_weights(attention):
    q, k, v = torch.randn(1, 2, 20, 4), torch.randn(1, 2, 24, 4), torch.eye(24).repeat(1, 2, 1, 1)
    weights = imported("export", attention, q, k, v, backend="eager")(q, k, v)
    assert 0.4 < (weights == 0).float().mean() < 0.6
    assert_same(weights, (q @ k.mT).softmax(-1) * (weights != 0) * 2)
