"""Let vector stages load packed elements themselves, wherever their tiles start on whole bytes.

    unpack int4: t: int8 = w                vector: y = cast(w: int4) * scale
    vector: y = cast(t) * scale     =>

The passes before this one see only the widened copy, so they need not know where a byte may be cut. A reader that they
leave at an odd place, or crossing the rows, keeps the copy.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tilefwk.ir import schedule as s
from tilefwk.ir.graph import ops
from tilefwk.ir.traversal import scalars_of
from tilefwk.passes.plan.cores import on_useful_cores
from tilefwk.passes.plan.vector import needs_patches, orient
from tilefwk.passes.schedule.fuse import without_unused_temporaries
from tilefwk.symbolic import divides


def unpack_on_load(schedule: s.Schedule) -> s.Schedule:
    steps = _forwarded(schedule.steps, {})
    read = {access.buffer for step in s.walk(steps) for access in s.reads_of(step)}

    def lowered(steps: s.Steps) -> s.Steps:
        return tuple(
            on_useful_cores(_as_vector_stage(step), schedule.target, lambda _, value, low=0: value)
            if isinstance(step, s.UnpackStage)
            else s.map_bodies(step, lowered)
            for step in steps
            if not isinstance(step, s.UnpackStage) or step.out.buffer in read
        )

    return without_unused_temporaries(replace(schedule, steps=lowered(steps)))


def _forwarded(steps: s.Steps, copies: Mapping[str, s.UnpackStage]) -> s.Steps:
    """`copies` are the widened buffers whose bytes are still as they were."""
    done: list[s.Step] = []
    for step in steps:
        written, varying = s.buffers_written_in((step,)), s.variables_set_in((step,))
        copies = {
            name: copy
            for name, copy in copies.items()
            if written.isdisjoint((name, copy.source.buffer)) and varying.isdisjoint(scalars_of(copy.source))
        }
        if isinstance(step, s.UnpackStage):
            copies |= {step.out.buffer: step}
        elif isinstance(step, s.VectorStage) and not needs_patches(step):
            terms = (_loaded(term, step, place, copies) for place, term in enumerate(step.terms))
            step = replace(step, terms=tuple(terms))
        done.append(s.map_bodies(step, lambda body: _forwarded(body, copies)))  # noqa: B023 (it is called at once)
    return tuple(done)


def _loaded(term: s.Term, stage: s.VectorStage, place: int, copies: Mapping[str, s.UnpackStage]) -> s.Term:
    """`bufferize` has put a cast after each load of a copy, which now does the widening."""
    if not isinstance(term, s.Load) or (copy := copies.get(term.access.buffer)) is None:
        return term
    access, count = term.access, copy.dtype.per_byte
    if not access.is_plain:
        return term
    if not divides(count, access.offset) or sum(not divides(count, stride) for stride in access.strides) != 1:
        return term
    users = (each for each in stage.terms if place in s.args_of(each))
    if not all(isinstance(each, s.Compute) and isinstance(each.op, ops.Cast) for each in users):
        return term
    for axes in (orient(stage, False), orient(stage, True)):
        own = axes.stage.terms[place]
        if not isinstance(own, s.Load) or axes.steps(own.access.strides)[1] != 1:
            return term
    return s.Load(replace(_packed(copy), offset=_packed(copy).offset + access.offset, strides=access.strides))


def _packed(copy: s.UnpackStage) -> s.Access:
    return replace(copy.source, dtype=copy.dtype, offset=copy.source.offset * copy.dtype.per_byte)


def _as_vector_stage(copy: s.UnpackStage) -> s.VectorStage:
    terms = s.Terms()
    store = s.Store(copy.out, terms.cast(terms.add(s.Load(_packed(copy))), copy.out.dtype), copy.location)
    return s.VectorStage((copy.count,), frozenset(), tuple(terms.items), (store,), location=copy.location)
