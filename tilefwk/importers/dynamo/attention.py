"""Attention with dropout, or with values of another width than the keys, as one op with a gradient.

On the CPU, torch would spell those out, and keep up to three tensors of scores for the backward pass. This runs on the
fused kernels, and keeps only what dropout drew. The two ops only carry their arguments to their rules.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import redispatch_function

from tilefwk.importers.corrections import AsInEager
from tilefwk.importers.private import is_subclass_instance

_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? kept, float p, bool causal, float? scale"
_FORWARD, _BACKWARD = "tilefwk_import::attention", "tilefwk_import::attention_backward"


def _results(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> Any:
    return q.new_empty((*q.shape[:-1], v.shape[-1])), q.new_empty(q.shape[:-1], dtype=torch.float32)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.settings = inputs[5:]


def _gradients(ctx: Any, grad: torch.Tensor, _: Any) -> Any:
    return *torch.ops.tilefwk_import.attention_backward(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 5


torch.library.define(_FORWARD, f"({_ARGUMENTS}) -> (Tensor, Tensor)")
torch.library.define(_BACKWARD, f"(Tensor grad, Tensor out, Tensor lse, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)")
torch.library.register_fake(_FORWARD, _results)
torch.library.register_fake(_BACKWARD, lambda *arguments: tuple(x.new_empty(x.shape) for x in arguments[3:6]))
torch.library.register_autograd(_FORWARD, _gradients, setup_context=_save)


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """torch keeps operands that broadcast, a mask that wants a gradient, and DTensors, which need a sharding rule."""
    operands, shared = (query, key, value), 1 if enable_gqa else 2
    is_fused_by_torch = not dropout_p and key.shape[-1] == value.shape[-1]
    if is_fused_by_torch or any(x.ndim != 4 or is_subclass_instance(x) for x in operands):
        return NotImplemented
    if query.shape[:shared] != key.shape[:shared] or key.shape[:2] != value.shape[:2]:
        return NotImplemented
    if attn_mask is not None and attn_mask.requires_grad:
        return NotImplemented
    if torch.is_autocast_enabled(device := query.device.type):
        query, key, value = (x.to(torch.get_autocast_dtype(device)) for x in operands)
    scores = (*query.shape[:-1], key.shape[2])
    kept = torch.native_dropout(query.new_empty(scores), dropout_p, True)[1] if dropout_p else None
    return torch.ops.tilefwk_import.attention(query, key, value, attn_mask, kept, dropout_p, is_causal, scale)[0]


class WithFusedAttention(AsInEager):
    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function is functional.multi_head_attention_forward:
            with self:
                return redispatch_function(function, types, args, kwargs or {})
        result = NotImplemented
        if function is functional.scaled_dot_product_attention:
            result = _attention(*args, **kwargs or {})
        return super().__torch_function__(function, types, args, kwargs) if result is NotImplemented else result
