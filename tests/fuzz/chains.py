"""Matmuls, reductions and loops one after another, at sizes that the planner has choices about."""

import math

from tests.fuzz.programs import Program, Variable, Writer
from tests.fuzz.tensors import LIMIT


class Chains(Writer):
    def __init__(self, seed):
        super().__init__(seed)
        self.dtype = self.pick("float16", "float32")
        self.rows = self.pick((1,), (20,), (150,), (290,), ("A",), ("A",), (3, 50), (2, "A"))
        self.arguments, self.body, self.widths = [], [], {}
        self.argument(self.width())

    def width(self):
        return self.pick(4, 6, 24, 36, 66, 140, 276, *[530] * self.chance(0.5))

    def argument(self, width):
        self.widths[name := self.given(*self.rows, width)] = width
        return name

    def given(self, *shape, dtype=None):
        self.arguments.append(Variable(self.name("x"), shape, dtype or self.dtype))
        return self.arguments[-1].name

    def clipped(self, text):
        return f"xp.astype(xp.clip({text}, -{LIMIT}, {LIMIT}), xp.{self.dtype})"

    def like(self, name):
        others = [other for other, width in self.widths.items() if width == self.widths[name]]
        return self.pick(*others) if self.chance(0.7) else self.argument(self.widths[name])

    def product(self, x, depth, width):
        if self.chance(0.3):  # By way of a product that may stay on the core.
            between = self.pick(16, 48, 144, 272, 24)
            # With signs, its sums stay small enough to be exact in float16.
            x, depth = f"xp.matmul(xp.sign({x}), {self.given(depth, between)})", between
        weight = self.given(depth, width) if self.chance(0.6) else f"{self.given(width, depth)}.mT"
        return f"xp.matmul({x}, {self.pick(weight, weight, f'xp.abs({weight})')}, out_dtype=xp.float32)"

    def requantised(self, x, depth, width):
        """With ties, and with scales that the cube can and cannot hold."""
        if self.chance(0.3):
            total = self.product(x, depth, width)
        else:
            total = f"xp.matmul(xp.astype({x}, xp.int8), {self.given(depth, width, dtype='int8')})"
            total += f" + {self.given(width, dtype='int32')}" if self.chance(0.3) else ""
        total = f"xp.astype({self.pick('{}', 'xp.maximum({}, 0)').format(total)}, xp.float32)"
        dtype, low, high = self.pick(("int8", -128, 127), ("uint8", 0, 255))
        rounded = f"xp.round({total} {self.pick('/ 16', '* 0.046875', '* 2049 / 65536', '* -0.125')})"
        return f"xp.astype(xp.astype(xp.clip({rounded}, {low}, {high}), xp.{dtype}), xp.float32)"

    def dequantised(self, x, depth, width):
        """By weights of int8 or int4, either way round, with a scale for each channel or for each of its groups."""
        if self.chance(0.5):  # Deep enough to be made in pieces.
            x = self.argument(depth := self.pick(1088, 2112))
        size, dtype = self.pick(depth, math.gcd(depth, 64)), self.pick("int8", "int4")
        shape, scales = (depth // size, size, width), (depth // size, 1, width)
        if is_transposed := self.chance(0.4):
            shape, scales = (width, *shape[:2]), (width, *scales[:2])
        weight = f"xp.astype({self.given(*shape, dtype=dtype)}, xp.{self.dtype}) * {self.given(*scales)}"
        weight = (
            f"xp.reshape({weight}, ({width}, {depth})).mT"
            if is_transposed
            else f"xp.reshape({weight}, ({depth}, {width}))"
        )
        return f"xp.round(xp.matmul({x}, {weight}, out_dtype=xp.float32) / 256)"

    def value(self, x):
        """An expression of `x`, and its width."""
        width, new = self.widths[x], self.width()
        reduction, wide = self.pick("sum", "max", "min"), f"xp.astype({x}, xp.float32)"
        kind = self.pick("product", "product", "product", "map", "rows", "columns", "halves", "heads", "shifted")
        match kind:
            case "product" if self.chance(0.4):
                return self.pick(self.requantised, self.dequantised)(x, width, new), new
            case "product":
                return self.product(x, width, new) + (f" + {self.given(new)}" if self.chance(0.3) else ""), new
            case "rows" | "columns":
                return f"{x} - xp.{reduction}({wide}, axis={-1 if kind == 'rows' else -2}, keepdims=True)", width
            case "halves" if width % 2 == 0:
                return f"{x}[..., : {width // 2}] * {x}[..., {width // 2} :]", width // 2
            case "heads" if width % 2 == 0:
                split = f"xp.reshape({wide}, (*{x}.shape[:-1], {width // 2}, 2))"
                return self.pick((f"xp.{reduction}({split}, axis=-1)", width // 2), (f"xp.sum({split}, axis=-2)", 2))
            case "shifted":
                return f"xp.concat([{x}[..., 1:, :], {x}[..., :1, :]], axis=-2)", width
        return f"{x} {self.pick('+', '*', '-')} {self.like(x)}", width

    def statement(self):
        x = self.pick(*self.widths, *list(self.widths)[-1:] * 4)
        name, width = self.name("v"), self.widths[x]
        kind = self.pick(*["value"] * 6, "write", "recurrence", "sum")
        if kind == "write":
            self.body.append(f"{self.like(x)}[...] = {self.clipped(f'{x} + 1')}")
            return
        if kind == "recurrence":
            step = self.pick(self.product(name, width, width), f"{name} - xp.max({name}, axis=-1, keepdims=True)")
            trip = f"{name} = {self.clipped(f'{step} + {x} + j')}"
            self.body += [f"{name} = {x} * 1", (f"for j in xp.loop({self.pick('n', 3)}):", [trip])]
        elif kind == "sum":
            depth, width = width, self.width()
            weight, step = self.given(depth, width), self.pick(16, 64)
            part = self.pick("{}", "xp.abs({})").format(f"{x}[..., j : j + {step}]")
            trip = f"{name} = {name} + xp.matmul({part}, {weight}[j : j + {step}], out_dtype=xp.float32)"
            self.body += [
                f"{name} = xp.{self.pick('zeros', 'ones')}((*{x}.shape[:-1], {width}))",
                (f"for j in xp.loop(0, {depth}, {step}):", [trip]),
                f"{name} = {self.clipped(name)}",
            ]
        else:
            text, width = self.value(x)
            self.body.append(f"{name} = {self.clipped(text)}")
        self.widths[name] = width


def generate(seed):
    writer = Chains(seed)
    for _ in range(writer.pick(1, 2, 2, 3, 4)):
        writer.statement()
    names = list(writer.widths)
    results = [names[-1], *[writer.pick(*names)] * writer.chance(0.3)]
    sizes = [{"A": writer.pick(1, 33, 70, 140), "n": writer.pick(0, 2)}]
    target = writer.pick("910B2", "910B4")
    return Program(seed, writer.arguments, body=writer.body, results=results, sizes=sizes, target=target)
