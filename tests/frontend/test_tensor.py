"""Tensor as a slot, its data, its formats and its policies; and scalars outside a kernel."""

import copy
import itertools
import operator

import ml_dtypes
import numpy as np
import pytest

import tilefwk as tw
from tests.frontend.harness import F32, I32, Matrix, Vector, check, every_way, graph_of, numbers, refused, runner

PREFETCH, BYPASS = tw.CachePolicy.PREFETCH, tw.CachePolicy.NONE_CACHEABLE


def test_an_empty_tensor():
    t = tw.Tensor()
    assert (t.is_empty, t.ndim, t.name, t.get_cache_policy(PREFETCH), repr(t)) == (True, 0, "", False, "Tensor()")
    for member in ("dtype", "shape"):
        with pytest.raises(tw.ShapeError, match="empty"):
            getattr(t, member)


def test_sizes():
    m = tw.symbol("M")
    t = tw.Tensor(np.float16, ["M", -1, 2 * m, 3], "t")
    assert (t.shape[0].evaluate(M=4), t.shape[2].evaluate(M=4), t.shape[-1]) == (4, 8, 3)
    assert t.shape != tw.Tensor(np.float16, ["M", -1, 2 * m, 3]).shape
    assert tw.Tensor(F32, [m, 3, 4]).strides == (12, 4, 1)
    assert (tw.Shape([]).strides(), tw.Shape([]).numel(), tw.Shape([m, 3]).numel().evaluate(M=5)) == ((), 1, 15)
    with pytest.raises(IndexError):
        t.shape[4]
    with pytest.raises(tw.ShapeError, match="-2"):
        tw.Tensor(F32, [-2])
    with pytest.raises(tw.CapacityError, match="rank 9"):
        tw.Tensor(F32, [1] * 9)
    with pytest.raises(tw.CapacityError, match="overflows"):
        tw.Tensor(F32, [1 << 31, 1 << 31])


