"""The list of rules in docs/reference/aten.md. Run this file to write it again."""

import inspect
from pathlib import Path

from tilefwk.importers import aten

PAGE = Path(__file__).parents[2] / "docs/reference/aten.md"
HEADER = "| File | ATen ops |\n|---|---|\n"


def tables(package):
    """The rules of each module that has no modules of its own."""
    for _, module in inspect.getmembers(package, inspect.ismodule):
        if hasattr(module, "__path__") and module.__name__.startswith(aten.__name__):
            yield from tables(module)
        elif hasattr(module, "RULES"):
            yield module.__name__.rpartition(".")[2], module.RULES


def listing():
    rows = []
    for file, rules in sorted(tables(aten)):
        names = sorted({key.split(".")[1] for key in rules if key.startswith("aten.")})
        rows.append(f"| {file} | {', '.join(f'`{name}`' for name in names)} |\n")
    return HEADER + "".join(rows)


def test_the_page_lists_every_rule():
    assert PAGE.read_text().endswith(listing()), "run python -m tests.importers.test_rule_list"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(HEADER)[0] + listing())
