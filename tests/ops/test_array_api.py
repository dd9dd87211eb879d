"""The namespace as other libraries see it, and the ops whose shape depends on data."""

import inspect
import subprocess
import sys

import array_api_compat
import einops
import einops.array_api
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
import tilefwk.nn
from tests.frontend.harness import assert_same
from tests.ops.table import ALL, FLOATS, INTEGERS
from tests.passes.support import whole

Images = tw.Tensor[tw.float32, "B", "H", 6]


def with_einops(module, x):
    packed, shapes = module.pack([x, x[:, 0]], "b *")
    return [
        module.rearrange(x, "b h (g d) -> (b g) h d", g=2),
        module.rearrange([x, -x], "two b (h p) w -> b h (two p w)", p=2),
        module.reduce(x, "b h (w 2) -> w b", "max"),
        module.reduce(x, "b ... -> b 1", "mean"),
        module.repeat(x, "b h w -> b (r h) w c", r=2, c=x.shape[0]),
        packed,
        *module.unpack(packed, shapes, "b *"),
    ]


@pytest.mark.parametrize("module", [einops, einops.array_api], ids=lambda module: module.__name__)
def test_einops_runs_in_a_kernel(module):
    @tw.jit
    def kernel(x: Images):
        return with_einops(module, x)

    for x in (whole(3, 4, 6), whole(2, 10, 6)):
        assert_same(kernel(x), with_einops(einops, x))
        assert_same(with_einops(module, tw.asarray(x)), with_einops(einops, x))
    assert kernel.compile_count == 1


def test_einops_einsum():
    def gram(x: Images):
        return einops.einsum(x, x, "batch row k, batch column k -> batch row column")

    assert_same(tw.jit(gram)(whole(3, 4, 6)), gram(whole(3, 4, 6)))


def test_einops_may_be_imported_second():
    code = "import sys, tilefwk as tw; tw.ones(1); assert 'einops' not in sys.modules; import einops"
    subprocess.run([sys.executable, "-c", f"{code}; einops.rearrange(tw.ones(2), 'a -> a 1')"], check=True)


def test_portable_code_runs_in_a_kernel():
    def standardize(x: Images):
        xp, device = array_api_compat.array_namespace(x), array_api_compat.device(x)
        assert xp.isdtype(x.dtype, "real floating") and x.dtype != xp.float64
        steps = xp.arange(x.shape[1], dtype=xp.result_type(x, 1.0), device=device)[:, xp.newaxis]
        centred = array_api_compat.to_device(x, device) - xp.mean(x, axis=0) + xp.cos(steps * xp.pi)
        scaled = centred / xp.sqrt(xp.vecdot(centred, centred)[..., None] + xp.finfo(x.dtype).eps)
        return xp.where(xp.astype(x, xp.bool), scaled + array_api_compat.size(x), -xp.inf)

    x = whole(3, 4, 6)
    assert_same(tw.jit(standardize)(x), standardize(x))


def test_a_list_may_hold_run_time_numbers():
    def sizes(x: Images, scale: float):
        batch = x.shape[0]
        return tw.asarray(x.shape), tw.asarray([[batch, 1], [2, 3]], tw.int8), tw.asarray([batch > 2, scale])

    for x in (whole(3, 4, 6), whole(2, 10, 6)):
        expected = np.int32(x.shape), np.int8([[len(x), 1], [2, 3]]), np.float32([len(x) > 2, 0.5])
        for result, wanted in zip(tw.jit(sizes)(x, 0.5), expected, strict=True):
            assert_array_equal(result, wanted, strict=True)
    with pytest.raises(tw.TraceError, match=r"join them with tw\.stack"):
        tw.jit(lambda x: tw.asarray([x[0], x[1]]))(x)


def test_a_shape_equals_floats_as_a_tuple_does():
    def compare(x: Images):
        answers = x.shape == (x.shape[1] / 2, 4.0, 6), x.shape != (2, 4, 6.5), x.shape[1:] == (4, None)
        return tw.asarray(answers)

    for x in (whole(2, 4, 6), whole(3, 4, 6)):
        assert tw.jit(compare)(x).tolist() == compare(tw.asarray(x)).tolist() == compare(x).tolist()
    assert tw.Tensor(tw.int8, ["M"]).shape != (2.0,)


