"""Instructions that move data between GM and the on-chip buffers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilefwk.dtypes import COMPUTED, DataType, bfloat16, bool_, float16, float32, int8, int32, uint8
from tilefwk.symbolic import align_up
from tilefwk.target.a2.limits import MAX_DMA_ROWS, MAX_DRAINED_COLUMNS, MAX_MATRIX_STRIDE, MAX_STRIP_GAP
from tilefwk.target.hardware import FRACTAL_ROWS, Layout, Pipe, Space, block_elements
from tilefwk.target.isa import meanings, views
from tilefwk.target.isa.record import Cost, Grain, Parameter, Reach, Record, Role, Rule, Traversal
from tilefwk.target.isa.rules import COLS, ROWS, Operands, capacity_at_most, same_extents

CUBE_INPUTS = (float16, bfloat16, float32, int8)

_MOVABLE = tuple(dtype for dtype in COMPUTED if dtype is not bool_)
_MAX_STRIDE = (1 << 31) - 1  # PTO-ISA holds strides in an int.
_MAX_GAP_BYTES = (1 << 32) - 1
_MAX_LOADED_COLUMNS = 65535  # Into L1.


def _lines(position: int, most: int | None = _MAX_STRIDE) -> Rule:
    """The rows of an ND window, or the columns of a DN one, do not overlap and are at most `most` elements apart."""

    def rule(operands: Operands) -> str | None:
        window = operands[position]
        count, length = window.extents if window.layout is Layout.ND else window.extents[::-1]
        if count == 1:
            return None
        if window.stride < length:
            return f"the GM stride {window.stride} is less than the {length} elements it steps over"
        if most and window.stride > (limit := min(most, _MAX_GAP_BYTES // window.dtype.itemsize)):
            return f"the GM stride is {window.stride} elements; the limit is {limit}"
        return None

    return rule


def _strips(operands: Operands) -> str | None:
    window = operands[1]
    width = block_elements(window.dtype)
    length, count = window.extents if window.layout is Layout.NZ else window.extents[::-1]
    gap = window.stride // width - align_up(length, FRACTAL_ROWS)
    if count > width and (window.stride % width or not 0 <= gap <= MAX_STRIP_GAP):
        return f"strips of fractals {window.stride} elements apart must leave a gap of 0 to {MAX_STRIP_GAP} blocks"
    return None


def _load(
    name: str, tile: Parameter, window: Parameter, dtypes: tuple[DataType, ...], cpp: str, **fields: Any
) -> Record:
    pairs = tuple((dtype, dtype) for dtype in dtypes)
    limits = (same_extents(0, 1), *fields.pop("limits", ()))
    return Record(name, Pipe.MTE2, (tile, window), pairs, meanings.copy, cpp, moves_only=True, limits=limits, **fields)


def _fractal_loads(fractal: Layout, plain: Layout) -> tuple[Record, ...]:
    tile = Parameter(Role.WRITE, (Space.L1,), layouts=(fractal,), grain=Grain.BLOCK)  # With zeros.
    window = Parameter(Role.READ, layouts=(plain,))
    packed_tile = Parameter(Role.WRITE, (Space.L1,), Reach.FRACTALS, (fractal,))
    packed_window = Parameter(Role.READ, (), Reach.FRACTALS, (fractal,))
    return (
        _load("load", tile, window, CUBE_INPUTS, _TLOAD, limits=(_lines(1, MAX_MATRIX_STRIDE),)),
        _load(
            "load_rows",
            tile,
            window,
            CUBE_INPUTS,
            "tw::load_rows({0}, {1})",
            views=views.as_nz,
            limits=(_lines(1, None),),
            cost=Cost(traversal=Traversal.ROWS),
        ),
        _load(
            "load", packed_tile, packed_window, CUBE_INPUTS, _TLOAD, views=views.whole_nz_fractals, limits=(_strips,)
        ),
    )


_TLOAD = "TLOAD({0}, {1})"
_SOURCE = Parameter(Role.READ)
_DESTINATION = Parameter(Role.WRITE)
_UB_LOAD = _load(
    "load",
    Parameter(Role.WRITE, (Space.UB,), grain=Grain.BLOCK),
    _SOURCE,
    _MOVABLE,
    _TLOAD,
    rules=(capacity_at_most(0, ROWS, MAX_DMA_ROWS),),
    limits=(_lines(1),),
)
_UB_STORE = Record(
    "store",
    Pipe.MTE3,
    (_DESTINATION, Parameter(Role.READ, (Space.UB,))),
    tuple((dtype, dtype) for dtype in _MOVABLE),
    meanings.copy,
    "TSTORE({0}, {1})",
    moves_only=True,
    rules=(capacity_at_most(1, ROWS, MAX_DMA_ROWS),),
    limits=(same_extents(0, 1), _lines(0)),
)
_ACCUMULATOR_STORE = Record(
    "store",
    Pipe.FIX,
    (_DESTINATION, Parameter(Role.READ, (Space.L0C,), layouts=(Layout.NZ,))),
    ((float32, float32), (float16, float32), (bfloat16, float32), (int32, int32)),
    meanings.copy,
    "TSTORE({0}, {1})",
    rules=(capacity_at_most(1, COLS, MAX_DRAINED_COLUMNS),),
    limits=(same_extents(0, 1), _lines(0)),
)

RECORDS = (
    _UB_LOAD,
    # One of several rows of a slot. They do not overlap, so they need no barrier between them.
    replace(
        _UB_LOAD,
        name="load_row",
        parameters=(replace(_UB_LOAD.parameters[0], in_parts=True), _SOURCE),
        rules=(capacity_at_most(0, ROWS, 1),),
    ),
    # A device packs the rows it prefetches, so any of the tile may be overwritten.
    replace(
        _UB_LOAD,
        name="prefetch",
        parameters=(Parameter(Role.WRITE, (Space.UB,), Reach.CAPACITY), _SOURCE),
        meaning=meanings.copy_to_corner,
        cpp="TPREFETCH({0}, {1})",
    ),
    *_fractal_loads(Layout.NZ, Layout.ND),
    *_fractal_loads(Layout.ZN, Layout.DN),
    _load(
        "load",
        Parameter(Role.WRITE, (Space.L1,), grain=Grain.BLOCK),
        _SOURCE,
        (float32, int32, float16),
        _TLOAD,
        rules=(capacity_at_most(0, ROWS, 1), capacity_at_most(0, COLS, _MAX_LOADED_COLUMNS)),
    ),
    _UB_STORE,
    # Atomic: it may meet others of its kind in GM, in any order. No rate is published, so it costs what a store does.
    replace(
        _UB_STORE,
        name="store_add",
        parameters=(Parameter(Role.UPDATE), _UB_STORE.parameters[1]),
        dtypes=((float32, float32), (int32, int32)),
        meaning=meanings.add_to,
        cpp="tw::store_add({0}, {1})",
        moves_only=False,
    ),
    _ACCUMULATOR_STORE,
    # The sums are rounded to the destination's dtype first. That the addition rounds to nearest even is assumed.
    replace(
        _ACCUMULATOR_STORE,
        name="store_add",
        parameters=(Parameter(Role.UPDATE), _ACCUMULATOR_STORE.parameters[1]),
        meaning=meanings.add_to,
        cpp="tw::store_add({0}, {1})",
    ),
    replace(_ACCUMULATOR_STORE, name="store_relu", meaning=meanings.rectify, cpp="tw::store_relu({0}, {1})"),
    replace(
        _ACCUMULATOR_STORE,
        name="store_scaled",
        parameters=(*_ACCUMULATOR_STORE.parameters, Parameter(Role.SCALAR)),
        dtypes=((float16, int32), *((dst, src) for dst in (int8, uint8) for src in (int32, float32))),
        meaning=meanings.scale_sums,
        cpp="tw::store_scaled<{mode}>({0}, {1}, {2})",
        modes={"plain": "ReluPreMode::NoRelu", "relu": "ReluPreMode::NormalRelu"},
        indices=True,
    ),
)
