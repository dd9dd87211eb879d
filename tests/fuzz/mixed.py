"""Loops in which the cube and the vector cores pass values to each other, with carries, branches and jumps."""

from tests.fuzz.programs import Program, Variable, Writer
from tests.fuzz.tensors import LIMIT


class Mixed(Writer):
    def clipped(self, text):
        return f"xp.astype(xp.clip({text}, -{LIMIT}, {LIMIT}), xp.float16)"

    def stage(self):
        source = self.pick("h", "h", "x0[b]")
        product = f"xp.matmul({source}, w{self.pick('[j % 3]', '[0]', '[1].mT')}, out_dtype=xp.float32)"
        value = self.pick(product, f"{product} + h", f"{product} - xp.max(h, axis=1, keepdims=True)", "h - j")
        line = f"{self.pick('h', 'h', 'x0[b]')} = {self.clipped(value)}"
        test = self.pick("j % 2", "j == 0", "b < j", "lengths[b] > j")
        return self.pick([line], [line], [(f"if {test}:", [line])], [f"if {test}: {self.jump()}", line])

    def jump(self):
        return self.pick("break", "continue")


def generate(seed):
    writer = Mixed(seed)
    rows, width = writer.pick(16, 5, "B"), writer.pick(16, 24)
    arguments = [
        Variable("x0", ("A", rows, width), "float16"),
        Variable("w", (3, width, width), "float16"),
        Variable("lengths", ("A",), "int32"),
    ]
    trip = [f"h = {writer.clipped('xp.matmul(h, w[2], out_dtype=xp.float32)')}", *writer.stage()]
    bound = writer.pick("n", "3", "xp.get_tensor_data(lengths, [b]) % 4")
    inner = writer.pick(
        *[[(f"for j in xp.loop({bound}):", trip)]] * 2, ["j = 0", (f"while j < {bound}:", ["j += 1", *trip])]
    )
    body = [("for b in xp.loop(len(x0)):", ["h = x0[b] * 1", *inner, f"x0[b] = {writer.clipped('x0[b] + h')}"])]
    sizes = [{"A": writer.pick(1, 2, 3), "B": writer.pick(1, 19, 33), "n": writer.pick(0, 2, 3)}]
    return Program(seed, arguments, body=body, results=["n"], sizes=sizes, target=writer.pick("910B2", "910B4", "A3"))
