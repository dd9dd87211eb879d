"""Matmuls of 8-bit and 4-bit floats, plain and block-scaled, on operands that lie in various ways."""

from tests.fuzz.programs import Program, Variable, Writer

_FLOAT8 = "float8_e4m3fn", "float8_e5m2"
# Every element is whole and every scale is 1 / 2 or 1, so the sums are exact.
_MODULE = """
import tilefwk as tw
from tilefwk import nn

def scales(xp, x):
    if xp is not tw:
        return 2.0 ** -(x % 2)
    return xp.bitcast(xp.astype(127 - (x & 1), xp.uint8), xp.float8_e8m0fnu)

def block_scaled(xp, a, b, a_scale, b_scale):
    if xp is not tw:
        return (a * a_scale.repeat(32, 1)) @ (b * b_scale.repeat(32, 0))
    return nn.block_scaled_matmul(a, b, a_scale, b_scale, xp.float32)
"""


class Narrow(Writer):
    def __init__(self, seed):
        super().__init__(seed)
        self.arguments, self.body = [], []

    def matrix(self, name, dtype, shape, made="{}"):
        """An argument or its transpose, and what `made` makes of it."""
        is_transposed = self.chance(0.5)
        self.arguments.append(Variable(name, shape[:: -1 if is_transposed else 1], dtype))
        self.body.append(f"{name}_ = {made.format(name)}{'.mT' * is_transposed}")
        return f"{name}_"

    def elements(self, name, dtype, shape):
        if dtype in _FLOAT8 and self.chance(0.7):
            return self.matrix(name, dtype, shape)
        return self.matrix(name, "float16", shape, f"xp.astype(xp.clip({{}}, -4, 4), xp.{dtype})")


def generate(seed):
    writer = Narrow(seed)
    is_scaled = writer.chance(0.7)
    blocks = writer.pick(1, 2, 3, 6, 17, 70, 150)
    k = 32 * blocks if is_scaled else writer.pick(1, 33, 64, 700)
    m, n = writer.pick(1, 17, 48, 300, "M"), writer.pick(1, 40, 64, 270, "N")
    depth, count = ("K", "S") if writer.chance(0.25) else (k, blocks)
    dtypes = [writer.pick(*_FLOAT8) for _ in "ab"]
    dtypes = writer.pick(*[dtypes] * 5, *[["float4_e2m1fn"] * 2] * 3, [dtypes[0], "float4_e2m1fn"])
    a, b = writer.elements("x0", dtypes[0], (m, depth)), writer.elements("x1", dtypes[1], (depth, n))
    if is_scaled:
        s, t = (
            writer.matrix(name, "int32", shape, "scales(xp, {})")
            for name, shape in (("s", (m, count)), ("t", (count, n)))
        )

    def product(rows=":", cols=":", first="0", last=None):
        along = f"32 * ({first}) : {f'32 * ({last})' if last else ''}"
        operands = f"{a}[{rows}, {along}], {b}[{along}, {cols}]"
        if not is_scaled:
            return f"xp.matmul({operands}, out_dtype=xp.float32)"
        along = f"{first} : {last or ''}"
        return f"block_scaled(xp, {operands}, {s}[{rows}, {along}], {t}[{along}, {cols}])"

    step, zeros = writer.pick(16, 50, 128), f"y = xp.zeros(({a}.shape[0], {b}.shape[1]), dtype=xp.float32)"
    work = writer.pick(
        [f"y = {product()}"],
        [f"y = {product()}"],
        [f"y = xp.maximum({product()}, 0) + n"],
        [f"y = {product(rows='1:', cols='n:', first='1')}"],
        [zeros, (f"for i in xp.loop(0, len(y), {step}):", [f"y[i : i + {step}] = {product(rows=f'i : i + {step}')}"])],
        [
            zeros,
            (
                f"for j in xp.loop(0, y.shape[1], {step}):",
                [f"y[:, j : j + {step}] += {product(cols=f'j : j + {step}')}"],
            ),
        ],
        [zeros, (f"for k in xp.loop({a}.shape[1] // 64):", [f"y = y + {product(first='2 * k', last='2 * k + 2')}"])],
        [("with xp.tiling(cube=(32, 64, 96)):", [f"y = {product()}"])],
    )
    sizes = [{"M": writer.pick(0, 5, 130), "N": writer.pick(3, 100), "K": k, "S": blocks, "n": writer.pick(0, 1, 2)}]
    target = writer.pick("950PR", "950PR", "950DT", "910B2")
    body = [*writer.body, *work]
    return Program(seed, writer.arguments, module=_MODULE, body=body, results=["y"], sizes=sizes, target=target)
