"""Random ops, on our generator. They have torch's distributions, and not its numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

import tilefwk as tw
from tilefwk.frontend.ops.core import from_expr
from tilefwk.frontend.ops.creation.random import random_flags
from tilefwk.frontend.trace.recorder import current
from tilefwk.importers.aten.rule import Operands, is_constant, rules
from tilefwk.ir.graph import Graph
from tilefwk.nn.common import to, wide
from tilefwk.symbolic import Symbol

_SEEDS = 1 << 62  # So that adding the number of a draw cannot overflow.
_UNIFORM_BITS = 23
_DIGITS = {tw.float16: 11, tw.bfloat16: 8}


def fresh_seed() -> int:
    """For one call of a program. It comes from torch's generator, and so follows `torch.manual_seed`."""
    return int(torch.randint(_SEEDS, (), device="cpu"))


class Draws:
    """The random tensors of one program. Its last parameter is a seed, to which each adds its own number."""

    def __init__(self, name: str) -> None:
        self.seed = Symbol(name, 0, _SEEDS)
        self.count = 0

    def trimmed(self, graph: Graph) -> Graph:
        """Without that parameter, if nothing was drawn."""
        signature = graph.signature
        return graph if self.count else replace(graph, signature=replace(signature, params=signature.params[:-1]))

    def uniform(self, shape: Sequence[Any]) -> tw.Tensor:
        return tw.random_uniform(self._next_seed(), shape)

    def normal(self, shape: Sequence[Any]) -> tw.Tensor:
        return tw.random_normal(self._next_seed(), shape)

    def exponential(self, shape: Sequence[Any]) -> tw.Tensor:
        """Half a step keeps it above 0, and finite."""
        return -tw.log(self.uniform(shape) + 2.0 ** -(_UNIFORM_BITS + 1))

    def kept(self, shape: Sequence[Any], p: float) -> tw.Tensor:
        """What dropout keeps."""
        return random_flags(self._next_seed(), shape, 1 - p)

    def integers(self, shape: Sequence[Any]) -> tw.Tensor:
        """int64, with 63 random bits."""
        widths = _UNIFORM_BITS, _UNIFORM_BITS, 63 - 2 * _UNIFORM_BITS
        low, middle, high = (to(to(self.uniform(shape) * 2.0**width, tw.int32), tw.int64) for width in widths)
        result: tw.Tensor = (high << _UNIFORM_BITS | middle) << _UNIFORM_BITS | low
        return result

    def _next_seed(self) -> Any:
        trace = current()
        assert trace is not None
        if any(scope.span for scope in trace.scopes):
            raise tw.UnsupportedError("every trip of the loop would draw the same numbers; draw them before it")
        self.count += 1
        return from_expr(self.seed + self.count)


def _rand(shape: Sequence[Any], *, dtype: tw.DataType, draws: Draws) -> Any:
    """A 16-bit one is cut short, where rounding could give 1."""
    values = draws.uniform(shape)
    return tw.floor(values * 2.0 ** _DIGITS[dtype]) * 2.0 ** -_DIGITS[dtype] if dtype in _DIGITS else values


def _uniform(x: tw.Tensor, low: Any = 0.0, high: Any = 1.0, *, dtype: tw.DataType, draws: Draws) -> Any:
    """As in torch, what rounds to the upper bound becomes the lower one."""
    values = to(_rand(x.shape, dtype=dtype, draws=draws) * (high - low) + low, dtype)
    return tw.where(values == high, low, values)


def _normal(mean: Any = 0.0, std: Any = 1.0, size: Any = None, *, draws: Draws, **_: Any) -> Any:
    mean, std = (wide(x) if isinstance(x, tw.Tensor) else x for x in (mean, std))
    return draws.normal((mean + std).shape if size is None else size) * std + mean


def _cauchy(x: tw.Tensor, median: Any = 0.0, sigma: Any = 1.0, *, draws: Draws, **_: Any) -> Any:
    return tw.tan((draws.uniform(x.shape) - 0.5) * math.pi) * sigma + median


def _randint(*arguments: Any, draws: Draws, **_: Any) -> Any:
    *bounds, shape = arguments
    low, high = (0, *bounds)[-2:]
    return draws.integers(shape) % (high - low) + low


def _bernoulli(x: tw.Tensor, p: Any = None, *, draws: Draws, **_: Any) -> Any:
    return draws.uniform(x.shape) < (x if p is None else p)


def _multinomial(weights: tw.Tensor, count: Any, replacement: bool = False, *, draws: Draws, **_: Any) -> Any:
    """The classes race, each at the rate of its weight."""
    if not replacement:
        return tw.topk(wide(weights) / draws.exponential(weights.shape), count)[1]
    races = draws.exponential((*weights.shape[:-1], count, weights.shape[-1]))
    return tw.argmax(wide(weights)[..., None, :] / races, -1)


def gain_of(p: Any) -> Any:
    """What dropout multiplies by, to keep the mean."""
    return 0.0 if is_constant(p, 1) else 1 / (1 - p)


def _dropped(x: tw.Tensor, p: Any, train: bool | None, shape: Sequence[Any], draws: Draws) -> tuple[Any, tw.Tensor]:
    """And which elements are kept. It multiplies, as eager does, so an infinity that is dropped becomes NaN."""
    if train is False or is_constant(p, 0):
        return x, tw.ones(x.shape, tw.bool_)
    kept = draws.kept(shape, p)
    return wide(x) * tw.where(kept, gain_of(p), 0.0), kept


def _by_channel(x: tw.Tensor) -> tuple[Any, ...]:
    return (*x.shape[:2], *[1] * (x.ndim - 2))


def _like(make: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *numbers, **named: make(*numbers, x.shape, **named)


def _on_the_default_generator(function: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*arguments: Any, generator: Any = None, **named: Any) -> Any:
        if generator is not None:
            raise tw.UnsupportedError("it has a generator of its own; drop that, and call torch.manual_seed")
        return function(*arguments, **named)

    return checked


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "rand": _rand,
    "rand_like": _like(_rand),
    "uniform": _uniform,
    "randn": lambda shape, *, draws, dtype: draws.normal(shape),
    "randn_like": lambda x, *, draws, dtype: draws.normal(x.shape),
    "normal": _normal,
    "normal_functional": lambda x, mean=0.0, std=1.0, **named: _normal(mean, std, x.shape, **named),
    "exponential": lambda x, rate=1.0, *, draws, dtype: draws.exponential(x.shape) / rate,
    "log_normal": lambda x, mean=1.0, std=2.0, **named: tw.exp(_normal(mean, std, x.shape, **named)),
    "geometric": lambda x, p, *, draws, dtype: tw.ceil(draws.exponential(x.shape) / -math.log1p(-p)),
    "cauchy": _cauchy,
    "randint": _randint,
    "randint_like": _like(_randint),
    "randperm": lambda count, *, draws, dtype: tw.argsort(draws.integers([count])),
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
    "native_dropout": lambda x, p, train, *, draws, dtype: _dropped(x, p, train, x.shape, draws),
    "dropout": lambda x, p, train, *, draws, dtype: _dropped(x, p, train, x.shape, draws)[0],
    "feature_dropout": lambda x, p, train, *, draws, dtype: _dropped(x, p, train, _by_channel(x), draws)[0],
}
RULES = rules(Operands.WITH_DRAWS, {name: _on_the_default_generator(how) for name, how in _FUNCTIONS.items()})
