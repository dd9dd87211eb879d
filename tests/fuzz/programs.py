"""A random kernel, as source text that runs on NumPy and on tilefwk alike."""

import linecache
import random
from dataclasses import dataclass, field

import tilefwk as tw


@dataclass(frozen=True)
class Variable:
    name: str
    shape: tuple
    dtype: str
    can_rebind: bool = True


@dataclass
class Program:
    seed: int
    arguments: list = field(default_factory=list)
    scalars: dict = field(default_factory=lambda: {"n": "int"})
    module: str = ""  # What comes before the kernel. A `configure` there is given the sizes of each call.
    body: list = field(default_factory=list)  # Lines, and (header, body) pairs.
    results: list = field(default_factory=list)
    sizes: list = field(default_factory=list)  # For each call, the values of the symbols and the scalars.
    target: str = "910B2"
    # "whole": small whole numbers, which stay exact in every dtype, so that NumPy can work in float64.
    # "own": the same inputs, but NumPy works in each one's dtype. "edges": so too, on the hardest values of each.
    elements: str = "whole"

    @property
    def source(self):
        def lines(block, indent):
            for item in block or ["pass"]:
                if isinstance(item, str):
                    yield indent + item
                else:
                    yield indent + item[0]
                    yield from lines(item[1], indent + "    ")

        tensors = {v.name: f"xp.Tensor[{', '.join([f'xp.{v.dtype}', *map(repr, v.shape)])}]" for v in self.arguments}
        parameters = "".join(f"    {name}: {kind},\n" for name, kind in (tensors | self.scalars).items())
        body = lines([*self.body, f"return ({', '.join(self.results)},)"], "    ")
        return f"{self.module}\ndef kernel(\n{parameters}):\n" + "\n".join(body) + "\n"


class Writer:
    """What the generators share."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.count = 0

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def name(self, stem):
        self.count += 1
        return f"{stem}{self.count}"


def define(program, xp):
    source = program.source
    filename = f"<program {program.seed}-{hash(source)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = {"__name__": "program", "xp": xp, "index": (lambda x: x) if xp is tw else (lambda x: x.astype(int))}
    exec(compile(source, filename, "exec"), namespace)
    return namespace["kernel"]
