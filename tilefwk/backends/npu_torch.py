"""The `npu` back end on torch_npu tensors: their own memory, on their current stream."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilefwk.backends import npu
from tilefwk.backends.library import PerProgram
from tilefwk.dtypes import Array
from tilefwk.errors import BackendError, DTypeError, UnsupportedError
from tilefwk.ir.packing import pack
from tilefwk.ir.tile import TileProgram

_ROW_MAJOR_FORMATS = (0, 1, 2, 30)  # NCHW, NHWC, ND and NCDHW. torch_npu may keep a tensor in fractals instead.

_weights: PerProgram[dict[Any, dict[str, Any]]] = PerProgram(lambda program: {})


def run(
    program: TileProgram,
    tensors: Mapping[str, Any],
    host_arrays: Mapping[str, Array],
    scalars: Mapping[str, int | float],
    result_shapes: tuple[tuple[int, ...], ...],
) -> list[Any]:
    """Queue the program and return its results. Arguments on the host, such as packed weights, are copied over."""
    torch, signature = sys.modules["torch"], program.signature
    _check(program, tensors)
    for buffer in signature.results:
        if buffer.type.dtype.per_byte > 1:
            raise DTypeError(f"torch has no {buffer.type.dtype} for a result; return tw.bitcast(x, tw.uint8)")
    built, first = npu.builds.get(program), next(iter(tensors.values()))

    def upload(array: Array) -> Any:
        content = torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C").reshape(-1).view(np.uint8))
        return first.new_empty(content.shape, dtype=torch.uint8).copy_(content)

    with torch.no_grad(), torch.npu.device(first.device):
        built.acl.check_chip(program.target)
        if first.device not in (weights := _weights.get(program)):
            weights[first.device] = {
                constant.buffer.name: upload(constant.elements) for constant in signature.constants
            }
        dense = {name: tensor.resolve_neg().contiguous() for name, tensor in tensors.items()}
        results = {
            buffer.name: first.new_empty(shape, dtype=getattr(torch, buffer.type.dtype.value))
            for buffer, shape in zip(signature.results, result_shapes, strict=True)
        }
        uploaded = {name: upload(pack(array)) for name, array in host_arrays.items()}
        buffers = weights[first.device] | dense | results | uploaded
        size = built.library.workspace_size(scalars)
        workspace = first.new_empty((size,), dtype=torch.uint8)  # torch's allocator reuses it only in stream order.
        # Asking for the handle makes torch_npu submit the operations that it has queued, so it comes last.
        stream = torch.npu.current_stream(first.device).npu_stream
        addresses = {name: tensor.data_ptr() for name, tensor in buffers.items()}
        built.library.run({**addresses, **scalars}, workspace.data_ptr(), size, stream)
        for name in signature.written:
            if dense[name] is not tensors[name]:
                tensors[name].copy_(dense[name])
    return list(results.values())


def _check(program: TileProgram, tensors: Mapping[str, Any]) -> None:
    if len(devices := {str(tensor.device) for tensor in tensors.values()}) > 1:
        raise BackendError(f"the arguments are on {' and '.join(sorted(devices))}; move them to one device")
    for name, tensor in tensors.items():
        if int(sys.modules["torch_npu"].get_npu_format(tensor)) not in _ROW_MAJOR_FORMATS:
            raise UnsupportedError(f"{name} is in a private format of torch_npu; pass torch_npu.npu_format_cast(x, 2)")
    for name in program.signature.written:
        if name not in tensors:
            raise BackendError(f"{name} is written, so it must be on the NPU like the other tensors; pass x.npu()")
    for (name, a), (other, b) in itertools.permutations(tensors.items(), 2):
        if name in program.signature.written and _may_overlap(a, b):
            raise UnsupportedError(f"{name} is written and may share memory with {other} on the NPU; pass a clone")


def _may_overlap(a: Any, b: Any) -> bool:
    return bool(a.numel() and b.numel() and a.data_ptr() < _end(b) and b.data_ptr() < _end(a))


def _end(tensor: Any) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.data_ptr() + (last + 1) * tensor.element_size())
