"""Give each program that a graph invokes its tiles for the target, so that `tile` can link them in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from tilefwk.errors import Location, UnsupportedError
from tilefwk.ir.graph import Callee, Graph, Invoke, Node, Region, map_regions
from tilefwk.ir.tile import Body, Launch, TileProgram, map_bodies
from tilefwk.symbolic import minimum
from tilefwk.target import Target


def tile_callees(graph: Graph, target: Target, tile: Callable[[Graph], TileProgram]) -> Graph:
    """`tile` takes a graph as far as the pass of that name."""

    @cache
    def tiled(callee: Callee) -> Callee:
        program = callee.program
        return Callee(tile(program) if isinstance(program, Graph) else retargeted(program, target))

    def visit(node: Node) -> Node:
        if not isinstance(node, Invoke):
            return map_regions(node, region)
        if isinstance(node.callee.program, TileProgram):
            _check_target(node.callee.program, target, node.location)
        return replace(node, callee=tiled(node.callee))

    def region(body: Region) -> Region:
        return replace(body, nodes=tuple(map(visit, body.nodes)))

    return replace(graph, body=region(graph.body))


def _check_target(program: TileProgram, target: Target, location: Location | None) -> None:
    made_for = program.target
    is_alike = made_for.memories == target.memories and made_for.cube_cores <= target.cube_cores
    if made_for.arch is not target.arch or not (is_alike or all(kernel.ring_copies for kernel in program.kernels)):
        # An explicit kernel is made for a generation, under the name of a chip that its author may not have given.
        chips = made_for.name if made_for.arch is target.arch else f"{made_for.arch.name} chips"
        raise UnsupportedError(
            f"{program.signature.name} is tiled for {chips}, and its caller is for {target.name}; "
            "compile both for one target",
            location,
        )


def retargeted(program: TileProgram, target: Target) -> TileProgram:
    """A kernel that has no rings yet shares its work among as many blocks as it is given. Any other is finished."""
    kernels = {kernel.name: kernel for kernel in program.kernels}

    def fitted(body: Body) -> Body:
        statements = []
        for step in body:
            if isinstance(step, Launch) and (kernel := kernels[step.kernel]).ring_copies:
                cores = target.vector_cores if kernel.cube is None else target.cube_cores
                step = replace(step, blocks=minimum(step.blocks, cores))
            statements.append(map_bodies(step, fitted))
        return tuple(statements)

    marked = tuple(replace(kernel, finished=not kernel.ring_copies) for kernel in program.kernels)
    return replace(program, target=target, kernels=marked, host=fitted(program.host))
