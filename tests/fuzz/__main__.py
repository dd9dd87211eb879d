"""The long run: python -m tests.fuzz --count 10000"""

import argparse
import gc
import linecache
import sys
import time
import traceback
from collections import Counter, defaultdict

import tilefwk as tw
from tests.fuzz.compare import check, failure_of, shrink
from tests.fuzz.families import FAMILIES, family_of

REFUSALS = (tw.TraceError, tw.UnsupportedError, tw.CapacityError, tw.ShapeError, tw.DTypeError)
COLUMNS = ("agreed", "also on pto-cpu", "invalid in NumPy", "refused", "FAILED", "seconds")


def is_refusal(error):
    """What a verifier rejects was made by the compiler, whatever the error's type."""
    raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
    return isinstance(error, REFUSALS) and not raised_in.endswith("verifier.py")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--family", choices=FAMILIES, help="only this kind of program")
    parser.add_argument("--target", help="this chip, in place of each program's own, and skip the eager run")
    parser.add_argument("--cpu-every", type=int, default=0, help="also run every nth program on pto-cpu")
    parser.add_argument("--verify-every", type=int, default=1, help="verify every nth program after each pass")
    parser.add_argument("--random-plans", action="store_true", help="overrule the planner, and skip the eager run")
    parser.add_argument("--shrink", action="store_true", help="print each failing program, shrunk")
    options = parser.parse_args()
    gc.freeze()  # Or the collector spends a seventh of the run walking the imported modules.
    gc.set_threshold(100_000)
    tallies = defaultdict(Counter)
    for seed in range(options.first, options.first + options.count):
        on_cpu = options.cpu_every and seed % options.cpu_every == 0
        backends = ["sim"] if options.random_plans or options.target else ["eager", "sim"]
        if on_cpu:
            backends.append("pto-cpu")
        family, began = options.family or family_of(seed), time.process_time()
        program = FAMILIES[family](seed)
        program.target = options.target or program.target
        try:
            accepted = check(program, backends, seed % options.verify_every == 0, options.random_plans)
            verdict = "agreed" if accepted else "invalid in NumPy"
        except Exception as error:
            verdict = "refused" if is_refusal(error) else "FAILED"
            message = " ".join(str(error).split())[:230]
            print(f"seed {seed} ({family}) {verdict}: {type(error).__name__}: {message}", flush=True)
            if options.shrink:
                small = shrink(program, backends, options.random_plans)
                print(small.sizes, small.source, sep="\n")
                traceback.print_exception(failure_of(small, backends, options.random_plans), limit=-6, file=sys.stdout)
        tallies[family][verdict] += 1
        if on_cpu and verdict == "agreed":
            tallies[family]["also on pto-cpu"] += 1
        tallies[family]["seconds"] += time.process_time() - began
        linecache.clearcache()
    print(f"| Family | {' | '.join(COLUMNS)} |\n|---|{'--:|' * len(COLUMNS)}")
    for family, tally in [*tallies.items(), ("all", sum(tallies.values(), Counter()))]:
        print(f"| {family} | {' | '.join(f'{tally[column]:.0f}' for column in COLUMNS)} |")
    return int(any(tally["FAILED"] for tally in tallies.values()))


raise SystemExit(main())
