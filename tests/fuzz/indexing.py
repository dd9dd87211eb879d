"""Steps, flips, gathers and scatters with repeated and negative indices, at sizes on both sides of each method."""

import numpy as np

import tilefwk as tw
from tests.fuzz.programs import Program, Variable, Writer

_UFUNCS = {"add": np.add, "multiply": np.multiply, "max": np.maximum, "min": np.minimum}
_DTYPES = ("float32", "float32", "float16", "bfloat16", "int32", "int64", "int16", "int8")
_SORTED = 1237  # So many picks of a scatter are sorted by their owners first.


def _scatter(x, indices, values, axis, reduce):
    key = [*np.ix_(*map(np.arange, x.shape))]
    key[axis], result = indices, x.copy()
    *key, values = np.broadcast_arrays(*key, values)
    if reduce:
        _UFUNCS[reduce].at(result, tuple(key), values)
    else:
        result[tuple(each.ravel() for each in key)] = values.ravel()
    return result


def functions_of(xp):
    """`places` makes indices from -size to size - 1 out of small numbers. The larger `spread`, the fewer repeat."""

    def places(seeds, spread, size, dtype):
        counted = xp.reshape(xp.arange(seeds.size), seeds.shape) * spread
        found = (xp.astype(seeds, xp.int32) + counted) % max(1, 2 * size) - size
        return xp.astype(found, getattr(tw, dtype)) if xp is tw else found.astype(int)

    return places, tw.scatter if xp is tw else _scatter


class Indexing(Writer):
    def __init__(self, seed):
        super().__init__(seed)
        self.dtype, self.arguments, self.sizes = self.pick(*_DTYPES), [], {"n": 0}
        wide = self.pick(1, 3, 8, 33, 64, 130, 257, 1030, *[30_000] * self.chance(0.3))
        tall = self.pick(1, 2, 5) if wide > 300 else self.pick(1, 3, 20, 70, 301)
        shape = self.pick((tall, wide), (tall, wide), (wide, tall), (wide,), (3, tall, wide), (tall, wide, 2))
        self.shape = tuple(map(self.size, shape))
        self.x = self.given(self.shape)

    def size(self, value):
        if self.chance(0.75):
            return value
        self.sizes[name := self.name("N")] = value
        return name

    def given(self, shape, dtype=None):
        self.arguments.append(Variable(self.name("x"), tuple(shape), dtype or self.dtype))
        return self.arguments[-1].name

    def places(self, shape, size):
        return f"places({self.given(shape, 'int32')}, {self.pick(0, 1, 7)}, {size}, {self.pick('int32', 'int64')!r})"

    def picks(self, shape, axis):
        """As many as keep the result small."""
        others = np.prod([self.sizes.get(n, n) for at, n in enumerate(shape) if at != axis])
        counts = 0, 1, 1, 5, 30, 30, 100, 500, _SORTED
        return self.size(self.pick(*(count for count in counts if count * others < 9000 or count < 2)))

    def stepped(self, shape):
        steps = ("", "", "::-1", "::2", "1::2", "::3", "2::4", "::-2", "1::5", "::17", "1:", "-2::-1")
        return ", ".join(self.pick(*steps) or ":" for _ in shape)

    def consumed(self, value):
        uses = ("{}", "{}", "{} + 1", "xp.flip({}, axis=-1)", "xp.sum(xp.sign({}) > 0, axis=0)", "({})[..., ::2]")
        return self.pick(*uses).format(value)

    def along(self, x, shape):
        """An axis, indices along it, and the shape that they pick."""
        axis = self.random.randrange(len(shape))
        picked = [self.picks(shape, axis) if at == axis else n for at, n in enumerate(shape)]
        own = [n if at == axis or self.chance(0.5) else 1 for at, n in enumerate(picked)]
        indices = self.places(own, f"{x}.shape[{axis}]")
        if self.chance(0.2):
            indices = f"xp.broadcast_to({indices}, {self.given(picked)}.shape)"
        return axis, indices, picked

    def statement(self, x, shape):
        """Lines, and an expression, or None if they write to `x`."""
        match self.pick(
            "step", "step", "write", "pairs", "take", "along", "along", "scatter", "scatter", "put", "both"
        ):
            case "step":
                return [], self.consumed(f"{x}[{self.stepped(shape)}]")
            case "write":
                key = self.stepped(shape)
                return [f"{x}[{key}] = {self.pick(f'{x}[{key}] + 1', f'xp.flip({x}[{key}], axis=-1)', 3)}"], None
            case "pairs":
                step = self.pick(2, 2, 3, 4)
                parts = [f"{x}[..., {phase} : {x}.shape[-1] // {step} * {step} : {step}]" for phase in range(step)]
                return [f"{', '.join(parts)} = {', '.join(f'{part} + {parts[0]}' for part in parts[::-1])}"], None
            case "take":
                axis = self.random.randrange(len(shape))
                indices = self.places([*[2] * self.chance(0.3), self.picks(shape, axis)], f"{x}.shape[{axis}]")
                return [], self.consumed(f"xp.take({x}, {indices}, axis={axis})")
            case "along":
                axis, indices, _ = self.along(x, shape)
                return [], self.consumed(f"xp.take_along_axis({x}, {indices}, axis={axis})")
            case "scatter":
                axis, indices, picked = self.along(x, shape)
                reduce = self.pick(None, None, *_UFUNCS)
                values = self.given(picked)
                values = f"xp.sign({values})" if reduce in ("add", "multiply") else values
                reduce = "max" if reduce == "add" and self.dtype in ("int8", "bfloat16") else reduce
                return [], f"scatter({x}, {indices}, {values}, {axis}, {reduce!r})"
            case "both" if len(shape) > 1:
                count = self.size(self.pick(3, 40, 200, _SORTED))
                key = ", ".join(self.places([count], f"{x}.shape[{axis}]") for axis in (-2, -1))
                return (
                    ([], f"{x}[..., {key}]")
                    if self.chance(0.5)
                    else ([f"{x}[..., {key}] = {self.given([count])}"], None)
                )
        count = self.picks(shape, 0)
        return [f"{x}[{self.places([count], f'{x}.shape[0]')}] = {self.given([count, *shape[1:]])}"], None


def generate(seed):
    writer = Indexing(seed)
    x, shape = writer.x, writer.shape
    if len(shape) > 1 and writer.sizes.get(shape[0], shape[0]) <= 20 and writer.chance(0.4):
        lines, value = writer.statement(f"{x}[i]", shape[1:])
        if value:
            lines = [f"out[i] = xp.sum(xp.astype({value}, xp.float32))"]
        body = [f"out = xp.zeros({x}.shape[:1])", (f"for i in xp.loop({x}.shape[0]):", lines)]
        results = ["out" if value else x]
    else:
        body, value = writer.statement(x, shape)
        results = [value or x]
    module = "from tests.fuzz.indexing import functions_of\nplaces, scatter = functions_of(xp)\n"
    return Program(seed, writer.arguments, module=module, body=body, results=results, sizes=[writer.sizes])
