"""The schedules behind published device measurements, rebuilt in explicit tiles.

Each keeps its source's tiles, loop order, buffering and division over cores. What the tile IR cannot say is left out:
the cube's unit flag, which overlaps a drain with the last matmul.
"""

from dataclasses import fields, replace
from functools import cached_property

import tilefwk as tw
from tilefwk import float16, float32, tiles
from tilefwk.ir.tile import Launch, Layout, PipeBarrier, map_bodies, map_parts
from tilefwk.passes import lower
from tilefwk.target import Pipe, Target, get_target
from tilefwk.target.a2 import A2
from tilefwk.target.isa.record import Cost
from tilefwk.target.isa.table import InstructionTable

UB, L1 = "UB", "L1"


def tensor(dtype, *shape, bypass=False, **options):
    made = tw.Tensor(dtype, shape, **options)
    if bypass:
        made.set_cache_policy(tw.CachePolicy.NONE_CACHEABLE, True)
    return made


def compiled(function, *tensors, target, runs=1, blocks=None):
    """The tile program, which launches its kernel `runs` times. `target` is a chip's name or a Target."""
    target = get_target(target) if isinstance(target, str) else target
    program = lower(tiles.kernel(function, target=target.name, backend="eager").compile(*tensors).graph, target)
    host = (replace(step, blocks=blocks) if blocks and isinstance(step, Launch) else step for step in program.host)
    *setup, launch = host
    return replace(program, host=(*setup, *[launch] * runs))


def back_to_back(program, pipe):
    """Without the barriers on a pipe that the compiler adds to be safe, and the source does not have."""

    def stripped(body):
        return tuple(map_bodies(step, stripped) for step in body if step != PipeBarrier(pipe))

    return replace(program, kernels=tuple(map_parts(kernel, stripped) for kernel in program.kernels))


def loads(space, shape, tile, *, passes=1, parts=1, everyone=None, target="910B1"):
    """Only loads, all into one tile. Each core takes a band of rows, or with `everyone` all the bands.

    The columns are cut into `parts`, each read `passes` times. `everyone` is "in step" or "staggered", and bypasses L2.
    """
    cores = get_target(target).vector_cores if space == UB else get_target(target).cube_cores
    height, width = shape[0] // cores, shape[1] // parts

    def load_bands(x):
        for core in tiles.grid(cores):
            for part in tw.loop(parts):
                for _ in tw.loop(passes):
                    for turn in tw.loop(cores if everyone else 1):
                        top = {None: core, "in step": turn, "staggered": (turn + core) % cores}[everyone] * height
                        for row in tw.loop(top, top + height, tile[0]):
                            for col in tw.loop(part * width, (part + 1) * width, tile[1]):
                                tiles.load(x[row : row + tile[0], col : col + tile[1]], space)

    return back_to_back(compiled(load_bands, tensor(float16, *shape, bypass=bool(everyone)), target=target), Pipe.MTE2)


class AscendC(Target):
    """Its transfers can go past L2 on every chip, which PTO-ISA's cannot."""

    @cached_property
    def arch(self):
        return replace(super().arch, can_bypass_l2=True)


def as_kind(kind, program):
    return replace(program, target=kind(*(getattr(program.target, field.name) for field in fields(Target))))


