"""Layers that keep a state of fixed size in place of a cache: the gated delta rule, and its short convolution."""

from __future__ import annotations

import math
from typing import Any

import tilefwk as tw
from tilefwk.nn.activations import silu
from tilefwk.nn.attending.scoring import group_size
from tilefwk.nn.common import TensorLike, floats, shaped, to, wide

_CHUNK = 64
_LEAST_GATE = -104  # Its exp is 0 already. A lower one would swamp the others in a running sum, and -inf make it NaN.


def gated_delta_rule(
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    g: TensorLike,
    beta: TensorLike,
    scale: float | None = None,
    initial_state: TensorLike = None,
) -> tuple[tw.Tensor, tw.Tensor]:
    """`gated_delta_rule_step` for each token of [batch, seq, heads, dim]. Gives the outputs and the last state.

    A chunk of tokens is a few matmuls. What each token writes to the state depends on what the chunk's earlier ones
    did, which is a triangular system; its inverse needs no state, so all the chunks find theirs at once.
    """
    q = shaped("q", floats(q), batch=None, seq=None, heads=None, dim=None)
    batch, length, key_heads, dim = q.shape
    k = shaped("k", floats(k), batch=batch, seq=length, heads=key_heads, dim=dim)
    v = shaped("v", floats(v), batch=batch, seq=length, heads=None, dim=None)
    heads, width = v.shape[2:]
    g, beta = (shaped(name, x, batch=batch, seq=length, heads=heads) for name, x in (("g", g), ("beta", beta)))
    group, scale = group_size(heads, key_heads), tw.maximum(dim, 1) ** -0.5 if scale is None else scale
    states = tw.zeros((batch, heads, dim, width))
    if initial_state is not None:
        states[...] = shaped("initial_state", initial_state, batch=batch, heads=heads, dim=dim, width=width)

    chunks = tw.ceil_div(length, _CHUNK)
    gates, strengths = tw.zeros((batch, chunks * _CHUNK, heads)), tw.empty((batch, heads, length))
    gates[:, :length], strengths[...] = tw.maximum(g, _LEAST_GATE), beta.mT
    by_chunk = gates.mT.reshape(batch, heads, chunks, _CHUNK)
    gates = tw.cumulative_sum(by_chunk, axis=-1).reshape(batch, heads, chunks * _CHUNK)
    solved, reads = (tw.empty((batch, heads, length, _CHUNK), v.dtype) for _ in range(2))
    for b in tw.loop(batch):
        for top in tw.loop(0, length, _CHUNK):
            for head in tw.loop(heads):
                some = slice(top, top + _CHUNK)
                queries, keys = q[b, some, head // group], k[b, some, head // group]
                count, strength = keys.shape[0], strengths[b, head, some]
                gate, order = gates[b, head, some][:count], tw.arange(count)
                decay = tw.exp(tw.where(order <= order[:, None], gate[:, None] - gate, -math.inf))
                overlaps = tw.matmul(keys, keys.mT, out_dtype=tw.float32) * decay * strength[:, None]
                reads[b, head, some, :count] = tw.matmul(queries, keys.mT, out_dtype=tw.float32) * decay
                solved[b, head, some, :count] = unit_triangular_inverse(overlaps, _CHUNK) * strength

    out = tw.empty_like(v)
    for b in tw.loop(batch):
        for head in tw.loop(heads):
            state = states[b, head] * 1
            for top in tw.loop(0, length, _CHUNK):
                some = slice(top, top + _CHUNK)
                queries, keys = q[b, some, head // group], k[b, some, head // group]
                count, rounded = keys.shape[0], to(state, k.dtype)
                gate, last = gates[b, head, some][:count, None], gates[b, head, top + _CHUNK - 1]
                errors = wide(v[b, some, head]) - _product(keys, rounded) * tw.exp(gate)
                writes = _product(solved[b, head, some, :count], errors)
                state = state * tw.exp(last) + _product(keys.mT, writes * tw.exp(last - gate))
                own = _product(reads[b, head, some, :count], writes)
                out[b, some, head] = (_product(queries, rounded) * tw.exp(gate) + own) * scale
            states[b, head] = state
    return out, states


def _product(a: tw.Tensor, b: tw.Tensor) -> tw.Tensor:
    return tw.matmul(a, to(b, a.dtype), out_dtype=tw.float32)


def unit_triangular_inverse(matrix: tw.Tensor, most_rows: Any) -> tw.Tensor:
    """The inverse of the identity plus what lies below the diagonal, from that of diagonal blocks that double in size.

    The series in powers of the matrix takes as many products, but its terms grow like binomials where keys are alike.
    """
    order = tw.arange(matrix.shape[-1])

    def between_halves(half: int) -> tw.Tensor:
        block = order // half
        part: tw.Tensor = tw.where((block[:, None] == block + 1) & (block % 2 == 0), -matrix, 0)
        return part

    inverse: tw.Tensor = tw.where(order[:, None] == order, 1, between_halves(1))
    half = 2
    while half < most_rows:
        inverse = inverse + inverse @ (between_halves(half) @ inverse)
        half *= 2
    return inverse


def gated_delta_rule_step(
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    g: TensorLike,
    beta: TensorLike,
    state: TensorLike,
    scale: float | None = None,
) -> tw.Tensor:
    """One token of [batch, heads, dim]. `state`, of [batch, heads, dim, width], changes in place.

    It decays by exp(g), and then moves what it recalls for `k` a share `beta` of the way to `v`. `q` reads the result.
    """
    q = shaped("q", floats(q), batch=None, heads=None, dim=None)
    batch, key_heads, dim = q.shape
    k, v = shaped("k", k, batch=batch, heads=key_heads, dim=dim), shaped("v", v, batch=batch, heads=None, dim=None)
    _, heads, width = v.shape
    g, beta = shaped("g", g, batch=batch, heads=heads), shaped("beta", beta, batch=batch, heads=heads)
    state = shaped("state", floats(state), batch=batch, heads=heads, dim=dim, width=width)
    group, scale = group_size(heads, key_heads), tw.maximum(dim, 1) ** -0.5 if scale is None else scale
    out = tw.empty_like(floats(v))
    for b in tw.loop(batch):
        for head in tw.loop(heads):
            query, key = (wide(x[b, head // group, :, None]) for x in (q, k))
            decayed = wide(state[b, head]) * tw.exp(wide(g[b, head]))
            written = decayed + key * ((wide(v[b, head]) - tw.sum(decayed * key, axis=0)) * wide(beta[b, head]))
            out[b, head], state[b, head] = tw.sum(written * query, axis=0) * scale, written
    return out


def causal_conv1d_update(
    x: TensorLike, conv_state: TensorLike, weight: TensorLike, bias: TensorLike = None, activation: Any = None
) -> tw.Tensor:
    """One token of a depthwise causal convolution, for `x` of [batch, channels] and `weight` of [channels, taps].

    `conv_state`, of [batch, channels, at least taps - 1], holds the last inputs, oldest first. It moves on in place.
    """
    x = shaped("x", floats(x), batch=None, channels=None)
    batch, channels = x.shape
    weight = shaped("weight", weight, channels=channels, taps=None)
    state = shaped("conv_state", conv_state, batch=batch, channels=channels, inputs=None)
    taps, kept = weight.shape[1], state.shape[2]
    if not 1 <= taps <= kept + 1:
        raise tw.ShapeError(f"a weight of {taps} taps needs the last {taps - 1} inputs, but conv_state holds {kept}")
    if activation not in (None, "silu", "swish"):
        raise tw.UnsupportedError(f"activation is None, 'silu' or 'swish', not {activation!r}")
    inputs = [*(state[..., at].copy() for at in range(kept)), to(x, state.dtype)]
    total: Any = sum(wide(inputs[tap - taps]) * wide(weight[:, tap]) for tap in range(taps))
    for at in range(kept):
        state[..., at] = inputs[at + 1]
    if bias is not None:
        total = total + wide(shaped("bias", bias, channels=channels))
    return to(total if activation is None else silu(total), x.dtype)
