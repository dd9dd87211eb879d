"""Convolutions of every kind, at ragged and symbolic sizes, with something before and after them."""

import numpy as np

import tilefwk as tw
from tests.fuzz.programs import Program, Variable, Writer


def _in_torch(name):
    def function(*arguments):
        import torch

        tensors = (torch.from_numpy(x.copy()) if isinstance(x, np.ndarray) else x for x in arguments)
        try:
            return getattr(torch.nn.functional, name)(*tensors).numpy()
        except RuntimeError as error:  # The window does not fit.
            raise ValueError(error) from None

    return function


def function_of(xp, name):
    return getattr(tw.nn, name) if xp is tw else _in_torch(name)


class Convolutions(Writer):
    def __init__(self, seed):
        super().__init__(seed)
        self.dtype, self.rank = self.pick("float16", "float16", "bfloat16", "float32"), self.pick(1, 2, 2, 2, 3)
        self.arguments, self.names = [], set()

    @property
    def module(self):
        functions = "".join(f"{name} = function_of(xp, {name!r})\n" for name in sorted(self.names))
        return f"from tests.fuzz.convolutions import function_of\n{functions}"

    def tensor(self, *shape):
        """Most of its elements are 0 and the rest 1 or -1, so that sums stay exact in bfloat16."""
        self.arguments.append(Variable(name := f"x{len(self.arguments)}", shape, self.dtype))
        return f"xp.astype(xp.astype({name} == 1, xp.float32) - xp.astype({name} == 2, xp.float32), xp.{self.dtype})"

    def each(self, *options):
        return tuple(self.pick(*options) for _ in range(self.rank))

    def convolved(self, image, groups, inputs, outputs):
        window, strides, dilations = self.each(1, 2, 3, 3, 5), self.each(1, 1, 1, 2, 3), self.each(1, 1, 1, 2)
        padding, bias = self.each(0, 0, 1, 2, 4), self.tensor(groups * outputs) if self.chance(0.6) else None
        if self.chance(0.35):
            name, weight = f"conv_transpose{self.rank}d", self.tensor(groups * inputs, outputs, *window)
            extra = tuple(self.random.randrange(stride) for stride in strides)
            settings = strides, tuple(min(pad, size // 2) for pad, size in zip(padding, window, strict=True)), extra
            settings += groups, dilations
        else:
            name, weight = f"conv{self.rank}d", self.tensor(groups * outputs, inputs, *window)
            settings = strides, padding, dilations, groups
        self.names.add(name)
        return f"{name}({image}, {weight}, {bias}, *{settings})"


def generate(seed):
    writer = Convolutions(seed)
    groups, inputs = writer.pick(1, 1, 1, 2, 3), writer.pick(1, 3, 3, 8, 16, 20, 40)
    outputs, batch = writer.pick(1, 5, 16, 24, 32, 70), writer.pick(1, 2, 3, "N")
    space = writer.each(*{1: (9, 70, 600, "A"), 2: (5, 9, 18, 37, "A"), 3: (3, 6, 9)}[writer.rank])
    if writer.chance(0.25):  # Channels last, and read in place.
        writer.tensor(batch, *space, groups * inputs)
        image = "xp.moveaxis(x0, -1, 1)"
        body = [f"x = xp.astype(xp.astype({image} == 1, xp.float32), xp.{writer.dtype})"]
    else:
        body = [f"x = {writer.tensor(batch, groups * inputs, *space)}"]
    body.append(f"y = {writer.convolved('x', groups, inputs, outputs)}")
    if writer.rank < 3 and writer.chance(0.25):
        body.append(f"y = {writer.convolved('xp.clip(y, -1, 1)', 1, groups * outputs, writer.pick(3, 16))}")
    if writer.chance(0.4):
        ending = writer.pick(
            "xp.maximum(y, 0)", "xp.max(y, axis=1)", "y[..., ::2] - 1", "xp.sum(xp.astype(y, xp.float32), axis=-1)"
        )
        body.append(f"y = {ending}")
    sizes = [{"A": writer.pick(10, 17, 33), "N": writer.pick(1, 2, 5), "n": 0} for _ in range(1 + ("A" in space))]
    return Program(seed, writer.arguments, module=writer.module, body=body, results=["y"], sizes=sizes)


def in_bands(seed):
    """Only the batch may be symbolic, and the stages after it mix pixels along some axes and not others."""
    writer = Convolutions(seed)
    groups, inputs, outputs = writer.pick(1, 1, 1, 2), writer.pick(2, 3, 16, 20), writer.pick(5, 16, 24, 64, 70)
    space = writer.each(*{1: (300, 700), 2: (12, 19, 32), 3: (6, 9)}[writer.rank])
    image = writer.tensor(writer.pick(1, 2, 3, 9, "N"), groups * inputs, *space)
    body, pool = [f"y = {writer.convolved(image, groups, inputs, outputs)}"], f"max_pool{writer.rank}d"
    writer.names.add(pool)
    for _ in range(writer.pick(0, 1, 1, 2, 3)):
        axis, pixels = writer.pick(0, 1, 1, 2, -1), tuple(range(writer.pick(1, 2, 2), 2 + writer.rank))
        ending = writer.pick(
            "xp.where(y > 0, y, -2 * y)",
            f"y - xp.max(y, axis={axis}, keepdims=True)",
            f"xp.min(y, axis={axis}, keepdims=True)",
            f"{pool}(y, {writer.each(1, 2, 2, 3)})",
            f"{pool}(y, 2, {writer.each(1, 2, 3)}, {writer.pick(0, 0, 1)})",
            f"xp.max(abs(y), axis={pixels}, keepdims=True)",
            f"xp.sum(abs(xp.astype(y, xp.float32)), axis={pixels}, keepdims=True)",
            "y[:, :, 1:] * 1",
            "y[..., ::2] - 1",
            "xp.reshape(xp.maximum(xp.reshape(y, (y.shape[0], -1)), -1), y.shape)",
        )
        body.append(f"{writer.pick('y', 'y', 'z = y')} = {ending}")
    sizes = [{"N": writer.pick(1, 3, 9), "n": 0}]
    results = ["y", *["z"] * any(line.startswith("z") for line in body)]
    return Program(seed, writer.arguments, module=writer.module, body=body, results=results, sizes=sizes)
