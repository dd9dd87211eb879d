"""Each correct program beside its faulty twin."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.sim.programs import (
    INDEX,
    L0A,
    L0B,
    L0C,
    L1,
    UB,
    call,
    exp_of_square,
    matmul,
    random,
    softmax,
    statements,
    without,
)
from tests.tools.assembly import (
    FIX,
    MTE1,
    MTE2,
    MTE3,
    M,
    Memory,
    S,
    V,
    barrier,
    flat,
    op,
    program,
    set_flag,
    sync,
    tensor,
    wait_flag,
    window,
)
from tilefwk.dtypes import float16, float32, int32
from tilefwk.errors import BoundsError, CapacityError, HazardError
from tilefwk.ir.tile import (
    BLOCK,
    BLOCKS,
    SUBBLOCK,
    For,
    If,
    Instruction,
    Iteration,
    Peers,
    PipeBarrier,
    Read,
    SetCrossFlag,
    SetFlag,
    Temporary,
    WaitCrossFlag,
    WaitFlag,
)
from tilefwk.sim.checks.gm_races import overlapping
from tilefwk.sim.geometry import Footprint
from tilefwk.symbolic import equal

X, Y, T, U = (tensor(name, float32, 4, 8) for name in "xytu")

SAMPLES = {
    "softmax": (softmax(), [random(80, 61)], {"rows": 80, "cols": 61}),
    "matmul": (
        matmul(),
        [random(70, 72, dtype=float16), random(72, 40, dtype=float16)],
        {"rows": 70, "cols": 40, "depth": 72},
    ),
    "mixed": (exp_of_square(), [random(6, 16, 16, dtype=float16)], {}),
}


def run_sample(name, *removed):
    tiles, arguments, scalars = SAMPLES[name]
    return call(without(tiles, *removed), *arguments, **scalars)


def run_vector(build, blocks=1, x=None):
    """Runs `build(memory, tile)` as a kernel on X, Y and the temporary T."""
    memory = Memory()
    body = build(memory, memory.tile(UB, float32, (4, 8)))
    kernel = memory.kernel([X, Y, T], vector=body)
    tiles = program([kernel], [X], [Y], blocks=blocks, temporaries=[Temporary("t", 0, 128)])
    return call(tiles, random(4, 8) if x is None else x)


def whole(buffer):
    return window(buffer, 0, (4, 8), 8)


def store(tile, buffer=Y, source=V):
    return [sync(source, MTE3), op("store", whole(buffer), tile)]


@pytest.mark.parametrize("name", SAMPLES)
def test_every_flag_and_barrier_is_missed(name):
    run_sample(name)
    for statement in statements(SAMPLES[name][0], SetFlag | WaitFlag | PipeBarrier | SetCrossFlag | WaitCrossFlag):
        with pytest.raises(HazardError):
            run_sample(name, statement)


@pytest.mark.parametrize(
    ("name", "source", "target"),
    [("softmax", *pipes) for pipes in [(MTE2, V), (V, MTE2), (V, MTE3), (MTE3, V)]]
    + [("matmul", *pipes) for pipes in [(MTE2, MTE1), (MTE1, MTE2), (MTE1, M), (M, MTE1), (M, FIX), (FIX, M)]],
)
def test_a_set_removed_with_its_wait_leaves_a_race(name, source, target):
    flags = [s for s in statements(SAMPLES[name][0], SetFlag | WaitFlag) if (s.source, s.target) == (source, target)]
    with pytest.raises(HazardError, match=r"race|twice"):
        run_sample(name, *flags)


def test_a_race_names_both_lines_and_the_flag():
    def build(memory, tile):
        first = op("load", tile, whole(X))
        second = op("exp", tile, tile)
        return [first, second, store(tile)]

    with pytest.raises(HazardError, match=r"race at UB byte 0.*set_flag\(MTE2, V\)") as caught:
        run_vector(build)
    assert 'first = op("load"' in str(caught.value)
    assert 'second = op("exp"' in str(caught.value)


@pytest.mark.parametrize("id", [0, 1])
def test_a_hand_off_needs_its_cross_flags(id):
    flags = [s for s in statements(SAMPLES["mixed"][0], SetCrossFlag | WaitCrossFlag) if s.id == id]
    with pytest.raises(HazardError, match=r"race at element \d+ of 'relay'.*cross-core flag"):
        run_sample("mixed", *flags)


def test_blocks_may_not_share_a_hand_off():
    with pytest.raises(HazardError, match=r"block 1 writes .* block 0 writes"):
        call(exp_of_square(private=False), random(6, 16, 16, dtype=float16))


@pytest.mark.parametrize(("rows", "needed"), [(144, True), (160, False)])
def test_matmuls_need_a_barrier_below_ten_fractals(rows, needed):
    def run(between):
        y, memory = tensor("y", float32, rows, 16), Memory()
        zeros, a = (memory.tile(space, float16, (rows, 16)) for space in (L1, L0A))
        b, total = memory.tile(L0B, float16, (16, 16)), memory.tile(L0C, float32, (rows, 16))
        body = [op("fill", zeros, 0), sync(MTE2, MTE1), op("extract", a, zeros, 0, 0), op("extract", b, zeros, 16, 0)]
        body += [sync(MTE1, M), op("matmul", total, a, b), between, op("matmul_acc", total, a, b), sync(M, FIX)]
        body += [op("store", window(y, 0, (rows, 16), 16), total)]
        return call(program([memory.kernel([y], cube=body)], [], [y]))

    assert not run(barrier(M) if needed else []).any()
    if needed:
        with pytest.raises(HazardError, match=r"pipe_barrier\(M\)"):
            run([])


def test_two_stores_to_the_same_place_need_a_barrier():
    def build(between):
        return lambda _, tile: [op("fill", tile, 1.0), store(tile), between, op("store", whole(Y), tile)]

    assert run_vector(build(barrier(MTE3))).all()
    with pytest.raises(HazardError, match=r"pipe_barrier\(MTE3\)"):
        run_vector(build([]))


@pytest.mark.parametrize("rival", ["store_add", "store", "load"])
def test_atomic_adds_may_meet_only_each_other(rival):
    memory, x = Memory(), np.zeros((4, 8), np.float32)
    tile = memory.tile(UB, float32, (4, 8))
    last = (*flat([sync(V, MTE2)]), op("load", tile, whole(X))) if rival == "load" else (op(rival, whole(X), tile),)
    body = [op("fill", tile, 1.0), sync(V, MTE3), If(equal(BLOCK, 2), last, (op("store_add", whole(X), tile),))]
    tiles = program([memory.kernel([X], vector=body)], [X], [], blocks=3)
    tiles = replace(tiles, signature=replace(tiles.signature, written=("x",)))
    if rival == "store_add":
        call(tiles, x)
        assert (x == 3).all()
    else:
        with pytest.raises(HazardError, match="race at element 0 of 'x': block 2"):
            call(tiles, x)


@pytest.mark.parametrize("width", [1, 2])
def test_blocks_may_interleave_columns_but_not_share_them(width):
    def build(_, tile):
        column = replace(tile, valid=(4, width))
        place = window(Y, BLOCK - (BLOCK // 7) * (width - 1), (4, width), 8)
        return [op("fill", column, BLOCK), sync(V, MTE3), op("store", place, column)]

    if width == 1:
        assert run_vector(build, blocks=8).tolist() == [list(range(8))] * 4
    else:
        with pytest.raises(HazardError, match="race at element 1 of 'y': block 1 writes"):
            run_vector(build, blocks=8)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([set_flag(V, MTE2), set_flag(V, MTE2), wait_flag(V, MTE2), wait_flag(V, MTE2)], "twice.*no wait_flag"),
        ([sync(V, MTE2), sync(V, MTE2)], "twice.*flag back from MTE2"),
        ([set_flag(V, MTE2)], "left set"),
        ([wait_flag(V, MTE2)], "deadlock"),
    ],
)
def test_misused_flags(flags, message):
    def build(flags):
        return lambda _, tile: [flags, op("fill", tile, 1.0), store(tile)]

    assert run_vector(build([sync(V, MTE2), sync(MTE2, V), sync(V, MTE2)])).all()
    with pytest.raises(HazardError, match=message):
        run_vector(build(flags))


def run_flags(cube, vector):
    call(program([Memory().kernel([], cube=cube, vector=vector)], [], []))


def test_at_most_fifteen_cross_flags_may_be_pending():
    produce, consume = SetCrossFlag(FIX, Peers.OTHER_KIND, 0), WaitCrossFlag(0)
    run_flags([produce] * 15, [consume] * 15)
    run_flags([produce, WaitCrossFlag(1)] * 40, [consume, SetCrossFlag(MTE2, Peers.OTHER_KIND, 1)] * 40)
    with pytest.raises(HazardError, match="more than 15 pending"):
        run_flags([produce] * 16, [consume] * 16)
    with pytest.raises(HazardError, match="may overtake"):
        run_flags([produce, replace(produce, pipe=MTE2)], [consume] * 2)


def test_cores_that_wait_for_each_other_deadlock():
    cube = [WaitCrossFlag(1), SetCrossFlag(FIX, Peers.OTHER_KIND, 0)]
    vector = [WaitCrossFlag(0), SetCrossFlag(MTE3, Peers.OTHER_KIND, 1)]
    run_flags(cube[::-1], vector)
    with pytest.raises(HazardError, match=r"deadlock.*the cube core is stuck.*vector core 1 is stuck"):
        run_flags(cube, vector)


def test_vector_cores_exchange_rows():
    def run(meet):
        memory = Memory()
        half = memory.tile(UB, float32, (2, 8))
        mine, other = ((SUBBLOCK * 16, (2, 8), 8), (16 - SUBBLOCK * 16, (2, 8), 8))
        body = [op("fill", half, SUBBLOCK), sync(V, MTE3), op("store", window(T, *mine), half), sync(MTE3, MTE2), meet]
        body += [op("load", half, window(T, *other)), sync(MTE2, MTE3), op("store", window(Y, *mine), half)]
        kernel = memory.kernel([Y, T], cube=[], vector=body)
        return call(program([kernel], [], [Y], temporaries=[Temporary("t", 0, 128)]))

    assert run([SetCrossFlag(MTE3, Peers.VECTORS, 2), WaitCrossFlag(2)])[:, 0].tolist() == [1, 1, 0, 0]
    with pytest.raises(HazardError, match=r"race.*vector core 1 writes.*vector core 0 reads"):
        run([])


@pytest.mark.parametrize(
    ("between", "refresh", "message"),
    [(sync(MTE3, S), True, None), (sync(MTE3, S), False, "needs `refresh`"), ([], True, r"set_flag\(MTE3, S\)")],
)
def test_scalar_read_of_what_the_launch_stored(between, refresh, message):
    def build(memory, tile):
        numbers = memory.tile(UB, int32, (4, 8))
        body = [op("fill", numbers, 7), sync(V, MTE3), op("store", replace(whole(T), dtype=int32), numbers), between]
        return [
            body,
            Read(INDEX, "t", int32, 3, refresh),
            op("fill", tile, INDEX),
            sync(V, MTE3, 1),
            op("store", whole(Y), tile),
        ]

    if message is None:
        assert (run_vector(build) == 7).all()
    else:
        with pytest.raises(HazardError, match=message):
            run_vector(build)


@pytest.mark.parametrize("blocks", [1, 2])
def test_iterations_are_held_to_their_promise(blocks):
    def build(row_of):
        def body(_, tile):
            row = replace(tile, valid=(1, 8))
            write = op("store", window(Y, row_of(INDEX) * 8, (1, 8), 8), row)
            trip = flat(Iteration((INDEX,), ("y",)), op("fill", row, INDEX), sync(V, MTE3), write, sync(MTE3, V))
            return [For(INDEX, BLOCK, 4, BLOCKS, trip)]

        return body

    assert run_vector(build(lambda i: 3 - i), blocks)[:, 0].tolist() == [3, 2, 1, 0]
    with pytest.raises(HazardError, match=r"not independent.*iteration 1 writes.*iteration 0 writes"):
        run_vector(build(lambda i: i // 2), blocks)


def test_padding_of_k_must_be_zeroed_but_not_that_of_m_and_n():
    tiles = matmul()
    unpadded = without(tiles, *(s for s in statements(tiles, Instruction) if s.name == "zero_pad"))
    a, b = random(5, 48, dtype=float16), random(48, 7, dtype=float16)
    np.testing.assert_allclose(call(unpadded, a, b, rows=5, cols=7, depth=48), np.float32(a) @ np.float32(b), atol=1e-4)
    for depth, left in ((8, "unwritten"), (40, "stale data")):
        with pytest.raises(HazardError, match=f"{left}.*padding of K"):
            call(unpadded, a[:, :depth].copy(), b[:depth], rows=5, cols=7, depth=depth)


def test_scratch_is_left_holding_junk():
    def build(memory, tile):
        other = memory.tile(UB, int32, (1, 8))
        scratch = memory.tile(UB, float32, (1, 192))
        kept = replace(scratch, capacity=(4, 8), valid=(4, 8))
        return [
            op("fill", kept, 1.0),
            barrier(V),
            op("iota", other, 0, scratch),
            barrier(V),
            op("exp", tile, kept),
            store(tile),
        ]

    with pytest.raises(HazardError, match=r"128 of those 128 bytes are unwritten: iota .* left junk"):
        run_vector(build)


def test_a_ragged_load_spoils_the_rest_of_its_block():
    def build(_, tile):
        load = op("load", replace(tile, valid=(4, 5)), window(X, 0, (4, 5), 8))
        return [op("fill", tile, 0.0), sync(V, MTE2), load, store(tile, source=MTE2)]

    with pytest.raises(HazardError, match="12 of the 32 elements of 'y', from element 5"):
        run_vector(build)


def test_a_block_does_not_inherit_the_buffers_of_the_one_before():
    def build(_, tile):
        return [For(INDEX, BLOCK, 1, 1, flat(op("fill", tile, 1.0), barrier(V))), op("exp", tile, tile)]

    with pytest.raises(HazardError, match=r"exp reads .* unwritten"):
        run_vector(build, blocks=2)


def test_a_result_must_be_written():
    with pytest.raises(HazardError, match="32 of the 32 elements of 'y'"):
        run_vector(lambda *_: [])


def copier(name, source, destination, rows, compute=False):
    memory = Memory()
    tile = memory.tile(UB, float32, (4, 8), (rows, 8))
    body = [op("load", tile, window(source, 0, (rows, 8), 8)), sync(MTE2, V), [op("abs", tile, tile)] * compute]
    body += [sync(V, MTE3), op("store", window(destination, 0, (rows, 8), 8), tile)]
    return memory.kernel([source, destination], vector=body, name=name)


def test_a_partly_written_temporary_may_be_copied_but_not_used():
    def run(used, compute):
        y = tensor("y", float32, used, 8)
        kernels = [copier("part", X, T, 3), copier("all", T, U, 4), copier("use", U, y, used, compute)]
        return call(program(kernels, [X], [y], temporaries=[Temporary("t", 0, 128), Temporary("u", 128, 128)]), x)

    x = random(4, 8)
    np.testing.assert_array_equal(run(3, compute=True), abs(x[:3]))
    with pytest.raises(HazardError, match="a part of 'u' that is unwritten"):
        run(4, compute=True)
    with pytest.raises(HazardError, match="8 of the 32 elements of 'y', from element 24"):
        run(4, compute=False)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([(X, T), (X, U), (U, Y)], None),
        ([(X, T), (U, Y)], "a part of 'u' that is unwritten"),
        ([(X, T), (X, U), (T, Y)], "'u' took over its workspace"),
        ([(X, T), (T, U), (U, Y)], "share workspace bytes"),
    ],
)
def test_temporaries_that_share_bytes(steps, message):
    kernels = [copier(f"k{n}", *pair, 4, compute=True) for n, pair in enumerate(steps)]
    tiles, x = program(kernels, [X], [Y], temporaries=[Temporary("t", 0, 128), Temporary("u", 0, 128)]), random(4, 8)
    if message is None:
        np.testing.assert_array_equal(call(tiles, x), abs(x))
    else:
        with pytest.raises(HazardError, match=message):
            call(tiles, x)


def test_a_gather_is_judged_by_the_offsets_of_each_call():
    offsets, memory = tensor("offsets", int32, 4, 8), Memory()
    source, picked = memory.tile(UB, float32, (8, 8), (4, 8)), memory.tile(UB, float32, (4, 8))
    picks = memory.tile(UB, int32, (4, 8))
    body = [op("load", source, whole(X)), op("load", picks, whole(offsets)), sync(MTE2, V)]
    body += [memory.with_scratch("gather", picked, source, picks), store(picked)]
    tiles = program([memory.kernel([X, offsets, Y], vector=body)], [X, offsets], [Y])
    x, backwards = random(4, 8), np.arange(31, -1, -1, np.int32).reshape(4, 8)
    np.testing.assert_array_equal(call(tiles, x, backwards), x[::-1, ::-1])
    with pytest.raises(HazardError, match="1 of the 32 elements of 'y'"):
        call(tiles, x, backwards + 1)
    with pytest.raises(BoundsError, match="gather"):
        call(tiles, x, backwards + 40)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"valid": (5, 8)}, BoundsError, "valid region of 5 x 8"),
        ({"valid": (0, 8)}, BoundsError, "valid region of 0 x 8"),
        ({"offset": 32}, BoundsError, "has 128 bytes, and the tile covers bytes 32 to 160"),
        ({"offset": 4, "valid": (1, 8)}, BoundsError, "not a multiple of 32"),
        ({"valid": (3, 8)}, CapacityError, "valid extents"),
    ],
)
def test_operands_are_checked_with_their_values(change, error, message):
    with pytest.raises(error, match=message):
        run_vector(lambda _, tile: [op("load", replace(tile, **change), whole(X))])


def test_operands_overlap_exactly_or_not_at_all():
    def build(_, tile):
        top = replace(tile, valid=(3, 8))
        return [op("fill", tile, 1.0), barrier(V), op("exp", top, replace(top, offset=32))]

    with pytest.raises(HazardError, match="coincide exactly or not at all"):
        run_vector(build)


FOOTPRINTS = st.builds(Footprint.of, st.integers(0, 40), st.integers(1, 5), st.integers(1, 6), st.integers(1, 12))


@given(st.lists(FOOTPRINTS, max_size=6))
def test_overlaps_are_exact_to_the_byte(footprints):
    covered = [{f.start + run * f.pitch + at for run in range(f.runs) for at in range(f.length)} for f in footprints]
    shared = {(a, b): covered[a] & covered[b] for b in range(len(covered)) for a in range(b)}
    assert set(overlapping(footprints)) == {pair for pair, both in shared.items() if both}
    for (a, b), both in shared.items():
        assert footprints[a].first_shared(footprints[b]) == min(both, default=None)
