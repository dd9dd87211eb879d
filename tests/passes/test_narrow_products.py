"""Floats of 8 and 4 bits on a cube that takes them as they are."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
from tests.passes.support import every_plan, instruction_names, instructions, launches, verified, whole, with_plan
from tests.vendor.support import sim_and_emulator
from tilefwk import nn, sim, tiles
from tilefwk.target import Space
from tilefwk.target.chips import TARGETS

E4M3, E5M2, E2M1, SCALE = tw.float8_e4m3fn, tw.float8_e5m2, tw.float4_e2m1fn, tw.float8_e8m0fnu


def linear(a, a_scale, w, w_scale):
    return nn.block_scaled_matmul(a, w.mT, a_scale, w_scale.mT, tw.float32)


def operands(m, n, k, dtypes=(E4M3, E4M3)):
    """Those of `linear`, and its exact result."""
    found = [
        (
            whole(rows, k, dtype=dtype.numpy, seed=seed),
            (2 ** (whole(rows, k // 32, seed=seed) // 2)).astype(SCALE.numpy),
        )
        for seed, (rows, dtype) in enumerate(zip((m, n), dtypes, strict=True))
    ]
    a, w = (np.float64(elements) * np.float64(scales).repeat(32, 1) for elements, scales in found)
    return (*found[0], *found[1]), a @ w.T


def products(program):
    found = (each for each in instructions(program) if each.name.startswith("matmul"))
    return {(each.name.removesuffix("_acc"), each.operands[1].dtype, each.operands[2].dtype) for each in found}


def test_a_plain_matmul_takes_the_bytes_as_they_lie():
    a, w, bias = whole(2, 37, 90, dtype=E4M3.numpy), whole(45, 90, dtype=E5M2.numpy), whole(45)
    program = verified(tw.jit(lambda a, w, bias: a @ w.T + bias, target="950PR"), a, w, bias)
    assert_array_equal(program(a, w, bias), np.float64(a) @ np.float64(w).T + bias)
    assert products(program) == {("matmul_bias", E4M3, E5M2)}
    assert all(kernel.vector is None for kernel in program.tiles.kernels)


def test_a_product_is_narrowed_by_the_vector_unit():
    a = whole(40, 64, dtype=E4M3.numpy)
    program = verified(tw.jit(lambda a: (a @ a.T).astype(E5M2), target="950PR"), a)
    assert_array_equal(np.float32(program(a)), np.float32((np.float32(a) @ np.float32(a).T).astype(E5M2.numpy)))
    assert instruction_names(program).isdisjoint({"shrs", "shls", "and"})


@pytest.mark.parametrize(
    ("dtypes", "product"),
    [
        ((E4M3, E5M2), ("matmul_mx", E4M3, E5M2)),
        ((E2M1, E2M1), ("matmul_mx", tw.int8, tw.int8)),
        ((E4M3, E2M1), ("matmul", tw.bfloat16, tw.bfloat16)),
    ],
    ids=str,
)
def test_the_cube_scales_operands_of_one_size(dtypes, product):
    arguments, expected = operands(37, 70, 192, dtypes)
    program = verified(tw.jit(linear, target="950PR"), *arguments)
    assert_array_equal(program(*arguments), expected)
    assert products(program) == {product}
    assert product[0] == "matmul" or len(launches(program)) == 1


@sim_and_emulator
def test_one_program_serves_every_size(backend):
    """K may end inside a pair of blocks, have more scales than L1 holds at once, or be 0."""
    specs = (tw.Tensor(dtype, [rows, cols]) for rows in "MN" for dtype, cols in ((E4M3, "K"), (SCALE, "S")))
    program = tw.jit(linear, target="950PR", backend=backend).compile(*specs)
    for sizes in ((37, 70, 160), (1, 1, 32), (3, 18, 4192), (3, 5, 0)):
        arguments, expected = operands(*sizes)
        assert_array_equal(program(*arguments), expected)


def test_every_plan_gives_the_same():
    arguments, expected = operands(20, 40, 2080, (E2M1, E2M1))
    plans = dict(every_plan(tw.jit(linear, target="950PR"), *arguments, of="matmul"))
    assert any("K split" in name for name in plans)
    for name, program in plans.items():
        assert_array_equal(program(*arguments), expected, name)


def test_a_core_takes_several_tiles_that_start_on_any_fractal():
    """They are 240 x 112, and each loads its own scales."""
    arguments, expected = operands(1300, 1830, 160, (E5M2, E4M3))
    assert_array_equal(tw.jit(linear, target="950PR")(*arguments), expected)


@pytest.fixture
def on_two_cores(monkeypatch):
    """So that each takes several tiles of a small product."""
    monkeypatch.setitem(TARGETS, "950PR", replace(TARGETS["950PR"], cube_cores=2))
    return tw.jit(linear, target="950PR")


@pytest.mark.parametrize(("k", "dtype"), [(1024, E4M3), (4640, E2M1)], ids=str)
def test_strips_drain_in_turn_while_the_next_scales_load(on_two_cores, k, dtype):
    """The longer K has more scales than L1 holds at once. The smaller product has no second strip."""
    specs = (tw.Tensor(each, [rows, cols]) for rows in ("M", "N") for each, cols in ((dtype, k), (SCALE, k // 32)))
    program = with_plan(on_two_cores.compile(*specs), "tiles of 256 x 256")
    assert sum(slot.space is Space.L0C for kernel in program.tiles.kernels for slot in kernel.slots) == 2
    for n in (700, 5):
        arguments, expected = operands(250, n, k, (dtype, dtype))
        assert_array_equal(program(*arguments), expected)


@pytest.mark.parametrize(("operand", "dtype"), [("A", E4M3), ("B", E2M1)], ids=str)
def test_a_kept_operand_keeps_its_scales(on_two_cores, operand, dtype):
    arguments, expected = operands(300, 530, 1120, (dtype, dtype))
    program = with_plan(on_two_cores.compile(*arguments), f"tiles of 128 x 256, {operand} kept in L1")
    assert_array_equal(program(*arguments), expected)


def test_two_products_in_one_launch_keep_their_own_scales():
    (first, expected), (second, other) = operands(40, 70, 1088), operands(300, 20, 192)
    program = verified(tw.jit(lambda *x: (linear(*x[:4]), linear(*x[4:])), target="950PR"), *first, *second)
    for pair in zip(program(*first, *second), (expected, other), strict=True):
        assert_array_equal(*pair)
    assert len(launches(program)) == 1


def test_a_nan_scale_spoils_only_its_own_row():
    (a, a_scale, w, w_scale), expected = operands(4, 5, 96)
    a_scale[2, 0], expected[2] = np.nan, np.nan
    assert_array_equal(tw.jit(linear, target="950PR")(a, a_scale, w, w_scale), expected)


def test_scales_at_another_address_are_a_hazard():
    arguments, _ = operands(16, 16, 64)
    program = tw.jit(linear, target="950PR").compile(*arguments).tiles
    (kernel,) = program.kernels
    slots = (replace(each, addresses=(2048,)) if each.space is Space.L0A_MX else each for each in kernel.slots)
    moved = replace(program, kernels=(replace(kernel, slots=tuple(slots)),))
    arrays = (*arguments, np.zeros((16, 16), np.float32))
    with pytest.raises(tw.HazardError, match="scales of 'left' are read at L0A_MX byte 0"):
        sim.run(moved, {each.name: array for each, array in zip(moved.signature.buffers, arrays, strict=True)}, {})


def test_explicit_tiles():
    @tiles.kernel(target="950PR")
    def kernel(a, a_scale, w, w_scale, out):
        staged = [tiles.load(each, "L1") for each in (a, w.T, a_scale, w_scale.T)]
        in_l0 = [tiles.extract(*pair) for pair in zip(staged, ("L0A", "L0B", "L0A_MX", "L0B_MX"), strict=True)]
        tiles.store(out, tiles.matmul_mx(*in_l0, "L0C"))

    arguments, expected = operands(20, 40, 128)
    kernel(*arguments, out := np.zeros((20, 40), np.float32))
    assert_array_equal(out, expected)
