"""Select the instructions of one vector stage, term by term."""

from __future__ import annotations

from dataclasses import replace

from tilefwk.dtypes import float16, float32, int32, int64
from tilefwk.ir.graph import ops
from tilefwk.ir.schedule import (
    Access,
    Compute,
    Literal,
    Load,
    Ramp,
    ReduceTerm,
    Store,
    Term,
    VectorStage,
    args_of,
)
from tilefwk.ir.schedule.runs import runs_along
from tilefwk.passes.select import functions, values
from tilefwk.passes.select.indices import Indices
from tilefwk.passes.select.lanes import Selection
from tilefwk.passes.select.multiply_add import with_multiply_adds
from tilefwk.passes.select.values import Selected
from tilefwk.target import Architecture


def select_stage(stage: VectorStage, arch: Architecture) -> VectorStage:
    if special := _as_words(stage):
        return special
    selection, selected = Selection(arch, stage.extents, stage.inner), list[Selected]()
    indices, varying = Indices(selection), stage.varying
    for term in stage.terms:
        selection.location = getattr(term, "location", None) or stage.location
        known, args = indices.follow(term), [selected[arg] for arg in args_of(term)]
        if not known and _picks_rows_by_data(stage, term, varying):
            known = functions.zeroing_rows(*args)
        if not known and (narrow := _same_extreme(stage, term, selected)):
            known = values.cast(narrow, term.dtype, None)
        selected.append(known or _select_term(selection, stage, term, args))
    stores = []
    for store in stage.stores:
        selection.location = store.location
        parts = zip(values.accesses_for(store.access), values.to_stored(selected[store.term]), strict=True)
        stores += [Store(access, lane.term, store.location) for access, lane in parts]
    return with_multiply_adds(replace(stage, terms=tuple(selection.terms.items), stores=tuple(stores)).pruned(), arch)


def _same_extreme(stage: VectorStage, term: Term, selected: list[Selected]) -> Selected | None:
    """If the term is an extreme of widened floats, and that of the narrow ones has been taken already."""
    match term, stage.terms[term.args[0]] if isinstance(term, ReduceTerm) else None:
        case ReduceTerm(ops.Reduction.MAX | ops.Reduction.MIN as kind), Compute(ops.Cast(), (source,), wide):
            twin = ReduceTerm(kind, (source,), stage.terms[source].dtype)
            if wide is float32 and twin.dtype is float16 and twin in stage.terms[: len(selected)]:
                return selected[stage.terms.index(twin)]
    return None


def _picks_rows_by_data(stage: VectorStage, term: Term, varying: list[frozenset[int]]) -> bool:
    """The scalar unit can test a condition on indices for a whole tile, which is cheaper still."""
    if not (isinstance(term, Compute) and isinstance(term.op, ops.Where)):
        return False
    condition, *sides = (varying[arg] for arg in term.args)
    last = len(stage.extents) - 1
    is_by_row = bool(condition) and last not in condition and any(last in side for side in sides)
    return is_by_row and any(isinstance(stage.terms[each], Load) for each in stage.needed_by(term.args[:1]))


def _select_term(selection: Selection, stage: VectorStage, term: Term, args: list[Selected]) -> Selected:
    match term:
        case Load():
            return values.load(selection, term.access)
        case Literal():
            return values.literal(selection, term.value, term.dtype)
        case Ramp():
            return Selected(int32, selection.add(term))
        case ReduceTerm():
            return functions.reduce(term.kind, *args)
        case Compute(op=ops.Map(function)):
            return functions.apply(function, args)
        case Compute(op=ops.Cast(dtype, rounding)):
            return values.cast(args[0], dtype, rounding)
        case Compute(op=ops.Bitcast(dtype)):
            return values.bitcast(args[0], dtype)
        case Compute(ops.Lookup(), (table, _)) if isinstance(load := stage.terms[table], Load):
            return values.look_up(load.access, args[1].lane)
    return functions.where(*args)


def _as_words(stage: VectorStage) -> VectorStage | None:
    """A plain copy of int64 is a copy of twice as many words, which keeps it contiguous."""
    if stage.inner or not all(isinstance(term, Load) and term.dtype is int64 for term in stage.terms):
        return None
    seen = [run for axis in range(len(stage.extents)) for runs in runs_along(stage, axis) for run in runs]
    if any(run.step != 1 for run in seen) or stage.is_large_transpose:
        return None

    def as_words(access: Access) -> Access:
        words = values.accesses_for(access)[0]
        return replace(words, strides=(*words.strides[:-1], 1))

    wider = stage.reindexed((*stage.extents, 2), (), lambda strides: (*strides, 0))
    stores = tuple(replace(store, access=as_words(store.access)) for store in wider.stores)
    return replace(wider, terms=tuple(Load(as_words(access)) for access in wider.loads), stores=stores)
