"""Running sums and sorts, as whole-tensor steps whose number grows with the logarithm of the length."""

from __future__ import annotations

from tilefwk.dtypes import float32, int32
from tilefwk.ir import ops
from tilefwk.ir.graph import Value, as_value
from tilefwk.passes.expand.writer import Carried, Writer
from tilefwk.symbolic import Expr, any_of, bounds, less, less_equal, maximum, minimum, product, select

_INT32_MAX = (1 << 31) - 1
_SHORT_ROW = 1024  # Up to here, comparing all pairs is cheaper than a network.
_FEW_PAIRS = 1 << 22  # And so it is for this many pairs in all, where the network's launches would lead.
_FEW = 32  # Up to this many, picking them one by one is cheaper than sorting.


def _doublings(length: Expr) -> Expr:
    """How often 1 must double to reach `length`."""
    return sum(less(1 << bit, length) for bit in range(int(min(bounds(length)[1], _INT32_MAX)).bit_length()))


def scan(writer: Writer, value: Value, axis: int) -> Value:
    """Each round adds what lies twice as far back. The sums form a tree, so rounding grows slowly."""
    length = value.shape[axis]

    def add_earlier(_: Expr, sums: Value, gap: Expr) -> Carried:
        count = maximum(0, length - gap)
        later = writer.map("add", writer.along(sums, axis, gap, count), writer.along(sums, axis, 0, count))
        return writer.put(sums, later, axis, gap), 2 * gap

    return as_value(writer.loop(_doublings(length), [value, 1], add_earlier)[0])


def argsort(writer: Writer, keys: Value, count: Expr) -> Value:
    *batch, length = keys.shape
    rows = writer.reshape(keys, product(batch), length)
    for_long_rows = _pick_least if bounds(count)[1] <= _FEW else _bitonic
    is_short = any_of(less_equal(length, _SHORT_ROW), less_equal(product(keys.shape) * length, _FEW_PAIRS))
    order = writer.branch(
        is_short, lambda: _count_ranks(writer, rows, count), lambda: for_long_rows(writer, rows, count)
    )
    return writer.reshape(order, *batch, count)


def _precedes(writer: Writer, key: Value, position: Value, other_key: Value, other_position: Value) -> Value:
    is_tie = writer.map("equal", key, other_key)
    return writer.where(is_tie, writer.map("less", position, other_position), writer.map("less", key, other_key))


def _count_ranks(writer: Writer, keys: Value, count: Expr) -> Value:
    """An element's rank is how many precede it. The sums are in float32, which is exact here and far faster."""
    rows, length = keys.shape
    pairs, wanted = (rows, length, length), (rows, count, length)
    others = writer.spread(writer.reshape(keys, rows, 1, length), pairs)
    ahead = _precedes(
        writer, others, writer.counting(pairs), writer.reshape(keys, rows, length, 1), writer.counting(pairs, 1)
    )
    total = ops.Reduce(ops.Reduction.SUM, (2,))
    ranks = writer.reshape(writer.apply(total, writer.apply(ops.Cast(float32), ahead)), rows, 1, length)
    places, positions = (writer.apply(ops.Cast(float32), writer.counting(wanted, axis)) for axis in (1, 2))
    found = writer.apply(total, writer.where(writer.map("equal", places, ranks), positions, 0))
    return writer.reshape(writer.apply(ops.Cast(int32), found), rows, count)


def _pick_least(writer: Writer, keys: Value, count: Expr) -> Value:
    """Each round finds the least of what follows the last pick."""
    rows, least = keys.shape[0], ops.Reduce(ops.Reduction.MIN, (1,))

    def pick(place: Expr, order: Value, last_key: Value, last_position: Value) -> Carried:
        positions = writer.counting(keys.shape)
        last_key, last_position = (writer.spread(last, keys.shape) for last in (last_key, last_position))
        is_left = _precedes(writer, last_key, last_position, keys, positions)
        key = writer.apply(least, writer.where(is_left, keys, _INT32_MAX))
        is_tied = writer.map("and", is_left, writer.map("equal", keys, key))
        position = writer.apply(least, writer.where(is_tied, positions, _INT32_MAX))
        return writer.put(order, position, 1, place), key, position

    before_all = [writer.full(int32, (rows, 1), value) for value in (-_INT32_MAX - 1, -1)]
    return as_value(writer.loop(count, [writer.apply(ops.Empty(int32, (rows, count))), *before_all], pick)[0])


def _bitonic(writer: Writer, keys: Value, count: Expr) -> Value:
    """Batcher's network in Stone's form: every step compares the two halves of a row and interleaves them.

    Interleaving rotates the bits of a position, so `bits` steps bring each bit to the top in turn. Merge `m` compares
    on the last `m + 1` of them, downwards where bit `m + 1` of the original position is set.
    """
    rows, length = keys.shape
    bits = _doublings(length)
    doubled = writer.loop(bits - 1, [1], lambda _, size: [2 * size])[0]
    assert not isinstance(doubled, Value)
    half = minimum(doubled, length)  # Always the former; the latter bounds the workspace.

    def merge(number: Expr, keys: Value, positions: Value) -> Carried:
        def step(turn: Expr, keys: Value, positions: Value, bit: Expr) -> Carried:
            lows, highs = ([writer.along(row, 1, start, half) for row in (keys, positions)] for start in (0, half))
            direction = writer.map("and", writer.counting((rows, half)), select(less(number + 1, bits), bit, 0))
            disordered = writer.map("xor", _precedes(writer, *highs, *lows), writer.map("not_equal", direction, 0))
            is_compared = less_equal(bits - 1 - number, turn)
            swap = writer.map("and", disordered, is_compared)
            woven = []
            for low, high in zip(lows, highs, strict=True):
                evens = writer.put(writer.apply(ops.Empty(int32, keys.shape)), writer.where(swap, high, low), 1, 0, 2)
                woven.append(writer.put(evens, writer.where(swap, low, high), 1, 1, 2))
            return (*woven, select(is_compared, 2 * bit, bit))

        return writer.loop(bits, [keys, positions, 1], step)[:2]

    padded = writer.put(writer.full(int32, (rows, 2 * half), _INT32_MAX), keys, 1, 0)
    _, order = writer.loop(bits, [padded, writer.counting(padded.shape)], merge)
    return writer.along(as_value(order), 1, 0, count)
