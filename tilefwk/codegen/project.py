"""The text files of an export: a CMake project around the emitted source, which builds without Python."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from string import Template

from tilefwk.codegen import INCLUDE, emit_source, flags
from tilefwk.codegen.interface import declare_arguments, interface_of
from tilefwk.codegen.kernel import float_literal
from tilefwk.codegen.text import Writer, comment, string
from tilefwk.frozen import frozen
from tilefwk.ir.common import Buffer, FloatArg
from tilefwk.ir.tile import TileProgram

_TEMPLATES = Path(__file__).with_name("templates")


class _Template(Template):
    delimiter = "%"  # CMake and the shell have their own uses for `$`.


@frozen
class Stored:
    """Where a tensor's bytes are in a file."""

    offset: int
    size: int
    crc32: int

    def __str__(self) -> str:
        return f"{{{self.offset}, {self.size}, {self.crc32:#010x}}}"


@frozen
class SelfTest:
    """One call: its scalars, each tensor before it, and the written ones after it, all by the signature's names."""

    scalars: Mapping[str, int | float]
    before: Mapping[str, Stored]
    after: Mapping[str, Stored]


def project_files(program: TileProgram, weights: Mapping[str, Stored], test: SelfTest) -> dict[str, str]:
    """Each file's text, by its path in the folder."""
    interface, arguments = interface_of(program), Writer()
    declare_arguments(arguments, program.signature, interface)
    rows = {"weights": "", "scalars": "", "tensors": ""}
    for field in interface.fields:
        value, member = field.value, field.member
        if value.name in weights:
            rows["weights"] += f"        {{&args->{member}, {weights[value.name]}}},\n"
        elif isinstance(value, Buffer):
            kind = value.type.dtype.name.upper() if value.type.dtype.is_float and value.type.dtype.bits > 8 else "EXACT"
            after = f"true, {test.after[value.name]}" if value.name in test.after else "false, {}"
            row = f"{string(member)}, (void **)&args.{member}, Type::{kind}, {test.before[value.name]}, {after}"
            rows["tensors"] += f"        {{{row}}},\n"
        elif field.bits:
            rows["scalars"] += f"    args.{member} = __builtin_bit_cast(double, {test.scalars[field.bits]}LL);\n"
        else:
            number = test.scalars[value.name]
            literal = float_literal(number) if isinstance(value, FloatArg) else number
            rows["scalars"] += f"    args.{member} = {literal};\n"
    words = rows | {
        "prefix": interface.prefix,
        "name": comment(program.signature.name),
        "target": program.target.name,
        "arguments": str(arguments),
        "cpu_flags": " ".join(flags.EMULATED),
        "emulator_level": flags.EMULATOR_LEVEL,
        "kernel_level": flags.KERNEL_LEVEL,
        "newest_header": flags.NEWEST_FEATURE[0],
        "newest_word": flags.NEWEST_FEATURE[1],
        "device_builds": "\n".join(
            f"  tw_{interface.prefix}_build({kind.lower()} {' '.join(options)})"
            for kind, options in flags.device_builds(program).items()
        ),
        "cann_includes": " ".join(f'"-I${{ASCEND_HOME_PATH}}/{folder}"' for folder in flags.CANN_INCLUDES),
        "link_flags": " ".join(f"-l{library}" for library in flags.CANN_LIBRARIES),
    }
    files = {path.stem: _Template(path.read_text()).substitute(words) for path in _TEMPLATES.glob("*.in")}
    files[f"include/tw_{interface.prefix}.h"] = files.pop("header.h")
    support = (path for path in INCLUDE.rglob("*") if path.is_file())
    files |= {f"include/{path.relative_to(INCLUDE).as_posix()}": path.read_text("utf-8") for path in support}
    return files | {"kernels.cpp": emit_source(program)}
