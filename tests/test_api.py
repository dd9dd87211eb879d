"""The public names and signatures. Once a line is in api.txt, code that relies on it must keep working.

After adding to the API, record it with `python tests/test_api.py`.
"""

import enum
import inspect
from pathlib import Path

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


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_api()), encoding="utf-8")
