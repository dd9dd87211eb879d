"""Times tilefwk and its peers, one fresh process after another, and prints the ratios as Markdown."""

import argparse
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
REPEATS = 3  # Processes for a measurement that is quick. The least time counts.
CALLS = 6  # In one process, for tools that are quick.

COMPILED = {
    "softmax 1024x1024": ("softmax", (1024, 1024)),
    "matmul 512³": ("matmul", (512, 512)),
    "attention 512x64": ("attention", (1, 512, 64)),
    "matmul 2048³": ("matmul", (2048, 2048)),
}
SLOW_ON_PYPTO = {"matmul 2048³"}
SIMULATED = {
    "softmax 4096x1024": ("softmax", (4096, 1024)),
    "matmul 1024³": ("matmul", (1024, 1024)),
    "add 4M": ("add", (1 << 22,)),
    "attention 4x1024x64": ("attention", (4, 1024, 64)),
}
TENFOLD = {"softmax": (40960, 1024), "matmul": (2208, 2208), "add": (10 << 22,), "attention": (40, 1024, 64)}
LENGTHS = {"fused": (100, 1000, 10_000), "staged": (100, 1000, 10_000), "branched": (4, 16, 64)}

_TIME_IMPORT = "import time; start = time.process_time(); import {}; print(time.process_time() - start)"


class Bench:
    def __init__(self, peers_python):
        self.peers_python = os.path.abspath(peers_python)
        self.failures = {}

    def answer(self, name, arguments, *, is_peer):
        """The last line that a process prints. A peer that fails is noted, and gives None."""
        python = self.peers_python if is_peer else sys.executable
        settings = os.environ | {
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPATH": str(ROOT),
            "PATH": os.pathsep.join([os.path.dirname(python), os.environ["PATH"]]),
            "TRITON_INTERPRET": "1",
            "JAX_PLATFORMS": "cpu",
        }
        print(name, file=sys.stderr)
        try:
            done = subprocess.run([python, *arguments], env=settings, cwd=ROOT, capture_output=True, text=True)
        except OSError as error:
            problem = str(error)
        else:
            if done.returncode == 0:
                return json.loads(done.stdout.splitlines()[-1])
            print(done.stderr, file=sys.stderr)
            raised = (line for line in reversed(done.stderr.splitlines()) if "Error" in line.partition(":")[0])
            problem = next(raised, f"exit status {done.returncode}")
        if not is_peer:
            raise SystemExit(f"{name} failed: {problem}")
        self.failures[name] = problem
        return None

    def job(self, module, job, *arguments, repeats=1):
        command = ["-m", f"benchmarks.peers.{module}", job, json.dumps(arguments)]
        is_peer = module in ("on_pypto", "on_triton", "on_pallas")
        answers = [self.answer(" ".join([module, *command[2:]]), command, is_peer=is_peer) for _ in range(repeats)]
        if None in answers:
            return {}
        return {key: min(answer[key] for answer in answers) for key in answers[0] if answers[0][key] is not None}

    def imports(self, *choices):
        """The least seconds for each (modules, is_peer). They take turns, so that a busy spell slows them alike."""
        rounds = [
            [
                self.answer(f"import {names}", ["-c", _TIME_IMPORT.format(names)], is_peer=peer)
                for names, peer in choices
            ]
            for _ in range(REPEATS)
        ]
        return [None if None in seconds else min(seconds) for seconds in zip(*rounds, strict=True)]


def duration(seconds):
    if seconds is None:
        return "not run"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def ratio(a, b):
    if a is None or b is None:
        return "not run"
    return f"{a / b:.0f}x" if a / b >= 20 else f"{a / b:.1f}x" if a / b >= 2 else f"{a / b:.2f}x"


def table(columns, rows):
    lines = [columns, ["---", *["--:"] * len(columns[1:])], *rows]
    print(*(f"| {' | '.join(line)} |" for line in lines), "", sep="\n", flush=True)


