"""Ordinary Python on run-time numbers: arithmetic, jumps, patterns, handlers, objects and captured settings.

The variables are the ints `a` and `b`, the float `t`, the bool `flag` and the list `state`. All end in the result.
"""

import math

from tests.fuzz.programs import Program, Variable, Writer

CHECKSUM = "(a + 101 * b + 7 * flag + 3 * (t > 1) + state[0])"
IMPORTS = "import array, collections, contextlib, contextvars, math, types\nimport numpy as np\n"
# Each goes into the programs that mention it.
HELPERS = {
    "Window": """
class Window:
    def __init__(self, size):
        self.size = max(size, 2) if isinstance(size, int) else 1

    @property
    def half(self):
        return self.size // 2 if self.size > 2 else -1

    def __getitem__(self, key):
        return min(key, self.size)
""",
    "first_factor": """
def first_factor(number):
    for factor in range(2, min(number, 6)):
        if number % factor == 0:
            return factor
    return 0
""",
    "raised": """
@contextlib.contextmanager
def raised(x, by):
    x[0] += by
    yield
    x[1] -= by
""",
}
# How a setting is made, read and changed.
SETTINGS = (
    ("HELD = 0", "HELD", "globals().update(HELD=value)"),
    ("HELD = collections.UserDict(k=0)", "HELD['k']", "HELD.update(k=value)"),
    ("HELD = collections.ChainMap({'k': 0})", "HELD.get('k')", "HELD.update(k=value)"),
    ("HELD = types.SimpleNamespace(w1=0)", "getattr(HELD, f'w{1}')", "setattr(HELD, 'w1', value)"),
    ("HELD = contextvars.ContextVar('k')", "HELD.get()", "HELD.set(value)"),
    ("HELD = array.array('q', [0])", "HELD[0]", "HELD.insert(0, value)"),
    ("HELD = lambda k=0: k", "HELD()", "setattr(HELD, '__defaults__', (value,))"),
)
# What the language leaves out. A refusal is right, and so is Python's answer.
UNTRACEABLE = (
    ["a = {'layer1': 3}.get(f'layer{n}', 1)"],
    ["one, other = [1], [2]", "(one if n > 1 else other)[0] = 50", "a = one[0]"],
    ["counts = collections.UserDict(k=0)", ("for _ in range(n):", ["counts['k'] += 1"]), "a = counts['k']"],
    [("with contextlib.suppress(Exception):", ["a = [1, 2, 3][n % 3]"])],
    [("try:", ["a = int(7 / (n % 2))"]), ("except ZeroDivisionError:", ["a = 0"])],
    ["copy = x0 * 1", "a = 2 if (copy if n > 1 else x0) is x0 else 3"],
    ["a = 2 if isinstance(1 if n > 1 else 2.5, int) else 3"],
)

