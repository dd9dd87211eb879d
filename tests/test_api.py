"""The public names and signatures. Once a line is in api.txt, code that relies on it must keep working.

After adding to the API, record it with `python tests/test_api.py`.
"""

import copy
import enum
import inspect
from pathlib import Path

import numpy as np

import tilefwk as tw
from tilefwk import nn, testing, tiles

PINNED = Path(__file__).with_name("api.txt")

# Members that other parts of the package need, and authors may not rely on.
INTERNAL = {
    "DataType": "bits is_storage limits per_byte widened",
    "LogicalTensor": "array base cell elements frame is_argument layout of_array of_value path read_only root type "
    "unwritten",
    "Profile": "host_reads sizes timeline",
    "Program": "binder call flatten run signature with_graph with_origin",
    "SymbolicScalar": "expr is_bool kind_varies",
}


def parameters(function):
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def describe(name, value):
    return name + parameters(value) if inspect.isroutine(value) and callable(value) else name


def members(cls, instance):
    if issubclass(cls, Exception):
        yield f"({', '.join(base.__name__ for base in cls.__bases__)})"
    elif issubclass(cls, enum.Enum):
        yield from (f".{member.name}" for member in cls)
    else:
        yield parameters(cls) if cls is tw.Tensor else ""
        for name in sorted({*dir(instance)} - {*dir(()), *INTERNAL.get(cls.__name__, "").split()}):
            if not name.startswith("_"):
                yield describe(f".{name}", getattr(cls, name, None))


def public_api():
    kernel, x = tw.jit(tw.exp), tw.Tensor(tw.float32, [8])
    samples = (kernel, kernel.compile(x), kernel.compile(x).profile(x), x, x.storage, x.shape, tw.symbol("M"))
    instances = {type(sample): sample for sample in samples}
    for module in (tw, nn, testing, tiles):
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if isinstance(value, type):
                yield from (path + member for member in members(value, instances.get(value)))
            else:
                yield describe(path, value)
    yield from (f"tilefwk.tiles.{name}" for name in dir(tiles) if name not in tiles.__all__)  # The instructions.


def test_names_and_signatures_are_as_pinned():
    pinned, found = set(PINNED.read_text(encoding="utf-8").splitlines()), set(public_api())
    assert sorted(pinned - found) == [], "these were removed or changed"
    assert sorted(found - pinned) == [], "these are new: make them internal, or record them"


def test_the_submodules_need_no_import_of_their_own():
    assert list(map(tw.__getattr__, ["nn", "testing", "tiles"])) == [nn, testing, tiles]


M = tw.symbol("M")


@tw.jit
def layer(x: tw.Tensor[tw.float16, M, 768], w: tw.Tensor[tw.float16, 768, 3072]):
    h = tw.matmul(x, w, out_dtype=tw.float32)
    e = tw.exp(h - tw.max(h, axis=-1, keepdims=True))
    return e / tw.sum(e, axis=-1, keepdims=True)


@tw.jit
def ragged_sum(
    x: tw.Tensor[tw.float32, "B", "S", 64], lens: tw.Tensor[tw.int32, "B"], out: tw.Tensor[tw.float32, "B", 64]
):
    for b in tw.loop(x.shape[0]):  # spread over cores: the iterations are provably independent
        n = tw.get_tensor_data(lens, [b])
        acc = tw.zeros([64], dtype=tw.float32)
        for s in tw.loop(0, n, 128):  # stays a loop; acc is carried as in Python
            acc = acc + tw.sum(x[b, s : min(s + 128, n)], axis=0)
        if n > 0:
            out[b] = acc


def test_a_layer():
    rng = np.random.default_rng(0)
    w = (rng.standard_normal((768, 3072)) / 30).astype(np.float16)
    for rows in (3, 20):
        x = rng.standard_normal((rows, 768)).astype(np.float16)
        powers = np.exp(x.astype(np.float64) @ w)
        testing.assert_close(layer(x, w), powers / powers.sum(1, keepdims=True), rtol=1e-4, atol=0)
    assert layer.compile_count == 1 and "TMATMUL" in layer.compile().source
    assert copy.deepcopy([layer]) == [layer]


def test_a_ragged_sum():
    out = np.full((3, 64), -1, np.float32)
    ragged_sum(np.ones((3, 300, 64), np.float32), np.int32([300, 0, 129]), out)
    assert (out.T == [300, -1, 129]).all()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_api()), encoding="utf-8")
