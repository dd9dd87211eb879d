"""The manual: each page's code runs from top to bottom, its listings are real, and its links lead somewhere."""

import re
import runpy
import shlex
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

import tilefwk as tw
from benchmarks import results
from tests.vendor.support import STAND_INS, needs_toolchain
from tilefwk import cli
from tilefwk.passes import PASSES, text_after
from tilefwk.target import Space, get_target
from tilefwk.target.chips import TARGETS

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
PASSES_PAGE, C_PAGE = DOCS / "internals/passes.md", DOCS / "guides/deployment.md"
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
NUMBER = re.compile(r"\d[\d.]*")


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks_of(page, language):
    return [code for kind, code in BLOCK.findall(text_of(page)) if kind == language]


def python_of(page):
    """The page with all but its Python blanked, so that a line keeps its number."""
    text, source = text_of(page), ""
    for block in BLOCK.finditer(text):
        if block[1] == "python":
            source += "\n" * (text.count("\n", 0, block.start(2)) - source.count("\n")) + block[2]
    return source


def prose_of(page):
    return BLOCK.sub("", text_of(page))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose_of(page))):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def assert_excerpt(listing, printed):
    """Each line shown is the start of a line that was printed, in that order. `...` marks what is left out."""
    position, printed = 0, "\n".join(" ".join(line.split()) for line in printed.splitlines())
    for line in listing.splitlines():
        pattern = ".*?".join(map(re.escape, " ".join(line.split()).split("...")))
        found = re.compile(f"^{pattern}", re.MULTILINE).search(printed, position)
        assert found, f"not printed: {line}"
        position = found.end()


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "make":  # A test cannot run `make test`. tests/test_examples.py runs the demo.
        subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True)
    else:
        assert program == "tilefwk"
        assert cli.main(arguments) == 0


@pytest.fixture
def run_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")

    def run(page):
        (script := tmp_path / f"{page.stem}_page.py").write_text(python_of(page), encoding="utf-8")
        return runpy.run_path(str(script), run_name="__main__")

    return run


@each([page for page in PAGES if "```" in text_of(page) and page != PASSES_PAGE])
def test_the_code_runs(page, run_python, capsys):
    run_python(page)
    for line in "".join(blocks_of(page, "sh")).splitlines():
        run_command(line)
    listings = blocks_of(page, "text")
    for whole in [text for text in listings if text.startswith("tilefwk ")]:
        tw.parse(whole)
        listings.remove(whole)
    assert_excerpt(NUMBER.sub("0", "".join(listings)), NUMBER.sub("0", capsys.readouterr().out))  # Times may move.


@each(PAGES)
def test_no_block_is_of_a_kind_that_goes_untested(page):
    tested = {"python", "sh", "text", *(["c"] if page == C_PAGE else [])}
    assert {kind for kind, _ in BLOCK.findall(text_of(page))} <= tested
    assert "```" not in prose_of(page)


@needs_toolchain
def test_the_c_compiles_against_its_export(run_python):
    run_python(C_PAGE)
    command = ["gcc", "-fsyntax-only", "-Wall", "-Werror", "-Ilayer/include", f"-I{STAND_INS}/include", "-xc", "-"]
    (source,) = blocks_of(C_PAGE, "c")
    subprocess.run(command, input=source, text=True, check=True)


def test_the_listings_after_each_pass_are_real(run_python):
    graph = run_python(PASSES_PAGE)["pool"].compile().graph
    listings = re.findall(r"^\*\*`(\w+)`\*\*.*?^```text\n(.*?)^```$", text_of(PASSES_PAGE), re.S | re.M)
    assert [name for name, _ in listings] == ["trace", *PASSES]
    for name, listing in listings:
        target = get_target("950PR" if listing.startswith('target "950PR"') else "910B2")
        assert_excerpt(listing, str(graph) if name == "trace" else text_after(graph, target, name))


@each(PAGES)
def test_relative_links_resolve(page):
    links = links_of(page)
    assert [(to, anchor) for to, anchor in links if not to.exists() or (anchor and anchor not in anchors_of(to))] == []


@each(PAGES)
def test_the_files_that_a_page_names_exist(page):
    package = "|".join(folder.name for folder in (ROOT / "tilefwk").iterdir())
    paths = re.findall(rf"`((?:tests|benchmarks|examples|{package})/[\w./]*)`", prose_of(page))
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "tilefwk" / path).exists()] == []
    modules = re.findall(r"`python -m ([\w.]+)", prose_of(page))
    assert [module for module in modules if not find_spec(module)] == []


def test_the_pages_that_the_source_names_exist():
    sources = [
        path for folder in ("tilefwk", "tests", "benchmarks", "examples") for path in (ROOT / folder).rglob("*.py")
    ]
    named = {page for source in sources for page in re.findall(r"\bdocs/[a-z/-]+\.md", text_of(source))}
    assert {page for page in named if not (ROOT / page).exists()} == set()


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {to for to, _ in links_of(PAGES[0])}


def test_the_table_of_chips():
    for name, chip in TARGETS.items():
        sizes = chip.l2_bytes >> 20, chip.memory(Space.UB).size >> 10, chip.memory(Space.L0C).size >> 10
        cells = f"`{name}`", chip.architecture, chip.cube_cores, chip.clock_mhz, *sizes
        assert f"| {' | '.join(map(str, cells))} |" in text_of(DOCS / "guides/machine.md")


def test_a_command_rewrites_its_own_part_of_the_results_unless_it_fails(tmp_path):
    table = "| a |\n|--:|\n| 1 |\n"
    printed = f"{table}a remark\n| 2 |\n{table}"
    (tmp_path / "good.py").write_text(f"print({printed!r})")
    (tmp_path / "bad.py").write_text(f"print({table!r}); raise SystemExit(1)")
    good, bad = (f"python {tmp_path / name}" for name in ("good.py", "bad.py"))
    rest = f"<!-- end -->\nprose\n<!-- {bad} -->\nold\n<!-- end -->\n"
    (page := tmp_path / "page.md").write_text(f"<!-- {good} -->\nold\n{rest}")
    assert [results.rewrite(page, command) for command in results.commands(page)] == [True, False]
    assert text_of(page) == f"<!-- {good} -->\n\n{table}| 2 |\n\n{table}\nFrom `{good}`.\n\n{rest}"
