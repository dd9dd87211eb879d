"""Compile tensor programs with symbolic shapes to tiled kernels for Ascend NPUs."""

from math import e, inf, nan, pi
from typing import TYPE_CHECKING

from tilefwk.dtypes import (
    CachePolicy,
    DataType,
    TileOpFormat,
    bfloat16,
    bool_,
    float4_e2m1fn,
    float8_e4m3fn,
    float8_e5m2,
    float8_e8m0fnu,
    float16,
    float32,
    int4,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint32,
)
from tilefwk.dtypes import float64 as float64
from tilefwk.errors import (
    BackendError,
    BoundsError,
    CapacityError,
    DTypeError,
    Error,
    HazardError,
    ParseError,
    ShapeError,
    TraceError,
    UnsupportedError,
)
from tilefwk.frontend import ops as _ops
from tilefwk.frontend.control.loops import is_loop_begin, is_loop_end, loop, parts_per_trip, product_width, tiling
from tilefwk.frontend.hints import no_attribute as _no_attribute
from tilefwk.frontend.ops import *  # noqa: F403
from tilefwk.frontend.ops.data import array_equal, constant, from_dlpack, print_tensor, to_nd, to_nz
from tilefwk.frontend.ops.indexing import get_tensor_data, set_tensor_data
from tilefwk.frontend.ops.inspection import NamespaceInfo as _NamespaceInfo
from tilefwk.frontend.ops.inspection import can_cast, finfo, iinfo, isdtype, result_type
from tilefwk.frontend.ops.views import (
    assemble,
    broadcast_arrays,
    broadcast_shapes,
    broadcast_to,
    expand_dims,
    flip,
    get_input_shape,
    matrix_transpose,
    moveaxis,
    permute_dims,
    reshape,
    squeeze,
    view,
)
from tilefwk.frontend.values.declarations import symbol
from tilefwk.frontend.values.scalar import SymbolicScalar, ceil_div
from tilefwk.frontend.values.shape import Shape
from tilefwk.frontend.values.storage import LogicalTensor
from tilefwk.frontend.values.tensor import ARRAY_API_VERSIONS as _ARRAY_API_VERSIONS
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.importers.entry import from_torch, torch_op
from tilefwk.runtime.jit import Kernel, jit
from tilefwk.runtime.program import Program, load, parse

__array_api_version__ = _ARRAY_API_VERSIONS[-1]
__array_namespace_info__ = _NamespaceInfo
newaxis = None
bool = bool_  # Not in `__all__`, where it would hide Python's from an annotation.

__all__ = [
    "BackendError",
    "BoundsError",
    "CachePolicy",
    "CapacityError",
    "DTypeError",
    "DataType",
    "Error",
    "HazardError",
    "Kernel",
    "LogicalTensor",
    "ParseError",
    "Profile",
    "Program",
    "Shape",
    "ShapeError",
    "SymbolicScalar",
    "Tensor",
    "TileOpFormat",
    "TraceError",
    "UnsupportedError",
    "array_equal",
    "assemble",
    "bfloat16",
    "bool_",
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "can_cast",
    "ceil_div",
    "constant",
    "e",
    "expand_dims",
    "finfo",
    "flip",
    "float4_e2m1fn",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e8m0fnu",
    "float16",
    "float32",
    "from_dlpack",
    "from_torch",
    "get_input_shape",
    "get_tensor_data",
    "iinfo",
    "inf",
    "int4",
    "int8",
    "int16",
    "int32",
    "int64",
    "is_loop_begin",
    "is_loop_end",
    "isdtype",
    "jit",
    "load",
    "loop",
    "matrix_transpose",
    "moveaxis",
    "nan",
    "newaxis",
    "parse",
    "parts_per_trip",
    "permute_dims",
    "pi",
    "print_tensor",
    "product_width",
    "reshape",
    "result_type",
    "set_tensor_data",
    "squeeze",
    "symbol",
    "tiling",
    "to_nd",
    "to_nz",
    "torch_op",
    "uint8",
    "uint32",
    "view",
]
if TYPE_CHECKING:
    from tilefwk.sim import Profile
else:
    __all__ += _ops.__all__

    def __getattr__(name):
        """The simulator and the public submodules load on first use."""
        if name == "Profile":
            from tilefwk.sim import Profile

            return Profile
        if name == "nn":
            import tilefwk.nn

            return tilefwk.nn
        if name == "testing":
            import tilefwk.testing

            return tilefwk.testing
        if name == "tiles":
            import tilefwk.tiles

            return tilefwk.tiles
        raise _no_attribute("tilefwk", name)
