"""Tile programs as C++: PTO-ISA kernels, and a host launcher behind a C interface."""

from __future__ import annotations

from pathlib import Path

from tilefwk.codegen.host import write_host
from tilefwk.codegen.interface import Interface, declare_arguments, interface_of
from tilefwk.codegen.kernel import EntryPoints, declare_start, kind_of, write_kernel
from tilefwk.codegen.text import Identifiers, Writer, comment
from tilefwk.ir.tile import TileProgram
from tilefwk.target import Architecture

__all__ = ["INCLUDE", "Interface", "emit_source", "header_of", "interface_of"]

INCLUDE = Path(__file__).with_name("include")  # The headers that every emitted source needs.


def header_of(arch: Architecture) -> str:
    """The one that a source includes. It refuses to compile for any other architecture."""
    return f"tilefwk/{arch.name.lower()}.hpp"


def emit_source(program: TileProgram) -> str:
    """The kernels and the host launcher of a verified program, as one file."""
    out, interface = Writer(), interface_of(program)
    out.line(f"// {comment(program.signature.name)}, compiled by tilefwk for Ascend {program.target.name}.")
    out.line(f"#include <{header_of(program.target.arch)}>")
    names, prefix = Identifiers(), f"{interface.prefix}_"  # Kernels are global symbols, and programs share a process.
    arch, entries = program.target.arch, dict[str, EntryPoints]()
    for kernel in program.kernels:
        stem = prefix + kernel.name.removeprefix(prefix)
        entries[kernel.name] = EntryPoints(names.fresh(f"{stem}_kernel"), names.fresh(f"{stem}_start"))
        out.line()
        write_kernel(out, interface, kernel, entries[kernel.name], arch)
    out.line()
    out.line("#ifdef TW_HOST")
    if len(set(map(kind_of, program.kernels))) > 1:  # Some kernels are then in another build.
        for kernel in program.kernels:
            declare_start(out, interface, kernel, entries[kernel.name], arch)
        out.line()
    declare_arguments(out, program.signature, interface)
    out.line()
    write_host(out, interface, program, {name: entry.start for name, entry in entries.items()})
    out.line("#endif")
    return str(out)
