"""Tile programs as C++: PTO-ISA kernels, and a host launcher behind a C interface."""

from __future__ import annotations

from pathlib import Path

from tilefwk.codegen.host import write_host
from tilefwk.codegen.interface import Interface, declare_arguments, interface_of
from tilefwk.codegen.kernel import write_kernel
from tilefwk.codegen.text import Identifiers, Writer, comment
from tilefwk.ir.tile import TileProgram

__all__ = ["INCLUDE", "Interface", "emit_source", "interface_of"]

INCLUDE = Path(__file__).with_name("include")  # The headers that every emitted source needs.


def emit_source(program: TileProgram) -> str:
    """The kernels and the host launcher of a verified program, as one file."""
    out, interface = Writer(), interface_of(program)
    out.line(f"// {comment(program.signature.name)}, compiled by tilefwk for Ascend {program.target.name}.")
    out.line("#include <tilefwk/port.hpp>")
    names, prefix = Identifiers(), f"{interface.prefix}_"  # Kernels are global symbols, and programs share a process.
    symbols = {each.name: names.fresh(f"{prefix}{each.name.removeprefix(prefix)}_kernel") for each in program.kernels}
    for kernel in program.kernels:
        out.line()
        write_kernel(out, interface, kernel, symbols[kernel.name], program.target.arch)
    out.line()
    declare_arguments(out, program.signature, interface)
    out.line()
    write_host(out, interface, program, symbols)
    return str(out)
