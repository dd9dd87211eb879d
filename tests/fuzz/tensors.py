"""Tensor ops of every rank, dtype and layout, with or without loops and branches around them.

Every value is a small whole number, which each dtype holds exactly. So NumPy can work in float64 throughout, and the
results must be equal, not just close.
"""

import math
from dataclasses import dataclass

from tests.fuzz.programs import Program, Variable, Writer

SYMBOLS = ("A", "B", "C")
FLOATS = ("float32", "float32", "float16", "bfloat16")
DTYPES = (*FLOATS, *FLOATS, "int32", "int32", "int32", "int16", "int64")
LIMIT = 8  # Statements clip to this, so that three rounds of sums stay exact in bfloat16.
MAX_RANK = 8
CENTRED = f"""
def centred(xp, x, axis, rounds):
    for _ in range(rounds):
        x = xp.minimum(xp.maximum(x, -{LIMIT}), {LIMIT})
        x = x - xp.minimum(xp.maximum(xp.sum(x, axis=axis, keepdims=True), -{LIMIT}), {LIMIT})
    return x
"""


@dataclass(frozen=True)
class Part:
    """An axis that is a slice of a longer one."""

    whole: object
    key: str


@dataclass(frozen=True)
class Joined:
    """An axis that is the sum or the product of two others."""

    operator: str
    first: object
    second: object


def length(dim):
    if isinstance(dim, Part):
        return f"xp.zeros(({length(dim.whole)},), dtype=xp.float32)[{dim.key}].shape[0]"
    return f"({length(dim.first)} {dim.operator} {length(dim.second)})" if isinstance(dim, Joined) else str(dim)


def shape_text(shape):
    return f"({''.join(f'{length(dim)}, ' for dim in shape)})"


def key_text(axis, key):
    return f"[{':, ' * axis}{key}]"


def replaced(shape, axis, *dims):
    return (*shape[:axis], *dims, *shape[axis + 1 :])


