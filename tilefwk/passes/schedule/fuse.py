"""Merge stages into as few as their dependences allow.

Bufferizing leaves a stage for each reduction and shared value. Stages over the same space are then merged, a stored
value is handed straight to the loads of it, and a temporary that nothing reads any more is never written.

    stage [M, N]: m[i] = max_j x[i, j]
    stage [M, N]: y[i, j] = x[i, j] - m[i]     =>     stage [M, N]: y[i, j] = x[i, j] - max_j x[i, j]
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile

from tilefwk.ir import schedule as s
from tilefwk.ir.common import Dims, Require
from tilefwk.ir.graph import Tiling, ops
from tilefwk.ir.remarks import Reason, Remark
from tilefwk.ir.schedule import CubeStage, VectorStage
from tilefwk.ir.schedule.access import disjoint, interleaved
from tilefwk.ir.traversal import scalars_of
from tilefwk.passes.schedule.halos import has_taps
from tilefwk.passes.schedule.unroll import axis_to_unroll, unrolled, with_choices_unrolled
from tilefwk.symbolic import Symbol, bounds, product, symbols_in

_LOOK_BACK = 32  # How many steps a stage may move up to meet another.
_MAX_TERMS = 2048
_MAX_ACCESSES = 128  # Each needs its own double-buffered tile.
_LARGE_STAGE = 1 << 16  # Elements: enough that the size of its tiles counts.
_WIDE_ROW = 64
_FEWEST_POOLED = 4
_LONGEST_ON_CHIP = 1 << 14  # Elements of a row that is reduced in one pass.
_COSTLY_OPS = 5  # To do them twice more takes longer than a store and a load.
_FEW_TERMS = 48  # More would leave room only for small tiles.


def fuse(schedule: s.Schedule) -> s.Schedule:
    """Whether a transposing copy should join its reader depends on all that the reader does, so it goes last."""
    merger = _Merger(schedule)
    steps = merger.merge(schedule.steps)
    if any(isinstance(step, VectorStage) and step.is_large_transpose for step in s.walk(steps)):
        merger.is_last_round = True
        steps = merger.merge(steps)
    steps = s.map_steps(steps, with_choices_unrolled)
    remarks = (*schedule.remarks, *merger.remarks(steps))
    return without_unused_temporaries(replace(schedule, steps=steps, remarks=remarks))


def without_unused_temporaries(schedule: s.Schedule) -> s.Schedule:
    used = set(s.buffer_uses(schedule.steps))

    def without_unused(step: s.Step) -> s.Step:
        if isinstance(step, s.LoopStep):
            return replace(step, private=tuple(name for name in step.private if name in used))
        return step

    temporaries = {name: size for name, size in schedule.temporaries.items() if name in used}
    return replace(schedule, steps=s.map_steps(schedule.steps, without_unused), temporaries=temporaries)


def _guards_first(steps: s.Steps) -> list[s.Step]:
    """Move each guard up to where its symbols are set, so that it fails early and keeps no stages apart."""
    guards: dict[int, list[Require]] = {}
    others: list[s.Step] = []
    set_by: dict[Symbol, int] = {}
    for step in steps:
        if isinstance(step, Require):
            place = max((set_by.get(symbol, 0) for symbol in symbols_in(step.condition, *step.values)), default=0)
            guards.setdefault(place, []).append(step)
        else:
            others.append(step)
            set_by.update(dict.fromkeys(s.variables_set_in((step,)), len(others)))
    ordered: list[s.Step] = [*guards.get(0, ())]
    for place, step in enumerate(others, 1):
        ordered += [step, *guards.get(place, ())]
    return ordered


class _Merger:
    def __init__(self, schedule: s.Schedule) -> None:
        self.temporaries, self.is_last_round = schedule.temporaries, False
        self.readers = Counter(access.buffer for step in s.walk(schedule.steps) for access in s.reads_of(step))
        self.refusals: dict[str, Reason] = {}  # By buffer: why its writer and a reader were last kept apart.

    def remarks(self, steps: s.Steps) -> Iterator[Remark]:
        """Why each temporary that one stage writes and another reads is still there."""
        writers: dict[str, s.Stage] = {}
        for stage in s.stages_in(steps):
            for buffer in dict.fromkeys(access.buffer for access in stage.reads if access.buffer in writers):
                others = [each.kind for each in (writers[buffer], stage) if not isinstance(each, VectorStage)]
                reason = Reason.OTHER_STAGE if others else self.refusals.get(buffer, Reason.STEP_BETWEEN)
                yield Remark(reason, stage.location, tuple(others[:1]), buffer)
            writers.update((access.buffer, stage) for access in stage.writes if access.buffer in self.temporaries)

    def merge(self, steps: s.Steps) -> s.Steps:
        merged: list[s.Step] = []
        for step in _guards_first(steps):
            merged.append(s.map_bodies(step, self.merge))
            position: int | None = len(merged) - 1
            while position is not None:
                position = self._merge_upwards(merged, position)
        return tuple(each for _, run in groupby(merged, key=_space_of) for each in self._across_axes(list(run)))

    def _across_axes(self, run: list[s.Step]) -> Sequence[s.Step]:
        """Stages over one space that reduce different axes are one stage too, if a short one of those is unrolled."""
        stages = [step for step in run if isinstance(step, VectorStage)]
        if (axis := axis_to_unroll(stages)) is None:
            return run
        groups = [[stages[0]]]
        for stage in stages[1:]:
            group = [*groups[-1], stage]
            is_small = sum(len(each.terms) for each in group) * bounds(stage.extents[axis])[1] <= _MAX_TERMS
            if is_small and all(_are_in_step(earlier, stage) for earlier in groups[-1]):
                groups[-1] = group
            else:
                groups.append([stage])
        return [each for group in groups for each in self._unrolled_as_one(group, axis)]

    def _unrolled_as_one(self, stages: list[VectorStage], axis: int) -> list[VectorStage]:
        if len(stages) == 1:
            return stages
        pieces, readers = [unrolled(stage, axis) for stage in stages], self.readers.copy()
        self._count(pieces, stages)
        whole = pieces[0]
        for piece in pieces[1:]:
            if (longer := self._combine(whole, piece)) is None:
                self.readers = readers
                return stages
            self._count([longer], [whole, piece])
            whole = longer
        return [whole]

    def _count(self, made: Iterable[s.Stage], replaced: Iterable[s.Stage]) -> None:
        self.readers.update(access.buffer for stage in made for access in stage.reads)
        self.readers.subtract(access.buffer for stage in replaced for access in stage.reads)

    def _merge_upwards(self, steps: list[s.Step], position: int) -> int | None:
        """Merge the step at `position` into an earlier one, and give that one's position."""
        stage = steps[position]
        if not isinstance(stage, VectorStage):
            return None
        for earlier in self._within_reach(steps, position):
            other = steps[earlier]
            if not isinstance(other, VectorStage | CubeStage):
                if _may_pass(stage, other):
                    continue
                break
            merged: s.Stage | Reason | None = None
            if _are_related(other, stage):
                merged = self._join(other, stage) if isinstance(other, VectorStage) else self._redirect(other, stage)
            if isinstance(merged, Reason):
                self.refusals.update(dict.fromkeys((access.buffer for access in other.writes), merged))
            elif merged is not None:
                self._count([merged], [other, stage])
                steps[earlier] = merged
                del steps[position]
                return earlier
            if s.conflict(other, stage):
                break
        return None

    def _within_reach(self, steps: list[s.Step], position: int) -> Iterator[int]:
        """The nearest steps. Arguments and results are written last, so those stages seek their sources further up."""
        nearest, stage = max(0, position - _LOOK_BACK), steps[position]
        yield from reversed(range(nearest, position))
        if not any(access.buffer in self.temporaries for access in s.writes_of(stage)):
            further = takewhile(lambda at: isinstance(steps[at], VectorStage), reversed(range(nearest)))
            yield from (at for at in further if s.conflict(steps[at], stage))

    def _redirect(self, matmul: CubeStage, copy: VectorStage) -> CubeStage | None:
        """Have a matmul write where its result is only copied to."""
        source = matmul.out.buffer
        if len(copy.terms) != 1 or len(copy.stores) != 1 or [access.buffer for access in copy.reads] != [source]:
            return None
        (read,), (written,) = copy.reads, copy.writes
        if source not in self.temporaries or self.readers[source] != 1 or read.offset != matmul.out.offset:
            return None
        if read.dtype is not matmul.out.dtype or not (read.is_plain and written.is_plain):
            return None
        shape = matmul.result_extents
        axes = {stride: axis for axis, stride in enumerate(read.strides)}
        order = [axes.get(stride) for stride, n in zip(matmul.out.strides, shape, strict=True) if n != 1]
        if sorted(axis for axis in order if axis is not None) != list(range(len(copy.extents))) or None in order:
            return None
        copy = copy.keeping([axis for axis in order if axis is not None])
        moved = ops.Reshape(shape).restride(copy.extents, copy.writes[0].strides)
        if copy.extents != tuple(n for n in shape if n != 1) or moved is None or (moved[1][-1] != 1 and matmul.n != 1):
            return None
        if not all(disjoint(operand, written) for operand in matmul.reads):
            return None
        strides = tuple(0 if axis in matmul.summed else stride for axis, stride in enumerate(moved[1]))
        return replace(matmul, out=replace(written, strides=strides))

    def _join(self, first: VectorStage, second: VectorStage) -> VectorStage | Reason:
        """The two as one, or why not."""
        if len(first.terms) + len(second.terms) > _MAX_TERMS or self._least_accesses(first, second) > _MAX_ACCESSES:
            return Reason.TOO_MANY_TERMS
        if first.tiling != second.tiling and Tiling() not in (first.tiling, second.tiling):
            return Reason.OTHER_TILING
        transposes = first.is_large_transpose and first.writes[0].buffer in self.temporaries
        if transposes and not self.is_last_round:
            return Reason.TRANSPOSED_FIRST
        if self._would_repeat(first, second):
            return Reason.COSTLY_TO_REPEAT
        refusal = Reason.OTHER_INDICES
        for a, b in _reshapings(first, second):
            if (aligned := _align(a, b)) and _are_in_step(*aligned):
                if merged := self._combine(*aligned):
                    is_worse = (transposes and not _is_better_than_a_copy(merged)) or _narrows_a_pool(first, merged)
                    return Reason.TRANSPOSED_FIRST if is_worse else merged
                refusal = Reason.OTHER_AXES if a.inner and b.inner else refusal
        return refusal

    def _would_repeat(self, first: VectorStage, second: VectorStage) -> bool:
        """A norm of long rows goes over them two or three times, and computes anew whatever it was fused with."""
        is_by_columns = bool(second.contiguous_axes) and second.inner.isdisjoint(second.contiguous_axes)
        longest = _LONGEST_ON_CHIP // (_WIDE_ROW if is_by_columns else 1)
        if first.inner or bounds(product(second.extents[axis] for axis in second.inner))[0] <= longest:
            return False
        kinds = {term.kind for term in second.terms if isinstance(term, s.ReduceTerm)}
        rereads = max(second.rounds) > 1 or any(not access.constant_axes for access in second.writes)
        is_shared = any(self.readers[access.buffer] > 1 for access in first.writes)
        is_costly = sum(isinstance(term, s.Compute) for term in first.terms) >= _COSTLY_OPS
        return kinds == {ops.Reduction.SUM} and is_costly and (rereads or is_shared)

    def _least_accesses(self, first: VectorStage, second: VectorStage) -> int:
        """A quick count of those that a merged stage would have, which spares a full one the test of every pair."""
        reads = {(access.buffer, access.offset) for access in first.reads}
        writes = {(access.buffer, access.offset) for access in first.writes}
        reads |= {(access.buffer, access.offset) for access in second.reads} - writes
        writes |= {(access.buffer, access.offset) for access in second.writes}
        return len(reads) + sum(buffer not in self.temporaries for buffer, _ in writes)

    def _combine(self, first: VectorStage, second: VectorStage) -> VectorStage | None:
        """Two stages over one space, as one."""
        if first.inner and second.inner and first.inner != second.inner:
            return None
        if any(access.adds for access in (*first.writes, *second.writes)):
            return None  # A scatter may repeat some elements and leave others out.
        inner = first.inner or second.inner
        if inner and (has_taps(first) or has_taps(second)):
            return None
        stored = {store.access: store.term for store in first.stores}

        terms, moved = s.Terms(), list[int]()
        for term in first.terms:
            moved.append(terms.copy(term, moved))
        stores = {store.access: replace(store, term=moved[store.term]) for store in first.stores}
        first_moved, moved = moved, []
        for term in second.terms:
            forwarded = stored.get(term.access) if isinstance(term, s.Load) else None
            moved.append(terms.copy(term, moved) if forwarded is None else first_moved[forwarded])
        stores.update((store.access, replace(store, term=moved[store.term])) for store in second.stores)

        readers = Counter(term.access.buffer for term in terms.items if isinstance(term, s.Load))
        readers.subtract(access.buffer for access in (*first.reads, *second.reads))
        kept = tuple(
            store
            for access, store in stores.items()
            if access.buffer not in self.temporaries or self.readers[access.buffer] + readers[access.buffer] > 0
        )
        # A store that lacks an axis would be repeated along it, or lost if it is empty, unless it is an inner axis.
        if any(store.access.constant_axes not in (frozenset(), inner) for store in kept) or not kept:
            return None
        lead = first if first.tiling != Tiling() else second  # An error about the tiles must name their line.
        merged = VectorStage(first.extents, inner, tuple(terms.items), kept, lead.tiling, lead.location).pruned()
        return merged if len(merged.reads) + len(merged.writes) <= _MAX_ACCESSES else None