# In these, `i` is an int of at most a few thousand, `f` a float, `c` a condition, and `m` the argument that is huge.
INTEGERS = """
    ({i} + {i}); ({i} - {i}); ({i} * {i} % 97); ({i} // 3); ({i} % (abs({i}) + 1)); min({i}, {i}); max({i}, {i}, 2)
    ({i} if {c} else {i}); ({i} or {i}); int({c}); (1 << {i} % 9); ({i} >> {i} % 4); ({i} & {i}); ({i} | 5); ({i} ^ {i})
    ({i}).bit_length(); (({i} % 5) ** ({i} % 4)); round({i}, -1); len(range({i})); len(range({i}, {i}, -3))
    math.gcd({i}, 12); math.isqrt(abs({i})); divmod({i}, -7)[1]; int(np.maximum({i}, 3)); round({i} / 4); int({i} / -3)
    Window({i}).half; Window({i})[{i}]; first_factor({i}); sum(max({i}, each) for each in (1, 2))
    (m % 97); (m >> 45); m.bit_length(); ((m ^ m >> 7) & 255); (math.isqrt(abs(m)) % 83); (-m // 2**41)
"""
THROUGH_FLOATS = """
    math.ceil({i} * 0.3); int({f} * 10); round({f}); math.floor({f}); math.ceil(math.log2(abs({i}) + 1))
    (int(m * 1.1) % 89); (int((m >> 12) * 1.5) % 89)
    int(math.log2(abs(m) + 1)); math.ceil(len(x1) * s); int(np.ceil(np.sqrt(abs({i}))))
"""
FLOATS = """
    ({f} + {f}); ({f} * {i} % 50); ({f} - 0.1); ({i} * 0.1); ({i} / 7); ({f} // 0.3); round({f}, 2); abs({f})
    math.sqrt(abs({f})); min({f}, 1.5); max(0.25, {f}); ({f} if {c} else 0.7); float(np.log2(abs({i}) + 1))
"""
CONDITIONS = """
    ({i} < {i}); ({i} == {i}); ({i} % 2 == 0); (0 < {i} <= {i}); ({c} and {c}); ({c} or {c}); (not {c}); ({c} is True)
    ({i} in (1, 4, n)); ({i} in range(1, {i}, 2)); (isinstance({i}, int) and {c}); (type(n) is int and {c})
    (a is None or {c}); any([{c}, {c}])
"""
ON_FLOATS = "({f} < {f}); ({i} <= {f}); ({f} == 0.5); math.isnan({f}); math.isfinite({f})"


def forms(*tables):
    return [form.strip() for table in tables for line in table.strip().splitlines() for form in line.split(";")]


class Python(Writer):
    def __init__(self, seed):
        super().__init__(seed)
        self.on_cores = self.chance(0.25)  # The body is one trip of a loop whose trips are independent.
        self.has_floats = self.chance(0.3 if self.on_cores else 0.7)
        self.leaves = {"i": ["a", "b", "n", "len(x1)", "3", "state[0]"], "f": ["s", "t", "t"], "c": ["flag", "(n > 2)"]}
        self.forms = {
            "i": forms(INTEGERS, *[THROUGH_FLOATS] * 2 * self.has_floats),
            "f": forms(FLOATS),
            "c": forms(CONDITIONS, *[ON_FLOATS] * self.has_floats),
        }

    def fill(self, form, depth=1):
        """`form` with a random expression in each hole."""
        first, *rest = form.split("{")
        return first + "".join(self.expression(part[0], depth) + part[2:] for part in rest)

    def expression(self, kind, depth):
        if depth <= 0 or self.chance(0.2):
            return f"({self.pick(*self.leaves[kind])})"
        return self.fill(self.pick(*self.forms[kind]), depth - 1)

    def simple(self, in_loop):
        options = ["a = {i} % 101 - 50", "b = {i} % 53", "a, b = b, {i} % 11", "flag = {c}", "state[0] += {i} % 3"]
        options += ["t = {f} % 9.5"] * 2 * self.has_floats
        if not self.on_cores:
            options += [self.pick("x0[{i} % 4] += {i} % 5", "x0 = x0 + {i} % 5", "x1[: {i}] += 1")]
            options += [f"if {{c}}: return (x0 - {CHECKSUM},)"]
        options += ["if {c}: break", "if {c}: continue", "if {c}: break"] * in_loop
        return [self.fill(self.pick(*options), self.pick(1, 1, 2))]

    def block(self, depth, in_loop, index=None):
        self.leaves["i"] += [index] * 2 if index else []
        makers = [self.branch, self.for_loop, self.for_loop, self.while_loop, self.match, self.handler]
        lines = []
        for _ in range(self.pick(1, 2) + (depth == 0)):
            is_compound = self.chance((0.5, 0.15, 0)[depth])
            lines += self.pick(*makers)(depth + 1, in_loop) if is_compound else self.simple(in_loop)
        self.leaves["i"] = [leaf for leaf in self.leaves["i"] if leaf != index]
        return lines

    def otherwise(self, depth, in_loop):
        return [("else:", self.block(depth, in_loop))] if self.chance(0.3) else []

    def branch(self, depth, in_loop):
        return [(self.fill("if {c}:"), self.block(depth, in_loop)), *self.otherwise(depth, in_loop)]

    def for_loop(self, depth, in_loop):
        index, temporary = self.name("i"), self.name("v")
        items = self.fill(self.pick("range(n)", "xp.loop(n, 0, -2)", "range({i} % 4)", "xp.loop(3)", "(2, 5)"))
        body = self.block(depth, True, index)
        if self.chance(0.2):
            body.insert(0, (f"if {index} % 2 == 0:", [self.fill(f"{temporary} = {{i}}"), f"b = {temporary} % 7"]))
        return [(f"for {index} in {items}:", body), *self.otherwise(depth, in_loop)]

    def while_loop(self, depth, in_loop):
        fuel = self.name("fuel")
        test, first = self.pick(
            (f"{fuel} > 0", "pass"), (f"{fuel} and {{c}}", "pass"), ("True", f"if not {fuel}: break")
        )
        loop = (self.fill(f"while {test}:"), [first, f"{fuel} -= 1", *self.block(depth, True, fuel)])
        return [f"{fuel} = {self.pick('n', 'n', 2)}", loop, *self.otherwise(depth, in_loop)]

    def match(self, depth, in_loop):
        subject, *patterns = self.pick(
            ("{i} % 4", "0 | 3", "1 if {c}", "_"),
            ("{c}, {c}", "(True, True)", "(False, _)"),
            ("{i} % 3, {c}", "(0, False)", "(b, True)"),
            ("{c}", "True", "bool()"),
        )
        cases = [(self.fill(f"case {pattern}:"), self.block(2, in_loop)) for pattern in patterns]
        return [(self.fill(f"match {subject}:"), cases)]

    def handler(self, depth, in_loop):
        body, cleanup = self.block(depth, in_loop), [self.fill("b = {i} % 13")]
        managers = ["contextlib.suppress(KeyError)", *["raised(x1, n % 3)"] * (not self.on_cores)]
        return self.pick(
            [("try:", body), ("finally:", cleanup)],
            [("try:", body), ("except KeyError:", ["a = 1"]), ("else:", cleanup)],
            [("try:", [*cleanup, "{}['missing']"]), ("except KeyError:", body)],
            [(f"with {self.pick(*managers)}:", body)],
            ["assert a < 1000, f'a is {a}, at {n:>3}'", *body],
        )


