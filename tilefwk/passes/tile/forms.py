"""The kernels that one task may run as, and how the host picks one.

A stage that folds its rows and then needs them again, as a softmax does, reads them once only if a whole row fits on
chip. Where the length is not known yet, it gets one-pass kernels for a few widths, and a streaming one for the rest.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from tilefwk.frozen import frozen
from tilefwk.ir.names import Names
from tilefwk.passes import stages as s
from tilefwk.passes.allocate import Overflow
from tilefwk.passes.tile.cube import NARROW_TILE
from tilefwk.passes.tile.kernels import Tiled, Tiler
from tilefwk.passes.tile.shapes import Orientation, bytes_per_element
from tilefwk.symbolic import Expr, Symbol, all_of, bounds, less, less_equal
from tilefwk.target import Space, Target

_NARROW_WIDTHS = (512, 4096)  # Rows up to these get kernels of their own, which take several to a tile.
_WIDTH_UNIT = 256
_DEEP_PRODUCT = 2048


@frozen
class Form:
    """A kernel for when `condition` holds. It takes `arguments` after the task's own scalars."""

    tiled: Tiled
    condition: Expr = 1
    arguments: tuple[Expr, ...] = ()


def forms_of(task: s.Task, target: Target) -> list[Form]:
    """In order of preference. The last is right for every size."""
    tiler = Tiler(task, target)
    if isinstance(task.body[0], s.CubeStage) and not task.grid:
        return _cube_forms(tiler)
    axes = None if task.grid else next(iter(tiler.axes.values()), None)
    if axes is None or axes.stage.inner != {axes.col} or not axes.rereads or axes.stage.tiling.vec:
        return [Form(tiler.tile())]
    low, high = bounds(axes.extent(axes.col))
    forms, covered = [], max(low - 1, 0)
    for width in _NARROW_WIDTHS:
        if low <= width < high:
            with suppress(Overflow):
                forms.append(_one_pass(tiler, axes, width, tiler.copies))
                covered = width

    # The widest form gives up overlapping its loads before it gives up reading each row once.
    width = target.memory(Space.UB).size // bytes_per_element(axes, 1) // _WIDTH_UNIT * _WIDTH_UNIT
    if high <= width:
        with suppress(Overflow):
            return _complete([*forms, _one_pass(tiler, axes, int(high), tiler.copies)], tiler)
    while (width := int(min(width, high))) > covered:
        try:
            return _complete([*forms, _one_pass(tiler, axes, width, 1)], tiler)
        except Overflow as overflow:
            width = int(width * min(0.95, overflow.available / overflow.needed)) // _WIDTH_UNIT * _WIDTH_UNIT
    return _complete(forms, tiler)


def _cube_forms(tiler: Tiler) -> list[Form]:
    """Where the call may make the tiles narrow, L1 has room for deeper ones, which take a kernel of their own."""
    general, task = tiler.tile(), tiler.task
    (plan,) = general.cubes
    is_narrow = less_equal(plan.n_step, NARROW_TILE)
    if isinstance(is_narrow, int) or bounds(plan.stage.k)[0] < _DEEP_PRODUCT:
        return [Form(general)]
    return [
        Form(Tiler(replace(task, name=f"{task.name}_narrow"), tiler.target, narrow=True).tile(), is_narrow),
        Form(general),
    ]


def _complete(forms: list[Form], tiler: Tiler) -> list[Form]:
    return forms if forms and forms[-1].condition == 1 else [*forms, Form(tiler.tile())]


def _one_pass(tiler: Tiler, axes: Orientation, most: int, copies: int) -> Form:
    task, width = tiler.task, axes.extent(axes.col)
    if isinstance(width, int):
        return Form(tiler.fit(copies, one_pass=True))
    # The kernel takes the width as a scalar of its own, whose range says that it fits.
    bounded = Symbol(Names(tiler.taken).fresh("width"), 1, most)
    extents = tuple(bounded if axis == axes.col else extent for axis, extent in enumerate(axes.stage.extents))
    stage = replace(axes.stage, extents=extents)
    narrowed = replace(task, name=f"{task.name}_to_{most}", scalars=(*task.scalars, bounded), body=(stage,))
    tiled = Tiler(narrowed, tiler.target).fit(copies, one_pass=True)
    return Form(tiled, all_of(less(0, width), less_equal(width, most)), (width,))
