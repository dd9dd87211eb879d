"""The `tilefwk` command."""

import io
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilefwk as tw
from tests.passes.support import eager_and_sim
from tilefwk.cli import main
from tilefwk.passes import PASSES

KERNELS = """
import tilefwk as tw

@tw.jit
def scale(x: tw.Tensor[tw.float32, "M", 8], by: float = 2.0):
    return x * by

@tw.jit
def shift(x, out, *, amount, negate=False):
    out[...] = -x if negate else x + amount

@tw.jit
def several(x: tw.Tensor[tw.bfloat16, "M"], n: int):
    return {"head": x[:n], "../pair": (x + x, n + 1)}

@tw.jit
def wrong(x: tw.Tensor[tw.float32, 4]):
    return x + tw.zeros([5], dtype=tw.float32)

@tw.jit
def typo(x: tw.Tensor[tw.float32, 4]):
    return y

if __name__ == "__main__":
    raise SystemExit("the script's own work must not run")
"""
X = np.arange(24, dtype=np.float32).reshape(3, 8)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds kernels.py and x.npy, and gives what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("kernels.py").write_text(KERNELS)
    np.save("x.npy", X)

    def run(line, status=0):
        code = main(shlex.split(line))
        printed = capsys.readouterr()
        assert code == status, printed.err
        return printed.err if status else printed.out

    yield run
    sys.modules.pop("kernels", None)


@eager_and_sim
@pytest.mark.parametrize("saved", [X, np.asfortranarray(X), X.astype(">f4")], ids=["plain", "fortran", "big-endian"])
def test_run_on_a_file(cli, saved, backend):
    np.save("x.npy", saved)
    printed = cli(f"run kernels.py:scale --arg x=x.npy --arg by=0.5 --backend {backend} -o out")
    assert printed == "result: float32[3, 8] min 0 max 11.5 mean 5.75\n"
    assert np.array_equal(np.load("out/result.npy"), X / 2)


def test_missing_tensors_are_seeded_and_sized_by_dim(cli):
    cli("run kernels.py:scale --dim M=37 --seed 5 -o out")
    assert np.array_equal(np.load("out/result.npy"), 2 * np.random.default_rng(5).standard_normal((37, 8), np.float32))
    assert cli("run kernels.py:scale --dim M=0") == "result: float32[0, 8]\n"


def test_constants_and_written_arguments(cli):
    cli("run kernels.py:shift --arg x=x.npy --arg out=x.npy --arg amount=3 -o out")
    assert np.array_equal(np.load("out/out.npy"), X + 3) and np.array_equal(np.load("x.npy"), X)


def test_nested_results_and_bfloat16(cli):
    np.save("b.npy", np.arange(3).astype(tw.bfloat16.numpy))
    assert cli("run kernels.py:several --arg x=b.npy --arg n=2 -o out").splitlines() == [
        "result.head: bfloat16[2] = 0.0 1.0",
        "result.../pair.0: bfloat16[3] = 0.0 2.0 4.0",
        "result.../pair.1: int64[] = 3",
    ]
    assert len(list(Path("out").glob("*.npy"))) == 3


@pytest.mark.parametrize("after", ["--after trace", "--after simplify", ""])
def test_printed_ir_runs(cli, after, monkeypatch):
    text = cli(f"ir kernels.py:scale --target 910B4 {after}")
    assert text.startswith("tilefwk graph 1" if after else "tilefwk tiles 1") and (after or '"910B4"' in text)
    saved = text.replace("\n", "\r\n").encode("utf-8-sig")
    Path("saved.txt").write_bytes(saved)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(saved)))
    for source in ("saved.txt", "-"):
        cli(f"run {source} --arg x=x.npy --arg by=3 -o out")
        assert np.array_equal(np.load("out/result.npy"), 3 * X)


def test_ir_after_each_pass(cli):
    texts = {name: cli(f"ir kernels.py:scale --after {name}") for name in PASSES}
    assert texts["simplify"].startswith("tilefwk graph") and "addresses=" not in texts["tile"]
    assert texts[PASSES[-1]] == cli("ir kernels.py:scale")


def test_a_hazard_in_edited_text_is_reported(cli):
    lines = cli("ir kernels.py:scale").splitlines()
    Path("racy.txt").write_text("\n".join(line for line in lines if "_flag" not in line))
    assert "HazardError" in cli("run racy.txt --dim M=3 --arg by=1", status=1)


@pytest.mark.parametrize("example", ["", "--dim M=5", "--arg x=x.npy"])
def test_emit(cli, example):
    assert "TMULS" in cli("emit kernels.py:scale")
    cli(f"emit kernels.py:scale -o exported {example}")
    cli("run exported --arg x=x.npy --arg by=4 -o out")
    assert np.array_equal(np.load("out/result.npy"), 4 * X)


