"""The function for an instruction. One serves them all, since a record says what its instruction takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from tilefwk.dtypes import DataType, TileOpFormat, as_dtype
from tilefwk.errors import DTypeError, ShapeError, TraceError, UnsupportedError
from tilefwk.frontend.ops.core import as_tensor
from tilefwk.frontend.trace import paths
from tilefwk.frontend.trace.guards import proves, require, simplify
from tilefwk.frontend.trace.recorder import ESCAPED
from tilefwk.frontend.values import storage
from tilefwk.frontend.values.scalar import as_expr, resolved, scalar_kind
from tilefwk.frontend.values.storage import LogicalTensor
from tilefwk.frontend.values.variables import is_tensor
from tilefwk.frozen import frozen
from tilefwk.ir.common import Scalar
from tilefwk.ir.graph import Value
from tilefwk.ir.tile import Instruction, Layout, Operand, Tile, Window
from tilefwk.numerics import Rounding
from tilefwk.runtime.nested_call import float_operand
from tilefwk.symbolic import Expr, all_of, any_of, bounds, equal, less, less_equal, minimum
from tilefwk.target import ARCHITECTURES, BLOCK_BYTES, Architecture, Space, block_elements, square_fractal
from tilefwk.target.isa.record import Parameter, Record, Role
from tilefwk.target.isa.rules import COLS, ROWS, Agreement, extents_of
from tilefwk.tiles.handles import TRANSPOSED, Pair, TileHandle, last_start, make_tile, space_named
from tilefwk.tiles.recording import Issue, Recording, chip, recording_for

_SUMMED_AXIS = {Space.L0A: COLS, Space.L0B: ROWS}


@frozen
class _TensorOperand:
    """A view of a tensor, as a window that does not know its buffer and offset yet."""

    window: Window
    held: LogicalTensor

    @property
    def extents(self) -> Pair:
        return self.window.extents

    @property
    def dtype(self) -> DataType:
        return self.window.dtype

    @property
    def T(self) -> _TensorOperand:
        turned = replace(self.window, extents=self.extents[::-1], layout=TRANSPOSED[self.window.layout])
        return replace(self, window=turned)

    def __repr__(self) -> str:
        return f"<{self.dtype} {list(self.extents)} {self.window.layout.name} in GM>"


_Matrix: TypeAlias = TileHandle | _TensorOperand
_Argument: TypeAlias = _Matrix | Scalar


def instruction_function(name: str) -> Callable[..., Any]:
    def issue(*operands: Any, mode: str | None = None, dtype: object = None, copies: int | None = None) -> Any:
        recording = recording_for(name)
        if operands and isinstance(operands[-1], str):
            sources = [_argument(recording, name, each) for each in operands[:-1]]
            element = None if dtype is None else as_dtype(dtype)
            made = _destination(recording, name, sources, space_named(operands[-1]), element, copies)
            _issue(recording, name, [made, *sources], mode)
            return made
        if dtype is not None or copies is not None:
            raise TraceError(f'dtype= and copies= are for a destination that {name} makes, as in {name}(x, "UB")')
        _issue(recording, name, [_argument(recording, name, each) for each in operands], mode)
        return operands[0]

    issue.__name__ = issue.__qualname__ = name
    issue.__doc__ = (
        f"Takes {_usages(name, *ARCHITECTURES.values())}. A space's name at the end stands for a new destination there."
    )
    return issue


def _given(record: Record) -> tuple[Parameter, ...]:
    return tuple(parameter for parameter in record.parameters if parameter.role is not Role.SCRATCH)


def _for_other_cores(recording: Recording, name: str, given: list[_Argument]) -> list[_Argument]:
    """The operands of an instruction that writes another core's memory. Both vector cores have one tile for theirs."""
    remote = sum(each.is_remote for record in chip().arch.instructions.named(name)[:1] for each in record.parameters)
    if not remote or not given or not isinstance(dst := given[0], TileHandle):
        return given
    declared = recording.tiles[dst.tile.slot]
    declared.is_remote = True
    if dst.corner:  # Rows of fractals are a block apart.
        (row, col), tile = dst.corner, dst.tile
        require(equal(col, 0), f"{name} takes whole rows of a tile in fractals, not those from column {{}}", col)
        part = replace(tile, valid=dst.extents, offset=tile.offset + row * BLOCK_BYTES)
        declared.size = max(declared.size, tile.nbytes + last_start(row, tile.capacity[0]) * BLOCK_BYTES)
        dst = replace(dst, tile=part, corner=None)
    return [*[dst] * remote, *given[1:]]


