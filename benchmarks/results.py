"""Rewrites the tables of docs/results.md, each from the command that prints it.

    python -m benchmarks.results              all of them, which takes about two hours
    python -m benchmarks.results WORD ...     those whose command has any of these words

A command owns the part of the page between its two comments. Its tables go there, and whatever else it prints is only
shown. If it fails, that part stays as it was.

    <!-- python -m benchmarks.serving -->
    ...
    <!-- end -->
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "results.md"
_PART = re.compile(r"^<!-- (python .*?) -->\n.*?^<!-- end -->$", re.DOTALL | re.MULTILINE)


def commands(page: Path) -> list[str]:
    return _PART.findall(page.read_text(encoding="utf-8"))


def tables_in(output: str) -> list[str]:
    """Each starts at the row above its rule. Other lines may come between its rows."""
    rows = "".join(f"{line}\n" for line in output.splitlines() if line.startswith("|"))
    return re.split(r"^(?=.*\n\| ?--)", rows, flags=re.MULTILINE)[1:]


def output_of(command: str) -> str | None:
    """What it prints, or None if it fails."""
    arguments, lines = [sys.executable, *shlex.split(command)[1:]], []
    with subprocess.Popen(arguments, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    return None if process.returncode else "".join(lines)


def rewrite(page: Path, command: str) -> bool:
    if not (tables := tables_in(output_of(command) or "")):
        return False
    part = "\n".join([f"<!-- {command} -->\n", *tables, f"From `{command}`.\n", "<!-- end -->"])
    text = _PART.sub(lambda old: part if old[1] == command else old[0], page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD")
    words, known = parser.parse_args().words, commands(PAGE)
    for word in words:
        if not any(word in command for command in known):
            parser.error("\n  ".join([f"no command has {word!r}; they are:", *known]))
    chosen = [command for command in known if any(word in command for word in words or [""])]
    if failed := [command for command in chosen if not rewrite(PAGE, command)]:
        sys.exit("\n  ".join(["these failed or printed no table, so the page keeps their old ones:", *failed]))


if __name__ == "__main__":
    main()
