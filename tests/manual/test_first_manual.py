"""The programs that the manual of the first release showed still run."""

import runpy
from pathlib import Path

import pytest

RELEASED = sorted((Path(__file__).parents[1] / "data" / "format_1").glob("*.txt"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("program", RELEASED, ids=lambda program: program.stem)
def test_the_programs_of_the_first_manual_still_run(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(program))
