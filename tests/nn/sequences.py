"""Inputs of the kernels over sequences, and their meanings in plain PyTorch."""

import torch
import torch.nn.functional as F


def plain_attention(q, k, v, first=0, window=(-1, -1), softcap=None, mask=None):
    """On [..., heads, seq, dim], with the first query at position `first`. Gives the log-sum-exp too."""
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    left, right = (torch.inf if side == -1 else side for side in window)
    ahead = torch.arange(k.shape[-2]) - torch.arange(q.shape[-2])[:, None] - first
    seen = (-left <= ahead) & (ahead <= right) & (True if mask is None else mask)
    any_seen = seen.any(-1, keepdim=True)
    weights = scores.masked_fill(~seen & any_seen, -torch.inf).softmax(-1) * any_seen
    return weights @ v, scores.masked_fill(~seen, -torch.inf).logsumexp(-1)


def with_forward(normal, q, k, v, **options):
    """The arguments of the backward pass."""
    out, lse = plain_attention(q.double(), k.double(), v.double(), **options)
    return normal(*out.shape) / 4, q, k, v, out.to(q.dtype), lse.float()


def gradients(dout, q, k, v, **options):
    inputs = [x.clone().requires_grad_() for x in (q, k, v)]
    with torch.enable_grad():
        return torch.autograd.grad(plain_attention(*inputs, **options)[0], inputs, dout)


