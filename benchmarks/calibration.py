"""Holds the timing model to published device measurements.

    python -m benchmarks.calibration               the errors of both halves
    python -m benchmarks.calibration --brief       the same, listing only the held-out rows that are far out
    python -m benchmarks.calibration --only-fit    those of the rows marked "fit", for use while the model changes
    python -m benchmarks.calibration --fit         rates that better suit those rows
    python -m benchmarks.calibration --arch A5     any of these for the 950

published.csv has each figure, its source and its half, and published_950.csv those of the 950. The halves alternate
down each file, and each row's was fixed before it was modelled.
"""

import argparse
import csv
import statistics
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from benchmarks import library
from benchmarks.schedules import L1, UB, add, adds, attention, gemm, hand_offs, loads, panels, swizzled
from tilefwk import sim
from tilefwk.dtypes import DataType, bfloat16, float32
from tilefwk.ir.tile import Layout

HALVES = "fit", "held out"
FAR_OUT = 0.25

BIG, RAGGED, SHARED = (12288, 12288), (12288, 12287), (6144, 512)
SINGLE = [(0, 0x8000, 0x10000)]
DOUBLE = [*SINGLE, (0x18000, 0x20000, 0x28000)]
STAGGERED = [(0, 0x7F00, 0x20000), (0x10000, 0x17F00, 0x27F00)]
CUBED, TILE = (8192, 8192, 8192), (128, 256, 64)
WIDE, FLAT, ROW, SHORT = (1024, 576, 6144), (20, 6144, 16384), (1, 768, 5120), (160, 6144, 2048)


