"""Lower the table of modelled-time ceilings to what the compiler now reaches: python -m tests.speed.ceilings"""

import argparse
import csv
import math
from pathlib import Path

from tests.speed.cases import CASES

TABLE = Path(__file__).with_suffix(".csv")
MARGIN = 1.01


def read_ceilings():
    with TABLE.open(encoding="utf-8", newline="") as file:
        return {row["case"]: float(row["modelled_us"]) for row in csv.DictReader(file)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rebase", action="store_true", help="let ceilings rise too, after a change to the model")
    old = {} if parser.parse_args().rebase else read_ceilings()
    new = {
        name: min(old.get(name, math.inf), math.ceil(case.time_us() * MARGIN * 10) / 10) for name, case in CASES.items()
    }
    with TABLE.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("case", "modelled_us"), *new.items()])


if __name__ == "__main__":
    main()
