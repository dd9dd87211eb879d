"""Rotary embeddings."""

from __future__ import annotations

import tilefwk as tw
from tilefwk.nn.common import TensorLike, floats, wide


def rope(x: TensorLike, cos: TensorLike, sin: TensorLike, interleaved: bool = False) -> tw.Tensor:
    """Rotate pairs of features. `cos` and `sin` have one column for each pair, and broadcast against `x`.

    With n columns, feature i is paired with i + n, or 2i with 2i + 1 if `interleaved`. Features from 2n on are kept.
    """
    source, cos, sin = floats(x), wide(cos), wide(sin)
    pairs, dim = cos.shape[-1], source.shape[-1]
    if 2 * pairs > dim:
        raise tw.ShapeError(f"cos has {pairs} columns, but {dim} features make only {dim // 2} pairs; pass one half")
    first = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    a, b = wide(source[..., first]), wide(source[..., second])
    out = tw.empty_like(source)
    out[..., first] = a * cos - b * sin
    out[..., second] = b * cos + a * sin
    out[..., 2 * pairs :] = source[..., 2 * pairs :]
    return out
