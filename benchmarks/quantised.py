"""Quantised weights against float16, in decoding layers of seeded sizes. All times are modelled.

python -m benchmarks.quantised [--count 60] [--seed 0]
"""

import argparse
import bisect
import random
from collections import defaultdict

import tilefwk as tw
from benchmarks.spellings import half, time_us
from tilefwk import nn

_WIDTHS = 2048, 2560, 3072, 3584, 4096, 5120, 6144, 7168, 8192, 11008, 12288, 14336
_BANDS = {"Up to 16 Mi": 16 << 20, "Up to 40 Mi": 40 << 20, "More": 1 << 30}


def over_float16(rows: int, outputs: int, inputs: int) -> tuple[float, ...]:
    """For int8 with a scale for each output, and for int4 in groups of 128."""
    x, shape = half(rows, inputs), (outputs, inputs)
    plain, kinds = time_us(nn.linear, x, half(*shape)), {tw.int8: 1, tw.int4: inputs // 128}
    return tuple(
        time_us(nn.quantized_linear, x, tw.Tensor(dtype, shape), half(outputs, groups)) / plain
        for dtype, groups in kinds.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options, found = parser.parse_args(), defaultdict(list)
    picker = random.Random(f"{options.seed} layers")
    for _ in range(options.count):
        rows, (outputs, inputs) = round(2 ** picker.uniform(0, 6)), picker.choices(_WIDTHS, k=2)
        found[bisect.bisect_left([*_BANDS.values()], outputs * inputs)].append(over_float16(rows, outputs, inputs))
    print("| Weights | Layers | int8: faster in | Over float16 | int4 in groups: faster in | Over float16 |")
    print("|---|--:|--:|--:|--:|--:|")
    for band, layers in sorted(found.items()):
        kinds = zip(*layers, strict=True)
        cells = (f"{sum(ratio < 1 for ratio in each)} | {min(each):.2f} to {max(each):.2f}" for each in kinds)
        print(f"| {[*_BANDS][band]} | {len(layers)} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
