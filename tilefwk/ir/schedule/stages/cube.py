"""Matmuls, and the moves of their operands and results."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import field, replace
from typing import Self

from tilefwk.dtypes import FLOAT8, DataType, TileOpFormat, accumulator_of, float32
from tilefwk.errors import Location
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, with_axis
from tilefwk.ir.graph import Tiling
from tilefwk.ir.graph.ops import BlockScaledMatmul
from tilefwk.ir.schedule.access import Access, listed
from tilefwk.ir.schedule.stages.base import NestStage, Stage, wrong_ranks
from tilefwk.symbolic import Expr, ceil_div, maximum
from tilefwk.target import FRACTAL_ROWS, SCALES_PER_FRACTAL, Core, Layout, square_fractal


@frozen
class Matrix:
    """An operand of the cube, over the batch axes, rows and columns. One of its last two strides is 1.

    NZ counts the other stride between strips of fractals, and starts `origin` rows and columns into its matrix.
    """

    access: Access
    format: TileOpFormat = TileOpFormat.ND
    transposed: bool = False  # Whether it is the rows that lie next to each other.
    origin: tuple[Expr, Expr] = (0, 0)

    @property
    def pitch(self) -> Expr:
        """The stride that is not 1."""
        return self.access.strides[-1 if self.transposed else -2]

    @property
    def staged_layout(self) -> Layout:
        """How it lies in L1."""
        return Layout.ZN if self.transposed else Layout.NZ

    def seen_as(self, dtype: DataType) -> Matrix:
        return replace(self, access=replace(self.access, dtype=dtype))

    def from_index(self, axis: int, start: Expr) -> Matrix:
        """What lies at `start` and beyond, on an axis that is counted from the end."""
        if self.format is TileOpFormat.NZ and axis >= -2:
            row, col = self.origin
            return replace(self, origin=(row + start, col) if axis == -2 else (row, col + start))
        return replace(self, access=self.access.from_index(axis, start))


@frozen
class CubeTiles:
    """How a matmul's result is cut up."""

    m: int  # A tile's capacity.
    n: int
    m_step: Expr  # How far a tile goes, which may be less, and settled only at run time.
    n_step: Expr
    kept: str = ""  # "a" or "b": that operand stays in L1, all of K deep, while a core works along the other.
    prefetched: bool = False  # Whether the vector cores of its launch pull the operands into L2 ahead of the cube.