def _usages(name: str, *archs: Architecture) -> str:
    records = (record for arch in archs for record in arch.instructions.named(name))
    written = (_given(record)[max(0, sum(each.is_remote for each in record.parameters) - 1) :] for record in records)
    usages = (f"({', '.join(map(str, each))})" for each in written)
    return " or ".join(dict.fromkeys(usages))


# Arguments


def _argument(recording: Recording, name: str, value: Any) -> _Argument:
    if isinstance(value, TileHandle):
        if value.scope not in recording.trace.scopes:
            raise TraceError(ESCAPED.partition(";")[0].format("this tile") + "; make it before, with tiles.empty")
        return value
    if is_tensor(value):
        return _tensor_operand(as_tensor(value)._held)
    if (kind := scalar_kind(value := resolved(value))) is None:
        raise DTypeError(f"{name} takes tiles, tensors and numbers, not a {type(value).__name__}")
    return float_operand(f"a scalar of {name}", value) if kind is float else as_expr(value)


def _tensor_operand(held: LogicalTensor) -> _TensorOperand:
    *batch, rows, cols = (1, 1, *held.type.shape)
    down, across = (0, 1, *held.strides)[-2:]
    if any(size != 1 for size in batch):
        raise ShapeError(f"an instruction takes a row or a matrix, not {list(held.type.shape)}; index the other axes")
    if any(size != 1 and isinstance(step, int) and step <= 0 for size, step in ((rows, down), (cols, across))):
        raise UnsupportedError(
            f"a transfer goes forwards through memory, and this view has strides {list(held.strides)}; "
            "load the elements as they lie, and reverse or repeat them on chip"
        )
    stride: Expr
    if held.format is TileOpFormat.NZ:
        layout, stride = Layout.NZ if across == 1 else Layout.ZN, 0
    elif cols == 1 and rows != 1 and down == 1:
        layout, stride = Layout.DN, rows
    elif across == 1 or cols == 1:
        layout, stride = Layout.ND, cols if rows == 1 else down
    elif down == 1:
        layout, stride = Layout.DN, across
    else:
        raise UnsupportedError(
            f"a transfer needs rows or columns with no gaps, and this view has strides {list(held.strides)}; "
            "load a dense part, and pick from it with tiles.gather"
        )
    return _TensorOperand(Window("", held.dtype, 0, (rows, cols), stride, layout), held)


def _operand(argument: _Argument) -> Operand:
    if isinstance(argument, TileHandle):
        return argument.tile
    return argument.window if isinstance(argument, _TensorOperand) else argument


def _is_column(argument: _Argument) -> bool:
    return isinstance(operand := _operand(argument), Tile | Window) and (
        operand.layout is Layout.DN and extents_of(operand)[COLS] == 1
    )


def _overloads(name: str, arguments: Sequence[_Argument], first: int) -> Iterator[tuple[Record, list[_Argument]]]:
    """The records that take these from parameter `first` on, and the arguments as each would take them.

    A column has the bytes of a row, and passes for one where it must. A record that takes positions gets a corner.
    """
    as_rows = [each.T if isinstance(each, _Matrix) and _is_column(each) else each for each in arguments]
    for given in (list(arguments), as_rows):
        for record in chip().arch.instructions.named(name):
            parameters, taken = _given(record)[first:], given
            if record.indices and len(given) + 2 == len(parameters) and isinstance(last := given[-1], TileHandle):
                taken = [*given, *(last.corner or (0, 0))]
            elif any(isinstance(each, TileHandle) and each.corner for each in given):
                continue
            if len(taken) == len(parameters) and all(map(Parameter.accepts, parameters, map(_operand, taken))):
                yield record, taken


def _mismatch(name: str, arguments: Sequence[object]) -> UnsupportedError:
    if not (usages := _usages(name, chip().arch)):
        return UnsupportedError(f"{chip().arch.name} chips have no instruction {name}; give the kernel another target")
    hint = ""
    if any(isinstance(each, TileHandle) and each.corner for each in arguments):
        hint = "; only extract takes a part of a tile that is in fractals"
    elif all(len(arguments) < len(_given(record)) for record in chip().arch.instructions.named(name)):
        hint = '; give the destination first, or a space for a new one last, such as "UB"'
    elif scalar_kind(arguments[-1]) and _usages(f"{name}s", chip().arch):
        hint = f"; {name}s takes a number"
    return UnsupportedError(f"{name} takes {usages}, but got ({', '.join(map(str, arguments))}){hint}")


