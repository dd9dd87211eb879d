"""Optimisation remarks: what a pass decided, and why. `Program.explain` sets them beside the time that they cost.

A remark is an annotation, as a location is: equality ignores it and no text holds it. A pass puts it on the node that
it is about, or in the schedule under a buffer's name, and `distribute` and `tile` gather each launch's. It becomes
words only when someone asks, so to make one is to make one small record.
"""

from __future__ import annotations

import enum

from tilefwk.errors import Location
from tilefwk.frozen import frozen

ANNOTATIONS = ("location", "remarks")  # The fields of a node that are no part of its meaning.


class Topic(enum.Enum):
    """The question that a remark answers."""

    PLAN = "what does the launch do?"
    LINE = "which of this launch's lines does a line of its kernel stand for?"
    HOST = "why is it launched again and again?"
    DEPENDENCE = "why do a loop's trips run in order?"
    CORES = "why are there no more blocks?"
    THROUGH_GM = "why does a value not stay on chip?"
    REREAD = "why is a buffer read more than once?"
    ROWS = "why do transfers move so little at a time?"
    TILES = "why are the tiles no larger?"
    WIDTH = "why are the rows of a tile so short?"
    OVERLAP = "why do the pipes take turns?"
    SCALARS = "why has the scalar unit so much to do?"
    ARITHMETIC = "why does an op take so many instructions?"


_PROMISE = "if the trips touch different elements, say so with tw.loop(..., parallel=True)"
_AUTOTUNE = "time the planner's other candidates with the kernel's autotune"
_NO_TILING = "drop tw.tiling, so that the planner chooses"