def pages_of(lengths, page_size, *shapes):
    """Caches, their table and the lengths. What no sequence owns is NaN, and unused entries are out of range."""
    counts = [-(-length // page_size) for length in lengths]
    pages = iter(torch.randperm(sum(counts) + 2).tolist())
    caches = [torch.full((sum(counts) + 2, page_size, *shape), torch.nan) for shape in shapes]
    table = torch.full((len(lengths), max(counts)), 999, dtype=torch.int32)
    for b, length in enumerate(lengths):
        for start in range(0, length, page_size):
            table[b, start // page_size] = page = next(pages)
            for cache in caches:
                cache[page, : length - start].normal_()
    return *caches, table, torch.tensor(lengths, dtype=torch.int32)


def paged(normal, tokens, lengths, page_size=16):
    q, (k, v, *rest) = normal(tokens, 6, 24), pages_of(lengths, page_size, (2, 24), (2, 40))
    return q, k.to(q.dtype), v.to(q.dtype), *rest


def int8_pages(normal):
    q, k, v, *rest = paged(normal, 2, [37, 70])
    return q, *((x.nan_to_num() * 20).to(torch.int8) for x in (k, v)), *rest, torch.tensor([[1 / 16], [1 / 32]])


def sequences_in(cache, table, lengths):
    return [cache[table[b, : -(-n // cache.shape[1])]].flatten(0, 1)[:n] for b, n in enumerate(lengths.tolist())]


def split_at(x, bounds):
    return x.split(bounds.diff().tolist())


def ragged_attention(queries, keys, values, window=(-1, 0), **options):
    """On lists of [tokens, heads, dim]. Gives [tokens, heads, dim] and [heads, tokens]."""
    results = [
        plain_attention(*(x.transpose(0, 1) for x in (q, k, v)), len(k) - len(q), window, **options)
        for q, k, v in zip(queries, keys, values, strict=True)
    ]
    outs, sums = zip(*results, strict=True)
    return torch.cat(outs, 1).transpose(0, 1), torch.cat(sums, 1)


def decoded(q, k, v, table, lengths, **options):
    out, lse = ragged_attention(q.split(1), *(sequences_in(x, table, lengths) for x in (k, v)), **options)
    return out, lse.T


def latent_pages(normal):
    q, (cache, *rest) = normal(3, 5, 40), pages_of([37, 0, 1100], 64, (40,))
    return q, cache.to(q.dtype), *rest


def rotated(x, cos, sin, interleaved=False):
    part, rest = x[..., : 2 * cos.shape[-1]], x[..., 2 * cos.shape[-1] :]
    pairs = (part[..., ::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    turned = torch.complex(*pairs) * torch.complex(cos, sin)
    parts = [torch.view_as_real(turned).flatten(-2)] if interleaved else [turned.real, turned.imag]
    return torch.cat([*parts, rest], -1)


def prolog_inputs(normal):
    weights = normal(50, 24) / 8, normal(24, 3 * 28) / 16, normal(3, 20, 18) / 8, normal(50, 26) / 16
    small = (normal(*shape) / 2 for shape in ([24], [18], [5, 4], [5, 4]))
    return normal(5, 50), *weights, *small, normal(3, 4, 26), torch.randperm(12)[:5]


def prolog(x, w_dq, w_uq, w_uk, w_dkv, q_norm, kv_norm, cos, sin, cache, slots):
    q = (F.rms_norm(x @ w_dq, [24], q_norm, 1e-6) @ w_uq).view(5, 3, 28)
    absorbed, (latent, rest) = torch.einsum("thd,hdr->thr", q[..., :20], w_uk), (x @ w_dkv).split([18, 8], -1)
    key = torch.cat([F.rms_norm(latent, [18], kv_norm, 1e-6), rotated(rest, cos, sin)], -1)
    q = torch.cat([absorbed, rotated(q[..., 20:], cos[:, None], sin[:, None])], -1)
    return q, cache.flatten(0, 1).index_put((slots,), key).view_as(cache)


def chosen_rows(normal):
    """No index names row 0, which is NaN, and the last token has no key."""
    kv, indices = normal(400, 40), torch.randint(1, 400, (3, 270), dtype=torch.int32)
    kv[0], indices[1, 100:200], indices[2] = torch.nan, -1, -1
    return normal(3, 5, 40), kv, indices


def sparse(q, kv, indices):
    keys = [kv[own[own >= 0], None] for own in indices]
    out, lse = ragged_attention(q.split(1), keys, [each[..., :24] for each in keys])
    return out, lse.T


def best_keys(q, k, weights, count):
    scores = torch.einsum("bshk,bsh->bsk", torch.einsum("bshd,bkd->bshk", q, k).relu(), weights)
    hidden = torch.arange(k.shape[1]) > torch.arange(q.shape[1])[:, None] + k.shape[1] - q.shape[1]
    values, order = scores.masked_fill(hidden, -torch.inf).sort(descending=True, stable=True)
    return F.pad(order.masked_fill(values.isinf(), -1), (0, count), value=-1)[..., :count]


def delta_inputs(normal, *tokens):
    """The keys are alike, which is where a careless inverse fails."""
    k = F.normalize(normal(*tokens, 2, 24) + 2, dim=-1)
    gates = -normal(*tokens, 4).abs() / 32, (normal(*tokens, 4) + 1).sigmoid()
    return normal(*tokens, 2, 24) / 2, k, normal(*tokens, 4, 20) / 2, *gates, normal(tokens[0], 4, 24, 20).float() / 4


def delta_step(q, k, v, g, beta, state):
    q, k, state = q.repeat_interleave(2, 1), k.repeat_interleave(2, 1), state * g.exp()[..., None, None]
    error = v - torch.einsum("bhk,bhkv->bhv", k, state)
    state = state + torch.einsum("bhk,bhv,bh->bhkv", k, error, beta)
    return torch.einsum("bhk,bhkv->bhv", q, state) * q.shape[-1] ** -0.5, state


def delta_steps(*arguments):
    *sequences, state = arguments
    outs = []
    for token in zip(*(x.unbind(1) for x in sequences), strict=True):
        out, state = delta_step(*token, state)
        outs.append(out)
    return torch.stack(outs, 1), state


def convolved(x, state, weight, bias):
    inputs = torch.cat([state, x[..., None]], -1)
    return F.silu(F.conv1d(inputs, weight[:, None], bias, groups=len(weight))[..., -1]), inputs[..., 1:]