def pto_gemm(n):
    return gemm((n, n, n), TILE, (256, 256), panels(n // 4, n // 6, rows_first=True), "A3", out=float32)


def ascend_c_gemm(rounds=1, **options):
    order = panels(2048 // rounds, 1536, rows_first=False, rounds=rounds)
    return gemm(CUBED, TILE, (512, 256), order, "910B1", **options)


def catlass(size, tile, depth, group=3, target="910B3", **options):
    return gemm(size, tile, (depth, depth), swizzled(group), target, **options)


PRELOAD = {"b_layout": Layout.NZ, "shuffled": True}
SCHEDULES = {
    "dma-01": partial(loads, UB, (BIG[0] // 64, BIG[1]), (1, 64)),
    "dma-02": partial(loads, UB, BIG, (64, 64)),
    "dma-03": partial(loads, UB, BIG, (64, 1024)),
    "dma-04": partial(loads, UB, RAGGED, (64, 1024)),
    "dma-05": partial(loads, UB, BIG, (64, 1024), passes=4),
    "dma-06": partial(loads, UB, BIG, (64, 1024), passes=4, parts=4),
    "dma-07": partial(loads, UB, SHARED, (128, 64), everyone="in step"),
    "dma-08": partial(loads, UB, SHARED, (128, 64), everyone="staggered"),
    "dma-09": partial(loads, L1, BIG, (64, 64)),
    "dma-10": partial(loads, L1, BIG, (64, 256)),
    "dma-11": partial(loads, L1, RAGGED, (64, 256)),
    "dma-12": partial(loads, L1, BIG, (64, 1024), passes=4),
    "dma-13": partial(loads, L1, BIG, (64, 1024), passes=4, parts=4),
    "dma-14": partial(loads, L1, SHARED, (256, 64), everyone="in step"),
    "dma-15": partial(loads, L1, SHARED, (256, 64), everyone="staggered"),
    "vec-03": partial(add, 1, 4096, SINGLE),
    "vec-04": partial(add, 48, 4096, SINGLE),
    "vec-05": partial(add, 48, 16384, SINGLE),
    "vec-06": partial(add, 48, 16384, DOUBLE),
    "vec-07": partial(add, 48, 16384, DOUBLE, bypass=True),
    "vec-08": partial(add, 48, 16256, STAGGERED, bypass=True),
    "instr-01": partial(adds, 0, 0x10100, 0x20000),
    "instr-02": partial(adds, 0, 0x4000, 0x10000),
    "instr-03": partial(adds, 0, 0x10100, 0x4020),
    "instr-04": partial(adds, 0, 0x10100, 0x10100),
    "gemm-01": partial(pto_gemm, 1536),
    "gemm-03": partial(pto_gemm, 6144),
    "gemm-14": ascend_c_gemm,
    "gemm-15": partial(ascend_c_gemm, rounds=2),
    "gemm-16": partial(catlass, WIDE, TILE, 256, shuffled=True),
    "gemm-17": partial(catlass, WIDE, (256, 128, 64), 256, shuffled=True),
    "gemm-18": partial(catlass, FLAT, TILE, 256, **PRELOAD),
    "gemm-19": partial(catlass, FLAT, (32, 320, 32), 128, **PRELOAD),
    "gemm-20": partial(catlass, FLAT, TILE, 256, b_layout=Layout.ND),
    "gemm-21": partial(catlass, FLAT, (32, 320, 32), 128, b_layout=Layout.ND),
    "gemm-22": partial(catlass, ROW, (128, 128, 64), 256, target="910B2", dtype=float32, out=float32),
    "gemm-23": partial(catlass, ROW, (16, 32, 256), 1024, target="910B2", dtype=float32, out=float32),
    "gemm-24": partial(catlass, SHORT, TILE, 256, **PRELOAD),
    "gemm-25": partial(catlass, SHORT, TILE, 256, group=4, **PRELOAD),
    "gemm-43": partial(ascend_c_gemm, out=float32),
}
for number, queries in zip((15, 19, 23, 27), (128, 256, 512, 1024), strict=True):
    SCHEDULES[f"fa-{number}"] = partial(attention, queries, 4096, "910B1")
    SCHEDULES[f"fa-{number + 1}"] = partial(attention, queries, 8192, "910B1")
for number in range(29, 49):
    doublings = divmod(number - 29, 4)  # These were timed after warm-up runs, so the second launch counts.
    SCHEDULES[f"fa-{number}"] = partial(attention, 128 << doublings[0], 1024 << doublings[1], "910B2", runs=2)
for trips in (32, 64, 256, 1024):
    SCHEDULES[f"handoff-{trips}"] = partial(hand_offs, trips)
SCHEDULES["handoff-back"] = partial(hand_offs, 1024, to_cube=True)

BY_TURNS = [tuple(43520 * (3 * turn + operand) for operand in range(3)) for turn in range(2)]
SCHEDULES |= {
    "a5-02": partial(gemm, CUBED, (256, 256, 64), (256, 256), panels(2048, 1024, rows_first=False), "950PR"),
    "a5-03": partial(add, 1, 4096, SINGLE, target="950PR"),
    "a5-04": partial(add, 64, 21760, BY_TURNS, target="950PR"),
    "a5-05": partial(add, 64, 21760, BY_TURNS, bypass=True, target="950PR"),
    "a5-06": partial(loads, UB, BIG, (64, 1024), target="950PR"),
    "a5-07": partial(loads, L1, BIG, (64, 256), target="950PR"),
}

SHORTENED = {"dma-01": 64}  # 2.4 million identical loads; a 64th of them are modelled, and their time multiplied.

FILES = {"A2": "published.csv", "A5": "published_950.csv"}
FITTED = {
    "A2": (
        "hbm_read_gbps",
        "hbm_write_gbps",
        "same_address_slowdown",
        "miss_rate",
        "row_cycles",
        "transfer_cycles",
        "hbm_latency",
        "cross_flag_latency",
        "launch_us",
        "dispatch_us",
        "cube_dispatch_us",
        "mixed_launch_us",
    ),
    "A5": ("hbm_read_gbps", "hbm_write_gbps", "hbm_latency", "dispatch_us"),
}


@dataclass(frozen=True)
class Row:
    id: str
    half: str
    what: str
    published_us: float
    chip: str

    @property
    def is_rebuilt(self):
        """Whether the source gives its schedule. The others time the vendor's library."""
        return self.id in SCHEDULES

    @cached_property
    def program(self):
        if self.is_rebuilt:
            return SCHEDULES[self.id]()
        name, sizes, *named = self.id.split("-")
        size = tuple(map(int, sizes.split("x")))
        if named:
            return library.elementwise(name, *size, *[DataType[named[0]]] * 2, self.chip)
        if name == "gemm":
            return library.matmul(size, self.chip, b_layout=Layout.ND)
        if name == "linear":
            return library.matmul(size, self.chip, dtype=bfloat16, out=bfloat16)
        source, result = float32 if name == "narrow" else bfloat16, float32 if name == "widen" else bfloat16
        return library.elementwise(name if source is result else None, *size, source, result, self.chip)

    def profile(self, factors=None, **options):
        """With the rates named in `factors` multiplied by them."""
        target = self.program.target
        changed = {name: getattr(target.rates, name) * factor for name, factor in (factors or {}).items()}
        target = replace(target, rates=replace(target.rates, **changed))
        return sim.profile(replace(self.program, target=target), {}, **options)

    def modelled_us(self, factors=None, **options):
        return self.time_us(self.profile(factors, **options))

    def time_us(self, profile):
        launch = profile.timeline[-1]
        running = (launch.time_us - launch.overhead_us) * SHORTENED.get(self.id, 1)
        return running + (0 if self.id.startswith("instr") else launch.overhead_us)  # Those are timed on the core.


def published(half=None, arch="A2"):
    with Path(__file__).with_name(FILES[arch]).open(encoding="utf-8") as file:
        rows = [Row(row["id"], row["half"], row["what"], float(row["us"]), row["chip"]) for row in csv.DictReader(file)]
    return [row for row in rows if half in (None, row.half)]


def summary(errors):
    print("| Half | Kernels | Rows | Median error | Worst |\n|---|---|--:|--:|--:|")
    for half in dict.fromkeys(row.half for row in errors):
        for kernels, kinds in (("rebuilt", [True]), ("library", [False]), ("all", [True, False])):
            found = [error for row, error in errors.items() if row.half == half and row.is_rebuilt in kinds]
            median, worst = statistics.median(map(abs, found)), max(found, key=abs)
            print(f"| {half} | {kernels} | {len(found)} | {median:.1%} | {worst:+.0%} |")


def listing(errors):
    print("\n| Row | Half | Kernel | Published, us | Modelled, us | Error |\n|---|---|---|--:|--:|--:|")
    for row, error in errors.items():
        times = f"{row.published_us:.1f} | {row.published_us * (1 + error):.1f} | {error:+.1%}"
        print(f"| {row.id} | {row.half} | {row.what} | {times} |")


def report(halves, arch, brief):
    errors = {row: row.modelled_us() / row.published_us - 1 for half in halves for row in published(half, arch)}
    summary(errors)
    if brief:
        errors = {row: error for row, error in errors.items() if row.half == "held out" and abs(error) > FAR_OUT}
    if errors:
        listing(errors)


def fit(arch="A2", step=0.15, caution=2, effort=30_000):
    """The best rates if log times were linear in log rates, by least absolute error, since some rows are far out.

    `caution` holds back what the rows barely decide.
    """
    rows, fitted = published("fit", arch), FITTED[arch]
    rates = rows[0].program.target.rates

    def errors(factors=None, **options):
        return np.log([row.modelled_us(factors, **options) / row.published_us for row in rows])

    base, rough = errors(), errors(effort=effort)
    slopes = np.stack([errors({name: np.exp(step)}, effort=effort) - rough for name in fitted], axis=1) / step
    moves = np.zeros(len(fitted))
    for _ in range(50):  # Iteratively reweighted least squares.
        weighted = slopes.T / np.maximum(np.abs(base + slopes @ moves), 0.03)
        moves = np.linalg.solve(weighted @ slopes + caution * np.eye(len(fitted)), -weighted @ base)
    return {name: getattr(rates, name) * np.exp(move) for name, move in zip(fitted, moves, strict=True)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--only-fit", action="store_true")
    parser.add_argument("--brief", action="store_true")
    parser.add_argument("--arch", choices=FILES, default="A2")
    arguments = parser.parse_args()
    if arguments.fit:
        print("\n".join(f"{name} = {value:.4g}" for name, value in fit(arguments.arch).items()))
    else:
        report(HALVES[: 1 if arguments.only_fit else 2], arguments.arch, arguments.brief)
