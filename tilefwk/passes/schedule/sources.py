"""Where a graph value's elements come from: a strided view of a buffer, or a recipe inlined where it is used."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field, replace
from typing import TypeAlias

from tilefwk.dtypes import DataType, TileOpFormat, int32
from tilefwk.errors import Location, UnsupportedError
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, TensorType, dense_strides, with_axis
from tilefwk.ir.graph import Apply, ops
from tilefwk.ir.schedule import Access, Box, Compute, Coordinate, IndexTensor, Literal, Load, Matrix, Ramp, Terms
from tilefwk.symbolic import divides
from tilefwk.target import FRACTAL_ROWS, block_elements


@frozen
class View:
    access: Access
    shape: Dims
    is_whole: bool = field(default=False, compare=False)  # Dense, and all of its buffer.
    box_axes: tuple[int | None, ...] = field(default=(), compare=False)  # The box's axis that each axis runs along.

    @staticmethod
    def whole(buffer: str, dtype: DataType, shape: Dims) -> View:
        access = Access(buffer, dtype, 0, dense_strides(shape), Box(shape, (0,) * len(shape), shape))
        return View(access, shape, True, tuple(range(len(shape))))

    @property
    def buffers(self) -> frozenset[str]:
        return frozenset([self.access.buffer, *(index.source.buffer for index in self.access.indices)])

    @property
    def elements(self) -> object:
        """Equal for views of the same elements, whatever the order of their axes."""
        return self.access.buffer, self.access.dtype, self.access.offset, self.access.walk(self.shape)

    @property
    def repeats(self) -> bool:
        """Whether some element is seen at more than one index."""
        return any(stride == 0 and n != 1 for stride, n in zip(self.access.strides, self.shape, strict=True))

    @property
    def is_dense(self) -> bool:
        """Whether its elements lie in order with no gaps, wherever they start."""
        axes = zip(self.access.strides, dense_strides(self.shape), self.shape, strict=True)
        return self.access.is_plain and all(stride == wanted or n == 1 for stride, wanted, n in axes)

    def through(self, op: ops.IndexMap, shape: Dims) -> View | None:
        """The view after an index map whose result has `shape`; None if strides cannot describe it."""
        if self.is_whole and isinstance(op, ops.Reshape):
            return View.whole(self.access.buffer, self.access.dtype, shape)
        moved = op.restride(self.shape, self.access.strides)
        if moved is None:
            return None
        box, box_axes = self._narrowed(op, shape)
        access = replace(self.access, offset=self.access.offset + moved[0], strides=moved[1], box=box)
        if isinstance(op, ops.Flip):
            access = replace(access, is_flipped=True)
        indices = []
        for index in access.indices:
            if (source := View(index.source, self.shape, False, (None,) * len(self.shape)).through(op, shape)) is None:
                return None
            indices.append(replace(index, source=source.access))
        return View(replace(access, indices=tuple(indices)) if indices else access, shape, False, box_axes)

    def part(self, starts: Dims, shape: Dims) -> View:
        view = self.through(ops.Slice(starts, shape, (1,) * len(shape)), shape)
        assert view is not None  # Strides can describe any slice.
        return view

    def element(self, index: Dims) -> Access:
        """For the scalar unit to read."""
        return replace(self.part(index, (1,) * len(index)).access, strides=())

    def indexed(self, key: Sequence[View], location: Location | None) -> View:
        """The view `self[*key]`. An index in no buffer holds its own addresses, which are in range."""
        picked, rest, indices = key[0].shape, self.access.strides[len(key) :], []
        offset = self.access.offset
        strides: Dims = (0,) * len(picked)
        for index, size, step in zip(key, self.shape, self.access.strides, strict=False):
            offset += step * index.access.offset
            strides = tuple(a + step * b for a, b in zip(strides, index.access.strides, strict=True))
            if index.access.buffer:
                source = replace(index.access, strides=(*index.access.strides, *(0 for _ in rest)), is_index=True)
                indices.append(IndexTensor(source, size, step, location))
        access = replace(self.access, offset=offset, strides=(*strides, *rest), indices=tuple(indices))
        return View(
            access, (*picked, *self.shape[len(key) :]), False, (*(None for _ in picked), *self.box_axes[len(key) :])
        )

    def repacked(self, dtype: DataType, shape: Dims) -> View | None:
        """The same bytes as elements of another size; None if those would have gaps in them, or be misaligned."""
        old, new = self.access.dtype.itemsize, dtype.itemsize
        *outer, last = self.access.strides
        places = [old * step for step in (self.access.offset, *outer)]
        if not (self.is_whole or (last == 1 and all(divides(new, place) for place in places))):
            return None
        offset, *outer = (place // new for place in places)
        strides = dense_strides(shape) if self.is_whole else (*outer, 1)
        return View(Access(self.access.buffer, dtype, offset, strides), shape)

    def _narrowed(self, op: ops.IndexMap, shape: Dims) -> tuple[Box | None, tuple[int | None, ...]]:
        box = self.access.box
        if box is None:
            return None, ()
        if isinstance(op, ops.Permute):
            return box, tuple(self.box_axes[axis] for axis in op.axes)
        if isinstance(op, ops.Flip):
            return box, tuple(None if at in op.axes else axis for at, axis in enumerate(self.box_axes))
        if isinstance(op, ops.Slice):
            starts, spans = list(box.starts), list(box.spans)
            for axis, start, extent, step in zip(self.box_axes, op.starts, op.extents, op.steps, strict=True):
                if axis is not None:
                    starts[axis], spans[axis] = starts[axis] + start, (extent - 1) * step + 1
            kept = tuple(axis if step == 1 else None for axis, step in zip(self.box_axes, op.steps, strict=True))
            return Box(box.shape, tuple(starts), tuple(spans)), kept
        long_axes = [(n, axis) for n, axis in zip(self.shape, self.box_axes, strict=True) if n != 1]
        if [n for n, _ in long_axes] != [n for n in shape if n != 1]:
            return box, (None,) * len(shape)
        remaining = iter(long_axes)  # Only axes of size 1 came or went.
        return box, tuple(None if n == 1 else next(remaining)[1] for n in shape)


@frozen
class Packed:
    """An NZ tensor. Only the cube can read one, and only from the corner of a fractal."""

    matrix: Matrix
    shape: Dims

    @staticmethod
    def whole(buffer: str, tensor: TensorType) -> Packed:
        *batch, strip, _, _, _ = dense_strides(tensor.stored_shape)
        return Packed(Matrix(Access(buffer, tensor.dtype, 0, (*batch, strip, 1)), TileOpFormat.NZ), tensor.shape)

    @property
    def buffers(self) -> frozenset[str]:
        return frozenset([self.matrix.access.buffer])

    def through(self, op: ops.IndexMap, shape: Dims, location: Location | None) -> Packed:
        matrix, rank = self.matrix, len(self.shape)
        batch, last = matrix.access.strides[:-2], matrix.access.strides[-2:]
        batch_op: ops.IndexMap | None = None
        if isinstance(op, ops.Permute) and set(op.axes[-2:]) == {rank - 2, rank - 1}:
            batch_op = ops.Permute(op.axes[:-2])
            if op.axes[-1] == rank - 2:
                last, matrix = last[::-1], replace(matrix, transposed=not matrix.transposed, origin=matrix.origin[::-1])
        elif isinstance(op, ops.Slice) and op.steps[-2:] == (1, 1) and self._on_corner(op.starts[-2:]):
            batch_op = ops.Slice(op.starts[:-2], op.extents[:-2], op.steps[:-2])
            matrix = replace(matrix, origin=(matrix.origin[0] + op.starts[-2], matrix.origin[1] + op.starts[-1]))
        elif isinstance(op, ops.Broadcast | ops.Reshape) and shape[-2:] == self.shape[-2:]:
            batch_op = type(op)(shape[:-2])
        moved = batch_op.restride(self.shape[:-2], batch) if batch_op else None
        if moved is None:
            raise self.refusal(location)
        access = replace(matrix.access, offset=matrix.access.offset + moved[0], strides=(*moved[1], *last))
        return Packed(replace(matrix, access=access), shape)

    def _on_corner(self, starts: Dims) -> bool:
        row, col = starts[::-1] if self.matrix.transposed else starts
        return divides(FRACTAL_ROWS, row) and divides(block_elements(self.matrix.access.dtype), col)

    def refusal(self, location: Location | None) -> UnsupportedError:
        return UnsupportedError(
            f"{self.matrix.access.buffer} is in NZ format, which only matmul can read (transposed, or sliced at "
            "whole fractals); pass it in ND format for other uses: tw.to_nd(...)",
            location,
        )


class Recipe:
    """An elementwise op, a generator, a padded or gathered view, or an index map of one, still to be computed."""

    def __init__(self, node: Apply, inputs: tuple[Source, ...]) -> None:
        self.node = node
        self.inputs = inputs
        self.shape = node.output.shape
        self.buffers: frozenset[str] = frozenset().union(*(source.buffers for source in inputs))
        parts = (source.parts if isinstance(source, Recipe) else {id(source)} for source in inputs)
        self.is_padded: bool = isinstance(node.op, ops.Pad) or any(
            isinstance(source, Recipe) and source.is_padded for source in inputs
        )
        self.is_gathered: bool = isinstance(node.op, ops.Gather) or any(
            isinstance(source, Recipe) and source.is_gathered for source in inputs
        )
        self.parts: frozenset[int] = frozenset([id(self)]).union(*parts)

    @property
    def is_widened_view(self) -> bool:
        """Such a cast is better repeated than stored: its input is the smaller read."""
        node = self.node
        is_wider = isinstance(node.op, ops.Cast) and node.output.dtype.itemsize > node.inputs[0].dtype.itemsize
        return is_wider and isinstance(self.inputs[0], View)


Source: TypeAlias = View | Recipe


class NeedsCopy(Exception):
    """An index map cannot be pushed down to a recipe's loads."""


