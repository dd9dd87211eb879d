"""Names for what the compiler makes up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable


class Names:
    """Gives out each name once. `numbered` spells the second, third and later wishes for a stem, counting from 1."""

    def __init__(self, taken: Iterable[str] = (), numbered: Callable[[str, int], str] = "{}{}".format) -> None:
        self._taken = set(taken)
        self._numbered = numbered
        self._tries: Counter[str] = Counter()

    def reserve(self, name: str) -> None:
        self._taken.add(name)

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._tries[stem] += 1
            name = self._numbered(stem, self._tries[stem])
        self._taken.add(name)
        return name
