"""Users' names and words as C and C++ text. Whatever they hold, they stay names, comments and strings."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath

from tilefwk.codegen.wrapping import wrapped
from tilefwk.errors import Location
from tilefwk.names import Names
from tilefwk.symbolic import INTRINSICS

_RESERVED = frozenset(
    """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield compl
    concept const const_cast consteval constexpr constinit continue decltype default delete do double dynamic_cast else
    enum explicit export extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return short signed
    sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef typeid
    typename typeof typeof_unqual union unsigned using virtual void volatile while xor xor_eq
    aicore complex errno h_errno half host i386 imaginary linux math_errhandling noreturn stderr stdin stdout unix I
    block_idx block_num floor_div floor_mod max64 min64 pipe_barrier pto set_ffts_base_addr set_flag std tw wait_flag
    wait_flag_dev args control error failed ffts first_block groups guards run status stream workspace workspace_size
    """.split()  # noqa: SIM905
).union(INTRINSICS)
# Lower-case words and single capitals are safe from the system's and the vendor's macros, bar these families.
_PLAIN = re.compile(r"(?!(tw|sa|si|st|sigev|sched)_)(?!.*_t$)[a-z]\w*|[A-Z]", re.ASCII)


class Identifiers(Names):
    """Distinct identifiers, as close to the wishes as is safe."""

    def __init__(self, *taken: str) -> None:
        super().__init__(taken, lambda stem, count: f"{stem.rstrip('_')}_{count + 1}")

    def fresh(self, stem: str) -> str:
        return super().fresh(identifier(stem))


def identifier(wish: str) -> str:
    word = re.sub(r"[^A-Za-z0-9]+", "_", wish).strip("_")[:96]
    if not word[:1].isalpha():
        word = f"v{word}"
    return word if _PLAIN.fullmatch(word) and word not in _RESERVED else f"{word.rstrip('_')}_"


def comment(text: str) -> str:
    """`text` on one line that can neither end a comment nor carry it on to the next line."""
    shown = "".join("?" if unicodedata.category(char)[0] == "C" else char for char in " ".join(text.split()))
    return re.sub(r"\*(?=/)|/(?=\*)|\?(?=\?)", r"\g<0> ", shown).rstrip("\\ ")


def string(text: str) -> str:
    """A string literal, in ASCII. A long one is several side by side, so that its line can be broken between them."""
    escaped = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
        for byte in text.replace("\0", " ").encode(errors="replace")
    )
    # Up to 80 characters, ending after a space if there is one, and never inside an escape.
    pieces = re.findall(r"(?:\\...|[^\\]){1,80}(?: |$)|(?:\\...|[^\\]){80}", "".join(escaped))
    return " ".join(f'"{piece}"' for piece in pieces or [""])


def place(location: Location) -> str:
    """Only the file's base name, so that the source does not depend on where the author keeps it."""
    return f"{PurePath(location.file).name}:{location.line}"


class Writer:
    """Indented lines."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._indent = ""

    def line(self, text: str = "") -> None:
        self._lines += [text] if text[:1] in ("", "#") else wrapped(text, self._indent)

    @contextmanager
    def indented(self) -> Iterator[None]:
        outer = self._indent
        self._indent += "    "
        yield
        self._indent = outer

    @contextmanager
    def block(self, head: str, tail: str = "}") -> Iterator[None]:
        self.line(f"{head} {{")
        with self.indented():
            yield
        self.line(tail)

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"
