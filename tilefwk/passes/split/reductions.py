"""Share a long reduction among cores that would otherwise idle.

    vector [4, N] inner [1]: y = x / sum(x)     =>     for p in range(48): partial[p] = sum(x[:, part p])
                                                       total = sum(partial)
                                                       y = x / total

Each round of reductions takes two launches. The parts are always added in one order, so the result is deterministic.

`sum(exp(x - max(x)))` needs no round of its own. A part shifts by its own maximum, and its sum is rescaled by
`exp(own maximum - maximum)` as the parts are added. Nor does an argmax. A part finds the first of its own maxima, and
that counts only if those are the maxima of the whole. Nor does a variance. A part sums the squares about its own mean,
and with `apart = own mean - mean`, `(count * apart + 2 * residual) * apart` is added to that. The *residual* is the
part's `sum(x - own mean)`, which is what rounding its mean lost. In each case a part goes over its elements twice, so
parts that are short enough to stay on chip halve the loads, however many rows there are.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from tilefwk.dtypes import DataType, bool_, float32
from tilefwk.ir import schedule as s
from tilefwk.ir.common import Dims, with_axis
from tilefwk.ir.graph.ops import Map, Reduction, Where
from tilefwk.ir.traversal import substitute_all
from tilefwk.passes.plan.cores import useful_cores
from tilefwk.passes.split.rewrite import Additions, StepBuilder
from tilefwk.symbolic import Expr, Symbol, all_of, bounds, ceil_div, less, less_equal, maximum, minimum, product

_LOWEST = s.Literal(float(np.finfo(np.float32).min), float32)
_COUNT = Symbol("count of a part", 1)  # Stands for that until the parts are cut.
_LONG_ENOUGH = 1 << 17  # Elements of a row, for its last folds not to count.
_MOST_UNEVEN = 0.06
_EXTREMES = (Reduction.MAX, Reduction.MIN)
_Links = dict[int, int]  # From each reduction to the one whose round it shares.


def outer_extents(stage: s.VectorStage) -> Dims:
    return tuple(1 if axis in stage.inner else extent for axis, extent in enumerate(stage.extents))


def takes_one_round(stage: s.VectorStage, additions: Additions) -> bool:
    """Whether a part can do its share of every reduction with no word from the others."""
    split = _InParts(stage, 1, additions)
    return sum(map(len, split.next_round())) == len(split.reductions)


def with_partials(stage: s.VectorStage, count: Expr, additions: Additions) -> tuple[s.VectorStage, s.Steps]:
    """A stage of one round as what each of `count` parts does for itself, and what combines them.

    The first stores where the first part's results go. Those of each later part follow them. Once cut, it is `counted`.
    """
    split = _InParts(stage, count, additions)
    own, combining = split.halves(*split.next_round())
    return own.pruned(), split.finished([combining.squeezed()])


def counted(part: s.VectorStage) -> s.VectorStage:
    """A variance needs to know how many elements its part has."""
    return substitute_all(part, {_COUNT: product(part.extents[axis] for axis in part.inner)})


def _reduced(stage: s.VectorStage, access: s.Access) -> s.Access:
    return replace(access, strides=tuple(0 if axis in stage.inner else n for axis, n in enumerate(access.strides)))


class ReductionSplit:
    """Along `axis`, in parts of whole `unit`s. There is room for `most_partials` of each reduction.

    Each core that is worth starting takes one part. With a `longest`, all cores take as many as keep them that short.
    """

    def __init__(
        self, stage: s.VectorStage, axis: int, unit: int, longest: int | None, most_partials: int, additions: Additions
    ) -> None:
        self.stage, self.axis, self.unit, self.longest, self.additions = stage, axis, unit, longest, additions
        self.outer, self.most_partials, cores = outer_extents(stage), most_partials, additions.target.vector_cores
        self.most_parts = cores * (maximum(1, ceil_div(stage.extents[axis], cores * longest)) if longest else 1)
        self.reductions = {k: term for k, term in enumerate(stage.terms) if isinstance(term, s.ReduceTerm)}
        self.results: dict[int, s.Access] = {}  # Where each finished reduction is, by its term.

    @property
    def applies(self) -> Expr:
        results, reduced = product(self.outer), (less(0, self.stage.extents[axis]) for axis in sorted(self.stage.inner))
        return all_of(less(0, results), less_equal(results * self.most_parts, self.most_partials), *reduced)

    def steps(self) -> s.Steps:
        steps = list[s.Step]()
        while len(self.results) < len(self.reductions):
            steps += self._round(*self.next_round())
        return self.finished(steps)

    def next_round(self) -> tuple[list[int], _Links, _Links, _Links]:
        """The reductions that wait for no other, and the three kinds that may share their round."""
        waiting = [position for position in self.reductions if position not in self.results]
        ready = [position for position in waiting if self._needs_none_of(position, waiting)]
        shifted = {position: shift for position in waiting if (shift := self._shift_of(position)) in ready}
        searches = {position: best for position in waiting if (best := self._sought_by(position, waiting)) in ready}
        centred = {position: total for position in waiting if (total := self._centre_of(position)) in ready}
        return ready, shifted, searches, centred

    def finished(self, steps: list[s.Step]) -> s.Steps:
        """The steps of all the rounds, and then the stage's own stores."""
        stage = self.stage
        # A store along the inner axes can overwrite nothing that the others need.
        for is_outer in (False, True):
            if stores := [store for store in stage.stores if bool(store.access.constant_axes) == is_outer]:
                steps.append(self._storing(stores, self.outer if is_outer else stage.extents).squeezed())
        return self.additions.fused(tuple(steps), (access.buffer for access in self.results.values()))

    def in_two_launches(self, cores: Expr) -> s.Steps:
        """For a stage of one round that stores only along its rows. Each part combines the partials for itself."""
        loop, combining = self._round(*self.next_round(), cores)
        (size, parts), body = self._shares(cores), StepBuilder(self.additions, self.stage.location)
        index, last = body.index("part", parts), self._storing(self.stage.stores, self.stage.extents)
        steps = combining, self._part(last, body, index, parts, size)
        return loop, body.loop(index, parts, steps, [access.buffer for access in self.results.values()])

    def _storing(self, stores: Sequence[s.Store], extents: Dims) -> s.VectorStage:
        terms, moved = self._terms(store.term for store in stores)
        kept = tuple(replace(store, term=moved[store.term]) for store in stores)
        return s.VectorStage(extents, frozenset(), tuple(terms.items), kept, location=self.stage.location)

    def _needs_none_of(self, position: int, waiting: list[int]) -> bool:
        return set(waiting).isdisjoint(self.stage.needed_by(self.reductions[position].args, self.results.__contains__))

    def _shift_of(self, position: int) -> int | None:
        """If the term is `sum(exp(x - max(x)))` in float32, where that maximum is."""
        terms, total = self.stage.terms, self.reductions[position]
        power = terms[total.args[0]]
        if (total.kind, total.dtype) != (Reduction.SUM, float32) or _function(power) != "exp":
            return None
        match terms[s.args_of(power)[0]]:
            case s.Compute(Map("subtract"), (x, shift)) if terms[shift] == s.ReduceTerm(Reduction.MAX, (x,), float32):
                return shift
        return None

    def _centre_of(self, position: int) -> int | None:
        """If the term is `sum((x - sum(x) / count) ** 2)` in float32, where `sum(x)` is."""
        terms, total = self.stage.terms, self.reductions[position]
        match terms[total.args[0]]:
            case s.Compute(Map("multiply"), (a, b)) if a == b and _function(terms[a]) == "subtract":
                x, mean = s.args_of(terms[a])
            case _:
                return None
        match terms[mean]:
            case s.Compute(Map("divide" | "multiply"), (whole, count)) if isinstance(terms[count], s.Literal):
                is_sum = terms[whole] == replace(total, args=(x,)) == s.ReduceTerm(Reduction.SUM, (x,), float32)
                return whole if is_sum else None
        return None

    def _has_many_bits(self, position: int) -> bool:
        """Whether a residual is worth its sum. Inputs of 16 bits are rounded far more coarsely than their mean is."""
        terms = (self.stage.terms[each] for each in self.stage.needed_by([position], self.results.__contains__))
        return any(isinstance(term, s.Load) and term.dtype.itemsize > 2 for term in terms)

    def _sought_by(self, position: int, waiting: list[int]) -> int | None:
        """If the term reduces some values only where `x == max(x)`, or `min(x)`, or `x != x`: where that extreme is."""
        terms, search = self.stage.terms, self.reductions[position]
        match terms[search.args[0]]:
            case s.Compute(Where(), (condition, found, nothing)):
                is_neutral = terms[nothing] == s.Literal(search.kind.identity(search.dtype), search.dtype)
            case _:
                return None
        first, *others = s.args_of(terms[condition]) if _function(terms[condition]) == "or" else [condition]
        if not is_neutral or search.summed_as is not search.dtype or _function(terms[first]) != "equal":
            return None
        x, best = s.args_of(terms[first])
        is_extreme = any(terms[best] == s.ReduceTerm(kind, (x,), terms[x].dtype) for kind in _EXTREMES)
        or_nan = all(terms[other] == s.Compute(Map("not_equal"), (x, x), bool_) for other in others)
        is_free = found != x and set(waiting).isdisjoint(self.stage.needed_by([found], self.results.__contains__))
        return best if is_extreme and or_nan and is_free else None

    def _copy(self, root: int, terms: s.Terms, given: dict[int, int]) -> int:
        """Compute a term among `terms`, where those that are `given` stand for its own."""
        moved = dict(given)
        for position in self.stage.needed_by([root], given.__contains__):
            moved[position] = terms.copy(self.stage.terms[position], moved)
        return moved[root]

    def _terms(self, roots: Iterable[int]) -> tuple[s.Terms, dict[int, int]]:
        """What computes `roots`, given the reductions so far."""
        terms, roots = s.Terms(), list(roots)
        needed = self.stage.needed_by(roots, self.results.__contains__)
        read = {*roots, *(arg for position in needed for arg in s.args_of(self.stage.terms[position]))}
        moved = {position: terms.add(s.Load(access)) for position, access in self.results.items() if position in read}
        for position in needed:
            moved[position] = terms.copy(self.stage.terms[position], moved)
        return terms, moved

    def _temporary(self, stem: str, dtype: DataType, copies: Expr) -> s.Access:
        size = self.additions.at_most(product(self.outer) * copies, self.most_partials)
        return _reduced(self.stage, self.additions.temporary(stem, dtype, self.outer, size))

    def _by_part(self, partial: s.Access) -> s.Load:
        return s.Load(replace(partial, strides=with_axis(partial.strides, self.axis, product(self.outer))))

    def halves(
        self, ready: list[int], shifted: _Links, searches: _Links, centred: _Links
    ) -> tuple[s.VectorStage, s.VectorStage]:
        """Of a round: the stage that is to be cut into parts, and the one that combines as many as there may be."""
        stage = self.stage
        found = {position: s.args_of(stage.terms[self.reductions[position].args[0]])[1] for position in searches}
        within, moved = self._terms([*(self.reductions[position].args[0] for position in ready), *found.values()])
        across, own, loaded, whole = s.Terms(), dict[int, int](), dict[int, int](), dict[int, int]()
        partials, totals = list[s.Store](), list[s.Store]()

        def passed_on(stem: str, value: int, term: s.ReduceTerm) -> int:
            partials.append(s.Store(home := self._temporary(stem, float32, self.most_parts), value, term.location))
            return across.add(self._by_part(home))

        for position in (*ready, *shifted, *searches, *centred):
            term = self.reductions[position]
            wide, shift = term.summed_as, shifted.get(position)
            partial = self._temporary("partial", wide, self.most_parts)
            loaded[position] = addend = across.add(self._by_part(partial))
            if (best := searches.get(position)) is not None:
                source = self._copy(term.args[0], within, moved | {best: own[best]})
                by_part = {self.reductions[best].args[0]: loaded[best], best: whole[best], found[position]: addend}
                addend = self._copy(term.args[0], across, by_part)
            elif (total := centred.get(position)) is not None:
                distance = s.args_of(stage.terms[term.args[0]])[0]
                x, mean = s.args_of(stage.terms[distance])
                own_count = within.add(s.Literal(_COUNT, float32))
                weight = passed_on("count", own_count, term)
                near = self._copy(distance, within, moved | {mean: _map(within, "divide", own[total], own_count)})
                some = _map(across, "maximum", weight, across.add(s.Literal(1.0, float32)))  # A band may be empty.
                by_part = {x: _map(across, "divide", loaded[total], some), total: whole[total]}
                apart = self._copy(distance, across, by_part)
                source, factor = _map(within, "multiply", near, near), _map(across, "multiply", weight, apart)
                if has_residual := self._has_many_bits(x):
                    residual = passed_on("residual", within.add(replace(term, args=(near,))), term)
                    factor = _map(across, "add", factor, _map(across, "add", residual, residual))
                addend = _map(across, "add", addend, _or_infinity(across, _map(across, "multiply", factor, apart)))
                if has_residual:  # Of equal elements those cancel, and a rounding below 0 would have no square root.
                    addend = _map(across, "maximum", addend, across.add(s.Literal(0.0, float32)))
            elif shift is None:
                source = within.cast(moved[term.args[0]], wide)
            else:  # A part that is all -inf must add 0, and not NaN.
                finite = _map(within, "maximum", own[shift], within.add(_LOWEST))
                source = _map(within, "exp", _map(within, "subtract", moved[self.reductions[shift].args[0]], finite))
                scale = _map(across, "exp", _map(across, "subtract", loaded[shift], whole[shift]))
                addend = _map(across, "multiply", addend, scale)
            own[position] = within.add(replace(term, args=(source,), dtype=wide))
            whole[position] = across.add(replace(term, args=(addend,), dtype=wide))
            self.results[position] = self._temporary("total", term.dtype, 1)
            partials.append(s.Store(partial, own[position], term.location))
            totals.append(s.Store(self.results[position], across.cast(whole[position], term.dtype), term.location))

        extents = with_axis(self.outer, self.axis, self.most_parts)
        combining = replace(stage, extents=extents, terms=tuple(across.items), stores=tuple(totals))
        return replace(stage, terms=tuple(within.items), stores=tuple(partials)), combining

    def _round(
        self, ready: list[int], shifted: _Links, searches: _Links, centred: _Links, cores: Expr | None = None
    ) -> s.Steps:
        """A loop in which each part reduces its own elements, and a stage that combines the parts."""
        stage, axis, pitch, additions = self.stage, self.axis, product(self.outer), self.additions
        part, combining = self.halves(ready, shifted, searches, centred)
        target = additions.target
        count = self.most_parts if self.longest else cores
        if count is None:
            count = useful_cores([part], target, additions.let, target.vector_cores)
        rows, groups = (0, 1) if self.longest or shifted or searches or centred else self._groups(count)
        size, parts = self._shares(count // groups)
        body = StepBuilder(additions, stage.location)
        item = body.index("part", parts * groups)
        index = body.let("number", item // groups, 0, bounds(parts)[1] - 1) if groups > 1 else item
        stores = tuple(replace(store, access=replace(store.access, offset=index * pitch)) for store in part.stores)
        part = replace(part, stores=stores)
        if groups > 1:
            part = part.part(
                rows, *body.part(stage.extents[rows], ceil_div(stage.extents[rows], groups), item % groups)
            )
        loop = body.loop(item, parts * groups, [counted(self._part(part, body, index, parts, size))])
        return loop, replace(combining, extents=with_axis(self.outer, axis, parts)).squeezed()

    def _shares(self, count: Expr) -> tuple[Expr, Expr]:
        """The length of a part, and how many there are, which is at most `count`."""
        extent, let = self.stage.extents[self.axis], self.additions.let
        size = let("share", maximum(1, ceil_div(extent, count * self.unit)) * self.unit, 1, self.longest or math.inf)
        return size, let("parts", maximum(1, ceil_div(extent, size)), 1, bounds(self.most_parts)[1])

    def _groups(self, cores: Expr) -> tuple[int, int]:
        """An outer axis, and how many groups of cores share it. Each then has fewer rows to fold, and longer ones."""
        length, sizes = self.stage.extents[self.axis], [bounds(extent)[0] for extent in self.outer]
        axis = sizes.index(max(sizes))
        if not (isinstance(cores, int) and isinstance(length, int) and isinstance(rows := self.outer[axis], int)):
            return axis, 1
        filled = (n for n in range(2, cores // 2 + 1) if cores % n == 0 and (n - 1) * math.ceil(rows / n) < rows)
        even = (n for n in filled if -rows % n <= rows * _MOST_UNEVEN)
        return axis, max((n for n in even if self.unit > 1 and length * n // cores <= _LONG_ENOUGH), default=1)

    def _part(self, stage: s.VectorStage, body: StepBuilder, index: Expr, parts: Expr, size: Expr) -> s.VectorStage:
        """A row is folded only if it is known to be long. So rather than leave a short last part, all get shorter."""
        extent, unit = stage.extents[self.axis], self.unit
        if not (isinstance(extent, int) and isinstance(size, int) and unit > 1 and 0 < extent % size < size // 2):
            return stage.part(self.axis, *body.part(extent, size, index))
        units = ceil_div(extent, unit)
        start, end = (ceil_div(number * units, parts) * unit for number in (index, index + 1))
        start, least = body.let("start", start, 0), bounds((units // parts - 1) * unit + 1)[0]
        return stage.part(self.axis, start, body.let("length", minimum(extent, end) - start, least, size))


class _InParts(ReductionSplit):
    """Into `count` parts that the caller cuts, along any of the inner axes."""

    def __init__(self, stage: s.VectorStage, count: Expr, additions: Additions) -> None:
        super().__init__(stage, min(stage.inner), 1, None, 0, additions)
        self.most_parts = count

    def _temporary(self, stem: str, dtype: DataType, copies: Expr) -> s.Access:
        return _reduced(self.stage, self.additions.temporary(stem, dtype, self.outer, product(self.outer) * copies))


def _function(term: s.Term) -> str | None:
    return term.op.function if isinstance(term, s.Compute) and isinstance(term.op, Map) else None


def _map(terms: s.Terms, function: str, *args: int) -> int:
    return terms.add(s.Compute(Map(function), args, float32))


def _or_infinity(terms: s.Terms, correction: int) -> int:
    """A part's correction is -inf or NaN only after an overflow, which makes a sum of squares +inf.

    An element that is not finite still gives NaN, by way of its part's own squares.
    """
    low, high = (terms.add(s.Literal(value, float32)) for value in (-math.inf, math.inf))
    is_sound = terms.add(s.Compute(Map("less"), (low, correction), bool_))
    return terms.add(s.Compute(Where(), (is_sound, correction, high), float32))
