"""For each kernel that is slow on purpose, `explain` names the line and the cause, and its remedy is faster."""

import re
from typing import NamedTuple

import numpy as np
import pytest

import tilefwk as tw
from tests.explain import slow
from tilefwk.sim.explain.explanation import Explanation


def f32(*shape):
    return tw.Tensor(tw.float32, shape)


def f16(*shape):
    return tw.Tensor(tw.float16, shape)


class Case(NamedTuple):
    arguments: tuple
    title: str
    cause: str  # A pattern, as is the remedy.
    remedy: str
    gain: float  # The least that the remedy must give.
    fast_arguments: tuple = ()
    fast_options: tuple = ()


CASES = {
    "unproved_independence": Case(
        (f32(96, 1024), np.arange(96, dtype=np.int32), f32(96, 1024)),
        "idle cores",
        r"1 of 48 .* no proof that its trips write different elements at slow.py:\d+",
        "parallel=True",
        3,
    ),
    "carried_number": Case(
        (f32(96, 1024), f32(96 * 1024)), "loop on the host", "96 in all.* needs `start`", "from the loop's index", 10
    ),
    "carried_tensor": Case((f32(256, 8192),), "idle cores", "needs what the one before wrote", "one op", 5),
    "host_read": Case((f32(64, 256), np.ones(1, np.float32)), "host reads", "waits for the device once", "tw.where", 5),
    "few_trips": Case(
        (f32(3072, 128), f32(8, 128), f32(3072, 128)), "idle cores", "2 of 48 .* has 2 trips", "smaller steps", 10
    ),
    "tiny_tiles": Case((f32(1024, 1024),), "small transfers", r"tiling\(vec=\[2, 64\]\)", "Drop tw.tiling", 2),
    "tiny_products": Case(
        (f16(1024, 1024), f16(1024, 1024)), "read again", r"32 times its size.*tiling\(cube", "Drop tw.tiling", 3
    ),
    "one_buffer": Case(
        (f16(2048, 1024), f16(1024, 2048)), "no overlap", "one copy of each tile", "Drop buffers=1", 1.5
    ),
    "unaligned_rows": Case(
        (f32(65536, 1025),), "unaligned rows", "`x` .* 4,100 apart", "multiples of 128", 1.4, (f32(65536, 1152),)
    ),
    "one_column": Case(
        (f32(1 << 19, 64),), "short rows", "`x` .* 64 elements apart", "this axis last", 5, (f32(64, 1 << 19),)
    ),
    "float32_product": Case(
        (f32(2048, 2048), f32(2048, 2048)), "cube arithmetic", "float32, which take 4 times", "float16", 1.5
    ),
    "copied_to_write": Case(
        (f32(8192, 1024), f32(1024)), "through GM", "cannot be made in place", "before the write", 1.4
    ),
    "long_rows": Case((f32(48, 1 << 21),), "read again", "`x`.* do not fit in a tile", "share a pass", 1.5),
    "ordered_scatter": Case(
        (f32(256, 256), np.arange(2048, dtype=np.int32) % 256, f32(2048, 256)),
        "small transfers",
        "deterministic scatter",
        "deterministic=False",
        1.5,
        fast_options=(("deterministic", False),),
    ),
    "across_a_call": Case((f32(4096, 2048),), "through GM", "Nothing is fused across the call", "traced in place", 1.5),
    "too_large_for_ub": Case(
        (f32(6144, 512), f32(16, 512), f32(6144, 512)), "through GM", "needs 262,144 bytes of UB", "smaller pieces", 2
    ),
    "wide_integers": Case((tw.Tensor(tw.int64, [2048]),) * 2, "vector arithmetic", "no int64", "Use int32", 3),
    "no_grid": Case((f32(4096, 512), f32(4096, 512)), "idle cores", "has no grid", "tiles.grid", 5),
    "one_copy": Case((f32(16384, 512), f32(16384, 512)), "no overlap", "asked to have one copy", "Drop copies=1", 1.15),
}


@pytest.mark.parametrize("name", CASES)
def test_the_remedy_makes_it_faster(name):
    kernel, case = getattr(slow, name), CASES[name]
    program = kernel.compile(*case.arguments, False)
    text = " ".join(program.explain(*case.arguments, False).split())
    finding = rf"\d+% {case.title} at slow.py:\d+ [^%]*?# slow Cause: ([^#]*?) Remedy: ([^#]*?\.)(?: \d+% | slow.py|$)"
    found = re.findall(finding, text)
    assert any(re.search(case.cause, cause) and re.search(case.remedy, remedy) for cause, remedy in found), text

    before, arguments = program.profile(*case.arguments, False), case.fast_arguments or case.arguments
    after = kernel.with_options(**dict(case.fast_options)).compile(*arguments, True).profile(*arguments, True)
    assert after.time_us * case.gain <= before.time_us

    for group in (*Explanation(before).groups, *Explanation(after).groups):
        assert sum(each.time_us for each in group.costs) == pytest.approx(group.time_us, rel=0.01)
        assert group.floor_us <= group.time_us
