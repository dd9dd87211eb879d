"""The `tilefwk` command. Each subcommand is a function of the parsed options, added to the parser in `_parser`."""

from __future__ import annotations

import argparse
import ast
import importlib.util
import os
import sys
import traceback
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

import tilefwk as tw
from tilefwk.backends.doctor import report
from tilefwk.dtypes import Array
from tilefwk.errors import Location
from tilefwk.frontend.location import is_authored, is_library
from tilefwk.frontend.values.sizes import match_shapes
from tilefwk.importers.entry import needs_torch
from tilefwk.ir.common import Buffer
from tilefwk.ir.text import parse_text
from tilefwk.ir.tile import TileProgram
from tilefwk.nested import leaves
from tilefwk.numerics import widen
from tilefwk.passes import PASSES, text_after
from tilefwk.runtime.binding import dense
from tilefwk.runtime.parameters import DECLARED
from tilefwk.runtime.program import BACKENDS, Options
from tilefwk.symbolic import Symbol, evaluate, symbols_in
from tilefwk.target import TARGETS, get_target


class UsageError(tw.Error):
    """The command line asks for something that is not there."""


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        options.command(options)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has had enough. Python would flush again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if options.traceback:
            raise
        print(f"tilefwk: {_message(error)}", file=sys.stderr)
        return 1
    return 0


def _message(error: Exception) -> str:
    kind = type(error).__name__
    if isinstance(error, UsageError):
        return error.message
    if isinstance(error, tw.Error):
        return f"{kind}: {error}"
    if isinstance(error, SyntaxError):
        return f"{kind}: {tw.Error(error.msg, Location(error.filename or '', error.lineno or 1))}"
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if is_authored(frame.f_globals):
            return f"{kind}: {tw.Error(str(error), Location(frame.f_code.co_filename, line))}"
    return str(error) if isinstance(error, OSError | MemoryError) else f"{kind}: {error} (--traceback shows where)"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tilefwk", description="Compile, run and profile kernels for Ascend NPUs.")
    parser.add_argument("--version", action="version", version=f"tilefwk {metadata.version('tilefwk')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        name: str, command: Callable[[argparse.Namespace], None], has_source: bool = True
    ) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        sub.set_defaults(command=command, backend=None)
        sub.add_argument("--traceback", action="store_true", help="show where in Python an error came from")
        if has_source:
            sub.add_argument("source", help="FILE.py:kernel, a file of IR text (- for stdin), or an export folder")
            sub.add_argument("--target", choices=TARGETS, help="the chip; by default, the source's own")
            pairs: dict[str, Any] = {"type": _pair, "action": "append", "default": []}
            sub.add_argument("--arg", metavar="NAME=VALUE", help="FILE.npy, FILE.npz or a Python literal", **pairs)
            sub.add_argument("--dim", metavar="NAME=SIZE", help="the value of a symbolic size", **pairs)
        return sub

    run = add("run", _run)
    run.add_argument("--backend", choices=BACKENDS, help="by default, the source's own")
    run.add_argument("--seed", type=int, default=0, help="for the random tensors that stand for missing arguments")
    run.add_argument("-o", "--output", type=Path, metavar="FOLDER", help="save each output there as NAME.npy")
    add("ir", _ir).add_argument("--after", choices=("trace", *PASSES), help="stop after this step; trace is the first")
    add("emit", _emit).add_argument("-o", "--output", type=Path, metavar="FOLDER", help="write an export folder")
    profile = add("profile", _profile)
    profile.add_argument("--trace", type=Path, metavar="FILE", help="save a Perfetto trace")
    profile.add_argument("--html", type=Path, metavar="FILE", help="save a report")
    add("explain", _explain).add_argument("--html", type=Path, metavar="FILE", help="save the same as a report")
    model = add("import", _import, has_source=False)
    model.add_argument("model", type=Path, help="a file from torch.export.save; it can run code, so only one you trust")
    model.add_argument("-o", "--output", type=Path, metavar="FOLDER", help="write an export folder")
    model.add_argument("--target", choices=TARGETS, default=Options.target, help="the chip")
    model.add_argument("--weight-dtype", choices=("float16", "bfloat16"), help="cast the weights of the layers")
    model.add_argument(
        "--with", dest="modules", action="append", default=[], metavar="MODULE", help="import this before loading"
    )
    add("doctor", _doctor, has_source=False)
    return parser


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals and value):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


# The subcommands


def _run(options: argparse.Namespace) -> None:
    """Run a kernel and summarise its outputs."""
    program, values = _open(options)
    rng, signature = np.random.default_rng(abs(options.seed)), program.signature
    values = _complete(program, values, options, lambda spec: _random(rng, spec))
    results = ((".".join(map(str, ("result", *keys))), leaf) for keys, leaf in leaves(program.run(values)))
    outputs = {name: np.asarray(leaf) for name, leaf in results if not isinstance(leaf, str | None)}
    for param, value in zip(signature.params, values, strict=True):
        if param.name in signature.written:
            outputs[param.name] = value
    for name, array in outputs.items():
        print(f"{name}: {_summary(array)}")
        if options.output:
            options.output.mkdir(parents=True, exist_ok=True)
            np.save(options.output / f"{quote(name, safe='')}.npy", array)


