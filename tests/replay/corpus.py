"""The programs that a replay compiles. They use only the public API, so that any revision can compile them."""

import json
import runpy
import sys
from functools import partial
from pathlib import Path

import tilefwk as tw
from tests.fuzz.programs import define
from tests.fuzz.tensors import generate
from tests.ops.table import ROWS, as_tuple
from tests.speed.cases import CASES

EXAMPLES = Path(__file__).parents[2] / "examples"


def compile_op(row, dtype):
    matrix = tw.Tensor[dtype, "M", "N"]

    def kernel(x: matrix, y: matrix, i: tw.Tensor[tw.int32, "M", "N"]):
        return as_tuple(row.ours(x, y, i))

    return tw.jit(kernel).compile()


def compile_random(seed):
    program = generate(seed, control_flow=seed % 2 == 1)
    return tw.jit(define(program, tw), target=program.target).compile()


def programs(seeds):
    """Each program's name, and a function that compiles it."""
    for row in ROWS:
        yield from ((f"op {row.name} {dtype}", partial(compile_op, row, dtype)) for dtype in row.dtypes)
    for path in sorted(EXAMPLES.glob("*.py")):
        if "tw.jit" in path.read_text(encoding="utf-8"):
            kernels = {name: each for name, each in runpy.run_path(str(path)).items() if isinstance(each, tw.Kernel)}
            yield from ((f"example {path.stem} {name}", kernel.compile) for name, kernel in kernels.items())
    yield from ((f"speed {name}", case.program) for name, case in CASES.items())
    yield from ((f"fuzz {seed}", partial(compile_random, seed)) for seed in range(seeds))


def tile_text(compile_program):
    try:
        return str(compile_program().tiles)
    except tw.Error as error:
        return f"refused: {type(error).__name__}\n"


if __name__ == "__main__":
    output, seeds, only = sys.argv[1:]
    texts = {name: tile_text(build) for name, build in programs(int(seeds)) if only in name}
    Path(output).write_text(json.dumps(texts), encoding="utf-8")
