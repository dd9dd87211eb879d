"""Stand-ins for the vendor's library kernels, whose schedules are not published.

Each is the plain schedule for its work, with tiles from one rule for all sizes.
"""

from itertools import product

import tilefwk as tw
from benchmarks.schedules import UB, compiled, gemm, swizzled, tensor
from tilefwk import float32, tiles
from tilefwk.ir.tile import Layout
from tilefwk.symbolic import align_up, ceil_div
from tilefwk.target import get_target

LEAST_SHARE = 1024  # Elements for one core.
TILE = 4096


def elementwise(name, count, source, result, target):
    """An add or a mul in float32, or with no `name` a cast. Each core takes an equal share, double-buffered."""
    share = align_up(max(LEAST_SHARE, ceil_div(count, get_target(target).vector_cores)), 128)

    def combine(x, y=None):
        z = tw.empty((count,), result)
        for first in tiles.grid(0, count, share):
            for at in tw.loop(first, min(first + share, count), TILE):
                part = slice(at, min(at + TILE, first + share))
                a, *others = (tiles.load(each[part], UB) for each in ((x, y) if name else (x,)))
                if name:
                    a, b = (tiles.convert(each, UB, dtype=float32) for each in (a, *others))
                    getattr(tiles, name)(a, a, b)
                tiles.store(z[part], tiles.convert(a, UB, dtype=result))
        return z

    return compiled(combine, *(tensor(source, count) for _ in ("xy" if name else "x")), target=target)


def matmul(size, target, **options):
    """The tile that a rough estimate prefers: rounds of the slower of the cube and its loads, and the cores' start."""
    (rows, cols, depth), cores = size, get_target(target).cube_cores

    def tile_count(m, n):
        return ceil_div(rows, m) * ceil_div(cols, n)

    def cycles(m, n):
        count = tile_count(m, n)
        return ceil_div(count, cores) * depth * max(m * n / 4096, (m + n) / 32) + 200 * min(count, cores)

    sides = 16, 32, 64, 128, 256
    widths = (
        [min(256, cols)] if options.get("b_layout") is Layout.ND else sides
    )  # The vendor advises rows of 512 bytes.
    m, n = min(((m, n) for m, n in product(sides, widths) if m * n <= 32768), key=lambda tile: cycles(*tile))
    k = max(k for k in (64, 128, 256) if depth % k == 0 and max(m, n) * k <= 16384)
    held = max(held for held in (64, 128, 256, 512) if depth % held == 0 and (m + n) * held <= 131072)
    return gemm(size, (m, n, k), (held, held), swizzled(3), target, blocks=min(tile_count(m, n), cores), **options)
