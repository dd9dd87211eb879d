"""The schedules behind published device measurements, rebuilt by hand as tile programs.

Each keeps its source's tiles, loop order, buffering and division over cores. What the tile IR cannot say is left out:
the cube's unit flag, which overlaps a drain with the last matmul.
"""

from dataclasses import fields, replace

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
    launch,
    op,
    program,
    set_flag,
    sync,
    tensor,
    wait_flag,
    window,
)
from tilefwk.dtypes import CachePolicy, TileOpFormat, float16, float32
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
    Slot,
    Temporary,
    Tile,
    WaitCrossFlag,
)
from tilefwk.symbolic import Symbol, align_up, ceil_div, equal, less, less_equal, minimum, select
from tilefwk.target import Space, Target, get_target
from tilefwk.target.a2 import A2
from tilefwk.target.isa.record import Cost
from tilefwk.target.isa.table import InstructionTable

UB, L1, L0A, L0B, L0C = Space.UB, Space.L1, Space.L0A, Space.L0B, Space.L0C


def counters(names):
    return [Symbol(name, 0) for name in names.split()]


def phases(names):
    return [Symbol(name, 0, 1) for name in names.split()]


def loop(index, *bounds_and_body):
    *bounds, body = bounds_and_body
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else bounds
    return For(index, start, stop, step, flat(body))


def when(condition, then, otherwise=()):
    return If(condition, flat(then), flat(otherwise))


def flip(phase):
    return Assign(phase, 1 - phase)


def signal(pipe, id):
    return SetCrossFlag(pipe, Peers.OTHER_KIND, id)


def primed(flags, toggled, body):
    """`body`, with every buffer free at its start and every flag cleared at its end."""
    start = [[Assign(phase, 0) for phase in toggled], [set_flag(*flag) for flag in flags]]
    return [start, body, [wait_flag(*flag) for flag in flags]]


def placed(memory, dtype, capacity, addresses, valid=None, phase=0):
    """A UB tile at the source's own addresses, since they decide bank conflicts."""
    tile = Tile(f"ub_{len(memory.slots)}", UB, dtype, capacity, valid or capacity)
    memory.slots.append(Slot(tile.slot, UB, tile.nbytes, tuple(addresses), phase))
    return tile


