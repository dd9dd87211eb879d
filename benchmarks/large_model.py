"""Import and profile Qwen3-14B's architecture from the meta device, so that none of its weights is ever in memory.

    python -m benchmarks.large_model [--layers N]

It reports CPU time, which other jobs disturb less than wall time. Latency is modelled, not measured.
"""

from __future__ import annotations

import argparse
import sys
import time
from contextlib import contextmanager

import torch
import transformers

import tilefwk as tw
from benchmarks.models import export, peak_bytes, text_inputs

SIZES = {
    "vocab_size": 151_936,
    "hidden_size": 5120,
    "intermediate_size": 17_408,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
SHAPES = ((1, 1), (1, 512))
MOST_SECONDS, MOST_BYTES = 60, 2 * 10**9


@contextmanager
def step(name):
    """Prints a row. What is put in the list is its modelled time."""
    start, modelled = time.process_time(), []
    yield modelled
    cost = f"{time.process_time() - start:.0f} | {peak_bytes() / 2**20:,.0f}"
    print(f"| {name} | {cost} | {''.join(f'{us / 1000:.1f}' for us in modelled)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=40)
    config = transformers.Qwen3Config(**SIZES, num_hidden_layers=parser.parse_args().layers, use_cache=False)
    print("| Step | CPU, s | Peak memory so far, MiB | Modelled, ms |\n|---|--:|--:|--:|")
    start = time.process_time()
    with step("`torch.export`, with building the model"), torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        exported = export(model, text_inputs(2, 16))
    with step("`from_torch`"):
        program = tw.from_torch(exported)
    for batch, length in SHAPES:
        with step(f"`profile` at {batch}x{length}") as modelled:
            modelled.append(program.profile(**text_inputs(batch, length)).time_us)
    seconds = time.process_time() - start
    print(f"\n{model.num_parameters() / 1e9:.1f} billion weights, {len(program.tiles.kernels)} kernels")
    if seconds > MOST_SECONDS or peak_bytes() > MOST_BYTES:
        sys.exit(f"that is over {MOST_SECONDS} s or {MOST_BYTES / 1e9:.0f} GB")


if __name__ == "__main__":
    main()
