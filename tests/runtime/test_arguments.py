"""What a kernel accepts, and what it refuses before anything is written."""

import ml_dtypes
import numpy as np
import pytest

import tilefwk as tw
from tests.frontend.harness import F32, Matrix, Vector, compiled_ways, every_way, numbers, runner


def scaled_into(x: Matrix, out: Matrix):
    out[...] = x * 2
    out[0] += x[-1]
    return x + out


def unaligned(array):
    moved = np.frombuffer(bytearray(array.nbytes + 1), array.dtype, offset=1).reshape(array.shape)
    moved[...] = array
    return moved


@every_way
@pytest.mark.parametrize(
    "lay_out",
    [np.asfortranarray, unaligned, lambda x: x.astype(">f4"), lambda x: x[::-1], lambda x: np.tile(x, 2)[:, 1::2]],
)
def test_any_layout(way, lay_out):
    x, out = lay_out(numbers(3, 4)), lay_out(numbers(3, 4))
    x.flags.writeable = False
    expected_out = np.empty((3, 4), np.float32)
    expected = scaled_into(x, expected_out)
    result = runner(scaled_into, way)(x, out)
    np.testing.assert_array_equal([result, out], [expected, expected_out])
    assert result.dtype == np.float32


@every_way
@pytest.mark.parametrize(
    "pair",
    [
        lambda a: (a, a),
        lambda a: (a, a.T),
        lambda a: (a[1:], a[:-1]),
        lambda a: (a[:-1, 1:], a[1:, :-1]),
        lambda a: (a[::-1, ::2], a[:, :3]),
        lambda a: (a[:, ::2][:, :2], a[:, 1::2]),
        lambda a: (np.broadcast_to(a[1], (5, 5)), a),
        lambda a: (a[2:3, 2:3], a[2:3, 2:3].T),
    ],
)
def test_overlapping_arguments(way, pair):
    ours, theirs = numbers(5, 5), numbers(5, 5)
    np.testing.assert_array_equal(runner(scaled_into, way)(*pair(ours)), scaled_into(*pair(theirs)))
    np.testing.assert_array_equal(ours, theirs)


@compiled_ways
def test_overlaps_that_have_no_meaning_on_a_device(way):
    def kernel(x: tw.Tensor[tw.int32, "N"], out: Vector):
        out[...] = x

    a = numbers(4)
    with pytest.raises(tw.UnsupportedError, match="x and out share memory"):
        runner(kernel, way)(a.view(np.int32), a)
    with pytest.raises(tw.TraceError, match="overlap each other"):
        runner(kernel, way)(numbers(4, dtype=np.int32), np.lib.stride_tricks.as_strided(a, (4,), (0,)))


@every_way
def test_a_result_is_never_an_argument(way):
    x = numbers(4)
    first, second = runner(lambda x: (x, x), way)(x)
    assert not np.shares_memory(first, x)
    assert not np.shares_memory(first, second)
    np.testing.assert_array_equal([first, second], [x, x])


@every_way
def test_results_are_of_the_callers_kind(way):
    import torch

    def kernel(x: tw.Tensor[tw.bfloat16, "N"]):
        x += 1
        return x * 2

    run, array = runner(kernel, way), numbers(4, dtype=ml_dtypes.bfloat16)
    for x in (array.copy(), torch.tensor(numbers(4)).bfloat16(), tw.from_dlpack(array.copy())):
        result = run(x)
        assert (type(result), result.dtype) == (type(x), x.dtype)
        assert [float(value) for value in (*x, *result)] == [*(numbers(4) + 1), *(numbers(4) * 2 + 2)]


N = tw.symbol("N", min=2, max=64, multiple_of=2)


def strict(x: tw.Tensor[F32, N], y: tw.Tensor[F32, N + 1, 2], n: int, scale: float, out: tw.Tensor[F32, N]):
    out[...] = x * scale + n


def read_only(array):
    array.flags.writeable = False
    return array


@every_way
@pytest.mark.parametrize(
    ("change", "error", "match"),
    [
        ({"x": numbers(4, dtype=np.float16)}, tw.DTypeError, "x must be float32, but is float16"),
        ({"x": np.zeros(4)}, tw.DTypeError, r"argument x.*astype\(np.float32\)"),
        ({"x": [1.0] * 4}, tw.DTypeError, "x must be a tensor, not a list"),
        ({"x": tw.Tensor(F32, [4])}, tw.BackendError, "no data"),
        ({"x": numbers(4, 1)}, tw.ShapeError, "x must have rank 1"),
        ({"x": numbers(0)}, tw.ShapeError, r"N is 0 \(from axis 0 of x\), but must be at least 2"),
        ({"x": numbers(66)}, tw.ShapeError, "at most 64"),
        ({"x": numbers(3)}, tw.ShapeError, "a multiple of 2"),
        ({"y": numbers(4, 2)}, tw.ShapeError, r"y must have shape \[N \+ 1, 2\], where N = 4 .* but has \[4, 2\]"),
        ({"n": 1.5}, tw.DTypeError, "n must be an int"),
        ({"n": 1 << 63}, tw.CapacityError, "64 bits"),
        ({"scale": "2"}, tw.DTypeError, "scale must be a float"),
        ({"out": read_only(numbers(4))}, tw.TraceError, "out is read-only"),
        ({"extra": 1}, tw.DTypeError, "extra"),
    ],
)
def test_wrong_arguments(way, change, error, match):
    arguments = {"x": numbers(4), "y": numbers(5, 2), "n": 1, "scale": 2.0, "out": numbers(4)} | change
    with pytest.raises(error, match=match):
        runner(strict, way)(**arguments)
    np.testing.assert_array_equal(arguments["out"], numbers(4))


@compiled_ways
def test_result_sizes_are_checked(way):
    def kernel(n: int):
        return tw.zeros([n, n], dtype=F32)

    run = runner(kernel, way)
    assert run(2).tolist() == [[0, 0], [0, 0]]
    with pytest.raises(tw.ShapeError, match="-1"):
        run(-1)
    with pytest.raises(tw.CapacityError, match="overflows"):
        run(1 << 31)


def test_sizes_that_no_shape_tells():
    def kernel(x: tw.Tensor[F32, tw.symbol("A") * tw.symbol("B")]):
        return x

    with pytest.raises(tw.ShapeError, match="cannot be told"):
        tw.jit(kernel).compile()


@every_way
def test_an_empty_tensor_can_be_an_output(way):
    out = tw.empty([3, 4], dtype=F32)
    runner(lambda x, out: out.assign(x + 1).shape[0], way)(numbers(3, 4), out)
    np.testing.assert_array_equal(out, numbers(3, 4) + 1)


def test_device_tensors_go_only_to_the_npu_back_end(monkeypatch):
    import torch

    from tilefwk.backends import npu_torch

    class OnDevice(torch.Tensor):
        is_npu = True

    x, seen = torch.ones(3).as_subclass(OnDevice), []
    monkeypatch.setattr(npu_torch, "run", lambda *args: seen.append(args) or ["on the device"])
    assert tw.jit(lambda x: (x + 1,), backend="npu")(x) == ("on the device",)
    _, tensors, *rest = seen[-1]
    assert (tensors["x"] is x, rest) == (True, [{}, {}, ((3,),)])
    with pytest.raises(tw.BackendError, match="x is on an NPU"):
        tw.jit(lambda x: x + 1, backend="eager")(x)