def loads(space, shape, tile, *, passes=1, parts=1, everyone=None):
    """Only loads, all into one tile. Each core takes a band of rows, or with `everyone` all the bands.

    The columns are cut into `parts`, each read `passes` times. `everyone` is "in step" or "staggered", and bypasses L2.
    """
    (rows, cols), memory = shape, Memory()
    x = tensor("x", float16, *shape, policy=CachePolicy.NONE_CACHEABLE if everyone else None)
    cores = 48 if space is UB else 24
    part, repeat, turn, row, col = counters("part repeat turn row col")
    band = {None: BLOCK, "in step": turn, "staggered": (turn + BLOCK) % cores}[everyone] * (rows // cores)
    valid = tile[0], minimum(tile[1], cols - col)
    load = op("load", memory.tile(space, float16, tile, valid), window(x, (band + row) * cols + col, valid, cols))
    body = loop(col, part * (cols // parts), (part + 1) * (cols // parts), tile[1], [load])
    body = loop(turn, cores if everyone else 1, [loop(row, 0, rows // cores, tile[0], [body])])
    body = [loop(part, parts, [loop(repeat, passes, [body])])]
    kernel = memory.kernel([x], **{"vector" if space is UB else "cube": body})
    return program([kernel], [x], [], blocks=cores, target="910B1")


def add(cores, length, addresses, *, bypass=False, shape=(8192, 8192)):
    """z = x + y in float16, `length` elements at a time. `addresses` has those of x, y and z, for each buffer."""
    policy, (rows, cols), memory = CachePolicy.NONE_CACHEABLE if bypass else None, shape, Memory()
    x, y, z = (tensor(name, float16, *shape, policy=policy if name != "z" else None) for name in "xyz")
    (at,), (phase,) = counters("at"), phases("phase")
    first, last = ((block * (rows // cores) + minimum(block, rows % cores)) * cols for block in (BLOCK, BLOCK + 1))
    valid = 1, minimum(length, last - at)
    a, b, c = (placed(memory, float16, (1, length), each, valid, phase) for each in zip(*addresses, strict=True))
    body = [
        wait_flag(V, MTE2, phase),
        op("load", a, window(x, at, valid, length)),
        op("load", b, window(y, at, valid, length)),
        sync(MTE2, V, phase),
        wait_flag(MTE3, V, phase),
        op("add", c, a, b),
        set_flag(V, MTE2, phase),
        sync(V, MTE3, phase),
        op("store", window(z, at, valid, length), c),
        set_flag(MTE3, V, phase),
        [flip(phase)] if len(addresses) == 2 else [],
    ]
    free = [(*pipes, id) for pipes in ((V, MTE2), (MTE3, V)) for id in range(len(addresses))]
    kernel = memory.kernel([x, y, z], vector=primed(free, [phase], loop(at, first, last, length, body)))
    target = get_target("910B1")
    whole_ub = (replace(target.memories[0], size=192 << 10), *target.memories[1:])  # Ascend C reserves none of it.
    return replace(program([kernel], [x, y], [z], blocks=cores), target=replace(target, memories=whole_ub))


def adds(*addresses):
    """1000 float32 adds of 4096 elements, with the two sources and the destination at these addresses."""
    memory = Memory()
    a, b, c = (placed(memory, float32, (1, 4096), [address]) for address in addresses)
    kernel = memory.kernel([], vector=[loop(*counters("i"), 1000, [op("add", c, a, b)])])
    return program([kernel], [], [], target="910B1")


def panels(height, width, *, rows_first, rounds=1):
    """Each core owns a panel of the result, or one in each of several `rounds` down the rows."""

    def order(size, tile, body):
        turn, row, col = counters("turn panel_row panel_col")
        down = size[0] // height // rounds
        top, left = (turn * down + BLOCK % down) * height, BLOCK // down * width

        def rows(inner):
            return loop(row, top, top + height, tile[0], [inner])

        def cols(inner):
            return loop(col, left, minimum(left + width, size[1]), tile[1], [inner])

        return loop(turn, rounds, [rows(cols(body(row, col))) if rows_first else cols(rows(body(row, col)))])

    return order


def swizzled(group):
    """CATLASS deals tiles out in turn, snaking through strips `group` tiles wide along the result's longer side."""

    def order(size, tile, body):
        (task,), tall = counters("task"), size[0] > size[1]
        counts = [ceil_div(extent, step) for extent, step in zip(size[:2], tile[:2], strict=True)]
        along, across = counts if tall else counts[::-1]
        strip, inside = task // (group * across), task % (group * across)
        width = minimum(group, along - strip * group)
        major, minor = strip * group + inside % width, inside // width
        minor = select(strip % 2, across - 1 - minor, minor)
        row, col = counters("row col")
        corner = (major * tile[0], minor * tile[1]) if tall else (minor * tile[0], major * tile[1])
        return loop(task, BLOCK, along * across, BLOCKS, [*map(Assign, (row, col), corner), body(row, col)])

    return order


def gemm(
    size, tile, depths, order, target, *, b_layout=Layout.DN, dtype=float16, out=float16, shuffled=False, blocks=None
):
    """C = A B, double-buffered in L1 and L0. `size` and `tile` are (m, n, k); `depths` is the k of A's and B's loads.

    With `shuffled`, each core starts at a different part of K.
    """
    (rows, cols, depth), (m, n, k), memory = size, tile, Memory()
    a, c = tensor("a", dtype, rows, depth), tensor("c", out, rows, cols)
    b = tensor("b", dtype, *((cols, depth) if b_layout is Layout.DN else (depth, cols)))
    if b_layout is Layout.NZ:
        b = replace(b, type=replace(b.type, format=TileOpFormat.NZ))
    (inner,), (a_phase, b_phase, phase) = counters("k"), phases("a_phase b_phase phase")
    at = (inner + BLOCK * max(depths)) % depth if shuffled else inner

    def body(row, col):
        height, width = minimum(m, rows - row), minimum(n, cols - col)
        a1 = memory.tile(L1, dtype, (m, depths[0]), (height, depths[0]), copies=2, phase=a_phase)
        layout = Layout.ZN if b_layout is Layout.DN else Layout.NZ
        b1 = memory.tile(L1, dtype, (depths[1], n), (depths[1], width), layout, copies=2, phase=b_phase)
        a0 = memory.tile(L0A, dtype, (m, k), (height, k), copies=2, phase=phase)
        b0 = memory.tile(L0B, dtype, (k, n), (k, width), copies=2, phase=phase)
        total = memory.tile(L0C, float32, (m, n), (height, width))
        offset, stride = {
            Layout.DN: (col * depth + at, depth),
            Layout.ND: (at * cols + col, cols),
            Layout.NZ: (col * align_up(depth, 16) + at * 16, align_up(depth, 16) * 16),
        }[b_layout]
        sides = [
            (a1, window(a, row * depth + at, a1.valid, depth), depths[0], a_phase, a_phase),
            (b1, window(b, offset, b1.valid, stride, b_layout), depths[1], b_phase, b_phase + 2),
        ]
        step = [
            [
                when(equal(inner % held, 0), [wait_flag(MTE1, MTE2, id), op("load", l1, source), sync(MTE2, MTE1, id)])
                for l1, source, held, _, id in sides
            ],
            wait_flag(M, MTE1, phase),
            op("extract", a0, a1, 0, inner % depths[0]),
            op("extract", b0, b1, inner % depths[1], 0),
            [
                when(equal((inner + k) % held, 0), [set_flag(MTE1, MTE2, id), flip(its_phase)])
                for _, _, held, its_phase, id in sides
            ],
            sync(MTE1, M, phase),
            when(equal(inner, 0), op("matmul", total, a0, b0), op("matmul_acc", total, a0, b0)),
            [barrier(M)] if m * n < 10 * 256 else [],
            set_flag(M, MTE1, phase),
            flip(phase),
        ]
        drain = op("store", window(c, row * cols + col, (height, width), cols), total)
        return [loop(inner, 0, depth, k, step), sync(M, FIX), drain, sync(FIX, M)]

    free = [*((MTE1, MTE2, id) for id in range(4)), (M, MTE1, 0), (M, MTE1, 1)]
    kernel = memory.kernel([a, b, c], cube=primed(free, [a_phase, b_phase, phase], order(size, tile, body)))
    return program([kernel], [a, b], [c], blocks=blocks or get_target(target).cube_cores, target=target)


def hand_offs(trips, *, to_cube=False):
    """Each of 24 blocks passes a tile of 128 x 128 through one slot in GM, `trips` times, and is told when it is free.

    The cube drains the same product each time. Going the other way, the vector cores first add two fresh tiles.
    """
    side, blocks, memory, (trip,) = 128, 24, Memory(), counters("trip")
    square, rows = (side, side), (side // 2, side)
    slot = tensor("slot", float16, blocks, *square)
    x, y = (tensor(name, float16, trips if to_cube else 1, blocks, *square) for name in "xy")
    start, half = BLOCK * side * side, (BLOCK * 2 + SUBBLOCK) * side * side // 2
    whole, part = window(slot, start, square, side), window(slot, half, rows, side)
    l1, a = memory.tile(L1, float16, square), memory.tile(UB, float16, rows)
    if to_cube:
        b = memory.tile(UB, float16, rows)
        fetch = [op("load", t, window(g, trip * blocks * side * side + half, rows, side)) for t, g in ((a, x), (b, y))]
        body = [fetch, sync(MTE2, V), op("add", a, a, b), sync(V, MTE3), when(trip, WaitCrossFlag(1))]
        body += [op("store", part, a), sync(MTE3, S), sync(MTE3, MTE2), signal(MTE3, 0)]
        vector = [loop(trip, trips, body), WaitCrossFlag(1)]
        cube = [loop(trip, trips, [WaitCrossFlag(0), op("load", l1, whole), signal(MTE2, 1), barrier(MTE2)])]
    else:
        other, total = memory.tile(L1, float16, square), memory.tile(L0C, float32, square)
        left, right = memory.tile(L0A, float16, square), memory.tile(L0B, float16, square)
        cube = [
            [op("load", other, window(y, 0, square, side)), op("load", l1, window(x, start, square, side))],
            [sync(MTE2, MTE1), op("extract", left, l1, 0, 0), op("extract", right, other, 0, 0), sync(MTE1, M)],
            [op("matmul", total, left, right), sync(M, FIX)],
            loop(trip, trips, [op("store", whole, total), signal(FIX, 0), WaitCrossFlag(1)]),
        ]
        vector = [loop(trip, trips, [WaitCrossFlag(0), op("load", a, part), signal(MTE2, 1), barrier(MTE2)])]
    kernel = memory.kernel([x, y, slot], cube=cube, vector=vector)
    return program([kernel], [x, y], [slot], host=[launch(kernel, blocks)] * 2)  # They were timed after warming up.


class StaticTiles(Target):
    """PTO-ISA's attention has tiles with static extents, which take the headers' shorter paths.

    Reducing float32 rows of 32 x 256 is then 144 repeats in four instructions, and the cast sees its tile as one row.
    """

    @property
    def arch(self):
        return STATIC_A2


def with_static_costs():
    costs = {"row_max": Cost(144 / 128, 31 + 3 * 18), "row_sum": Cost(144 / 128, 38 + 3 * 18), "convert": Cost(1, 32)}
    return InstructionTable(replace(record, cost=costs.get(record.name, record.cost)) for record in A2.instructions)


STATIC_A2 = replace(A2, build_instructions=with_static_costs)


def attention(queries, keys, target, *, runs=1):
    """PTO-ISA's flash attention for one head of 128: a block takes 128 queries, and 256 keys at a time.

    Scores, probabilities and products pass between the cube and the vector cores through queues of 8 in GM, and the
    scores run 4 tiles ahead of the products.
    """
    side, ring, lead, tiles, blocks, memory = 128, 8, 4, keys // 256, queries // 128, Memory()
    q, k, v = tensor("q", float16, queries, side), tensor("k", float16, keys, side), tensor("v", float16, keys, side)
    o, square = tensor("o", float32, queries, side), (side, side)
    scores = tensor("scores", float32, blocks, ring, 2, *square)
    weights = tensor("weights", float16, blocks, ring, 2, *square)
    products = tensor("products", float32, blocks, ring, 1, *square)
    (turn, half), (phase, total_phase, ub_phase) = counters("turn half"), phases("phase total_phase ub_phase")
    ahead, behind = less(turn, tiles), less_equal(lead, turn)
    late = turn - lead

    def queued(queue, tile, part, row=0, rows=side):
        offset = (((BLOCK * ring + tile % ring) * queue.type.shape[2] + part) * side + row) * side
        return window(queue, offset, (rows, side), side)

    def room(tile, id):
        return when(less_equal(ring, tile), WaitCrossFlag(id))

    def drained(*ids):
        return [WaitCrossFlag(id) for id in ids for _ in range(min(ring, tiles))]

    q1 = memory.tile(L1, float16, square)
    k1 = memory.tile(L1, float16, square, layout=Layout.ZN, copies=2, phase=half)
    p1, v1 = (memory.tile(L1, float16, square, copies=2, phase=half) for _ in range(2))
    a0, b0 = (memory.tile(space, float16, square, copies=2, phase=phase) for space in (L0A, L0B))
    total = memory.tile(L0C, float32, square, copies=2, phase=total_phase)

    def multiply(left, right, id, first):
        return [
            [sync(MTE2, MTE1, id), wait_flag(M, MTE1, phase), op("extract", a0, left, 0, 0)],
            [op("extract", b0, right, 0, 0), set_flag(MTE1, MTE2, id), sync(MTE1, M, phase)],
            when(first, [wait_flag(FIX, M, total_phase), op("matmul", total, a0, b0)], op("matmul_acc", total, a0, b0)),
            [set_flag(M, MTE1, phase), flip(phase)],
        ]

    def drain(destination):
        store = op("store", destination, total)
        return [sync(M, FIX, total_phase), store, set_flag(FIX, M, total_phase), flip(total_phase)]

    score = [
        wait_flag(MTE1, MTE2, half),
        op("load", k1, window(k, (turn * 2 + half) * side * side, square, side, Layout.DN)),
        multiply(q1, k1, half, 1),
        drain(queued(scores, turn, half)),
    ]
    weigh = [
        wait_flag(MTE1, MTE2, half + 2),
        op("load", v1, window(v, (late * 2 + half) * side * side, square, side)),
        when(equal(half, 0), WaitCrossFlag(2)),
        op("load", p1, queued(weights, late, half)),
        multiply(p1, v1, half + 2, equal(half, 0)),
    ]
    cube_turn = [
        when(ahead, [room(turn, 1), loop(half, 2, score), signal(FIX, 0)]),
        when(
            behind,
            [loop(half, 2, weigh), signal(MTE2, 3), room(late, 5), drain(queued(products, late, 0)), signal(FIX, 4)],
        ),
    ]
    cube = primed(
        [*((MTE1, MTE2, id) for id in range(4)), *((*pipes, id) for pipes in ((M, MTE1), (FIX, M)) for id in range(2))],
        [phase, total_phase],
        [
            op("load", q1, window(q, BLOCK * side * side, square, side)),
            loop(turn, tiles + lead, cube_turn),
            drained(1, 5),
        ],
    )

    s = memory.tile(UB, float32, (32, 256), copies=2, phase=ub_phase)
    product = replace(s, capacity=(64, side), valid=(64, side))
    scratch = memory.tile(UB, float32, (32, 256))
    peak, new_peak, mass, new_mass = (memory.tile(UB, float32, (1, 64)) for _ in range(4))
    decays = memory.tile(UB, float32, (ring, 64))
    p = memory.tile(UB, float16, (32, 256), copies=2, phase=ub_phase)
    running = memory.tile(UB, float32, (64, side))

    def row_of(tile, offset=0):
        return replace(tile, capacity=(1, 32), valid=(1, 32), offset=offset + half * 128)

    def column(tile, rows=32):
        return replace(tile, capacity=(rows, 1), valid=(rows, 1), layout=Layout.DN)

    def columns(tile, part):
        return replace(tile, valid=(32, side), offset=part * side * tile.dtype.itemsize)

    def chain(*instructions):
        return [[instruction, barrier(V)] for instruction in instructions]

    old, new, decay, row = row_of(peak), row_of(new_peak), row_of(decays, turn % ring * 256), SUBBLOCK * 64 + half * 32
    softmax = [
        wait_flag(V, MTE2, ub_phase),
        [op("load", columns(s, part), queued(scores, turn, part, row, 32)) for part in range(2)],
        [sync(MTE2, V, ub_phase), wait_flag(MTE3, V, ub_phase)],
        chain(
            op("row_max", column(new), s, scratch),
            op("max", new, new, old),
            op("sub", decay, old, new),
            op("muls", old, new, 1.0),
            op("row_expand_sub", s, s, column(new), scratch),
            op("muls", decay, decay, side**-0.5),
            op("muls", s, s, side**-0.5),
            op("exp", decay, decay),
            op("exp", s, s),
            op("convert", p, s, mode="rint"),
            op("mul", row_of(mass), decay, row_of(mass)),
            op("row_sum", column(row_of(new_mass)), s, scratch),
            op("add", row_of(mass), row_of(mass), row_of(new_mass)),
        ),
        [set_flag(V, MTE2, ub_phase), sync(V, MTE3, ub_phase), when(equal(half, 0), room(turn, 3))],
        [op("store", queued(weights, turn, part, row, 32), columns(p, part)) for part in range(2)],
        [set_flag(MTE3, V, ub_phase), flip(ub_phase)],
    ]
    update = [
        [WaitCrossFlag(4), wait_flag(V, MTE2, ub_phase)],
        [op("load", product, queued(products, late, 0, SUBBLOCK * 64, 64)), signal(MTE2, 5), sync(MTE2, V, ub_phase)],
        chain(
            op("row_expand_mul", running, running, column(replace(decays, offset=late % ring * 256), 64), scratch),
            op("add", running, running, product),
        ),
        [set_flag(V, MTE2, ub_phase), flip(ub_phase)],
    ]
    vector_turn = [
        when(ahead, [WaitCrossFlag(0), loop(half, 2, softmax), signal(MTE2, 1), signal(MTE3, 2)]),
        when(behind, update),
    ]
    vector = primed(
        [(*pipes, id) for pipes in ((V, MTE2), (MTE3, V)) for id in range(2)],
        [ub_phase],
        [
            chain(op("fill", peak, -1e30), op("fill", mass, 0.0), op("fill", running, 0.0)),
            loop(turn, tiles + lead, vector_turn),
            [op("row_expand_div", running, running, column(mass, 64), scratch), sync(V, MTE3, 2)],
            op("store", window(o, (BLOCK * side + SUBBLOCK * 64) * side, (64, side), side), running),
            drained(3),
        ],
    )

    kernel = memory.kernel([q, k, v, o, scores, weights, products], cube=cube, vector=vector)
    temporaries, used = [], 0
    for queue in (scores, weights, products):
        temporaries.append(Temporary(queue.name, used, queue.type.nbytes))
        used += queue.type.nbytes
    host = [launch(kernel, blocks)] * runs
    tiles = program([kernel], [q, k, v], [o], host=host, temporaries=temporaries, target=target)
    return replace(tiles, target=StaticTiles(*(getattr(tiles.target, field.name) for field in fields(Target))))
