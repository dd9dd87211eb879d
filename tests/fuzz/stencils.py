"""Shifted, stepped and padded views of one tensor, combined, and sometimes stored in turns."""

from tests.fuzz.programs import Program, Variable, Writer


class Stencils(Writer):
    def __init__(self, seed):
        super().__init__(seed)
        self.dtype = self.pick("float16", "float16", "bfloat16", "float32", "float32", "int32", "int16", "int8")
        self.rank = self.pick(1, 2, 2, 3, 3, 4)
        sizes = {1: (1, 40, 3000), 2: (1, 7, 37, 128, 300), 3: (1, 5, 18, 70), 4: (1, 2, 6, 19)}[self.rank]
        self.shape = tuple(self.pick(*sizes, *sizes, "A", "B") for _ in range(self.rank))
        self.arguments = [Variable("x0", self.shape, self.dtype)]
        moving = self.random.sample(range(self.rank), self.pick(1, 2, 2, 3) % self.rank or 1)
        self.halos = [self.pick(1, 2, 2, 4, 9) * (axis in moving) for axis in range(self.rank)]
        self.steps = [self.pick(1, 1, 1, 2, 3) if halo else 1 for halo in self.halos]

    def source(self, x):
        x = self.pick(x, x, x, x, f"({x} * 2)", f"xp.astype({x}, xp.float32)", f"{x}[..., 1:]", f"{x}[::2]")
        x = self.pick(x, x, x, x, x, f"{x}.T", f"xp.flip({x}, axis={self.random.randrange(self.rank)})")
        if self.chance(0.3):
            return x
        widths = ", ".join(
            f"({self.pick(0, 1, halo, halo, 'n')}, {self.pick(0, 1, halo, 20)})" if halo else "(0, 0)"
            for halo in self.halos
        )
        how = self.pick("", ", constant_values=-3", ', mode="edge"')
        return f"xp.pad({x}, [{widths}]{how})"

    def tap(self):
        keys = []
        for axis, (halo, step) in enumerate(zip(self.halos, self.steps, strict=True)):
            start = self.random.randint(0, halo)
            keys.append(f"{start} : {start} + xp.maximum(p.shape[{axis}] - {halo}, 0) : {step}" if halo else ":")
        return f"xp.astype(p[{', '.join(keys)}], xp.float32)" if self.chance(0.7) else f"p[{', '.join(keys)}]"

    def value(self):
        text = f"xp.astype({self.tap()}, xp.float32)"
        for number in range(self.pick(0, 2, 3, 5)):
            form = self.pick(
                "({} + {})",
                "xp.maximum({}, {})",
                "({} - 2 * xp.astype({}, xp.float32))",
                "({} + {} * w[#])",
                "xp.where({0} < 0, {0}, {1})",
            )
            text = form.replace("#", str(number)).format(text, self.tap())
        return text


def generate(seed):
    writer = Stencils(seed)
    writer.arguments.append(Variable("w", (5,), "float32"))
    dtype, turns = writer.pick("float16", "float32"), writer.pick(0, 0, 0, 2, 3)
    body = [f"p = {writer.source('x')}", f"v = xp.astype(xp.clip({writer.value()}, -99, 99), xp.{dtype})"]
    if turns:
        others = (f"xp.astype(xp.clip({writer.value()}, -99, 99), xp.{dtype})" for _ in range(turns - 1))
        body.append(f"v = xp.stack([v, {', '.join(others)}], axis={writer.pick(-1, -1, -2)})")
    elif writer.chance(0.2):
        body.append(writer.pick("v = xp.sum(xp.astype(v, xp.float32), axis=-1)", "v = v + xp.arange(v.shape[-1]) % 5"))
    if writer.chance(0.2):  # In a loop of the author's, whose trips the cores share.
        writer.arguments[0] = Variable("x0", (3, *writer.shape), writer.dtype)
        trip = ["x = x0[i]", *body, "out[i] = xp.astype(v, xp.float32)"]
        body = [
            "x = x0[0]",
            *body,
            "out = xp.zeros((3, *v.shape), xp.float32)",
            ("for i in xp.loop(3):", trip),
            "v = out",
        ]
    else:
        body.insert(0, "x = x0")
    sizes = [{"A": writer.pick(0, 1, 9, 33), "B": writer.pick(2, 17, 140), "n": writer.pick(0, 3)} for _ in range(2)]
    return Program(seed, writer.arguments, body=body, results=["v"], sizes=sizes)