def _ir(options: argparse.Namespace) -> None:
    """Print the tile program, or the IR after any pass."""
    program, _ = _open(options)
    if options.after in PASSES:
        print(text_after(program.graph, get_target(program.options.target), options.after).rstrip("\n"))
    else:
        print(program.graph if options.after else program.tiles, end="")


def _emit(options: argparse.Namespace) -> None:
    """Print the C++, or write an export folder."""
    program, values = _open(options)
    if not options.output:
        print(program.source, end="")
    elif options.dim or _has_data(values):  # They are for the folder's self-test.
        rng = np.random.default_rng(0)
        program.export(options.output, *_complete(program, values, options, lambda spec: _random(rng, spec)))
    else:
        program.export(options.output)


def _profile(options: argparse.Namespace) -> None:
    """Model a kernel's time on the device."""
    profile = _modelled(options)
    busy = ", ".join(f"{pipe} {share:.0%}" for pipe, share in profile.utilization.items() if share)
    print(f"{profile.name} on {profile.target.name}: {profile.time_us:.1f} us, modelled")
    print(f"launches: {profile.launches}")
    print(f"GM bytes: {profile.gm_bytes}")
    print(f"busy: {busy or 'nothing'}")
    print(profile.bottleneck)
    if options.trace:
        profile.save_trace(options.trace)
    if options.html:
        profile.save_html(options.html)


def _explain(options: argparse.Namespace) -> None:
    """Say what makes each launch slow, and what to do about it."""
    from tilefwk.sim.explain.text import explain

    print(explain(profile := _modelled(options)))
    if options.html:
        profile.save_html(options.html)


def _modelled(options: argparse.Namespace) -> Any:
    program, values = _open(options)
    # Given one array, control flow may need it, and the model can only follow data if every tensor has some.
    has_data, rng = _has_data(values), np.random.default_rng(0)
    return program.profile(*_complete(program, values, options, lambda spec: _random(rng, spec) if has_data else spec))


def _import(options: argparse.Namespace) -> None:
    """Compile a PyTorch model."""
    with needs_torch():
        from tilefwk.importers.command import import_file

    print(import_file(options.model, options.output, options.target, options.weight_dtype, options.modules))


def _doctor(options: argparse.Namespace) -> None:
    """Say which back ends can run here, and what the others lack."""
    print(report())


def _summary(array: Array) -> str:
    head, wide = f"{array.dtype.name}{list(array.shape)}", widen(array)
    if array.size <= 8:
        return f"{head} = {' '.join(map(str, wide.flat))}" if array.size else head
    with np.errstate(all="ignore"):
        return f"{head} min {wide.min():.6g} max {wide.max():.6g} mean {wide.mean(dtype=np.float64):.6g}"


# From a source to a program


def _open(options: argparse.Namespace) -> tuple[tw.Program, list[Any]]:
    """The program, and for each of its parameters the argument that was given, or else DECLARED."""
    names = [name for name, _ in (*options.arg, *options.dim)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"{repeated[0]} is given twice")
    given = {name: _argument(name, text) for name, text in options.arg}
    found = _find(options.source)
    chosen = {key: getattr(options, key) or getattr(found.options, key) for key in ("target", "backend")}
    if isinstance(found, tw.Kernel):
        _check_names("argument", given, found._parameters.names)
        _check_examples(found, given)
        # Compiling for `eager` only traces, so the passes can be looked at even where a later one fails.
        program = found.with_options(backend="eager").compile(**given)
        values = found._parameters.split(found._parameters.values((), given, partial=True))[1]
    else:
        program, names = found, [param.name for param in found.signature.params]
        _check_names("argument", given, names)
        values = [given.get(name, DECLARED) for name in names]
    _dims(program, options)  # A wrong --dim is reported even by a command that needs none.
    return program.with_options(**chosen), values


def _find(source: str) -> tw.Kernel | tw.Program:
    file, colon, name = source.rpartition(":")
    if colon and file.endswith(".py"):
        return _import_kernel(Path(file), name)
    if (path := Path(source)).suffix == ".py":
        return _import_kernel(path, "")
    if path.is_dir():
        return tw.load(path)
    try:
        text = (sys.stdin.buffer.read() if source == "-" else path.read_bytes()).decode()
    except UnicodeDecodeError:
        raise UsageError(f"{source} is not IR text in UTF-8; save it in that encoding") from None
    ir = parse_text(text, filename="<stdin>" if source == "-" else source)
    options = Options(ir.target.name) if isinstance(ir, TileProgram) else Options()
    return tw.Program(ir, options.as_in(ir.signature))


