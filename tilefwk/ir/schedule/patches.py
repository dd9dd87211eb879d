"""What one tile of a stencil moves. A *patch* is a dense matrix that one transfer loads, and *taps* are parts of it.

x x x x x x      A patch has *lines*, which DMA takes at any stride, and each is a *run* of neighbours in GM.
x x o o o o      A tap some lines down is the same tile at another address. A tap some elements along is not, since
x x o o o o      a tile starts on a block: it is cut from the patch's transpose, or has a patch of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from tilefwk.dtypes import float32
from tilefwk.frozen import frozen
from tilefwk.ir.graph.ops import PADDED
from tilefwk.ir.schedule.access import Access, Coordinate
from tilefwk.ir.schedule.plans import Orientation, Plan, VectorPlan
from tilefwk.ir.schedule.runs import alone
from tilefwk.ir.schedule.stages import Store, VectorStage
from tilefwk.ir.schedule.terms import Load, Primitive
from tilefwk.symbolic import Expr, bounds, terms_of

MAX_HALO = 64
MAX_STEP = 32


def split_constant(expr: Expr) -> tuple[Expr, int]:
    constant = sum(coefficient for coefficient, term in terms_of(expr) if term == 1)
    return expr - constant, constant


@frozen
class Course:
    """The tile axes that an access has as its lines and as its runs. If `turned`, its lines are a tile's columns."""

    line: int | None
    run: int | None
    step: int  # Along a run.
    turned: bool


class Tap(NamedTuple):
    term: int
    down: int
    along: int


