"""The accesses of a gather or an atomic add, which follow indices in memory.

y = exp(gather(table, ids))     =>     vector [n, D]: y = exp(table[0; D, 1] by ids[0; 1, 0] of V)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from tilefwk.dtypes import int32
from tilefwk.errors import Location
from tilefwk.ir.graph import Apply, Value, ops
from tilefwk.ir.schedule import Access, Ramp, Terms
from tilefwk.passes.schedule.sources import Recipe, Source, View, inline
from tilefwk.symbolic import Expr

_Find: TypeAlias = Callable[[Value], Source]
_Copy: TypeAlias = Callable[[Value], View]


def inputs_of(node: Apply, find: _Find, copy: _Copy) -> tuple[Source, ...]:
    """Those of the recipe for `node`. One that the op cannot read where it is gets a copy."""
    sources = tuple(map(find, node.inputs))
    match node.op, *sources:
        case ops.Flip(), Recipe(is_padded=True):
            return (copy(node.inputs[0]),)
        case ops.Lookup(), table, _ if not isinstance(table, View) or table.access.strides != (1,):
            return copy(node.inputs[0]), sources[1]
        case ops.Gather(), table, *indices:
            # Along a stride of 0, only the first index would be checked.
            is_ready = isinstance(table, View) and 0 not in table.access.strides[: len(indices)]
            view = table if isinstance(table, View) and is_ready else copy(node.inputs[0])
            return (view.indexed(_key(view, node.inputs[1:], find, copy), node.location),)
    return sources


def places_to_add_to(table: View, indices: Sequence[Value], find: _Find, copy: _Copy, where: Location | None) -> View:
    places = table.indexed(_key(table, indices, find, copy), where)
    if places.repeats:  # A store that does not move along an axis is made only once.
        places = table.indexed([*map(copy, indices)], where)
    return replace(places, access=replace(places.access, adds=True))


def _key(table: View, indices: Sequence[Value], find: _Find, copy: _Copy) -> list[View]:
    """Where each index is for the scalar unit to read. One in the table's own buffer could be written meanwhile."""

    def stored(index: Value) -> View:
        """What is only broadcast is stored before that."""
        source = find(index)
        if isinstance(source, View):
            return copy(index) if source.access.buffer == table.access.buffer else source
        op, inputs = source.node.op, source.node.inputs
        if isinstance(op, ops.Broadcast) and find(inputs[0]) is source.inputs[0]:
            return stored(inputs[0]).through(op, source.shape) or copy(index)
        return copy(index)

    def place(index: Value, size: Expr) -> View:
        return (isinstance(source := find(index), Recipe) and _counter(source, size)) or stored(index)

    return list(map(place, indices, table.shape))


def _counter(recipe: Recipe, size: Expr) -> View | None:
    """If it only counts from 0 to `size`, however it is spread: where it would be, were it its own address."""
    part: Source = recipe
    while isinstance(part, Recipe) and ops.keeps_a_count(part.node.op):
        part = part.inputs[0]
    if not isinstance(part, Recipe) or part.node.op != ops.Iota(size):
        return None
    inline(recipe, terms := Terms())
    ramp = terms.items[0]
    assert isinstance(ramp, Ramp)
    return View(Access("", int32, ramp.offset, ramp.strides), recipe.shape)
