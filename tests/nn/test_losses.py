"""Cross-entropy at symbolic and empty sizes, with values that PyTorch treats specially, and its refusals."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilefwk as tw
from tests.passes.support import eager_and_sim, reads_on_the_host
from tilefwk import nn
from tilefwk.testing import assert_close


def test_one_compile_serves_every_size():
    @tw.jit
    def loss(x: tw.Tensor[tw.float32, "M", "N"], labels: tw.Tensor[tw.int64, "T"], ignored: int):
        return nn.cross_entropy(x, labels, ignore_index=ignored)

    for rows, classes in [(0, 5), (1, 1), (2, 1), (300, 7), (3, 70001)]:
        x, labels = torch.randn(rows, classes) * 5 + 1000, torch.randint(classes, [rows])
        for ignored in (-100, 0):
            assert_close(loss(x, labels, ignored), F.cross_entropy(x.double(), labels, ignore_index=ignored))
    assert loss.compile_count == 1
    assert not reads_on_the_host(loss.compile())


@eager_and_sim
def test_a_hidden_class_and_an_ignored_row_have_no_effect(backend):
    x, labels = torch.arange(20.0).reshape(4, 5).sin(), torch.tensor([1, -100, 3, 0])
    x[:, 3], x[1], x[3, 4] = -torch.inf, torch.nan, torch.nan
    losses = tw.jit(nn.cross_entropy, backend=backend)(x, labels, reduction="none")
    assert_close(losses, F.cross_entropy(x.double(), labels, reduction="none"))


@eager_and_sim
@pytest.mark.parametrize("label", [-1, 5, 2**32 + 1])
def test_a_label_that_is_no_class_raises(label, backend):
    with pytest.raises(tw.BoundsError, match=f"target {label} is none of the 5 classes"):
        tw.jit(nn.cross_entropy, backend=backend)(np.ones((3, 5), np.float32), np.int64([0, label, -100]))


@pytest.mark.parametrize(
    "target, options, error, words",
    [
        (np.int32([0, 1]), {}, tw.ShapeError, "batch must be 3, not 2"),
        (np.float32([0, 1, 2]), {}, tw.ShapeError, r"axes \[batch, classes\]"),
        (np.ones(3, bool), {}, tw.DTypeError, "not bool"),
        (np.int32([0, 1, 2]), {"weight": np.ones(3, np.float32)}, tw.ShapeError, "classes must be 5, not 3"),
        (np.int32([0, 1, 2]), {"reduction": "avg"}, tw.UnsupportedError, "avg"),
        (np.int32([0, 1, 2]), {"label_smoothing": 1.5}, tw.UnsupportedError, "1.5"),
    ],
)
def test_refusals(target, options, error, words):
    with pytest.raises(error, match=words):
        nn.cross_entropy(np.ones((3, 5), np.float32), target, **options)
