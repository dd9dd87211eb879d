"""A candidate is one way to do some work. This is how they are compared where sizes are not known yet."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilefwk.ir import schedule as s
from tilefwk.passes.plan.amounts import Amount
from tilefwk.passes.plan.cores import on_useful_cores
from tilefwk.passes.split.rewrite import Additions
from tilefwk.symbolic import Expr, Formula, Symbol, bounds, evaluate, symbols_in

_LEVELS = 3
_USUAL_PROBES = _LEVELS**3
_LOPSIDED_PROBES = 4
_PROBES = _USUAL_PROBES + _LOPSIDED_PROBES
_LOPSIDED = 2, 1 << 23
_HUGE = 1 << 62
TIE = 0.01
USUAL_VARIANTS = 3
_LEAST_GAIN = 0.08  # At some size, for one more variant to be worth its kernels.
_LEAST_LOPSIDED_GAIN = 0.6


class Candidate(NamedTuple):
    steps: s.Steps
    applies: Expr = 1  # At which sizes it is right.
    costs_like: s.Steps = ()  # Steps that take about as long, if its own have trips too uneven to estimate.

    @property
    def costed(self) -> s.Steps:
        return self.costs_like or self.steps


Builder: TypeAlias = Callable[[Additions], Candidate]
Candidates: TypeAlias = dict[str, Builder]  # By names that say what they do.
Costs: TypeAlias = NDArray[np.float64]  # At each probe.


def built(build: Builder, additions: Additions) -> Candidate:
    """With each vector stage that has a launch of its own on as many cores as it is worth."""
    found = build(additions)
    sized = (
        on_useful_cores(each, additions.target, additions.let) if isinstance(each, s.VectorStage) else each
        for each in found.steps
    )
    return found._replace(steps=tuple(sized))


class Probes:
    """Sizes at which to compare candidates: small, middling and large, in every combination for three symbols.

    Four *lopsided* probes follow, where one symbol is huge and the others tiny. They count in no average, and only
    keep a variant without which such a call would be several times slower.
    """

    def __init__(self, definitions: Mapping[Symbol, Expr]) -> None:
        self.definitions, self.free = definitions, 0
        self._values: dict[Expr, list[int]] = {}

    def sweep(self, symbol: Symbol) -> Symbol:
        """Have it go through its whole range instead, in equal ratios."""
        self._values[symbol] = np.resize(np.geomspace(*bounds(symbol), _USUAL_PROBES), _PROBES).astype(int).tolist()
        return symbol

    def read(self, stem: str, amount: Amount) -> Amount:
        return np.array(self._of(amount), float) if isinstance(amount, Formula) else amount

    def _of(self, expr: Expr) -> list[int]:
        if expr not in self._values:
            self._values[expr] = self._worked_out(expr)
        return self._values[expr]

    def _worked_out(self, expr: Expr) -> list[int]:
        if isinstance(expr, Symbol):
            return self._of(self.definitions[expr]) if expr in self.definitions else self._spread(expr)
        columns = {symbol.name: self._of(symbol) for symbol in sorted(symbols_in(expr), key=str)}
        return [_value(expr, {name: values[at] for name, values in columns.items()}) for at in range(_PROBES)]

    def _spread(self, symbol: Symbol) -> list[int]:
        """Every power of two up to 262144, and at a third of the probes one more, so that rows are not aligned.

        Fewer would step over sizes at which one shape of tile saves a whole wave. A symbol's step within its level
        comes from both other digits, so the least of one can meet the longest level.
        """
        digits = np.unravel_index(range(_USUAL_PROBES), (_LEVELS,) * 3)
        level, *others = np.roll(digits, -self.free, axis=0)
        step, is_doubled = sum(others) % _LEVELS, (others[0] - others[1]) % _LEVELS == 1
        sizes = 2 ** (1 + 6 * level + 2 * step + is_doubled) + (digits[1] == digits[2])
        sizes = np.append(
            sizes, [_LOPSIDED[place == self.free % _LOPSIDED_PROBES] for place in range(_LOPSIDED_PROBES)]
        )
        self.free += 1
        return [int(size) for size in np.clip(-(-sizes // symbol.multiple_of) * symbol.multiple_of, *bounds(symbol))]


def _value(expr: Expr, values: Mapping[str, int]) -> int:
    """A probe knows nothing of the program's guards, so the author's arithmetic may have no answer there."""
    try:
        return max(-_HUGE, min(_HUGE, evaluate(expr, values)))
    except (ArithmeticError, ValueError):
        return 1


def at_every_probe(amount: Amount) -> Costs:
    return np.full(_PROBES, amount, float)


def average(values: NDArray[Any]) -> float:
    """Over the probes that are not lopsided."""
    return float(values[:_USUAL_PROBES].mean())


def variants_to_keep(costs: Mapping[str, Costs], general: Sequence[str], lead: float, most: int) -> list[str]:
    """The best on average of the `general` ones, which apply at any size, and then those that gain most on it.

    Of those that tie, the earlier one is taken, which is the simpler. The very first has to be beaten by `lead` more.
    Up to `most` stay, but past the usual number only those without which some call would be several times slower.
    """

    def score(*names: str) -> float:
        return average(np.log(cheapest(costs, names)))

    scores = {name: score(name) - lead * (name == general[0]) for name in general}
    kept = [next(name for name in general if scores[name] <= min(scores.values()) + TIE)]
    while len(kept) < most:
        is_usual = (np.arange(_PROBES) < _USUAL_PROBES) & (len(kept) < USUAL_VARIANTS)
        to_beat = cheapest(costs, kept) * (1 - np.where(is_usual, _LEAST_GAIN, _LEAST_LOPSIDED_GAIN))
        if not (gaining := [name for name, each in costs.items() if (each < to_beat).any()]):
            break
        kept.append(min(gaining, key=lambda name: score(*kept, name)))
    return kept


def cheapest(costs: Mapping[str, Costs], names: Sequence[str]) -> Costs:
    return reduce(np.minimum, (costs[name] for name in names))
