"""The shape of the source tree. The layers are held by import-linter."""

import ast
from collections import defaultdict
from pathlib import Path

import tilefwk

PACKAGE = Path(tilefwk.__file__).parent
MOST_FILES = 15


def nodes(kind):
    for path in sorted(PACKAGE.rglob("*.py")):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        yield from ((path.relative_to(PACKAGE).as_posix(), node) for node in ast.walk(tree) if isinstance(node, kind))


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
