"""Reductions of masked values, with ties, rare NaN and extremes, at lengths on both sides of each change of method."""

from tests.fuzz.edges import FLOATS, INTEGERS
from tests.fuzz.programs import Program, Variable, Writer


class Reductions(Writer):
    def index(self):
        return self.pick("r", "c", "c", "c - r", "c + r", "3 * r - c", "c - 7 * r")

    def mask(self, depth):
        """Mostly of indices, which the scalar unit decides for whole tiles."""
        if depth > 0 and self.chance(0.6):
            both = f"({self.mask(depth - 1)} {self.pick('&', '&', '|', '^')} {self.mask(depth - 1)})"
            return f"(~{both})" if self.chance(0.2) else both
        if self.chance(0.25):
            return (
                f"({self.pick('x0', 'x0', 'x0[0]', 'x0[:, 0, None]')} {self.pick('<', '==', '>=')} {self.pick(0, 1)})"
            )
        bound = self.pick("n", "n", 0, 5, "x0.shape[1] // 2", "x0.shape[1] - 2", "x0.shape[0] - 3")
        return f"({self.index()} {self.pick('<', '<=', '>', '>=', '==', '==', '!=')} {bound})"

    def masked(self, x, dtype):
        fill = self.pick(0, 1, 100, *["xp.nan", "xp.inf", "-xp.inf", "-0.0"] * (dtype in FLOATS))
        other = self.pick(*[f"xp.full((), {fill}, xp.{dtype})"] * 3, "x0[:, 0, None]", "x0[0]")
        return "xp.where({}, {}, {})".format(self.mask(self.pick(0, 1, 2)), *self.pick((x, other), (other, x)))

    def reduced(self, dtype, axis):
        name = self.pick("argmax", "argmax", "argmin", "argmin", "max", "min", "count_nonzero", "any", "all", "sum")
        # Floats are small whole numbers, so their sums are exact in any order.
        total = "float32" if dtype in FLOATS else self.pick("int32", "int64")
        return f"xp.{name}(v, axis={axis}{f', dtype=xp.{total}' * (name == 'sum')})"


def generate(seed):
    writer = Reductions(seed)
    dtype = writer.pick(*FLOATS, *FLOATS, "float32", *INTEGERS)
    length = writer.pick(1, 2, 9, 31, 33, 64, 100, 257, 1000, 1153, 4097, 9001, 40_001)
    others = writer.pick(1, 2, 3, *(5, 50) * (length < 5000), *(130, 301) * (length < 300))
    axis = writer.pick(1, 1, 1, 0)
    sizes = dict(zip("AB", (others, length) if axis else (length, others), strict=True))
    shape = tuple(name if writer.chance(0.3) else size for name, size in sizes.items())
    value = "x0"
    for _ in range(writer.pick(0, 1, 1, 2)):
        value = writer.masked(value, dtype)
    body = [
        "r, c = xp.arange(x0.shape[0], dtype=xp.int32)[:, None], xp.arange(x0.shape[1], dtype=xp.int32)",
        f"v = {value}",
    ]
    results = [writer.reduced(dtype, None if writer.chance(0.1) else axis) for _ in range(writer.pick(1, 1, 2))]
    results += ["v"] * writer.chance(0.3)
    sizes["n"] = writer.pick(-1, 0, 17, length * 2 // 3, length - 1)
    elements = "own" if dtype in FLOATS else "edges"
    return Program(seed, [Variable("x0", shape, dtype)], body=body, results=results, sizes=[sizes], elements=elements)
