"""Prices the vendor's own vector functions on the 950 by the model's rules, against their published cycles.

    python -m benchmarks.vector_loops

No rate is fitted on these. They are from hicann/cann-samples, under Samples/2_Performance. Explicit tiles cannot
rebuild the first two kernels whole: one reduces down columns in registers, and the other's tiles fit in UB only with
no float32 temporaries.
"""

from typing import NamedTuple

from tilefwk.dtypes import float16, float32
from tilefwk.target.a5.costs import cost_of_function

_CYCLES_IN_A_US = 1650


def unrolled(steps, moved, rows, registers, is_ragged=False):
    """One loop, with the registers of a row written out. `moved` has the dtype of each load and store of one."""
    cost = cost_of_function(steps.split(), moved)
    return cost.startup + rows * cost.short_row(registers, is_ragged)


def nested(steps, moved, rows, registers):
    cost = cost_of_function(steps.split(), moved)
    return cost.startup + rows * (cost.per_row + registers * cost.per_repeat)


class Row(NamedTuple):
    what: str
    measured_on: str
    published: float
    modelled: float

    @property
    def error(self):
        return self.modelled / self.published - 1


ROWS = (
    # flash_attn_lite_story v8: 32 blocks share 1024 x 1024 tiles. The kernel's time bounds that of its vector pipe. Its
    # two passes over the scores are one function, which starts once.
    Row(
        "Flash attention, 64 x 128 scores: unrolled loops for the maximum, the exponentials and the update",
        "a device, at most",
        21263.84 * _CYCLES_IN_A_US / (1024 * 1024 / 32),
        32 * cost_of_function(["muls", "max"], [float32]).short_row(4, False)
        + unrolled("muls exp_sub add cast pack", [float32] * 2, 32, 4)
        + unrolled("column multiply_add", [float32] * 3, 64, 2),
    ),
    # rms_norm_quant_story, step 5: a core takes 64 rows, 10 at a time, and its vector pipe is 82.9% busy.
    Row(
        "RMS norm to int8, 64 x 8192 in 7 tiles: two nested loops",
        "a device",
        49.0 * 0.829 * _CYCLES_IN_A_US,
        sum(
            nested("mul add", [float16], rows, 128)
            + nested("column div mul muls adds cast", [float16, float32, float16], rows, 128)
            for rows in (*[10] * 6, 4)
        ),
    ),
    # simd_vf_story: reduce_sum_ar_binary and elemwise_axpy_baseline.
    Row("Sums of 78 rows of 250, unrolled", "the vendor's simulator", 384, unrolled("row_sum", [float32], 78, 4, True)),
    Row("a * x + y, 19,500 elements", "the vendor's simulator", 625, nested("muls add", [float32] * 3, 1, 305)),
)

if __name__ == "__main__":
    print("| Vector functions | Measured on | Published, cycles | Modelled, cycles | Error |\n|---|---|--:|--:|--:|")
    for row in ROWS:
        print(f"| {row.what} | {row.measured_on} | {row.published:.0f} | {row.modelled:.0f} | {row.error:+.0%} |")
