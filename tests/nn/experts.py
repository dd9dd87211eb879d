"""The meanings of the kernels for mixtures of experts, in plain PyTorch."""

import torch
import torch.nn.functional as F


def quantized(x):
    scale = (x.float().abs().amax(-1) / 127).clamp(min=2.0**-126)
    return (x.float() / scale[:, None]).round().to(torch.int8), scale


def routed(logits, normalize):
    weights, experts = (each[:, :3] for each in logits.softmax(-1).sort(descending=True, stable=True))
    return weights / weights.sum(-1, keepdim=True) if normalize else weights, experts


def routed_by_groups(logits, bias=None, k=3, groups=4):
    """`k` experts from the better half of the groups: as in DeepSeek-V3 with a bias, and as in DeepSeek-V2 without."""
    scores = logits.softmax(-1) if bias is None else logits.sigmoid()
    keys = (scores if bias is None else scores + bias).unflatten(-1, (groups, -1))
    merits = keys.topk(1 if bias is None else 2).values.sum(-1)
    losers = merits.sort(descending=True, stable=True).indices[..., groups // 2 :, None]
    losers = losers.expand(*losers.shape[:-1], keys.shape[-1])
    experts = keys.scatter(-2, losers, -torch.inf).flatten(-2).sort(descending=True, stable=True).indices[..., :k]
    return 2.5 * F.normalize(scores.gather(-1, experts), p=1, dim=-1), experts


def mixed_experts(x, w1, w2, mixing, experts, w1_scale=None, w2_scale=None):
    def product(rows, weight, scale):
        if scale is None:
            return torch.einsum("tki,tkoi->tko", rows, weight[experts])
        values, by_token = quantized(rows.flatten(0, 1))
        restored = (values * by_token[:, None].double()).view_as(rows)
        return torch.einsum("tki,tkoi->tko", restored, (weight * scale[..., None])[experts])

    gate, up = product(x[:, None].expand(-1, experts.shape[1], -1), w1, w1_scale).chunk(2, -1)
    return torch.einsum("tko,tk->to", product(F.silu(gate) * up, w2, w2_scale), mixing)


def dispatched(x, experts):
    order = experts.flatten().argsort(stable=True)
    return x[order // 2], experts.flatten().bincount(minlength=6), order.argsort().view_as(experts)


def grouped(x, weights, sizes, bias=None):
    products = [rows @ weight for rows, weight in zip(x[: sizes.sum()].split(sizes.tolist()), weights, strict=True)]
    total = torch.cat(products) + (0 if bias is None else bias.repeat_interleave(sizes, 0))
    return F.pad(total, (0, 0, 0, len(x) - sizes.sum()))
