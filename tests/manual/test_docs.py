"""Every example in the manual runs, and prints or raises what the manual says.

The blocks of one page share their variables. A `text` block is the output of the block before it,
with each `SamePadWarning` at its end, and a `pytb` block is the error that it raises. In both,
`...` stands for any text. CI runs `make`, `pip` and the benchmarks itself.
"""

import doctest
import re
import shlex
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest

from fx_samepad import SamePadWarning
from fx_samepad.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
LITERT_PAGE = ROOT / "docs" / "recipes" / "runtimes.md"
RUN_BY_CI = ("make", "pip", "python", ".venv/bin/python")


class Example(NamedTuple):
    language: str
    code: str
    output: str | None = None
    error: str | None = None


def examples_in(page):
    examples = []
    for language, text in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page.read_text()):
        if language == "text":
            examples[-1] = examples[-1]._replace(output=text)
        elif language == "pytb":
            examples[-1] = examples[-1]._replace(error=text)
        else:
            examples.append(Example(language, text))
    return examples


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page", filter(examples_in, PAGES), ids=lambda page: page.relative_to(ROOT).as_posix()
)
def test_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_examples(page, capsys)


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md"])
def test_links_from_outside_the_site(page):
    """`make docs` checks those inside it."""
    links = re.findall(r"\]\(([^)#]+)#?([^)]*)\)", (ROOT / page).read_text())
    assert links
    for path, anchor in links:
        assert (ROOT / path).exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", (ROOT / path).read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def run_examples(page, capsys, with_litert=False):
    """LiteRT has an environment of its own, where test_litert.py runs its recipe."""
    scope = {"__name__": "example"}
    for example in examples_in(page):
        if "import litert_torch" in example.code and not with_litert:
            continue
        capsys.readouterr()
        if example.error:
            with pytest.raises(Exception) as raised:
                run(example, page, scope)
            assert_shown(example.error, "".join(traceback.format_exception_only(raised.value)))
            continue
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", SamePadWarning)
            run(example, page, scope)
        ours = [f"SamePadWarning: {w.message}" for w in caught if w.category is SamePadWarning]
        if example.output:
            assert_shown(example.output, "\n".join([capsys.readouterr().out, *ours]))
        else:
            assert not ours, "the page does not show this warning"


def run(example, page, scope):
    if example.language == "python":
        exec(compile(example.code, page.name, "exec"), scope)
        return
    assert example.language == "sh"
    for program, *words in (shlex.split(line, comments=True) for line in example.code.splitlines()):
        assert program in RUN_BY_CI or (program == "fx-samepad" and main(words) == 0)


def assert_shown(shown, actual):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(shown, actual, flags), f"It gave:\n{actual}"
