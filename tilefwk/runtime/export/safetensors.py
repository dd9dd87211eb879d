"""The safetensors format: a length, a JSON header, then the tensors' bytes. Its library is not a dependency."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Mapping

import numpy as np

from tilefwk.codegen.project import Stored
from tilefwk.dtypes import Array, DataType, as_dtype

_CODES = {
    DataType.bool_: "BOOL",
    DataType.int8: "I8",
    DataType.uint8: "U8",
    DataType.int16: "I16",
    DataType.int32: "I32",
    DataType.uint32: "U32",
    DataType.int64: "I64",
    DataType.float16: "F16",
    DataType.bfloat16: "BF16",
    DataType.float32: "F32",
    DataType.float8_e4m3fn: "F8_E4M3",
    DataType.float8_e5m2: "F8_E5M2",
    DataType.float8_e8m0fnu: "F8_E8M0",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_LENGTH_BYTES = 8


def encode(tensors: Mapping[str, Array]) -> tuple[list[bytes | memoryview], dict[str, Stored]]:
    """The file, in pieces that share the tensors' memory, and where each tensor lies in it."""
    widest_first = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # So that each is aligned.
    data = {name: np.ascontiguousarray(tensors[name]).reshape(-1).view(np.uint8).data for name in widest_first}
    starts, entries, end = {}, {}, 0
    for name, piece in data.items():
        starts[name], end = end, end + len(piece)
        code, shape = _CODES[as_dtype(tensors[name].dtype)], tensors[name].shape
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": (starts[name], end)}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)
    header = len(header).to_bytes(_LENGTH_BYTES, "little") + header
    places = {name: Stored(len(header) + starts[name], len(piece), zlib.crc32(piece)) for name, piece in data.items()}
    return [header, *data.values()], places


def decode(content: bytes) -> dict[str, Array]:
    """Read-only views of a file's tensors. Raises ValueError if it is malformed."""
    start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    entries = json.loads(content[_LENGTH_BYTES:start])
    if not isinstance(entries, dict):
        raise ValueError("its header is not a table")
    tensors = {}
    for name, entry in entries.items():
        match entry:
            case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(first), int(end)]} if code in _DTYPES:
                dtype = _DTYPES[code].numpy
                if not all(type(size) is int and size >= 0 for size in shape):
                    raise ValueError(f"{name} has the shape {shape}")
                if not 0 <= first <= end <= len(content) - start or end - first != math.prod(shape) * dtype.itemsize:
                    raise ValueError(f"the bytes of {name} do not fit its shape or the file")
                tensors[name] = np.frombuffer(content, dtype, math.prod(shape), start + first).reshape(shape)
            case _ if name != "__metadata__":
                raise ValueError(f"the entry for {name} is malformed")
    return tensors
