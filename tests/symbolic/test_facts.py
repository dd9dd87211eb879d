"""What Facts proves is true wherever the facts hold, and it proves what tiling needs."""

import random

from tests.symbolic.generate import COMPARISONS, LOGIC, SYMBOLS, point, sample
from tilefwk import symbolic as s


def situations(seed, count):
    """Facts over a few symbols, and points at which they hold."""
    rng = random.Random(seed)
    for _ in range(count):
        symbols = rng.sample(SYMBOLS, rng.randint(2, 3))
        roots = COMPARISONS[:2] * 4 + COMPARISONS + LOGIC
        assumed = [sample(rng, rng.randint(1, 3), symbols, root=roots) for _ in range(rng.randint(1, 3))]
        points = [at for at in (point(rng) for _ in range(40)) if all(fact.at(at) for fact in assumed)]
        if points:
            yield s.Facts().assume(*(fact.expr for fact in assumed)), symbols, points, rng


def test_what_is_proved_is_true(seed=0, count=400):
    proved = 0
    for facts, symbols, points, rng in situations(seed, count):
        for goal in (sample(rng, rng.randint(1, 3), symbols, root=COMPARISONS + LOGIC) for _ in range(8)):
            if not isinstance(goal.expr, int) and facts.proves(goal.expr):
                proved += 1
                assert all(goal.at(at) != 0 for at in points), (facts, goal.expr)
    assert proved > count // 8


def test_simplifying_keeps_the_value(seed=1, count=300):
    changed = 0
    for facts, symbols, points, rng in situations(seed, count):
        for case in (sample(rng, 3, symbols) for _ in range(4)):
            if defined := [at for at in points if case.at(at) is not None]:
                simple = facts.simplify(case.expr)
                changed += simple != case.expr
                assert all(s.evaluate(simple, at) == case.at(at) for at in defined), (facts, case.expr)
    assert changed > count // 10


def test_an_upper_bound_is_never_exceeded(seed=2, count=400):
    found = 0
    for facts, symbols, points, rng in situations(seed, count):
        for case in (sample(rng, 3, symbols) for _ in range(4)):
            if (bound := facts.upper_bound(case.expr, symbols[1:])) is not None:
                found += bound != case.expr
                assert s.symbols_in(bound) <= set(symbols[1:])
                defined = (at for at in points if case.at(at) is not None)
                assert all(case.at(at) <= s.evaluate(bound, at) for at in defined), (facts, case.expr, bound)
    assert found > count // 4


def test_a_trend_holds_between_any_two_values(seed=3, count=600):
    rng, moving = random.Random(seed), 0
    for _ in range(count):
        index, *_ = symbols = rng.sample(SYMBOLS, 2)
        case = sample(rng, rng.randint(1, 3), symbols)
        if (slope := s.trend(case.expr, index, s.Facts())) is None:
            continue
        moving += slope != 0
        others = point(rng)
        places = sorted({point(rng)[index.name] for _ in range(8)})
        values = [value for place in places if (value := case.at(others | {index.name: place})) is not None]
        assert values == sorted(values, reverse=slope < 0) and (slope or len(set(values)) < 2), (case.expr, others)
    assert moving > count // 8


def test_the_tail_of_a_tiled_loop():
    size, i = s.Symbol("size", 0), s.Symbol("i", 0)
    facts = s.Facts().assume(s.less(i, s.ceil_div(size, 128)))
    rows = s.minimum(128, size - i * 128)
    assert facts.proves(s.less(0, rows)) and facts.proves(s.less_equal(i * 128 + rows, size))
    assert not facts.proves(s.equal(rows, 128))
    assert facts.simplify(s.maximum(rows, 0)) == rows
    assert facts.upper_bound(rows, []) == 128


def test_a_bound_does_not_take_a_division_from_behind_its_guard():
    i, n = s.Symbol("i", 0), s.Symbol("n", 0)
    bound = s.Facts().upper_bound(s.select(s.less(i, n), 100 // n, 1), [n])
    assert s.evaluate(bound, {"n": 0}) >= 1


def test_a_product_is_bounded_where_the_facts_keep_its_factors_from_being_negative():
    rows, i, n = s.Symbol("rows", 0), s.Symbol("i", 0), s.Symbol("n")
    size = rows * s.minimum(4, rows - i) * s.maximum(0, n)
    bound = s.Facts().assume(s.less(i, rows)).upper_bound(size, [rows, n])
    assert bound == rows * s.minimum(4, rows) * s.maximum(0, n)