def _dtypes(arguments: Sequence[_Argument]) -> tuple[DataType, ...]:
    return tuple(each.dtype for each in arguments if isinstance(each, _Matrix))


def _no_dtypes(name: str, found: Sequence[object], records: Sequence[Record]) -> DTypeError:
    rows = dict.fromkeys(f"({', '.join(map(str, each))})" for record in records for each in record.dtypes)
    return DTypeError(f"{name} has no form for ({', '.join(map(str, found))}); it takes {', '.join(rows)}")


def _agreements(record: Record) -> Iterator[tuple[tuple[int, int], tuple[int, int] | None]]:
    return (pair for rule in record.limits if isinstance(rule, Agreement) for pair in rule.pairs)


# A new destination


def _destination(
    recording: Recording, name: str, sources: list[_Argument], space: Space, dtype: DataType | None, copies: int | None
) -> TileHandle:
    overloads = [each for each in _overloads(name, sources, 1) if space in each[0].parameters[0].spaces]
    if not overloads:
        raise _mismatch(name, [f"<a new tile in {space}>", *sources])
    found = _dtypes(sources)
    options = [
        (record, taken, each[0])
        for record, taken in overloads
        for each in record.dtypes
        if each[1:] == found and dtype in (None, each[0])
    ]
    if not options:
        raise _no_dtypes(name, [dtype or "any", *found], [record for record, _ in overloads])
    if dtype is None and len(choices := dict.fromkeys(str(each[2]) for each in options if each[0].modes)) > 1:
        raise DTypeError(f"{name} cannot tell the dtype of its destination; give dtype=, one of {', '.join(choices)}")
    is_row = any(isinstance(each, _TensorOperand) and len(each.held.type.shape) == 1 for each in sources)
    record, taken, dtype = min(
        options, key=lambda each: (each[2] not in found, is_row and Layout.ND not in each[0].parameters[0].layouts)
    )
    if record.parameters[0].role is not Role.WRITE:
        raise UnsupportedError(f"{name} reads its destination, so it cannot make one; pass it first")
    if not found:
        raise ShapeError(f"{name} cannot tell the shape of its destination; make that with tiles.empty")
    (rows, height), (cols, width) = (_extent_for(name, record, taken, axis) for axis in (ROWS, COLS))
    layout = record.parameters[0].layouts[0]
    made = make_tile(recording, (rows, cols), dtype, space, layout, (height, width), copies)
    return made if taken[0] is sources[0] else made.T


def _extent_for(name: str, record: Record, sources: list[_Argument], axis: int) -> tuple[Expr, int | None]:
    """The extent that the record's limits demand of its destination, and the capacity of the tile that has it too."""
    for first, second in _agreements(record):
        if (0, axis) in (first, second):
            if (other := second if first == (0, axis) else first) is None:
                return 1, None
            source = sources[other[0] - 1]
            assert isinstance(source, _Matrix)
            is_tile = isinstance(source, TileHandle)
            return source.extents[other[1]], _operand(source).capacity[other[1]] if is_tile else None  # type: ignore[union-attr]
    if record.indices and isinstance(sources[0], TileHandle):
        return sources[0].extents[axis], None
    raise ShapeError(f"{name} cannot tell the shape of its destination; make that with tiles.empty")


# Issuing


def _issue(recording: Recording, name: str, given: list[_Argument], mode: str | None) -> None:
    given = _for_other_cores(recording, name, given)
    overloads = list(_overloads(name, given, 0))
    if not overloads:
        raise _mismatch(name, given)
    record, arguments = next((each for each in overloads if _dtypes(given) in each[0].dtypes), overloads[0])
    if _dtypes(given) not in record.dtypes:
        raise _no_dtypes(name, _dtypes(given), [each for each, _ in overloads])
    if mode is None:
        mode = Rounding.RINT.value if Rounding.RINT.value in (record.modes or ()) else ""
    operands = list(map(_operand, arguments))
    matrices = [each for each in arguments if isinstance(each, _Matrix)]
    has_elements = all_of(*(simplify(less(0, extent)) for each in matrices for extent in each.extents))
    _require_agreements(record, operands)
    if not record.indices:
        _check_constants(name, operands, matrices[-1].dtype)
    if record.indices and isinstance(dst := arguments[0], TileHandle) and isinstance(src := arguments[1], TileHandle):
        corner = [each for each in arguments[2:] if isinstance(each, Expr)]
        if len(corner) == 2 and src.tile.space is Space.L1:
            _note_extract(recording, dst.tile, src, (corner[0], corner[1]), len(given) < len(arguments))
    views = [
        _view(recording, argument.held, parameter.role is not Role.READ)
        for parameter, argument in zip(record.parameters, arguments, strict=False)
        if isinstance(argument, _TensorOperand)
    ]
    if record.scratch:
        dtype, capacity = record.scratch(operands)
        operands.append(make_tile(recording, capacity, dtype, Space.UB, Layout.ND).tile)
    if has_elements != 0:
        instruction = Instruction(name, tuple(operands), mode, recording.trace.location())
        recording.add(Issue(instruction, has_elements), *views)