class Generator(Writer):
    def __init__(self, seed, control_flow):
        super().__init__(seed)
        self.control_flow = control_flow
        self.is_large = self.chance(0.1)  # Most faults show in small programs, which are far quicker to run.
        self.max_elements = 60_000 if self.is_large else 6000
        self.program = Program(
            seed, module=CENTRED, target=self.pick("910B1", "910B2", "910B2", "910B3", "910B4", "A3")
        )
        pool = (0, 1, 2, 3, 4, 5, 5, 9, 19) if control_flow else (0, 1, 2, 7, 17, 33, 70, 70, 130, 300)
        self.program.sizes = [{name: self.pick(*pool) for name in SYMBOLS} for _ in range(2)]
        for sizes in self.program.sizes:
            sizes["n"] = self.random.randint(0, 5)
        self.variables, self.scalars, self.indices, self.windows = [], ["n"], [], []
        self.argument(("A", "B"), self.pick(*FLOATS))
        self.argument(("C",), "int32")

    def most(self, dim):
        if isinstance(dim, Joined):
            first, second = self.most(dim.first), self.most(dim.second)
            return first + second if dim.operator == "+" else first * second
        if isinstance(dim, Part):
            return self.most(dim.whole)
        return dim if isinstance(dim, int) else max(1, *(sizes[dim] for sizes in self.program.sizes))

    def elements(self, shape):
        return math.prod(map(self.most, shape))

    def dim(self, beside=(), share=1):
        dim = self.pick(*SYMBOLS, *SYMBOLS, *self.windows, 1, 2, 3, 8, 16, 24, 33, 100, 257)
        if self.chance(0.1):
            dim = Joined(self.pick("+", "*"), dim, self.pick(2, 3, *SYMBOLS))
        elif self.chance(0.1):
            dim = Part(dim, self.slice_key())
        most = self.max_elements * share
        return next((each for each in (dim, 2) if self.elements((*beside, each)) <= most), 1)

    def shape(self):
        shape = ()
        for _ in range(self.pick(0, 1, 1, 2, 2, 2, 2, 3, 3, 4, 6)):
            shape = (*shape, self.dim(shape, 0.1 if self.control_flow else 0.3))
        return shape

    def slice_key(self):
        return self.pick("1:", ":-1", "::2", "1::3", "2:7", ":5", "-3:", ":n", "n:")

    def argument(self, shape, dtype):
        variable = Variable(f"x{len(self.program.arguments)}", shape, dtype, can_rebind=False)
        self.program.arguments.append(variable)
        return variable

    def scalar(self):
        a, b = (self.pick(*self.scalars, *SYMBOLS, "1", "2", "3") for _ in range(2))
        return self.pick(a, a, f"({a} + {b})", f"({a} - {b})", f"min({a}, {b})", f"({a} // 2)", f"({a} % 3)")

    def condition(self):
        test = f"{self.scalar()} {self.pick('<', '<=', '>', '==', '!=')} {self.scalar()}"
        if self.chance(0.25):
            return f"({test} {self.pick('and', 'or', 'and not')} {self.condition()})"
        return test

    # Expressions, generated from the shape and dtype wanted

    def expression(self, shape, dtype, depth):
        if depth <= 0 or len(shape) >= MAX_RANK - 1:
            return self.leaf(shape, dtype)
        makers = [self.binary] * 5 + [self.where, self.cast, self.reduction, self.reduction, self.unary]
        if shape:
            makers += [self.permuted, self.normalised, self.pick(self.rearranged, self.binary, self.indexed)]
        if len(shape) >= 2 and self.elements(shape[:-2]) <= 40:
            makers += [self.matmul] * 3
        return self.pick(*makers)(shape, dtype, depth - 1)

    def clipped(self, text, dtype):
        return f"xp.astype(xp.minimum(xp.maximum({text}, -{LIMIT}), {LIMIT}), xp.{dtype})"

    def leaf(self, shape, dtype):
        known = [v for v in (*self.variables, *self.program.arguments) if v.shape == shape]
        if known and self.chance(0.8):
            variable = self.pick(*known, *known[: len(self.variables)])
            return variable.name if variable.dtype == dtype else f"xp.astype({variable.name}, xp.{dtype})"
        for axis, dim in enumerate(shape):
            if not isinstance(dim, int | str):
                return self.composite(shape, axis, dtype)
        if self.indices and self.chance(0.4) and self.elements(shape) < 2000 and len(shape) < MAX_RANK:
            index, dim = self.pick(*self.indices)
            axis = self.random.randint(0, len(shape))
            return self.leaf((*shape[:axis], dim, *shape[axis:]), dtype) + key_text(axis, index)
        if self.chance(0.1):
            return f"xp.full({shape_text(shape)}, {self.scalar()} % 5, dtype=xp.{dtype})"
        if shape and self.chance(0.1):
            ramp = f"xp.minimum(xp.arange({shape[-1]}, dtype=xp.int32), {LIMIT})"
            return f"xp.broadcast_to(xp.astype({ramp}, xp.{dtype}), {shape_text(shape)})"
        return self.argument(shape, dtype).name

    def composite(self, shape, axis, dtype):
        dim, depth = shape[axis], int(self.chance(0.3))
        if isinstance(dim, Part):
            return self.bounded(replaced(shape, axis, dim.whole), dtype, depth) + key_text(axis, dim.key)
        if dim.operator == "*":
            split = self.bounded(replaced(shape, axis, dim.first, dim.second), dtype, depth) if len(shape) < 7 else None
            return (
                f"xp.reshape({split}, {shape_text(shape)})"
                if split
                else f"xp.zeros({shape_text(shape)}, dtype=xp.{dtype})"
            )
        parts = (self.bounded(replaced(shape, axis, part), dtype, depth) for part in (dim.first, dim.second))
        return f"xp.concat([{', '.join(parts)}], axis={axis})"

    def bounded(self, shape, dtype, depth):
        text = self.expression(shape, dtype, depth)
        return self.clipped(text, dtype) if depth > 0 else text

    def smaller(self, shape):
        """A shape that broadcasts to `shape`."""
        if self.chance(0.5):
            return shape
        return tuple(1 if self.chance(0.4) else dim for dim in shape)[self.pick(0, 0, 1, len(shape)) :]

    def binary(self, shape, dtype, depth):
        a = self.expression(shape, dtype, depth)
        b = (
            self.pick("2", "-1", f"({self.scalar()} % 4)")
            if self.chance(0.2)
            else self.expression(self.smaller(shape), dtype, depth)
        )
        a, b = self.pick((a, b), (b, a))
        product = self.clipped(f"{a} * {b}", dtype)
        return self.pick(f"({a} + {b})", f"({a} - {b})", product, f"xp.maximum({a}, {b})", f"xp.minimum({a}, {b})")

    def unary(self, shape, dtype, depth):
        return self.pick("(-{})", "xp.abs({})").format(self.expression(shape, dtype, depth))

    def where(self, shape, dtype, depth):
        compared = self.pick(*DTYPES)
        a, b = (self.expression(self.smaller(shape), compared, depth - 1) for _ in range(2))
        test = f"({a} {self.pick('<', '<=', '>', '==', '!=')} {b})"
        if self.chance(0.3):
            test = f"({test} {self.pick('&', '|', '^')} ({self.leaf(self.smaller(shape), compared)} > 0))"
        then, otherwise = self.expression(shape, dtype, depth), self.expression(self.smaller(shape), dtype, depth - 1)
        return f"xp.where({test}, {then}, {otherwise})"

    def cast(self, shape, dtype, depth):
        return f"xp.astype({self.expression(shape, self.pick(*DTYPES), depth)}, xp.{dtype})"

    def reduction(self, shape, dtype, depth):
        axes, wide = [], shape
        for _ in range(min(self.pick(1, 1, 1, 2), 7 - len(shape))):
            axis = self.random.randint(0, len(wide))
            wide = (*wide[:axis], self.dim(wide), *wide[axis:])
            axes = [*(other + (other >= axis) for other in axes), axis]
        source = self.expression(wide, self.pick(*FLOATS, "int32"), depth)
        return self.clipped(f"xp.{self.pick('sum', 'sum', 'max', 'min')}({source}, axis={tuple(axes)})", dtype)

    def normalised(self, shape, dtype, depth):
        """A value less a reduction of itself, as in a softmax."""
        source = self.expression(shape, self.pick(*FLOATS, "int32"), depth)
        axis = self.pick(-1, -1, self.random.randrange(len(shape)))
        return self.clipped(f"centred(xp, {source}, {axis}, {self.pick(1, 2)})", dtype)

    def permuted(self, shape, dtype, depth):
        order = self.random.sample(range(len(shape)), len(shape))
        source = self.expression(tuple(shape[order.index(axis)] for axis in range(len(shape))), dtype, depth)
        return f"xp.permute_dims({source}, {tuple(order)})"

    def rearranged(self, shape, dtype, depth):
        if self.elements(shape) > 1500:
            return self.expression(shape, dtype, depth)
        function = self.pick("flip", "sort", "cumulative_sum")
        source = self.expression(shape, self.pick("float32", "int32"), depth)
        return self.clipped(f"xp.{function}({source}, axis={self.random.randrange(len(shape))})", dtype)

    def indexed(self, shape, dtype, depth):
        axis = self.random.randrange(len(shape))
        if self.elements(shape[: axis + 1]) > 300 or self.elements(shape) > 3000:
            return self.expression(shape, dtype, depth)
        table = self.expression(replaced(shape, axis, 2 * LIMIT), dtype, depth)
        return f"xp.take({table}, index({self.leaf((shape[axis],), 'int32')}), axis={axis})"

    def matmul(self, shape, dtype, depth):
        *batch, m, n = shape
        k = self.dim(max((*batch, m), (*batch, n), key=self.elements))
        operands = self.pick(*FLOATS, "int8")

        def operand(dims):
            flipped = self.chance(0.3)
            dims = (*dims[:-2], dims[-1], dims[-2]) if flipped else dims
            text = self.bounded(dims, "float16" if operands == "int8" else operands, depth - 1)
            return (f"xp.astype({text}, xp.int8)" if operands == "int8" else text) + (".mT" if flipped else "")

        product = f"xp.matmul({operand((*batch, m, k))}, {operand((*self.pick(batch, batch, ()), k, n))}"
        product += ")" if operands == "int8" else f", out_dtype=xp.{self.pick('float32', operands)})"
        if self.chance(0.3) and operands != "int8":
            product = f"(xp.astype({product}, xp.float32) + {self.leaf((n,), 'float32')})"
        return self.clipped(product, dtype)

    # Statements

    def value(self, shape, dtype):
        return self.clipped(self.expression(shape, dtype, self.pick(0, 1, 1, 1, 2, 3 if self.is_large else 1)), dtype)

    def block(self, statements, depth):
        return [line for _ in range(statements) for line in self.statement(depth)]

    def nested(self, depth, scalar=None, index=None, window=None):
        saved = [list(names) for names in (self.variables, self.scalars, self.indices, self.windows)]
        for names, new in ((self.scalars, scalar), (self.indices, index), (self.windows, window)):
            names += [new] if new else []
        body = self.block(self.pick(1, 1, 2, 3 if self.is_large else 1), depth + 1)
        self.variables, self.scalars, self.indices, self.windows = saved
        return body

    def statement(self, depth):
        makers = [self.define] * (1 if depth else 3)
        if self.variables:
            makers += [self.write] * (5 if depth else 1) + [self.rebind] * (2 if depth else 1)
        if self.control_flow and self.variables:
            makers += [self.count_up, self.swap, self.alias]
            makers += [self.loop, self.tile_loop, self.tile_loop, self.branch] * (2 - depth if depth < 2 else depth < 3)
        elif depth == 0 and self.variables:
            makers += [self.tiled]
        return self.pick(*makers)(depth)

    def define(self, depth, like=None):
        shape, dtype = (like.shape, like.dtype) if like else (self.shape(), self.pick(*DTYPES))
        variable = Variable(self.name("v"), shape, dtype)
        line = f"{variable.name} = {self.value(variable.shape, variable.dtype)}"
        self.variables.append(variable)
        return [line]

    def rebind(self, depth):
        variable = self.pick(*self.variables)
        if not variable.can_rebind:
            return self.write(depth)
        change = self.expression(self.smaller(variable.shape), variable.dtype, self.pick(0, 1, 2))
        return [f"{variable.name} = {self.clipped(f'{variable.name} + {change}', variable.dtype)}"]

    def write(self, depth):
        variable = self.pick(*self.variables, *self.variables, *self.program.arguments[:3])
        keys, shape = [], ()
        for dim in variable.shape:
            options = [(index, None) for index, along in self.indices if along == dim]
            options += [(window.key, window) for window in self.windows if window.whole == dim]
            if options and self.chance(0.85):
                key, kept = self.pick(*options)
            elif self.chance(0.3):
                key = self.pick(self.slice_key(), *(f"{index}:{index} + 2" for index, _ in self.indices))
                kept = Part(dim, key)
            else:
                key, kept = ":", dim
            keys.append(key)
            shape += () if kept is None else (kept,)
        if not keys:
            return self.define(depth)
        target = f"{variable.name}[{', '.join(keys)}]"
        value = self.value(self.smaller(shape) if self.chance(0.2) else shape, variable.dtype)
        return [f"{target} = {self.clipped(f'{target} + {value}', variable.dtype) if self.chance(0.3) else value}"]

    def alias(self, depth):
        variable = self.pick(*self.program.arguments)
        if not variable.shape:
            return []
        key = self.slice_key()
        self.variables.append(
            Variable(self.name("w"), replaced(variable.shape, 0, Part(variable.shape[0], key)), variable.dtype, False)
        )
        return [f"{self.variables[-1].name} = {variable.name}[{key}]"]

    def swap(self, depth):
        a = self.pick(*self.variables)
        b = self.pick(
            *(v for v in self.variables if (v.shape, v.dtype, v.can_rebind) == (a.shape, a.dtype, a.can_rebind))
        )
        if not a.can_rebind:
            return []
        if a is b:
            return self.define(depth, like=a)
        return [f"{a.name}, {b.name} = {b.name}, {self.pick(a.name, self.clipped(f'{a.name} - {b.name}', a.dtype))}"]

    def count_up(self, depth):
        carried = [name for name in self.scalars if name.startswith("s")]
        if carried and self.chance(0.6):
            name = self.pick(*carried)
            return [f"{name} = ({name} + {self.scalar()}) % 7"]
        element = f"xp.get_tensor_data({self.leaf((3,), 'int32')}, [{self.scalar()} % 3])"
        line = f"{(name := self.name('s'))} = {self.pick(self.scalar(), element)}"
        self.scalars.append(name)
        return [line]

    def loop(self, depth):
        index = self.name("i")
        bounds = self.pick("n", "1, n", "n, 0, -1", "0, n, 2", f"min({self.scalar()}, 4)", "3")
        return [(f"for {index} in xp.loop({bounds}{self.pick('', '', ', unroll=2')}):", self.nested(depth, index))]

    def tile_loop(self, depth):
        index = self.name("i")
        dim = self.pick(*(self.pick(*self.variables).shape[:2] or ("A",)))
        if self.most(dim) <= (20 if depth == 0 else 5) and self.chance(0.5):
            return [(f"for {index} in xp.loop({length(dim)}):", self.nested(depth, index, index=(index, dim)))]
        step = max(self.pick(2, 4, 16, 40), self.most(dim) // 4)
        body = self.nested(depth, index, window=Part(dim, f"{index}:{index} + {step}"))
        return [(f"for {index} in xp.loop(0, {length(dim)}, {step}):", body)]

    def branch(self, depth):
        lines = [(f"if {self.condition()}:", self.nested(depth))]
        return lines + ([("else:", self.nested(depth))] if self.chance(0.5) else [])

    def tiled(self, depth):
        vec = self.pick(None, (1, 64), (3, 40), (8, 128), (16, 16))
        cube = self.pick(None, (16, 16, 16), (32, 64, 32), (128, 64, 64))
        return [(f"with xp.tiling(vec={vec}, cube={cube}, buffers={self.pick(None, 1, 3)}):", self.define(depth))]


def generate(seed, control_flow):
    generator = Generator(seed, control_flow)
    program = generator.program
    statements = generator.pick(3, 4, 6) if generator.is_large else generator.pick(1, 1, 2)
    program.body = ["A, B = x0.shape", "(C,) = x1.shape", *generator.block(statements, 0)]
    if control_flow:
        program.body += generator.pick(generator.loop, generator.tile_loop, generator.tile_loop, generator.branch)(0)
    program.results = [variable.name for variable in generator.variables[-4:]]
    return program
