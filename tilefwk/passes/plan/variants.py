"""The kernels that one task may run as.

A stage that reduces its rows and then needs them again, as a softmax does, reads them once only if a whole row fits on
chip. Where the length is not known yet, it gets one-pass variants for a few widths, and a streaming one for the rest.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from tilefwk.dtypes import float32
from tilefwk.frozen import frozen
from tilefwk.ir import schedule as s
from tilefwk.ir.remarks import Reason, Remark
from tilefwk.ir.schedule.plans import Orientation
from tilefwk.ir.tile import RESERVED_NAMES
from tilefwk.names import Names
from tilefwk.passes.memory.slots import Overflow
from tilefwk.passes.plan.task import copies_asked, fit, plan_task
from tilefwk.passes.plan.vector import bytes_per_element, orient
from tilefwk.passes.sync.pipeline import DEFAULT_COPIES
from tilefwk.symbolic import Expr, Symbol, all_of, bounds, less, less_equal
from tilefwk.target import Space, Target

_NARROW_WIDTHS = (512, 4096)  # Rows up to these get kernels of their own, which take several to a tile.
_WIDTH_UNIT = 256


@frozen
class Variant:
    """A planned task for when `condition` holds. It takes `arguments` after the scalars of the original."""

    task: s.Task
    condition: Expr = 1
    arguments: tuple[Expr, ...] = ()


def variants_of(task: s.Task, target: Target) -> list[Variant]:
    """In order of preference. The last is right for every size."""
    special: list[Variant] = []
    if not task.grid and len(task.body) == 1 and isinstance(stage := task.body[0], s.VectorStage):
        special = _one_pass_variants(task, target, orient(stage, False))
    if special and special[-1].condition == 1:
        return special
    return [*special, Variant(plan_task(task, target, long_rows=bool(special)))]


def _one_pass_variants(task: s.Task, target: Target, axes: Orientation) -> list[Variant]:
    if axes.stage.inner != {axes.col} or not axes.rereads or axes.stage.tiling.vec:
        return []
    (low, high), copies = bounds(axes.extent(axes.col)), _copies_needed(task, target, axes)
    variants, covered = [], max(low - 1, 0)
    for width in _NARROW_WIDTHS:
        if low <= width < high:
            with suppress(Overflow):
                variants.append(_one_pass(task, target, axes, width, copies))
                covered = width

    # The widest variant gives up overlapping its loads before it gives up reading each row once.
    width = target.memory(Space.UB).size // bytes_per_element(axes, 1) // _WIDTH_UNIT * _WIDTH_UNIT
    if high <= width:
        with suppress(Overflow):
            return [*variants, _one_pass(task, target, axes, int(high), copies)]
    while (width := int(min(width, high))) > covered:
        try:
            return [*variants, _one_pass(task, target, axes, width, 1)]
        except Overflow as overflow:
            width = int(width * min(0.95, overflow.available / overflow.needed)) // _WIDTH_UNIT * _WIDTH_UNIT
    return variants


def _copies_needed(task: s.Task, target: Target, axes: Orientation) -> int:
    """A tile that is widened first and narrowed last has a second copy already: the wide one, which the work is on.

    A third is better given up for more rows, which share each instruction's start. Registers make no wide copy.
    """
    stage = axes.stage
    if stage.tiling.buffers or target.arch.has_registers:
        return copies_asked(task)
    loads, stores = ([run.first for run in runs if 0 not in axes.steps(run.strides)] for runs in axes.loads_and_stores)
    if len(loads) != 1 or len(stores) != 1 or any(each.dtype.itemsize != 2 for each in (*loads, *stores)):
        return DEFAULT_COPIES
    readers = [term for term in stage.terms if any(stage.terms[arg] == s.Load(loads[0]) for arg in s.args_of(term))]
    widened = [term for term in readers if not isinstance(term, s.ReduceTerm)]
    return 1 if [term.dtype for term in widened] == [float32] else DEFAULT_COPIES


def _one_pass(task: s.Task, target: Target, axes: Orientation, most: int, copies: int) -> Variant:
    width = axes.extent(axes.col)
    if copies < _copies_needed(task, target, axes):
        task = replace(task, remarks=(*task.remarks, Remark(Reason.ROW_FILLS_UB, task.location, (most,))))
    if isinstance(width, int):
        return Variant(fit(task, target, copies, one_pass=True))
    # The kernel takes the width as a scalar of its own, whose range says that it fits.
    bounded = Symbol(Names([*RESERVED_NAMES, *task.names]).fresh("width"), 1, most)
    extents = tuple(bounded if axis == axes.col else extent for axis, extent in enumerate(axes.stage.extents))
    stage = replace(axes.stage, extents=extents)
    narrowed = replace(task, name=f"{task.name}_to_{most}", scalars=(*task.scalars, bounded), body=(stage,))
    planned = fit(narrowed, target, copies, one_pass=True)
    return Variant(planned, all_of(less(0, width), less_equal(width, most)), (width,))
