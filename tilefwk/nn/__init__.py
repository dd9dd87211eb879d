"""Neural-network kernels with PyTorch's meanings, written in the public language, but for convolution.

They are plain functions. In a kernel they are compiled with it; called on arrays they compute at once.
"""

from tilefwk.nn.activations import gelu, log_softmax, logcumsumexp, silu, softmax, swiglu
from tilefwk.nn.attending.backward import attention_backward
from tilefwk.nn.attending.dense import attention
from tilefwk.nn.attending.latent import mla_decode, mla_prolog
from tilefwk.nn.attending.paged import paged_attention, varlen_attention
from tilefwk.nn.attending.sparse import sparse_attention, topk_indexer
from tilefwk.nn.caching import update_kv_cache
from tilefwk.nn.experts.dispatch import moe_combine, moe_dispatch
from tilefwk.nn.experts.products import fused_experts, grouped_matmul
from tilefwk.nn.experts.routing import moe_route
from tilefwk.nn.layers import add_rms_norm_quantize, embedding, layer_norm, linear, quantize, rms_norm, scaled_matmul
from tilefwk.nn.losses import cross_entropy
from tilefwk.nn.microscaling import block_scaled_matmul, quantize_mx
from tilefwk.nn.quantized import quantized_linear
from tilefwk.nn.recurrent import causal_conv1d_update, gated_delta_rule, gated_delta_rule_step
from tilefwk.nn.rotary import rope
from tilefwk.nn.sampling import sample
from tilefwk.nn.windows.convolution import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from tilefwk.nn.windows.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from tilefwk.nn.windows.resizing import interpolate

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "add_rms_norm_quantize",
    "attention",
    "attention_backward",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "block_scaled_matmul",
    "causal_conv1d_update",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cross_entropy",
    "embedding",
    "fused_experts",
    "gated_delta_rule",
    "gated_delta_rule_step",
    "gelu",
    "grouped_matmul",
    "interpolate",
    "layer_norm",
    "linear",
    "log_softmax",
    "logcumsumexp",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mla_decode",
    "mla_prolog",
    "moe_combine",
    "moe_dispatch",
    "moe_route",
    "paged_attention",
    "quantize",
    "quantize_mx",
    "quantized_linear",
    "rms_norm",
    "rope",
    "sample",
    "scaled_matmul",
    "silu",
    "softmax",
    "sparse_attention",
    "swiglu",
    "topk_indexer",
    "update_kv_cache",
    "varlen_attention",
]
