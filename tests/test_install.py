"""The package works when installed as users install it, away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.test_docs import python_of
from tests.vendor.support import needs_toolchain

ROOT = Path(__file__).parent.parent
AFTER_THE_README = """
import sys

assert tw.__file__.startswith(sys.argv[1]), tw.__file__
rng = np.random.default_rng(0)
x, w = np.float16(rng.standard_normal((5, 768))), np.float16(rng.standard_normal((768, 3072)) / 28)
powers = np.exp(np.float64(x) @ np.float64(w))
program = layer.compile()
program.export("exported")
for run in (layer, layer.with_options(backend=sys.argv[2]), tw.parse(str(program.tiles)), tw.load("exported")):
    np.testing.assert_allclose(run(x, w), powers / powers.sum(-1, keepdims=True), rtol=1e-4)
program.profile(x, w).save_html("report.html")
"""


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), "--quiet", "--no-deps"], check=True)


@pytest.mark.download
@pytest.mark.parametrize(
    ("origin", "backend"), [pytest.param("wheel", "pto-cpu", marks=needs_toolchain), ("git", "sim")]
)
def test_an_installed_copy_runs_the_readmes_example(origin, backend, tmp_path):
    """Each copy would build the emulator afresh, so only one does."""
    if origin == "wheel":
        pip("wheel", ROOT, "--wheel-dir", tmp_path)
        (source,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    pip("install", source, "--target", site)
    (tmp_path / "user.py").write_text(python_of(ROOT / "README.md") + AFTER_THE_README)
    environment = {**os.environ, "PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "user.py", site, backend], cwd=tmp_path, env=environment, check=True)
    assert "TMATMUL" in "".join(path.read_text() for path in (tmp_path / "exported").rglob("*.cpp"))
