"""Qwen3-Next as one program for every batch and length, with its linear attention on `nn.gated_delta_rule`.

transformers goes through the chunks of a text in a Python loop, so torch traces it for one count of chunks. A kernel
in that function's place keeps the loop. The model here is small, with random weights.
"""

from unittest import mock

import torch
import transformers
from transformers.models.qwen3_next import modeling_qwen3_next as modeling

import tilefwk as tw
from tilefwk import nn

config = transformers.Qwen3NextConfig(
    vocab_size=96,
    hidden_size=32,
    num_hidden_layers=2,
    layer_types=["linear_attention", "full_attention"],
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    linear_num_key_heads=2,
    linear_key_head_dim=16,
    linear_num_value_heads=4,
    linear_value_head_dim=16,
    num_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=16,
    shared_expert_intermediate_size=16,
    initializer_range=0.2,
    use_cache=False,
)
Keys = tw.Tensor[tw.float32, "B", "S", config.linear_num_key_heads, config.linear_key_head_dim]
Values = tw.Tensor[tw.float32, "B", "S", config.linear_num_value_heads, config.linear_value_head_dim]
Gates = tw.Tensor[tw.float32, "B", "S", config.linear_num_value_heads]


@tw.jit
def delta_rule(q: Keys, k: Keys, v: Values, g: Gates, beta: Gates):
    return nn.gated_delta_rule(q, k, v, g, beta)


delta_rule_op = tw.torch_op("example::delta_rule", delta_rule)


def chunked(query, key, value, g, beta, initial_state=None, **_):
    assert initial_state is None, "to resume from a cache, give the kernel the state as well"
    q, k = modeling.l2norm(query.float()), modeling.l2norm(key.float())
    out, state = delta_rule_op(q, k, value.float(), g.float(), beta.float())
    return out.to(query.dtype), state


def compile_model(model):
    dynamic = {0: torch.export.Dim("batch", max=64), 1: torch.export.Dim("length", max=4096)}
    with torch.no_grad(), mock.patch.object(modeling, "torch_chunk_gated_delta_rule", chunked):
        exported = torch.export.export(model, (torch.zeros(2, 8, dtype=torch.int64),), dynamic_shapes=(dynamic,))
    return tw.from_torch(exported)


def main():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    program = compile_model(model)
    for shape in ((1, 1), (2, 70)):
        tokens = torch.randint(config.vocab_size, shape)
        torch.testing.assert_close(program(tokens).logits, model(tokens).logits, rtol=1e-4, atol=1e-4)
        print(f"{shape[0]} x {shape[1]} tokens: the same logits as PyTorch's")


if __name__ == "__main__":
    main()
