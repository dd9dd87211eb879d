"""Local algebra on the graph, shared subexpressions and dead code."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import partial

from tilefwk.ir.graph import Apply, Graph, ops, walk
from tilefwk.ir.graph.dead_code import without_dead_code
from tilefwk.ir.graph.uses import every_use
from tilefwk.passes.graph.simplify.algebra import (
    compose,
    drop_exact_cast,
    drop_identity,
    drop_unit_factor,
    fold_numbers,
    map_a_fill,
    slice_a_progression,
)
from tilefwk.passes.graph.simplify.layouts import in_their_readers_order
from tilefwk.passes.graph.simplify.matmuls import (
    bias_in_the_cube,
    cast_before_permuting,
    cast_on_the_way_out,
    finish_on_the_way_out,
    multiply_before_widening,
    multiply_in_thirds,
    rectify_a_convolution,
)
from tilefwk.passes.graph.simplify.narrowing import narrow_directly, round_in_the_cast, saturate_in_the_cast
from tilefwk.passes.graph.simplify.pieces import multiply_in_pieces
from tilefwk.passes.graph.simplify.rewriter import Rule, Simplifier
from tilefwk.passes.graph.simplify.updates import drop_overwritten_fill, with_pieces_kept_apart, write_pieces_directly

_FORWARDING: dict[type[ops.Op], tuple[Rule, ...]] = {
    ops.Slice: (drop_identity, map_a_fill),
    ops.Permute: (drop_identity, map_a_fill, compose),
    ops.Broadcast: (drop_identity, map_a_fill, compose),
    ops.Reshape: (drop_identity, map_a_fill, compose),
    ops.Update: (drop_identity,),
    ops.Reduce: (drop_identity,),
    ops.Map: (fold_numbers, drop_unit_factor),
    ops.Where: (fold_numbers,),
    ops.Gather: (slice_a_progression,),
    ops.Bitcast: (drop_identity,),
    ops.Matmul: (multiply_before_widening, multiply_in_thirds),
    ops.Cast: (drop_exact_cast, fold_numbers, narrow_directly, saturate_in_the_cast, round_in_the_cast),
}


def simplify(graph: Graph) -> Graph:
    """Of a graph that has no calls."""
    graph = with_pieces_kept_apart(_forwarded(graph))
    if (reordered := in_their_readers_order(graph)) is not graph:
        graph = _forwarded(reordered)
    body = graph.body
    # These rules need to know that a value has no other user, so they wait until the dead users are gone.
    finished = ops.Matmul, ops.BlockScaledMatmul, ops.Convolve, ops.Update
    if any(isinstance(node, Apply) and isinstance(node.op, finished) for node in walk(body)):
        finishing = partial(finish_on_the_way_out, propagate_nan=graph.signature.propagate_nan)
        rules: dict[type[ops.Op], tuple[Rule, ...]] = {
            ops.Cast: (cast_before_permuting, cast_on_the_way_out, finishing),
            ops.Matmul: (multiply_in_pieces,),
            ops.Map: (bias_in_the_cube, finishing, rectify_a_convolution),
            ops.Update: (write_pieces_directly, drop_overwritten_fill),
        }
        body = without_dead_code(Simplifier(graph, rules, Counter(every_use(body))).region(body))
    return replace(graph, body=body)


def _forwarded(graph: Graph) -> Graph:
    return replace(graph, body=without_dead_code(Simplifier(graph, _FORWARDING).region(graph.body)))