def test_ops_without_data_infer_shapes():
    m = tw.symbol("M")
    y = tw.sum(tw.Tensor(F32, [m, 8]) @ tw.Tensor(F32, [8, 4]) + 1, axis=1, keepdims=True)
    assert (y.shape, y.data, y.device, repr(y)) == ((m, 1), None, "meta", "Tensor(float32, [M, 1])")
    assert y.T[:, : m // 2].shape[1].evaluate(M=7) == 3


def test_handles_share_a_storage():
    t = tw.Tensor(F32, [2], "t")
    for other in (copy.copy(t), tw.Tensor.from_storage(t.get_storage(read_slot=False))):
        assert other.id != t.id
        assert other.storage is t.storage
        other.name = f"seen by {other.id}"
        other.set_cache_policy(PREFETCH)
        assert (t.name, t.get_cache_policy(PREFETCH)) == (other.name, True)
    assert copy.deepcopy(t).storage is not t.storage


def test_assign_and_move():
    t, u, v = tw.Tensor(F32, [2], "t"), tw.Tensor(I32, [3], "u"), tw.Tensor(I32, [4])
    identity, storage = t.id, v.storage
    t.assign(u)
    assert (t.id, t.name, t.dtype, t.storage) == (identity, "t", I32, u.storage)
    t.move(v)
    assert (t.id, t.name, t.storage, v.is_empty) == (identity, "t", storage, True)
    assert not t.move(t).is_empty


@every_way
def test_assign_and_move_write_an_argument(way):
    def kernel(x: Vector, a: Vector, b: Vector):
        a.assign(x + 1)
        b.move(x * 2)
        alias = tw.Tensor().assign(x)
        alias.assign(a)

    x, a, b = numbers(3), numbers(3), numbers(3)
    runner(kernel, way)(x, a, b)
    np.testing.assert_array_equal([x, a, b], [numbers(3), numbers(3) + 1, numbers(3) * 2])


def test_data_is_borrowed_and_checked():
    array = numbers(6)
    t = tw.Tensor(F32, [2, 3], data=array)
    t[1] = 0
    assert (array[3:].tolist(), t.data_ptr(), len(t), t.numel()) == ([0, 0, 0], array.ctypes.data, 2, 6)
    t.data = raw = bytearray(24)
    t += 1
    assert np.frombuffer(raw, np.float32).tolist() == [1] * 6
    assert (1 in t, 2 in t, t.to("cpu") is t, t.to("meta").data) == (True, False, True, None)
    assert tw.Tensor(F32, [-1, 3], data=numbers(5, 3)).shape == (5, 3)
    with pytest.raises(tw.DTypeError, match=r"float32.*int32"):
        t.data = numbers(6, dtype=np.int32)
    with pytest.raises(tw.ShapeError, match=r"6 elements.*7"):
        t.data = numbers(7)
    with pytest.raises(tw.BackendError, match="backend='npu'"):
        t.to("npu")


@every_way
def test_ufuncs_that_the_array_api_renamed(way):
    eights = np.full(5, 8, np.int32)

    def kernel(x, counts):
        return eights << counts, eights >> counts, np.arctan2(x, 2.0), np.arcsinh(x), np.absolute(x)

    check(kernel, way, (numbers(5), np.arange(5, dtype=np.int32)))


def test_numpy_operands_and_ufuncs():
    array, t = numbers(3), tw.from_dlpack(numbers(3))
    assert isinstance(array + t, tw.Tensor)
    assert type(np.arctan(t)) is np.ndarray
    assert isinstance(np.float32(2) * t, tw.Tensor)
    array += t
    np.testing.assert_array_equal(array, np.abs(t) * np.sign(t.numpy()) * 2)


def test_constant():
    assert tw.constant([2, 2], 7).tolist() == [[7, 7], [7, 7]]
    assert tw.constant([2, 2], [1.5]).tolist() == [[1.5, 1.5], [1.5, 1.5]]
    assert tw.constant([2, 2], [1, 2, 3, 4], tw.bfloat16).tolist() == [[1, 2], [3, 4]]
    assert (tw.constant([], [3]).shape, tw.constant([], True).dtype) == ((), tw.bool_)
    for shape, values in [([2], []), ([], []), ([0], 1), ([2, 2], [1, 2, 3])]:
        with pytest.raises(tw.ShapeError):
            tw.constant(shape, values)
    with pytest.raises(tw.DTypeError, match="300 does not fit int8"):
        tw.constant([2], [1, 300], tw.int8)


def test_array_equal():
    a = tw.constant([2], [1, 2])
    assert tw.array_equal(a, np.array([1, 2], np.int32))
    others = [a[None], a.astype(tw.int64), a + 1, a[:1], a.to("meta"), tw.Tensor()]
    assert not any(tw.array_equal(a, other) for other in others)


@pytest.mark.parametrize(("dtype", "width"), [(np.int8, 32), (ml_dtypes.bfloat16, 16), (np.float32, 8)])
def test_nz_is_a_real_layout(dtype, width):
    array = numbers(2, 19, 37, dtype=dtype)
    packed = tw.to_nz(array)
    assert (packed.shape, packed.format) == (array.shape, tw.TileOpFormat.NZ)
    stored = packed.data[1].reshape(-1)
    for r, c in itertools.product(range(19), range(37)):
        assert stored[c // width * 32 * width + r * width + c % width] == array[1, r, c]
    assert np.count_nonzero(packed.data) == np.count_nonzero(array)
    assert tw.array_equal(tw.to_nd(packed), array)
    assert tw.array_equal(packed[1].T, array[1].T)
    with pytest.raises(tw.UnsupportedError, match="NZ"):
        packed[0][0] = 1


@every_way
def test_matmul_on_an_nz_weight(way):
    weight = numbers(37, 19, dtype=np.float16)
    captured = tw.to_nz(weight.T)

    def kernel(x: tw.Tensor[tw.float16, "M", 37], w: tw.Tensor[tw.float16, 37, 19]):
        return tw.matmul(x, w, out_dtype=F32), tw.matmul(x, captured.T, out_dtype=F32)

    x = numbers(5, 37, dtype=np.float16)
    for product in runner(kernel, way)(x, tw.to_nz(weight)):
        np.testing.assert_array_equal(product, x.astype(np.float32) @ weight.astype(np.float32))


def test_policies_reach_the_signature():
    def kernel(x: Vector, y: tw.Tensor[F32, "N", BYPASS], z: Vector):
        x.set_cache_policy(PREFETCH)
        result = x + y + z
        result.set_cache_policy(BYPASS)
        return result

    marked = tw.Tensor(F32, [4])
    marked.set_cache_policy(PREFETCH)
    signature = graph_of(kernel, numbers(4), numbers(4), marked).signature
    assert [buffer.policy for buffer in signature.buffers] == [PREFETCH, BYPASS, PREFETCH, BYPASS]


def test_breaches_of_policy():
    def on_a_temporary(x: Vector):
        y = x + 1
        y.set_cache_policy(BYPASS)
        return y * 2

    def on_an_output(x: Vector):
        x.set_cache_policy(PREFETCH)
        x += 1

    def too_many(*xs):
        for x in xs:
            x.set_cache_policy(PREFETCH)
        return sum(xs)

    def both(x: Matrix):
        x.set_cache_policy(PREFETCH)
        x.set_cache_policy(BYPASS)

    refused(on_a_temporary, tw.UnsupportedError, "not an input or an output", "set_cache_policy")
    refused(on_an_output, tw.UnsupportedError, "writes x", "set_cache_policy")
    refused(too_many, tw.CapacityError, "at most 4", "set_cache_policy", *[numbers(2)] * 5)
    refused(both, tw.UnsupportedError, "one cache policy", "BYPASS")
    assert len(graph_of(too_many, *[numbers(2)] * 4).signature.arguments) == 4


@pytest.mark.parametrize(
    "function",
    [
        *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.lt, operator.ge),
        *(operator.eq, operator.ne, tw.minimum, tw.maximum, tw.ceil_div),
        lambda a, b: 8 * (a % 4) % 64 + ((2 * a + 2) * b + 5) // 6,
        lambda a, b: ((a > 0) & (b < 0)) | (a == b) ^ (a > 2),
        lambda a, b: tw.where(a > b, a**2, abs(b)) + (a << 2) + (a >> 1) + (a & 3) + ~a,
    ],
)
def test_scalars_follow_python(function):
    symbolic = function(tw.symbol("a", min=None), tw.symbol("b", min=-9))
    for a, b in itertools.product((-7, -1, 0, 2, 7), (-3, 1, 3)):
        assert symbolic.evaluate(a=a, b=b) == function(a, b)


def test_declared_ranges():
    n = tw.symbol("n", min=2, max=8, multiple_of=2)
    assert (n > 1, n % 2, n - n) == (True, 0, 0)
    for value, rule in [(0, "at least 2"), (10, "at most 8"), (3, "a multiple of 2")]:
        with pytest.raises(tw.ShapeError, match=f"n is {value}, but must be {rule}"):
            n.evaluate(n=value)
    with pytest.raises(tw.TraceError, match="only at run time"):
        bool(n > 4)
