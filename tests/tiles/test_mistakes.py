"""A mistake in an explicit kernel gets its line, which is marked here, and the rule that it breaks."""

import linecache

import numpy as np
import pytest

import tilefwk as tw
from tilefwk import tiles

MISTAKES = []


def mistake(error, message):
    return lambda function: MISTAKES.append(pytest.param(function, error, message, id=function.__name__))


@mistake(tw.UnsupportedError, r"add takes \(UB ND, UB ND, UB ND\), but got .* in L1")
def wrong_space(x, h):
    a = tiles.load(h[:16], "L1")
    tiles.add(a, a, a)  # here


@mistake(tw.DTypeError, r"add has no form for \(float32, float32, float16\)")
def wrong_dtype(x, h):
    a = tiles.load(x[:16], "UB")
    tiles.add(a, a, tiles.load(h[:16], "UB"))  # here


@mistake(tw.ShapeError, "store: operand 0 has 8 rows, but operand 1 has 16 rows")
def extents_differ(x, h):
    tiles.store(x[:8], tiles.load(h[:16], "UB").view(tw.float32))  # here


@mistake(tw.ShapeError, "store: operand 0 has 16 rows, but operand 1 has 4 rows")
def extents_differ_at_the_tail(x, h):
    for i in tw.loop(0, x.shape[0], 16):
        tiles.store(x[:16], tiles.load(x[i : i + 16], "UB"))  # here


@mistake(tw.Error, "mode")
def wrong_mode(x, h):
    a = tiles.convert(tiles.load(x[:16], "UB"), "UB", dtype=tw.float16, mode="nearest")  # here
    tiles.store(h[:16], a)


@mistake(tw.Error, "compare: .*mask has valid extents")
def past_a_limit_of_the_record(x, h):
    a = tiles.load(x[:16], "UB")
    tiles.compare(tiles.empty((16, 4), tw.uint8), a, a, mode="gt")  # here


@mistake(tw.Error, "transpose cannot write over operand 1")
def not_in_place(x, h):
    a = tiles.load(x[:64], "UB")
    tiles.transpose(a, a)  # here


@mistake(tw.CapacityError, "needs 262144 bytes of UB")
def too_large(x, h):
    tiles.empty((256, 256), tw.float32)  # here


@mistake(tw.CapacityError, "bytes of UB.*the largest take 131072 on line")
def too_large_together(x, h):
    a = tiles.fill(tiles.empty((128, 256), tw.float32), 0.0)  # here
    b = tiles.fill(tiles.empty((127, 256), tw.float32), 0.0)
    tiles.add(b, a[:127], b)


@mistake(tw.CapacityError, "constant bound")
def unbounded(x, h):
    tiles.load(x, "UB")  # here


@mistake(tw.UnsupportedError, "no on-chip space 'L2'")
def no_such_space(x, h):
    tiles.load(x[:16], "L2")  # here


@mistake(tw.UnsupportedError, "no gaps")
def strided(x, h):
    tiles.load(x[:16, ::2], "UB")  # here


@mistake(tw.ShapeError, "multiple of 32 bytes")
def unaligned_part(x, h):
    tiles.load(x[:16], "UB")[:, 3:]  # here


@mistake(tw.TraceError, "no operators")
def operator(x, h):
    tiles.load(x[:16], "UB") * 2  # here


@mistake(tw.UnsupportedError, "copy")
def tensor_op(x, h):
    tiles.load(x[:16] + 1, "UB")  # here


@mistake(tw.UnsupportedError, "only instructions")
def assignment(x, h):
    x[0] = 1.0  # here


@mistake(tw.TraceError, "loop")
def escapes_its_loop(x, h):
    for i in tw.loop(x.shape[0]):
        a = tiles.load(x[i], "UB")
    tiles.store(x[0], a)  # here


@mistake(tw.HazardError, "written|uninit")
def holds_nothing(x, h):
    tiles.store(x[:16], tiles.empty(x[:16].shape, tw.float32))  # here


@mistake(tw.HazardError, "iteration|race")
def trips_collide(x, h):
    for i in tiles.grid(x.shape[0]):
        tiles.store(h[0], tiles.convert(tiles.load(x[i], "UB"), "UB", dtype=tw.float16))  # here


@mistake(tw.HazardError, "every block runs")
def store_outside_the_grid(x, h):
    tiles.store(h[0], tiles.fill(tiles.empty((64,), tw.float16), 0.0))  # here
    for i in tiles.grid(x.shape[0]):
        tiles.store(x[i], tiles.load(x[i], "UB"))


@mistake(tw.UnsupportedError, "one grid")
def two_grids(x, h):
    for i in tiles.grid(x.shape[0]):
        tiles.store(x[i], tiles.load(x[i], "UB"))
    for i in tiles.grid(x.shape[0]):  # here
        tiles.store(h[i], tiles.load(h[i], "UB"))


@mistake(tw.UnsupportedError, "runs on the cube")
def cube_depends_on_the_vector_core(x, h):
    tiles.store(x[0], tiles.load(x[0], "UB"))
    tiles.load(h[tiles.vector_core() * 16 :][:16], "L1")  # here