def test_profile(cli):
    small, large = (
        cli(f"profile kernels.py:scale --dim M={rows} --trace t.json --html r.html") for rows in (8, 1 << 20)
    )
    assert float(re.search(r"([\d.]+) us", small)[1]) < float(re.search(r"([\d.]+) us", large)[1])
    assert "modelled" in large and json.loads(Path("t.json").read_text())["traceEvents"]
    assert "scale" in Path("r.html").read_text()


def test_explain(cli):
    text = cli("explain kernels.py:scale --dim M=100000 --html r.html")
    assert "kernels.py:6  return x * by" in text and "map over [800000]" in text and "Remedy:" in text
    assert "map over [800000]" in Path("r.html").read_text(encoding="utf-8")


def test_doctor(cli):
    assert all(backend in cli("doctor") for backend in ("sim", "pto-cpu", "npu"))


@pytest.mark.parametrize("arrays", [{"anything": X}, {"other": -X, "x": X}])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_argument_from_an_archive(cli, save, arrays):
    save("data.npz", **arrays)
    cli("run kernels.py:scale --arg x=data.npz --arg by=3 -o out")
    assert np.array_equal(np.load("out/result.npy"), 3 * X)


def test_an_export_checked_out_with_crlf_opens_and_is_replaced(cli):
    cli("emit kernels.py:scale -o exported")
    written = {path: path.read_bytes() for path in Path("exported").rglob("*") if path.is_file()}
    for path, content in written.items():
        if b"\0" not in content:  # As git tells text.
            path.write_bytes(content.replace(b"\n", b"\r\n"))
    cli("run exported --arg x=x.npy --arg by=4 -o out")
    assert np.array_equal(np.load("out/result.npy"), 4 * X)
    cli("emit kernels.py:scale -o exported")
    assert {path: path.read_bytes() for path in written} == written


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run kernels.py", "has 5 kernels; write kernels.py:NAME, with one of scale, shift"),
        ("run kernels.py:scael", "no kernel 'scael'"),
        ("run missing.py:f", "there is no file missing.py"),
        ("run missing.txt", "No such file or directory: 'missing.txt'"),
        ("run x.npy", "not IR text in UTF-8"),
        ("run kernels.py:scale", "add --dim M=SIZE or --arg x=FILE.npy"),
        ("run kernels.py:scale --dim N=3", "no size 'N'; it has M"),
        ("run kernels.py:scale --dim M=-3", "not M=-3"),
        ("run kernels.py:scale --dim M=3 --dim M=4", "M is given twice"),
        ("run kernels.py:scale --dim M=4 --arg x=x.npy", r"where M = 4, but has \[3, 8\]"),
        ("run kernels.py:scale --dim M=9999999999999999999999", "CapacityError"),
        ("run kernels.py:scale --arg z=x.npy", "no argument 'z'; it has x, by"),
        ("run kernels.py:scale --arg x=x.csv", "x must be a tensor"),
        ("run kernels.py:scale --arg x=double.npy", "float64.*astype"),
        ("run kernels.py:scale --arg x=objects.npy", "not a .npy file of numbers"),
        ("run kernels.py:scale --arg x=cut.npy", "not a .npy file of numbers"),
        ("run kernels.py:scale --arg x=cut.npz", "not a .npz file of numbers"),
        ("run kernels.py:scale --arg x=two.npz", "^tilefwk: two.npz has no array named x; it has arr_0, arr_1"),
        ("run kernels.py:several --dim M=3", "add --arg n=NUMBER"),
        ("run kernels.py:shift", "add --arg x=FILE.npy"),
        ("ir kernels.py:wrong", r"ShapeError: .*kernels.py:18: .*\n +return x \+ tw.zeros"),
        ("ir kernels.py:typo", "NameError: .*kernels.py:22: name 'y'"),
        ("ir broken.py", "SyntaxError: .*broken.py:1"),
        ("ir bad.txt", "ParseError: bad.txt:2: column 9"),
    ],
)
def test_a_mistake_gets_a_short_message(cli, line, message):
    np.save("double.npy", X.astype(np.float64))
    np.save("objects.npy", np.array([{}]))
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-5])
    np.savez("two.npz", X, X)
    Path("cut.npz").write_bytes(Path("two.npz").read_bytes()[:-30])
    Path("broken.py").write_text("def f(:\n")
    Path("bad.txt").write_text("tilefwk graph 1\nprogram $\n")
    printed = cli(line, status=1)
    assert re.search(message, printed) and len(printed.splitlines()) <= 3


def test_the_command_in_a_process_of_its_own(cli):
    command = [sys.executable, "-m", "tilefwk", "run", "kernels.py:scale"]
    done = subprocess.run([*command, "--arg", "x=x.npy"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "result: float32[3, 8] min 0 max 46 mean 23\n", "")
    done = subprocess.run([*command, "--arg", "x=none.npy"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "tilefwk: [Errno 2] No such file or directory: 'none.npy'\n")
