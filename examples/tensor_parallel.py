"""A Llama layer split over chips with DTensor. Each rank runs our programs, and its process group joins them.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/tensor_parallel.py
"""

import copy

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaDecoderLayer, LlamaRotaryEmbedding

CONFIG = LlamaConfig(
    hidden_size=128, intermediate_size=256, num_attention_heads=8, num_key_value_heads=4, attn_implementation="sdpa"
)
PLAN = {  # Each rank has some of the heads and some of the hidden units, so a layer sums over ranks twice.
    **{f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
    "self_attn.o_proj": RowwiseParallel(),
    "mlp.gate_proj": ColwiseParallel(),
    "mlp.up_proj": ColwiseParallel(),
    "mlp.down_proj": RowwiseParallel(),
}


def run(layer, x):
    """The result, and the gradients of the input and of each weight."""
    rotations = LlamaRotaryEmbedding(CONFIG)(x, torch.arange(x.shape[1])[None])
    result = layer(x, position_embeddings=rotations)
    gradients = torch.autograd.grad(result.square().mean(-1).sum(), [x, *layer.parameters()])
    return result, [each.full_tensor() if isinstance(each, DTensor) else each for each in gradients]


def main():
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)  # Every rank draws the same weights and inputs.
    whole = LlamaDecoderLayer(CONFIG, layer_idx=0)
    layer = parallelize_module(copy.deepcopy(whole), mesh, PLAN)

    times = []
    options = {"on_call": lambda program, arguments: times.append(program.profile(*arguments).time_us)}
    layer.compile(backend="tilefwk", fullgraph=True, options=options)
    x = torch.randn(2, 37, CONFIG.hidden_size, requires_grad=True)
    torch.testing.assert_close(run(layer, x), run(whole, x), rtol=1e-4, atol=1e-4)
    if dist.get_rank() == 0:
        print(f"Forward and backward on {mesh.size()} ranks match PyTorch on one.")
        print(f"A rank runs {len(times)} programs, modelled at {sum(times):.0f} us without the collectives.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
