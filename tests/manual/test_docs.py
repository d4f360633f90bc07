"""Every example in the manual runs, and prints what the manual says.

The blocks of one page share their variables. CI runs `make`, `pip` and the benchmarks itself.
"""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from fx_samepad.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LITERT_PAGE = ROOT / "docs" / "runtimes.md"
RUN_BY_CI = ("make", "pip", "python")
RELEASED = sorted((ROOT / "tests" / "data" / "format_1").glob("*.txt"))


def blocks(page):
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page.read_text())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name
)
def test_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_examples(page, capsys)


def run_examples(page, capsys, with_litert=False):
    """LiteRT has an environment of its own, where test_litert.py runs its recipe."""
    scope = {"__name__": "example"}
    for language, code in blocks(page):
        if "import litert_torch" in code and not with_litert:
            continue
        if language == "text":
            assert capsys.readouterr().out.split() == code.split()
            continue
        capsys.readouterr()
        if language == "python":
            exec(compile(code, page.name, "exec"), scope)
            continue
        for program, *words in (shlex.split(line, comments=True) for line in code.splitlines()):
            assert program in RUN_BY_CI or (program == "fx-samepad" and main(words) == 0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("program", RELEASED, ids=lambda program: program.stem)
def test_the_programs_of_the_first_manual_still_run(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(program))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target in re.findall(r"\]\(([^)#]+)[^)]*\)", page.read_text()):
        assert (page.parent / target).exists(), target
