"""Which keys a query sees, and how their products become scores."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import tilefwk as tw
from tilefwk.nn.common import is_off

# An elementwise function of the scores and of an operand, such as a mask, that has their shape.
Edit: TypeAlias = tuple[Callable[[tw.Tensor, tw.Tensor], tw.Tensor], tw.Tensor]
NO_WINDOW = (-1, -1)
_WIDEST = 1 << 30  # Of a side of a window. Positions are int32, and must not wrap around when it is added.


class Scoring(NamedTuple):
    """The query at position p sees the keys from p - `left` to p + `right`. None is no limit."""

    scale: Any
    softcap: float | None = None  # At run time it may be 0, which is none too.
    left: int | None = None
    right: int | None = None

    def visible(self, first: Any, count: Any, keys: Any) -> tuple[Any, Any]:
        """The range of the keys that any of `count` queries sees, from position `first` on."""
        start = 0 if self.left is None else max(first - self.left, 0)
        return start, keys if self.right is None else min(first + count + self.right, keys)

    def mirrored(self) -> Scoring:
        """Says which queries a key is seen by."""
        return self._replace(left=self.right, right=self.left)

    def scaled(self, products: tw.Tensor) -> tw.Tensor:
        cap = self.softcap
        scores: tw.Tensor = tw.tanh(products * (self.scale / cap)) * cap if cap else products * self.scale
        return scores

    def through_cap(self, gradient: tw.Tensor, products: tw.Tensor) -> tw.Tensor:
        """From the gradient of the scores to that of the scaled products."""
        if self.softcap:
            gradient = gradient * (1 - tw.square(self.scaled(products) / self.softcap))
        return gradient

    def windowed(self, scores: tw.Tensor, positions: tw.Tensor, first_key: Any) -> tw.Tensor:
        """`positions` are those of the rows."""
        keys, rows = tw.arange(scores.shape[1]) + first_key, positions[:, None]
        if self.left is not None:
            scores = masked(scores, keys >= rows - self.left)
        return scores if self.right is None else masked(scores, keys <= rows + self.right)


def scoring_of(dim: Any, scale: Any, causal: object, window_size: tuple[int, int], softcap: float | None) -> Scoring:
    """From flash-attn's arguments, where -1 and 0 switch things off."""
    if isinstance(causal, float) or (isinstance(causal, int) and causal not in (0, 1)):
        raise tw.DTypeError(
            f"causal is True or False, not {causal}; there is no dropout_p or max_seqlen, so pass options by keyword"
        )
    if len(window_size) != 2 or min(window_size) < -1:
        raise tw.ShapeError(f"window_size is (left, right), each a count of keys or -1 for all, not {window_size}")
    if softcap is not None and softcap < 0:
        raise tw.ShapeError(f"softcap is the greatest score, or 0 for none, so it cannot be {softcap}")
    left, right = (None if side == -1 else min(side, _WIDEST) for side in window_size)
    factor = tw.maximum(dim, 1) ** -0.5 if scale is None else scale
    return Scoring(factor, None if is_off(softcap) else softcap, left, 0 if causal else right)


def masked(scores: tw.Tensor, mask: tw.Tensor) -> tw.Tensor:
    result: tw.Tensor = tw.where(mask, scores, -math.inf) if mask.dtype is tw.bool_ else scores + mask
    return result


def group_size(heads: Any, kv_heads: Any) -> Any:
    if kv_heads == 0 or heads % kv_heads != 0:
        raise tw.ShapeError(f"{heads} query heads cannot share {kv_heads} key heads evenly")
    return heads // kv_heads
