"""torch's decompositions, for the ops that have no rule."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from tilefwk.errors import Error, UnsupportedError
from tilefwk.importers.aten import name_of, rule_for
from tilefwk.importers.corrections import AsInEager
from tilefwk.importers.private import decomposition_table, with_signature
from tilefwk.importers.translate import targets_without_rules
from tilefwk.importers.writes import written_by

Table = dict[Any, Callable[..., Any]]

# Core ops that are short compositions of others. torch's default table leaves them whole.
_COMPOSED = (
    "_native_batch_norm_legit_functional adaptive_max_pool2d col2im grid_sampler_2d "
    "reflection_pad1d reflection_pad2d reflection_pad3d "
    "upsample_bicubic2d _batch_norm_with_update_functional addmv dist narrow_copy"
)


def decompositions(base: Table) -> Table:
    names = {f"aten.{name}" for name in _COMPOSED.split()}
    extra = {op: how for op, how in decomposition_table.items() if str(getattr(op, "overloadpacket", "")) in names}
    return {op: how for op, how in (base | extra).items() if rule_for(op) is None}


def _with_written_attributes_as_buffers(exported: ExportedProgram) -> ExportedProgram:
    """Export lets a model write a tensor that is a plain attribute, but decomposing does not."""
    written = {each.name for node in exported.graph.nodes for each in written_by(node)}
    specs = [
        replace(spec, kind=InputKind.BUFFER, persistent=False)
        if spec.kind is InputKind.CONSTANT_TENSOR and spec.arg.name in written
        else spec
        for spec in exported.graph_signature.input_specs
    ]
    return with_signature(exported, replace(exported.graph_signature, input_specs=specs))


def decomposed(exported: ExportedProgram) -> ExportedProgram:
    """The program without writes in place, and with as few ops that have no rule as torch can leave.

    Decomposing traces the model again, which takes longer than all the rest, so it is skipped where it can be.
    """
    if not any(targets_without_rules(exported.graph_module)):
        return exported
    with warnings.catch_warnings(), AsInEager():
        warnings.simplefilter("ignore", FutureWarning)  # About torch's own use of its pytrees.
        try:
            table = decompositions(torch.export.default_decompositions().materialize())
            return _with_written_attributes_as_buffers(exported).run_decompositions(table)
        except Error:
            raise
        except Exception as error:
            names = ", ".join(sorted(set(map(name_of, targets_without_rules(exported.graph_module)))))
            reason = str(error).strip().partition("\n")[0]
            raise UnsupportedError(
                f"torch could not decompose the model's {names} ({type(error).__name__}: {reason}); "
                "rewrite these with other ops, or write a kernel and register it with tw.torch_op"
            ) from error