def _check_constants(name: str, operands: Sequence[Operand], dtype: DataType) -> None:
    for value in operands if dtype.is_integer else ():
        if isinstance(value, int) and not dtype.limits[0] <= value <= dtype.limits[1]:
            raise DTypeError(f"{name}: {value} does not fit in {dtype}, which holds {list(dtype.limits)}")


def _require_agreements(record: Record, operands: Sequence[Operand]) -> None:
    """Extents that must be equal become guards, since a device would not check them."""
    for (position, axis), other in _agreements(record):
        mine = extents_of(operands[position])[axis]
        theirs = extents_of(operands[other[0]])[other[1]] if other else 1
        rule = f"operand {other[0]} has {{}} {('rows', 'columns')[other[1]]}" if other else "must have {}"
        message = f"{record.name}: operand {position} has {{}} {('rows', 'columns')[axis]}, but {rule}"
        require(equal(mine, theirs), message + "; they must agree" * bool(other), mine, theirs)


def _note_extract(recording: Recording, dst: Tile, src: TileHandle, corner: Pair, is_sliced: bool) -> None:
    """The source needs room for the destination's whole capacity, and zeros after the end of K."""
    tile, side = src.tile, square_fractal(src.dtype)
    for axis, start in enumerate(corner):
        end, whole = start + dst.valid[axis], tile.valid[axis]
        if is_sliced:
            message = "extract: the destination has an extent of {}, but the source {}; they must agree"
            require(equal(dst.valid[axis], src.extents[axis]), message, dst.valid[axis], src.extents[axis])
        else:
            require(less(end - 1, whole), "extract: the part ends at {}, past the source's {}", end, whole)
        require(equal(start % side, 0), f"extract: a part starts at a multiple of {side}, not at {{}}", start)
        key = tile.slot, axis if tile.layout is Layout.NZ else 1 - axis
        reach = last_start(start, tile.capacity[axis]) // side * side + dst.capacity[axis]
        recording.reach[key] = max(recording.reach.get(key, 0), reach)
        if _SUMMED_AXIS.get(dst.space) == axis:
            recording.summed[tile.slot].add(key[1])
            if recording.tiles[tile.slot].is_remote and (key[1], block_elements(src.dtype)) != (COLS, side):
                message = f"extract: an inserted tile's K is not padded, so must be a multiple of {side}, not {{}}"
                require(equal(dst.valid[axis] % side, 0), message, dst.valid[axis])
            if not _is_cut_at_fractal(dst.valid[axis], side, whole - start):
                message = f"extract: the cube takes K in steps of {side}, so a part of {{}} must reach the tile's end"
                require(any_of(equal(dst.valid[axis] % side, 0), less(whole - 1, end)), message, dst.valid[axis])


def _is_cut_at_fractal(extent: Expr, side: int, rest: Expr) -> bool:
    """Whether `extent` is plainly whole fractals, or else all of the `rest`."""
    most = bounds(extent)[1]
    return extent == rest or (most % side == 0 and proves(less_equal(minimum(int(most), rest), extent)))


def _view(recording: Recording, held: LogicalTensor, is_written: bool) -> Value:
    trace = recording.trace
    cell = storage.cell_of(trace, held)
    root = cell.scope.values[cell]
    if root in trace.declared:
        recording.homes.setdefault(root, cell)
    if recording.homes.get(root) is not cell and cell.frozen != storage.CAPTURED:
        raise UnsupportedError(
            "an instruction takes a view of an argument, of a captured array or of a new empty tensor, and this is a "
            "copy or is chosen at run time; work it out in a jit kernel, and pass it in"
        )
    if is_written:
        storage.check_writable(held)
        if cell.frozen:
            raise TraceError(cell.frozen)
        trace.declared.discard(root)
        for scope in trace.scopes:  # Scalars that were read from it must be read again.
            scope.elements.clear()
            scope.views.clear()
    return paths.read(trace, cell, held.path)
