"""Whether two accesses can touch the same element."""

from __future__ import annotations

from tilefwk.passes.stages import Access
from tilefwk.symbolic import Facts


def disjoint(a: Access, b: Access, facts: Facts = Facts()) -> bool:
    """Whether `a` and `b` provably share no element."""
    if a.buffer != b.buffer:
        return True
    if a.box is None or b.box is None or a.box.shape != b.box.shape:
        return False
    return any(
        a_start != b_start and (facts.at_most(a_start + a_span, b_start) or facts.at_most(b_start + b_span, a_start))
        for a_start, a_span, b_start, b_span in zip(a.box.starts, a.box.spans, b.box.starts, b.box.spans, strict=True)
    )
