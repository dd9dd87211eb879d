"""Scans and sorts, as whole-tensor steps whose number grows with the logarithm of the length."""

from __future__ import annotations

from tilefwk.dtypes import float32, int32
from tilefwk.ir.graph import Value, as_value, ops
from tilefwk.passes.graph.builder import Carried, GraphBuilder
from tilefwk.symbolic import Expr, any_of, bounds, less, less_equal, maximum, minimum, product, select

_INT32_MAX = (1 << 31) - 1
_SHORT_ROW = 1024  # Up to here, comparing all pairs is cheaper than a network.
_FEW_PAIRS = 1 << 22  # And so it is for this many pairs in all, where the network's launches would lead.
_FEW = 32  # Up to this many, picking them one by one is cheaper than sorting.


def _doublings(length: Expr) -> Expr:
    """How often 1 must double to reach `length`."""
    return sum(less(1 << bit, length) for bit in range(int(min(bounds(length)[1], _INT32_MAX)).bit_length()))


def scan(builder: GraphBuilder, value: Value, axis: int, kind: ops.Reduction) -> Value:
    """Each round adds what lies twice as far back. The sums form a tree, so rounding grows slowly."""
    length = value.shape[axis]

    def add_earlier(_: Expr, sums: Value, gap: Expr) -> Carried:
        count = maximum(0, length - gap)
        later = builder.map(kind.value, builder.along(sums, axis, gap, count), builder.along(sums, axis, 0, count))
        return builder.put(sums, later, axis, gap), 2 * gap

    return as_value(builder.loop(_doublings(length), [value, 1], add_earlier)[0])


def argsort(builder: GraphBuilder, keys: Value, count: Expr) -> Value:
    *batch, length = keys.shape
    rows = builder.reshape(keys, product(batch), length)
    for_long_rows = _pick_least if bounds(count)[1] <= _FEW else _bitonic
    is_short = any_of(less_equal(length, _SHORT_ROW), less_equal(product(keys.shape) * length, _FEW_PAIRS))
    order = builder.branch(
        is_short, lambda: _count_ranks(builder, rows, count), lambda: for_long_rows(builder, rows, count)
    )
    return builder.reshape(order, *batch, count)


def _precedes(builder: GraphBuilder, key: Value, position: Value, other_key: Value, other_position: Value) -> Value:
    is_tie = builder.map("equal", key, other_key)
    return builder.where(is_tie, builder.map("less", position, other_position), builder.map("less", key, other_key))


def _count_ranks(builder: GraphBuilder, keys: Value, count: Expr) -> Value:
    """An element's rank is how many precede it. The sums are in float32, which is exact here and far faster."""
    rows, length = keys.shape
    pairs, wanted = (rows, length, length), (rows, count, length)
    others = builder.spread(builder.reshape(keys, rows, 1, length), pairs)
    ahead = _precedes(
        builder, others, builder.counting(pairs), builder.reshape(keys, rows, length, 1), builder.counting(pairs, 1)
    )
    total = ops.Reduce(ops.Reduction.SUM, (2,))
    ranks = builder.reshape(builder.apply(total, builder.apply(ops.Cast(float32), ahead)), rows, 1, length)
    places, positions = (builder.apply(ops.Cast(float32), builder.counting(wanted, axis)) for axis in (1, 2))
    found = builder.apply(total, builder.where(builder.map("equal", places, ranks), positions, 0))
    return builder.reshape(builder.apply(ops.Cast(int32), found), rows, count)


def _pick_least(builder: GraphBuilder, keys: Value, count: Expr) -> Value:
    """Each round finds the least of what follows the last pick."""
    rows, least = keys.shape[0], ops.Reduce(ops.Reduction.MIN, (1,))

    def pick(place: Expr, order: Value, last_key: Value, last_position: Value) -> Carried:
        positions = builder.counting(keys.shape)
        last_key, last_position = (builder.spread(last, keys.shape) for last in (last_key, last_position))
        is_left = _precedes(builder, last_key, last_position, keys, positions)
        key = builder.apply(least, builder.where(is_left, keys, _INT32_MAX))
        is_tied = builder.map("and", is_left, builder.map("equal", keys, key))
        position = builder.apply(least, builder.where(is_tied, positions, _INT32_MAX))
        return builder.put(order, position, 1, place), key, position

    before_all = [builder.full(int32, (rows, 1), value) for value in (-_INT32_MAX - 1, -1)]
    return as_value(builder.loop(count, [builder.apply(ops.Empty(int32, (rows, count))), *before_all], pick)[0])


def _bitonic(builder: GraphBuilder, keys: Value, count: Expr) -> Value:
    """Batcher's network in Stone's form: every step compares the two halves of a row and interleaves them.

    Interleaving rotates the bits of a position, so `bits` steps bring each bit to the top in turn. Merge `m` compares
    on the last `m + 1` of them, downwards where bit `m + 1` of the original position is set.
    """
    rows, length = keys.shape
    bits = _doublings(length)
    doubled = builder.loop(bits - 1, [1], lambda _, size: [2 * size])[0]
    assert not isinstance(doubled, Value)
    half = minimum(doubled, length)  # Always the former; the latter bounds the workspace.

    def merge(number: Expr, keys: Value, positions: Value) -> Carried:
        def step(rotation: Expr, keys: Value, positions: Value, bit: Expr) -> Carried:
            lows, highs = ([builder.along(row, 1, start, half) for row in (keys, positions)] for start in (0, half))
            direction = builder.map("and", builder.counting((rows, half)), select(less(number + 1, bits), bit, 0))
            disordered = builder.map("xor", _precedes(builder, *highs, *lows), builder.map("not_equal", direction, 0))
            is_compared = less_equal(bits - 1 - number, rotation)
            swap = builder.map("and", disordered, is_compared)
            woven = []
            for low, high in zip(lows, highs, strict=True):
                evens = builder.put(
                    builder.apply(ops.Empty(int32, keys.shape)), builder.where(swap, high, low), 1, 0, 2
                )
                woven.append(builder.put(evens, builder.where(swap, low, high), 1, 1, 2))
            return (*woven, select(is_compared, 2 * bit, bit))

        return builder.loop(bits, [keys, positions, 1], step)[:2]

    padded = builder.put(builder.full(int32, (rows, 2 * half), _INT32_MAX), keys, 1, 0)
    _, order = builder.loop(bits, [padded, builder.counting(padded.shape)], merge)
    return builder.along(as_value(order), 1, 0, count)
