"""Stand-ins for the vendor's library kernels, whose schedules are not published.

Each is the plain schedule for its work, with tiles from one rule for all sizes.
"""

from itertools import product

from benchmarks.schedules import UB, counters, flip, gemm, loop, phases, primed, swizzled
from tests.tools.assembly import MTE2, MTE3, Memory, V, barrier, op, program, set_flag, sync, tensor, wait_flag, window
from tilefwk.dtypes import float32
from tilefwk.ir.tile import BLOCK, Layout
from tilefwk.symbolic import align_up, ceil_div, minimum
from tilefwk.target import get_target

LEAST_SHARE = 1024  # Elements for one core.
TILE = 4096


def elementwise(name, count, source, result, target):
    """An add or a mul in float32, or with no `name` a cast. Each core takes an equal share, double-buffered."""
    share = align_up(max(LEAST_SHARE, ceil_div(count, get_target(target).vector_cores)), 128)
    inputs = [tensor(each, source, count) for each in ("xy" if name else "x")]
    z, (at,), (phase,), memory = tensor("z", result, count), counters("at"), phases("phase"), Memory()
    last = minimum(count, (BLOCK + 1) * share)
    valid = 1, minimum(TILE, last - at)
    *loaded, stored = (memory.tile(UB, x.type.dtype, (1, TILE), valid, copies=2, phase=phase) for x in (*inputs, z))
    work = [op("convert", stored, loaded[0], mode="rint")]
    if name:
        a, b = (memory.tile(UB, float32, (1, TILE), valid, gap=256) for _ in inputs)
        work = [op("convert", wide, tile, mode="rint") for wide, tile in zip((a, b), loaded, strict=True)]
        work += [barrier(V), op(name, a, a, b), barrier(V), op("convert", stored, a, mode="rint"), barrier(V)]
    body = [
        wait_flag(V, MTE2, phase),
        [op("load", tile, window(x, at, valid, TILE)) for tile, x in zip(loaded, inputs, strict=True)],
        [sync(MTE2, V, phase), wait_flag(MTE3, V, phase), work, set_flag(V, MTE2, phase), sync(V, MTE3, phase)],
        [op("store", window(z, at, valid, TILE), stored), set_flag(MTE3, V, phase), flip(phase)],
    ]
    free = [(*pipes, id) for pipes in ((V, MTE2), (MTE3, V)) for id in range(2)]
    kernel = memory.kernel([*inputs, z], vector=primed(free, [phase], loop(at, BLOCK * share, last, TILE, body)))
    return program([kernel], inputs, [z], blocks=ceil_div(count, share), target=target)


def matmul(size, target, **options):
    """The tile that a rough estimate prefers: rounds of the slower of the cube and its loads, and the cores' start."""
    (rows, cols, depth), cores = size, get_target(target).cube_cores

    def tiles(m, n):
        return ceil_div(rows, m) * ceil_div(cols, n)

    def cycles(m, n):
        return ceil_div(tiles(m, n), cores) * depth * max(m * n / 4096, (m + n) / 32) + 200 * min(tiles(m, n), cores)

    sides = 16, 32, 64, 128, 256
    widths = (
        [min(256, cols)] if options.get("b_layout") is Layout.ND else sides
    )  # The vendor advises rows of 512 bytes.
    m, n = min(((m, n) for m, n in product(sides, widths) if m * n <= 32768), key=lambda tile: cycles(*tile))
    k = max(k for k in (64, 128, 256) if depth % k == 0 and max(m, n) * k <= 16384)
    held = max(held for held in (64, 128, 256, 512) if depth % held == 0 and (m + n) * held <= 131072)
    return gemm(size, (m, n, k), (held, held), swizzled(3), target, blocks=min(tiles(m, n), cores), **options)
