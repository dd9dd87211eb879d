"""The long run: python -m tests.fuzz --count 20000. Odd seeds have control flow."""

import argparse
import gc
import traceback
from collections import Counter

import tilefwk as tw
from tests.fuzz.compare import check, failure_of, shrink
from tests.fuzz.programs import generate

REFUSALS = (tw.TraceError, tw.UnsupportedError, tw.CapacityError, tw.ShapeError, tw.DTypeError)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--cpu-every", type=int, default=0, help="also run every nth program on pto-cpu")
    parser.add_argument("--shrink", action="store_true", help="print each failing program, shrunk")
    options = parser.parse_args()
    gc.freeze()  # Or the collector spends a seventh of the run walking the imported modules.
    gc.set_threshold(100_000)
    tally = Counter()
    for seed in range(options.first, options.first + options.count):
        on_cpu = options.cpu_every and seed % options.cpu_every == 0
        backends = ("eager", "sim", "pto-cpu") if on_cpu else ("eager", "sim")
        program = generate(seed, control_flow=seed % 2 == 1)
        try:
            verdict = "agreed" if check(program, backends) else "invalid in NumPy"
        except Exception as error:
            verdict = "refused" if isinstance(error, REFUSALS) else "FAILED"
            print(f"seed {seed} {verdict}: {type(error).__name__}: {' '.join(str(error).split())[:230]}", flush=True)
            if options.shrink:
                small = shrink(program, backends)
                print(small.sizes, small.source, *traceback.format_exception(failure_of(small, backends), -6), sep="\n")
        tally.update([verdict, *(["also on pto-cpu"] if on_cpu and verdict == "agreed" else [])])
    print(dict(tally))
    return int(tally["FAILED"] > 0)


raise SystemExit(main())
