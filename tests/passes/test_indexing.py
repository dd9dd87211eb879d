"""Steps, flips, gathers and scatters: their results, their errors, and that they use the whole chip."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilefwk as tw
from tests.passes.support import every_plan, instruction_names, launches, normal, verified, whole
from tests.vendor.support import check_device_headers, needs_toolchain
from tilefwk import nn

F32, I32 = tw.float32, tw.int32


def ids(size, *shape, dtype=np.int32):
    """Half of them negative, and with repeats."""
    return np.random.default_rng([size, *shape]).integers(-size, size, shape).astype(dtype)


def combined(ufunc, x, index, values):
    result = x.copy()
    ufunc.at(result, index, values)
    return result


# Steps and flips


@pytest.mark.parametrize("step", [2, 3, 4, 16, -1, -3])
def test_a_step_is_picked_from_dense_rows(step):
    program = verified(tw.jit(lambda x: x[:, 1:][:, ::step] * 2), tw.Tensor(F32, ["M", "N"]))
    assert "transpose" not in instruction_names(program)
    for x in (normal(37, 301), normal(3, 9001), normal(2, 2), normal(0, 5)):
        assert_array_equal(program(x), x[:, 1:][:, ::step] * 2)


def test_a_stepped_write_leaves_its_gaps_as_they_were():
    @tw.jit
    def write(x, y):
        x[:, ::3] = y
        halves = tw.empty((y.shape[0], 2 * y.shape[1]))
        halves[:, 1::2] = y
        halves[:, ::2] = tw.cumulative_sum(halves[:, 1::2], axis=0)
        return halves

    x, y = normal(30, 301), whole(30, 101)
    expected = x.copy()
    expected[:, ::3] = y
    assert_array_equal(write(x, y), np.stack([y.cumsum(0), y], -1).reshape(30, 202))
    assert_array_equal(x, expected)


def test_both_words_of_a_stepped_int64_are_written_in_rows_of_odd_length():
    @tw.jit
    def write(x, y):
        x[:, :-1:2] = y

    x, y = np.zeros((3, 101), np.int64), ids(1 << 40, 3, 50, dtype=np.int64)
    write(x, y)
    assert_array_equal(x[:, :-1].reshape(3, 50, 2), np.stack([y, 0 * y], -1))


def test_trips_that_own_one_phase_each_do_not_touch_the_others():
    @tw.jit
    def phases(x):
        for phase in tw.loop(2, parallel=True):
            x[phase : phase + 599 : 2] *= phase + 2

    x = whole(600)
    expected = x * np.tile(np.float32([2, 3]), 300)
    phases(x)
    assert_array_equal(x, expected)


def test_interleaved_rope_is_one_launch_and_near_the_half_split_form():
    specs = tw.Tensor(tw.bfloat16, [60, 24, 96]), tw.Tensor(F32, [60, 1, 48]), tw.Tensor(F32, [60, 1, 48])
    split, paired = (tw.jit(nn.rope).compile(*specs, how).profile(*specs, how) for how in (False, True))
    assert paired.launches == 1
    assert paired.time_us <= 1.5 * split.time_us


# Gathers


def test_a_row_gather_is_part_of_the_stage_that_uses_it():
    table, index, weights = whole(50, 130), ids(50, 40, 3), whole(40, 3, 1)
    program = verified(tw.jit(lambda t, i, w: tw.sum(t[i][..., 1:] * w, axis=1)), table, index, weights)
    assert len(launches(program)) == 1
    assert_array_equal(program(table, index, weights), (table[index][..., 1:] * weights).sum(1))


def test_only_the_rows_that_are_picked_are_widened():
    table, index = normal(50, 130, dtype=np.float16), ids(50, 9)
    program = verified(tw.jit(lambda t, i: t.astype(F32)[1:][i // 2]), table, index)
    assert program.tiles.workspace_size < table.nbytes
    assert_array_equal(program(table, index), table.astype(np.float32)[1:][index // 2], strict=True)


def test_a_row_gather_can_share_a_launch_with_a_matmul():
    table, index, w = whole(50, 64, dtype=np.float16), ids(50, 150), whole(64, 40, dtype=np.float16)
    programs = [program for _, program in every_plan(tw.jit(lambda t, i, w: t[i] @ w), table, index, w)]
    assert min(len(launches(program)) for program in programs) == 1
    for program in programs:
        assert_array_equal(program(table, index, w), table[index] @ w)


def test_indices_that_a_block_computes_are_read_afresh():
    @tw.jit
    def chase(table, index, w):
        out = tw.empty((index.shape[0], index.shape[1], w.shape[1]), table.dtype)
        for b in tw.loop(index.shape[0]):
            out[b] = table[index[b] // 2] @ w
        return out

    table, index, w = whole(50, 32, dtype=np.float16), ids(50, 60, 20), whole(32, 16, dtype=np.float16)
    assert_array_equal(verified(chase, table, index, w)(table, index, w), table[index // 2] @ w)


def test_one_compile_picks_on_chip_until_a_row_is_too_long():
    kernel = tw.jit(lambda x, i: tw.take_along_axis(x, i))
    program = verified(kernel, tw.Tensor(F32, ["M", "N"]), tw.Tensor(I32, ["M", "K"]))
    for m, n, k in ((70, 33, 9), (2, 16384, 300), (2, 16385, 30), (0, 4, 3), (3, 4, 0)):
        x, index = normal(m, n), ids(n, m, k)
        assert_array_equal(program(x, index), np.take_along_axis(x, index, 1))


USES = {
    "elements": lambda x, i: x[:, i],
    "rows": lambda x, i: x.reshape(4, 3)[i],
    "only the first is used": lambda x, i: x.reshape(4, 3)[i][:1],
    "a scatter": lambda x, i: tw.scatter(x, i[None], 1.0),
    "an atomic sum": lambda x, i: tw.scatter_add(x.astype(I32), i[None], 1),
}


@pytest.mark.parametrize("use", USES)
def test_an_index_out_of_range_raises(use):
    kernel, index = tw.jit(USES[use]), np.zeros(700, np.int64)
    for index[137] in (4, -5, 2**40, -(2**40)):
        message = f"index {index[137]}" + (r"|2\*\*31.* size" if abs(index[137]) > 2**31 else "")
        with pytest.raises(tw.BoundsError, match=f"({message}) is out of range for an axis of size 4") as caught:
            kernel(normal(3, 4), index)
        assert "test_indexing.py" in str(caught.value)


@pytest.mark.parametrize("width", [0, "W"])
def test_an_index_is_checked_though_its_row_is_empty(width):
    program, x = (
        verified(tw.jit(lambda x, i: x[i] + 1), tw.Tensor(I32, [4, width]), tw.Tensor(I32, [3])),
        np.zeros((4, 0), np.int32),
    )
    assert program(x, np.int32([0, -4, 3])).shape[1] == 0
    for wrong in (4, -5):
        with pytest.raises(tw.BoundsError, match=f"index {wrong} is out of range for an axis of size 4"):
            program(x, np.int32([0, wrong, 3]))


def test_indices_that_the_program_computes_need_no_data_to_be_gathered_by():
    specs = tw.Tensor(F32, [300, 64]), tw.Tensor(F32, [300, 64])
    kernel = tw.jit(lambda x, y: (tw.take_along_axis(y, tw.argsort(x)), y[tw.argmax(x, axis=1)]))
    assert kernel.compile(*specs).profile(*specs).time_us < 100


# Scatters


@tw.jit
def assign(table: tw.Tensor[F32, "V", 9], index: tw.Tensor[I32, "N"], rows: tw.Tensor[F32, "N", 9]):
    table[index] = rows


@pytest.mark.parametrize(("size", "count"), [(3, 200), (500, 0), (500, 49), (500, 1100), (700, 1601)])
def test_the_later_of_two_rows_for_one_place_stays(size, count):
    index, rows = ids(size, count), normal(count, 9)
    table, expected = np.zeros((2, size, 9), np.float32)
    verified(assign)(table, index, rows)
    expected[index] = rows
    assert_array_equal(table, expected)


@pytest.mark.parametrize("stride", [1, 48, 1024])
def test_evenly_spaced_rows_are_shared_among_all_cores(stride):
    specs = tw.Tensor(F32, [2000 * stride, 9]), np.arange(2000, dtype=np.int32) * stride, tw.Tensor(F32, [2000, 9])
    profile = assign.compile().profile(*specs)
    assert profile.timeline[-1].blocks >= 32
    assert profile.time_us < 20


def test_many_picks_are_sorted_and_still_combined_in_order():
    @tw.jit
    def added(x, index, values, count):
        stop = count.item()
        return tw.scatter_add(x, index[:stop], values[:stop])

    x, index, values, count = normal(300), ids(300, 610, dtype=np.int64), normal(610), np.int32([577])
    program = verified(added, x, index, values, count)
    assert "sort_runs" in instruction_names(program)
    assert_array_equal(program(x, index, values, count), combined(np.add, x, index[:577], values[:577]))
    index[400] = 300
    with pytest.raises(tw.BoundsError, match="index 300 is out of range for an axis of size 300"):
        program(x, index, values, count)


def test_sorted_picks_have_an_index_on_each_axis():
    def assigned(table, rows, columns, values):
        table[rows, columns] = values

    given, (table, expected) = (
        (ids(40, 1250, dtype=np.int16), ids(30, 1250), normal(1250)),
        np.zeros((2, 40, 30), np.float32),
    )
    tw.jit(assigned)(table, *given)
    assigned(expected, *given)
    assert_array_equal(table, expected)


@pytest.mark.parametrize(
    ("reduce", "ufunc"), [("add", np.add), ("multiply", np.multiply), ("max", np.maximum), ("min", np.minimum)]
)
def test_repeats_are_combined_in_order_to_the_bit(reduce, ufunc):
    x, index, values = normal(20, 5), ids(20, 150), normal(150, 5)
    values[7, 2] = np.nan
    got = tw.jit(lambda x, i, v: tw.scatter(x, i[:, None], v, 0, reduce))(x, index, values)
    assert_array_equal(got, combined(ufunc, x, index, values))


def test_an_unknown_way_to_combine_is_refused():
    with pytest.raises(tw.UnsupportedError, match="reduce='sum' is not one of 'add', 'multiply', 'max', 'min'"):
        tw.scatter(normal(3), ids(3, 2), 1.0, reduce="sum")


def test_floats_are_added_atomically_only_if_the_author_allows_it():
    x, index, values = normal(20, 5), ids(20, 150), normal(150, 5)
    exact = tw.jit(lambda x, i, v: tw.scatter_add(x, i[:, None], v, 0))
    assert "store_add" in instruction_names(exact.compile(x.astype(np.int32), index, values.astype(np.int32)))
    program = exact.compile(x, index, values)
    loose = exact.with_options(deterministic=False).compile(x, index, values)
    for each in (loose, program.with_options(deterministic=False), tw.parse(str(loose.graph))):
        assert "store_add" in instruction_names(each)
        assert_allclose(each(x, index, values), combined(np.add, x, index, values), atol=1e-5)
    assert "store_add" not in instruction_names(program) | instruction_names(loose.with_options(deterministic=True))


def test_every_addend_counts_where_one_index_is_broadcast():
    kernel = tw.jit(lambda x, i, v: tw.scatter_add(x, tw.broadcast_to(i, v.shape), v))
    assert kernel(np.zeros(3, np.int32), np.int32([1]), np.arange(100, dtype=np.int32)).tolist() == [0, 4950, 0]


@pytest.mark.parametrize("tokens", [300, 1300])
def test_padding_tokens_are_skipped_on_all_cores(tokens):
    slots, new = ids(64, tokens), normal(tokens, 2, 4)
    caches, expected = np.zeros((2, 8, 8, 2, 4), np.float32), np.zeros((64, 2, 4), np.float32)
    kernel = tw.jit(lambda k, v, new, slots: nn.update_kv_cache(k, v, new, -new, slots, skip_negative=True))
    kernel(*(arguments := (*map(np.copy, caches), new, slots)))
    expected[slots[slots >= 0]] = new[slots >= 0]
    assert_array_equal(np.reshape(arguments[:2], (2, 64, 2, 4)), [expected, -expected])
    assert max(launch.blocks for launch in kernel.compile(*arguments).profile(*arguments).timeline) >= 16


@needs_toolchain
def test_each_method_runs_through_the_device_headers():
    def every_method(xp, x, rows, columns):
        paired, moved = xp.zeros_like(x), x * 1
        paired[:, ::2], paired[:, 1::2] = x[:, 1::2], -x[:, ::2]
        moved[rows] = x[rows[::-1]] + 1
        return paired, moved, x[::-1, ::-1] * 2, x[:, 2::3] * 2, xp.take_along_axis(x, columns, axis=1)

    @tw.jit(backend="pto-cpu", deterministic=False)
    def kernel(x, rows, columns):
        sums = (tw.scatter_add(x.astype(dtype), rows[:, None], x[rows].astype(dtype), 0) for dtype in (F32, I32))
        return *every_method(tw, x, rows, columns), *sums

    x, rows, columns = whole(37, 302, dtype=np.float16), ids(37, 100, dtype=np.int64), ids(302, 37, 60)
    expected = *every_method(np, x, rows, columns), *[combined(np.add, x, rows, x[rows])] * 2
    check_device_headers(kernel.compile(x, rows, columns).tiles)
    for got, wanted in zip(kernel(x, rows, columns), expected, strict=True):
        assert_array_equal(got, wanted)
    for bad in ((x, rows + 9, columns), (x, rows, columns - 9)):
        with pytest.raises(tw.BoundsError, match="is out of range"):
            kernel(*bad)


def test_elements_that_many_rows_share_are_gathered_once():
    @tw.jit
    def same_group(groups, order):
        return groups[order][None, :] == groups[order][:, None]

    groups, order = np.arange(500, dtype=np.int32) // 7, np.arange(500, dtype=np.int32)[::-1].copy()
    np.testing.assert_array_equal(same_group(groups, order), groups[order][None, :] == groups[order][:, None])
    assert same_group.compile(groups, order).profile(groups, order).time_us < 15


def test_elements_that_every_row_of_a_batch_shares_are_gathered_once():
    @tw.jit
    def same_group(groups, places):
        batch = tw.arange(2)[:, None, None]
        return groups[batch, places[None, None, :]] == groups[batch, places[None, ::-1, None]]

    groups, places = whole(2, 300, dtype=np.int32), np.random.default_rng(0).permutation(300)
    program = verified(same_group, groups, places)
    assert_array_equal(program(groups, places), groups[:, places][:, None, :] == groups[:, places[::-1]][:, :, None])
    assert program.profile(groups, places).time_us < 60
