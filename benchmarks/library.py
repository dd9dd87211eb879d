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


def sigmoid(x):
    tiles.exp(x, tiles.muls(x, x, -1.0))
    return tiles.div(x, tiles.fill(tiles.empty(x.shape, float32), 1.0), tiles.adds(x, x, 1.0))


UNARY = {None: lambda x: x, "sigmoid": sigmoid}
BINARY = {"add": "add", "mul": "mul", "maximum": "max"}


def elementwise(name, count, source, result, target):
    """A function in float32, or with no `name` a cast. Each core takes an equal share, double-buffered."""
    share = align_up(max(LEAST_SHARE, ceil_div(count, get_target(target).vector_cores)), 128)

    def cast(tile, dtype):
        return tile if tile.dtype is dtype else tiles.convert(tile, UB, dtype=dtype)

    def combine(x, y=None):
        z = tw.empty((count,), result)
        for first in tiles.grid(0, count, share):
            for at in tw.loop(first, min(first + share, count), TILE):
                part = slice(at, min(at + TILE, first + share))
                a, *others = (tiles.load(each[part], UB) for each in ((x,) if name in UNARY else (x, y)))
                if name:
                    a, *others = (cast(each, float32) for each in (a, *others))
                    a = UNARY[name](a) if name in UNARY else getattr(tiles, BINARY[name])(a, a, *others)
                tiles.store(z[part], cast(a, result))
        return z

    return compiled(combine, *(tensor(source, count) for _ in ("x" if name in UNARY else "xy")), target=target)


def matmul(size, target, **options):
    """The tile that a rough estimate prefers: rounds of the slower of the cube and its loads, and the cores' start."""
    (rows, cols, depth), cores = size, get_target(target).cube_cores

    def tile_count(m, n):
        return ceil_div(rows, m) * ceil_div(cols, n)

    def cycles(m, n):
        count = tile_count(m, n)
        return ceil_div(count, cores) * depth * max(m * n / 4096, (m + n) / 32) + 200 * min(count, cores)

    sides = 16, 32, 64, 128, 256
    # The vendor advises rows of 512 bytes.
    widths = [min(256, cols)] if options.get("b_layout") is Layout.ND else sides
    m, n = min(((m, n) for m, n in product(sides, widths) if m * n <= 32768), key=lambda tile: cycles(*tile))
    k = max(k for k in (64, 128, 256) if depth % k == 0 and max(m, n) * k <= 16384)
    held = max(held for held in (64, 128, 256, 512) if depth % held == 0 and (m + n) * held <= 131072)
    return gemm(size, (m, n, k), (held, held), swizzled(3), target, blocks=min(tile_count(m, n), cores), **options)
