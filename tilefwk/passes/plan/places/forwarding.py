"""Keep in L1 a product that only the matmuls right after it read. It gets there straight from L0C.

cube: t = x @ a                 cube: t_l1 = x @ a
cube: y = t @ b        =>       cube: y = t_l1 @ b
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilefwk.dtypes import TileOpFormat
from tilefwk.ir import schedule as s
from tilefwk.ir.traversal import rewrite, scalars_of
from tilefwk.names import Names
from tilefwk.passes.sync.flags import FIRST_RING_ID
from tilefwk.symbolic import Expr, align_up, bounds, static_upper
from tilefwk.target import Core, Layout, Space, Target, square_fractal


def with_products_in_l1(task: s.Task, target: Target, room: int) -> s.Task:
    names, private = Names(task.names), {entry.name for entry in task.private}
    uses = s.buffer_uses(task.body)
    places: dict[str, s.Place] = {}
    for product, later in _products_in(task.body):
        name, home = product.out.buffer, home_in_l1(product, target)
        if not home or home.nbytes > room or len(places) == target.arch.flag_ids - FIRST_RING_ID:  # One for each.
            continue
        if name in private and _is_read_next(product, later, uses[name] - 1):
            places[name], room = replace(home, name=names.fresh(f"{name}_l1")), room - home.nbytes
    if not places:
        return task

    def moved(access: s.Access) -> s.Access:
        home = places.get(access.buffer)
        return s.Access(home.name, home.dtype, 0, access.strides) if home else access

    def without_private(step: s.Step) -> s.Step:
        if isinstance(step, s.LoopStep):
            return replace(step, private=tuple(name for name in step.private if name not in places))
        return step

    body = s.map_steps(rewrite(task.body, s.Access, moved), without_private)
    remaining = tuple(entry for entry in task.private if entry.name not in places)
    return replace(task, body=body, private=remaining, places=(*task.places, *places.values()))


def home_in_l1(product: s.CubeStage, target: Target) -> s.Place | None:
    """The place that its result would take, if that is one matrix of bounded size which L0C can drain there."""
    (*batch, m, n), dtype = product.result_extents, product.out.dtype
    rows, cols, side = static_upper(m), static_upper(n), square_fractal(dtype)
    can_drain = target.arch.instructions.takes("drain", (dtype, product.sum_dtype))
    if not can_drain or not rows or not cols or any(size != 1 for size in batch):
        return None
    return s.Place("", Space.L1, dtype, (align_up(rows, side), align_up(cols, side)), Layout.NZ)


def operands_from(product: s.CubeStage, reader: s.CubeStage) -> int:
    return sum(whole_operands(each, product.out, (product.m, product.n)) for each in reader.products)


def whole_operands(reader: s.CubeStage, out: s.Access, written: tuple[Expr, Expr], pads_rows: bool = False) -> int:
    """How many of the two operands of one product are all of a matrix, or of its transpose, and could stay in L1.

    K must be whole fractals. A write leaves junk in the rest of the last one, and L1 can only be zeroed by blocks.
    If the writer `pads_rows` with zeros, K may end anywhere along them, and the caller sees to it that K is not 0.
    """
    assert len(reader.products) == 1
    is_in_fractals = bounds(reader.k)[0] >= 1 and reader.k % square_fractal(out.dtype) == 0

    def is_whole(matrix: s.Matrix, *extents: Expr) -> bool:
        access, order = matrix.access, -1 if matrix.transposed else 1
        strides = zip(written, access.strides[-2:][::order], out.strides[-2:], strict=True)
        return (
            (access.buffer, access.dtype, access.offset) == (out.buffer, out.dtype, out.offset)
            and (matrix.format, extents[::order]) == (TileOpFormat.ND, written)
            and all(size == 1 or own == given for size, own, given in strides)
            and all(size == 1 or stride == 0 for size, stride in zip(reader.batch, access.strides, strict=False))
        )

    if reader.scales:  # A place is not padded as far along K as it needs.
        return 0
    a, b = reader.a, reader.b
    takes_a = (is_in_fractals or (pads_rows and not a.transposed)) and is_whole(a, reader.m, reader.k)
    takes_b = (is_in_fractals or (pads_rows and b.transposed)) and is_whole(b, reader.k, reader.n)
    return takes_a + takes_b


def _products_in(steps: s.Steps) -> Iterator[tuple[s.CubeStage, s.Steps]]:
    """Each matmul, and what follows it in its own block."""
    for at, step in enumerate(steps):
        if isinstance(step, s.CubeStage):
            yield step, steps[at + 1 :]
        elif isinstance(step, s.LoopStep):
            yield from _products_in(step.body)
        elif isinstance(step, s.BranchStep):
            yield from (*_products_in(step.then), *_products_in(step.otherwise))


def _is_read_next(product: s.CubeStage, later: s.Steps, reads: int) -> bool:
    """Whether all its other uses are as operands, with no vector work before the last.

    `skew` would put what follows such work a trip behind, and a place has no copy for each trip. But it leaves alone
    a block that has a loop of both kinds of work.
    """
    variables = scalars_of((product.m, product.n, product.out))
    loops = (step for step in later if isinstance(step, s.LoopStep))
    may_be_skewed = all(len({stage.core for stage in s.stages_in(loop.body)}) < 2 for loop in loops)
    for step in later:
        stages = list(s.stages_in((step,)))
        found = sum(operands_from(product, stage) for stage in stages if isinstance(stage, s.CubeStage))
        starts_a_stage = may_be_skewed and any(stage.core is Core.VECTOR for stage in stages)
        if starts_a_stage or not s.variables_set_in((step,)).isdisjoint(variables):
            break
        if found and not (reads := reads - found):
            return True
    return False
