"""The long run: python -m tests.importers.fuzz --count 3000"""

import argparse
import gc
import itertools
import logging
from collections import Counter

from tqdm import tqdm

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
    seeds = range(options.first, options.first + options.count)
    batches = (judge(list(batch)) for _, batch in itertools.groupby(seeds, lambda seed: seed // BATCH))
    for program, verdict, reason in tqdm(itertools.chain.from_iterable(batches), total=len(seeds), unit="program"):
        tally[verdict] += 1
        if reason:
            tqdm.write(f"seed {program.seed}, by {route_of(program.seed)}: {verdict}: {reason}")
        if verdict in FAILURES:
            tqdm.write(str(program))
    print("| Verdict | Programs |\n|---|--:|")
    for verdict in dict.fromkeys([*tally, *FAILURES]):
        print(f"| {verdict} | {tally[verdict]} |")
    return int(any(tally[verdict] for verdict in FAILURES))


raise SystemExit(main())
