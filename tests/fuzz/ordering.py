"""Sorts, top-k and scans of ties, NaN and extremes, at lengths on both sides of each change of method."""

import numpy as np

import tilefwk as tw
from tests.fuzz.edges import FLOATS, INTEGERS
from tests.fuzz.programs import Program, Variable, Writer

_UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _first(x, k, axis, largest):
    ranks = np.unique(x if x.dtype.kind in "iu" else x.astype(np.float64), return_inverse=True)[1]
    order = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(np.arange(k), axis)
    return np.take_along_axis(x, order, axis), order


def functions_of(xp):
    """What NumPy has under other names, or not at all."""
    if xp is tw:
        scans = {name: getattr(tw, f"cumulative_{name}") for name in _UFUNCS}
        return tw.topk, *scans.values()
    return _first, *(lambda x, axis, each=each: each.accumulate(x, axis, x.dtype) for each in _UFUNCS.values())


class Ordering(Writer):
    def length(self):
        usual = self.pick(0, 1, 2, 31, 32, 33, 64, 100, 129, 256, 300, 513, 1025, 2049)
        return self.pick(4096, 4097, 6145, 8192, 17_000) if self.chance(0.15) else usual

    def work(self, x, dtype, axis):
        """An expression with the shape of `x` but along `axis`, and whether it has its dtype and all its shape."""
        if self.chance(0.35):
            is_exact = dtype in ("int32", "int64")
            return f"running_{self.pick('max', 'min', *['sum', 'sum', 'prod'] * is_exact)}({x}, axis={axis})", True
        length = f"{x}.shape[{axis}]"
        count = self.pick(length, f"min(n, {length})", f"min({self.pick(1, 8, 50, 600, 2500)}, {length})")
        text = f"top({x}, {count}, {axis}, largest={self.chance(0.5)})"
        part = self.pick("[0]", "[1]", "")
        return text + part if part else f"*{text}", (part, count) == ("[0]", length)


def generate(seed):
    writer = Ordering(seed)
    dtype, length = writer.pick(*FLOATS, "float32", *INTEGERS), writer.length()
    few = (0, 1, 2, 3) if length > 600 else (0, 1, 3, 17, 50)
    sizes = {"A": writer.pick(*few, 2), "N": length, "C": writer.pick(1, 2, 5), "n": writer.pick(0, 3, 40, 2100)}
    names = writer.pick("AN", "AN", "AN", "NA", "ANC")
    shape = tuple(name if writer.chance(0.1 if name == "N" else 0.4) else sizes[name] for name in names)
    axis, in_a_loop = names.index("N"), names[0] == "A" and writer.chance(0.3)
    x = writer.pick("{}", "{}", "{}[..., 1:]", "{}[..., ::2]", "(-{})").format("x0[i]" if in_a_loop else "x0")
    text, is_alike = writer.work(x, dtype, axis - in_a_loop)
    if is_alike and "-" not in x and (in_a_loop or writer.chance(0.2)):
        line, results = f"{x}[...] = {text}", ["x0"]
    elif in_a_loop:
        line, results = f"v = ({text},)[-1]; {x.strip('(-)')}[: v.shape[0]] = xp.astype(v, xp.{dtype})", ["x0"]
    else:
        line, results = f"v = ({text},)", ["*v"]
    body = [("for i in xp.loop(x0.shape[0]):", [line]) if in_a_loop else line]
    scans = ", ".join(f"running_{name}" for name in _UFUNCS)
    module = f"from tests.fuzz.ordering import functions_of\ntop, {scans} = functions_of(xp)\n"
    arguments = [Variable("x0", shape, dtype)]
    return Program(seed, arguments, module=module, body=body, results=results, sizes=[sizes], elements="edges")
