"""Backward passes, dropout and optimisers under torch.compile."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tilefwk as tw
from tests.importers.support import assert_same, compiled
from tilefwk.nn.windows import gradients


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def with_gradients(function, *arguments, parameters=()):
    result = function(*arguments)
    upstream = torch.arange(result.numel()).mul(1.3).cos().reshape(result.shape).to(result.dtype)
    return result, torch.autograd.grad(result, [*(x for x in arguments if x.requires_grad), *parameters], upstream)


def check_gradients(model, *examples, **options):
    """With several examples, one forward program and one backward program must serve them all."""
    twin = copy.deepcopy(model)
    ours, calls = compiled(twin, dynamic=len(examples) > 1, **options)
    for arguments in examples:
        sides = [
            with_gradients(form, *arguments, parameters=own.parameters() if isinstance(own, nn.Module) else ())
            for form, own in ((ours, twin), (model, model))
        ]
        assert_same(*sides, 1e-4)
    if isinstance(model, nn.Module):
        assert_same(twin.state_dict(), model.state_dict())
    assert len({program for program, _ in calls}) == 2
    return calls


def largest_argument(calls):
    return max(x.numel() for _, arguments in calls for x in arguments if isinstance(x, torch.Tensor))


@torch.no_grad()
def test_the_stock_encoder_layer_in_eval_mode():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    ours, calls = compiled(layer, dynamic=True, backend="eager")
    for batch, length in ((3, 5), (4, 37)):
        x, padding = torch.randn(batch, length, 16), torch.arange(length) > torch.arange(batch)[:, None] + 1
        assert_same(ours(x, src_key_padding_mask=padding), layer(x, src_key_padding_mask=padding))
    assert len({program for program, _ in calls}) == 1


def test_the_stock_encoder_layer_in_train_mode():
    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, activation="gelu")
    calls = check_gradients(layer, [leaf(5, 3, 16)], [leaf(70, 2, 16)])
    assert largest_argument(calls) < 70 * 70  # No scores are kept.


def test_the_stock_encoder_layer_with_dropout_has_the_gradient_of_what_it_drew():
    ours, calls = compiled(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, activation="gelu"), backend="eager")

    def loss(x):
        torch.manual_seed(1)
        return ours(x).sin().sum()

    x, step = leaf(20, 2, 8), torch.randn(20, 2, 8) * 3e-3
    (gradient,) = torch.autograd.grad(loss(x), x)
    assert_same((loss(x + step) - loss(x - step)) / 2, (gradient * step).sum(), 1e-4)
    assert not torch.equal(ours(x), ours(x))
    scores = [x for x in calls[1][1] if isinstance(x, torch.Tensor) and x.numel() == 2 * 2 * 20 * 20]
    assert [x.dtype for x in scores] == [torch.bool]


def test_gradients_of_grouped_causal_attention_under_a_mask():
    def attention(q, k, v, mask):
        masked = functional.scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True)
        narrow = functional.scaled_dot_product_attention(q, k, v[..., :4], is_causal=True, enable_gqa=True)
        return torch.cat([masked, narrow], -1)

    def example(queries, keys):
        mask = torch.rand(queries, keys) < 0.7
        mask[1] = False
        return leaf(1, 4, queries, 8), leaf(1, 2, keys, 8), leaf(1, 2, keys, 8), mask

    calls = check_gradients(attention, example(9, 11), example(150, 600))
    assert largest_argument(calls) <= 150 * 600  # The mask, and no scores.


def test_gradients_of_attention_with_dropout():
    def attention(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, dropout_p=0.25, is_causal=True, scale=0.5)

    def drawn(q, k, v):
        scores = (q @ k.mT * 0.5).masked_fill(~torch.ones(length, length).tril().bool(), -torch.inf)
        return (scores.softmax(-1) * kept / 0.75) @ v

    ours, calls = compiled(attention, dynamic=True)
    for length in (5, 530):
        operands = leaf(1, 2, length, 8), leaf(1, 2, length, 8), leaf(1, 2, length, 16)
        results = with_gradients(ours, *operands)
        (kept,) = (x for x in calls[-1][1] if getattr(x, "dtype", None) is torch.bool)
        assert_same(results, with_gradients(drawn, *operands), 1e-4)
    assert kept.float().mean() == pytest.approx(0.75, abs=0.01)


def test_a_checkpoint_does_not_draw_again():
    ours, _ = compiled(lambda x: checkpoint(lambda x: functional.dropout(x.exp(), 0.5).exp(), x, use_reentrant=False))
    result = ours(x := leaf(200))
    assert 60 < (result == 1).sum() < 140
    assert_same(torch.autograd.grad(result.sum(), x)[0], result * result.log(), 1e-4)


def test_gradients_of_a_convolutional_network_and_its_running_moments():
    layers = nn.Conv2d(3, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.GroupNorm(2, 4)
    model = nn.Sequential(*layers, nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1))
    check_gradients(model, [leaf(2, 3, 20, 24)], [leaf(5, 3, 26, 30)])


def test_gradients_of_padding_by_edges_and_by_wrapping():
    def padded(x):
        return functional.pad(x, (2, -1, 0, 3), "replicate") * functional.pad(x, (0, 1, 2, 1), "circular")

    check_gradients(padded, [leaf(1, 2, 3, 4)])


def test_a_bag_of_embeddings_says_that_it_has_no_gradient():
    with pytest.raises(Exception, match="embedding_bag: it has no gradient here"):
        compiled(lambda ids, table: functional.embedding_bag(ids, table))[0](torch.tensor([[1, 2]]), leaf(3, 4))


@pytest.mark.parametrize(
    "settings",
    [
        ([3, 3], [2, 2], [1, 1], [1, 1], True),
        ([2, 3], [3, 1], [0, 1], [1, 2], False),
        ([17, 16], [1, 1], [8, 8], [1, 1], False),
    ],
)
def test_the_gradient_of_max_pooling(settings):
    x = torch.randn(2, 3, 10, 13).round()
    pooled, choices = functional.max_pool2d(x, *settings, return_indices=True)
    grad = torch.randn_like(pooled)
    kernel = tw.jit(lambda grad, x, choices: gradients.max_pool(2, grad, x, *settings, choices))
    assert_same(kernel(grad, x, choices), torch.ops.aten.max_pool2d_with_indices_backward(grad, x, *settings, choices))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("channels", "groups"), [(4, 4), (4, 2), (12, 2)], ids=["depthwise", "few", "many"])
def test_the_gradient_of_a_filter(channels, groups, transposed):
    x, weight = torch.randn(2, channels, 7, 9), torch.randn(12, channels // groups, 3, 2)
    grad = torch.randn_like(functional.conv2d(x, weight, None, (2, 1), 1, (1, 2), groups))
    settings = None, [2, 1], [1, 1], [1, 2], transposed, [0, 0], groups, [False, True, False]
    operands = (x, grad, weight) if transposed else (grad, x, weight)
    kernel = tw.jit(lambda grad, x, weight: gradients.convolution(grad, x, weight, *settings)[1])
    assert_same(kernel(*operands), torch.ops.aten.convolution_backward(*operands, *settings)[1])


def test_the_gradient_of_max_pooling_is_no_scatter():
    arguments = torch.empty(4, 64, 56, 56), torch.empty(4, 64, 112, 112), torch.empty(4, 64, 56, 56, dtype=torch.int64)
    kernel = tw.jit(lambda grad, x, choices: gradients.max_pool(2, grad, x, 3, 2, 1, 1, False, choices))
    assert kernel.compile(*arguments).profile(*arguments).time_us < 120


class Losses(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norms = nn.Embedding(11, 8, padding_idx=2), nn.Sequential(nn.RMSNorm(8), nn.LayerNorm(8))

    def forward(self, tokens, labels):
        logits = functional.silu(self.norms(self.table(tokens))) @ self.table.weight.T
        return torch.stack(
            [
                functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=1),
                functional.cross_entropy(logits.mT, labels, torch.arange(11.0), label_smoothing=0.1),
                functional.cross_entropy(logits[0], labels[0], reduction="none")[1],
                functional.cross_entropy(logits[0, 0], labels[0, 0], reduction="sum"),
                functional.binary_cross_entropy_with_logits(logits[..., 0], labels / 10),
                functional.mse_loss(logits[..., 1], labels / 10),
            ]
        )


def test_gradients_of_a_tied_embedding_norms_and_losses():
    check_gradients(Losses(), *(torch.randint(11, (2, *shape)).unbind() for shape in ((3, 5), (4, 9))))


def test_weights_are_neither_saved_nor_copied_for_the_backward_pass():
    model = nn.Sequential(nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 32))
    (forward, _), (_, arguments) = check_gradients(model, [leaf(2, 32)])
    assert max(result.type.shape[0] for result in forward.signature.results) == 2
    assert all(x.is_contiguous() for x in arguments)


@pytest.mark.parametrize("foreach", [True, False])
def test_one_program_takes_every_step_of_adamw_in_place(foreach):
    start = [torch.randn(shape) for shape in ((5, 7), (7,), (7,), (), (3, 2))]
    ours, theirs = (
        torch.optim.AdamW([x.clone() for x in start], 0.1 if foreach else torch.tensor(0.1), foreach=foreach)
        for _ in range(2)
    )
    step, calls = compiled(ours.step, fullgraph=False)
    for number in range(3):
        gradients = [torch.randn_like(x) for x in start]
        for each, take_step in ((ours, step), (theirs, theirs.step)):
            if not foreach:  # Only then does torch take a tensor for the rate, which a schedule may change.
                each.param_groups[0]["lr"].fill_(0.1 / (number + 1))
            for parameter, gradient in zip(each.param_groups[0]["params"], gradients, strict=True):
                parameter.grad = gradient.clone()
            take_step()
        assert_same(ours.param_groups[0]["params"], theirs.param_groups[0]["params"])
    assert_same(ours.state_dict()["state"], theirs.state_dict()["state"])
    (program,) = {program for program, _ in calls}
    assert len(calls) == 3
    assert not program.signature.results
    assert program.profile(*calls[0][1]).launches <= 4
    assert str(program.graph).count("call pow") <= 2


def test_clipping_the_norm_of_gradients():
    ours, theirs = ([torch.zeros(shape, requires_grad=True) for shape in ((5, 7), (7,))] for _ in range(2))
    for a, b in zip(ours, theirs, strict=True):
        a.grad = torch.randn_like(a)
        b.grad = a.grad.clone()
    clip, _ = compiled(nn.utils.clip_grad_norm_)
    assert_same(clip(ours, 0.5, foreach=True), nn.utils.clip_grad_norm_(theirs, 0.5))
    assert_same([x.grad for x in ours], [x.grad for x in theirs])


def test_fine_tuning_gives_pytorchs_losses():
    fine_tune = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fine_tune.py"))["fine_tune"]
    sizes = {"vocab_size": 30, "hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 16}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.5)
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0.0
    tokens = torch.randint(30, (2, 6))
    batch = {"input_ids": tokens, "attention_mask": (tokens > 5).long()}
    torch._dynamo.reset()
    model = transformers.BertForSequenceClassification(config).train()
    losses, profiles = fine_tune(model, batch, torch.tensor([0, 1]), 3)
    assert losses[2] < losses[0] * 0.99  # A hundred times what the example lets them differ by.
    assert len(profiles) == 3