class Reason(enum.Enum):
    """A topic, the answer and what the author can do. Each `{n}` stands for one of a remark's values."""

    def __init__(self, topic: Topic, text: str, remedy: str = "") -> None:
        self.topic, self.text, self.remedy = topic, text, remedy

    STAGE = Topic.PLAN, "{0}: {1}"
    VECTOR_STAGE = Topic.PLAN, "{0} over {1}, in tiles of up to {2} x {3}"
    CUBE_STAGE = Topic.PLAN, "matmul over {0}, in tiles of up to {1} x {2}, with K in chunks of {3} in L1 and {4} in L0"
    GRID = Topic.PLAN, "the blocks share out {0} items of work"
    CHOSEN = Topic.PLAN, 'the planner took "{0}", of {1} candidates'
    PICKED = Topic.PLAN, 'for these sizes the host took "{0}", of {1} candidates'
    KEPT = Topic.PLAN, "{0} stays in {1}"
    SKEWED = Topic.PLAN, "the cube and the vector cores work on different trips at once"
    INDEXING = Topic.PLAN, "a gather or a scatter runs as a loop over its indices"
    FALLBACK = Topic.PLAN, "a pool that moved is worked out again as written, if it meets an infinity or a NaN"
    EXPLICIT = Topic.PLAN, "explicit tiles"

    # These two apply to the kernel's instructions, and to the remarks before them.
    SAME_KERNEL = Topic.LINE, "it shares another launch's kernel"  # The values pair that one's lines with its own.
    CALLED = Topic.LINE, "it belongs to a program that is called here"

    ON_HOST = Topic.HOST, "the loop stays on the host", "do more in each trip, so that there are fewer"

    CARRIES_NUMBER = (
        Topic.DEPENDENCE,
        "each trip needs `{0}` from the one before",
        "work the number out from the loop's index, or read it from a tensor of running totals",
    )
    ENDS_EARLY = (
        Topic.DEPENDENCE,
        "each trip decides whether there is another",
        "give the loop a count, and mask the trips that are not wanted with tw.where",
    )
    CARRIES_TENSOR = (
        Topic.DEPENDENCE,
        "each trip needs what the one before wrote at {0}",
        "write a sum or a scan as one op over the whole axis, or put a loop over independent rows around this one",
    )
    MAY_READ_EARLIER = (
        Topic.DEPENDENCE,
        "{1} may read what an earlier trip wrote at {0}",
        f"read from another tensor than is written, or {_PROMISE}",
    )
    MAY_OVERLAP = Topic.DEPENDENCE, "there is no proof that its trips write different elements at {0}", _PROMISE
    MARKED_SEQUENTIAL = Topic.DEPENDENCE, "it is marked parallel=False", "drop parallel=False"
    PRINTS = Topic.DEPENDENCE, "it prints at {0}", "take the print out"
    CALLS = (
        Topic.DEPENDENCE,
        "it calls a compiled program at {0}",
        "move the loop into the callee, or call the callee's function so that it is traced in place",
    )
    NEEDS_DOUBLES = (
        Topic.DEPENDENCE,
        "each trip works out a Python float, and only the host has doubles",
        "keep to integers, or do that arithmetic on tensors",
    )
    NOT_IN_GRID = (
        Topic.DEPENDENCE,
        "its trips are independent, but one block runs them all, since only the loop around it is shared out",
        "nest the loops directly, with bounds that do not depend on each other",
    )

    FEW_TRIPS = (
        Topic.CORES,
        "the loop that they share out has {0} trips",
        "take smaller steps in this loop, so that every core has several trips of one size",
    )
    NO_GRID = Topic.CORES, "the kernel has no grid, so one block runs it", "make its outer loop a tiles.grid"

    STILL_NEEDED = (
        Topic.THROUGH_GM,
        "the write cannot be made in place, since the old elements are read afterwards, so the whole tensor is copied",
        "finish reading the old elements before the write, or keep a copy of only the part that changes",
    )
    NO_STRIDES = (
        Topic.THROUGH_GM,
        "strides cannot express this reshape of a view, so it is copied",
        "keep the axes apart, or store the tensor in the order in which it is reshaped",
    )
    CROSSES_CALL = (
        Topic.THROUGH_GM,
        "nothing is fused across the call of a compiled program",
        "call the callee's function so that it is traced in place, or move this work into the callee",
    )
    OTHER_TILING = Topic.THROUGH_GM, "its writer and its reader are under different tw.tiling", "put both under one"
    OTHER_AXES = (
        Topic.THROUGH_GM,
        "its writer and its reader reduce along different axes, so no tile serves both",
        "reduce along the same axes, or loop over pieces that are small enough to stay on chip",
    )
    OTHER_INDICES = (
        Topic.THROUGH_GM,
        "its writer and its reader do not touch the same elements in the same tile",
        "shift, slice or transpose the inputs and not the result, so that the work is elementwise",
    )
    TRANSPOSED_FIRST = (
        Topic.THROUGH_GM,
        "its reader is faster on a transposed copy than on transposed tiles",
        "store the tensor in the order in which it is read",
    )
    COSTLY_TO_REPEAT = Topic.THROUGH_GM, "its rows are too long for UB, so each pass over them would compute it again"
    TOO_MANY_TERMS = Topic.THROUGH_GM, "one stage would have too many ops or tensors for UB", "use a tw.loop"
    OTHER_STAGE = Topic.THROUGH_GM, "a {0} takes its operands from GM, and leaves its result there"
    STEP_BETWEEN = (
        Topic.THROUGH_GM,
        "a loop, a branch or other work that the reader depends on stands between the two",
        "compute it where it is used",
    )
    PLANNED_COPY = Topic.THROUGH_GM, 'it is a part of the plan "{0}", which was costed as the fastest', _AUTOTUNE
    COSTLIER_CHAINED = Topic.THROUGH_GM, "one launch for both was costed, and is slower"
    TILING_UNCHAINED = Topic.THROUGH_GM, "work under tw.tiling shares no launch", _NO_TILING
    BETWEEN_CORES = Topic.THROUGH_GM, "it passes to or from the cube, which has no path to UB"
    CUT_DIFFERENTLY = (
        Topic.THROUGH_GM,
        "its users cut it into different tiles, or it has no fixed size, so it cannot stay in UB",
        "use it whole and in one shape, and bound its size",
    )
    NO_ROOM = (
        Topic.THROUGH_GM,
        "it needs {0:,} bytes of {1}, and {2:,} are free",
        "take smaller pieces in each trip, or a narrower dtype",
    )

    STREAMED = (
        Topic.REREAD,
        "the {0} elements that are reduced do not fit in a tile, so each of {1} passes loads them again",
        "take every reduction from the input itself, so that they share a pass, or use shorter rows",
    )
    NOT_KEPT = (
        Topic.REREAD,
        "every trip loads it, since it needs {0:,} bytes of {1}, and {2:,} are free",
        "take more rows in each trip, or a part of it that fits",
    )

    BY_LINES = (
        Topic.ROWS,
        "each line that is gathered, scattered or flipped is a transfer of its own",
        "pick longer rows, or use a slice where the indices are evenly spaced",
    )
    GAPPED = (
        Topic.ROWS,
        "neighbours in a tile are {0} elements apart in memory, and DMA has no inner stride",
        "store the tensor with this axis last",
    )
    IN_ORDER = (
        Topic.ROWS,
        "a scatter moves one row at a time, in the order of its indices",
        "scatter longer rows, or add integers or float32 under deterministic=False, which takes atomic stores",
    )
    DETERMINISTIC = (
        Topic.ROWS,
        "a deterministic scatter adds one row at a time, in the order of its indices",
        "pass deterministic=False to tw.jit, which allows atomic stores",
    )

    AUTHORS_TILES = Topic.TILES, "tw.tiling({0}={1}) sets the tiles", _NO_TILING

    SHORT_AXIS = (
        Topic.WIDTH,
        "tiles lie along an axis of {0}, since some operand is gathered, or has gaps, along each longer one",
        "give every operand a long axis last, and index it with slices where you can",
    )

    ONE_BUFFER = Topic.OVERLAP, "tw.tiling(buffers=1) leaves one copy of each tile", "drop buffers=1"
    ONE_COPY = Topic.OVERLAP, "this tile is asked to have one copy", "drop copies=1, or give it two addresses"
    ROW_FILLS_UB = Topic.OVERLAP, "UB holds only one copy of a row of up to {0} elements", "use shorter rows"
    NO_ROOM_FOR_COPY = (
        Topic.OVERLAP,
        "{1} has no room for a second copy of {0:,} bytes of tiles",
        f"use smaller tiles if they are yours, or {_AUTOTUNE}",
    )
    NOT_SKEWED = (
        Topic.OVERLAP,
        "each trip needs a result of the one before on the other kind of core, so the two kinds take turns",
        "take more rows in each trip, or keep what the loop carries on one kind of core",
    )

    DEALT = (
        Topic.SCALARS,
        "trips of unequal size are dealt out, for which every block goes through all {0} of them",
        "make the trips fewer and longer, or give them a fixed size and mask what is over with tw.where",
    )

    TWO_WORDS = (
        Topic.ARITHMETIC,
        "the vector unit has no int64, so it works on two words",
        "use int32 where the values fit",
    )


@frozen
class Remark:
    reason: Reason
    location: Location | None
    values: tuple[object, ...] = ()  # Sizes may be symbolic, and follow every substitution in the node.
    buffer: str = ""  # What it is about, if that is a buffer. On a launch, by the kernel's name for it.
