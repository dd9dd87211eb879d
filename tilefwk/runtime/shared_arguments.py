"""Arguments that share memory with one that is written.

A program's buffers never overlap. So such a call traces the kernel again, with the arguments that share memory
as views of one buffer, and each sees the others' writes just as it would eagerly.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from tilefwk.dtypes import Array, TileOpFormat
from tilefwk.errors import UnsupportedError
from tilefwk.frontend.ops import views
from tilefwk.frontend.values.tensor import Tensor
from tilefwk.frozen import frozen
from tilefwk.ir.common import Buffer, Signature, TensorType
from tilefwk.ir.traversal import substitute_all
from tilefwk.runtime.binding import Bound

_MAX_WORK = 1 << 16  # For NumPy's exact test, which can take exponential time.


def share_memory(a: Array, b: Array) -> bool:
    if not np.may_share_memory(a, b):
        return False
    try:
        return bool(np.shares_memory(a, b, _MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlapping_groups(arrays: dict[str, Array], written: Iterable[str]) -> list[list[str]]:
    groups: list[set[str]] = []
    for name in written:
        linked = {other for other, array in arrays.items() if other != name and share_memory(arrays[name], array)}
        if linked:
            joined = linked.union([name], *(group for group in groups if name in group or group & linked))
            groups = [*(group for group in groups if not group & joined), joined]
    return [[name for name in arrays if name in group] for group in groups]


def refusal(names: Iterable[str], reason: str) -> UnsupportedError:
    return UnsupportedError(f"{' and '.join(names)} share memory and one is written, but {reason}; pass a copy")


@frozen
class _Overlay:
    """Where an argument lies in its group's buffer, in elements."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def moving(self) -> list[int]:
        """The axes along which the address changes, the widest step first."""
        axes = [axis for axis, size in enumerate(self.shape) if size > 1 and self.strides[axis]]
        return sorted(axes, key=lambda axis: -abs(self.strides[axis]))

    @property
    def lowest(self) -> int:
        return self.offset + sum(min(0, self.strides[axis]) * (self.shape[axis] - 1) for axis in self.moving)

    @property
    def length(self) -> int:
        """Of the range that `carve` cuts it from."""
        return max((abs(self.strides[axis]) * self.shape[axis] for axis in self.moving[:1]), default=1)

    def of_array(self, flat: Array) -> Array:
        return as_strided(flat[self.offset :], self.shape, [stride * flat.itemsize for stride in self.strides])

    def carve(self, flat: Tensor) -> Tensor | None:
        """The same view by slicing and reshaping; None if its axes interleave.

        Each axis in turn cuts the last one into rows. With shape [3, 2] and strides [8, 2]:

            flat[:24]  ->  [3, 8]  ->  [3, 2, 2], from the first 4 of each row  ->  [3, 2], the first of each pair
        """
        view = flat[self.lowest : self.lowest + self.length]
        for place, axis in enumerate(self.moving):
            stride, size, room = abs(self.strides[axis]), self.shape[axis], view.shape[-1]
            width = stride if size * stride <= room else math.gcd(stride, room)
            inner = 1 + sum(abs(self.strides[each]) * (self.shape[each] - 1) for each in self.moving[place + 1 :])
            if inner > width:
                return None
            rows = view[..., : (size - 1) * stride + width]
            view = rows.reshape(*view.shape[:-1], -1, width)[..., :: stride // width, :]
        view = views.permute_dims(view[..., 0], sorted(range(len(self.moving)), key=self.moving.__getitem__))
        view = view.reshape([size if axis in self.moving else 1 for axis, size in enumerate(self.shape)])
        view = views.flip(view, axis=[axis for axis in self.moving if self.strides[axis] < 0])
        return view if view.shape == self.shape else views.broadcast_to(view, self.shape)


@frozen
class Sharing:
    """How a call's arguments overlap. Calls with equal ones run the same program.

    An argument that is passed twice keeps its symbolic sizes. Any other overlap depends on the actual sizes, so then
    `sizes` fixes them all.
    """

    owners: tuple[tuple[str, str], ...]  # Each argument that shares memory, and the first of its group.
    placements: tuple[tuple[str, _Overlay], ...] = ()
    sizes: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, signature: Signature, bound: Bound, groups: list[list[str]]) -> Sharing:
        types = {buffer.name: buffer.type for buffer in signature.arguments}
        owners = tuple((name, group[0]) for group in groups for name in group)

        def identity(name: str) -> tuple[object, ...]:
            array = bound.arrays[name]
            return types[name], array.ctypes.data, array.strides, array.dtype

        if all(identity(name) == identity(owner) for name, owner in owners):
            return cls(owners)
        placements = []
        for group in groups:
            arrays = [bound.arrays[name] for name in group]
            base, size = min(byte_bounds(array)[0] for array in arrays), arrays[0].itemsize
            for name, array in zip(group, arrays, strict=True):
                steps = (array.ctypes.data - base, *array.strides)
                is_nz = types[name].format is TileOpFormat.NZ
                if array.dtype != arrays[0].dtype or is_nz or any(step % size for step in steps):
                    raise refusal(group, "their elements do not line up")
                offset, *strides = (step // size for step in steps)
                placements.append((name, _Overlay(offset, array.shape, tuple(strides))))
        sizes = tuple((symbol.name, bound.scalars[symbol.name]) for symbol in signature.sizes)
        return cls(owners, tuple(placements), sizes)

    def _length(self, owner: str) -> int:
        owners = dict(self.owners)
        return max(each.lowest + each.length for name, each in self.placements if owners[name] == owner)

    def inputs(self, signature: Signature) -> Signature:
        """The new program's parameters: the first of each group stands for all of it."""
        owners = dict(self.owners)
        sizes = tuple(size for size in signature.sizes if size.name not in dict(signature.doubles).values())
        params = [param for param in signature.params if owners.get(param.name, param.name) == param.name]
        for place, param in enumerate(params):
            if isinstance(param, Buffer) and param.name in owners:
                flat = TensorType(param.type.dtype, (self._length(param.name),)) if self.placements else param.type
                params[place] = Buffer(param.name, flat)
            elif isinstance(param, Buffer) and self.placements:
                fixed = {symbol: dict(self.sizes)[symbol.name] for symbol in sizes}
                params[place] = substitute_all(param, fixed)
        return Signature(signature.name, tuple(params), () if self.placements else sizes)

    def spread(self, signature: Signature, shared: dict[str, Any]) -> list[Any]:
        """The kernel's own arguments, from the new program's."""
        owners, placements = dict(self.owners), dict(self.placements)
        values = []
        for param in signature.params:
            value = shared[owners.get(param.name, param.name)]
            if param.name in placements and (value := placements[param.name].carve(value)) is None:
                raise refusal(owners, f"the axes of {param.name} interleave")
            if param.name in owners:
                own = replace(value._held, name=param.name, is_argument=True, base=None, layout=None)
                value = Tensor.from_storage(own)
            values.append(value)
        return values

    def gather(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """A buffer for each group whose members lie at different places."""
        owners, flats = dict(self.owners), {}
        for name, placement in self.placements:
            if (owner := owners[name]) not in flats:
                flats[owner] = np.zeros(self._length(owner), arrays[name].dtype)
            placement.of_array(flats[owner])[...] = arrays[name]
        return flats

    def scatter(self, flats: dict[str, Array], arrays: dict[str, Array], written: Iterable[str]) -> None:
        owners = dict(self.owners)
        for name, placement in self.placements:
            if name in written:
                arrays[name][...] = placement.of_array(flats[owners[name]])
