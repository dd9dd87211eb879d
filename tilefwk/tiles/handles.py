"""The tiles that an author holds: making one, and seeing a part of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

from tilefwk.dtypes import DataType, as_dtype
from tilefwk.errors import BoundsError, CapacityError, ShapeError, TraceError, UnsupportedError
from tilefwk.frontend.ops.core import as_dims
from tilefwk.frontend.ops.views import extent_from
from tilefwk.frontend.trace.guards import facts, require
from tilefwk.frontend.trace.recorder import Scope
from tilefwk.frontend.values import storage
from tilefwk.frontend.values.scalar import as_expr, from_expr
from tilefwk.frontend.values.shape import Shape
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.frontend.values.variables import Placed
from tilefwk.frozen import frozen
from tilefwk.ir.common import Failure, TensorType
from tilefwk.ir.graph.ops import Empty
from tilefwk.ir.tile import Layout, Tile
from tilefwk.ir.tile.verifier import capacity_units
from tilefwk.symbolic import Expr, align_up, bounds, equal, known_factor, less_equal, minimum, static_upper, symbols_in
from tilefwk.target import Space
from tilefwk.tiles.recording import Recording, chip, recording_for

Pair = tuple[Expr, Expr]

TRANSPOSED = {Layout.ND: Layout.DN, Layout.DN: Layout.ND, Layout.NZ: Layout.ZN, Layout.ZN: Layout.NZ}


@frozen
class TileHandle(Placed):
    """A tile, or a part of one. A part of a tile in fractals has no address, so it is the whole and a `corner`."""

    tile: Tile
    extents: Pair
    scope: Scope
    corner: Pair | None = None
    furthest: int = 0  # The most that the tile's offset can be.

    def __repr__(self) -> str:
        return f"<{self.dtype} {list(self.extents)} {self.tile.layout.name} tile in {self.tile.space}>"

    @property
    def shape(self) -> Shape:
        return Shape(self.extents)

    @property
    def dtype(self) -> DataType:
        return self.tile.dtype

    @property
    def T(self) -> TileHandle:
        """The same bytes, as the transpose."""
        tile = self.tile
        if tile.layout not in TRANSPOSED or tile.space not in (Space.UB, Space.L1):
            raise UnsupportedError(f"a tile in {tile.space} has no transposed view; transpose the one in L1")
        turned = replace(tile, capacity=tile.capacity[::-1], valid=tile.valid[::-1], layout=TRANSPOSED[tile.layout])
        return replace(self, tile=turned, extents=self.extents[::-1], corner=self.corner and self.corner[::-1])

    def view(self, dtype: object) -> TileHandle:
        """The same bytes as another dtype. Rows grow or shrink to match."""
        tile, new = self.tile, as_dtype(dtype)
        if tile.layout is Layout.DN:
            return self.T.view(new).T
        if tile.layout is not Layout.ND:
            raise UnsupportedError(f"only rows can be seen as another dtype, and this tile is {tile.layout.name}")
        room, length = (size * tile.dtype.itemsize for size in (tile.capacity[1], tile.valid[1]))
        require(equal(length % new.itemsize, 0), f"rows of {{}} bytes are not whole elements of {new}", length)
        valid = tile.valid[0], length // new.itemsize
        capacity = tile.capacity[0], _most(room // new.itemsize)
        return replace(self, tile=replace(tile, dtype=new, capacity=capacity, valid=valid), extents=valid)

    def __getitem__(self, key: Any) -> TileHandle:
        """Slices are cut short at the edge, as a tensor's are. An integer keeps its axis, with one element."""
        keys = key if isinstance(key, tuple) else (key,)
        if any(each is None or each is Ellipsis for each in keys):
            raise UnsupportedError("a tile always has two axes, so it takes slices and integers, not None or ...")
        if len(keys) > 2:
            raise BoundsError(f"a tile has two axes, but was given {len(keys)} indices")
        rows, cols = (*keys, slice(None), slice(None))[:2]
        if self.tile.layout is Layout.DN:
            return self.T[cols, rows].T
        (row, height), (col, width) = _part(rows, self.extents[0]), _part(cols, self.extents[1])
        if self.tile.layout is Layout.ND:
            return self._rows((row, col), (height, width))
        top, left = self.corner or (0, 0)
        return replace(self, extents=(height, width), corner=(top + row, left + col))

    def _rows(self, corner: Pair, valid: Pair) -> TileHandle:
        """Rows keep their pitch, so a part that starts further right ends past the tile, and the slot grows."""
        tile, recording = self.tile, recording_for("empty")
        (height, pitch), size, alignment = tile.capacity, self.dtype.itemsize, chip().memory(tile.space).alignment
        message = f"a part of a tile starts at a multiple of {alignment} bytes, but column {{}} is not at one"
        require(equal(corner[1] * size % alignment, 0), message, corner[1])
        rows = min(height, _most(valid[0]))
        cols = pitch if rows > 1 else min(pitch, align_up(_most(valid[1]), capacity_units(tile)[1]))
        offset = tile.offset + (corner[0] * pitch + corner[1]) * size
        part = replace(tile, capacity=(rows, cols), valid=valid, offset=offset)
        furthest = self.furthest + (last_start(corner[0], height) * pitch + last_start(corner[1], pitch)) * size
        declared = recording.tiles[tile.slot]
        declared.size = max(declared.size, align_up(furthest + part.nbytes, alignment))
        return replace(self, tile=part, extents=valid, furthest=furthest)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TraceError("a tile has no operators or items; use an instruction, as in tiles.add(c, a, b)")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __floordiv__ = __rfloordiv__ = __mod__ = __pow__ = __rpow__ = __matmul__ = __rmatmul__ = __neg__ = _refuse
    __and__ = __or__ = __xor__ = __invert__ = __abs__ = __setitem__ = __iter__ = __array_ufunc__ = _refuse

    def _refuse_to_read(self, *_: object) -> NoReturn:
        raise TraceError(
            "a tile's elements cannot be tested or read as numbers; use tiles.compare and tiles.select, "
            "or store the tile and read the tensor with item()"
        )

    # Python's defaults would take every tile as true, and as unequal to any number.
    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __int__ = __float__ = item = _refuse_to_read


