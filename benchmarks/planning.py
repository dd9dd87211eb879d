"""How well the planner chooses: its plan against the best of its candidates, on the timing model, at random shapes.

python -m benchmarks.planning [--count 200] [--seed 0]
"""

import argparse
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import tilefwk as tw
from tilefwk import nn
from tilefwk.ir.graph import Choice
from tilefwk.passes import candidates

CLOSE = 1.1
_MOST_PRODUCTS = 4e10
_MOST_ELEMENTS = 3e7

Problem = tuple[str, Callable[..., Any], list[tw.Tensor]]


def _size(picker: random.Random, most: int) -> int:
    """Evenly spread in its logarithm. Half of the sizes are round."""
    size = int(math.exp(picker.uniform(math.log(4), math.log(most))))
    return max(size, -(-size // 64) * 64 if size > 64 and picker.random() < 0.5 else 0)


def _matmul(picker: random.Random) -> Problem:
    while True:
        m, n, k = _size(picker, 8192), _size(picker, 16384), _size(picker, 65536)
        if m * n * k <= _MOST_PRODUCTS and max(m, n) * k <= _MOST_ELEMENTS:
            break
    dtype = picker.choice([tw.float16, tw.float16, tw.float32, tw.int8])
    if picker.random() < 0.5:
        return "a @ b", lambda a, b: a @ b, [tw.Tensor(dtype, [m, k]), tw.Tensor(dtype, [k, n])]
    return "a @ b.T", lambda a, b: a @ b.T, [tw.Tensor(dtype, [m, k]), tw.Tensor(dtype, [n, k])]


def _reduction(picker: random.Random) -> Problem:
    while math.prod(shape := [_size(picker, 1 << 20), _size(picker, 1 << 20)]) > _MOST_ELEMENTS:
        pass
    function, axis = picker.choice([tw.sum, tw.max, nn.softmax]), picker.choice([0, 1])
    x = tw.Tensor(picker.choice([tw.float16, tw.float32]), shape)
    return f"{function.__name__} along {axis}", lambda x: function(x, axis=axis), [x]


def problems(count: int, seed: int) -> Iterator[Problem]:
    picker = random.Random(seed)
    return ((_reduction if number % 2 else _matmul)(picker) for number in range(count))


def times_us(function: Callable[..., Any], arguments: list[tw.Tensor]) -> tuple[float, dict[str, float]]:
    """That of the planner's choice, and that of each candidate."""
    program = tw.jit(function).compile(*arguments)
    found = candidates(program.graph, program.tiles.target)
    graphs = {name: replace(program.graph, choices=(Choice(work, name),)) for work in found for name in found[work]}
    each = {name: program.with_graph(graph).profile(*arguments).time_us for name, graph in graphs.items()}
    return program.profile(*arguments).time_us, each


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options, ratios = parser.parse_args(), []
    for name, function, arguments in problems(options.count, options.seed):
        chosen, each = times_us(function, arguments)
        ratios.append(chosen / min([chosen, *each.values()]))
        if ratios[-1] > CLOSE:
            given = ", ".join(f"{argument.dtype}{list(argument.shape)}" for argument in arguments)
            best = min(each, key=each.__getitem__)
            print(f"{name} of {given}: {chosen:.1f} us, {ratios[-1]:.2f} times {best}", flush=True)
    close = sum(ratio <= CLOSE for ratio in ratios)
    print(f"| Problems | Within {CLOSE} times the best candidate | Worst, over the best |\n|--:|--:|--:|")
    print(f"| {len(ratios)} | {close} | {max(ratios):.2f} |")


if __name__ == "__main__":
    main()
