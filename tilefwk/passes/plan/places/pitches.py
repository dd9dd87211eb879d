"""Start each row on a line of L2, in the matrices that a block's cube and vector cores hand to each other through GM.

    cube [128, n, 64]: t[0; n, 1] = ...      =>      cube [128, n, 64]: t[0; 512, 1] = ...        where n <= 512

A transfer moves whole aligned pieces, so each tile's part of a row that starts elsewhere moves one piece too many.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from tilefwk.dtypes import TileOpFormat
from tilefwk.ir import schedule as s
from tilefwk.ir.traversal import rewrite
from tilefwk.symbolic import Expr, Facts, align_up, divides, static_upper
from tilefwk.target import L2_LINE_BYTES, SECTOR_BYTES


class _Rows(NamedTuple):
    """How one access sees a buffer: as at most `height` rows, `pitch` elements apart, that it takes columns of."""

    height: int
    pitch: Expr
    itemsize: int


def with_rows_on_lines(task: s.Task) -> s.Task:
    views: defaultdict[str, list[_Rows | None]] = defaultdict(list)
    for step, facts in s.walk_with_facts(task.body, task.facts):
        if isinstance(step, s.VectorStage) or (isinstance(step, s.CubeStage) and _has_plain_operands(step)):
            for access in step.footprints:
                views[access.buffer].append(_rows_of(access, step, facts))
        else:
            for access in s.accesses_of(step):
                views[access.buffer].append(None)
    on_cube = s.buffer_uses(tuple(each for each in s.stages_in(task.body) if isinstance(each, s.CubeStage)))
    pitches, private, placed = dict[str, dict[Expr, int]](), [], {each.name for each in task.places}
    for entry in task.private:
        found = [each for each in views[entry.name] if each]
        is_one_matrix = len(found) == len(views[entry.name]) and len({each[1:] for each in found}) == 1
        if is_one_matrix and entry.name in on_cube and entry.name not in placed:
            height, pitch, itemsize = max(found, key=lambda each: each.height)
            line = align_up((static_upper(pitch) or 0) * itemsize, L2_LINE_BYTES)
            if line > L2_LINE_BYTES and not divides(SECTOR_BYTES, pitch * itemsize):
                pitches[entry.name], entry = {pitch: line // itemsize}, replace(entry, size=height * line)
        private.append(entry)

    def padded(access: s.Access) -> s.Access:
        if not (new := pitches.get(access.buffer)):
            return access
        return replace(access, strides=tuple(new.get(each, each) for each in access.strides), box=None)

    return replace(task, body=rewrite(task.body, s.Access, padded), private=tuple(private)) if pitches else task


def _has_plain_operands(stage: s.CubeStage) -> bool:
    return all(matrix.format is TileOpFormat.ND and matrix.origin == (0, 0) for matrix, _ in stage.operands)


def _rows_of(access: s.Access, stage: s.VectorStage | s.CubeStage, facts: Facts) -> _Rows | None:
    match sorted(access.moving_axes(stage.extents), key=lambda axis: axis[1] == 1):
        case [(rows, pitch), (columns, 1)] if access.is_plain and not access.coordinates and pitch != 1:
            if (height := static_upper(rows)) and facts.at_most(access.offset + columns, pitch):
                return _Rows(height, pitch, access.dtype.itemsize)
    return None