def test_every_op_with_an_axis_has_the_hint_for_dim():
    functions = [f for module in (tw, tw.nn) for f in map(vars(module).get, module.__all__) if inspect.isfunction(f)]
    with_axis = [f for f in functions if "axis" in inspect.signature(f).parameters and f is not tw.get_input_shape]
    assert len(with_axis) > 30
    for function in with_axis:
        with pytest.raises(tw.DTypeError, match="write axis= for dim="):
            function(tw.ones(2), dim=0)


DEPENDING_ON_DATA = {
    "nonzero": lambda xp, x: xp.nonzero(x),
    "unique_all": lambda xp, x: xp.unique_all(x),
    "unique_counts": lambda xp, x: xp.unique_counts(x),
    "unique_inverse": lambda xp, x: xp.unique_inverse(x),
    "unique_values": lambda xp, x: xp.sort(xp.unique_values(x)),
    "a mask": lambda xp, x: (x[x > 0], x[x[:, 0] > 0], x[xp.any(x > 9)]),
    "a list of bools": lambda xp, x: x.T[[True, False, False, True, True]],
    "repeat": lambda xp, x: xp.repeat(x, [2, 0, 0, 3, 0], axis=1),
}


@pytest.mark.parametrize("name", DEPENDING_ON_DATA)
def test_a_shape_that_depends_on_data_needs_the_data(name):
    call, x = DEPENDING_ON_DATA[name], whole(4, 5)
    x[1, 2:4] = np.nan
    for each in (x, x[:0], whole(4, 5, dtype=np.int64) << 40):
        assert_same(call(tw, tw.asarray(each)), call(np, each))
    with pytest.raises(tw.UnsupportedError, match=r"depends on the data; use tw\."):
        tw.jit(lambda x: call(tw, x))(x)


def test_limits_are_numpys():
    for dtype in FLOATS:
        ours, theirs = tw.finfo(tw.ones(1, dtype)), ml_dtypes.finfo(dtype.numpy)
        for name in ("bits", "eps", "max", "min", "smallest_normal"):
            assert getattr(ours, name) == float(getattr(theirs, name))
    for dtype in INTEGERS:
        ours, theirs = tw.iinfo(dtype.numpy.type), np.iinfo(dtype.numpy)
        assert (ours.bits, ours.min, ours.max, ours.dtype) == (theirs.bits, theirs.min, theirs.max, dtype)


def test_questions_about_dtypes_agree_with_the_ops():
    for a in ALL:
        assert tw.result_type(a, 2) is (tw.ones(1, a) * 2).dtype
        assert tw.isdtype(a, ("bool", "integral")) != tw.isdtype(a, "real floating") == a.is_float
        for b in ALL:
            assert tw.result_type(a, tw.ones(1, b)) is (tw.ones(1, a) * tw.ones(1, b)).dtype
            if a.is_integer and b.is_integer:
                assert tw.can_cast(a, b) == np.can_cast(a.numpy, b.numpy)
    assert not tw.can_cast(tw.int64, tw.float16) and not tw.can_cast(tw.float16, tw.bfloat16)


def test_devices():
    x = np.ones(2, np.float32)
    assert tw.zeros(3, device="meta").device == tw.ones_like(x, device=tw.Tensor(tw.int8, [1]).device).device == "meta"
    assert not np.shares_memory(tw.from_dlpack(x, device="cpu", copy=True).numpy(), x)
    assert_array_equal(tw.asarray(x, device="cpu").to_device("cpu").numpy(), x)
    with pytest.raises(tw.BackendError, match="not on 'cuda'"):
        tw.eye(2, device="cuda")


def test_a_star_import_leaves_pythons_bool():
    assert tw.bool is tw.bool_ and "bool" not in tw.__all__
