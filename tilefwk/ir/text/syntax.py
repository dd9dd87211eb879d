"""What the printer and the reader agree on.

Most of the text follows from the IR's dataclasses: a record is its leading fields in order, then `name=value` for the
others that differ from their defaults. A new field with a default therefore needs no change here, and old texts open.
"""

from __future__ import annotations

import enum
import json
import re

from tilefwk.ir import graph, tile
from tilefwk.ir.common import Require

VERSION = 1
# The file of a text that came from none. Its lines mean nothing in another text, so are not printed.
UNNAMED = "<text>"

# Each simple statement, and how many of its fields are written without their names.
COMMANDS: dict[str, tuple[type, int]] = {
    "choose": (graph.Choice, 2),
    "require": (Require, 3),
    "show": (graph.Show, 2),
    "temporary": (tile.Temporary, 1),
    "bypass": (tile.Bypass, 1),
    "slot": (tile.Slot, 2),
    "set_flag": (tile.SetFlag, 3),
    "wait_flag": (tile.WaitFlag, 3),
    "pipe_barrier": (tile.PipeBarrier, 1),
    "set_flag cross": (tile.SetCrossFlag, 3),
    "wait_flag cross": (tile.WaitCrossFlag, 1),
    "iteration": (tile.Iteration, 1),
    "launch": (tile.Launch, 1),
    "print": (tile.Print, 3),
}

_PLAIN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.]{,200}")
_PLAIN_TENSOR = re.compile(r"[A-Za-z0-9_.]{1,200}")
_RESERVED = {"and", "or", "not", "if", "else", "with", "carry", "cross", "none", "true", "false", "nan", "inf"}


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())


def spell(name: str) -> str:
    """A name may be any text. It is quoted unless it looks like an identifier."""
    return name if _PLAIN_NAME.fullmatch(name) and name not in _RESERVED else quote(name)


def spell_tensor(name: str) -> str:
    return "%" + (name if _PLAIN_TENSOR.fullmatch(name) else quote(name))


def spell_member(member: enum.Enum) -> str:
    """Hardware names such as MTE2 and NZ keep their capitals."""
    return member.name if member.name == member.value else member.name.lower().rstrip("_")
