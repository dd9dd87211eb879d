"""Which elementwise values should be computed once and stored, rather than inlined into their users."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tilefwk.ir.graph import Apply, Node, Region, Value, ops
from tilefwk.ir.graph.uses import Uses, operands_of
from tilefwk.symbolic import product

_INLINED = (ops.Map, ops.Where, ops.Cast, ops.Bitcast, ops.Gather, ops.Lookup)
_MAX_ROUTES = 2  # One stage may compute a value under this many index maps, as the two halves of a rotation do.

_Route = tuple[Value, ...]  # The value whose stage does the computing, then the index maps on the way from it.
_MEMORY: _Route = ()


def shared_values(region: Region, uses: Uses) -> set[Value]:
    """The values that several stages need, or that some user must find in memory."""
    routes: defaultdict[Value, set[_Route]] = defaultdict(set)
    for result in region.results:
        if isinstance(result, Value):
            routes[result].add((result,))
    shared, repeated = set(), set[Value]()
    for node in reversed(region.nodes):
        if not isinstance(node, Apply) or isinstance(node.op, ops.Matmul | ops.BlockScaledMatmul):
            for value in (*operands_of(node), *uses.inside(node)):
                routes[value].add(_MEMORY)
            continue
        mine = routes.pop(node.output, set())
        is_contested = _MEMORY in mine or len(mine) > _MAX_ROUTES or len({route[0] for route in mine}) > 1
        if _repeats_rows(node):
            repeated.add(node.output)
        # Each element is a transfer of its own, which every row would make again.
        is_contested |= _gathers_elements(node) and any(not repeated.isdisjoint(route) for route in mine)
        if isinstance(node.op, ops.IndexMap) and not (isinstance(node.op, ops.Flip) and _MEMORY in mine):
            mine = {_MEMORY} if is_contested else {(*route, node.output) for route in mine}
        elif is_contested or not isinstance(node.op, _INLINED):
            shared.add(node.output)
            mine = {_MEMORY} if _widens(node) else {(node.output,)}  # Its input is the smaller one to store.
        for position, value in enumerate(node.inputs):
            routes[value] |= {_MEMORY} if _is_addressed(node.op, position) else mine
    return shared


def _repeats_rows(node: Apply) -> bool:
    if not isinstance(node.op, ops.Broadcast) or node.inputs[0].shape[-1:] in ((), (1,)):
        return False
    return product(node.inputs[0].shape) != product(node.output.shape)


def _gathers_elements(node: Apply) -> bool:
    return isinstance(node.op, ops.Gather) and product(node.inputs[1].shape) == product(node.output.shape)


def _widens(node: Apply) -> bool:
    return isinstance(node.op, ops.Cast) and node.output.dtype.itemsize > node.inputs[0].dtype.itemsize == 2


def _is_addressed(op: ops.Op, position: int) -> bool:
    """Whether an input is a table, or indices for the scalar unit."""
    return isinstance(op, ops.Gather) or (isinstance(op, ops.Lookup | ops.AtomicAdd) and position != 1)


def is_read_in_place(value: Value, later: Sequence[Node]) -> bool:
    """Whether its first user slices it or computes with it, which a stage can do as it loads."""
    user = next((node for node in later if isinstance(node, Apply) and value in node.inputs), None)
    return user is not None and isinstance(user.op, ops.Slice | ops.Map | ops.Where | ops.Cast)