def _import_kernel(path: Path, name: str) -> tw.Kernel | tw.Program:
    module_name = f"_{path.stem}_kernels" if path.stem in sys.modules or is_library(path.stem) else path.stem
    spec = importlib.util.spec_from_file_location(module_name, path.absolute())
    if not path.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"there is no file {path}")
    sys.path.insert(0, str(path.absolute().parent))  # As for a script, so that it can import its neighbours.
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    kernels = {key: value for key, value in vars(module).items() if isinstance(value, tw.Kernel | tw.Program)}
    if name in kernels or (not name and len(kernels) == 1):
        return kernels[name or next(iter(kernels))]
    remedy = f"write {path}:NAME, with one of {', '.join(kernels)}" if kernels else "mark a function with @tw.jit"
    raise UsageError(f"{path} has {f'no kernel {name!r}' if name else f'{len(kernels)} kernels'}; {remedy}")


def _check_names(kind: str, given: Iterable[str], known: Sequence[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise UsageError(f"the kernel has no {kind} {unknown[0]!r}; it has {', '.join(known) or 'none'}")


def _check_examples(kernel: tw.Kernel, given: Mapping[str, Any]) -> None:
    parameters = kernel._parameters
    for (name, param), kind in zip(parameters.signature.parameters.items(), parameters.kinds, strict=True):
        is_required = param.default is param.empty and param.kind not in (param.VAR_POSITIONAL, param.VAR_KEYWORD)
        if is_required and kind is None and name not in given:
            raise UsageError(
                f"{name} has no annotation to compile from; add --arg {name}=FILE.npy or --arg {name}=VALUE"
            )


# Arguments


def _argument(name: str, text: str) -> Any:
    if not text.lower().endswith((".npy", ".npz")):
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError):
            return float(text) if text.lstrip("+-") in ("inf", "nan") else text
    try:
        with open(text, "rb") as file:
            saved = np.load(file, allow_pickle=False)
            array = saved if isinstance(saved, np.ndarray) else _member(saved, name, text)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"{text} is not a {text[-4:]} file of numbers: {error}") from None
    if array.dtype == np.dtype("V2"):  # How np.save writes bfloat16.
        array = array.view(tw.bfloat16.numpy)
    return dense(array)


def _member(archive: Any, name: str, path: str) -> Any:
    """An archive's only array, or else the one that has the argument's name."""
    arrays = [member.removesuffix(".npy") for member in archive.zip.namelist() if member.endswith(".npy")]
    if len(arrays) != 1 and name not in arrays:
        found = ", ".join(arrays) or "none"
        raise UsageError(f"{path} has no array named {name}; it has {found}. Save it with np.savez(..., {name}=array)")
    return archive[name if name in arrays else arrays[0]]


def _has_data(values: list[Any]) -> bool:
    return any(isinstance(value, np.ndarray) for value in values)


def _dims(program: tw.Program, options: argparse.Namespace) -> dict[str, int]:
    sizes = [each.name for each in program.signature.scalars if isinstance(each, Symbol)]
    _check_names("size", dict(options.dim), sizes)
    if wrong := [f"{name}={text}" for name, text in options.dim if not text.isdecimal()]:
        raise UsageError(f"--dim takes a whole number, 0 or more, not {wrong[0]}")
    return {name: int(text) for name, text in options.dim}


def _complete(
    program: tw.Program, values: list[Any], options: argparse.Namespace, make: Callable[[tw.Tensor], Any]
) -> list[Any]:
    """`values`, with what `make` gives for each missing tensor."""
    pairs, dims = list(zip(program.signature.params, values, strict=True)), _dims(program, options)
    sizes = dims | {param.name: value for param, value in pairs if isinstance(param, Symbol) and isinstance(value, int)}
    arrays = [(param, value) for param, value in pairs if isinstance(param, Buffer) and isinstance(value, np.ndarray)]
    match_shapes([(param.name, param.type.shape, array.shape) for param, array in arrays], sizes)
    completed = []
    for param, value in pairs:
        if value is DECLARED and isinstance(param, Buffer):
            if missing := sorted(each.name for each in symbols_in(*param.type.shape) if each.name not in sizes):
                raise UsageError(
                    f"{param.name} needs a size; add --dim {missing[0]}=SIZE or --arg {param.name}=FILE.npy"
                )
            shape = tuple(evaluate(size, sizes) for size in param.type.shape)
            value = make(tw.Tensor(param.type.dtype, shape, format=param.type.format))
        elif value is DECLARED and (value := sizes.get(param.name)) is None:
            raise UsageError(f"{param.name} needs a value; add --arg {param.name}=NUMBER")
        if isinstance(param, Buffer) and isinstance(value, np.ndarray) and param.type.format is tw.TileOpFormat.NZ:
            value = tw.to_nz(value)
        completed.append(value)
    return completed


def _random(rng: np.random.Generator, spec: tw.Tensor) -> Array:
    """Integers are 0 or 1, which suits lengths and indices as well as data."""
    shape = tuple(map(int, spec.shape))
    drawn = rng.standard_normal(shape, np.float32) if spec.dtype.is_float else rng.integers(0, 2, shape, np.int8)
    return np.asarray(drawn, spec.dtype.numpy)