@frozen
class CubeStage(NestStage):
    """`out[batch, m, n] = a[batch, m, k] @ b[batch, k, n] + bias[n]`, added up in L0C along the axes in `summed`."""

    batch: Dims
    m: Expr
    n: Expr
    k: Expr
    a: Matrix
    b: Matrix
    bias: Access | None
    out: Access
    tiling: Tiling = Tiling()
    location: Location | None = field(default=None, compare=False)
    summed: frozenset[int] = frozenset()  # Of the batch. `out` has a stride of 0 along them.
    sharers: tuple[tuple[Expr, Expr], ...] = ()  # Its index among the blocks that read each operand, and their number.
    tiles: CubeTiles | None = None
    resumes: Expr = 0  # Whether it adds to what `out` holds, which it can only in L0C.
    relu: bool = False  # Both act on the sums as they leave L0C, as in the graph's matmul.
    scale: float | None = None
    scales: tuple[Access, Access] | None = None  # Of the blocks of `a` and `b`, as in the graph's block-scaled matmul.

    kind = "matmul"
    core = Core.CUBE

    @property
    def cores_used(self) -> tuple[Core, ...]:
        return tuple(Core) if self.tiles and self.tiles.prefetched else (self.core,)

    @property
    def extents(self) -> Dims:
        return *self.batch, self.m, self.n, self.k

    @property
    def inner(self) -> frozenset[int]:
        return self.summed | {len(self.batch) + 2}

    @property
    def result_extents(self) -> Dims:
        return tuple(1 if axis in self.summed else extent for axis, extent in enumerate(self.extents[:-1]))

    @property
    def products(self) -> list[CubeStage]:
        """What it adds up, each as a matmul of its own. `a`, `b` and `k` speak only of the first."""
        return [self]

    @property
    def operands(self) -> list[tuple[Matrix, Dims]]:
        """A and B of each product in turn, with their rows and columns."""
        return [pair for each in self.products for pair in ((each.a, (self.m, each.k)), (each.b, (each.k, self.n)))]

    @property
    def sum_dtype(self) -> DataType:
        return float32 if self.scales else accumulator_of(self.a.access.dtype)

    @property
    def block(self) -> int:
        """How much of K shares a scale."""
        return BlockScaledMatmul.block(self.a.access.dtype)

    @property
    def k_unit(self) -> int:
        """What the cube takes K in whole multiples of."""
        return SCALES_PER_FRACTAL * self.block if self.scales else square_fractal(self.a.access.dtype)

    @property
    def tile_units(self) -> tuple[int, int]:
        """What its tiles' rows and columns start on. Narrow floats that run along K need no square fractals."""
        dtype = self.a.access.dtype
        is_narrow = bool(self.scales) or dtype in FLOAT8
        m, n = (
            FRACTAL_ROWS if is_narrow and along_k and matrix.format is TileOpFormat.ND else square_fractal(dtype)
            for matrix, along_k in ((self.a, not self.a.transposed), (self.b, self.b.transposed))
        )
        return m, n

    @property
    def gives_sums(self) -> bool:
        """Whether its result is just what L0C held, so that other products can be added to it."""
        return not self.relu and self.scale is None and self.out.dtype is self.sum_dtype

    @property
    def footprints(self) -> list[Access]:
        (*a, a_m, a_k), (*b, b_k, b_n) = self.a.access.strides, self.b.access.strides
        strides = [(*a, a_m, 0, a_k), (*b, 0, b_n, b_k), *[(0,) * len(a) + (0, 1, 0)] * bool(self.bias)]
        found = [replace(access, strides=each) for access, each in zip(self.reads, strides, strict=False)]
        if self.scales:  # No stride says how they go along K, so each line of them is taken as a table.
            (left, right), span = self.scales, ceil_div(maximum(1, self.k), self.k_unit) * SCALES_PER_FRACTAL
            found.append(replace(left, strides=(left.strides[0], 0, 0), span=span))
            found.append(replace(right, strides=(0, right.strides[1], 0), span=span))
        return [*found, replace(self.out, strides=(*self.out.strides, 0))]

    def part(self, axis: int, start: Expr, extent: Expr) -> Self:
        return replace(self._part(axis, start, extent), scales=self._scales_from(axis, start))

    def _scales_from(self, axis: int, start: Expr) -> tuple[Access, Access] | None:
        """A stage that has scales has no batch. A part of K must start at a multiple of `k_unit`."""
        if self.scales is None:
            return None
        left, right = self.scales
        if axis == 2:
            return left.from_index(1, start // self.block), right.from_index(0, start // self.block)
        return (left.from_index(0, start), right) if axis == 0 else (left, right.from_index(1, start))

    def _part(self, axis: int, start: Expr, extent: Expr) -> Self:
        a, b, bias, out = self.a, self.b, self.bias, self.out
        match axis - len(self.batch):
            case 0:
                return replace(self, m=extent, a=a.from_index(-2, start), out=out.from_index(-2, start))
            case 1:
                bias = bias and bias.from_index(-1, start)
                return replace(self, n=extent, b=b.from_index(-1, start), bias=bias, out=out.from_index(-1, start))
            case 2:
                return replace(self, k=extent, a=a.from_index(-1, start), b=b.from_index(-2, start))
        a, b = (matrix.from_index(axis - len(self.batch) - 2, start) for matrix in (a, b))
        return replace(self, batch=with_axis(self.batch, axis, extent), a=a, b=b, out=out.from_index(axis, start))

    @property
    def reads(self) -> list[Access]:
        return [self.a.access, self.b.access, *([self.bias] if self.bias else []), *(self.scales or ())]

    @property
    def writes(self) -> list[Access]:
        return [self.out]

    def listing(self) -> Iterator[str]:
        product = f"{self.a.access} @ {self.b.access}" + (f" + {self.bias}" if self.bias else "")
        product += f" in blocks scaled by {listed(self.scales)}" if self.scales else ""
        product = f"relu({product})" if self.relu else product
        product = product if self.scale is None else f"({product}) * {self.scale}"
        summed = f" summed {sorted(self.summed)}" if self.summed else ""
        resumed = "" if self.resumes == 0 else f" + itself if {self.resumes}"
        yield f"cube [{listed(self.extents)}]{summed}: {self.out} {'+' * self.out.adds}= {product}{resumed}"

    def problems(self) -> Iterator[str]:
        yield from wrong_ranks((self.a.access, self.b.access, self.out), len(self.batch) + 2)
        yield from wrong_ranks([self.bias] if self.bias else [], 1)
        yield from wrong_ranks(self.scales or (), len(self.batch) + 2)
        if self.scales and (self.batch or self.bias):
            yield "a block-scaled matmul has no batch and no bias"
        if len(dtypes := {self.a.access.dtype, self.b.access.dtype}) > 1 and dtypes != set(FLOAT8):
            yield f"the cube cannot multiply {self.a.access.dtype} by {self.b.access.dtype}"
        for matrix in (self.a, self.b):
            if matrix.access.strides[-2 if matrix.transposed else -1] != 1:
                yield f"the {'columns' if matrix.transposed else 'rows'} of {matrix.access} are not contiguous"
        if any(axis >= len(self.batch) or self.out.strides[axis] != 0 for axis in self.summed):
            yield f"{self.out} varies along an axis that is summed"
        if self.out.strides[-1] != 1 and self.n != 1:
            yield f"the rows of {self.out} are not contiguous"


@frozen
class CubeMove(Stage):
    """Take a whole matrix from GM to its place in L1, or from its place in L0C to GM."""

    rows: Expr
    cols: Expr
    source: Matrix
    out: Access
    tiling: Tiling = Tiling()
    location: Location | None = field(default=None, compare=False)

    kind = "move"
    core = Core.CUBE

    @property
    def reads(self) -> list[Access]:
        return [self.source.access]

    @property
    def writes(self) -> list[Access]:
        return [self.out]

    def listing(self) -> Iterator[str]:
        yield f"cube [{self.rows}, {self.cols}]: {self.out} = {self.source.access}"

    def problems(self) -> Iterator[str]:
        return wrong_ranks((self.source.access, self.out), 2)
