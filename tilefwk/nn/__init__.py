"""Neural-network kernels with PyTorch's meanings, written in the public language only.

They are plain functions. In a kernel they are compiled with it; called on arrays they compute at once.
"""

from tilefwk.nn.activations import gelu, log_softmax, silu, softmax, swiglu
from tilefwk.nn.attending import attention, paged_attention
from tilefwk.nn.caching import update_kv_cache
from tilefwk.nn.experts import grouped_matmul, moe_combine, moe_dispatch, moe_route
from tilefwk.nn.layers import embedding, layer_norm, linear, quantize, rms_norm, scaled_matmul
from tilefwk.nn.rotary import rope

__all__ = [
    "attention",
    "embedding",
    "gelu",
    "grouped_matmul",
    "layer_norm",
    "linear",
    "log_softmax",
    "moe_combine",
    "moe_dispatch",
    "moe_route",
    "paged_attention",
    "quantize",
    "rms_norm",
    "rope",
    "scaled_matmul",
    "silu",
    "softmax",
    "swiglu",
    "update_kv_cache",
]