def compiling(bench):
    rows = {"compile": [], "model": []}
    for title, (kind, shape) in COMPILED.items():
        ours = bench.job("on_tilefwk", "compile_and_model", kind, shape, repeats=REPEATS)
        repeats = 1 if title in SLOW_ON_PYPTO else REPEATS
        theirs = bench.job("on_pypto", "compile_and_model", kind, shape, repeats=repeats)
        for key in rows:
            a, b = ours[key], theirs.get(key)
            rows[key].append([title, duration(a), duration(b), ratio(b, a)])
    table(["Cold compile to C++", "tilefwk", "pypto", "Faster by"], rows["compile"])
    table(["Modelling the time", "tilefwk", "pypto", "Faster by"], rows["model"])


def simulating(bench):
    rows = []
    for title, (kind, shape) in SIMULATED.items():
        numpy = bench.job("workloads", "simulate", kind, shape, CALLS, repeats=REPEATS)["later"]
        checked = bench.job("on_tilefwk", "simulate", kind, shape, CALLS, repeats=REPEATS)
        others = [
            bench.job("on_triton", "simulate", kind, shape, 2),
            bench.job("on_pallas", "simulate_with_races", kind, shape),
            bench.job("on_tilefwk", "simulate", kind, shape, CALLS, 1, False, repeats=REPEATS),
            bench.job("on_pallas", "simulate", kind, shape, CALLS),
        ]
        ours = ratio(checked["first"], numpy), ratio(checked["later"], numpy)
        rows.append([title, duration(numpy), *ours, *(ratio(other.get("later"), numpy) for other in others)])
    columns = ["First call", "Later calls", "Triton", "Pallas, races", "`check=False`", "Pallas, plain"]
    table(["Simulation, over NumPy's time", "NumPy", *columns], rows)


def overheads(bench):
    floor, ours, theirs = bench.imports(("numpy, sympy", False), ("tilefwk", False), ("torch, pypto", True))
    rows = [["Import", f"numpy and sympy, {duration(floor)}", ratio(ours, floor), f"pypto, {ratio(theirs, floor)}"]]
    floor, ours, theirs = (
        bench.job(module, "simulate", "add", (64,), CALLS, batch).get("later")
        for module, batch in (("workloads", 5000), ("on_tilefwk", 1000), ("on_triton", 50))
    )
    rows += [
        ["Cached add of 64", f"`np.add`, {duration(floor)}", ratio(ours, floor), f"Triton, {ratio(theirs, floor)}"]
    ]
    table(["Overhead", "Against", "tilefwk", "Peer"], rows)


def growing(bench):
    rows = []
    for kind, shape in list(COMPILED.values())[:3]:
        huge = [32 * n if n >= 512 else n for n in shape]
        small, large = (bench.job("growth", "compile_size", kind, s, repeats=REPEATS)["seconds"] for s in (shape, huge))
        rows.append([kind, duration(small), duration(large), ratio(large, small)])
    table(["Compile time by tensor size", "Size above", "Long axes 32 times that", "Growth"], rows)

    rows = []
    for family, lengths in LENGTHS.items():
        seconds = [bench.job("growth", "compile_length", family, length)["seconds"] for length in lengths]
        each = [time / length for time, length in zip(seconds, lengths, strict=True)]
        rows.append([family, ", ".join(map(str, lengths)), ", ".join(map(duration, seconds)), ratio(each[-1], each[0])])
    table(["Compile time by program size", "Ops, or depth", "Time", "Growth for each"], rows)

    rows = []
    for title, (kind, shape) in SIMULATED.items():
        small, large = (bench.job("growth", "simulate_size", kind, size) for size in (shape, TENFOLD[kind]))
        times = f"{duration(small['seconds'])}, {duration(large['seconds'])}"
        peaks = f"{small['bytes'] / 2**20:.0f}, {large['bytes'] / 2**20:.0f} MiB"
        rows.append(
            [title, times, ratio(large["seconds"], small["seconds"]), peaks, ratio(large["bytes"], small["bytes"])]
        )
    table(["A first checked call, and one of ten times the work", "Time", "Growth", "Memory", "Growth"], rows)


def main():
    parts = {"compile": compiling, "simulate": simulating, "overheads": overheads, "growth": growing}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--peers", default=ROOT / "build/peers/bin/python", help="a Python that has the peers")
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    options = parser.parse_args()
    bench = Bench(options.peers)
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}. CPU time.\n")
    for name in options.only:
        parts[name](bench)
    for name, problem in bench.failures.items():
        print(f"- Not run: `{name}`: {problem}")


if __name__ == "__main__":
    main()
