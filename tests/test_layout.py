"""The shape of the source tree. The layers are held by import-linter."""

import ast
import functools
import re
from collections import defaultdict
from pathlib import Path

import tilefwk

PACKAGE = Path(tilefwk.__file__).parent
MOST_FILES = 15


@functools.cache
def parsed(path):
    return list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


def nodes(kind):
    for path in sorted(PACKAGE.rglob("*.py")):
        name = path.relative_to(PACKAGE).as_posix()
        yield from ((name, node) for node in parsed(path) if isinstance(node, kind))


def test_no_folder_is_a_pile():
    sizes = {folder.name: len(list(folder.glob("*.py"))) for folder in PACKAGE.glob("**/")}
    assert {name: size for name, size in sizes.items() if size > MOST_FILES} == {}


def test_a_class_name_means_one_thing():
    places = defaultdict(list)
    for path, node in nodes(ast.ClassDef):
        places[node.name.lstrip("_")].append(path)
    # One is what `jit` returns, and the other's name is part of the stored text.
    repeated = {"Kernel": ["ir/tile/nodes.py", "runtime/jit.py"]}
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == repeated


def test_only_the_users_modules_are_imported_by_a_string():
    importers = ("import_module", "__import__")
    found = {path for path, call in nodes(ast.Call) if ast.unparse(call.func).endswith(importers)}
    assert found == {"importers/command.py"}


def test_one_file_uses_what_is_private_to_torch():
    private = re.compile(
        r"torch(?!\.ops\.)(\.\w+)*\.(_(?!_)|experimental\.)"  # Modules, and their members.
        r"|.*\.(_schema|_guards_code|_boxed_call|node\.(expr|hint|shape_env))$"  # Attributes of torch's objects.
    )
    names = [(path, ast.unparse(node)) for path, node in nodes(ast.Attribute) if path.startswith("importers/")]
    names += [(path, alias.name) for path, node in nodes(ast.Import) for alias in node.names]
    names += [(path, f"{node.module}.{alias.name}") for path, node in nodes(ast.ImportFrom) for alias in node.names]
    assert {(path, name) for path, name in names if private.match(name) and path != "importers/private.py"} == set()
