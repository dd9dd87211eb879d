"""The package works when installed as users install it, away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
USER_PROGRAM = """
import sys
import numpy as np
import tilefwk as tw

assert tw.__file__.startswith(sys.argv[1]), tw.__file__

@tw.jit
def product(x: tw.Tensor[tw.float32, "M", 40]):
    return tw.maximum(x @ x.T, 100)

x = np.arange(120, dtype=np.float32).reshape(3, 40) % 5
for run in (product, tw.parse(str(product.compile().tiles))):
    np.testing.assert_array_equal(run(x), np.maximum(x @ x.T, 100))
product.compile().export("exported")
np.testing.assert_array_equal(tw.load("exported")(x), np.maximum(x @ x.T, 100))
product.compile().profile(x).save_html("report.html")
"""


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), "--quiet", "--no-deps"], check=True)


@pytest.mark.download
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_compiles_and_runs_a_kernel(origin, tmp_path):
    if origin == "wheel":
        pip("wheel", ROOT, "--wheel-dir", tmp_path)
        (source,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    pip("install", source, "--target", site)
    (tmp_path / "user.py").write_text(USER_PROGRAM)
    environment = {**os.environ, "PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "user.py", site], cwd=tmp_path, env=environment, check=True)
    assert "TMATMUL" in "".join(path.read_text() for path in (tmp_path / "exported").rglob("*.cpp"))
