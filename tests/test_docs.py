"""The manual: each page's Python runs from top to bottom, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

from tilefwk.passes import PASSES, text_after
from tilefwk.target import get_target

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def python_of(page):
    """The page with all but its Python blanked, so that a line keeps its number."""
    text, source = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        if block[1] == "python":
            source += "\n" * (text.count("\n", 0, block.start(2)) - source.count("\n")) + block[2]
    return source


def prose_of(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if python_of(page)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(python_of(page), encoding="utf-8")
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose_of(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


def test_the_listings_after_each_pass_are_real(tmp_path):
    """Each line shown is the start of a line that the compiler prints, in that order. `...` marks what is left out."""
    page = ROOT / "docs/internals/passes.md"
    (script := tmp_path / "pool.py").write_text(python_of(page), encoding="utf-8")
    graph = runpy.run_path(str(script))["pool"].compile().graph
    listings = re.findall(r"^\*\*`(\w+)`\*\*.*?^```text\n(.*?)^```$", page.read_text(encoding="utf-8"), re.S | re.M)
    assert [name for name, _ in listings] == ["trace", *PASSES]
    for name, listing in listings:
        target = get_target("950PR" if listing.startswith('target "950PR"') else "910B2")
        text = str(graph) if name == "trace" else text_after(graph, target, name)
        printed = map(str.strip, text.splitlines())
        for shown in listing.splitlines():
            pattern = ".*".join(map(re.escape, shown.strip().split("...")))
            assert not pattern.strip(".*") or any(re.match(pattern, line) for line in printed), f"{name}: {shown}"
