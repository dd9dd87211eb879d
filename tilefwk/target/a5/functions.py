"""The record of a vector function, which is made from its steps."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tilefwk.dtypes import Array, DataType, bfloat16, float16, float32
from tilefwk.errors import UnsupportedError
from tilefwk.numerics import widen
from tilefwk.target.a5 import channels, vector
from tilefwk.target.a5.costs import cost_of_function
from tilefwk.target.hardware import Layout, Pipe, Space
from tilefwk.target.isa import functions
from tilefwk.target.isa.functions import LaneStep
from tilefwk.target.isa.record import FUSED, Parameter, Record, Role, Rule
from tilefwk.target.isa.rules import COLS, ROWS, Operands, same_extent, same_extents, single

_BUILTINS = {"log": "vln", "fill": "vdup"}


class _OperandKind(enum.Enum):
    WHOLE = "whole"
    ROW = "row"
    COLUMN = "column"
    SCALAR = "scalar"
    FRACTALS = "fractals"


_WRITTEN = dict.fromkeys(functions.REDUCING, _OperandKind.COLUMN) | {functions.FRACTALS: _OperandKind.FRACTALS}


def record_of(text: str, dtypes: Sequence[DataType | None]) -> Record:
    """`dtypes` are those of the operands, with None for a scalar."""
    steps = functions.parse_function(text, len(dtypes))
    uses, typed = _uses(steps, dtypes), {f"x{position}": dtype for position, dtype in enumerate(dtypes)}
    read, written = {name for step in steps for name in step.arguments}, {step.result for step in steps}

    def parameter(name: str) -> Parameter:
        if uses[name] is _OperandKind.SCALAR:
            return Parameter(Role.SCALAR)
        if uses[name] is _OperandKind.FRACTALS:
            return channels.FRACTALS
        role = Role.READ if name not in written else Role.UPDATE if name in read else Role.WRITE
        return Parameter(role, (Space.UB,), layouts=(Layout.DN if uses[name] is _OperandKind.COLUMN else Layout.ND,))

    whole = [name for name, use in uses.items() if use is _OperandKind.WHOLE]
    loads = [name for name, use in uses.items() if name in read and use in (_OperandKind.WHOLE, _OperandKind.ROW)]
    moved = [typed[name] for name in (*loads, *(name for name in whole if name in written))]
    planes = [step for step in steps if step.name == functions.HALF_PLANE]
    return Record(
        FUSED,
        Pipe.V,
        tuple(map(parameter, uses)),
        (tuple(dtype for dtype in dtypes if dtype),),
        partial(_run, steps, whole[0]),
        "\n".join(_cpp(steps, uses, loads, whole[0])),
        modes={text: ""},
        scalar_dtype=float32,
        rules=(_fractals_of_short_rows,) * (_OperandKind.FRACTALS in uses.values()),
        limits=(*_limits(list(uses.values())), *(partial(_is_exact, step, whole[0]) for step in planes)),
        cost=cost_of_function([step.name for step in steps], moved),
    )


def _uses(steps: Sequence[LaneStep], dtypes: Sequence[DataType | None]) -> dict[str, _OperandKind]:
    """Of each operand, in order."""
    found: dict[str, set[_OperandKind]] = {f"x{position}": set() for position in range(len(dtypes))}
    for result, name, arguments in steps:
        kinds = [_OperandKind(name) if name in functions.SPREADING else _OperandKind.WHOLE for _ in arguments]
        scalars = functions.SCALARS.get(name, 0)
        kinds[len(kinds) - scalars :] = [_OperandKind.SCALAR] * scalars
        for value, use in (*zip(arguments, kinds, strict=True), (result, _WRITTEN.get(name, _OperandKind.WHOLE))):
            found.get(value, set()).add(use)
    allowed: dict[_OperandKind, tuple[DataType | None, ...]] = {
        _OperandKind.COLUMN: (float32,),
        _OperandKind.SCALAR: (None,),
        _OperandKind.FRACTALS: (float16, bfloat16),
    }
    for (name, uses), dtype in zip(found.items(), dtypes, strict=True):
        if len(uses) != 1 or dtype not in allowed.get(next(iter(uses)), (float16, bfloat16, float32)):
            raise UnsupportedError(f"{name} of a vector function must have one use, and a float dtype that suits it")
    if {_OperandKind.WHOLE} not in found.values():
        raise UnsupportedError("a vector function must read or write a whole tile")
    return {name: uses.pop() for name, uses in found.items()}


def _limits(uses: Sequence[_OperandKind]) -> Iterator[Rule]:
    whole = [position for position, use in enumerate(uses) if use in (_OperandKind.WHOLE, _OperandKind.FRACTALS)]
    yield same_extents(*whole)
    for position, use in enumerate(uses):
        if use in (_OperandKind.ROW, _OperandKind.COLUMN):
            along, across = (COLS, ROWS) if use is _OperandKind.ROW else (ROWS, COLS)
            yield from (single(position, across), same_extent(whole[0], along, position, along))


def _fractals_of_short_rows(operands: Operands) -> str | None:
    return None if functions.has_short_rows(operands) else f"fractals take rows of at most {functions.SHORT_ROW}"


def _is_exact(plane: LaneStep, whole: str, operands: Operands) -> str | None:
    tile, start, down, across = (operands[int(name[1:])] for name in (whole, *plane.arguments[2:]))
    reach = abs(start) + abs(down) * tile.valid[0] + abs(across) * tile.valid[1]
    if reach < functions.EXACT_PLANE and all(each == int(each) for each in (start, down, across)):
        return None
    return f"a half-plane takes whole numbers that stay below 2**24 over the tile, not {start}, {down} and {across}"


def _half_plane(dst: Array, value: Array, other: float, start: float, down: float, across: float) -> None:
    rows, cols = np.ogrid[: dst.shape[0], : dst.shape[1]]
    dst[...] = np.where(start + down * rows + across * cols > 0, value, np.float32(other))


def _exp_of_sub(dst: Array, a: Array, b: Array) -> None:
    _MEANINGS["exp"](dst, a - b)


_MEANINGS = {
    record.name: record.meaning for record in vector.RECORDS if any(row[0] is float32 for row in record.dtypes)
}
_MEANINGS |= {functions.HALF_PLANE: _half_plane, functions.EXP_OF_SUB: _exp_of_sub}


def _run(steps: Sequence[LaneStep], whole: str, *arguments: Any) -> None:
    operands = {f"x{position}": operand for position, operand in enumerate(arguments[:-1])}
    values = {name: np.array(widen(each)) if isinstance(each, np.ndarray) else each for name, each in operands.items()}
    stores: list[tuple[Array, Array]] = []
    for result, name, names in steps:
        sources = [values[each] for each in names]
        if name in functions.SPREADING:
            values[result] = np.broadcast_to(sources[0], operands[whole].shape)
        elif name in functions.ROUNDING:
            values[result] = widen(sources[0].astype(DataType(name).numpy))
        elif name not in ("", functions.FRACTALS):
            value = np.empty(operands[result if name in functions.REDUCING else whole].shape, np.float32)
            _MEANINGS[name](value, *sources)
            sources = [value]
        if result in operands:
            stores.append((operands[result], sources[0]))
        else:
            values.setdefault(result, sources[0])
    for tile, value in stores:
        channels.copy_with_zeros(tile, value)


def _cpp(
    steps: Sequence[LaneStep], uses: Mapping[str, _OperandKind], loads: Sequence[str], whole: str
) -> Iterator[str]:
    """A format string. No name of the author's starts with `tw_`, so those can be bound before any is hidden."""
    sums = [step for step in steps if step.name in functions.REDUCING]
    columns = [step for step in steps if step.name == "column"]
    temporaries = [step.result for step in steps if step.result not in uses and step.name != "row"]
    aliases = {step.result: step.arguments[0] for step in steps if step.name == "row"}

    def named(value: str) -> str:
        return f"tw_{value}" if uses.get(value) is _OperandKind.SCALAR else aliases.get(value, value)

    def place(name: str) -> str:
        return f"tw_{name}, " + ("col" if uses[name] is _OperandKind.ROW else f"row * tw_{name}_pitch + col")

    def computed(step: LaneStep) -> str:
        listed = ", ".join(map(named, step.arguments))
        if step.name in functions.ROUNDING:
            return (
                f"tw::lanes::round<{'half' if step.name == 'float16' else 'bfloat16_t'}>({step.result}, {listed}, on);"
            )
        if step.name in functions.REDUCING:
            return f"{step.result}.add({listed}, each, is_partial, on);"
        if step.name == functions.FRACTALS:
            return f"{step.result}.add({listed}, each, tw_registers, on);"
        if step.name == functions.HALF_PLANE:
            return f"{step.result}_plane.select({step.result}, {named(step.arguments[0])}, row, col, on);"
        if step.name == functions.EXP_OF_SUB:
            return f"vexpdif({step.result}, {listed}, on, PART_EVEN);"
        if not step.name:
            return f"tw::lanes::store({listed}, {place(step.result)}, on);"
        return f"{_BUILTINS.get(step.name, f'v{step.name}')}({step.result}, {listed}, on, MODE_ZEROING);"

    def scalars(plane: LaneStep) -> str:
        return ", ".join(map(named, plane.arguments[1:]))

    planes = [step for step in steps if step.name == functions.HALF_PLANE]
    fractals = [name for name, use in uses.items() if use is _OperandKind.FRACTALS]
    counted = {name for step in planes for name in step.arguments[2:]}
    matrices = [
        f"{{{name[1:]}}}" for name, use in uses.items() if use not in (_OperandKind.SCALAR, _OperandKind.COLUMN)
    ]

    yield "{{"
    for position, (name, use) in enumerate(uses.items()):
        if use is _OperandKind.SCALAR:
            yield f"    const {'int32_t' if name in counted else 'float'} tw_{name} = {{{position}}};"
            continue
        side = {_OperandKind.WHOLE: "Cols", _OperandKind.FRACTALS: "Rows"}.get(use)
        pitch = f" constexpr int tw_{name}_pitch = decltype({{{position}}})::{side};" if side else ""
        yield f"    const auto tw_{name} = {{{position}}}.data();{pitch}"
    yield f"    const uint16_t tw_rows = {{{whole[1:]}}}.GetValidRow();"
    yield f"    const uint32_t tw_cols = {{{whole[1:]}}}.GetValidCol();"
    yield f"    constexpr int tw_short = tw::lanes::SHORT_ROW<{', '.join(f'decltype({each})' for each in matrices)}>;"
    yield f"    {'TW_SHORT_ROWS' if fractals else 'TW_ANY_ROWS'}(__VEC_SCOPE__ {{{{"
    yield f"        tw::lanes::Floats {', '.join([*loads, *temporaries])};"
    yield from (f"        tw::lanes::Plane {step.result}_plane({scalars(step)});" for step in planes)
    # A short row's masks are made once, as in the vendor's loops that its price is checked against.
    yield "        uint32_t rest = (tw_cols + 63) % 64 + 1;"
    yield "        vector_bool all = pset_b32(PAT_ALL), last = plt_b32(rest, POST_UPDATE);"
    yield "        for (uint16_t row = 0; row < tw_rows; ++row) {{"
    yield "            uint32_t left = tw_cols;"
    yield from (f"            vlds({step.result}, tw_{step.arguments[0]}, row, BRC_B32);" for step in columns)
    yield from (
        f"            tw::lanes::Total<tw::lanes::{step.name[4:].upper()}, (tw_short > 0)> {step.result};"
        for step in sums
    )
    for name in fractals:
        kind = f"tw::lanes::Fractals<decltype({{{name[1:]}}})::DType>"
        yield f"            {kind} {name}(tw_{name}, tw_{name}_pitch, row, tw_cols);"
    yield f"            TW_UNROLL({'4' if sums else 'tw_short ? 4 : 1'})"
    yield "            for (uint16_t each = 0; each < tw_registers; ++each) {{"
    yield "                const uint32_t col = each * 64;"
    yield "                const bool is_partial = tw_ragged && each + 1 == tw_registers;"
    yield "                vector_bool on = all;"
    yield "                if constexpr (!tw_short) on = plt_b32(left, POST_UPDATE); else if (is_partial) on = last;"
    yield from (f"                tw::lanes::load({name}, {place(name)}, on);" for name in loads)
    yield from (f"                {computed(step)}" for step in steps if step.name not in functions.SPREADING)
    yield "            }}"
    yield from (f"            {step.result}.store(tw_{step.result}, row);" for step in sums)
    yield from ("        }}", "    }})", "}}")


# The one step that no instruction of A2 has, as an instruction of its own.
_PLANE = record_of("t0 = half_plane(x1, x2, x3, x4, x5); x0 = t0", (float32, float32, None, None, None, None))
RECORDS = (replace(_PLANE, name="select_plane", meaning=_half_plane, modes=None, in_place=(1,)),)
