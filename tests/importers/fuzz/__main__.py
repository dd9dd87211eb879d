"""The long run: python -m tests.importers.fuzz --count 3000"""

import argparse
import gc
import itertools
import logging
from collections import Counter

from tests.importers.fuzz.compare import BATCH, FAILURES, judge, route_of


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=3000)
    options = parser.parse_args()
    logging.disable()  # torch logs each program that it cannot trace.
    gc.freeze()
    gc.set_threshold(100_000)
    tally = Counter()
    for _, seeds in itertools.groupby(range(options.first, options.first + options.count), lambda seed: seed // BATCH):
        for program, verdict, reason in judge(list(seeds)):
            tally[verdict] += 1
            if reason:
                print(f"seed {program.seed}, by {route_of(program.seed)}: {verdict}: {reason}", flush=True)
            if verdict in FAILURES:
                print(program, flush=True)
    print(dict(tally))
    return int(any(tally[verdict] for verdict in FAILURES))


raise SystemExit(main())
