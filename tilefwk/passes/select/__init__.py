"""Leave only the instructions that the vector unit has: it computes in float32 and int32.

    t2: bfloat16 = add(t0, t1)     =>     t2: float32 = convert(t0)
                                          t3: float32 = convert(t1)
                                          t4: float32 = add(t2, t3)
                                          t5: bfloat16 = convert(t4)

Each value is built in every form that might be wanted, and what no store needs is dropped at the end.
"""

from __future__ import annotations

from dataclasses import replace

from tilefwk.dtypes import float16, int32, int64
from tilefwk.ir import ops
from tilefwk.passes.select import functions, values
from tilefwk.passes.select.machine import Machine
from tilefwk.passes.select.values import Value
from tilefwk.passes.stages import Compute, Fold, Literal, Load, Primitive, Ramp, Store, Term, VectorStage, args_of

_IN_FLOAT16 = {"add": "add", "subtract": "sub", "multiply": "mul", "maximum": "max", "minimum": "min", "abs": "abs"}


def select(stage: VectorStage) -> VectorStage:
    if special := _as_words(stage) or _in_float16(stage):
        return special
    machine, selected = Machine(), list[Value]()
    for term in stage.terms:
        machine.location = getattr(term, "location", None) or stage.location
        selected.append(_select(machine, term, [selected[arg] for arg in args_of(term)]))
    stores = []
    for store in stage.stores:
        machine.location = store.location
        parts = zip(values.accesses_for(store.access), values.to_stored(selected[store.term]), strict=True)
        stores += [Store(access, lane.term, store.location) for access, lane in parts]
    return replace(stage, terms=tuple(machine.terms.items), stores=tuple(stores)).pruned()


def _select(machine: Machine, term: Term, args: list[Value]) -> Value:
    match term:
        case Load():
            return values.load(machine, term.access)
        case Literal():
            return values.literal(machine, term.value, term.dtype)
        case Ramp():
            return Value(int32, machine.add(term))
        case Fold():
            return functions.fold(term.kind, *args)
        case Compute(op=ops.Map(function)):
            return functions.apply(function, args)
        case Compute(op=ops.Cast(dtype, rounding)):
            return values.cast(args[0], dtype, rounding)
        case Compute(op=ops.Bitcast(dtype)):
            return Value(dtype, args[0].lane.bits_as(dtype))
    return functions.where(*args)


def _as_words(stage: VectorStage) -> VectorStage | None:
    """A plain copy of int64 is a copy of twice as many words, which keeps it contiguous."""
    if stage.inner or not all(isinstance(term, Load) and term.dtype is int64 for term in stage.terms):
        return None
    words = replace(
        stage,
        terms=tuple(Load(values.accesses_for(access)[0]) for access in stage.reads),
        stores=tuple(replace(store, access=values.accesses_for(store.access)[0]) for store in stage.stores),
    )
    return words.reindexed((*stage.extents, 2), (), lambda strides: (*strides, 1))


def _in_float16(stage: VectorStage) -> VectorStage | None:
    """One op from loads to a store rounds once either way, so it need not widen."""
    *loads, last = stage.terms
    if not (isinstance(last, Compute) and isinstance(last.op, ops.Map) and last.op.function in _IN_FLOAT16):
        return None
    if last.dtype is not float16 or not all(isinstance(term, Load) and term.dtype is float16 for term in loads):
        return None
    return replace(
        stage, terms=(*loads, Primitive(_IN_FLOAT16[last.op.function], last.args, float16, "", last.location))
    )
