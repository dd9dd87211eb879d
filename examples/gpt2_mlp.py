"""The MLP of distilgpt2's first block, with its real weights, compiled once for any number of tokens.

Needs the `examples` extra, and downloads the model (350 MB) from huggingface.co. `--pto-cpu` also builds the emitted
C++ against the vendor's headers and runs that, which needs the `pto` extra.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import tilefwk as tw
from tilefwk import nn
from tilefwk.testing import assert_close

WIDTH, HIDDEN = 768, 3072


@tw.jit
def mlp(
    x: tw.Tensor[tw.float32, "tokens", WIDTH],
    gain: tw.Tensor[tw.float32, WIDTH],
    shift: tw.Tensor[tw.float32, WIDTH],
    w_up: tw.Tensor[tw.float32, WIDTH, HIDDEN],
    b_up: tw.Tensor[tw.float32, HIDDEN],
    w_down: tw.Tensor[tw.float32, HIDDEN, WIDTH],
    b_down: tw.Tensor[tw.float32, WIDTH],
):
    hidden = nn.gelu(nn.layer_norm(x, gain, shift) @ w_up + b_up, approximate="tanh")
    return x + (hidden @ w_down + b_down)


def load(tokens):
    """The embeddings of some tokens, and the weights in the order that `mlp` takes them."""
    with safe_open(hf_hub_download("distilbert/distilgpt2", "model.safetensors"), "numpy") as model:
        x = model.get_slice("transformer.wte.weight")[:tokens] + model.get_slice("transformer.wpe.weight")[:tokens]
        names = [f"{layer}.{part}" for layer in ("ln_2", "mlp.c_fc", "mlp.c_proj") for part in ("weight", "bias")]
        return x, [model.get_tensor(f"transformer.h.0.{name}") for name in names]


def check(kernel, x, weights):
    result = kernel(x, *weights)
    x, gain, shift, w_up, b_up, w_down, b_down = (array.astype(np.float64) for array in (x, *weights))
    h = ((x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * gain + shift) @ w_up + b_up
    expected = x + 0.5 * h * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h * h * h))) @ w_down + b_down
    assert_close(result, expected, rtol=1e-5, atol=1e-4)
    print(f"{kernel.options.backend}, {len(x)} tokens: at most {np.abs(result - expected).max():.1e} from float64")


if __name__ == "__main__":
    x, weights = load(1000)
    for tokens in (1, 37, 1000):
        check(mlp, x[:tokens], weights)
    print(f"{mlp.compile_count} compile")
    if "--pto-cpu" in sys.argv:
        check(mlp.compile().with_options(backend="pto-cpu"), x[:37], weights)