def add(cores, length, addresses, *, bypass=False, shape=(8192, 8192), target="910B1"):
    """z = x + y in float16, `length` elements at a time. `addresses` has those of x, y and z, for each buffer."""
    rows, cols = shape

    def add_shares(x, y):
        z = tw.empty(shape, float16)
        for core in tiles.grid(cores):
            first, last = ((each * (rows // cores) + min(each, rows % cores)) * cols for each in (core, core + 1))
            for at in tw.loop(first, last, length):
                left, right, out = (each.reshape(-1)[at : min(at + length, last)] for each in (x, y, z))
                a, b, c = (tiles.empty(out.shape, float16, addresses=each) for each in zip(*addresses, strict=True))
                tiles.store(out, tiles.add(c, tiles.load(a, left), tiles.load(b, right)))
        return z

    target = get_target(target)
    ub, *others = target.memories
    whole_ub = replace(ub, size=ub.size + (8 << 10)), *others  # Ascend C reserves none of it.
    inputs = (tensor(float16, *shape, bypass=bypass) for _ in "xy")
    return as_kind(AscendC, compiled(add_shares, *inputs, target=replace(target, memories=whole_ub)))


def adds(*addresses):
    """1000 float32 adds of 4096 elements, with the two sources and the destination at these addresses."""

    def repeat_add():
        placed = {each: tiles.empty((4096,), float32, addresses=[each]) for each in set(addresses)}
        a, b, c = map(placed.get, addresses)
        for _ in tw.loop(1000):
            tiles.add(c, a, b)

    return back_to_back(compiled(repeat_add, target="910B1"), Pipe.V)


def panels(height, width, *, rows_first, rounds=1):
    """Each core owns a panel of the result, or one in each of several `rounds` down the rows."""

    def order(size, tile, cores, body):
        down = size[0] // height // rounds
        for core in tiles.grid(cores):
            for turn in tw.loop(rounds):
                top, left = (turn * down + core % down) * height, core // down * width
                rows, cols = (top, top + height, tile[0]), (left, min(left + width, size[1]), tile[1])
                for outer in tw.loop(*(rows if rows_first else cols)):
                    for inner in tw.loop(*(cols if rows_first else rows)):
                        body(core, *((outer, inner) if rows_first else (inner, outer)))

    return order


def swizzled(group):
    """CATLASS deals tiles out in turn, snaking through strips `group` tiles wide along the result's longer side."""

    def order(size, tile, cores, body):
        tall, counts = size[0] > size[1], [tw.ceil_div(size[axis], tile[axis]) for axis in range(2)]
        along, across = counts if tall else counts[::-1]
        for task in tiles.grid(along * across):
            strip, inside = divmod(task, group * across)
            width = min(group, along - strip * group)
            major, minor = strip * group + inside % width, inside // width
            minor = across - 1 - minor if strip % 2 else minor
            row, col = (major, minor) if tall else (minor, major)
            body(task % cores, row * tile[0], col * tile[1])

    return order


def gemm(
    size, tile, depths, order, target, *, b_layout=Layout.DN, dtype=float16, out=float16, shuffled=False, blocks=None
):
    """C = A B, double-buffered in L1 and L0. `size` and `tile` are (m, n, k); `depths` is the k of A's and B's loads.

    With `shuffled`, each core starts at a different part of K.
    """
    (rows, cols, depth), (m, n, k), cores = size, tile, blocks or get_target(target).cube_cores

    def multiply(a, b):
        c, b = tw.empty((rows, cols), out), b.T if b_layout is Layout.DN else b

        def body(core, row, col):
            result = c[row : row + m, col : col + n]
            total = tiles.empty(result.shape, float32, "L0C", copies=1)
            for done in tw.loop(0, depth, depths[0]):
                at = (done + core * depths[0]) % depth if shuffled else done
                left = tiles.load(a[row : row + m, at : at + depths[0]], L1, copies=2)
                for part in tw.loop(0, depths[0], depths[1]) if depths[1] < depths[0] else [0]:
                    right = tiles.load(b[at + part : at + part + depths[1], col : col + n], L1, copies=2)
                    for step in tw.loop(0, depths[1], k):
                        a0 = tiles.extract(left[:, part + step : part + step + k], "L0A")
                        b0 = tiles.extract(right[step : step + k], "L0B")
                        if done + part + step == 0:
                            tiles.matmul(total, a0, b0)
                        else:
                            tiles.matmul_acc(total, a0, b0)
            tiles.store(result, total)

        order(size, tile, cores, body)
        return c

    stored = tw.TileOpFormat.NZ if b_layout is Layout.NZ else tw.TileOpFormat.ND
    b = tensor(dtype, *((cols, depth) if b_layout is Layout.DN else (depth, cols)), format=stored)
    return compiled(multiply, tensor(dtype, rows, depth), b, target=target, blocks=cores)


def own_half(matrix):
    """The rows that this vector core takes."""
    half = matrix.shape[0] // 2
    return matrix[tiles.vector_core() * half : tiles.vector_core() * half + half]


def hand_offs(trips, *, to_cube=False):
    """Each of 24 blocks passes a tile of 128 x 128 through one slot in GM, `trips` times, and is told when it is free.

    The cube drains the same product each time. Going the other way, the vector cores first add two fresh tiles.
    """

    def pass_products(x, y):
        slots = tw.empty((24, 128, 128), float16)
        for block in tiles.grid(24):
            right, left = tiles.load(y[0, 0], L1), tiles.load(x[0, block], L1)
            total = tiles.matmul(tiles.extract(left, "L0A"), tiles.extract(right, "L0B"), "L0C")
            for _ in tw.loop(trips):
                tiles.store(slots[block], total)
                tiles.load(own_half(slots[block]), UB)
        return slots

    def pass_sums(x, y):
        slots = tw.empty((24, 128, 128), float16)
        for block in tiles.grid(24):
            for trip in tw.loop(trips):
                a, b = (tiles.load(own_half(each[trip, block]), UB, copies=1) for each in (x, y))
                tiles.store(own_half(slots[block]), tiles.add(a, a, b))
                tiles.load(slots[block], L1)
        return slots

    inputs = (tensor(float16, trips if to_cube else 1, 24, 128, 128) for _ in "xy")
    return compiled(pass_sums if to_cube else pass_products, *inputs, target="910B2", runs=2)  # After a warm-up.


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


def softmax_step(scores, weights, peak, mass, decay):
    s = tiles.empty((32, 256), float32)
    for part in range(2):
        tiles.load(s[:, part * 128 : part * 128 + 128], scores[part])
    new_peak = tiles.row_max(s, UB)
    tiles.max(new_peak, new_peak, peak)
    tiles.sub(decay, peak, new_peak)
    tiles.muls(peak, new_peak, 1.0)
    tiles.row_expand_sub(s, s, new_peak)
    tiles.muls(decay, decay, 128**-0.5)
    tiles.muls(s, s, 128**-0.5)
    tiles.exp(decay, decay)
    p = tiles.convert(tiles.exp(s, s), UB, dtype=float16)
    tiles.add(mass, tiles.mul(mass, decay, mass), tiles.row_sum(s, UB))
    for part in range(2):
        tiles.store(weights[part], p[:, part * 128 : part * 128 + 128])


def attention(queries, keys, target, *, runs=1):
    """PTO-ISA's flash attention for one head of 128: a block takes 128 queries, and 256 keys at a time.

    Scores, probabilities and products pass between the cube and the vector cores through queues of 8 in GM, and the
    scores run 4 tiles ahead of the products.
    """

    def attend(q, k, v):
        out = tw.empty((queries, 128), float32)
        for row in tiles.grid(0, queries, 128):
            q1 = tiles.load(q[row : row + 128], L1, copies=1)
            peak, mass = (tiles.fill(tiles.empty((64, 1), float32), start) for start in (-1e30, 0.0))
            running = tiles.fill(tiles.empty((64, 128), float32), 0.0)
            for first in tw.loop(0, keys, 256):
                scores, weights = (tiles.empty((2, 128, 128), each, "GM", copies=8) for each in (float32, float16))
                for half in tw.loop(2):
                    k1 = tiles.load(k[first + half * 128 : first + half * 128 + 128].T, L1, copies=2)
                    tiles.store(scores[half], tiles.matmul(tiles.extract(q1, "L0A"), tiles.extract(k1, "L0B"), "L0C"))
                decay = tiles.empty((64, 1), float32)
                for at in tw.loop(0, 64, 32):
                    rows = slice(tiles.vector_core() * 64 + at, tiles.vector_core() * 64 + at + 32)
                    softmax_step(
                        scores[:, rows], weights[:, rows], *(each[at : at + 32] for each in (peak, mass, decay))
                    )

                tiles.lag(4)
                total = tiles.empty((128, 128), float32, "L0C")
                for half in range(2):
                    v1 = tiles.load(v[first + half * 128 : first + half * 128 + 128], L1, copies=2)
                    p1 = tiles.load(weights[half], L1, copies=2)
                    a0, b0 = tiles.extract(p1, "L0A"), tiles.extract(v1, "L0B")
                    if half == 0:
                        tiles.matmul(total, a0, b0)
                    else:
                        tiles.matmul_acc(total, a0, b0)
                product = tiles.load(own_half(tiles.store(tiles.empty((128, 128), float32, "GM", copies=8), total)), UB)
                tiles.add(running, tiles.row_expand_mul(running, running, decay), product)
            tiles.store(own_half(out[row : row + 128]), tiles.row_expand_div(running, running, mass))
        return out

    inputs = (tensor(float16, length, 128) for length in (queries, keys, keys))
    program = back_to_back(compiled(attend, *inputs, target=target, runs=runs), Pipe.MTE2)
    return as_kind(StaticTiles, program)
