"""A kernel as a torch custom op."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import tilefwk as tw
from tilefwk.frontend.values.sizes import solvable_for
from tilefwk.importers.aten import RULES, Rule
from tilefwk.ir.common import Buffer, Signature
from tilefwk.symbolic import MEANINGS, Expr, Symbol, double_bits, split_linear, to_python


def register(name: str, kernel: tw.Kernel) -> Any:
    if not isinstance(kernel, tw.Kernel):
        raise tw.DTypeError(f"torch_op takes a function marked with @tw.jit, not a {type(kernel).__name__}")
    if name.count("::") != 1:
        raise tw.TraceError(f'an op is named "namespace::name", not {name!r}')
    program = kernel.compile()
    signature = program.signature
    places = program.binder.nest(list(range(len(signature.results))), lambda place: place)
    is_tuple = isinstance(places, tuple | list)
    if (list(places) if is_tuple else [] if places is None else [places]) != list(range(len(signature.results))):
        raise tw.UnsupportedError(f"{name} must return a tensor, a flat tuple of tensors, or nothing")

    def packed(results: Sequence[Any]) -> Any:
        return None if not results else results[0] if len(results) == 1 else tuple(results)

    def unpacked(returned: Any) -> Any:
        return packed(returned) if is_tuple else returned

    def fake(*arguments: Any) -> Any:
        sizes = _solve(signature, arguments)
        like = next(x for x in arguments if isinstance(x, torch.Tensor))
        return packed(
            [
                like.new_empty([_value(size, sizes) for size in result.type.shape], dtype=_dtype(result))
                for result in signature.results
            ]
        )

    op = torch.library.custom_op(
        name,
        lambda *arguments: unpacked(program.run(arguments)),
        mutates_args=signature.written,
        schema=_schema(signature),
    )
    op.register_fake(fake)
    names = [param.name for param in signature.params]
    # In a model that tilefwk compiles, the kernel is traced in place, and fuses with what is around it.
    RULES[name.replace("::", ".")] = Rule(
        lambda *arguments: unpacked(kernel(**dict(zip(names, arguments, strict=True))))
    )
    return op


def _dtype(buffer: Buffer) -> Any:
    return getattr(torch, str(buffer.type.dtype))


def _schema(signature: Signature) -> str:
    if not signature.arguments:
        raise tw.UnsupportedError("a torch op needs a tensor argument, from which torch tells the device")

    def declared(place: int, param: Any) -> str:
        if not isinstance(param, Buffer):
            return f"{'SymInt' if isinstance(param, Symbol) else 'float'} {param.name}"
        return f"Tensor(a{place}!) {param.name}" if param.name in signature.written else f"Tensor {param.name}"

    results = ", ".join(["Tensor"] * len(signature.results))
    return f"({', '.join(declared(*entry) for entry in enumerate(signature.params))}) -> ({results})"


def _solve(signature: Signature, arguments: Sequence[Any]) -> dict[str, Any]:
    """Each of the kernel's symbols as one of torch's sizes. Nothing is compared, so torch freezes no axis."""
    given = list(zip(signature.params, arguments, strict=True))
    sizes = {param.name: value for param, value in given if isinstance(param, Symbol)}
    floats = {param.name: value for param, value in given}
    sizes |= {bits: double_bits(float(floats[name])) for name, bits in signature.doubles}
    axes = [
        axis for param, x in given if isinstance(param, Buffer) for axis in zip(param.type.shape, x.shape, strict=False)
    ]
    axes.sort(key=lambda axis: not isinstance(axis[0], Symbol))
    for declared, actual in axes * len(signature.sizes):
        if (unknown := solvable_for(declared, sizes)) is not None:
            scale, rest = (_value(part, sizes) for part in split_linear(declared, unknown))
            sizes[unknown.name] = (actual - rest) // scale
    return sizes


def _value(size: Expr, sizes: Mapping[str, Any]) -> Any:
    source = to_python(size, lambda name: f"sizes[{name!r}]")
    return eval(source, {"sizes": sizes, "min": _variadic(torch.sym_min), "max": _variadic(torch.sym_max), **MEANINGS})


def _variadic(function: Any) -> Any:
    return lambda *values: functools.reduce(function, values)
