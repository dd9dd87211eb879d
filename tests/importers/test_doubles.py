"""float64 around an exact product of int8 matrices, and nowhere else."""

import pytest
import torch

import tilefwk as tw
from tests.importers.support import check, export


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8, generator=torch.Generator().manual_seed(len(shape)))


def product(a, b):
    return a.double() @ b.double()


def test_a_quantised_linear_layer_gives_eagers_answer():
    def layer(a, b, scale, by_row, bias):
        return (product(a, b) * scale.double() * by_row.double().unsqueeze(-1) + bias.double()).half()

    scales = torch.linspace(1e-3, 1e-2, 40), torch.linspace(0.5, 2, 19), torch.linspace(-9, 9, 40).bfloat16()
    check(layer, int8(2, 19, 70), int8(70, 40), *scales, tolerance=2**-10)


def test_an_integer_bias_cancels_sums_that_float32_cannot_hold():
    a, b = torch.full((3, 2049), 127, dtype=torch.int8), torch.full((2049, 2), 127, dtype=torch.int8)
    bias = torch.tensor([5 - 2049 * 127**2, 2**31 - 1], dtype=torch.int32)
    check(lambda a, b, bias: (product(a, b) + bias.double()).bfloat16(), a, b, bias, tolerance=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, x: product(a, a).float(),
        lambda a, x: product(a, a),
        lambda a, x: product(x, x).half(),
        lambda a, x: (x.double() * x.double()).half(),
        lambda a, x: (product(a, a) + x.double() + (-x).double()).half(),
        lambda a, x: torch.cat([product(a, a), product(a, a)]).half(),
        lambda a, x: product(a, a).view(torch.int64).half(),
    ],
    ids=["to float32", "returned", "of floats", "no product", "two shifts", "another op", "its bits"],
)
def test_float64_that_may_be_for_precision_is_refused(function):
    with pytest.raises(tw.UnsupportedError, match="float64"):
        tw.from_torch(export(function, int8(4, 4), torch.ones(4, 4)))