def _are_related(earlier: s.Stage, stage: VectorStage) -> bool:
    """Others would save no traffic, and would crowd each other's tiles. So would large ones that share only scalars."""
    is_large = bounds(product(stage.extents))[0] >= _LARGE_STAGE
    own = {access.buffer for access in (*stage.reads, *stage.writes)}
    reads = (each for each in earlier.reads if not is_large or any(step != 0 for step in each.strides) or each.indices)
    return any(access.buffer in own for access in (*reads, *earlier.writes))


def _is_better_than_a_copy(stage: VectorStage) -> bool:
    """A tile that is transposed is about square, and comparisons, selects and reductions pay for each short row."""
    is_wide = any(bounds(stage.extents[axis])[1] >= _WIDE_ROW for axis in stage.contiguous_axes)
    selects = any(isinstance(term, s.Compute) and isinstance(term.op, ops.Where) for term in stage.terms)
    is_light = len(stage.terms) <= _FEW_TERMS and not selects
    return not has_taps(stage) and is_light and (is_wide or not stage.inner)


def _narrows_a_pool(first: VectorStage, merged: VectorStage) -> bool:
    """Whether a large stage that makes one tile of many would have to make do with the tiles of a transpose."""
    loads = Counter(access.buffer for access in first.reads if not access.constant_axes)
    is_pool = bool(first.inner) or (max(loads.values(), default=0) >= _FEWEST_POOLED and not first.is_stencil)
    is_large = bounds(product(first.extents))[1] >= _LARGE_STAGE
    return is_pool and is_large and bool(first.contiguous_axes) and not merged.contiguous_axes


