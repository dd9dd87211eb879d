"""Programs that do little but rebind, alias and write tensors under run-time control."""

from tests.fuzz.programs import Program, Variable, Writer

NAMES = "abc"


class Aliasing(Writer):
    def tensor(self, indices):
        row = self.pick(*indices, "0", "-1", "k % 4")
        return self.pick(*NAMES, *NAMES, "y", f"x0[{row}]", f"x0.T[{row}]", f"{self.pick(*NAMES)}[::-1]")

    def statement(self, indices, depth):
        name, other = self.random.sample(NAMES, 2)
        fresh = f"{self.tensor(indices)} {self.pick('+', '-')} {self.tensor(indices)} + k"
        test = self.pick("n > 1", "n % 2", "k < 2 or n == 3", *(f"{index} == 1" for index in indices))
        if depth < 2 and self.chance(1 / 3):
            return self.compound(indices, depth, test)
        return [
            self.pick(
                *[f"{name} = {fresh}"] * 2,
                f"{name} = {self.tensor(indices)}",
                f"{name}, {other} = {other}, {name}",
                f"{name} += {self.tensor(indices)}",
                f"{self.tensor(indices)}[1:] = ({fresh})[:3]",
                f"k = (k * 2 + {self.pick(*indices, 'n')}) % 7",
                f"if {test}: {self.pick('return (a + b - c,)', *['continue', 'break'] * len(indices))}",
            )
        ]

    def compound(self, indices, depth, test):
        if self.chance(0.5):
            return [(f"for i{depth} in xp.loop(n):", self.block([*indices, f"i{depth}"], depth + 1))]
        return [(f"if {test}:", self.block(indices, depth + 1)), ("else:", self.block(indices, depth + 1))]

    def block(self, indices, depth):
        return [line for _ in range(self.random.randint(1, 3 - depth // 2)) for line in self.statement(indices, depth)]


def generate(seed):
    writer = Aliasing(seed)
    body = ["a, b, c, k = x0[0] * 2, y + 1, y * 3, 1", *writer.compound([], 0, "n % 2"), *writer.block([], 1)]
    arguments = [Variable("x0", (4, 4), "float32"), Variable("y", (4,), "float32")]
    sizes = [{"n": n} for n in (writer.pick(0, 1), 2, 3)]
    return Program(seed, arguments, body=body, results=["a + 2 * b - c"], sizes=sizes, elements="own")