def _part(key: Any, size: Expr) -> Pair:
    """The start and the extent of a slice."""
    if not isinstance(key, slice):
        index = as_expr(key)
        for limit in (less_equal(0, index), less_equal(index + 1, size)):
            require(limit, "index {} is out of range for a tile's axis of {}", index, size, failure=Failure.BOUNDS)
        return index, 1
    if key.step not in (None, 1):
        raise UnsupportedError(f"a slice of a tile has no step, but this one has {key.step}; use tiles.gather")
    start, stop = 0 if key.start is None else as_expr(key.start), size if key.stop is None else as_expr(key.stop)
    for end in (start, stop):
        require(less_equal(0, end), "a slice of a tile counts from its start, and {} is negative", end)
    extent, longest = extent_from(start, minimum(stop, size)), static_upper(stop - start)
    return start, extent if longest is None else minimum(extent, max(longest, 0))


def last_start(start: Expr, room: int) -> int:
    """The most that `start` can be, where a part that starts there has any elements."""
    return int(min(bounds(start)[1], room - 1 - (room - 1) % (known_factor(start) or 1)))


def _most(extent: Expr) -> int:
    """By its own form, or by the bounds of the loops and the branches around it."""
    symbols = symbols_in(extent)
    found = (facts().upper_bound(extent, symbols - {each}) for each in symbols)
    if math.isinf(most := min(bounds(each)[1] for each in (extent, *found) if each is not None)):
        raise CapacityError(
            f"a tile needs a constant bound on its extents, and {extent} has none; "
            "take a slice such as x[i : i + 128], or write min(n, 128)"
        )
    return max(1, int(most))


def space_named(name: object) -> Space:
    if not isinstance(name, str) or name not in Space.__members__:
        raise UnsupportedError(f"there is no on-chip space {name!r}; the spaces are {', '.join(Space.__members__)}")
    return Space[name]


