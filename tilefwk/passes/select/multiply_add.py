"""Join a multiplication by a scalar, or a widening of float16, to the addition that alone uses it.

    t2 = mul(t1, 0.5)
    t3 = add(t0, t2)        =>        t3 = axpy(t0, t1, 0.5)

The instruction rounds its product before it adds, so no bit of the result changes.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tilefwk.dtypes import float16, float32
from tilefwk.ir.schedule import Literal, Primitive, Term, Terms, VectorStage, args_of
from tilefwk.numerics import fill
from tilefwk.target import Architecture


def with_multiply_adds(stage: VectorStage, arch: Architecture) -> VectorStage:
    varying = stage.varying
    uses = Counter([*(store.term for store in stage.stores), *(arg for term in stage.terms for arg in args_of(term))])

    def only_use_of(position: int, name: str) -> Primitive | None:
        term = stage.terms[position]
        return term if isinstance(term, Primitive) and term.name == name and uses[position] == 1 else None

    def as_product(position: int, negated: bool) -> tuple[int, Literal] | None:
        """The term as a tile and a factor, where that saves an instruction."""
        source, factor = position, Literal(1.0, stage.terms[position].dtype)
        if product := only_use_of(position, "mul"):
            for tile, scalar in (product.args, product.args[::-1]):
                if isinstance(literal := stage.terms[scalar], Literal):
                    source, factor = tile, literal
        if negated:
            if not isinstance(factor.value, float):
                return None
            factor = replace(factor, value=-factor.value)
        widening = only_use_of(source, "convert")
        if widening and stage.terms[widening.args[0]].dtype is float16 and _is_half(factor):
            source, factor = widening.args[0], replace(factor, dtype=float16)
        return None if source == position else (source, factor)

    def joined(position: int, term: Term) -> int | None:
        if not isinstance(term, Primitive) or term.name not in ("add", "sub") or not term.dtype.is_float:
            return None
        for total, addend in (term.args, term.args[::-1])[: 2 if term.name == "add" else 1]:
            is_alike = bool(varying[position]) and varying[total] == varying[addend]
            if is_alike and (product := as_product(addend, term.name == "sub")):
                source, factor = product
                if arch.instructions.takes("axpy", (term.dtype, factor.dtype)):
                    return terms.add(replace(term, name="axpy", args=(moved[total], moved[source], terms.add(factor))))
        return None

    terms, moved = Terms(), list[int]()
    for position, term in enumerate(stage.terms):
        found = joined(position, term)
        moved.append(terms.copy(term, moved) if found is None else found)
    stores = tuple(replace(store, term=moved[store.term]) for store in stage.stores)
    return replace(stage, terms=tuple(terms.items), stores=stores).pruned()


def _is_half(factor: Literal) -> bool:
    """Whether it is a float32 that float16 holds exactly."""
    value = factor.value
    return factor.dtype is float32 and isinstance(value, float) and float(fill((), value, float16)) == value