def _leaves_out_indices(op: ops.IndexMap, view: View) -> bool:
    """Every index has to be checked, even if what it picks is not used."""
    return isinstance(op, ops.Slice) and any(op.extents[axis] != view.shape[axis] for axis in view.access.indexed_axes)


def lies_in_columns(recipe: Recipe) -> bool:
    """Whether it reads matrices, and the columns of each are contiguous."""
    inline(recipe, terms := Terms())
    steps = [term.access.strides[-2:] for term in terms.items if isinstance(term, Load)]
    matrices = [(down, across) for down, across in steps if 0 not in (down, across)]
    return bool(matrices) and all(down == 1 != across for down, across in matrices)


def inline(source: Source, terms: Terms) -> int:
    """Add the terms that compute `source`, over its own axes. Index maps are pushed down to the loads."""
    done: dict[tuple[int, ...], int] = {}

    def locate(view: View, maps: tuple[Recipe, ...]) -> Access:
        for recipe in maps:
            assert isinstance(recipe.node.op, ops.IndexMap)
            moved = view.through(recipe.node.op, recipe.shape)
            if moved is None or _leaves_out_indices(recipe.node.op, view):
                raise NeedsCopy
            view = moved
        return view.access

    def visit(part: Source, maps: tuple[Recipe, ...]) -> int:
        key = (id(part), *map(id, maps))
        if key not in done:
            done[key] = terms.add(Load(locate(part, maps))) if isinstance(part, View) else compute(part, maps)
        return done[key]

    def padded(recipe: Recipe, op: ops.Pad, maps: tuple[Recipe, ...]) -> Access:
        """The view is grown past its ends, and coordinates say where those are. Its box stays as long as the view."""
        (view,), shape, coordinates = recipe.inputs, recipe.shape, []
        assert isinstance(view, View)
        axes = zip(view.box_axes, view.shape, shape, strict=False)
        view = View(view.access, view.shape, False, tuple(axis if old == new else None for axis, old, new in axes))
        grown = view.part(tuple(-n for n in op.before), shape)
        for axis, size in enumerate(view.shape):
            if size != shape[axis]:
                counter = Access("", int32, -op.before[axis], with_axis((0,) * len(shape), axis, 1))
                index = locate(View(counter, shape), maps)
                if not all(isinstance(stride, int) and stride >= 0 for stride in index.strides):
                    raise NeedsCopy
                coordinates.append(Coordinate(index.offset, index.strides, view.access.strides[axis], size))
        fill = None if op.value is None or not coordinates else ops.Full(view.access.dtype, (), op.value)
        return replace(locate(grown, maps), coordinates=tuple(coordinates), fill=fill)

    def compute(recipe: Recipe, maps: tuple[Recipe, ...]) -> int:
        op, dtype = recipe.node.op, recipe.node.output.dtype
        if isinstance(op, ops.IndexMap):
            return visit(recipe.inputs[0], (recipe, *maps))
        if isinstance(op, ops.Gather):
            return visit(recipe.inputs[0], maps)
        if isinstance(op, ops.Lookup):
            table, offsets = recipe.inputs
            assert isinstance(table, View)
            rank = len((maps[-1] if maps else recipe).shape)
            whole = terms.add(Load(replace(table.access, strides=(0,) * rank, span=table.shape[0])))
            return terms.add(Compute(op, (whole, visit(offsets, maps)), dtype, recipe.node.location))
        if isinstance(op, ops.Pad):
            return terms.add(Load(padded(recipe, op, maps)))
        if isinstance(op, ops.Full):
            return terms.add(Literal(op.value, dtype))
        if isinstance(op, ops.Iota):
            counter = locate(View.whole("", dtype, recipe.shape), maps)
            return terms.add(Ramp(counter.offset, counter.strides))
        assert isinstance(op, ops.Map | ops.Where | ops.Cast | ops.Bitcast)
        return terms.add(Compute(op, tuple(visit(part, maps) for part in recipe.inputs), dtype, recipe.node.location))

    return visit(source, ())