@frozen
class HaloPatch:
    access: Access  # Of its first element.
    course: Course
    taps: tuple[Tap, ...]

    def coordinate(self, axis: int | None) -> Coordinate | None:
        return _coordinate(self.access, axis)

    def is_padded_along(self, axis: int | None) -> bool:
        return (coordinate := self.coordinate(axis)) is not None and coordinate.size is not None

    def extents(self, lines: Expr, length: Expr) -> tuple[Expr, Expr]:
        """Given those of a tap."""
        down, along = max(tap.down for tap in self.taps), max(tap.along for tap in self.taps)
        return lines + down, (length - 1) * self.course.step + 1 + along

    @property
    def is_transposed(self) -> bool:
        """Whether its taps are cut from its transpose."""
        course = self.course
        return course.turned or (course.run is not None and (course.step > 1 or any(tap.along for tap in self.taps)))

    @cached_property
    def sheets(self) -> dict[int, list[tuple[int, int]]]:
        """Taps that differ only by whole rows of a tile share a *sheet*. By where each begins: its terms and rows."""
        step, found = self.course.step, defaultdict(list)
        for term, down, along in self.taps:
            is_by_elements = self.course.turned or self.course.run is None
            start, row = (along % step, along // step) if is_by_elements else (along, down)
            found[start].append((term, row))
        return dict(found)


@frozen
class Weave:
    """Stores that take turns along a run, and together leave no gap in it."""

    course: Course
    stores: tuple[Store, ...]


@frozen
class Traffic:
    """How a stage's accesses are served, for one choice of tile axes."""

    patches: tuple[HaloPatch, ...]
    weaves: tuple[Weave, ...]
    others: tuple[Access, ...]  # These move as in any vector stage.

    def fills_rows(self, axes: Orientation) -> bool:
        """Whether tiles compute to the ends of their rows, on padding. With no gaps, no row ends in an idle repeat."""
        if axes.row is None or axes.col is None or not isinstance(axes.extent(axes.col), int):
            return False
        loads = (access for access in self.others if access not in axes.stage.writes)
        patches = (patch for patch in self.patches if patch.access.strides[axes.col] != 0)
        is_padded = all(patch.is_padded_along(axes.col) for patch in patches)
        return is_padded and all(access.strides[axes.col] == 0 and access.is_plain for access in loads)


@frozen
class StencilPlan(Plan[VectorStage]):
    tiles: VectorPlan
    reloads: bool  # Whether a shift along a run is loaded again, rather than cut from a transpose.

    @property
    def tile_total(self) -> Expr:
        return self.tiles.tile_total

    @property
    def blocks(self) -> Expr:
        return self.tiles.blocks

    @cached_property
    def traffic(self) -> Traffic:
        found = traffic_of(self.tiles.axes, self.reloads)
        assert found is not None
        return found

    def summary(self) -> str:
        taps = sum(len(patch.taps) for patch in self.traffic.patches)
        return f"{self.tiles.summary()}, {taps} taps from {len(self.traffic.patches)} loads"

    def problems(self) -> Iterator[str]:
        return self.tiles.problems()


def has_weaves(stage: VectorStage) -> bool:
    runs = (Orientation(stage, None, axis) for axis in range(len(stage.extents)))
    return not stage.inner and len(stage.stores) > 1 and any(any(_weaves(axes)) for axes in runs)


def widenings(stage: VectorStage) -> dict[int, int]:
    """For each load that is converted to float32, the term that does it. A sheet is converted once for all its taps."""
    return {
        term.args[0]: position
        for position, term in enumerate(stage.terms)
        if isinstance(term, Primitive) and (term.name, term.dtype) == ("convert", float32)
        if isinstance(source := stage.terms[term.args[0]], Load) and source.dtype.itemsize == 2
    }


def traffic_of(axes: Orientation, reloads: bool) -> Traffic | None:
    """None if some access cannot be moved in such tiles. Any can be, in tiles of one row."""
    groups: defaultdict[tuple[Access, Course], list[Tap]] = defaultdict(list)
    others: list[Access] = []
    for position, term in enumerate(axes.stage.terms):
        if not isinstance(term, Load):
            continue
        access, course = term.access, _course(axes, term.access) if term.access.is_plain else None
        if course and (access.coordinates or (course.run is None and access.dtype in PADDED)):
            down, along = _shifts(access, course, reloads)
            groups[_moved(access, course, -down, -along), course].append(Tap(position, down, along))
        elif access.coordinates:
            return None
        else:
            others.append(access)
    weaves = tuple(_weaves(axes))
    woven = {store for weave in weaves for store in weave.stores}
    others += (store.access for store in axes.stage.stores if store not in woven)
    if not all({0, 1} & set(axes.steps(alone(access).strides)) for access in others):
        return None
    patches = (_patch(*key, part) for key, taps in groups.items() for part in _neighbours(*key, taps))
    return Traffic(tuple(patches), weaves, tuple(others))


def _coordinate(access: Access, axis: int | None) -> Coordinate | None:
    return next((each for each in access.coordinates if axis is not None and each.strides[axis] != 0), None)


def _course(axes: Orientation, access: Access, steps: bool = False) -> Course | None:
    """A run may have a step if a coordinate says so, or with `steps`."""
    walked = [axis for axis in (axes.row, axes.col) if axis is not None and access.strides[axis] != 0]
    crossings = [(axis, each) for axis in walked for each in access.coordinates if each.strides[axis] != 0]
    if any(len(set(side)) < len(crossings) for side in zip(*crossings, strict=True)):
        return None  # The edge of the tensor would go slantwise through a tile.
    if any(bounds(access.strides[axis])[0] < 0 and isinstance(access.strides[axis], int) for axis in walked):
        return None

    def can_run(axis: int) -> bool:
        stride, coordinate = access.strides[axis], _coordinate(access, axis)
        if coordinate is not None and (coordinate.pitch != 1 or coordinate.strides[axis] != stride):
            return False
        return stride in range(1, MAX_STEP + 1 if coordinate or steps else 2)

    run = min(filter(can_run, reversed(walked)), key=lambda axis: bounds(access.strides[axis])[0], default=None)
    lines = [axis for axis in walked if axis != run]
    line = lines[0] if lines else None
    step = 1 if run is None else int(bounds(access.strides[run])[0])
    return None if len(lines) > 1 else Course(line, run, step, line is not None and line == walked[-1])


def _shifts(access: Access, course: Course, reloads: bool) -> tuple[int, int]:
    """How far it is from a patch that others like it can share."""
    if not access.coordinates:
        return 0, split_constant(access.offset)[1]
    down = along = 0
    if course.line is not None and not course.turned and (line := _coordinate(access, course.line)):
        down = split_constant(line.offset)[1] // int(bounds(line.strides[course.line])[0])
    if (run := _coordinate(access, course.run)) and (course.turned or course.step > 1 or not reloads):
        along = split_constant(run.offset)[1]
    return down, along


def _moved(access: Access, course: Course, down: int, along: int) -> Access:
    def distance(strides: tuple[Expr, ...]) -> Expr:
        return 0 if course.line is None else down * strides[course.line]

    run = _coordinate(access, course.run)
    coordinates = (
        replace(each, offset=each.offset + distance(each.strides) + along * (each is run))
        for each in access.coordinates
    )
    return replace(access, offset=access.offset + distance(access.strides) + along, coordinates=tuple(coordinates))


def _neighbours(access: Access, course: Course, taps: list[Tap]) -> list[list[Tap]]:
    """The taps that are near enough to share. Numbers such as a filter's weights share if they leave no gap."""
    if access.coordinates:
        halo = max(max(shifts) - min(shifts) for shifts in list(zip(*taps, strict=True))[1:])
        return [taps] if halo <= MAX_HALO else [[tap] for tap in taps]
    most = MAX_HALO if course.line is None else int(max(1, min(MAX_HALO, bounds(access.strides[course.line])[0])))
    ordered = enumerate(sorted(taps, key=lambda tap: tap.along))
    runs = ([tap for _, tap in run] for _, run in groupby(ordered, key=lambda pair: pair[1].along - pair[0]))
    return [run[start : start + most] for run in runs for start in range(0, len(run), most)]


def _patch(access: Access, course: Course, taps: list[Tap]) -> HaloPatch:
    down, along = min(tap.down for tap in taps), min(tap.along for tap in taps)
    shifted = (Tap(tap.term, tap.down - down, tap.along - along) for tap in taps)
    return HaloPatch(_moved(access, course, down, along), course, tuple(shifted))


def _weaves(axes: Orientation) -> Iterator[Weave]:
    stores = {store.access: store for store in axes.stage.stores}
    for access in sorted(stores, key=lambda access: split_constant(access.offset)[1]):
        course = _course(axes, access, steps=True)
        if course and course.step > 1 and access.dtype.itemsize in (2, 4):
            phases = [replace(access, offset=access.offset + phase) for phase in range(course.step)]
            if all(each in stores for each in phases):
                yield Weave(course, tuple(map(stores.pop, phases)))
