"""Each example checks itself against NumPy when it is run."""

import runpy
import sys
from pathlib import Path

import pytest
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from tests.vendor.support import needs_toolchain, skip_unless
from tilefwk import sim
from tilefwk.backends import cpu
from tilefwk.symbolic import evaluate

EXAMPLES = Path(__file__).parents[1] / "examples"
TESTED_BELOW = {"demo", "flash_attention", "gpt2_mlp"}
TESTED_WITH_THE_IMPORTER = {"fine_tune", "generate", "generate_compiled", "qwen3_next", "tensor_parallel"}
NEED_A_MODEL = {"gpt2_mlp", *TESTED_WITH_THE_IMPORTER}


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run_example(name, *options):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *options])
        return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")

    return run_example


@pytest.mark.parametrize(
    "name", sorted({path.stem for path in EXAMPLES.glob("*.py")} - TESTED_BELOW - TESTED_WITH_THE_IMPORTER)
)
def test_example(name, run, capsys):
    run(name)
    assert capsys.readouterr().out


@needs_toolchain
@pytest.mark.parametrize("name", sorted({path.stem for path in EXAMPLES.glob("*.py")} - NEED_A_MODEL))
def test_example_through_the_device_headers(name, run, monkeypatch):
    programs = []

    def run_on_the_emulator(program, arrays, scalars, check):
        programs.append(program)
        cpu.run(program, arrays, scalars)

    monkeypatch.setattr(sim, "run", run_on_the_emulator)
    run(name)
    assert programs


def test_the_demo_writes_the_cpp(run, tmp_path, capsys):
    assert run("demo")["layer"].compile_count == 1
    assert "modelled time" in capsys.readouterr().out
    assert "TMATMUL" in (tmp_path / "out" / "layer.cpp").read_text()


def test_flash_attention_is_one_launch_with_a_fixed_workspace(run, capsys):
    kernel = run("flash_attention")["flash_attention"]
    assert kernel.compile_count == 1
    assert capsys.readouterr().out.count(": 1 launch,") == 4
    workspace = kernel.compile().tiles.workspace_size
    assert evaluate(workspace, {"H": 32, "S": 2048}) == evaluate(workspace, {"H": 32, "S": 1 << 20})


@needs_toolchain
@pytest.mark.download
def test_gpt2_mlp_with_the_real_weights(run, capsys):
    try:
        assert run("gpt2_mlp", "--pto-cpu")["mlp"].compile_count == 1
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        skip_unless(False, f"distilgpt2 cannot be downloaded: {error}")
    assert "pto-cpu, 37 tokens" in capsys.readouterr().out
