"""Writing to the paged KV cache."""

from __future__ import annotations

import tilefwk as tw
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
        rows = shaped(name, new, tokens=slots.shape[0], heads=heads, dim=dim)
        if skip_negative:
            _write_unless_negative(pages, rows, slots)
        else:
            pages[slots // page_size, slots % page_size] = rows


def _write_unless_negative(pages: tw.Tensor, rows: tw.Tensor, slots: tw.Tensor) -> None:
    page_size = pages.shape[1]
    for _ in tw.loop(1, parallel=True):  # One launch. Slots may repeat, so one core writes them in order.
        for token in tw.loop(slots.shape[0], parallel=False):
            slot = tw.get_tensor_data(slots, [token])
            if slot >= 0:
                pages[slot // page_size, slot % page_size] = rows[token]
