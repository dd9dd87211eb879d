"""Whatever the compiler prints, it reads back."""

import numpy as np
import pytest

import tilefwk as tw
from tests.fuzz.compare import arguments
from tests.fuzz.programs import define
from tests.fuzz.tensors import generate
from tilefwk.ir.text import parse_text


def softmax(x: tw.Tensor[tw.bfloat16, "M", "N"]):
    e = tw.exp(x - tw.max(x, axis=-1, keepdims=True))
    return e / tw.sum(e, axis=-1, keepdims=True)


def product(a: tw.Tensor[tw.int8, "B", "M", "K"], b: tw.Tensor[tw.int8, "N", "K"]):
    with tw.tiling(cube=(64, 64, 64), buffers=1):
        return {"c": tw.matmul(a, b.T)}


def ragged_sum(
    x: tw.Tensor[tw.float32, "B", "S", 64], lens: tw.Tensor[tw.int32, "B"], out: tw.Tensor[tw.float32, "B", 64]
):
    for b in tw.loop(x.shape[0]):
        n = tw.get_tensor_data(lens, [b])
        acc = tw.zeros([64], dtype=tw.float32)
        for s in tw.loop(0, n, 128, unroll=2):
            acc = acc + tw.sum(x[b, s : min(s + 128, n)], axis=0)
        if n > 0:
            out[b] = acc
    tw.print_tensor("sums", out)


def lookup(table: tw.Tensor[tw.float16, "V", 40], ids: tw.Tensor[tw.int32, "T"]):
    return tw.where(tw.isnan(rows := tw.take(table, ids, axis=0)), -np.inf, rows * -0.0)


@pytest.mark.parametrize("function", [softmax, product, ragged_sum, lookup])
def test_compiled_programs_round_trip(function):
    program = tw.jit(function).compile()
    for form in ("graph", "tiles"):
        ir = getattr(program, form)
        parsed = getattr(tw.parse(str(ir)), form)
        assert parsed == ir and str(parsed) == str(ir)


def test_random_programs_round_trip():
    for seed in range(12):
        source = generate(seed, control_flow=seed % 2 == 1)
        sizes = source.sizes[0]
        program = tw.jit(define(source, tw)).compile(*arguments(source, sizes, exact=False), sizes["n"])
        for ir in (program.graph, program.tiles):
            assert parse_text(str(ir)) == ir, seed
