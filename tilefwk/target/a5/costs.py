"""What the vector instructions cost. docs/timing.md says which figures are the vendor's, and which are assumed.

Each is a hardware loop of load, compute and store over registers of 256 bytes. Most arithmetic issues twice a cycle,
so UB's two ports set the pace unless the unit is slow.
"""

from __future__ import annotations

from tilefwk.dtypes import DataType
from tilefwk.target.hardware import REPEAT_BYTES
from tilefwk.target.isa.record import Cost, Traversal

_STARTUP, _PER_ROW = 55, 2.9
_PORTS = 1.25  # For each register, in the vendor's fit of TADD.
_SLOW_ELEMENTS = 32  # A cycle: 16 for each of two issues.
_SLOW = ("div", "exp", "log", "sqrt")
_FLAT = (*_SLOW, "add", "sub", "mul", "max", "min", "and", "or", "not", "shl", "shr", "abs")
_OTHERS = {
    "fill": Cost(1, _STARTUP, _PER_ROW, Traversal.REGISTERS),
    "select": Cost(2.5, _STARTUP, _PER_ROW, Traversal.REGISTER_ROWS),
    "transpose": Cost(4, _STARTUP, _PER_ROW, Traversal.REGISTER_ROWS),  # A gather for each line.
    "gather": Cost(4, _STARTUP, _PER_ROW, Traversal.REGISTER_ROWS),
    "to_fractals": Cost(2, _STARTUP, _PER_ROW, Traversal.REGISTERS),
    "unpack_int4": Cost(2, _STARTUP, _PER_ROW, Traversal.REGISTER_ROWS),
}
_REDUCING_A_ROW = Cost(2, _STARTUP, 10, Traversal.REGISTER_ROWS)  # Each row ends by reducing across a register.


def cost_of(name: str, dtypes: tuple[DataType, ...]) -> Cost:
    function = name.removeprefix("row_expand_").removeprefix("col_expand_")
    if name in _OTHERS:
        return _OTHERS[name]
    if name.startswith("row_") and "expand" not in name:
        return _REDUCING_A_ROW
    per_register = REPEAT_BYTES / dtypes[0].itemsize / _SLOW_ELEMENTS if function in _SLOW else _PORTS
    if name == "convert" and not all(dtype.is_float for dtype in dtypes):
        per_register = 2
    is_flat = name in ("convert", "move") or name in _FLAT or name.removesuffix("s") in _FLAT
    return Cost(per_register, _STARTUP, _PER_ROW, Traversal.REGISTERS if is_flat else Traversal.REGISTER_ROWS)
