"""Whether two tile texts are one program. Source lines and the names that the compiler makes up do not count."""

import re
from dataclasses import replace
from difflib import unified_diff

from tilefwk.ir.text import parse_text
from tilefwk.ir.tile import RESERVED_NAMES, Kernel, Launch, Print, Read, Slot, Temporary, Tile, Window
from tilefwk.ir.traversal import find, renamed, rewrite, substitute_all
from tilefwk.symbolic import Formula, Symbol, symbols_in

_SOURCE_LINES = re.compile(r"^file .*\n|  @ .+:\d+$", re.MULTILINE)
_NAMES = {
    Kernel: ("name", "buffers"),
    Launch: ("kernel", "buffers"),
    Temporary: ("name",),
    Slot: ("name",),
    Tile: ("slot",),
    Window: ("buffer",),
    Read: ("buffer",),
    Print: ("buffer",),
}


def difference(before, after):
    """The lines of a diff, or none for the same program."""
    before, after = (_SOURCE_LINES.sub("", text) for text in (before, after))
    if before != after and before.startswith("tilefwk") and after.startswith("tilefwk"):
        before, after = map(_anonymous, (before, after))
    return list(unified_diff(before.splitlines(), after.splitlines(), "before", "after", n=1, lineterm=""))


def _anonymous(text):
    program = parse_text(text)
    kept = {*RESERVED_NAMES, *(each.name for each in (*program.signature.buffers, *program.signature.scalars))}
    program = replace(program, kernels=tuple(_number_symbols(kernel, kept) for kernel in program.kernels))
    program = replace(program, host=_number_symbols(program.host, kept))
    numbers = {name: name for name in kept}

    def number(name):
        return tuple(map(number, name)) if isinstance(name, tuple) else numbers.setdefault(name, f"n{len(numbers)}")

    def rename(node):
        if isinstance(node, Kernel):
            parts = {part: rewrite(getattr(node, part), tuple(_NAMES), rename) for part in ("slots", "cube", "vector")}
            node = replace(node, **parts)
        return replace(node, **{field: number(getattr(node, field)) for field in _NAMES[type(node)]})

    return str(rewrite(program, tuple(_NAMES), rename))


def _number_symbols(tree, kept):
    """A symbol first stands alone where it is defined, so that order does not depend on any name."""
    formulas = list(find(tree, Formula))
    order = dict.fromkeys(each.name for each in formulas if isinstance(each, Symbol) and each.name not in kept)
    names = {name: f"s{position}" for position, name in enumerate(order)}
    return substitute_all(
        tree, {each: renamed(each, names[each.name]) for each in symbols_in(*formulas) if each.name in names}
    )