@mistake(tw.UnsupportedError, "both sides of this lag")
def lag_would_change_the_result(x, h):
    total = tiles.fill(tiles.empty((64,), tw.float32), 0.0)
    for i in tw.loop(x.shape[0]):
        tiles.add(total, total, tiles.load(x[i], "UB"))
        tiles.lag(1)  # here
        tiles.store(x[i], total)


@mistake(tw.TraceError, "cannot be tested")
def branches_on_an_element(x, h):
    a = tiles.load(x[:16], "UB")
    if a[0, 0]:  # here
        tiles.store(x[:16], a)


@mistake(tw.TraceError, "use tiles.compare")
def compares_with_a_number(x, h):
    a = tiles.load(x[:16], "UB")
    if a == 0:  # here
        tiles.store(x[:16], a)


@mistake(tw.TraceError, "store the tile")
def reads_an_element(x, h):
    a = tiles.load(x[:16], "UB")
    a[0, 0].item()  # here


@mistake(tw.TraceError, "use an instruction")
def numpy_function(x, h):
    np.exp(tiles.load(x[:16], "UB"))  # here


@mistake(tw.UnsupportedError, "always has two axes")
def new_axis(x, h):
    tiles.load(x[:16], "UB")[None]  # here


@mistake(tw.TraceError, "which tile it is .* make one tile before")
def chooses_a_tile(x, h):
    a = tiles.load(x[:16], "UB")
    if x.shape[0] > 50:
        a = tiles.exp(a, "UB")
    tiles.store(x[:16], a)  # here


@mistake(tw.TraceError, "carries no tile; make one tile before")
def carries_a_tile(x, h):
    a = tiles.load(x[:16], "UB")
    for _ in tw.loop(x.shape[0]):
        a = tiles.exp(a, "UB")  # here


@mistake(tw.DTypeError, "give dtype=, one of .*float16")
def converts_to_nothing(x, h):
    tiles.convert(tiles.load(x[:16], "UB"), "UB")  # here


@mistake(tw.DTypeError, "2147483648 does not fit in int32")
def constant_too_large(x, h):
    tiles.fill(tiles.empty((64,), tw.int32), 1 << 31)  # here


@mistake(tw.UnsupportedError, "give the destination first")
def no_destination(x, h):
    tiles.load(x[:16])  # here


@mistake(tw.UnsupportedError, "adds takes a number")
def number_for_a_tile(x, h):
    a = tiles.load(x[:16], "UB")
    tiles.add(a, a, 1.0)  # here


@mistake(tw.UnsupportedError, "goes forwards")
def reversed_rows(x, h):
    tiles.load(x[:16][::-1], "UB")  # here


@mistake(tw.ShapeError, "addresses=\\[64\\]")
def one_address(x, h):
    tiles.empty((64,), tw.float32, addresses=64)  # here


@mistake(tw.CapacityError, "at 1048576 end past")
def address_past_the_end(x, h):
    a = tiles.load(x[:16], "UB")
    b = tiles.empty(a.shape, tw.float32, addresses=[1 << 20])  # here
    tiles.store(x[:16], tiles.exp(b, a))


@mistake(tw.TraceError, "tw.loop for tiles.grid")
def breaks_a_grid(x, h):
    for i in tiles.grid(x.shape[0]):  # here
        if i > 3:
            break


@mistake(tw.HazardError, r"both vector cores run this, .* tiles\.vector_core")
def both_vector_cores_store(x, h):
    tiles.load(h[:16], "L1")
    tiles.store(x[0], tiles.load(x[1], "UB"))  # here


@mistake(tw.UnsupportedError, "floats that are read from them")
def branches_on_a_float(x, h):
    if x[0, 0].item() > 0:  # here
        tiles.store(x[0], tiles.load(x[1], "UB"))


@tiles.kernel
def copy_row(x):
    tiles.store(x[0], tiles.load(x[1], "UB"))


@mistake(tw.UnsupportedError, "calls no other program")
def calls_another(x, h):
    copy_row(x)  # here


@pytest.mark.parametrize(("function", "error", "message"), MISTAKES)
def test_a_mistake(function, error, message):
    rows = tw.symbol("M", min=16)
    with pytest.raises(error, match=message) as caught:
        program = tiles.kernel(function).compile(tw.Tensor(tw.float32, [rows, 64]), tw.Tensor(tw.float16, [rows, 64]))
        program(np.ones((100, 64), np.float32), np.ones((100, 64), np.float16))
    assert "# here" in linecache.getline(caught.value.location.file, caught.value.location.line)


def test_an_instruction_needs_an_explicit_kernel():
    with pytest.raises(tw.TraceError, match=r"decorate it with @tiles\.kernel"):
        tw.jit(lambda x: tiles.load(x, "UB"))(np.ones(8, np.float32))
    with pytest.raises(AttributeError, match="no function or instruction 'tanh'"):
        tiles.tanh  # noqa: B018
