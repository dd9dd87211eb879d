"""Correctly rounded ops on fractions, NaN, infinities and the extremes of each dtype. They must equal NumPy's."""

import numpy as np

import tilefwk as tw
from tests.fuzz.programs import Program, Variable, Writer

FLOATS = ("float32", "float16", "bfloat16")
INTEGERS = ("int8", "uint8", "int16", "int32", "int32", "int64")


def elements(rng, shape, dtype):
    if tw.DataType[dtype].is_integer:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        edges = np.array([low, low + 1, high - 1, high, high // 2 + 1, 0, 1, 2, 7, max(low, -1)], dtype)
        return np.where(rng.random(shape) < 0.6, rng.choice(edges, shape), rng.integers(low, high, shape, dtype))
    large, small = (65504, 6e-8) if dtype == "float16" else (3.3e38, 1e-39)
    edges = [np.nan, np.inf, -np.inf, 0.0, -0.0, large, -large, small, 0.5, -2.5, 0.1, 300, 2049]
    values = np.where(rng.random(shape) < 0.3, rng.choice(edges, shape), rng.standard_normal(shape) * 10)
    return values.astype(np.float32).astype(tw.DataType[dtype].numpy)


class Edges(Writer):
    def __init__(self, seed):
        super().__init__(seed)
        self.arguments = []

    def leaf(self, dtype):
        known = [each for each in self.arguments if each.dtype == dtype]
        if not known or (len(known) < 3 and self.chance(0.5)):
            known = [Variable(f"x{len(self.arguments)}", ("A", "B"), dtype)]
            self.arguments += known
        return self.pick(*known).name

    def condition(self, depth):
        dtype = self.pick(*FLOATS, *INTEGERS)
        if dtype in FLOATS and self.chance(0.3):
            return f"xp.{self.pick('isnan', 'isinf', 'isfinite')}({self.value(dtype, depth)})"
        return f"({self.value(dtype, depth)} {self.pick('<', '<=', '==', '!=')} {self.value(dtype, depth - 1)})"

    def value(self, dtype, depth):
        if depth <= 0:
            return self.leaf(dtype)
        forms = ["({a} + {b})", "({a} - {b})", "({a} * {b})", "(-{a})", "abs({a})", "xp.sign({a})"]
        forms += ["xp.maximum({a}, {b})", "xp.minimum({a}, {b})", "xp.where({test}, {a}, {b})", "{cast}", "{cast}"]
        if dtype in FLOATS:
            forms += [
                "xp.divide({a}, {b})",
                "({a} * 0.5)",
                "({a} + 3)",
                "xp.sqrt({a})",
                "xp.floor({a})",
                "xp.round({a})",
            ]
        else:
            forms += ["({a} & {b})", "({a} ^ {b})", "(~{a})", "({a} >> 3)", "({a} << 2)", "({a} * 3)"]
            forms += [] if dtype == "int64" else ["({a} // {b})", "({a} % {b})"]  # Those take seconds to compile.
        form = self.pick(*forms)
        # NumPy leaves a float that an integer cannot hold undefined, and rounds an integer to bfloat16 twice.
        source = self.pick(*FLOATS * (dtype in FLOATS), *INTEGERS * (dtype != "bfloat16"))
        parts = {
            "a": lambda: self.value(dtype, depth - 1),
            "b": lambda: self.value(dtype, self.random.randrange(depth)),
            "test": lambda: self.condition(depth - 1),
            "cast": lambda: f"xp.astype({self.value(source, depth - 1)}, xp.{dtype})",
        }
        text = form.format(**{name: make() for name, make in parts.items() if f"{{{name}}}" in form})
        # ml_dtypes widens a bfloat16 that meets a Python float.
        return f"xp.astype({text}, xp.bfloat16)" if dtype == "bfloat16" and "0.5" in form else text


def generate(seed):
    writer = Edges(seed)
    dtype = writer.pick(*FLOATS, *FLOATS, *INTEGERS)
    body = [f"v = {writer.value(dtype, writer.pick(1, 2, 2, 3))}"]
    if writer.chance(0.15):
        body.append(("for i in xp.loop(n):", [f"v = v {writer.pick('+', '*', '-')} {writer.value(dtype, 1)}"]))
    result = writer.pick("v", "v", "v", "xp.max(v, axis=1)", "xp.min(v, axis=0)", "xp.argmax(v, axis=1)")
    sizes = [{"A": writer.pick(1, 3), "B": writer.pick(9, 40, 70), "n": writer.pick(0, 2, 3)}]
    return Program(seed, writer.arguments, body=body, results=[result], sizes=sizes, elements="edges")
