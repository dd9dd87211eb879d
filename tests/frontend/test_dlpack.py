"""DLPack both ways, against NumPy, torch and tvm-ffi, and against capsules edited as other producers fill them."""

import ctypes
import gc
import sys
import weakref

import numpy as np
import pytest
import torch
import tvm_ffi

from tilefwk.dtypes import COMPUTED, bfloat16
from tilefwk.errors import DTypeError, ShapeError, UnsupportedError
from tilefwk.frontend.values.dlpack import export_capsule, import_array

VERSIONS = pytest.mark.parametrize("version", [None, (1, 0)], ids=["legacy", "versioned"])


class Exported:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return export_capsule(self.array, **options)

    def __dlpack_device__(self):
        return 1, 0


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def address(capsule, name):
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)


def editable(array, version):
    capsule = array.__dlpack__(max_version=version)
    start = address(capsule, b"dltensor_versioned") + 32 if version else address(capsule, b"dltensor")
    return capsule, DLTensor.from_address(start)


@VERSIONS
@pytest.mark.parametrize("dtype", COMPUTED)
def test_every_dtype_is_shared_with_torch_both_ways(dtype, version):
    source = torch.arange(6).reshape(2, 3).to(getattr(torch, dtype.value))
    array = import_array(source.__dlpack__(max_version=version))
    assert (array.dtype, array.ctypes.data, array.tolist()) == (dtype.numpy, source.data_ptr(), source.tolist())
    array[0, 0] = 1
    assert source[0, 0].item() == 1
    back = torch.from_dlpack(export_capsule(array, max_version=version))
    assert (back.dtype, back.data_ptr(), back.tolist()) == (source.dtype, source.data_ptr(), source.tolist())


@pytest.mark.parametrize("dtype", COMPUTED)
def test_every_dtype_is_shared_with_tvm_both_ways(dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype.numpy)
    tensor = tvm_ffi.from_dlpack(Exported(array))
    assert (str(tensor.dtype), tuple(tensor.shape)) == (dtype.value, (2, 3))
    for _ in range(2):
        back = import_array(tensor)
        assert (back.dtype, back.ctypes.data, back.tolist()) == (array.dtype, array.ctypes.data, array.tolist())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "view",
    [lambda t: t.T, lambda t: t[1:, 2::2], lambda t: t[:1].expand(5, 6), lambda t: t[2, 3], lambda t: t[:0]],
    ids=["transposed", "sliced", "broadcast", "0-d", "empty"],
)
def test_views_keep_their_strides(view, dtype):
    source = view(torch.arange(24).reshape(4, 6).to(dtype))
    array = import_array(source)
    back = torch.from_dlpack(Exported(array))
    assert array.shape == source.shape and array.tolist() == source.tolist() == back.tolist()
    if source.numel():
        assert (back.data_ptr(), back.stride()) == (source.data_ptr(), source.stride())


@VERSIONS
def test_byte_offset_is_where_reads_start(version):
    capsule, tensor = editable(np.arange(16, dtype=np.float32), version)
    tensor.byte_offset, tensor.shape[0] = 12, 13
    assert import_array(capsule).tolist() == list(range(3, 16))


@VERSIONS
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_null_strides_mean_row_major(shape, version):
    source = np.arange(1, 1 + np.prod(shape), dtype=np.int32).reshape(shape)
    capsule, tensor = editable(source, version)
    tensor.strides = None
    assert import_array(capsule, require_contiguous=True).tolist() == source.tolist()


def test_the_stride_of_a_size_one_axis_is_ignored():
    source = torch.arange(77, dtype=torch.int32).as_strided((1, 77), (1, 1))
    assert import_array(source, require_contiguous=True).tolist() == [list(range(77))]
    flipped = np.arange(4, dtype=np.float32).reshape(1, 4)[::-1]
    assert torch.from_dlpack(export_capsule(flipped, copy=False)).data_ptr() == flipped.ctypes.data


@pytest.mark.parametrize("dtype", [np.float32, bfloat16.numpy])
def test_negative_strides_are_copied_for_a_consumer_or_refused(dtype):
    reverse = np.arange(8).astype(dtype)[::-1]
    assert torch.from_dlpack(Exported(reverse)).tolist() == list(range(7, -1, -1))
    with pytest.raises(BufferError, match="negative strides"):
        export_capsule(reverse, copy=False)


@VERSIONS
def test_negative_strides_are_imported_in_place(version):
    reverse = np.arange(8, dtype=np.float32)[::-1]
    array = import_array(reverse.__dlpack__(max_version=version))
    assert array.tolist() == list(range(7, -1, -1)) and np.shares_memory(array, reverse)