def _space_of(step: s.Step) -> object:
    return (step.extents, step.tiling) if isinstance(step, VectorStage) else None


def _may_pass(stage: VectorStage, step: s.Step) -> bool:
    """Whether a stage can go before a loop, a branch or a scalar step. It may count on a guard."""
    if isinstance(step, Require) or s.conflict(step, stage):
        return False
    return s.variables_set_in((step,)).isdisjoint(scalars_of(stage))


def _are_in_step(first: VectorStage, second: VectorStage) -> bool:
    """Whether, over one space, they touch an element that either writes only at the same index."""
    pairs = (first.writes, [*second.reads, *second.writes]), (first.reads, second.writes)
    return all(
        a == b or disjoint(a, b) or interleaved(a, b) for earlier, later in pairs for a in earlier for b in later
    )


def _reshapings(first: VectorStage, second: VectorStage) -> Iterator[tuple[VectorStage, VectorStage]]:
    """The pair as it is, then with either one reshaped to the other's space, or to the other's outer axes."""
    yield first, second
    for stage, other in ((first, second), (second, first)):
        outer = tuple(n for axis, n in enumerate(other.extents) if axis not in other.inner)
        for extents in dict.fromkeys((other.extents, outer)):
            is_alike = not stage.inner and extents != stage.extents and product(extents) == product(stage.extents)
            if is_alike and (reshaped := stage.reshaped(extents)):
                yield (reshaped, second) if stage is first else (first, reshaped)


