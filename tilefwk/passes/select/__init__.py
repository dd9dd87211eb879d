"""Leave only the instructions that the vector unit has: it computes in float32 and int32, and a little in float16.

    t2: bfloat16 = add(t0, t1)     =>     t2: float32 = convert(t0)
                                          t3: float32 = convert(t1)
                                          t4: float32 = add(t2, t3)
                                          t5: bfloat16 = convert(t4)

Each value is built in every way that might be wanted, and what no store needs is dropped at the end.
"""

from __future__ import annotations

from dataclasses import replace

from tilefwk.dtypes import int64
from tilefwk.ir.remarks import Reason, Remark
from tilefwk.ir.schedule import Compute, ReduceTerm, Step, Task, VectorStage, map_steps, stages_in
from tilefwk.target import Target


def select_instructions(task: Task, target: Target) -> Task:
    def change(step: Step) -> Step:
        if not isinstance(step, VectorStage):
            return step
        from tilefwk.passes.select.stages import select_stage

        return select_stage(step, target.arch)

    terms = (term for stage in stages_in(task.body) if isinstance(stage, VectorStage) for term in stage.terms)
    wide = (term for term in terms if term.dtype is int64 and isinstance(term, Compute | ReduceTerm))
    remarks = (*task.remarks, *(Remark(Reason.TWO_WORDS, term.location) for term in wide))
    return replace(task, body=map_steps(task.body, change), remarks=remarks)
