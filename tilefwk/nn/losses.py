"""Losses."""

from __future__ import annotations

import math
from typing import SupportsFloat

import tilefwk as tw
from tilefwk.nn.common import TensorLike, floats, shaped, to, wide

_LABEL_BLOCK = 256


def cross_entropy(
    logits: TensorLike,
    target: TensorLike,
    weight: TensorLike = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: SupportsFloat = 0.0,
) -> tw.Tensor:
    """-log_softmax(logits) at each target, for logits of [classes] or [batch, classes, ...].

    An integer `target` names a class, and lacks that axis. A float one has a probability for each class.
    """
    source, target, smoothing = floats(logits), tw.asarray(target), float(label_smoothing)
    if reduction not in ("none", "mean", "sum"):
        raise tw.UnsupportedError(f'reduction is "none", "mean" or "sum", not {reduction!r}')
    if not 0 <= smoothing <= 1:
        raise tw.UnsupportedError(f"label_smoothing is from 0 to 1, not {smoothing}")
    if target.dtype is tw.bool_:
        raise tw.DTypeError("a target is of integers or of floats, not bool; convert with astype")
    if not source.ndim:
        raise tw.ShapeError("logits must have the axes [classes] or [batch, classes, ...], but its shape is []")
    axis = min(1, source.ndim - 1)
    names = ["batch"] * axis + ["classes"] + [f"d{number}" for number in range(1, source.ndim - 1)]
    sizes = dict(zip(names, source.shape, strict=True))
    count, others = sizes["classes"], {name: size for name, size in sizes.items() if name != "classes"}
    target = shaped("target", target, **(sizes if target.dtype.is_float else others))
    weights = tw.ones(count) if weight is None else wide(shaped("weight", weight, classes=count))
    by_class = weights.reshape(count, *[1] * (source.ndim - axis - 1))

    peak = tw.max(wide(source), axis, keepdims=True, initial=-math.inf)
    shifted = wide(source) - peak
    log_total = tw.log(tw.sum(tw.exp(shifted), axis, keepdims=True))

    def against(shares: tw.Tensor) -> tw.Tensor:
        """The sum of `shares * -log_softmax`, in the same pass over the logits as `log_total`."""
        whole = tw.sum(shares, axis - source.ndim, keepdims=True)
        return log_total * whole - tw.sum(shares * shifted, axis, keepdims=True)

    spread = smoothing / max(count, 1)
    if target.dtype.is_float:
        losses = against(by_class * (wide(target) * (1 - smoothing) + spread))
        counted = tw.ones_like(losses)
    else:
        labels = tw.expand_dims(to(target, tw.int32 if target.dtype.itemsize < 4 else target.dtype), axis=axis)
        classes, is_kept = _classes_of(labels, count, ignore_index), labels != ignore_index
        counted = wide(is_kept) if weight is None else tw.where(is_kept, weights[classes], 0)
        losses = counted * (log_total + (peak - wide(tw.take_along_axis(source, classes, axis))))
        if smoothing:
            losses = losses * (1 - smoothing) + against(by_class) * spread
        losses = tw.where(is_kept, losses, 0)
    if reduction == "none":
        return to(tw.squeeze(losses, axis), source.dtype)
    return to(tw.sum(losses) / tw.sum(counted) if reduction == "mean" else tw.sum(losses), source.dtype)


def _classes_of(labels: tw.Tensor, count: int, ignore_index: int) -> tw.Tensor:
    """As int32, with 0 for those that are ignored. A gather alone would count a negative label from the end."""
    flat = labels.reshape(labels.numel())
    classes = tw.empty(flat.shape, tw.int32)
    for start in tw.loop(0, flat.shape[0], _LABEL_BLOCK, parallel=True):  # The cores check, so the host need not wait.
        block = flat[start : start + _LABEL_BLOCK]
        kept = tw.where(block == ignore_index, 0, block)
        for label in (int(tw.min(kept, initial=0)), int(tw.max(kept, initial=0))):
            if not 0 <= label < count:
                raise tw.BoundsError(f"target {label} is none of the {count} classes, nor ignore_index, {ignore_index}")
        classes[start : start + _LABEL_BLOCK] = to(kept, tw.int32)
    return classes.reshape(labels.shape)
