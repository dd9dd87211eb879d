"""Correct tile programs, written by hand, and ways to break them."""

from dataclasses import replace

import numpy as np

from tests.tools.assembly import (
    FIX,
    MTE1,
    MTE2,
    MTE3,
    M,
    Memory,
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
from tilefwk import sim
from tilefwk.dtypes import accumulator_of, float16, float32
from tilefwk.ir.tile import (
    BLOCK,
    BLOCKS,
    SUBBLOCK,
    Assign,
    For,
    If,
    Layout,
    Peers,
    SetCrossFlag,
    Temporary,
    WaitCrossFlag,
)
from tilefwk.ir.tile.verifier import verify_tiles
from tilefwk.symbolic import Symbol, ceil_div, equal, evaluate, minimum
from tilefwk.target import Space

UB, L1, L0A, L0B, L0C = Space.UB, Space.L1, Space.L0A, Space.L0B, Space.L0C
ROWS, COLS, DEPTH = Symbol("rows", 0), Symbol("cols", 0), Symbol("depth", 0)
INDEX, INNER, PHASE = Symbol("i", 0), Symbol("k", 0), Symbol("phase", 0, 1)


def call(tiles, *arguments, check=True, **scalars):
    """The program's one result, or all of them."""
    signature = tiles.signature
    arrays = {buffer.name: array for buffer, array in zip(signature.arguments, arguments, strict=True)}
    for result in signature.results:
        arrays[result.name] = np.zeros([evaluate(n, scalars) for n in result.type.shape], result.type.dtype.numpy)
    sim.run(tiles, arrays, scalars, check)
    results = [arrays[result.name] for result in signature.results]
    return results[0] if len(results) == 1 else results


def random(*shape, dtype=float32):
    values = np.random.default_rng(sum(shape)).standard_normal(shape)
    return (values if dtype.is_float else values * 30).astype(dtype.numpy)


def statements(tiles, kind):
    return [s for kernel in tiles.kernels for s in kernel.statements() if isinstance(s, kind)]


def without(tiles, *removed):
    def keep(body):
        kept = [s for s in body if not any(s is other for other in removed)]
        kept = [replace(s, body=keep(s.body)) if isinstance(s, For) else s for s in kept]
        return tuple(
            replace(s, then=keep(s.then), otherwise=keep(s.otherwise)) if isinstance(s, If) else s for s in kept
        )

    kernels = [replace(k, **{core.value: keep(body) for core, body in k.parts.items()}) for k in tiles.kernels]
    return replace(tiles, kernels=tuple(kernels))


def verified(tiles):
    verify_tiles(tiles)
    return tiles


def softmax(height=8, width=64, blocks=2):
    """Double-buffered, over rows of at most `width` columns."""
    x, y, memory = tensor("x", float32, ROWS, COLS), tensor("y", float32, ROWS, COLS), Memory()
    valid = minimum(height, ROWS - INDEX * height), COLS
    a, b = (memory.tile(UB, float32, (height, width), valid, copies=2, phase=PHASE) for _ in range(2))
    column = memory.tile(UB, float32, (height, 1), (valid[0], 1), Layout.DN)
    scratch = memory.tile(UB, float32, (height, width))
    place = INDEX * height * COLS, valid, COLS
    body = flat(
        wait_flag(V, MTE2, PHASE),
        op("load", a, window(x, *place)),
        sync(MTE2, V, PHASE),
        op("row_max", column, a, scratch),
        barrier(V),
        op("row_expand_sub", a, a, column, scratch),
        barrier(V),
        op("exp", a, a),
        barrier(V),
        op("row_sum", column, a, scratch),
        barrier(V),
        wait_flag(MTE3, V, PHASE),
        op("row_expand_div", b, a, column, scratch),
        barrier(V),
        set_flag(V, MTE2, PHASE),
        sync(V, MTE3, PHASE),
        op("store", window(y, *place), b),
        set_flag(MTE3, V, PHASE),
        Assign(PHASE, 1 - PHASE),
    )
    free = [(*pipes, id) for pipes in ((V, MTE2), (MTE3, V)) for id in range(2)]
    part = [
        Assign(PHASE, 0),
        [set_flag(*flag) for flag in free],
        For(INDEX, BLOCK, ceil_div(ROWS, height), BLOCKS, body),
        [wait_flag(*flag) for flag in free],
    ]
    kernel = memory.kernel([x, y], vector=part, scalars=[ROWS, COLS])
    return verified(program([kernel], [x], [y], blocks=blocks, sizes=[ROWS, COLS]))


def matmul(dtype=float16, m=32, n=32, k=32, transposed=False, blocks=2):
    """Single-buffered, with the ragged end of K zeroed. `transposed` takes both operands stored the other way."""
    a = tensor("a", dtype, *((DEPTH, ROWS) if transposed else (ROWS, DEPTH)))
    b = tensor("b", dtype, *((COLS, DEPTH) if transposed else (DEPTH, COLS)))
    c, memory = tensor("c", accumulator_of(dtype), ROWS, COLS), Memory()
    row, col = INDEX // ceil_div(COLS, n) * m, INDEX % ceil_div(COLS, n) * n
    rows, cols, depth = minimum(m, ROWS - row), minimum(n, COLS - col), minimum(k, DEPTH - INNER)
    if transposed:
        left = window(a, INNER * ROWS + row, (rows, depth), ROWS, Layout.DN)
        right = window(b, col * DEPTH + INNER, (depth, cols), DEPTH, Layout.DN)
    else:
        left = window(a, row * DEPTH + INNER, (rows, depth), DEPTH)
        right = window(b, INNER * COLS + col, (depth, cols), COLS)
    layout = Layout.ZN if transposed else Layout.NZ
    a1, b1 = (
        memory.tile(L1, dtype, (m, k), (rows, depth), layout),
        memory.tile(L1, dtype, (k, n), (depth, cols), layout),
    )
    a0, b0 = memory.tile(L0A, dtype, (m, k), (rows, depth)), memory.tile(L0B, dtype, (k, n), (depth, cols))
    total = memory.tile(L0C, c.type.dtype, (m, n), (rows, cols))
    step = flat(
        op("load", a1, left),
        op("load", b1, right),
        If(1 - equal(depth, k), flat(barrier(MTE2), op("zero_pad", a1), op("zero_pad", b1))),
        sync(MTE2, MTE1),
        op("extract", a0, a1, 0, 0),
        op("extract", b0, b1, 0, 0),
        sync(MTE1, MTE2),
        sync(MTE1, M),
        If(equal(INNER, 0), (op("matmul", total, a0, b0),), (op("matmul_acc", total, a0, b0),)),
        sync(M, MTE1),
    )
    body = flat(
        For(INNER, 0, DEPTH, k, step),
        sync(M, FIX),
        op("store", window(c, row * COLS + col, (rows, cols), COLS), total),
        sync(FIX, M),
    )
    loop = For(INDEX, BLOCK, ceil_div(ROWS, m) * ceil_div(COLS, n), BLOCKS, body)
    kernel = memory.kernel([a, b, c], cube=[loop], scalars=[ROWS, COLS, DEPTH])
    return verified(program([kernel], [a, b], [c], blocks=blocks, sizes=[ROWS, COLS, DEPTH]))


def exp_of_square(trips=3, blocks=2, private=True):
    """A mixed kernel: the cube squares 16 x 16 matrices and hands each to the vector cores, which take half each."""
    x, y = tensor("x", float16, blocks * trips, 16, 16), tensor("y", float32, blocks * trips, 16, 16)
    relay, memory = tensor("relay", float32, blocks, 16, 16), Memory()
    a1, a0, b0 = (memory.tile(space, float16, (16, 16)) for space in (L1, L0A, L0B))
    square, half = memory.tile(L0C, float32, (16, 16)), memory.tile(UB, float32, (16, 8))
    mine, item = BLOCK * 256 if private else 0, (BLOCK * trips + INDEX) * 256
    produce = flat(
        op("load", a1, window(x, item, (16, 16), 16)),
        sync(MTE2, MTE1),
        op("extract", a0, a1, 0, 0),
        op("extract", b0, a1, 0, 0),
        sync(MTE1, M),
        op("matmul", square, a0, b0),
        sync(M, FIX),
        WaitCrossFlag(1),
        op("store", window(relay, mine, (16, 16), 16), square),
        SetCrossFlag(FIX, Peers.OTHER_KIND, 0),
        sync(FIX, MTE2),
    )
    consume = flat(
        WaitCrossFlag(0),
        op("load", half, window(relay, mine + SUBBLOCK * 8, (16, 8), 16)),
        SetCrossFlag(MTE2, Peers.OTHER_KIND, 1),
        sync(MTE2, V),
        op("exp", half, half),
        sync(V, MTE3),
        op("store", window(y, item + SUBBLOCK * 8, (16, 8), 16), half),
        sync(MTE3, MTE2),
    )
    kernel = memory.kernel(
        [x, y, relay],
        cube=[For(INDEX, 0, trips, 1, produce), WaitCrossFlag(1)],
        vector=[SetCrossFlag(MTE2, Peers.OTHER_KIND, 1), For(INDEX, 0, trips, 1, consume)],
    )
    return verified(program([kernel], [x], [y], blocks=blocks, temporaries=[Temporary("relay", 0, blocks * 1024)]))
