"""Run programs through an importer on the simulator, and compare results and arguments with eager PyTorch's."""

import contextlib
import io
import traceback
import warnings
from pathlib import Path

import torch

import tilefwk as tw
from tests.importers.fuzz.programs import generate
from tests.importers.support import export

# torch takes longer to start tracing than to trace a program, so several share a model.
BATCH = 10
ROUTES = ["export", "compile", "export", "export without writes", "compile", "export", "compile with dynamic sizes"]
FAILURES = ("WRONG", "CRASHED")
_PACKAGE = Path(tw.__file__).parent


def _results(programs, route):
    """For each program, its results and then its arguments."""
    functions = [program.function() for program in programs]

    def model(*arguments):
        return [function(*own) for function, own in zip(functions, arguments, strict=True)]

    if route.startswith("export"):
        model = tw.from_torch(export(model, *(program.arguments() for program in programs)))
    elif route.startswith("compile"):
        torch._dynamo.reset()
        model = torch.compile(model, backend="tilefwk", fullgraph=True, dynamic="dynamic" in route)
    arguments = [program.arguments() for program in programs]
    return [[*results, *own] for results, own in zip(model(*arguments), arguments, strict=True)]


def _compared(program, ours):
    (theirs,) = _results([program], "eager")
    tolerances = program.tolerances | dict.fromkeys(program.inputs, (0, 0))
    for (name, (relative, absolute)), got, expected in zip(tolerances.items(), ours, theirs, strict=True):
        unit = torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0
        try:
            torch.testing.assert_close(got, expected, rtol=relative * unit, atol=absolute * unit, equal_nan=True)
        except AssertionError:
            return "WRONG", f"{name} is {got!r}, not {expected!r}"
    return "agreed", ""


def _blamed(error, route):
    was_traced = route.startswith("compile") and not isinstance(error, torch._dynamo.exc.TorchDynamoException)
    error = getattr(error, "inner_exception", error)
    files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    is_ours = was_traced or "translate.py" in (file.name for file in files) or _PACKAGE in files[-1].parents
    verdict = "refused" if isinstance(error, tw.Error) else "CRASHED" if is_ours else "torch cannot trace it"
    return verdict, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _judged(programs, route):
    try:
        results = _results(programs, route)
    except Exception as error:
        if len(programs) == 1:
            return [_blamed(error, route)]
        middle = len(programs) // 2
        return _judged(programs[:middle], route) + _judged(programs[middle:], route)
    return [_compared(program, ours) for program, ours in zip(programs, results, strict=True)]


def route_of(seed):
    return ROUTES[seed // BATCH % len(ROUTES)]


def judge(seeds):
    """For seeds of one batch: each program, its verdict and the reason."""
    route = route_of(seeds[0])
    programs = [generate(seed, writes="without writes" not in route) for seed in seeds]
    with warnings.catch_warnings(), torch.no_grad(), contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        return [(program, *verdict) for program, verdict in zip(programs, _judged(programs, route), strict=True)]
