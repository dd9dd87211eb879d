"""Breaking long lines of C and C++."""

from __future__ import annotations

import re

_WIDTH = 120
_DEEPEST_INDENT = 40
_CONTINUATION = " " * 8
_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|//.*|.')


def wrapped(text: str, indent: str) -> list[str]:
    """Lines end at the space that is outside the most brackets. A comment that runs to the end of one is cut short."""
    indent = indent[:_DEEPEST_INDENT]
    if text.startswith("//") and len(indent + text) > _WIDTH:
        return [f"{(indent + text)[: _WIDTH - 4]} ..."]
    lines, lead = [], indent
    while len(lead + text) > _WIDTH and (at := _best_break(text, _WIDTH - len(lead))):
        lines.append(lead + text[:at])
        text, lead = text[at + 1 :], indent + _CONTINUATION
    return [*lines, lead + text]


def _best_break(text: str, room: int) -> int | None:
    """The space to break at: in the later half of the room, then in the fewest brackets, after a comma, and late."""
    ranks: dict[int, tuple[bool, int, bool, int]] = {}
    depth = 0
    for token in _TOKEN.finditer(text):
        at = token.start()
        if at > room and ranks:
            break
        depth += (token[0] in ("(", "{")) - (token[0] in (")", "}"))
        if token[0] == " " and text[at - 1] != "\\":
            ranks[at] = at > room // 2, -depth, text[at - 1] in ",;", at
    return max(ranks, key=ranks.__getitem__, default=None)
