"""Text as a tree of parsed lines: a block is the line that opens it, with the lines inside."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from typing import Any, NoReturn, TypeAlias

import lark

from tilefwk.errors import Location, ParseError
from tilefwk.ir.text.syntax import VERSION

Syntax: TypeAlias = Any  # A lark Tree or Token.

MAX_TEXT_CHARACTERS = 1 << 30
MAX_CODE_CHARACTERS = 1 << 24  # These two do not count what is in quotes, which is where large constants are.
MAX_LINE_CHARACTERS = 1 << 17
MAX_LINES = 200_000
MAX_BLOCK_DEPTH = 64

_HEADER = re.compile(r"\s*tilefwk\s+(graph|tiles)\s+([0-9]{1,9})\s*(#.*)?")
_QUOTED = re.compile(r'"[^"\\]{64,}+"')
_BLANK = re.compile(r"\s*(#|$)")
_DESCRIPTIONS = {
    "$END": "the end of the line",
    "NAME": "a name",
    "STRING": "a quoted name",
    "TENSOR": "a %tensor",
    "INT": "a number",
    "FLOAT": "a number",
    "RELATION": "a comparison",
}


@dataclass
class Line:
    place: Location  # In the text.
    statement: Syntax
    options: list[Syntax]
    location: Syntax | None
    body: list[Line] | None  # None unless the line opens a block.
    otherwise: list[Line] | None = None
    closer: Line | None = field(default=None, repr=False)

    @property
    def word(self) -> str:
        """What kind of statement this is: its first word, or the grammar's name for it."""
        kind, parts = self.statement.data, self.statement.children
        if kind == "command":
            return " ".join(parts[:-1])
        return str(parts[0] if kind in ("declare", "section") else kind)

    def fail(self, message: str, at: Syntax | None = None) -> NoReturn:
        at = self.statement if at is None else at
        first = at if isinstance(at, lark.Token) else next(_tokens(at), None)
        fail(message, self.place, getattr(first, "column", 1))


def _tokens(tree: Syntax) -> Iterator[Syntax]:
    pending = [tree]
    while pending:
        if isinstance(item := pending.pop(), lark.Token):
            yield item
        else:
            pending.extend(reversed(item.children))


def fail(message: str, place: Location, column: int = 1) -> NoReturn:
    raise ParseError(f"column {column}: {message}", place) from None


def excerpt(text: object) -> str:
    return repr(text[:40] + "..." if len(text := str(text)) > 40 else text)


@cache
def _parser() -> lark.Lark:
    grammar = resources.files(__package__).joinpath("grammar.lark").read_text(encoding="utf-8")
    return lark.Lark(grammar, parser="lalr", start="line", maybe_placeholders=False)


def parse_lines(text: str, filename: str) -> tuple[str, list[Line]]:
    """Which IR the text holds, and its outermost lines."""
    rows = _rows(text, filename)
    place, first = rows[0] if rows else (Location(filename, 1), "")
    if (header := _HEADER.fullmatch(first)) is None:
        fail(f"IR text starts with 'tilefwk graph {VERSION}' or 'tilefwk tiles {VERSION}', not {excerpt(first)}", place)
    if not 1 <= int(header[2]) <= VERSION:
        remedy = "upgrade tilefwk" if int(header[2]) else "versions start at 1"
        fail(
            f"the text is version {header[2]}, and this tilefwk reads up to {VERSION}; {remedy}",
            place,
            header.start(2) + 1,
        )
    return header[1], _nest(_parse(row, place) for place, row in rows[1:])


def _rows(text: str, filename: str) -> list[tuple[Location, str]]:
    """The lines that say something. Every limit on size is checked here, before any is parsed."""
    start = Location(filename, 1)
    if len(text) > MAX_TEXT_CHARACTERS:
        fail(f"the text has {len(text)} characters, and the limit is {MAX_TEXT_CHARACTERS}; use an export", start)
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if (count := text.count("\n")) > MAX_LINES:
        fail(f"the text has {count} lines, and the limit is {MAX_LINES}; use loops", start)
    rows = [(Location(filename, n), row) for n, row in enumerate(text.split("\n"), 1) if not _BLANK.match(row)]
    total = 0
    for place, row in rows:
        total += (length := len(_QUOTED.sub("", row)))
        if length > MAX_LINE_CHARACTERS:
            fail(f"the line has {length} characters, and the limit is {MAX_LINE_CHARACTERS}; split it", place)
        if total > MAX_CODE_CHARACTERS:
            fail(f"the statements pass the limit of {MAX_CODE_CHARACTERS} characters here; use loops", place)
    return rows


def _parse(row: str, place: Location) -> Line:
    try:
        tree: Syntax = _parser().parse(row)
    except lark.UnexpectedCharacters as error:
        fail(f"unexpected {excerpt(row[error.column - 1 :])}", place, error.column)
    except lark.UnexpectedToken as error:
        at_end = error.token.type == "$END"
        found = _DESCRIPTIONS["$END"] if at_end else excerpt(row[error.column - 1 :])
        wanted = sorted({_describe(terminal) for terminal in error.accepts or error.expected})
        hint = f"expected {' or '.join(wanted)}, but found" if len(wanted) <= 6 else "did not expect"
        fail(f"{hint} {found}", place, len(row.rstrip()) + 1 if at_end else error.column)
    statement, *rest = tree.children
    extras = {part.data: part for part in rest}
    options = extras["options"].children if "options" in extras else []
    return Line(place, statement, options, extras.get("location"), [] if tree.data == "opener" else None)


def _describe(terminal: str) -> str:
    return _DESCRIPTIONS.get(terminal) or repr(_parser().get_terminal(terminal).pattern.value)


def _nest(lines: Iterator[Line]) -> list[Line]:
    outermost: list[Line] = []
    stack: list[tuple[Line, list[Line]]] = []  # Each open block, and where its next line goes.
    for line in lines:
        if line.statement.data not in ("close", "otherwise"):
            (stack[-1][1] if stack else outermost).append(line)
            if line.body is not None:
                stack.append((line, line.body))
            if len(stack) > MAX_BLOCK_DEPTH:
                line.fail(f"blocks are nested deeper than the limit of {MAX_BLOCK_DEPTH}")
            continue
        if not stack:
            line.fail("this '}' closes no block")
        if line.options:
            line.fail("options go on the line that opens the block", line.options[0])
        opener, _ = stack.pop()
        if line.statement.data == "close":
            opener.closer = line
        elif opener.statement.data == "branch" and opener.otherwise is None:
            opener.otherwise = []
            stack.append((opener, opener.otherwise))
        else:
            line.fail("this 'else' follows no 'if'")
    if stack:
        stack[-1][0].fail("this block is never closed; add its '}'")
    return outermost
