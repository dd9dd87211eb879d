"""Mamba-2 as transformers loads it, small and with random weights: one exported program for any count of chunks.

It is not among the tests because torch takes about half a minute to trace it with a dynamic length.
"""

import torch
import transformers

import tilefwk as tw

CONFIG = transformers.Mamba2Config(
    vocab_size=96,
    hidden_size=32,
    num_hidden_layers=1,
    state_size=16,
    num_heads=4,
    head_dim=16,
    n_groups=2,
    chunk_size=16,
    initializer_range=0.2,
    use_cache=False,
)


def main():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIG).eval().requires_grad_(False)
    # The model branches on whether it pads its last chunk, and torch on whether there are several. Here both hold.
    example, dynamic = torch.zeros(2, 37, dtype=torch.int64), dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    program = tw.from_torch(torch.export.export(model, (example,), dynamic_shapes=(dynamic,)))
    for shape in ((1, 19), (3, 70), (2, 201)):
        tokens = torch.randint(CONFIG.vocab_size, shape)
        torch.testing.assert_close(program(tokens).logits, model(tokens).logits, rtol=1e-4, atol=1e-4)
        print(f"{shape[0]} x {shape[1]} tokens: the same logits as PyTorch's")


if __name__ == "__main__":
    main()
