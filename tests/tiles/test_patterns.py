"""Random patterns of use, each written twice: in tiles, and in NumPy. The simulator finds any flag that is missing."""

import random
import runpy

import numpy as np
import pytest

import tilefwk as tw
from tests.passes.support import whole

HEAD = """import numpy as np
import tilefwk as tw
from tilefwk import tiles

@tiles.kernel
def kernel(g: tw.Tensor[tw.float16, "B", 4, 32, 32], turn: tw.Tensor[tw.float16, 32, 32], n: int):
    mine = {mine}
    {prologue}
    for b in tiles.grid(g.shape[0]):
        tiles.store(g[b, 0][mine], tiles.load(g[b, 1][mine], "UB"))
{in_tiles}

def reference(g, turn, n):
    for b in range(g.shape[0]):
        g[b, 0] = g[b, 1]
{in_numpy}
"""


class Writer:
    """A name's first letter says what it is: a tile in UB, L1, L0C or GM, or an index."""

    def __init__(self, seed):
        self.random, self.in_tiles, self.in_numpy = random.Random(seed), [], []
        self.is_mixed, self.has_lags = seed % 3 > 0, seed % 2 > 0
        self.block([], 2, False)

    def source(self):
        mine = "slice(tiles.vector_core() * 16, tiles.vector_core() * 16 + 16)" if self.is_mixed else "slice(0, 32)"
        prologue = 'right = tiles.extract(tiles.load(turn, "L1"), "L0B")' * self.is_mixed
        return HEAD.format(
            mine=mine, prologue=prologue, in_tiles="\n".join(self.in_tiles), in_numpy="\n".join(self.in_numpy)
        )

    def add(self, depth, in_tiles, in_numpy):
        self.in_tiles.append("    " * depth + in_tiles)
        self.in_numpy.append("    " * depth + in_numpy)

    def pick(self, names, kind):
        return self.random.choice([name for name in names if name[0] == kind] or [None])

    def place(self, names):
        if self.random.random() < 0.5 and (tile := self.pick(names, "q")):
            return tile
        return f"g[b, ({self.pick(names, 'i') or 0} + {self.random.randrange(4)}) % 4]"

    def destination(self, names, depth, kind):
        """An old tile or a new one."""
        if self.random.random() < 0.5 and (old := self.place(names) if kind == "q" else self.pick(names, kind)):
            return old
        name, space = f"{kind}{len(self.in_tiles)}", {"u": "UB", "l": "L1", "c": "L0C", "q": "GM"}[kind]
        rows, dtype = 16 if kind == "u" and self.is_mixed else 32, "float32" if kind == "c" else "float16"
        copies = self.random.choice([None, None, None, 1, 3])
        made = f'{name} = tiles.empty(({rows}, 32), tw.{dtype}, "{space}", copies={copies})'
        self.add(depth, made, f"{name} = np.empty((32, 32))")
        names.append(name)
        return name

    def block(self, names, depth, is_loop):
        names = list(names)
        self.add(depth, "pass", "pass")
        for _ in range(self.random.randint(2, 12 - 2 * depth)):
            if depth < 4 and self.random.random() < 0.25:
                self.control(names, depth)
            elif is_loop and self.has_lags and self.random.random() < 0.15:
                self.add(depth, f"tiles.lag({self.random.randint(1, 2)})", "pass")
            else:
                self.instruction(names, depth)

    def control(self, names, depth):
        if self.random.random() < 0.6:
            index, trips = f"i{len(self.in_tiles)}", self.random.choice(["n", "3", "n + b % 2"])
            self.add(depth, f"for {index} in tw.loop({trips}):", f"for {index} in range({trips}):")
            self.block([*names, index], depth + 1, True)
            return
        for line in (f"if (n + {self.pick(names, 'i') or 'b'}) % 2:", "else:")[: self.random.randint(1, 2)]:
            self.add(depth, line, line)
            self.block(names, depth + 1, False)

    def instruction(self, names, depth):
        u, v, l1, c, place = *(self.pick(names, kind) for kind in "uulc"), self.place(names)
        forms = [("u", f"tiles.load({{}}, {place}[mine])", place)]
        if u:
            forms += [
                ("u", f"tiles.adds({{}}, {u}, 1.0)", f"{u} + 1"),
                ("u", f"tiles.max({{}}, {u}, {v})", f"np.maximum({u}, {v})"),
            ]
            forms += [("q", f"tiles.store({{}}[mine], {u})", u)] * 2
        if self.is_mixed:
            forms += [("l", f"tiles.load({{}}, {place})", place)]
        if l1:
            forms += [("c", f'tiles.matmul({{}}, tiles.extract({l1}, "L0A"), right)', f"{l1} @ turn")] * 2
        if c:
            forms += [("q", f"tiles.store({{}}, {c})", c)] * 3
        kind, call, value = self.random.choice(forms)
        destination = self.destination(names, depth, kind)
        self.add(depth, call.format(destination), f"{destination}[...] = {value}")


def check(seed, folder):
    (path := folder / f"pattern{seed}.py").write_text(Writer(seed).source(), encoding="utf-8")
    module, turn = runpy.run_path(str(path)), np.roll(np.eye(32, dtype=np.float16), 1, 0)
    try:
        program = module["kernel"].compile()
    except (tw.UnsupportedError, tw.CapacityError) as error:
        # The writer does not count flags, or work out whether a lag changes the result.
        assert " lag" in error.message or "with 3 copies" in error.message
        return
    for blocks, n in ((50, 1), (2, 0), (2, 4)):
        found, expected = whole(blocks, 4, 32, 32, dtype=np.float16), whole(blocks, 4, 32, 32, dtype=np.float16)
        program(found, turn, n)
        module["reference"](expected, turn, n)
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_pattern(seed, tmp_path):
    check(seed, tmp_path)