def make_tile(
    recording: Recording,
    extents: Pair,
    dtype: DataType,
    space: Space,
    layout: Layout,
    room: tuple[int | None, int | None] = (None, None),
    copies: int | None = None,
    addresses: tuple[int, ...] = (),
) -> TileHandle:
    """Its capacity is the most that its extents can be, or `room`, rounded up as the layout needs."""
    trace, where = recording.trace, recording.trace.location()
    trace.use(*extents)
    tile = Tile(trace.name(f"line{where.line if where else 0}_{space}".lower()), space, dtype, (1, 1), extents, layout)
    axes = zip(room, extents, capacity_units(tile), strict=True)
    rows, cols = (align_up(given or _most(extent), unit) for given, extent, unit in axes)
    tile = replace(tile, capacity=(rows, cols))
    if tile.nbytes > (available := chip().memory(space).size):
        message = f"a {dtype} tile of {rows} x {cols} needs {tile.nbytes} bytes of {space}, which has {available}"
        raise CapacityError(f"{message}; use a smaller tile")
    recording.declare(tile.slot, space, tile.nbytes, checked_copies(copies), addresses)
    return TileHandle(tile, extents, trace.scope)


def checked_copies(copies: int | None) -> int | None:
    if copies is not None and (not isinstance(copies, int) or copies < 1):
        raise ShapeError(f"copies is a constant, 1 or more, not {copies}")
    return copies


def _usual_layout(space: Space, extents: Pair) -> Layout:
    """A column in UB lies as reductions write it. Otherwise it is the layout of the first record to write the space."""
    if space is Space.UB and extents[1] == 1 and extents[0] != 1:
        return Layout.DN
    return next(first.layouts[0] for each in chip().arch.instructions if space in (first := each.parameters[0]).spaces)


def empty(
    shape: Sequence[Any],
    dtype: object,
    space: str = "UB",
    *,
    layout: str | None = None,
    capacity: Sequence[int] | None = None,
    copies: int | None = None,
    addresses: Sequence[int] | None = None,
) -> Any:
    """A tile that holds nothing yet. It lasts to the end of the loop body or the branch that makes it.

    In "GM" it is a tensor that the block has to itself, which is how the cube and the vector cores pass values.
    """
    recording, element = recording_for("empty"), as_dtype(dtype)
    extents = as_dims(shape)  # As they are: simplifying a slice's extent may drop the bound that it shows.
    if capacity is not None:
        room = as_dims(capacity)
        if len(room) != len(extents) or not all(isinstance(size, int) for size in room):
            raise ShapeError(f"a capacity is a constant for each axis of {list(extents)}, not {list(room)}")
        for extent, size in zip(extents, room, strict=True):
            require(less_equal(extent, size), f"an extent of {{}} is past the capacity of {size}", extent)
    sizes = tuple(map(_most, extents if capacity is None else room))
    if space == "GM":
        if layout or addresses:
            raise UnsupportedError("a tile in GM is dense, and the compiler places it; drop layout= and addresses=")
        return _in_gm(recording, sizes, element, copies)[tuple(slice(from_expr(extent)) for extent in extents)]
    if len(extents) not in (1, 2):
        raise ShapeError(f"a tile on chip is a row or a matrix, not {list(extents)}")
    if layout is not None and layout not in Layout.__members__:
        raise UnsupportedError(f"there is no layout {layout!r}; the layouts are {', '.join(Layout.__members__)}")
    if isinstance(addresses, int):
        raise ShapeError(f"addresses has one for each copy; write addresses=[{addresses}]")
    places, memory = tuple(addresses or ()), space_named(space)
    if places and copies not in (None, len(places)):
        raise ShapeError(f"{len(places)} addresses are given for {copies} copies; give one for each")
    if any(not isinstance(place, int) or place < 0 or place % chip().memory(memory).alignment for place in places):
        raise UnsupportedError(
            f"addresses in {memory} are multiples of {chip().memory(memory).alignment}, not {places}"
        )
    valid, most = (1, *extents)[-2:], (1, *sizes)[-2:]
    chosen = Layout[layout] if layout else _usual_layout(memory, (valid[0], valid[1]))
    count = len(places) or copies
    return make_tile(recording, (valid[0], valid[1]), element, memory, chosen, (most[0], most[1]), count, places)


def _in_gm(recording: Recording, shape: tuple[int, ...], dtype: DataType, copies: int | None) -> Tensor:
    held = storage.compute(Empty(dtype, shape))
    assert held.cell
    size = _most(TensorType(dtype, shape).nbytes)
    recording.declare(recording.trace.value_of(held.cell).name, None, size, checked_copies(copies))
    return Tensor.from_storage(held)
