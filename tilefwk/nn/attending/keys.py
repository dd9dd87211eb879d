"""Where one head's keys and values lie: in rows, in pages, or at the rows that an index names."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import tilefwk as tw
from tilefwk.nn.common import to, wide


class KeyBlock(Protocol):
    def products(self, queries: tw.Tensor) -> tw.Tensor:
        """Of each query with each key, in float32."""

    def mixed(self, weights: tw.Tensor) -> tw.Tensor:
        """The values, summed with each row of weights, in float32."""


class Keys(Protocol):
    @property
    def width(self) -> Any:
        """Of a value."""

    def block(self, first: Any, count: Any) -> KeyBlock: ...


class KeyRows(NamedTuple):
    k: tw.Tensor
    v: tw.Tensor

    @property
    def width(self) -> Any:
        return self.v.shape[-1]

    def block(self, first: Any, count: Any) -> KeyRows:
        return KeyRows(self.k[first:][:count], self.v[first:][:count])

    def products(self, queries: tw.Tensor) -> tw.Tensor:
        return tw.matmul(queries, self.k.mT, out_dtype=tw.float32)

    def mixed(self, weights: tw.Tensor) -> tw.Tensor:
        return tw.matmul(to(weights, self.v.dtype), self.v, out_dtype=tw.float32)


class Dropout(NamedTuple):
    """Which weights stay, after the softmax, and what they are multiplied by."""

    kept: tw.Tensor
    gain: Any

    def part(self, key: Any) -> Dropout:
        return Dropout(self.kept[key], self.gain)

    def applied(self, weights: tw.Tensor) -> tw.Tensor:
        result: tw.Tensor = tw.where(self.kept[:, : weights.shape[1]], weights * self.gain, 0)
        return result


class DroppedKeys(NamedTuple):
    """For one block of queries. A key that is dropped still counts in the softmax, but its value is left out."""

    rows: KeyRows
    dropout: Dropout

    @property
    def width(self) -> Any:
        return self.rows.width

    def block(self, first: Any, count: Any) -> DroppedKeys:
        return DroppedKeys(self.rows.block(first, count), self.dropout.part((..., slice(first, None))))

    def products(self, queries: tw.Tensor) -> tw.Tensor:
        return self.rows.products(queries)

    def mixed(self, weights: tw.Tensor) -> tw.Tensor:
        return self.rows.mixed(self.dropout.applied(weights))


class KeyPages(NamedTuple):
    """`k` and `v` are [pages, page_size, dim], and `table` lists a sequence's pages. The cube reads them in place.

    A block starts where a page does.
    """

    k: tw.Tensor
    v: tw.Tensor
    table: tw.Tensor
    first: Any = 0
    size: Any = 0

    @property
    def width(self) -> Any:
        return self.v.shape[-1]

    def block(self, first: Any, count: Any) -> KeyPages:
        return KeyPages(self.k, self.v, self.table, first, count)

    def products(self, queries: tw.Tensor) -> tw.Tensor:
        found, page_size = tw.empty((queries.shape[0], self.size)), self.k.shape[1]
        for top in tw.loop(0, self.size, page_size):
            own = found[:, top : top + page_size]
            own[...] = tw.matmul(queries, self.k[self.page(top), : own.shape[1]].mT, out_dtype=tw.float32)
        return found

    def mixed(self, weights: tw.Tensor) -> tw.Tensor:
        rounded, total, page_size = to(weights, self.v.dtype), tw.zeros((weights.shape[0], self.width)), self.k.shape[1]
        for top in tw.loop(0, self.size, page_size):
            own = rounded[:, top : top + page_size]
            total = total + tw.matmul(own, self.v[self.page(top), : own.shape[1]], out_dtype=tw.float32)
        return total

    def page(self, top: Any) -> Any:
        """The one that starts `top` keys into the block."""
        return tw.get_tensor_data(self.table, [(self.first + top) // self.k.shape[1]])


class ScaledPages(NamedTuple):
    """Pages of integers, and scales of the same shape. The vector cores widen a block to `dtype` for the cube."""

    pages: KeyPages
    k_scale: tw.Tensor
    v_scale: tw.Tensor
    dtype: tw.DataType

    @property
    def width(self) -> Any:
        return self.pages.width

    def block(self, first: Any, count: Any) -> KeyRows:
        pages, page_size = self.pages.block(first, count), self.k_scale.shape[1]
        k, v = (tw.empty((count, cache.shape[-1]), self.dtype) for cache in (pages.k, pages.v))
        for top in tw.loop(0, count, page_size):
            rows = pages.page(top), slice(k[top : top + page_size].shape[0])
            k[top : top + page_size] = wide(pages.k[rows]) * self.k_scale[rows]
            v[top : top + page_size] = wide(pages.v[rows]) * self.v_scale[rows]
        return KeyRows(k, v)


class ChosenKeys(NamedTuple):
    """The rows of `kv` that `indices` name. A value is the first `width` features of its key."""

    kv: tw.Tensor
    indices: tw.Tensor
    width: Any

    def block(self, first: Any, count: Any) -> KeyRows:
        chosen = self.indices[first:][:count]
        rows = tw.where(chosen[:, None] >= 0, tw.take(self.kv, tw.maximum(chosen, 0), axis=0), 0)
        return KeyRows(rows, rows[:, : self.width])
