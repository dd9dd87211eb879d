"""The C interface of a program: what the code generator declares and the back ends call."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tilefwk.codegen.text import Identifiers, Writer, comment, identifier
from tilefwk.frozen import frozen
from tilefwk.ir.common import Buffer, Failure, FloatArg, Require, Signature
from tilefwk.ir.tile import TileProgram
from tilefwk.symbolic import Symbol, bounds, equal, less_equal


@frozen
class Field:
    """A member of the struct of arguments. The workspace and its size follow the last."""

    member: str
    value: Buffer | Symbol | FloatArg
    bits: str | None = None  # A float is passed as a double if the host needs its bits, in the variable of this name.


@frozen
class Interface:
    """`<prefix>_run` and `<prefix>_workspace_size` take a `<prefix>_args`. A failure gives an index into `guards`."""

    prefix: str
    fields: tuple[Field, ...]
    range_guards: tuple[Require, ...]
    guards: tuple[Require, ...]


def interface_of(program: TileProgram) -> Interface:
    signature, names = program.signature, Identifiers()
    values: tuple[Buffer | Symbol | FloatArg, ...] = (*signature.buffers, *signature.scalars)
    ranges = tuple(_range_guards(signature))
    guards = (statement for statement in program.statements() if isinstance(statement, Require))
    prefix = identifier(signature.name[:48]).rstrip("_")
    bits = dict(signature.doubles)
    passed = (value for value in values if value.name not in bits.values())
    fields = tuple(Field(names.fresh(value.name), value, bits.get(value.name)) for value in passed)
    return Interface(prefix, fields, ranges, (*ranges, *guards))


def _range_guards(signature: Signature) -> Iterator[Require]:
    """The compiler has relied on each symbol's declared range, and a C caller has nobody to check it."""
    for symbol in signature.scalars:
        if isinstance(symbol, FloatArg):
            continue
        value, (low, high) = Symbol(symbol.name), bounds(symbol)
        if math.isfinite(low):
            yield Require(less_equal(int(low), value), Failure.SHAPE, f"{symbol.name} is {{}}, below {low}", (value,))
        if math.isfinite(high):
            yield Require(less_equal(value, int(high)), Failure.SHAPE, f"{symbol.name} is {{}}, above {high}", (value,))
        if (step := symbol.multiple_of) > 1:
            message = f"{symbol.name} is {{}}, not a multiple of {step}"
            yield Require(equal(value % step, 0), Failure.SHAPE, message, (value,))


def declare_arguments(out: Writer, signature: Signature, interface: Interface) -> None:
    """The struct of arguments, in C."""
    prefix = interface.prefix
    roles = dict.fromkeys((buffer.name for buffer in signature.arguments), "input")
    roles |= dict.fromkeys(signature.written, "written")
    roles |= dict.fromkeys((buffer.name for buffer in signature.results), "result")
    out.line("/* Tensors are dense arrays in device memory. None may overlap one that is written. */")
    with out.block(f"typedef struct {prefix}_args", f"}} {prefix}_args;"):
        for field in interface.fields:
            value = field.value
            if isinstance(value, Buffer):
                role = roles.get(value.name, "weight")
                shape = ", ".join(map(str, value.type.stored_shape))
                note = comment(f"{role} {value.name}: {value.type.dtype} [{shape}] {value.type.format.name}")
                if (count := value.type.dtype.per_byte) > 1:
                    note += f", {count} to a byte from its lowest bits, each row starting on a byte"
                out.line(f"{'' if role in ('written', 'result') else 'const '}void *{field.member}; /* {note} */")
            else:
                kind = "double" if field.bits else "float" if isinstance(value, FloatArg) else "int64_t"
                out.line(f"{kind} {field.member};")
        out.line("void *workspace; /* Device memory that is the program's until its launches end. */")
        out.line("int64_t workspace_size;")
