"""Floats of 8 and 4 bits. Expected values come from ml_dtypes."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import tilefwk as tw
from tests.passes.support import instructions, normal, verified, whole
from tests.vendor.support import needs_toolchain
from tilefwk import nn
from tilefwk.ir.packing import pack

ELEMENTS = [tw.float8_e4m3fn, tw.float8_e5m2, tw.float4_e2m1fn]
BYTES = [tw.float8_e4m3fn, tw.float8_e5m2, tw.float8_e8m0fnu]
each_dtype = pytest.mark.parametrize("dtype", [*ELEMENTS, tw.float8_e8m0fnu], ids=str)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def every(dtype):
    return np.arange(1 << dtype.bits, dtype=np.uint8).view(dtype.numpy)


def around_every(dtype):
    """Each value, each point halfway between two, their neighbours in float32, and what is out of range."""
    values = np.unique(np.float64(every(dtype)))
    points = np.float32([*values, *(values[1:] + values[:-1]) / 2, 464, 61440, 7, 3e38, 1e-45, 0, np.inf])
    near = np.concat([points, np.nextafter(points, np.float32(0)), np.nextafter(points, np.float32(np.inf))])
    near = near[~np.isnan(near)]
    return np.concat([near, -near, np.float32([np.nan])])


def assert_same(found, wanted):
    assert found.dtype == wanted.dtype
    found, wanted = np.float64(found), np.float64(wanted)
    assert_array_equal(found, wanted, strict=True)
    assert_array_equal(np.signbit(found[wanted == 0]), np.signbit(wanted[wanted == 0]))


def check_casts(dtype, **options):
    def kernel(codes, x):
        return codes.astype(tw.float32), x.astype(dtype), x.astype(dtype).astype(tw.float32)

    codes, x = every(dtype), around_every(dtype)
    wanted = np.float32(codes), x.astype(dtype.numpy), np.float32(x.astype(dtype.numpy))
    for pair in zip(tw.jit(kernel, **options)(codes, x), wanted, strict=True):
        assert_same(*pair)


@each_dtype
@pytest.mark.parametrize("options", [{"backend": "eager"}, {"target": "910B2"}, {"target": "950PR"}], ids=str)
def test_every_code_and_every_rounding(dtype, options):
    check_casts(dtype, **options)


@needs_toolchain
@pytest.mark.parametrize(("dtype", "target"), [(tw.float8_e4m3fn, "910B2"), (tw.float4_e2m1fn, "950PR")], ids=str)
def test_casts_through_the_device_headers(dtype, target):
    check_casts(dtype, backend="pto-cpu", target=target)


@each_dtype
def test_moves_keep_the_dtype(dtype):
    def moves(xp, w, ids):
        joined = xp.concat([w, w], axis=1)
        return w[1:, 1::2], w.T, xp.flip(w, axis=1), w[ids], joined, xp.where(ids[:, None] > 0, w[:3], w[2:])

    w, ids = np.resize(every(dtype)[::-1], (5, 71)), np.int32([2, 0, 2])
    for pair in zip(verified(tw.jit(lambda *args: moves(tw, *args)), w, ids)(w, ids), moves(np, w, ids), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("dtype", ELEMENTS, ids=str)
def test_arithmetic_widens_first(dtype):
    def kernel(w, x):
        return w * w + 1, w * x, tw.sum(w, axis=0), tw.max(w), w > 0, tw.full((3,), 2.6, dtype)

    w, x = np.round(normal(9, 33) * 2).astype(dtype.numpy), normal(9, 33, dtype=np.float16)
    wide = np.float32(w)
    wanted = wide * wide + 1, np.float16(wide) * x, wide.sum(0), wide.max(), wide > 0, np.full(3, 2.6).astype(w.dtype)
    for found, expected in zip(tw.jit(kernel)(w, x), wanted, strict=True):
        assert_same(found, np.asarray(expected))


@each_dtype
def test_bitcasts(dtype):
    words = np.arange(256, dtype=np.uint8)
    codes = np.stack([words & 15, words >> 4], 1).ravel() if dtype.bits == 4 else words
    opened, back = tw.jit(lambda x: (y := tw.bitcast(x, dtype), tw.bitcast(y, tw.int32)))(words)
    assert_array_equal(opened.view(np.uint8), codes)
    assert_array_equal(back, words.view(np.int32))


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        (tw.float8_e4m3fn, tw.float8_e5m2, tw.float32),
        (tw.float4_e2m1fn, tw.float4_e2m1fn, tw.float32),
        (tw.float16, tw.float8_e4m3fn, tw.float16),
    ],
    ids=str,
)
def test_matmuls_run_at_16_bits(left, right, result):
    a, b = normal(37, 90).astype(left.numpy), normal(45, 90).astype(right.numpy)
    program = verified(tw.jit(lambda a, b: a @ b.T), a, b)
    found = program(a, b)
    assert found.dtype == result.numpy
    assert_allclose(found, np.float64(a) @ np.float64(b).T, 1e-3 if result is tw.float16 else 1e-5, 1e-5)
    assert {each.operands[1].dtype.bits for each in instructions(program) if each.name == "matmul"} == {16}


def test_only_rounding_to_nearest_is_taken():
    with pytest.raises(tw.DTypeError, match="only rounded to nearest"):
        tw.astype(tw.ones(3), tw.float8_e5m2, "floor")


@pytest.mark.parametrize("dtype", BYTES, ids=str)
def test_torch_tensors_are_shared(dtype):
    given = torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype.name))
    assert torch.from_dlpack(tw.from_dlpack(given)).data_ptr() == given.data_ptr()
    flipped = tw.jit(lambda x: tw.flip(x, axis=0))(given)
    assert flipped.dtype == given.dtype
    assert flipped.view(torch.uint8).tolist() == list(range(255, -1, -1))


@pytest.mark.parametrize("dtype", BYTES, ids=str)
def test_imported_casts_are_torchs(dtype):
    class Narrow(torch.nn.Module):
        def forward(self, x):
            return x.to(getattr(torch, dtype.name)).float()

    x = torch.from_numpy(around_every(dtype))
    assert_array_equal(tw.from_torch(torch.export.export(Narrow(), (x,)))(x), Narrow()(x))


@pytest.mark.parametrize("by_rows", [False, True])
@pytest.mark.parametrize("out_dtype", [torch.float32, torch.float8_e4m3fn], ids=str)
def test_scaled_mm(by_rows, out_dtype):
    class Linear(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.from_numpy(whole(48, 64)).to(torch.float8_e4m3fn))

        def forward(self, x, scale_a, scale_b):
            result = None if by_rows or out_dtype is torch.float32 else torch.tensor(4.0)
            narrow = x.to(torch.float8_e4m3fn)
            return torch._scaled_mm(narrow, self.weight.T, scale_a, scale_b, None, result, out_dtype).float()

    shapes = ((16, 1), (1, 48)) if by_rows else ((), ())
    arguments = torch.from_numpy(whole(16, 64)), *(torch.from_numpy(np.array(2 ** whole(*each))) for each in shapes)
    assert_array_equal(tw.from_torch(torch.export.export(Linear(), arguments))(*arguments), Linear()(*arguments))


@pytest.mark.parametrize(
    ("dtype", "is_swizzled", "names_layout"),
    [(tw.float4_e2m1fn, True, False), (tw.float8_e4m3fn, True, True), (tw.float8_e4m3fn, False, True)],
    ids=str,
)
def test_scaled_mm_by_blocks(dtype, is_swizzled, names_layout, monkeypatch):
    """torch computes this only on a GPU, but has the swizzle that its tests use there."""
    from torch.testing._internal.common_quantized import to_blocked

    monkeypatch.setattr(torch.version, "hip", None if is_swizzled else "7.0")  # Only such a build takes plain scales.
    functional, held = torch.nn.functional, torch.float4_e2m1fn_x2 if dtype.bits == 4 else torch.float8_e4m3fn

    class Linear(torch.nn.Module):
        def forward(self, a, a_scale, w, w_scale):
            a, b = a.view(held), w.view(held).t()
            if not names_layout:
                return torch._scaled_mm(a, b, a_scale, w_scale, out_dtype=torch.float32)
            recipe, layout = functional.ScalingType.BlockWise1x32, functional.SwizzleType(int(is_swizzled))
            return functional.scaled_mm(a, b, a_scale, recipe, w_scale, recipe, layout, layout, None, torch.float32)

    rows, k = ((144, 48), 192) if is_swizzled else ((128, 128), 128)
    operands, arguments = [quantized_by_the_rule(normal(n, k) * np.exp(2 * normal(n, 1)), dtype) for n in rows], []
    for elements, scales in operands:
        codes = torch.from_numpy(scales.view(np.uint8))
        arguments += (
            torch.from_numpy(pack(elements).view(np.uint8)),
            (to_blocked(codes) if is_swizzled else codes).view(torch.float8_e8m0fnu),
        )
    a, w = (np.float64(elements) * np.float64(scales).repeat(32, 1) for elements, scales in operands)
    program = tw.from_torch(torch.export.export(Linear(), tuple(arguments)), target="950PR")
    assert_allclose(program(*arguments), a @ w.T, 1e-4, 1e-2)


def test_torch_has_two_float4_to_an_element():
    given = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert tw.from_dlpack(given).tolist() == [[0.5, 1, 6, -6]]
    assert torch.from_dlpack(tw.from_dlpack(given)).view(torch.uint8).tolist() == [[0x21, 0xF7]]
    with pytest.raises(BufferError, match="cannot be shared"):
        tw.zeros(3, tw.float4_e2m1fn).__dlpack__()


@each_dtype
def test_constants_survive_text_and_export(dtype, tmp_path):
    weights = every(dtype)
    program = tw.jit(lambda x: tw.asarray(weights) * x).compile(x := np.ones(len(weights), np.float32))
    program.export(tmp_path / "export")
    for copy in (tw.parse(str(program.graph)), tw.parse(str(program.tiles)), tw.load(tmp_path / "export")):
        assert_same(copy(x), np.float32(weights))


def quantized_by_the_rule(x, dtype):
    """OCP Microscaling Formats 1.0, section 6.3."""
    blocks, most = np.float64(x).reshape(len(x), -1, 32), float(tw.finfo(dtype).max)
    shared = np.maximum(np.floor(np.log2(np.abs(blocks).max(-1, keepdims=True))) - np.floor(np.log2(most)), -127)
    elements = np.clip(blocks / 2**shared, -most, most).astype(dtype.numpy).reshape(x.shape)
    return elements, (2 ** shared[..., 0]).astype(tw.float8_e8m0fnu.numpy)


@pytest.mark.parametrize("dtype", ELEMENTS, ids=str)
def test_quantize_mx(dtype):
    x = normal(9, 96) * np.float32(10.0 ** np.arange(-40, 41, 10).clip(max=37))[:, None]
    x[4, :32] = 0
    program = tw.jit(lambda x: nn.quantize_mx(x, dtype)).compile(tw.Tensor(tw.float32, ["M", "K"]))
    for pair in zip(program(x), quantized_by_the_rule(x, dtype), strict=True):
        assert_same(*pair)
    x[1, 40], x[2, 70] = np.inf, np.nan
    assert np.argwhere(np.isnan(program(x)[1])).tolist() == [[1, 1], [2, 2]]
    with pytest.raises(tw.ShapeError, match="not whole blocks of 32"):
        program(x[:, :40])


@pytest.mark.parametrize("target", ["910B2", "950PR"])
@pytest.mark.parametrize("dtype", [tw.float8_e4m3fn, tw.float4_e2m1fn], ids=str)
def test_block_scaled_matmul(dtype, target):
    def kernel(a, a_scale, w, w_scale):
        return nn.block_scaled_matmul(a, w.mT, a_scale, w_scale.mT, tw.float32)

    operands = [quantized_by_the_rule(normal(rows, 160) * np.exp(normal(160)), dtype) for rows in (37, 70)]
    a, w = (np.float64(elements) * np.float64(scales).repeat(32, 1) for elements, scales in operands)
    assert_allclose(tw.jit(kernel, target=target)(*operands[0], *operands[1]), a @ w.T, 1e-5, 1e-4)
