"""`einsum`, `tensordot` and `vecdot` against NumPy, on whole numbers, whose sums are exact."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
from tests.frontend.harness import nodes_of
from tests.ops.table import ALL
from tests.passes.support import launches_run, verified, whole
from tilefwk.ir.graph.ops import Matmul

EINSUMS = {
    "ij,jk": [(3, 4), (4, 5)],
    "ij,kj->ki": [(3, 4), (5, 4)],
    "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
    "bqhd, bkhd -> bqkh": [(2, 4, 3, 5), (2, 6, 3, 5)],
    "ijk,kjl->li": [(2, 3, 4), (4, 3, 5)],
    "ij,jk,kl->il": [(3, 4), (4, 5), (5, 2)],
    "bi,oij,bj->bo": [(2, 3), (4, 3, 5), (2, 5)],
    "...ij,...jk": [(2, 1, 3, 4), (5, 4, 2)],
    "i...,i...->...": [(3, 4), (3, 1)],
    "ij,jk->ik": [(3, 1), (4, 5)],
    "ij,jk->k": [(3, 4), (4, 5)],
    "ab,bc->ac": [(3, 0), (0, 5)],
    "ij,j": [(3, 4), (4,)],
    "i,i": [(7,), (7,)],
    "i,j": [(3,), (4,)],
    ",ij->ji": [(), (3, 4)],
    "bA": [(3, 4)],
    "ii": [(4, 4)],
    "iji,j->i": [(3, 4, 3), (4,)],
    "iii->i": [(3, 3, 3)],
}


def operands(shapes, dtype=np.float32):
    return [whole(*shape, seed=seed).astype(np.int32).astype(dtype) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("subscripts", EINSUMS)
def test_einsum(subscripts):
    arrays = operands(EINSUMS[subscripts])
    program = verified(tw.jit(lambda arrays: tw.einsum(subscripts, *arrays)), arrays)
    assert_array_equal(program(arrays), np.einsum(subscripts, *arrays), strict=True)


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_einsum_of_every_dtype(dtype):
    for subscripts, shapes in EINSUMS.items():
        arrays = operands(shapes, dtype.numpy)
        result = tw.einsum(subscripts, *arrays)
        is_summed = len(arrays) > 1 and subscripts not in ("i,j", ",ij->ji")
        wanted = tw.int32 if dtype is tw.int8 and is_summed else dtype
        wide = [array.astype(np.float32 if dtype.is_float else wanted.numpy) for array in arrays]
        assert_array_equal(result.numpy(), np.einsum(subscripts, *wide).astype(wanted.numpy), subscripts, strict=True)
        assert not np.shares_memory(result.numpy(), arrays[0])


def test_einsum_over_symbolic_sizes_is_one_matmul():
    @tw.jit
    def scores(q: tw.Tensor[tw.float16, "B", "S", 2, 16], k: tw.Tensor[tw.float16, "C", "T", 2, 16]):
        return tw.einsum("bqhd,bkhd->bhqk", q, k)

    q, k = operands([(3, 20, 2, 16), (3, 9, 2, 16)], np.float16)
    assert_array_equal(scores(q, k), np.einsum("bqhd,bkhd->bhqk", q, k))
    assert all(kernel.vector is None for kernel in scores.compile().tiles.kernels)
    assert launches_run(scores.compile(), q, k) == 1
    with pytest.raises(tw.ShapeError, match="'b' has size 3 in one place and 2 in another"):
        scores(q, k[:2])


def test_einsum_takes_the_cheap_order():
    square, thin = tw.Tensor(tw.float16, [512, 512]), tw.Tensor(tw.float16, [512, 8])
    graph = tw.jit(lambda a, b, c: tw.einsum("ij,jk,kl", a, b, c), backend="eager").compile(square, square, thin).graph
    assert [node.output.shape for node in nodes_of(graph, Matmul)] == [(512, 8)] * 2


def test_float16_dot_products_accumulate_in_float32():
    a, b = np.float16([300, 300]), np.float16([300, -299])
    assert tw.einsum("i,i", a, b).item() == tw.vecdot(a, b).item() == 300


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint32])
def test_tensordot_and_vecdot(dtype):
    def products(xp, a, b):
        dots = xp.vecdot(a, b[0, :, :1], axis=-2), xp.vecdot(a[0], b[..., 0])
        return xp.tensordot(a, b), xp.tensordot(a, b, ((2, 0), (1, -1))), xp.tensordot(a[0], b[0], 0), *dots

    a, b = operands([(2, 4, 4), (4, 4, 2)], dtype)
    a, b = a * 9, b * 9  # Integers wrap around.
    for result, expected in zip(tw.jit(lambda a, b: products(tw, a, b))(a, b), products(np, a, b), strict=True):
        assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int16, np.uint32, np.int64])
def test_matmul_of_integers_that_the_cube_lacks(dtype):
    def products(a, b):
        return a @ b, a[0, 0, 0] @ b, a @ b[0, :, 0], a[0, 0, 0] @ b[0, :, 0], a[..., :0] @ b[:, :0]

    a, b = ((x * 77).astype(dtype) for x in operands([(2, 1, 3, 4), (3, 4, 5)], np.int64))  # They wrap around.
    for result, expected in zip(tw.jit(products)(a, b), products(a, b), strict=True):
        assert_array_equal(result, expected, strict=True)
    with pytest.raises(tw.DTypeError, match="convert the operands"):
        tw.matmul(a, b, out_dtype=tw.float32)


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda x: tw.einsum("ij,jk", x), "for 2 operands, but there are 1"),
        (lambda x: tw.einsum("ijk", x), r"name 3 axes, but the shape is \[3, 4\]"),
        (lambda x: tw.einsum("i1", x), "a letter for each axis"),
        (lambda x: tw.einsum("ij->ii", x), "name 'i' only once"),
        (lambda x: tw.einsum("ij->k", x), "only if an operand does"),
        (lambda x: tw.einsum("i...->i", x), "needs a ... too"),
        (lambda x: tw.einsum("ii", x[:1]), "equal sizes, not 1 and 4"),
        (lambda x: tw.einsum("ij,jk", x, x), "'j' has size 4 in one place and 3 in another"),
        (lambda x: tw.tensordot(x, x[:1].T, ([0], [1])), "sizes 3 and 1"),
        (lambda x: tw.tensordot(x, x, -1), "a count from 0 up"),
        (lambda x: tw.vecdot(x, x[:, :1]), "sizes 4 and 1"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(tw.ShapeError, match=words):
        call(whole(3, 4))
