"""What the vector instructions cost. docs/internals/timing-model.md says which figures are only assumed.

Each is a hardware loop of load, compute and store over registers of 256 bytes. Most arithmetic issues twice a cycle,
so UB's two ports set the pace unless the unit is slow.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilefwk.dtypes import DataType, float32
from tilefwk.target.hardware import REPEAT_BYTES
from tilefwk.target.isa.functions import EXP_OF_SUB, FRACTALS, HALF_PLANE, REDUCING, ROUNDING, SPREADING, WITH_SCALAR
from tilefwk.target.isa.record import Cost, Traversal

_STARTUP, _PER_ROW = 55, 2.9
_PORTS = 1.25  # For each register, in the vendor's fit of TADD.
_SLOW_ELEMENTS = 32  # A cycle: 16 for each of two issues.
_SLOW = ("div", "exp", "log", "sqrt")
_FLAT = (*_SLOW, "add", "sub", "mul", "max", "min", "and", "or", "not", "shl", "shr", "abs")
_OTHERS = {
    "fill": Cost(1, _STARTUP, _PER_ROW, Traversal.REGISTERS),
    "select": Cost(2.5, _STARTUP, _PER_ROW, Traversal.REGISTER_ROWS),
    "transpose": Cost(4, _STARTUP, _PER_ROW, Traversal.TRANSPOSING),  # A gather or a scatter for each register.
    "gather": Cost(4, _STARTUP, _PER_ROW, Traversal.REGISTER_ROWS),
    "to_fractals": Cost(2, _STARTUP, _PER_ROW, Traversal.REGISTERS),
    "unpack_int4": Cost(2, _STARTUP, _PER_ROW, Traversal.REGISTER_ROWS),
}
_REDUCING_A_ROW = Cost(7, _STARTUP, _PER_ROW + 4, Traversal.REGISTER_ROWS)  # Each addition waits for the last.

# In a vector function. The unit issues two instructions a cycle at best. Only those with a scalar are priced so, and
# the rest at one a cycle or less, since the vendor's loops reach 1.0 to 1.5.
_ISSUE = (
    dict.fromkeys((*_SLOW, *ROUNDING, EXP_OF_SUB, HALF_PLANE), 2.0)
    | dict.fromkeys(WITH_SCALAR, 0.5)
    | dict.fromkeys(("", *SPREADING), 0.0)
)
_ACCESS = 1.87 / 3  # To load or store a register, as in the vendor's fit of TADD over rows.
_STRIDED_STORE = 2  # Of a register whose blocks go to different strips.
_ROW_TOTAL = 9  # To start four partial totals, join them, and reduce across the register.
_MERGE = 0.5  # Adding to a total under a mask takes a second instruction, which keeps the other lanes.
# The last row's wait, beyond that of the addition in the start-up: from the fit of TEXP, and the latency of VCADD.
_SLOW_LATENCY, _REDUCING_LATENCY = 63 - _STARTUP, 22 - 7


def cost_of(name: str, dtypes: tuple[DataType, ...]) -> Cost:
    function = name.removeprefix("row_expand_").removeprefix("col_expand_")
    if name in _OTHERS:
        return _OTHERS[name]
    if name.startswith("row_") and "expand" not in name:
        return _REDUCING_A_ROW
    per_register = REPEAT_BYTES / dtypes[0].itemsize / _SLOW_ELEMENTS if function in _SLOW else _PORTS
    if name == "convert" and not all(dtype.is_float for dtype in dtypes):
        per_register = 2
    elif name == "convert" and any(dtype.is_storage for dtype in dtypes):  # And the header spreads or packs the bytes.
        per_register = 3
    is_flat = name in ("convert", "move") or name in _FLAT or name.removesuffix("s") in _FLAT
    return Cost(per_register, _STARTUP, _PER_ROW, Traversal.REGISTERS if is_flat else Traversal.REGISTER_ROWS)


def cost_of_function(steps: Sequence[str], moved: Sequence[DataType | None]) -> Cost:
    """`moved` has the dtype of each load and plain store of a register. The unit or UB's ports set the pace."""
    reductions, columns = sum(step in REDUCING for step in steps), steps.count("column")
    computing = sum(_ISSUE.get(step, 1) for step in steps) + sum(dtype is not float32 for dtype in moved)

    def short_row(registers: int, is_ragged: bool) -> float:
        """There is one loop, and its trips cost only their instructions. benchmarks/vector_loops.py has the evidence.

        A total takes one instruction for each register: all but one are joined, and the last reduces across its lanes.
        Fractals take a cast for each register, and then each pair is packed into one and stored.
        """
        pairs = steps.count(FRACTALS) * -(-registers // 2)
        merges = reductions * (is_ragged and registers > 1)
        accesses = registers * len(moved) + reductions + columns
        return max(registers * computing + pairs + merges * _MERGE, accesses * _ACCESS + pairs * _STRIDED_STORE)

    is_slow = any(step in (*_SLOW, EXP_OF_SUB) for step in steps)
    startup = _STARTUP + is_slow * _SLOW_LATENCY + bool(reductions) * _REDUCING_LATENCY
    per_register = max(computing + reductions * _MERGE, _ACCESS * len(moved))
    per_row = _PER_ROW + reductions * _ROW_TOTAL + columns * _ACCESS
    return Cost(per_register, startup, per_row, Traversal.LANES, short_row=short_row)
