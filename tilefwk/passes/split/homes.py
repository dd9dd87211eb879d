"""Shrink a temporary that passes between the stages of one part to the size of that part, since every block has one.

for i in range(0, M, 128):                  for i in range(0, M, 128):       private part[128, N]
    t[i : i + 128] = x[i] @ w       =>          part = x[i] @ w
    y[i] = f(t[i : i + 128])                    y[i] = f(part)
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilefwk.ir import schedule as s
from tilefwk.ir.common import Dims
from tilefwk.ir.traversal import rewrite
from tilefwk.passes.split.rewrite import Additions, Cut
from tilefwk.symbolic import Expr, Facts, maximum


class _PartAccess(NamedTuple):
    """An access to a temporary, and what a part has of it."""

    access: s.Access
    extents: Dims
    shift: Expr
    lengths: Dims
    cut_axes: list[int]


class Home(NamedTuple):
    """A temporary for one part. An access goes there by losing `shift`, and with other strides for some of its own."""

    name: str
    shift: Expr
    strides: Mapping[Expr, Expr]


def homes_for(
    names: Iterable[str],
    stages: Sequence[s.NestStage],
    parts: Sequence[s.NestStage],
    cuts: Sequence[Cut],
    additions: Additions,
) -> dict[str, Home]:
    """For those of the temporaries that can have one. `parts` are what `cuts` leave of `stages`."""
    homes: dict[str, Home] = {}
    for name in names:
        uses = [
            _PartAccess(access, stage.extents, within.offset - access.offset, part.extents, [cut[at] for cut in cuts])
            for at, (stage, part) in enumerate(zip(stages, parts, strict=True))
            for access, within in zip(stage.footprints, part.footprints, strict=True)
            if access.buffer == name
        ]
        if any(use.access.coordinates or not use.access.is_plain for use in uses):
            continue
        if uses and (home := _dense_home(uses, additions) or _home_of_rows(uses, additions)):
            homes[name] = home
    return homes


def moved_home(steps: s.Steps, homes: Mapping[str, Home]) -> s.Steps:
    """A temporary that has no home is shared by the parts, so it is no longer private to a loop among the steps."""

    def moved(access: s.Access) -> s.Access:
        if (home := homes.get(access.buffer)) is None:
            return access
        strides = tuple(home.strides.get(stride, stride) for stride in access.strides)
        return s.Access(home.name, access.dtype, access.offset - home.shift, strides)

    def with_private(step: s.Step) -> s.Step:
        if isinstance(step, s.LoopStep):
            return replace(step, private=tuple(homes[name].name for name in step.private if name in homes))
        return step

    return s.map_steps(rewrite(steps, s.Access, moved), with_private)


def _dense_home(uses: list[_PartAccess], additions: Additions) -> Home | None:
    """For a temporary that every stage goes through whole."""
    access, extents, shift, lengths, _ = uses[0]
    alike = {(use.access.offset, use.access.dtype, use.shift, use.access.walk(use.extents)) for use in uses}
    if len(alike) > 1 or access.offset != 0:
        return None
    axes = {stride: axis for axis, stride in enumerate(access.strides) if stride != 0 and extents[axis] != 1}
    strides: dict[Expr, Expr] = {}
    old: Expr = 1
    new: Expr = 1
    most: Expr = 1
    while (axis := axes.pop(old, None)) is not None and (bound := additions.bound(lengths[axis])) is not None:
        strides[old] = new
        old, new, most = old * extents[axis], new * lengths[axis], most * maximum(0, bound)
    if axes or axis is not None:
        return None
    return Home(additions.temporary("part", access.dtype, (), most).buffer, shift, strides)


def _home_of_rows(uses: list[_PartAccess], additions: Additions) -> Home | None:
    """For a temporary that is cut into whole rows, of which the stages may take different pieces."""
    access, _, shift, lengths, cut_axes = uses[0]
    if len(cut_axes) != 1 or len({(use.access.dtype, use.shift) for use in uses}) > 1:
        return None
    row = access.strides[cut_axes[0]]
    for use in uses:
        reach = sum((n - 1) * stride for n, stride in use.access.walk(use.extents) if stride != row)
        if use.access.strides[use.cut_axes[0]] != row or not Facts().at_most(use.access.offset + reach + 1, row):
            return None
    if (rows := additions.bound(lengths[cut_axes[0]])) is None or (width := additions.bound(row)) is None:
        return None
    return Home(additions.temporary("part", access.dtype, (), rows * width).buffer, shift, {})
