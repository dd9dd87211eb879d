"""What each ATen op is in the public language. Ops with no rule are left to torch's decompositions."""

from __future__ import annotations

from tilefwk.importers.aten import (
    algorithms,
    convolution,
    elementwise,
    indexing,
    layers,
    layout,
    products,
    random,
    reductions,
    scalars,
    scaled,
    windows,
)
from tilefwk.importers.aten.rule import Operands, Rule
from tilefwk.importers.private import schema_of

__all__ = ["RULES", "Operands", "Rule", "name_of", "rule_for"]

# A key names one overload, or all the overloads of an op that have no key of their own. None refuses an overload.
RULES: dict[str, Rule | None] = {
    **algorithms.RULES,
    **convolution.RULES,
    **elementwise.RULES,
    **indexing.RULES,
    **layers.RULES,
    **layout.RULES,
    **products.RULES,
    **random.RULES,
    **reductions.RULES,
    **scalars.RULES,
    **scaled.RULES,
    **windows.RULES,
}


def name_of(target: object) -> str:
    """`aten.add` for every overload of that op, and the bare name of a Python function."""
    if hasattr(target, "overloadpacket"):
        return str(target.overloadpacket)
    return str(getattr(target, "__name__", target))


def rule_for(target: object) -> Rule | None:
    """Rules never write their operands, so an overload that does, such as `out=`, has none."""
    name = name_of(target)
    if (schema := schema_of(target)) and schema.is_mutable and name != "aten.detach_":
        return None
    return RULES.get(str(target), RULES.get(name))
