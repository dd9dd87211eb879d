"""Grouped matmuls, histograms, distinct values and triangular systems."""

import pytest
import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401 (it registers its op)

import tilefwk as tw
from tests.importers.support import assert_same, check, export

ENDS = torch.tensor([8, 8, 32, 40], dtype=torch.int32)  # The second group is empty.


def small_integers(*shape):
    """Their products and sums are exact in bfloat16, the only dtype that torch traces the op in."""
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.mark.parametrize(
    ("a", "b"), [((40, 16), (4, 16, 24)), ((16, 40), (40, 24)), ((4, 24, 16), (16, 40)), ((4, 8, 16), (4, 16, 24))]
)
def test_grouped_mm_cuts_each_operand_of_rank_2(a, b):
    ends = None if len(a) == len(b) == 3 else ENDS
    check(lambda a, b, ends: F.grouped_mm(a, b, offs=ends), small_integers(*a), small_integers(*b), ends, tolerance=0)


@pytest.mark.parametrize(("a", "b"), [((40, 16), (4, 16, 24)), ((16, 40), (40, 24))])
def test_grouped_mm_refuses_groups_that_are_not_in_the_operand(a, b):
    a, b = small_integers(*a), small_integers(*b)
    program = tw.from_torch(export(lambda a, b, ends: F.grouped_mm(a, b, offs=ends), a, b, ENDS))
    for ends in (ENDS + 1, ENDS.flip(0)):
        with pytest.raises(tw.BoundsError, match="group"):
            program(a, b, ends)


def test_the_gradients_of_transformers_grouped_matmul():
    def loss(x, weights):
        return torch.ops.transformers.grouped_mm_fallback(x, weights, ENDS).square().sum()

    operands = [small_integers(*shape).float().requires_grad_() for shape in ((40, 16), (4, 16, 24))]
    compiled = torch.compile(loss, backend="tilefwk", fullgraph=True)
    assert_same(*(torch.autograd.grad(each(*operands), operands) for each in (compiled, loss)))


def test_routing_by_weights_that_have_no_data_cannot_be_timed():
    class Routed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.sizes = torch.nn.Buffer(torch.empty(4, dtype=torch.int32))

        def forward(self, x, weights):
            return F.grouped_mm(x, weights, offs=self.sizes.cumsum(0, dtype=torch.int32))

    with torch.device("meta"):
        model, operands = Routed(), (torch.empty(40, 16).bfloat16(), torch.empty(4, 16, 24).bfloat16())
    with pytest.raises(tw.TraceError, match="weights, such as sizes, that have only a shape"):
        tw.from_torch(export(model, *operands)).profile(*operands)


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.weights = torch.nn.Linear(64, 8), torch.nn.Parameter(torch.randn(8, 64, 64).bfloat16())

    def forward(self, x):
        experts, order = self.router(x).topk(2).indices.flatten().sort()
        ends = experts.bincount(minlength=8).cumsum(0, dtype=torch.int32)
        return F.grouped_mm(x.bfloat16()[order // 2], self.weights, offs=ends)


def test_a_router_that_has_no_data_shares_the_tokens_out_evenly():
    with torch.device("meta"):
        exported = export(Experts(), torch.empty(6, 64), dynamic=[(0,)])
    with pytest.warns(UserWarning, match="shares the tokens out evenly"):
        program = tw.from_torch(exported)
    one, two, four = (program.profile(torch.empty(tokens, 64, device="meta")).hbm_bytes for tokens in (1, 2, 4))
    expert = 64 * 64 * 2
    assert (round((two - one) / expert), round((four - two) / expert)) == (2, 4)


def test_bincount_has_as_many_bins_as_minlength():
    def counts(ids, weights):
        return ids.bincount(minlength=7), ids.bincount(weights, minlength=6)

    ids, weights = torch.tensor([1, 2, 2, 0, 5]), torch.randn(5)
    program = check(counts, ids, weights)
    for wrong, limits in ((ids + 2, "0 to 7"), (ids - 1, "-1 to 4")):
        with pytest.raises(tw.ShapeError, match=f"values from {limits}, but only 7 bins"):
            program(wrong, weights)
    with pytest.raises(tw.UnsupportedError, match="pass a minlength above every value"):
        tw.from_torch(export(torch.bincount, ids))


def test_distinct_values_may_be_computed_with():
    def function(x):
        values, inverse, counts = x.unique(return_inverse=True, return_counts=True)
        return values[inverse], inverse, counts[inverse], x.unique_consecutive().nansum()

    check(function, torch.tensor([[3.0, 3.0, torch.nan, -0.0], [0.0, 1.0, 3.0, -2.0]]))
    with pytest.raises(tw.UnsupportedError, match="unique: the shape of a result depends on data"):
        tw.from_torch(export(torch.unique, torch.ones(3)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_histc(dtype):
    def histograms(x, ids, same):
        return x.histc(7), x.histc(10, -1, 0.7), ids.histc(60, 0, 59), same.histc(4)

    ids = torch.cat([torch.arange(-1.0, 62), torch.tensor([torch.nan, torch.inf])])
    check(histograms, torch.randn(3, 50).to(dtype), ids.to(dtype), torch.full((5,), 3.0, dtype=dtype), tolerance=0)


def test_triangular_systems_read_only_their_triangle():
    def solutions(a, b):
        below, above = (torch.where(mask, a, torch.nan) for mask in (a.tril() == a, a.triu(1) == a))
        return (
            torch.linalg.solve_triangular(below, b, upper=False),
            torch.linalg.solve_triangular(above, b.mT, upper=True, left=False, unitriangular=True),
        )

    def system(rows):
        return torch.randn(2, rows, rows) / 3 + 2 * torch.eye(rows), torch.randn(rows, 3)

    check(solutions, *system(11))
    program = tw.from_torch(export(solutions, *system(5), dynamic=[(1, 2), (0,)]))
    for rows in (2, 9):
        arguments = system(rows)
        assert_same(program(*arguments), solutions(*arguments))
