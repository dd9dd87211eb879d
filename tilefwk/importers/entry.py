"""The public doors to the PyTorch importer, which loads torch only when one is opened."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tilefwk.errors import BackendError
from tilefwk.garbage import rare_collections
from tilefwk.runtime.jit import Kernel
from tilefwk.runtime.program import DEFAULT_TARGET, Options, Program


@contextmanager
def needs_torch() -> Iterator[None]:
    """Goes around the import of a module that cannot load without the optional packages."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise BackendError(f"this needs {error.name}; in tilefwk's clone, run: pip install '.[torch]'") from error


def from_torch(
    exported_program: Any,
    *,
    weight_dtype: object = None,
    target: str = DEFAULT_TARGET,
    backend: str = "sim",
    check: bool = True,
    deterministic: bool = True,
    propagate_nan: bool = True,
) -> Program:
    """The program of a `torch.export.ExportedProgram`. Call it as you would the module.

    `weight_dtype` casts the weights of matmuls, convolutions and embeddings. The other options are those of `jit`.
    """
    options = Options(target, backend, check, deterministic, propagate_nan)
    with needs_torch():
        from tilefwk.importers.exported import from_exported

    with rare_collections():
        program = from_exported(exported_program, options, weight_dtype)
        if backend != "eager":
            program.tiles  # noqa: B018 (what cannot be lowered raises now)
    return program


def torch_op(name: str, kernel: Kernel) -> Any:
    """Register a kernel, whose arguments are all annotated, as the torch custom op `name`, such as "mine::mlp"."""
    with needs_torch():
        from tilefwk.importers.custom_op import register

    return register(name, kernel)
