"""The emitted C++ computes what Python's ints do, with no overflow in a narrower type on the way."""

import random
import shutil
import subprocess
import sys

import pytest

from tests.symbolic.generate import CONSTANTS, SYMBOLS, answers, point, sample
from tilefwk import symbolic as s
from tilefwk.codegen import INCLUDE
from tilefwk.errors import CapacityError

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
HELPERS = (INCLUDE / "tilefwk/integers.inc").read_text()


def run_cpp(cases, folder):
    """The value of each expression at each of its points, from one translation unit that traps on overflow."""
    names = [symbol.name for symbol in SYMBOLS]
    parameters = ", ".join(f"int64_t {name}" for name in names)
    functions = "".join(f"int64_t f{n}({parameters}) {{ return {s.to_cpp(e)}; }}\n" for n, (e, _) in enumerate(cases))
    (folder / "main.cpp").write_text(
        f"#include <stdint.h>\n#include <stdio.h>\n#define TW_INLINE static inline\n{HELPERS}{functions}"
        f"int64_t (*const table[])({parameters}) = {{{', '.join(f'f{n}' for n in range(len(cases)))}}};\n"
        f"int main() {{ long long which, {', '.join(names)};\n"
        f'while (scanf("{"%lld " * (len(names) + 1)}", &which, &{", &".join(names)}) > 0)\n'
        f'printf("%lld\\n", (long long)table[which]({", ".join(names)})); }}\n'
    )
    compiler = ["g++"] if shutil.which("g++") else [sys.executable, "-m", "ziglang", "c++"]
    subprocess.run([*compiler, "-O0", "-ftrapv", "-Werror=overflow", "main.cpp", "-o", "main"], cwd=folder, check=True)
    rows = "".join(f"{n} {' '.join(str(at[x]) for x in names)}\n" for n, (_, ats) in enumerate(cases) for at in ats)
    output = iter(
        subprocess.run([folder / "main"], input=rows, capture_output=True, text=True, check=True).stdout.split()
    )
    return [[int(next(output)) for _ in points] for _, points in cases]


def test_random_expressions(tmp_path, seed=0, count=600):
    rng, cases = random.Random(seed), []
    for _ in range(count):
        case = sample(rng, rng.randint(2, 4))
        cases.append((case, [at for at, _ in answers(case, rng)]))
        # Past 32 bits, but with so few factors that 64 are enough.
        case = sample(rng, 2, constants=(*CONSTANTS[:4], 50_000, -50_000))
        cases.append((case, [at for at in (point(rng, 50_000) for _ in range(8)) if case.at(at) is not None]))
    results = run_cpp([(case.expr, points) for case, points in cases], tmp_path)
    for (case, points), values in zip(cases, results, strict=True):
        assert values == [case.at(at) for at in points], s.to_cpp(case.expr)


def test_the_edges_of_int_and_int64(tmp_path):
    a, b, *_ = SYMBOLS
    big, positive = 2**31 - 1, s.less(0, b)
    table = [
        (positive * big + big, lambda a: 2 * big),
        (s.select(positive, big, 5) * 4, lambda a: 4 * big),
        (-positive * big - big, lambda a: -2 * big),
        (s.less(-5, a), lambda a: a > -5),
        (s.less(a, 5), lambda a: a < 5),
        (s.equal(a, INT64_MIN), lambda a: a == INT64_MIN),
        (s.not_equal(a, INT64_MAX), lambda a: a != INT64_MAX),
        (s.less(a, b), lambda a: a < 1),
        (s.maximum(a, INT64_MIN), lambda a: a),
        (INT64_MIN, lambda a: INT64_MIN),
        (a // 3, lambda a: a // 3),
        (a % 3, lambda a: a % 3),
        (a % -3, lambda a: a % -3),
    ]
    values = [INT64_MIN, -7, 0, 2**31, INT64_MAX]
    points = [{**point(random.Random(0)), "a": value, "b": 1} for value in values]
    results = run_cpp([(expr, points) for expr, _ in table], tmp_path)
    assert results == [[meaning(value) for value in values] for _, meaning in table]


def test_a_number_past_64_bits_is_refused():
    with pytest.raises(CapacityError, match="64 bits"):
        s.to_cpp(SYMBOLS[0] * 2**63)