def _align(first: VectorStage, second: VectorStage) -> tuple[VectorStage, VectorStage] | None:
    """Both stages over the axes of the one that has more."""
    small, large = (second, first) if len(second.extents) <= len(first.extents) else (first, second)
    matches = _match_axes(small, large)
    if matches is None or (small.inner and len(matches) < len(large.extents)):
        return None
    if len(matches) < len(large.extents) and any(access.indices for access in small.loads):
        return None  # Each tile along the other axes would read the indices again.

    def spread(strides: Dims) -> Dims:
        return tuple(strides[matches[axis]] if axis in matches else 0 for axis in range(len(large.extents)))

    inner = (axis for axis, match in matches.items() if match in small.inner)
    small = small.reindexed(large.extents, inner, spread)
    return (large, small) if large is first else (small, large)


def _match_axes(small: VectorStage, large: VectorStage) -> dict[int, int] | None:
    """For axes of `large`, the axis of `small` that goes with it: by the strides of common accesses, then by size."""
    matches: dict[int, int] = {}

    def pair(axis: int, match: int) -> None:
        if axis not in matches and match not in matches.values() and large.extents[axis] == small.extents[match]:
            matches[axis] = match

    for mine in (*small.writes, *small.reads):
        for theirs in (*large.writes, *large.reads):
            if (mine.buffer, mine.offset) == (theirs.buffer, theirs.offset):
                for match, stride in enumerate(mine.strides):
                    if stride != 0 and stride in theirs.strides:
                        pair(theirs.strides.index(stride), match)
    for match in range(len(small.extents)):
        for axis in range(len(large.extents)):
            pair(axis, match)
    return matches if len(matches) == len(small.extents) else None
