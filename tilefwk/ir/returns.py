"""`Signature.returns`: how a program's results nest in what a Python caller gets back. It is JSON, and is stored.

    return y, {"count": n}, 2.5         {"tuple": [0, {"dict": [["count", {"scalar": 1}]]}, {"value": 2.5}]}

An int is the position of a result, and null is None. A "scalar" is a result of rank 0 that is returned as a number. A
"list" is like a "tuple".
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any


def plain_returns(results: int) -> str:
    """How results nest unless the text says otherwise: one alone, several as a tuple."""
    if results > 1:
        return json.dumps({"tuple": list(range(results))})
    return json.dumps(0 if results else None)


def is_nesting(nesting: Any, results: int) -> bool:
    """Whether `nesting` is well formed, for so many results."""
    match list(nesting.items()) if isinstance(nesting, dict) else [("result", nesting)]:
        case [("result", None)] | [("value", _)]:
            return True
        case [("result" | "scalar", int(position))]:
            return 0 <= position < results
        case [("tuple" | "list", list(entries))]:
            return all(is_nesting(entry, results) for entry in entries)
        case [("dict", list(pairs))]:
            keyed = all(isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str | int) for pair in pairs)
            return keyed and all(is_nesting(entry, results) for _, entry in pairs)
    return False


def nest(nesting: Any, results: Sequence[Any], make: Callable[[Any], Any]) -> Any:
    """What the caller gets back, with `make` of each result that is a tensor."""
    if not isinstance(nesting, dict):
        return None if nesting is None else make(results[nesting])
    ((kind, content),) = nesting.items()
    if kind == "dict":
        return {key: nest(entry, results, make) for key, entry in content}
    if kind in ("tuple", "list"):
        entries = [nest(entry, results, make) for entry in content]
        return tuple(entries) if kind == "tuple" else entries
    return results[content].item() if kind == "scalar" else content
