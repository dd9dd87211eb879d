"""The schedule IR: its verifier refuses each broken rule, and rewriting keeps its annotations true."""

from dataclasses import replace

import pytest

import tilefwk as tw
from tilefwk.dtypes import float16, float32
from tilefwk.ir import schedule as s
from tilefwk.ir.schedule.access import disjoint
from tilefwk.ir.schedule.plans import CubePlan, VectorPlan
from tilefwk.ir.schedule.verifier import verify_schedule
from tilefwk.ir.tile import Assign
from tilefwk.ir.traversal import find, rewrite, substitute_all
from tilefwk.passes import PASSES, run_passes
from tilefwk.symbolic import Symbol
from tilefwk.target import Core, get_target

STRAY = Symbol("stray", 0)


@tw.jit
def pool(
    x: tw.Tensor[tw.float16, "B", 8, 32, 64], w: tw.Tensor[tw.float16, 64, 64], out: tw.Tensor[tw.float32, "B", 32, 64]
):
    for b in tw.loop(x.shape[0]):
        for j in tw.loop(8):
            h = tw.matmul(x[b, j], w, out_dtype=tw.float32)
            out[b] += h - tw.min(h, axis=1, keepdims=True)


@pytest.fixture(scope="module")
def after():
    every = run_passes(pool.compile().graph, get_target("910B2"))
    return {name: program for name, program in every if isinstance(program, s.Schedule)}


def test_every_schedule_pass_is_verified(after):
    assert list(after) == list(PASSES[PASSES.index("bufferize") : PASSES.index("tile")])
    for schedule in after.values():
        verify_schedule(schedule)


def changing(kind, **fields):
    """An edit of every outermost node of a kind. A field's new value may be a function of the node."""

    def change(node):
        return replace(node, **{name: new(node) if callable(new) else new for name, new in fields.items()})

    return lambda schedule: rewrite(schedule, kind, change)


def renaming(**names):
    return lambda schedule: s.rename_buffers(schedule, names)


def appending(step):
    return lambda schedule: replace(schedule, steps=(*schedule.steps, step))


def copy_of(buffer):
    access = s.Access(buffer, float32, 0, (1,))
    return s.VectorStage((8,), frozenset(), (s.Load(access),), (s.Store(replace(access, buffer="out"), 0),))


BREACHES = [
    ("fuse", changing(s.Access, offset=STRAY), "scope", "stray is used where it is not set"),
    ("fuse", changing(s.Box, starts=lambda box: (STRAY, *box.starts[1:])), "scope", "stray"),
    ("fuse", changing(s.Box, starts=lambda box: (1 << 70, *box.starts[1:])), "boxes", "starts before its box"),
    ("fuse", changing(s.Box, spans=()), "boxes", "a start and a span for each axis"),
    ("fuse", appending(Assign(STRAY, STRAY + 1)), "scope", "stray"),
    ("fuse", renaming(w="nowhere"), "buffers", "no buffer 'nowhere'"),
    ("fuse", renaming(out="x"), "buffers", "x is written"),
    ("fuse", lambda schedule: replace(schedule, temporaries={"x": 64}), "names", "'x' is used twice"),
    ("fuse", appending(copy_of("tmp")), "private", "tmp is not a temporary that only the loop"),
    ("fuse", changing(s.LoopStep, step=0), "loops", "positive step"),
    ("fuse", changing(s.Store, term=99), "stages", "no t99 to store"),
    ("fuse", changing(s.Store, access=lambda store: replace(store.access, dtype=float16)), "stages", "stored as"),
    ("fuse", changing(s.Store, access=lambda store: replace(store.access, strides=(0, 1))), "stages", "again and"),
    ("fuse", changing(s.Compute, args=(99, 0)), "stages", "does not come before it"),
    ("fuse", changing(s.VectorStage, extents=(32, 8, 8)), "stages", "needs 3 strides"),
    ("fuse", changing(s.VectorStage, stores=()), "stages", "stores nothing"),
    ("fuse", changing(s.Matrix, transposed=True), "stages", "not contiguous"),
    ("fuse", changing(s.Load, access=lambda load: replace(load.access, strides=(-64, 1))), "accesses", "negative"),
    ("fuse", appending(s.Exchange()), "placement", "belongs in a task"),
    ("distribute", appending(copy_of("out")), "placement", "left outside the tasks"),
    ("distribute", changing(s.TaskCall, task="other"), "calls", "no task 'other'"),
    ("distribute", changing(s.TaskCall, scalars=()), "calls", "takes 4 buffers and 1 scalars"),
    ("distribute", changing(s.TaskCall, buffers=("x", "w", "out", "out")), "private", "is no temporary"),
    ("distribute", changing(s.Task, grid=()), "tasks", "without a grid is independent stages"),
    ("distribute", changing(s.Task, scalars=(STRAY,)), "scope", "in task pool_loop, B is used"),
    ("skew", changing(s.Private, copies=0), "accesses", "picks none of its 0 copies"),
    ("plan", changing(s.Task, blocks=None), "placement", "planned whole"),
    ("plan", changing(VectorPlan, rows=1), "stages", "more than a tile holds"),
    ("plan", changing(CubePlan, k_l0=48), "stages", "do not nest"),
]


@pytest.mark.parametrize(("name", "edit", "rule", "message"), BREACHES, ids=[breach[-1] for breach in BREACHES])
def test_a_broken_rule_is_named(after, name, edit, rule, message):
    with pytest.raises(tw.Error, match=rf"{message}.*\(rule: {rule}\)"):
        verify_schedule(edit(after[name]))


def test_a_substitution_reaches_the_boxes():
    i, j = Symbol("i", 0, 7), Symbol("j", 0, 7)

    def row(index):
        return s.Access("x", float32, index * 64, (1,), s.Box((9, 64), (index, 0), (1, 64)))

    assert disjoint(row(i), row(i + 1))
    moved = substitute_all(row(i + 1), {i: j - 1})
    assert moved.box == row(j).box
    assert not disjoint(moved, row(j))


def test_renaming_a_buffer_reaches_the_loops_that_own_it(after):
    renamed = s.rename_buffers(after["fuse"].steps, {"tmp": "scratch"})
    assert [step.private for step in s.walk(renamed) if isinstance(step, s.LoopStep)] == [("scratch",)] * 2


def test_a_plan_is_a_value(after):
    again = dict(run_passes(pool.compile().graph, get_target("910B2")))["plan"]
    first, second = (list(find(schedule.tasks, (VectorPlan, CubePlan))) for schedule in (after["plan"], again))
    assert [plan.core for plan in first] == [Core.CUBE, Core.VECTOR, Core.VECTOR]  # The last drains the pipeline.
    assert first == second and first[0] is not second[0] and len({*first, *second}) == 2