def generate(seed):
    writer = Python(seed)
    made, read, change = writer.pick(*SETTINGS) if writer.chance(0.1) else ("", "1", "")
    body = [f"a, b, t, flag, state = n + {read}, {'row' if writer.on_cores else 2}, 0.5, False, [0]"]
    body += writer.block(0, False)
    body += writer.pick(*UNTRACEABLE) if writer.chance(0.01) else []
    if writer.on_cores:
        body = [("for row in xp.loop(4):", [*body, f"x0[row] = {CHECKSUM}"])]
    module = IMPORTS + "".join(text for name, text in HELPERS.items() if name in repr(body))
    module += f"{made}\ndef configure(value, **sizes):\n    {change}\n" if made else ""
    sizes = [
        {
            "A": writer.pick(2, 8, 10, 50),
            "n": n,
            "m": writer.pick(0, -1, 8192, 2**31 - 1, -(2**31), 2**32, 2_000_000_000, 2**53 + 1, -(2**52)),
            "s": writer.pick(0.3, 0.3, -2.5, 0.1, 0.7, 7.0, 0.0, 1e-50, writer.pick(math.nan, math.inf)),
            "value": n > 3,
        }
        for n in (writer.pick(0, 1), writer.pick(2, 3), writer.pick(4, 5))
    ]
    arguments = [Variable("x0", (4,), "float32"), Variable("x1", ("A",), "int32")]
    results = ["n" if writer.on_cores else f"x0 + {CHECKSUM}"]
    return Program(
        seed, arguments, {"n": "int", "m": "int", "s": "float"}, module, body, results, sizes, elements="own"
    )