@pytest.mark.parametrize("dtype", [np.bool_, bfloat16.numpy])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_read_only_stays_read_only(shape, dtype):
    source = np.ones(shape, dtype)
    source.flags.writeable = False
    for array in (import_array(source), import_array(Exported(source))):
        assert not array.flags.writeable and np.shares_memory(array, source)
    assert not np.shares_memory(import_array(export_capsule(source)), source)
    with pytest.raises(BufferError, match="read-only"):
        export_capsule(source, copy=False)


def test_a_copy_is_made_on_request():
    source = np.arange(4).astype(bfloat16.numpy)
    array = import_array(export_capsule(source, max_version=(1, 0), copy=True))
    assert array.dtype == source.dtype and array.tolist() == source.tolist() and not np.shares_memory(array, source)


def test_a_producer_that_predates_versions():
    class Old:
        def __dlpack__(self, stream=None):
            return np.arange(3, dtype=np.int16).__dlpack__()

    assert import_array(Old()).tolist() == [0, 1, 2]


def test_alignment_and_contiguity_requirements():
    source = torch.zeros(4, 16)
    assert import_array(source, require_alignment=64, require_contiguous=True).shape == (4, 16)
    with pytest.raises(ShapeError, match="4 bytes past a multiple of 64"):
        import_array(source[0, 1:], require_alignment=64)
    with pytest.raises(ShapeError, match=r"shape \[16, 4\] with strides \[1, 16\]"):
        import_array(source.T, require_contiguous=True)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: torch.zeros(2, dtype=torch.float64), DTypeError, "astype"),
        (lambda: np.zeros(2), DTypeError, "astype"),
        (lambda: np.zeros(2, ">f4"), DTypeError, "byte order"),
        (lambda: torch.zeros(2, dtype=torch.complex64), DTypeError, "complex64"),
        (lambda: torch.zeros(2, dtype=torch.float8_e5m2fnuz), DTypeError, "1 x 8 bits"),
        (lambda: [1.0], DTypeError, "list"),
        (lambda: torch.zeros(2, requires_grad=True), UnsupportedError, "detach"),
        (lambda: torch.tensor([1j]).conj().imag, UnsupportedError, "resolve_neg"),
        (lambda: torch.zeros(2, device="meta"), UnsupportedError, "DLPack"),
    ],
)
def test_what_cannot_be_imported_says_why(make, error, message):
    with pytest.raises(error, match=message):
        import_array(make())


def test_capsules_that_cannot_be_read():
    capsule, tensor = editable(np.zeros(2, np.float32), (1, 0))
    tensor.device[0] = 2
    with pytest.raises(UnsupportedError, match="device type 2"):
        import_array(capsule)
    tensor.device[0] = 1
    major = ctypes.c_uint32.from_address(address(capsule, b"dltensor_versioned"))
    major.value = 2
    with pytest.raises(UnsupportedError, match="DLPack 2"):
        import_array(capsule)
    major.value = 1
    assert import_array(capsule).tolist() == [0, 0]
    with pytest.raises(DTypeError, match="used before"):
        import_array(capsule)


@pytest.mark.parametrize("options", [{"stream": 1}, {"dl_device": (2, 0)}])
def test_an_export_stays_on_the_host(options):
    with pytest.raises(BufferError, match="host"):
        export_capsule(np.zeros(2, np.float32), **options)


@VERSIONS
@pytest.mark.parametrize("dtype", [np.float32, bfloat16.numpy])
@pytest.mark.parametrize("consume", [import_array, torch.from_dlpack, tvm_ffi.from_dlpack, lambda capsule: capsule])
def test_the_producer_lives_exactly_as_long_as_the_consumer(consume, dtype, version):
    source = np.ones(1024, dtype)
    alive = weakref.ref(source)
    consumer = consume(export_capsule(source, max_version=version))
    del source
    assert alive() is not None
    del consumer
    assert alive() is None


def test_no_leak_over_100_000_exchanges():
    source = np.ones(8, bfloat16.numpy)

    def exchange(rounds):
        for step in range(rounds):
            tensor = torch.from_dlpack(export_capsule(source, max_version=(1, 0) if step % 2 else None))
            import_array(tensor.__dlpack__(max_version=(1, 0) if step % 3 else None))

    exchange(100)
    gc.collect()
    references, blocks = sys.getrefcount(source), sys.getallocatedblocks()
    exchange(50_000)
    gc.collect()
    assert sys.getrefcount(source) == references
    assert sys.getallocatedblocks() - blocks < 1000
