"""The passes take what differs between chips from the target's architecture, and from nowhere else."""

from dataclasses import replace

import pytest

import tilefwk as tw
from tilefwk.ir.tile import Instruction, PipeBarrier
from tilefwk.passes import lower
from tilefwk.target import ARCHITECTURES, Layout, Pipe, Target, get_target


@pytest.fixture
def statements(monkeypatch):
    """Those of a kernel, on an A2 with some changes."""

    def compile_for(function, *shapes, **changes):
        monkeypatch.setitem(ARCHITECTURES, "other", replace(ARCHITECTURES["A2"], name="other", **changes))
        graph = tw.jit(function).compile(*(tw.Tensor(tw.float16, shape) for shape in shapes)).graph
        tiles = lower(graph, replace(get_target("910B2"), architecture="other"))
        return [each for kernel in tiles.kernels for each in kernel.statements()]

    return compile_for


def names(statements):
    return [each.name for each in statements if isinstance(each, Instruction)]


def test_native_dtypes(statements):
    assert "convert" not in names(statements(tw.add, [64], [64]))
    assert "convert" in names(statements(tw.add, [64], [64], narrow_dtypes=()))


def test_barrier_rules(statements):
    def barriers(**changes):
        return [each for each in statements(lambda x: tw.exp(x) * 2, [64], **changes) if isinstance(each, PipeBarrier)]

    assert barriers()
    assert barriers(in_order_pipes=frozenset(Pipe)) == []


def test_flag_ids(statements):
    with pytest.raises(tw.CapacityError, match="use 1 to 1"):
        statements(tw.add, [64], [64], flag_ids=3)


def test_layouts_and_the_instruction_table(statements):
    with pytest.raises(tw.UnsupportedError, match="extract takes"):
        statements(lambda a, b: a @ b, [64, 64], [64, 64], left_layout=Layout.NZ)


def test_memories(monkeypatch):
    doubled = tuple(replace(memory, size=2 * memory.size) for memory in ARCHITECTURES["A2"].memories)
    monkeypatch.setitem(ARCHITECTURES, "other", replace(ARCHITECTURES["A2"], memories=doubled))
    assert Target("new", 8, 1000, 1 << 20, architecture="other").memories == doubled
