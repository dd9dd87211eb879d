"""Show whether the working tree compiles anything differently from a revision: python -m tests.replay [REVISION]"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tests.replay.compare import difference

ROOT = Path(__file__).parents[2]
SHOWN_LINES = 30


def compile_corpus(compiler, output, options):
    """Start compiling with the package in the folder `compiler`."""
    command = [sys.executable, "-P", "-m", "tests.replay.corpus", output, str(options.seeds), options.only]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (compiler, ROOT)))})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", nargs="?", default="HEAD")
    parser.add_argument("--seeds", type=int, default=300, help="how many of the fuzzer's programs to compile")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the programs with this in their names")
    parser.add_argument("--show", type=int, default=3, metavar="N", help="how many of the differences to show")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        archive, old, *outputs = (Path(folder, name) for name in ("old.zip", "old", "before.json", "after.json"))
        subprocess.run(["git", "archive", "-o", archive, options.revision, "tilefwk"], cwd=ROOT, check=True)
        with zipfile.ZipFile(archive) as files:
            files.extractall(old)
        runs = [
            compile_corpus(compiler, output, options) for compiler, output in zip((old, ROOT), outputs, strict=True)
        ]
        if any([run.wait() for run in runs]):  # noqa: C419 (both must end before their folder goes)
            return "the compiler crashed"
        before, after = (json.loads(output.read_text(encoding="utf-8")) for output in outputs)

    changes = {name: lines for name in before if (lines := difference(before[name], after[name]))}
    for position, (name, lines) in enumerate(changes.items()):
        print(name, *lines[: SHOWN_LINES if position < options.show else 0], sep="\n    ")
    print(f"{len(changes)} of {len(before)} tile programs differ from those of {options.revision}")
    return int(bool(changes))


raise SystemExit(main())
