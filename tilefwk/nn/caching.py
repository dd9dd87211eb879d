"""Writing to the paged KV cache."""

from __future__ import annotations

from tilefwk.frontend.ops.indexing import scatter_into
from tilefwk.ir.graph.ops import Scatter
from tilefwk.nn.common import TensorLike, shaped


def update_kv_cache(
    k_cache: TensorLike,
    v_cache: TensorLike,
    k: TensorLike,
    v: TensorLike,
    slots: TensorLike,
    skip_negative: bool = False,
) -> None:
    """Write `k` and `v`, of [tokens, kv_heads, dim], into paged caches. A slot is page * page_size + offset.

    A negative slot counts from the end, or with `skip_negative` marks a padding token, which is not written.
    """
    slots = shaped("slots", slots, tokens=None)
    for name, cache, new in (("k", k_cache, k), ("v", v_cache, v)):
        pages = shaped(f"{name}_cache", cache, pages=None, page_size=None, heads=None, dim=None)
        _, page_size, heads, dim = pages.shape
        key = slots // page_size, slots % page_size
        rows = shaped(name, new, tokens=slots.shape[0], heads=heads, dim=dim)
        scatter_into(pages, key, rows, Scatter(skip_negative=bool(skip_negative)))
